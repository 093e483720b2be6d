//! A flow as it is in an instance image.

use super::{BOTH_DIRECTIONS, Flow, FlowTable, Flows, Handshake};
use crate::activity::SavedActivity;
use crate::{FlowKey, Route};
use bytemuck::{Pod, Zeroable};
use mma::abi::{BACKEND, BACKEND_CONNS, CHILD};

/// Each field is that of `Flow`, and each flag is 0 or 1.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SavedFlow {
    pub last_seen_ns: u64,
    pub activity: SavedActivity,
    pub conn: u32,
    sequence: u32,
    pub route: Route,
    pub key: FlowKey,
    has_sequence: u8,
    closed: u8,
    broken: u8,
    timed_out: u8,
    is_half_open: u8,
    handshake: u8,
    is_connection: u8,
    sent_directions: u8,
    is_indexed: u8,
    unused: [u8; 5],
}

impl SavedFlow {
    /// Whether a socket or a pipe carries the flow.
    pub fn is_stream(&self) -> bool {
        self.key.is_tcp() && !self.route.has_packets()
    }

    /// Whether a host could have made this flow, for a chain with this many groups.
    pub fn is_valid(&self, groups: usize) -> bool {
        let conn = self.conn as usize;
        let is_conn_valid = (1..CHILD).contains(&conn)
            || ((BACKEND..BACKEND + groups * BACKEND_CONNS).contains(&conn) && self.is_stream());
        is_conn_valid
            && usize::from(self.route.tags_len) <= self.route.tags.len()
            && self.sent_directions <= BOTH_DIRECTIONS
            && (self.is_connection != 0 || !self.key.is_tcp())
    }
}

impl Flow {
    pub fn save(&self) -> SavedFlow {
        SavedFlow {
            last_seen_ns: self.last_seen_ns,
            activity: self.activity.into(),
            conn: self.conn,
            sequence: self.sequence.unwrap_or(0),
            route: self.route,
            key: self.key,
            has_sequence: self.sequence.is_some().into(),
            closed: self.closed.into(),
            broken: self.broken.into(),
            timed_out: self.timed_out.into(),
            is_half_open: self.is_half_open.into(),
            handshake: match self.handshake {
                Handshake::Unproven => 0,
                Handshake::Proven => 1,
                Handshake::Over => 2,
            },
            is_connection: self.is_connection.into(),
            sent_directions: self.sent_directions,
            is_indexed: self.is_indexed.into(),
            unused: [0; 5],
        }
    }
}

impl Flows {
    pub fn count(&self) -> usize {
        self.len
    }

    pub fn set_last_conn(&mut self, conn: u32) {
        self.last_conn = conn;
    }
}

impl FlowTable {
    /// Yields the ids of all the instance's flows, in the order in which to restore them.
    pub fn all(&self, list: &Flows) -> impl Iterator<Item = u32> {
        let connectionless = list.connectionless_lru.oldest;
        std::iter::successors(connectionless, |&id| self[id].newer).chain(self.connections(list))
    }

    /// Makes the instance's flows end without a TCP reset, since they go on in another daemon.
    pub fn forget_sequences(&mut self, list: &Flows) {
        let mut next = list.connection_lru.oldest;
        while let Some(id) = next {
            self[id].sequence = None;
            next = self[id].newer;
        }
    }

    /// Adds a valid flow as the instance's newest, without a stream. Returns `None` if there is no
    /// room, or the instance has its `conn` already.
    pub fn restore(&mut self, list: &mut Flows, instance: u32, saved: &SavedFlow) -> Option<u32> {
        if !self.has_room(list) || self.find_conn(instance, saved.conn).is_some() {
            return None;
        }
        let id = self.add(list, instance, saved.conn, saved.key);
        if saved.is_indexed == 0 || saved.closed != 0 || saved.is_stream() {
            self.unindex(id);
        }
        if saved.is_connection != 0 && !self[id].is_connection {
            self.unlink(list, id);
            self[id].is_connection = true;
            list.connections += 1;
            self.link_as_newest(list, id);
        }
        let flow = &mut self[id];
        flow.route = saved.route;
        flow.last_seen_ns = saved.last_seen_ns;
        flow.activity = saved.activity.into();
        flow.closed = saved.closed != 0;
        flow.broken = saved.broken != 0;
        flow.timed_out = saved.timed_out != 0;
        flow.sequence = (saved.has_sequence != 0).then_some(saved.sequence);
        flow.is_half_open = saved.is_half_open != 0;
        flow.handshake = match saved.handshake {
            0 => Handshake::Unproven,
            1 => Handshake::Proven,
            _ => Handshake::Over,
        };
        flow.sent_directions = saved.sent_directions;
        Some(id)
    }
}
