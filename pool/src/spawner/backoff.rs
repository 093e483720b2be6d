//! Exponential back-off, for a warm pool whose sandboxes the spawner fails to make.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_millis(10);
/// The cap on the delay, which bounds how long a warm pool waits once a shortage has ended.
const LONGEST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Backoff {
    /// Zero unless the last attempt failed.
    delay: Duration,
    retry_at: Option<Instant>,
}

impl Backoff {
    pub fn succeed(&mut self) {
        *self = Self::default();
    }

    pub fn fail(&mut self, now: Instant) {
        self.delay = (self.delay * 2).clamp(SHORTEST, LONGEST);
        self.retry_at = Some(now + self.delay);
    }

    /// The time of the next attempt, or `None` if one may be made at `now`.
    pub fn wait_until(&self, now: Instant) -> Option<Instant> {
        self.retry_at.filter(|&due| due > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_limit_and_a_success_ends_it() {
        let (mut backoff, now) = (Backoff::default(), Instant::now());
        for milliseconds in [10, 20, 40, 80, 160, 320, 500, 500] {
            backoff.fail(now);
            let due = now + Duration::from_millis(milliseconds);
            assert_eq!((backoff.wait_until(now), backoff.wait_until(due)), (Some(due), None));
        }
        backoff.succeed();
        assert_eq!(backoff.wait_until(now), None);
        backoff.fail(now);
        assert_eq!(backoff.wait_until(now), Some(now + SHORTEST));
    }
}
