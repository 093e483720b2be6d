//! The host's TCP sockets: to clients in socket mode, and to backends in either mode. The ends of
//! calls between chains are pipes, which `transport` makes look like sockets.
//!
//! A stream is one such socket, and `Streams` is a worker's table of them. A stream's *peer* is the
//! client or backend at the other end. This file has the table. The rest of its methods follow a
//! stream's life:
//!
//! - `connect` opens a stream to a backend, and `pipes` one for either end of a call.
//! - `events` queues the streams that need attention, after an epoll event or a timer.
//! - `transfer` moves bytes between the socket and the guest, under credit-based flow control.
//! - `batch` holds short writes, so that those of several turns leave together.
//! - `buffers` and `charge` bill the socket's memory to its tenant.
//! - `linger` closes the socket after its flow has ended.
//! - `unsent` tells a host that is stopping whether output is still on its way.
//! - `saved` takes a stream to another daemon.
//! - `addresses` describes a stream to a capture.

mod addresses;
mod batch;
mod buffers;
mod charge;
mod connect;
mod events;
mod linger;
mod pipes;
mod saved;
mod transfer;
mod transport;
mod unsent;

pub(crate) use charge::MAX_UNSENT;
pub use charge::{Account, Charge};
pub use saved::{Carrier, SavedStream};
pub use transfer::Fed;

use crate::{Backend, Connection, Ticket};
use batch::Batch;
use buffers::Buffers;
use connect::Attempt;
use hashbrown::DefaultHashBuilder;
use memmap2::{MmapMut, MmapOptions};
use mma::abi;
use nix::errno::Errno;
use nix::sys::epoll::Epoll;
use priority_queue::PriorityQueue;
use slab::Slab;
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::{io, ops::Range, sync::Arc};
use transport::Transport;

/// The size of each stream's send buffer, which holds what the guest wrote and the socket has not
/// taken yet. A guest may start one message of any length while it is within its flow-control
/// window, so this is the most that can be waiting.
const SEND_BUFFER_SIZE: usize = (abi::WINDOW + abi::MAX_LEN).next_multiple_of(abi::PAGE);

/// The flow that a stream belongs to.
#[derive(Clone, Copy)]
pub struct Owner {
    /// The index of the flow's shard among the worker's shards.
    pub slot: usize,
    /// The flow's id in that shard's `FlowTable`.
    pub flow: u32,
}

/// The state of one direction of a stream.
#[derive(Clone, Copy, Default, PartialEq)]
enum Half {
    #[default]
    Open,
    /// The sender has half-closed, and the receiver has not been told yet.
    Ending,
    Ended,
}

#[derive(Default)]
struct State {
    /// The part of the send buffer that the socket has not taken yet.
    buffered: Range<usize>,
    /// The send buffer has been needed at least once, so epoll also watches for room to write.
    has_buffered: bool,
    /// The `message_cost` of the data that the guest was given and has not credited.
    uncredited_to_guest: usize,
    /// The `message_cost` of the data that the guest wrote and the host has not credited.
    uncredited_from_guest: usize,
    /// From the peer to the guest.
    reading: Half,
    /// From the guest to the peer.
    writing: Half,
    /// The socket may have input. Epoll is edge-triggered, so this stays set until a read drains
    /// it.
    readable: bool,
    /// The peer has closed its end, or the connection has failed.
    hung_up: bool,
    /// Set while the connection to a backend is being made.
    connecting: Option<Attempt>,
    /// The guest has asked to be told when that connection is made, and has not been told yet.
    owes_announcement: bool,
    /// The index of the backend's server to which the connection was made.
    server: u8,
    /// The backend expects TLS, and the guest has written nothing yet.
    must_start_tls: bool,
    /// Why the stream has failed.
    error: Option<Errno>,
    /// The stream is in `Streams::ready`, `ready_pipes` or `put_off`.
    is_ready: bool,
    /// `Streams::batch` has data of the stream.
    is_in_batch: bool,
    buffers: Buffers,
    /// When the host shut down its writing half, or the peer last sent anything while the stream
    /// lingered.
    quiet_since_ns: u64,
    /// While the stream lingers: the bytes that were still queued at the last check.
    unsent: usize,
    /// While the stream lingers: when it began to, or when `unsent` last fell.
    progress_ns: u64,
}

struct Stream {
    transport: Transport,
    /// `None` while the stream lingers: its flow has ended, and its socket is not closed yet.
    owner: Option<Owner>,
    /// For a stream to a backend: its share of that backend's `max_connections`. `None` for a
    /// client's stream.
    ticket: Option<Ticket>,
    charge: Charge,
    state: State,
}

/// One worker's streams, each known by an id. All memory is reserved at the start.
pub struct Streams {
    all: Slab<Stream>,
    /// Every stream's send buffer, in order of id. The mapping is sparse: a buffer has pages only
    /// around the time that its socket cannot keep up with the guest.
    send_buffers: MmapMut,
    capacity: usize,
    /// No stream has had this id or a higher one.
    id_limit: u32,
    epoll: Arc<Epoll>,
    /// The streams that need attention, each at most once.
    ready: VecDeque<u32>,
    /// The same for pipes, which can be served between any two turns.
    ready_pipes: VecDeque<u32>,
    /// The streams that need attention, and whose instances may get none for now.
    put_off: Vec<u32>,
    batch: Batch,
    /// When a connection attempt times out, or a lingering stream is next checked.
    deadlines: Timers,
    /// When each stream's buffers are next measured.
    measurements: Timers,
    /// The time of the last `expire`.
    now_ns: u64,
    /// The bytes that lingering streams have discarded since the last `take_discarded`.
    discarded: usize,
}

/// Streams' ids by the time in nanoseconds at which they are due, the earliest first.
type Timers = PriorityQueue<u32, Reverse<u64>, DefaultHashBuilder>;

/// Where a stream's send buffer starts in `Streams::send_buffers`.
fn send_buffer_start(id: u32) -> usize {
    id as usize * SEND_BUFFER_SIZE
}

fn errno(error: io::Error) -> Errno {
    Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO))
}

impl Streams {
    /// Makes a table for up to `capacity` streams, whose sockets it adds to `epoll`.
    pub fn new(capacity: usize, epoll: Arc<Epoll>) -> io::Result<Self> {
        Ok(Self {
            all: Slab::with_capacity(capacity),
            send_buffers: MmapOptions::new()
                .len(capacity * SEND_BUFFER_SIZE)
                .no_reserve_swap()
                .map_anon()?,
            capacity,
            id_limit: 0,
            epoll,
            ready: VecDeque::with_capacity(capacity),
            ready_pipes: VecDeque::with_capacity(capacity),
            put_off: Vec::with_capacity(capacity),
            batch: Batch::with_room(),
            // A hash table that is at most half full rehashes in place, and so never allocates. The
            // `+ 2` is for the entry that is being inserted, which counts toward that half.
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

    fn insert(&mut self, stream: Stream) -> u32 {
        let id = self.all.insert(stream) as u32;
        self.id_limit = self.id_limit.max(id + 1);
        id
    }

    fn add(&mut self, stream: Stream) -> u32 {
        let id = self.insert(stream);
        self.watch(id);
        id
    }

    /// Takes over a client's accepted connection, and returns the stream's id. `has_room` must be
    /// true.
    pub fn adopt(&mut self, connection: Connection, owner: Owner, charge: Charge) -> u32 {
        let transport = Transport::Socket(connection.into_socket());
        let state = State { readable: true, ..State::default() };
        self.add(Stream { transport, owner: Some(owner), ticket: None, charge, state })
    }

    /// Whether the peer has closed its end, or the connection has failed.
    pub fn has_hung_up(&self, id: u32) -> bool {
        self.all[id as usize].state.hung_up
    }

    /// How many bytes the socket has received that the host has not read.
    pub fn unread(&self, id: u32) -> usize {
        self.all[id as usize].transport.unread()
    }

    /// The backend that the stream leads to, or `None` for a client's stream.
    pub fn backend(&self, id: u32) -> Option<&Arc<Backend>> {
        self.all[id as usize].ticket.as_ref().map(|ticket| &ticket.backend)
    }
}
