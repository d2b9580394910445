//! Spreads messages evenly, since a service counts them by the second and a burst would overstep its limit.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// How much unused allowance is kept. It makes up for timers that fire late.
const SLACK: Duration = Duration::from_millis(10);

pub struct RateLimit {
    interval: Duration,
    /// When the next message may go.
    next: Instant,
}

impl RateLimit {
    pub fn new(per_second: NonZeroU32, now: Instant) -> Self {
        // Slowed by the slack, so that catching up never puts more than the limit into one second.
        let span = (Duration::from_secs(1) + SLACK).as_nanos() as u64;
        Self { interval: Duration::from_nanos(span.div_ceil(per_second.get().into())), next: now }
    }

    /// How many messages may go now, or else how long to wait.
    pub fn allowance(&self, now: Instant) -> Result<usize, Duration> {
        let late = now.checked_duration_since(self.next).ok_or_else(|| self.next - now)?;
        Ok((late.min(SLACK).as_nanos() / self.interval.as_nanos()) as usize + 1)
    }

    pub fn spend(&mut self, messages: usize, now: Instant) {
        self.next = self.next.max(now.checked_sub(SLACK).unwrap_or(now)) + self.interval * messages as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_second_holds_more_than_the_limit_even_after_a_pause() {
        for rate in [1, 7, 100, 5000] {
            let start = Instant::now();
            let (mut limit, mut sent) = (RateLimit::new(rate.try_into().unwrap(), start), Vec::new());
            for millis in (0..3000).chain(8000..11_000).step_by(3) {
                let now = start + Duration::from_millis(millis);
                let allowed = limit.allowance(now).unwrap_or_default();
                limit.spend(allowed, now);
                sent.extend(std::iter::repeat_n(millis, allowed));
            }
            assert!(sent.windows(rate as usize + 1).all(|run| run[rate as usize] - run[0] >= 1000), "{rate}");
            assert!(sent.len() as f64 >= f64::from(rate) * 6.0 * 0.98, "{rate}: {}", sent.len());
        }
    }
}
