//! The host's ends of TCP sockets, to clients in socket mode and to backends.
//!
//! Both ways are held to `abi::WINDOW`, so what a socket will not take yet always fits its spill.

mod buffers;
mod charge;
mod dial;
mod linger;

pub(crate) use charge::MAX_UNSENT;
pub use charge::{Account, Charge};

use crate::{Backend, Connection, Ticket};
use buffers::Buffers;
use dial::Attempt;
use hashbrown::DefaultHashBuilder;
use memmap2::{MmapMut, MmapOptions};
use mma::Producer;
use mma::abi::{self, Header};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use priority_queue::PriorityQueue;
use slab::Slab;
use socket2::Socket;
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::{io, ops::Range, sync::Arc, time::Duration};

const SPILL: usize = (abi::WINDOW + abi::MAX_LEN).next_multiple_of(abi::PAGE);
/// So many timeouts are acted on in a round, so that thousands at once hold up no client.
const EXPIRED_IN_ROUND: usize = 64;
/// Marks a stream's number in epoll.
const TOKEN: u64 = 1 << 31;

/// The flow that a stream belongs to.
#[derive(Clone, Copy)]
pub struct Owner {
    pub slot: usize,
    pub flow: u32,
}

#[derive(Debug, PartialEq)]
pub enum Fed {
    /// `moved` is how much of the stream went into the inbox.
    Open {
        moved: usize,
        inbox_is_full: bool,
    },
    /// Both ways have ended, and all that came is in the inbox.
    Finished,
    Failed {
        error: Errno,
        connecting: bool,
    },
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Half {
    #[default]
    Open,
    /// The end is known, and not yet passed on.
    Ending,
    Ended,
}

#[derive(Default)]
struct State {
    spilled: Range<usize>,
    has_spilled: bool,
    /// The cost of what the guest was given and has not credited; and the other way round.
    given: usize,
    taken: usize,
    reading: Half,
    writing: Half,
    readable: bool,
    hung_up: bool,
    connecting: Option<Attempt>,
    error: Option<Errno>,
    stirred: bool,
    buffers: Buffers,
    /// Since when the peer has had the end of the stream and has sent nothing.
    quiet_since_ns: u64,
    /// While it lingers: what the peer had yet to take at the last check, and when that last fell.
    unsent: usize,
    progress_ns: u64,
}

struct Stream {
    socket: Socket,
    /// None while it lingers.
    owner: Option<Owner>,
    ticket: Option<Ticket>,
    charge: Charge,
    state: State,
}

pub struct Streams {
    all: Slab<Stream>,
    /// Only addresses: a part takes memory while its socket is behind.
    spills: MmapMut,
    capacity: usize,
    epoll: Arc<Epoll>,
    stirred: VecDeque<u32>,
    /// For connecting and for lingering.
    deadlines: Timers,
    /// When buffers are next measured.
    measurements: Timers,
    /// As of the last `expire`.
    now_ns: u64,
    discarded: usize,
}

type Timers = PriorityQueue<u32, Reverse<u64>, DefaultHashBuilder>;

fn errno(error: io::Error) -> Errno {
    Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO))
}

/// Closes a socket so that its other end is told of a failure.
pub fn reset(socket: &Socket) {
    let _ = socket.set_linger(Some(Duration::ZERO));
}

impl Stream {
    fn event(&self, id: u32) -> EpollEvent {
        let mut flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
        flags.set(EpollFlags::EPOLLOUT, self.state.has_spilled || self.ticket.is_some());
        EpollEvent::new(flags, TOKEN | u64::from(id))
    }

    fn send(&mut self, data: &[u8]) -> usize {
        match self.socket.send_with_flags(data, libc::MSG_NOSIGNAL).map_err(errno) {
            Ok(len) => return len,
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Err(error) => self.state.error = self.state.error.or(Some(error)),
        }
        0
    }

    /// Returns how much was read; 0 if there is nothing now.
    fn read(&mut self, buffer: &mut [u8]) -> usize {
        let state = &mut self.state;
        match nix::sys::socket::recv(
            self.socket.as_raw_fd(),
            buffer,
            nix::sys::socket::MsgFlags::empty(),
        ) {
            Ok(0) => state.reading = Half::Ending,
            Ok(len) => {
                state.readable = len == buffer.len() || state.hung_up;
                return len;
            }
            Err(Errno::EAGAIN) => state.readable = false,
            Err(Errno::EINTR) => {}
            Err(error) => state.error = Some(error),
        }
        0
    }

    fn may_read(&self) -> bool {
        let state = &self.state;
        state.readable && state.reading == Half::Open && state.connecting.is_none()
    }
}

impl Streams {
    pub fn new(capacity: usize, epoll: Arc<Epoll>) -> io::Result<Self> {
        Ok(Self {
            all: Slab::with_capacity(capacity),
            spills: MmapOptions::new().len(capacity * SPILL).no_reserve_swap().map_anon()?,
            capacity,
            epoll,
            stirred: VecDeque::with_capacity(capacity),
            // At most half full, their hash tables never grow.
            deadlines: Timers::with_capacity_and_default_hasher(2 * capacity + 2),
            measurements: Timers::with_capacity_and_default_hasher(2 * capacity + 2),
            now_ns: 0,
            discarded: 0,
        })
    }

    pub fn of_token(token: u64) -> Option<u32> {
        (token >> 31 == 1).then_some((token ^ TOKEN) as u32)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn has_room(&self) -> bool {
        self.all.len() < self.capacity
    }

    fn add(&mut self, stream: Stream) -> u32 {
        let id = self.all.insert(stream) as u32;
        self.watch(id);
        id
    }

    fn watch(&mut self, id: u32) {
        let stream = &mut self.all[id as usize];
        stream.state.error = self.epoll.add(&stream.socket, stream.event(id)).err();
        self.mark_ready(id);
    }

    /// There must be room.
    pub fn adopt(&mut self, connection: Connection, owner: Owner, charge: Charge) -> u32 {
        let (socket, state) =
            (connection.into_socket(), State { readable: true, ..State::default() });
        self.add(Stream { socket, owner: Some(owner), ticket: None, charge, state })
    }

    /// Connects to the ticket's backend, with a descriptor below `ceiling`.
    pub fn connect(
        &mut self,
        ticket: Ticket,
        owner: Owner,
        charge: Charge,
        ceiling: usize,
        now_ns: u64,
    ) -> Result<u32, Errno> {
        if !self.has_room() {
            return Err(Errno::EMFILE);
        }
        let (socket, attempt) = Attempt { address: 0, ceiling }.start(&ticket.backend)?;
        let due_ns = now_ns + ticket.backend.connect_timeout_ns;
        let state = State { connecting: Some(attempt), ..State::default() };
        let id =
            self.add(Stream { socket, owner: Some(owner), ticket: Some(ticket), charge, state });
        self.deadlines.push(id, Reverse(due_ns));
        Ok(id)
    }

    fn connect_failed(&mut self, id: u32, error: Errno, now_ns: u64) {
        let stream = &mut self.all[id as usize];
        let (Some(ticket), Some(attempt)) = (&stream.ticket, stream.state.connecting) else {
            return;
        };
        let Ok((socket, attempt)) = attempt.next().start(&ticket.backend) else {
            stream.state.error = Some(error);
            return self.mark_ready(id);
        };
        (stream.socket, stream.state.connecting) = (socket, Some(attempt));
        self.deadlines.push(id, Reverse(now_ns + ticket.backend.connect_timeout_ns));
        self.watch(id);
    }

    /// Whether the peer has closed its end, or the connection has failed.
    pub fn has_hung_up(&self, id: u32) -> bool {
        self.all[id as usize].state.hung_up
    }

    /// The bytes that the socket has received and that have not been read.
    pub fn unread(&self, id: u32) -> usize {
        let (descriptor, mut unread) = (self.all[id as usize].socket.as_raw_fd(), 0 as libc::c_int);
        // SAFETY: the request writes one int. Unlike a peek, it leaves a pending error in place.
        unsafe { libc::ioctl(descriptor, libc::FIONREAD, &mut unread) };
        unread as usize
    }

    /// Has `next_stirred` give it.
    pub fn mark_ready(&mut self, id: u32) {
        if !std::mem::replace(&mut self.all[id as usize].state.stirred, true) {
            self.stirred.push_back(id);
        }
    }

    /// An event may have outlived its stream, and then belongs to none or to the next.
    pub fn notice(&mut self, id: u32, flags: EpollFlags, now_ns: u64) {
        let Some(stream) = self.all.get_mut(id as usize) else { return };
        if stream.state.connecting.is_some() {
            match (stream.socket.peer_addr(), stream.socket.take_error()) {
                (_, Ok(Some(error))) => return self.connect_failed(id, errno(error), now_ns),
                (Err(_), _) => return,
                _ => stream.state.connecting = None,
            }
            if stream.owner.is_some() {
                self.deadlines.remove(&id);
            }
        }
        let hung_up =
            flags.intersects(EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR);
        stream.state.hung_up |= hung_up;
        stream.state.readable |= hung_up || flags.contains(EpollFlags::EPOLLIN);
        if flags.contains(EpollFlags::EPOLLERR) && stream.state.reading != Half::Open {
            stream.state.error = Some(Errno::ECONNRESET);
        }
        self.flush(id);
        self.mark_ready(id);
    }

    fn flush(&mut self, id: u32) {
        let stream = &mut self.all[id as usize];
        if stream.state.connecting.is_some() {
            return;
        }
        if !stream.state.spilled.is_empty() {
            stream.state.spilled.start +=
                stream.send(&self.spills[id as usize * SPILL..][stream.state.spilled.clone()]);
        }
        if stream.state.spilled.is_empty() && stream.state.writing == Half::Ending {
            (stream.state.writing, stream.state.quiet_since_ns) = (Half::Ended, self.now_ns);
            let _ = stream.socket.shutdown(Shutdown::Write);
        }
    }

    /// Acts on a guest's data, end or credit. `body` must be the host's own copy.
    pub fn take(&mut self, id: u32, event: u8, body: &[u8]) {
        let state = &mut self.all[id as usize].state;
        match (event, body.try_into()) {
            (abi::EVENT_CREDIT, Ok(credit)) => {
                state.given = state.given.saturating_sub(u32::from_le_bytes(credit) as usize)
            }
            _ if state.writing != Half::Open || state.error.is_some() => return,
            (abi::EVENT_END, _) => {
                state.writing = Half::Ending;
                self.flush(id);
            }
            _ if state.taken >= abi::WINDOW => state.error = Some(Errno::EPROTO),
            _ => self.write(id, body),
        }
        self.mark_ready(id);
    }

    fn write(&mut self, id: u32, mut data: &[u8]) {
        self.count_traffic(id, data.len());
        let stream = &mut self.all[id as usize];
        stream.state.taken += data.len() + abi::SLOT;
        if stream.state.spilled.is_empty() {
            stream.state.spilled = 0..0;
            if stream.state.connecting.is_none() {
                data = &data[stream.send(data)..];
            }
        }
        // `take` holds the guest to its window, and nothing is credited until the spill is empty, so
        // this fits.
        let end = stream.state.spilled.end + data.len();
        if data.is_empty() || !self.grow_spill(id, end) {
            return;
        }
        let stream = &mut self.all[id as usize];
        let spilled = &mut stream.state.spilled;
        self.spills[id as usize * SPILL..][..SPILL][spilled.end..][..data.len()]
            .copy_from_slice(data);
        spilled.end += data.len();
        if !std::mem::replace(&mut stream.state.has_spilled, true) {
            let _ = self.epoll.modify(&stream.socket, &mut stream.event(id));
        }
    }

    /// Gives the guest what the stream has for it. `header` has its number and direction.
    pub fn feed(
        &mut self,
        id: u32,
        inbox: &mut Producer,
        header: Header,
        scratch: &mut [u8],
    ) -> Fed {
        let stream = &mut self.all[id as usize];
        let (mut moved, mut inbox_is_full) = (0, false);
        if stream.state.spilled.is_empty() && stream.state.taken >= abi::WINDOW / 2 {
            let credit = (stream.state.taken as u32).to_le_bytes();
            inbox_is_full =
                inbox.push(Header { event: abi::EVENT_CREDIT, ..header }, &[&credit]).is_err();
            stream.state.taken *= usize::from(inbox_is_full);
        }
        while stream.may_read() && stream.state.given < abi::WINDOW && stream.state.error.is_none()
        {
            let room = inbox.room().min(abi::WINDOW);
            if room == 0 {
                self.count_traffic(id, moved);
                return Fed::Open { moved, inbox_is_full: true };
            }
            let len = stream.read(&mut scratch[..room]);
            if len > 0 {
                let _ = inbox.push(Header { event: abi::EVENT_DATA, ..header }, &[&scratch[..len]]);
                stream.state.given += len + abi::SLOT;
                moved += len;
            }
        }
        self.count_traffic(id, moved);
        let state = &mut self.all[id as usize].state;
        if state.reading == Half::Ending {
            match inbox.push(Header { event: abi::EVENT_END, ..header }, &[]) {
                Ok(()) => state.reading = Half::Ended,
                Err(_) => inbox_is_full = true,
            }
        }
        match state.error {
            Some(error) => Fed::Failed { error, connecting: state.connecting.is_some() },
            None if (state.reading, state.writing) == (Half::Ended, Half::Ended) && moved == 0 => {
                Fed::Finished
            }
            None => {
                if moved > 0 && state.reading == Half::Ended {
                    self.mark_ready(id);
                }
                Fed::Open { moved, inbox_is_full }
            }
        }
    }

    pub fn backend(&self, id: u32) -> Option<&Arc<Backend>> {
        self.all[id as usize].ticket.as_ref().map(|ticket| &ticket.backend)
    }

    pub fn stirred(&self) -> usize {
        self.stirred.len()
    }

    /// The next stream to feed; or None if the next was one that lingers, and has been seen to.
    pub fn next_stirred(&mut self, scratch: &mut [u8]) -> Option<(u32, Owner)> {
        let id = self.stirred.pop_front()?;
        let stream = &mut self.all[id as usize];
        stream.state.stirred = false;
        let owner = stream.owner;
        if owner.is_none() {
            self.linger(id, scratch);
        }
        Some((id, owner?))
    }

    pub fn next_deadline_ns(&self) -> Option<u64> {
        let firsts = [self.deadlines.peek(), self.measurements.peek()];
        firsts.into_iter().flatten().map(|(_, due)| due.0).min()
    }

    /// Acts on some of the timers that are due.
    pub fn expire(&mut self, now_ns: u64) {
        self.now_ns = now_ns;
        for _ in 0..EXPIRED_IN_ROUND {
            if let Some((id, _)) = self.deadlines.pop_if(|_, due| due.0 <= now_ns) {
                match self.all[id as usize].owner {
                    Some(_) => self.connect_failed(id, Errno::ETIMEDOUT, now_ns),
                    None => self.check_lingering(id),
                }
            } else if let Some((id, _)) = self.measurements.pop_if(|_, due| due.0 <= now_ns) {
                self.measure(id);
            } else {
                break;
            }
        }
    }
}
