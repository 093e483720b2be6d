//! `edged`'s command line. It is `edgectl`'s to use, and is not a public interface.
//!
//! `run` is the daemon. Each other command is a short job that prints its answer as JSON, except
//! `launch` and `bridge`. `control::protocol` lists the answers.

use anyhow::Result;
use clap::Parser;
use edged::bundle::lines::Lines;
use edged::bundle::{Bundle, arches};
use edged::chain::{Chain, Options, check_fits_sockets, overhead};
use edged::control::protocol::SnapshotReport;
use edged::host::{Host, Mode};
use edged::tenancy::tenant::Tenants;
use pool::{Isolation, Template};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::{fs::File, io::BufReader, os::fd::FromRawFd};
use std::{net::IpAddr, process::ExitCode};
use strum::VariantArray;

#[global_allocator]
static ALLOCATOR: edged::process::allocations::Counting = edged::process::allocations::Counting;

/// The C runtime calls each function in `.init_array` before Rust's own start-up code runs.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = edged::forgo_signal_stacks;

// The arguments that `run` and `replay` share. `Host` explains each.
#[derive(clap::Args)]
struct HostArguments {
    bundles: Vec<PathBuf>,
    #[arg(long)]
    cache: PathBuf,
    #[arg(long)]
    ledgers: Option<PathBuf>,
    #[arg(long)]
    storage: Option<PathBuf>,
    #[arg(long)]
    access_logs: Option<PathBuf>,
    #[arg(long)]
    debug_folder: Option<PathBuf>,
    /// Replace the daemon that has the runtime folder
    #[arg(long)]
    take_over: bool,
    /// A descriptor that holds JSON: for each bundle, its secrets by name
    #[arg(long)]
    secrets: Option<i32>,
    /// A descriptor that holds JSON: the plugin, its maps and the subscribers
    #[arg(long)]
    changes: Option<i32>,
    /// A descriptor that holds JSON: the quotas
    #[arg(long)]
    quotas: Option<i32>,
    #[arg(long)]
    before: Option<PathBuf>,
    #[arg(long)]
    after: Option<PathBuf>,
    #[arg(long)]
    isolation: Option<Isolation>,
    #[arg(long, default_value_t = 0)]
    stop_timeout_ns: u64,
}

/// Reads JSON from an inherited descriptor, or gives the default if there is none.
fn read_json<T: DeserializeOwned + Default>(descriptor: Option<i32>) -> Result<T> {
    let Some(descriptor) = descriptor else { return Ok(T::default()) };
    // SAFETY: `edgectl` left the descriptor open for this alone.
    let file = unsafe { File::from_raw_fd(descriptor) };
    Ok(serde_json::from_reader(BufReader::new(file))?)
}

impl HostArguments {
    fn into_host(self) -> Result<Host> {
        Ok(Host {
            bundles: self.bundles,
            secrets: read_json(self.secrets)?,
            before: self.before,
            after: self.after,
            changes: read_json(self.changes)?,
            quotas: read_json(self.quotas)?,
            isolation: self.isolation,
            cache: self.cache,
            ledgers: self.ledgers,
            storage: self.storage,
            access_logs: self.access_logs,
            debug_folder: self.debug_folder,
            takes_over: self.take_over,
            stop_timeout: std::time::Duration::from_nanos(self.stop_timeout_ns),
        })
    }
}

/// The edgectl host daemon. Use it through `edgectl`.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve bundles until SIGINT or SIGTERM. With none, serve what the control socket is told
    Run {
        #[command(flatten)]
        host: HostArguments,
        #[arg(long)]
        runtime_folder: PathBuf,
        #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256))]
        workers: Option<u16>,
        #[arg(long, default_value = "127.0.0.1", value_delimiter = ',')]
        bind: Vec<IpAddr>,
        #[arg(long, requires = "xdp_filter")]
        interface: Option<String>,
        #[arg(long)]
        uplink: Option<String>,
        #[arg(long)]
        xdp_filter: Option<PathBuf>,
    },
    /// Run bundles on a capture file
    Replay {
        #[command(flatten)]
        host: HostArguments,
        #[arg(long)]
        input: PathBuf,
        #[arg(long)]
        output: PathBuf,
        #[arg(long)]
        client: Vec<ipnet::IpNet>,
    },
    /// Verify the compiled plugin on standard input
    Verify,
    /// Check a bundle, and describe it
    Inspect { bundle: PathBuf },
    /// Run a bundle's init, and describe its snapshots
    Snapshot { bundle: PathBuf },
    /// Try each isolation, and give the reason if it fails
    Probe,
    /// Fail unless the settings in a file lead to a usable object store
    TryObjectStore { settings: PathBuf },
    /// List the settings of this machine's links that would lose traffic
    Links,
    /// Become one microVM's Firecracker
    Launch {
        firecracker: PathBuf,
        scratch: PathBuf,
        #[arg(long)]
        jailer: Option<PathBuf>,
        #[arg(long)]
        snapshot: Option<PathBuf>,
        #[arg(long)]
        within: Vec<PathBuf>,
    },
    /// Be the network of one microVM that runs a program
    Bridge,
    /// Give the source lines of an image that has DWARF
    Lines { image: PathBuf },
}

/// Runs each group's `on_init` hooks, and lists what they logged and each snapshot's size.
fn snapshot(path: &Path) -> Result<SnapshotReport> {
    let mut bundle = Bundle::open(path)?;
    // The machine that builds need not be able to run the isolation that the chain asks for.
    bundle.manifest.isolation = None;
    let isolation = Template::probe(Isolation::Process).is_ok().then_some(Isolation::Process);
    let options = Options {
        isolation,
        sockets: check_fits_sockets(&bundle.manifest).is_ok(),
        workers: 0,
        cache: PathBuf::new(),
        ledgers: None,
        stores: None,
        key_spaces: Default::default(),
        debug_folder: None,
    };
    let tenant = Tenants::default().register(&bundle.manifest)?;
    let no_secrets = Default::default();
    let mut log = Vec::new();
    let group_count = bundle.manifest.groups.len();
    let chain = Chain::load(bundle, &options, &no_secrets, None, 0, tenant, |_, stage, text| {
        log.push((stage.to_owned(), String::from_utf8_lossy(text).into_owned()));
    })?;
    // The groups before a program have no snapshot if the host's sockets do all their work.
    let mut snapshot_sizes = vec![0; group_count - chain.templates.len()];
    snapshot_sizes.extend(chain.templates.iter().map(Template::snapshot_size));
    Ok(SnapshotReport { snapshot_sizes, log })
}

fn inspect(path: &Path) -> Result<Value> {
    let Bundle { digest, manifest, programs, .. } = Bundle::open_for_any_arch(path)?;
    let image_sizes: Vec<_> = programs.iter().map(|program| program.image_size).collect();
    let overheads: Value = Isolation::VARIANTS
        .iter()
        .map(|&isolation| (isolation.to_string(), overhead(&manifest, isolation)))
        .collect();
    Ok(json!({
        "digest": digest,
        "manifest": manifest,
        "image_sizes": image_sizes,
        "overheads": overheads,
        "fits_sockets": check_fits_sockets(&manifest).is_ok(),
        "arches": arches(&manifest),
    }))
}

/// Maps each isolation's name to the outcome of trying it on this machine.
fn probe_isolations() -> Value {
    let outcome = |isolation| match Template::probe(isolation) {
        Ok(using) => json!({"problem": null, "using": using}),
        Err(error) => json!({"problem": error.to_string(), "using": ""}),
    };
    Isolation::VARIANTS
        .iter()
        .map(|&isolation| (isolation.to_string(), outcome(isolation)))
        .collect()
}

fn execute(command: Command) -> Result<()> {
    let answer = match command {
        Command::Run { host, runtime_folder, workers, bind, interface, uplink, xdp_filter } => {
            let xdp_filter = match xdp_filter {
                Some(path) => std::fs::read(path)?,
                None => Vec::new(),
            };
            let mode = match interface {
                Some(interface) => Mode::Packets { interface, uplink, xdp_filter },
                None => Mode::Sockets(bind),
            };
            return host.into_host()?.serve(mode, workers.map(usize::from), runtime_folder);
        }
        Command::Replay { host, input, output, client } => {
            edged::replay::run(host.into_host()?, &input, &output, client)?
        }
        Command::Verify => json!(edged::control::steering::verify_standard_input()?),
        Command::Inspect { bundle } => inspect(&bundle)?,
        Command::Snapshot { bundle } => json!(snapshot(&bundle)?),
        Command::Probe => probe_isolations(),
        Command::Launch { firecracker, scratch, jailer, snapshot, within } => {
            // This process becomes Firecracker, so `launch` returns only with an error.
            let Err(error) = pool::microvm::launch(
                &firecracker,
                jailer.as_deref(),
                &scratch,
                snapshot.as_deref(),
                &within,
            );
            return Err(error.into());
        }
        Command::Bridge => return Ok(pool::microvm::bridge()?),
        Command::TryObjectStore { settings } => return edged::try_object_store(&settings),
        Command::Links => json!(switch::port::hazards::of_all_links()?),
        Command::Lines { image } => json!(Lines::of_elf(&image)?),
    };
    println!("{answer}");
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = execute(Command::parse()) else { return ExitCode::SUCCESS };
    // An error may quote a bundle or a guest, so each line is made safe for a terminal.
    let lines: Vec<_> =
        format!("{error:#}").lines().map(|line| edged::printable(line.as_bytes())).collect();
    edged::process::stderr::print(&format!("error: {}", lines.join("\n")));
    ExitCode::FAILURE
}
