//! Text formats that several processors read.

pub mod csv;
pub mod key_value;
pub mod parts;
pub mod pattern;
pub mod scalar;
