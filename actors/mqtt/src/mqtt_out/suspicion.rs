//! Tells a record that makes the broker hang up from an outage, or from a setting that is wrong for every record.
//!
//! After a lost connection the oldest record is sent alone, on a connection that has answered a ping. Once the broker
//! has hung up on it several times, a later record goes ahead as a witness. The suspect is guilty only if the broker
//! takes the witness and then hangs up on the suspect again.

use std::time::{Duration, Instant};

use weirgate_core::RecordId;

use crate::link::{Loss, Reason};

/// Hang-ups before a witness is called: few if it plainly differs from the suspect, else many, since a witness
/// that gets through after an outage arrives out of order.
const STRIKES_IF_DIFFERENT: u32 = 2;
const STRIKES_IF_ALIKE: u32 = 8;
/// How long the queue is given to hand over a witness. A near broker answers a ping sooner than a card reads a page.
const WITNESS_PATIENCE: Duration = Duration::from_secs(1);

/// The inquiry into the oldest undelivered record.
#[derive(Debug, Default)]
pub struct Suspicion {
    suspect: RecordId,
    strikes: u32,
    /// How many witnesses the broker has hung up on too.
    failed_witnesses: usize,
    is_witness_next: bool,
    witness_awaited_until: Option<Instant>,
    /// The broker took a witness on this connection.
    has_evidence: bool,
    on_trial: Option<Trial>,
    /// A witness that has been delivered, and need not be sent again unless the suspect is cleared.
    pub delivered_witness: Option<RecordId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trial {
    Suspect,
    /// The undecided record that is this many places behind the suspect.
    Witness(usize),
}

impl Suspicion {
    /// Until when to wait for a second record, while `oldest` is the only one at hand.
    pub fn awaits_witness(&mut self, oldest: RecordId, now: Instant) -> Option<Instant> {
        let is_wanted = self.suspect == oldest && self.is_witness_next && self.strikes >= STRIKES_IF_DIFFERENT;
        is_wanted
            .then(|| *self.witness_awaited_until.get_or_insert(now + WITNESS_PATIENCE))
            .filter(|until| now < *until)
    }

    /// Chooses what to send alone. `differs` says whether the record so many places behind is plainly unlike `oldest`,
    /// or nothing if there is no such record.
    pub fn next_trial(&mut self, oldest: RecordId, differs: impl Fn(usize) -> Option<bool>) -> Trial {
        self.witness_awaited_until = None;
        if self.suspect != oldest {
            *self = Self { suspect: oldest, delivered_witness: self.delivered_witness, ..Self::default() };
        }
        if differs(self.failed_witnesses + 1).is_none() {
            self.failed_witnesses = 0;
        }
        // Records that are like the suspect probably share its fate, so the first that is not makes a better witness.
        let mut candidates = (self.failed_witnesses + 1..).map_while(|place| Some((place, differs(place)?)));
        let witness = match self.strikes {
            _ if !self.is_witness_next => None,
            STRIKES_IF_ALIKE.. => candidates.clone().find(|(_, differs)| *differs).or_else(|| candidates.next()),
            STRIKES_IF_DIFFERENT.. => candidates.next().filter(|(_, differs)| *differs),
            _ => None,
        };
        *self.on_trial.insert(witness.map_or(Trial::Suspect, |(place, _)| Trial::Witness(place)))
    }

    /// Notes that the broker accepted the record on trial, and says which that was.
    pub fn accepted(&mut self) -> Option<Trial> {
        let trial = self.on_trial.take()?;
        match trial {
            Trial::Suspect => *self = Self::default(),
            Trial::Witness(_) => (self.has_evidence, self.is_witness_next) = (true, false),
        }
        Some(trial)
    }

    /// Notes that the broker refused the record on trial. Says which that was, and whether it is now known to be guilty.
    /// Some brokers hang up after each refusal, so that the records behind get no answer in the ordinary way.
    pub fn refused(&mut self, reason: &Reason) -> Option<(Trial, bool)> {
        let trial = self.on_trial.take()?;
        match trial {
            Trial::Suspect if reason.is_passing() => return Some((trial, false)),
            Trial::Suspect => (self.strikes, self.is_witness_next) = (STRIKES_IF_ALIKE, true),
            Trial::Witness(place) => (self.failed_witnesses, self.is_witness_next) = (place, false),
        }
        Some((trial, trial == Trial::Suspect && self.has_evidence))
    }

    /// The record on trial was not sent after all.
    pub fn adjourn(&mut self) {
        self.on_trial = None;
    }

    /// Gives the reason for a dead letter if the suspect is now known to be guilty.
    pub fn connection_lost(&mut self, loss: &Loss) -> Option<String> {
        let had_evidence = std::mem::take(&mut self.has_evidence);
        match self.on_trial.take().filter(|_| loss.hung_up)? {
            Trial::Witness(place) => (self.failed_witnesses, self.is_witness_next) = (place, false),
            Trial::Suspect => {
                (self.strikes, self.is_witness_next) = (self.strikes + 1, true);
                if had_evidence || loss.reason.as_ref().is_some_and(|reason| reason.code == Reason::TOO_LARGE) {
                    return Some(match &loss.reason {
                        Some(reason) => format!("the broker disconnects when it is sent this record: {reason}"),
                        None => "the broker hangs up each time it is sent this record, and takes others".into(),
                    });
                }
            }
        }
        None
    }
}
