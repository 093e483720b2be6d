//! Takes a stream to another daemon: its state and its send buffer as bytes, beside its socket or the
//! end of its pipe. Also puts off the streams of instances that are on their way there.

use super::connect::Attempt;
use super::send_buffer_start;
use super::{Charge, Half, Owner, SEND_BUFFER_SIZE, State, Stream, Streams, Transport};
use crate::Ticket;
use crate::failover::Slots;
use bytemuck::{Pod, Zeroable};
use mma::abi;
use mma::pipe::End;
use nix::errno::Errno;
use std::cmp::Reverse;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

/// The part of `State` that the kernel or the pipe cannot tell. Each flag is 0 or 1.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    tried_slots: Slots,
    uncredited_to_guest: u32,
    uncredited_from_guest: u32,
    /// 0 for none.
    error: i32,
    reading: u8,
    writing: u8,
    is_connecting: u8,
    slot: u8,
    owes_announcement: u8,
    server: u8,
    must_start_tls: u8,
    unused: [u8; 5],
}

/// A stream's `Header` and send buffer, once they have been checked.
pub struct SavedStream<'a> {
    header: Header,
    buffered: &'a [u8],
}

impl<'a> SavedStream<'a> {
    /// The most bytes that `Streams::save` adds.
    pub const MAX_SIZE: usize = size_of::<Header>() + SEND_BUFFER_SIZE;

    /// Returns `None` unless a stream could be in this state.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, buffered) = bytes.split_at_checked(size_of::<Header>())?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        // The second condition keeps the guest's further writes within the send buffer.
        let is_valid = buffered.len() <= SEND_BUFFER_SIZE
            && buffered.len() <= header.uncredited_from_guest as usize
            && header.uncredited_from_guest as usize <= abi::WINDOW + abi::MAX_LEN + abi::SLOT
            && u32::from(header.slot) < Slots::BITS;
        is_valid.then_some(Self { header, buffered })
    }
}

/// What carries a stream that is restored.
pub enum Carrier {
    Socket(OwnedFd),
    Pipe(End),
}

fn half(number: u8) -> Half {
    match number {
        0 => Half::Open,
        1 => Half::Ending,
        _ => Half::Ended,
    }
}

impl Streams {
    /// The lowest id from `first` on that a stream has.
    pub fn next_id(&self, first: u32) -> Option<u32> {
        (first..self.id_limit).find(|&id| self.all.contains(id as usize))
    }

    /// The stream's flow, or `None` if it lingers.
    pub fn owner(&self, id: u32) -> Option<Owner> {
        self.all[id as usize].owner
    }

    /// The `Account::id` of whoever pays for the stream.
    pub fn account_id(&self, id: u32) -> u32 {
        self.all[id as usize].charge.account_id()
    }

    /// The stream's socket, or `None` if it is a pipe.
    pub fn descriptor(&self, id: u32) -> Option<RawFd> {
        self.all[id as usize].transport.socket().map(AsRawFd::as_raw_fd)
    }

    /// Appends what `SavedStream::parse` reads. The batch must have been sent.
    pub fn save(&self, id: u32, out: &mut Vec<u8>) {
        let state = &self.all[id as usize].state;
        let header = Header {
            tried_slots: state.connecting.map_or(0, |attempt| attempt.tried),
            uncredited_to_guest: state.uncredited_to_guest as u32,
            uncredited_from_guest: state.uncredited_from_guest as u32,
            error: state.error.map_or(0, |error| error as i32),
            reading: state.reading as u8,
            writing: state.writing as u8,
            is_connecting: state.connecting.is_some().into(),
            slot: state.connecting.map_or(0, |attempt| attempt.slot),
            owes_announcement: state.owes_announcement.into(),
            server: state.server,
            must_start_tls: state.must_start_tls.into(),
            unused: [0; 5],
        };
        out.extend_from_slice(bytemuck::bytes_of(&header));
        out.extend_from_slice(&self.send_buffers[send_buffer_start(id)..][state.buffered.clone()]);
    }

    /// Takes the end of a pipe away from its stream, which then fails.
    pub fn take_pipe(&mut self, id: u32) -> Option<End> {
        let transport = &mut self.all[id as usize].transport;
        match std::mem::replace(transport, Transport::Gone) {
            Transport::Pipe(end) => Some(end),
            other => {
                *transport = other;
                None
            }
        }
    }

    /// Closes every socket and does nothing else, for a daemon whose successor has the streams.
    pub fn close_sockets(&mut self) {
        for (_, stream) in self.all.iter_mut().filter(|(_, it)| it.transport.socket().is_some()) {
            stream.transport = Transport::Gone;
        }
    }

    /// Adds a stream that another daemon has saved, and returns its id. It neither reads nor writes.
    /// `worker` is this worker's index, and `has_room` must be true.
    pub fn restore(
        &mut self,
        SavedStream { header, buffered }: SavedStream,
        carrier: Carrier,
        (worker, owner): (usize, Option<Owner>),
        (ticket, charge): (Option<Ticket>, Charge),
        now_ns: u64,
    ) -> u32 {
        let attempt = Attempt {
            slot: header.slot,
            tried: header.tried_slots,
            started_ns: now_ns,
            descriptor_limit: usize::MAX,
        };
        let is_socket = matches!(carrier, Carrier::Socket(_));
        let state = State {
            buffered: 0..buffered.len(),
            has_buffered: !buffered.is_empty(),
            uncredited_to_guest: header.uncredited_to_guest as usize,
            uncredited_from_guest: header.uncredited_from_guest as usize,
            reading: half(header.reading),
            writing: half(header.writing),
            connecting: (header.is_connecting != 0 && is_socket).then_some(attempt),
            owes_announcement: header.owes_announcement != 0,
            server: header.server,
            must_start_tls: header.must_start_tls != 0,
            error: (header.error != 0).then(|| Errno::from_raw(header.error)),
            quiet_since_ns: now_ns,
            progress_ns: now_ns,
            ..State::default()
        };
        let transport = match carrier {
            Carrier::Socket(socket) => Transport::Socket(socket.into()),
            Carrier::Pipe(end) => Transport::Pipe(end),
        };
        let timeout_ns = ticket.as_ref().map_or(0, |ticket| ticket.backend.connect_timeout_ns);
        let id = self.insert(Stream { transport, owner, ticket, charge, state });
        // The bytes are copied even if the charge fails the stream, since `state.buffered` names them.
        self.send_buffers[send_buffer_start(id)..][..buffered.len()].copy_from_slice(buffered);
        self.grow_send_buffer(id, buffered.len());
        if owner.is_none() {
            self.deadlines.push(id, Reverse(now_ns));
        } else if header.is_connecting != 0 {
            self.deadlines.push(id, Reverse(now_ns + timeout_ns));
        }
        self.watch_quietly(id, worker);
        id
    }

    /// Has a restored stream reported only if it has news, since each report wakes its instance.
    fn watch_quietly(&mut self, id: u32, worker: usize) {
        let stream = &mut self.all[id as usize];
        let mut has_news = stream.has_news_for_guest();
        if let Some(socket) = stream.transport.socket() {
            // Adding a socket reports all that it is ready for.
            if let Err(error) = self.epoll.add(socket, stream.epoll_event(id)) {
                stream.state.error = Some(error);
                has_news = true;
            }
        } else if let Some(end) = stream.transport.pipe() {
            end.listen(worker, id);
            let has_output = !stream.state.buffered.is_empty();
            if has_news || has_output || end.unread() > 0 || end.has_peer_ended() {
                end.ring_own_doorbell();
            }
            return;
        }
        if has_news {
            self.mark_ready(id);
        }
    }

    /// Keeps a stream that `pop_ready` has just returned out of the ready queue, until
    /// `resume_put_off`.
    pub fn put_off(&mut self, id: u32) {
        self.all[id as usize].state.is_ready = true;
        self.put_off.push(id);
    }

    pub fn resume_put_off(&mut self) {
        while let Some(id) = self.put_off.pop() {
            self.all[id as usize].state.is_ready = false;
            self.mark_ready(id);
        }
    }
}
