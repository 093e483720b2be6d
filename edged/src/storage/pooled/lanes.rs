//! The threads that wait for the object store. They start when there is work, and end when idle.

use crate::storage::lock;
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

const IDLE_TIME: Duration = Duration::from_secs(10);

/// Each kind of job has its own threads, so that no kind can hold up another.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// Opens a partition for which a call is waiting, and commits writes.
    Serve,
    /// Opens the other partitions, records uses, deletes expired keys, and drops unused copies.
    Tidy,
    Compact,
}

/// For all of a host's stores.
pub(super) struct Lanes([Arc<Lane>; 3]);

struct Lane {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    has_job: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    idle: usize,
}

impl Default for Lanes {
    fn default() -> Self {
        let lanes = [("partition", 256), ("tidy", 8), ("compact", 4)];
        Self(lanes.map(|(name, max_threads)| {
            Arc::new(Lane { name, max_threads, state: Mutex::default(), has_job: Condvar::new() })
        }))
    }
}

impl Lanes {
    /// Fails if no thread can run the job.
    pub(super) fn run(&self, kind: Kind, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let lane = &self.0[kind as usize];
        let mut state = lock(&lane.state);
        if state.jobs.len() >= state.idle && state.threads < lane.max_threads {
            let shared = lane.clone();
            match thread::Builder::new().name(lane.name.into()).spawn(move || shared.work()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        state.jobs.push_back(Box::new(job));
        lane.has_job.notify_one();
        Ok(())
    }
}

impl Lane {
    fn work(&self) {
        loop {
            let mut state = lock(&self.state);
            state.idle += 1;
            let woken = self.has_job.wait_timeout_while(state, IDLE_TIME, |it| it.jobs.is_empty());
            (state, _) = woken.unwrap_or_else(PoisonError::into_inner);
            state.idle -= 1;
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return;
            };
            drop(state);
            job();
        }
    }
}
