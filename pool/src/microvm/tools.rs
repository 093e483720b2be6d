//! Finds the programs that the operator installed, and checks their versions.

use crate::isolation::{Isolation, ToolsError};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs};

/// The first with the PVH boot protocol.
const OLDEST_FIRECRACKER: [u32; 2] = [1, 12];
/// The first that boots on such a Firecracker.
const OLDEST_UNIKRAFT: [u32; 2] = [0, 18];
const PROGRAM_FOLDERS: [&str; 2] = ["/usr/local/bin", "/usr/bin"];
const KERNELS: [&str; 2] = ["/usr/local/share/unikraft/kernel", "/usr/share/unikraft/kernel"];

/// How long Firecracker or a guest gets for one step of starting.
pub(crate) fn start_timeout() -> Duration {
    let seconds = std::env::var("EDGECTL_MICROVM_TIMEOUT")
        .ok()
        .and_then(|seconds| seconds.parse::<u16>().ok());
    Duration::from_secs(seconds.unwrap_or(20).max(1).into())
}

pub struct Tools {
    pub(super) firecracker: PathBuf,
    pub(super) jailer: Option<PathBuf>,
    pub(super) kernel: Option<Vec<u8>>,
    /// All about this machine that a snapshot depends on.
    pub(super) identity: String,
    /// Versions, and whether the jailer is used, for the operator to read.
    pub summary: String,
}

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

/// The version in a line such as "Firecracker v1.16.1".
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
    let (start, unknown) =
        (Instant::now(), format!("{} does not say that it is {name}", program.display()));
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

/// Such a program names its loader on its first page.
fn is_dynamic(program: &Path) -> bool {
    let bytes = fs::read(program).unwrap_or_default();
    bytes.windows(4).take(mma::abi::PAGE).any(|name| name == b"/ld-")
}

fn is_at_least(version: &str, oldest: [u32; 2]) -> bool {
    version.split('.').take(2).map(|part| part.parse().unwrap_or(0)).ge(oldest)
}

fn find_kernel() -> Result<(Vec<u8>, String), String> {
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
    Ok((kernel, version))
}

impl Tools {
    pub fn find(isolation: Isolation) -> Result<Arc<Self>, ToolsError> {
        static FOUND: [OnceLock<Arc<Tools>>; 2] = [const { OnceLock::new() }; 2];
        let unikraft = match isolation {
            Isolation::Firecracker => false,
            Isolation::Unikraft => true,
            Isolation::Process | Isolation::Kvm => return Err(ToolsError::NoMicroVm(isolation)),
        };
        // A failure is not remembered: the host may only have been short of descriptors or processes.
        let found = &FOUND[usize::from(unikraft)];
        let tools = match found.get() {
            Some(tools) => tools.clone(),
            None => Arc::new(Self::search(unikraft)?),
        };
        Ok(found.get_or_init(|| tools).clone())
    }

    fn search(unikraft: bool) -> Result<Self, ToolsError> {
        let kernel = unikraft.then(find_kernel).transpose();
        let hypervisors = ["kvm_pvm", "kvm_intel", "kvm_amd"]
            .map(|name| Path::new("/sys/module").join(name).exists());
        // A kernel that the operator named is judged first, so that a mistake in it shows anywhere.
        let named_badly = kernel.is_err() && env::var_os("EDGECTL_UNIKRAFT_KERNEL").is_some();
        let is_pvm = hypervisors == [true, false, false] && Path::new("/dev/kvm").exists();
        if unikraft && is_pvm && !named_badly {
            return Err(ToolsError::SoftwareKvm);
        }
        let kernel = kernel.map_err(ToolsError::Kernel)?;

        let firecracker = find_program("EDGECTL_FIRECRACKER", "firecracker", None);
        let firecracker = firecracker
            .ok_or_else(|| ToolsError::Firecracker("firecracker was not found".into()))?;
        let version = version_of(&firecracker, "Firecracker").map_err(ToolsError::Firecracker)?;
        if !is_at_least(&version, OLDEST_FIRECRACKER) {
            return Err(ToolsError::Firecracker(format!(
                "{} is version {version}",
                firecracker.display()
            )));
        }
        let is_root = nix::unistd::geteuid().is_root();
        let jailer =
            find_program("EDGECTL_JAILER", "jailer", firecracker.parent()).filter(|_| is_root);
        if let Some(jailer) = &jailer {
            let own = version_of(jailer, "Jailer").map_err(ToolsError::Jailer)?;
            if own != version {
                return Err(ToolsError::Jailer(format!(
                    "{} is version {own}, and Firecracker is {version}",
                    jailer.display()
                )));
            }
            if is_dynamic(&firecracker) {
                return Err(ToolsError::Jailer(format!(
                    "{} needs shared libraries, which a jail lacks; Firecracker's releases need none",
                    firecracker.display()
                )));
            }
        }

        let jail = match (&jailer, is_root) {
            (Some(_), _) => "in its jailer",
            (None, true) => "WITHOUT its jailer, which is not installed or is turned off",
            (None, false) => "WITHOUT its jailer, which needs root",
        };
        let guest =
            kernel.as_ref().map_or(String::new(), |(_, version)| format!("Unikraft {version} on "));
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let fields = ["vendor_id", "cpu family", "model", "stepping", "microcode", "flags"];
        let cpu = cpuinfo
            .lines()
            .take_while(|line| !line.is_empty())
            .filter(|line| fields.iter().any(|field| line.starts_with(field)));
        let kernel = kernel.map(|(kernel, _)| kernel);
        let identity = format!(
            "{version} {firecracker:?} {:?} {:?} {hypervisors:?} {:?}",
            kernel.as_ref().map(Sha256::digest),
            fs::read_to_string("/proc/sys/kernel/osrelease").ok(),
            cpu.collect::<Vec<_>>()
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
