//! What leaves an instance: to its own flows, to its chain's backends, or to the log.

use super::flows::{close, host_conn};
use super::sockets::{Peer, SocketLimits};
use super::{Handle, LogLimits, WorkerContext};
use crate::chain::Chain;
use crate::telemetry::counters::{Count, Counters};
use crate::telemetry::flow_statistics::FlowSample;
use crate::telemetry::log_queue::{Event, LogRecord};
use mma::abi::{self, Header};
use mma::{Message, Producer};
use nix::errno::Errno;
use pool::pipeline::Outside;
use std::net::IpAddr;
use switch::stream::{Charge, Owner};
use switch::tap::{Point, Record};
use switch::{Dropped, FlowKey, FlowTable, Flows, Gateway, Route, Sent, wire};

pub(super) struct Egress<'a> {
    pub chain: &'a Chain,
    pub counters: &'a Counters,
    pub handle: Handle,
    pub client: Option<IpAddr>,
    pub table: &'a mut FlowTable,
    pub flows: &'a mut Flows,
    pub limits: &'a LogLimits,
    /// The group before which a capture is taking place.
    pub watched: Option<usize>,
    pub gateway: &'a mut dyn Gateway,
    pub context: &'a mut WorkerContext,
    pub scratch: &'a mut [u8],
    /// The instance is to end once its connections have.
    pub is_done: bool,
    /// Packets and datagrams that were given to the gateway.
    pub sent: u64,
}

impl Outside for Egress<'_> {
    fn take(&mut self, group: usize, message: &Message, inbox: &mut Producer) {
        let edge = group + usize::from(message.header.direction == abi::FORWARD);
        if self.watched == Some(edge) {
            self.capture(message);
        }
        self.act_on(group, message, inbox).unwrap_or_else(|reason| self.counters.drop(reason));
    }

    fn watch(&mut self, group: usize, inbox: &Producer, since: u32) {
        let Some(edge) = self.watched else { return };
        let mut new = inbox.published_since(since);
        while let Ok(Some(message)) = new.peek() {
            if edge == group + usize::from(message.header.direction == abi::REPLY) {
                self.capture(&message);
            }
            new.pop();
        }
    }
}

impl Egress<'_> {
    fn capture(&mut self, message: &Message) {
        let Header { event, kind, direction, conn, .. } = message.header;
        let is_data =
            event == abi::EVENT_DATA && !message.header.is_backend() && direction <= abi::REPLY;
        let Some(flow) = self.table.find_conn(self.handle.instance, conn).filter(|_| is_data)
        else {
            return;
        };
        let (key, route) = (self.table[flow].key, &self.table[flow].route);
        // The host's own messages have no kind.
        let is_packet = kind == abi::PACKET || (kind == 0 && route.has_packets());
        let link =
            wire::ethernet::header(route, direction, wire::ethernet::kind_of(key.client_address()));
        let point = Point::edge(self.chain.number as usize, self.watched.unwrap_or_default());
        let record =
            Record { point, key, direction, is_payload: (!is_packet).into(), ..Record::default() };
        self.context
            .tap
            .copy(record, &[if is_packet { &link } else { &[] }, message.read(self.scratch)]);
    }

    fn act_on(
        &mut self,
        group: usize,
        message: &Message,
        inbox: &mut Producer,
    ) -> Result<(), Dropped> {
        let header = message.header;
        match header.event {
            abi::EVENT_EXIT => self.is_done = true,
            abi::EVENT_LOG => {
                let mut text = [0; abi::MAX_LOG];
                let len = message.read(&mut text).len();
                return self.log(group, Event::Line { stage: header.conn, len, text });
            }
            abi::EVENT_DROPPED => {
                self.counters.drop_many(Dropped::by_a_stage(header.kind), header.conn as usize)
            }
            abi::EVENT_LEDGER => {
                let own = self.chain.ledger.as_ref().filter(|(owner, _)| *owner == group);
                let mut ask = bytemuck::pod_read_unaligned(message.read(self.scratch));
                let (_, ledger) = own.ok_or(Dropped::Forged)?;
                ledger.answer(&mut ask);
                if let Some(error) = ledger.take_failure() {
                    let _ = self.log(group, Event::LedgerNotStored(error));
                }
                let answer =
                    inbox.push(Header::new(abi::EVENT_LEDGER, 0), &[bytemuck::bytes_of(&ask)]);
                return answer.map_err(|_| Dropped::RingFull);
            }
            abi::EVENT_COUNT => {
                let count = bytemuck::pod_read_unaligned(message.read(self.scratch));
                let tally = FlowSample {
                    chain: self.chain.number,
                    group,
                    stage: header.conn,
                    direction: header.direction,
                    count,
                };
                if !(self.limits.flow_statistics[group].allow(self.context.now_ns)
                    && self.context.log_queue.count(tally))
                {
                    return Err(Dropped::LogLimit);
                }
            }
            abi::EVENT_OPEN if header.is_backend() => {
                let name = message.read(self.scratch);
                let backend = self.chain.backends.iter().position(|it| it.name.as_bytes() == name);
                let connected = backend
                    .ok_or(Errno::EPERM)
                    .and_then(|it| self.connect(host_conn(group, &header), it));
                if let Err(error) = connected {
                    self.counters.drop(match error {
                        Errno::EUSERS => Dropped::BackendFull,
                        Errno::EDQUOT => Dropped::ConnectionQuota,
                        Errno::EMFILE | Errno::ENFILE => Dropped::MaxConnections,
                        _ => Dropped::BackendFailed,
                    });
                    let failure = Header {
                        direction: abi::REPLY,
                        more: 1,
                        ..Header::new(abi::EVENT_CLOSE, header.conn)
                    };
                    let _ = inbox.push(failure, &[]);
                    return self.log(group, Event::NotConnected(backend, error));
                }
            }
            _ if header.direction == abi::REPLY || header.is_backend() => {
                return self.send(group, message);
            }
            abi::EVENT_DATA if self.chain.manifest.is_middlebox() => {
                return self.send(group, message);
            }
            abi::EVENT_DATA => return Err(Dropped::ChainEnd),
            _ => {}
        }
        Ok(())
    }

    fn log(&mut self, group: usize, event: Event) -> Result<(), Dropped> {
        let note = LogRecord { slot: self.handle.slot, group, client: self.client, event };
        let logged = self.limits.allow_line(self.chain, self.context.now_ns)
            && self.context.log_queue.push(note);
        if logged { Ok(()) } else { Err(Dropped::LogLimit) }
    }

    /// Opens the instance's connection `conn` to the backend with this index.
    fn connect(&mut self, conn: u32, backend: usize) -> Result<(), Errno> {
        if !self.table.has_room(self.flows)
            || self.table.find_conn(self.handle.instance, conn).is_some()
        {
            return Err(Errno::EUSERS);
        }
        let (tenant, streams) = (&self.chain.tenant, &mut self.context.streams);
        let limits = SocketLimits::of(tenant, Peer::Backend);
        if streams.len() >= limits.streams {
            return Err(Errno::EMFILE);
        }
        let ticket = self.chain.backends[backend].ticket(self.client).ok_or(Errno::EUSERS)?;
        tenant.count_connection().map_err(|_| Errno::EDQUOT)?;
        let charge = Charge::new(tenant.clone());
        let key = FlowKey { protocol: wire::TCP.into(), ..FlowKey::default() };
        let flow = self.table.add(self.flows, self.handle.instance, conn, key);
        self.table.touch(self.flows, flow, Route::default(), self.context.now_ns);
        let owner = Owner { slot: self.handle.slot, flow };
        let stream = streams.connect(ticket, owner, charge, limits.descriptor, self.context.now_ns);
        self.table[flow].stream =
            Some(stream.inspect_err(|_| self.table.remove(self.flows, flow))?);
        Ok(())
    }

    fn send(&mut self, group: usize, message: &Message) -> Result<(), Dropped> {
        let (header, is_data) = (message.header, message.header.event == abi::EVENT_DATA);
        let own = self.table.find_conn(self.handle.instance, host_conn(group, &header));
        let Some(id) = own.filter(|&flow| !self.table[flow].closed) else {
            return if is_data { Err(Dropped::NoFlow) } else { Ok(()) };
        };
        let flow = &mut self.table[id];
        match flow.stream {
            _ if header.event == abi::EVENT_CLOSE => {
                close(self.table, self.flows, id, header.more != 0, self.context)
            }
            Some(stream) => {
                self.context.streams.take(stream, header.event, message.read(self.scratch))
            }
            None if is_data => {
                self.sent += 1;
                let Sent { next, flags } = self.gateway.send(
                    &flow.key,
                    &flow.route,
                    header.direction,
                    message.read(self.scratch),
                )?;
                let is_past = |next: &u32| {
                    flow.sequence.is_none_or(|last| next.wrapping_sub(last) as i32 > 0)
                };
                flow.sequence = next.filter(is_past).or(flow.sequence);
                if flags != 0 {
                    self.table.follow(self.flows, id, header.direction, flags);
                }
            }
            None => {}
        }
        if is_data && !header.is_backend() {
            self.counters.add(Count::MessagesOut, 1);
            self.counters.add(Count::BytesOut, header.len as usize);
        }
        Ok(())
    }
}
