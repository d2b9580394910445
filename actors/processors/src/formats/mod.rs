//! Text formats that several processors read.

pub mod csv;
pub mod scalar;
