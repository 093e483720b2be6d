//! `edged`'s command line. It is `edgectl`'s to use, and is not a public interface.

use anyhow::Result;
use clap::Parser;
use edged::bundle::lines::Lines;
use edged::bundle::{Bundle, arches};
use edged::chain::{Chain, Options, check_fits_sockets, overhead};
use edged::host::{Host, Mode};
use edged::tenancy::tenant::Tenants;
use pool::{Isolation, Template};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{fs::File, io::BufReader, os::fd::FromRawFd};
use std::{net::IpAddr, path::PathBuf, process::ExitCode};
use strum::VariantArray;

#[global_allocator]
static ALLOCATOR: edged::process::allocations::Counting = edged::process::allocations::Counting;

/// Runs before Rust's own start-up code.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = edged::forgo_signal_stacks;

#[derive(clap::Args)]
struct Chains {
    bundles: Vec<PathBuf>,
    #[arg(long)]
    cache: PathBuf,
    #[arg(long)]
    ledgers: Option<PathBuf>,
    /// A descriptor that holds JSON: for each bundle, its secrets by name
    #[arg(long)]
    secrets: Option<i32>,
    /// Another, with the plugin, its maps and the subscribers
    #[arg(long)]
    changes: Option<i32>,
    /// Another, with the quotas
    #[arg(long)]
    quotas: Option<i32>,
    #[arg(long)]
    before: Option<PathBuf>,
    #[arg(long)]
    after: Option<PathBuf>,
    #[arg(long)]
    isolation: Option<Isolation>,
}

fn read<T: DeserializeOwned + Default>(descriptor: Option<i32>) -> Result<T> {
    // SAFETY: `edgectl` left the descriptor open for this alone.
    let file = descriptor.map(|fd| BufReader::new(unsafe { File::from_raw_fd(fd) }));
    Ok(file.map_or(Ok(T::default()), serde_json::from_reader)?)
}

impl Chains {
    fn host(self) -> Result<Host> {
        let Self { bundles, cache, ledgers, secrets, changes, quotas, before, after, isolation } =
            self;
        let (secrets, changes, quotas) = (read(secrets)?, read(changes)?, read(quotas)?);
        Ok(Host { bundles, secrets, before, after, changes, quotas, isolation, cache, ledgers })
    }
}

/// The edgectl host daemon. Use it through `edgectl`.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve bundles until SIGINT or SIGTERM. With none, serve what the control socket is told
    Run {
        #[command(flatten)]
        chains: Chains,
        #[arg(long)]
        runtime_folder: PathBuf,
        #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256))]
        workers: Option<u16>,
        #[arg(long, default_value = "127.0.0.1")]
        bind: IpAddr,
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
        chains: Chains,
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
    /// Give the source lines of an image that has DWARF
    Lines { image: PathBuf },
}

fn snapshot(mut bundle: Bundle) -> Result<Value> {
    // The machine that builds need not be able to run the isolation that the chain asks for.
    bundle.manifest.isolation = None;
    let isolation = Template::probe(Isolation::Process).is_ok().then_some(Isolation::Process);
    let options = Options {
        isolation,
        sockets: check_fits_sockets(&bundle.manifest).is_ok(),
        workers: 0,
        cache: PathBuf::new(),
        ledgers: None,
    };
    let tenant = Tenants::default().enrol(&bundle.manifest)?;
    let chain = Chain::load(bundle, &options, &Default::default(), 0, tenant, |_, _, _| {})?;
    Ok(chain.templates.iter().map(Template::snapshot_size).collect())
}

fn execute(command: Command) -> Result<()> {
    let answer = match command {
        Command::Run { chains, runtime_folder, workers, bind, interface, uplink, xdp_filter } => {
            let xdp_filter = xdp_filter.map_or(Ok(Vec::new()), std::fs::read)?;
            let mode = interface.map_or(Mode::Sockets(bind), |interface| Mode::Packets {
                interface,
                uplink,
                xdp_filter,
            });
            return chains.host()?.serve(mode, workers.map(usize::from), runtime_folder);
        }
        Command::Replay { chains, input, output, client } => {
            edged::replay::run(chains.host()?, &input, &output, client)?
        }
        Command::Verify => json!(edged::control::steering::verify_standard_input()?),
        Command::Inspect { bundle } => {
            let (Bundle { digest, manifest, programs }, _) = Bundle::open_for_any(&bundle)?;
            let sizes: Vec<_> = programs.iter().map(|program| program.image_size).collect();
            let overheads: Value = Isolation::VARIANTS
                .iter()
                .map(|&it| (it.to_string(), overhead(&manifest, it)))
                .collect();
            let fits_sockets = check_fits_sockets(&manifest).is_ok();
            json!({
                "digest": digest, "manifest": manifest, "image_sizes": sizes,
                "overheads": overheads, "fits_sockets": fits_sockets, "arches": arches(&manifest),
            })
        }
        Command::Snapshot { bundle } => snapshot(Bundle::open(&bundle)?)?,
        Command::Probe => {
            let problem = |isolation| match Template::probe(isolation) {
                Ok(using) => json!({"problem": null, "using": using}),
                Err(error) => json!({"problem": error.to_string(), "using": ""}),
            };
            Isolation::VARIANTS
                .iter()
                .map(|&isolation| (isolation.to_string(), problem(isolation)))
                .collect()
        }
        Command::Launch { firecracker, scratch, jailer, snapshot, within } => {
            match pool::microvm::launch(
                &firecracker,
                jailer.as_deref(),
                &scratch,
                snapshot.as_deref(),
                &within,
            )? {}
        }
        Command::Links => json!(switch::port::hazards::of_all_links()?),
        Command::Lines { image } => json!(Lines::of_elf(&image)?),
    };
    println!("{answer}");
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = execute(Command::parse()) else { return ExitCode::SUCCESS };
    let lines: Vec<_> =
        format!("{error:#}").lines().map(|line| edged::printable(line.as_bytes())).collect();
    edged::process::stderr::say(&format!("error: {}", lines.join("\n")));
    ExitCode::FAILURE
}
