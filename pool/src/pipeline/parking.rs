//! Parking: saves an idle instance as a diff against its snapshots, which frees its sandboxes, and
//! later resumes it in any other sandboxes of the same chain. Both go a slice at a time.

use super::{Pipeline, SLICE};
use crate::arena::{Diff, ParkingArena, Place};
use crate::slice::{Slice, Stop};
use std::time::Duration;

/// The state of a parked instance's sandboxes.
pub struct Parked {
    pub diff: Diff,
    /// The earliest timer of any group, or `NEVER`.
    pub wake_ns: u64,
}

/// A move between a pipeline's sandboxes and the arena that has begun and not finished.
pub(super) enum Transfer {
    /// `diff` has the changes below `next_page` of the group `group`, and those of earlier groups.
    Parking { diff: Diff, group: u8, next_page: u32 },
    /// `diff` has the lines that have yet to be written to the sandboxes, after `slices` slices.
    Resuming { diff: Diff, slices: u32 },
}

impl Transfer {
    pub(super) fn size(&self) -> usize {
        let (Self::Parking { diff, .. } | Self::Resuming { diff, .. }) = self;
        diff.size()
    }

    /// About how long an unfinished resume has taken so far.
    pub(super) fn time_resuming(&self) -> Duration {
        match self {
            Self::Resuming { slices, .. } => SLICE * *slices,
            Self::Parking { .. } => Duration::ZERO,
        }
    }
}

impl Pipeline {
    /// Saves one more slice of the instance, which must be idle, in `arena`. This fails, and changes
    /// nothing, if the arena is full or a sandbox cannot list its changes.
    pub fn park(&mut self, arena: &mut ParkingArena) -> Result<Parked, Stop> {
        let (mut diff, first_group, mut next_page) = match self.transfer.take() {
            Some(Transfer::Parking { diff, group, next_page }) => (diff, group, next_page),
            None => (Diff::default(), 0, 0),
            resuming => {
                self.transfer = resuming;
                return Err(Stop::Failed);
            }
        };
        let mut slice = Slice::default();
        for group in first_group..self.groups.len() as u8 {
            let mut save =
                |address, line: &_| arena.add(&mut diff, Place::new(group, address), line).is_ok();
            let sandbox = &mut self.groups[usize::from(group)].sandbox;
            match sandbox.visit_changes(&mut next_page, &mut slice, &mut save) {
                Ok(()) => next_page = 0,
                Err(Stop::SliceEnded) => {
                    self.transfer = Some(Transfer::Parking { diff, group, next_page });
                    return Err(Stop::SliceEnded);
                }
                Err(Stop::Failed) => {
                    arena.discard(diff);
                    return Err(Stop::Failed);
                }
            }
        }
        Ok(Parked { diff, wake_ns: self.wake_ns() })
    }

    /// Gives a parked instance to this pipeline, which must be new or recycled. Messages can be
    /// pushed at once, and `prepare_to_run` loads the instance's memory.
    pub fn resume(&mut self, parked: Parked) {
        self.transfer = Some(Transfer::Resuming { diff: parked.diff, slices: 0 });
        // Only the earliest timer was saved, so every group gets that one. A group that is woken
        // early asks again for its own time.
        for group in &mut self.groups {
            group.state.wake_ns = parked.wake_ns;
        }
    }

    /// Must succeed before `advance`. Loads one more slice of an instance that is being resumed, or
    /// gives up parking one that was being parked.
    pub fn prepare_to_run(&mut self, arena: &mut ParkingArena) -> Result<(), Stop> {
        if let Some(Transfer::Resuming { diff, slices }) = &mut self.transfer {
            *slices += 1;
            let mut slice = Slice::default();
            arena.drain(diff, |place, line| {
                self.groups[place.group()].sandbox.patch(place.address(), line, &mut slice)
            })?;
        }
        self.abandon_transfer(arena);
        Ok(())
    }

    /// Frees what an unfinished park or resume holds in the arena. An instance that was being
    /// resumed is lost by this.
    pub fn abandon_transfer(&mut self, arena: &mut ParkingArena) {
        if let Some(Transfer::Parking { diff, .. } | Transfer::Resuming { diff, .. }) =
            self.transfer.take()
        {
            arena.discard(diff);
        }
    }
}
