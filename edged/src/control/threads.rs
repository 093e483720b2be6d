//! A host's workers and their spawners.

use crate::datapath::handoff::Handoff;
use crate::datapath::worker::{CommandQueue, Common, Worker};
use crate::telemetry::log_queue::LogQueue;
use anyhow::Result;
use nix::sys::signal;
use nix::unistd::Pid;
use pool::Spawner;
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

/// A thread that stops the host if it fails. `WorkerThreads::stop` returns the first such error.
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
pub(crate) struct WorkerThreads {
    common: Arc<Common>,
    /// For each worker.
    pub handles: Vec<WorkerHandle>,
    workers: Vec<JoinHandle<()>>,
    /// A sandbox's process ends with the spawner that made it, so they outlast the workers.
    spawners: Vec<JoinHandle<()>>,
    stop_spawners: Arc<AtomicBool>,
}

#[derive(Clone)]
pub(crate) struct WorkerHandle {
    pub cpu: usize,
    pub commands: Arc<CommandQueue>,
    pub spawner: Arc<Spawner>,
}

impl WorkerThreads {
    /// Starts the spawners, and returns a worker for each gateway, not yet started.
    pub(crate) fn new(
        common: Arc<Common>,
        gateways: Vec<Box<dyn Gateway>>,
        cpus: &[usize],
        log_queue: &LogQueue,
    ) -> Result<(Self, Vec<Worker>)> {
        let (handles, workers, spawners) = Default::default();
        let mut threads =
            Self { common, handles, workers, spawners, stop_spawners: Arc::default() };
        let (handoffs, mut workers) = (Handoff::connect(gateways.len())?, Vec::new());
        for (index, (gateway, handoff)) in gateways.into_iter().zip(handoffs).enumerate() {
            let worker =
                Worker::new(index, threads.common.clone(), gateway, handoff, log_queue.clone())?;
            let cpu = cpus[index % cpus.len()];
            let (spawner, stop) = (Arc::new(Spawner::new(cpu)), threads.stop_spawners.clone());
            threads.handles.push(WorkerHandle {
                cpu,
                commands: worker.commands.clone(),
                spawner: spawner.clone(),
            });
            threads.spawners.push(spawn("spawner", move || {
                spawner.run(&stop);
                Ok(())
            })?);
            workers.push(worker);
        }
        Ok((threads, workers))
    }

    pub(crate) fn start(&mut self, workers: Vec<Worker>) -> Result<()> {
        for (mut worker, &WorkerHandle { cpu, .. }) in workers.into_iter().zip(&self.handles) {
            self.workers.push(spawn("worker", move || worker.serve(cpu))?);
        }
        Ok(())
    }

    pub(crate) fn stop(self) -> Result<()> {
        let join = |thread: JoinHandle<()>| drop(thread.join());
        self.common.stop.store(true, SeqCst);
        self.handles.iter().for_each(|handle| handle.commands.wake_worker());
        self.workers.into_iter().for_each(join);
        self.stop_spawners.store(true, SeqCst);
        self.spawners.iter().for_each(|spawner| spawner.thread().unpark());
        self.spawners.into_iter().for_each(join);
        failure().take().map_or(Ok(()), Err)
    }
}
