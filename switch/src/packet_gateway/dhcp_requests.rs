//! The DHCP requests that have lately left for the uplink, so that their answers may come back.
//!
//! A request is usually broadcast, from an address that the answer does not go to. So the two are
//! not one flow, and a client's firewall would drop the answer as unsolicited. The gateway
//! therefore forwards an answer to a recorded request without offering it to any chain.

use crate::flow_key::Vlans;
use crate::wire::dhcp::{Answer, Endpoint, Request, Transaction};
use crate::wire::ethernet::{self, Ethernet};
use serde::{Deserialize, Serialize};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Mutex, MutexGuard};

/// The size of the hash table. A request replaces any older one that hashes to the same slot, and
/// the older one's client then has to ask again.
const SLOTS: usize = 8192;
/// How long a request waits for answers. A server may first spend a few seconds on making sure that
/// an address is free.
const WAIT_NS: u64 = 15_000_000_000;
/// How many answers one request admits. Several servers may answer, each through several relays.
const MAX_ANSWERS: u8 = 8;

/// All that an answer must have in common with its request.
#[derive(Clone, Copy, Hash, PartialEq, Serialize, Deserialize)]
struct Key {
    transaction: Transaction,
    destination: Endpoint,
    /// The link address that the request came from.
    client_mac: [u8; 6],
    vlans: Vlans,
}

/// A request that waits for answers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    key: Key,
    until_ns: u64,
    answers_left: u8,
    /// A server whose answer would be on the request's own flow. That answer is not admitted here,
    /// because the client's chain can match it to the request.
    same_flow_server: Option<IpAddr>,
}

/// The recent requests of all clients. All workers share one table.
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
    /// Locks the key's slot. A worker never waits, so if another worker holds the lock this returns
    /// `None`, and the request counts as lost.
    fn slot(&self, key: &Key) -> Option<MutexGuard<'_, Option<Entry>>> {
        self.slots[self.hasher.hash_one(key) as usize % SLOTS].try_lock().ok()
    }

    /// The requests that still wait. No worker may be using the table.
    pub fn waiting(&self, now_ns: u64) -> Vec<Entry> {
        let entries = self.slots.iter().filter_map(|slot| slot.try_lock().ok()?.clone());
        entries.filter(|entry| now_ns < entry.until_ns).collect()
    }

    /// Adds the requests that waited in another table.
    pub fn extend(&self, entries: Vec<Entry>) {
        for entry in entries {
            if let Some(mut slot) = self.slot(&entry.key) {
                *slot = Some(entry);
            }
        }
    }

    /// Records a request that is leaving for the uplink.
    pub(super) fn record(&self, request: &Request, client_mac: [u8; 6], vlans: Vlans, now_ns: u64) {
        let key = Key {
            transaction: request.transaction,
            destination: request.answer_to,
            client_mac,
            vlans,
        };
        let same_flow_server = request.is_round_trip.then_some(request.sent_to);
        if let Some(mut slot) = self.slot(&key) {
            *slot = Some(Entry {
                key,
                until_ns: now_ns + WAIT_NS,
                answers_left: MAX_ANSWERS,
                same_flow_server,
            });
        }
    }

    /// Returns whether a request is waiting for this answer. If so, the answer counts toward that
    /// request's `MAX_ANSWERS`.
    pub(super) fn admit(&self, answer: &Answer, link: &Ethernet, now_ns: u64) -> bool {
        let is_broadcast = link.destination == ethernet::BROADCAST;
        let client_mac = match answer.transaction {
            Transaction::V4 { hardware_address, .. } if is_broadcast => hardware_address,
            _ => link.destination,
        };
        let mut key = Key {
            transaction: answer.transaction,
            destination: answer.destination,
            client_mac,
            vlans: link.vlans,
        };
        if let Some(is_admitted) = self.admit_for(&key, answer, now_ns) {
            return is_admitted;
        }
        // A client without an address is answered at the address that it is offered, or by a
        // broadcast.
        if !is_broadcast && answer.offered != Some(answer.destination.address) {
            return false;
        }
        key.destination.address = Ipv4Addr::UNSPECIFIED.into();
        self.admit_for(&key, answer, now_ns).unwrap_or(false)
    }

    /// Returns whether the request with this key admits the answer, or `None` if no such request is
    /// waiting.
    fn admit_for(&self, key: &Key, answer: &Answer, now_ns: u64) -> Option<bool> {
        let mut slot = self.slot(key)?;
        let entry = slot.as_mut().filter(|entry| entry.key == *key && now_ns < entry.until_ns)?;
        if entry.answers_left == 0 || entry.same_flow_server == Some(answer.source) {
            return Some(false);
        }
        entry.answers_left -= 1;
        Some(true)
    }
}
