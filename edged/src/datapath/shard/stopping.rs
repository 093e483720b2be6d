//! A shard's part in a host's orderly stop: it finds out whether any request is in flight, closes
//! idle connections so that no further request comes on them, and at last gives notice.
//!
//! The `http` stage tells the host when each request begins and ends. For any other protocol the
//! host goes by who sent data last, and by whether the instance could send more by itself.
//! docs/stopping.md has the rules as a table.

use super::flows::{Close, FlowId};
use super::lifecycle::Lifecycle;
use crate::datapath::context::{Stop, StopPhase, WorkerContext};
use crate::datapath::instances::{Instance, InstanceId, Notice, State, Transit};
use pool::pipeline::NEVER;
use switch::{Flow, Speaker};

/// An exchange that may not be over counts as over once it has been silent for this long.
const QUIET_NS: u64 = 2_000_000_000;

fn is_recent(flow: &Flow, now_ns: u64) -> bool {
    now_ns < flow.activity.last_data_ns + QUIET_NS
}

fn is_call(flow: &Flow, context: &WorkerContext) -> bool {
    flow.stream.is_some_and(|stream| context.network.streams.pipe(stream).is_some())
}

fn is_at_work(instance: &Instance) -> bool {
    let state = instance.state();
    state.has_turn_coming()
        || matches!(state, State::Waiting | State::AwaitingMicroVm | State::AwaitingAccessLog)
}

impl Lifecycle {
    /// Takes one instance a step toward the stop. Returns whether the instance holds the stop up.
    pub(super) fn approach_stop(
        &mut self,
        id: InstanceId,
        stop: Stop,
        context: &mut WorkerContext,
    ) -> bool {
        let instance = &self.instances[id];
        match instance.transit {
            Transit::Here => {}
            // Its clients are another host's now, and a reset from here would cut them off.
            Transit::Moved(_) => return false,
            _ => return stop.phase == StopPhase::Finishing,
        }
        let is_in_flight = if is_at_work(instance) {
            // Datagrams may never cease, so only those from before the stop are waited for.
            let is_late = instance.unfinished.since_ns().is_some_and(|ns| ns > stop.since_ns);
            instance.flows.connections > 0 || !is_late
        } else {
            self.close_idle_connections(id, stop, context)
        };
        if stop.phase == StopPhase::Finishing {
            return is_in_flight;
        }
        let instance = &mut self.instances[id];
        let notice = instance.notice;
        if notice == Notice::Wanted && !instance.is_dismissed {
            instance.is_dismissed = true;
            self.flows.disown_client(&mut self.instances, id);
            super::timers::fire(self, id, context);
        }
        notice != Notice::NotWanted
    }

    /// Closes the idle connections from clients, of an instance that is not at work. The instance
    /// hears of that in its next turn, if it has one. Returns whether anything is still in flight.
    pub(super) fn close_idle_connections(
        &mut self,
        id: InstanceId,
        stop: Stop,
        context: &mut WorkerContext,
    ) -> bool {
        if self.scope.chain.manifest.is_middlebox() {
            return false; // its traffic passes until the end
        }
        if self.instances[id].pending_calls > 0 {
            return true;
        }
        let may_speak = self.may_speak_unasked(&self.instances[id]);
        let mut is_any_in_flight = false;
        let mut next = self.flows.table.connections(&self.instances[id].flows).next();
        while let Some(flow) = next {
            next = self.flows.table.newer_than(flow); // closing moves the flow in its list
            if self.is_in_flight(flow, may_speak, context) {
                is_any_in_flight = true;
            } else if let Some(how) = self.how_to_close(flow, stop, context) {
                self.flows.close(&mut self.instances[id].flows, flow, how, context);
            }
        }
        is_any_in_flight
    }

    /// Whether the instance could send something without a client's input. The host does not know
    /// the timers of a program in a microVM.
    fn may_speak_unasked(&self, instance: &Instance) -> bool {
        let chain = &self.scope.chain;
        let is_program = chain.manifest.groups.last().is_some_and(|last| last.program.is_some());
        let wake_ns = match instance.location.parked() {
            Some(parked) => parked.wake_ns,
            None => instance.location.sandboxes().map_or(NEVER, |pipeline| pipeline.wake_ns()),
        };
        wake_ns != NEVER
            || instance.flows.backends > 0
            || (is_program && chain.isolation.is_micro_vm())
    }

    fn is_in_flight(&self, id: FlowId, may_speak: bool, context: &WorkerContext) -> bool {
        let (flow, manifest) = (&self.flows.table[id], &self.scope.chain.manifest);
        if flow.closed {
            return false;
        }
        let activity = &flow.activity;
        let is_recent = is_recent(flow, context.now_ns);
        let is_unfinished = if flow.leads_to_backend() {
            // What `route` sends is for a client's request, which counts by itself. And an idle
            // link of HTTP/2 often ends with an acknowledgement from the guest.
            let has_route = || manifest.stages().any(|stage| stage.is_built_in("route"));
            activity.last_speaker == Speaker::Guest && (is_recent || !has_route())
        } else if manifest.reports_responses() {
            let may_be_asking = activity.last_speaker == Speaker::Peer || !activity.has_had_request;
            activity.open_requests > 0 || (may_be_asking && is_recent)
        } else {
            match activity.last_speaker {
                Speaker::Nobody => is_recent,
                Speaker::Peer => is_recent || may_speak,
                // The answer may have further parts. A caller knows that better than its callee.
                Speaker::Guest => is_recent && may_speak && !is_call(flow, context),
            }
        };
        let streams = &context.network.streams;
        is_unfinished
            || match flow.stream {
                Some(stream) => streams.is_backed_up(stream) || streams.unread(stream) > 0,
                None => flow.sequence.is_some_and(|sent| activity.is_backed_up(sent)),
            }
    }

    /// How to close a connection on which nothing is in flight, or `None` to leave it open.
    fn how_to_close(&self, id: FlowId, stop: Stop, context: &WorkerContext) -> Option<Close> {
        let flow = &self.flows.table[id];
        let is_last_phase = stop.phase == StopPhase::GivingNotice;
        if flow.leads_to_backend() {
            None
        } else if is_call(flow, context) {
            is_last_phase.then_some(Close::Orderly) // until then, a request in flight may reuse it
        } else if flow.stream.is_some() {
            Some(Close::Orderly)
        } else {
            // The guest does the TCP, so the host can only reset. That could cost a client what it
            // has not read yet.
            (is_last_phase || !is_recent(flow, context.now_ns)).then_some(Close::Abort)
        }
    }
}
