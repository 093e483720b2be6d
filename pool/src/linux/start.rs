//! A program's init: runs the guest until the program listens, has served its warm-up and is idle.
//! The Linux layer watches for all of that. The host is the layer's clock, and holds it to its time.

use crate::error::Step;
use crate::init::{self, InitError, LinuxSetup, Setup};
use crate::{Fault, Outcome, Sandbox, Tick, clock};
use mma::abi::{self, Header};
use std::time::{Duration, Instant};

/// How often the guest's log is read while it runs.
const CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// The layer gives up by itself, and says why. It gets this much longer before the host stops it.
const GRACE: Duration = Duration::from_secs(2);
const OVER_QUOTA: &str = "took more memory as it started than its tenant or this host has left.\n\
    Raise the quota `memory`, or make the program smaller.";

/// What the guest has asked of the host.
#[derive(Default)]
struct Requests {
    wake_ns: Option<u64>,
    /// Why the program could not be started.
    failure: Option<String>,
}

/// `log` gets the stage's index and the text of each line of the program's output.
pub(crate) fn start(
    sandbox: &mut dyn Sandbox,
    setup: &Setup,
    linux: &LinuxSetup,
    log: &mut dyn FnMut(u32, &[u8]),
) -> Result<(), InitError> {
    init::send_init(sandbox, setup)?;
    let mut tick = Tick::new().step("make a timer")?;
    let deadline = Instant::now() + linux.start_timeout + GRACE;
    let mut requests = Requests::default();
    tick.start().step("start a timer")?;
    loop {
        let outcome = sandbox.run(CHECK_INTERVAL);
        // The log is read even after a fault, which it may explain.
        let read = read_outbox(sandbox, &mut requests, log);
        if let Some(cause) = requests.failure {
            return Err(InitError::NotStarted(cause));
        }
        sandbox.measure();
        match (outcome, read) {
            (Outcome::Faulted(fault), _) | (_, Err(fault)) => {
                return Err(InitError::NotStarted(fault.to_string()));
            }
            _ if sandbox.size() > linux.memory_left => {
                return Err(InitError::NotStarted(OVER_QUOTA.into()));
            }
            _ if Instant::now() > deadline => {
                return Err(InitError::NotStarted("ran past its `start_timeout`".into()));
            }
            (Outcome::Yielded, _) => {
                let Some(wake_ns) = requests.wake_ns.take() else { return Ok(()) };
                let delay = Duration::from_nanos(wake_ns.saturating_sub(clock::now_ns()));
                std::thread::sleep(delay.min(deadline.saturating_duration_since(Instant::now())));
                let inbox = &mut sandbox.mailbox().inbox;
                let _ = inbox.push(Header::new(abi::EVENT_TIMER, 0), &[]);
                inbox.publish();
            }
            _ => {}
        }
    }
}

fn read_outbox(
    sandbox: &mut dyn Sandbox,
    requests: &mut Requests,
    log: &mut dyn FnMut(u32, &[u8]),
) -> Result<(), Fault> {
    let mailbox = sandbox.mailbox();
    mailbox.inbox.sync()?;
    mailbox.outbox.sync()?;
    mailbox.empty_outbox(None, None, |message, _| {
        let mut body = [0; abi::MAX_LOG];
        let body = message.read(&mut body);
        match message.header.event {
            abi::EVENT_LOG => log(message.header.conn, body),
            abi::EVENT_EXIT => requests.failure = Some(String::from_utf8_lossy(body).into()),
            abi::EVENT_TIMER => {
                let wake_ns = body.try_into().map(u64::from_le_bytes).ok();
                requests.wake_ns = wake_ns.filter(|&ns| ns != crate::pipeline::NEVER);
            }
            _ => {}
        }
    })?;
    Ok(())
}
