//! Packets whose instances have no sandboxes yet.

use super::parking::Claim;
use super::supply::STARTS_IN_ROUND;
use super::{Agenda, Service};
use mma::abi::{self, Header};
use mma::{Consumer, Full, Producer};
use std::io;
use switch::{Arrival, Dropped};

/// 1 MiB.
const SLOTS: usize = 16_384;
/// Each kind has a backlog, and that of instances which have started is served first.
const STARTED: usize = 0;
pub const NEWCOMERS: usize = 1;
const ROTATE_EVERY_NS: u64 = 5_000_000;

const _: () = assert!(size_of::<Arrival>() + 40 + u16::MAX as usize <= abi::MAX_LEN);

/// Splits what a backlog or another worker passed on.
pub fn unpack(bytes: &[u8]) -> (Arrival, &[u8]) {
    let (arrival, data) = bytes.split_at(size_of::<Arrival>());
    (bytemuck::pod_read_unaligned(arrival), data)
}

/// Each packet comes after its `Arrival`.
pub struct Backlog {
    tail: Producer,
    head: Consumer,
    pushed: u64,
    popped: u64,
    /// Whether an instance that has sandboxes has packets further back in it.
    has_stragglers: bool,
    /// When it may next be gone through from end to end.
    rotate_ns: u64,
}

impl Backlog {
    pub fn new() -> io::Result<Self> {
        let (tail, head) = mma::channel(SLOTS)?;
        Ok(Self { tail, head, pushed: 0, popped: 0, has_stragglers: false, rotate_ns: 0 })
    }

    pub fn is_empty(&self) -> bool {
        self.popped == self.pushed
    }

    pub fn is_nearly_full(&self) -> bool {
        self.tail.used() > SLOTS - SLOTS / 16
    }

    pub fn hold(&mut self, arrival: &Arrival, data: &[u8]) -> Result<(), Dropped> {
        self.tail
            .push(Header::default(), &[bytemuck::bytes_of(arrival), data])
            .map_err(|Full| Dropped::BacklogFull)?;
        self.tail.publish();
        self.pushed += 1;
        Ok(())
    }

    fn pop(&mut self) {
        self.head.pop();
        self.head.release();
        let _ = self.tail.sync();
        self.popped += 1;
    }
}

impl Service {
    /// Whether a packet of the instance's is in a backlog. Its later ones then queue behind that.
    pub(super) fn is_held(&self, id: u32) -> bool {
        let instance = &self.instances[id as usize];
        instance.held_until > self.backlogs[usize::from(instance.held_in)].popped
    }

    /// Holds the packet, if there is one. An instance that is left with nothing to start on ends.
    pub(super) fn hold_for(
        &mut self,
        id: u32,
        packet: Result<(&Arrival, &[u8]), Dropped>,
        agenda: &mut Agenda,
    ) -> Result<(), Dropped> {
        let (is_held, instance) = (self.is_held(id), &mut self.instances[id as usize]);
        let kind = if instance.has_started() { STARTED } else { NEWCOMERS };
        let kind = if is_held { instance.held_in.into() } else { kind };
        let held = packet.and_then(|(arrival, data)| self.backlogs[kind].hold(arrival, data));
        match held {
            Ok(()) => {
                (instance.held_in, instance.held_until) = (kind as u8, self.backlogs[kind].pushed)
            }
            Err(_) if !instance.has_started() && !is_held => self.remove(id, agenda),
            Err(_) => {}
        }
        held
    }

    pub(super) fn replay_backlogs(&mut self, agenda: &mut Agenda, scratch: &mut [u8]) {
        for kind in [STARTED, NEWCOMERS] {
            if !self.backlogs[kind].is_empty()
                && (kind == STARTED || self.backlogs[STARTED].is_empty())
            {
                self.replay(kind, agenda, scratch);
            }
        }
    }

    /// Starts waiting instances in the order in which they came, as far as there are sandboxes.
    fn replay(&mut self, kind: usize, agenda: &mut Agenda, scratch: &mut [u8]) {
        let _ = self.backlogs[kind].head.sync();
        let end = self.backlogs[kind].pushed;
        let (mut rotating, mut moves) = (false, 0);
        while self.backlogs[kind].popped < end {
            let Ok(Some(message)) = self.backlogs[kind].head.peek() else { break };
            let (arrival, data) = unpack(message.read(scratch));
            let flow = self.find_flow(&arrival, 0, agenda);
            let found = self.find_or_admit(&arrival, flow, agenda);
            let housed = found.and_then(|id| {
                moves += usize::from(self.instances[id as usize].pipeline.is_none());
                let claim = if moves > STARTS_IN_ROUND { Claim::Spare } else { Claim::Idle };
                self.house(id, if rotating { Claim::Nothing } else { claim }, agenda)
            });
            if let (Ok(false), false, Ok(id)) = (housed, rotating, found) {
                // Those that did start must not wait behind the rest for their later packets. So go
                // round the whole backlog, but not for each of many quick sandboxes.
                rotating = self.backlogs[kind].has_stragglers
                    && agenda.now_ns >= self.backlogs[kind].rotate_ns;
                if !rotating {
                    if !self.is_held(id) {
                        let instance = &mut self.instances[id as usize];
                        (instance.held_in, instance.held_until) =
                            (kind as u8, self.backlogs[kind].popped + 1);
                    }
                    break;
                }
                self.backlogs[kind].rotate_ns = agenda.now_ns + ROTATE_EVERY_NS;
                self.backlogs[kind].has_stragglers = false;
            }
            self.backlogs[kind].pop();
            let taken = found.and_then(|id| match housed {
                Ok(true) => {
                    self.backlogs[kind].has_stragglers |= !rotating && self.is_held(id);
                    self.deliver(id, flow, &arrival, data, agenda)
                }
                _ => self.hold_for(id, housed.map(|_| (&arrival, data)), agenda),
            });
            taken.unwrap_or_else(|reason| self.refuse(&arrival, reason, agenda));
        }
        if self.backlogs[kind].is_empty() {
            self.backlogs[kind].head.rewind();
            self.backlogs[kind].tail.rewind();
        }
    }
}
