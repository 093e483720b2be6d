//! Makes a chain of a bundle: chooses its isolation, runs each group's init and opens its ledger.

use super::{Chain, stage_name};
use crate::bundle::Bundle;
use crate::bundle::lines::Lines;
use crate::bundle::manifest::{Group, Kind, Listen, Manifest, Secrets};
use crate::ledger::Ledger;
use crate::telemetry::counters::Counters;
use crate::telemetry::log::printable;
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, bail, ensure};
use pool::microvm::Guest;
use pool::{Fault, InitError, Isolation, Setup, Template};
use std::sync::atomic::AtomicUsize;
use std::{path::PathBuf, sync::Arc, time::Duration};
use switch::Backend;

pub struct Options {
    /// What `auto` stands for, if the operator chose.
    pub isolation: Option<Isolation>,
    /// Whether the host's sockets do the work of leading `udp` and `tcp` stages.
    pub sockets: bool,
    pub workers: usize,
    /// Where microVMs' snapshots are kept.
    pub cache: PathBuf,
    /// Where ledgers are kept. Without it, `caplets` admits nothing.
    pub ledgers: Option<PathBuf>,
}

pub(crate) fn auto_isolation() -> Isolation {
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
        number: u32,
        tenant: Arc<Tenant>,
        mut log: impl FnMut(&Manifest, &str, &[u8]),
    ) -> Result<Self> {
        let Bundle { digest, manifest, programs } = bundle;
        let isolation = manifest.isolation.or(options.isolation).unwrap_or_else(auto_isolation);
        // A microVM's image is in its snapshot, which is a file.
        let code_size: usize =
            programs.iter().filter(|_| !isolation.is_micro_vm()).map(|it| it.image_size).sum();
        let (mut templates, mut lines) = (Vec::new(), Vec::new());
        let mut to_skip =
            manifest.stages().take_while(|stage| options.sockets && stage.socket.is_some()).count();
        for (index, (group, program)) in manifest.groups.iter().zip(programs).enumerate() {
            let skip = to_skip.min(group.stages.len());
            to_skip -= skip;
            let setup = Setup {
                heap_size: group.memory,
                skip: skip as u32,
                settings: group.settings(secrets),
                has_secret: group.stages.iter().any(|stage| !stage.secrets.is_empty()),
                cpu_limit: Duration::from_nanos(manifest.cpu_limit_ns),
            };
            let mut said = None;
            let log = |stage, text: &[u8]| {
                log(&manifest, stage_name(&manifest, index, stage), text);
                said = Some(printable(text));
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
                    let fault = crash.fault;
                    match said {
                        // `fwp_fail` logs its cause, and then aborts.
                        Some(said) if fault == Fault::Instruction => bail!("chain {name}: in its init, stage {stage} stopped after saying: {said}{backtrace}"),
                        Some(said) => bail!("chain {name}: in its init, stage {stage} {fault}{backtrace}\nIts last words: {said}"),
                        None => bail!("chain {name}: in its init, stage {stage} {fault}{backtrace}"),
                    }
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
        let is_guard = |group: &Group| matches!(&group.stages[..], [it] if it.built_in && it.name == "caplets");
        let guard = manifest.groups.iter().position(is_guard).zip(options.ledgers.as_ref());
        let ledger = guard.map(|(group, folder)| {
            Ledger::open(folder, &tenant, &manifest.name).map(|it| (group, it))
        });
        let mut chain = Self {
            ledger: ledger.transpose().with_context(|| format!("chain {}", manifest.name))?,
            spare_size: 0,
            image_size: code_size + lines.iter().map(Lines::size).sum::<usize>(),
            backends: backends.collect(),
            digest,
            manifest,
            tenant,
            isolation,
            templates: templates.into(),
            lines,
            live: AtomicUsize::new(0),
            counters,
            number,
        };
        chain.spare_size = chain.overhead() + chain.snapshots_size();
        let least = chain.spare_size + chain.snapshots_size() + chain.image_size;
        ensure!(
            chain.tenant.has_room_for(least),
            "chain {}: one instance would take {} MiB, more than its tenant may use.\nRaise the quota `memory`, or make the chain smaller.",
            chain.manifest.name,
            least.div_ceil(1 << 20)
        );
        Ok(chain)
    }
}
