//! Carries pipes through a reload: the old daemon saves each end that it holds, and its successor
//! makes the pipes again.

use super::{BUFFER_SIZE, ENDED, End, Label, OPEN, Pipes, RESET, unpack};
use crate::Doorbell;
use bytemuck::{Pod, Zeroable};
use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, atomic::Ordering::SeqCst};
use std::{io, slice};

/// A whole pipe, and one of its ends. The unread bytes follow, those of side 0 first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    /// Tells the pipe from all others.
    name: [u64; 2],
    label: Label,
    /// This and the next two are indexed by side.
    unread: [u32; 2],
    states: [u8; 2],
    is_idle: [u8; 2],
    side: u32,
}

impl End {
    /// The most bytes that `save` adds.
    pub const MAX_SAVED_SIZE: usize = size_of::<Header>() + 2 * BUFFER_SIZE;

    /// Appends this end and its pipe to `out`. Neither end may be in use, now or later.
    pub fn save(&self, out: &mut Vec<u8>) {
        let sides = &self.shared().sides;
        let unread = sides.each_ref().map(|side| unpack(side.unread.load(SeqCst)));
        let header = Header {
            name: [Arc::as_ptr(&self.arena).addr() as u64, u64::from(self.index / 2)],
            label: self.label(),
            unread: unread.each_ref().map(|range| range.len() as u32),
            states: sides.each_ref().map(|side| side.state.load(SeqCst)),
            is_idle: sides.each_ref().map(|side| side.is_idle.load(SeqCst).into()),
            side: self.index % 2,
        };
        out.extend_from_slice(bytemuck::bytes_of(&header));
        for (range, index) in unread.into_iter().zip(self.index & !1..) {
            let start = self.buffer(index, range.start);
            // SAFETY: the range is within the buffer, and its writer only appends to unread bytes.
            out.extend_from_slice(unsafe { slice::from_raw_parts(start, range.len()) });
        }
    }
}

/// Makes pipes from what `End::save` wrote. Dropping the restorer drops the ends that nobody has
/// asked for, as their holders had done.
pub struct Restorer {
    doorbells: Arc<[Doorbell]>,
    pipes: Option<Pipes>,
    /// By the pipe's name, and then by side.
    unclaimed: HashMap<[u64; 2], [Option<End>; 2]>,
}

impl Restorer {
    const PIPES_PER_ARENA: usize = 4096;

    pub fn new(doorbells: Arc<[Doorbell]>) -> Self {
        Self { doorbells, pipes: None, unclaimed: HashMap::new() }
    }

    /// Returns the end that `saved` stands for. Each end can be had once.
    pub fn restore(&mut self, saved: &[u8]) -> io::Result<End> {
        let damaged = || io::Error::other("a saved pipe is damaged");
        let (header, bytes) = saved.split_at_checked(size_of::<Header>()).ok_or_else(damaged)?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        let ends = match self.unclaimed.entry(header.name) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let ends = open(&mut self.pipes, &self.doorbells)?;
                new.insert(fill(ends, &header, bytes).ok_or_else(damaged)?.map(Some))
            }
        };
        ends.get_mut(header.side as usize).and_then(Option::take).ok_or_else(damaged)
    }
}

fn open(pipes: &mut Option<Pipes>, doorbells: &Arc<[Doorbell]>) -> io::Result<[End; 2]> {
    loop {
        if let Some(ends) = pipes.as_mut().and_then(Pipes::open) {
            return Ok(ends.into());
        }
        let new = Pipes::new(Restorer::PIPES_PER_ARENA, doorbells.clone())?;
        // The arena is never freed, since its last end may be dropped by a worker.
        std::mem::forget(new.arena.clone());
        *pipes = Some(new);
    }
}

/// Gives a new pipe the bytes and the states of a saved one.
fn fill(mut ends: [End; 2], header: &Header, mut bytes: &[u8]) -> Option<[End; 2]> {
    for (end, len) in ends.iter_mut().zip(header.unread) {
        let unread = bytes.split_off(..len as usize)?;
        end.write(unread).ok().filter(|&written| written == unread.len())?;
    }
    for (side, end) in ends.iter().enumerate() {
        // An end that had been closed is ended here, and closed when the restorer drops it.
        let state = match header.states[side] {
            state @ (OPEN | RESET) => state,
            _ => ENDED,
        };
        end.own().state.store(state, SeqCst);
        end.own().is_idle.store(header.is_idle[side] != 0, SeqCst);
    }
    ends[0].set_label(header.label);
    Some(ends)
}
