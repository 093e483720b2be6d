//! Runs a group's init in a sandbox of any isolation.

use crate::error::{Error, Step};
use crate::isolation::ToolsError;
use crate::sandbox::{INTERRUPT_GRACE, wall_clock_limit};
use crate::{Crash, Fault, Outcome, Sandbox, Tick};
use mma::abi::{self, Header};
use std::time::{Duration, Instant};

/// What a group's init is given.
#[derive(Clone, Default)]
pub struct Setup {
    pub heap_size: u32,
    /// Leading stages whose work the host's sockets do.
    pub skip: u32,
    /// Encoded as `abi.h` describes.
    pub settings: Vec<u8>,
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

pub(crate) fn init(
    sandbox: &mut dyn Sandbox,
    setup: &Setup,
    log: &mut dyn FnMut(u32, &[u8]),
) -> Result<(), InitError> {
    let fields = abi::Init { heap_size: setup.heap_size, skip: setup.skip };
    let inbox = &mut sandbox.mailbox().inbox;
    inbox
        .push(Header::new(abi::EVENT_INIT, 0), &[bytemuck::bytes_of(&fields), &setup.settings])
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
        if used > setup.cpu_limit || start.elapsed() > wall_clock_limit(setup.cpu_limit) {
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
        .map_err(|fault| InitError::Crashed(Box::new(sandbox.crash_report(fault))))
}
