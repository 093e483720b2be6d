//! The chains that a host has, with their versions. All changes to the workers go through it.
//!
//! A version is added, and waits. `switch` gives it the new clients, and the one before keeps those
//! that it has. `retire` says for how long, and `reap` frees a version once it has none.

mod steer;

use crate::bundle::manifest::Manifest;
use crate::chain::Chain;
use crate::control::claims::{self, Numbered, Wanted};
use crate::control::listeners::Listeners;
use crate::control::steering::{Editor, Subscriptions};
use crate::control::threads::WorkerHandle;
use crate::datapath::service::{Service, Standing};
use crate::datapath::worker::{CommandQueue, Common, ServiceSlot, VersionUpdate, Worker};
use crate::process::allocations::on_huge_pages;
use crate::telemetry::counters::Counters;
use crate::telemetry::log_queue::LogQueue;
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, ensure};
use pool::{WarmPool, scheduler};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use switch::Backend;
use switch::lookup::Subscribers;

/// With no more versions than these, a middlebox may spend some 10 MiB on each worker to be quicker.
const FEW: usize = 16;
/// Of one chain. Each is asked about each of its packets.
const MAX_DRAINING: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Serving,
    /// It serves the clients that it has, until then.
    Draining(Instant),
    Ending,
}

pub(crate) struct Version {
    pub chain: Arc<Chain>,
    slot: usize,
    state: State,
    subscribers: Arc<Subscribers>,
    /// Those of the workers' services that have been taken out.
    taken_out: usize,
}

/// One chain.
#[derive(Default)]
pub(crate) struct Lineage {
    /// In the order in which they were last switched to.
    pub versions: Vec<Version>,
    subscriptions: Arc<Subscriptions>,
    /// What the versions that are gone counted.
    pub past: Counters,
}

impl Lineage {
    pub(crate) fn serving(&self) -> impl DoubleEndedIterator<Item = &Version> {
        self.versions.iter().filter(|it| matches!(it.state, State::Serving | State::Draining(_)))
    }

    /// The one that takes new clients.
    pub(crate) fn newest(&self) -> Option<&Version> {
        self.serving().next_back()
    }

    fn standings(&self) -> impl Iterator<Item = VersionUpdate> {
        let serving: Vec<_> = self.serving().map(|version| version.slot).collect();
        self.versions.iter().map(move |version| {
            let at = serving.iter().position(|&slot| slot == version.slot);
            let standing = Standing {
                newest: serving.last().copied().unwrap_or(version.slot),
                older: at.and_then(|at| serving[..at].last().copied()),
                is_draining: matches!(version.state, State::Draining(_) | State::Ending),
                is_ending: version.state == State::Ending,
            };
            VersionUpdate { slot: version.slot, standing, subscribers: version.subscribers.clone() }
        })
    }
}

pub(crate) struct ChainRegistry {
    pub common: Arc<Common>,
    pub listeners: Listeners,
    /// By number.
    pub chains: BTreeMap<u32, Lineage>,
    pub editor: Editor,
    /// Whether its errors go to tenants.
    pub is_discreet: bool,
    command_queues: Vec<Arc<CommandQueue>>,
    log_queue: LogQueue,
    /// The number of the chain that has each.
    slots: Vec<Option<u32>>,
    /// How many tenants the workers' schedulers have.
    enrolled: usize,
    /// A socket may outlast its version, and no worker may be the last to hold its backend.
    lingering: Vec<Arc<Backend>>,
}

fn numbered(chain: &Chain) -> Numbered<'_> {
    (chain.number, &chain.manifest)
}

impl ChainRegistry {
    pub(crate) fn new(
        common: Arc<Common>,
        listeners: Listeners,
        handles: &[WorkerHandle],
        log_queue: LogQueue,
    ) -> Self {
        let command_queues = handles.iter().map(|handle| handle.commands.clone()).collect();
        let (chains, editor, is_discreet, slots, enrolled, lingering) = Default::default();
        Self {
            common,
            listeners,
            chains,
            editor,
            is_discreet,
            command_queues,
            log_queue,
            slots,
            enrolled,
            lingering,
        }
    }

    pub(crate) fn newest(&self) -> impl Iterator<Item = &Arc<Chain>> {
        self.chains.values().filter_map(Lineage::newest).map(|version| &version.chain)
    }

    pub(crate) fn serving(&self) -> Vec<Arc<Chain>> {
        self.chains.values().flat_map(Lineage::serving).map(|it| it.chain.clone()).collect()
    }

    /// `name` is `tenant/name`.
    pub(crate) fn number_of(&self, name: &str) -> Result<u32> {
        let is_it =
            |manifest: &Manifest| name.split_once('/') == Some((&manifest.tenant, &manifest.name));
        let all =
            self.chains.values().flat_map(|it| &it.versions).filter(|it| it.state != State::Ending);
        let found = all.map(|version| &version.chain).find(|chain| is_it(&chain.manifest));
        Ok(found.with_context(|| format!("there is no chain {name:?} on this host"))?.number)
    }

    fn locate(&mut self, slot: usize) -> Result<(&mut Lineage, usize)> {
        let number = self.slots.get(slot).copied().flatten();
        let found = number.and_then(|number| self.chains.get_mut(&number)).and_then(|lineage| {
            let at = lineage.versions.iter().position(|version| version.slot == slot)?;
            Some((lineage, at))
        });
        found.context("no such version")
    }

    pub(crate) fn version(&mut self, slot: usize) -> Result<&mut Version> {
        self.locate(slot).map(|(lineage, at)| &mut lineage.versions[at])
    }

    fn wanted<'a>(&self, serving: &'a [Arc<Chain>], new: &[Numbered<'a>]) -> Result<Wanted<'a>> {
        let checked: Vec<_> = serving.iter().map(|chain| numbered(chain)).collect();
        claims::gather(&self.listeners.mode, &checked, new, self.is_discreet)
    }

    /// Whether the chain could have the traffic that it claims.
    pub(crate) fn check(&self, new: Numbered) -> Result<()> {
        self.listeners.bind(&self.wanted(&self.serving(), &[new])?, 1).map(drop)
    }

    /// `pools` are one for each worker, and `tenants` all so far. Returns the version's slot.
    pub(crate) fn add(
        &mut self,
        chain: Arc<Chain>,
        pools: Vec<WarmPool>,
        tenants: &[Arc<Tenant>],
    ) -> Result<usize> {
        let room = self.common.room;
        let slot = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        ensure!(slot < room.versions, "this host has {slot} versions of chains already");
        let subscriptions =
            self.chains.get(&chain.number).map(|it| it.subscriptions.clone()).unwrap_or_default();
        let subscribers = Arc::new(subscriptions.for_version(&chain.manifest)?);
        let is_large = chain.manifest.is_middlebox() && slot < FEW;
        let service = |(worker, pool)| {
            let make = || Service::new(chain.clone(), slot, worker, pool, subscribers.clone());
            anyhow::Ok(ServiceSlot {
                slot,
                service: Some(Box::new(on_huge_pages(is_large, make)?)),
            })
        };
        let services = pools.into_iter().enumerate().map(service).collect::<Result<Vec<_>>>()?;

        if let Some(new @ [_, ..]) = tenants.get(self.enrolled..) {
            let accounts = || new.iter().map(|it| scheduler::Tenant::new(it.cpu_share())).collect();
            CommandQueue::run_on_each(
                &mut self.command_queues,
                std::iter::repeat_with(accounts),
                Worker::add_tenants,
            );
            self.enrolled = tenants.len();
        }
        self.log_queue.assign(slot, Some(chain.clone()));
        CommandQueue::run_on_each(&mut self.command_queues, services, Worker::add_service);
        self.slots.resize(self.slots.len().max(slot + 1), None);
        self.slots[slot] = Some(chain.number);
        let versions = &mut self.chains.entry(chain.number).or_default().versions;
        versions.push(Version { chain, slot, state: State::Waiting, subscribers, taken_out: 0 });
        Ok(slot)
    }

    /// Gives these versions their chains' new clients: all of them, or none.
    pub(crate) fn switch(&mut self, slots: &[usize]) -> Result<()> {
        let mut chains = Vec::new();
        for &slot in slots {
            let version = self.version(slot)?;
            ensure!(version.state != State::Ending, "that version has ended");
            chains.push(version.chain.clone());
        }
        let (serving, new) =
            (self.serving(), chains.iter().map(|it| numbered(it)).collect::<Vec<_>>());
        let wanted = self.wanted(&serving, &new)?;
        let bound = self.listeners.bind(&wanted, self.command_queues.len())?;
        for &slot in slots {
            let (lineage, at) = self.locate(slot)?;
            lineage.versions[at].state = State::Serving;
            lineage.versions[at..].rotate_left(1);
        }
        self.publish(chains.iter().map(|chain| chain.number));
        self.listeners.claim(&wanted, bound, &mut self.command_queues)
    }

    /// The version ends after this long, or once it has no clients. Without a newer one, it ends now.
    pub(crate) fn retire(&mut self, slot: usize, drain: Duration) -> Result<()> {
        let (lineage, at) = self.locate(slot)?;
        let is_newest = lineage.newest().is_some_and(|newest| newest.slot == slot);
        let version = &mut lineage.versions[at];
        version.state = match version.state {
            State::Serving | State::Draining(_) if !is_newest && !drain.is_zero() => {
                State::Draining(Instant::now() + drain)
            }
            _ => State::Ending,
        };
        let number = version.chain.number;
        let has_heir = lineage.versions.iter().any(|it| it.state == State::Serving);
        let draining =
            lineage.versions.iter_mut().filter(|it| matches!(it.state, State::Draining(_)));
        for version in draining.rev().skip(if has_heir { MAX_DRAINING } else { 0 }) {
            version.state = State::Ending;
        }
        self.publish([number]);
        self.release_claims()
    }

    fn release_claims(&mut self) -> Result<()> {
        let serving = self.serving();
        let wanted = self.wanted(&serving, &[])?;
        self.listeners.claim(&wanted, Vec::new(), &mut self.command_queues)
    }

    /// Returns whether any version is still on its way out.
    pub(crate) fn reap(&mut self) -> Result<bool> {
        let (mut drained, mut ending, mut is_draining) = (Vec::new(), Vec::new(), false);
        for version in self.chains.values().flat_map(|lineage| &lineage.versions) {
            let is_empty = || version.chain.live.load(SeqCst) == 0;
            match version.state {
                State::Draining(end) if end <= Instant::now() || is_empty() => {
                    drained.push(version.slot)
                }
                State::Draining(_) => is_draining = true,
                State::Ending => ending.push(version.slot),
                _ => {}
            }
        }
        drained.iter().try_for_each(|&slot| self.retire(slot, Duration::ZERO))?;
        ending.iter().try_for_each(|&slot| self.free(slot))?;
        self.lingering.retain(|backend| Arc::strong_count(backend) > 1);
        Ok(is_draining || drained.len() + ending.len() > 0)
    }

    /// As far as the workers are done with it.
    fn free(&mut self, slot: usize) -> Result<()> {
        let workers = self.command_queues.len();
        let taken = CommandQueue::run_on_each(
            &mut self.command_queues,
            (0..workers).map(|_| ServiceSlot { slot, service: None }),
            Worker::remove_service_if_empty,
        );
        let (lineage, at) = self.locate(slot)?;
        lineage.versions[at].taken_out +=
            taken.into_iter().filter_map(|removed| removed.service).count();
        if lineage.versions[at].taken_out == workers {
            let chain = lineage.versions.remove(at).chain;
            chain.counters.iter().for_each(|counters| lineage.past.absorb(counters));
            if lineage.versions.is_empty() {
                self.chains.remove(&chain.number);
                self.common.flow_statistics.forget(chain.number);
            }
            self.log_queue.assign(slot, None);
            self.slots[slot] = None;
            self.lingering.extend(chain.backends.iter().cloned());
        }
        Ok(())
    }

    /// Lets frames in from the ports.
    pub(crate) fn open(&mut self) -> Result<()> {
        Ok(CommandQueue::run_on_each(
            &mut self.command_queues,
            std::iter::repeat(Ok(())),
            Worker::open_ports,
        )
        .into_iter()
        .collect::<nix::Result<()>>()?)
    }
}
