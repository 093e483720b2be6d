//! Finds the programs that microVMs need and that the operator installs: Firecracker, its jailer,
//! and Unikraft's kernel. Also checks their versions.

use crate::isolation::{Isolation, ToolsError};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs};
use strum::EnumCount;

/// The major and minor version of the first Firecracker with the PVH boot protocol.
const OLDEST_FIRECRACKER: [u32; 2] = [1, 12];
/// The first Unikraft that boots on such a Firecracker.
const OLDEST_UNIKRAFT: [u32; 2] = [0, 18];
const PROGRAM_FOLDERS: [&str; 2] = ["/usr/local/bin", "/usr/bin"];
const KERNELS: [&str; 2] = ["/usr/local/share/unikraft/kernel", "/usr/share/unikraft/kernel"];

/// How long Firecracker or a guest gets for each step of starting.
pub(crate) fn start_timeout() -> Duration {
    let seconds = std::env::var("EDGECTL_MICROVM_TIMEOUT")
        .ok()
        .and_then(|seconds| seconds.parse::<u16>().ok());
    Duration::from_secs(seconds.unwrap_or(20).max(1).into())
}

/// The programs for one microVM isolation.
pub struct Tools {
    pub(super) firecracker: PathBuf,
    /// `None` if the jailer is not installed, is turned off, or cannot be used without root.
    pub(super) jailer: Option<PathBuf>,
    /// Unikraft's kernel. `None` for `firecracker`, whose image is its own kernel.
    pub(super) kernel: Option<Vec<u8>>,
    /// Everything about this machine that a snapshot depends on. It is part of the cache's key.
    pub(super) identity: String,
    /// Versions, and whether the jailer is used, for the operator to read.
    pub summary: String,
}

/// Finds the program `name`. The environment's `variable` decides if it is set, and empty means
/// none. Otherwise the search is in the folder `beside`, on PATH, and in `PROGRAM_FOLDERS`.
fn find_program(variable: &str, name: &str, beside: Option<&Path>) -> Option<PathBuf> {
    if let Some(chosen) = env::var_os(variable) {
        return (!chosen.is_empty()).then(|| std::path::absolute(&chosen).unwrap_or(chosen.into()));
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = beside
        .map(PathBuf::from)
        .into_iter()
        .chain(env::split_paths(&path))
        .chain(PROGRAM_FOLDERS.map(PathBuf::from));
    folders.map(|folder| folder.join(name)).find(|path| path.is_absolute() && path.is_file())
}

/// Runs `program --version`, and returns the version from a line such as "Firecracker v1.16.1".
fn version_of(program: &Path, name: &str) -> Result<String, String> {
    let failed = |error| format!("cannot run {}: {error}", program.display());
    let mut command = Command::new(program);
    let mut child = command
        .arg("--version")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(failed)?;
    let start = Instant::now();
    let unknown = format!("{} does not say that it is {name}", program.display());
    while child.try_wait().map_err(failed)?.is_none() {
        if start.elapsed() > start_timeout() {
            let _ = child.kill().and_then(|()| child.wait());
            return Err(unknown);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let output = child.wait_with_output().map_err(failed)?.stdout;
    let output = String::from_utf8_lossy(&output);
    let version =
        output.lines().next().and_then(|line| line.strip_prefix(name)?.strip_prefix(" v"));
    version.map(str::to_owned).ok_or(unknown)
}

/// Whether a program is dynamically linked, in which case it names its loader on its first page.
fn is_dynamic(program: &Path) -> bool {
    let bytes = fs::read(program).unwrap_or_default();
    bytes.windows(4).take(mma::abi::PAGE).any(|name| name == b"/ld-")
}

fn is_at_least(version: &str, oldest: [u32; 2]) -> bool {
    version.split('.').take(2).map(|part| part.parse().unwrap_or(0)).ge(oldest)
}

struct Kernel {
    image: Vec<u8>,
    version: String,
}

/// Reads Unikraft's kernel, and checks its version if it states one.
fn find_kernel() -> Result<Kernel, String> {
    let usual = || KERNELS.map(PathBuf::from).into_iter().find(|path| path.is_file());
    let path = env::var_os("EDGECTL_UNIKRAFT_KERNEL")
        .map(PathBuf::from)
        .or_else(usual)
        .ok_or("Unikraft's kernel was not found")?;
    let kernel =
        fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = String::from_utf8_lossy(&kernel);
    if !kernel.starts_with(b"\x7fELF") || !text.contains(".uk_") {
        return Err(format!("{} is not a Unikraft kernel", path.display()));
    }
    // As in "Unikraft Helene 0.18.0", or the smallest banner's "Unikraft Helene (0.18.0)".
    // A kernel may be built with neither.
    let version = text.split("Unikraft ").skip(1).find_map(|rest| {
        let word = rest.split(['\0', '\n']).next()?.split(' ').nth(1)?.trim_matches(['(', ')']);
        (word.len() < 40 && word.split_once('.')?.0.parse::<u32>().is_ok()).then_some(word)
    });
    if let Some(old) = version.filter(|version| !is_at_least(version, OLDEST_UNIKRAFT)) {
        return Err(format!("{} is Unikraft {old}, and 0.18 or later is needed", path.display()));
    }
    let version = version.unwrap_or("of unknown version").to_owned();
    Ok(Kernel { image: kernel, version })
}

/// Finds Firecracker, and returns its path and its version.
fn find_firecracker() -> Result<(PathBuf, String), String> {
    let firecracker = find_program("EDGECTL_FIRECRACKER", "firecracker", None)
        .ok_or("firecracker was not found")?;
    let version = version_of(&firecracker, "Firecracker")?;
    if !is_at_least(&version, OLDEST_FIRECRACKER) {
        return Err(format!("{} is version {version}", firecracker.display()));
    }
    Ok((firecracker, version))
}

/// Checks that `jailer` can run `firecracker`, which is of `version`.
fn check_jailer(jailer: &Path, firecracker: &Path, version: &str) -> Result<(), String> {
    let jailer_version = version_of(jailer, "Jailer")?;
    if jailer_version != version {
        return Err(format!(
            "{} is version {jailer_version}, and Firecracker is {version}",
            jailer.display()
        ));
    }
    if is_dynamic(firecracker) {
        return Err(format!(
            "{} needs shared libraries, which a jail lacks; Firecracker's releases need none",
            firecracker.display()
        ));
    }
    Ok(())
}

/// The lines of /proc/cpuinfo that identify the first processor's model and features.
fn processor_identity() -> Vec<String> {
    const FIELDS: [&str; 6] =
        ["vendor_id", "cpu family", "model", "stepping", "microcode", "flags"];
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpuinfo
        .lines()
        .take_while(|line| !line.is_empty())
        .filter(|line| FIELDS.iter().any(|field| line.starts_with(field)))
        .map(str::to_owned)
        .collect()
}

/// Whether the modules of PVM, of Intel's KVM and of AMD's are loaded.
fn loaded_hypervisors() -> [bool; 3] {
    ["kvm_pvm", "kvm_intel", "kvm_amd"].map(|name| Path::new("/sys/module").join(name).exists())
}

fn is_software_kvm() -> bool {
    loaded_hypervisors() == [true, false, false] && Path::new("/dev/kvm").exists()
}

impl Tools {
    /// Finds and checks the programs for a microVM isolation. A success is cached.
    pub fn find(isolation: Isolation) -> Result<Arc<Self>, ToolsError> {
        static FOUND: [OnceLock<Arc<Tools>>; Isolation::COUNT] =
            [const { OnceLock::new() }; Isolation::COUNT];
        if !isolation.is_micro_vm() {
            return Err(ToolsError::NoMicroVm(isolation));
        }
        let found = &FOUND[isolation as usize];
        // A failure is not remembered: the host may only have been short of descriptors or
        // processes.
        let tools = match found.get() {
            Some(tools) => tools.clone(),
            None => Arc::new(Self::search(isolation)?),
        };
        Ok(found.get_or_init(|| tools).clone())
    }

    /// Finds the programs for a tenant's own Unikraft image, which needs no kernel of the operator's.
    pub(super) fn find_for_own_kernel() -> Result<Arc<Self>, ToolsError> {
        if is_software_kvm() {
            return Err(ToolsError::SoftwareKvm);
        }
        Self::find(Isolation::Firecracker)
    }

    fn search(isolation: Isolation) -> Result<Self, ToolsError> {
        let is_unikraft = isolation == Isolation::Unikraft;
        let kernel = is_unikraft.then(find_kernel).transpose();
        let hypervisors = loaded_hypervisors();
        // A bad kernel that the operator named is reported first, so that the mistake shows on any
        // machine.
        let is_named_kernel_bad =
            kernel.is_err() && env::var_os("EDGECTL_UNIKRAFT_KERNEL").is_some();
        if is_unikraft && is_software_kvm() && !is_named_kernel_bad {
            return Err(ToolsError::SoftwareKvm);
        }
        let kernel = kernel.map_err(ToolsError::Kernel)?;

        let (firecracker, version) = find_firecracker().map_err(ToolsError::Firecracker)?;
        let is_root = nix::unistd::geteuid().is_root();
        let jailer =
            find_program("EDGECTL_JAILER", "jailer", firecracker.parent()).filter(|_| is_root);
        if let Some(jailer) = &jailer {
            check_jailer(jailer, &firecracker, &version).map_err(ToolsError::Jailer)?;
        }

        let jail = match (&jailer, is_root) {
            (Some(_), _) => "in its jailer",
            (None, true) => "WITHOUT its jailer, which is not installed or is turned off",
            (None, false) => "WITHOUT its jailer, which needs root",
        };
        let guest = match &kernel {
            Some(kernel) => format!("Unikraft {} on ", kernel.version),
            None => String::new(),
        };
        let kernel = kernel.map(|kernel| kernel.image);
        let identity = format!(
            "{version} {firecracker:?} {:?} {:?} {hypervisors:?} {:?}",
            kernel.as_ref().map(Sha256::digest),
            fs::read_to_string("/proc/sys/kernel/osrelease").ok(),
            processor_identity()
        );
        Ok(Self {
            firecracker,
            jailer,
            kernel,
            identity,
            summary: format!("{guest}Firecracker {version}, {jail}"),
        })
    }
}
