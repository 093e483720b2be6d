//! An instance's turn on the processor, its timers, and its end.

use super::{Agenda, Service};
use crate::counters::Count;
use crate::instance::{NEVER, Pipeline, Progress};
use crate::log::{Event, Note};
use crate::manifest::Sharing;
use mma::abi::{self, Header};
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
        let (progress, finished) = self.advance(id, gateway, agenda, scratch);
        self.instances[id as usize].queued = false;
        if finished {
            self.detach(id);
        }
        match progress {
            Progress::Crashed(group, fault) => self.crash(id, group, fault, agenda, scratch),
            Progress::Idle if self.instances[id as usize].closing => {
                self.salvage(id, false, scratch);
                self.end(id, Count::Exited, agenda);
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

    /// Also returns whether the instance has asked to end.
    fn advance(
        &mut self,
        id: u32,
        gateway: &mut dyn Gateway,
        agenda: &Agenda,
        scratch: &mut [u8],
    ) -> (Progress, bool) {
        let (chain, instance) = (&*self.chain, &mut self.instances[id as usize]);
        let Some(pipeline) = &mut instance.pipeline else { return (Progress::Idle, true) };
        let counters = &chain.counters[self.worker];
        let mut closed_only_flow = false;
        pipeline.fire_timers(agenda.now_ns);
        let progress = pipeline.advance(
            Duration::from_nanos(chain.manifest.cpu_limit_ns),
            &mut |group, message| {
                let header = message.header;
                let own_flow = || {
                    self.flows.find_conn(id, header.conn).filter(|&flow| !self.flows[flow].closed)
                };
                let done = match (header.event, header.direction) {
                    (abi::EVENT_DATA, abi::REPLY) => {
                        own_flow().ok_or(Dropped::NoFlow).and_then(|flow| {
                            gateway.send(
                                &self.flows[flow].key,
                                &self.flows[flow].route,
                                message.read(scratch),
                            )?;
                            counters.add(Count::MessagesOut, 1);
                            counters.add(Count::BytesOut, header.len as usize);
                            Ok(())
                        })
                    }
                    (abi::EVENT_DATA, _) => Err(Dropped::ChainEnd),
                    (abi::EVENT_CLOSE, abi::REPLY) => {
                        if let Some(flow) = own_flow() {
                            self.flows.close(&mut instance.flows, flow);
                            closed_only_flow = chain.manifest.instance == Sharing::PerFlow;
                        }
                        Ok(())
                    }
                    (abi::EVENT_LOG, _) if self.line_limit.allow(agenda.now_ns) => {
                        let mut text = [0; abi::MAX_LOG];
                        let len = message.read(&mut text).len();
                        let client = (!chain.is_shared()).then(|| instance.client.client_address());
                        let note = Note {
                            chain: self.index,
                            group,
                            client,
                            event: Event::Line { stage: header.conn, len, text },
                        };
                        agenda.notes.push(note).then_some(()).ok_or(Dropped::LogLimit)
                    }
                    (abi::EVENT_LOG, _) => Err(Dropped::LogLimit),
                    _ => Ok(()),
                };
                if let Err(reason) = done {
                    counters.drop(reason);
                }
            },
        );
        (progress, closed_only_flow || pipeline.has_exited())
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
        let client = (!self.chain.is_shared()).then(|| instance.client.client_address());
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
        self.chain
            .manifest
            .idle_timeout_ns
            .map_or(NEVER, |idle| self.instances[id as usize].last_seen_ns + idle)
    }

    /// An instance that is at work may outlast its idle timeout, but only by enough to finish.
    fn hard_end_ns(&self, id: u32) -> u64 {
        const ALLOWANCE_FOR_SHARING_THE_CORE: u64 = 16;
        let grace = self.chain.manifest.cpu_limit_ns * self.chain.templates.len() as u64;
        self.idle_end_ns(id).saturating_add(grace * ALLOWANCE_FOR_SHARING_THE_CORE)
    }

    fn flow_end_ns(&self, flow: u32) -> u64 {
        let flow = &self.flows[flow];
        if flow.closed { 0 } else { flow.last_seen_ns + self.chain.flow_timeout_ns() }
    }

    fn arm(&mut self, id: u32, agenda: &mut Agenda) {
        let instance = &self.instances[id as usize];
        let flow_end = instance.flows.oldest().map_or(NEVER, |flow| self.flow_end_ns(flow));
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
        while let Some(flow) = self.instances[id as usize]
            .flows
            .oldest()
            .filter(|&flow| self.flow_end_ns(flow) <= agenda.now_ns)
        {
            let instance = &mut self.instances[id as usize];
            let close = Header::new(abi::EVENT_CLOSE, self.flows[flow].conn);
            if instance
                .pipeline
                .as_mut()
                .is_none_or(|pipeline| pipeline.entrance().push(close, &[]).is_err())
            {
                break;
            }
            self.flows.remove(&mut instance.flows, flow);
        }
        self.enqueue(id, agenda);
    }
}
