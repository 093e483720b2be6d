//! Moves what a socket has received, from a client or a backend, into its instance's inbox.

use super::backends;
use super::flows::{Close, FlowId, GuestAddress};
use super::lifecycle::Lifecycle;
use super::log::{Origin, ShardLog};
use super::run_queue::Reason;
use super::timers;
use crate::datapath::context::{STREAM_BYTES_PER_MESSAGE, WorkerContext};
use crate::datapath::instances::Instance;
use crate::datapath::instances::admission::Effort;
use crate::datapath::instances::cause::{Cause, Input};
use crate::datapath::instances::parking::LONG_IDLE_NS;
use crate::telemetry::counters::Count;
use crate::telemetry::log_queue::Event;
use mma::abi;
use mma::pipe::End;
use nix::errno::Errno;
use switch::stream::Fed;
use switch::{Dropped, Flow, Speaker};

/// A client that hangs up after a long silence may send this many bytes first, as TLS's
/// `close_notify` does, and still count as only closing.
const MAX_FAREWELL_BYTES: usize = 32;

/// Passes on whatever the socket `stream`, which belongs to `flow`, has for its instance.
pub fn feed(
    lifecycle: &mut Lifecycle,
    log: &ShardLog,
    stream: u32,
    flow: FlowId,
    context: &mut WorkerContext,
    scratch: &mut [u8],
) {
    lifecycle.cpu.count_gateway_messages(1);
    let id = lifecycle.flows.table[flow].instance;
    if lifecycle.must_rest(id) {
        let streams = &mut context.network.streams;
        let is_backends = streams.backend(stream).is_some() && streams.pipe(stream).is_none();
        if !is_backends || !lifecycle.awaits_backend(id, streams, context.now_ns) {
            return streams.put_off(stream);
        }
    }
    if close_idle_call(lifecycle, stream, flow, context) {
        return;
    }
    let instance = &mut lifecycle.instances[id];
    let was_parked = instance.location.parked().is_some();
    if was_parked && is_only_closing(instance, stream, context) {
        instance.has_stalled_stream = true;
        return lifecycle.defer(id, context);
    }

    lifecycle.request_sandboxes(id, Effort::ParkAnother, context);
    let Lifecycle { scope, instances, flows, cpu, .. } = lifecycle;
    let instance = &mut instances[id];
    let Some(pipeline) = instance.location.sandboxes_mut() else {
        instance.has_stalled_stream = true;
        return lifecycle.enqueue(id, context);
    };

    let GuestAddress { group, header } = GuestAddress::of(&flows.table[flow], abi::EVENT_DATA);
    let inbox = pipeline.inbox(group);
    let fed = context.network.streams.feed(stream, inbox, header, scratch);
    let has_work = was_parked || !inbox.is_empty() || !matches!(fed, Fed::Open { .. });
    let counters = scope.counters();
    let mut asked_ns = None;
    let backend = context.network.streams.backend(stream);
    if let Some(backend) = backend {
        backends::report_health(scope, log, backend, context);
    }
    match fed {
        Fed::Open { moved, inbox_is_full } => {
            let messages = (moved / STREAM_BYTES_PER_MESSAGE) as u64;
            cpu.count_gateway_messages(messages);
            context.round.gateway_messages += messages;
            instance.has_stalled_stream |= inbox_is_full;
            instance.last_seen_ns = context.now_ns;
            let route = flows.table[flow].route;
            flows.table.touch(&mut instance.flows, flow, route, context.now_ns);
            if moved > 0 {
                flows.table[flow].activity.note_data(Speaker::Peer, context.now_ns);
            }
            let of_call =
                context.network.streams.pipe(stream).map(|it| Cause::from_label(it.label()));
            if moved > 0 && header.is_backend() {
                asked_ns = instance.asked_ns.take();
                // A call's answer takes the caller back to where it was when it made the call. What
                // a long-lived call brings later is not for that request's deadline.
                if let Some(call) = of_call {
                    let is_stale = asked_ns.is_none() && call.due_ns < context.now_ns;
                    let times = if is_stale { Cause::NONE } else { call };
                    let depth = call.depth.saturating_sub(1);
                    instance.causes.add(Input::Answer, Cause { depth, ..times });
                }
            } else if moved > 0 {
                asked_ns = of_call.map(|call| call.asked_ns);
                let cause = of_call.unwrap_or(Cause { asked_ns: context.now_ns, ..Cause::NONE });
                instance.causes.add(Input::Request, cause);
                instance.asked_ns = Some(cause.asked_ns);
                let has_deadline = scope.deadline_ns().is_some();
                let end = pipeline.inbox(0).pushed();
                let arrival_times = &mut context.scheduling.arrival_times;
                arrival_times.add(&mut instance.unfinished, has_deadline, context.now_ns, end);
                counters.add(Count::MessagesIn, 1);
                counters.add(Count::BytesIn, moved);
            }
        }
        Fed::Finished => flows.close(&mut instance.flows, flow, Close::Orderly, context),
        Fed::Failed { error, connecting } => {
            if connecting || error == Errno::EPROTOTYPE {
                counters.count_drop(Dropped::BackendFailed);
                flows.table[flow].timed_out = error == Errno::ETIMEDOUT;
                let backend = backend.and_then(|failed| backends::index_of(scope, failed));
                let origin = Origin { group, client: instance.address };
                let _ = log.line(origin, Event::NotConnected { backend, error }, context);
            } else if error == Errno::ENOBUFS {
                counters.count_drop(Dropped::Memory);
            }
            flows.close(&mut instance.flows, flow, Close::Abort, context);
        }
    }
    if has_work {
        let reason = asked_ns.map_or(Reason::Woken, |asked_ns| Reason::Answered { asked_ns });
        lifecycle.run_queue.enqueue(&mut lifecycle.instances, id, reason, context);
    }
}

/// If a key's caller has closed this call as idle, frees it without waking the instance, which is told
/// in its next turn. Most requests for a seldom used key would otherwise cost two more turns. Returns
/// whether it did so.
fn close_idle_call(
    lifecycle: &mut Lifecycle,
    stream: u32,
    flow: FlowId,
    context: &mut WorkerContext,
) -> bool {
    if !context.network.streams.pipe(stream).is_some_and(End::has_peer_left_idle) {
        return false;
    }
    let Lifecycle { scope, instances, flows, .. } = lifecycle;
    let Flow { instance: id, conn, .. } = flows.table[flow];
    let instance = &mut instances[id];
    if !scope.chain.manifest.is_keyed() || instance.is_closing() || instance.untold_close.is_some()
    {
        return false;
    }
    instance.untold_close = Some(conn);
    flows.close(&mut instance.flows, flow, Close::Orderly, context);
    flows.free(&mut instance.flows, flow);
    instances.copied.remove(id);
    // Without a connection, the instance expires sooner.
    let due_ns = instances[id].timer_ns.min(lifecycle.idle_expiry_ns(id));
    timers::set(lifecycle, id, due_ns, context);
    true
}

/// Whether all that a socket has for a parked instance is the peer's close. No client waits for an
/// answer to that, so it can be put off.
fn is_only_closing(instance: &Instance, stream: u32, context: &WorkerContext) -> bool {
    let streams = &context.network.streams;
    let was_silent = context.now_ns >= instance.last_seen_ns + LONG_IDLE_NS;
    let is_client = streams.backend(stream).is_none();
    let allowed_bytes = if was_silent && is_client { MAX_FAREWELL_BYTES } else { 0 };
    streams.has_hung_up(stream) && streams.unread(stream) <= allowed_bytes
}
