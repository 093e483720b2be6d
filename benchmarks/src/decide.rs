//! Times the scheduler's part of a turn: choosing a job, charging its tenant and queueing it again.
//!
//! Prints the mean nanoseconds for a turn. All the jobs are runnable throughout, and the clock is
//! simulated.

use anyhow::{Context, Result};
use pool::scheduler::{Class, Job, Scheduler};
use std::ops::Range;
use std::time::Instant;

/// The jobs are divided evenly among this many tenants, which have equal shares.
const TENANTS: u32 = 10;
/// How long each turn is taken to last.
const TURN_NS: u64 = 50_000;
/// Each job's deadline is drawn from this range.
const DEADLINE_NS: Range<u64> = 10_000_000..500_000_000;

pub fn run(jobs: u32, turns: u32) -> Result<()> {
    let mut scheduler = Scheduler::new(&[1; TENANTS as usize], jobs as usize);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut new_job = |item: u32, now_ns: u64| {
        let class = Class::Due(now_ns + rng.u64(DEADLINE_NS));
        Job { item, tenant: item % TENANTS, class, since_ns: now_ns }
    };
    for item in 0..jobs {
        scheduler.push(new_job(item, 0), 0);
    }
    let start = Instant::now();
    for turn in 0..u64::from(turns) {
        let turn_start_ns = turn * TURN_NS;
        let turn_end_ns = turn_start_ns + TURN_NS;
        let chosen = scheduler.pop(turn_start_ns).context("a job was lost")?;
        scheduler.push(new_job(chosen.item, turn_end_ns), turn_end_ns);
        scheduler.charge(&chosen, TURN_NS, turn_end_ns);
    }
    println!("{}", start.elapsed().as_secs_f64() * 1e9 / f64::from(turns));
    Ok(())
}
