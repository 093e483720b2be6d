//! What a store keeps about each key, and about itself.

use crate::keys::{Key, SessionSecret};

/// What a key with any entries takes of its tenant's quota, besides its size.
pub(crate) const KEY_COST: u64 = 256;

/// How many partitions a chain's keys fall into.
pub(super) const PARTITIONS: u8 = 64;

/// A set of partitions, with a bit for each.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Partitions(pub u64);

impl Partitions {
    pub(crate) const ALL: Self = Self(u64::MAX);

    pub(super) fn only(partition: u8) -> Self {
        Self(1 << (partition % PARTITIONS))
    }

    pub(crate) fn contains(self, partition: u8) -> bool {
        self.0 & Self::only(partition).0 != 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = u8> {
        (0..PARTITIONS).filter(move |&partition| self.contains(partition))
    }
}

impl FromIterator<u8> for Partitions {
    fn from_iter<I: IntoIterator<Item = u8>>(partitions: I) -> Self {
        Self(partitions.into_iter().fold(0, |all, partition| all | Self::only(partition).0))
    }
}

/// The start of a key's digest, under which the key's rows are kept.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct KeyId(pub [u8; 16]);

impl KeyId {
    pub(super) fn of(key: &Key) -> Self {
        Self(bytemuck::pod_read_unaligned(&key.digest()[..16]))
    }

    pub(super) fn partition(self) -> u8 {
        self.0[0] % PARTITIONS
    }
}

/// The record of a key that has entries. Times are in seconds since 1970.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Head {
    /// The entries' names and values, plus `abi::ENTRY_COST` for each.
    pub size: u64,
    pub used_s: u64,
    /// For a session, when its newest cookie expires. For any other key, 0.
    pub expires_s: u64,
    /// When the key may have had a use that was not recorded, or 0. See `expiry`.
    pub spared_s: u64,
    /// The key's place in the queue of `expiry`.
    pub queued_s: u64,
}

/// A use of a key: its time, and for a session the cookie's expiry.
#[derive(Clone, Copy, Default)]
pub(super) struct Use {
    pub used_s: u64,
    pub expires_s: u64,
}

impl Use {
    pub(super) fn merge(&mut self, other: Self) {
        self.used_s = self.used_s.max(other.used_s);
        self.expires_s = self.expires_s.max(other.expires_s);
    }
}

impl Head {
    pub(super) fn with_use(self, Use { used_s, expires_s }: Use) -> Self {
        Self {
            used_s: self.used_s.max(used_s),
            expires_s: self.expires_s.max(expires_s),
            spared_s: if used_s > self.spared_s { 0 } else { self.spared_s },
            ..self
        }
    }
}

/// The record of a whole store. Each commit keeps it up to date, so that no start needs a scan.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Summary {
    pub secret: SessionSecret,
    /// How many keys have entries, and the sum of their sizes.
    pub count: u64,
    pub size: u64,
    /// Whether a host has opened the store, and has not closed it since.
    pub is_open: bool,
    /// The last time at which uses of keys went unrecorded, as in a crash. See `expiry`.
    pub uses_lost_s: u64,
}

impl Summary {
    /// The bytes that the store takes of its tenant's quota.
    pub(super) fn cost(&self) -> u64 {
        self.size + self.count * KEY_COST
    }
}
