//! A microVM as a sandbox. The host keeps its own copy of the guest's rings, which the MMA checks
//! like any others, and the two sides take turns to send the slots that they filled.

use super::crash;
use super::link::{Link, MAX_BODY, MAX_FRAME, Received};
use super::tools::start_timeout;
use super::vmm::Vmm;
use crate::error::{Error, Step};
use crate::fault::{Frames, fault_from_vector};
use crate::headroom::MappingReservation;
use crate::{Crash, Fault, Outcome, Sandbox, clock};
use bytemuck::Zeroable;
use memmap2::{MmapMut, MmapRaw};
use mma::abi::{self, RING_SLOTS, SLOT};
use mma::{Corrupt, Mailbox};
use nix::time::ClockId;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Far more than a full outbox and the runtime's checkpoints take.
const MAX_FRAMES_IN_TURN: usize = 4 * RING_SLOTS / abi::LINK_SLOTS;
/// Well within the five minutes for which Unikraft's stack remembers an address.
const ARP_EVERY: Duration = Duration::from_secs(60);
/// Enough for a clone to answer its client's first message.
const HEAD_START: Duration = Duration::from_millis(2);

/// When the latest clone to get a client has had its head start, in monotonic nanoseconds.
static HEAD_START_ENDS: AtomicU64 = AtomicU64::new(0);

/// Taking a clone orders the next. Started at once on the same processor, that would get whole time
/// slices ahead of the first reply. This waits only once, so a stream of clients cannot stall it.
pub(crate) fn yield_to_first_replies() {
    let end = Duration::from_nanos(HEAD_START_ENDS.load(Relaxed));
    std::thread::sleep(end.saturating_sub(clock::read(ClockId::CLOCK_MONOTONIC)));
}

/// The host's copy of the control block and the rings, at the addresses of `abi.h`.
struct Mirror(Arc<MmapRaw>);

impl Mirror {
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

    fn index(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.read(abi::CONTROL + offset, &mut bytes);
        u32::from_ne_bytes(bytes)
    }
}

fn slot(ring: usize, index: u32) -> usize {
    ring + index as usize % RING_SLOTS * SLOT
}

struct Turn {
    /// The indices as they were when it began. `first_slot` is the next to send.
    header: abi::Link,
    all_sent: bool,
    next_outbox_slot: u32,
    frames: usize,
}

pub(crate) struct MicroVm {
    pub(super) vmm: Vmm,
    link: Link,
    mirror: Mirror,
    mailbox: Mailbox,
    turn: Option<Turn>,
    program: u64,
    cpu_time: Duration,
    last_arp: Option<Instant>,
    /// Warmed up, and yet to get a client.
    is_spare: bool,
    /// From its report of a fault.
    stage: u32,
    frames: Option<Frames>,
    _reserved: MappingReservation,
}

impl MicroVm {
    pub(crate) fn new(vmm: Vmm, link: Link, program: u64) -> Result<Self, Error> {
        const STEP: &str = "make a microVM's rings";
        const SIZE: usize = abi::FAULT_STACK - abi::STACK;
        let _reserved = MappingReservation::reserve(1).step(STEP)?;
        let memory = Arc::new(MmapMut::map_anon(SIZE).step(STEP)?.into());
        let (mailbox, mirror) = (Mailbox::new(&memory), Mirror(memory));
        let (cpu_time, stage) = (Duration::ZERO, u32::MAX);
        Ok(Self {
            vmm,
            link,
            mirror,
            mailbox,
            turn: None,
            program,
            cpu_time,
            last_arp: None,
            is_spare: false,
            stage,
            frames: None,
            _reserved,
        })
    }

    fn send(&self, kind: usize) -> nix::Result<()> {
        self.link.send(&abi::Link { kind: kind as u32, ..Zeroable::zeroed() }, &[])
    }

    /// Calls `step` until it gives something, waiting for the guest in between.
    fn poll_until<T>(
        &mut self,
        mut step: impl FnMut(&mut Self) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let deadline = Instant::now() + start_timeout();
        let failure = loop {
            match step(self) {
                Ok(Some(result)) => return Ok(result),
                Ok(None) if Instant::now() < deadline => self.wait(Duration::from_millis(20)),
                Ok(None) => break ErrorKind::TimedOut.into(),
                Err(error) => break error,
            }
        };
        Err(self.vmm.with_console(failure))
    }

    /// Returns the program's address, once it answers.
    pub(crate) fn await_boot(&mut self) -> Result<u64, Error> {
        let mut last_ping: Option<Instant> = None;
        let answered = self.poll_until(|machine| {
            if last_ping.is_none_or(|last| last.elapsed() > Duration::from_millis(20)) {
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
        self.program = answered.step("get the guest ready")?;
        Ok(self.program)
    }

    /// An empty turn shows that the clone works, and takes the page faults that a client would.
    pub(crate) fn warm_up(&mut self) -> Result<(), Error> {
        let yielded = self.poll_until(|machine| match machine.run(Duration::ZERO) {
            Outcome::Yielded => Ok(Some(())),
            Outcome::Faulted(fault) => Err(io::Error::other(format!("it {fault}"))),
            _ => Ok(None),
        });
        self.is_spare = true;
        yielded.step("wake a restored guest")
    }

    fn begin(&mut self) -> Turn {
        if std::mem::take(&mut self.is_spare) {
            let end = clock::read(ClockId::CLOCK_MONOTONIC) + HEAD_START;
            HEAD_START_ENDS.store(end.as_nanos() as u64, Relaxed);
        }
        if self.last_arp.is_none_or(|last| last.elapsed() > ARP_EVERY) {
            self.last_arp = Some(Instant::now());
            self.link.send_arp(true);
        }
        let [inbox_head, inbox_tail, outbox_head, outbox_tail] =
            [abi::INBOX_HEAD, abi::INBOX_TAIL, abi::OUTBOX_HEAD, abi::OUTBOX_TAIL]
                .map(|at| self.mirror.index(at));
        let header = abi::Link {
            first_slot: inbox_tail,
            inbox_head,
            inbox_tail,
            outbox_head,
            outbox_tail,
            ..Zeroable::zeroed()
        };
        Turn { header, all_sent: false, next_outbox_slot: outbox_head, frames: 0 }
    }

    fn send_window(&self, turn: &mut Turn) -> Result<(), Fault> {
        let header = &mut turn.header;
        for count in 1..=abi::LINK_WINDOW {
            let left = header.inbox_head.wrapping_sub(header.first_slot) as usize;
            let mut body = [0; MAX_BODY];
            let body = &mut body[..left.min(abi::LINK_SLOTS) * SLOT];
            for (n, to) in (0..).zip(body.chunks_mut(SLOT)) {
                self.mirror.read(slot(abi::INBOX, header.first_slot.wrapping_add(n)), to);
            }
            turn.all_sent = left <= abi::LINK_SLOTS;
            let more = if count == abi::LINK_WINDOW { abi::LINK_PAUSE } else { abi::LINK_MORE };
            header.kind = if turn.all_sent { abi::LINK_LAST } else { more } as u32;
            header.clock = clock::for_guest();
            self.link.send(header, body).map_err(|_| Fault::Lost)?;
            header.first_slot = header.first_slot.wrapping_add(abi::LINK_SLOTS as u32);
            if turn.all_sent {
                break;
            }
        }
        Ok(())
    }

    /// Acts on what the guest has sent, and returns whether its turn is over.
    fn receive(&mut self, turn: &mut Turn) -> Result<bool, Fault> {
        let mut buffer = [0; MAX_FRAME];
        while turn.frames < MAX_FRAMES_IN_TURN {
            let received = self.link.receive(&mut buffer);
            if matches!(received, Received::Nothing) {
                return Ok(false);
            }
            turn.frames += 1;
            let Received::Datagram(header, body) = received else { continue };
            match header.kind as usize {
                abi::LINK_GO_ON if !turn.all_sent => self.send_window(turn)?,
                kind @ (abi::LINK_MORE | abi::LINK_PAUSE | abi::LINK_LAST) if turn.all_sent => {
                    self.take_slots(turn, &header, body)?;
                    if kind == abi::LINK_LAST || header.outbox_head == turn.next_outbox_slot {
                        self.take_indices(turn, &header)?;
                    }
                    match kind {
                        abi::LINK_PAUSE => self.send(abi::LINK_GO_ON).map_err(|_| Fault::Lost)?,
                        abi::LINK_LAST => return Ok(true),
                        _ => {}
                    }
                }
                abi::LINK_FAULT => {
                    let report = body
                        .first_chunk::<{ 16 + size_of::<Frames>() }>()
                        .ok_or(Corrupt::Length)?;
                    let [cause, address] = bytemuck::pod_read_unaligned::<[u64; 2]>(&report[..16]);
                    (self.stage, self.frames) =
                        (header.stage, Some(bytemuck::pod_read_unaligned(&report[16..])));
                    self.take_indices(turn, &header)?;
                    return Err(fault_from_vector(cause, address));
                }
                _ => {}
            }
        }
        Err(Fault::Flood)
    }

    fn take_slots(&self, turn: &mut Turn, header: &abi::Link, body: &[u8]) -> Result<(), Fault> {
        if header.first_slot != turn.next_outbox_slot {
            return Err(Corrupt::Index.into());
        }
        for from in body.chunks_exact(SLOT) {
            self.mirror.write(slot(abi::OUTBOX, turn.next_outbox_slot), from);
            turn.next_outbox_slot = turn.next_outbox_slot.wrapping_add(1);
        }
        Ok(())
    }

    fn take_indices(&mut self, turn: &Turn, header: &abi::Link) -> Result<(), Fault> {
        self.mirror.write(abi::CONTROL + abi::INBOX_TAIL, &header.inbox_tail.to_ne_bytes());
        self.mirror.write(abi::CONTROL + abi::OUTBOX_HEAD, &turn.next_outbox_slot.to_ne_bytes());
        self.stage = header.stage;
        if header.outbox_head == turn.next_outbox_slot {
            Ok(())
        } else {
            Err(Corrupt::Index.into())
        }
    }

    /// Unikraft's kernel tells of a fault only on its console, and may never finish doing so.
    fn check_console(&mut self) -> Result<(), Fault> {
        let alive = self.vmm.read_console();
        match crash::unikraft_crash(self.vmm.console_tail()) {
            Some((fault, Some(instruction))) => {
                let mut frames = Frames::default();
                frames[0] = instruction.wrapping_sub(self.program);
                self.frames = Some(frames);
                Err(fault)
            }
            _ if alive => Ok(()),
            crash => Err(crash.map_or(Fault::Lost, |(fault, _)| fault)),
        }
    }

    fn advance(&mut self) -> Result<bool, Fault> {
        let Some(mut turn) = self.turn.take() else {
            let mut turn = self.begin();
            self.stage = u32::MAX;
            self.send_window(&mut turn)?;
            self.turn = Some(turn);
            return Ok(false);
        };
        if self.receive(&mut turn)? {
            return Ok(true);
        }
        if let Err(fault) = self.check_console() {
            let _ = self.receive(&mut turn); // what it sent just before
            return Err(fault);
        }
        self.turn = Some(turn);
        Ok(false)
    }
}

impl Sandbox for MicroVm {
    fn mailbox(&mut self) -> &mut Mailbox {
        &mut self.mailbox
    }

    fn run(&mut self, _: Duration) -> Outcome {
        // An idle guest's timers take some time too, so only what it uses within a turn counts.
        let before = self.turn.is_some().then_some(self.cpu_time);
        match self.advance() {
            Err(fault) => Outcome::Faulted(fault),
            Ok(true) => Outcome::Yielded,
            Ok(false) => {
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

    fn favour(&mut self, is_favoured: bool) {
        self.vmm.favour(is_favoured);
    }

    fn crash_report(&mut self, fault: Fault) -> Crash {
        Crash { fault, stage: self.stage, frames: self.frames.unwrap_or_default() }
    }

    fn recycle(&mut self) -> bool {
        false
    }
}
