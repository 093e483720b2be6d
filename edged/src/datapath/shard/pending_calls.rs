//! A shard's host calls that other threads answer: who made each, and the answers that wait for
//! their instances' turns.
//!
//! Each instance's calls form a linked list, in the order in which it made them, and it gets its
//! answers in that order. An answer is put in an inbox only at the start of its instance's turn. So
//! it makes no difference whether the instance has been parked meanwhile, or is now in other
//! sandboxes. When an instance ends, its calls lose their caller, and their answers reach nobody.

use super::scope::Scope;
use crate::datapath::instances::{Instance, InstanceId};
use crate::keys::KeyUse;
use crate::services::call::{self, Answers, Buffers, Call, Failure, Wake};
use crate::services::signer::Signer;
use crate::storage::StorePort;
use crate::telemetry::counters::{Count, Counters};
use mma::abi::{self, Header};
use std::io;
use std::sync::Arc;

#[derive(Clone, Copy)]
pub struct Caller {
    pub instance: InstanceId,
    pub group: usize,
    /// The call's header, which its answer repeats.
    pub header: Header,
}

/// What the shard knows of one `Call`.
#[derive(Default)]
struct Record {
    /// `None` for an unused call, and for one whose instance has ended.
    caller: Option<Caller>,
    /// The index of the same instance's next call.
    next: Option<u16>,
    /// The call itself, once it has been answered.
    answer: Option<Call>,
    /// Its index in `PendingCalls::pools`.
    pool: usize,
}

/// One instance's calls, by their indices.
#[derive(Clone, Copy, Default)]
struct CallList {
    first: Option<u16>,
    last: Option<u16>,
    /// The tag of a call of `storage` that was busy, and has not been made again.
    busy_tag: Option<u32>,
    /// The last write said that its transaction has further parts.
    has_more_parts: bool,
}

/// The unused calls whose bodies have room for `size` bytes.
struct Pool {
    size: usize,
    unused: Vec<Call>,
}

pub struct PendingCalls {
    /// The smallest calls come first.
    pools: Vec<Pool>,
    /// By `Call::index`.
    records: Vec<Record>,
    /// By instance. It grows within its capacity, as instances make calls.
    lists: Vec<CallList>,
    /// How many calls other threads have.
    unanswered: usize,
    answers: Arc<Answers>,
    signer: Option<Signer>,
    store: Option<StorePort>,
}

/// An answer that has come back from its thread.
pub struct Returned {
    /// The instance that needs a turn to get the answer, unless that instance has ended.
    pub instance: Option<InstanceId>,
    pub cost_ns: u64,
}

impl PendingCalls {
    /// Allocates, and may start a thread. The shard has up to `capacity` instances, and `wake` is
    /// to wake its worker.
    pub fn new(
        Scope { chain, worker, .. }: &Scope,
        capacity: usize,
        wake: Wake,
    ) -> io::Result<Self> {
        let (mut pools, mut records) = (Vec::new(), Vec::new());
        for &Buffers { count, size } in chain.call_buffers() {
            let indices = records.len()..records.len() + count;
            records.resize_with(indices.end, || Record { pool: pools.len(), ..Record::default() });
            pools
                .push(Pool { size, unused: indices.map(|index| Call::new(index, size)).collect() });
        }
        let calls = records.len();
        let answers = Answers::new(calls, wake);
        let tls = chain.services.tls.as_ref().filter(|_| chain.services.needs_signer());
        let signer = tls.map(|tls| {
            let (tls, tenant) = (tls.service.clone(), chain.tenant.clone());
            Signer::connect(*worker, tls, tenant, answers.clone(), calls)
        });
        let store = chain.storage().map(|store| {
            StorePort::connect(store, &chain.manifest, capacity, calls, answers.clone())
        });
        Ok(Self {
            pools,
            records,
            lists: Vec::with_capacity(if calls > 0 { capacity } else { 0 }),
            unanswered: 0,
            signer: signer.transpose()?,
            store,
            answers,
        })
    }

    /// The shard's way to its chain's store, if the chain has `storage`.
    pub fn store(&self) -> Option<&StorePort> {
        self.store.as_ref()
    }

    fn list_mut(&mut self, id: InstanceId) -> &mut CallList {
        if id as usize >= self.lists.len() {
            self.lists.resize(id as usize + 1, CallList::default()); // within the reserved capacity
        }
        &mut self.lists[id as usize]
    }

    /// Passes a call to the signer. The caller must count it in its `Instance::pending_calls`.
    pub fn ask_signer(&mut self, caller: Caller, request: &[u8]) -> Result<(), Failure> {
        self.signer.as_ref().ok_or(Failure::Refused)?;
        let call = self.begin(caller, request)?;
        if let Some(signer) = &self.signer {
            signer.submit(call);
        }
        Ok(())
    }

    /// Passes a call to the store, likewise. The call is busy unless `may_call`, and also if it
    /// would overtake a call that was busy: a transaction must not commit without one of its parts.
    pub fn ask_store(
        &mut self,
        caller: Caller,
        key_use: &KeyUse,
        request: &[u8],
        may_call: bool,
    ) -> Result<(), Failure> {
        self.store.as_ref().ok_or(Failure::Failed)?;
        let tag = caller.header.conn;
        if self.list_mut(caller.instance).busy_tag.is_some_and(|busy| busy != tag) {
            return Err(Failure::Busy);
        }
        let call = if may_call { self.begin(caller, request) } else { Err(Failure::Busy) };
        self.list_mut(caller.instance).busy_tag = call.is_err().then_some(tag);
        let call = call?;
        if call.kind == abi::CALL_WRITE {
            self.list_mut(caller.instance).has_more_parts = request.first() == Some(&1);
        }
        if let Some(store) = &self.store {
            store.submit(caller.instance, key_use, call);
        }
        Ok(())
    }

    /// Puts the request in the smallest unused call that holds it, at the end of its instance's
    /// list.
    fn begin(&mut self, caller: Caller, request: &[u8]) -> Result<Call, Failure> {
        if self.pools.last().is_none_or(|pool| request.len() > pool.size) {
            return Err(Failure::Refused);
        }
        let mut fitting = self.pools.iter_mut().filter(|pool| request.len() <= pool.size);
        let mut call = fitting.find_map(|pool| pool.unused.pop()).ok_or(Failure::Busy)?;
        call.kind = caller.header.kind;
        call.body.clear();
        call.body.extend_from_slice(request);
        call.is_stored = false;
        call.commits = 0;

        let index = call.index as u16;
        self.records[call.index].caller = Some(caller);
        let list = self.list_mut(caller.instance);
        list.first.get_or_insert(index);
        if let Some(previous) = list.last.replace(index) {
            self.records[usize::from(previous)].next = Some(index);
        }
        self.unanswered += 1;
        Ok(call)
    }

    fn recycle(&mut self, mut call: Call) {
        if let Some((answer, store)) = call.long_answer.take().zip(self.store.as_ref()) {
            store.free(answer);
        }
        self.pools[self.records[call.index].pool].unused.push(call);
    }

    /// Whether the instance's next call of `storage` depends on its earlier ones.
    pub fn is_in_transaction(&self, id: InstanceId) -> bool {
        self.lists
            .get(id as usize)
            .is_some_and(|list| list.has_more_parts || list.busy_tag.is_some())
    }

    /// Whether another thread has yet to return a call.
    pub fn is_waiting(&self) -> bool {
        self.unanswered > 0
    }

    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// Takes the next answer that has come back, counts it, and keeps it for `deliver`.
    pub fn collect(&mut self, counters: &Counters) -> Option<Returned> {
        let call = self.answers.pop()?;
        self.unanswered -= 1;
        if matches!(call.kind, abi::CALL_READ | abi::CALL_WRITE) {
            let is_read = call.kind == abi::CALL_READ && call.result.is_ok();
            counters.add(Count::StorageReads, is_read.into());
            counters.add(Count::StorageWrites, call.is_stored.into());
            counters.add(Count::StorageCommits, call.commits as usize);
            counters.add(Count::StorageFailures, call.result.is_err().into());
        }
        let record = &mut self.records[call.index];
        let instance = record.caller.map(|caller| caller.instance);
        let returned = Returned { instance, cost_ns: call.cost_ns };
        if instance.is_some() {
            record.answer = Some(call);
        } else {
            self.recycle(call);
        }
        Some(returned)
    }

    /// The record of the instance's oldest call.
    fn first(&self, id: InstanceId) -> Option<&Record> {
        Some(&self.records[usize::from(self.lists.get(id as usize)?.first?)])
    }

    /// Disowns the instance's oldest call, and returns whether there was one.
    fn remove_first(&mut self, id: InstanceId) -> bool {
        let Some(list) = self.lists.get_mut(id as usize) else { return false };
        let Some(index) = list.first else { return false };
        let record = &mut self.records[usize::from(index)];
        record.caller = None;
        list.first = record.next.take();
        list.last = list.first.and(list.last);
        if let Some(call) = record.answer.take() {
            self.recycle(call);
        }
        true
    }

    /// Whether an answer is waiting for room in one of the instance's inboxes.
    pub fn has_undelivered(&self, id: InstanceId) -> bool {
        self.first(id).is_some_and(|record| record.answer.is_some())
    }

    /// Puts the instance's answers in its inboxes, as far as those have room.
    pub fn deliver(&mut self, id: InstanceId, instance: &mut Instance) {
        let Some(pipeline) = instance.location.sandboxes_mut() else { return };
        while let Some(Record { caller: Some(caller), answer: Some(call), .. }) = self.first(id) {
            let header = Header { more: call::status(&call.result), ..caller.header };
            if pipeline.inbox(caller.group).push(header, &[call.answer()]).is_err() {
                return;
            }
            instance.pending_calls -= 1;
            self.remove_first(id);
        }
    }

    /// Disowns the calls of an instance that is ending, since its id will go to another.
    pub fn forget(&mut self, id: InstanceId) {
        while self.remove_first(id) {}
        if let Some(list) = self.lists.get_mut(id as usize) {
            *list = CallList::default();
        }
    }
}
