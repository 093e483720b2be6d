//! Says for each partition whether its calls go ahead, wait or fail.
//!
//! A single host's store opens all its partitions at once, when it gets its files. In a host pool a
//! partition opens once this host owns it and has read its log. The gate is under the lock of the
//! claims, so no read is under way while a partition closes.

use super::Error;
use super::records::{KeyId, PARTITIONS, Partitions, Summary};
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

/// The longest that a call waits for its partition to open, or for its turn to be committed.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(if cfg!(test) { 4 } else { 10 });

#[derive(Clone, Default, PartialEq)]
pub(super) enum Status {
    /// Calls wait.
    #[default]
    Closed,
    Open,
    /// Calls fail at once, for this reason.
    Refused(String),
}

/// One unbroken time for which this host owns a partition.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Tenure {
    pub epoch: u64,
    /// Tells two tenures with the same epoch apart.
    pub number: u64,
}

#[derive(Default)]
pub(super) struct Slot {
    pub status: Status,
    pub tenure: Option<Tenure>,
    /// Why the partition was last closed or failed to open, for the calls that give up.
    pub problem: Option<String>,
    /// When it may next try to open.
    pub retry_at: Option<Instant>,
    /// A control thread is waiting for it to open.
    pub is_wanted: bool,
    /// It has no objects yet, so only a call opens it.
    pub is_vacant: bool,
    /// Its keys' count and size, which are charged to the tenant from when it first opens.
    pub totals: Summary,
    /// The instances whose `Lease::epoch` is below this are from an earlier tenure.
    fenced_below: u64,
    /// The epoch of the last tenure, and what `fenced_below` was during that tenure.
    last: Option<(u64, u64)>,
}

impl Slot {
    pub(super) fn may_retry(&self) -> bool {
        self.retry_at.is_none_or(|time| Instant::now() >= time)
    }
}

pub(super) enum Verdict {
    Go,
    Wait,
    Fail(Error),
}

pub(super) struct Gate {
    slots: Vec<Slot>,
    tenures: u64,
    is_shut: bool,
}

impl Index<u8> for Gate {
    type Output = Slot;

    fn index(&self, partition: u8) -> &Slot {
        &self.slots[usize::from(partition % PARTITIONS)]
    }
}

impl IndexMut<u8> for Gate {
    fn index_mut(&mut self, partition: u8) -> &mut Slot {
        &mut self.slots[usize::from(partition % PARTITIONS)]
    }
}

impl Gate {
    pub(super) fn new() -> Self {
        Self {
            slots: (0..PARTITIONS).map(|_| Slot::default()).collect(),
            tenures: 0,
            is_shut: false,
        }
    }

    pub(super) fn open_all(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.status = Status::Open);
    }

    /// Ends every tenure, and fails every call from now on.
    pub(super) fn shut(&mut self) {
        let status = Status::Refused(Error::closed().to_string());
        self.slots.fill_with(|| Slot { status: status.clone(), ..Slot::default() });
        self.is_shut = true;
    }

    pub(super) fn totals(&self) -> Summary {
        let add = |sum: Summary, Slot { totals, .. }: &Slot| Summary {
            count: sum.count + totals.count,
            size: sum.size + totals.size,
            ..sum
        };
        self.slots.iter().fold(Summary::default(), add)
    }

    pub(super) fn select(&self, wanted: impl Fn(&Slot) -> bool) -> Partitions {
        (0..PARTITIONS).filter(|&partition| wanted(&self[partition])).collect()
    }

    /// Begins a tenure, unless the partition has one with this epoch. `next_instance` is the
    /// `Lease::epoch` that the next instance will get. Returns whether anything changed.
    pub(super) fn own(&mut self, partition: u8, epoch: u64, next_instance: u64) -> bool {
        if self.is_shut || self[partition].tenure.is_some_and(|it| it.epoch == epoch) {
            return false;
        }
        self.disown(partition, next_instance);
        self.tenures += 1;
        let tenure = Tenure { epoch, number: self.tenures };
        let slot = &mut self[partition];
        slot.tenure = Some(tenure);
        // With the same epoch, no other host has had the partition, so its instances are current.
        if let Some((_, fenced_below)) = slot.last.filter(|last| last.0 == epoch) {
            slot.fenced_below = fenced_below;
        }
        true
    }

    /// Ends the tenure, and fences the instances that exist. Returns whether there was a tenure.
    pub(super) fn disown(&mut self, partition: u8, next_instance: u64) -> bool {
        let slot = &mut self[partition];
        let Some(tenure) = slot.tenure else { return false };
        let last = Some((tenure.epoch, slot.fenced_below));
        *slot = Slot { fenced_below: next_instance, last, ..Slot::default() };
        true
    }

    /// What becomes of a call of the instance with this `Lease::epoch`.
    pub(super) fn verdict(&self, id: KeyId, instance: u64) -> Verdict {
        let slot = &self[id.partition()];
        match &slot.status {
            _ if instance < slot.fenced_below => Verdict::Fail(Error::NotOwned(id.partition())),
            Status::Open => Verdict::Go,
            Status::Closed => Verdict::Wait,
            Status::Refused(reason) => Verdict::Fail(Error::Unavailable(reason.clone())),
        }
    }

    /// The error for a call that has been waiting since `since`, if that is too long.
    pub(super) fn timeout(&self, partition: u8, since: Instant) -> Option<Error> {
        (since.elapsed() >= MAX_WAIT).then(|| {
            let seconds = MAX_WAIT.as_secs();
            let cause = self[partition].problem.as_ref().map(|it| format!(": {it}"));
            let cause = cause.unwrap_or_default();
            Error::Unavailable(format!("the store has not been ready for {seconds} s{cause}"))
        })
    }
}
