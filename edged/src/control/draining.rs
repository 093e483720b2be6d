//! A host's orderly stop, up to the moment at which its workers may be stopped.
//!
//! The host takes no new clients, waits for the requests in flight, and then gives notice to the
//! instances that have asked for it. `shard::stopping` decides what is in flight. There is no way
//! back from a drain.

use crate::control::protocol::DrainReply;
use crate::control::state::Control;
use crate::datapath::worker::StopPhase;
use anyhow::Result;
use std::thread;
use std::time::{Duration, Instant};

/// How long all instances together get for their notice. It is the longest `stop_grace`.
pub(crate) const NOTICE_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A worker looks at all its instances in each poll, so a pause lasts at least this many polls.
const PAUSE_FACTOR: u32 = 8;
/// A call or a connection that is passing between two workers shows on neither, so one idle poll is
/// not enough.
const IDLE_POLLS: usize = 2;

impl Control {
    /// Returns once the host can end. Requests in flight get up to `timeout`.
    pub(crate) fn drain(&self, timeout: Duration) -> Result<DrainReply> {
        self.registry().stop_accepting()?;
        let has_finished = self.run_phase(StopPhase::Finishing, timeout);
        self.run_phase(StopPhase::GivingNotice, NOTICE_TIMEOUT);
        self.peers.await_sent();
        self.registry().flush_log();
        self.loader.log.await_printer();
        Ok(DrainReply { has_finished })
    }

    /// Returns whether the workers finished the phase in time.
    fn run_phase(&self, phase: StopPhase, timeout: Duration) -> bool {
        let start = Instant::now();
        loop {
            let poll_start = Instant::now();
            if (0..IDLE_POLLS).all(|_| !self.registry().approach_stop(phase)) {
                return true;
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return false };
            thread::sleep(POLL_INTERVAL.max(PAUSE_FACTOR * poll_start.elapsed()).min(left));
        }
    }
}
