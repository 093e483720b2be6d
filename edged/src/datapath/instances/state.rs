//! The states of an instance, and a count and a list of the instances in each.
//!
//! docs/architecture.md has the diagram.

use pool::list::{Links, List};
use strum::EnumCount;

/// Where an instance is in its life.
///
/// A client is *established* once it has sent more than one packet or has proved its address. The
/// instances of other clients are parked and evicted first, since a spoofed packet can create one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount)]
#[cfg_attr(test, derive(Hash, strum::VariantArray))]
pub enum State {
    /// Admitted, and waiting for its first sandboxes. Its packets are queued in a backlog.
    Waiting,

    /// Has just been given sandboxes. The caller is about to put it in the scheduler.
    Attached,
    /// In the scheduler, for its first turn in its present sandboxes.
    Fresh,
    /// In the scheduler, for a later turn.
    Runnable,
    /// In the scheduler's background class, because it has overrun its deadline.
    Background,
    /// Taking its turn on the worker's core.
    Running,
    /// Its microVM is at work on a thread of its own. An event or a timer schedules it again.
    AwaitingMicroVm,
    /// Has work, but got no turn, because the writer of its chain's access log has fallen behind.
    AwaitingAccessLog,

    /// Idle in its sandboxes, and may be parked. Its client is not established.
    IdleUnestablished,
    /// Idle in its sandboxes, and may be parked. Its client is established.
    IdleEstablished,
    /// Idle in its sandboxes, and too large to be parked in one slice. Each round saves some more.
    Parking,
    /// Idle, and keeps its sandboxes: its chain does not park, or the attempt to park it failed.
    Unparkable,

    /// Parked with nothing to do. Its client is not established.
    ParkedUnestablished,
    /// Parked with nothing to do. Its client is established.
    ParkedEstablished,
    /// Parked with only a close or a timer to handle, for which `shard::housekeeping` will wake it.
    ParkedDeferred,
    /// Parked and in the scheduler. It asks for sandboxes when its turn comes.
    ParkedRunnable,
    /// Parked, and found no sandboxes at its turn. The shard wakes it when some are free, ahead of
    /// the packets in the backlogs.
    ParkedBlocked,
}

use State::*;

impl State {
    pub const PARKED: [Self; 5] =
        [ParkedUnestablished, ParkedEstablished, ParkedDeferred, ParkedRunnable, ParkedBlocked];

    /// Whether the scheduler holds a job for the instance.
    pub fn is_in_scheduler(self) -> bool {
        matches!(self, Fresh | Runnable | Background | ParkedRunnable)
    }

    /// Whether the instance will get a turn without being scheduled again.
    pub fn has_turn_coming(self) -> bool {
        self.is_in_scheduler() || self == ParkedBlocked
    }

    /// Whether the instances in this state are kept in a list. The other states only need a count.
    pub(super) fn is_listed(self) -> bool {
        match self {
            IdleUnestablished | IdleEstablished | Parking | Unparkable => true,
            ParkedUnestablished | ParkedEstablished | ParkedDeferred | ParkedBlocked => true,
            AwaitingAccessLog => true,
            Waiting | Attached | Fresh | Runnable | Background | Running => false,
            AwaitingMicroVm | ParkedRunnable => false,
        }
    }

    /// The transitions of the state machine. An instance may also end in any state that is not
    /// `is_in_scheduler`.
    pub(super) fn successors(self) -> &'static [Self] {
        match self {
            Waiting => &[Attached, ParkedUnestablished, ParkedEstablished],
            Attached => &[Fresh],
            Fresh | Runnable | Background => &[Running],
            Running => &[
                Runnable,
                Background,
                AwaitingMicroVm,
                AwaitingAccessLog,
                IdleUnestablished,
                IdleEstablished,
                Unparkable,
            ],
            AwaitingMicroVm | AwaitingAccessLog => &[Runnable, Background],
            IdleUnestablished => &[Runnable, Parking, ParkedUnestablished, Unparkable],
            IdleEstablished => &[Runnable, Parking, ParkedEstablished, Unparkable],
            Parking => &[Runnable, ParkedUnestablished, ParkedEstablished, Unparkable],
            Unparkable => &[Runnable, Parking],
            ParkedUnestablished | ParkedEstablished => &[Attached, ParkedRunnable, ParkedDeferred],
            ParkedDeferred => &[Attached, ParkedRunnable],
            ParkedRunnable => &[Fresh, ParkedBlocked],
            ParkedBlocked => &[Attached],
        }
    }
}

/// How many instances are in each state and, for the listed states, which. Each list is in the
/// order in which its instances entered the state.
pub(super) struct StateIndex {
    counts: [usize; State::COUNT],
    lists: [List; State::COUNT],
    links: Links,
}

impl StateIndex {
    pub fn new(capacity: usize) -> Self {
        Self {
            counts: [0; State::COUNT],
            lists: [List::default(); State::COUNT],
            links: Links::new(capacity),
        }
    }

    pub fn add(&mut self, id: u32, state: State) {
        self.counts[state as usize] += 1;
        if state.is_listed() {
            self.links.push(&mut self.lists[state as usize], id);
        }
    }

    pub fn remove(&mut self, id: u32, state: State) {
        self.counts[state as usize] -= 1;
        if state.is_listed() {
            self.links.remove(&mut self.lists[state as usize], id);
        }
    }

    pub fn count(&self, state: State) -> usize {
        self.counts[state as usize]
    }

    pub fn oldest(&self, state: State) -> Option<u32> {
        debug_assert!(state.is_listed());
        self.lists[state as usize].first()
    }
}
