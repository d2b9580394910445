//! Bounds what a root has open: trees, records and bytes. A mailbox bounds nothing.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use tokio::sync::Notify;
use weirgate_core::memory::fitted;
use weirgate_core::record::Growth;
use weirgate_core::session::AfterCommit;

const MAX_TREES: usize = 64;
const MAX_RECORDS: usize = 16_384;
pub const MAX_BYTES: u64 = 4 << 20;
/// Parsing may make a record many times larger. The limits allow for twice, and credit shrinks with what is beyond.
const USUAL_GROWTH: u64 = 2;
const FIRST_GROWTH: u32 = 4;
const MAX_GROWTH: u64 = 16;

/// What one tree took, and what is to happen when it is durable.
#[derive(Default)]
pub struct Loan {
    pub records: u64,
    pub bytes: u64,
    pub after_commit: Vec<AfterCommit>,
}

pub struct Credit {
    max_bytes: u64,
    loans: RefCell<VecDeque<Loan>>,
    /// Records and bytes.
    lent: Cell<(u64, u64)>,
    growth: Growth,
    repaid: Notify,
}

impl Credit {
    pub fn new(max_bytes: u64, growth: Growth) -> Self {
        growth.set(FIRST_GROWTH);
        Self { max_bytes, loans: RefCell::default(), lent: Cell::default(), growth, repaid: Notify::new() }
    }

    /// Any credit at all is enough for one more batch, so a large one is never starved.
    pub fn is_available(&self) -> bool {
        let (records, bytes) = (self.lent.get().0, self.growth.of(self.lent.get().1));
        self.loans.borrow().len() < MAX_TREES && records < fitted(MAX_RECORDS) as u64 && bytes < self.max_bytes
    }

    pub async fn available(&self) {
        self.wait_until(|| self.is_available()).await;
    }

    pub fn open_trees(&self) -> u64 {
        self.loans.borrow().len() as u64
    }

    pub fn lend(&self, loan: Loan) {
        self.lent.update(|(records, bytes)| (records + loan.records, bytes + loan.bytes));
        self.loans.borrow_mut().push_back(loan);
    }

    /// The oldest trees are durable. Their leaves took `leaf_bytes` of memory.
    pub fn repay(&self, trees: usize, leaf_bytes: u64) {
        let loans: Vec<_> = self.loans.borrow_mut().drain(..trees).collect();
        let usual = loans.iter().map(|loan| loan.bytes).sum::<u64>() * USUAL_GROWTH;
        if let Some(growth) = leaf_bytes.checked_div(usual) {
            self.growth.set((growth.clamp(1, MAX_GROWTH) as u32).max(self.growth.get() / 2));
        }
        for loan in loans {
            self.lent.update(|(records, bytes)| (records - loan.records, bytes - loan.bytes));
            loan.after_commit.into_iter().for_each(|action| action());
        }
        self.repaid.notify_waiters();
    }

    pub async fn wait_until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.repaid.notified().await;
        }
    }
}
