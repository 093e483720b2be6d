//! Starts a host, serves until told to stop, and cleans up.

pub use crate::control::mode::Mode;

use crate::bundle::Bundle;
use crate::bundle::manifest::Secrets;
use crate::chain::{Chain, Options, auto_isolation};
use crate::control::claims;
use crate::control::http;
use crate::control::listeners::Listeners;
use crate::control::loader::Loader;
use crate::control::registry::ChainRegistry;
use crate::control::requests::Control;
use crate::control::status;
use crate::control::steering::Change;
use crate::control::threads::{STOP, WorkerThreads, spawn};
use crate::datapath::worker::{Common, Offline, Room, Worker};
use crate::process::folder_lock::FolderLock;
use crate::process::privileges;
use crate::process::settings;
use crate::process::stderr;
use crate::telemetry::counters::Counters;
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::tenant::{Quotas, Tenants};
use anyhow::{Context, Result, ensure};
use nix::sys::signal::{self, SigSet};
use nix::unistd::Pid;
use pool::Isolation;
use pool::microvm::Tools;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use strum::VariantArray;
use switch::port::Port;
use switch::tap::Taps;
use switch::{Gateway, PacketGateway};

/// How long a host that takes over from one that was killed waits for that to be gone.
const TAKEOVER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Host {
    /// With none, chains come and go through the control socket.
    pub bundles: Vec<PathBuf>,
    /// For each bundle.
    pub secrets: Vec<Secrets>,
    /// The operator's bundles, which go around every chain.
    pub before: Option<PathBuf>,
    pub after: Option<PathBuf>,
    /// The plugin, its maps and the subscribers to start with.
    pub changes: Vec<Change>,
    pub quotas: Quotas,
    pub isolation: Option<Isolation>,
    pub cache: PathBuf,
    pub ledgers: Option<PathBuf>,
}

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

/// A host whose workers have not started, and the chains that it is to start with.
struct Assembly {
    control: Arc<Control>,
    threads: WorkerThreads,
    workers: Vec<Worker>,
    log_queue: LogQueue,
    chains: Vec<Chain>,
}

/// Puts the chains and the changes in force together, before any traffic.
fn begin(control: &Control, chains: Vec<Chain>, changes: Vec<Change>) -> Result<()> {
    let (loader, mut registry) = (&control.loader, control.registry());
    let add = |chain: Chain| {
        let chain = Arc::new(chain);
        registry.add(chain.clone(), loader.warm(&chain, &control.handles)?, &loader.tenants().all)
    };
    let slots = chains.into_iter().map(add).collect::<Result<Vec<_>>>()?;
    if registry.steer(changes, true)? {
        stderr::say(
            "note: the plugin also runs in the kernel, as the VALE switch's lookup function",
        );
    }
    registry.switch(&slots)?;
    if control.is_managed { Ok(()) } else { registry.open() }
}

impl Host {
    fn loader(&mut self, sockets: bool, workers: usize) -> Loader {
        Loader {
            options: Options {
                isolation: self.isolation,
                sockets,
                cache: self.cache.clone(),
                ledgers: self.ledgers.clone(),
                workers,
            },
            around: [self.before.take(), self.after.take()],
            tenants: Tenants::new(std::mem::take(&mut self.quotas)).into(),
            log: Arc::default(),
        }
    }

    fn open_bundles(&self, loader: &Loader, mode: &Mode) -> Result<Vec<Bundle>> {
        let bundles =
            self.bundles.iter().map(|path| loader.open(path)).collect::<Result<Vec<_>>>()?;
        let numbered: Vec<_> = (0..).zip(bundles.iter().map(|bundle| &bundle.manifest)).collect();
        claims::gather(mode, &[], &numbered, false)?;
        Ok(bundles)
    }

    /// Runs the chains' inits. There is one of `own` for each worker.
    fn assemble(
        &self,
        loader: Loader,
        bundles: Vec<Bundle>,
        (listeners, own, taps): (Listeners, Vec<Box<dyn Gateway>>, Arc<Taps>),
        cpus: &[usize],
    ) -> Result<Assembly> {
        let (none, is_managed) = (Secrets::new(), bundles.is_empty());
        let load = |(bundle, number): (Bundle, u32)| {
            loader.load(bundle, self.secrets.get(number as usize).unwrap_or(&none), number)
        };
        let chains = bundles.into_iter().zip(0..).map(load).collect::<Result<Vec<_>>>()?;
        loader.check_memory(chains.iter())?;
        let common = Arc::new(Common {
            room: if is_managed { Room::for_any() } else { Room::for_only(&chains) },
            memory: loader.tenants().memory.clone(),
            counters: own.iter().map(|_| Counters::default()).collect(),
            heartbeats: own.iter().map(|_| Default::default()).collect(),
            hasher: Default::default(),
            flow_statistics: Arc::default(),
            taps,
            stop: AtomicBool::new(false),
        });
        let log_queue = LogQueue::start(loader.log.clone(), common.flow_statistics.clone())?;
        let (threads, workers) = WorkerThreads::new(common.clone(), own, cpus, &log_queue)?;
        let mut registry =
            ChainRegistry::new(common.clone(), listeners, &threads.handles, log_queue.clone());
        registry.is_discreet = is_managed;
        let (handles, registry, (retired, capture)) =
            (threads.handles.clone(), registry.into(), Default::default());
        let control =
            Arc::new(Control { common, loader, handles, registry, is_managed, retired, capture });
        Ok(Assembly { control, threads, workers, log_queue, chains })
    }

    /// `runtime_folder` is where the control socket goes.
    pub fn serve(
        mut self,
        mode: Mode,
        workers: Option<usize>,
        runtime_folder: PathBuf,
    ) -> Result<()> {
        let is_managed = self.bundles.is_empty();
        // Capabilities are each thread's own, so a host that gives them up starts none before that.
        let early = (!is_managed).then(await_endings).transpose()?;
        let cpus = settings::prepare()?;
        let workers = workers.unwrap_or(thread::available_parallelism()?.get());
        let loader = self.loader(matches!(mode, Mode::Sockets(_)), workers);
        let bundles = self.open_bundles(&loader, &mode)?;
        let lock = FolderLock::take(&runtime_folder, TAKEOVER * is_managed.into())?;
        let (mut listeners, taps) = (Listeners::new(mode), Arc::default());
        let own = listeners.open(workers, &taps)?;
        let link_hazards = listeners.hazards.clone();
        for hazard in link_hazards.iter().filter(|_| !is_managed) {
            stderr::say(&format!("note: {}: {}. {}", hazard.link, hazard.problem, hazard.fix));
        }
        let mut kept = None;
        if is_managed {
            ensure!(lock.is_some(), "another host is running at {}", runtime_folder.display());
            kept = privileges::give_up(&listeners)?;
        } else if lock.is_none() {
            stderr::say(
                "note: `edgectl status` and `logs` show another host that is running; give this one its own EDGECTL_HOME",
            );
        }
        // A thread that started before this would not block the signals, and one would kill the daemon.
        let is_ready = early.map_or_else(await_endings, Ok)?;
        if is_managed {
            // Its agent holds the other end, and a host that nobody steers must not keep the lock.
            spawn("orphan", || {
                let _ = std::io::stdin().read(&mut [0]);
                std::process::exit(1)
            })?;
        }

        let Assembly { control, mut threads, workers, chains, .. } =
            self.assemble(loader, bundles, (listeners, own, taps), &cpus)?;
        for &isolation in Isolation::VARIANTS.iter().filter(|isolation| isolation.is_micro_vm()) {
            if chains.iter().any(|chain| chain.isolation == isolation) {
                stderr::say(&format!("note: using {}", Tools::find(isolation)?.summary));
            }
        }
        let served = (|| {
            let listener = lock
                .as_ref()
                .map(FolderLock::listen)
                .transpose()
                .context("cannot open the control socket")?;
            threads.start(workers)?;
            // This thread stays free to stop the host, should a worker fail while it has an order.
            let own = control.clone();
            spawn("control", move || {
                begin(&own, chains, self.changes)?;
                is_ready.store(true, SeqCst);
                let aside = |name: &str, work: fn(&Control)| {
                    let own = own.clone();
                    thread::Builder::new().name(name.into()).spawn(move || work(&own))
                };
                aside("printer", |it| it.loader.log.print_forever(it.is_managed))?;
                aside("resolver", Control::resolve_forever)?;
                let ready = match is_managed {
                    true => {
                        let auto = own.loader.options.isolation.unwrap_or_else(auto_isolation);
                        json!({"auto": auto, "keeps_privileges": kept, "link_hazards": link_hazards}).to_string()
                    }
                    false => ready_line(&own.registry()),
                };
                if is_managed {
                    aside("reaper", Control::reap_forever)?;
                }
                if let Some(listener) = listener {
                    http::serve(listener, Arc::new(move |request| own.handle(request)))?;
                }
                let _ = writeln!(std::io::stdout(), "{ready}");
                Ok(())
            })?;
            Ok(SigSet::from(STOP).wait().map(drop)?)
        })();
        threads.stop().and(served)
    }

    /// A worker for each pair of ports, the clients' and the uplink. Nothing reaches a network, and
    /// microVMs give way to `auto`'s isolation.
    fn assemble_on(&mut self, ports: Vec<[Box<dyn Port>; 2]>) -> Result<Assembly> {
        let (cpus, loader) = (settings::prepare()?, self.loader(false, ports.len()));
        let mode = Mode::Packets {
            interface: String::new(),
            uplink: Some(String::new()),
            xdp_filter: Vec::new(),
        };
        let mut bundles = self.open_bundles(&loader, &mode)?;
        for Bundle { manifest, .. } in &mut bundles {
            manifest.backends.clear();
            manifest.isolation.take_if(|isolation| isolation.is_micro_vm());
        }
        let has_uplink = bundles.iter().any(|bundle| bundle.manifest.is_middlebox());
        let gateway = |[clients, uplink]: [_; 2]| {
            Box::new(PacketGateway::new(clients, has_uplink.then_some(uplink), [])) as _
        };
        let own = ports.into_iter().map(gateway).collect();
        self.assemble(loader, bundles, (Listeners::new(mode), own, Arc::default()), &cpus)
    }

    /// Has workers serve these ports by themselves for as long as `meanwhile` runs.
    pub fn serve_on<T>(
        mut self,
        ports: Vec<[Box<dyn Port>; 2]>,
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Assembly { control, mut threads, workers, chains, .. } = self.assemble_on(ports)?;
        let begun = threads.start(workers).and_then(|()| begin(&control, chains, self.changes));
        let outcome = begun.and_then(|()| meanwhile());
        threads.stop().and(outcome)
    }

    /// Lends `drive` one worker on these ports, and returns a report of what it did.
    pub fn offline(
        mut self,
        ports: [Box<dyn Port>; 2],
        drive: impl FnOnce(&mut Offline) -> Result<()>,
    ) -> Result<Value> {
        let Assembly { control, threads, mut workers, log_queue, chains } =
            self.assemble_on(vec![ports])?;
        let prepare = || begin(&control, chains, self.changes);
        let driven = Offline::new(workers.remove(0), threads.handles[0].cpu, prepare)
            .and_then(|mut it| drive(&mut it));
        threads.stop().and(driven)?;
        log_queue.write_out();
        let status: Value = serde_json::from_str(&status::status(&control, None)?)?;
        let registry = control.registry();
        let logs = control.loader.log.after(0);
        Ok(
            json!({"drops": status["drops"], "chains": status["chains"], "flows": registry.common.flow_statistics.list(registry.newest()), "logs": logs}),
        )
    }
}

fn ready_line(registry: &ChainRegistry) -> String {
    let Listeners { mode, ports, .. } = &registry.listeners;
    let join = |items: Vec<String>| items.join(", ");
    let chains = registry.newest().map(|chain| {
        let manifest = &chain.manifest;
        let listen = join(manifest.listen.iter().map(ToString::to_string).collect());
        let addresses = join(mode.addresses(manifest).iter().map(ToString::to_string).collect());
        let place = if manifest.is_middlebox() {
            "as a middlebox".into()
        } else {
            format!("on {listen} at {addresses}")
        };
        format!("{}/{} {place} (isolation: {})", manifest.tenant, manifest.name, chain.isolation)
    });
    let ports = (!ports.is_empty()).then(|| format!("through {}", ports.join(" and ")));
    format!("ready: {}", chains.chain(ports).collect::<Vec<_>>().join("; "))
}
