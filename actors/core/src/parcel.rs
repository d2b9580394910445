//! Records on their way out, and the outcome that a sink gives each.
//!
//! A record leaves its queue only when it and all before it have an outcome. Dropping a parcel with a record
//! undecided recalls it and every other parcel of that sink: all are handed over again, in order, from the queue.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::Record;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The destination has acknowledged it.
    Delivered,
    /// It can never be delivered, for this reason. An outage is no such reason.
    Failed(String),
    /// A rule that the user wrote says it is too old.
    Expired(&'static str),
    /// A rule that the user wrote says it is not to be sent.
    Dropped(&'static str),
}

/// The parcels that a sink has been handed since the last recall.
pub struct Round {
    recalled: Cell<bool>,
    wake_shell: Box<dyn Fn()>,
}

impl Round {
    pub fn new(wake_shell: impl Fn() + 'static) -> Rc<Self> {
        Rc::new(Self { recalled: Cell::new(false), wake_shell: Box::new(wake_shell) })
    }

    pub fn recall(&self) {
        self.recalled.set(true);
        (self.wake_shell)();
    }

    pub fn is_recalled(&self) -> bool {
        self.recalled.get()
    }
}

/// The shell's side of a parcel.
pub struct Slip {
    /// The offset of its first record in the queue.
    pub first: u64,
    pub records: Vec<Record>,
    pub outcomes: RefCell<Vec<Option<Outcome>>>,
}

pub struct Parcel {
    slip: Rc<Slip>,
    round: Rc<Round>,
}

impl Parcel {
    pub fn new(first: u64, records: Vec<Record>, round: &Rc<Round>) -> (Self, Rc<Slip>) {
        let slip = Rc::new(Slip { first, outcomes: RefCell::new(vec![None; records.len()]), records });
        (Self { slip: slip.clone(), round: round.clone() }, slip)
    }

    pub fn records(&self) -> &[Record] {
        &self.slip.records
    }

    /// Offsets rise through a queue, from a random start for each data folder. A stored record keeps its own.
    pub fn first_offset(&self) -> u64 {
        self.slip.first
    }

    /// Gives the record at `index` its outcome, in any order.
    pub fn settle(&self, index: usize, outcome: Outcome) {
        self.slip.outcomes.borrow_mut()[index] = Some(outcome);
        (self.round.wake_shell)();
    }

    /// Marks every record that has no outcome yet as delivered.
    pub fn deliver_rest(self) {
        self.slip.outcomes.borrow_mut().iter_mut().for_each(|slot| _ = slot.get_or_insert(Outcome::Delivered));
        (self.round.wake_shell)();
    }

    /// Takes the outcomes from a writing thread. If it succeeded, each record that has none counts as delivered.
    pub fn conclude(self, outcomes: Vec<Option<Outcome>>, has_succeeded: bool) {
        let rest = has_succeeded.then_some(Outcome::Delivered);
        for (slot, outcome) in self.slip.outcomes.borrow_mut().iter_mut().zip(outcomes) {
            *slot = outcome.or_else(|| rest.clone());
        }
        (self.round.wake_shell)();
    }

    /// A sink that keeps parcels must send nothing more from a recalled one, or order would break.
    pub fn is_recalled(&self) -> bool {
        self.round.is_recalled()
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if self.slip.outcomes.borrow().contains(&None) {
            self.round.recall();
        }
    }
}
