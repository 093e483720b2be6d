//! The flows of one chain on one worker. All of the table's memory is reserved at the start.
//!
//! A flow has an id, which is its index in the table. A received packet finds its flow by
//! `FlowKey`, and a guest's message finds it by instance and `conn`, the number by which the guest
//! knows the flow. Each instance also has its flows in LRU order, in a `Flows`, for timeouts and
//! eviction.

mod saved;

pub use saved::SavedFlow;

use crate::wire::tcp;
use crate::{Activity, FlowKey, Index, Route};
use ahash::RandomState;
use mma::abi::{BACKEND, CHILD, FORWARD, REPLY};
use slab::Slab;

const BOTH_DIRECTIONS: u8 = (1 << FORWARD) | (1 << REPLY);

/// How far the host has helped with the TLS handshake of a client's connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Handshake {
    /// The host may yet sign or resume, which proves the server's identity to the client.
    Unproven,
    /// It has done so for TLS 1.3, and may yet seal a ticket.
    Proven,
    Over,
}

pub struct Flow {
    pub key: FlowKey,
    pub route: Route,
    /// The id of the instance that owns the flow.
    pub instance: u32,
    /// The number by which the guest knows the flow. It is at least `BACKEND` for a connection to
    /// a backend.
    pub conn: u32,
    pub last_seen_ns: u64,
    /// The flow has ended, and stays in the table only until its instance has been told so.
    pub closed: bool,
    /// The flow ended with a TCP reset or a failure, and not with an orderly close.
    pub broken: bool,
    /// For a flow to a backend: it broke because connecting timed out.
    pub timed_out: bool,
    /// The id of the flow's socket in `Streams`, if the host does its TCP.
    pub stream: Option<u32>,
    /// If the guest does the flow's TCP: the next sequence number that the client expects, which a
    /// TCP reset must carry.
    pub sequence: Option<u32>,
    /// The flow began with a SYN, and its client has not acknowledged the SYN-ACK.
    pub is_half_open: bool,
    pub handshake: Handshake,
    pub activity: Activity,
    /// The flow is an open TCP connection, to this host or through it. This chooses its LRU list.
    is_connection: bool,
    /// For TCP that passes through: bit `1 << direction` is set once a packet has left in that
    /// direction. A FIN or RST clears both bits.
    sent_directions: u8,
    /// Whether the flow is in `by_key`, so that received packets find it.
    is_indexed: bool,
    /// The flow's neighbours in its LRU list.
    older: Option<u32>,
    newer: Option<u32>,
}

impl Flow {
    /// Whether the flow is an open TCP connection, to this host or through it.
    pub fn is_connection(&self) -> bool {
        self.is_connection
    }

    pub fn leads_to_backend(&self) -> bool {
        leads_to_backend(self.conn)
    }
}

/// The ends of a doubly linked list of flows, in the order in which they last had traffic.
#[derive(Default)]
struct LruList {
    oldest: Option<u32>,
    newest: Option<u32>,
}

/// One instance's flows. TCP connections have a list of their own, because they time out later than
/// other flows and are evicted last, if ever.
#[derive(Default)]
pub struct Flows {
    connectionless_lru: LruList,
    connection_lru: LruList,
    len: usize,
    /// The `conn` of the client's newest flow.
    last_conn: u32,
    /// How many of the flows are open TCP connections, including those to backends.
    pub connections: usize,
    /// How many of the flows lead to backends.
    pub backends: usize,
}

impl Flows {
    /// Yields the oldest connectionless flow, and then the oldest TCP connection, if there are any.
    pub fn oldest(&self) -> impl Iterator<Item = u32> + use<> {
        [self.connectionless_lru.oldest, self.connection_lru.oldest].into_iter().flatten()
    }

    /// The `conn` of the client's newest flow, which may have ended.
    pub fn last_conn(&self) -> u32 {
        self.last_conn
    }

    /// The list that this flow belongs in.
    fn lru_of(&mut self, flow: &Flow) -> &mut LruList {
        if flow.is_connection { &mut self.connection_lru } else { &mut self.connectionless_lru }
    }
}

/// Indexing the table by a flow's id gives the `Flow`. A method that takes a `Flows` must be given
/// that of the flow's own instance.
pub struct FlowTable {
    flows: Slab<Flow>,
    by_key: Index,
    /// By instance and `conn`.
    by_conn: Index,
    hasher: RandomState,
    max_per_instance: usize,
    /// How many more flows fit in the room that all instances share. Each instance's first flow has
    /// room reserved, and only its further flows count here, so one client's many ports never
    /// displace another client.
    spare: usize,
}

impl std::ops::Index<u32> for FlowTable {
    type Output = Flow;

    fn index(&self, id: u32) -> &Flow {
        &self.flows[id as usize]
    }
}

impl std::ops::IndexMut<u32> for FlowTable {
    fn index_mut(&mut self, id: u32) -> &mut Flow {
        &mut self.flows[id as usize]
    }
}

fn leads_to_backend(conn: u32) -> bool {
    conn >= BACKEND as u32
}

impl FlowTable {
    /// Makes a table with room for one flow for each instance, and for `spare` more.
    pub fn new(instances: usize, max_per_instance: usize, spare: usize) -> Self {
        let capacity = instances + spare;
        Self {
            flows: Slab::with_capacity(capacity),
            by_key: Index::new(capacity),
            by_conn: Index::new(capacity),
            hasher: RandomState::new(),
            max_per_instance,
            spare,
        }
    }

    /// Finds the flow of a received message.
    pub fn find(&self, key: &FlowKey) -> Option<u32> {
        self.by_key.find(self.hasher.hash_one(key), |id| self[id].key == *key)
    }

    /// Finds a flow as `find` does, but without hashing if its id is `guess`. Any guess is safe.
    pub fn find_with_hint(&self, key: &FlowKey, guess: u32) -> Option<u32> {
        match self.flows.get(guess as usize) {
            Some(flow) if flow.is_indexed && flow.key == *key => Some(guess),
            _ => self.find(key),
        }
    }

    /// Finds the flow of a guest's message. The instance is part of the key, so no guest can name
    /// another instance's flow.
    pub fn find_conn(&self, instance: u32, conn: u32) -> Option<u32> {
        let matches = |id: u32| self[id].instance == instance && self[id].conn == conn;
        self.by_conn.find(self.hasher.hash_one((instance, conn)), matches)
    }

    /// Whether the instance may have another flow. If not, `remove` one of its flows before `add`.
    pub fn has_room(&self, list: &Flows) -> bool {
        list.len == 0 || (list.len < self.max_per_instance && self.spare > 0)
    }

    /// Returns the `conn` for the instance's next flow from a client. The numbers wrap below
    /// `CHILD`, and skip 0 and any that is in use.
    pub fn next_conn(&self, list: &Flows, instance: u32) -> u32 {
        let after = |conn: u32| conn.wrapping_add(1) % CHILD as u32;
        let mut conn = after(list.last_conn);
        while conn == 0 || self.find_conn(instance, conn).is_some() {
            conn = after(conn);
        }
        conn
    }

    /// Adds a flow as the instance's newest, and returns its id. `has_room` must be true.
    pub fn add(&mut self, list: &mut Flows, instance: u32, conn: u32, key: FlowKey) -> u32 {
        let is_from_client = !leads_to_backend(conn);
        if list.len > 0 {
            self.spare -= 1;
        }
        list.len += 1;
        if key.is_tcp() {
            list.connections += 1;
        }
        let flow = Flow {
            key,
            route: Route::default(),
            instance,
            conn,
            last_seen_ns: 0,
            closed: false,
            broken: false,
            timed_out: false,
            stream: None,
            sequence: None,
            is_half_open: false,
            handshake: Handshake::Unproven,
            activity: Activity::default(),
            is_connection: key.is_tcp(),
            sent_directions: 0,
            is_indexed: is_from_client,
            older: None,
            newer: None,
        };
        let id = self.flows.insert(flow) as u32;
        if is_from_client {
            list.last_conn = conn;
            self.by_key.insert(self.hasher.hash_one(key), id);
        } else {
            list.backends += 1;
        }
        self.by_conn.insert(self.hasher.hash_one((instance, conn)), id);
        self.link_as_newest(list, id);
        id
    }

    /// Records traffic on a flow: updates its route and its time, and makes it the newest.
    pub fn touch(&mut self, list: &mut Flows, id: u32, route: Route, now_ns: u64) {
        let flow = &mut self[id];
        flow.route.learn(route);
        flow.last_seen_ns = now_ns;
        if flow.newer.is_some() {
            self.unlink(list, id);
            self.link_as_newest(list, id);
        }
    }

    /// Tracks a TCP connection that passes through, by the flags of a packet that its middlebox
    /// sent.
    ///
    /// The connection opens with the first packet that is not a SYN, once packets have left in both
    /// directions. A FIN or RST ends it.
    pub fn track_tcp(&mut self, list: &mut Flows, id: u32, direction: u8, flags: u8) {
        let flow = &mut self[id];
        if flags & (tcp::FIN | tcp::RST) != 0 {
            flow.sent_directions = 0;
        } else {
            flow.sent_directions |= 1 << direction;
        }
        let is_past_handshake = flow.is_connection || flags & tcp::SYN == 0;
        let is_connection = flow.sent_directions == BOTH_DIRECTIONS && is_past_handshake;
        if is_connection == flow.is_connection {
            return;
        }
        self.unlink(list, id);
        self[id].is_connection = is_connection;
        if is_connection {
            list.connections += 1;
        } else {
            list.connections -= 1;
        }
        self.link_as_newest(list, id);
    }

    /// Marks a flow as closed and makes it the oldest. The next packet with its key starts a new
    /// flow.
    pub fn close(&mut self, list: &mut Flows, id: u32) {
        self.unindex(id);
        self[id].closed = true;
        self.unlink(list, id);
        self.link_as_oldest(list, id);
    }

    /// Yields the ids of the instance's TCP connections, the oldest first.
    pub fn connections(&self, list: &Flows) -> impl Iterator<Item = u32> {
        std::iter::successors(list.connection_lru.oldest, |&id| self[id].newer)
    }

    /// The flow after this one in its instance's LRU list.
    pub fn newer_than(&self, id: u32) -> Option<u32> {
        self[id].newer
    }

    /// Stops received packets from finding the instance's connectionless flows. The guest can still
    /// reply on those flows, and its TCP connections are not affected.
    pub fn detach(&mut self, list: &Flows) {
        let mut next = list.connectionless_lru.oldest;
        while let Some(id) = next {
            self.unindex(id);
            next = self[id].newer;
        }
    }

    /// Takes a flow out of the table. Its id may then be given to another flow.
    pub fn remove(&mut self, list: &mut Flows, id: u32) {
        self.unindex(id);
        self.by_conn.remove(id);
        self.unlink(list, id);
        let Flow { conn, is_connection, .. } = self.flows.remove(id as usize);
        if leads_to_backend(conn) {
            list.backends -= 1;
        }
        if is_connection {
            list.connections -= 1;
        }
        list.len -= 1;
        if list.len > 0 {
            self.spare += 1;
        }
    }

    /// Makes `find` miss the flow from now on.
    pub fn unindex(&mut self, id: u32) {
        if self[id].is_indexed {
            self[id].is_indexed = false;
            self.by_key.remove(id);
        }
    }

    /// Makes two flows neighbours in a list. If either is `None`, the other becomes the list's
    /// oldest or newest.
    fn join(&mut self, lru: &mut LruList, older: Option<u32>, newer: Option<u32>) {
        match older {
            Some(id) => self[id].newer = newer,
            None => lru.oldest = newer,
        }
        match newer {
            Some(id) => self[id].older = older,
            None => lru.newest = older,
        }
    }

    fn link_as_newest(&mut self, list: &mut Flows, id: u32) {
        let lru = list.lru_of(&self[id]);
        self.join(lru, lru.newest, Some(id));
        self.join(lru, Some(id), None);
    }

    fn link_as_oldest(&mut self, list: &mut Flows, id: u32) {
        let lru = list.lru_of(&self[id]);
        self.join(lru, Some(id), lru.oldest);
        self.join(lru, None, Some(id));
    }

    fn unlink(&mut self, list: &mut Flows, id: u32) {
        let flow = &self[id];
        self.join(list.lru_of(flow), flow.older, flow.newer);
    }
}
