//! Recognises this client's own messages where No Local cannot be asked for: under 3.1.1, or a shared subscription.
//!
//! Each message sent cancels one that arrives with the same topic and payload. If that one is somebody else's, the
//! echo takes its place, so the count is right either way.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::stable_hash;

/// An echo that has not come by now was probably never sent, and must not cancel a later message.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 1 << 15;
/// Enough of a payload to tell it from others of its size, without reading a file twice.
pub const SAMPLED_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Echoes {
    sent: VecDeque<(u64, Instant)>,
    /// For each fingerprint, how often it is in `sent`, and how many of those have not come back.
    counts: HashMap<u64, (u32, u32)>,
}

pub fn fingerprint(topic: &str, payload: &[u8], size: u64) -> u64 {
    stable_hash(stable_hash(size, topic.as_bytes()), &payload[..payload.len().min(SAMPLED_BYTES)])
}

impl Echoes {
    pub fn expect(&mut self, fingerprint: u64, now: Instant) {
        self.forget_old(now);
        self.sent.push_back((fingerprint, now));
        let (sent, awaited) = self.counts.entry(fingerprint).or_default();
        (*sent, *awaited) = (*sent + 1, *awaited + 1);
    }

    pub fn cancels(&mut self, topic: &str, payload: &[u8], now: Instant) -> bool {
        self.forget_old(now);
        if self.sent.is_empty() {
            return false;
        }
        let counts = self.counts.get_mut(&fingerprint(topic, payload, payload.len() as u64));
        counts.filter(|(_, awaited)| *awaited > 0).map(|(_, awaited)| *awaited -= 1).is_some()
    }

    fn forget_old(&mut self, now: Instant) {
        while let Some(&(fingerprint, at)) = self.sent.front()
            && (now - at > PATIENCE || self.sent.len() > MAX_REMEMBERED)
        {
            self.sent.pop_front();
            if let Some((sent @ 2.., awaited)) = self.counts.remove(&fingerprint) {
                self.counts.insert(fingerprint, (sent - 1, awaited.min(sent - 1)));
            }
        }
    }
}
