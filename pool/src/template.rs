//! Holds a group's snapshot, and makes any number of sandboxes that start from it.

use crate::error::{Error, Step};
use crate::init::{InitError, Setup, init};
use crate::memory::Memory;
use crate::microvm::{Guest, Original};
use crate::program::sealed_executable;
#[cfg(target_arch = "x86_64")]
use crate::sandbox::kvm::{Machine, Model};
use crate::sandbox::process::Process;
use crate::snapshot::Snapshot;
use crate::{Image, Isolation, Sandbox, arch};
use mma::abi;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs::File, io, path::Path};

enum Mould {
    Process(File),
    #[cfg(target_arch = "x86_64")]
    Kvm(Model),
}

pub struct Template(Origin);

enum Origin {
    Local(Local),
    MicroVm(Original),
}

/// For the isolations whose memory the host maps.
struct Local {
    mould: Mould,
    memory_size: usize,
    /// The memory before init, and what it takes to run that again.
    globals: Arc<Snapshot>,
    setup: Setup,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    snapshot_size: AtomicUsize,
}

impl Template {
    /// For `process` and `kvm`. `log` gets the stage and the text of each line that init logs.
    pub fn new(
        isolation: Isolation,
        image: &Image,
        setup: &Setup,
        mut log: impl FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        let local = Local::new(isolation, image, setup.clone())?;
        local.take_snapshot(&mut log)?;
        Ok(Self(Origin::Local(local)))
    }

    /// The program that calls this must answer its subcommand `launch` with `microvm::launch`.
    pub fn of_micro_vm(
        guest: &Guest,
        setup: &Setup,
        cache: &Path,
        mut log: impl FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        Ok(Self(Origin::MicroVm(Original::new(guest, setup, cache, &mut log)?)))
    }

    /// Finds out whether an isolation works here, by making a sandbox. Returns what it would use.
    pub fn probe(isolation: Isolation) -> Result<String, InitError> {
        if isolation.is_micro_vm() {
            isolation.check_machine()?;
            let tools = crate::microvm::Tools::find(isolation)?;
            crate::microvm::probe(&tools)?;
            return Ok(tools.summary.clone());
        }
        let local = Local::new(isolation, &Image::of_code(vec![0]), Setup::default())?;
        local.sandbox(local.globals.clone(), None)?;
        Ok(String::new())
    }

    /// A sandbox that holds the snapshot, for the worker on `cpu`. The calling thread must outlive it.
    pub fn sandbox(&self, cpu: Option<usize>) -> Result<Box<dyn Sandbox>, Error> {
        match &self.0 {
            Origin::Local(local) => {
                let snapshot = local.snapshot().clone();
                local.sandbox(
                    snapshot.ok_or(io::ErrorKind::NotFound).step("find the snapshot")?,
                    cpu,
                )
            }
            Origin::MicroVm(original) => original.restore(),
        }
    }

    pub(crate) fn is_micro_vm(&self) -> bool {
        matches!(self.0, Origin::MicroVm(_))
    }

    /// 0 while it is forgotten.
    pub fn snapshot_size(&self) -> usize {
        match &self.0 {
            Origin::Local(local) => local.snapshot_size.load(Relaxed),
            Origin::MicroVm(original) => original.size(),
        }
    }

    /// Frees the snapshot, if no sandbox holds it and `is_unused` then says that no parked instance
    /// builds on it. A microVM's is a file, which the kernel drops from its cache by itself.
    pub(crate) fn forget(&self, is_unused: impl Fn() -> bool) {
        if let Origin::Local(local) = &self.0
            && local.snapshot().take_if(|it| Arc::strong_count(it) == 1 && is_unused()).is_some()
        {
            local.snapshot_size.store(0, Relaxed);
        }
    }

    pub(crate) fn is_forgotten(&self) -> bool {
        matches!(&self.0, Origin::Local(local) if local.snapshot().is_none())
    }

    /// Runs init again if the snapshot was forgotten.
    pub(crate) fn recall(&self) -> Result<(), Error> {
        let (Origin::Local(local), true) = (&self.0, self.is_forgotten()) else { return Ok(()) };
        local
            .take_snapshot(&mut |_, _| {})
            .map_err(io::Error::other)
            .step("take the snapshot again")
    }
}

impl Local {
    fn new(isolation: Isolation, image: &Image, setup: Setup) -> Result<Self, Error> {
        const HEAP_ALIGNMENT: usize = 16;
        isolation.check_machine()?;
        let extra = setup.settings.len() + setup.heap_size as usize;
        let end = abi::DATA + image.globals_size + extra + HEAP_ALIGNMENT;
        let memory_size = end.next_multiple_of(abi::PAGE) - abi::STACK;
        let mould = match isolation {
            Isolation::Process => {
                Mould::Process(sealed_executable(&arch::process::program(image, memory_size)?)?)
            }
            #[cfg(target_arch = "x86_64")]
            Isolation::Kvm => Mould::Kvm(Model::new(image, memory_size)?),
            #[cfg(not(target_arch = "x86_64"))]
            Isolation::Kvm => return Err(io::ErrorKind::Unsupported).step("make a sandbox"),
            Isolation::Firecracker | Isolation::Unikraft => {
                let cause = format!("{isolation} does not run a sandbox's image");
                return Err(io::Error::other(cause)).step("make a sandbox");
            }
        };
        let globals = Arc::new(Snapshot::of_globals(&image.globals));
        Ok(Self {
            mould,
            memory_size,
            globals,
            setup,
            snapshot: Mutex::default(),
            snapshot_size: 0.into(),
        })
    }

    fn snapshot(&self) -> MutexGuard<'_, Option<Arc<Snapshot>>> {
        self.snapshot.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_snapshot(&self, log: &mut dyn FnMut(u32, &[u8])) -> Result<(), InitError> {
        let memory = self.memory(self.globals.clone())?;
        let taken = match &self.mould {
            Mould::Process(program) => {
                let mut process = Process::new(program, memory, None)?;
                init(&mut process, &self.setup, log)?;
                process.memory.snapshot()
            }
            #[cfg(target_arch = "x86_64")]
            Mould::Kvm(model) => {
                let mut machine = Machine::new(model, memory)?;
                init(&mut machine, &self.setup, log)?;
                machine.memory.snapshot()
            }
        };
        // If another spawner was quicker, its snapshot may be in use already.
        let (taken, mut snapshot) = (Arc::new(taken.step("take the snapshot")?), self.snapshot());
        self.snapshot_size.store(snapshot.get_or_insert(taken).size(), Relaxed);
        Ok(())
    }

    fn memory(&self, snapshot: Arc<Snapshot>) -> Result<Memory, Error> {
        Memory::new(self.memory_size, snapshot).step("make a sandbox's memory")
    }

    fn sandbox(
        &self,
        snapshot: Arc<Snapshot>,
        cpu: Option<usize>,
    ) -> Result<Box<dyn Sandbox>, Error> {
        let memory = self.memory(snapshot)?;
        Ok(match &self.mould {
            Mould::Process(program) => Box::new(Process::new(program, memory, cpu)?),
            #[cfg(target_arch = "x86_64")]
            Mould::Kvm(model) => Box::new(Machine::new(model, memory)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_micro_vm_s_isolation_does_not_get_a_process_instead() {
        for isolation in [Isolation::Firecracker, Isolation::Unikraft] {
            assert!(Local::new(isolation, &Image::of_code(vec![0]), Setup::default()).is_err());
        }
    }
}
