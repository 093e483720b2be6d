//! Acts on the messages that leave an instance during its turn: data for its flows, requests for a
//! backend, host calls, and lines for the log.
//!
//! The guest wrote every field of such a message, so none is trusted. The host takes each
//! destination from its own tables, so a guest can reach only its own flows and its chain's
//! backends.

use super::backends::{self, report_health};
use super::calls::{MAX_OPEN_SIZE, Open};
use super::closed_flows::ConnId;
use super::flows::{Close, FlowId, ShardFlows, host_conn};
use super::log::{Origin, ShardLog};
use super::pending_calls::PendingCalls;
use super::responses::{self, Responses};
use super::scope::Scope;
use super::socket_limits::{Peer, SocketLimits};
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::cause::Cause;
use crate::datapath::instances::{InstanceId, Notice};
use crate::keys::KeyUse;
use crate::telemetry::counters::Count;
use crate::telemetry::flow_statistics::FlowSample;
use crate::telemetry::log_queue::Event;
use mma::abi::{self, Header};
use mma::{Message, Producer};
use nix::errno::Errno;
use pool::pipeline::MessageSink;
use std::net::IpAddr;
use switch::stream::{Charge, Owner};
use switch::tap::Place;
use switch::{Dropped, FlowKey, Flows, Gateway, Route, Sent, Speaker, Ticket, wire};

pub struct Egress<'a> {
    pub scope: &'a Scope,
    pub instance: InstanceId,
    /// When the instance started.
    pub started_ns: u64,
    /// The address that the log gives for the instance's client.
    pub client: Option<IpAddr>,
    /// The instance's key, in a `per-key` chain.
    pub key_use: Option<&'a KeyUse>,
    /// What this turn's work is for.
    pub cause: Cause,
    pub notice: &'a mut Notice,
    /// The table of the flows of all the shard's instances.
    pub flows: &'a mut ShardFlows,
    /// This instance's lists of its own entries in that table.
    pub own_flows: &'a mut Flows,
    /// The host calls of all the shard's instances that other threads have yet to answer.
    pub pending_calls: &'a mut PendingCalls,
    /// How many of those are this instance's.
    pub own_pending_calls: &'a mut u32,
    /// Counts the host calls of this turn.
    pub calls_taken: u32,
    pub log: &'a ShardLog,
    pub responses: &'a mut Responses,
    /// Where in this chain `edgectl capture` is copying messages, if it is.
    pub captured_place: Option<Place>,
    pub gateway: &'a mut dyn Gateway,
    pub context: &'a mut WorkerContext,
    pub scratch: &'a mut [u8],
    /// Set when the instance asks to end once its connections have closed.
    pub has_asked_to_end: bool,
    /// A client's connection that the guest has closed in both directions.
    pub closed_client: Option<FlowId>,
    /// Counts the packets, datagrams and writes that will leave after the turn.
    pub sent: u64,
}

impl MessageSink for Egress<'_> {
    fn receive(&mut self, group: usize, message: &Message, inbox: &mut Producer) {
        if let Some(place) = self.captured_place {
            self.capture_output(place, group, message);
        }
        if let Err(reason) = self.handle(group, message, inbox) {
            self.scope.counters().count_drop(reason);
        }
    }

    fn observe_inbox(&mut self, group: usize, inbox: &Producer, since: u32) -> u32 {
        self.captured_place.map_or(0, |place| self.capture_inbox(place, group, inbox, since))
    }
}

impl Egress<'_> {
    /// Acts on one message from `group`. An answer, if the message has one, goes into `inbox`.
    fn handle(
        &mut self,
        group: usize,
        message: &Message,
        inbox: &mut Producer,
    ) -> Result<(), Dropped> {
        let header = message.header;
        match header.event {
            abi::EVENT_EXIT => {
                self.has_asked_to_end = true;
                Ok(())
            }
            abi::EVENT_IDLE => {
                if *self.notice == Notice::NotWanted {
                    *self.notice = Notice::Wanted;
                }
                Ok(())
            }
            abi::EVENT_LOG => {
                // In this message, `conn` is the index of the stage that logged.
                let mut text = [0; abi::MAX_LOG];
                let len = message.read(&mut text).len();
                // The cause of a program's crash must not be lost to the lines that came before it.
                if header.more != 0 && self.scope.chain.manifest.groups[group].program.is_some() {
                    let origin = Origin { group, client: self.client };
                    return self.log.crash(
                        origin,
                        || Event::CrashCause { len, text },
                        self.context,
                    );
                }
                self.log_line(group, Event::Line { stage: header.conn, len, text })
            }
            abi::EVENT_DROPPED => {
                // In this message, `kind` is the reason and `conn` is how many were dropped.
                self.scope
                    .counters()
                    .count_drops(Dropped::from_guest(header.kind), header.conn as usize);
                Ok(())
            }
            abi::EVENT_CALL => self.take_call(group, message, inbox),
            abi::EVENT_LEDGER => self.take_ledger_message(group, message, inbox),
            abi::EVENT_COUNT => {
                // A stage's count of a flow's traffic. Here too, `conn` is the stage's index.
                let sample = FlowSample {
                    chain: self.scope.chain.number,
                    group,
                    stage: header.conn,
                    direction: header.direction,
                    count: bytemuck::pod_read_unaligned(message.read(self.scratch)),
                };
                self.log.flow_sample(sample, self.context)
            }
            abi::EVENT_RESPONSE => {
                self.count_open_requests(&header);
                if header.more != 0 {
                    return Ok(());
                }
                let Self { instance, started_ns, client, .. } = *self;
                let conn = ConnId { instance, started_ns, conn: header.conn };
                let origin = responses::Origin { group, conn, client, now_ns: self.context.now_ns };
                self.responses.add(origin, message.read(self.scratch), self.flows)
            }
            abi::EVENT_CAPTURE => Ok(()), // `receive` has copied it, if a capture wants it
            abi::EVENT_OPEN if header.is_backend() => self.open_backend(group, message, inbox),
            _ if header.direction == abi::REPLY || header.is_backend() => self.send(group, message),
            // What goes forward past the last stage reaches the uplink, if the chain has one.
            abi::EVENT_DATA if self.scope.chain.manifest.is_middlebox() => {
                self.send(group, message)
            }
            abi::EVENT_DATA => Err(Dropped::ChainEnd),
            _ => Ok(()),
        }
    }

    /// Follows the requests on a client's connection. A false count can only hold up a stop until its
    /// limit, as endless work could, or cost the instance its own connection.
    fn count_open_requests(&mut self, header: &Header) {
        let Some(flow) = self.flows.table.find_conn(self.instance, header.conn) else { return };
        let activity = &mut self.flows.table[flow].activity;
        activity.has_had_request = true;
        activity.open_requests = match usize::from(header.more) {
            abi::REQUEST_BEGINS => activity.open_requests.saturating_add(1),
            _ => activity.open_requests.saturating_sub(1),
        };
    }

    pub(super) fn log_line(&self, group: usize, event: Event) -> Result<(), Dropped> {
        self.log.line(Origin { group, client: self.client }, event, self.context)
    }

    /// Starts a connection to the backend that the message names. If that fails, the guest is told
    /// that the connection broke.
    fn open_backend(
        &mut self,
        group: usize,
        message: &Message,
        inbox: &mut Producer,
    ) -> Result<(), Dropped> {
        let mut body = [0; MAX_OPEN_SIZE];
        let open = Open::parse(message.header, message.read(&mut body));
        let backends = &self.scope.chain.backends;
        let backend = backends.iter().position(|backend| backend.name.as_bytes() == open.backend);
        let connected = match backend.map(|index| (index, &backends[index].chain)) {
            Some((index, Some(callee))) => self.call(group, &open, index, callee, inbox),
            Some((index, None)) => self.connect(host_conn(group, &message.header), index),
            None => Err(Errno::EPERM),
        };
        let error = match connected {
            // On an open, `more` asks to be told when the connection is made.
            Ok(stream) if message.header.more != 0 => {
                self.context.network.streams.announce_connection(stream);
                return Ok(());
            }
            Ok(_) => return Ok(()),
            Err(error) => error,
        };

        if let Some(index) = backend {
            report_health(self.scope, self.log, &self.scope.chain.backends[index], self.context);
        }
        self.scope.counters().count_drop(match error {
            Errno::EUSERS => Dropped::BackendFull,
            Errno::EDQUOT => Dropped::ConnectionQuota,
            Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS => Dropped::MaxConnections,
            _ => Dropped::BackendFailed,
        });
        // On a close, `more: 1` says that the connection broke, as with a TCP reset.
        let close = Header::new(abi::EVENT_CLOSE, message.header.conn);
        let kind = abi::CLOSE_REFUSED as u8;
        let _ = inbox.push(Header { kind, direction: abi::REPLY, more: 1, ..close }, &[]);
        self.log_line(group, Event::NotConnected { backend, error })
    }

    /// Takes what the instance's connection `conn` to the backend with this index needs, on behalf of
    /// `client`. The ticket holds one of the backend's `max_connections`. The charge holds one of the
    /// tenant's connections, and the socket's memory. Each gives its share back when dropped.
    ///
    /// It fails with `EUSERS` for the instance's or the backend's limit on connections, or for a
    /// `conn` that is in use already; `EDQUOT` for the tenant's quota; and `EMFILE` for the host's
    /// sockets.
    pub(super) fn reserve_connection(
        &self,
        conn: u32,
        backend: usize,
        client: Option<IpAddr>,
    ) -> Result<(Ticket, Charge), Errno> {
        let table = &self.flows.table;
        if !table.has_room(self.own_flows) || table.find_conn(self.instance, conn).is_some() {
            return Err(Errno::EUSERS);
        }
        let chain = &self.scope.chain;
        if self.context.network.streams.len()
            >= SocketLimits::of(&chain.tenant, Peer::Backend).streams
        {
            return Err(Errno::EMFILE);
        }
        let ticket = chain.backends[backend].ticket(client).ok_or(Errno::EUSERS)?;
        chain.tenant.count_connection().map_err(|_| Errno::EDQUOT)?;
        Ok((ticket, Charge::new(chain.tenant.clone())))
    }

    /// Adds the flow of a connection for which `reserve_connection` has succeeded.
    pub(super) fn add_backend_flow(&mut self, conn: u32) -> FlowId {
        let key = FlowKey { protocol: wire::TCP.into(), ..FlowKey::default() };
        let flow = self.flows.table.add(self.own_flows, self.instance, conn, key);
        self.flows.table.touch(self.own_flows, flow, Route::default(), self.context.now_ns);
        flow
    }

    /// Opens the instance's connection `conn` to the server that is the backend with this index in
    /// the chain, and returns its stream.
    fn connect(&mut self, conn: u32, backend: usize) -> Result<u32, Errno> {
        let (ticket, charge) = self.reserve_connection(conn, backend, self.client)?;
        let flow = self.add_backend_flow(conn);
        let owner = Owner { slot: self.scope.slot, flow };
        let limit = SocketLimits::of(&self.scope.chain.tenant, Peer::Backend).descriptor;
        let WorkerContext { network, now_ns, .. } = self.context;
        let connected = network.streams.connect(ticket, owner, charge, limit, *now_ns);
        match connected {
            Ok(stream) => self.flows.table[flow].stream = Some(stream),
            Err(_) => self.flows.table.remove(self.own_flows, flow),
        }
        connected
    }

    /// Acts on a message for one of the instance's flows: data, a close, or a stream's flow
    /// control.
    fn send(&mut self, group: usize, message: &Message) -> Result<(), Dropped> {
        let header = message.header;
        let is_data = header.event == abi::EVENT_DATA;
        let table = &self.flows.table;
        let flow = match table.find_conn(self.instance, host_conn(group, &header)) {
            Some(flow) if !table[flow].closed => flow,
            _ if is_data => return Err(Dropped::NoFlow),
            _ => return Ok(()),
        };

        let is_idle_call = header.is_backend() && usize::from(header.kind) == abi::CLOSE_IDLE_CALL;
        if header.event == abi::EVENT_CLOSE && is_idle_call {
            let streams = &self.context.network.streams;
            if let Some(end) = table[flow].stream.and_then(|stream| streams.pipe(stream)) {
                end.mark_idle();
            }
            self.flows.close(self.own_flows, flow, Close::Orderly, self.context);
            self.flows.free(self.own_flows, flow);
        } else if header.event == abi::EVENT_CLOSE {
            // On a close, `more` asks for a TCP reset.
            let how = if header.more == 0 { Close::Orderly } else { Close::Abort };
            self.flows.close(self.own_flows, flow, how, self.context);
        } else if header.event == abi::EVENT_END && header.more != 0 && table[flow].stream.is_some()
        {
            // On an end, `more` says that the guest will read no more either.
            self.flows.close(self.own_flows, flow, Close::Orderly, self.context);
            if !header.is_backend() {
                self.closed_client = Some(flow);
            }
        } else if let Some(stream) = table[flow].stream {
            if is_data && header.is_backend() && self.context.network.streams.pipe(stream).is_some()
            {
                self.label_call(group, flow, stream)?;
            }
            if is_data {
                self.flows.table[flow].activity.note_data(Speaker::Guest, self.context.now_ns);
            }
            let (streams, body) = (&mut self.context.network.streams, message.read(self.scratch));
            if is_data && !self.context.scheduling.scheduler.is_empty() {
                self.sent += u64::from(streams.take_into_batch(stream, body));
            } else {
                streams.take(stream, header.event, body);
            }
        } else if is_data {
            self.send_packet(flow, message)?;
        }
        if is_data && !header.is_backend() {
            let counters = self.scope.counters();
            counters.add(Count::MessagesOut, 1);
            counters.add(Count::BytesOut, header.len as usize);
        }
        Ok(())
    }

    /// Passes this turn's cause on with the data that is about to be sent on a call, which may have
    /// been kept from an earlier request. If the call would now be too deep, it is aborted.
    fn label_call(&mut self, group: usize, flow: FlowId, stream: u32) -> Result<(), Dropped> {
        let streams = &self.context.network.streams;
        match self.cause_of_calls() {
            Ok(cause) => {
                streams.pipe(stream).inspect(|end| end.set_label(cause.label()));
                Ok(())
            }
            Err(error) => {
                let backend =
                    streams.backend(stream).and_then(|it| backends::index_of(self.scope, it));
                self.flows.close(self.own_flows, flow, Close::Abort, self.context);
                self.log_line(group, Event::NotConnected { backend, error })?;
                Err(Dropped::BackendFailed)
            }
        }
    }

    /// Gives a packet or a datagram to the gateway, and updates the flow from the packet's TCP
    /// header, if it has one.
    fn send_packet(&mut self, id: FlowId, message: &Message) -> Result<(), Dropped> {
        let direction = message.header.direction;
        let flow = &mut self.flows.table[id];
        self.sent += 1;
        let (key, route, data) = (&flow.key, &flow.route, message.read(self.scratch));
        let Sent { next_sequence, tcp_flags } = if route.peer == 0 {
            self.gateway.send(key, route, direction, data)?
        } else {
            let port = self.context.calls.peers.as_mut().ok_or(Dropped::SendFailed)?;
            port.send_to_client(key, route, direction, data)?;
            Sent::of(key, route, data)
        };
        // If the instance ends, the host aborts the connection with a TCP reset. That needs the
        // highest sequence number sent, which is compared modulo 2^32.
        if let Some(next) = next_sequence
            && flow.sequence.is_none_or(|highest| next.wrapping_sub(highest) as i32 > 0)
        {
            // The first to use a number is the SYN-ACK, which is no data.
            if flow.sequence.replace(next).is_some() {
                flow.activity.note_data(Speaker::Guest, self.context.now_ns);
            }
        }
        if tcp_flags != 0 {
            self.flows.table.track_tcp(self.own_flows, id, direction, tcp_flags);
        }
        Ok(())
    }
}
