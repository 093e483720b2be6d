//! Opens, times out and closes the flows of a shard's instances, and tells the guests when they do.
//!
//! A flow ends in two steps. *Closing* ends it on the network's side, which can be done at any
//! time. *Retiring* also tells the instance and frees the entry, so it needs sandboxes and room in
//! an inbox.

use super::closed_flows::{ClosedFlows, ConnId};
use crate::chain::Chain;
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::{Instance, InstanceId, InstanceTable};
use mma::Full;
use mma::abi::{self, Header};
use pool::pipeline::NEVER;
use std::sync::Arc;
use switch::stream::Account;
use switch::{Arrival, Dropped, Flow, FlowKey, FlowTable, Flows, Reset};

/// An index into a shard's `FlowTable`.
pub type FlowId = u32;

/// The most flows in one client's instance of a middlebox.
const MIDDLEBOX_FLOWS_PER_INSTANCE: usize = 4096;
/// The most flows of a middlebox on one worker, not counting each instance's first.
const MIDDLEBOX_EXTRA_FLOWS: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq)]
pub enum Close {
    /// All data has been sent, and a TCP connection ends with a FIN.
    Orderly,
    /// A TCP connection ends with a reset.
    Abort,
}

/// The number under which the flow table knows the connection that a guest's message names. Each
/// group numbers its own connections to backends, so the host's number for those includes the
/// group.
pub fn host_conn(group: usize, header: &Header) -> u32 {
    if !header.is_backend() {
        return header.conn;
    }
    let within_group = header.conn % abi::BACKEND_CONNS as u32;
    (abi::BACKEND + group * abi::BACKEND_CONNS) as u32 + within_group
}

/// How the host addresses a message about a flow to a guest. This is the inverse of `host_conn`.
pub struct GuestAddress {
    pub group: usize,
    pub header: Header,
}

impl GuestAddress {
    pub fn of(flow: &Flow, event: u8) -> Self {
        let Some(backend_conn) = (flow.conn as usize).checked_sub(abi::BACKEND) else {
            return Self { group: 0, header: Header::new(event, flow.conn) };
        };
        let conn = (abi::BACKEND + backend_conn % abi::BACKEND_CONNS) as u32;
        Self {
            group: backend_conn / abi::BACKEND_CONNS,
            header: Header { direction: abi::REPLY, ..Header::new(event, conn) },
        }
    }
}

/// Of one instance's flows, the one that is due to end first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    /// 0 for a flow that is closed already.
    due_ns: u64,
    flow: FlowId,
}

pub struct ShardFlows {
    chain: Arc<Chain>,
    pub table: FlowTable,
    /// Only for a chain that keeps an access log.
    closed: Option<ClosedFlows>,
}

impl ShardFlows {
    /// Reserves room for one flow in each of `instances` instances, and for further flows that
    /// those instances share.
    pub fn new(chain: Arc<Chain>, instances: usize) -> Self {
        let (per_instance, extra) = if chain.is_shared() {
            (abi::SHARED_CONNS, abi::SHARED_CONNS)
        } else if chain.manifest.is_middlebox() {
            (MIDDLEBOX_FLOWS_PER_INSTANCE, MIDDLEBOX_EXTRA_FLOWS)
        } else {
            (abi::CLIENT_CONNS, abi::SHARED_CONNS)
        };
        let closed = chain.manifest.has_access_log().then(ClosedFlows::new);
        Self { chain, closed, table: FlowTable::new(instances, per_instance, extra) }
    }

    /// A bound on the flows that the table reserves room for, beyond one for each instance.
    pub fn max_extra_flows(chain: &Chain) -> usize {
        if chain.manifest.is_middlebox() { MIDDLEBOX_EXTRA_FLOWS } else { abi::SHARED_CONNS }
    }

    /// Opens a flow for an arrival (a packet, datagram or connection), in an instance that has
    /// sandboxes.
    ///
    /// A TCP connection counts toward the tenant's quota until its socket is closed or, in packet
    /// mode, until its flow is freed.
    pub fn open(
        &mut self,
        instances: &mut InstanceTable,
        id: InstanceId,
        arrival: &Arrival,
        context: &mut WorkerContext,
    ) -> Result<FlowId, Dropped> {
        if arrival.role == Arrival::CONTINUES {
            return Err(Dropped::NoFlow);
        }
        let is_tcp = arrival.key.is_tcp();
        if is_tcp {
            self.chain.tenant.count_connection()?;
        }
        let opened = self
            .make_room(instances, id, arrival, context)
            .and_then(|()| self.announce(&mut instances[id], id, arrival));
        if is_tcp && opened.is_err() {
            self.chain.tenant.release_connection();
        }
        opened
    }

    /// Makes sure that the instance has room for one more flow. If the instance is full, its least
    /// recently used flow is displaced, but never a TCP connection that ends in the instance.
    fn make_room(
        &mut self,
        instances: &mut InstanceTable,
        id: InstanceId,
        arrival: &Arrival,
        context: &mut WorkerContext,
    ) -> Result<(), Dropped> {
        self.retire_expired(instances, id, context);
        let instance = &mut instances[id];
        instance.last_seen_ns = context.now_ns;

        if arrival.key.is_tcp() {
            let client_connections = instance.flows.connections - instance.flows.backends;
            let needs_socket = arrival.role == Arrival::ACCEPTED;
            if client_connections >= self.chain.manifest.max_connections
                || (needs_socket && !context.network.streams.has_room())
            {
                return Err(Dropped::MaxConnections);
            }
        }
        if self.table.has_room(&instance.flows) {
            return Ok(());
        }

        // A packet from the uplink may not displace a TCP connection that passes through, either.
        let is_from_client = arrival.direction == abi::FORWARD;
        let may_displace =
            |flow: &Flow| !flow.key.is_tcp() && (is_from_client || !flow.is_connection());
        let displaced = instance.flows.oldest().find(|&flow| may_displace(&self.table[flow]));
        let displaced = displaced.ok_or(Dropped::MaxConnections)?;
        self.retire(instances, id, displaced, context).map_err(|Full| Dropped::RingFull)
    }

    /// Tells the instance of a new flow, and adds the flow to the table.
    fn announce(
        &mut self,
        instance: &mut Instance,
        id: InstanceId,
        arrival: &Arrival,
    ) -> Result<FlowId, Dropped> {
        let pipeline = instance.location.sandboxes_mut().ok_or(Dropped::InstanceEnded)?;
        let conn = self.table.next_conn(&instance.flows, id);
        let peer = arrival.key.peer(&arrival.route);
        let header = Header::new(abi::EVENT_OPEN, conn);
        pipeline
            .push_to_groups(0..self.chain.groups_told_of_flows(), header, |_| {
                bytemuck::bytes_of(&peer)
            })
            .map_err(|Full| Dropped::RingFull)?;
        let flow = self.table.add(&mut instance.flows, id, conn, arrival.key);
        // No packet looks a socket's flow up by its key. PROXY headers could also give thousands of
        // flows one key, which would make the index slow.
        if arrival.role == Arrival::ACCEPTED {
            self.table.unindex(flow);
        }
        Ok(flow)
    }

    /// Finds the addresses of a client's connection, which is open or has closed a moment ago.
    pub fn find_client(&self, id: ConnId) -> Option<&FlowKey> {
        if id.conn as usize >= abi::BACKEND {
            return None;
        }
        match self.table.find_conn(id.instance, id.conn) {
            Some(flow) => Some(&self.table[flow].key),
            None => self.closed.as_ref()?.find(id),
        }
    }

    /// Ends a flow on the network's side. `own` lists the flows of the flow's instance.
    pub fn close(&mut self, own: &mut Flows, id: FlowId, how: Close, context: &mut WorkerContext) {
        let flow = &mut self.table[id];
        if flow.closed {
            return;
        }
        flow.broken = how == Close::Abort;
        if let Some(stream) = flow.stream.take() {
            context.network.streams.release(stream, flow.broken, context.now_ns);
        } else if flow.broken
            && let Some(number) = flow.sequence
        {
            let reset = Reset { key: flow.key, route: flow.route, number, answers_syn: false };
            context.network.replies.queue_reset(reset);
        }
        self.table.close(own, id);
    }

    /// Takes a closed flow out of the table.
    pub fn free(&mut self, own: &mut Flows, id: FlowId) {
        let flow = &self.table[id];
        // In socket mode, the connection is counted until its socket is closed instead.
        if flow.key.is_tcp() && flow.route.has_packets() {
            self.chain.tenant.release_connection();
        }
        self.table.remove(own, id);
    }

    /// Aborts and frees all the flows of an instance that is ending.
    pub fn abort_all(&mut self, own: &mut Flows, context: &mut WorkerContext) {
        while let Some(flow) = own.oldest().next() {
            self.close(own, flow, Close::Abort, context);
            self.free(own, flow);
        }
    }

    /// Detaches an instance from its client, so that the client's next packet starts a new
    /// instance. The old instance keeps its TCP connections, and can still reply on its other
    /// flows.
    pub fn disown_client(&mut self, instances: &mut InstanceTable, id: InstanceId) {
        if instances.mark_closing(id) {
            self.table.detach(&instances[id].flows);
        }
    }

    /// Closes a flow, tells its instance, and frees it. If the instance cannot be told now, the
    /// flow stays in the table, closed.
    fn retire(
        &mut self,
        instances: &mut InstanceTable,
        id: InstanceId,
        flow: FlowId,
        context: &mut WorkerContext,
    ) -> Result<(), Full> {
        let instance = &mut instances[id];
        self.close(&mut instance.flows, flow, Close::Abort, context);

        let GuestAddress { group, header } = GuestAddress::of(&self.table[flow], abi::EVENT_CLOSE);
        // On a close, `more` says that the connection broke, and `kind` why.
        let Flow { broken, timed_out, .. } = self.table[flow];
        let kind = if timed_out { abi::CLOSE_TIMED_OUT as u8 } else { 0 };
        let header = Header { more: broken.into(), kind, ..header };
        let groups = if header.is_backend() {
            group..group + 1
        } else {
            0..self.chain.groups_told_of_flows()
        };
        instance.location.sandboxes_mut().ok_or(Full)?.push_to_groups(groups, header, |_| &[])?;

        if let Some(closed) = self.closed.as_mut().filter(|_| !header.is_backend()) {
            let conn = ConnId { instance: id, started_ns: instance.started_ns, conn: header.conn };
            closed.add(conn, self.table[flow].key);
        }
        self.free(&mut instance.flows, flow);
        // An instance that exists for one flow is done when that flow is.
        if instance.client.is_flow() && !header.is_backend() {
            self.disown_client(instances, id);
        }
        Ok(())
    }

    fn next_expiry(&self, instance: &Instance) -> Option<Expiry> {
        let expiry = |id: FlowId| {
            let flow = &self.table[id];
            let timeout_ns = self.chain.flow_timeout_ns(flow);
            Expiry {
                due_ns: if flow.closed { 0 } else { flow.last_seen_ns + timeout_ns },
                flow: id,
            }
        };
        instance.flows.oldest().map(expiry).min()
    }

    /// When the instance's next flow times out: 0 if one is closed already, `NEVER` if it has none.
    pub fn next_expiry_ns(&self, instance: &Instance) -> u64 {
        self.next_expiry(instance).map_or(NEVER, |expiry| expiry.due_ns)
    }

    /// Retires the instance's flows that are closed or have timed out, as far as its inbox has
    /// room.
    pub fn retire_expired(
        &mut self,
        instances: &mut InstanceTable,
        id: InstanceId,
        context: &mut WorkerContext,
    ) {
        let instance = &mut instances[id];
        if let Some(conn) = instance.untold_close
            && let Some(pipeline) = instance.location.sandboxes_mut()
            && pipeline.inbox(0).push(Header::new(abi::EVENT_CLOSE, conn), &[]).is_ok()
        {
            instance.untold_close = None;
        }
        // Time counts only up to the oldest unfinished message, whose reply still needs its flow.
        let until_ns = instances[id].unfinished.since_ns().unwrap_or(context.now_ns);
        while let Some(Expiry { due_ns, flow }) = self.next_expiry(&instances[id]) {
            if due_ns > until_ns || self.retire(instances, id, flow, context).is_err() {
                break;
            }
        }
    }

    /// Has the worker read the instance's sockets again, if one had data that could not be
    /// delivered.
    pub fn resume_stalled_streams(&self, instance: &mut Instance, context: &mut WorkerContext) {
        if !std::mem::take(&mut instance.has_stalled_stream) {
            return;
        }
        for flow in self.table.connections(&instance.flows) {
            if let Some(stream) = self.table[flow].stream {
                context.network.streams.mark_ready(stream);
            }
        }
    }
}
