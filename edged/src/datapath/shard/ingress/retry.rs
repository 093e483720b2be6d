//! Takes arrivals (packets and connections) out of the backlogs, where they wait for sandboxes: to
//! try them again once there are sandboxes, or to refuse those that have waited for too long.

use super::{Destination, Ingress, Source, find_flow, refuse};
use crate::datapath::context::{KeyedCall, Outgoing, WorkerContext};
use crate::datapath::instances::BacklogKind;
use crate::datapath::instances::admission::{self, Effort};
use crate::datapath::instances::pool_policy::STARTS_PER_ROUND;
use crate::datapath::shard::fence;
use crate::datapath::shard::lifecycle::{Lifecycle, Readiness};
use pool::pipeline::NEVER;
use strum::VariantArray;
use switch::{Arrival, Dropped, Incoming};

/// The most arrivals of one backlog that time out in one round.
const TIMEOUTS_PER_ROUND: usize = 64;
/// How long an arrival may wait depends on the load, so the oldest one is checked this often.
const TIMEOUT_CHECK_NS: u64 = 250_000_000;

impl Ingress {
    /// Delivers what waiting clients have sent, as far as there are sandboxes. The newcomers'
    /// backlog is served only once the backlog of started instances is empty.
    pub fn retry_backlogs(
        &mut self,
        lifecycle: &mut Lifecycle,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        self.retry(BacklogKind::Started, lifecycle, context, scratch);
        if self.backlogs[BacklogKind::Started].is_empty() {
            self.retry(BacklogKind::Newcomers, lifecycle, context, scratch);
        }
    }

    /// Goes through one backlog in order, until an arrival must go on waiting. If a rotation is due
    /// (see `Backlog::begin_rotation`), this goes on to the end instead, and queues again whatever
    /// must wait.
    fn retry(
        &mut self,
        kind: BacklogKind,
        lifecycle: &mut Lifecycle,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        let mut is_rotating = false;
        let mut sandbox_requests = 0;
        for _ in 0..self.backlogs[kind].len() {
            let Some(arrival) = self.backlogs[kind].peek() else { return };
            if has_timed_out(lifecycle, &arrival, kind, context.now_ns) {
                return; // `expire_backlogs` refuses it
            }
            let effort = if is_rotating {
                Effort::None
            } else if sandbox_requests < STARTS_PER_ROUND {
                Effort::ParkAnother
            } else {
                Effort::TakeSpare
            };
            let call = self.backlogs[kind].peek_keyed_call();
            if let Some(call) = call
                && !fence::admits(lifecycle, &arrival.client, context)
            {
                let connection = self.backlogs[kind].pop(scratch).and_then(|it| it.connection);
                fence::divert(lifecycle, &arrival, call, connection, context);
                if let Some(id) = lifecycle.instances.find(&arrival.client) {
                    self.end_if_abandoned(lifecycle, id, context);
                }
                continue;
            }
            if call.is_some()
                && lifecycle.standing.newest != lifecycle.scope.slot
                && lifecycle.instances.find(&arrival.client).is_none()
            {
                if !context.calls.has_room() {
                    return;
                }
                let arrival = Arrival { slot: lifecycle.standing.newest as u32, ..arrival };
                self.dispatch_again(kind, arrival, call, context, scratch);
                continue;
            }
            let source = Source::Backlog(effort);
            let routed = self.route_queued(lifecycle, &arrival, call.as_ref(), source, context);

            if let Ok(destination) = routed {
                if !destination.had_sandboxes {
                    sandbox_requests += 1;
                }
                if destination.readiness == Readiness::MustWait && !is_rotating {
                    is_rotating = self.backlogs[kind].begin_rotation(context.now_ns);
                    if !is_rotating {
                        self.backlogs
                            .claim_head(kind, &mut lifecycle.instances[destination.instance]);
                        return;
                    }
                }
            }

            let Some(mut payload) = self.backlogs[kind].pop(scratch) else { return };
            self.complete(lifecycle, routed, &arrival, &mut payload, context);
            if let Ok(Destination { instance, readiness: Readiness::Ready, .. }) = routed
                && !is_rotating
                && self.backlogs.has_packet_of(&lifecycle.instances[instance])
            {
                self.backlogs[kind].note_straggler();
            }
        }
    }

    /// Hands the keyed call at the head of a backlog back to the worker. Its key's instance has ended
    /// while it waited, and only the newest version may start another: that version may have one
    /// already, and a key's two instances would contend for its store.
    fn dispatch_again(
        &mut self,
        kind: BacklogKind,
        arrival: Arrival,
        keyed: Option<KeyedCall>,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) {
        let connection = self.backlogs[kind].pop(scratch).and_then(|payload| payload.connection);
        if let Some(Incoming::Call(end)) = connection {
            context.calls.outgoing.push_back(Outgoing { arrival, keyed, end, serial: [0; 2] });
        }
    }

    /// Delivers the oldest TCP close that is waiting for a parked instance. Returns false if there
    /// is none, or if its instance can get no sandboxes.
    pub fn deliver_close(
        &mut self,
        lifecycle: &mut Lifecycle,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) -> bool {
        let Some(arrival) = self.backlogs[BacklogKind::Closing].peek() else { return false };
        let routed = self.route_queued(lifecycle, &arrival, None, Source::ClosingBacklog, context);
        if let Ok(Destination { readiness: Readiness::MustWait, .. }) = routed {
            return false;
        }
        let Some(mut payload) = self.backlogs[BacklogKind::Closing].pop(scratch) else {
            return false;
        };
        self.complete(lifecycle, routed, &arrival, &mut payload, context);
        true
    }

    /// Routes an arrival from a backlog. Its flow may have opened or closed while it waited.
    fn route_queued(
        &self,
        lifecycle: &mut Lifecycle,
        arrival: &Arrival,
        call: Option<&KeyedCall>,
        source: Source,
        context: &mut WorkerContext,
    ) -> Result<Destination, Dropped> {
        let no_guess = 0;
        let flow = find_flow(lifecycle, arrival, no_guess, context);
        self.route(lifecycle, arrival, call, flow, source, context)
    }

    /// Refuses what has waited for too long. Returns when to call this again, or `NEVER`.
    pub fn expire_backlogs(
        &mut self,
        lifecycle: &mut Lifecycle,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) -> u64 {
        let mut due_ns = NEVER;
        for &kind in BacklogKind::VARIANTS {
            if !self.backlogs[kind].is_empty() {
                due_ns = due_ns.min(self.expire(kind, lifecycle, context, scratch));
            }
        }
        due_ns
    }

    fn expire(
        &mut self,
        kind: BacklogKind,
        lifecycle: &mut Lifecycle,
        context: &mut WorkerContext,
        scratch: &mut [u8],
    ) -> u64 {
        for _ in 0..TIMEOUTS_PER_ROUND {
            let Some(oldest) = self.backlogs[kind].peek() else { return NEVER };
            if !has_timed_out(lifecycle, &oldest, kind, context.now_ns) {
                return context.now_ns + TIMEOUT_CHECK_NS;
            }
            self.backlogs[kind].pop(scratch);
            refuse(lifecycle, &oldest, Dropped::BacklogTimeout, context);
            if let Some(id) = lifecycle.instances.find(&oldest.client) {
                self.end_if_abandoned(lifecycle, id, context);
            }
        }
        context.now_ns
    }
}

fn has_timed_out(lifecycle: &Lifecycle, arrival: &Arrival, kind: BacklogKind, now_ns: u64) -> bool {
    let is_overloaded = admission::is_overloaded(&lifecycle.instances, lifecycle.pool.is_failing());
    admission::has_waited_too_long(arrival, kind, is_overloaded, now_ns)
}
