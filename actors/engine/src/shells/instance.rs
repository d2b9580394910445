//! One transform and its session. It is opened when first needed, and again after it has failed.

use std::time::Duration;

use anyhow::Result;
use weirgate_core::registry::{AnyTransform, OpenTransform};
use weirgate_core::session::Effects;
use weirgate_core::{Progress, Record, Session};

use super::{guarded, guarded_future};

type Verb<'a> = &'a mut dyn FnMut(&mut (dyn AnyTransform + 'static), &mut Session) -> Result<()>;

pub struct Instance {
    pub session: Session,
    open: OpenTransform,
    /// Dropped after a failure, since its memory may be ahead of the state that was rolled back.
    transform: Option<Box<dyn AnyTransform>>,
}

impl Instance {
    pub fn new(session: Session, open: OpenTransform) -> Self {
        Self { session, open, transform: None }
    }

    /// Every record gets an outcome: after a failure, the guilty ones are found by redoing the batch one at a time.
    pub fn process(&mut self, input: Vec<Record>) -> Effects {
        let input = match self.attempt(input, &mut AnyTransform::process) {
            Ok(effects) => return effects,
            Err((input, error)) => {
                self.session.context().monitor.report(error);
                input
            }
        };
        let mut all = self.session.commit().expect("a session that was rolled back has nothing open");
        for record in input {
            let effects = self.attempt(vec![record], &mut AnyTransform::process).unwrap_or_else(|(input, error)| {
                self.session.begin(input);
                while let Some(guilty) = self.session.get() {
                    self.session.fail(guilty, &error);
                }
                self.session.commit().expect("each record was just failed, and the state is as it was")
            });
            all.state.extend(effects.state);
            all.output.append(effects.output);
        }
        all
    }

    /// How many of these it takes now. If it is none, the session has been left clean.
    pub async fn admit(&mut self, waiting: &[Record]) -> Result<usize> {
        let mut transform = self.take()?;
        let admitted = guarded_future(transform.admit(waiting, &mut self.session)).await;
        if !matches!(admitted, Ok(1..)) {
            self.session.forget_time();
        }
        self.transform = admitted.is_ok().then_some(transform);
        admitted.map(|count| count.min(waiting.len()))
    }

    /// How long it is until it has something to do.
    pub fn due_in(&mut self) -> Result<Option<Duration>> {
        let transform = self.take()?;
        let due = guarded(|| Ok(transform.due()))?;
        self.transform = Some(transform);
        Ok(due.map(|due| self.session.until(due)))
    }

    pub fn wake(&mut self) -> Result<Effects> {
        self.attempt(Vec::new(), &mut AnyTransform::wake).map_err(|(_, error)| error)
    }

    pub fn flush(&mut self) -> Result<(Effects, Progress)> {
        let mut progress = Progress::End;
        let flushed = self.attempt(Vec::new(), &mut |it, session| it.flush(session).map(|said| progress = said));
        Ok((flushed.map_err(|(_, error)| error)?, progress))
    }

    fn take(&mut self) -> Result<Box<dyn AnyTransform>> {
        self.transform.take().map_or_else(|| guarded(|| (self.open)(&self.session)), Ok)
    }

    /// One session. After a failure it has been rolled back, and the input comes back with the error.
    fn attempt(&mut self, input: Vec<Record>, verb: Verb) -> Result<Effects, (Vec<Record>, anyhow::Error)> {
        self.session.begin(input);
        let committed = guarded(|| {
            let mut transform = self.take()?;
            verb(&mut *transform, &mut self.session)?;
            let effects = self.session.commit()?;
            self.transform = Some(transform);
            Ok(effects)
        });
        committed.map_err(|error| (self.session.rollback(), error))
    }
}
