//! A host's workers and their keepers.

use crate::allocations::on_huge_pages;
use crate::budget::Pressure;
use crate::handoff::{Bell, Handoff};
use crate::log::{Entry, Log};
use crate::service::Service;
use crate::worker::{Common, Worker};
use anyhow::{Result, anyhow};
use nix::sys::signal;
use nix::unistd::Pid;
use pool::Keeper;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

/// With no more than these, a middlebox may spend some 10 MiB on each worker to be quicker.
const FEW_CHAINS: usize = 16;

/// Has the main thread stop the others.
pub const STOP: signal::Signal = signal::SIGUSR1;

/// A thread that stops the host if it fails.
pub fn spawn(
    name: &str,
    body: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<Result<()>>> {
    Ok(thread::Builder::new().name(name.into()).spawn(|| {
        body().inspect_err(|_| {
            let _ = signal::kill(Pid::this(), STOP);
        })
    })?)
}

/// Runs the threads that must be stopped in order, and stops them however the host ends.
pub struct Crew {
    common: Arc<Common>,
    pub bells: Vec<Arc<Bell>>,
    workers: Vec<JoinHandle<Result<()>>>,
    /// A sandbox's process ends with the keeper that made it, so they outlast the workers.
    keepers: Vec<JoinHandle<Result<()>>>,
    stop_keepers: Arc<AtomicBool>,
}

impl Crew {
    /// Also returns each worker's end of the rings between them.
    pub fn new(common: Arc<Common>) -> Result<(Self, Vec<Handoff>)> {
        let handoffs = Handoff::connect(common.counters.len())?;
        let bells = handoffs.iter().map(|handoff| handoff.bell.clone()).collect();
        let (workers, keepers) = (Vec::new(), Vec::new());
        Ok((Self { common, bells, workers, keepers, stop_keepers: Arc::default() }, handoffs))
    }

    pub fn start_worker(&mut self, mut worker: Worker, cpu: usize) -> Result<()> {
        self.workers.push(spawn("worker", move || worker.serve(cpu))?);
        Ok(())
    }

    pub fn stop(self) -> Result<()> {
        let join = |thread: JoinHandle<Result<()>>| {
            thread.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked")))
        };
        self.common.stop.store(true, SeqCst);
        self.bells.iter().for_each(|bell| bell.ring());
        let mut results: Vec<_> = self.workers.into_iter().map(join).collect();
        self.stop_keepers.store(true, SeqCst);
        self.keepers.iter().for_each(|keeper| keeper.thread().unpark());
        results.extend(self.keepers.into_iter().map(join));
        results.into_iter().collect()
    }

    /// Starts a worker's keeper, which first fills the worker's pools and sends back its services.
    pub fn start_keeper(
        &mut self,
        worker: usize,
        cpu: usize,
        log: Arc<Log>,
    ) -> Result<mpsc::Receiver<Vec<Service>>> {
        let (common, bell, stop) =
            (self.common.clone(), self.bells[worker].clone(), self.stop_keepers.clone());
        let (sender, receiver) = mpsc::channel();
        self.keepers.push(spawn("keeper", move || {
            let mut keeper = Keeper::new(cpu);
            let services = common.chains.iter().enumerate().map(|(index, chain)| {
                let place = common.place(index, worker);
                let (warm, most) = (chain.part_of(chain.warm(), place), chain.max_in_sandboxes(place));
                let pool = keeper.pool(chain.templates.clone(), warm, most + 1).map_err(|error| {
                    anyhow!("chain {}: {error}\nLower `pool.warm`, or raise this user's limits (`ulimit -n -u`).", chain.manifest.name)
                })?;
                let subscribers = common.steering.policy().subscribers[index].clone();
                let is_large = chain.manifest.is_middlebox() && common.chains.len() <= FEW_CHAINS;
                Ok(on_huge_pages(is_large, || Service::new(chain.clone(), index, worker, place, pool, subscribers))?)
            });
            let _ = sender.send(services.collect::<Result<_>>()?);
            let failing: Vec<_> = common.chains.iter().map(|_| AtomicBool::new(false)).collect();
            let may_forget = |index: usize| {
                let chain = &common.chains[index];
                chain.live.load(SeqCst) == 0 && chain.tenant.pressure() >= Pressure::Tight
            };
            keeper.run(&stop, may_forget, |index, result| {
                if let (Err(error), false) = (&result, failing[index].swap(result.is_err(), SeqCst)) {
                    let entry = Entry { level: "error", manifest: &common.chains[index].manifest, stage: None, client: None };
                    log.add(entry, format!("new clients have to wait: {error}").as_bytes(), &[]);
                }
                bell.ring();
            });
            Ok(())
        })?);
        Ok(receiver)
    }
}
