//! The actor of one instance of a transform: a batch in, one session, an ack to the root and batches out.

use std::sync::Arc;

use actix::{Actor, Context, Handler};
use anyhow::Result;
use weirgate_core::monitor::Activity;
use weirgate_core::registry::{AnyTransform, OpenTransform};
use weirgate_core::session::{Effects, Output};
use weirgate_core::{Record, Session};
use weirgate_store::{Key, one_way_messages};

use super::guarded;
use crate::wiring::{Anchor, Outlets, Step};

/// A batch on one edge of a tree.
pub struct Hop {
    pub anchor: Anchor,
    pub edge: u64,
    pub records: Vec<Record>,
    pub end_of_stream: bool,
}

one_way_messages!(Hop);

/// It stops by itself once no wiring leads to it and its mailbox is empty.
pub struct TransformShell {
    key: Key,
    session: Session,
    outlets: Arc<Outlets>,
    open: OpenTransform,
    /// Dropped after a failure, since its memory may be ahead of the state that was rolled back.
    transform: Option<Box<dyn AnyTransform>>,
}

impl Actor for TransformShell {
    type Context = Context<Self>;
}

impl TransformShell {
    pub fn new(key: Key, session: Session, outlets: Arc<Outlets>, open: OpenTransform) -> Self {
        Self { key, session, outlets, open, transform: None }
    }

    /// One session. After a failure it has been rolled back, and the input comes back with the error.
    fn attempt(&mut self, input: Vec<Record>, flush: bool) -> Result<Effects, (Vec<Record>, anyhow::Error)> {
        self.session.begin(input);
        let committed = guarded(|| {
            let mut transform = self.transform.take().map_or_else(|| (self.open)(&self.session), Ok)?;
            if flush {
                transform.flush(&mut self.session)?
            } else {
                transform.process(&mut self.session)?
            }
            let effects = self.session.commit()?;
            self.transform = Some(transform);
            Ok(effects)
        });
        committed.map_err(|error| (self.session.rollback(), error))
    }

    /// Finds the guilty records by redoing the batch one at a time.
    fn redo(&mut self, input: Vec<Record>) -> Vec<Effects> {
        let alone = |record| {
            self.attempt(vec![record], false).unwrap_or_else(|(input, error)| {
                self.session.begin(input);
                while let Some(guilty) = self.session.get() {
                    self.session.fail(guilty, &error);
                }
                self.session.commit().expect("each record was just failed, and the state is as it was")
            })
        };
        input.into_iter().map(alone).collect()
    }
}

impl Handler<Hop> for TransformShell {
    type Result = ();

    fn handle(&mut self, hop: Hop, _: &mut Context<Self>) {
        let monitor = self.session.context().monitor.clone();
        let _span = monitor.span().enter();
        monitor.set_activity(Activity::Working);
        let sessions = match self.attempt(hop.records, hop.end_of_stream) {
            Ok(effects) => vec![effects],
            Err((input, error)) => {
                monitor.report(error);
                self.redo(input)
            }
        };
        let (mut step, mut output) = (Step::new(hop.anchor, hop.edge), Output::default());
        for effects in sessions {
            step.commit.state.extend(effects.state.into_iter().map(|change| (self.key.clone(), change)));
            output.append(effects.output);
        }
        step.emit(&self.outlets, output);
        step.send();
        monitor.set_activity(Activity::WaitingForInput);
    }
}
