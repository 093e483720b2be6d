//! Keeps each socket's charge in step with what its buffers hold, in the kernel and in its send buffer.

use super::charge::queued_in_kernel;
use super::{Half, SEND_BUFFER_SIZE, Streams};
use memmap2::UncheckedAdvice;
use mma::abi;
use nix::errno::Errno;
use std::cmp::Reverse;

/// A socket is measured a while after this much has passed through it, so a request and its reply
/// cost no system call for that.
pub(super) const UNMEASURED_LIMIT: usize = 16 << 10;
const MEASURE_AFTER_NS: u64 = 100_000_000;
/// A socket whose buffers hold anything is measured again after this long.
const REMEASURE_AFTER_NS: u64 = 1_000_000_000;

/// Buffers of this size are worth a connection when memory is over its limit. So many sockets are
/// searched for one.
const WORTH_SHEDDING: usize = 64 << 10;
const SEARCHED: usize = 1024;

#[derive(Default)]
pub(super) struct Buffers {
    /// Bytes that have passed either way since the last measurement.
    unmeasured: usize,
    /// As of the last measurement.
    in_kernel: usize,
    /// How much of the send buffer has pages.
    in_send_buffer: usize,
}

impl Buffers {
    pub(super) fn may_hold_much(&self) -> bool {
        self.in_kernel + self.unmeasured + self.in_send_buffer >= UNMEASURED_LIMIT
    }
}

impl Streams {
    pub(super) fn count_traffic(&mut self, id: u32, bytes: usize) {
        let buffers = &mut self.all[id as usize].state.buffers;
        let was_due = buffers.unmeasured >= UNMEASURED_LIMIT;
        buffers.unmeasured += bytes;
        if !was_due && buffers.unmeasured >= UNMEASURED_LIMIT {
            self.measurements.push_increase(id, Reverse(self.now_ns + MEASURE_AFTER_NS));
        }
    }

    /// Charges for the send buffer up to `end`. Returns false if that has failed the stream.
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
            let (advice, start) = (UncheckedAdvice::DontNeed, id as usize * SEND_BUFFER_SIZE);
            // SAFETY: nothing refers to this part, and any bytes are valid in it.
            let _ = unsafe {
                self.send_buffers.unchecked_advise_range(advice, start, SEND_BUFFER_SIZE)
            };
        }
    }

    pub(super) fn measure(&mut self, id: u32) {
        if self.all[id as usize].state.buffered.is_empty() {
            self.free_send_buffer(id);
        }
        let stream = &mut self.all[id as usize];
        let state = &mut stream.state;
        (state.buffers.in_kernel, state.buffers.unmeasured) = (queued_in_kernel(&stream.socket), 0);
        // The peer can fill the receive queue while the guest takes no more.
        let may_fill = state.reading == Half::Open && state.given >= abi::WINDOW;
        if may_fill || state.buffers.in_kernel + state.buffers.in_send_buffer > 0 {
            self.measurements.push(id, Reverse(self.now_ns + REMEASURE_AFTER_NS));
        }
        self.update_charge(id);
    }

    /// Fails one stream that has large buffers and whose tenant or host is over its limit on memory.
    /// That loses less than evicting an instance does. Returns whether there was such a stream.
    pub fn shed_buffers(&mut self) -> bool {
        let mut candidates = self.measurements.iter().take(SEARCHED).map(|(&id, _)| id);
        let Some(id) =
            candidates.find(|&id| self.all[id as usize].charge.is_excess(WORTH_SHEDDING))
        else {
            return false;
        };
        let stream = &mut self.all[id as usize];
        stream.charge.set_buffers(0);
        stream.state.error = Some(Errno::ENOBUFS);
        self.measurements.remove(&id);
        self.mark_ready(id);
        true
    }

    /// Fails the stream, and returns false, if its tenant cannot afford what the buffers hold.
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
