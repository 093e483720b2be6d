//! Gives each key to one instance at a time.
//!
//! An instance has a `Claim` from its start until it has ended and all its calls are answered. The
//! oldest claim on a key holds the key, and the calls of the others wait. A holder that keeps a
//! call waiting for too long is *fenced*: its own calls fail from then on.
//!
//! The ports' queues are emptied one after another, so what is learnt from one may overtake what
//! happened earlier at another. Two rules make up for that. A new claim gets its key only after the
//! ports have been emptied once more. And an instance counts as ended only if it had ended before
//! they were emptied.

use super::Result;
use super::claim::{Claim, Standing, Write};
use super::executor::Executor;
use super::expiry::{Candidate, Retention};
use super::gate::Verdict;
use super::port::{Lease, Port};
use super::records::{KeyId, Partitions, Use};
use crate::keys::Key;
use crate::services::call::Failure;
use crate::tenancy::tenant::Tenant;
use ahash::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

/// The most keys whose uses wait to be recorded.
const MAX_USES: usize = 100_000;

pub(super) struct Claims {
    pub executor: Executor,
    pub ports: Vec<Arc<Port>>,
    /// The uses that have yet to be recorded, and whether any has been dropped.
    pub uses: HashMap<KeyId, Use>,
    pub has_lost_uses: bool,
    tenant: Arc<Tenant>,
    /// Each key's claims, the oldest first.
    by_key: HashMap<KeyId, Vec<Claim>>,
    /// The keys for the next pass to look at.
    changed: HashSet<KeyId>,
    /// The keys for which a call is waiting. Every pass looks at them.
    contended: HashSet<KeyId>,
    /// The keys that `expiry` may be deleting, which no claim is given meanwhile.
    expiring: HashSet<KeyId>,
    pass: u64,
}

impl Claims {
    pub(super) fn new(executor: Executor, tenant: Arc<Tenant>) -> Self {
        Self {
            executor,
            ports: Vec::new(),
            uses: HashMap::default(),
            has_lost_uses: false,
            tenant,
            by_key: HashMap::default(),
            changed: HashSet::default(),
            contended: HashSet::default(),
            expiring: HashSet::default(),
            pass: 0,
        }
    }

    /// Whether another pass has work at once.
    pub(super) fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    pub(super) fn has_waiters(&self) -> bool {
        !self.contended.is_empty()
    }

    /// Has the next pass look at every key, since the notes of some instances' ends have not come.
    pub(super) fn look_at_all(&mut self) {
        self.changed.extend(self.by_key.keys());
    }

    /// One pass: empties the ports, and carries out the calls that need not wait.
    pub(super) fn run(&mut self, now: Instant) {
        self.pass += 1;
        let mut keys = std::mem::take(&mut self.changed);
        keys.extend(self.contended.drain());
        for id in &keys {
            for claim in self.by_key.get_mut(id).into_iter().flatten() {
                claim.has_ended = claim.port.has_ended(claim.lease);
            }
        }
        let mut ports = std::mem::take(&mut self.ports);
        ports.retain(|port| {
            let is_closed = port.is_closed.load(SeqCst);
            self.empty_port(port, now);
            if is_closed {
                self.look_at_all();
            }
            !is_closed
        });
        self.ports = ports;
        for id in keys {
            self.settle(id, now);
        }
        self.retry_blocked();
    }

    /// Goes on with the claims whose reads were waiting at the gate.
    pub(super) fn retry_blocked(&mut self) {
        for id in std::mem::take(&mut self.executor.blocked) {
            for claim in self.by_key.get_mut(&id).into_iter().flatten() {
                self.executor.advance(id, claim);
            }
            if !self.executor.blocked.contains(&id) {
                self.changed.insert(id);
            }
        }
    }

    /// Fails the waiting transactions that the gate refuses, or that have waited for too long.
    pub(super) fn fail_hopeless_writes(&mut self) {
        for write in std::mem::take(&mut self.executor.writes) {
            let gate = &self.executor.gate;
            let error = match gate.verdict(write.id, write.last_part.lease.epoch) {
                Verdict::Fail(error) => Some(error),
                Verdict::Go | Verdict::Wait => gate.timeout(write.id.partition(), write.queued_at),
            };
            match error {
                Some(error) => self.finish(write, Err(error)),
                None => self.executor.writes.push(write),
            }
        }
    }

    /// Takes what is in the port now, and leaves what its worker adds meanwhile.
    fn empty_port(&mut self, port: &Arc<Port>, now: Instant) {
        self.executor.free_spent_answers(port);
        for note in (0..port.notes.len()).map_while(|_| port.notes.pop()) {
            self.claim(note.id, port, note.lease, note.key_use.expires_s);
            self.changed.insert(note.id);
            if self.uses.len() < MAX_USES {
                self.uses.entry(note.id).or_default().merge(note.key_use);
            } else {
                self.has_lost_uses = true;
            }
        }
        for request in (0..port.requests.len()).map_while(|_| port.requests.pop()) {
            let id = KeyId::of(&request.key_use.key);
            let index = self.claim(id, port, request.lease, request.key_use.expires_s);
            let Some(claims) = self.by_key.get_mut(&id) else { continue };
            let claim = &mut claims[index];
            claim.calls.push_back(request);
            if claim.standing == Standing::Waiting {
                claim.waiting_since.get_or_insert(now);
                self.changed.insert(id);
            }
            self.executor.advance(id, claim);
        }
    }

    /// Returns the index of the instance's claim among the key's, after making it if need be.
    fn claim(&mut self, id: KeyId, port: &Arc<Port>, lease: Lease, expires_s: u64) -> usize {
        let claims = self.by_key.entry(id).or_insert_with(|| Vec::with_capacity(1));
        let found = claims.binary_search_by_key(&lease.epoch, |claim| claim.lease.epoch);
        let index = found.unwrap_or_else(|index| {
            claims.insert(index, Claim::new(port.clone(), lease, self.pass, &self.tenant));
            index
        });
        claims[index].expires_s = claims[index].expires_s.max(expires_s);
        index
    }

    /// Forgets the key's claims that are done, and gives the key to the next if it is free.
    fn settle(&mut self, id: KeyId, now: Instant) {
        let Some(claims) = self.by_key.get_mut(&id) else { return };
        loop {
            claims.retain(|claim| !claim.is_done());
            let is_waiting = |claim: &Claim| claim.standing == Standing::Waiting;
            let Some(next) = claims.iter().position(is_waiting) else { break };
            if claims[next].pass == self.pass || self.expiring.contains(&id) {
                break;
            }
            let waiters = claims.iter().filter(|claim| is_waiting(claim));
            let waited = waiters.filter_map(|claim| claim.waiting_since).min().map(|it| now - it);
            let has_overstayed = |holder: &Claim| {
                holder.standing == Standing::Holding
                    && !holder.has_ended
                    && waited.is_some_and(|waited| waited >= holder.port.terms.handover)
            };
            let (index, standing) = match claims.iter().position(Claim::has_key) {
                None => (next, Standing::Holding),
                // The instance's first note was lost, and a newer instance has been given the key.
                Some(holder) if holder > next => (next, Standing::Fenced),
                Some(holder) if has_overstayed(&claims[holder]) => (holder, Standing::Fenced),
                Some(_) => break,
            };
            if standing == Standing::Fenced
                && let Some(request) = claims.iter().find_map(|claim| claim.calls.front())
            {
                self.executor.report_fencing(&request.key_use.key);
            }
            claims[index].standing = standing;
            claims[index].staged = None;
            self.executor.advance(id, &mut claims[index]);
        }
        if claims.iter().any(|it| it.standing == Standing::Waiting && !it.calls.is_empty()) {
            self.contended.insert(id);
        } else if claims.is_empty() {
            self.by_key.remove(&id);
        }
    }

    /// Answers a transaction that has been committed or has failed, and goes on with its claim.
    pub(super) fn finish(&mut self, write: Write, result: Result<u64>) {
        let key = &write.last_part.key_use.key;
        let result = result.map_err(|error| self.executor.report("write", key, &error));
        self.answer_write(write, result);
    }

    fn answer_write(&mut self, write: Write, result: Result<u64, Failure>) {
        let (id, epoch) = (write.id, write.last_part.lease.epoch);
        self.executor.finish(write, result);
        let Some(claims) = self.by_key.get_mut(&id) else { return };
        let has_rivals = claims.len() > 1;
        let Some(claim) = claims.iter_mut().find(|it| it.lease.epoch == epoch) else { return };
        claim.is_committing = false;
        self.executor.advance(id, claim);
        if has_rivals || claim.has_ended {
            self.changed.insert(id);
        }
    }

    /// Fences every instance that the key has. No commit may be under way.
    pub(super) fn fence(&mut self, id: KeyId) {
        for claim in self.by_key.get_mut(&id).into_iter().flatten() {
            claim.standing = Standing::Fenced;
            claim.staged = None;
            self.executor.advance(id, claim);
        }
        self.changed.insert(id);
        if let Some(index) = self.executor.writes.iter().position(|write| write.id == id) {
            let write = self.executor.writes.remove(index);
            self.answer_write(write, Err(Failure::Failed));
        }
    }

    pub(super) fn fence_all(&mut self, partitions: Partitions) {
        let ids = self.by_key.keys().copied().filter(|id| partitions.contains(id.partition()));
        for id in ids.collect::<Vec<_>>() {
            self.fence(id);
        }
    }

    /// Whether any instance has claimed the key.
    pub(super) fn is_claimed(&self, key: &Key) -> bool {
        self.by_key.contains_key(&KeyId::of(key))
    }

    /// The longest retention that any version asks for. `None` if no version has `storage`.
    pub(super) fn retention(&self) -> Option<Retention> {
        self.ports.iter().map(|port| port.terms.retention).reduce(|a, b| Retention {
            session_s: a.session_s.max(b.session_s),
            other_s: a.other_s.max(b.other_s),
        })
    }

    /// Keeps these keys from new instances until `end_expiry`.
    pub(super) fn begin_expiry(&mut self, keys: Vec<Key>) -> Vec<Candidate> {
        let candidate = |key| {
            let id = KeyId::of(&key);
            self.expiring.insert(id);
            Candidate {
                key,
                is_in_use: self.by_key.contains_key(&id) || self.uses.contains_key(&id),
            }
        };
        keys.into_iter().map(candidate).collect()
    }

    pub(super) fn end_expiry(&mut self, partitions: Partitions) {
        self.changed.extend(self.expiring.extract_if(|id| partitions.contains(id.partition())));
    }
}
