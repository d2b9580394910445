//! The real engine and store, run in this process with processors that misbehave on purpose.

mod model;
mod processors;
mod rig;
mod runs;
mod traps;
