//! Starts a host's threads, serves until told to stop, and cleans up.

pub use crate::gateways::Mode;

use crate::bundle::Bundle;
use crate::chain::{Chain, Options};
use crate::control::{self, Seat};
use crate::counters::Counters;
use crate::gateways;
use crate::handoff::{Bell, Handoff};
use crate::log::{Entry, Log, Notes};
use crate::manifest::Secrets;
use crate::service::Service;
use crate::worker::{Common, Worker};
use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigSet};
use nix::unistd::Pid;
use pool::microvm::Tools;
use pool::{Isolation, Keeper, Template};
use std::hash::RandomState;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use strum::VariantArray;

pub struct Host {
    pub bundles: Vec<PathBuf>,
    /// For each bundle.
    pub secrets: Vec<Secrets>,
    pub mode: Mode,
    pub isolation: Option<Isolation>,
    pub workers: Option<usize>,
    /// Where the control socket goes.
    pub runtime_folder: PathBuf,
    pub cache: PathBuf,
}

/// Has the main thread stop the others.
const STOP: signal::Signal = signal::SIGUSR1;
/// Besides the snapshot, which all clones share.
const MICRO_VM_SIZE: usize = 2 << 20;

/// Until the flag that it returns is set, there is nothing to clean up, and a signal ends the host at once.
fn await_endings() -> Result<Arc<AtomicBool>> {
    let endings: SigSet = [signal::SIGINT, signal::SIGTERM, signal::SIGHUP].into_iter().collect();
    (endings | STOP).thread_block()?;
    let flag = Arc::new(AtomicBool::new(false));
    let is_ready = flag.clone();
    spawn("signals", move || {
        endings.wait()?;
        if !is_ready.load(SeqCst) {
            std::process::exit(0);
        }
        Ok(signal::kill(Pid::this(), STOP)?)
    })?;
    Ok(flag)
}

/// A thread that stops the host if it fails.
fn spawn(
    name: &str,
    body: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<Result<()>>> {
    Ok(thread::Builder::new().name(name.into()).spawn(|| {
        body().inspect_err(|_| {
            let _ = signal::kill(Pid::this(), STOP);
        })
    })?)
}

/// Runs the threads that must be stopped in order, and stops them however `serve` ends.
struct Crew {
    common: Arc<Common>,
    bells: Vec<Arc<Bell>>,
    workers: Vec<JoinHandle<Result<()>>>,
    /// A sandbox's process ends with the keeper that made it, so they outlast the workers.
    keepers: Vec<JoinHandle<Result<()>>>,
    stop_keepers: Arc<AtomicBool>,
}

impl Crew {
    fn stop(self) -> Result<()> {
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
    fn start_keeper(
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
                let warm = warm_share(&common, index, worker);
                let pool = keeper.pool(chain.templates.clone(), warm, Service::capacity(chain)).map_err(|error| {
                    anyhow!("chain {}: {error}\nLower `pool.warm`, or raise this user's limits (`ulimit -n -u`).", chain.manifest.name)
                })?;
                Ok(Service::new(chain.clone(), index, worker, pool)?)
            });
            let _ = sender.send(services.collect::<Result<_>>()?);
            let failing: Vec<_> = common.chains.iter().map(|_| AtomicBool::new(false)).collect();
            keeper.run(&stop, |index, result| {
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

fn warm_share(common: &Common, index: usize, worker: usize) -> usize {
    let (chain, workers) = (&common.chains[index], common.counters.len());
    let warm = chain.manifest.pool.warm.min(chain.max_instances());
    if chain.is_shared() {
        return warm * usize::from(common.shared_owner(index) == worker);
    }
    warm / workers + usize::from(worker < warm % workers)
}

fn check_memory(chains: &[Arc<Chain>]) -> Result<()> {
    let needed = |chain: &Arc<Chain>| {
        let size = |template: &Template| match chain.isolation.is_micro_vm() {
            true => MICRO_VM_SIZE,
            false => template.snapshot_size(),
        };
        let snapshots: usize = chain.templates.iter().map(size).sum();
        (snapshots * chain.manifest.pool.warm.min(chain.max_instances())) as u64
    };
    let (needed, total) =
        (chains.iter().map(needed).sum::<u64>(), nix::sys::sysinfo::sysinfo()?.ram_total());
    ensure!(
        needed <= total / 2,
        "the warm pools would take {} MiB, over half of this machine's memory.\nLower `pool.warm`, or make init fill less memory.",
        needed >> 20
    );
    Ok(())
}

impl Host {
    pub fn serve(self) -> Result<()> {
        let is_ready = await_endings()?;
        // A core file of this process or of a Firecracker would hold keys.
        setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
        // Each sandbox takes two or three descriptors.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let cpus: Vec<_> =
            (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        let workers = self.workers.unwrap_or(thread::available_parallelism()?.get());
        // The first process sandbox claims low descriptors, so it has to come before the sockets.
        let _ = Template::probe(Isolation::Process);

        let bundles =
            self.bundles.iter().map(|path| Bundle::open(path)).collect::<Result<Vec<_>>>()?;
        let manifests: Vec<_> = bundles.iter().map(|bundle| &bundle.manifest).collect();
        let gateways = gateways::open(&self.mode, &manifests, workers)?;
        let seat = Seat::take(&self.runtime_folder).with_context(|| {
            format!(
                "cannot use {} (EDGECTL_HOME chooses another place)",
                self.runtime_folder.display()
            )
        })?;
        if seat.is_none() {
            eprintln!(
                "note: `edgectl status` and `logs` show another host that is running; give this one its own EDGECTL_HOME"
            );
        }

        let log = Arc::new(Log::default());
        let options = Options {
            isolation: self.isolation,
            sockets: matches!(self.mode, Mode::Sockets(_)),
            cache: self.cache,
            workers,
        };
        let chains = bundles
            .into_iter()
            .zip(self.secrets.into_iter().chain(std::iter::repeat(Secrets::new())));
        let chains = chains.map(|(bundle, secrets)| {
            Chain::load(bundle, &options, &secrets, |manifest, stage, text| {
                log.add(
                    Entry { level: "info", manifest, stage: Some(stage), client: None },
                    text,
                    &[],
                );
            })
        });
        let chains: Arc<[_]> = chains.map(|chain| chain.map(Arc::new)).collect::<Result<_>>()?;
        check_memory(&chains)?;
        crate::resolver::start(chains.clone(), log.clone())?;
        for &isolation in Isolation::VARIANTS.iter().filter(|isolation| isolation.is_micro_vm()) {
            if chains.iter().any(|chain| chain.isolation == isolation) {
                eprintln!("note: using {}", Tools::find(isolation)?.summary);
            }
        }
        let notes = Notes::start(log.clone(), chains.clone())?;
        let counters = (0..workers).map(|_| Counters::default()).collect();
        let common = Arc::new(Common {
            chains,
            counters,
            hasher: RandomState::new(),
            stop: AtomicBool::new(false),
        });

        let handoffs = Handoff::connect(workers)?;
        let bells = handoffs.iter().map(|handoff| handoff.bell.clone()).collect();
        let mut crew = Crew {
            common: common.clone(),
            bells,
            workers: Vec::new(),
            keepers: Vec::new(),
            stop_keepers: Arc::default(),
        };
        let cpu = |worker: usize| cpus[worker % cpus.len()];
        let served = (|| {
            let filling =
                (0..workers).map(|worker| crew.start_keeper(worker, cpu(worker), log.clone()));
            let filling = filling.collect::<Result<Vec<_>>>()?;
            for (index, ((gateway, handoff), services)) in
                gateways.into_iter().zip(handoffs).zip(filling).enumerate()
            {
                let mut worker = Worker::new(
                    index,
                    common.clone(),
                    gateway,
                    handoff,
                    services.recv()?,
                    notes.clone(),
                )?;
                let cpu = cpu(index);
                crew.workers.push(spawn("worker", move || worker.serve(cpu))?);
            }
            is_ready.store(true, SeqCst);
            let ready = ready_line(&self.mode, &common);
            if let Some(seat) = &seat {
                let (server, log) =
                    (seat.listen().context("cannot open the control socket")?, log.clone());
                thread::Builder::new()
                    .name("control".into())
                    .spawn(move || control::serve(&server, &self.mode, &common, &log))?;
            }
            thread::Builder::new().name("printer".into()).spawn(move || log.print_forever())?;
            let _ = writeln!(std::io::stdout(), "{ready}");
            Ok(SigSet::from(STOP).wait().map(drop)?)
        })();
        crew.stop().and(served)
    }
}

fn ready_line(mode: &Mode, common: &Common) -> String {
    let join = |items: Vec<String>| items.join(", ");
    let chains = common.chains.iter().map(|chain| {
        let manifest = &chain.manifest;
        let listen = join(manifest.listen.iter().map(ToString::to_string).collect());
        let addresses = join(mode.addresses(manifest).iter().map(ToString::to_string).collect());
        format!(
            "{}/{} on {listen} at {addresses} (isolation: {})",
            manifest.tenant, manifest.name, chain.isolation
        )
    });
    format!("ready: {}", chains.collect::<Vec<_>>().join("; "))
}
