//! Checks another daemon's images, and gives each to the worker that is to own its instance.

use crate::chain::Chain;
use crate::control::registry::ChainRegistry;
use crate::datapath::shard::{Imported, Refusal, Terms};
use crate::datapath::worker::{Import, NewStream, Newcomer, StreamImport, StreamOwner, Worker};
use crate::image::batch::{Image, Origin, Record, Shape};
use crate::image::streams::{self, Located, NONE};
use crate::keys::{Partition, THIS_HOST};
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, bail, ensure};
use std::collections::{HashMap, HashSet};
use std::mem::{offset_of, take};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use switch::SavedFlow;
use switch::stream::Carrier;

/// The most workers that any daemon has.
const MAX_WORKERS: u32 = 256;
/// The most instances that one command discards or activates.
const INSTANCES_PER_COMMAND: usize = 1024;
/// How many of the sender's ids share one list. So a high id cannot make this host allocate much.
const IDS_PER_PAGE: u32 = 64;

static LAST_TAG: AtomicU64 = AtomicU64::new(0);

impl Shape for Chain {
    fn groups(&self) -> usize {
        self.templates.len()
    }

    fn is_keyed(&self) -> bool {
        self.manifest.is_keyed()
    }

    fn may_differ_at(&self, group: usize, address: usize) -> bool {
        self.templates[group].may_differ_at(address)
    }
}

/// One of this daemon's versions.
struct Target {
    slot: usize,
    chain: Arc<Chain>,
}

#[derive(Clone, Copy)]
struct Placed {
    worker: usize,
    imported: Imported,
}

#[derive(Default)]
pub(crate) struct Importer {
    /// By the sender's slot.
    targets: HashMap<u32, Target>,
    /// By `page_of`, and then by the rest of the sender's id.
    placed: HashMap<Origin, Vec<Option<Placed>>, ahash::RandomState>,
    /// `None` in a reload, whose two daemons have the same numbers.
    pub translation: Option<Translation>,
}

/// What it takes to read another host's images.
pub(crate) struct Translation {
    /// This host's numbers for the sender's: first the sender itself, and then the hosts that it knows.
    pub hosts: Vec<u16>,
    /// This host's ids for the sender's subscribers.
    pub subscribers: HashMap<u32, u32>,
    /// In a move of keys, the partition that all must be in.
    pub partition: Option<Partition>,
}

impl Translation {
    /// Gives an image this host's numbers. Its subscriber's settings will be sent anew.
    fn apply(&self, record: &mut Record, flows: &mut [u8]) -> Result<(), Refusal> {
        for bytes in flows.chunks_exact_mut(size_of::<SavedFlow>()) {
            // Replies go back through the host at which the client's packets arrive, until they come here.
            let mut flow: SavedFlow = bytemuck::pod_read_unaligned(bytes);
            let host = self.hosts.get(usize::from(flow.route.peer)).or(self.hosts.first());
            flow.route.peer = host.filter(|_| !flow.is_stream()).map_or(THIS_HOST, |&host| host);
            bytes.copy_from_slice(bytemuck::bytes_of(&flow));
        }
        if record.client.subscriber != 0 && self.partition.is_none() {
            let id =
                self.subscribers.get(&record.client.subscriber).ok_or(Refusal::NoSubscriber)?;
            (record.client.subscriber, record.settings_revision) = (*id, 0);
        }
        Ok(())
    }
}

/// The first origin of the page that has this one, and this one's index there.
fn page_of(origin: Origin) -> (Origin, usize) {
    let index = origin.id % IDS_PER_PAGE;
    (Origin { id: origin.id - index, ..origin }, index as usize)
}

/// Runs `command` on each worker's list, and returns what the workers have left in those.
fn run_in_parts(
    registry: &mut ChainRegistry,
    mut lists: Vec<Vec<Imported>>,
    command: fn(&mut Worker, &mut Vec<Imported>),
) -> Vec<Imported> {
    let mut left = Vec::new();
    while lists.iter().any(|list| !list.is_empty()) {
        let last_part =
            |list: &mut Vec<_>| list.split_off(list.len().saturating_sub(INSTANCES_PER_COMMAND));
        let parts: Vec<_> = lists.iter_mut().map(last_part).collect();
        left.extend(registry.command(parts, command).into_iter().flatten());
    }
    left
}

impl Importer {
    /// Says which version takes the instances of one of the sender's. The two must have the same
    /// snapshots.
    pub(crate) fn add_target(&mut self, senders_slot: u32, slot: usize, chain: Arc<Chain>) {
        self.targets.insert(senders_slot, Target { slot, chain });
    }

    pub(crate) fn count(&self) -> usize {
        self.placed.values().flatten().flatten().count()
    }

    fn entry(&mut self, origin: Origin) -> &mut Option<Placed> {
        let (page, index) = page_of(origin);
        &mut self.placed.entry(page).or_insert_with(|| vec![None; IDS_PER_PAGE as usize])[index]
    }

    fn find(&self, origin: Origin) -> Option<Placed> {
        let (page, index) = page_of(origin);
        self.placed.get(&page)?[index]
    }

    /// The worker that has an imported instance, and the instance's name there.
    pub(crate) fn locate(&self, origin: Origin) -> Option<(usize, Imported)> {
        self.find(origin).map(|placed| (placed.worker, placed.imported))
    }

    /// Checks an image, and returns its version.
    fn check(&self, image: &Image) -> Result<&Target> {
        let Origin { slot, worker, id } = image.record.origin;
        let target = self
            .targets
            .get(&slot)
            .context("the image is foreign: it is of a version that was not offered")?;
        ensure!(
            worker < MAX_WORKERS && id as usize <= target.chain.manifest.max_clients,
            "the image is damaged: no host has an instance with its number"
        );
        if let Err(cause) = image.check(&*target.chain) {
            bail!("the image is damaged: {cause}");
        }
        if let Some(partition) = self.translation.as_ref().and_then(|it| it.partition) {
            let is_within = image.key_use.is_some_and(|it| it.key.partition() == partition);
            ensure!(is_within, "the image is foreign: its key is not in partition {partition}");
        }
        Ok(target)
    }

    /// Makes parked instances of a batch, in place of earlier images of the same. A damaged batch
    /// changes nothing. Returns the instances that were refused.
    pub(crate) fn import(
        &mut self,
        registry: &mut ChainRegistry,
        mut batch: Vec<u8>,
        terms: Terms,
    ) -> Result<Vec<(Origin, Refusal)>> {
        let mut newcomers: Vec<Vec<_>> = (0..registry.workers()).map(|_| Vec::new()).collect();
        let (mut origins, mut refused, mut start) = (Vec::new(), Vec::new(), 0);
        while start < batch.len() {
            let image =
                Image::at(&batch[start..]).context("the image is damaged: it is cut short")?;
            let (Target { slot, chain }, mut record) = (self.check(&image)?, image.record);
            origins.push(record.origin);
            let flows = image.flows_range();
            let flows = &mut batch[start..][flows];
            match self.translation.as_ref().map_or(Ok(()), |it| it.apply(&mut record, flows)) {
                Err(refusal) => refused.push((record.origin, refusal)),
                Ok(()) => {
                    let bytes = bytemuck::bytes_of(&record);
                    let changed = offset_of!(Record, settings_revision)..size_of::<Record>();
                    batch[start..][changed.clone()].copy_from_slice(&bytes[changed]);
                    let tag = LAST_TAG.fetch_add(1, Relaxed) + 1;
                    let imported = Imported { slot: *slot as u32, id: 0, tag };
                    let worker = registry.owner_of(chain, record.client, record.origin.worker);
                    newcomers[worker].push(Newcomer { start, imported, refusal: None });
                }
            }
            start += record.image_size();
        }
        let mut outdated = vec![Vec::new(); newcomers.len()];
        for placed in origins.into_iter().filter_map(|origin| self.entry(origin).take()) {
            outdated[placed.worker].push(placed.imported);
        }
        run_in_parts(registry, outdated, Worker::discard);

        let batch = Arc::new(batch);
        let import = |newcomers| Import {
            batch: batch.clone(),
            terms,
            newcomers,
            next: 0,
            diff: Default::default(),
            lines_done: 0,
        };
        let mut imports: Vec<_> = newcomers.into_iter().map(import).collect();
        while imports.iter().any(|import| import.next < import.newcomers.len()) {
            imports = registry.command(imports, Worker::import);
        }
        let mut repeated = vec![Vec::new(); imports.len()];
        for (worker, import) in imports.into_iter().enumerate() {
            for Newcomer { start, imported, refusal } in import.newcomers {
                let origin = Image::at(&batch[start..]).context("an image has gone")?.record.origin;
                if let Some(refusal) = refusal {
                    refused.push((origin, refusal));
                } else if let Some(other) = self.entry(origin).replace(Placed { worker, imported })
                {
                    repeated[other.worker].push(other.imported);
                }
            }
        }
        run_in_parts(registry, repeated, Worker::discard);
        Ok(refused)
    }

    /// Forgets and returns the imported instances that have ended since, as for want of memory.
    pub(crate) fn take_ended(&mut self, registry: &mut ChainRegistry) -> Vec<Origin> {
        let mut lists = vec![Vec::new(); registry.workers()];
        for placed in self.placed.values().flatten().flatten() {
            lists[placed.worker].push(placed.imported);
        }
        let ended = run_in_parts(registry, lists, Worker::find_ended);
        let tags: HashSet<_> = ended.iter().map(|imported| imported.tag).collect();
        let mut origins = Vec::new();
        for (&first, page) in self.placed.iter_mut().filter(|_| !tags.is_empty()) {
            for (entry, id) in page.iter_mut().zip(first.id..) {
                if entry.take_if(|placed| tags.contains(&placed.imported.tag)).is_some() {
                    origins.push(Origin { id, ..first });
                }
            }
        }
        origins
    }

    /// Ends the imported instances for which `is_kept` is false.
    pub(crate) fn retain(
        &mut self,
        registry: &mut ChainRegistry,
        is_kept: impl Fn(Origin) -> bool,
    ) {
        let mut unwanted = vec![Vec::new(); registry.workers()];
        for (&first, page) in &mut self.placed {
            for (entry, id) in page.iter_mut().zip(first.id..) {
                if let Some(placed) = entry.take_if(|_| !is_kept(Origin { id, ..first })) {
                    unwanted[placed.worker].push(placed.imported);
                }
            }
        }
        run_in_parts(registry, unwanted, Worker::discard);
    }

    /// Gives streams to their instances. `carrier` gets each stream in turn, with its saved pipe, and
    /// `tenant` finds a tenant by the sender's index. Returns how many streams were not taken.
    pub(crate) fn import_streams(
        &self,
        registry: &mut ChainRegistry,
        bytes: Vec<u8>,
        tenant: impl Fn(u32) -> Option<Arc<Tenant>>,
        mut carrier: impl FnMut(&[u8]) -> Result<Option<Carrier>>,
    ) -> Result<usize> {
        let all = streams::locate(&bytes).context("the image is damaged: a stream is not valid")?;
        let bytes = Arc::new(bytes);
        let new = |_| StreamImport { bytes: bytes.clone(), streams: Vec::new() };
        let mut imports: Vec<_> = (0..registry.workers()).map(new).collect();
        let mut not_taken = 0;
        for (index, located) in all.into_iter().enumerate() {
            let Located { record, .. } = located;
            let carrier = carrier(&bytes[located.pipe.clone()])?;
            let (worker, owner) = match (self.find(record.instance), tenant(record.tenant)) {
                (Some(placed), _) => (placed.worker, StreamOwner::Instance(placed.imported)),
                (None, Some(tenant)) if record.instance.slot == NONE => {
                    (index % imports.len(), StreamOwner::Tenant(tenant))
                }
                _ => {
                    not_taken += 1;
                    continue;
                }
            };
            imports[worker].streams.push(NewStream { located, owner, carrier });
        }
        let imports = registry.command(imports, Worker::import_streams);
        let streams = imports.iter().flat_map(|import| &import.streams);
        Ok(not_taken + streams.filter(|stream| stream.carrier.is_some()).count())
    }

    /// Commits a move: lets all the imported instances run, and forgets them.
    pub(crate) fn activate(&mut self, registry: &mut ChainRegistry) {
        let mut lists = vec![Vec::new(); registry.workers()];
        for placed in take(&mut self.placed).into_values().flatten().flatten() {
            lists[placed.worker].push(placed.imported);
        }
        run_in_parts(registry, lists, Worker::activate);
    }
}
