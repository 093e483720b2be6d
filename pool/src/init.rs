//! Runs a group's init, which is its stages' `on_init` hooks, in a sandbox of any isolation. A
//! `Template` does this before it takes a snapshot.

use crate::error::{Error, Step};
use crate::isolation::ToolsError;
use crate::sandbox::{INTERRUPT_GRACE, wall_clock_limit};
use crate::{Crash, Fault, Files, Outcome, Sandbox, Tick};
use mma::abi::{self, Header};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often the limits are checked while init runs.
const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// What a group's init is given.
#[derive(Clone, Default)]
pub struct Setup {
    /// In bytes.
    pub heap_size: u32,
    /// How many leading stages to skip, because the host's sockets do their work.
    pub skip: u32,
    /// The stages' settings, encoded as `abi.h` describes.
    pub settings: Vec<u8>,
    /// Whether the settings hold a secret, in which case the snapshot must not reach a disk.
    pub has_secret: bool,
    /// The most processor time that init may use.
    pub cpu_limit: Duration,
    /// Under `process`, lets the host's user debug the group's sandboxes, which then run an
    /// executable that is written to this path.
    pub debug_executable: Option<PathBuf>,
    /// For a group whose image is the Linux layer. `heap_size` is then all that it may touch.
    pub linux: Option<LinuxSetup>,
}

#[derive(Clone)]
pub struct LinuxSetup {
    pub files: Arc<Files>,
    /// How long the program may take to start, and to serve its warm-up.
    pub start_timeout: Duration,
    /// The bytes that the program's tenant has left for the start.
    pub memory_left: usize,
    /// What an ordinary client sends, if that is known.
    pub usual_request: Vec<u8>,
}

/// Why a group's snapshot could not be taken.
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
    /// Holds the cause, which may be in the guest's own words.
    #[error("its program {0}")]
    NotStarted(String),
}

/// Sends the guest a seed and `EVENT_INIT`.
pub(crate) fn send_init(sandbox: &mut dyn Sandbox, setup: &Setup) -> Result<(), InitError> {
    // A program's group has no stage to skip, so that field has the time allowed.
    let skip = setup.linux.as_ref().map_or(setup.skip, |it| it.start_timeout.as_millis() as u32);
    let fields = abi::Init { heap_size: setup.heap_size, skip };
    let mut seed = [0; abi::SEED_SIZE];
    getrandom::fill(&mut seed).map_err(std::io::Error::from).step("get random bytes")?;
    let body = [bytemuck::bytes_of(&fields), &setup.settings];
    let inbox = &mut sandbox.mailbox().inbox;
    inbox
        .push(Header::new(abi::EVENT_DATA, 0), &[&seed])
        .and_then(|()| inbox.push(Header::new(abi::EVENT_INIT, 0), &body))
        .map_err(|_| InitError::Settings)?;
    inbox.publish();
    Ok(())
}

/// Runs the guest's init. `log` gets the stage's index and the text of each line that it logs.
pub(crate) fn init(
    sandbox: &mut dyn Sandbox,
    setup: &Setup,
    log: &mut dyn FnMut(u32, &[u8]),
) -> Result<(), InitError> {
    if let Some(linux) = &setup.linux {
        return crate::linux::start::start(sandbox, setup, linux, log);
    }
    send_init(sandbox, setup)?;
    let mut tick = Tick::new().step("make a timer")?;
    tick.start().step("start a timer")?;
    let ran = run_until_yield(sandbox, setup.cpu_limit);
    // The log is read even after a fault, which it may explain.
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

/// Runs the guest until it yields, faults or passes its time limits. A `Tick`, the timer signal
/// that preempts a guest, must be running.
fn run_until_yield(sandbox: &mut dyn Sandbox, cpu_limit: Duration) -> Result<(), Fault> {
    let start = Instant::now();
    let mut used = Duration::ZERO;
    let mut interrupted: Option<Instant> = None;
    loop {
        match sandbox.run(CHECK_INTERVAL) {
            Outcome::Yielded => return Ok(()),
            Outcome::Faulted(fault) => return Err(fault),
            Outcome::Preempted(time) | Outcome::Pending(time) => used += time,
        }
        sandbox.wait(CHECK_INTERVAL);
        if used > cpu_limit || start.elapsed() > wall_clock_limit(cpu_limit) {
            // A microVM is first asked to fault, which gives a backtrace.
            match interrupted {
                None if sandbox.interrupt() => interrupted = Some(Instant::now()),
                Some(at) if at.elapsed() < INTERRUPT_GRACE => {}
                _ => return Err(Fault::CpuLimit),
            }
        }
    }
}
