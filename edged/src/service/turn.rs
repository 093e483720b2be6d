//! An instance's turn on the processor, its timers, and its end.

use super::outlet::Outlet;
use super::{Agenda, Service};
use crate::counters::Count;
use crate::instance::{NEVER, Pipeline, Progress};
use crate::log::{Event, Note};
use pool::Fault;
use std::time::Duration;
use switch::{Dropped, Gateway};

/// How often a microVM that has not answered is held to its `cpu_limit`.
const PENDING_CHECK_NS: u64 = 20_000_000;

impl Service {
    /// Runs an instance that was just taken from a run queue.
    pub fn run(
        &mut self,
        id: u32,
        gateway: &mut dyn Gateway,
        agenda: &mut Agenda,
        scratch: &mut [u8],
    ) {
        // A microVM that is slower than the idle timeout still has a reply to send on its flow.
        let pipeline = self.instances[id as usize].pipeline.as_ref();
        if pipeline.is_none_or(|pipeline| pipeline.pending_fds().next().is_none()) {
            self.retire_due(id, agenda);
        }
        self.update_settings(id);
        let (progress, finished) = self.advance(id, gateway, agenda, scratch);
        self.instances[id as usize].queued = false;
        if finished {
            self.detach(id);
        }
        let instance = &mut self.instances[id as usize];
        if std::mem::take(&mut instance.starved) {
            let streams =
                self.flows.connections(&instance.flows).filter_map(|flow| self.flows[flow].stream);
            streams.for_each(|stream| agenda.streams.stir(stream));
        }
        match progress {
            Progress::Crashed(group, fault) => self.crash(id, group, fault, agenda, scratch),
            Progress::Idle if self.is_over(id) => {
                self.salvage(id, false, scratch);
                self.end(id, Count::Exited, agenda);
            }
            Progress::Idle if self.flow_end_ns(id) == 0 || self.instances[id as usize].outdated => {
                self.enqueue(id, agenda)
            }
            Progress::Idle => self.arm(id, agenda),
            _ if agenda.now_ns >= self.hard_end_ns(id) => self.end(id, Count::Expired, agenda),
            Progress::Pending => {
                let (handle, pipeline) = (self.handle(id), &self.instances[id as usize].pipeline);
                pipeline
                    .iter()
                    .flat_map(Pipeline::pending_fds)
                    .for_each(|fd| agenda.watch(fd, handle));
                agenda.set_timer(handle, agenda.now_ns + PENDING_CHECK_NS);
            }
            Progress::Busy { preempted: true } => {
                self.counters().add(Count::Preemptions, 1);
                self.instances[id as usize].queued = true;
                agenda.preempted.push_back(self.handle(id));
            }
            Progress::Busy { .. } => self.enqueue(id, agenda),
            Progress::Unjammed => {
                self.counters().drop(Dropped::RingFull);
                self.enqueue(id, agenda);
            }
        }
    }

    fn is_over(&self, id: u32) -> bool {
        let instance = &self.instances[id as usize];
        let is_drained =
            |pipeline: &Pipeline| instance.flows.connections == 0 && pipeline.wake_ns() > 0;
        instance.closing
            && instance
                .pipeline
                .as_ref()
                .is_none_or(|pipeline| pipeline.has_exited() || is_drained(pipeline))
    }

    /// Also returns whether the instance has asked to end.
    fn advance(
        &mut self,
        id: u32,
        gateway: &mut dyn Gateway,
        agenda: &mut Agenda,
        scratch: &mut [u8],
    ) -> (Progress, bool) {
        let (handle, chain) = (self.handle(id), &*self.chain);
        let instance = &mut self.instances[id as usize];
        let Some(pipeline) = &mut instance.pipeline else { return (Progress::Idle, true) };
        let counters = &chain.counters[self.worker];
        pipeline.fire_timers(agenda.now_ns);
        let mut outlet = Outlet {
            chain,
            counters,
            handle,
            client: instance.address,
            table: &mut self.flows,
            flows: &mut instance.flows,
            line_limit: &mut self.line_limit,
            tally_limit: &mut self.tally_limit,
            watched: agenda.tap.point().group_in(self.index),
            gateway,
            agenda,
            scratch,
            is_done: false,
        };
        let cpu_limit = Duration::from_nanos(chain.manifest.cpu_limit_ns);
        let progress = pipeline.advance(cpu_limit, &mut outlet);
        outlet.gateway.end_turn(&mut |reason| counters.drop(reason));
        (progress, outlet.is_done || pipeline.has_exited())
    }

    fn crash(
        &mut self,
        id: u32,
        group: usize,
        fault: Fault,
        agenda: &mut Agenda,
        scratch: &mut [u8],
    ) {
        self.salvage(id, group == 0, scratch);
        let instance = &mut self.instances[id as usize];
        let client = instance.address;
        if let Some(mut pipeline) = instance.pipeline.take() {
            self.waiting += 1;
            let logged = self.crash_limit.allow(agenda.now_ns) && {
                let event = Event::Crash(pipeline.sandboxes[group].autopsy(fault));
                agenda.notes.push(Note { chain: self.index, group, client, event })
            };
            if !logged {
                self.counters().drop(Dropped::LogLimit);
            }
            self.pool.destroy(pipeline.sandboxes);
        }
        self.end(id, Count::Crashed, agenda);
    }

    fn end(&mut self, id: u32, how: Count, agenda: &mut Agenda) {
        self.counters().add(how, 1);
        self.remove(id, agenda);
    }

    fn idle_end_ns(&self, id: u32) -> u64 {
        let (instance, manifest) = (&self.instances[id as usize], &self.chain.manifest);
        let is_connected = instance.flows.connections > 0;
        let timeout = manifest
            .idle_timeout_ns
            .map(|idle| if is_connected { manifest.connection_timeout_ns } else { idle });
        timeout.map_or(NEVER, |timeout| instance.last_seen_ns + timeout)
    }

    /// An instance that is at work may outlast its idle timeout, but only by enough to finish.
    fn hard_end_ns(&self, id: u32) -> u64 {
        const ALLOWANCE_FOR_SHARING_THE_CORE: u64 = 16;
        let grace = self.chain.manifest.cpu_limit_ns * self.chain.templates.len() as u64;
        self.idle_end_ns(id).saturating_add(grace * ALLOWANCE_FOR_SHARING_THE_CORE)
    }

    fn arm(&mut self, id: u32, agenda: &mut Agenda) {
        let instance = &self.instances[id as usize];
        let flow_end = self.flow_end_ns(id);
        let wake = instance.pipeline.as_ref().map_or(NEVER, |pipeline| pipeline.wake_ns());
        agenda.set_timer(self.handle(id), self.idle_end_ns(id).min(flow_end).min(wake));
    }

    /// A microVM has something to say. The event may have outlived its instance.
    pub fn nudge(&mut self, id: u32, agenda: &mut Agenda) {
        if self.instances.get(id as usize).is_some_and(|instance| instance.pipeline.is_some()) {
            self.enqueue(id, agenda);
        }
    }

    /// Acts on an instance's timer. One that is in a run queue sets it anew when it comes to rest.
    pub fn wake(&mut self, id: u32, agenda: &mut Agenda) {
        if self.instances[id as usize].queued {
            return;
        }
        let pipeline = self.instances[id as usize].pipeline.as_ref();
        if pipeline.is_some_and(|pipeline| pipeline.pending_fds().next().is_some()) {
            return self.enqueue(id, agenda);
        }
        if agenda.now_ns >= self.idle_end_ns(id) {
            return self.end(id, Count::Expired, agenda);
        }
        self.enqueue(id, agenda);
    }
}
