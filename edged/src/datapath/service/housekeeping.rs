//! Wakes parked instances for what no client is waiting for: a connection's close, or a timer.
//!
//! Thousands of those can come at once. They are woken a few in each round, in sandboxes that exist
//! already, so that they neither delay live clients nor make the warm pool grow.

use super::backlog::Queue;
use super::parking::{AT_LEISURE, Rest, STALE};
use super::supply::STARTS_IN_ROUND;
use super::{Service, WorkerContext};
use pool::pipeline::Pipeline;
use switch::wire::ip::Ip;
use switch::{Arrival, Dropped};

/// Wakings in a round in which no live client is waiting.
const WAKINGS_IN_QUIET_ROUND: usize = 2;
/// However busy the worker is, one instance is woken this often.
const WAKING_INTERVAL_NS: u64 = 1_000_000;
/// Spares that housekeeping may use without the pool making up for them.
const BORROWED_SPARES: usize = 8;

#[derive(Default)]
pub(super) struct Housekeeping {
    /// Instances started since the last round. Each earns one waking, so that closes keep pace with
    /// new connections.
    pub starts: usize,
    next_waking_ns: u64,
    /// The closing queue and the deferred instances take turns.
    is_turn_of_deferred: bool,
}

/// Whether a packet ends a TCP connection of this host's, and brings no data.
pub(super) fn is_closing_packet(arrival: &Arrival, packet: &[u8]) -> bool {
    const FIN_OR_RST: u8 = 0b101;
    let is_bare_close = |segment: &[u8]| matches!(segment.get(12..14), Some(&[offset, flags]) if flags & FIN_OR_RST != 0 && usize::from(offset >> 4) * 4 == segment.len());
    arrival.key.is_tcp() && Ip::parse(packet).is_ok_and(|(ip, _)| is_bare_close(ip.payload))
}

impl Service {
    pub(super) fn has_housekeeping(&self) -> bool {
        self.resting.count(Rest::Deferred) > 0 || !self.backlogs[Queue::Closing].is_empty()
    }

    /// Whether all that a stream has for a parked instance is its end. After a silence, that includes
    /// a client's last few bytes, such as TLS's `close_notify`.
    pub(super) fn is_closing_stream(&self, id: u32, stream: u32, context: &WorkerContext) -> bool {
        const LAST_BYTES: usize = 32;
        let streams = &context.streams;
        let was_silent = context.now_ns >= self.instances[id as usize].last_seen_ns + AT_LEISURE[1];
        let allowed = if was_silent && streams.backend(stream).is_none() { LAST_BYTES } else { 0 };
        streams.has_hung_up(stream) && streams.unread(stream) <= allowed
    }

    /// Leaves a parked instance to `keep_house`, unless it has other work already.
    pub(super) fn defer(&mut self, id: u32, context: &mut WorkerContext) {
        let instance = &self.instances[id as usize];
        if !instance.queued && instance.rest != Some(Rest::Deferred) {
            self.set_rest(id, Some(Rest::Deferred));
        }
        context.set_timer(self.handle(id), self.idle_end_ns(id));
    }

    /// The spares that the pool is to keep.
    pub(super) fn spares_wanted(&self) -> usize {
        if self.has_housekeeping() {
            self.warm_now().saturating_sub(BORROWED_SPARES).max(1)
        } else {
            self.warm_now()
        }
    }

    /// Does this round's part.
    pub(super) fn keep_house(&mut self, context: &mut WorkerContext, scratch: &mut [u8]) {
        let earned = std::mem::take(&mut self.housekeeping.starts).min(2 * STARTS_IN_ROUND);
        if !self.has_housekeeping() {
            return;
        }
        let free = if self.is_waiting() || context.has_unread_events {
            usize::from(context.now_ns >= self.housekeeping.next_waking_ns)
        } else {
            WAKINGS_IN_QUIET_ROUND
        };
        for _ in 0..earned + free {
            self.housekeeping.next_waking_ns = context.now_ns + WAKING_INTERVAL_NS;
            self.housekeeping.is_turn_of_deferred ^= true;
            let has_woken = (self.housekeeping.is_turn_of_deferred && self.wake_deferred(context))
                || self.deliver_close(context, scratch)
                || self.wake_deferred(context);
            if !has_woken {
                break;
            }
        }
    }

    /// A spare above those that the pool is to keep, or else an idle instance's sandboxes, or else any spare.
    fn borrow_sandboxes(&mut self, context: &mut WorkerContext) -> Option<Pipeline> {
        if self.pool.spare() <= self.spares_wanted() {
            self.park_one(STALE, context);
        }
        self.pool.take()
    }

    /// Returns false if there is no such instance, or no sandbox for it.
    fn wake_deferred(&mut self, context: &mut WorkerContext) -> bool {
        let Some(id) = self.resting.first(Rest::Deferred) else { return false };
        let Some(pipeline) = self.borrow_sandboxes(context) else { return false };
        self.move_in(id, pipeline, context);
        self.stir_starved_streams(id, context);
        self.enqueue(id, context);
        true
    }

    /// Delivers the oldest packet of the closing queue. Returns false if there is none, or no sandbox.
    fn deliver_close(&mut self, context: &mut WorkerContext, scratch: &mut [u8]) -> bool {
        let Some(arrival) = self.backlogs[Queue::Closing].peek() else { return false };
        let flow = self.find_flow(&arrival, 0, context);
        let found = self.find_or_admit(&arrival, flow, context);
        if let Ok(id) = found
            && self.instances[id as usize].pipeline.is_none()
        {
            let Some(pipeline) = self.borrow_sandboxes(context) else { return false };
            let was_wanting = self.instances[id as usize].rest == Some(Rest::Wanting);
            self.move_in(id, pipeline, context);
            if was_wanting {
                self.schedule(id, context.now_ns, false, context);
            }
        }
        let Some((_, mut payload)) = self.backlogs[Queue::Closing].pop(scratch) else {
            return false;
        };
        let delivered: Result<(), Dropped> =
            found.and_then(|id| self.deliver(id, flow, &arrival, &mut payload, context));
        delivered.unwrap_or_else(|reason| self.refuse(&arrival, reason, context));
        true
    }
}
