//! `sql_in` and `sql_out`, and single statements for workflows.
//!
//! All work with a database blocks, on a [thread of its own](worker). The [drivers] hide how each one is spoken to.

mod column;
mod connection;
mod drivers;
mod execute;
mod sql_in;
mod sql_out;
mod statement;
mod worker;

pub use connection::Connection;
pub use execute::{Executed, MAX_BYTES, MAX_ROWS, execute};

/// For `tests/fuzz`.
#[doc(hidden)]
pub mod parsers {
    #[cfg(feature = "postgres")]
    pub use {crate::drivers::postgres::values::decoder, tokio_postgres::types::Type};

    pub use crate::statement::{Dialect, Statement, TableName};
}

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.source::<sql_in::SqlIn>("sql_in").sink::<sql_out::SqlOut>("sql_out");
}

/// The same on every machine and in every release, so it may be stored.
fn stable_hash(value: &(impl serde::Serialize + ?Sized)) -> u64 {
    twox_hash::XxHash3_64::oneshot(&weirgate_core::stored::write(Vec::with_capacity(256), value))
}
