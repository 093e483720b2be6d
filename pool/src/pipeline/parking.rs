//! Moves an idle instance out of its sandboxes, and later into any others of its chain.

use super::Pipeline;
use crate::shelf::{Parcel, Shelf};

/// All that is left of an instance's sandboxes.
pub struct Parked {
    pub parcel: Parcel,
    pub wake_ns: u64,
}

impl Pipeline {
    /// It must be idle. Returns None, and changes nothing, if it cannot be parked.
    pub fn park(&mut self, shelf: &mut Shelf) -> Option<Parked> {
        let mut parcel = Parcel::default();
        let is_whole = (0..).zip(&mut self.groups).all(|(index, group)| {
            group
                .sandbox
                .changes(&mut |offset, line| shelf.add(&mut parcel, [index, offset], line).is_ok())
        });
        if !is_whole {
            shelf.clear(parcel, |_, _| {});
            return None;
        }
        Some(Parked { parcel, wake_ns: self.wake_ns() })
    }

    /// It must be new or recycled. A group that is woken for another's timer asks again for its own.
    pub fn resume(&mut self, parked: Parked, shelf: &mut Shelf) {
        shelf.clear(parked.parcel, |[index, offset], line| {
            self.groups[index as usize].sandbox.patch(offset, line)
        });
        self.groups.iter_mut().for_each(|group| group.state.wake_ns = parked.wake_ns);
    }
}
