//! The receiving side of a reload or a move: makes parked instances from images, which
//! `Image::check` has passed, and gives them their streams.

use super::flows::Close;
use super::lifecycle::{End, Lifecycle};
use super::{Shard, timers};
use crate::datapath::context::WorkerContext;
use crate::datapath::instances::{InstanceId, Notice, Transit};
use crate::image::batch::{Clocks, Image, Record};
use crate::image::streams::{NONE, StreamRecord};
use crate::telemetry::counters::Count;
use mma::{ClockShift, abi};
use pool::arena::Diff;
use pool::pipeline::{NEVER, Parked};
use std::net::Ipv6Addr;
use switch::stream::{Carrier, Charge, Owner, SavedStream};

/// An instance that has come from an image. The instance may end, and another may get its id, so it
/// is also known by a tag that no other has.
#[derive(Clone, Copy)]
pub struct Imported {
    pub slot: u32,
    pub id: InstanceId,
    pub tag: u64,
}

#[derive(Clone, Copy)]
pub struct Terms {
    pub clocks: Clocks,
    /// The number of the host from which the instances move, or `None` in a reload.
    pub peer: Option<u16>,
}

/// Why a valid image is not taken.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("its client has another instance there already")]
    Taken,
    #[error("there is no room for it, within `max_clients`, the quotas and the host's memory")]
    NoRoom,
    #[error("its flows repeat, or there is no room for them")]
    Flows,
    #[error("its subscriber is unknown there")]
    NoSubscriber,
    #[error("its chain runs in microVMs there, which cannot take an image")]
    MicroVm,
}

impl Shard {
    pub(super) fn has(&self, Imported { id, tag, .. }: Imported) -> bool {
        self.lifecycle.instances.get(id).is_some_and(|instance| instance.import_tag == tag)
    }

    /// Makes an instance from an image, whose lines are in `diff`. In a move, it takes `activate` to
    /// let the instance run.
    pub fn import(
        &mut self,
        (image, diff): (&Image, Diff),
        tag: u64,
        terms: &Terms,
        context: &mut WorkerContext,
    ) -> Result<InstanceId, Refusal> {
        let lifecycle = &mut self.lifecycle;
        let Record { client, is_closing, .. } = image.record;
        let rival = lifecycle.instances.find(&client).filter(|_| is_closing == 0);
        let admitted = make_way(lifecycle, rival, terms, context)
            .and_then(|()| count_instance(lifecycle, diff.size(), terms, context));
        if let Err(refusal) = admitted {
            context.resources.arena.discard(diff);
            return Err(refusal);
        }
        let id = insert(lifecycle, image, diff, terms, context.now_ns);
        lifecycle.instances[id].import_tag = tag;
        if restore_flows(lifecycle, id, image, terms, context.now_ns).is_none() {
            lifecycle.end(id, End::Departed, context);
            return Err(Refusal::Flows);
        }
        timers::set_for_idle(lifecycle, id, context);
        lifecycle.report_memory();
        Ok(id)
    }

    /// Ends an imported instance without a word to its client, if it is still there.
    pub fn discard(&mut self, imported: Imported, context: &mut WorkerContext) {
        if self.has(imported) {
            self.lifecycle.end(imported.id, End::Departed, context);
        }
    }

    /// Gives a stream to an imported instance's flow. Takes the carrier only if that succeeds.
    pub fn attach_stream(
        &mut self,
        imported: Imported,
        (record, saved): (&StreamRecord, SavedStream),
        carrier: &mut Option<Carrier>,
        context: &mut WorkerContext,
    ) -> Option<()> {
        self.has(imported).then_some(())?;
        let Lifecycle { scope, instances, flows, .. } = &mut self.lifecycle;
        let id = flows.table.find_conn(imported.id, record.conn)?;
        let flow = &mut flows.table[id];
        let is_for_backend = record.conn as usize >= abi::BACKEND;
        let lacks_stream = flow.key.is_tcp() && !flow.route.has_packets() && flow.stream.is_none();
        (lacks_stream && !flow.closed && is_for_backend == (record.backend != NONE))
            .then_some(())?;
        let ticket = if is_for_backend {
            let backend = scope.chain.backends.get(record.backend as usize)?;
            Some(backend.ticket(instances[imported.id].address).or_else(|| backend.ticket(None))?)
        } else {
            None
        };
        let carrier = carrier.take()?;
        scope.chain.tenant.count_waiting_connection();
        let charge = Charge::new(scope.chain.tenant.clone());
        let owner = (scope.worker, Some(Owner { slot: scope.slot, flow: id }));
        let streams = &mut context.network.streams;
        flow.stream =
            Some(streams.restore(saved, carrier, owner, (ticket, charge), context.now_ns));
        Some(())
    }

    /// Lets an instance run that has moved here. A connection whose stream has not come is broken.
    pub fn activate(&mut self, imported: Imported, context: &mut WorkerContext) {
        if !self.has(imported) {
            return;
        }
        let Lifecycle { scope, instances, flows, .. } = &mut self.lifecycle;
        let instance = &mut instances[imported.id];
        instance.transit = Transit::Here;
        loop {
            let lacks_stream = |&id: &u32| {
                let flow = &flows.table[id];
                !flow.closed && !flow.route.has_packets() && flow.stream.is_none()
            };
            let Some(id) = flows.table.connections(&instance.flows).find(lacks_stream) else {
                break;
            };
            flows.close(&mut instance.flows, id, Close::Abort, context);
        }
        scope.counters().add(Count::MovedIn, 1);
        timers::set_for_idle(&mut self.lifecycle, imported.id, context);
    }
}

/// Ends the instance that a newcomer's client has, if that is only an earlier image of the same
/// hand-over, or what a move has left behind.
fn make_way(
    lifecycle: &mut Lifecycle,
    rival: Option<InstanceId>,
    terms: &Terms,
    context: &mut WorkerContext,
) -> Result<(), Refusal> {
    let Some(rival) = rival else { return Ok(()) };
    let transit = lifecycle.instances[rival].transit;
    if terms.peer.is_some() && !matches!(transit, Transit::Arriving | Transit::Moved(_)) {
        return Err(Refusal::Taken);
    }
    lifecycle.end(rival, End::Departed, context);
    Ok(())
}

/// A reload is held only to the size of the tables, since its instances exist already.
fn count_instance(
    lifecycle: &Lifecycle,
    size: usize,
    terms: &Terms,
    context: &mut WorkerContext,
) -> Result<(), Refusal> {
    let chain = &lifecycle.scope.chain;
    if terms.peer.is_some() && chain.isolation.is_micro_vm() {
        return Err(Refusal::MicroVm);
    }
    let has_room = context.resources.room_for_instances > 0
        && lifecycle.instances.len() < Shard::capacity(chain)
        && (terms.peer.is_none() || chain.has_room_for_moved(size));
    if !has_room {
        return Err(Refusal::NoRoom);
    }
    chain.count_imported();
    context.resources.room_for_instances -= 1;
    Ok(())
}

fn insert(
    lifecycle: &mut Lifecycle,
    image: &Image,
    diff: Diff,
    &Terms { clocks, peer }: &Terms,
    now_ns: u64,
) -> InstanceId {
    let record = &image.record;
    let address = (record.has_address != 0).then(|| Ipv6Addr::from(record.address).to_canonical());
    let id = lifecycle.instances.insert(record.client, address);
    let instance = &mut lifecycle.instances[id];
    instance.started_ns = clocks.past(record.started_ns, now_ns);
    instance.last_seen_ns = clocks.past(record.last_seen_ns, now_ns);
    instance.asked_ns = (record.asked_ns != NEVER).then(|| clocks.past(record.asked_ns, now_ns));
    instance.clock = ClockShift {
        offset_ns: record.clock_offset_ns.saturating_sub(clocks.shift_ns),
        earliest_wall_ns: record.earliest_wall_ns.max(clocks.sender_wall_ns),
    };
    instance.causes.current.depth = record.call_depth.min(abi::MAX_CALL_DEPTH as u64);
    instance.delivered = record.delivered;
    instance.untold_close = (record.untold_close != 0).then_some(record.untold_close);
    instance.settings.revision = record.settings_revision;
    instance.is_established = record.is_established != 0;
    instance.is_dismissed = record.is_dismissed != 0;
    instance.has_asked_to_end = record.has_asked_to_end != 0;
    instance.notice = if record.wants_notice == 0 { Notice::NotWanted } else { Notice::Wanted };
    instance.transit = match record.moved_to {
        _ if peer.is_some() => Transit::Arriving,
        0 => Transit::Here,
        peer => Transit::Moved(peer),
    };
    lifecycle.has_forwarded |= record.moved_to != 0;
    lifecycle.instances.start_parked(id, Parked { diff, wake_ns: clocks.future(record.wake_ns) });
    if record.is_closing != 0 {
        lifecycle.instances.mark_closing(id);
    }
    if let Some(key_use) = &image.key_use {
        let store = lifecycle.pending_calls.store();
        lifecycle.keys.insert(id, *key_use);
        store.inspect(|store| store.begin(id));
        lifecycle.keys.note_use(id, key_use, store);
    }
    id
}

fn restore_flows(
    Lifecycle { scope, instances, flows, .. }: &mut Lifecycle,
    id: InstanceId,
    image: &Image,
    terms: &Terms,
    now_ns: u64,
) -> Option<()> {
    let own = &mut instances[id].flows;
    for mut flow in image.flows() {
        flow.last_seen_ns = terms.clocks.past(flow.last_seen_ns, now_ns);
        flow.activity.last_data_ns = terms.clocks.past(flow.activity.last_data_ns, now_ns);
        flows.table.restore(own, id, &flow)?;
        if flow.key.is_tcp() && flow.route.has_packets() {
            scope.chain.tenant.count_waiting_connection();
        }
    }
    own.set_last_conn(image.record.last_conn);
    Some(())
}
