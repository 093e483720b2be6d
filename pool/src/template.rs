//! A `Template` runs a group's init (its stages' `on_init` hooks), keeps the resulting snapshot,
//! and makes any number of sandboxes that start from it.
//!
//! This is where an `Isolation` becomes a type of sandbox. `process` and `kvm` are handled here,
//! and microVMs by `microvm::VmTemplate`.

use crate::arena::LINE;
use crate::error::{Error, Step};
use crate::init::{InitError, LinuxSetup, Setup, init};
use crate::linux::address_space::{self, AddressSpace, is_the_programs};
use crate::linux::rehearsal::rehearse;
use crate::memory::snapshot::Snapshot;
use crate::microvm::booted::BootedTemplate;
use crate::microvm::{Guest, RunningVm, VmTemplate};
#[cfg(target_arch = "x86_64")]
use crate::sandbox::kvm::{Machine, MachineConfig};
use crate::sandbox::process::{Process, ProcessConfig};
use crate::{Image, Isolation, Layout, NamedSnapshot, Sandbox, arch};
use mma::{Descriptors, abi};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, path::Path};

/// What all of a group's sandboxes are made from, apart from their writable memory.
enum Factory {
    Process(ProcessConfig),
    #[cfg(target_arch = "x86_64")]
    Kvm(MachineConfig),
}

/// The bytes that a snapshot costs each sandbox.
#[derive(Default)]
pub struct SandboxCost {
    /// The sandbox's copy of a snapshot that is too small to be shared, or of a program's usual pages.
    pub copied: usize,
    /// The kernel's tables for a shared snapshot, once guests have read all of it.
    pub tables: usize,
}

/// The source of one group's sandboxes.
pub struct Template(Kind);

enum Kind {
    Mapped(MappedTemplate),
    MicroVm(VmTemplate),
    Booted(BootedTemplate),
}

/// A template for `process` or `kvm`, the isolations whose memory the host maps.
struct MappedTemplate {
    factory: Factory,
    /// The bytes of a sandbox's writable memory.
    memory_size: usize,
    /// The memory before init. With `setup`, it is all that is needed to run init again.
    globals: Arc<Snapshot>,
    setup: Setup,
    /// The memory after init, or `None` while it is released to save memory.
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    /// Held while init runs again, so that several workers' spawners do not each take a snapshot.
    retaking: Mutex<()>,
    /// The snapshot's size in bytes, readable without the lock.
    snapshot_size: AtomicUsize,
}

impl Template {
    /// Runs a group's init under `process` or `kvm`, and takes the snapshot. `log` gets the stage's
    /// index and the text of each line that init logs.
    pub fn new(
        isolation: Isolation,
        image: &Image,
        setup: &Setup,
        mut log: impl FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        let mapped = MappedTemplate::new(isolation, image, setup.clone())?;
        mapped.take_snapshot(&mut log)?;
        Ok(Self(Kind::Mapped(mapped)))
    }

    /// Like `new`, but in place of an init, takes the bytes of another daemon's `NamedSnapshot` of the
    /// same group. They are checked as hostile.
    pub fn with_snapshot(
        isolation: Isolation,
        image: &Image,
        setup: &Setup,
        bytes: &[u8],
    ) -> Result<Self, InitError> {
        let mapped = MappedTemplate::new(isolation, image, setup.clone())?;
        let snapshot = Snapshot::read(bytes, mapped.memory_size, &mapped.globals);
        mapped.keep_snapshot(snapshot.step("use the other daemon's snapshot")?)?;
        Ok(Self(Kind::Mapped(mapped)))
    }

    /// The snapshot, which is taken again if it was released. `None` for a microVM.
    pub fn named_snapshot(&self) -> Result<Option<NamedSnapshot>, Error> {
        let Kind::Mapped(mapped) = &self.0 else { return Ok(None) };
        loop {
            if let Some(snapshot) = mapped.snapshot().clone() {
                return Ok(Some(NamedSnapshot(snapshot)));
            }
            self.retake_snapshot()?;
        }
    }

    /// Whether a parked instance of this group could have a changed line at this address.
    pub fn may_differ_at(&self, address: usize) -> bool {
        let Kind::Mapped(mapped) = &self.0 else { return false };
        let is_writable = if mapped.setup.linux.is_some() {
            (abi::DATA..abi::LINUX_END).contains(&address) || is_the_programs(address)
        } else {
            (abi::DATA..abi::STACK + mapped.memory_size).contains(&address)
        };
        is_writable && address.is_multiple_of(LINE)
    }

    /// The most bytes that one of the group's sandboxes, or its snapshot, can have. 0 for a microVM.
    pub fn memory_size(&self) -> usize {
        if let Kind::Mapped(mapped) = &self.0 { mapped.memory_size } else { 0 }
    }

    /// Like `new`, for a microVM. A snapshot in the folder `cache` is used if there is one.
    ///
    /// The calling program must implement a `launch` subcommand that calls `microvm::launch`.
    pub fn of_micro_vm(
        guest: &Guest,
        setup: &Setup,
        cache: &Path,
        mut log: impl FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        Ok(Self(Kind::MicroVm(VmTemplate::new(guest, setup, cache, &mut log)?)))
    }

    /// Like `new`, for a program under `unikraft`. There is no snapshot: each sandbox is booted.
    ///
    /// The calling program must also implement a `bridge` subcommand that calls `microvm::bridge`.
    pub fn of_booted(
        setup: &Setup,
        linux: &LinuxSetup,
        cache: &Path,
        mut log: impl FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        Ok(Self(Kind::Booted(BootedTemplate::new(setup, linux, cache, &mut |line| log(0, line))?)))
    }

    /// Checks that an isolation works on this machine, by starting a sandbox. Returns a description
    /// of the external programs that it uses, which is empty for `process` and `kvm`.
    pub fn probe(isolation: Isolation) -> Result<String, InitError> {
        if isolation.is_micro_vm() {
            isolation.check_machine()?;
            let tools = crate::microvm::Tools::find(isolation)?;
            crate::microvm::probe(&tools)?;
            return Ok(tools.summary.clone());
        }
        let mapped = MappedTemplate::new(isolation, &Image::of_code(vec![0]), Setup::default())?;
        mapped.sandbox(mapped.globals.clone(), None)?;
        Ok(String::new())
    }

    /// Makes a sandbox that starts from the snapshot, for the worker on `cpu`. The calling thread
    /// must outlive the sandbox.
    pub fn sandbox(&self, cpu: Option<usize>) -> Result<Box<dyn Sandbox>, Error> {
        match &self.0 {
            Kind::Mapped(mapped) => {
                let snapshot = mapped.snapshot().clone();
                let snapshot = snapshot.ok_or(io::ErrorKind::NotFound).step("find the snapshot")?;
                mapped.sandbox(snapshot, cpu)
            }
            Kind::MicroVm(template) => template.restore(),
            Kind::Booted(template) => template.boot(),
        }
    }

    /// Takes a microVM that the daemon before made from the same group. It needs nothing of this
    /// template's snapshot.
    pub(crate) fn take_over(
        &self,
        machine: &RunningVm,
        files: &mut Descriptors,
    ) -> io::Result<Box<dyn Sandbox>> {
        match &self.0 {
            Kind::Mapped(_) => {
                Err(io::Error::other("a microVM was handed over for another isolation"))
            }
            Kind::MicroVm(_) => VmTemplate::take_over(machine, files),
            Kind::Booted(_) => BootedTemplate::take_over(machine, files),
        }
    }

    pub(crate) fn is_micro_vm(&self) -> bool {
        matches!(self.0, Kind::MicroVm(_) | Kind::Booted(_))
    }

    /// The snapshot's size in bytes, or 0 while it is released.
    pub fn snapshot_size(&self) -> usize {
        match &self.0 {
            Kind::Mapped(mapped) => mapped.snapshot_size.load(Relaxed),
            Kind::MicroVm(template) => template.size(),
            Kind::Booted(_) => 0,
        }
    }

    /// What the snapshot costs each sandbox, if it has not been released.
    pub fn sandbox_cost(&self) -> SandboxCost {
        /// A page table maps this many times its own size.
        const MAPPED_PER_TABLE_BYTE: usize = 512;
        /// KVM may keep about 10 bytes for each page of a machine's memory.
        const MAPPED_PER_KVM_BYTE: usize = 400;

        let Kind::Mapped(mapped) = &self.0 else { return SandboxCost::default() };
        let Some(snapshot) = mapped.snapshot().clone() else { return SandboxCost::default() };
        let files_size = mapped.setup.linux.as_ref().map_or(0, |linux| linux.files.size());
        let mut tables = (snapshot.shared_size() + files_size) / MAPPED_PER_TABLE_BYTE;
        if !matches!(mapped.factory, Factory::Process(_)) {
            tables += snapshot.shared_size() / MAPPED_PER_KVM_BYTE;
            if mapped.setup.linux.is_some() {
                let memory_size = address_space::memory_size(mapped.setup.heap_size as usize);
                tables += (memory_size + files_size) / MAPPED_PER_KVM_BYTE;
            }
        }
        SandboxCost { copied: snapshot.copied_size(), tables }
    }

    /// Frees the snapshot, if no sandbox holds it and `is_unused` then confirms that no parked
    /// instance's diff is based on it. A microVM's snapshot is a file, which the kernel evicts from
    /// its cache by itself.
    pub(crate) fn release_snapshot(&self, is_unused: impl Fn() -> bool) {
        let Kind::Mapped(mapped) = &self.0 else { return };
        let can_release =
            |snapshot: &mut Arc<Snapshot>| Arc::strong_count(snapshot) == 1 && is_unused();
        if mapped.snapshot().take_if(can_release).is_some() {
            mapped.snapshot_size.store(0, Relaxed);
        }
    }

    /// Whether the snapshot was released, so that `retake_snapshot` must precede `sandbox`.
    pub(crate) fn lacks_snapshot(&self) -> bool {
        matches!(&self.0, Kind::Mapped(mapped) if mapped.snapshot().is_none())
    }

    /// Runs init again if the snapshot was released. Its log lines are discarded.
    pub(crate) fn retake_snapshot(&self) -> Result<(), Error> {
        let Kind::Mapped(mapped) = &self.0 else { return Ok(()) };
        let _retaking = mapped.retaking.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.lacks_snapshot() {
            return Ok(());
        }
        mapped
            .take_snapshot(&mut |_, _| {})
            .map_err(io::Error::other)
            .step("take the snapshot again")
    }
}

impl MappedTemplate {
    fn new(isolation: Isolation, image: &Image, setup: Setup) -> Result<Self, Error> {
        isolation.check_machine()?;
        let heap_size = setup.heap_size as usize;
        let files = setup.linux.as_ref().map(|linux| linux.files.clone());
        let mut globals = Snapshot::of_globals(&image.globals);
        let memory_size = match (image.layout, &files) {
            (Layout::Stages, None) => {
                let end = abi::DATA + image.globals_size + setup.settings.len() + heap_size;
                (end + abi::HEAP_SLACK).next_multiple_of(abi::PAGE) - abi::STACK
            }
            (Layout::Linux, Some(_)) => {
                arch::check_can_run_programs().step("run a program")?;
                globals.space = Some(AddressSpace::new(heap_size).into());
                address_space::memory_size(heap_size)
            }
            _ => return Err(io::ErrorKind::InvalidInput).step("give an image its files"),
        };
        let factory = match isolation {
            Isolation::Process => {
                let executable = arch::process::program(image, memory_size)?;
                let symbols = image.with_symbols.as_deref();
                Factory::Process(match &setup.debug_executable {
                    Some(path) if files.is_none() => {
                        ProcessConfig::debuggable(executable, memory_size, symbols, path)?
                    }
                    _ => ProcessConfig::new(&executable, memory_size, files)?,
                })
            }
            #[cfg(target_arch = "x86_64")]
            Isolation::Kvm => {
                Factory::Kvm(MachineConfig::new(image, memory_size, files.as_deref())?)
            }
            #[cfg(not(target_arch = "x86_64"))]
            Isolation::Kvm => return Err(io::ErrorKind::Unsupported).step("make a sandbox"),
            _ => {
                let cause = format!("{isolation} does not run a sandbox's image");
                return Err(io::Error::other(cause)).step("make a sandbox");
            }
        };
        Ok(Self {
            factory,
            memory_size,
            globals: Arc::new(globals),
            setup,
            snapshot: Mutex::default(),
            retaking: Mutex::default(),
            snapshot_size: 0.into(),
        })
    }

    fn snapshot(&self) -> MutexGuard<'_, Option<Arc<Snapshot>>> {
        self.snapshot.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs init in a temporary sandbox, and keeps that sandbox's memory as the snapshot.
    fn take_snapshot(&self, log: &mut dyn FnMut(u32, &[u8])) -> Result<(), InitError> {
        let globals = self.globals.clone();
        let taken = match &self.factory {
            Factory::Process(config) => {
                let mut process = Process::new(config, globals, None)?;
                init(&mut process, &self.setup, log)?;
                process.memory.take_snapshot()
            }
            #[cfg(target_arch = "x86_64")]
            Factory::Kvm(config) => {
                let mut machine = Machine::new(config, globals)?;
                init(&mut machine, &self.setup, log)?;
                machine.memory.take_snapshot()
            }
        };
        self.keep_snapshot(taken.step("take the snapshot")?)
    }

    fn keep_snapshot(&self, taken: Snapshot) -> Result<(), InitError> {
        let taken = Arc::new(taken);
        if let Some(linux) = &self.setup.linux {
            self.find_usual_pages(taken.clone(), &linux.usual_request)?;
        }
        let mut snapshot = self.snapshot();
        self.snapshot_size.store(taken.size(), Relaxed);
        *snapshot = Some(taken);
        Ok(())
    }

    fn find_usual_pages(&self, snapshot: Arc<Snapshot>, request: &[u8]) -> Result<(), Error> {
        match &self.factory {
            Factory::Process(config) => {
                let mut process = Process::new(config, snapshot, None)?;
                process.memory.copies.iter_mut().for_each(|copies| copies.is_exact = true);
                rehearse(&mut process, request);
                process.measure();
                process.memory.note_usual_pages()
            }
            #[cfg(target_arch = "x86_64")]
            Factory::Kvm(config) => {
                let mut machine = Machine::new(config, snapshot)?;
                rehearse(&mut machine, request);
                machine.measure();
                machine.memory.note_usual_pages()
            }
        }
        .step("keep a program's usual pages")
    }

    fn sandbox(
        &self,
        snapshot: Arc<Snapshot>,
        cpu: Option<usize>,
    ) -> Result<Box<dyn Sandbox>, Error> {
        Ok(match &self.factory {
            Factory::Process(config) => Box::new(Process::new(config, snapshot, cpu)?),
            #[cfg(target_arch = "x86_64")]
            Factory::Kvm(config) => Box::new(Machine::new(config, snapshot)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_micro_vm_s_isolation_does_not_get_a_process_instead() {
        for isolation in Isolation::micro_vms() {
            assert!(
                MappedTemplate::new(isolation, &Image::of_code(vec![0]), Setup::default()).is_err()
            );
        }
    }
}
