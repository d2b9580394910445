//! Runs the `weirgate` binary as a user would, against real files and servers on loopback.

mod generated;
mod support;
