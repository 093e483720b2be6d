//! The sending side of a reload or a move: brings a shard's instances to rest, and writes their
//! images.
//!
//! An instance's image may be written early, while the instance is parked and could still be woken.
//! The table then counts the instance as *copied* until it changes, so that only the instances that
//! have changed since need be written while clients wait. For that last step they are *held*: they
//! get no new input, and so finish their work.

use super::flows::Close;
use super::lifecycle::{End, Lifecycle};
use super::{Shard, backends, fence, timers};
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::{InstanceId, Notice, State, Transit};
use crate::image::batch::{Line, Origin, Record};
use crate::image::streams::{NONE, StreamRecord};
use crate::keys::Key;
use crate::telemetry::counters::Count;
use bytemuck::bytes_of;
use pool::arena::{Cursor, Diff};
use pool::pipeline::{NEVER, Pipeline};
use switch::FlowKey;
use switch::stream::Streams;

/// A moving instance that has had input this recently may be waiting for a backend.
const BACKEND_WAIT_NS: u64 = 250_000_000;

/// Which of a shard's instances go.
#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    All,
    /// Those whose keys are in this partition.
    Partition(u8),
    /// Those that have no socket of this host's.
    WithoutSockets,
}

/// Whether an instance goes, by a `Filter`.
#[derive(PartialEq)]
pub enum Choice {
    Goes,
    HasSockets,
    Other,
}

impl Lifecycle {
    /// Whether new packets, connections and calls for the instance have to wait.
    #[inline]
    pub fn is_held(&self, id: InstanceId) -> bool {
        self.is_all_held || self.instances[id].transit != Transit::Here
    }

    /// Whether the instance's timers and streams have to wait too.
    #[inline]
    pub fn must_rest(&self, id: InstanceId) -> bool {
        self.is_held(id) && !self.has_to_finish(id)
    }

    /// Whether the instance is in the middle of something that no image has: its last moments, or a
    /// transaction of several calls.
    fn has_to_finish(&self, id: InstanceId) -> bool {
        matches!(self.instances[id].notice, Notice::Given { .. })
            || self.pending_calls.is_in_transaction(id)
    }

    /// Whether a moving instance may be waiting for a backend's socket, which cannot go with it.
    pub fn awaits_backend(&self, id: InstanceId, streams: &Streams, now_ns: u64) -> bool {
        let instance = &self.instances[id];
        instance.transit == Transit::Leaving
            && now_ns < instance.last_seen_ns + BACKEND_WAIT_NS
            && self.has_sockets(id, streams)
    }

    /// Ends a parked instance that has no streams, without a word to its client. With the number of a
    /// `peer`, the instance's flows stay, and lead to that host.
    pub fn end_or_forward(
        &mut self,
        id: InstanceId,
        peer: Option<u16>,
        context: &mut WorkerContext,
    ) {
        let Some(peer) = peer else { return self.end(id, End::Departed, context) };
        self.has_forwarded = true;
        self.instances.forget_memory(id, &mut context.resources.arena);
        let instance = &mut self.instances[id];
        instance.transit = Transit::Moved(peer);
        instance.notice = Notice::NotWanted;
        timers::set(self, id, self.expiry_ns(id), context);
    }

    fn has_sockets(&self, id: InstanceId, streams: &Streams) -> bool {
        let table = &self.flows.table;
        let mut own =
            table.connections(&self.instances[id].flows).filter_map(|it| table[it].stream);
        own.any(|stream| streams.descriptor(stream).is_some())
    }

    /// Whether the instance is idle or parked, and all that it waits for can be in an image.
    fn is_at_rest(&self, id: InstanceId) -> bool {
        let instance = &self.instances[id];
        let is_idle = match instance.state() {
            State::IdleUnestablished | State::IdleEstablished => true,
            State::Parking | State::Unparkable => true,
            State::ParkedUnestablished | State::ParkedEstablished => true,
            // Unless the whole shard is held, housekeeping is about to wake it.
            State::ParkedDeferred => self.is_all_held,
            _ => false,
        };
        is_idle && instance.pending_calls == 0 && !self.has_to_finish(id) && !self.keys.is_stale(id)
    }
}

impl Shard {
    /// Holds all the shard's instances, and those that it admits later; or stops doing so.
    pub fn hold_all(&mut self, is_held: bool) {
        self.lifecycle.is_all_held = is_held;
    }

    pub fn forget_copies(&mut self) {
        self.lifecycle.instances.copied.clear();
    }

    /// A bitmap of the ids of the instances that are as they were when their images were written.
    pub fn copied(&self) -> &[u64] {
        self.lifecycle.instances.copied.words()
    }

    /// The lowest id from `first` on that an instance has.
    pub fn next_instance(&self, first: InstanceId, skips_copied: bool) -> Option<InstanceId> {
        self.lifecycle.instances.next_id(first, skips_copied)
    }

    /// An instance that has not started never goes: only its arrivals do.
    pub fn choose(&self, id: InstanceId, filter: Filter, streams: &Streams) -> Choice {
        let Some(instance) = self.lifecycle.instances.get(id) else { return Choice::Other };
        let is_own = matches!(instance.transit, Transit::Here | Transit::Leaving | Transit::Sealed);
        let goes = match filter {
            _ if !instance.has_started() => false,
            Filter::All => true,
            Filter::Partition(partition) => {
                let is_keyed = self.chain().manifest.is_keyed();
                is_own && is_keyed && Key::partition_of(&instance.client) == partition
            }
            Filter::WithoutSockets if is_own && self.lifecycle.has_sockets(id, streams) => {
                return Choice::HasSockets;
            }
            Filter::WithoutSockets => is_own,
        };
        if goes { Choice::Goes } else { Choice::Other }
    }

    /// Holds one instance, until `depart` or `release`.
    pub fn hold(&mut self, id: InstanceId) {
        self.lifecycle.instances[id].transit = Transit::Leaving;
    }

    fn is_leaving(&self, id: InstanceId) -> bool {
        let transit = self.lifecycle.instances.get(id).map(|instance| instance.transit);
        matches!(transit, Some(Transit::Leaving | Transit::Sealed))
    }

    /// Takes a step toward parking a held instance. Returns true once its image can be written, or if
    /// there is no such instance. With `is_patient`, a backend's answer is waited for.
    pub fn settle(
        &mut self,
        id: InstanceId,
        is_patient: bool,
        context: &mut WorkerContext,
    ) -> bool {
        let lifecycle = &mut self.lifecycle;
        if lifecycle.instances.get(id).is_none() || !lifecycle.is_held(id) {
            return true;
        }
        if lifecycle.keys.is_stale(id) {
            fence::end_if_stale(lifecycle, id, context);
            return lifecycle.instances.get(id).is_none();
        }
        if !lifecycle.is_at_rest(id)
            || (is_patient
                && lifecycle.awaits_backend(id, &context.network.streams, context.now_ns))
        {
            return false;
        }
        if lifecycle.scope.chain.isolation.is_micro_vm() {
            // It goes on running, which only a reload can use: see `machines`.
            let machines = lifecycle.instances[id].location.sandboxes_mut();
            return lifecycle.is_all_held && machines.is_some_and(Pipeline::is_at_rest);
        }
        if let Some(sandboxes) = lifecycle.instances.park_anyway(id, &mut context.resources.arena) {
            lifecycle.pool.give_back(sandboxes);
        }
        let instance = &mut lifecycle.instances[id];
        let is_parked = instance.location.parked().is_some();
        if is_parked && instance.transit == Transit::Leaving {
            instance.transit = Transit::Sealed;
        }
        is_parked
    }

    /// Ends a held instance that will not come to rest, at the end of its turn if it has one coming.
    pub fn give_up_on(&mut self, id: InstanceId, context: &mut WorkerContext) {
        let Lifecycle { instances, flows, .. } = &mut self.lifecycle;
        flows.disown_client(instances, id);
        instances[id].notice = Notice::Given { until_ns: 0 };
        if !instances[id].state().is_in_scheduler() {
            self.lifecycle.end(id, End::Expired, context);
        }
    }

    /// The first part of an instance's image. `None` if the instance is copied already, or is not
    /// at rest: parked, or a microVM that a reload holds.
    pub fn record(&self, id: InstanceId, context: &mut WorkerContext) -> Option<Record> {
        let Lifecycle { scope, instances, keys, .. } = &self.lifecycle;
        let instance = instances.get(id).filter(|_| !instances.copied.contains(id))?;
        let (wake_ns, line_count) = match instance.location.parked() {
            _ if !self.lifecycle.is_at_rest(id) => return None,
            Some(parked) => (parked.wake_ns, context.resources.arena.count_lines(&parked.diff)),
            None if scope.chain.isolation.is_micro_vm() && self.lifecycle.is_all_held => (NEVER, 0),
            None => return None,
        };
        Some(Record {
            started_ns: instance.started_ns,
            last_seen_ns: instance.last_seen_ns,
            asked_ns: instance.asked_ns.unwrap_or(NEVER),
            wake_ns,
            clock_offset_ns: instance.clock.offset_ns,
            wall_lead_ns: instance.clock.wall_lead_ns,
            call_depth: instance.causes.current.depth,
            origin: Origin { slot: scope.slot as u32, worker: scope.worker as u32, id },
            delivered: instance.delivered,
            last_conn: instance.flows.last_conn(),
            untold_close: instance.untold_close.unwrap_or(0),
            settings_revision: instance.settings.revision,
            flow_count: instance.flows.count() as u32,
            line_count: line_count as u32,
            client: instance.client,
            address: instance.address.map(FlowKey::octets).unwrap_or_default(),
            moved_to: if let Transit::Moved(peer) = instance.transit { peer } else { 0 },
            has_address: instance.address.is_some().into(),
            has_key: keys.get(id).is_some().into(),
            is_established: instance.is_established.into(),
            is_closing: instance.is_closing().into(),
            is_dismissed: instance.is_dismissed.into(),
            has_asked_to_end: instance.has_asked_to_end.into(),
            wants_notice: (instance.notice == Notice::Wanted).into(),
            unused: [0; 3],
        })
    }

    /// Writes all of an image but its lines, and returns where those start. `record` must be from
    /// the same command, and `out` must have room for the whole image.
    pub fn begin_image(&mut self, record: &Record, out: &mut Vec<u8>) -> Option<Cursor> {
        let Lifecycle { instances, keys, flows, .. } = &mut self.lifecycle;
        let id = record.origin.id;
        let parked = instances[id].location.parked();
        let cursor = parked.map_or_else(|| Diff::default().start(), |parked| parked.diff.start());
        out.extend_from_slice(bytes_of(record));
        out.extend_from_slice(keys.get(id).map_or(&[], bytes_of));
        for flow in flows.table.all(&instances[id].flows) {
            out.extend_from_slice(bytes_of(&flows.table[flow].save()));
        }
        instances.copied.insert(id);
        Some(cursor)
    }

    /// Writes about `most` more lines of an image, and returns whether it is whole. Returns `None` if
    /// the instance has changed since `begin_image`.
    pub fn continue_image(
        &self,
        (id, cursor): (InstanceId, &mut Cursor),
        most: usize,
        out: &mut Vec<u8>,
        context: &mut WorkerContext,
    ) -> Option<bool> {
        let write = |place, &bytes: &_| out.extend_from_slice(bytes_of(&Line { place, bytes }));
        let is_unchanged = self.lifecycle.instances.copied.contains(id);
        is_unchanged.then(|| context.resources.arena.read(cursor, most, write))
    }

    /// Names the instance, the connection and the backend of a stream that belongs to this flow.
    pub fn describe_stream(&self, flow: u32, streams: &Streams, record: &mut StreamRecord) {
        let Lifecycle { scope, flows, .. } = &self.lifecycle;
        let flow = &flows.table[flow];
        let backend = flow.stream.and_then(|stream| streams.backend(stream));
        let (slot, worker) = (scope.slot as u32, scope.worker as u32);
        record.instance = Origin { slot, worker, id: flow.instance };
        record.conn = flow.conn;
        record.backend =
            backend.and_then(|it| backends::index_of(scope, it)).map_or(NONE, |index| index as u32);
    }

    /// Whether the instance is sealed, and is just what its image says.
    pub fn can_depart(&self, id: InstanceId) -> bool {
        let instances = &self.lifecycle.instances;
        instances.copied.contains(id) && instances[id].transit == Transit::Sealed
    }

    /// Closes the first of the instance's flows that still has a pipe, after `take` has had the
    /// pipe's stream. Returns whether there was such a flow.
    pub fn give_up_pipe(
        &mut self,
        id: InstanceId,
        context: &mut WorkerContext,
        take: impl FnOnce(&Self, u32, &mut Streams),
    ) -> bool {
        let streams = &mut context.network.streams;
        let table = &self.lifecycle.flows.table;
        let own = table.connections(&self.lifecycle.instances[id].flows);
        let mut with_streams = own.filter_map(|flow| Some((flow, table[flow].stream?)));
        let found = with_streams.find(|&(_, stream)| streams.pipe(stream).is_some());
        drop(with_streams);
        let Some((flow, stream)) = found else { return false };
        take(self, stream, streams);
        let Lifecycle { instances, flows, .. } = &mut self.lifecycle;
        flows.close(&mut instances[id].flows, flow, Close::Abort, context);
        flows.free(&mut instances[id].flows, flow);
        true
    }

    /// Ends this host's copy of an instance that `can_depart`, as `end_or_forward` does.
    pub fn depart(&mut self, id: InstanceId, peer: Option<u16>, context: &mut WorkerContext) {
        let lifecycle = &mut self.lifecycle;
        lifecycle.scope.counters().add(Count::MovedOut, 1);
        lifecycle.end_or_forward(id, peer, context);
    }

    /// Lets an instance go on here that was to leave. Returns whether there was one.
    pub fn release(&mut self, id: InstanceId, context: &mut WorkerContext) -> bool {
        if !self.is_leaving(id) {
            return false;
        }
        let instance = &mut self.lifecycle.instances[id];
        if std::mem::replace(&mut instance.transit, Transit::Here) == Transit::Sealed {
            timers::set_for_idle(&mut self.lifecycle, id, context);
        }
        true
    }
}
