//! Runs a flow: a checked [`Plan`] becomes actors that pass batches on and acknowledgements back.
//!
//! A *root* is a source, or a processor that reads its own stored queue. Each batch that a root emits is a
//! *tree*: it travels through transforms in memory, and its leaves are appends to queues. A complete tree is
//! committed with the root's position, and only then is the sender acknowledged.

mod controller;
pub mod plan;
mod probe;
mod rehearsal;
mod root;
mod run;
mod shells;
mod wiring;

pub use controller::{Engine, FlowStatus, ProcessorStatus, RETRY_SUFFIX};
pub use plan::Plan;
pub use probe::{Caught, Tap};
pub use rehearsal::{Reached, Rehearsal};
pub use run::{RunStatus, give_up, open_run, restart, totals_of};
