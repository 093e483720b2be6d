//! The guest's ends of its two rings. The host may rewind an empty ring while the guest has yielded.
//!
//! The outbox's newest messages stay unpublished until `publish`, so that consecutive writes to one
//! stream can share a message.

use super::abi::{self, HEADER_SIZE, Header, RING_SLOTS, SLOT};
use super::{read_control, write_control};
use core::sync::atomic::{Ordering, compiler_fence};

/// Slots that data and log lines leave free for control messages, and that those leave free for a
/// timer, an exit or a crash.
const DATA_RESERVE: usize = 64;
const CONTROL_RESERVE: usize = 24;

/// The slots after the outbox's head that are filled, and the offset among them of the last message.
/// Both are in the control block, and 0 whenever the guest has yielded.
const UNPUBLISHED: usize = abi::LAYER_SCRATCH + 64;
const LAST_MESSAGE: usize = UNPUBLISHED + size_of::<usize>();

fn slots_for(len: usize) -> usize {
    (HEADER_SIZE + len).div_ceil(SLOT)
}

fn slot(ring: usize, index: usize) -> *mut Header {
    (ring + index % RING_SLOTS * SLOT) as *mut Header
}

fn index(offset: usize) -> usize {
    read_control::<u32>(offset) as usize
}

/// The oldest message in the inbox, which stays there until `release`.
pub fn peek() -> Option<(Header, &'static [u8])> {
    loop {
        let tail = index(abi::INBOX_TAIL);
        if tail == index(abi::INBOX_HEAD) {
            return None;
        }
        compiler_fence(Ordering::Acquire);
        let first = slot(abi::INBOX, tail);
        // SAFETY: the host has put a whole message there, which never wraps.
        let header = unsafe { first.read() };
        if header.event != abi::EVENT_PAD {
            // SAFETY: as above.
            let body = unsafe { core::slice::from_raw_parts(first.add(1).cast(), header.len as _) };
            return Some((header, body));
        }
        write_control(abi::INBOX_TAIL, (tail + 1).next_multiple_of(RING_SLOTS) as u32);
    }
}

pub fn release(header: Header) {
    compiler_fence(Ordering::Release);
    let tail = index(abi::INBOX_TAIL) + slots_for(header.len as usize);
    write_control(abi::INBOX_TAIL, tail as u32);
}

/// The index after the outbox's last message, and how many slots are free.
fn end_and_room() -> (usize, usize) {
    let end = index(abi::OUTBOX_HEAD) + read_control::<usize>(UNPUBLISHED);
    let used = (end as u32).wrapping_sub(index(abi::OUTBOX_TAIL) as u32);
    (end, RING_SLOTS - used as usize)
}

fn put(header: Header, body: &[u8], reserve: usize) -> bool {
    let (end, room) = end_and_room();
    let (needed, to_wrap) = (slots_for(body.len()), RING_SLOTS - end % RING_SLOTS);
    let padding = if needed > to_wrap { to_wrap } else { 0 };
    if padding + needed + reserve > room {
        return false;
    }
    // SAFETY: the slots are free, and inside the ring.
    unsafe {
        slot(abi::OUTBOX, end).write(Header::new(abi::EVENT_PAD, 0));
        let first = slot(abi::OUTBOX, end + padding);
        first.write(Header { len: body.len() as u32, ..header });
        first.add(1).cast::<u8>().copy_from_nonoverlapping(body.as_ptr(), body.len());
    }
    let start = read_control::<usize>(UNPUBLISHED) + padding;
    write_control(UNPUBLISHED, [start + needed, start]);
    true
}

/// Adds data or a log line to the outbox. Returns false if it does not fit.
pub fn put_data(header: Header, body: &[u8]) -> bool {
    put(header, body, DATA_RESERVE)
}

pub fn put_control(header: Header, body: &[u8]) -> bool {
    put(header, body, CONTROL_RESERVE)
}

pub fn put_urgent(header: Header, body: &[u8]) -> bool {
    put(header, body, 0)
}

/// Whether `put_data` would take a message of any length.
pub fn has_room() -> bool {
    end_and_room().1 >= 2 * slots_for(abi::MAX_LEN) + DATA_RESERVE
}

/// Adds `body` to the last message, if that is unpublished, has this header and can grow so far.
pub fn extend_last(header: Header, body: &[u8]) -> bool {
    let (unpublished, last) =
        (read_control::<usize>(UNPUBLISHED), read_control::<usize>(LAST_MESSAGE));
    let start = index(abi::OUTBOX_HEAD) + last;
    let first = slot(abi::OUTBOX, start);
    // SAFETY: the slot is inside the ring.
    let old = unsafe { first.read() };
    let len = old.len as usize + body.len();
    let can_grow = unpublished > 0
        && Header { len: old.len, ..header } == old
        && len <= abi::WINDOW
        && start % RING_SLOTS + slots_for(len) <= RING_SLOTS
        && has_room();
    if can_grow {
        // SAFETY: the slots after the last message are free, and inside the ring.
        unsafe {
            let end = first.add(1).cast::<u8>().add(old.len as usize);
            end.copy_from_nonoverlapping(body.as_ptr(), body.len());
            first.write(Header { len: len as u32, ..old });
        }
        write_control(UNPUBLISHED, [last + slots_for(len), last]);
    }
    can_grow
}

/// Lets the host see every message in the outbox.
pub fn publish() {
    compiler_fence(Ordering::Release);
    write_control(abi::OUTBOX_HEAD, end_and_room().0 as u32);
    write_control(UNPUBLISHED, [0_usize; 2]);
}
