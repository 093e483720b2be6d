//! What this host knows of another, whether or not the two are connected: where it listens, and the
//! frames that wait for it. The link to `THIS_HOST` is a loop, for streams whose ends have met here.

use super::frames::Frame;
use super::streams::StreamKey;
use crate::keys::HostNumber;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

/// How long a link is dialled for after anything has last needed it.
const WANTED_NS: u64 = 1_000_000_000;

/// The part of a link that outlasts a reload.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub address: Option<SocketAddr>,
    /// The host's, from its last greeting. The counts start again when that changes.
    pub incarnation: u64,
    /// How many `Open`s have gone each way. After a break these tell which calls never arrived.
    pub opens_sent: u64,
    pub opens_received: u64,
}

#[derive(Default)]
pub struct Link {
    pub memory: Memory,
    /// The connection that carries the link, and the one that this host is dialling for it.
    pub connection: Option<usize>,
    pub dialling: Option<usize>,
    /// Both hosts have sent `Sync` on the connection. Other frames are written only then.
    pub is_up: bool,
    pub linked_ns: u64,
    pub output: Vec<u8>,
    /// `output` has a frame that cannot wait for the next tick.
    pub is_urgent: bool,
    pub written_ns: u64,
    /// The streams that wait for `output` to shrink.
    pub blocked: Vec<StreamKey>,
    /// The tunnel's frames that wait for the link to come up.
    pub packets: Vec<u8>,
    pub wanted_until_ns: u64,
    pub next_dial_ns: u64,
    pub failed_dials: u32,
}

impl Link {
    /// Sends a frame in this round, or drops it if the link is down.
    pub fn send(&mut self, frame: &Frame) {
        self.send_with_the_next(frame);
        self.is_urgent |= self.is_up;
    }

    pub fn send_with_the_next(&mut self, frame: &Frame) {
        if self.is_up {
            frame.write(&mut self.output);
        }
    }

    pub fn want(&mut self, now_ns: u64) {
        self.wanted_until_ns = now_ns + WANTED_NS;
    }

    /// When to dial the host, if at all.
    pub fn dial_time_ns(&self, now_ns: u64) -> Option<u64> {
        let is_unconnected = !self.is_up && self.connection.is_none() && self.dialling.is_none();
        (is_unconnected && now_ns < self.wanted_until_ns && self.memory.address.is_some())
            .then_some(self.next_dial_ns)
    }
}

/// By host. Indexing for a change adds the host's link if it is new.
#[derive(Default)]
pub struct Links {
    all: Vec<Link>,
    unknown: Link,
}

impl Links {
    pub fn hosts(&self) -> impl Iterator<Item = HostNumber> + use<> {
        0..self.all.len() as HostNumber
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.all.iter()
    }
}

impl Index<HostNumber> for Links {
    type Output = Link;

    fn index(&self, host: HostNumber) -> &Link {
        self.all.get(usize::from(host)).unwrap_or(&self.unknown)
    }
}

impl IndexMut<HostNumber> for Links {
    fn index_mut(&mut self, host: HostNumber) -> &mut Link {
        if usize::from(host) >= self.all.len() {
            self.all.resize_with(usize::from(host) + 1, Link::default);
        }
        &mut self.all[usize::from(host)]
    }
}
