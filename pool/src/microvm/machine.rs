//! A running microVM, as a `Sandbox`.
//!
//! A microVM shares no memory with the host. Each side has its own copy of the rings, and the MMA
//! checks the host's copy like any other. In one *exchange*, the host sends the inbox's unconsumed
//! slots (a ring's 64-byte units) over the `Link`, the guest handles them, and the guest sends back
//! the outbox slots that it filled. Either side pauses after a window of datagrams, until the other
//! sends `LINK_GO_ON`. `abi.h` defines the datagrams.

use super::crash::{self, ConsoleCrash};
use super::handover::{Kind, RunningVm};
use super::link::{Arp, Link, MAX_BODY, MAX_FRAME, Received};
use super::tools::start_timeout;
use super::vmm::Vmm;
use crate::error::{Error, Step};
use crate::fault::{Frames, fault_from_vector};
use crate::headroom::MappingReservation;
use crate::sandbox::Priority;
use crate::slice::{Slice, Stop};
use crate::{Crash, Fault, Outcome, Sandbox, clock};
use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapRaw};
use mma::abi::{self, RING_SLOTS, SLOT};
use mma::{Corrupt, Descriptors, Mailbox};
use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A guest that sends more frames in one exchange is flooding. This is far more than a full outbox
/// and the runtime's checkpoints take.
const MAX_FRAMES_IN_EXCHANGE: usize = 4 * RING_SLOTS / abi::LINK_SLOTS;
/// How often to refresh the guest's ARP cache: well within the five minutes for which Unikraft's
/// network stack keeps an entry.
const ARP_INTERVAL: Duration = Duration::from_secs(60);
/// Long enough for a clone, a microVM that was restored from the snapshot, to answer its client's
/// first message.
const HEAD_START: Duration = Duration::from_millis(2);
/// How often a guest that is starting is polled and pinged.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const UNKNOWN_STAGE: u32 = u32::MAX;

/// When the head start of the last clone to get a client ends, in monotonic nanoseconds.
static HEAD_START_ENDS: AtomicU64 = AtomicU64::new(0);

/// Delays a restore until the last clone to get a client has had time to reply.
///
/// Taking a clone from a warm pool orders its replacement. If the restore started at once on the
/// same core, it would get whole time slices ahead of the first reply. This function sleeps only
/// once, so a stream of clients cannot put the restore off for ever.
pub(crate) fn wait_for_head_start() {
    let end = Duration::from_nanos(HEAD_START_ENDS.load(Relaxed));
    std::thread::sleep(end.saturating_sub(clock::read(ClockId::CLOCK_MONOTONIC)));
}

/// The host's copy of the control block and the rings, at the addresses of `abi.h`.
struct Mirror(Arc<MmapRaw>);

impl Mirror {
    /// The host's pointer to `len` bytes at a guest's address.
    fn at(&self, address: usize, len: usize) -> *mut u8 {
        assert!(address >= abi::STACK && address - abi::STACK + len <= self.0.len());
        self.0.as_mut_ptr().wrapping_add(address - abi::STACK)
    }

    fn read(&self, address: usize, to: &mut [u8]) {
        // SAFETY: `at` checked the bounds, and only this thread uses the mapping.
        unsafe { self.at(address, to.len()).copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
    }

    fn write(&self, address: usize, from: &[u8]) {
        // SAFETY: `at` checked the bounds, and only this thread uses the mapping.
        unsafe { self.at(address, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    }

    /// Reads the ring index at `offset` in the control block.
    fn index(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.read(abi::CONTROL + offset, &mut bytes);
        u32::from_ne_bytes(bytes)
    }
}

/// The address of a slot, in the ring that starts at `ring`.
fn slot_address(ring: usize, index: u32) -> usize {
    ring + index as usize % RING_SLOTS * SLOT
}

/// The progress of one run of the guest.
struct Exchange {
    /// The header for the host's datagrams: the ring indices as they were when the exchange began.
    /// `first_slot` is the next inbox slot to send.
    header: abi::Link,
    /// Whether the host has sent all of the inbox, so that it is the guest's turn to send.
    all_sent: bool,
    /// The outbox index that the guest's next datagram must start at.
    next_outbox_slot: u32,
    /// Ethernet frames of any kind that the guest has sent.
    frames: usize,
}

/// Whether the guest has finished an exchange.
#[derive(PartialEq)]
enum Status {
    Running,
    Yielded,
}

/// The body of a `LINK_FAULT` datagram.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FaultReport {
    cause: u64,
    address: u64,
    backtrace: Frames,
}

/// One `firecracker` or `unikraft` sandbox.
pub(crate) struct MicroVm {
    pub(super) vmm: Vmm,
    link: Link,
    mirror: Mirror,
    mailbox: Mailbox,
    /// The exchange in progress, if the guest has yet to yield.
    exchange: Option<Exchange>,
    /// Where the guest loaded its program.
    load_address: u64,
    /// Firecracker's processor time at the last `Outcome::Pending`.
    cpu_time: Duration,
    last_arp: Option<Instant>,
    /// Whether this clone is warmed up, and has yet to get a client.
    is_spare: bool,
    /// The stage that the guest last said was running, or `UNKNOWN_STAGE`.
    stage: u32,
    /// From the guest's report of a fault.
    backtrace: Option<Frames>,
    _reserved: MappingReservation,
}

/// What a reload passes on of a clone, besides its `Vmm`.
#[derive(Serialize, Deserialize)]
pub(super) struct CloneState {
    link: usize,
    load_address: u64,
}

impl MicroVm {
    pub(super) fn take_over(
        vmm: Vmm,
        state: &CloneState,
        files: &mut Descriptors,
    ) -> io::Result<Self> {
        let link = Link::new(files.take(state.link)?);
        Self::new(vmm, link, state.load_address).map_err(io::Error::other)
    }

    pub(crate) fn new(vmm: Vmm, link: Link, load_address: u64) -> Result<Self, Error> {
        const STEP: &str = "make a microVM's rings";
        const SIZE: usize = abi::FAULT_STACK - abi::STACK;
        let _reserved = MappingReservation::reserve(1).step(STEP)?;
        let memory = Arc::new(MmapMut::map_anon(SIZE).step(STEP)?.into());
        let mailbox = Mailbox::new(&memory);
        Ok(Self {
            vmm,
            link,
            mirror: Mirror(memory),
            mailbox,
            exchange: None,
            load_address,
            cpu_time: Duration::ZERO,
            last_arp: None,
            is_spare: false,
            stage: UNKNOWN_STAGE,
            backtrace: None,
            _reserved,
        })
    }

    /// Sends a datagram of this kind, with no body.
    fn send(&self, kind: usize) -> nix::Result<()> {
        self.link.send(&abi::Link { kind: kind as u32, ..Zeroable::zeroed() }, &[])
    }

    /// Calls `step` until it returns a value, and waits for the guest in between. Fails after
    /// `start_timeout`.
    fn poll_until<T>(
        &mut self,
        mut step: impl FnMut(&mut Self) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let deadline = Instant::now() + start_timeout();
        let failure = loop {
            match step(self) {
                Ok(Some(result)) => return Ok(result),
                Ok(None) if Instant::now() < deadline => self.wait(POLL_INTERVAL),
                Ok(None) => break ErrorKind::TimedOut.into(),
                Err(error) => break error,
            }
        };
        Err(self.vmm.with_console(failure))
    }

    /// Pings a booting guest until it answers. Returns its program's load address, which the answer
    /// holds.
    pub(crate) fn await_boot(&mut self) -> Result<u64, Error> {
        let mut last_ping: Option<Instant> = None;
        let answered = self.poll_until(|machine| {
            if last_ping.is_none_or(|last| last.elapsed() > POLL_INTERVAL) {
                last_ping = Some(Instant::now());
                let _ = machine.send(abi::LINK_PING);
            }
            match machine.link.receive(&mut [0; MAX_FRAME]) {
                Received::Datagram(_, body) => {
                    Ok(body.first_chunk().map(|&bytes| u64::from_le_bytes(bytes)))
                }
                _ if machine.vmm.read_console() => Ok(None),
                _ => Err(ErrorKind::UnexpectedEof.into()),
            }
        });
        self.load_address = answered.step("get the guest ready")?;
        Ok(self.load_address)
    }

    /// Runs an empty exchange, which shows that the clone works, and takes the page faults that its
    /// client would otherwise wait for.
    pub(crate) fn warm_up(&mut self) -> Result<(), Error> {
        let yielded = self.poll_until(|machine| match machine.run(Duration::ZERO) {
            Outcome::Yielded => Ok(Some(())),
            Outcome::Faulted(fault) => Err(io::Error::other(format!("it {fault}"))),
            _ => Ok(None),
        });
        self.is_spare = true;
        yielded.step("wake a restored guest")
    }

    fn begin_exchange(&mut self) -> Exchange {
        if std::mem::take(&mut self.is_spare) {
            let end = clock::read(ClockId::CLOCK_MONOTONIC) + HEAD_START;
            HEAD_START_ENDS.store(end.as_nanos() as u64, Relaxed);
        }
        if self.last_arp.is_none_or(|last| last.elapsed() > ARP_INTERVAL) {
            self.last_arp = Some(Instant::now());
            self.link.send_arp(Arp::Request);
        }
        let inbox_tail = self.mirror.index(abi::INBOX_TAIL);
        let header = abi::Link {
            first_slot: inbox_tail,
            inbox_head: self.mirror.index(abi::INBOX_HEAD),
            inbox_tail,
            outbox_head: self.mirror.index(abi::OUTBOX_HEAD),
            outbox_tail: self.mirror.index(abi::OUTBOX_TAIL),
            capture: self.mailbox.capture,
            ..Zeroable::zeroed()
        };
        Exchange { header, all_sent: false, next_outbox_slot: header.outbox_head, frames: 0 }
    }

    /// Sends the inbox's next slots, in up to `LINK_WINDOW` datagrams.
    fn send_window(&self, exchange: &mut Exchange) -> Result<(), Fault> {
        let header = &mut exchange.header;
        for count in 1..=abi::LINK_WINDOW {
            let left = header.inbox_head.wrapping_sub(header.first_slot) as usize;
            let mut body = [0; MAX_BODY];
            let body = &mut body[..left.min(abi::LINK_SLOTS) * SLOT];
            for (n, to) in (0..).zip(body.chunks_mut(SLOT)) {
                self.mirror.read(slot_address(abi::INBOX, header.first_slot.wrapping_add(n)), to);
            }
            exchange.all_sent = left <= abi::LINK_SLOTS;
            let kind = if exchange.all_sent {
                abi::LINK_LAST
            } else if count == abi::LINK_WINDOW {
                abi::LINK_PAUSE
            } else {
                abi::LINK_MORE
            };
            header.kind = kind as u32;
            header.clock = clock::for_guest(self.mailbox.clock);
            self.link.send(header, body).map_err(|_| Fault::Lost)?;
            header.first_slot = header.first_slot.wrapping_add(abi::LINK_SLOTS as u32);
            if exchange.all_sent {
                break;
            }
        }
        Ok(())
    }

    /// Handles the frames that the guest has sent so far, without blocking.
    fn receive(&mut self, exchange: &mut Exchange) -> Result<Status, Fault> {
        let mut buffer = [0; MAX_FRAME];
        while exchange.frames < MAX_FRAMES_IN_EXCHANGE {
            let received = self.link.receive(&mut buffer);
            if matches!(received, Received::Nothing) {
                return Ok(Status::Running);
            }
            exchange.frames += 1;
            let Received::Datagram(header, body) = received else { continue };
            match header.kind as usize {
                abi::LINK_GO_ON if !exchange.all_sent => self.send_window(exchange)?,
                kind @ (abi::LINK_MORE | abi::LINK_PAUSE | abi::LINK_LAST) if exchange.all_sent => {
                    self.store_slots(exchange, &header, body)?;
                    // A guest also sends its output between messages, as a checkpoint. Its indices
                    // are taken whenever all the slots that they cover have come.
                    if kind == abi::LINK_LAST || header.outbox_head == exchange.next_outbox_slot {
                        self.store_indices(exchange, &header)?;
                    }
                    match kind {
                        abi::LINK_PAUSE => self.send(abi::LINK_GO_ON).map_err(|_| Fault::Lost)?,
                        abi::LINK_LAST => return Ok(Status::Yielded),
                        _ => {}
                    }
                }
                abi::LINK_FAULT => {
                    let bytes = body.get(..size_of::<FaultReport>()).ok_or(Corrupt::Length)?;
                    let report: FaultReport = bytemuck::pod_read_unaligned(bytes);
                    self.stage = header.stage;
                    self.backtrace = Some(report.backtrace);
                    self.store_indices(exchange, &header)?;
                    return Err(fault_from_vector(report.cause, report.address));
                }
                _ => {}
            }
        }
        Err(Fault::Flood)
    }

    /// Copies a datagram's slots into the host's outbox. They must follow the last datagram's.
    fn store_slots(
        &self,
        exchange: &mut Exchange,
        header: &abi::Link,
        body: &[u8],
    ) -> Result<(), Fault> {
        if header.first_slot != exchange.next_outbox_slot {
            return Err(Corrupt::Index.into());
        }
        for from in body.chunks_exact(SLOT) {
            self.mirror.write(slot_address(abi::OUTBOX, exchange.next_outbox_slot), from);
            exchange.next_outbox_slot = exchange.next_outbox_slot.wrapping_add(1);
        }
        Ok(())
    }

    /// Copies the guest's two ring indices into the host's control block. The outbox's head is set
    /// to cover only the slots that came, and it is a fault if the guest states a different head.
    fn store_indices(&mut self, exchange: &Exchange, header: &abi::Link) -> Result<(), Fault> {
        self.mirror.write(abi::CONTROL + abi::INBOX_TAIL, &header.inbox_tail.to_ne_bytes());
        self.mirror
            .write(abi::CONTROL + abi::OUTBOX_HEAD, &exchange.next_outbox_slot.to_ne_bytes());
        self.stage = header.stage;
        if header.outbox_head == exchange.next_outbox_slot {
            Ok(())
        } else {
            Err(Corrupt::Index.into())
        }
    }

    /// Fails if Firecracker has ended, or the console shows a crash. Unikraft's kernel reports a
    /// fault only on its console, and may never finish the report.
    fn check_console(&mut self) -> Result<(), Fault> {
        let is_alive = self.vmm.read_console();
        match crash::unikraft_crash(self.vmm.console_tail()) {
            Some(ConsoleCrash { fault, instruction: Some(instruction) }) => {
                let mut backtrace = Frames::default();
                backtrace[0] = instruction.wrapping_sub(self.load_address);
                self.backtrace = Some(backtrace);
                Err(fault)
            }
            _ if is_alive => Ok(()),
            Some(ConsoleCrash { fault, instruction: None }) => Err(fault),
            None => Err(Fault::Lost),
        }
    }

    /// Begins an exchange, or continues the one in progress.
    fn advance(&mut self) -> Result<Status, Fault> {
        let Some(mut exchange) = self.exchange.take() else {
            let mut exchange = self.begin_exchange();
            self.stage = UNKNOWN_STAGE;
            self.send_window(&mut exchange)?;
            self.exchange = Some(exchange);
            return Ok(Status::Running);
        };
        if self.receive(&mut exchange)? == Status::Yielded {
            return Ok(Status::Yielded);
        }
        if let Err(fault) = self.check_console() {
            // Collect what the guest sent just before it crashed.
            let _ = self.receive(&mut exchange);
            return Err(fault);
        }
        self.exchange = Some(exchange);
        Ok(Status::Running)
    }
}

impl Sandbox for MicroVm {
    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.mailbox
    }

    fn run(&mut self, _: Duration) -> Outcome {
        self.vmm.process.own();
        // An idle guest's timers take some time too, so only what it uses within an exchange
        // counts.
        let before = self.exchange.is_some().then_some(self.cpu_time);
        match self.advance() {
            Err(fault) => Outcome::Faulted(fault),
            Ok(Status::Yielded) => Outcome::Yielded,
            Ok(Status::Running) => {
                self.cpu_time = self.vmm.cpu_time();
                Outcome::Pending(self.cpu_time.saturating_sub(before.unwrap_or(self.cpu_time)))
            }
        }
    }

    fn is_lost(&mut self) -> bool {
        !self.vmm.read_console()
    }

    fn fds(&self) -> Option<[BorrowedFd<'_>; 2]> {
        Some([self.link.fd(), self.vmm.console_fd()])
    }

    fn interrupt(&mut self) -> bool {
        self.send(abi::LINK_PROBE).is_ok()
    }

    fn set_priority(&mut self, priority: Priority) {
        self.vmm.set_priority(priority);
    }

    fn hand_over(&self, files: &mut Descriptors) -> io::Result<RunningVm> {
        let state =
            CloneState { link: files.add(self.link.fd())?, load_address: self.load_address };
        Ok(RunningVm::new(self.vmm.hand_over(files)?, Kind::Restored(state)))
    }

    fn crash_report(&mut self, fault: Fault) -> Crash {
        Crash { fault, stage: self.stage, frames: self.backtrace.unwrap_or_default() }
    }

    fn recycle(&mut self, _: &mut Slice) -> Result<(), Stop> {
        // A microVM cannot be reset. It serves one client, and is replaced by a new clone.
        self.vmm.process.own();
        Err(Stop::Failed)
    }
}
