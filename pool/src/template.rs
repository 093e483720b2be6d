//! Runs a group's init once, and then makes any number of sandboxes that start from the result.

use crate::memory::Memory;
use crate::microvm::{Guest, Original, ToolsError};
use crate::sandbox::kvm::{Machine, Model};
use crate::sandbox::process::Process;
use crate::sandbox::{Error, INTERRUPT_GRACE, Step, longest_wait};
use crate::snapshot::Snapshot;
use crate::{Crash, Fault, Image, Isolation, Outcome, Sandbox, Tick, arch};
use mma::abi::{self, Header};
use std::time::{Duration, Instant};
use std::{fs::File, path::Path, sync::Arc};

/// What a group's init is given.
pub struct Setup<'a> {
    pub heap_size: u32,
    /// Leading stages whose work the host's sockets do.
    pub skip: u32,
    /// Encoded as `abi.h` describes.
    pub settings: &'a [u8],
    /// Then the snapshot must not reach a disk.
    pub has_secret: bool,
    pub cpu_limit: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum InitError {
    #[error(transparent)]
    Sandbox(#[from] Error),
    #[error(transparent)]
    Tools(#[from] ToolsError),
    #[error("its settings are larger than 64 KiB")]
    Settings,
    #[error("init {}", .0.fault)]
    Crashed(Box<Crash>),
}

enum Mould {
    Process(File),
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
    snapshot: Arc<Snapshot>,
}

impl Template {
    /// For `process` and `kvm`. `log` gets the stage and the text of each line that init logs.
    pub fn new(
        isolation: Isolation,
        image: &Image,
        setup: &Setup,
        log: impl FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        Ok(Self(Origin::Local(Local::new(isolation, image, setup, log)?)))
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
            let tools = crate::microvm::Tools::find(isolation)?;
            crate::microvm::probe(&tools)?;
            return Ok(tools.summary.clone());
        }
        Local::before_init(isolation, &Image::of_code(vec![0]), 0)?.sandbox(None)?;
        Ok(String::new())
    }

    /// A sandbox that holds the snapshot, for the worker on `cpu`. The calling thread must outlive it.
    pub fn sandbox(&self, cpu: Option<usize>) -> Result<Box<dyn Sandbox>, Error> {
        match &self.0 {
            Origin::Local(local) => local.sandbox(cpu),
            Origin::MicroVm(original) => original.restore(),
        }
    }

    pub(crate) fn is_micro_vm(&self) -> bool {
        matches!(self.0, Origin::MicroVm(_))
    }

    pub fn snapshot_size(&self) -> usize {
        match &self.0 {
            Origin::Local(local) => local.snapshot.size(),
            Origin::MicroVm(original) => original.size(),
        }
    }
}

impl Local {
    fn new(
        isolation: Isolation,
        image: &Image,
        setup: &Setup,
        mut log: impl FnMut(u32, &[u8]),
    ) -> Result<Self, InitError> {
        let mut template =
            Self::before_init(isolation, image, setup.settings.len() + setup.heap_size as usize)?;
        let memory = template.memory()?;
        let snapshot = match &template.mould {
            Mould::Process(program) => {
                let mut process = Process::new(program, memory, None)?;
                init(&mut process, setup, &mut log)?;
                process.memory.snapshot()
            }
            Mould::Kvm(model) => {
                let mut machine = Machine::new(model, memory)?;
                init(&mut machine, setup, &mut log)?;
                machine.memory.snapshot()
            }
        };
        template.snapshot = Arc::new(snapshot.step("take the snapshot")?);
        Ok(template)
    }

    fn before_init(isolation: Isolation, image: &Image, extra: usize) -> Result<Self, Error> {
        const HEAP_ALIGNMENT: usize = 16;
        let end = abi::DATA + image.globals_size + extra + HEAP_ALIGNMENT;
        let memory_size = end.next_multiple_of(abi::PAGE) - abi::STACK;
        let mould = match isolation {
            Isolation::Process => {
                let program = arch::process::program(image, memory_size);
                Mould::Process(arch::sealed_file(&program).step("store the image")?)
            }
            _ => Mould::Kvm(Model::new(image, memory_size)?),
        };
        Ok(Self { mould, memory_size, snapshot: Arc::new(Snapshot::of_globals(&image.globals)) })
    }

    fn memory(&self) -> Result<Memory, Error> {
        Memory::new(self.memory_size, self.snapshot.clone()).step("make a sandbox's memory")
    }

    fn sandbox(&self, cpu: Option<usize>) -> Result<Box<dyn Sandbox>, Error> {
        Ok(match &self.mould {
            Mould::Process(program) => Box::new(Process::new(program, self.memory()?, cpu)?),
            Mould::Kvm(model) => Box::new(Machine::new(model, self.memory()?)?),
        })
    }
}

pub(crate) fn init(
    sandbox: &mut dyn Sandbox,
    setup: &Setup,
    log: &mut dyn FnMut(u32, &[u8]),
) -> Result<(), InitError> {
    let fields = abi::Init { heap_size: setup.heap_size, skip: setup.skip };
    let inbox = &mut sandbox.mailbox().inbox;
    inbox
        .push(Header::new(abi::EVENT_INIT, 0), &[bytemuck::bytes_of(&fields), setup.settings])
        .map_err(|_| InitError::Settings)?;
    inbox.publish();

    let mut tick = Tick::new().step("make a timer")?;
    tick.start().step("start a timer")?;
    let (mut used, start, mut interrupted) = (Duration::ZERO, Instant::now(), None);
    let ran = loop {
        match sandbox.run(Duration::from_millis(5)) {
            Outcome::Yielded => break Ok(()),
            Outcome::Faulted(fault) => break Err(fault),
            Outcome::Preempted(time) | Outcome::Pending(time) => used += time,
        }
        sandbox.wait(Duration::from_millis(5));
        if used > setup.cpu_limit || start.elapsed() > longest_wait(setup.cpu_limit) {
            match interrupted {
                None if sandbox.interrupt() => interrupted = Some(Instant::now()),
                Some(at) if at.elapsed() < INTERRUPT_GRACE => {}
                _ => break Err(Fault::CpuLimit),
            }
        }
    };
    let mailbox = sandbox.mailbox();
    let logged = mailbox.outbox.sync().and_then(|()| {
        mailbox.empty_outbox(None, None, |message, _| {
            if message.header.event == abi::EVENT_LOG {
                log(message.header.conn, message.read(&mut [0; abi::MAX_LOG]));
            }
        })
    });
    ran.and(logged.map(drop).map_err(Fault::from))
        .map_err(|fault| InitError::Crashed(Box::new(sandbox.autopsy(fault))))
}
