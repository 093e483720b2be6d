//! The instances of one shard, indexed by client and by state.
//!
//! Every change of an instance's state is a method here, so the counts, the lists and the total of
//! memory cannot drift from the instances themselves.

use super::id_set::IdSet;
use super::instance::{Contents, Instance, InstanceId};
use super::sandboxes::Sandboxes;
use super::state::{State, StateIndex};
use ahash::RandomState;
use pool::arena::ParkingArena;
use pool::pipeline::{NEVER, Pipeline};
use pool::slice::Stop;
use slab::Slab;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use switch::lookup::ClientKey;

/// What `InstanceTable::attach` did.
#[derive(Debug, PartialEq)]
pub enum Attachment {
    /// The instance got its first sandboxes. The caller has to send the guests their start message.
    Started,
    /// The instance was restored from the parking arena.
    Woken { idle_since_ns: u64 },
}

pub struct InstanceTable<S: Sandboxes = Pipeline> {
    instances: Slab<Instance<S>>,
    by_client: switch::Index,
    hasher: RandomState,
    by_state: StateIndex,
    ids: IdSet,
    /// The parked instances that have not changed since their images were written.
    pub copied: IdSet,
    /// The sum of the instances' sizes.
    memory: usize,
    /// The bytes that a set of sandboxes takes besides its guests' memory.
    sandbox_overhead: usize,
}

impl<S: Sandboxes> InstanceTable<S> {
    /// Reserves room for `capacity` instances. The caller must not insert more.
    pub fn new(capacity: usize, sandbox_overhead: usize) -> Self {
        Self {
            instances: Slab::with_capacity(capacity),
            by_client: switch::Index::new(capacity),
            hasher: RandomState::new(),
            by_state: StateIndex::new(capacity),
            ids: IdSet::new(capacity),
            copied: IdSet::new(capacity),
            memory: 0,
            sandbox_overhead,
        }
    }

    pub fn len(&self) -> usize {
        self.instances.len()
    }

    pub fn is_empty(&self) -> bool {
        self.instances.is_empty()
    }

    /// Every id is below this.
    pub fn capacity(&self) -> usize {
        self.instances.capacity()
    }

    pub fn highest_id(&self) -> Option<InstanceId> {
        self.instances.iter().next_back().map(|(id, _)| id as InstanceId)
    }

    /// The lowest id from `first` on that an instance has.
    pub fn next_id(&self, first: InstanceId, skips_copied: bool) -> Option<InstanceId> {
        self.ids.next(first, skips_copied.then_some(&self.copied))
    }

    pub fn get(&self, id: InstanceId) -> Option<&Instance<S>> {
        self.instances.get(id as usize)
    }

    /// The client's instance. An instance that is closing (see `mark_closing`) is not found.
    pub fn find(&self, client: &ClientKey) -> Option<InstanceId> {
        self.by_client.find(self.hasher.hash_one(client), |id| self[id].client == *client)
    }

    /// The bytes that all instances take, in sandboxes and parked.
    pub fn memory(&self) -> usize {
        self.memory
    }

    pub fn count(&self, state: State) -> usize {
        self.by_state.count(state)
    }

    fn count_all<const N: usize>(&self, states: [State; N]) -> usize {
        states.into_iter().map(|state| self.count(state)).sum()
    }

    pub fn count_parked(&self) -> usize {
        self.count_all(State::PARKED)
    }

    pub fn count_in_sandboxes(&self) -> usize {
        self.len() - self.count(State::Waiting) - self.count_parked()
    }

    /// The instances that have sandboxes and have not yet had a turn in them.
    pub fn count_fresh(&self) -> usize {
        self.count_all([State::Attached, State::Fresh])
    }

    /// The instances that are in the scheduler, but not in its background class.
    pub fn count_in_foreground(&self) -> usize {
        self.count_all([State::Fresh, State::Runnable, State::ParkedRunnable])
    }

    /// Whether any instance is idle in sandboxes that parking would free.
    pub fn has_idle(&self) -> bool {
        self.count_all([State::IdleUnestablished, State::IdleEstablished]) > 0
    }

    /// Whether an idle instance could be parked to free its sandboxes for another. While large
    /// instances are being parked, one waiting client must not start to park all the rest.
    pub fn has_parkable(&self) -> bool {
        const MAX_PARKING: usize = 2;
        self.has_idle() && self.count(State::Parking) < MAX_PARKING
    }

    /// The instance that has been longest in `state`, which must be a state for which `is_listed`
    /// is true.
    pub fn oldest(&self, state: State) -> Option<InstanceId> {
        self.by_state.oldest(state)
    }

    fn set_state(&mut self, id: InstanceId, new: State) {
        let old = std::mem::replace(&mut self[id].state, new);
        debug_assert!(old.successors().contains(&new), "{old:?} cannot become {new:?}");
        self.by_state.remove(id, old);
        self.by_state.add(id, new);
    }

    fn set_size(&mut self, id: InstanceId, new: usize) {
        let old = std::mem::replace(&mut self[id].size, new);
        self.memory = self.memory + new - old;
    }

    /// Adds a `Waiting` instance for a client that `find` does not know.
    pub fn insert(&mut self, client: ClientKey, address: Option<IpAddr>) -> InstanceId {
        let id = self.instances.insert(Instance::new(client, address)) as InstanceId;
        self.by_client.insert(self.hasher.hash_one(client), id);
        self.by_state.add(id, State::Waiting);
        self.ids.insert(id);
        id
    }

    /// Gives a `Waiting` instance the memory from another daemon's image.
    pub fn start_parked(&mut self, id: InstanceId, parked: S::Parked) {
        let (size, instance) = (S::parked_size(&parked), &mut self[id]);
        instance.location.0 = Contents::Parked(parked);
        instance.idle_since_ns = instance.last_seen_ns;
        self.set_size(id, size);
        self.set_state(id, self[id].parked_state());
    }

    /// Gives sandboxes to an instance that has none, and resumes it in them if it was parked.
    pub fn attach(&mut self, id: InstanceId, mut sandboxes: S, now_ns: u64) -> Attachment {
        self.copied.remove(id);
        let instance = &mut self[id];
        let attachment = match std::mem::replace(&mut instance.location.0, Contents::NotStarted) {
            Contents::Parked(parked) => {
                sandboxes.resume(parked);
                Attachment::Woken { idle_since_ns: instance.idle_since_ns }
            }
            _ => {
                instance.started_ns = now_ns;
                Attachment::Started
            }
        };
        let guest_memory = sandboxes.size();
        instance.location.0 = Contents::InSandboxes(sandboxes);
        let state = if instance.state.is_in_scheduler() { State::Fresh } else { State::Attached };
        self.set_guest_memory(id, guest_memory);
        self.set_state(id, state);
        attachment
    }

    /// Records that the caller has put the instance in the scheduler.
    pub fn mark_scheduled(&mut self, id: InstanceId) {
        self.copied.remove(id);
        let instance = &self[id];
        let state = if !instance.has_sandboxes() {
            State::ParkedRunnable
        } else if instance.state == State::Attached {
            State::Fresh
        } else if instance.has_overrun {
            State::Background
        } else {
            State::Runnable
        };
        self.set_state(id, state);
    }

    /// Records that the caller has taken the instance from the scheduler. It becomes `Running`, or
    /// `ParkedBlocked` if it has no sandboxes to run in.
    pub fn begin_turn(&mut self, id: InstanceId) {
        let state = if self[id].has_sandboxes() { State::Running } else { State::ParkedBlocked };
        self.set_state(id, state);
    }

    pub fn mark_awaiting_micro_vm(&mut self, id: InstanceId) {
        self.set_state(id, State::AwaitingMicroVm);
    }

    pub fn mark_awaiting_access_log(&mut self, id: InstanceId) {
        self.set_state(id, State::AwaitingAccessLog);
    }

    /// Records that a turn has left the instance with nothing to do.
    pub fn mark_idle(&mut self, id: InstanceId, chain_parks: bool, now_ns: u64) {
        let instance = &mut self[id];
        instance.idle_since_ns = now_ns;
        let state = if !chain_parks {
            State::Unparkable
        } else if instance.is_established {
            State::IdleEstablished
        } else {
            State::IdleUnestablished
        };
        self.set_state(id, state);
    }

    /// Parks an idle instance, and returns the sandboxes that it leaves. If one slice is not enough,
    /// the instance is `Parking`, and another call carries on. If it cannot be parked, it is
    /// `Unparkable` until after its next turn.
    pub fn park(&mut self, id: InstanceId, arena: &mut S::Arena) -> Option<S> {
        let instance = &mut self[id];
        let sandboxes = instance.location.sandboxes_mut()?;
        let parked = match sandboxes.park(arena) {
            Ok(parked) => parked,
            Err(Stop::SliceEnded) => {
                self.keep_in_sandboxes(id, State::Parking);
                return None;
            }
            Err(Stop::Failed) => {
                self.keep_in_sandboxes(id, State::Unparkable);
                return None;
            }
        };
        let size = S::parked_size(&parked);
        let state = instance.parked_state();
        let left = std::mem::replace(&mut instance.location.0, Contents::Parked(parked));
        self.set_size(id, size);
        self.set_state(id, state);
        match left {
            Contents::InSandboxes(sandboxes) => Some(sandboxes),
            _ => None,
        }
    }

    /// Like `park`, but also for an instance that is `Unparkable` or parked already.
    pub fn park_anyway(&mut self, id: InstanceId, arena: &mut S::Arena) -> Option<S> {
        if self[id].state == State::Unparkable {
            self.set_state(id, State::Parking);
        }
        self.park(id, arena)
    }

    /// Gives up parking a `Parking` instance, which is then `Unparkable` until after its next turn.
    pub fn stop_parking(&mut self, id: InstanceId, arena: &mut S::Arena) {
        if let Some(sandboxes) = self[id].location.sandboxes_mut() {
            sandboxes.abandon_transfer(arena);
        }
        self.keep_in_sandboxes(id, State::Unparkable);
    }

    /// Records the state and the size of an instance after an attempt to park it.
    fn keep_in_sandboxes(&mut self, id: InstanceId, state: State) {
        let guest_memory = self[id].location.sandboxes().map_or(0, S::size);
        self.set_guest_memory(id, guest_memory);
        if self[id].state != state {
            self.set_state(id, state);
        }
    }

    /// Leaves a parked instance for `shard::housekeeping` to wake, unless it is to be woken
    /// already.
    pub fn defer(&mut self, id: InstanceId) {
        if matches!(self[id].state, State::ParkedUnestablished | State::ParkedEstablished) {
            self.set_state(id, State::ParkedDeferred);
        }
    }

    /// Records a measurement of the memory that the guests in the instance's sandboxes use.
    pub fn set_guest_memory(&mut self, id: InstanceId, bytes: usize) {
        self.set_size(id, self.sandbox_overhead + bytes);
    }

    /// Stops `find` from returning the instance, so that its client can be given a new one. Returns
    /// false if it was closing already.
    pub fn mark_closing(&mut self, id: InstanceId) -> bool {
        self.copied.remove(id);
        if self[id].is_closing {
            return false;
        }
        self[id].is_closing = true;
        self.by_client.remove(id);
        true
    }

    /// Removes an instance that is not in the scheduler, and returns its sandboxes if it had any.
    pub fn remove(&mut self, id: InstanceId, arena: &mut S::Arena) -> Option<S> {
        self.mark_closing(id);
        let instance = self.instances.remove(id as usize);
        debug_assert!(!instance.state.is_in_scheduler());
        self.by_state.remove(id, instance.state);
        self.ids.remove(id);
        self.memory -= instance.size;
        match instance.location.0 {
            Contents::NotStarted => None,
            Contents::InSandboxes(mut sandboxes) => {
                sandboxes.abandon_transfer(arena);
                Some(sandboxes)
            }
            Contents::Parked(parked) => {
                S::discard(parked, arena);
                None
            }
        }
    }

    /// Takes the sandboxes of all instances, from a table that is about to be dropped.
    pub fn drain_sandboxes(&mut self) -> impl Iterator<Item = S> {
        self.instances.drain().filter_map(|instance| match instance.location.0 {
            Contents::InSandboxes(sandboxes) => Some(sandboxes),
            _ => None,
        })
    }
}

impl InstanceTable {
    /// Takes an instance's sandboxes, if it has any. Nothing else may be done with the table until
    /// `return_sandboxes`.
    pub fn lend_sandboxes(&mut self, id: InstanceId) -> Option<Pipeline> {
        self[id].location.sandboxes()?;
        match std::mem::replace(&mut self[id].location.0, Contents::NotStarted) {
            Contents::InSandboxes(sandboxes) => Some(sandboxes),
            _ => None,
        }
    }

    pub fn return_sandboxes(&mut self, id: InstanceId, sandboxes: Pipeline) {
        self[id].location.0 = Contents::InSandboxes(sandboxes);
    }

    /// Like `attach`, for a parked instance whose memory is in these sandboxes already.
    pub fn attach_running(
        &mut self,
        id: InstanceId,
        sandboxes: Pipeline,
        arena: &mut ParkingArena,
    ) {
        self.forget_memory(id, arena);
        self[id].location.0 = Contents::InSandboxes(sandboxes);
        let state = if self[id].state.is_in_scheduler() { State::Fresh } else { State::Attached };
        self.set_guest_memory(id, 0);
        self.set_state(id, state);
    }

    /// Frees the memory of a parked instance that will never run again.
    pub fn forget_memory(&mut self, id: InstanceId, arena: &mut ParkingArena) {
        if let Contents::Parked(parked) = &mut self[id].location.0 {
            arena.discard(std::mem::take(&mut parked.diff));
            parked.wake_ns = NEVER;
            self.copied.remove(id);
            self.set_size(id, 0);
        }
    }
}

impl<S: Sandboxes> Index<InstanceId> for InstanceTable<S> {
    type Output = Instance<S>;

    fn index(&self, id: InstanceId) -> &Instance<S> {
        &self.instances[id as usize]
    }
}

impl<S: Sandboxes> IndexMut<InstanceId> for InstanceTable<S> {
    fn index_mut(&mut self, id: InstanceId) -> &mut Instance<S> {
        &mut self.instances[id as usize]
    }
}
