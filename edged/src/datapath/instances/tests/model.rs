//! Drives the table and the policies with seeded random events, as a shard would, and after each
//! event compares the table with a plain model of it.

use super::fakes::*;
use crate::datapath::instances::admission::{self, Effort, Match};
use crate::datapath::instances::parking::{self, Overdraft};
use crate::datapath::instances::pool_policy::{Demand, Headroom, PoolLimits, PoolPolicy};
use crate::datapath::instances::sandboxes::{Sandboxes, SparePool};
use crate::datapath::instances::{Attachment, InstanceId, State};
use crate::tenancy::budget::Pressure;
use fastrand::Rng;
use std::collections::{BTreeMap, HashSet, VecDeque};
use strum::VariantArray;
use switch::Arrival;

const CLIENTS: u32 = 40;
const CAPACITY: usize = 64;
const MILLISECOND: u64 = 1_000_000;
const PLENTY: Headroom = Headroom {
    memory_pressure: Pressure::None,
    memory_for_spares: usize::MAX / 2,
    is_short_of_descriptors: false,
};

/// What the model knows of one instance.
struct Expected {
    client: u32,
    is_closing: bool,
    state: State,
    /// When the instance entered that state, as a count of all changes of state.
    entered: u64,
    /// The messages that the guest has handled, and that are in its inbox.
    handled: u64,
    unread: u64,
}

struct Simulation {
    rng: Rng,
    now_ns: u64,
    headroom: Headroom,
    table: Table,
    pool: FakePool,
    arena: FakeArena,
    policy: PoolPolicy,
    scheduler: VecDeque<InstanceId>,
    /// The instance of each packet that is waiting for sandboxes.
    backlog: VecDeque<InstanceId>,
    model: BTreeMap<InstanceId, Expected>,
    changes: u64,
    transitions: HashSet<(State, State)>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let chain_parks = !seed.is_multiple_of(4);
        let max_in_sandboxes = if chain_parks { rng.usize(1..24) } else { CAPACITY };
        let warm = rng.usize(..=max_in_sandboxes.min(12));
        let spare_size = OVERHEAD + SNAPSHOT_SIZE;
        let prefers_parking = seed.is_multiple_of(3);
        Self {
            rng,
            now_ns: 0,
            headroom: PLENTY,
            table: Table::new(CAPACITY, OVERHEAD),
            pool: FakePool::with_ready(warm),
            arena: FakeArena::default(),
            policy: PoolPolicy::new(PoolLimits {
                warm,
                max_in_sandboxes,
                chain_parks,
                spare_size,
                prefers_parking,
            }),
            scheduler: VecDeque::new(),
            backlog: VecDeque::new(),
            model: BTreeMap::new(),
            changes: 0,
            transitions: HashSet::new(),
        }
    }

    fn expected(&mut self, id: InstanceId) -> &mut Expected {
        self.model.get_mut(&id).unwrap()
    }

    /// Notes each change of state since the last call. One call of a policy may park two instances,
    /// and does that in the order in which they went idle.
    fn observe(&mut self) {
        let mut changed: Vec<_> =
            self.model.iter_mut().filter(|(id, it)| it.state != self.table[**id].state()).collect();
        changed.sort_by_key(|(_, it)| it.entered);
        for (&id, expected) in changed {
            let state = self.table[id].state();
            self.transitions.insert((expected.state, state));
            self.changes += 1;
            expected.state = state;
            expected.entered = self.changes;
        }
    }

    fn check(&self) {
        for &state in State::VARIANTS {
            let members = || self.model.iter().filter(|(_, it)| it.state == state);
            assert_eq!(self.table.count(state), members().count(), "{state:?}");
            // Two instances from different lists may become unparkable at once, in either order.
            // Those that are being parked take turns.
            if state.is_listed() && !matches!(state, State::Unparkable | State::Parking) {
                let oldest = members().min_by_key(|(_, it)| it.entered).map(|(&id, _)| id);
                assert_eq!(self.table.oldest(state), oldest, "{state:?}");
            }
        }
        let (mut memory, mut in_sandboxes, mut parked) = (0, 0, 0);
        let (mut slices_saved, mut resuming) = (0, 0);
        for (&id, expected) in &self.model {
            let (state, location) = (expected.state, &self.table[id].location);
            assert_eq!(location.parked().is_some(), State::PARKED.contains(&state));
            assert_eq!(
                self.scheduler.iter().filter(|&&it| it == id).count(),
                usize::from(state.is_in_scheduler())
            );
            assert_eq!(self.table.find(&client(expected.client)) == Some(id), !expected.is_closing);
            if let Some(sandboxes) = location.sandboxes() {
                assert_eq!(sandboxes.handled, expected.handled, "the guest lost its state");
                memory += OVERHEAD + sandboxes.size;
                in_sandboxes += 1;
                slices_saved += sandboxes.slices_saved;
                resuming += usize::from(sandboxes.is_resuming);
            } else if location.parked().is_some() {
                memory += PARKED_SIZE;
                parked += 1;
            } else {
                assert_eq!(state, State::Waiting);
            }
        }
        assert_eq!(self.table.len(), self.model.len());
        assert_eq!(self.table.memory(), memory);
        assert_eq!(self.table.count_in_sandboxes(), in_sandboxes);
        assert_eq!((self.table.count_parked(), self.arena.parked), (parked, parked + resuming));
        assert_eq!(self.arena.slices_saved, slices_saved);
        assert_eq!(self.pool.existing, in_sandboxes + self.pool.spare(), "sandboxes have leaked");
        if self.policy.limits.chain_parks {
            assert!(self.pool.existing + self.pool.ordered <= self.policy.limits.max_in_sandboxes);
        }
    }

    fn enqueue(&mut self, id: InstanceId) {
        if !self.table[id].state().has_turn_coming() {
            self.table.mark_scheduled(id);
            self.scheduler.push_back(id);
            self.observe();
        }
    }

    fn attach(&mut self, id: InstanceId, sandboxes: Option<FakeSandboxes>) -> bool {
        self.observe();
        let Some(sandboxes) = sandboxes else { return false };
        let had_started = self.table[id].has_started();
        match self.table.attach(id, sandboxes, self.now_ns) {
            Attachment::Started => assert!(!had_started),
            Attachment::Woken { idle_since_ns } => {
                self.policy.note_wake(idle_since_ns, self.now_ns)
            }
        }
        self.observe();
        true
    }

    fn obtain(&mut self, id: InstanceId, effort: Effort) -> bool {
        let sandboxes =
            parking::obtain_sandboxes(&mut self.table, &mut self.pool, &mut self.arena, effort);
        self.attach(id, sandboxes)
    }

    fn request_sandboxes(&mut self, id: InstanceId, for_newcomer: Effort) -> bool {
        self.table[id].has_sandboxes()
            || self.obtain(
                id,
                admission::allowed_effort(&self.table, id, for_newcomer, admission::MAX_FRESH),
            )
    }

    fn deliver(&mut self, id: InstanceId) {
        let instance = &mut self.table[id];
        instance.is_established |= instance.delivered > 0;
        instance.delivered += 1;
        instance.last_seen_ns = self.now_ns;
        self.expected(id).unread += 1;
        self.enqueue(id);
    }

    fn packet(&mut self) {
        let number = self.rng.u32(..CLIENTS);
        let id = match admission::match_instance(
            &self.table,
            &arrival(client(number), Arrival::OPENS),
            |_| false,
        ) {
            Match::Existing(id) => id,
            Match::New if self.table.len() == CAPACITY => return,
            Match::New => {
                let id = self.table.insert(client(number), None);
                let new = Expected {
                    client: number,
                    is_closing: false,
                    state: State::Waiting,
                    entered: 0,
                    handled: 0,
                    unread: 0,
                };
                assert!(self.model.insert(id, new).is_none());
                id
            }
            other => panic!("{other:?}"),
        };
        if !self.backlog.contains(&id) && self.request_sandboxes(id, Effort::TakeSpare) {
            self.deliver(id);
        } else {
            self.backlog.push_back(id);
        }
    }

    /// A guest that is not `well_behaved` may also grow, overrun, wait for another thread or end.
    fn turn(&mut self, well_behaved: bool) {
        let Some(&id) = self.scheduler.front() else { return };
        self.request_sandboxes(id, Effort::ParkAnother);
        self.scheduler.pop_front();
        self.table.begin_turn(id);
        self.observe();
        let Some(sandboxes) = self.table[id].location.sandboxes_mut() else { return };
        let expected = self.model.get_mut(&id).unwrap();
        sandboxes.abandon_transfer(&mut self.arena);
        sandboxes.handled += expected.unread;
        expected.handled += std::mem::take(&mut expected.unread);

        match if well_behaved { u32::MAX } else { self.rng.u32(..20) } {
            0 => return self.end(id),
            1 => {
                sandboxes.size = self.rng.usize(SNAPSHOT_SIZE..2 * MAX_REUSABLE_SIZE);
                let size = sandboxes.size;
                self.table.set_guest_memory(id, size);
                self.enqueue(id);
            }
            2 => {
                self.table[id].has_overrun = true;
                self.enqueue(id);
            }
            3 | 4 => self.table.mark_awaiting_micro_vm(id),
            6 | 7 => self.table.mark_awaiting_access_log(id),
            5 => {
                self.table.mark_closing(id);
                self.expected(id).is_closing = true;
                self.enqueue(id);
            }
            _ => {
                self.table[id].has_overrun = false;
                self.table.mark_idle(id, self.policy.limits.chain_parks, self.now_ns);
            }
        }
        self.observe();
    }

    fn end(&mut self, id: InstanceId) {
        if let Some(sandboxes) = self.table.remove(id, &mut self.arena) {
            self.pool.give_back(sandboxes);
        }
        self.backlog.retain(|&waiting| waiting != id);
        self.model.remove(&id);
    }

    fn timer(&mut self) {
        let Some(&id) = self.rng.choice(self.model.keys()) else { return };
        let instance = &self.table[id];
        if instance.state().is_in_scheduler() {
            return;
        }
        match self.rng.u32(..8) {
            0 => self.end(id),
            _ if !instance.has_started() => {}
            1..4 if instance.location.parked().is_some() => self.table.defer(id),
            _ => self.enqueue(id),
        }
    }

    fn evict(&mut self) {
        let Some(candidate) = parking::next_to_evict(&self.table, Overdraft::Host) else { return };
        assert!(!self.table[candidate.id].state().has_turn_coming(), "a busy instance was evicted");
        if !parking::park_for_memory(&mut self.table, &mut self.pool, &mut self.arena) {
            self.end(candidate.id);
        }
    }

    /// Parks an idle instance, and makes it anew from its memory, as a reload does.
    fn hand_over(&mut self) {
        let Some(&id) = self.rng.choice(self.model.keys()) else { return };
        let is_idle = matches!(self.table[id].state(), State::Unparkable | State::IdleEstablished);
        if !is_idle || !self.policy.limits.chain_parks || self.model[&id].is_closing {
            return;
        }
        if self.model[&id].state == State::Unparkable {
            self.transitions.insert((State::Unparkable, State::Parking)); // which may last no time
            self.expected(id).state = State::Parking;
        }
        let sandboxes = self.table.park_anyway(id, &mut self.arena);
        self.observe();
        let Some(sandboxes) = sandboxes else { return };
        self.pool.give_back(sandboxes);
        let Some(parked) = self.table[id].location.parked().cloned() else { return };
        self.table.remove(id, &mut self.arena);
        self.backlog.retain(|&waiting| waiting != id);
        let Some(expected) = self.model.remove(&id) else { return };

        let id = self.table.insert(client(expected.client), None);
        self.table[id].is_established = self.rng.bool();
        self.model.insert(id, Expected { state: State::Waiting, ..expected });
        self.arena.parked += 1;
        self.table.start_parked(id, parked);
    }

    fn demand(&self) -> Demand {
        Demand {
            possible_newcomers: CAPACITY - self.table.len(),
            is_draining: false,
            has_waiting_clients: !self.backlog.is_empty()
                || self.table.count(State::ParkedBlocked) > 0,
            has_housekeeping: self.table.count(State::ParkedDeferred) > 0,
        }
    }

    fn maintain(&mut self) {
        self.pool.reset_one();
        if let Some(id) = self.table.oldest(State::ParkedDeferred) {
            let wanted = self.policy.spares_wanted(&self.table, self.demand());
            let sandboxes =
                parking::borrow_sandboxes(&mut self.table, &mut self.pool, &mut self.arena, wanted);
            if self.attach(id, sandboxes) {
                self.enqueue(id);
            }
        }
        while let Some(id) = self.table.oldest(State::ParkedBlocked)
            && self.obtain(id, Effort::ParkAnother)
        {
            self.enqueue(id);
        }
        while let Some(&id) = self.backlog.front()
            && self.request_sandboxes(id, Effort::ParkAnother)
        {
            self.backlog.pop_front();
            self.deliver(id);
        }
        let demand = self.demand();
        self.policy.maintain(
            &mut self.pool,
            &mut self.table,
            &mut self.arena,
            demand,
            self.headroom,
            self.now_ns,
        );
    }

    fn random_event(&mut self) {
        match self.rng.u32(..100) {
            0..28 => self.packet(),
            28..30 => self.hand_over(),
            30..65 => self.turn(false),
            65..73 => self.timer(),
            73..85 => self.maintain(),
            85..90 => self.pool.make_one(),
            90..96 => self.now_ns += self.rng.u64(..10 * MILLISECOND),
            96 => self.now_ns += self.rng.u64(..1500 * MILLISECOND),
            97 => self.evict(),
            _ => {
                let pressures = [Pressure::None, Pressure::None, Pressure::Tight, Pressure::Full];
                self.headroom = Headroom {
                    memory_pressure: self.rng.choice(pressures).unwrap(),
                    memory_for_spares: self.rng.usize(..20 * OVERHEAD),
                    is_short_of_descriptors: self.rng.u32(..4) == 0,
                };
            }
        }
        self.observe();
        self.check();
    }

    /// With no more traffic and plenty of memory, everything that waits must be served, every idle
    /// instance parked, and the pool brought back to its warm size.
    fn come_to_rest(&mut self) {
        self.headroom = PLENTY;
        for id in Vec::from_iter(self.model.keys().copied()) {
            // Instances that cannot be parked could otherwise hold every sandbox for good.
            if let Some(sandboxes) = self.table[id].location.sandboxes_mut() {
                sandboxes.size = SNAPSHOT_SIZE;
                self.table.set_guest_memory(id, SNAPSHOT_SIZE);
                self.enqueue(id);
            }
        }
        for _ in 0..1000 {
            self.now_ns += 20 * MILLISECOND;
            self.turn(true);
            self.maintain();
            self.pool.make_one();
            self.observe();
        }
        self.check();

        let PoolLimits { warm, chain_parks, .. } = self.policy.limits;
        assert!(self.backlog.is_empty() && self.scheduler.is_empty());
        assert!(self.model.values().all(|instance| instance.unread == 0));
        let at_rest = [State::ParkedUnestablished, State::ParkedEstablished, State::Unparkable];
        assert!(self.model.values().all(|instance| at_rest.contains(&instance.state)));
        if chain_parks {
            assert_eq!(self.table.count_in_sandboxes(), 0);
        }
        let possible_clients = CAPACITY - self.table.count_in_sandboxes();
        assert_eq!(self.pool.ready(), warm.min(possible_clients));
    }
}

#[test]
fn the_table_agrees_with_its_model_and_every_client_is_served_in_the_end() {
    let mut transitions = HashSet::new();
    for seed in 0..24 {
        let mut simulation = Simulation::new(seed);
        for _ in 0..2000 {
            simulation.random_event();
        }
        simulation.come_to_rest();
        transitions.extend(simulation.transitions);
    }

    // The simulation has made every transition that the state machine declares, and no other.
    let declared = State::VARIANTS
        .iter()
        .flat_map(|&from| from.successors().iter().map(move |&to| (from, to)))
        .collect::<HashSet<_>>();
    let difference = Vec::from_iter(transitions.symmetric_difference(&declared));
    assert!(difference.is_empty(), "{difference:?}");
}
