//! A host's workers and their keepers.

use crate::datapath::handoff::Handoff;
use crate::datapath::worker::{Common, Desk, Worker};
use crate::telemetry::log_queue::Notes;
use anyhow::Result;
use nix::sys::signal;
use nix::unistd::Pid;
use pool::Keeper;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use switch::Gateway;

/// Has the main thread stop the others.
pub(crate) const STOP: signal::Signal = signal::SIGUSR1;

static FAILURE: Mutex<Option<anyhow::Error>> = Mutex::new(None);

fn failure() -> MutexGuard<'static, Option<anyhow::Error>> {
    FAILURE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A thread that stops the host if it fails. `Crew::stop` returns the first such error.
pub(crate) fn spawn(
    name: &str,
    body: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<()>> {
    Ok(thread::Builder::new().name(name.into()).spawn(|| {
        if let Err(error) = body() {
            failure().get_or_insert(error);
            let _ = signal::kill(Pid::this(), STOP);
        }
    })?)
}

/// Runs the threads that must be stopped in order, and stops them however the host ends.
pub(crate) struct Crew {
    common: Arc<Common>,
    /// For each worker.
    pub posts: Vec<Post>,
    workers: Vec<JoinHandle<()>>,
    /// A sandbox's process ends with the keeper that made it, so they outlast the workers.
    keepers: Vec<JoinHandle<()>>,
    stop_keepers: Arc<AtomicBool>,
}

#[derive(Clone)]
pub(crate) struct Post {
    pub cpu: usize,
    pub desk: Arc<Desk>,
    pub keeper: Arc<Keeper>,
}

impl Crew {
    /// Starts the keepers, and returns a worker for each gateway, not yet started.
    pub(crate) fn new(
        common: Arc<Common>,
        gateways: Vec<Box<dyn Gateway>>,
        cpus: &[usize],
        notes: &Notes,
    ) -> Result<(Self, Vec<Worker>)> {
        let (posts, workers, keepers) = Default::default();
        let mut crew = Self { common, posts, workers, keepers, stop_keepers: Arc::default() };
        let (handoffs, mut workers) = (Handoff::connect(gateways.len())?, Vec::new());
        for (index, (gateway, handoff)) in gateways.into_iter().zip(handoffs).enumerate() {
            let worker = Worker::new(index, crew.common.clone(), gateway, handoff, notes.clone())?;
            let cpu = cpus[index % cpus.len()];
            let (keeper, stop) = (Arc::new(Keeper::new(cpu)), crew.stop_keepers.clone());
            crew.posts.push(Post { cpu, desk: worker.desk.clone(), keeper: keeper.clone() });
            crew.keepers.push(spawn("keeper", move || {
                keeper.run(&stop);
                Ok(())
            })?);
            workers.push(worker);
        }
        Ok((crew, workers))
    }

    pub(crate) fn start(&mut self, workers: Vec<Worker>) -> Result<()> {
        for (mut worker, &Post { cpu, .. }) in workers.into_iter().zip(&self.posts) {
            self.workers.push(spawn("worker", move || worker.serve(cpu))?);
        }
        Ok(())
    }

    pub(crate) fn stop(self) -> Result<()> {
        let join = |thread: JoinHandle<()>| drop(thread.join());
        self.common.stop.store(true, SeqCst);
        self.posts.iter().for_each(|post| post.desk.ring());
        self.workers.into_iter().for_each(join);
        self.stop_keepers.store(true, SeqCst);
        self.keepers.iter().for_each(|keeper| keeper.thread().unpark());
        self.keepers.into_iter().for_each(join);
        failure().take().map_or(Ok(()), Err)
    }
}
