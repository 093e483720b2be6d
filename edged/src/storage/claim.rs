//! One instance's claim on its key: the instance's calls in order, and the parts of the transaction
//! that it has begun.

use super::entries;
use super::port::{Lease, Port, Request};
use super::records::{KeyId, Use};
use super::writer::Transaction;
use super::{Error, Result};
use crate::services::call::Failure;
use crate::tenancy::budget::Usage;
use crate::tenancy::tenant::Tenant;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// About the bytes of a `Claim` and its place in the table, and of a staged part's bookkeeping.
const CLAIM_SIZE: usize = 320;
const PART_OVERHEAD: usize = 64;
/// A transaction may be this much longer than twice the chain's `storage`.
const TRANSACTION_SLACK: u64 = 1 << 20;

/// Memory that counts against a tenant until this is dropped.
pub(super) struct Charge {
    tenant: Arc<Tenant>,
    bytes: usize,
}

impl Charge {
    pub(super) fn new(tenant: &Arc<Tenant>, bytes: usize) -> Self {
        let mut charge = Self { tenant: tenant.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }

    pub(super) fn set(&mut self, bytes: usize) {
        let usage = |needed| Usage { needed, spare: 0 };
        self.tenant.change_usage(usage(self.bytes), usage(bytes));
        self.bytes = bytes;
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// Its calls wait for the key.
    Waiting,
    Holding,
    /// It has lost the key for good, and its calls fail.
    Fenced,
}

/// The earlier parts of a transaction.
pub(super) struct Staged {
    parts: Vec<Vec<u8>>,
    charge: Charge,
}

/// A whole transaction, which waits for the next commit.
pub(super) struct Write {
    pub id: KeyId,
    pub port: Arc<Port>,
    pub staged: Option<Staged>,
    pub last_part: Request,
    pub key_use: Use,
    pub queued_at: Instant,
}

impl Write {
    pub(super) fn transaction(&self) -> Transaction<'_> {
        let staged = self.staged.iter().flat_map(|staged| &staged.parts).map(Vec::as_slice);
        Transaction {
            key: &self.last_part.key_use.key,
            key_use: self.key_use,
            limit: self.port.terms.limit,
            parts: staged.chain(self.last_part.call.body.get(1..)).collect(),
        }
    }
}

pub(super) struct Claim {
    pub port: Arc<Port>,
    pub lease: Lease,
    pub standing: Standing,
    /// The pass of `Claims::run` in which the claim was made.
    pub pass: u64,
    /// The instance had ended before the ports were last emptied, so no further call will come.
    pub has_ended: bool,
    /// Since when a call has been waiting for the key.
    pub waiting_since: Option<Instant>,
    /// Since when a read has been waiting at the gate.
    pub blocked_since: Option<Instant>,
    /// For a session, the latest expiry that the instance has met.
    pub expires_s: u64,
    pub calls: VecDeque<Request>,
    /// A `Write` of this claim has yet to be answered. The later calls wait for that.
    pub is_committing: bool,
    pub staged: Option<Staged>,
    /// Why an earlier part of the present transaction failed.
    pub failure: Option<Failure>,
    charge: Charge,
}

impl Claim {
    pub(super) fn new(port: Arc<Port>, lease: Lease, pass: u64, tenant: &Arc<Tenant>) -> Self {
        Self {
            port,
            lease,
            standing: Standing::Waiting,
            pass,
            has_ended: false,
            waiting_since: None,
            blocked_since: None,
            expires_s: 0,
            calls: VecDeque::new(),
            is_committing: false,
            staged: None,
            failure: None,
            charge: Charge::new(tenant, CLAIM_SIZE),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.has_ended && self.calls.is_empty() && !self.is_committing
    }

    /// Whether no other claim may be given the key yet.
    pub(super) fn has_key(&self) -> bool {
        self.standing == Standing::Holding || self.is_committing
    }

    /// Checks the request of a write, and keeps its entries if the transaction has further parts.
    pub(super) fn take_part(&mut self, request: &[u8]) -> Result<()> {
        let Some((&has_more @ (0 | 1), part)) = request.split_first() else {
            return Err(Error::Malformed);
        };
        entries::changes(part).try_for_each(|change| change.map(drop))?;
        if has_more == 0 {
            return Ok(());
        }
        let tenant = &self.charge.tenant;
        let new = || Staged { parts: Vec::new(), charge: Charge::new(tenant, 0) };
        let Staged { parts, charge } = self.staged.get_or_insert_with(new);
        let (size, limit) = (part.len() + PART_OVERHEAD, self.port.terms.limit);
        if (charge.bytes + size) as u64 > 2 * limit + TRANSACTION_SLACK {
            return Err(Error::OverLimit(limit));
        }
        let mut copy = Vec::new();
        if size > tenant.memory_left()
            || copy.try_reserve_exact(part.len()).and(parts.try_reserve(1)).is_err()
        {
            return Err(Error::NoMemory);
        }
        copy.extend_from_slice(part);
        parts.push(copy);
        charge.set(charge.bytes + size);
        Ok(())
    }
}
