//! Starts and stops the worker threads and their spawners, and stops the host if a thread fails.
//!
//! Each worker has a `spawner` thread, which makes and destroys the worker's sandboxes, since that
//! can block.

use crate::datapath::handoff::Handoff;
use crate::datapath::worker::{CommandQueue, SharedState, Worker};
use crate::telemetry::log_queue::LogQueue;
use anyhow::Result;
use nix::sys::signal;
use nix::unistd::Pid;
use pool::Spawner;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use switch::Gateway;

/// The signal for which the main thread waits, and on which it stops the host.
pub(crate) const STOP_SIGNAL: signal::Signal = signal::SIGUSR1;

/// The first error that a thread from `spawn_critical` returned.
static FIRST_ERROR: Mutex<Option<anyhow::Error>> = Mutex::new(None);

fn first_error() -> MutexGuard<'static, Option<anyhow::Error>> {
    FIRST_ERROR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread whose failure stops the host. `WorkerThreads::stop` returns the first such
/// error.
pub(crate) fn spawn_critical(
    name: &str,
    body: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<()>> {
    Ok(thread::Builder::new().name(name.into()).spawn(|| {
        if let Err(error) = body() {
            first_error().get_or_insert(error);
            let _ = signal::kill(Pid::this(), STOP_SIGNAL);
        }
    })?)
}

/// What a control thread holds of a worker.
#[derive(Clone)]
pub(crate) struct WorkerHandle {
    /// The CPU to which the worker is pinned.
    pub cpu: usize,
    pub commands: Arc<CommandQueue>,
    pub spawner: Arc<Spawner>,
}

/// The threads that must be stopped in order, which `stop` does. All others end with the process.
pub(crate) struct WorkerThreads {
    shared: Arc<SharedState>,
    /// Indexed by worker.
    pub handles: Vec<WorkerHandle>,
    workers: Vec<JoinHandle<()>>,
    spawners: Vec<JoinHandle<()>>,
    stop_spawners: Arc<AtomicBool>,
}

/// What `WorkerThreads::prepare` makes.
pub(crate) struct PreparedWorkers {
    pub threads: WorkerThreads,
    /// The workers have no threads yet. Pass them to `WorkerThreads::start`, or drive them
    /// directly.
    pub workers: Vec<Worker>,
}

impl WorkerThreads {
    /// Makes a worker for each gateway, and starts their spawners. The workers are assigned to
    /// `cpus` round robin.
    pub(crate) fn prepare(
        shared: Arc<SharedState>,
        gateways: Vec<Box<dyn Gateway>>,
        cpus: &[usize],
        log_queue: &LogQueue,
    ) -> Result<PreparedWorkers> {
        let mut threads = Self {
            shared: shared.clone(),
            handles: Vec::new(),
            workers: Vec::new(),
            spawners: Vec::new(),
            stop_spawners: Arc::default(),
        };
        let handoffs = Handoff::connect(gateways.len())?;
        let mut workers = Vec::new();
        for (index, (gateway, handoff)) in gateways.into_iter().zip(handoffs).enumerate() {
            let worker = Worker::new(index, shared.clone(), gateway, handoff, log_queue.clone())?;
            let cpu = cpus[index % cpus.len()];
            let spawner = threads.start_spawner(cpu)?;
            threads.handles.push(WorkerHandle { cpu, commands: worker.commands.clone(), spawner });
            workers.push(worker);
        }
        Ok(PreparedWorkers { threads, workers })
    }

    fn start_spawner(&mut self, cpu: usize) -> Result<Arc<Spawner>> {
        let spawner = Arc::new(Spawner::new(cpu));
        let for_thread = spawner.clone();
        let stop = self.stop_spawners.clone();
        self.spawners.push(spawn_critical("spawner", move || {
            for_thread.run(&stop);
            Ok(())
        })?);
        Ok(spawner)
    }

    /// Runs each of the workers that `prepare` made on a thread of its own.
    pub(crate) fn start(&mut self, workers: Vec<Worker>) -> Result<()> {
        for (mut worker, &WorkerHandle { cpu, .. }) in workers.into_iter().zip(&self.handles) {
            self.workers.push(spawn_critical("worker", move || worker.serve(cpu))?);
        }
        Ok(())
    }

    /// Stops the workers, and only then the spawners, because a sandbox's process dies with the
    /// spawner thread that made it.
    pub(crate) fn stop(self) -> Result<()> {
        self.shared.stop.store(true, SeqCst);
        for handle in &self.handles {
            handle.commands.wake_worker();
        }
        join_all(self.workers);

        self.stop_spawners.store(true, SeqCst);
        for spawner in &self.spawners {
            spawner.thread().unpark();
        }
        join_all(self.spawners);

        match first_error().take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}

fn join_all(threads: Vec<JoinHandle<()>>) {
    for thread in threads {
        let _ = thread.join();
    }
}
