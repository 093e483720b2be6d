//! Decides when a booted guest may use the processor. Times are arguments, so tests need no clock.
//!
//! A booted guest never yields, so `cpu_limit` is a leaky bucket. The guest's processor time fills
//! the bucket, which leaks enough for an idle runtime's timers. Data to or from a client empties it.

use std::time::Duration;

/// How long a guest runs on after its last connection, to finish what that connection began.
const GRACE: Duration = Duration::from_millis(200);
/// How often a running guest's processor time is read.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// The bucket leaks one second in this many.
const LEAK_DIVISOR: u32 = 10;

/// What the router has seen since it was last asked.
#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    /// The guest is starting, or has a connection.
    pub is_needed: bool,
    /// The instance has a client, so `cpu_limit` applies. Until then the start timeout does.
    pub is_started: bool,
    /// Data has passed between the guest and a client.
    pub has_progressed: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Pause,
    Resume,
    End,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Running,
    Paused,
    Ended,
}

#[derive(Default)]
pub(super) struct Governor {
    cpu_limit: Duration,
    state: State,
    /// When the guest ceased to be needed, if it is not needed now.
    idle_since: Option<Duration>,
    sampled_at: Duration,
    sampled_cpu_time: Duration,
    /// Whether the time since the last sample is exempt from `cpu_limit`.
    is_excused: bool,
    bucket: Duration,
}

impl Governor {
    pub(super) fn new(cpu_limit: Duration) -> Self {
        Self { cpu_limit, ..Self::default() }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.state != State::Running
    }

    /// When `decide` must be called again.
    pub(super) fn due(&self) -> Option<Duration> {
        (!self.is_paused()).then_some(self.sampled_at + SAMPLE_INTERVAL)
    }

    /// `cpu_time` reads all the processor time that the guest has used.
    pub(super) fn decide(
        &mut self,
        now: Duration,
        activity: Activity,
        cpu_time: impl FnOnce() -> Duration,
    ) -> Option<Action> {
        self.idle_since = if activity.is_needed { None } else { self.idle_since.or(Some(now)) };
        self.is_excused |= activity.has_progressed || !activity.is_started;
        match self.state {
            State::Paused if activity.is_needed => {
                self.state = State::Running;
                Some(Action::Resume)
            }
            State::Running if now >= self.sampled_at + SAMPLE_INTERVAL => {
                self.sample(now, cpu_time());
                if self.bucket > self.cpu_limit {
                    self.state = State::Ended;
                    Some(Action::End)
                } else if self.idle_since.is_some_and(|since| now >= since + GRACE) {
                    self.state = State::Paused;
                    Some(Action::Pause)
                } else {
                    None
                }
            }
            _ => None,
        }
    }

    fn sample(&mut self, now: Duration, cpu_time: Duration) {
        let used = cpu_time.saturating_sub(self.sampled_cpu_time);
        let leaked = (now - self.sampled_at) / LEAK_DIVISOR;
        self.bucket = if std::mem::take(&mut self.is_excused) {
            Duration::ZERO
        } else {
            (self.bucket + used).saturating_sub(leaked)
        };
        self.sampled_at = now;
        self.sampled_cpu_time = cpu_time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVING: Activity = Activity { is_needed: true, is_started: true, has_progressed: false };

    /// Runs a guest that uses `percent` of a core for a minute, and lists the actions with their
    /// times in milliseconds.
    fn actions(percent: u32, activity: impl Fn(u64) -> Activity) -> Vec<(u64, Action)> {
        let mut governor = Governor::new(Duration::from_secs(1));
        let step = |millis| {
            let now = Duration::from_millis(millis);
            Some((millis, governor.decide(now, activity(millis), || now * percent / 100)?))
        };
        (0..60_000).step_by(10).filter_map(step).collect()
    }

    #[test]
    fn only_a_busy_guest_that_serves_no_client_is_ended() {
        assert_eq!(actions(100, |_| SERVING), [(1200, Action::End)]);
        assert_eq!(actions(9, |_| SERVING), []);
        assert_eq!(actions(100, |at| Activity { has_progressed: at % 900 == 0, ..SERVING }), []);
        assert_eq!(actions(100, |_| Activity { is_started: false, ..SERVING }), []);
    }

    #[test]
    fn a_guest_is_paused_between_connections() {
        let activity = |at| Activity { is_needed: !(1000..5000).contains(&at), ..SERVING };
        assert_eq!(actions(1, activity), [(1200, Action::Pause), (5000, Action::Resume)]);
    }
}
