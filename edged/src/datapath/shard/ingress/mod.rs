//! A packet's way into a shard: to its flow, its instance and that instance's inbox.
//!
//! Every packet takes the same two steps, whether it comes from the gateway or from a backlog (a
//! queue of packets that wait for sandboxes): `route` finds or admits its instance and asks for
//! sandboxes, and `complete` delivers it, queues it or refuses it. A packet from the gateway passes
//! the checks in `gate` first.
//!
//! An *arrival* describes one received packet, datagram or connection.

mod backlog;
mod delivery;
mod gate;
mod moved;
mod retry;
mod salvage;

pub use backlog::Backlogs;
pub use salvage::{FirstPacket, salvage};

use super::fence;
use super::flows::{Close, FlowId};
use super::lifecycle::{End, Lifecycle, Readiness};
use super::socket_limits;
use crate::chain::Chain;
use crate::datapath::context::{KeyedCall, WorkerContext};
use crate::datapath::instances::admission::{self, Effort, Match};
use crate::datapath::instances::{BacklogKind, InstanceId, InstanceTable, State, deadlines};
use crate::telemetry::counters::Count;
use gate::SynGate;
use std::io;
use switch::lookup::Hint;
use switch::{Arrival, Dropped, Incoming, Payload};

/// Where an arrival comes from, which decides how its instance may get sandboxes.
#[derive(Clone, Copy)]
enum Source<'a> {
    /// It has just been received. This is its data.
    Gateway(&'a [u8]),
    /// It has waited in a backlog. This is how hard a newcomer may try to get sandboxes.
    Backlog(Effort),
    /// It is a TCP close for a parked instance, which has waited for `housekeeping` to wake that
    /// instance.
    ClosingBacklog,
}

/// Where `route` has found that an arrival goes.
#[derive(Clone, Copy)]
struct Destination {
    instance: InstanceId,
    /// `None` if the arrival has yet to open its flow.
    flow: Option<FlowId>,
    /// Whether the instance had sandboxes before `route` asked for some.
    had_sandboxes: bool,
    readiness: Readiness,
}

pub struct Ingress {
    syn_gate: SynGate,
    pub backlogs: Backlogs,
}

impl Ingress {
    pub fn new(chain: &Chain) -> io::Result<Self> {
        Ok(Self { syn_gate: SynGate::new(chain), backlogs: Backlogs::new(&chain.tenant)? })
    }

    /// Whether a client is waiting for sandboxes, as opposed to housekeeping.
    pub fn has_waiting_clients(&self, instances: &InstanceTable) -> bool {
        !self.backlogs[BacklogKind::Started].is_empty()
            || !self.backlogs[BacklogKind::Newcomers].is_empty()
            || instances.count(State::ParkedBlocked) > 0
    }

    /// Takes a packet or a connection from the gateway. `hint` is the lookup's cache for its flow.
    pub fn receive(
        &mut self,
        lifecycle: &mut Lifecycle,
        mut arrival: Arrival,
        mut payload: Payload,
        hint: &mut Hint,
        context: &mut WorkerContext,
    ) {
        delivery::prefetch(hint);
        let counters = lifecycle.scope.counters();
        if arrival.role != Arrival::ACCEPTED {
            counters.add(Count::MessagesIn, 1);
            counters.add(Count::BytesIn, payload.data.len());
        } else if let Some(call) = keyed_call(&payload)
            && !fence::admits(lifecycle, &arrival.client, context)
        {
            return fence::divert(lifecycle, &arrival, call, payload.connection, context);
        }
        lifecycle.cpu.count_gateway_messages(1);

        let has_moved = moved::find(lifecycle, &arrival, context).is_some();
        let flow = find_flow(lifecycle, &arrival, hint.flow, context);
        let is_new = flow.is_none() && !has_moved;
        if is_new && gate::is_too_late(&arrival, context) {
            return refuse(lifecycle, &arrival, Dropped::NoChain, context);
        }
        if is_new && self.syn_gate.intercepts(lifecycle, &mut arrival, payload.data, context) {
            return;
        }
        let routed =
            check_limits(lifecycle, &arrival, &payload, flow.is_some(), context).and_then(|()| {
                let (call, source) = (keyed_call(&payload), Source::Gateway(payload.data));
                self.route(lifecycle, &arrival, call.as_ref(), flow, source, context)
            });
        if let Ok(destination) = &routed {
            delivery::refresh_hint(hint, lifecycle, destination, arrival.direction);
        }
        self.complete(lifecycle, routed, &arrival, &mut payload, context);
    }

    /// The first step: finds or admits the arrival's instance, and tries to get it sandboxes.
    #[inline]
    fn route(
        &self,
        lifecycle: &mut Lifecycle,
        arrival: &Arrival,
        call: Option<&KeyedCall>,
        flow: Option<FlowId>,
        source: Source,
        context: &mut WorkerContext,
    ) -> Result<Destination, Dropped> {
        let id = match flow {
            Some(flow) => lifecycle.flows.table[flow].instance,
            None => self.find_or_admit(lifecycle, arrival, call, context)?,
        };
        let had_sandboxes = lifecycle.instances[id].has_sandboxes();
        let readiness = match source {
            _ if lifecycle.is_held(id) => {
                let is_behind = matches!(source, Source::Gateway(_))
                    && self.backlogs.has_packet_of(&lifecycle.instances[id]);
                moved::readiness(lifecycle, id, is_behind)
            }
            Source::Gateway(data) => self.check_readiness(lifecycle, id, arrival, data, context),
            Source::Backlog(effort) => lifecycle.request_sandboxes(id, effort, context),
            Source::ClosingBacklog => lifecycle.borrow_sandboxes(id, context),
        };
        Ok(Destination { instance: id, flow, had_sandboxes, readiness })
    }

    /// Decides whether an arrival from the gateway can be delivered at once. An arrival never
    /// overtakes its own instance's earlier packets, and a newcomer overtakes no waiting client.
    #[inline]
    fn check_readiness(
        &self,
        lifecycle: &mut Lifecycle,
        id: InstanceId,
        arrival: &Arrival,
        data: &[u8],
        context: &mut WorkerContext,
    ) -> Readiness {
        let instance = &lifecycle.instances[id];
        // An instance that has overrun stays in the scheduler's background class until it is idle.
        // If it is late too, it might never be idle again unless new work is kept from it.
        if instance.has_overrun
            && arrival.role == Arrival::OPENS
            && deadlines::is_late(instance, lifecycle.scope.deadline_ns(), context.now_ns)
        {
            return Readiness::Refused(Dropped::Overload);
        }
        if self.backlogs.has_packet_of(instance) {
            return Readiness::MustWait;
        }
        if instance.has_sandboxes() {
            return Readiness::Ready;
        }
        if backlog::is_bare_close(arrival, data) {
            return Readiness::MustWait; // for housekeeping
        }
        let is_anyone_ahead = self.has_waiting_clients(&lifecycle.instances);
        let effort = if is_anyone_ahead { Effort::None } else { Effort::TakeSpare };
        lifecycle.request_sandboxes(id, effort, context)
    }

    /// The instance for an arrival that has no flow. A new client is admitted, if the limits allow.
    fn find_or_admit(
        &self,
        lifecycle: &mut Lifecycle,
        arrival: &Arrival,
        call: Option<&KeyedCall>,
        context: &mut WorkerContext,
    ) -> Result<InstanceId, Dropped> {
        if let Some(id) = moved::find(lifecycle, arrival, context) {
            return Ok(id);
        }
        let is_backlogged = |instance: &_| self.backlogs.has_packet_of(instance);
        match admission::match_instance(&lifecycle.instances, arrival, is_backlogged) {
            Match::Existing(id) => return Ok(id),
            Match::None => return Err(Dropped::NoFlow),
            Match::Replacing(old) => lifecycle.flows.disown_client(&mut lifecycle.instances, old),
            Match::New => {}
        }
        // In socket mode, `check_limits` has looked at the connection quota already.
        if arrival.key.is_tcp() && arrival.route.has_packets() {
            lifecycle.scope.chain.tenant.check_connection()?;
        }
        if lifecycle.standing.is_ending {
            return Err(Dropped::NoChain);
        }
        if self.backlogs[BacklogKind::Newcomers].is_nearly_full() {
            return Err(Dropped::BacklogFull);
        }
        lifecycle.admit(arrival, call, context)
    }

    /// The second step: delivers the arrival, queues it or refuses it, as `route` has decided.
    #[inline]
    fn complete(
        &mut self,
        lifecycle: &mut Lifecycle,
        routed: Result<Destination, Dropped>,
        arrival: &Arrival,
        payload: &mut Payload,
        context: &mut WorkerContext,
    ) {
        let destination = match routed {
            Ok(destination) => destination,
            Err(reason) => return refuse(lifecycle, arrival, reason, context),
        };
        let id = destination.instance;
        let result = match destination.readiness {
            Readiness::Ready => delivery::deliver(
                lifecycle,
                &self.syn_gate,
                &destination,
                arrival,
                payload,
                context,
            ),
            Readiness::MustWait => {
                self.backlogs.push_for(&mut lifecycle.instances[id], arrival, payload)
            }
            Readiness::Refused(reason) => Err(reason),
            Readiness::Moved(peer) => {
                moved::forward(lifecycle, (id, peer), arrival, payload, context)
            }
        };
        if let Err(reason) = result {
            self.end_if_abandoned(lifecycle, id, context);
            refuse(lifecycle, arrival, reason, context);
        }
    }

    /// Ends an instance that has not started, and has no packet left to start on.
    fn end_if_abandoned(
        &self,
        lifecycle: &mut Lifecycle,
        id: InstanceId,
        context: &mut WorkerContext,
    ) {
        let instance = &lifecycle.instances[id];
        if !instance.has_started() && !self.backlogs.has_packet_of(instance) {
            lifecycle.end(id, End::NeverStarted, context);
        }
    }
}

/// The data of a call to a `per-key` chain. No client can make such a payload.
#[inline]
fn keyed_call(payload: &Payload) -> Option<KeyedCall> {
    let is_call = matches!(payload.connection, Some(Incoming::Call(_)));
    if is_call { bytemuck::try_pod_read_unaligned(payload.data).ok() } else { None }
}

/// The flow that an arrival belongs to, if it has one. The search is quicker if `guess` is right.
#[inline]
fn find_flow(
    lifecycle: &mut Lifecycle,
    arrival: &Arrival,
    guess: FlowId,
    context: &mut WorkerContext,
) -> Option<FlowId> {
    if arrival.role == Arrival::ACCEPTED {
        return None;
    }
    let flow = lifecycle.flows.table.find_with_hint(&arrival.key, guess)?;
    let id = lifecycle.flows.table[flow].instance;
    let instance = &mut lifecycle.instances[id];
    if instance.client == arrival.client {
        return Some(flow);
    }
    // The lookup now gives these addresses and ports to another client, so the old flow ends.
    lifecycle.flows.close(&mut instance.flows, flow, Close::Abort, context);
    lifecycle.enqueue(id, context);
    None
}

#[inline]
fn check_limits(
    lifecycle: &Lifecycle,
    arrival: &Arrival,
    payload: &Payload,
    has_flow: bool,
    context: &mut WorkerContext,
) -> Result<(), Dropped> {
    gate::check_load(lifecycle, arrival, has_flow, context.now_ns)?;
    if let Some(connection) = &payload.connection {
        socket_limits::check_connection(
            &lifecycle.scope.chain.tenant,
            connection.descriptor(),
            context,
        )?;
    }
    Ok(())
}

/// Counts a dropped arrival. A TCP packet is also answered with a TCP reset, unless a retry may
/// succeed.
fn refuse(lifecycle: &Lifecycle, arrival: &Arrival, reason: Dropped, context: &mut WorkerContext) {
    lifecycle.scope.counters().count_drop(reason);
    if !admission::is_transient(reason, arrival) {
        context.network.replies.reject(arrival);
    }
}
