//! A chain that is ready to serve: its bundle checked, its init run and its snapshots taken.

use crate::bundle::Bundle;
use crate::counters::Counters;
use crate::lines::Lines;
use crate::log::printable;
use crate::manifest::{Kind, Listen, Manifest, Secrets, Sharing};
use anyhow::{Context, Result, bail, ensure};
use pool::microvm::Guest;
use pool::{Crash, InitError, Isolation, Setup, Template};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{path::PathBuf, sync::Arc, time::Duration};
use switch::{Backend, Dropped, Flow};

/// How long a flow outlasts its traffic in an instance that never ends.
const FLOW_TIMEOUT_NS: u64 = 30_000_000_000;

pub struct Chain {
    pub digest: String,
    pub manifest: Manifest,
    pub isolation: Isolation,
    pub templates: Arc<[Template]>,
    pub backends: Vec<Arc<Backend>>,
    lines: Vec<Lines>,
    /// Instances on all workers.
    pub(crate) live: AtomicUsize,
    /// One for each worker.
    pub(crate) counters: Vec<Counters>,
}

pub struct Options {
    /// What `auto` stands for, if the operator chose.
    pub isolation: Option<Isolation>,
    /// Whether the host's sockets do the work of leading `udp` and `tcp` stages.
    pub sockets: bool,
    pub workers: usize,
    /// Where microVMs' snapshots are kept.
    pub cache: PathBuf,
}

pub fn auto_isolation() -> Isolation {
    static CHOICE: std::sync::OnceLock<Isolation> = std::sync::OnceLock::new();
    *CHOICE.get_or_init(|| {
        Template::probe(Isolation::Kvm).map_or(Isolation::Process, |_| Isolation::Kvm)
    })
}

pub fn check_fits_sockets(manifest: &Manifest) -> Result<()> {
    let name = &manifest.name;
    ensure!(
        !manifest.is_middlebox(),
        "chain {name} is a middlebox, so it needs two links.\nRun it with --interface NAME --uplink NAME."
    );
    let advice = "so it needs a network interface of its own.\nRun it with --interface NAME.";
    ensure!(!manifest.listen.contains(&Listen::Icmp), "chain {name} listens for icmp, {advice}");
    for stage in manifest.stages().skip_while(|stage| stage.socket.is_some()) {
        ensure!(
            stage.takes != Kind::Packet,
            "stage {} of chain {name} takes raw packets, {advice}",
            stage.name
        );
    }
    Ok(())
}

impl Chain {
    /// `log` gets the stage and the text of each line that init logs.
    pub fn load(
        bundle: Bundle,
        options: &Options,
        secrets: &Secrets,
        mut log: impl FnMut(&Manifest, &str, &[u8]),
    ) -> Result<Self> {
        let Bundle { digest, manifest, programs } = bundle;
        let isolation = manifest.isolation.or(options.isolation).unwrap_or_else(auto_isolation);
        let (mut templates, mut lines) = (Vec::new(), Vec::new());
        let mut to_skip =
            manifest.stages().take_while(|stage| options.sockets && stage.socket.is_some()).count();
        for (index, (group, program)) in manifest.groups.iter().zip(programs).enumerate() {
            let skip = to_skip.min(group.stages.len());
            to_skip -= skip;
            let setup = Setup {
                heap_size: group.memory,
                skip: skip as u32,
                settings: &group.settings(secrets),
                has_secret: group.stages.iter().any(|stage| !stage.secrets.is_empty()),
                cpu_limit: Duration::from_nanos(manifest.cpu_limit_ns),
            };
            let mut said = String::new();
            let log = |stage, text: &[u8]| {
                log(&manifest, stage_name(&manifest, index, stage), text);
                said = format!("\nIts last words: {}", printable(text));
            };
            let template = if isolation.is_micro_vm() {
                let program =
                    program.micro_vms.into_iter().find(|each| each.isolation == isolation);
                let program = program.with_context(|| {
                    format!("chain {}: its bundle has no image for {isolation}", manifest.name)
                })?;
                lines.push(program.lines);
                let guest =
                    Guest { isolation, image: &program.image, footprint: program.footprint };
                Template::of_micro_vm(&guest, &setup, &options.cache, log)
            } else {
                lines.push(program.lines);
                Template::new(isolation, &program.image, &setup, log)
            };
            let name = &manifest.name;
            templates.push(match template {
                Err(InitError::Crashed(crash)) => {
                    let stage = stage_name(&manifest, index, crash.stage);
                    let backtrace = lines[index].backtrace(&crash.frames);
                    let backtrace: String = backtrace.iter().map(|line| format!("\n    {}", printable(line.as_bytes()))).collect();
                    bail!("chain {name}: in its init, stage {stage} {}{backtrace}{said}", crash.fault)
                }
                Err(error @ (InitError::Sandbox(_) | InitError::Tools(_))) => {
                    bail!("chain {name}: isolation {isolation} does not work here: {error}\n`edgectl doctor` says what does.")
                }
                other => other.with_context(|| format!("chain {name}: group {}", group.name))?,
            });
        }
        let counters = (0..options.workers).map(|_| Counters::default()).collect();
        let backends = manifest.backends.iter().map(|(name, it)| {
            Arc::new(Backend::new(
                name.clone(),
                it.host.clone(),
                it.port,
                it.max_connections,
                it.connect_timeout_ns,
            ))
        });
        Ok(Self {
            backends: backends.collect(),
            digest,
            manifest,
            isolation,
            templates: templates.into(),
            lines,
            live: AtomicUsize::new(0),
            counters,
        })
    }

    pub fn backtrace(&self, group: usize, crash: &Crash) -> Vec<String> {
        self.lines[group].backtrace(&crash.frames)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.manifest.instance == Sharing::Shared
    }

    pub(crate) fn max_instances(&self) -> usize {
        if self.is_shared() { 1 } else { self.manifest.pool.max.min(self.manifest.max_clients) }
    }

    pub(crate) fn flow_timeout_ns(&self, flow: &Flow) -> u64 {
        let other = self.manifest.idle_timeout_ns.unwrap_or(FLOW_TIMEOUT_NS);
        if flow.is_lasting() { self.manifest.connection_timeout_ns } else { other }
    }

    pub(crate) fn has_streams(&self) -> bool {
        !self.backends.is_empty()
            || self.manifest.listen.iter().any(|listen| matches!(listen, Listen::Tcp { .. }))
    }

    /// How many groups, from the first, the host tells when a flow opens or closes. A middlebox's
    /// do not pass that on, because a packet from the uplink would get to the last of them first.
    pub(crate) fn entrances(&self) -> usize {
        let groups = &self.manifest.groups;
        let required = groups.iter().take_while(|group| group.is_required).count();
        if self.manifest.is_middlebox() { groups.len() } else { required + 1 }
    }

    /// Counts one more instance, unless that would pass a limit. `is_uninvited` if the uplink sent to an
    /// address that may well have no client: those leave a quarter for the rest.
    pub(crate) fn admit(&self, is_uninvited: bool) -> Result<(), Dropped> {
        // A shared instance has one key, so a second exists only while the first is finishing.
        let limit = if self.is_shared() { 2 } else { self.max_instances() };
        let limit = if is_uninvited { limit - limit / 4 } else { limit };
        match self.live.fetch_update(Relaxed, Relaxed, |live| (live < limit).then_some(live + 1)) {
            Ok(_) => Ok(()),
            Err(_) if self.manifest.max_clients <= self.manifest.pool.max => {
                Err(Dropped::MaxClients)
            }
            Err(_) => Err(Dropped::PoolMax),
        }
    }
}

/// `stage` is the guest's own word.
pub fn stage_name(manifest: &Manifest, group: usize, stage: u32) -> &str {
    let group = &manifest.groups[group];
    group.stages.get(stage as usize).map_or(&group.name, |stage| &stage.name)
}
