//! Keeps each stream's `Charge`, the memory that its tenant is billed for, in step with the memory
//! that its buffers hold: the socket's queues in the kernel, and the host's send buffer.
//!
//! Asking the kernel takes a system call, so a socket is measured on a timer, and only after enough
//! traffic.

use super::{Half, SEND_BUFFER_SIZE, Streams, send_buffer_start};
use memmap2::UncheckedAdvice;
use mma::abi;
use nix::errno::Errno;
use std::cmp::Reverse;

/// A socket is measured `MEASURE_AFTER_NS` after this many bytes have passed through it. So a short
/// request and its reply cost no measurement.
pub(super) const UNMEASURED_LIMIT: usize = 16 << 10;
const MEASURE_AFTER_NS: u64 = 100_000_000;
/// A socket whose buffers hold anything is measured again after this long.
const REMEASURE_AFTER_NS: u64 = 1_000_000_000;

/// `shed_buffers` fails a stream only if that frees at least this many bytes.
const MIN_BYTES_TO_SHED: usize = 64 << 10;
/// The most streams that one call of `shed_buffers` looks at.
const MAX_SHED_CANDIDATES: usize = 1024;

/// What is known of one stream's memory, in bytes.
#[derive(Default)]
pub(super) struct Buffers {
    /// Bytes that have passed either way since the last measurement.
    unmeasured: usize,
    /// The size of the socket's queues, at the last measurement.
    in_kernel: usize,
    /// How much of the send buffer has pages.
    in_send_buffer: usize,
}

impl Buffers {
    /// Whether the buffers could hold enough to be worth a measurement.
    pub(super) fn may_hold_much(&self) -> bool {
        self.in_kernel + self.unmeasured + self.in_send_buffer >= UNMEASURED_LIMIT
    }
}

impl Streams {
    /// Counts bytes that passed through the socket, and schedules a measurement once there are
    /// enough.
    pub(super) fn count_traffic(&mut self, id: u32, bytes: usize) {
        let buffers = &mut self.all[id as usize].state.buffers;
        let was_due = buffers.unmeasured >= UNMEASURED_LIMIT;
        buffers.unmeasured += bytes;
        if !was_due && buffers.unmeasured >= UNMEASURED_LIMIT {
            self.measurements.push_increase(id, Reverse(self.now_ns + MEASURE_AFTER_NS));
        }
    }

    /// Charges for the send buffer's first `end` bytes. If the tenant cannot afford them, fails the
    /// stream and returns false.
    pub(super) fn grow_send_buffer(&mut self, id: u32, end: usize) -> bool {
        let buffers = &mut self.all[id as usize].state.buffers;
        if end <= buffers.in_send_buffer {
            return true;
        }
        buffers.in_send_buffer = end.next_multiple_of(abi::PAGE);
        self.measurements.push_increase(id, Reverse(self.now_ns + MEASURE_AFTER_NS));
        self.update_charge(id)
    }

    /// Gives the send buffer's pages back. Nothing in the send buffer may be waiting to be sent.
    pub(super) fn free_send_buffer(&mut self, id: u32) {
        if std::mem::take(&mut self.all[id as usize].state.buffers.in_send_buffer) > 0 {
            let advice = UncheckedAdvice::DontNeed;
            let start = send_buffer_start(id);
            // SAFETY: nothing refers to this send buffer, and any bytes are valid in it.
            let _ = unsafe {
                self.send_buffers.unchecked_advise_range(advice, start, SEND_BUFFER_SIZE)
            };
        }
    }

    /// Measures the stream's buffers and updates its charge. Schedules another measurement if the
    /// buffers hold anything, or may come to.
    pub(super) fn measure(&mut self, id: u32) {
        if self.all[id as usize].state.buffered.is_empty() {
            self.free_send_buffer(id);
        }
        let stream = &mut self.all[id as usize];
        let state = &mut stream.state;
        state.buffers.in_kernel = stream.transport.measure();
        state.buffers.unmeasured = 0;
        // While the guest's window is full, the peer can fill the receive queue unnoticed.
        let may_fill = state.reading == Half::Open && state.uncredited_to_guest >= abi::WINDOW;
        if may_fill || state.buffers.in_kernel + state.buffers.in_send_buffer > 0 {
            self.measurements.push(id, Reverse(self.now_ns + REMEASURE_AFTER_NS));
        }
        self.update_charge(id);
    }

    /// Fails one stream that has large buffers and whose tenant or host is over its limit on
    /// memory. Failing a stream loses less than evicting an instance does. Returns whether there
    /// was such a stream.
    pub fn shed_buffers(&mut self) -> bool {
        let mut candidates = self.measurements.iter().take(MAX_SHED_CANDIDATES).map(|(&id, _)| id);
        let is_worth_shedding =
            |&id: &u32| self.all[id as usize].charge.is_large_and_over_limit(MIN_BYTES_TO_SHED);
        let Some(id) = candidates.find(is_worth_shedding) else { return false };
        let stream = &mut self.all[id as usize];
        stream.charge.set_buffers(0);
        stream.state.error = Some(Errno::ENOBUFS);
        self.measurements.remove(&id);
        self.mark_ready(id);
        true
    }

    /// Charges for what the buffers hold. If the tenant cannot afford that, fails the stream and
    /// returns false.
    fn update_charge(&mut self, id: u32) -> bool {
        let stream = &mut self.all[id as usize];
        let Buffers { in_kernel, in_send_buffer, .. } = stream.state.buffers;
        let is_afforded = stream.charge.set_buffers(in_kernel + in_send_buffer);
        if !is_afforded {
            stream.state.error = Some(Errno::ENOBUFS);
            self.mark_ready(id);
        }
        is_afforded
    }
}
