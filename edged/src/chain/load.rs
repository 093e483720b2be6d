//! Makes a `Chain` from a bundle: chooses its isolation, opens the services that its guests may
//! call, and runs each group's init (its `on_init` hooks).
//!
//! This waits for guests and for the disk, so it runs on a control thread and never on a worker.

use super::Chain;
use crate::bundle::lines::Lines;
use crate::bundle::manifest::{Group, Kind, Listen, Manifest};
use crate::bundle::settings::Secrets;
use crate::bundle::{Bundle, Program};
use crate::keys::{
    self, KeySpace, KeySpaces, Lifetimes, Partition, PartitionStore, SessionState, Sessions,
};
use crate::services::{Services, tls::TicketSecret};
use crate::storage::{OpenStore, Store, Stores};
use crate::telemetry::counters::Counters;
use crate::telemetry::log::printable;
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, anyhow, bail, ensure};
use pool::microvm::Guest;
use pool::{Crash, Fault, InitError, Isolation, LinuxSetup, Setup, Template};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use switch::Backend;
use switch::failover::Failover;

/// How much of a program's output is shown when it fails to start.
const MAX_LAST_LINES: usize = 20;

/// What loading needs to know about the host.
#[derive(Clone)]
pub struct Options {
    /// The isolation that `auto` stands for, if the operator chose one.
    pub isolation: Option<Isolation>,
    /// Whether the host's sockets do the work of leading `udp` and `tcp` stages.
    pub sockets: bool,
    pub workers: usize,
    /// The folder for microVMs' snapshots.
    pub cache: PathBuf,
    /// The folder for ledgers. Without one, `caplets` admits nothing.
    pub ledgers: Option<PathBuf>,
    /// Without these, every call of `storage` fails, and no session outlasts its version.
    pub stores: Option<Arc<Stores>>,
    pub key_spaces: Arc<KeySpaces>,
    /// Makes every chain debuggable. Each group's executable goes in this folder, as
    /// `TENANT/CHAIN/GROUP`.
    pub debug_folder: Option<PathBuf>,
}

/// The isolation that `auto` stands for by default: `kvm` if that works here, and otherwise
/// `process`.
pub(crate) fn auto_isolation() -> Isolation {
    static CHOICE: OnceLock<Isolation> = OnceLock::new();
    *CHOICE.get_or_init(|| match Template::probe(Isolation::Kvm) {
        Ok(_) => Isolation::Kvm,
        Err(_) => Isolation::Process,
    })
}

/// Fails if the chain needs raw packets, and so cannot run on ordinary sockets.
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
    /// Runs each group's init, and keeps the snapshots. For each line that an init logs, `log` is
    /// called with the manifest, the name of the stage and the text. `number` becomes
    /// `Chain::number`. Without a `ticket_secret`, only this process opens the chain's TLS tickets.
    pub fn load(
        bundle: Bundle,
        options: &Options,
        secrets: &Secrets,
        ticket_secret: Option<TicketSecret>,
        number: u32,
        tenant: Arc<Tenant>,
        mut log: impl FnMut(&Manifest, &str, &[u8]),
    ) -> Result<Self> {
        let Bundle { digest, mut manifest, mut programs, snapshots } = bundle;
        if options.sockets {
            join_socket_stages_to_program(&mut manifest, &mut programs);
        }
        if options.debug_folder.is_some() {
            // A debugger attaches to one process, so every client has to run in that one.
            manifest.isolation = Some(Isolation::Process);
            manifest.pool.warm = 1;
            manifest.pool.max = 1;
        }
        let isolation = manifest.isolation.or(options.isolation).unwrap_or_else(auto_isolation);
        let is_booted = isolation == Isolation::Unikraft
            && manifest.groups.iter().any(|group| group.program.is_some());
        ensure!(
            !is_booted || programs.iter().all(|program| !program.micro_vms.is_empty()),
            "chain {}: its program was not built for unikraft\nWrite `isolation: unikraft` in chain.yaml.",
            manifest.name
        );
        // A microVM's image is in its snapshot, which is a file, and so does not count as memory.
        let code_size = if isolation.is_micro_vm() && !is_booted {
            0
        } else {
            programs.iter().map(|program| program.image_size).sum()
        };
        // The leading stages whose work the host's sockets do. They may span several groups.
        let mut stages_to_skip = if options.sockets {
            manifest.stages().take_while(|stage| stage.socket.is_some()).count()
        } else {
            0
        };

        let ticket_secret = ticket_secret.map_or_else(TicketSecret::of_process, Ok)?;
        let ledgers = options.ledgers.as_deref();
        let mut secrets = secrets.clone();
        let services =
            Services::open(&mut manifest, &mut secrets, &ticket_secret, &tenant, ledgers)
                .with_context(|| format!("chain {}", manifest.name))?;

        ensure!(
            snapshots.is_empty() || snapshots.len() == programs.len(),
            "chain {}: the other daemon's snapshots are of other groups",
            manifest.name
        );
        let mut snapshots = snapshots.into_iter();
        let mut templates = Vec::new();
        let mut lines = Vec::new();
        for (group, mut program) in manifest.groups.iter().zip(programs) {
            let skip = stages_to_skip.min(group.stages.len());
            stages_to_skip -= skip;
            if let Some(files) = &program.files {
                ensure!(
                    tenant.has_room_for(files.size()),
                    "chain {}: its program's files take {} MiB, more than its tenant or this host has left.\nRaise the quota `memory`, or leave files out.",
                    manifest.name,
                    files.size().div_ceil(1 << 20)
                );
            }
            let files = program.files.take().map(|files| files.copy()).transpose()?;
            let setup = Setup {
                heap_size: group.memory,
                skip: skip as u32,
                settings: group.encode_settings(&secrets),
                has_secret: group.stages.iter().any(|stage| !stage.secrets.is_empty()),
                cpu_limit: Duration::from_nanos(manifest.cpu_limit_ns),
                linux: Option::zip(group.program.as_ref(), files).map(|(program, files)| {
                    LinuxSetup {
                        memory_left: tenant.memory_left().saturating_sub(files.size()),
                        files,
                        start_timeout: Duration::from_nanos(program.start_timeout_ns),
                        usual_request: usual_request(group),
                    }
                }),
                debug_executable: options.debug_folder.as_ref().map(|folder| {
                    folder.join(&manifest.tenant).join(&manifest.name).join(&group.name)
                }),
            };
            let init = GroupInit {
                chain: &manifest.name,
                group,
                isolation,
                setup,
                snapshot: snapshots.next(),
            };
            let initialized =
                init.run(program, &options.cache, |stage, text| log(&manifest, stage, text))?;
            templates.push(initialized.template);
            lines.push(initialized.lines);
        }

        let full_name = format!("{}/{}", manifest.tenant, manifest.name);
        let key_space =
            manifest.is_keyed().then(|| options.key_spaces.get_or_add(&full_name)).flatten();
        let store = open_store(options, &tenant, &manifest, key_space.as_deref());
        let store = store.with_context(|| format!("chain {}", manifest.name))?;
        let session_state = match (&key_space, &store) {
            (Some(space), _) => Some(space.session_state.clone()),
            (None, Some(open)) => Some(open.store.sessions.clone()),
            _ if manifest.is_keyed() => Some(Arc::new(SessionState::new(&keys::random()?))),
            _ => None,
        };
        let costs: Vec<_> = templates.iter().map(Template::sandbox_cost).collect();
        let tables: usize = costs.iter().map(|cost| cost.tables).sum();
        let overhead = super::overhead(&manifest, isolation) + tables;
        let chain = Self {
            number,
            digest,
            backends: backends(&manifest),
            takes_calls: takes_calls(&manifest, options),
            sessions: session_state.map(|state| sessions(&manifest, state)),
            key_space,
            store,
            manifest,
            tenant,
            isolation,
            is_debuggable: options.debug_folder.is_some(),
            templates: templates.into(),
            services,
            overhead,
            spare_size: overhead + costs.iter().map(|cost| cost.copied).sum::<usize>(),
            image_size: code_size + lines.iter().map(Lines::size).sum::<usize>(),
            lines,
            instance_count: AtomicUsize::new(0),
            counters: (0..options.workers).map(|_| Counters::default()).collect(),
            recent_responses: Default::default(),
            revision: Arc::default(),
        };

        // The least that the chain can run in: one instance, the snapshots themselves, and the
        // images.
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

/// Opens a `per-key` chain's store. In a host pool, the store follows the key space's partitions.
fn open_store(
    options: &Options,
    tenant: &Arc<Tenant>,
    manifest: &Manifest,
    key_space: Option<&KeySpace>,
) -> Result<Option<OpenStore>> {
    let Some(stores) = options.stores.as_ref().filter(|_| manifest.is_keyed()) else {
        return Ok(None);
    };
    let Some(key_space) = key_space else { return stores.open(tenant, manifest, None).map(Some) };
    let Some(store_id) = key_space.store_id() else {
        ensure!(manifest.storage.is_none(), "it has no key space in this host pool yet");
        return Ok(None);
    };
    let open = stores.open(tenant, manifest, Some(&store_id))?;
    key_space.attach(open.store.clone(), &store_id)?;
    Ok(Some(open))
}

impl PartitionStore for Store {
    fn own(&self, partition: Partition, epoch: u64) {
        Store::own(self, partition, epoch);
    }

    fn disown(&self, partition: Partition) {
        Store::disown(self, partition);
    }
}

/// If only stages whose work the host's sockets do come before a program, moves them into the
/// program's group. Their own sandboxes would do nothing but pass each message on.
fn join_socket_stages_to_program(manifest: &mut Manifest, programs: &mut Vec<Program>) {
    let Some((last, before)) = manifest.groups.split_last_mut() else { return };
    let is_done_by_sockets = |group: &Group| group.stages.iter().all(|it| it.socket.is_some());
    if last.program.is_some() && before.iter().all(is_done_by_sockets) {
        last.stages.splice(..0, before.iter_mut().flat_map(|group| group.stages.drain(..)));
        let count = before.len();
        manifest.groups.drain(..count);
        programs.drain(..count);
    }
}

/// The last request of a program's warm-up, or nothing if it has none.
fn usual_request(group: &Group) -> Vec<u8> {
    let settings = group.guest_stages().iter().flat_map(|stage| &stage.settings);
    let warm_ups = settings.filter(|(name, _)| name.starts_with("warm_up."));
    let target = warm_ups.filter_map(|(_, value)| Some(value.split_once(' ')?.1)).next_back();
    let request = |it| format!("GET {it} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    target.map(request).unwrap_or_default().into()
}

/// One group's init, ready to run.
struct GroupInit<'a> {
    /// The chain's name, for errors.
    chain: &'a str,
    group: &'a Group,
    isolation: Isolation,
    setup: Setup,
    /// What the init left in another daemon, so that it need not run here.
    snapshot: Option<Vec<u8>>,
}

/// A group whose init has run.
struct InitializedGroup {
    /// Holds the snapshot from which the group's sandboxes start.
    template: Template,
    /// The source lines of the image in which the init ran.
    lines: Lines,
}

impl GroupInit<'_> {
    /// Runs the init in the program's image for this isolation.
    fn run(
        &self,
        program: Program,
        cache: &Path,
        mut log: impl FnMut(&str, &[u8]),
    ) -> Result<InitializedGroup> {
        let &Self { chain, group, isolation, ref setup, ref snapshot } = self;
        let mut last_line: Option<String> = None;
        let mut heap_line = None;
        let mut last_lines = VecDeque::new();
        let log = |stage, text: &[u8]| {
            log(group.stage_name(stage), text);
            if last_lines.len() == MAX_LAST_LINES {
                last_lines.pop_front();
            }
            last_lines.push_back(printable(text));
            // The allocator's report may explain a crash, even if other lines follow it.
            if let Some(previous) = last_line.replace(printable(text))
                && previous.starts_with("out of memory: ")
            {
                heap_line = Some(previous);
            }
        };
        let (result, lines) = if let (Isolation::Unikraft, Some(linux)) = (isolation, &setup.linux)
        {
            (Template::of_booted(setup, linux, cache, log), program.lines)
        } else if setup.linux.is_some()
            && group.guest_stages().iter().any(|it| it.settings.contains_key("kernel"))
        {
            bail!("chain {chain}: its `unikernel` runs only under unikraft, not under {isolation}");
        } else if isolation.is_micro_vm() {
            ensure!(
                setup.linux.is_none(),
                "chain {chain}: {isolation} cannot run a program.\nWrite `isolation: process` or `isolation: kvm` in chain.yaml."
            );
            let mut micro_vms = program.micro_vms.into_iter();
            let program =
                micro_vms.find(|program| program.isolation == isolation).with_context(|| {
                    format!("chain {chain}: its bundle has no image for {isolation}")
                })?;
            let guest = Guest { isolation, image: &program.image, footprint: program.footprint };
            (Template::of_micro_vm(&guest, setup, cache, log), program.lines)
        } else if let Some(snapshot) = snapshot {
            (Template::with_snapshot(isolation, &program.image, setup, snapshot), program.lines)
        } else {
            (Template::new(isolation, &program.image, setup, log), program.lines)
        };
        match result {
            Ok(template) => Ok(InitializedGroup { template, lines }),
            Err(InitError::Crashed(crash)) => {
                let error = self.explain_crash(&crash, &lines, last_line);
                match heap_line {
                    Some(line) => bail!("chain {chain}: its init ran {line}\n{error}"),
                    None => Err(error),
                }
            }
            Err(InitError::NotStarted(cause)) => {
                let name = group.stage_name(0);
                let lines = cause.lines().map(|line| printable(line.as_bytes()));
                let mut error = lines.collect::<Vec<_>>().join("\n");
                if !last_lines.is_empty() {
                    error += "\nThe end of its output:";
                    error.extend(last_lines.iter().map(|line| format!("\n    {line}")));
                }
                bail!("chain {chain}: program {name} {error}")
            }
            Err(error @ (InitError::Sandbox(_) | InitError::Tools(_))) => bail!(
                "chain {chain}: isolation {isolation} does not work here: {error}\n`edgectl doctor` says what does."
            ),
            Err(error) => {
                Err(error).with_context(|| format!("chain {chain}: group {}", group.name))
            }
        }
    }

    /// `last_line` is the last line that the init logged before it crashed.
    fn explain_crash(
        &self,
        crash: &Crash,
        lines: &Lines,
        last_line: Option<String>,
    ) -> anyhow::Error {
        let stage = self.group.stage_name(crash.stage);
        let subject = format!("chain {}: in its init, stage {stage}", self.chain);
        let fault = crash.fault;
        let mut backtrace = String::new();
        for line in lines.backtrace(&crash.frames) {
            backtrace += &format!("\n    {}", printable(line.as_bytes()));
        }
        if fault == Fault::CpuLimit {
            let limit = humantime::format_duration(self.setup.cpu_limit);
            backtrace +=
                &format!("\nIf init has that much to do, raise `cpu_limit` above {limit}.");
        }
        match last_line {
            // `fwp_fail` logs its cause, and then aborts.
            Some(line) if fault == Fault::Instruction => {
                anyhow!("{subject} stopped after saying: {line}{backtrace}")
            }
            Some(line) => anyhow!("{subject} {fault}{backtrace}\nIts last words: {line}"),
            None => anyhow!("{subject} {fault}{backtrace}"),
        }
    }
}

/// A chain that listens for TCP takes calls too, if the host's sockets do the work of its `tcp`.
fn takes_calls(manifest: &Manifest, options: &Options) -> bool {
    let listens_for_tcp = manifest.listen.iter().any(|it| matches!(it, Listen::Tcp { .. }));
    manifest.is_internal() || (options.sockets && listens_for_tcp)
}

fn sessions(manifest: &Manifest, state: Arc<SessionState>) -> Sessions {
    let seconds = |ns| Duration::from_nanos(ns).as_secs();
    let lifetimes = Lifetimes {
        session_s: seconds(manifest.session_lifetime_ns()),
        new_session_s: seconds(manifest.new_session_lifetime_ns()),
    };
    Sessions::new(state, lifetimes)
}

fn backends(manifest: &Manifest) -> Vec<Arc<Backend>> {
    let mut backends = Vec::new();
    for (name, declared) in &manifest.backends {
        let mut backend = Backend::new(
            name.clone(),
            Failover::new(declared.servers(), declared.balance, declared.retry_after_ns),
            declared.tls,
            declared.max_connections,
            declared.connect_timeout_ns,
        );
        backend.chain = declared.chain.as_ref().map(|chain| format!("{}/{chain}", manifest.tenant));
        backends.push(Arc::new(backend));
    }
    backends
}
