//! A ledger's counters: the rules for raising one, and the file format.
//!
//! The `caplets` stage keeps a counter for each capability token. A token is either *minted* with
//! the chain's key, or *derived* from another token, which is then its ancestor.
//!
//! A worker calls `Table::raise`, which neither allocates nor blocks.

use anyhow::{Result, ensure};
use mma::abi::{self, LedgerRequest};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, ErrorKind::NotFound, Write};
use std::path::Path;

/// The version of the file format.
const FORMAT: u32 = 1;
/// A table always has this many counters. One whose value is 0 is unused.
const COUNTERS: usize = 1024;
/// The value of a revoked token's counter.
const REVOKED: u64 = u64::MAX;
/// Revocations are kept for good, so they may fill only part of the table.
const MAX_REVOKED: usize = COUNTERS * 3 / 4;
/// The limit when a derived token asks for the revocation. It is lower, so that a derived token
/// cannot use up the room that a minted token needs to revoke it.
const MAX_REVOKED_BY_DERIVED: usize = COUNTERS / 2;

/// The highest sequence number that a token has used, or `REVOKED`. A file has it as
/// `[key, value]`.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
struct Counter {
    key: u64,
    value: u64,
}

impl From<(u64, u64)> for Counter {
    fn from((key, value): (u64, u64)) -> Self {
        Self { key, value }
    }
}

impl From<Counter> for (u64, u64) {
    fn from(Counter { key, value }: Counter) -> Self {
        (key, value)
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Table {
    format: u32,
    /// The value of every key that has no counter. It is the highest value of any counter that was
    /// evicted, so that an eviction never lets a request be replayed.
    floor: u64,
    counters: Vec<Counter>,
    /// The number of changes since the table was read from its file.
    #[serde(skip)]
    pub changes: u64,
}

impl Table {
    /// Raises the counter of `request.key` to `request.value`. A key without a counter takes over
    /// the counter with the lowest value. A refusal is one of the `abi::TOKEN_` reasons.
    pub(super) fn raise(&mut self, request: &LedgerRequest) -> Result<(), usize> {
        // The ids of the asking token and of its ancestors. A minted token has no ancestors.
        let ids = request.ids.get(..request.id_count as usize).ok_or(abi::TOKEN_MALFORMED)?;
        if self.revoked().any(|counter| ids.contains(&counter.key)) {
            return Err(abi::TOKEN_REVOKED);
        }

        let existing = self.counters.iter().position(|counter| counter.key == request.key);
        let current = existing.map_or(self.floor, |index| self.counters[index].value);
        if request.value == REVOKED {
            let limit = if ids.len() == 1 { MAX_REVOKED } else { MAX_REVOKED_BY_DERIVED };
            if current != REVOKED && self.revoked().count() >= limit {
                return Err(abi::TOKEN_UNAVAILABLE);
            }
        } else if request.value <= current {
            return Err(abi::TOKEN_REPLAYED);
        }

        let index = existing.unwrap_or_else(|| self.evict_lowest());
        self.counters[index] = Counter { key: request.key, value: request.value };
        self.changes += 1;
        Ok(())
    }

    fn revoked(&self) -> impl Iterator<Item = &Counter> {
        self.counters.iter().filter(|counter| counter.value == REVOKED)
    }

    /// Raises the floor to the lowest counter's value, and returns that counter's index for reuse.
    fn evict_lowest(&mut self) -> usize {
        let lowest = (0..COUNTERS).min_by_key(|&index| self.counters[index].value).unwrap_or(0);
        self.floor = self.floor.max(self.counters[lowest].value);
        lowest
    }

    /// Reads a table from its file. A missing file gives an empty table.
    pub(super) fn read(path: &Path) -> Result<Self> {
        let table: Self = match fs::read(path) {
            Err(error) if error.kind() == NotFound => Self { format: FORMAT, ..Self::default() },
            bytes => {
                let json: serde_json::Value = serde_json::from_slice(&bytes?)?;
                let format = &json["format"];
                ensure!(*format == FORMAT, "it has format {format}: upgrade edgectl");
                serde_json::from_value(json)?
            }
        };
        table.with_unused()
    }

    /// The table as it is stored or handed over.
    pub(super) fn without_unused(mut self) -> Self {
        self.counters.retain(|counter| counter.value != 0);
        self
    }

    /// Undoes `without_unused`.
    pub(super) fn with_unused(mut self) -> Result<Self> {
        ensure!(self.counters.len() <= COUNTERS, "it has too many counters");
        self.counters.resize(COUNTERS, Counter::default());
        Ok(self)
    }

    /// Replaces the file atomically, and returns once both it and its folder are synced to the
    /// disk.
    pub(super) fn write(self, path: &Path) -> io::Result<()> {
        let temporary = path.with_extension("new");
        let mut file = File::create(&temporary)?;
        file.write_all(&serde_json::to_vec(&self.without_unused())?)?;
        file.sync_data()?;
        fs::rename(temporary, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn no_value_is_admitted_twice_and_no_revocation_is_lost() -> Result<()> {
        let (mut rng, mut table) =
            (fastrand::Rng::with_seed(1), Table::read(Path::new("/absent"))?);
        let (mut highest, mut admitted) = (BTreeMap::new(), 0);
        for time in 1000..40_000 {
            let key = rng.u64(1..3 * COUNTERS as u64);
            let value = if rng.u8(..25) == 0 { REVOKED } else { time - rng.u64(..1000) };
            let (mut request, before): (LedgerRequest, _) =
                (bytemuck::Zeroable::zeroed(), highest.get(&key).copied());
            (request.key, request.value, request.ids[0], request.id_count) = (key, value, key, 1);
            let verdict = table.raise(&request);
            assert_eq!(verdict == Err(abi::TOKEN_REVOKED), before == Some(REVOKED));
            if verdict.is_ok() {
                assert!(before < Some(value));
                highest.insert(key, value);
                admitted += 1;
            }
        }
        assert_eq!(highest.values().filter(|&&it| it == REVOKED).count(), MAX_REVOKED);
        assert!(admitted > 10_000 && table.floor > 0);
        Ok(())
    }
}
