//! Runs a host as the daemon: `edged run`.
//!
//! The main thread opens the network, drops privileges, loads the chains and starts the workers. It
//! leaves the rest of the start to the `control` thread, and waits for `STOP_SIGNAL`, which comes
//! from the `signals` thread or from a thread that has failed. Then the main thread stops the
//! workers.
//!
//! A *managed* host starts with no chains, and gets them from its parent, such as the agent of
//! `edgectl serve`.

use super::assembly::{Assembly, Network, start_chains};
use super::signals::{self, Started};
use super::{Host, agent_link};
use crate::chain::{Chain, auto_isolation};
use crate::control::listeners::Listeners;
use crate::control::mode::Mode;
use crate::control::ports::Ports;
use crate::control::protocol::{StartupInfo, TakeOverReport};
use crate::control::registry::ChainRegistry;
use crate::control::state::Control;
use crate::control::steering::Change;
use crate::control::threads::{STOP_SIGNAL, spawn_critical};
use crate::control::{background, http};
use crate::process::folder_lock::{CONTROL_SOCKET, FolderLock};
use crate::process::privileges::{self, CAP_BPF, CAP_NET_BIND_SERVICE, CAP_SYS_NICE};
use crate::process::{settings, stderr};
use crate::reload::{self, Predecessor};
use crate::telemetry::log::Format;
use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::SigSet;
use pool::Isolation;
use pool::microvm::Tools;
use std::io::Write;
use std::mem::take;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

/// How long a managed host waits for the runtime folder's lock, which a host that has just been
/// killed may still hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

impl Host {
    /// Serves until SIGINT, SIGTERM or SIGHUP, or until a thread fails. By default there is a
    /// worker for each CPU. The control socket goes in `runtime_folder`.
    pub fn serve(self, mode: Mode, workers: Option<usize>, runtime_folder: PathBuf) -> Result<()> {
        let (takes_over, started) = (self.takes_over, Started::default());
        match self.start_and_serve(mode, workers, runtime_folder, started.clone()) {
            Err(error) if takes_over && started.get().is_none() => {
                agent_link::fail_to_take_over(&error)
            }
            result => result,
        }
    }

    fn start_and_serve(
        mut self,
        mode: Mode,
        workers: Option<usize>,
        runtime_folder: PathBuf,
        started: Started,
    ) -> Result<()> {
        let is_managed = self.is_managed();
        // A managed host drops its Linux capabilities, and each thread has its own. So that host
        // starts no thread until it has dropped them. Any other host handles signals from the
        // start.
        if !is_managed {
            signals::handle(started.clone(), Some(self.stop_timeout))?;
        }
        let cpus = settings::prepare()?;
        let workers = workers.unwrap_or(thread::available_parallelism()?.get());
        let loader = self.make_loader(&mode, workers);
        let bundles = self.open_bundles(&loader, &mode)?;
        let taps = Arc::default();
        let (predecessor, lock, (listeners, gateways)) = if self.takes_over {
            let (mut predecessor, lock) = Predecessor::connect(&runtime_folder)?;
            let network = predecessor.open_network(mode, workers, &taps)?;
            (Some(predecessor), Some(lock), network)
        } else {
            let lock_timeout = if is_managed { LOCK_TIMEOUT } else { Duration::ZERO };
            let lock = FolderLock::take(&runtime_folder, lock_timeout)?;
            let mut ports = Ports::default();
            let gateways = ports.open_gateways(&mode, workers, &taps)?;
            (None, lock, (Listeners::new(mode, ports), gateways))
        };
        let lock = lock.map(Arc::new);
        let Listeners { mode, ports, .. } = &listeners;

        let (mut keeps_privileges, mut agents_lines) = (None, None);
        if is_managed {
            ensure!(lock.is_some(), "another host is running at {}", runtime_folder.display());
            keeps_privileges = reason_to_keep_privileges(mode);
            if keeps_privileges.is_none() {
                privileges::keep_only(needed_capabilities(mode, ports))?;
            }
            signals::handle(started.clone(), None)?;
            agents_lines = Some(agent_link::watch_input()?);
        } else {
            for hazard in &ports.hazards {
                stderr::print(&format!(
                    "note: {}: {}. {}",
                    hazard.link, hazard.problem, hazard.fix
                ));
            }
            if lock.is_none() {
                stderr::print(
                    "note: `edgectl status` and `logs` show another host that is running; give this one its own EDGECTL_HOME",
                );
            }
        }

        let network = Network { listeners, gateways, taps };
        let Assembly { control, mut threads, workers, chains, .. } =
            self.assemble(loader, bundles, network, &cpus)?;
        print_micro_vm_tools(&chains)?;

        // A closure, so that the threads are stopped whichever step fails.
        let start_and_wait = || -> Result<()> {
            threads.start(workers)?;
            let startup = Startup {
                control: control.clone(),
                chains,
                changes: self.changes,
                lock: lock.clone(),
                predecessor: predecessor.zip(agents_lines),
                keeps_privileges,
                started: started.clone(),
            };
            // A command to a worker that has failed never returns. So another thread sends the
            // commands, and this one stays free to stop the host.
            spawn_critical("control", move || startup.finish())?;
            SigSet::from(STOP_SIGNAL).wait()?;
            Ok(())
        };
        let result = start_and_wait();
        if self.takes_over && started.get().is_none() {
            return result.and(Err(anyhow!("one of its threads has failed")));
        }
        let stopped = threads.stop();
        control.shared.access_logs.finish();
        if let Some(stores) = &control.loader.options.stores {
            stores.finish();
        }
        if let Some(lock) = lock {
            lock.stop_listening(CONTROL_SOCKET);
            lock.stop_listening(reload::SOCKET);
        }
        stopped.and(result)
    }
}

/// The last steps of a host's start, which need the workers to be running.
struct Startup {
    control: Arc<Control>,
    chains: Vec<Chain>,
    changes: Vec<Change>,
    /// `None` if another host has the runtime folder.
    lock: Option<Arc<FolderLock>>,
    /// In a reload: the old daemon, and the lines from this one's parent.
    predecessor: Option<(Predecessor, Receiver<String>)>,
    /// Why a managed host has kept all its capabilities, if it has.
    keeps_privileges: Option<&'static str>,
    started: Started,
}

impl Startup {
    /// Starts the chains and the other control threads, and then says on standard output that the
    /// host is ready: in JSON for a managed host's parent, and otherwise for a person.
    fn finish(mut self) -> Result<()> {
        let taken_over = match self.predecessor.take() {
            Some((mut predecessor, lines)) => {
                Some((self.take_over(&mut predecessor, &lines), predecessor))
            }
            None => {
                let (chains, changes) = (take(&mut self.chains), take(&mut self.changes));
                start_chains(&self.control, chains, changes)?;
                None
            }
        };
        let control = &self.control;
        let _ = self.started.set(control.clone());

        let spawn = |name: &str, body: fn(&Control)| {
            let control = control.clone();
            thread::Builder::new().name(name.into()).spawn(move || body(&control))
        };
        spawn("printer", print_log_forever)?;
        spawn("resolver", background::resolve_forever)?;
        if control.is_managed {
            spawn("reaper", background::reap_forever)?;
            crate::control::moves::take_moves(control);
        }
        if let Some(lock) = &self.lock {
            self.listen(lock).context("cannot open the control socket")?;
        }
        match taken_over {
            Some((report, predecessor)) => {
                predecessor.start_acquiring(control)?;
                agent_link::report(&report);
            }
            None if control.is_managed => agent_link::report(&self.info()),
            None => drop(writeln!(std::io::stdout(), "{}", ready_line(&control.registry()))),
        }
        Ok(())
    }

    /// Serves the control socket, and for a managed host the one on which a successor calls.
    fn listen(&self, lock: &Arc<FolderLock>) -> Result<()> {
        if self.control.is_managed {
            let (control, listener, lock) =
                (self.control.clone(), lock.listen(reload::SOCKET)?, lock.clone());
            spawn_critical("reload", move || reload::serve_successors(&control, &listener, &lock))?;
        }
        let control = self.control.clone();
        Ok(http::serve(
            lock.listen(CONTROL_SOCKET)?,
            Arc::new(move |request| control.handle(request)),
        )?)
    }

    fn info(&self) -> StartupInfo {
        StartupInfo {
            auto: self.control.loader.options.isolation.unwrap_or_else(auto_isolation),
            keeps_privileges: self.keeps_privileges,
            link_hazards: self.control.registry().listeners.ports.hazards.clone(),
        }
    }

    /// Replaces the old daemon once the parent says `go`, or else ends the process.
    fn take_over(&self, predecessor: &mut Predecessor, lines: &Receiver<String>) -> TakeOverReport {
        let control = &self.control;
        let committed = predecessor.prepare(control).and_then(|()| {
            agent_link::report(&self.info());
            ensure!(lines.recv()? == "go", "the agent has called the reload off");
            predecessor.take_over(control)
        });
        committed.unwrap_or_else(|error| agent_link::fail_to_take_over(&error))
    }
}

fn print_log_forever(control: &Control) {
    let format = if control.is_managed { Format::Json } else { Format::Text };
    control.loader.log.print_forever(format);
}

/// Why the host needs all of its capabilities even once its network interfaces are open, if it
/// does.
fn reason_to_keep_privileges(mode: &Mode) -> Option<&'static str> {
    if nix::unistd::geteuid().is_root() && Tools::find(Isolation::Firecracker).is_ok() {
        Some("Firecracker is installed, and root's microVMs and their jailer need them")
    } else if mode.interface().is_some_and(|interface| interface.starts_with("vale")) {
        Some("a plugin in a VALE switch needs them")
    } else {
        None
    }
}

/// The capabilities that a managed host keeps when it drops the rest: to raise a thread's priority,
/// and to listen for a chain that comes later, on a low port or through the XDP filter.
fn needed_capabilities(mode: &Mode, ports: &Ports) -> u64 {
    match mode {
        Mode::Sockets(_) => CAP_SYS_NICE | CAP_NET_BIND_SERVICE,
        Mode::Packets { .. } if ports.filter.is_some() => CAP_SYS_NICE | CAP_BPF,
        Mode::Packets { .. } => CAP_SYS_NICE,
    }
}

/// Says which programs run the microVMs, for each kind that a chain uses.
fn print_micro_vm_tools(chains: &[Chain]) -> Result<()> {
    for isolation in Isolation::micro_vms() {
        if chains.iter().any(|chain| chain.isolation == isolation) {
            // A tenant's own unikernel needs only Firecracker.
            let tools = Tools::find(isolation).or_else(|_| Tools::find(Isolation::Firecracker))?;
            stderr::print(&format!("note: using {}", tools.summary));
        }
    }
    Ok(())
}

/// For example, `ready: default/echo on udp/7000 at 127.0.0.1 (isolation: kvm)`.
fn ready_line(registry: &ChainRegistry) -> String {
    let Listeners { mode, ports, .. } = &registry.listeners;
    let mut clauses = Vec::new();
    for chain in registry.newest() {
        let manifest = &chain.manifest;
        let role = if manifest.is_middlebox() {
            "as a middlebox".into()
        } else if manifest.is_internal() {
            format!("at chain://{}", manifest.name)
        } else {
            format!(
                "on {} at {}",
                with_commas(&manifest.listen),
                with_commas(mode.addresses(manifest))
            )
        };
        let isolation = chain.isolation;
        clauses
            .push(format!("{}/{} {role} (isolation: {isolation})", manifest.tenant, manifest.name));
    }
    if !ports.names.is_empty() {
        clauses.push(format!("through {}", ports.names.join(" and ")));
    }
    format!("ready: {}", clauses.join("; "))
}

fn with_commas(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
