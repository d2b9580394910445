//! The actor of one instance of a stateless transform: a batch in, one session, an ack to the root and batches out.

use std::sync::Arc;

use actix::{Actor, Context, Handler};
use weirgate_core::Record;
use weirgate_core::monitor::Activity;
use weirgate_store::one_way_messages;

use super::instance::Instance;
use crate::wiring::{Anchor, Outlets, Step};

/// A batch on one edge of a tree.
pub struct Hop {
    pub anchor: Anchor,
    pub edge: u64,
    pub records: Vec<Record>,
}

one_way_messages!(Hop);

/// It stops by itself once no wiring leads to it and its mailbox is empty.
pub struct TransformShell {
    pub instance: Instance,
    pub outlets: Arc<Outlets>,
}

impl Actor for TransformShell {
    type Context = Context<Self>;
}

impl Handler<Hop> for TransformShell {
    type Result = ();

    fn handle(&mut self, hop: Hop, _: &mut Context<Self>) {
        let monitor = &self.outlets.context.monitor;
        let _span = monitor.span().enter();
        monitor.set_activity(Activity::Working);
        let mut step = Step::new(hop.anchor, hop.edge);
        step.emit(&self.outlets, self.instance.process(hop.records).output);
        step.send();
        monitor.set_activity(Activity::WaitingForInput);
    }
}
