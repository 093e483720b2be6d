//! The commands by which a control thread gives a worker another daemon's instances and streams.

use super::Worker;
use super::exports::BYTES_PER_COMMAND;
use crate::datapath::shard::{Imported, Refusal, Shard, Terms};
use crate::image::batch::{Image, Line};
use crate::image::streams::Located;
use crate::tenancy::tenant::Tenant;
use pool::arena::Diff;
use pool::clock;
use std::iter::successors;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use switch::stream::{Carrier, Charge, SavedStream};

/// An image that is for this worker.
pub struct Newcomer {
    /// Where the image starts in its batch.
    pub start: usize,
    /// The id is filled in, unless there is a `refusal`.
    pub imported: Imported,
    pub refusal: Option<Refusal>,
}

/// The argument of `Worker::import`.
pub struct Import {
    pub batch: Arc<Vec<u8>>,
    pub terms: Terms,
    pub newcomers: Vec<Newcomer>,
    /// The newcomer at which to go on, and those of its lines that are in the arena.
    pub next: usize,
    pub diff: Diff,
    pub lines_done: usize,
}

/// Who is to have a stream.
pub enum StreamOwner {
    Instance(Imported),
    /// The stream has outlived its flow.
    Tenant(Arc<Tenant>),
}

pub struct NewStream {
    pub located: Located,
    pub owner: StreamOwner,
    /// This comes back if the stream is not taken.
    pub carrier: Option<Carrier>,
}

/// The argument of `Worker::import_streams`.
pub struct StreamImport {
    pub bytes: Arc<Vec<u8>>,
    pub streams: Vec<NewStream>,
}

impl Worker {
    /// Makes parked instances from about a megabyte more of the batch.
    pub fn import(&mut self, import: &mut Import) {
        self.context.now_ns = clock::now_ns();
        let mut lines_left = BYTES_PER_COMMAND / size_of::<Line>();
        while let Some(newcomer) = import.newcomers.get_mut(import.next) {
            let (slot, image) =
                (newcomer.imported.slot as usize, Image::at(&import.batch[newcomer.start..]));
            let others = import.terms.peer.map_or(0, |_| self.count_in_other_versions(slot));
            let mut result = Err(Refusal::NoRoom);
            if import.terms.peer.is_some()
                && image.as_ref().is_some_and(|it| self.is_taken(slot, it))
            {
                result = Err(Refusal::Taken);
            } else if let Some(image) = image
                && let Some(shard) = self.shards.activate(slot)
            {
                let arena = &mut self.context.resources.arena;
                let mut lines = image.lines(import.lines_done).take(lines_left);
                let added = lines.try_for_each(|line| {
                    (import.lines_done, lines_left) = (import.lines_done + 1, lines_left - 1);
                    arena.add(&mut import.diff, line.place, &line.bytes)
                });
                if added.is_ok() && import.lines_done < image.record.line_count as usize {
                    return;
                }
                if added.is_ok() {
                    let (diff, tag) = (std::mem::take(&mut import.diff), newcomer.imported.tag);
                    result =
                        shard.import((&image, diff), tag, others, &import.terms, &mut self.context);
                }
            }
            self.context.resources.arena.discard(std::mem::take(&mut import.diff));
            newcomer.imported.id = result.unwrap_or(0);
            newcomer.refusal = result.err();
            (import.next, import.lines_done) = (import.next + 1, 0);
        }
    }

    /// Whether the image's client has an instance in any version of the chain that is in `slot`.
    fn is_taken(&self, slot: usize, Image { record, .. }: &Image) -> bool {
        record.is_closing == 0 && self.versions(slot).any(|(_, it)| it.is_taken(&record.client))
    }

    /// The instances, on all workers, of the chain's versions that are neither draining nor in `slot`.
    fn count_in_other_versions(&self, slot: usize) -> usize {
        let others =
            self.versions(slot).filter(|&(at, it)| at != slot && !it.standing().is_draining);
        others.map(|(_, shard)| shard.chain().instance_count.load(Relaxed)).sum()
    }

    /// The serving and draining versions of the chain that is in `slot`, each with its own slot.
    fn versions(&self, slot: usize) -> impl Iterator<Item = (usize, &Shard)> {
        let slots = successors(self.shards.newest_of(slot), |&it| self.shards.older_than(it));
        slots.filter_map(|slot| Some((slot, self.shards.get(slot)?)))
    }

    /// Leaves in the list the instances that have ended since they were imported.
    pub fn find_ended(&mut self, instances: &mut Vec<Imported>) {
        instances
            .retain(|&it| !self.shards.get(it.slot as usize).is_some_and(|shard| shard.has(it)));
    }

    pub fn import_streams(&mut self, import: &mut StreamImport) {
        self.context.now_ns = clock::now_ns();
        for NewStream { located, owner, carrier } in &mut import.streams {
            let streams = &mut self.context.network.streams;
            let saved = SavedStream::parse(&import.bytes[located.state.clone()]);
            let Some(saved) = saved.filter(|_| streams.has_room()) else { continue };
            match owner {
                StreamOwner::Instance(imported) => {
                    if let Some(shard) = self.shards.activate(imported.slot as usize) {
                        let stream = (&located.record, saved);
                        shard.attach_stream(*imported, stream, carrier, &mut self.context);
                    }
                }
                StreamOwner::Tenant(tenant) => {
                    let Some(carrier) = carrier.take() else { continue };
                    tenant.count_waiting_connection();
                    let cost = (None, Charge::new(tenant.clone()));
                    streams.restore(saved, carrier, (self.index, None), cost, self.context.now_ns);
                }
            }
        }
    }

    /// Ends these instances without a word to their clients.
    pub fn discard(&mut self, instances: &mut Vec<Imported>) {
        for imported in instances.drain(..) {
            if let Some(shard) = self.shards.activate(imported.slot as usize) {
                shard.discard(imported, &mut self.context);
            }
        }
        self.context.network.streams.resume_put_off();
    }

    /// Commits a move here: lets these instances run.
    pub fn activate(&mut self, instances: &mut Vec<Imported>) {
        for imported in instances.drain(..) {
            let shard = self.shards.activate(imported.slot as usize);
            let Some(client) = shard.and_then(|it| it.activate(imported, &mut self.context)) else {
                continue;
            };
            // An earlier instance of the client may have left from another version.
            let mut next = self.shards.newest_of(imported.slot as usize);
            while let Some(slot) = next {
                if let Some(shard) = self.shards.activate(slot) {
                    shard.stop_forwarding(&client, &mut self.context);
                }
                next = self.shards.older_than(slot);
            }
        }
        self.context.network.streams.resume_put_off();
    }
}
