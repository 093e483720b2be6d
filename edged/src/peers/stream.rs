//! One end of a forwarded stream. It holds one end of a local pipe, and stands in for the instance at
//! the stream's other end.
//!
//! Each direction numbers its bytes from 0. The sender keeps a byte until the receiver acknowledges
//! it, which the receiver does once the byte is in its pipe. At most `WINDOW` bytes are unacknowledged,
//! so an acknowledgement is also credit. After any interruption the sender starts again at its first
//! unacknowledged byte, and the receiver skips what it has.
//!
//! This file uses no socket and no clock.

use super::frames::{Closing, Frame, RelativeLabel, StreamId};
use crate::keys::HostNumber;
use mma::pipe::{End, Label, Read, State};
use pool::pipeline::NEVER;
use std::collections::VecDeque;

pub const WINDOW: usize = 64 << 10;
/// Less than this is acknowledged only together with other frames, or after a while.
const ACK_THRESHOLD: u64 = WINDOW as u64 / 4;
/// How long the last bytes of an instance that has closed its end may make no progress; and of one that
/// has reset it.
const LINGER_NS: u64 = 30_000_000_000;
const RESET_LINGER_NS: u64 = 2_000_000_000;

/// The other end has broken the rules of a stream.
#[derive(Debug)]
pub struct Violation;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The stream is a call that no host has.
    Waiting,
    Flowing,
    /// The two ends have lost touch, and this one sends nothing until the other has answered a `Resume`.
    Seeking {
        until_ns: u64,
        has_asked: bool,
        /// The other end is being moved from this host to `peer`. It may have yet to arrive there, or
        /// may stay where it was, so both hosts are asked.
        moving_from: Option<HostNumber>,
    },
}

/// How soon the frames that `send` has written have to leave.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Urgency {
    None,
    WithTheNext,
    Now,
}

pub struct Stream {
    pub id: StreamId,
    pub end: End,
    /// The host that has the other end, as far as this end knows.
    pub peer: HostNumber,
    pub phase: Phase,
    /// How often this end and the other have moved, which tells old news of them from new.
    pub moves: u64,
    pub far_moves: u64,

    /// The instance's bytes from the offset `acknowledged` on.
    pub outgoing: VecDeque<u8>,
    pub acknowledged: u64,
    sent: u64,
    /// What the instance has done after the last byte of `outgoing`, and what the other end has been told.
    closed: State,
    closed_sent: State,
    pub linger_until_ns: u64,

    /// The other end's bytes from the offset `delivered` on, which the pipe has had no room for.
    incoming: VecDeque<u8>,
    pub delivered: u64,
    ack_sent: u64,
    pub owes_ack: bool,
    far_closing: Option<Closing>,
    /// Whether this end has sent any frame. A call's first answer says that it has been accepted.
    pub has_spoken: bool,

    /// The pipe's label as last seen. Only the caller's instance changes it, and so owns it.
    label: Label,
    pub owns_label: bool,
    is_label_sent: bool,
    /// A bound on the bytes of the pipe's buffer that this end's writes have given pages.
    pipe_memory: usize,
}

impl Stream {
    pub fn new(id: StreamId, end: End, peer: HostNumber, phase: Phase) -> Self {
        Self {
            id,
            label: end.label(),
            pipe_memory: end.unsent(),
            end,
            peer,
            phase,
            moves: 0,
            far_moves: 0,
            outgoing: VecDeque::new(),
            acknowledged: 0,
            sent: 0,
            closed: State::Open,
            closed_sent: State::Open,
            linger_until_ns: NEVER,
            incoming: VecDeque::new(),
            delivered: 0,
            ack_sent: 0,
            owes_ack: false,
            far_closing: None,
            has_spoken: false,
            owns_label: false,
            is_label_sent: true,
        }
    }

    pub fn far_id(&self) -> StreamId {
        self.id ^ 1
    }

    /// The bytes that the stream's buffers take.
    pub fn memory(&self) -> usize {
        self.outgoing.capacity() + self.incoming.capacity() + self.pipe_memory
    }

    /// Frees the buffers that are empty.
    pub fn trim(&mut self) {
        for buffer in [&mut self.outgoing, &mut self.incoming] {
            if buffer.is_empty() {
                *buffer = VecDeque::new();
            }
        }
        if self.pipe_memory > 0 {
            self.pipe_memory = self.end.trim();
        }
    }

    /// Whether the other end can be reached, and has yet to acknowledge some of the instance's bytes.
    pub fn has_unsent_data(&self) -> bool {
        self.phase == Phase::Flowing && !(self.outgoing.is_empty() && self.end.unread() == 0)
    }

    pub fn has_unsent_ack(&self) -> bool {
        self.delivered > self.ack_sent || !self.has_spoken
    }

    /// The label for an `Open`, which spares a frame of its own.
    pub fn label_to_open(&mut self, now_ns: u64) -> RelativeLabel {
        (self.label, self.owns_label, self.is_label_sent) = (self.end.label(), true, true);
        self.has_spoken = true;
        RelativeLabel::new(self.label, now_ns)
    }

    /// Has all that is unacknowledged sent again.
    pub fn rewind(&mut self) {
        self.sent = self.acknowledged;
        self.closed_sent = State::Open;
        self.is_label_sent = !self.owns_label;
    }

    pub fn resume_frame(&mut self, is_answer: bool) -> Frame<'static> {
        (self.ack_sent, self.has_spoken) = (self.delivered, true);
        Frame::Resume { id: self.far_id(), moves: self.moves, offset: self.delivered, is_answer }
    }

    pub fn on_label(&mut self, label: Label) {
        if !self.owns_label {
            self.label = label;
            self.end.set_label(label);
        }
    }

    pub fn on_data(&mut self, offset: u64, data: &[u8]) -> Result<(), Violation> {
        let limit = self.delivered + WINDOW as u64;
        let limit = self.far_closing.map_or(limit, |closing| closing.offset.min(limit));
        if offset + data.len() as u64 > limit {
            return Err(Violation);
        }
        // Bytes after a gap were sent before the other end heard of a `Resume`, and will come again.
        let received = self.delivered + self.incoming.len() as u64;
        if let Some(new) = received.checked_sub(offset).and_then(|old| data.get(old as usize..)) {
            self.incoming.extend(new);
        }
        Ok(())
    }

    pub fn on_ack(&mut self, offset: u64) -> Result<(), Violation> {
        let len = offset.saturating_sub(self.acknowledged);
        if len > self.outgoing.len() as u64 {
            return Err(Violation);
        }
        if len > 0 {
            self.outgoing.drain(..len as usize);
            self.acknowledged = offset;
            self.sent = self.sent.max(offset);
            self.linger_until_ns = NEVER; // `receive` starts the time again
        }
        Ok(())
    }

    pub fn on_close(&mut self, closing: Closing) -> Result<(), Violation> {
        let is_consistent = self.far_closing.is_none_or(|earlier| earlier.offset == closing.offset);
        if !is_consistent || closing.offset < self.delivered + self.incoming.len() as u64 {
            return Err(Violation);
        }
        self.far_closing = Some(closing);
        Ok(())
    }

    /// Gives the instance what has come for it. Returns false once the other instance's end is gone and
    /// this instance has been given all, so that the stream is over.
    pub fn receive(&mut self, now_ns: u64) -> bool {
        while !self.incoming.is_empty() {
            let data = self.incoming.as_slices().0;
            let len = self.end.write(data).unwrap_or(data.len());
            if len == 0 {
                break;
            }
            self.incoming.drain(..len);
            self.delivered += len as u64;
            self.pipe_memory = (self.pipe_memory + len).min(WINDOW);
        }
        let linger_ns = match self.end.peer_state() {
            State::Open | State::Ended => NEVER,
            State::Closed => LINGER_NS,
            State::Reset => RESET_LINGER_NS,
        };
        self.linger_until_ns = self.linger_until_ns.min(now_ns.saturating_add(linger_ns));

        let Some(closing) = self.far_closing.filter(|it| it.offset == self.delivered) else {
            return true;
        };
        if closing.is_idle {
            self.end.mark_idle();
        }
        if closing.state == State::Reset {
            self.end.abort();
        } else if self.end.state() == State::Open {
            self.end.shut_down();
        }
        closing.state == State::Ended
    }

    /// Takes what the instance has written, as far as the window goes.
    fn read_pipe(&mut self, scratch: &mut [u8]) {
        // The state is read first, so that no byte can follow an end that is recorded here.
        let state = self.end.peer_state();
        let room = WINDOW.saturating_sub(self.outgoing.len());
        if room > 0
            && let Read::Data(len) = self.end.read(&mut scratch[..room])
        {
            self.outgoing.extend(&scratch[..len]);
        }
        if self.end.unread() == 0 {
            self.closed = state;
        }
    }

    /// Writes the frames that the other end is due. `scratch` must hold a window.
    pub fn send(&mut self, output: &mut Vec<u8>, scratch: &mut [u8], now_ns: u64) -> Urgency {
        self.read_pipe(scratch);
        let id = self.far_id();
        let mut urgency = Urgency::None;
        let end_offset = self.acknowledged + self.outgoing.len() as u64;
        let offset = std::mem::replace(&mut self.sent, end_offset).max(self.acknowledged);
        if offset < end_offset {
            let label = self.end.label();
            if std::mem::replace(&mut self.label, label) != label {
                (self.owns_label, self.is_label_sent) = (true, false);
            }
            if !std::mem::replace(&mut self.is_label_sent, true) {
                Frame::Label { id, label: RelativeLabel::new(label, now_ns) }.write(output);
            }
            let data = &self.outgoing.make_contiguous()[(offset - self.acknowledged) as usize..];
            Frame::Data { id, offset, data }.write(output);
            urgency = Urgency::Now;
        }
        if self.closed > self.closed_sent {
            self.closed_sent = self.closed;
            let is_idle = self.end.is_peer_idle();
            let closing = Closing { offset: end_offset, state: self.closed, is_idle };
            Frame::Close { id, closing }.write(output);
            // Nobody waits for either half of the close of an idle call.
            let can_wait = is_idle || self.far_closing.is_some_and(|it| it.is_idle);
            let is_alone = urgency == Urgency::None;
            urgency = if can_wait && is_alone { Urgency::WithTheNext } else { Urgency::Now };
        }
        if std::mem::take(&mut self.owes_ack) || self.delivered >= self.ack_sent + ACK_THRESHOLD {
            urgency = Urgency::Now;
        }
        if urgency != Urgency::None && self.has_unsent_ack() {
            (self.ack_sent, self.has_spoken) = (self.delivered, true);
            Frame::Ack { id, offset: self.delivered }.write(output);
        }
        urgency
    }
}
