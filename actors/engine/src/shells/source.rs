//! Reads from a source while there is credit, and makes each batch a tree.

use anyhow::Result;
use weirgate_core::monitor::Activity;
use weirgate_core::registry::{AnySource, OpenSource};
use weirgate_core::{Progress, Session};

use super::{Backoff, Harness, close, guarded, guarded_future};

struct SourceShell {
    session: Session,
    open: OpenSource,
    source: Result<Box<dyn AnySource>>,
    backoff: Backoff,
}

/// Opens the source now, and gives the task that runs it.
pub fn start(harness: Harness, session: Session, open: OpenSource) -> impl Future<Output = ()> {
    let source = guarded(|| open(&session));
    let mut shell = SourceShell { session, open, source, backoff: Backoff::default() };
    async move {
        if harness.unless_stopped(shell.run(&harness)).await.is_some() {
            (harness.on_end)();
        }
        shell.session.rollback();
        harness.let_trees_commit().await;
        drop(harness);
        if let Ok(source) = shell.source {
            close(source.close()).await;
        }
    }
}

impl SourceShell {
    /// Returns when the stream has ended and all of it is committed.
    async fn run(&mut self, harness: &Harness) {
        let monitor = self.session.context().monitor.clone();
        loop {
            monitor.set_activity(Activity::WaitingForOutput);
            harness.root.credit().await;
            monitor.set_activity(Activity::WaitingForInput);
            match self.read(harness).await {
                Ok(Progress::More) => self.backoff.succeeded(&monitor),
                Ok(Progress::End) => break,
                Err(error) => {
                    self.session.rollback();
                    // What it has still to acknowledge comes before it is dropped.
                    harness.root.all_committed().await;
                    self.source = Err(anyhow::anyhow!("the source is closed"));
                    self.backoff.after(error, &monitor).await;
                    self.source = guarded(|| (self.open)(&self.session));
                    if self.source.is_ok() {
                        monitor.set_problem(None);
                    }
                }
            }
            // A source that always has more would otherwise keep the thread until its credit ran out.
            tokio::task::yield_now().await;
        }
        self.backoff.succeeded(&monitor);
        harness.root.all_committed().await;
        monitor.set_activity(Activity::Working);
    }

    async fn read(&mut self, harness: &Harness) -> Result<Progress> {
        let source = self.source.as_mut().map_err(|error| anyhow::anyhow!("{error:#}"))?;
        let progress = guarded_future(source.read(&mut self.session)).await?;
        // A held source stays open, so that its sender keeps what comes meanwhile.
        harness.until_let_go().await;
        let effects = self.session.commit()?;
        // Nothing is stored or acknowledged before the tree is opened, so a stop during this wait loses nothing.
        harness.pacer.admit(&mut effects.output.ready()).await;
        tracing::debug!("took in {} records", effects.made.0);
        harness.root.emit(&harness.outlets(), &harness.key, effects, None);
        Ok(progress)
    }
}
