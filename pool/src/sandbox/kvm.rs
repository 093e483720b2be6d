//! `kvm`: a virtual machine with one processor and no devices. The guest runs in user mode, and
//! yields by writing to a page that has no memory behind it.

use super::{Outcome, Sandbox};
use crate::arch::kvm as machine;
use crate::arena::{LINE, LineVisitor};
use crate::error::{Error, Step};
use crate::headroom::MappingReservation;
use crate::memory::Memory;
use crate::program::sealed_file;
use crate::{Crash, Fault, Image, clock};
use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use memmap2::{MmapOptions, MmapRaw};
use mma::{Mailbox, abi};
use nix::sys::utsname::uname;
use nix::time::ClockId;
use std::fs::File;
use std::io;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

/// Before Linux 6.13, `KVM_RUN` waits for an RCU grace period, many milliseconds, if another thread
/// ran that processor last. There a machine's first run is left to the thread that will use it.
static CAN_CHANGE_THREADS: LazyLock<bool> = LazyLock::new(|| {
    uname().is_ok_and(|name| is_at_least(&name.release().to_string_lossy(), [6, 13]))
});

fn is_at_least(release: &str, version: [u32; 2]) -> bool {
    let numbers = release.split(|letter: char| !letter.is_ascii_digit());
    numbers.take(2).map(|number| number.parse().unwrap_or(0)).ge(version)
}

/// What all the machines of one group have in common.
pub struct MachineConfig {
    kvm: Kvm,
    cpuid: CpuId,
    program: Arc<MmapRaw>,
    tables: File,
}

impl MachineConfig {
    pub(crate) fn new(image: &Image, memory_size: usize) -> Result<Self, Error> {
        static FEATURES: OnceLock<u32> = OnceLock::new();
        let features = match FEATURES.get() {
            Some(&features) => features,
            None => Self::find_features()?,
        };
        Self::with_features(image, memory_size, *FEATURES.get_or_init(|| features))
    }

    fn find_features() -> Result<u32, Error> {
        let (image, memory_size) = (Image::of_code(machine::trial_code()), abi::DATA - abi::STACK);
        for features in machine::FEATURE_SETS {
            let memory =
                Memory::new(memory_size, Arc::default()).step("make a sandbox's memory")?;
            let config = Self::with_features(&image, memory_size, features)?;
            let mut machine = Machine::new(&config, memory)?;
            machine.boot()?;
            if machine.run(Duration::MAX) == Outcome::Yielded {
                return Ok(features);
            }
        }
        Err(io::Error::other("the trampoline faults")).step("enter a virtual machine")
    }

    fn with_features(image: &Image, memory_size: usize, features: u32) -> Result<Self, Error> {
        let kvm = Kvm::new().step("open /dev/kvm")?;
        let cpuid =
            kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).step("read KVM's CPU features")?;
        let program = sealed_file(&machine::program(image, features)).step("store the image")?;
        let program = MmapOptions::new()
            .offset(abi::PAGE as u64)
            .map_raw_read_only(&program)
            .step("map the image")?;
        let tables = sealed_file(&machine::tables(image, memory_size)).step("store page tables")?;
        Ok(Self { kvm, cpuid, program: Arc::new(program), tables })
    }
}

#[derive(PartialEq)]
enum State {
    /// It has never run. The trampoline yields before any of the image runs.
    New,
    Yielded,
    Preempted,
    Faulted {
        instruction: u64,
    },
}

pub struct Machine {
    /// It keeps the virtual machine alive, and is dropped before the memory below.
    vcpu: VcpuFd,
    pub(crate) memory: Memory,
    _mappings: (Arc<MmapRaw>, MmapRaw, MappingReservation),
    state: State,
}

impl Machine {
    pub(crate) fn new(config: &MachineConfig, memory: Memory) -> Result<Self, Error> {
        // The page tables, and the processor's shared page.
        let reserved = MappingReservation::reserve(2).step("create a virtual machine")?;
        let vm = loop {
            match config.kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                vm => break vm.step("create a virtual machine")?,
            }
        };
        // SAFETY: the file is sealed. The copy is private, so no two machines can share a write.
        let tables: MmapRaw =
            unsafe { MmapOptions::new().map_copy(&config.tables) }.step("map page tables")?.into();
        let regions = [
            (abi::YIELD, &*config.program, KVM_MEM_READONLY),
            (abi::STACK, &*memory.map, 0),
            (machine::TABLES, &tables, 0),
        ];
        for (slot, (address, map, flags)) in (0..).zip(regions) {
            let region = kvm_userspace_memory_region {
                slot,
                flags,
                guest_phys_addr: address as u64,
                memory_size: map.len() as u64,
                userspace_addr: map.as_ptr() as u64,
            };
            // SAFETY: the regions do not overlap, and `Machine` keeps each mapping alive.
            unsafe { vm.set_user_memory_region(region) }
                .step("give a virtual machine its memory")?;
        }
        let mut vcpu = vm.create_vcpu(0).step("create a virtual processor")?;
        machine::configure(&mut vcpu, &config.cpuid).step("set up a virtual processor")?;
        let mut machine = Self {
            vcpu,
            memory,
            _mappings: (config.program.clone(), tables, reserved),
            state: State::New,
        };
        if *CAN_CHANGE_THREADS {
            machine.boot()?;
        }
        Ok(machine)
    }

    /// Runs a new machine to its first yield. Only the host's trampoline runs, which touches the
    /// pages that a client will need.
    fn boot(&mut self) -> Result<(), Error> {
        const STEP: &str = "enter a virtual machine";
        while self.state == State::New {
            match self.vcpu.run().map(|exit| matches!(exit, VcpuExit::MmioWrite(..))) {
                Ok(true) if machine::has_yielded(&mut self.vcpu) => self.state = State::Yielded,
                Ok(_) => {
                    let (fault, _) = machine::fault(&mut self.vcpu, &self.memory);
                    return Err(io::Error::other(format!("it {fault}"))).step(STEP);
                }
                Err(error) if error.errno() == libc::EINTR => {}
                Err(error) => return Err(error).step(STEP),
            }
        }
        Ok(())
    }

    /// Whether nothing of the guest's lives in a register.
    fn is_at_rest(&self) -> bool {
        matches!(self.state, State::New | State::Yielded)
    }

    fn fail(&mut self, (fault, instruction): (Fault, u64)) -> Outcome {
        self.state = State::Faulted { instruction };
        Outcome::Faulted(fault)
    }
}

impl Sandbox for Machine {
    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.memory.mailbox
    }

    fn prime(&mut self) -> bool {
        let is_new = self.state == State::New;
        if is_new && self.boot().is_err() {
            self.fail((Fault::Lost, 0));
        }
        is_new
    }

    fn is_lost(&mut self) -> bool {
        matches!(self.state, State::Faulted { .. })
    }

    fn run(&mut self, budget: Duration) -> Outcome {
        self.prime();
        let start = Instant::now();
        let cpu_time = || clock::read(ClockId::CLOCK_THREAD_CPUTIME_ID);
        let cpu_before = match self.state {
            State::Yielded => {
                self.memory.set_clock();
                None
            }
            // Only a guest that was preempted before is worth the system calls that time it.
            State::Preempted => Some(cpu_time()),
            State::New | State::Faulted { .. } => return Outcome::Faulted(Fault::Lost),
        };
        loop {
            match self.vcpu.run().map(|exit| matches!(exit, VcpuExit::MmioWrite(..))) {
                Ok(true) if machine::has_yielded(&mut self.vcpu) => {
                    self.state = State::Yielded;
                    return Outcome::Yielded;
                }
                Ok(_) => {
                    let fault = machine::fault(&mut self.vcpu, &self.memory);
                    return self.fail(fault);
                }
                Err(error) if error.errno() != libc::EINTR => return self.fail((Fault::Lost, 0)),
                Err(_) if start.elapsed() < budget => {}
                Err(_) => {
                    self.state = State::Preempted;
                    return Outcome::Preempted(
                        cpu_before
                            .map_or(Duration::ZERO, |before| cpu_time().saturating_sub(before)),
                    );
                }
            }
        }
    }

    fn crash_report(&mut self, fault: Fault) -> Crash {
        let (current, frame) = machine::position(&mut self.vcpu);
        let frames = match self.state {
            State::New | State::Yielded => Default::default(),
            State::Preempted => self.memory.backtrace(current, frame),
            State::Faulted { instruction } => self.memory.backtrace(instruction, frame),
        };
        Crash { fault, stage: self.memory.stage(), frames }
    }

    fn recycle(&mut self) -> bool {
        self.is_at_rest() && self.memory.reset().is_ok()
    }

    fn size(&self) -> usize {
        self.memory.size
    }

    fn measure(&mut self) {
        let _ = self.memory.measure();
    }

    fn changes(&mut self, keep: LineVisitor) -> bool {
        self.is_at_rest() && self.memory.changes(keep).is_ok()
    }

    fn patch(&mut self, offset: u32, line: &[u8; LINE]) {
        self.memory.patch(offset, line);
    }
}

#[cfg(test)]
mod tests {
    use super::is_at_least;

    #[test]
    fn kernel_releases_are_compared_by_number() {
        for old in ["5.15.0-91-generic", "6.1.0-59-amd64", "6.8.0", "6.12.48+deb13-amd64", ""] {
            assert!(!is_at_least(old, [6, 13]), "{old}");
        }
        for new in ["6.13.0", "6.13-rc1", "6.14.0-27-generic", "7.0.1", "10.2"] {
            assert!(is_at_least(new, [6, 13]), "{new}");
        }
    }
}
