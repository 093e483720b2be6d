//! The chain registry: the chains that a host has, with their versions. Every command to the
//! workers goes through it, on whichever control thread holds its lock.
//!
//! A chain is known by its *number*, which all of its versions share. A version is known by its
//! *slot*: the index of its shard in every worker, which is reused once the version is freed.
//!
//! A version's life is:
//!
//! ```text
//! add ─▶ Waiting ─switch─▶ Serving ─retire─▶ Draining ─reap─▶ Ending ─reap─▶ freed
//! ```
//!
//! `switch` gives a version the chain's new clients, while older versions keep the clients that
//! they have. `retire` says for how long they keep them, and may skip `Draining`. `entry` holds one
//! chain's versions, `policy` tells the workers' lookup about them, and `instances` reaches the
//! instances of keys.

mod entry;
mod inheritance;
mod instances;
mod moves;
mod policy;
mod start_and_stop;
mod transfers;

pub(crate) use entry::{ChainEntry, Version};
pub(crate) use transfers::SavedState;

use crate::chain::Chain;
use crate::control::claims::{self, Audience, ClaimTable, Claimant};
use crate::control::listeners::Listeners;
use crate::control::steering::PluginEditor;
use crate::control::threads::WorkerHandle;
use crate::datapath::shard::Shard;
use crate::datapath::worker::{CommandQueue, ShardSlot, SharedState, Worker};
use crate::peers::Peers;
use crate::process::allocations::on_huge_pages;
use crate::telemetry::access_log::NewVersion;
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, ensure};
use entry::State;
use pool::{WarmPool, scheduler};
use std::collections::BTreeMap;
use std::iter::{repeat, repeat_with};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use switch::Backend;

/// A middlebox whose slot is below this has its tables on huge pages. That is quicker, but
/// costs some 10 MiB on each worker, which a host with many versions could not afford for them all.
const SLOTS_WITH_HUGE_PAGES: usize = 16;

pub(crate) struct ChainRegistry {
    /// By the chain's number.
    pub chains: BTreeMap<u32, ChainEntry>,
    pub listeners: Listeners,
    pub plugin_editor: PluginEditor,
    /// Whether a successor is taking over.
    pub is_handing_over: bool,
    shared: Arc<SharedState>,
    peers: Arc<Peers>,
    /// Indexed by worker.
    command_queues: Vec<Arc<CommandQueue>>,
    log_queue: LogQueue,
    /// Who reads the error when a new chain conflicts with another.
    audience: Audience,
    /// For each slot, the number of the chain whose version is in it, or `None` if it is free.
    slots: Vec<Option<u32>>,
    /// How many tenants the workers' schedulers have been told of.
    scheduled_tenants: usize,
    /// The backends of freed versions, for as long as a socket still refers to them. Otherwise a
    /// worker could drop the last reference, and a worker must not free memory.
    retired_backends: Vec<Arc<Backend>>,
    pub has_open_ports: bool,
    /// The versions that are being added are an older daemon's. A subscriber need not fit those,
    /// since some were draining when the subscriber came.
    is_inheriting: bool,
}

/// Where the registry keeps a version.
struct VersionLocation<'a> {
    /// The version's chain.
    entry: &'a mut ChainEntry,
    /// The version's index in `entry.versions`.
    index: usize,
}

impl ChainRegistry {
    pub(crate) fn new(
        shared: Arc<SharedState>,
        peers: Arc<Peers>,
        listeners: Listeners,
        workers: &[WorkerHandle],
        log_queue: LogQueue,
        audience: Audience,
    ) -> Self {
        Self {
            chains: BTreeMap::new(),
            listeners,
            plugin_editor: PluginEditor::default(),
            is_handing_over: false,
            shared,
            peers,
            command_queues: workers.iter().map(|worker| worker.commands.clone()).collect(),
            log_queue,
            audience,
            slots: Vec::new(),
            scheduled_tenants: 0,
            retired_backends: Vec::new(),
            has_open_ports: false,
            is_inheriting: false,
        }
    }

    /// Each chain's version that takes new clients.
    pub(crate) fn newest(&self) -> impl Iterator<Item = &Arc<Chain>> {
        self.chains.values().filter_map(ChainEntry::newest).map(|version| &version.chain)
    }

    /// Every version that is serving or draining.
    pub(crate) fn live_versions(&self) -> Vec<Arc<Chain>> {
        let versions = self.chains.values().flat_map(ChainEntry::live_versions);
        versions.map(|version| version.chain.clone()).collect()
    }

    fn all_versions(&self) -> impl Iterator<Item = &Version> {
        self.chains.values().flat_map(|entry| &entry.versions)
    }

    /// The number of the chain whose `tenant/name` this is.
    pub(crate) fn number_of(&self, name: &str) -> Result<u32> {
        let found = self.all_versions().find(|version| {
            let manifest = &version.chain.manifest;
            version.state != State::Ending
                && name.split_once('/') == Some((&manifest.tenant, &manifest.name))
        });
        let version = found.with_context(|| format!("there is no chain {name:?} on this host"))?;
        Ok(version.chain.number)
    }

    /// Finds the version in this slot.
    fn locate(&mut self, slot: usize) -> Result<VersionLocation<'_>> {
        let missing = "no such version";
        let number = self.slots.get(slot).copied().flatten().context(missing)?;
        let entry = self.chains.get_mut(&number).context(missing)?;
        let index = entry.versions.iter().position(|version| version.slot == slot);
        Ok(VersionLocation { entry, index: index.context(missing)? })
    }

    pub(crate) fn version(&mut self, slot: usize) -> Result<&mut Version> {
        let VersionLocation { entry, index } = self.locate(slot)?;
        Ok(&mut entry.versions[index])
    }

    fn claim_table<'a>(
        &self,
        live: &'a [Arc<Chain>],
        new: &[Claimant<'a>],
    ) -> Result<ClaimTable<'a>> {
        let existing: Vec<_> = live.iter().map(|chain| Claimant::of(chain)).collect();
        claims::build_table(&self.listeners.mode, &existing, new, self.audience)
    }

    /// Fails if a new version could not have the addresses and ports that it claims. To find out,
    /// this binds one socket for each new claim, and closes it again.
    pub(crate) fn check_claims(&self, new: Claimant) -> Result<()> {
        let live = self.live_versions();
        let table = self.claim_table(&live, &[new])?;
        self.listeners.bind(&table, 1)?;
        Ok(())
    }

    /// Adds a version, gives each worker a shard for it, and returns its slot. `pools` has a warm
    /// pool for each worker, and `tenants` is every tenant that has been registered. A `slot` that
    /// is given must be free.
    pub(crate) fn add(
        &mut self,
        chain: Arc<Chain>,
        pools: Vec<WarmPool>,
        tenants: &[Arc<Tenant>],
        slot: Option<usize>,
    ) -> Result<usize> {
        self.check_can_change()?;
        let free_slot = || self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        let slot = slot.unwrap_or_else(free_slot);
        ensure!(
            slot < self.shared.table_sizes.versions,
            "this host has {slot} versions of chains already"
        );
        let (subscriptions, access_log_counters) = match self.chains.get(&chain.number) {
            Some(entry) => (entry.subscriptions.clone(), entry.access_log_counters.clone()),
            None => Default::default(),
        };
        let encoded = subscriptions.encode_for(&chain.manifest);
        if let Some(error) = encoded.first_error.filter(|_| !self.is_inheriting) {
            return Err(error);
        }
        let subscribers = Arc::new(encoded.subscribers);
        let wants_huge_pages = chain.manifest.is_middlebox() && slot < SLOTS_WITH_HUGE_PAGES;
        let access_logs = self.shared.access_logs.open(NewVersion {
            chain: chain.clone(),
            revision: chain.revision.clone(),
            counters: access_log_counters.clone(),
            quota: chain.tenant.quota.access_logs.0,
            workers: pools.len(),
        })?;
        let mut access_logs = access_logs.into_iter();
        let mut shards = Vec::new();
        for (worker, pool) in pools.into_iter().enumerate() {
            let access_log = access_logs.next();
            let commands = self.command_queues[worker].clone();
            let wake = Box::new(move || commands.wake_worker());
            let make = || {
                Shard::new(chain.clone(), slot, worker, pool, subscribers.clone(), access_log, wake)
            };
            let shard = Box::new(on_huge_pages(wants_huge_pages, make)?);
            shards.push(ShardSlot { slot, shard: Some(shard) });
        }

        // Nothing fails from here on.
        self.schedule_new_tenants(tenants);
        self.log_queue.assign(slot, Some(chain.clone()));
        self.command(shards, Worker::add_shard);
        self.slots.resize(self.slots.len().max(slot + 1), None);
        self.slots[slot] = Some(chain.number);
        let entry = self.chains.entry(chain.number).or_default();
        entry.access_log_counters = access_log_counters;
        entry.versions.push(Version {
            chain,
            slot,
            state: State::Waiting,
            subscribers,
            shards_removed: 0,
            source: None,
            host_slot: None,
        });
        Ok(slot)
    }

    /// Adds the tenants that are new to each worker's scheduler.
    fn schedule_new_tenants(&mut self, tenants: &[Arc<Tenant>]) {
        // `tenants` can be shorter than in an earlier call, if another thread's deploy has
        // overtaken this one.
        if tenants.len() <= self.scheduled_tenants {
            return;
        }
        let new = &tenants[self.scheduled_tenants..];
        let accounts =
            || new.iter().map(|tenant| scheduler::Tenant::new(tenant.cpu_share())).collect();
        self.command(repeat_with(accounts), Worker::add_tenants);
        self.scheduled_tenants = tenants.len();
    }

    /// Gives the versions in these slots their chains' new clients. If any of them cannot have the
    /// traffic that it claims, none is switched.
    pub(crate) fn switch(&mut self, slots: &[usize]) -> Result<()> {
        self.check_can_change()?;
        let mut chains = Vec::new();
        for &slot in slots {
            let version = self.version(slot)?;
            ensure!(version.state != State::Ending, "that version has ended");
            chains.push(version.chain.clone());
        }
        let live = self.live_versions();
        let new: Vec<_> = chains.iter().map(|chain| Claimant::of(chain)).collect();
        let table = self.claim_table(&live, &new)?;
        let bound = self.listeners.bind(&table, self.command_queues.len())?;

        for &slot in slots {
            let VersionLocation { entry, index } = self.locate(slot)?;
            entry.switch_to(index);
        }
        self.publish(chains.iter().map(|chain| chain.number));
        self.listeners.apply(&table, bound, &mut self.command_queues)
    }

    /// Has a version end after `drain`, or sooner if its clients leave. A chain's newest version
    /// ends at once. The host then listens only for what the serving and draining versions claim.
    pub(crate) fn retire(
        &mut self,
        slot: usize,
        drain: Duration,
        is_provisional: bool,
    ) -> Result<()> {
        self.check_can_change()?;
        // The versions that were adopted for this one go first, or one of them could become the newest.
        let VersionLocation { entry, .. } = self.locate(slot)?;
        let drain = if entry.is_newest(slot) { Duration::ZERO } else { drain };
        let adopted = entry.adopted().filter(|&(_, host_slot)| host_slot == slot);
        for slot in adopted.map(|(slot, _)| slot).collect::<Vec<_>>() {
            let VersionLocation { entry, index } = self.locate(slot)?;
            entry.retire(index, drain, is_provisional);
        }
        let VersionLocation { entry, index } = self.locate(slot)?;
        let number = entry.versions[index].chain.number;
        entry.retire(index, drain, is_provisional);
        self.publish([number]);
        self.listen_again()
    }

    /// Brings the listeners up to date with the serving and draining versions.
    pub(crate) fn listen_again(&mut self) -> Result<()> {
        let live = self.live_versions();
        let table = self.claim_table(&live, &[])?;
        let bound = self.listeners.bind(&table, self.command_queues.len())?;
        self.listeners.apply(&table, bound, &mut self.command_queues)
    }

    /// Ends the versions that have finished draining, and frees those that the workers are done
    /// with. Returns whether it found any version draining or ending, and so should be called again
    /// soon.
    pub(crate) fn reap(&mut self) -> Result<bool> {
        self.check_can_change()?;
        let mut drained = Vec::new();
        let mut ending = Vec::new();
        let mut is_any_draining = false;
        for entry in self.chains.values().filter(|entry| !entry.moves.is_any_under_way()) {
            drained.extend(entry.unused_adopted());
            for version in &entry.versions {
                match version.state {
                    State::Draining { until, .. } => {
                        is_any_draining = true;
                        let is_empty = version.chain.instance_count.load(SeqCst) == 0;
                        if until <= Instant::now() || is_empty {
                            drained.push(version.slot);
                        }
                    }
                    State::Ending => ending.push(version.slot),
                    State::Waiting | State::Serving => {}
                }
            }
        }
        for &slot in &drained {
            self.retire(slot, Duration::ZERO, false)?;
        }
        for &slot in &ending {
            self.try_free(slot)?;
        }
        self.retired_backends.retain(|backend| Arc::strong_count(backend) > 1);
        Ok(is_any_draining || !ending.is_empty() || !drained.is_empty() || self.has_moves())
    }

    /// Takes an ending version's shard from each worker that is done with it. Once all workers
    /// have given theirs back, the version and its slot are freed.
    fn try_free(&mut self, slot: usize) -> Result<()> {
        let workers = self.command_queues.len();
        let replies = self.command(
            repeat_with(|| ShardSlot { slot, shard: None }),
            Worker::remove_shard_if_empty,
        );
        let removed = replies.into_iter().filter_map(|reply| reply.shard).count();
        let VersionLocation { entry, index } = self.locate(slot)?;
        entry.versions[index].shards_removed += removed;
        if entry.versions[index].shards_removed < workers {
            return Ok(());
        }

        let chain = entry.versions.remove(index).chain;
        for counters in &chain.counters {
            entry.freed_counters.absorb(counters);
        }
        if entry.versions.is_empty() {
            self.chains.remove(&chain.number);
            self.shared.flow_statistics.forget(chain.number);
        }
        self.log_queue.assign(slot, None);
        self.slots[slot] = None;
        self.retired_backends.extend(chain.backends.iter().cloned());
        Ok(())
    }

    /// Has the workers start to read frames from the network interfaces, in packet mode.
    pub(crate) fn open_ports(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_open_ports, true) {
            return Ok(());
        }
        let results = self.command(repeat(Ok(())), Worker::open_ports);
        for result in results {
            result?;
        }
        Ok(())
    }
}
