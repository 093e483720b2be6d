//! Routes the messages in one group's outbox: to a neighbouring group's inbox, or to the host.
//!
//! `destination` is the policy: which events a guest may send, and where each one goes.

use crate::abi::{self, Header};
use crate::{Consumer, Corrupt, Message, Producer, Ring};
use memmap2::MmapRaw;
use std::sync::Arc;

/// The host's ends of one sandbox's rings.
pub struct Mailbox {
    pub inbox: Producer,
    pub outbox: Consumer,
    /// Whether the chain is a middlebox. If so, a forward `OPEN` or `CLOSE` goes to the host,
    /// because only the host may open or close a connection in the next group.
    pub is_middlebox: bool,
    /// What the guest is to copy for a capture. The sandbox puts it at `abi::CAPTURE` on each entry.
    pub capture: u32,
    pub clock: ClockShift,
}

/// How an instance's clocks differ from its host's. They do only once the instance has come from
/// another host, and never go back for that.
#[derive(Clone, Copy, Default)]
pub struct ClockShift {
    /// The instance's monotonic time less the host's.
    pub offset_ns: i64,
    /// The guest's wall clock is at least this far ahead of its monotonic clock, even if the host's is
    /// not.
    pub wall_lead_ns: u64,
}

/// How far `Mailbox::empty_outbox` got.
#[derive(Debug, PartialEq)]
pub enum Emptied {
    /// The outbox is empty.
    Wholly,
    /// The next message waits for room in a neighbour's inbox, or for room for its answer.
    Blocked,
}

enum Destination {
    Previous,
    Next,
    Host,
}

/// Decides where a guest's message goes. A group can reach only its neighbours, so no group can be
/// bypassed. An unknown event, one that only the host may send, or a body of the wrong length, is
/// an error. The code that later takes the message relies on these checks.
fn destination(header: &Header, is_middlebox: bool) -> Result<Destination, Corrupt> {
    use abi::{EVENT_CLOSE as CLOSE, EVENT_CREDIT as CREDIT, EVENT_DATA as DATA};
    use abi::{EVENT_END as END, EVENT_OPEN as OPEN};
    let len = header.len as usize;
    match (header.event, header.direction) {
        (CREDIT, _) if len != size_of::<u32>() => Err(Corrupt::Event),
        (DATA | END | CREDIT | CLOSE | OPEN, abi::FORWARD) if header.is_backend() => {
            Ok(Destination::Host)
        }
        (DATA | END | CREDIT | CLOSE, abi::REPLY) if !header.is_backend() => {
            Ok(Destination::Previous)
        }
        (OPEN | CLOSE, abi::FORWARD) if is_middlebox => Ok(Destination::Host),
        (DATA | END | CREDIT | CLOSE, abi::FORWARD) => Ok(Destination::Next),
        (OPEN, abi::FORWARD) if len >= abi::PEER_SIZE => Ok(Destination::Next),
        (abi::EVENT_TIMER, _) if len == size_of::<u64>() => Ok(Destination::Host),
        (abi::EVENT_LEDGER, _) if len == abi::ASK_SIZE => Ok(Destination::Host),
        (abi::EVENT_COUNT, abi::FORWARD | abi::REPLY) if len == abi::COUNT_SIZE => {
            Ok(Destination::Host)
        }
        (abi::EVENT_RESPONSE, _) if (abi::RESPONSE_SIZE..=abi::MAX_RESPONSE).contains(&len) => {
            Ok(Destination::Host)
        }
        (abi::EVENT_CALL | abi::EVENT_IDLE, _) => Ok(Destination::Host),
        (abi::EVENT_CAPTURE, abi::FORWARD | abi::REPLY) => Ok(Destination::Host),
        (abi::EVENT_LOG | abi::EVENT_EXIT | abi::EVENT_DROPPED, _) => Ok(Destination::Host),
        _ => Err(Corrupt::Event),
    }
}

impl Mailbox {
    /// Finds the rings in `memory`, the host's view of a guest's memory from `abi::STACK` on.
    pub fn new(memory: &Arc<MmapRaw>) -> Self {
        let ring = |head, tail, start| {
            let control = abi::CONTROL - abi::STACK;
            let start = start - abi::STACK;
            Ring::new(memory.clone(), control + head, control + tail, start, abi::RING_SLOTS)
        };
        Self {
            inbox: Producer::new(ring(abi::INBOX_HEAD, abi::INBOX_TAIL, abi::INBOX)),
            outbox: Consumer::new(ring(abi::OUTBOX_HEAD, abi::OUTBOX_TAIL, abi::OUTBOX)),
            is_middlebox: false,
            capture: 0,
            clock: ClockShift::default(),
        }
    }

    /// Copies the outbox's messages to the neighbours' inboxes, until one does not fit. The caller
    /// must `sync` the outbox before, and publish the inboxes after.
    ///
    /// The callback `host` gets every other message, including any for a neighbour that is `None`
    /// because the chain ends there. The callback also gets this group's inbox, for an answer.
    /// With a host call, that inbox has room for `abi::QUICK_ANSWER` bytes.
    pub fn empty_outbox(
        &mut self,
        mut previous: Option<&mut Producer>,
        mut next: Option<&mut Producer>,
        mut host: impl FnMut(&Message, &mut Producer),
    ) -> Result<Emptied, Corrupt> {
        let mut emptied = Emptied::Wholly;
        while let Some(message) = self.outbox.peek()? {
            if message.header.event == abi::EVENT_CALL && self.inbox.room() < abi::QUICK_ANSWER {
                emptied = Emptied::Blocked;
                break;
            }
            let inbox = match destination(&message.header, self.is_middlebox)? {
                Destination::Previous => previous.as_deref_mut(),
                Destination::Next => next.as_deref_mut(),
                Destination::Host => None,
            };
            match inbox {
                Some(inbox) => {
                    if inbox.copy(&message).is_err() {
                        emptied = Emptied::Blocked;
                        break;
                    }
                }
                None => host(&message, &mut self.inbox),
            }
            self.outbox.pop();
        }
        self.outbox.release();
        Ok(emptied)
    }

    /// Rewinds each empty ring to its first slot, so that light traffic touches only one page of
    /// the ring. The guest must have yielded.
    pub fn rewind_if_empty(&mut self) {
        if self.inbox.is_empty() {
            self.inbox.rewind();
        }
        if self.outbox.is_empty() {
            self.outbox.rewind();
        }
    }
}
