//! Commands from an operator. Each takes effect once at most, with no help from a clock or a disk.
//!
//! A command must name a session: a random word that the device gives out in its answers, and keeps only in memory
//! along with the ids of the commands that it has taken. What the device forgets, it also stops accepting.

use std::cell::Cell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::value::{RawValue, to_raw_value};

use super::{Member, load};
use crate::commands::{Answer, Command, WrongCall};
use crate::fleet::Bundle;
use crate::fleet::keys::nonce;
use crate::fleet::protocol::{AnswerPart, Ask, BundleId, MAX_ANSWER, MAX_PAYLOAD, Request};
use crate::fleet::signed::Signed;

/// A session is given out for this long or this many commands, and accepted for as long again.
const SESSION_TIME: Duration = Duration::from_secs(300);
const SESSION_COMMANDS: usize = 1000;
const MAX_ID_BYTES: usize = 64;
const MAX_AT_ONCE: usize = 16;
/// So many more are refused at once, and any beyond those get no answer.
const MAX_REFUSALS: usize = 64;
/// JSON inside a JSON string can be twice as long.
const PART_BYTES: usize = MAX_PAYLOAD / 2 - 512;
const SENDING_PATIENCE: Duration = Duration::from_secs(60);

struct Session {
    word: String,
    began: Instant,
    taken: HashSet<String>,
}

/// The newest is last.
#[derive(Default)]
pub struct Sessions(Vec<Session>);

#[derive(Debug, PartialEq)]
enum Admission {
    First,
    Repeat,
    Stale,
}

impl Sessions {
    fn current(&mut self, now: Instant) -> Result<String> {
        self.0.retain(|it| now - it.began < 2 * SESSION_TIME && it.taken.len() < 2 * SESSION_COMMANDS);
        if !self.0.last().is_some_and(|it| now - it.began < SESSION_TIME && it.taken.len() < SESSION_COMMANDS) {
            self.0.drain(..self.0.len().saturating_sub(1));
            self.0.push(Session { word: nonce()?, began: now, taken: HashSet::new() });
        }
        Ok(self.0[self.0.len() - 1].word.clone())
    }

    fn admit(&mut self, word: Option<&str>, id: &str, now: Instant) -> Result<Admission> {
        self.current(now)?;
        let session = self.0.iter_mut().find(|session| Some(session.word.as_str()) == word);
        Ok(match session.map(|session| session.taken.insert(id.into())) {
            Some(true) => Admission::First,
            Some(false) => Admission::Repeat,
            None => Admission::Stale,
        })
    }
}

impl Member {
    pub(super) fn take_request(self: &Rc<Self>, payload: &[u8]) -> Result<()> {
        let busy = || anyhow!("{MAX_AT_ONCE} commands are under way already; try again later");
        ensure!(self.serving.get() + self.refusing.get() < MAX_AT_ONCE + MAX_REFUSALS, busy());
        let signed = Signed::<Request>::read(payload, &self.membership.topics)?;
        let (id, member) = (signed.body.id.clone(), self.clone());
        ensure!(id.len() <= MAX_ID_BYTES, "its id is over {MAX_ID_BYTES} bytes");
        let who = format!("fleet key {}", signed.signer());
        let admitted = self.admit(signed).inspect_err(|error| tracing::warn!("refused a command: {error:#}"));
        let Some(ask) = admitted.transpose() else { bail!("it was carried out before") };
        let has_room = self.serving.get() < MAX_AT_ONCE;
        let ask = if has_room { ask } else { Err(busy()) };
        self.under_way(has_room).update(|count| count + 1);
        actix::spawn(async move {
            // As a task of its own, so that even a panic gets its answer.
            let server = member.clone();
            let outcome =
                actix::spawn(async move { server.serve(&who, ask?).await }).await.unwrap_or_else(|it| Err(it.into()));
            if let Ok(Err(error)) = tokio::time::timeout(SENDING_PATIENCE, member.answer(id, outcome)).await {
                tracing::warn!("cannot answer a command: {error:#}");
            }
            member.under_way(has_room).update(|count| count - 1);
        });
        Ok(())
    }

    fn under_way(&self, is_served: bool) -> &Cell<usize> {
        if is_served { &self.serving } else { &self.refusing }
    }

    /// `None` for a repeat, whose first answer must stay the only one.
    fn admit(&self, signed: Signed<Request>) -> Result<Option<Ask>> {
        let signer = signed.signer().clone();
        let Request { device, session, id, ask } = signed.trusted_by(&self.membership.trusted_keys())?;
        ensure!(device == *self.id, "it is meant for another device");
        if matches!(ask, Ask::Hello) {
            return Ok(Some(ask));
        }
        let admission = self.sessions.borrow_mut().admit(session.as_deref(), &id, Instant::now())?;
        ensure!(admission != Admission::Stale, "its session is over: it is old, or the agent has restarted since");
        tracing::debug!("command {id} is signed by the key {signer}");
        Ok((admission == Admission::First).then_some(ask))
    }

    async fn serve(&self, who: &str, ask: Ask) -> Result<Box<RawValue>> {
        let command = match ask {
            Ask::Hello => return Ok(to_raw_value(&())?),
            Ask::DryRun(bundle) => return self.dry_run(&bundle).await,
            Ask::Command(text) => Command::read(text.get().as_bytes())?,
        };
        match command {
            // These would get round `allow` and the trial.
            Command::FlowApply { .. } | Command::FlowCheck { .. } => {
                bail!(WrongCall("from afar, a flow must come as a push".into()))
            }
            Command::Status => Ok(to_raw_value(&self.commands.redacted_status().await?)?),
            command => self.commands.execute(who, command).await,
        }
    }

    async fn dry_run(&self, bundle: &BundleId) -> Result<Box<RawValue>> {
        bundle.check()?;
        let bundle = Bundle::from_bytes(&self.fetch(bundle).await?)?;
        let checked = load::check(&bundle, &self.flows, &self.membership.folder);
        let flow = checked.and_then(|it| it.with_files_tried(&self.flows)).map(|candidate| candidate.flow);
        Ok(to_raw_value(&self.commands.try_flow(flow).await?)?)
    }

    async fn answer(&self, id: String, outcome: Result<Box<RawValue>>) -> Result<()> {
        let outcome = outcome.and_then(|answer| {
            ensure!(answer.get().len() < MAX_ANSWER, "the answer is over the limit of {MAX_ANSWER} bytes");
            Ok(answer)
        });
        let whole = serde_json::to_string(&Answer::from(outcome.map_err(|error| self.flows.for_afar(&error))))?;
        let (mut rest, mut texts) = (whole.as_str(), Vec::new());
        while !rest.is_empty() {
            let text;
            (text, rest) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
            texts.push(text);
        }
        let (session, parts) = (self.sessions.borrow_mut().current(Instant::now())?, texts.len());
        for (part, text) in texts.into_iter().enumerate() {
            let (id, session, text) = (id.clone(), session.clone(), text.into());
            self.tell("answer", &AnswerPart { id, session, part, parts, text }, false).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_command_is_taken_twice_however_many_follow_it() {
        let (mut sessions, now) = (Sessions::default(), Instant::now());
        let first = sessions.current(now).unwrap();
        assert_eq!(sessions.admit(Some(&first), "purge", now).unwrap(), Admission::First);
        for number in 0..5 * SESSION_COMMANDS {
            let word = sessions.current(now).unwrap();
            assert_eq!(sessions.admit(Some(&word), &number.to_string(), now).unwrap(), Admission::First);
            assert_ne!(sessions.admit(Some(&first), "purge", now).unwrap(), Admission::First);
        }
        assert!(sessions.0.iter().map(|session| session.taken.len()).sum::<usize>() <= 2 * SESSION_COMMANDS);
    }

    #[test]
    fn a_command_that_was_held_back_for_long_is_stale() {
        let (mut sessions, now) = (Sessions::default(), Instant::now());
        let word = sessions.current(now).unwrap();
        assert_eq!(sessions.admit(Some(&word), "a", now + SESSION_TIME).unwrap(), Admission::First);
        assert_eq!(sessions.admit(Some(&word), "b", now + 2 * SESSION_TIME).unwrap(), Admission::Stale);
    }
}
