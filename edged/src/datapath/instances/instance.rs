//! The host's record of one instance. Only `InstanceTable` can change the instance's state or its
//! location.

use super::arrival_times::Unfinished;
use super::cause::Causes;
use super::sandboxes::Sandboxes;
use super::state::State;
use mma::ClockShift;
use pool::pipeline::{NEVER, Pipeline};
use std::net::IpAddr;
use std::num::NonZeroU16;
use strum::{EnumCount, VariantArray};
use switch::Flows;
use switch::lookup::ClientKey;

/// An index into one shard's `InstanceTable`. It is reused after the instance has ended.
pub type InstanceId = u32;

/// A shard's backlogs, where packets wait for their instances to get sandboxes. `Started` is served
/// before `Newcomers`.
#[derive(Clone, Copy, PartialEq, EnumCount, VariantArray)]
pub enum BacklogKind {
    /// Packets for instances that have started and are parked.
    Started,
    /// Packets and connections for instances that have not started.
    Newcomers,
    /// TCP's FINs and RSTs for parked instances. `shard::housekeeping` delivers a few in each
    /// round.
    Closing,
}

/// Where an instance's latest backlogged packet is, or was.
#[derive(Clone, Copy)]
pub struct BacklogPosition {
    pub kind: BacklogKind,
    /// The packet's serial number in that backlog, counting from 1. It is 0 if the instance has
    /// never had a packet queued.
    pub number: u64,
}

/// Which of its subscriber's settings an instance has been sent. Each change of those settings has
/// a new serial number, its *revision*.
#[derive(Default)]
pub struct SettingsStatus {
    /// 0 for an instance that has no subscriber.
    pub revision: u32,
    /// Newer settings are waiting to be sent.
    pub is_outdated: bool,
}

/// Whether an instance is told before it ends for being idle or unwanted.
#[derive(Clone, Copy, PartialEq)]
pub enum Notice {
    NotWanted,
    Wanted,
    /// The instance has been told, and ends by this time.
    Given {
        until_ns: u64,
    },
}

/// How far an instance is on its way from one host to another.
#[derive(Clone, Copy, PartialEq)]
pub enum Transit {
    Here,
    /// It is held, and is finishing its work.
    Leaving,
    /// It is parked, and another host may have its image. It gets no turn, or it could use a TLS nonce
    /// that its copy will use again.
    Sealed,
    /// It has been made from an image, and gets no turn until the other host has given it up. If its
    /// client's packets were being sent to another host before, this has that host's number.
    Arriving(Option<NonZeroU16>),
    /// It runs on the host with this number. Only its flows are left, whose packets are sent there.
    Moved(u16),
}

impl Transit {
    /// The number of the host that has had the client's instance since it left this one.
    pub fn forwarded_to(self) -> Option<u16> {
        match self {
            Self::Moved(peer) => Some(peer),
            Self::Arriving(peer) => peer.map(NonZeroU16::get),
            _ => None,
        }
    }

    pub fn may_run(self) -> bool {
        matches!(self, Self::Here | Self::Leaving)
    }
}

pub(super) enum Contents<S: Sandboxes> {
    NotStarted,
    InSandboxes(S),
    Parked(S::Parked),
}

/// Where an instance's memory is: nowhere yet, in sandboxes, or in the parking arena.
pub struct Location<S: Sandboxes>(pub(super) Contents<S>);

impl<S: Sandboxes> Location<S> {
    pub fn sandboxes(&self) -> Option<&S> {
        match &self.0 {
            Contents::InSandboxes(sandboxes) => Some(sandboxes),
            _ => None,
        }
    }

    pub fn sandboxes_mut(&mut self) -> Option<&mut S> {
        match &mut self.0 {
            Contents::InSandboxes(sandboxes) => Some(sandboxes),
            _ => None,
        }
    }

    pub fn parked(&self) -> Option<&S::Parked> {
        match &self.0 {
            Contents::Parked(parked) => Some(parked),
            _ => None,
        }
    }
}

/// One client's copy of a chain.
///
/// `repr(C)` keeps the fields in this order, with those that every packet touches first. Ingress
/// prefetches the first three cache lines.
#[repr(C)]
pub struct Instance<S: Sandboxes = Pipeline> {
    pub client: ClientKey,
    pub location: Location<S>,
    pub flows: Flows,
    /// When the messages that the instance has not finished arrived.
    pub unfinished: Unfinished,
    /// When the instance got its first sandboxes.
    pub started_ns: u64,
    /// When anything last arrived for the instance. The idle timeout counts from here.
    pub last_seen_ns: u64,
    pub backlog: BacklogPosition,
    /// How many packets and connections the instance has been given.
    pub delivered: u32,
    pub(super) state: State,
    /// The client has sent more than one packet, or has proved its address.
    pub is_established: bool,
    /// The instance has overrun its deadline, and runs in the background until it is next idle.
    pub has_overrun: bool,
    /// One of its sockets has data that could not be delivered, so they must all be read again.
    pub has_stalled_stream: bool,

    pub(super) is_closing: bool,
    pub transit: Transit,
    pub settings: SettingsStatus,
    /// The address that the log gives for the client. A shared instance has none.
    pub address: Option<IpAddr>,
    /// When the instance last became idle. This stays set while it is parked.
    pub(super) idle_since_ns: u64,
    /// The bytes that its sandboxes take, or its diff if it is parked.
    pub(super) size: usize,
    /// When a client's stream last had data, if no backend has had any since.
    pub asked_ns: Option<u64>,
    /// When its entry in the worker's timers is due, or `NEVER`.
    pub timer_ns: u64,
    /// How long the instance has run since its memory was last measured.
    pub unmeasured_ns: u64,
    /// Its host calls that went to another thread, and whose answers it has yet to be given.
    pub pending_calls: u32,
    pub causes: Causes,
    pub notice: Notice,
    /// Its tenant has asked for it to end.
    pub is_dismissed: bool,
    /// The `conn` of a call that its caller has closed as idle, until the instance has been told.
    pub untold_close: Option<u32>,
    /// A guest has asked to end, once its streams have closed. A program does so as it exits.
    pub has_asked_to_end: bool,
    pub clock: ClockShift,
    /// For an instance that was made from an image, a number that no other has. Otherwise 0.
    pub import_tag: u64,
}

impl<S: Sandboxes> Instance<S> {
    pub(super) fn new(client: ClientKey, address: Option<IpAddr>) -> Self {
        Self {
            client,
            location: Location(Contents::NotStarted),
            flows: Flows::default(),
            unfinished: Unfinished::default(),
            started_ns: 0,
            last_seen_ns: 0,
            backlog: BacklogPosition { kind: BacklogKind::Started, number: 0 },
            delivered: 0,
            state: State::Waiting,
            is_established: false,
            has_overrun: false,
            has_stalled_stream: false,
            is_closing: false,
            settings: SettingsStatus::default(),
            address,
            idle_since_ns: 0,
            size: 0,
            asked_ns: None,
            timer_ns: NEVER,
            unmeasured_ns: 0,
            pending_calls: 0,
            causes: Causes::default(),
            notice: Notice::NotWanted,
            is_dismissed: false,
            untold_close: None,
            has_asked_to_end: false,
            transit: Transit::Here,
            clock: ClockShift::default(),
            import_tag: 0,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub(super) fn parked_state(&self) -> State {
        if self.is_established { State::ParkedEstablished } else { State::ParkedUnestablished }
    }

    pub fn has_started(&self) -> bool {
        self.state != State::Waiting
    }

    pub fn has_sandboxes(&self) -> bool {
        self.location.sandboxes().is_some()
    }

    /// Whether the instance no longer answers to its client's key. It then takes no new flows, and
    /// ends once it has no TCP connection and nothing left to do.
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// The bytes that the instance takes, in sandboxes or parked.
    pub fn size(&self) -> usize {
        self.size
    }
}
