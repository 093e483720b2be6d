//! Runs a host as the daemon: `edged run`.
//!
//! The main thread opens the network, drops privileges, loads the chains and starts the workers. It
//! leaves the rest of the start to the `control` thread, and waits for `STOP_SIGNAL`, which comes
//! from the `signals` thread or from a thread that has failed. Then the main thread stops the
//! workers.
//!
//! A *managed* host starts with no chains, and gets them from its parent, such as the agent of
//! `edgectl serve`.

use super::Host;
use super::assembly::{Assembly, Network, start_chains};
use super::signals::{self, Started};
use crate::chain::{Chain, auto_isolation};
use crate::control::listeners::Listeners;
use crate::control::mode::Mode;
use crate::control::ports::Ports;
use crate::control::protocol::StartupInfo;
use crate::control::registry::ChainRegistry;
use crate::control::state::Control;
use crate::control::steering::Change;
use crate::control::threads::{STOP_SIGNAL, spawn_critical};
use crate::control::{background, http};
use crate::process::folder_lock::FolderLock;
use crate::process::privileges::{self, CAP_BPF, CAP_NET_BIND_SERVICE, CAP_SYS_NICE};
use crate::process::{settings, stderr};
use crate::telemetry::log::Format;
use anyhow::{Context, Result, ensure};
use nix::sys::signal::SigSet;
use pool::Isolation;
use pool::microvm::Tools;
use serde_json::json;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// How long a managed host waits for the runtime folder's lock, which a host that has just been
/// killed may still hold.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);

impl Host {
    /// Serves until SIGINT, SIGTERM or SIGHUP, or until a thread fails. By default there is a
    /// worker for each CPU. The control socket goes in `runtime_folder`.
    pub fn serve(
        mut self,
        mode: Mode,
        workers: Option<usize>,
        runtime_folder: PathBuf,
    ) -> Result<()> {
        let is_managed = self.is_managed();
        let started = Started::default();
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
        let lock_timeout = if is_managed { TAKEOVER_TIMEOUT } else { Duration::ZERO };
        let lock = FolderLock::take(&runtime_folder, lock_timeout)?;
        let taps = Arc::default();
        let mut ports = Ports::default();
        let gateways = ports.open_gateways(&mode, workers, &taps)?;

        let mut keeps_privileges = None;
        if is_managed {
            ensure!(lock.is_some(), "another host is running at {}", runtime_folder.display());
            keeps_privileges = reason_to_keep_privileges(&mode);
            if keeps_privileges.is_none() {
                privileges::keep_only(needed_capabilities(&mode, &ports))?;
            }
            signals::handle(started.clone(), None)?;
            exit_with_agent()?;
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

        let network = Network { listeners: Listeners::new(mode, ports), gateways, taps };
        let Assembly { control, mut threads, workers, chains, .. } =
            self.assemble(loader, bundles, network, &cpus)?;
        print_micro_vm_tools(&chains)?;

        // A closure, so that the threads are stopped whichever step fails.
        let start_and_wait = || -> Result<()> {
            let control_socket = match &lock {
                Some(lock) => Some(lock.listen().context("cannot open the control socket")?),
                None => None,
            };
            threads.start(workers)?;
            let startup = Startup {
                control: control.clone(),
                chains,
                changes: self.changes,
                control_socket,
                keeps_privileges,
                started,
            };
            // A command to a worker that has failed never returns. So another thread sends the
            // commands, and this one stays free to stop the host.
            spawn_critical("control", move || startup.finish())?;
            SigSet::from(STOP_SIGNAL).wait()?;
            Ok(())
        };
        let result = start_and_wait();
        let stopped = threads.stop();
        control.shared.access_logs.finish();
        if let Some(stores) = &control.loader.options.stores {
            stores.finish();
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
    control_socket: Option<UnixListener>,
    /// Why a managed host has kept all its capabilities, if it has.
    keeps_privileges: Option<&'static str>,
    started: Started,
}

impl Startup {
    /// Starts the chains and the other control threads, and then says on standard output that the
    /// host is ready: in JSON for a managed host's parent, and otherwise for a person.
    fn finish(self) -> Result<()> {
        let control = self.control;
        start_chains(&control, self.chains, self.changes)?;
        let _ = self.started.set(control.clone());

        let spawn = |name: &str, body: fn(&Control)| {
            let control = control.clone();
            thread::Builder::new().name(name.into()).spawn(move || body(&control))
        };
        spawn("printer", print_log_forever)?;
        spawn("resolver", background::resolve_forever)?;
        let ready_message = if control.is_managed {
            let auto = control.loader.options.isolation.unwrap_or_else(auto_isolation);
            spawn("reaper", background::reap_forever)?;
            let info = StartupInfo {
                auto,
                keeps_privileges: self.keeps_privileges,
                link_hazards: control.registry().listeners.ports.hazards.clone(),
            };
            json!(info).to_string()
        } else {
            ready_line(&control.registry())
        };
        if let Some(socket) = self.control_socket {
            http::serve(socket, Arc::new(move |request| control.handle(request)))?;
        }
        let _ = writeln!(std::io::stdout(), "{ready_message}");
        Ok(())
    }
}

fn print_log_forever(control: &Control) {
    let format = if control.is_managed { Format::Json } else { Format::Text };
    control.loader.log.print_forever(format);
}

/// Starts the `orphan` thread, which ends the process when standard input closes. The parent holds
/// the other end, and a host that has lost its parent must not keep the runtime folder's lock.
fn exit_with_agent() -> Result<()> {
    spawn_critical("orphan", || {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1)
    })?;
    Ok(())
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
