//! The DHCP requests that have lately left for the uplink, so that their answers may come back.
//!
//! A request is mostly broadcast, from an address that the answer does not go to. No flow joins the
//! two, so a client's firewall would take the answer for a stranger's packet.

use crate::wire::dhcp::{Answer, Request, Transaction};
use crate::wire::ethernet::Ethernet;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Mutex, MutexGuard};

/// A request takes the slot of any other with the same index. That one's client then asks again.
const SLOTS: usize = 8192;
/// A server may first spend a few seconds on making sure that an address is free.
const WAIT_NS: u64 = 15_000_000_000;
/// Several servers may answer, each through several relays.
const MAX_ANSWERS: u8 = 8;

/// All that an answer must have in common with its request.
#[derive(Clone, Copy, Hash, PartialEq)]
struct Key {
    transaction: Transaction,
    destination: (IpAddr, u16),
    /// The link address that the request came from.
    station: [u8; 6],
    vlans: [u16; 2],
}

struct Entry {
    key: Key,
    until_ns: u64,
    answers_left: u8,
    /// The server whose answer would be on the request's own flow, and so is left to the chain.
    peer: Option<IpAddr>,
}

pub struct DhcpRequests {
    slots: Vec<Mutex<Option<Entry>>>,
    hasher: RandomState,
}

impl Default for DhcpRequests {
    fn default() -> Self {
        Self { slots: (0..SLOTS).map(|_| Mutex::default()).collect(), hasher: RandomState::new() }
    }
}

impl DhcpRequests {
    /// A worker never waits, so a slot that another worker holds counts as a lost request.
    fn slot(&self, key: &Key) -> Option<MutexGuard<'_, Option<Entry>>> {
        self.slots[self.hasher.hash_one(key) as usize % SLOTS].try_lock().ok()
    }

    pub(super) fn note(&self, request: &Request, station: [u8; 6], vlans: [u16; 2], now_ns: u64) {
        let key = Key {
            transaction: request.transaction,
            destination: request.answer_to,
            station,
            vlans,
        };
        let peer = request.is_round_trip.then_some(request.sent_to);
        if let Some(mut slot) = self.slot(&key) {
            *slot =
                Some(Entry { key, until_ns: now_ns + WAIT_NS, answers_left: MAX_ANSWERS, peer });
        }
    }

    /// Returns whether a request awaits this answer, which then counts against its allowance.
    pub(super) fn admit(&self, answer: &Answer, link: &Ethernet, now_ns: u64) -> bool {
        let is_broadcast = link.destination == [0xff; 6];
        let station = match answer.transaction {
            Transaction::V4 { hardware_address, .. } if is_broadcast => hardware_address,
            _ => link.destination,
        };
        let (address, port) = answer.destination;
        // Gives nothing if no request is waiting for an answer at this address.
        let admit_at = |address| {
            let (transaction, destination) = (answer.transaction, (address, port));
            let key = Key { transaction, destination, station, vlans: link.vlans };
            let mut slot = self.slot(&key)?;
            let entry = slot.as_mut().filter(|it| it.key == key && now_ns < it.until_ns)?;
            let is_admitted = entry.answers_left > 0 && entry.peer != Some(answer.source);
            entry.answers_left -= u8::from(is_admitted);
            Some(is_admitted)
        };
        // A client without an address is answered at the one that it is given, or by a broadcast.
        let may_be_new = is_broadcast || answer.offered == Some(address);
        admit_at(address).unwrap_or_else(|| {
            may_be_new && admit_at(Ipv4Addr::UNSPECIFIED.into()).unwrap_or(false)
        })
    }
}
