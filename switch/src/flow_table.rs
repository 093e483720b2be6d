//! The flows of one chain on one worker. All its memory is reserved at the start.

use crate::wire::tcp;
use crate::{FlowKey, Index, Route};
use ahash::RandomState;
use mma::abi::BACKEND;
use slab::Slab;

pub struct Flow {
    pub key: FlowKey,
    pub route: Route,
    pub instance: u32,
    /// The name that its instance knows it by.
    pub conn: u32,
    pub last_seen_ns: u64,
    /// Its instance has closed it, and only has to be told that this is done.
    pub closed: bool,
    pub broken: bool,
    /// Its socket, if the host does its TCP.
    pub stream: Option<u32>,
    /// If not, the next sequence number that the client expects, for a reset.
    pub sequence: Option<u32>,
    /// It began with a SYN, and its client has not acknowledged the answer.
    pub is_half_open: bool,
    /// It is an open TCP connection, to this host or through it.
    lasting: bool,
    /// Of one that passes through: a bit for each way that packets have left, until it ends.
    passed: u8,
    /// Whether `find` gives it.
    indexed: bool,
    older: Option<u32>,
    newer: Option<u32>,
}

impl Flow {
    pub fn is_lasting(&self) -> bool {
        self.lasting
    }
}

/// One instance's flows, in the order in which they last had traffic. TCP connections time out
/// later and are displaced last, if ever, so they are the second of two lists.
#[derive(Default)]
pub struct Flows {
    oldest: [Option<u32>; 2],
    newest: [Option<u32>; 2],
    len: usize,
    last_conn: u32,
    /// How many are TCP, and how many of those lead to backends.
    pub connections: usize,
    pub backends: usize,
}

impl Flows {
    /// The oldest of each list.
    pub fn oldest(&self) -> impl Iterator<Item = u32> + use<> {
        self.oldest.into_iter().flatten()
    }
}

pub struct FlowTable {
    flows: Slab<Flow>,
    by_key: Index,
    by_conn: Index,
    hasher: RandomState,
    per_instance: usize,
    /// Every instance is sure of one flow. Any more come out of these, so that one client's many
    /// ports can never displace another client.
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

impl FlowTable {
    pub fn new(instances: usize, per_instance: usize, spare: usize) -> Self {
        let capacity = instances + spare;
        let index = || Index::new(capacity);
        let (flows, hasher) = (Slab::with_capacity(capacity), RandomState::new());
        Self { flows, by_key: index(), by_conn: index(), hasher, per_instance, spare }
    }

    pub fn find(&self, key: &FlowKey) -> Option<u32> {
        self.by_key.find(self.hasher.hash_one(key), |id| self[id].key == *key)
    }

    /// The same, and quicker if `guess` is right.
    pub fn find_near(&self, key: &FlowKey, guess: u32) -> Option<u32> {
        let guessed = self.flows.get(guess as usize).is_some_and(|it| it.indexed && it.key == *key);
        if guessed { Some(guess) } else { self.find(key) }
    }

    /// An instance has no way to name another's flow.
    pub fn find_conn(&self, instance: u32, conn: u32) -> Option<u32> {
        let is_it = |id: u32| (self[id].instance, self[id].conn) == (instance, conn);
        self.by_conn.find(self.hasher.hash_one((instance, conn)), is_it)
    }

    /// If not, remove the instance's oldest flow before adding one.
    pub fn has_room(&self, list: &Flows) -> bool {
        list.len == 0 || (list.len < self.per_instance && self.spare > 0)
    }

    /// The `conn` that the instance's next flow will have.
    pub fn next_conn(&self, list: &Flows, instance: u32) -> u32 {
        let after = |conn: u32| conn.wrapping_add(1) % BACKEND as u32;
        let mut conn = after(list.last_conn);
        while conn == 0 || self.find_conn(instance, conn).is_some() {
            conn = after(conn);
        }
        conn
    }

    pub fn add(&mut self, list: &mut Flows, instance: u32, conn: u32, key: FlowKey) -> u32 {
        self.spare -= usize::from(list.len > 0);
        list.len += 1;
        list.connections += usize::from(key.is_tcp());
        list.backends += usize::from(conn >= BACKEND as u32);
        if conn < BACKEND as u32 {
            list.last_conn = conn;
        }
        let route = Route::default();
        let flow = Flow {
            key,
            route,
            instance,
            conn,
            last_seen_ns: 0,
            closed: false,
            broken: false,
            stream: None,
            sequence: None,
            is_half_open: false,
            lasting: key.is_tcp(),
            passed: 0,
            indexed: conn < BACKEND as u32,
            older: None,
            newer: None,
        };
        let id = self.flows.insert(flow) as u32;
        if conn < BACKEND as u32 {
            self.by_key.insert(self.hasher.hash_one(key), id);
        }
        self.by_conn.insert(self.hasher.hash_one((instance, conn)), id);
        self.link(list, id, list.newest[self.kind(id)], None);
        id
    }

    pub fn touch(&mut self, list: &mut Flows, id: u32, route: Route, now_ns: u64) {
        let flow = &mut self.flows[id as usize];
        flow.route.learn(route);
        flow.last_seen_ns = now_ns;
        if flow.newer.is_some() {
            self.unlink(list, id);
            self.link(list, id, list.newest[self.kind(id)], None);
        }
    }

    /// Follows a TCP connection that passes through, by the flags of a packet that was let out.
    pub fn follow(&mut self, list: &mut Flows, id: u32, direction: u8, flags: u8) {
        let flow = &mut self[id];
        let ends = flags & (tcp::FIN | tcp::RST) != 0;
        flow.passed = if ends { 0 } else { flow.passed | 1 << direction };
        let lasting = flow.passed == 3 && (flow.lasting || flags & tcp::SYN == 0);
        if lasting != flow.lasting {
            self.unlink(list, id);
            self[id].lasting = lasting;
            list.connections = if lasting { list.connections + 1 } else { list.connections - 1 };
            self.link(list, id, list.newest[self.kind(id)], None);
        }
    }

    /// Makes a flow the oldest, and has its next packet start a new one.
    pub fn close(&mut self, list: &mut Flows, id: u32) {
        self.forget_key(id);
        self.flows[id as usize].closed = true;
        self.unlink(list, id);
        self.link(list, id, None, list.oldest[self.kind(id)]);
    }

    pub fn connections(&self, list: &Flows) -> impl Iterator<Item = u32> {
        std::iter::successors(list.oldest[1], |&id| self[id].newer)
    }

    /// Has packets no longer find these flows, TCP connections aside. Replies still do.
    pub fn detach(&mut self, list: &Flows) {
        let mut next = list.oldest[0];
        while let Some(id) = next {
            self.forget_key(id);
            next = self[id].newer;
        }
    }

    pub fn remove(&mut self, list: &mut Flows, id: u32) {
        self.forget_key(id);
        self.by_conn.remove(id);
        self.unlink(list, id);
        list.backends -= usize::from(self[id].conn >= BACKEND as u32);
        list.connections -= usize::from(self.flows.remove(id as usize).lasting);
        list.len -= 1;
        self.spare += usize::from(list.len > 0);
    }

    fn forget_key(&mut self, id: u32) {
        if std::mem::take(&mut self[id].indexed) {
            self.by_key.remove(id);
        }
    }

    fn kind(&self, id: u32) -> usize {
        self[id].lasting.into()
    }

    fn join(&mut self, list: &mut Flows, kind: usize, older: Option<u32>, newer: Option<u32>) {
        *older.map_or(&mut list.oldest[kind], |id| &mut self.flows[id as usize].newer) = newer;
        *newer.map_or(&mut list.newest[kind], |id| &mut self.flows[id as usize].older) = older;
    }

    fn link(&mut self, list: &mut Flows, id: u32, older: Option<u32>, newer: Option<u32>) {
        self.join(list, self.kind(id), older, Some(id));
        self.join(list, self.kind(id), Some(id), newer);
    }

    fn unlink(&mut self, list: &mut Flows, id: u32) {
        self.join(list, self.kind(id), self[id].older, self[id].newer);
    }
}
