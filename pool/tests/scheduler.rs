#![allow(clippy::unwrap_used)]

use pool::scheduler::{BACKGROUND_PARTS, Class, Job, SLOT_NS, Scheduler};

const MS: u64 = 1_000_000;

fn job(item: u32, tenant: u32, class: Class, since_ns: u64) -> Job<u32> {
    Job { item, tenant, class, since_ns }
}

/// Nothing is charged, and among several tenants no job gets so late that their shares would
/// decide.
#[test]
fn it_chooses_as_a_sorted_list_would() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (tenants, spread) = (rng.u32(1..4), rng.choice([3 * MS, 100 * MS, 1000 * MS]).unwrap());
        let mut scheduler = Scheduler::new(&[1, 5, 2], 300);
        let (mut sorted, mut now_ns) = (Vec::<(u64, u32, u32)>::new(), rng.u64(1 << 32..1 << 50));
        for item in 0..5000 {
            let most_late_ns = if tenants == 1 { 400 * MS } else { 5 * MS };
            let is_stale =
                sorted.first().is_some_and(|first| first.0 * SLOT_NS + most_late_ns < now_ns);
            now_ns += if is_stale { 0 } else { rng.u64(..2 * MS) };
            if !is_stale && sorted.len() < 300 && rng.u8(..100) < 55 {
                let (tenant, due_ns) = (rng.u32(..tenants), now_ns - 2 * MS + rng.u64(..spread));
                scheduler.push(job(item, tenant, Class::Due(due_ns), 0), now_ns);
                sorted.push((due_ns / SLOT_NS, item, tenant));
                sorted.sort();
            } else if let Some(chosen) = scheduler.pop(now_ns) {
                scheduler.charge(&chosen, 0, now_ns);
                // Within a slot tenants take turns, and each one's jobs keep their order.
                let at = sorted.iter().position(|it| it.2 == chosen.tenant).unwrap();
                assert_eq!((sorted[at].0, sorted[at].1), (sorted[0].0, chosen.item), "seed {seed}");
                sorted.remove(at);
            } else {
                assert!(sorted.is_empty() && scheduler.is_empty());
            }
        }
    }
}

#[test]
fn no_job_is_lost_or_given_twice_whatever_the_times() {
    let (mut rng, mut scheduler) = (fastrand::Rng::with_seed(1), Scheduler::new(&[1, 9999], 64));
    let (mut queued, mut now_ns) = ([false; 64], 0);
    for _ in 0..100_000 {
        now_ns += rng.u64(..1 << 34) >> rng.u32(..34);
        let item = rng.u32(..64);
        if !std::mem::replace(&mut queued[item as usize], true) {
            let due = Class::Due((now_ns + rng.u64(..1 << 34)).saturating_sub(1 << 33));
            let class = rng.choice([due, due, Class::Unfinished, Class::Background]).unwrap();
            scheduler.push(job(item, item % 2, class, now_ns), now_ns);
        } else {
            let chosen = scheduler.pop(now_ns).unwrap();
            assert!(std::mem::take(&mut queued[chosen.item as usize]));
            scheduler.charge(&chosen, rng.u64(..5 * MS), now_ns);
        }
    }
}

type Greed = (u32, u32, fn(u64) -> Class);

/// Each tenant's part of 20 s, given its share, how many endless jobs it has, and their class.
fn parts<const N: usize>(tenants: [Greed; N]) -> [f64; N] {
    const SLICE: u64 = 250_000;
    let (mut scheduler, mut used) = (Scheduler::new(&tenants.map(|it| it.0), 5000), [0.0; N]);
    for (tenant, (_, jobs, class)) in (0..).zip(tenants) {
        (0..jobs).for_each(|item| scheduler.push(job(item, tenant, class(0), 0), 0));
    }
    for now_ns in (1..=80_000).map(|turn| turn * SLICE) {
        let chosen = scheduler.pop(now_ns - SLICE).unwrap();
        let class = tenants[chosen.tenant as usize].2(now_ns);
        scheduler.push(Job { class, since_ns: now_ns, ..chosen }, now_ns);
        scheduler.charge(&chosen, SLICE, now_ns);
        used[chosen.tenant as usize] += 1.0 / 80_000.0;
    }
    used
}

fn assert_near<const N: usize>(parts: [f64; N], expected: [f64; N]) {
    assert!(parts.iter().zip(expected).all(|(part, it)| (part - it).abs() < 0.01), "{parts:?}");
}

#[test]
fn neither_a_tiny_deadline_nor_many_clients_gain_a_tenant_anything() {
    let tiny: Greed = (1, 3000, |now| Class::Due(now + 1000));
    assert_near(parts([tiny, (1, 1, |now| Class::Due(now + 100 * MS))]), [0.5; 2]);
    assert_near(parts([tiny, (1, 1, |_| Class::Unfinished)]), [0.5; 2]);
    assert_near(parts([tiny, (3, 1, |now| Class::Due(now + 10 * MS))]), [0.25, 0.75]);
}

#[test]
fn the_background_gets_its_part_by_tenant() {
    let (busy, part) = ((1, 5, Class::Due as _), 1.0 / BACKGROUND_PARTS as f64);
    let (few, many): (Greed, Greed) =
        ((1, 1, |_| Class::Background), (1, 900, |_| Class::Background));
    assert_near(parts([busy, few]), [1.0 - part, part]);
    assert_near(parts([few, many]), [0.5; 2]);
}

#[test]
fn work_within_a_share_meets_its_deadline_beside_any_other_tenants() {
    const SLICE: u64 = 250_000;
    let (mut rng, mut scheduler) =
        (fastrand::Rng::with_seed(1), Scheduler::new(&[4, 1, 1, 1, 1], 401));
    (1..=400).for_each(|item| scheduler.push(job(item, 1 + item % 4, Class::Due(0), 0), 0));
    let (mut left, mut came_ns, mut requests) = (0, 0, 0);
    for now_ns in (1..100_000).map(|turn| turn * SLICE) {
        if left == 0 && now_ns > came_ns + 10 * MS && rng.u8(..20) == 0 {
            // Its share is half, and it asks for up to 3 ms in 10.
            (left, came_ns, requests) = (rng.u32(1..=12), now_ns - SLICE, requests + 1);
            scheduler.push(job(0, 0, Class::Due(came_ns + 10 * MS), came_ns), came_ns);
        }
        let chosen = scheduler.pop(now_ns - SLICE).unwrap();
        left -= u32::from(chosen.tenant == 0);
        if chosen.tenant != 0 || left > 0 {
            scheduler.push(chosen, now_ns);
        }
        scheduler.charge(&chosen, SLICE, now_ns);
        assert!(left == 0 || now_ns < came_ns + 10 * MS);
    }
    assert!(requests > 1000);
}

/// One tenant always has work that is due in 10 ms. The other asks for 5 ms, due in 500, every 25.
#[test]
fn a_tenant_past_its_share_lets_others_work_in_its_spare_time() {
    const SLICE: u64 = 250_000;
    let mut scheduler = Scheduler::new(&[1, 1], 200);
    let fresh = |tenant, left, now_ns| {
        job(left, tenant, Class::Due(now_ns + [10, 500][tenant as usize] * MS), now_ns)
    };
    let mut finished = 0;
    scheduler.push(fresh(0, 1, 0), 0);
    for now_ns in (0..80_000).map(|turn| turn * SLICE) {
        if now_ns % (25 * MS) == 0 {
            scheduler.push(fresh(1, 20, now_ns), now_ns);
        }
        let (chosen, end_ns) = (scheduler.pop(now_ns).unwrap(), now_ns + SLICE);
        match chosen {
            Job { tenant: 0, .. } => scheduler.push(fresh(0, 1, end_ns), end_ns),
            Job { item: 1, .. } => finished += 1,
            _ => scheduler.push(Job { item: chosen.item - 1, ..chosen }, end_ns),
        }
        scheduler.charge(&chosen, SLICE, end_ns);
        assert!(now_ns - chosen.since_ns <= [5, 100][chosen.tenant as usize] * MS, "{now_ns}");
    }
    assert_eq!(finished, 800);
}
