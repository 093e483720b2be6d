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
use std::num::NonZeroU16;
use switch::lookup::ClientKey;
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
    #[error("its version is ending there, or that host is stopping")]
    Ending,
    #[error("its copy there has ended before the commit")]
    Ended,
}

impl Shard {
    pub fn has(&self, Imported { id, tag, .. }: Imported) -> bool {
        self.lifecycle.instances.get(id).is_some_and(|instance| instance.import_tag == tag)
    }

    /// Makes an instance from an image, whose lines are in `diff`. It replaces the client's instance, if
    /// there is one. In a move, the client must not be `is_taken`, and it takes `activate` to let the
    /// instance run. `others` is how many instances the chain's other serving versions have.
    pub fn import(
        &mut self,
        (image, diff): (&Image, Diff),
        tag: u64,
        others: usize,
        terms: &Terms,
        context: &mut WorkerContext,
    ) -> Result<InstanceId, Refusal> {
        let Record { client, is_closing, .. } = image.record;
        let lifecycle = &mut self.lifecycle;
        let rival = lifecycle.instances.find(&client).filter(|_| is_closing == 0);
        let admitted =
            check_room(lifecycle, (diff.size(), others), rival.is_some(), terms, context);
        if let Err(refusal) = admitted {
            context.resources.arena.discard(diff);
            return Err(refusal);
        }
        let forwarded_to =
            rival.and_then(|rival| lifecycle.instances[rival].transit.forwarded_to());
        if let Some(rival) = rival {
            lifecycle.end(rival, End::Departed, context);
        }
        lifecycle.scope.chain.count_imported();
        context.resources.room_for_instances -= 1;
        let id = insert(lifecycle, image, diff, &terms.clocks, context.now_ns);
        lifecycle.instances[id].import_tag = tag;
        lifecycle.instances[id].transit = match image.record.moved_to {
            _ if terms.peer.is_some() => Transit::Arriving(forwarded_to.and_then(NonZeroU16::new)),
            0 => Transit::Here,
            peer => Transit::Moved(peer),
        };
        lifecycle.has_forwarded |= image.record.moved_to != 0;
        if restore_flows(lifecycle, id, image, terms, context.now_ns).is_none() {
            lifecycle.end_or_forward(id, forwarded_to, context);
            return Err(Refusal::Flows);
        }
        timers::set_for_idle(lifecycle, id, context);
        lifecycle.report_memory();
        Ok(id)
    }

    /// Whether the client has an instance that one from another host may not replace. It may replace
    /// what a move has left behind, and a key's earlier image, since only one host can send that key.
    pub fn is_taken(&self, client: &ClientKey) -> bool {
        let instances = &self.lifecycle.instances;
        instances.find(client).is_some_and(|id| match instances[id].transit {
            Transit::Moved(_) => false,
            Transit::Arriving(_) => !self.chain().manifest.is_keyed(),
            _ => true,
        })
    }

    /// Stops sending the client's packets to another host.
    pub fn stop_forwarding(&mut self, client: &ClientKey, context: &mut WorkerContext) {
        if let Some(id) = self.lifecycle.instances.find(client)
            && let Transit::Moved(_) = self.lifecycle.instances[id].transit
        {
            self.lifecycle.end(id, End::Departed, context);
        }
    }

    /// Ends an imported instance without a word to its client, if it is still there. If the client's
    /// packets were being sent to another host, they go there again.
    pub fn discard(&mut self, imported: Imported, context: &mut WorkerContext) {
        if !self.has(imported) {
            return;
        }
        let mut peer = None;
        if let Transit::Arriving(Some(number)) = self.lifecycle.instances[imported.id].transit {
            peer = Some(number.get());
            while self.give_up_pipe(imported.id, context, |_, _, _| {}) {}
        }
        self.lifecycle.end_or_forward(imported.id, peer, context);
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
    /// Returns the client, if that is to find the instance.
    pub fn activate(
        &mut self,
        imported: Imported,
        context: &mut WorkerContext,
    ) -> Option<ClientKey> {
        self.has(imported).then_some(())?;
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
        let client = (!instance.is_closing()).then_some(instance.client);
        timers::set_for_idle(&mut self.lifecycle, imported.id, context);
        client
    }
}

/// A reload is held only to the size of the tables, since its instances exist already. With
/// `replaces`, the newcomer gets the place of an instance that is about to end.
fn check_room(
    lifecycle: &Lifecycle,
    (size, others): (usize, usize),
    replaces: bool,
    terms: &Terms,
    context: &WorkerContext,
) -> Result<(), Refusal> {
    let chain = &lifecycle.scope.chain;
    let has_place = replaces
        || (context.resources.room_for_instances > 0
            && lifecycle.instances.len() < Shard::capacity(chain));
    let has_room = match terms.peer {
        None => true,
        Some(_) if chain.isolation.is_micro_vm() => return Err(Refusal::MicroVm),
        Some(_) if lifecycle.standing.is_ending || context.stop.is_some() => {
            return Err(Refusal::Ending);
        }
        Some(_) if replaces => chain.tenant.has_room_for(size),
        Some(_) => chain.has_room_for_moved(size, others),
    };
    if has_place && has_room { Ok(()) } else { Err(Refusal::NoRoom) }
}

fn insert(
    lifecycle: &mut Lifecycle,
    image: &Image,
    diff: Diff,
    clocks: &Clocks,
    now_ns: u64,
) -> InstanceId {
    let record = &image.record;
    let address = (record.has_address != 0).then(|| Ipv6Addr::from(record.address).to_canonical());
    let id = lifecycle.instances.insert(record.client, address);
    let instance = &mut lifecycle.instances[id];
    instance.started_ns = clocks.past(record.started_ns, now_ns);
    instance.last_seen_ns = clocks.past(record.last_seen_ns, now_ns);
    instance.asked_ns = (record.asked_ns != NEVER).then(|| clocks.past(record.asked_ns, now_ns));
    let senders_lead_ns = clocks.sender_wall_lead_ns.saturating_sub_signed(record.clock_offset_ns);
    instance.clock = ClockShift {
        offset_ns: record.clock_offset_ns.saturating_sub(clocks.shift_ns),
        wall_lead_ns: record.wall_lead_ns.max(senders_lead_ns),
    };
    instance.causes.current.depth = record.call_depth.min(abi::MAX_CALL_DEPTH as u64);
    instance.delivered = record.delivered;
    instance.untold_close = (record.untold_close != 0).then_some(record.untold_close);
    instance.settings.revision = record.settings_revision;
    instance.is_established = record.is_established != 0;
    instance.is_dismissed = record.is_dismissed != 0;
    instance.has_asked_to_end = record.has_asked_to_end != 0;
    instance.notice = if record.wants_notice == 0 { Notice::NotWanted } else { Notice::Wanted };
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
