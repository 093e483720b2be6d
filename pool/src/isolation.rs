//! The kinds of sandbox with their properties, and the reasons why a machine may be unable to run
//! one.
//!
//! The toolchain has its own table, in `config/isolations.py`. `tests/test_facts.py` checks that
//! the two agree.

use crate::error::{Error, Step};
use nix::unistd::{SysconfVar, sysconf};
use std::io;
use strum::VariantArray;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::EnumCount,
    strum::EnumString,
    strum::VariantArray,
)]
/// A kind of sandbox: the value of `isolation` in chain.yaml.
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Isolation {
    Process,
    Kvm,
    Firecracker,
    Unikraft,
}

struct Properties {
    is_micro_vm: bool,
    needs_x86_64: bool,
    overhead_kib: usize,
}

impl Isolation {
    fn properties(self) -> Properties {
        match self {
            Self::Process => {
                Properties { is_micro_vm: false, needs_x86_64: false, overhead_kib: 64 }
            }
            Self::Kvm => Properties { is_micro_vm: false, needs_x86_64: true, overhead_kib: 640 },
            Self::Firecracker | Self::Unikraft => {
                Properties { is_micro_vm: true, needs_x86_64: true, overhead_kib: 2048 }
            }
        }
    }

    /// The isolations that are microVMs.
    pub fn micro_vms() -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied().filter(|isolation| isolation.is_micro_vm())
    }

    /// A microVM has an image of its own in a bundle, and the host cannot see into its memory.
    pub fn is_micro_vm(self) -> bool {
        self.properties().is_micro_vm
    }

    /// The bytes that one sandbox is taken to cost, besides its guest's memory.
    pub fn overhead(self) -> usize {
        self.properties().overhead_kib << 10
    }

    /// Fails if this machine's processor or page size cannot run the isolation.
    pub fn check_machine(self) -> Result<(), Error> {
        let page_size =
            sysconf(SysconfVar::PAGE_SIZE).step("read the size of a page")?.unwrap_or(0);
        let cause = if self.properties().needs_x86_64 && !cfg!(target_arch = "x86_64") {
            let arch = std::env::consts::ARCH;
            format!("{self} needs x86-64, and this machine is {arch}\nUse `isolation: process`.")
        } else if page_size as usize != mma::abi::PAGE {
            let kib = page_size / 1024;
            format!("this kernel's pages are {kib} KiB\nBoot a kernel that has 4 KiB pages.")
        } else {
            return Ok(());
        };
        Err(io::Error::other(cause)).step("make a sandbox")
    }
}

/// Why the external programs that a microVM needs cannot be used. Each `String` is the cause.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ToolsError {
    #[error(
        "{0}\nInstall firecracker and jailer 1.12 or later, from github.com/firecracker-microvm/firecracker/releases, \
         on PATH; or set EDGECTL_FIRECRACKER."
    )]
    Firecracker(String),
    #[error(
        "{0}\nUse the jailer of the same release; EDGECTL_JAILER names it, and set empty does without."
    )]
    Jailer(String),
    #[error(
        "{0}\nGet Unikraft's binary-compatibility kernel with `kraft pkg pull -w base unikraft.org/base:latest --plat fc \
         --arch x86_64`, and copy it to /usr/local/share/unikraft/kernel; or set EDGECTL_UNIKRAFT_KERNEL."
    )]
    Kernel(String),
    #[error(
        "this machine's KVM is PVM, a software hypervisor that cannot run Unikraft's kernel\n\
         Use `isolation: firecracker`, which runs on it, or a machine with hardware virtualisation."
    )]
    SoftwareKvm,
    #[error("{0} is not a microVM")]
    NoMicroVm(Isolation),
}
