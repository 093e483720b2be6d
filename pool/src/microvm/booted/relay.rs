//! A booted guest, as a `Sandbox`. The relay plays the guest's part on the rings: it passes the
//! inbox to the guest's bridge, and fills the outbox from the bridge and from the console.
//!
//! `run` happens on a worker, so it neither blocks nor allocates, and it parses no packet.

use crate::headroom::MappingReservation;
use crate::microvm::bridge::Orders;
use crate::microvm::bridge::channel::{self, MAX_MESSAGE, Notice};
use crate::microvm::crash::unikraft_crash;
use crate::microvm::handover::{Kind, RunningVm};
use crate::microvm::link::Link;
use crate::microvm::process::{Process, ProcessState};
use crate::microvm::vmm::Vmm;
use crate::slice::{Slice, Stop};
use crate::{Crash, Fault, Outcome, Sandbox};
use mma::abi::{self, Header};
use mma::{Descriptors, Mailbox, Producer};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::Duration;

/// The most messages that one run takes from the bridge.
const MESSAGES_IN_RUN: usize = 64;

/// The guest's two rings, which are in the daemon's own memory.
struct Rings {
    mailbox: Mailbox,
    /// The guest's end of the outbox.
    output: Producer,
    _reserved: MappingReservation,
}

impl Rings {
    fn new() -> io::Result<Self> {
        let _reserved = MappingReservation::reserve(2)?;
        let (inbox, _) = mma::channel(abi::RING_SLOTS)?;
        let (output, outbox) = mma::channel(abi::RING_SLOTS)?;
        Ok(Self {
            mailbox: Mailbox {
                inbox,
                outbox,
                is_middlebox: false,
                capture: 0,
                clock: Default::default(),
            },
            output,
            _reserved,
        })
    }

    /// Brings `output` up to date. The host may have rewound the outbox if that is empty.
    fn begin_run(&mut self) -> Result<(), Fault> {
        self.mailbox.outbox.sync()?;
        if self.mailbox.outbox.is_empty() {
            self.mailbox.outbox.rewind();
            self.output.rewind();
        }
        Ok(self.output.sync().map(drop)?)
    }
}

/// What a reload passes on of a booted guest, besides its `Vmm`. The guest's connections are in the
/// bridge, which goes on running, and what the bridge sends meanwhile waits in the channel.
#[derive(Serialize, Deserialize)]
pub(in crate::microvm) struct RelayState {
    bridge: ProcessState,
    channel: usize,
    line: Vec<u8>,
}

pub(super) struct Relay {
    /// Dropped before `vmm`, since a bridge that is starting finds Firecracker by its process id.
    bridge: Process,
    vmm: Vmm,
    channel: OwnedFd,
    rings: Rings,
    buffer: Box<[u8]>,
    /// The console's unfinished line. It never outgrows its capacity.
    line: Vec<u8>,
    /// Whether the guest listens on its port.
    pub is_ready: bool,
}

impl Relay {
    /// Starts the bridge of a guest that is booting.
    pub(super) fn new(vmm: Vmm, link: Link, orders: &Orders) -> io::Result<Self> {
        let (channel, theirs) = channel::pair()?;
        let orders = serde_json::to_vec(orders)?;
        if orders.len() > abi::MAX_LEN {
            return Err(io::Error::other("the program has too many backends"));
        }
        channel::send(channel.as_fd(), Header::new(abi::EVENT_INIT, 0), &orders)?;
        let bridge = Command::new("/proc/self/exe")
            .arg("bridge")
            .stdin(theirs)
            .stdout(link.fd().try_clone_to_owned()?)
            .stderr(Stdio::null())
            .spawn()?;
        Self::of_parts(Process::Child(bridge), vmm, channel)
    }

    pub(super) fn take_over(
        vmm: Vmm,
        state: &RelayState,
        files: &mut Descriptors,
    ) -> io::Result<Self> {
        let bridge = Process::take_over(&state.bridge, files)?;
        let mut relay = Self::of_parts(bridge, vmm, files.take(state.channel)?)?;
        relay.line.extend(state.line.iter().take(abi::MAX_LOG - 1));
        relay.is_ready = true;
        Ok(relay)
    }

    fn own_processes(&mut self) {
        self.bridge.own();
        self.vmm.process.own();
    }

    fn of_parts(bridge: Process, vmm: Vmm, channel: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            bridge,
            vmm,
            channel,
            rings: Rings::new()?,
            buffer: vec![0; MAX_MESSAGE].into(),
            line: Vec::with_capacity(abi::MAX_LOG),
            is_ready: false,
        })
    }

    /// Sends the bridge as much of the inbox as it takes. Returns whether that was anything.
    fn send_inbox(&mut self) -> Result<bool, Fault> {
        let mut inbox = self.rings.mailbox.inbox.unconsumed();
        let mut has_consumed = false;
        while let Some(message) = inbox.peek()? {
            // A timer only stands for the relay's own wish to run.
            if message.header.event != abi::EVENT_TIMER {
                let body = message.read(&mut self.buffer);
                // `read_bridge` finds out if the bridge has ended.
                if channel::send(self.channel.as_fd(), message.header, body).is_err() {
                    break;
                }
            }
            inbox.pop();
            has_consumed = true;
        }
        inbox.release();
        Ok(has_consumed)
    }

    fn has_room(&self) -> bool {
        self.rings.output.room() == abi::MAX_LEN
    }

    fn read_bridge(&mut self) -> Result<(), Fault> {
        for _ in 0..MESSAGES_IN_RUN {
            if !self.has_room() {
                break;
            }
            let (header, body) = match channel::receive(self.channel.as_fd(), &mut self.buffer) {
                Ok(message) => message,
                Err(Errno::EAGAIN) => break,
                Err(_) => return Err(Fault::Lost),
            };
            match Notice::of(header) {
                None => drop(self.rings.output.push(header, &[body])),
                Some(Notice::Ready) => self.is_ready = true,
                Some(Notice::Drained) => {}
                Some(Notice::CpuLimit) => return Err(Fault::CpuLimit),
                Some(Notice::NotListening) => return Err(Fault::NotListening),
            }
        }
        Ok(())
    }

    /// Turns some of the console's output into log messages. Fails once Firecracker has ended.
    fn read_console(&mut self) -> Result<(), Fault> {
        if !self.has_room() {
            return Ok(());
        }
        let text = self.vmm.take_console();
        for &byte in text.unwrap_or(b"\n") {
            if !matches!(byte, b'\r' | b'\n' | 0) {
                self.line.push(byte);
            }
            if (byte == b'\n' && !self.line.is_empty()) || self.line.len() == abi::MAX_LOG {
                let _ = self.rings.output.push(Header::new(abi::EVENT_LOG, 0), &[&self.line]);
                self.line.clear();
            }
        }
        if text.is_some() {
            return Ok(());
        }
        // A client could have a program print what looks like a crash, so only now is that believed.
        Err(unikraft_crash(self.vmm.console_tail()).map_or(Fault::ShutDown, |crash| crash.fault))
    }

    fn exchange(&mut self) -> Result<bool, Fault> {
        self.rings.begin_run()?;
        let has_consumed = self.send_inbox()?;
        let console = self.read_console();
        let bridge = self.read_bridge();
        self.rings.output.publish();
        console.and(bridge).map(|()| has_consumed)
    }
}

impl Sandbox for Relay {
    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.rings.mailbox
    }

    fn run(&mut self, _: Duration) -> Outcome {
        self.own_processes();
        match self.exchange() {
            Ok(true) => Outcome::Yielded,
            // The channel is full. The bridge sends `Notice::Drained` once it has room.
            Ok(false) => Outcome::Pending(Duration::ZERO),
            Err(fault) => Outcome::Faulted(fault),
        }
    }

    fn is_lost(&mut self) -> bool {
        self.vmm.take_console().is_none()
    }

    fn fds(&self) -> Option<[BorrowedFd<'_>; 2]> {
        Some([self.channel.as_fd(), self.vmm.console_fd()])
    }

    fn speaks_unasked(&self) -> bool {
        true
    }

    fn hand_over(&self, files: &mut Descriptors) -> io::Result<RunningVm> {
        let state = RelayState {
            bridge: self.bridge.hand_over(files)?,
            channel: files.add(&self.channel)?,
            line: self.line.clone(),
        };
        Ok(RunningVm::new(self.vmm.hand_over(files)?, Kind::Booted(state)))
    }

    fn crash_report(&mut self, fault: Fault) -> Crash {
        Crash { fault, stage: 0, frames: Default::default() }
    }

    fn recycle(&mut self, _: &mut Slice) -> Result<(), Stop> {
        // A guest serves one client, and is replaced by a newly booted one.
        self.own_processes();
        Err(Stop::Failed)
    }
}
