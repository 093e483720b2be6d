//! The host's ends of TCP sockets, to clients in socket mode and to backends.
//!
//! Both ways are held to `abi::WINDOW`, so what a socket will not take yet always fits its send buffer.

mod buffers;
mod charge;
mod connect;
mod events;
mod linger;
mod transfer;

pub(crate) use charge::MAX_UNSENT;
pub use charge::{Account, Charge};
pub use transfer::Fed;

use crate::{Backend, Connection, Ticket};
use buffers::Buffers;
use connect::Attempt;
use hashbrown::DefaultHashBuilder;
use memmap2::{MmapMut, MmapOptions};
use mma::abi;
use nix::errno::Errno;
use nix::sys::epoll::Epoll;
use priority_queue::PriorityQueue;
use slab::Slab;
use socket2::Socket;
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::{io, ops::Range, sync::Arc};

const SEND_BUFFER_SIZE: usize = (abi::WINDOW + abi::MAX_LEN).next_multiple_of(abi::PAGE);

/// The flow that a stream belongs to.
#[derive(Clone, Copy)]
pub struct Owner {
    pub slot: usize,
    pub flow: u32,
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
    buffered: Range<usize>,
    has_buffered: bool,
    /// The cost of what the guest was given and has not credited; and the other way round.
    given: usize,
    taken: usize,
    reading: Half,
    writing: Half,
    readable: bool,
    hung_up: bool,
    connecting: Option<Attempt>,
    error: Option<Errno>,
    is_ready: bool,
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
    send_buffers: MmapMut,
    capacity: usize,
    epoll: Arc<Epoll>,
    ready: VecDeque<u32>,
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

impl Streams {
    pub fn new(capacity: usize, epoll: Arc<Epoll>) -> io::Result<Self> {
        Ok(Self {
            all: Slab::with_capacity(capacity),
            send_buffers: MmapOptions::new()
                .len(capacity * SEND_BUFFER_SIZE)
                .no_reserve_swap()
                .map_anon()?,
            capacity,
            epoll,
            ready: VecDeque::with_capacity(capacity),
            // At most half full, their hash tables never grow.
            deadlines: Timers::with_capacity_and_default_hasher(2 * capacity + 2),
            measurements: Timers::with_capacity_and_default_hasher(2 * capacity + 2),
            now_ns: 0,
            discarded: 0,
        })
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

    /// There must be room.
    pub fn adopt(&mut self, connection: Connection, owner: Owner, charge: Charge) -> u32 {
        let (socket, state) =
            (connection.into_socket(), State { readable: true, ..State::default() });
        self.add(Stream { socket, owner: Some(owner), ticket: None, charge, state })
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

    pub fn backend(&self, id: u32) -> Option<&Arc<Backend>> {
        self.all[id as usize].ticket.as_ref().map(|ticket| &ticket.backend)
    }
}
