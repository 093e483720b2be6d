//! Carries out the calls of a claim that holds its key, and returns their answers to the workers.

use super::claim::{Charge, Claim, Standing, Write};
use super::database::Database;
use super::gate::{Gate, Verdict};
use super::port::{Port, Request};
use super::records::{KeyId, Use};
use super::room::Room;
use super::store::Reporter;
use super::{Error, entries, reading};
use crate::keys::{self, Key};
use crate::services::call::{Call, Failure};
use crate::tenancy::tenant::Tenant;
use ahash::HashSet;
use mma::abi;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// What the executor has of a store's files.
pub(super) struct Source {
    pub reader: Database,
    pub room: Room,
}

pub(super) struct Executor {
    /// `None` until the store has its files, and once it has let go of them.
    pub source: Option<Source>,
    pub gate: Gate,
    /// The keys that have a read waiting at the gate.
    pub blocked: HashSet<KeyId>,
    reporter: Arc<Reporter>,
    /// The transactions for the next commit.
    pub writes: Vec<Write>,
    /// The store's processor time and commits that no answer has reported yet.
    pub unreported_ns: u64,
    pub unreported_commits: u64,
    /// The ports that have new answers, whose workers have yet to be woken.
    answered: Vec<Arc<Port>>,
    long_answers: Charge,
    scratch: Vec<u8>,
}

impl Executor {
    pub(super) fn new(reporter: Arc<Reporter>, tenant: &Arc<Tenant>) -> Self {
        Self {
            source: None,
            gate: Gate::new(),
            blocked: HashSet::default(),
            reporter,
            writes: Vec::new(),
            unreported_ns: 0,
            unreported_commits: 0,
            answered: Vec::new(),
            long_answers: Charge::new(tenant, 0),
            scratch: Vec::new(),
        }
    }

    /// Carries out the claim's calls, as far as the first that has to wait.
    pub(super) fn advance(&mut self, id: KeyId, claim: &mut Claim) {
        while claim.standing != Standing::Waiting && !claim.is_committing {
            let Some(request) = claim.calls.pop_front() else {
                claim.calls = VecDeque::new(); // most instances are idle for most of the time
                claim.blocked_since = None;
                return;
            };
            if claim.standing == Standing::Fenced {
                self.answer(&claim.port, request.call, Err(Failure::Failed));
            } else if request.call.kind == abi::CALL_READ {
                let error = match self.gate.verdict(id, claim.lease.epoch) {
                    Verdict::Go => {
                        claim.blocked_since = None;
                        self.read(id, &claim.port, request);
                        continue;
                    }
                    Verdict::Fail(error) => Some(error),
                    Verdict::Wait => {
                        let since = *claim.blocked_since.get_or_insert_with(Instant::now);
                        self.gate.timeout(id.partition(), since)
                    }
                };
                let Some(error) = error else {
                    claim.calls.push_front(request);
                    self.blocked.insert(id);
                    return;
                };
                let failure = self.report("read", &request.key_use.key, &error);
                self.answer(&claim.port, request.call, Err(failure));
            } else {
                self.write(id, claim, request);
            }
        }
    }

    fn read(&mut self, id: KeyId, port: &Arc<Port>, Request { call, key_use, .. }: Request) {
        let mut answer = std::mem::take(&mut self.scratch);
        let result = self.source.as_ref().ok_or_else(Error::closed).and_then(|source| {
            let limit = |used| source.room.limit(used, port.terms.limit);
            reading::read(&source.reader, id, limit, &call.body, &mut answer)
        });
        let result = result.map_err(|error| self.report("read", &key_use.key, &error));
        self.answer(port, call, result.map(|()| &answer[..]));
        self.scratch = answer;
    }

    fn write(&mut self, id: KeyId, claim: &mut Claim, request: Request) {
        if claim.failure.is_none()
            && let Err(error) = claim.take_part(&request.call.body)
        {
            claim.failure = Some(self.report("write", &request.key_use.key, &error));
            claim.staged = None;
        }
        if request.call.body.first().is_some_and(|&has_more| has_more != 0) {
            self.answer(&claim.port, request.call, claim.failure.map_or(Ok(&[]), Err));
        } else if let Some(failure) = claim.failure.take() {
            self.answer(&claim.port, request.call, Err(failure));
        } else {
            claim.is_committing = true;
            self.writes.push(Write {
                id,
                port: claim.port.clone(),
                staged: claim.staged.take(),
                last_part: request,
                key_use: Use { used_s: keys::now_s(), expires_s: claim.expires_s },
                queued_at: Instant::now(),
            });
        }
    }

    /// Answers a transaction's last part. `result` is the key's new size.
    pub(super) fn finish(&mut self, write: Write, result: Result<u64, Failure>) {
        let storage = write.port.terms.limit;
        let limit = |size| self.source.as_ref().map_or(storage, |it| it.room.limit(size, storage));
        let listing = result.map(|size| entries::listing(size, limit(size), 0, false));
        let mut call = write.last_part.call;
        call.is_stored = result.is_ok();
        self.answer(&write.port, call, listing.as_ref().map(|it| &it[..]).map_err(|&it| it));
    }

    pub(super) fn report(&self, action: &str, key: &Key, error: &Error) -> Failure {
        self.reporter.report(format_args!("cannot {action} the storage of key {key}: {error}"));
        error.into()
    }

    pub(super) fn report_fencing(&self, key: &Key) {
        self.reporter.report(format_args!(
            "key {key} has a newer instance, so its older instance's calls of storage now fail"
        ));
    }

    fn answer(&mut self, port: &Arc<Port>, mut call: Call, result: Result<&[u8], Failure>) {
        let body = result.unwrap_or_default();
        call.result = result.map(drop);
        call.body.clear();
        if body.len() <= call.body.capacity() {
            call.body.extend_from_slice(body);
        } else {
            self.long_answers.set(self.long_answers.bytes() + body.len());
            call.long_answer = Some(body.to_vec());
        }
        call.cost_ns = std::mem::take(&mut self.unreported_ns);
        call.commits = std::mem::take(&mut self.unreported_commits);
        port.answers.push_without_waking(call);
        if !self.answered.iter().any(|it| Arc::ptr_eq(it, port)) {
            self.answered.push(port.clone());
        }
    }

    pub(super) fn free_spent_answers(&mut self, port: &Port) {
        while let Some(answer) = port.spent.pop() {
            self.long_answers.set(self.long_answers.bytes().saturating_sub(answer.len()));
        }
    }

    pub(super) fn wake_workers(&mut self) {
        for port in self.answered.drain(..) {
            port.answers.wake();
        }
    }
}
