//! Chooses how a root's commits go, so that light traffic costs little flash and no sender is slowed.

use std::time::{Duration, Instant};

use weirgate_store::Commit;

/// Where nobody waits, small commits are this far apart.
const GATHERING: Duration = Duration::from_secs(1);
/// A commit of this many bytes uses its pages well.
const LARGE_BYTES: u64 = 64 << 10;
/// How many commits go at once after gathering gained nothing, as when the next input depends on the last output.
const SPARED_COMMITS: u32 = 16;

/// What comes this soon after an acknowledgement may have been waiting for it.
const HARD_ON_THE_HEELS: Duration = Duration::from_millis(5);
/// A sender that has seemed to wait for this long is answered from the disk, which is quicker than a far destination.
const FIRST_SUSPICION: Duration = Duration::from_millis(250);
const SUSPICION_AFTER_FALSE_ALARM: Duration = Duration::from_secs(10);

/// A sender that sends nothing more for this long may have filled its window, and is not tried again for a while.
const SILENCE: Duration = Duration::from_millis(250);
const REST_AFTER_SILENCE: Duration = Duration::from_secs(60);

pub enum Way {
    /// The light path.
    Offer,
    /// Wait this much longer for more to share the write.
    Gather(Duration),
    Store,
}

pub struct Pace {
    last_arrival: Option<Instant>,
    fell_silent_at: Option<Instant>,
    last_stored: Option<Instant>,
    spared: u32,
    refused_at: Option<Instant>,
    last_answer: Option<Instant>,
    /// Since when each commit has followed hard on an acknowledgement, and how many were stored for that reason.
    hurried: Option<(Instant, u32)>,
    suspicion: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        let (last_arrival, fell_silent_at, last_stored, refused_at, last_answer, hurried) = Default::default();
        Self {
            last_arrival,
            fell_silent_at,
            last_stored,
            spared: 4,
            refused_at,
            last_answer,
            hurried,
            suspicion: FIRST_SUSPICION,
        }
    }
}

impl Pace {
    pub fn choose(&mut self, commit: &Commit, may_offer: bool, may_gather: bool, now: Instant) -> Way {
        if commit.bytes() >= LARGE_BYTES || !commit.spilled.is_empty() {
            return Way::Store;
        }
        if may_offer && commit.is_deliverable() && self.chooses_delivery(commit.is_awaited, now) {
            return Way::Offer;
        }
        // What a queue's reader passes on has waited once already.
        let is_wanted = commit.can_wait() || commit.release.is_some() && !commit.appends.is_empty();
        let wait = match commit.is_awaited {
            _ if is_wanted || !may_gather => None,
            true if commit.needs_storage && !commit.is_urgent => self.keeps_sender_waiting_for(now),
            true => None,
            false => self.gathers_for(now),
        };
        wait.map_or(Way::Store, Way::Gather)
    }

    /// Whether to try the light path. A sender with a full window would get no more than one window a round trip.
    fn chooses_delivery(&mut self, is_awaited: bool, now: Instant) -> bool {
        let is_hurried = is_awaited && self.last_answer.is_some_and(|answer| now - answer < HARD_ON_THE_HEELS);
        if is_hurried {
            let (since, stored) = self.hurried.get_or_insert((now, 0));
            if now - *since >= self.suspicion {
                *stored += 1;
                return false;
            }
        } else if let Some((_, stored @ 1..)) = self.hurried.take() {
            self.suspicion = if stored < 3 { SUSPICION_AFTER_FALSE_ALARM } else { FIRST_SUSPICION };
        }
        self.refused_at.is_none_or(|refused| now - refused >= GATHERING)
    }

    /// How much longer a small commit that nobody waits for should gather.
    fn gathers_for(&self, now: Instant) -> Option<Duration> {
        let wait = (self.last_stored? + GATHERING).checked_duration_since(now)?;
        (self.spared == 0 && !wait.is_zero()).then_some(wait)
    }

    /// The same for a commit that its sender waits for, and that is not urgent. It gathers only while more keeps coming.
    fn keeps_sender_waiting_for(&mut self, now: Instant) -> Option<Duration> {
        let is_resting = self.fell_silent_at.is_some_and(|silence| now - silence < REST_AFTER_SILENCE);
        let wait = self.gathers_for(now).filter(|_| !is_resting)?;
        let patience = (self.last_arrival? + SILENCE).saturating_duration_since(now);
        if patience.is_zero() {
            self.fell_silent_at = Some(now);
            return None;
        }
        Some(wait.min(patience))
    }

    pub fn note_arrival(&mut self, now: Instant) {
        self.last_arrival = Some(now);
    }

    pub fn note_stored(&mut self, bytes: u64, gathered_in_vain: bool, now: Instant) {
        self.last_stored = Some(now);
        self.spared = match self.spared {
            _ if gathered_in_vain => SPARED_COMMITS,
            // The last piece of a flood is not kept waiting.
            spared if bytes >= LARGE_BYTES => spared.max(4),
            spared => spared.saturating_sub(1),
        };
    }

    pub fn note_refusal(&mut self, now: Instant) {
        self.refused_at = Some(now);
    }

    pub fn note_answer(&mut self, now: Instant) {
        self.last_answer = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    #[test]
    fn a_sender_that_waits_for_each_answer_is_soon_answered_from_the_disk() {
        let (mut pace, mut now) = (Pace::default(), Instant::now());
        let delivered = (0..1000).filter(|_| {
            let is_delivered = pace.chooses_delivery(true, now);
            now += MILLISECOND * if is_delivered { 100 } else { 10 };
            pace.note_answer(now);
            now += MILLISECOND;
            is_delivered
        });
        assert_eq!(delivered.count(), 4);
    }

    #[test]
    fn a_steady_sender_whose_period_divides_the_round_trip_is_seldom_stored() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let mut answers = Vec::new();
        let stored = (0..1200).filter(|number| {
            let now = start + MILLISECOND * 50 * *number;
            answers.extract_if(.., |answer| *answer <= now).for_each(|answer| pace.note_answer(answer));
            let is_delivered = pace.chooses_delivery(true, now);
            if !is_delivered {
                answers.clear();
            }
            answers.push(now + MILLISECOND * if is_delivered { 99 } else { 10 });
            !is_delivered
        });
        assert_eq!(stored.count(), 6);
    }

    /// Gives the records that a sender with this window gets rid of in a minute, and the commits that it takes.
    fn minute_of_outage(window: u32, every: u32) -> (u32, u32) {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let (mut sent, mut unanswered, mut commits) = (0, 0, 0);
        for millisecond in 0..60_000 {
            let now = start + MILLISECOND * millisecond;
            if unanswered < window && sent * every <= millisecond {
                (sent, unanswered) = (sent + 1, unanswered + 1);
                pace.note_arrival(now);
            }
            if unanswered > 0 && pace.keeps_sender_waiting_for(now).is_none() {
                pace.note_stored(100, false, now);
                (unanswered, commits) = (0, commits + 1);
            }
        }
        (sent, commits)
    }

    #[test]
    fn in_an_outage_a_steady_sender_shares_its_commits_and_one_with_a_small_window_is_hardly_slowed() {
        assert_eq!(minute_of_outage(100, 50), (1200, 63));
        for window in [1, 10, 20] {
            assert!(minute_of_outage(window, 1).0 > 59_500);
            assert_eq!(minute_of_outage(window, 40).0, 1500);
        }
    }

    #[test]
    fn commits_gather_once_they_are_frequent_unless_that_gains_nothing() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        let at_once = |pace: &mut Pace| {
            let commit = || pace.gathers_for(now).is_none().then(|| pace.note_stored(100, false, now));
            std::iter::from_fn(commit).count()
        };
        assert_eq!(at_once(&mut pace), 4);
        assert_eq!(pace.gathers_for(now + MILLISECOND * 300), Some(MILLISECOND * 700));
        assert_eq!(pace.gathers_for(now + GATHERING), None);
        pace.note_stored(100, true, now);
        assert_eq!(at_once(&mut pace), SPARED_COMMITS as usize);
    }
}
