//! The frames that hosts send each other inside TLS. `docs/forwarding.md` has the layout.
//!
//! The sender may be hostile. A frame that `parse` returns has only fields that are safe to act on,
//! but for what depends on a stream's state.

use crate::datapath::context::KeyedCall;
use crate::datapath::context::peer_port::Tunnelled;
use crate::datapath::instances::cause::Cause;
use crate::keys::{Key, KeyKind, KeyUse};
use bytemuck::Pod;
use mma::abi::{self, FORWARD, REPLY};
use mma::pipe::{Label, State};
use pool::pipeline::NEVER;
use serde::{Deserialize, Serialize};
use switch::{Arrival, FlowKey, Route, wire};

pub const VERSION: u16 = 1;
/// The most bytes that may follow a frame's length: the longest packet, and room for its fields.
const MAX_SIZE: usize = abi::MAX_LEN + 1024;
/// Offsets and counts stay below this, so that no sum of them overflows.
pub const MAX_COUNT: u64 = 1 << 62;
/// The greatest age or time to a deadline that a label can state, which is a day.
const MAX_LABEL_NS: i64 = 86_400_000_000_000;
/// The latest expiry of a session, in seconds since 1970.
const MAX_EXPIRY_S: u64 = 1 << 40;

/// Names one end of a stream, in the whole host pool. The two ends differ in the lowest bit, and a
/// frame names the end that it is for.
pub type StreamId = u64;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it sent a malformed frame")]
    Malformed,
    #[error("it speaks version {0} of the protocol between hosts, and this host speaks {VERSION}")]
    Version(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub enum Purpose {
    Link,
    Move,
}

/// The first frame in each direction.
#[derive(Debug, PartialEq)]
pub struct Hello<'a> {
    pub purpose: Purpose,
    /// Random. It changes when the host loses its streams, and so not in a reload.
    pub incarnation: u64,
    pub host: &'a str,
}

/// A pipe's label with its times as durations, since the hosts' monotonic clocks differ.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RelativeLabel {
    depth: u8,
    /// From now. `i64::MAX` stands for never.
    asked_ns: i64,
    due_ns: i64,
}

impl RelativeLabel {
    pub fn new(label: Label, now_ns: u64) -> Self {
        let Cause { depth, asked_ns, due_ns } = Cause::from_label(label);
        let relative =
            |ns: u64| if ns == NEVER { i64::MAX } else { ns.wrapping_sub(now_ns) as i64 };
        let depth = depth.min(u8::MAX.into()) as u8;
        Self { depth, asked_ns: relative(asked_ns), due_ns: relative(due_ns) }
    }

    pub fn at(self, now_ns: u64) -> Label {
        let absolute = |ns: i64, latest| match ns {
            i64::MAX => NEVER,
            _ => now_ns.saturating_add_signed(ns.clamp(-MAX_LABEL_NS, latest)),
        };
        let depth = u64::from(self.depth).min(abi::MAX_CALL_DEPTH as u64);
        let (asked_ns, due_ns) = (absolute(self.asked_ns, 0), absolute(self.due_ns, MAX_LABEL_NS));
        Cause { depth, asked_ns, due_ns }.label()
    }
}

#[derive(Debug, PartialEq)]
pub struct Open<'a> {
    pub id: StreamId,
    /// The epoch in which the sender believes that the receiver owns the key.
    pub epoch: u64,
    /// The sender holds its data back until the call is accepted.
    pub wants_answer: bool,
    pub label: RelativeLabel,
    pub client: FlowKey,
    pub call: KeyedCall,
    pub chain: &'a str,
}

/// What an instance has done with its end, after the byte before `offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Closing {
    pub offset: u64,
    pub state: State,
    pub is_idle: bool,
}

#[derive(Debug)]
pub struct PacketFrame<'a> {
    pub kind: Tunnelled,
    /// Only the key, route, role, direction and sequence are sent.
    pub arrival: Arrival,
    /// On the way to an instance: the chain that listens for the packet, if any, and the host whose
    /// gateway received it, unless that is the sender.
    pub chain: &'a str,
    pub origin: &'a str,
    pub data: &'a [u8],
}

#[derive(Debug)]
pub enum Frame<'a> {
    Hello(Hello<'a>),
    /// The second frame of a link: how many `Open`s its sender has ever had from the receiver.
    Sync {
        opens: u64,
    },
    Ping,
    Open(Open<'a>),
    /// No byte of the call has reached an instance, or will. `owner` is empty if the sender knows of no
    /// later owner than itself.
    Refuse {
        id: StreamId,
        epoch: u64,
        owner: &'a str,
    },
    Label {
        id: StreamId,
        label: RelativeLabel,
    },
    Data {
        id: StreamId,
        offset: u64,
        data: &'a [u8],
    },
    /// The bytes before `offset` are in the receiving instance's pipe.
    Ack {
        id: StreamId,
        offset: u64,
    },
    Close {
        id: StreamId,
        closing: Closing,
    },
    /// The sender's end is no more.
    Gone {
        id: StreamId,
    },
    /// The sender has the other end, which has moved this many times, and needs the bytes from `offset`.
    Resume {
        id: StreamId,
        moves: u64,
        offset: u64,
        is_answer: bool,
    },
    /// The answers to a `Resume` for an end that is not here.
    Unknown {
        id: StreamId,
    },
    Moved {
        id: StreamId,
        moves: u64,
        host: &'a str,
    },
    Packet(PacketFrame<'a>),
}

#[derive(Clone, Copy, strum::FromRepr)]
#[repr(u8)]
enum Kind {
    Hello,
    Sync,
    Ping,
    Open,
    Refuse,
    Label,
    Data,
    Ack,
    Close,
    Gone,
    Resume,
    Unknown,
    Moved,
    Packet,
}

// Numbers are little-endian, as they are in memory on both processors that edgectl runs on.
const _: () = assert!(cfg!(target_endian = "little"));

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn put(&mut self, value: impl Pod) -> &mut Self {
        self.bytes(bytemuck::bytes_of(&value))
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn kind(&mut self, kind: Kind) -> &mut Self {
        self.put(kind as u8)
    }

    fn flag(&mut self, flag: bool) -> &mut Self {
        self.put(u8::from(flag))
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.put(text.len() as u16).bytes(text.as_bytes())
    }

    fn label(&mut self, label: RelativeLabel) -> &mut Self {
        self.put(label.depth).put(label.asked_ns).put(label.due_ns)
    }

    fn flow(&mut self, key: &FlowKey) -> &mut Self {
        self.put(key.client).put(key.service).put(key.client_port).put(key.service_port);
        self.put(key.vlans).put(key.protocol)
    }

    fn route(&mut self, route: &Route) -> &mut Self {
        self.put(route.socket).put(route.scope).put(route.mtu).put(route.macs).put(route.tags);
        self.put([route.tags_len, route.seen_directions, route.reassembled, route.hops])
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn get<T: Pod>(&mut self) -> Option<T> {
        self.bytes(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    fn count(&mut self) -> Option<u64> {
        self.get().filter(|&count| count < MAX_COUNT)
    }

    fn flag(&mut self) -> Option<bool> {
        self.get::<u8>().filter(|&byte| byte <= 1).map(|byte| byte == 1)
    }

    fn text(&mut self) -> Option<&'a str> {
        let len = self.get::<u16>()?;
        str::from_utf8(self.bytes(len.into())?).ok()
    }

    fn label(&mut self) -> Option<RelativeLabel> {
        Some(RelativeLabel { depth: self.get()?, asked_ns: self.get()?, due_ns: self.get()? })
    }

    fn flow(&mut self) -> Option<FlowKey> {
        Some(FlowKey {
            client: self.get()?,
            service: self.get()?,
            client_port: self.get()?,
            service_port: self.get()?,
            vlans: self.get()?,
            protocol: self.get()?,
        })
    }

    fn route(&mut self) -> Option<Route> {
        let route = Route {
            peer: 0,
            socket: self.get()?,
            scope: self.get()?,
            mtu: self.get()?,
            macs: self.get()?,
            tags: self.get()?,
            tags_len: self.get()?,
            seen_directions: self.get()?,
            reassembled: self.get()?,
            hops: self.get()?,
        };
        (usize::from(route.tags_len) <= route.tags.len()).then_some(route)
    }

    fn open(&mut self) -> Option<Open<'a>> {
        let (id, epoch, wants_answer) = (self.get()?, self.count()?, self.flag()?);
        let label = self.label()?;
        let client = self.flow().filter(FlowKey::is_tcp)?;
        let is_new_session = self.flag()?.into();
        let expires_s = self.get().filter(|&expiry| expiry < MAX_EXPIRY_S)?;
        let key = Key::new(KeyKind::from_repr(self.get()?)?, self.text()?.as_bytes())?;
        let call = KeyedCall { key_use: KeyUse { key, expires_s }, is_new_session };
        Some(Open { id, epoch, wants_answer, label, client, call, chain: self.text()? })
    }

    fn closing(&mut self) -> Option<Closing> {
        let offset = self.count()?;
        let state = State::from_number(self.get()?).filter(|&state| state != State::Open)?;
        Some(Closing { offset, state, is_idle: self.flag()? })
    }

    fn packet(&mut self) -> Option<PacketFrame<'a>> {
        let kind = Tunnelled::from_repr(self.get()?)?;
        let (key, route, role) = (self.flow()?, self.route()?, self.get()?);
        let (direction, sequence) = (self.get()?, self.get()?);
        // No other role comes from a gateway with a packet, and a service has no other protocol.
        let is_packet =
            matches!(role, Arrival::OPENS | Arrival::CONTINUES | Arrival::REPORTS_ERROR);
        let protocols = [wire::TCP, wire::UDP, wire::ICMP, wire::ICMP6].map(u16::from);
        let is_valid = is_packet
            && matches!(direction, FORWARD | REPLY)
            && (key.is_through() || protocols.contains(&key.protocol))
            && (route.has_packets() || key.protocol == u16::from(wire::UDP))
            && key.client_address().is_ipv4() == key.service_address().is_ipv4();
        let arrival =
            Arrival { direction, sequence, ..Arrival::new(Arrival::UNCLAIMED, key, route, role) };
        let (chain, origin) = (self.text()?, self.text()?);
        is_valid.then(|| PacketFrame { kind, arrival, chain, origin, data: self.rest() })
    }

    fn frame(&mut self, kind: Kind) -> Option<Frame<'a>> {
        Some(match kind {
            Kind::Hello => Frame::Hello(Hello {
                purpose: Purpose::from_repr(self.get()?)?,
                incarnation: self.get()?,
                host: self.text()?,
            }),
            Kind::Sync => Frame::Sync { opens: self.count()? },
            Kind::Ping => Frame::Ping,
            Kind::Open => Frame::Open(self.open()?),
            Kind::Refuse => {
                Frame::Refuse { id: self.get()?, epoch: self.count()?, owner: self.text()? }
            }
            Kind::Label => Frame::Label { id: self.get()?, label: self.label()? },
            Kind::Data => Frame::Data { id: self.get()?, offset: self.count()?, data: self.rest() },
            Kind::Ack => Frame::Ack { id: self.get()?, offset: self.count()? },
            Kind::Close => Frame::Close { id: self.get()?, closing: self.closing()? },
            Kind::Gone => Frame::Gone { id: self.get()? },
            Kind::Resume => Frame::Resume {
                id: self.get()?,
                moves: self.count()?,
                offset: self.count()?,
                is_answer: self.flag()?,
            },
            Kind::Unknown => Frame::Unknown { id: self.get()? },
            Kind::Moved => {
                Frame::Moved { id: self.get()?, moves: self.count()?, host: self.text()? }
            }
            Kind::Packet => Frame::Packet(self.packet()?),
        })
    }
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `input`. Returns `None`, and takes nothing, if it is not all there.
    pub fn parse(input: &mut &'a [u8]) -> Result<Option<Self>, Error> {
        let mut whole = Reader(input);
        let Some(size) = whole.get::<u32>() else { return Ok(None) };
        if size as usize > MAX_SIZE {
            return Err(Error::Malformed);
        }
        let Some(mut body) = whole.bytes(size as usize).map(Reader) else { return Ok(None) };
        *input = whole.0;
        let kind = body.get().and_then(Kind::from_repr).ok_or(Error::Malformed)?;
        if let Kind::Hello = kind {
            match body.get().ok_or(Error::Malformed)? {
                VERSION => {}
                other => return Err(Error::Version(other)),
            }
        }
        body.frame(kind).filter(|_| body.0.is_empty()).map(Some).ok_or(Error::Malformed)
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        let start = output.len();
        let mut out = Writer(output);
        out.put(0_u32);
        match *self {
            Self::Hello(Hello { purpose, incarnation, host }) => {
                out.kind(Kind::Hello).put(VERSION).put(purpose as u8).put(incarnation).text(host)
            }
            Self::Sync { opens } => out.kind(Kind::Sync).put(opens),
            Self::Ping => out.kind(Kind::Ping),
            Self::Open(ref open) => {
                let KeyUse { key, expires_s } = &open.call.key_use;
                out.kind(Kind::Open).put(open.id).put(open.epoch).flag(open.wants_answer);
                out.label(open.label).flow(&open.client).flag(open.call.is_new_session != 0);
                out.put(*expires_s).put(key.kind() as u8).text(key.text()).text(open.chain)
            }
            Self::Refuse { id, epoch, owner } => {
                out.kind(Kind::Refuse).put([id, epoch]).text(owner)
            }
            Self::Label { id, label } => out.kind(Kind::Label).put(id).label(label),
            Self::Data { id, offset, data } => out.kind(Kind::Data).put([id, offset]).bytes(data),
            Self::Ack { id, offset } => out.kind(Kind::Ack).put([id, offset]),
            Self::Close { id, closing: Closing { offset, state, is_idle } } => {
                out.kind(Kind::Close).put([id, offset]).put(state as u8).flag(is_idle)
            }
            Self::Gone { id } => out.kind(Kind::Gone).put(id),
            Self::Resume { id, moves, offset, is_answer } => {
                out.kind(Kind::Resume).put([id, moves, offset]).flag(is_answer)
            }
            Self::Unknown { id } => out.kind(Kind::Unknown).put(id),
            Self::Moved { id, moves, host } => out.kind(Kind::Moved).put([id, moves]).text(host),
            Self::Packet(PacketFrame { kind, ref arrival, chain, origin, data }) => {
                out.kind(Kind::Packet).put(kind as u8).flow(&arrival.key).route(&arrival.route);
                out.put([arrival.role, arrival.direction]).put(arrival.sequence);
                out.text(chain).text(origin).bytes(data)
            }
        };
        let size = (output.len() - start - size_of::<u32>()) as u32;
        output[start..][..size_of::<u32>()].copy_from_slice(&size.to_le_bytes());
    }
}
