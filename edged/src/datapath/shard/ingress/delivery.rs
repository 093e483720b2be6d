//! Copies a packet into the inbox of an instance that has sandboxes, or hands the instance a
//! client's connection or a call.

use super::gate::SynGate;
use super::{Destination, keyed_call};
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::cause::{Cause, Input};
use crate::datapath::shard::lifecycle::{Lifecycle, Readiness};
use crate::datapath::shard::run_queue::Reason;
use mma::Full;
use mma::abi::{self, Header};
use pool::pipeline::Pipeline;
use switch::lookup::{Hint, PrefetchAddresses};
use switch::stream::{Charge, Owner};
use switch::wire::cookie;
use switch::{Arrival, Dropped, Incoming, Payload, Speaker};

const CACHE_LINE: usize = 64;

/// Asks the processor for the memory that a delivery on this flow will touch.
///
/// Among many instances none of that memory is in the cache, and each piece holds the pointer to
/// the next. Fetching it all at once overlaps the misses. A stale address does no harm.
#[inline]
pub fn prefetch(hint: &Hint) {
    let fetch = |address: usize, lines: usize| {
        for line in 0..lines {
            pool::prefetch(address + line * CACHE_LINE);
        }
    };
    // `first_slot` is the start of the inbox's ring. Each number is a count of cache lines.
    let PrefetchAddresses { first_slot, inbox, group, instance, flow } = hint.addresses;
    fetch(first_slot, 2);
    fetch(inbox, 2);
    fetch(group, 1);
    fetch(instance, 3);
    fetch(flow, 4);
}

/// Records the addresses for `prefetch`, if the hint is empty or the flow or its sandboxes have
/// changed.
#[inline]
pub fn refresh_hint(
    hint: &mut Hint,
    lifecycle: &mut Lifecycle,
    destination: &Destination,
    direction: u8,
) {
    let Destination { flow: Some(flow), readiness: Readiness::Ready, .. } = *destination else {
        return;
    };
    if destination.had_sandboxes && flow == hint.flow && hint.addresses.first_slot != 0 {
        return;
    }
    let instance = &mut lifecycle.instances[destination.instance];
    let Some(pipeline) = instance.location.sandboxes_mut() else { return };
    let group = pipeline.prefetch_addresses(pipeline.entry_group(direction));
    let addresses = PrefetchAddresses {
        first_slot: group.first_slot,
        inbox: group.inbox,
        group: group.entry,
        instance: (&raw const *instance).addr(),
        flow: (&raw const lifecycle.flows.table[flow]).addr(),
    };
    *hint = Hint { flow, addresses };
}

/// Gives an arrival to its instance, and schedules the instance. It is scheduled even if the
/// arrival is dropped: it may have just been given sandboxes, or have a full inbox to work through.
#[inline]
pub fn deliver(
    lifecycle: &mut Lifecycle,
    syn_gate: &SynGate,
    destination: &Destination,
    arrival: &Arrival,
    payload: &mut Payload,
    context: &mut WorkerContext,
) -> Result<(), Dropped> {
    let is_call = matches!(payload.connection, Some(Incoming::Call(_)));
    let result = put_on_flow(lifecycle, syn_gate, destination, arrival, payload, context);
    // A call keeps the place of its caller's client.
    let reason = match lifecycle.instances[destination.instance].causes.current.asked_ns {
        asked_ns if is_call => Reason::Answered { asked_ns },
        _ => Reason::Woken,
    };
    lifecycle.run_queue.enqueue(&mut lifecycle.instances, destination.instance, reason, context);
    result
}

#[inline]
fn put_on_flow(
    lifecycle: &mut Lifecycle,
    syn_gate: &SynGate,
    destination: &Destination,
    arrival: &Arrival,
    payload: &mut Payload,
    context: &mut WorkerContext,
) -> Result<(), Dropped> {
    let Lifecycle { scope, instances, keys, flows, pending_calls, .. } = lifecycle;
    let is_new_flow = destination.flow.is_none();
    let flow = match destination.flow {
        Some(flow) => flow,
        None => flows.open(instances, destination.instance, arrival, context)?,
    };
    if arrival.key.is_tcp() {
        if is_new_flow {
            flows.table[flow].is_half_open = arrival.role == Arrival::OPENS;
            flows.table[flow].activity.note_data(Speaker::Nobody, context.now_ns);
        } else {
            syn_gate.follow_handshake(&mut flows.table[flow], arrival);
        }
        if payload.connection.is_none() {
            flows.table[flow].activity.note_packet(payload.data, context.now_ns);
        }
    }

    let instance = &mut instances[destination.instance];
    // A TCP reset or an ICMP error does not keep a flow alive: it may not even come from the
    // client.
    if arrival.role != Arrival::REPORTS_ERROR {
        instance.last_seen_ns = context.now_ns;
        flows.table.touch(&mut instance.flows, flow, arrival.route, context.now_ns);
    }

    let mut is_new_session = false;
    if let Some(call) = keyed_call(payload) {
        keys.note_use(destination.instance, &call.key_use, pending_calls.store());
        is_new_session = call.is_new_session != 0;
    }
    if let Some(connection) = payload.connection.take() {
        let owner = Owner { slot: scope.slot, flow };
        let charge = Charge::new(scope.chain.tenant.clone());
        let streams = &mut context.network.streams;
        flows.table[flow].stream = Some(match connection {
            Incoming::Socket(socket) => streams.adopt(socket, owner, charge),
            Incoming::Call(end) => {
                instance.causes.add(Input::Request, Cause::from_label(end.label()));
                streams.adopt_pipe(end, scope.worker, owner, None, charge)
            }
        });
    } else {
        let pipeline = instance.location.sandboxes_mut().ok_or(Dropped::InstanceEnded)?;
        let conn = flows.table[flow].conn;
        let end = push_packet(pipeline, conn, is_new_flow, arrival, payload.data)?;
        let has_deadline = scope.deadline_ns().is_some();
        let arrival_times = &mut context.scheduling.arrival_times;
        arrival_times.add(&mut instance.unfinished, has_deadline, arrival.time_ns, end);
    }

    let has_proved_address = matches!(arrival.role, Arrival::ACCEPTED | Arrival::RETURNS_COOKIE);
    // A session is not established until its cookie has come back.
    instance.is_established |= (has_proved_address && !is_new_session) || instance.delivered > 0;
    instance.delivered = instance.delivered.saturating_add(1);
    Ok(())
}

/// Copies a packet into the inbox at the end of the chain that it enters by. Returns the position
/// after the last message in the first group's inbox. The packet counts as finished once the
/// instance has worked up to that position.
#[inline]
fn push_packet(
    pipeline: &mut Pipeline,
    conn: u32,
    is_new_flow: bool,
    arrival: &Arrival,
    packet: &[u8],
) -> Result<u32, Dropped> {
    let header = Header { direction: arrival.direction, ..Header::new(abi::EVENT_DATA, conn) };
    let group = pipeline.entry_group(arrival.direction);
    let inbox = pipeline.inbox(group);
    if is_new_flow && arrival.role == Arrival::RETURNS_COOKIE {
        // The host answered this connection's SYN with a cookie, so the guest never saw it. The
        // host rebuilds the SYN, and `more: 1` tells the guest that it has been answered.
        let syn = cookie::rebuild_syn(&arrival.key, packet).ok_or(Dropped::Malformed)?;
        inbox.push(Header { more: 1, ..header }, &[&syn]).map_err(|Full| Dropped::RingFull)?;
    }
    inbox.push(header, &[packet]).map_err(|Full| Dropped::RingFull)?;
    Ok(if group == 0 { inbox.pushed() } else { pipeline.inbox(0).pushed() })
}
