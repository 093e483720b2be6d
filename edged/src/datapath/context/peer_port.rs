//! The queues between a worker and the `peers` thread, which carries calls and packets to the other
//! hosts of a host pool. A worker has a `PeerPort`, and that thread a `WorkerPort` for each worker. A
//! single host has neither.

use super::KeyedCall;
use crate::datapath::arrival_queue::{self, Receiver, Sender};
use crate::keys::{HostNumber, KeySpace, MAX_HOSTS, SpacesByChain};
use crate::tenancy::tenant::Tenant;
use crossbeam_queue::ArrayQueue;
use mma::abi::Header;
use mma::pipe::End;
use mma::{Consumer, Producer};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use switch::port::{BATCH_BYTES, BATCH_FRAMES};
use switch::{Arrival, Dropped, FlowKey, Payload, Reset, Route};

/// The most calls of all workers that the `peers` thread has yet to take.
const MAX_DIVERTED: usize = 4096;
/// The slots of 64 bytes in each ring, which come to 1 MiB.
const RING_SLOTS: usize = 16_384;

/// A call whose key's partition this host cannot serve now.
pub struct Diverted {
    pub space: Arc<KeySpace>,
    pub tenant: Arc<Tenant>,
    pub client: FlowKey,
    pub call: KeyedCall,
    /// The callee's end of the call's pipe, from which nothing has been read.
    pub end: End,
}

/// What a packet in the tunnel is for.
#[derive(Clone, Copy, Debug, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub enum Tunnelled {
    /// It is from a client whose instance has moved.
    ToInstance,
    /// It is from that instance, for the gateway at which the client's packets arrive.
    ToClient,
    /// That gateway is to send `Arrival::reset`.
    Reset,
}

pub struct Packet<'a> {
    pub kind: Tunnelled,
    /// The host to send it to, or the host that sent it.
    pub peer: HostNumber,
    pub arrival: Arrival,
    pub data: &'a [u8],
}

/// What all workers share with the `peers` thread.
pub struct PeerQueues {
    pub diverted: ArrayQueue<Diverted>,
    pub waker: EventFd,
    /// Set while the thread may be asleep.
    pub is_asleep: AtomicBool,
    /// By host, whether the agent has left it out of the addresses.
    pub has_left: Box<[AtomicBool]>,
}

impl PeerQueues {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            diverted: ArrayQueue::new(MAX_DIVERTED),
            waker: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            is_asleep: AtomicBool::new(false),
            has_left: (0..=MAX_HOSTS).map(|_| AtomicBool::new(false)).collect(),
        })
    }

    pub fn wake(&self) {
        let _ = self.waker.write(1);
    }
}

/// One side's ends of two rings of packets.
pub struct PacketRings {
    outgoing: Producer,
    incoming: Consumer,
    has_unpublished: bool,
}

impl PacketRings {
    fn pair() -> io::Result<(Self, Self)> {
        let ((first, first_out), (second, second_out)) =
            (mma::channel(RING_SLOTS)?, mma::channel(RING_SLOTS)?);
        let side = |outgoing, incoming| Self { outgoing, incoming, has_unpublished: false };
        Ok((side(first, second_out), side(second, first_out)))
    }

    /// Queues a packet, which the other side sees after `publish`.
    pub fn push(&mut self, packet: &Packet) -> Result<(), Dropped> {
        if !std::mem::replace(&mut self.has_unpublished, true) {
            let _ = self.outgoing.sync();
        }
        let header =
            Header { kind: packet.kind as u8, conn: packet.peer.into(), ..Header::default() };
        let parts = [bytemuck::bytes_of(&packet.arrival), packet.data];
        if size_of::<Arrival>() + packet.data.len() > mma::abi::MAX_LEN {
            return Err(Dropped::TooLarge);
        }
        self.outgoing.push(header, &parts).map_err(|_| Dropped::HandoffFull)
    }

    /// Returns whether anything had been pushed.
    pub fn publish(&mut self) -> bool {
        let has_unpublished = std::mem::take(&mut self.has_unpublished);
        if has_unpublished {
            self.outgoing.publish();
        }
        has_unpublished
    }

    pub fn has_input(&mut self) -> bool {
        self.incoming.sync().is_ok() && !self.incoming.is_empty()
    }

    /// Takes the oldest packet that `has_input` has seen.
    pub fn pop<'a>(&mut self, scratch: &'a mut [u8]) -> Option<Packet<'a>> {
        let message = self.incoming.peek().ok()??;
        let (header, bytes) = (message.header, message.read(scratch));
        self.incoming.pop();
        self.incoming.release();
        let (arrival, data) = bytes.split_at_checked(size_of::<Arrival>())?;
        Some(Packet {
            kind: Tunnelled::from_repr(header.kind)?,
            peer: header.conn as HostNumber,
            arrival: bytemuck::pod_read_unaligned(arrival),
            data,
        })
    }
}

/// Limits the packets that one side takes before it attends to other work.
#[derive(Default)]
pub struct Batch {
    packets: usize,
    bytes: usize,
}

impl Batch {
    /// Counts a packet, and returns whether there is room for another.
    pub fn add(&mut self, packet: &Packet) -> bool {
        self.packets += 1;
        self.bytes += packet.data.len();
        self.packets < BATCH_FRAMES && self.bytes < BATCH_BYTES
    }
}

/// The `peers` thread's side.
pub struct WorkerPort {
    calls: Sender,
    has_unpublished_calls: bool,
    pub packets: PacketRings,
}

impl WorkerPort {
    /// Queues a call for the worker that owns its key. The payload keeps its pipe if there is no room.
    pub fn push_call(&mut self, arrival: &Arrival, payload: &mut Payload) -> bool {
        if !std::mem::replace(&mut self.has_unpublished_calls, true) {
            self.calls.sync();
        }
        self.calls.push(arrival, payload).is_ok()
    }

    /// Returns whether the worker has to be woken, if it is asleep.
    pub fn publish(&mut self) -> bool {
        let has_calls = std::mem::take(&mut self.has_unpublished_calls);
        if has_calls {
            self.calls.publish();
        }
        let has_news = self.packets.publish() || has_calls;
        if has_news {
            fence(SeqCst); // pairs with the one in `Handoff::set_asleep`
        }
        has_news
    }
}

/// A worker's side.
pub struct PeerPort {
    pub spaces: Arc<SpacesByChain>,
    pub(in crate::datapath) calls: Receiver,
    pub packets: PacketRings,
    queues: Arc<PeerQueues>,
    has_diverted: bool,
    /// When the worker last gave the `peers` thread anything.
    pub last_output_ns: u64,
}

impl PeerPort {
    pub fn is_in_pool(&self, host: u16) -> bool {
        self.queues.has_left.get(usize::from(host)).is_some_and(|has_left| !has_left.load(SeqCst))
    }

    pub fn new(queues: Arc<PeerQueues>) -> io::Result<(Self, WorkerPort)> {
        let (sender, calls) = arrival_queue::channel(RING_SLOTS)?;
        let (packets, far_packets) = PacketRings::pair()?;
        let spaces = Arc::default();
        Ok((
            Self { spaces, calls, packets, queues, has_diverted: false, last_output_ns: 0 },
            WorkerPort { calls: sender, has_unpublished_calls: false, packets: far_packets },
        ))
    }

    /// A call that does not fit is dropped, which resets its pipe.
    pub fn divert(&mut self, call: Diverted) -> Result<(), Dropped> {
        self.has_diverted = true;
        self.queues.diverted.push(call).map_err(|_| Dropped::HandoffFull)
    }

    /// Sends an instance's packet to the host that its client's packets come through.
    pub fn send_to_client(
        &mut self,
        key: &FlowKey,
        route: &Route,
        direction: u8,
        data: &[u8],
    ) -> Result<(), Dropped> {
        let arrival = Arrival { direction, ..Arrival::new(0, *key, *route, Arrival::OPENS) };
        self.packets.push(&Packet { kind: Tunnelled::ToClient, peer: route.peer, arrival, data })
    }

    pub fn send_reset(&mut self, &Reset { key, route, number, answers_syn }: &Reset) {
        let role = if answers_syn { Arrival::OPENS } else { Arrival::CONTINUES };
        let arrival = Arrival { sequence: number, ..Arrival::new(0, key, route, role) };
        let packet = Packet { kind: Tunnelled::Reset, peer: route.peer, arrival, data: &[] };
        let _ = self.packets.push(&packet);
    }

    pub fn has_input(&mut self) -> bool {
        self.calls.sync() || self.packets.has_input()
    }

    /// Ends a round: wakes the `peers` thread if it has anything new. One wake-up for a whole round
    /// lets that thread send the round's frames together.
    pub fn flush(&mut self, has_rung_doorbell: bool, now_ns: u64) {
        let has_packets = self.packets.publish();
        if std::mem::take(&mut self.has_diverted) || has_packets || has_rung_doorbell {
            self.last_output_ns = now_ns;
            fence(SeqCst);
            if self.queues.is_asleep.swap(false, SeqCst) {
                self.queues.wake();
            }
        }
    }
}
