//! Parking: saves an idle instance as a diff against its snapshots, which frees its sandboxes, and
//! later resumes it in any other sandboxes of the same chain.

use super::{Group, Pipeline};
use crate::arena::{Diff, ParkingArena, Place};

/// The state of a parked instance's sandboxes.
pub struct Parked {
    pub diff: Diff,
    /// The earliest timer of any group, or `NEVER`.
    pub wake_ns: u64,
}

impl Pipeline {
    /// Saves the instance, which must be idle, in `arena`. Returns `None` and changes nothing if
    /// the arena is full, or a sandbox cannot list its changes.
    pub fn park(&mut self, arena: &mut ParkingArena) -> Option<Parked> {
        let mut diff = Diff::default();
        for (group, Group { sandbox, .. }) in (0..).zip(&mut self.groups) {
            let is_saved = sandbox.visit_changes(&mut |offset, line| {
                arena.add(&mut diff, Place { group, offset }, line).is_ok()
            });
            if !is_saved {
                arena.clear(diff, |_, _| {});
                return None;
            }
        }
        Some(Parked { diff, wake_ns: self.wake_ns() })
    }

    /// Loads a parked instance into this pipeline, which must be new or recycled, and frees its
    /// diff.
    pub fn resume(&mut self, parked: Parked, arena: &mut ParkingArena) {
        arena.clear(parked.diff, |place, line| {
            self.groups[place.group as usize].sandbox.patch(place.offset, line)
        });
        // Only the earliest timer was saved, so every group gets that one. A group that is woken
        // early asks again for its own time.
        for group in &mut self.groups {
            group.state.wake_ns = parked.wake_ns;
        }
    }
}
