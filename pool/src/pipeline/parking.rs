//! Moves an idle instance out of its sandboxes, and later into any others of its chain.

use super::Pipeline;
use crate::arena::{Diff, ParkingArena};

/// All that is left of an instance's sandboxes.
pub struct Parked {
    pub diff: Diff,
    pub wake_ns: u64,
}

impl Pipeline {
    /// It must be idle. Returns None, and changes nothing, if it cannot be parked.
    pub fn park(&mut self, arena: &mut ParkingArena) -> Option<Parked> {
        let mut diff = Diff::default();
        let is_whole = (0..).zip(&mut self.groups).all(|(index, group)| {
            group
                .sandbox
                .changes(&mut |offset, line| arena.add(&mut diff, [index, offset], line).is_ok())
        });
        if !is_whole {
            arena.clear(diff, |_, _| {});
            return None;
        }
        Some(Parked { diff, wake_ns: self.wake_ns() })
    }

    /// It must be new or recycled. A group that is woken for another's timer asks again for its own.
    pub fn resume(&mut self, parked: Parked, arena: &mut ParkingArena) {
        arena.clear(parked.diff, |[index, offset], line| {
            self.groups[index as usize].sandbox.patch(offset, line)
        });
        self.groups.iter_mut().for_each(|group| group.state.wake_ns = parked.wake_ns);
    }
}
