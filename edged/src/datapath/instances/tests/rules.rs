//! One example for each rule of the admission, parking, warm pool and deadline policies.

use super::fakes::*;
use crate::datapath::instances::admission::{self, Effort, MAX_FRESH, Match};
use crate::datapath::instances::arrival_times::{ArrivalTimes, Unfinished};
use crate::datapath::instances::parking::{self, IdleLimits, Overdraft};
use crate::datapath::instances::pool_policy::{
    Demand, Headroom, PoolLimits, PoolPolicy, STARTS_PER_ROUND,
};
use crate::datapath::instances::sandboxes::SparePool;
use crate::datapath::instances::{BacklogKind, InstanceId, State, deadlines};
use crate::tenancy::budget::Pressure;
use pool::pipeline::NEVER;
use pool::scheduler::Class;
use std::time::Duration;
use strum::VariantArray;
use switch::Arrival;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
const SPARE_SIZE: usize = OVERHEAD + SNAPSHOT_SIZE;

/// A table, a pool and the pool's policy, in a state that a test sets up by hand.
struct Fixture {
    table: Table,
    pool: FakePool,
    arena: FakeArena,
    policy: PoolPolicy,
    demand: Demand,
    headroom: Headroom,
}

impl Fixture {
    fn new(warm: usize, ready: usize) -> Self {
        let limits = PoolLimits {
            warm,
            max_in_sandboxes: 100,
            chain_parks: true,
            spare_size: SPARE_SIZE,
            prefers_parking: false,
        };
        Self {
            table: Table::new(1000, OVERHEAD),
            pool: FakePool::with_ready(ready),
            arena: FakeArena::default(),
            policy: PoolPolicy::new(limits),
            demand: Demand {
                possible_newcomers: 1000,
                is_draining: false,
                has_waiting_clients: false,
                has_housekeeping: false,
            },
            headroom: Headroom {
                memory_pressure: Pressure::None,
                memory_for_spares: 1000 * SPARE_SIZE,
                is_short_of_descriptors: false,
            },
        }
    }

    fn waiting(&mut self) -> InstanceId {
        self.table.insert(client(self.table.len() as u32), None)
    }

    fn fresh(&mut self) -> InstanceId {
        let id = self.waiting();
        self.table.attach(id, FakeSandboxes::NEW, 0);
        self.table.mark_scheduled(id);
        id
    }

    /// An instance in `State::IdleEstablished` or `State::IdleUnestablished`.
    fn idle(&mut self, state: State, since_ns: u64) -> InstanceId {
        let id = self.fresh();
        self.table.begin_turn(id);
        self.table[id].is_established = state == State::IdleEstablished;
        self.table[id].last_seen_ns = since_ns;
        self.table.mark_idle(id, true, since_ns);
        id
    }

    fn parked(&mut self, idle_state: State, since_ns: u64) -> InstanceId {
        let id = self.idle(idle_state, since_ns);
        self.table.park(id, &mut self.arena).unwrap();
        id
    }

    fn maintain(&mut self, now_ns: u64) -> u64 {
        let Self { table, pool, arena, policy, demand, headroom } = self;
        policy.maintain(pool, table, arena, *demand, *headroom, now_ns)
    }
}

#[test]
fn the_manual_explains_every_state() {
    let manual = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/architecture.md"));
    for state in State::VARIANTS {
        assert!(manual.contains(&format!("`{state:?}`")), "{state:?}");
    }
}

#[test]
fn only_an_opening_packet_gets_a_new_instance() {
    let mut fixture = Fixture::new(0, 0);
    let id = fixture.waiting();
    let (known, unknown) = (fixture.table[id].client, client(99));
    let matched = |client, role, is_backlogged| {
        admission::match_instance(&fixture.table, &arrival(client, role), |_| is_backlogged)
    };
    for role in [Arrival::OPENS, Arrival::ACCEPTED, Arrival::RETURNS_COOKIE] {
        assert_eq!(matched(unknown, role, false), Match::New);
        assert_eq!(matched(known, role, false), Match::Existing(id));
    }
    assert_eq!(matched(unknown, Arrival::CONTINUES, true), Match::None);
    assert_eq!(matched(known, Arrival::CONTINUES, false), Match::None);
    assert_eq!(matched(known, Arrival::CONTINUES, true), Match::Existing(id));
    assert_eq!(matched(known, Arrival::REPORTS_ERROR, true), Match::None);
}

#[test]
fn a_burst_of_clients_waits_until_the_fresh_instances_have_had_a_turn() {
    let mut fixture = Fixture::new(0, 0);
    let newcomer = fixture.waiting();
    let parked = fixture.parked(State::IdleEstablished, 0);
    let scheduled = fixture.parked(State::IdleEstablished, 0);
    fixture.table.mark_scheduled(scheduled);
    let fresh: Vec<_> = (0..MAX_FRESH).map(|_| fixture.fresh()).collect();
    let efforts = |table: &Table| {
        [newcomer, parked, scheduled]
            .map(|id| admission::allowed_effort(table, id, Effort::TakeSpare, MAX_FRESH))
    };
    assert_eq!(efforts(&fixture.table), [Effort::None, Effort::None, Effort::ParkAnother]);
    let limit =
        |is_large, others| admission::max_fresh(&fixture.table, is_large, MAX_FRESH + 1 + others);
    assert_eq!([limit(true, 0), limit(true, 1), limit(false, 0)], [1, MAX_FRESH, MAX_FRESH]);
    fixture.table.begin_turn(fresh[0]);
    assert_eq!(
        efforts(&fixture.table),
        [Effort::TakeSpare, Effort::ParkAnother, Effort::ParkAnother]
    );
}

#[test]
fn only_newcomers_in_overload_have_their_waits_cut_short() {
    for (role, backlog, is_overloaded, seconds) in [
        (Arrival::OPENS, BacklogKind::Newcomers, true, 2),
        (Arrival::ACCEPTED, BacklogKind::Newcomers, true, 5),
        (Arrival::OPENS, BacklogKind::Newcomers, false, 60),
        (Arrival::OPENS, BacklogKind::Started, true, 60),
    ] {
        let arrival = Arrival { time_ns: SECOND, ..arrival(client(0), role) };
        let is_refused =
            |now_ns| admission::has_waited_too_long(&arrival, backlog, is_overloaded, now_ns);
        let limit_ns = SECOND + seconds * SECOND;
        assert!(!is_refused(limit_ns - 1) && is_refused(limit_ns));
    }

    let mut fixture = Fixture::new(0, 0);
    for _ in 0..64 {
        fixture.waiting();
    }
    assert!(
        !admission::is_overloaded(&fixture.table, false)
            && admission::is_overloaded(&fixture.table, true)
    );
    fixture.waiting();
    assert!(admission::is_overloaded(&fixture.table, false));
}

#[test]
fn an_idle_instance_is_parked_sooner_when_something_is_short() {
    for (state, ready, is_short_of_descriptors, after_ns) in [
        (State::IdleUnestablished, 4, false, SECOND),
        (State::IdleUnestablished, 0, false, 5 * MILLISECOND),
        (State::IdleEstablished, 0, false, SECOND),
        (State::IdleEstablished, 4, true, 5 * MILLISECOND),
    ] {
        let mut fixture = Fixture::new(4, ready);
        fixture.headroom.is_short_of_descriptors = is_short_of_descriptors;
        let id = fixture.idle(state, SECOND);
        let due_ns = SECOND + after_ns;
        assert_eq!(fixture.maintain(due_ns - 1), due_ns);
        assert_eq!(fixture.table[id].state(), state);
        fixture.maintain(due_ns);
        assert_eq!(fixture.table.count_parked(), 1);
    }
}

#[test]
fn an_unestablished_client_gives_up_its_sandboxes_first_but_not_to_every_newcomer() {
    let mut fixture = Fixture::new(0, 0);
    let established = fixture.idle(State::IdleEstablished, 0);
    let unestablished = fixture.idle(State::IdleUnestablished, 100 * MILLISECOND);
    let mut obtain = |effort| {
        parking::obtain_sandboxes(&mut fixture.table, &mut fixture.pool, &mut fixture.arena, effort)
    };
    assert_eq!(obtain(Effort::TakeSpare), None);
    assert_eq!(obtain(Effort::ParkAnother), Some(FakeSandboxes::NEW));
    assert_eq!(fixture.table[unestablished].state(), State::ParkedUnestablished);
    assert_eq!(fixture.table[established].state(), State::IdleEstablished);
}

#[test]
fn eviction_parks_what_it_can_and_then_ends_the_unestablished_and_the_longest_silent() {
    let mut fixture = Fixture::new(0, 0);
    let silent = fixture.parked(State::IdleEstablished, 1);
    let recent = fixture.parked(State::IdleEstablished, 2);
    let unestablished = fixture.parked(State::IdleUnestablished, 3);
    let parkable = fixture.idle(State::IdleEstablished, 4);
    fixture.fresh();
    let next = |table: &Table, overdraft| parking::next_to_evict(table, overdraft).map(|it| it.id);

    assert_eq!(next(&fixture.table, Overdraft::HostBriefly), Some(parkable));
    assert!(
        parking::next_to_evict(&fixture.table, Overdraft::Tenant)
            < parking::next_to_evict(&fixture.table, Overdraft::Host)
    );
    assert!(parking::park_next(
        &mut fixture.table,
        &mut fixture.pool,
        &mut fixture.arena,
        IdleLimits::RELAXED
    ));
    assert_eq!(next(&fixture.table, Overdraft::HostBriefly), None);
    for id in [unestablished, silent, recent, parkable] {
        assert_eq!(next(&fixture.table, Overdraft::Host), Some(id));
        fixture.table.remove(id, &mut fixture.arena);
    }
    assert_eq!(next(&fixture.table, Overdraft::Host), None);
}

#[test]
fn the_pool_refills_to_its_warm_size_as_far_as_memory_and_clients_allow() {
    let ordered = |change: fn(&mut Fixture)| {
        let mut fixture = Fixture::new(20, 5);
        change(&mut fixture);
        fixture.maintain(0);
        fixture.pool.ordered
    };
    assert_eq!(ordered(|_| {}), 15);
    assert_eq!(ordered(|fixture| fixture.headroom.memory_for_spares = 3 * SPARE_SIZE), 3);
    assert_eq!(ordered(|fixture| fixture.demand.possible_newcomers = 7), 2);
    assert_eq!(ordered(|fixture| fixture.policy.limits.max_in_sandboxes = 9), 4);
    assert_eq!(ordered(|fixture| fixture.demand.has_housekeeping = true), 7);
    assert_eq!(ordered(|fixture| fixture.demand.is_draining = true), 0);
}

#[test]
fn the_pool_grows_slowly_while_parking_could_serve_unless_instances_thrash() {
    let mut fixture = Fixture::new(20, 0);
    fixture.idle(State::IdleEstablished, 0);
    fixture.maintain(MILLISECOND);
    assert_eq!(fixture.pool.ordered, 1);
    fixture.policy.note_wake(0, 2 * SECOND);
    fixture.maintain(MILLISECOND);
    assert_eq!(fixture.pool.ordered, 1);
    fixture.policy.note_wake(0, MILLISECOND);
    fixture.maintain(MILLISECOND);
    assert_eq!(fixture.pool.ordered, STARTS_PER_ROUND);
}

#[test]
fn large_sandboxes_are_made_seldom_while_any_instance_is_idle_and_parked_soon() {
    let mut fixture = Fixture::new(20, 0);
    fixture.policy.limits.prefers_parking = true;
    for _ in 0..4 {
        fixture.idle(State::IdleEstablished, 0);
    }
    fixture.maintain(MILLISECOND);
    fixture.policy.note_wake(0, MILLISECOND);
    fixture.maintain(2 * MILLISECOND);
    assert_eq!((fixture.pool.ordered, fixture.table.count_parked()), (1, 0));
    fixture.maintain(10 * MILLISECOND);
    assert_eq!((fixture.pool.ordered, fixture.table.count_parked()), (1, 1));
}

#[test]
fn only_the_spares_that_go_unused_for_two_seconds_are_destroyed() {
    let mut fixture = Fixture::new(2, 10);
    assert_eq!(fixture.maintain(0), 2 * SECOND);
    for taken in Vec::from_iter((0..3).map(|_| fixture.pool.take().unwrap())) {
        fixture.pool.give_back(taken);
        fixture.pool.reset_one();
    }
    fixture.maintain(2 * SECOND - 1);
    assert_eq!(fixture.pool.ready(), 10);
    fixture.maintain(2 * SECOND);
    assert_eq!(fixture.pool.ready(), 2 + 3);
    assert_eq!(fixture.maintain(4 * SECOND), NEVER);
    assert_eq!(fixture.pool.ready(), 2);
}

#[test]
fn under_memory_pressure_spares_go_and_a_waiting_client_still_gets_one() {
    let mut fixture = Fixture::new(10, 10);
    fixture.headroom.memory_pressure = Pressure::Tight;
    let id = fixture.parked(State::IdleEstablished, 0);
    fixture.maintain(0);
    assert_eq!(fixture.pool.ready(), 1);
    fixture.table.remove(id, &mut fixture.arena);
    fixture.maintain(0);
    assert_eq!((fixture.pool.ready(), fixture.pool.ordered), (0, 0));
    fixture.waiting();
    fixture.waiting();
    fixture.maintain(0);
    assert_eq!(fixture.pool.ordered, 1);
}

#[test]
fn a_deadline_counts_from_the_oldest_message_and_an_overrun_goes_to_the_background() {
    let mut fixture = Fixture::new(0, 0);
    let id = fixture.fresh();
    let instance = &mut fixture.table[id];
    let mut times = ArrivalTimes::default();
    times.add(&mut instance.unfinished, true, 10 * MILLISECOND, 1);
    times.add(&mut instance.unfinished, true, 12 * MILLISECOND, 2);
    let deadline = Some(5 * MILLISECOND);
    assert_eq!(deadlines::class(instance, deadline, true, SECOND), Class::Due(15 * MILLISECOND));
    assert_eq!(deadlines::class(instance, None, true, SECOND), Class::Unfinished);

    let has_overrun = |busy_ms, now_ms| {
        deadlines::has_overrun(
            instance,
            Duration::from_millis(busy_ms),
            deadline,
            now_ms * MILLISECOND,
        )
    };
    assert!(has_overrun(6, 14) && has_overrun(1, 16));
    assert!(!has_overrun(1, 14), "it is still in time");
    assert!(!has_overrun(0, 16), "it is late only because it waited");
    instance.has_overrun = true;
    assert_eq!(deadlines::class(instance, deadline, false, SECOND), Class::Background);
}

#[test]
fn a_backend_s_answer_keeps_its_request_s_place_but_is_never_overdue() {
    let due = |ms| Class::Due(SECOND + ms * MILLISECOND);
    let of_answer =
        |class, ms| deadlines::class_of_answer(class, SECOND - ms * MILLISECOND, SECOND);
    assert_eq!(of_answer(due(100), 10), due(90));
    assert_eq!(of_answer(due(100), 900), due(50));
    assert_eq!(of_answer(Class::Background, 10), Class::Background);
}

#[test]
fn a_turn_takes_the_messages_that_came_within_eight_milliseconds() {
    let (mut times, mut unfinished) = (ArrivalTimes::default(), Unfinished::default());
    for (end, arrived_ms) in [(1, 0), (2, 8), (3, 9), (4, 10)] {
        times.add(&mut unfinished, true, arrived_ms * MILLISECOND, end);
    }
    assert_eq!(times.batch_end(&unfinished), Some(2));
    while times.pop_if(&mut unfinished, |end| end <= 2).is_some() {}
    assert_eq!(unfinished.since_ns(), Some(9 * MILLISECOND));
    assert_eq!(times.batch_end(&unfinished), None);
}
