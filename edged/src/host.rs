//! Starts a host, serves until told to stop, and cleans up.

pub use crate::gateways::Mode;

use crate::bundle::Bundle;
use crate::chain::{Chain, Options};
use crate::control::{Control, Seat};
use crate::counters::Counters;
use crate::crew::{Crew, STOP, spawn};
use crate::gateways;
use crate::log::{Entry, Log, Notes};
use crate::manifest::Secrets;
use crate::steering::{Change, Editor, Steering};
use crate::tenant::{Quotas, Tenants};
use crate::worker::{Common, Offline, Worker};
use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigSet};
use nix::unistd::Pid;
use pool::microvm::Tools;
use pool::{Isolation, Template};
use serde_json::Value;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use strum::VariantArray;
use switch::PacketGateway;
use switch::port::Port;
use switch::tap::Taps;

#[derive(Default)]
pub struct Host {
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

fn check_memory(chains: &[Arc<Chain>], limit: usize) -> Result<()> {
    let needed: usize = chains.iter().map(|chain| chain.spare_size * chain.warm()).sum();
    ensure!(
        needed <= limit - limit / 4,
        "the warm pools would take {} MiB, over three quarters of the {} MiB of memory that this host may use.\nLower `pool.warm`, or make init fill less memory.",
        needed >> 20,
        limit >> 20
    );
    Ok(())
}

/// Sets the process up, and returns the processors that it may use.
fn prepare() -> Result<Vec<usize>> {
    // A core file of this process or of a Firecracker would hold keys.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // Each sandbox takes two or three descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    // The first process sandbox claims low descriptors, so it has to come before the sockets.
    let _ = Template::probe(Isolation::Process);
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect())
}

impl Host {
    fn open_bundles(&self) -> Result<Vec<Bundle>> {
        let open = |path: &PathBuf| {
            let mut bundle = Bundle::open(path)?;
            for (required, at_start) in [(&self.before, true), (&self.after, false)] {
                required
                    .iter()
                    .try_for_each(|path| bundle.require(Bundle::open(path)?, at_start))?;
            }
            Ok(bundle)
        };
        self.bundles.iter().map(open).collect()
    }

    /// Runs the chains' inits.
    fn load(
        self,
        bundles: Vec<Bundle>,
        sockets: bool,
        workers: usize,
        log: &Log,
        taps: Arc<Taps>,
    ) -> Result<(Arc<Common>, Editor)> {
        let manifests: Vec<_> = bundles.iter().map(|bundle| &bundle.manifest).collect();
        let editor = Editor::new(&manifests)?.apply(self.changes, &manifests)?;
        let options = Options { isolation: self.isolation, sockets, cache: self.cache, workers };
        let chains = bundles
            .into_iter()
            .zip(self.secrets.into_iter().chain(std::iter::repeat(Secrets::new())));
        let mut tenants = Tenants::new(self.quotas);
        let chains = chains.map(|(bundle, secrets)| {
            Chain::load(bundle, &options, &secrets, &mut tenants, |manifest, stage, text| {
                log.add(
                    Entry { level: "info", manifest, stage: Some(stage), client: None },
                    text,
                    &[],
                );
            })
        });
        let chains: Arc<[_]> = chains.map(|chain| chain.map(Arc::new)).collect::<Result<_>>()?;
        check_memory(&chains, tenants.memory.limit)?;
        let common = Common {
            chains,
            tenants,
            counters: (0..workers).map(|_| Counters::default()).collect(),
            hasher: Default::default(),
            steering: Steering::new(editor.policy.clone()),
            tallies: Arc::default(),
            taps,
            stop: AtomicBool::new(false),
        };
        Ok((Arc::new(common), editor))
    }

    /// `runtime_folder` is where the control socket goes.
    pub fn serve(self, mode: Mode, workers: Option<usize>, runtime_folder: PathBuf) -> Result<()> {
        let is_ready = await_endings()?;
        let cpus = prepare()?;
        let workers = workers.unwrap_or(thread::available_parallelism()?.get());
        let (bundles, taps) = (self.open_bundles()?, Arc::default());
        let manifests: Vec<_> = bundles.iter().map(|bundle| &bundle.manifest).collect();
        let (gateways, ports) = gateways::open(&mode, &manifests, workers, &taps)?;
        let seat = Seat::take(&runtime_folder).with_context(|| {
            format!("cannot use {} (EDGECTL_HOME chooses another place)", runtime_folder.display())
        })?;
        if seat.is_none() {
            eprintln!(
                "note: `edgectl status` and `logs` show another host that is running; give this one its own EDGECTL_HOME"
            );
        }

        let log = Arc::new(Log::default());
        let (common, editor) =
            self.load(bundles, matches!(mode, Mode::Sockets(_)), workers, &log, taps)?;
        if editor.start_in_vale(&mode)? {
            eprintln!(
                "note: the plugin also runs in the kernel, as the VALE switch's lookup function"
            );
        }
        crate::resolver::start(common.chains.clone(), log.clone())?;
        for &isolation in Isolation::VARIANTS.iter().filter(|isolation| isolation.is_micro_vm()) {
            if common.chains.iter().any(|chain| chain.isolation == isolation) {
                eprintln!("note: using {}", Tools::find(isolation)?.summary);
            }
        }
        let notes = Notes::start(log.clone(), common.tallies.clone(), common.chains.clone())?;
        let (mut crew, handoffs) = Crew::new(common.clone())?;
        let cpu = |worker: usize| cpus[worker % cpus.len()];
        let served = (|| {
            let filling =
                (0..workers).map(|worker| crew.start_keeper(worker, cpu(worker), log.clone()));
            let filling = filling.collect::<Result<Vec<_>>>()?;
            for (index, ((gateway, handoff), services)) in
                gateways.into_iter().zip(handoffs).zip(filling).enumerate()
            {
                let worker = Worker::new(
                    index,
                    common.clone(),
                    gateway,
                    handoff,
                    services.recv()?,
                    notes.clone(),
                )?;
                crew.start_worker(worker, cpu(index))?;
            }
            is_ready.store(true, SeqCst);
            let ready = ready_line(&mode, &ports, &common);
            if let Some(seat) = &seat {
                let server = seat.listen().context("cannot open the control socket")?;
                let control = Control {
                    mode,
                    ports,
                    common,
                    log: log.clone(),
                    editor,
                    bells: crew.bells.clone(),
                    capture: None,
                };
                thread::Builder::new()
                    .name("control".into())
                    .spawn(move || control.serve(&server))?;
            }
            thread::Builder::new().name("printer".into()).spawn(move || log.print_forever())?;
            let _ = writeln!(std::io::stdout(), "{ready}");
            Ok(SigSet::from(STOP).wait().map(drop)?)
        })();
        crew.stop().and(served)
    }

    /// Lends `drive` one worker on these ports, the clients' and the uplink, and returns a report of
    /// what it did. Nothing reaches a network, and microVMs give way to `auto`'s isolation.
    pub fn offline(
        self,
        ports: [Box<dyn Port>; 2],
        drive: impl FnOnce(&mut Offline) -> Result<()>,
    ) -> Result<Value> {
        let cpu = prepare()?[0];
        let mut bundles = self.open_bundles()?;
        for Bundle { manifest, .. } in &mut bundles {
            manifest.backends.clear();
            manifest.isolation.take_if(|isolation| isolation.is_micro_vm());
        }
        let manifests: Vec<_> = bundles.iter().map(|bundle| &bundle.manifest).collect();
        let [clients, uplink] = ports;
        let uplink = manifests.iter().any(|manifest| manifest.is_middlebox()).then_some(uplink);
        let mode = Mode::Packets {
            interface: String::new(),
            uplink: Some(String::new()),
            xdp_filter: Vec::new(),
        };
        let gateway =
            Box::new(PacketGateway::new(clients, uplink, gateways::claims(&mode, &manifests)?));
        let log = Arc::new(Log::default());
        let (common, _editor) = self.load(bundles, false, 1, &log, Arc::default())?;
        let notes = Notes::start(log.clone(), common.tallies.clone(), common.chains.clone())?;
        let (mut crew, mut handoffs) = Crew::new(common.clone())?;
        let driven = (|| {
            let services = crew.start_keeper(0, cpu, log.clone())?.recv()?;
            let worker = Worker::new(
                0,
                common.clone(),
                gateway,
                handoffs.remove(0),
                services,
                notes.clone(),
            )?;
            drive(&mut Offline::new(worker, cpu)?)
        })();
        crew.stop().and(driven)?;
        notes.write_out();
        Ok(crate::status::report(&mode, &common, &log))
    }
}

fn ready_line(mode: &Mode, ports: &[String], common: &Common) -> String {
    let join = |items: Vec<String>| items.join(", ");
    let chains = common.chains.iter().map(|chain| {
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
