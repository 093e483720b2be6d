//! A flow's life after its opening: feeding it from its socket, and closing it.

use super::parking::Claim;
use super::{STREAM_BYTES_AS_MESSAGE, Service, WorkerContext};
use crate::telemetry::counters::Count;
use crate::telemetry::log_queue::{Event, LogRecord};
use crate::tenancy::tenant::Tenant;
use mma::abi::{self, Header};
use nix::errno::Errno;
use pool::pipeline::NEVER;
use std::sync::Arc;
use switch::stream::{Account, Fed};
use switch::{Dropped, Flow, FlowTable, Flows, Reset};

/// Each group numbers its own connections to backends, so the host adds the group.
pub(super) fn host_conn(group: usize, header: &Header) -> u32 {
    let own = header.conn % abi::BACKEND_CONNS as u32;
    if header.is_backend() {
        (abi::BACKEND + group * abi::BACKEND_CONNS) as u32 + own
    } else {
        header.conn
    }
}

/// The group that a flow enters at, and a header for it.
fn entrance(flow: &Flow, event: u8) -> (usize, Header) {
    let Some(number) = (flow.conn as usize).checked_sub(abi::BACKEND) else {
        return (0, Header::new(event, flow.conn));
    };
    let conn = (abi::BACKEND + number % abi::BACKEND_CONNS) as u32;
    (number / abi::BACKEND_CONNS, Header { direction: abi::REPLY, ..Header::new(event, conn) })
}

/// Ends a flow on the network's side. It stays in the table until its instance has been told.
pub(super) fn close(
    table: &mut FlowTable,
    list: &mut Flows,
    id: u32,
    broken: bool,
    context: &mut WorkerContext,
) {
    let flow = &mut table[id];
    if flow.closed {
        return;
    }
    flow.broken = broken;
    if let Some(stream) = flow.stream.take() {
        context.streams.release(stream, broken, context.now_ns);
    } else if broken {
        context.reset(flow.sequence.map(|number| Reset {
            key: flow.key,
            route: flow.route,
            number,
            of_syn: false,
        }));
    }
    table.close(list, id);
}

/// Takes a closed flow out of the table.
pub(super) fn forget(table: &mut FlowTable, list: &mut Flows, id: u32, tenant: &Tenant) {
    // In socket mode the connection is counted until its socket is closed.
    if table[id].key.is_tcp() && table[id].route.has_packets() {
        tenant.release_connection();
    }
    table.remove(list, id);
}

impl Service {
    /// When the instance's next flow is to end, and which that is.
    fn next_to_end(&self, id: u32) -> Option<(u64, u32)> {
        let end_ns = |flow: &Flow| {
            if flow.closed { 0 } else { flow.last_seen_ns + self.chain.flow_timeout_ns(flow) }
        };
        let oldest = self.instances[id as usize].flows.oldest();
        oldest.map(|flow| (end_ns(&self.flows[flow]), flow)).min()
    }

    pub(super) fn flow_end_ns(&self, id: u32) -> u64 {
        self.next_to_end(id).map_or(NEVER, |(end_ns, _)| end_ns)
    }

    /// Closes the flow, tells the instance and forgets it. Returns false if the inbox is full.
    pub(super) fn retire(&mut self, id: u32, flow: u32, context: &mut WorkerContext) -> bool {
        let instance = &mut self.instances[id as usize];
        close(&mut self.flows, &mut instance.flows, flow, true, context);
        let (group, header) = entrance(&self.flows[flow], abi::EVENT_CLOSE);
        let header = Header { more: self.flows[flow].broken.into(), ..header };
        let groups = if header.is_backend() { group..group + 1 } else { 0..self.chain.entrances() };
        if instance
            .pipeline
            .as_mut()
            .is_none_or(|pipeline| pipeline.tell(groups, header, |_| &[]).is_err())
        {
            return false;
        }
        forget(&mut self.flows, &mut instance.flows, flow, &self.chain.tenant);
        if instance.client.is_flow() && !header.is_backend() {
            self.detach(id);
        }
        true
    }

    /// Time counts only up to the oldest unfinished message, whose reply still needs its flow.
    pub(super) fn retire_due(&mut self, id: u32, context: &mut WorkerContext) {
        let until_ns = self.instances[id as usize].held.since_ns().unwrap_or(context.now_ns);
        while let Some((end_ns, flow)) = self.next_to_end(id) {
            if end_ns > until_ns || !self.retire(id, flow, context) {
                break;
            }
        }
    }

    /// Has the instance's sockets fed again, if one of them had something that could not be passed on.
    pub(super) fn stir_starved_streams(&mut self, id: u32, context: &mut WorkerContext) {
        let instance = &mut self.instances[id as usize];
        if std::mem::take(&mut instance.starved) {
            let streams =
                self.flows.connections(&instance.flows).filter_map(|flow| self.flows[flow].stream);
            streams.for_each(|stream| context.streams.mark_ready(stream));
        }
    }

    /// Passes on whatever a socket has for its instance.
    pub fn feed(
        &mut self,
        stream: u32,
        flow: u32,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        let (id, route) = (self.flows[flow].instance, self.flows[flow].route);
        let (group, header) = entrance(&self.flows[flow], abi::EVENT_DATA);
        let was_parked = self.instances[id as usize].parked.is_some();
        self.gateway_messages += 1;
        if was_parked && self.is_closing_stream(id, stream, context) {
            self.instances[id as usize].starved = true;
            return self.defer(id, context);
        }
        let _ = self.house(id, Claim::Idle, context);
        let instance = &mut self.instances[id as usize];
        let Some(pipeline) = &mut instance.pipeline else {
            instance.starved = true;
            return self.enqueue(id, context);
        };
        let inbox = pipeline.inbox(group);
        let fed = context.streams.feed(stream, inbox, header, scratch);
        let has_work = was_parked || !inbox.is_empty() || !matches!(fed, Fed::Open { .. });
        match fed {
            Fed::Open { moved, inbox_is_full } => {
                let weight = (moved / STREAM_BYTES_AS_MESSAGE) as u64;
                self.gateway_messages += weight;
                context.gateway_messages += weight;
                instance.starved |= inbox_is_full;
                instance.last_seen_ns = context.now_ns;
                self.flows.touch(&mut instance.flows, flow, route, context.now_ns);
                if moved > 0 && !header.is_backend() {
                    context.stamps.add(
                        &mut instance.held,
                        &self.chain,
                        context.now_ns,
                        pipeline.inbox(0).pushed(),
                    );
                    self.counters().add(Count::MessagesIn, 1);
                    self.counters().add(Count::BytesIn, moved);
                }
            }
            Fed::Finished => close(&mut self.flows, &mut instance.flows, flow, false, context),
            Fed::Failed { error, connecting } => {
                let counters = &self.chain.counters[self.worker];
                if connecting {
                    counters.drop(Dropped::BackendFailed);
                } else if error == Errno::ENOBUFS {
                    counters.drop(Dropped::Memory);
                }
                if connecting && self.log_limits.allow_line(&self.chain, context.now_ns) {
                    let is_it = |backend| {
                        context.streams.backend(stream).is_some_and(|it| Arc::ptr_eq(it, backend))
                    };
                    let event =
                        Event::NotConnected(self.chain.backends.iter().position(is_it), error);
                    let client = instance.address;
                    context.log_queue.push(LogRecord { slot: self.slot, group, client, event });
                }
                close(&mut self.flows, &mut instance.flows, flow, true, context);
            }
        }
        if has_work {
            self.enqueue(id, context);
        }
    }
}
