//! The new daemon's side of a reload. Until the commit its workers are frozen, and it disturbs
//! nothing that the old daemon uses.

use super::carried::{self, Early};
use super::channel::{Attachments, Channel};
use super::messages::{End, FromNew, FromOld, Greeting, PROTOCOL, SOCKET, SavedVersion};
use super::settling::set_activity;
use super::undelivered::Received;
use crate::chain::auto_isolation;
use crate::control::listeners::Listeners;
use crate::control::mode::Mode;
use crate::control::protocol::{LoadReply, TakeOverReport};
use crate::control::registry::{ChainRegistry, SavedState};
use crate::control::source::Source;
use crate::control::state::Control;
use crate::control::transfer::Importer;
use crate::datapath::shard::Terms;
use crate::datapath::worker::Activity;
use crate::image::{self, batch::Origin};
use crate::peers;
use crate::process::folder_lock::{self, FolderLock};
use crate::process::{settings, succession};
use crate::storage::ObjectStoreSettings;
use anyhow::{Context, Result, bail, ensure};
use mma::Descriptors;
use mma::pipe::Restorer;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;
use switch::Gateway;
use switch::stream::Carrier;
use switch::tap::Taps;

const USUAL_RELEASE_TIME: Duration = Duration::from_secs(1);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// The daemon that this one replaces.
pub(crate) struct Predecessor {
    channel: Channel,
    early: Option<Early>,
    peers: Option<peers::Early>,
    object_store: Option<ObjectStoreSettings>,
    files: Descriptors,
    versions: usize,
    tenants: Vec<String>,
    importer: Importer,
    /// By the slot of a version that the operator's new settings outdate, the one that replaces it.
    replaced: BTreeMap<usize, LoadReply>,
}

fn receive(channel: &mut Channel) -> Result<(FromOld, Attachments)> {
    match channel.receive()? {
        (FromOld::Failed(cause), _) => bail!("the old daemon cannot hand over: {cause}"),
        message => Ok(message),
    }
}

fn out_of_turn<T>() -> Result<T> {
    bail!("the old daemon spoke out of turn")
}

/// Whether the bitmaps of `FromOld::Copied` have this instance.
fn is_copied(sets: &[BTreeMap<usize, Vec<u64>>], Origin { slot, worker, id }: Origin) -> bool {
    let words = sets.get(worker as usize).and_then(|by_slot| by_slot.get(&(slot as usize)));
    let word = words.and_then(|words| words.get((id / u64::BITS) as usize));
    word.is_some_and(|word| word >> (id % u64::BITS) & 1 == 1)
}

impl Predecessor {
    /// Connects to the daemon that has the runtime folder, and returns a share in its lock too.
    pub(crate) fn connect(runtime_folder: &Path) -> Result<(Self, FolderLock)> {
        let stream = folder_lock::connect(runtime_folder, SOCKET);
        let mut channel = Channel::new(stream.context("cannot reach the old daemon")?);
        let (Greeting { protocol, image_format }, _) = channel.receive()?;
        ensure!(
            protocol <= PROTOCOL,
            "the running edgectl is newer: it hands over by protocol {protocol}, and this one knows up to {PROTOCOL}.\nTo go back to this one, stop the host and start it."
        );
        image::check_format(image_format)?;
        let (FromOld::Start(start), Attachments { mut files, .. }) = receive(&mut channel)? else {
            return out_of_turn();
        };
        let lock = FolderLock::shared(files.take(start.lock)?);
        let predecessor = Self {
            channel,
            early: Some(start.early),
            peers: start.peers,
            object_store: start.object_store,
            files,
            versions: start.versions,
            tenants: start.tenants,
            importer: Importer::default(),
            replaced: BTreeMap::new(),
        };
        Ok((predecessor, lock))
    }

    /// Takes a share in the old daemon's sockets or ports, and makes a gateway for each worker.
    pub(crate) fn open_network(
        &mut self,
        mode: Mode,
        workers: usize,
        taps: &Arc<Taps>,
    ) -> Result<(Listeners, Vec<Box<dyn Gateway>>)> {
        let early = self.early.as_mut().context("the network is open already")?;
        early.open_network(mode, workers, taps, &mut self.files)
    }

    /// Loads all that the old daemon serves, which goes on serving meanwhile.
    pub(crate) fn prepare(&mut self, control: &Control) -> Result<()> {
        control.unreleased.place();
        set_activity(&mut control.registry(), Activity::Frozen, &[]);
        control.peers.take_over_early(self.peers.take(), &mut self.files)?;
        if let Some((stores, settings)) =
            control.loader.options.stores.as_ref().zip(self.object_store.take())
        {
            stores.set_object_store(settings)?;
        }
        let early = self.early.take().context("the daemon is prepared already")?;
        early.restore(control, &mut control.registry(), &mut self.files)?;
        self.files = Descriptors::default();
        let mut asks_for_isolation = Vec::new();
        for _ in 0..self.versions {
            let (FromOld::Version(saved), attachments) = receive(&mut self.channel)? else {
                return out_of_turn();
            };
            asks_for_isolation.push((saved.slot, self.load_version(control, *saved, attachments)?));
        }
        for (slot, asks) in asks_for_isolation {
            self.replace_if_outdated(control, slot, asks)?;
        }
        settings::return_free_memory();
        control.registry().put_all_in_force()
    }

    /// Returns whether the version's own manifest chooses its isolation.
    fn load_version(
        &mut self,
        control: &Control,
        saved: SavedVersion,
        mut attachments: Attachments,
    ) -> Result<bool> {
        let source = saved.source.take_over(&mut attachments.files)?;
        let is_adopted = saved.host_slot.is_some();
        let mut bundle = if is_adopted { source.open_adopted()? } else { source.open()? };
        let asks_for_isolation = bundle.manifest.isolation.replace(saved.isolation).is_some();
        for _ in 0..saved.snapshots {
            let (FromOld::Snapshot, Attachments { bytes, .. }) = receive(&mut self.channel)? else {
                return out_of_turn();
            };
            bundle.snapshots.push(bytes);
        }
        let slot = control.load_again(bundle, source.into(), Some(saved.slot))?.slot;
        let mut registry = control.registry();
        let version = registry.version(slot)?;
        version.restore_state(saved.state);
        version.host_slot = saved.host_slot;
        version.chain.revision.store(saved.revision, SeqCst);
        self.importer.add_target(slot as u32, slot, version.chain.clone());
        Ok(asks_for_isolation)
    }

    /// If the chain's newest version is in this slot, and has other groups of the operator's or another
    /// isolation than this daemon would give it, loads a newer one.
    fn replace_if_outdated(&mut self, control: &Control, slot: usize, asks: bool) -> Result<()> {
        let (chain, source) = {
            let mut registry = control.registry();
            let version = registry.version(slot)?;
            let (chain, source) = (version.chain.clone(), version.source.clone());
            let newest = registry.chains[&chain.number].newest();
            let Some(source) = source.filter(|_| newest.is_some_and(|it| it.slot() == slot)) else {
                return Ok(());
            };
            (chain, source)
        };
        let default = || control.loader.options.isolation.unwrap_or_else(auto_isolation);
        let source: Arc<Source> = match source.renewed(&control.loader)? {
            Some(renewed) => renewed.into(),
            None if !asks && default() != chain.isolation => source,
            None => return Ok(()),
        };
        let loaded = control.load_again(source.open()?, source, None)?;
        let mut registry = control.registry();
        let version = registry.version(loaded.slot)?;
        version.restore_state(SavedState::Serving);
        version.chain.revision.store(chain.revision.load(SeqCst), SeqCst);
        self.replaced.insert(slot, loaded);
        Ok(())
    }

    /// Takes the instances, commits, and lets the workers serve. After an error the process must end at
    /// once, since the old daemon goes on.
    pub(crate) fn take_over(&mut self, control: &Control) -> Result<TakeOverReport> {
        let mut registry = control.registry();
        self.channel.send(&FromNew::Go)?;
        let mut undelivered = Received::default();
        let (end, connections) = self.receive_all(control, &mut registry, &mut undelivered)?;
        self.channel.send(&FromNew::Ready)?;
        let (FromOld::Commit, _) = receive(&mut self.channel)? else { return out_of_turn() };

        undelivered.deliver(&mut registry);
        set_activity(&mut registry, Activity::Serving, &[]);
        control.peers.resume();
        let pause_ns = pool::clock::now_ns().saturating_sub(end.paused_ns);
        let (instances, replaced) = (self.importer.count(), std::mem::take(&mut self.replaced));
        Ok(TakeOverReport { instances, connections, ended: end.ended, pause_ns, replaced })
    }

    /// Returns the last message, and the number of sockets that came.
    fn receive_all(
        &mut self,
        control: &Control,
        registry: &mut ChainRegistry,
        undelivered: &mut Received,
    ) -> Result<(Summary, usize)> {
        let mut pipes = Restorer::new(control.peers.doorbells());
        let all_tenants = control.loader.tenants().all.clone();
        let by_name = |name: &str| all_tenants.iter().find(|it| it.name == *name).cloned();
        // The last bytes of a tenant that has no chain any more are charged to another.
        let or_any = |name: &String| by_name(name).or(all_tenants.first().cloned());
        let tenants: Vec<_> = self.tenants.iter().map(or_any).collect();
        let mut connections = 0;
        loop {
            let (message, mut attachments) = receive(&mut self.channel)?;
            match message {
                FromOld::Images => {
                    let terms = Terms { clocks: Default::default(), peer: None };
                    let refused = self.importer.import(registry, attachments.bytes, terms)?;
                    if let Some((origin, refusal)) = refused.first() {
                        let name = &registry.version(origin.slot as usize)?.chain.manifest.name;
                        bail!("an instance of chain {name} cannot be taken over: {refusal}");
                    }
                }
                FromOld::Sync { connections } => {
                    succession::make_room_for_descriptors(connections);
                    self.channel.send(&FromNew::Synced)?;
                }
                FromOld::Copied(sets) => {
                    let sets: Vec<_> = sets.into_iter().map(BTreeMap::from_iter).collect();
                    self.importer.retain(registry, |origin| is_copied(&sets, origin));
                }
                FromOld::Streams => {
                    let mut sockets = 0;
                    let carrier = |pipe: &[u8]| {
                        if !pipe.is_empty() {
                            return Ok(Some(Carrier::Pipe(pipes.restore(pipe)?)));
                        }
                        sockets += 1;
                        Ok(Some(Carrier::Socket(attachments.files.take(sockets - 1)?)))
                    };
                    let tenant = |index: u32| tenants.get(index as usize)?.clone();
                    let lost = self.importer.import_streams(
                        registry,
                        attachments.bytes,
                        tenant,
                        carrier,
                    )?;
                    ensure!(
                        lost == 0 || self.versions == 0,
                        "its workers have no room for all the connections"
                    );
                    connections += sockets;
                }
                FromOld::Undelivered(items) => undelivered.add(items, attachments, &mut pipes)?,
                FromOld::End(end) => {
                    let End { late, machines, peers, forwarded_pipes, ended, paused_ns } = *end;
                    let (mut ends, mut rest) = (HashMap::new(), &attachments.bytes[..]);
                    for (name, size) in forwarded_pipes {
                        let saved = rest.split_off(..size).context("a pipe is cut short")?;
                        ends.insert(name, pipes.restore(saved)?);
                    }
                    control.peers.take_over(peers, |name| ends.remove(&name), by_name)?;
                    registry.publish_key_spaces();
                    machines.restore(registry, &self.importer, &mut attachments.files)?;
                    late.restore(control, registry, &mut attachments.files)?;
                    return Ok((Summary { ended, paused_ns }, connections));
                }
                _ => return out_of_turn(),
            }
        }
    }

    /// Starts the `acquire` thread, and gives it a moment. The old daemon may be stuck on the disk for
    /// any time, and this daemon's agent must not wait for that.
    pub(crate) fn start_acquiring(self, control: &Arc<Control>) -> Result<()> {
        let (channel, for_thread) = (self.channel, control.clone());
        thread::Builder::new()
            .name("acquire".into())
            .spawn(move || acquire(channel, &for_thread))?;
        control.unreleased.await_lifted_within(USUAL_RELEASE_TIME);
        Ok(())
    }
}

/// Waits until the old daemon has let go of what only one daemon may have, and takes that. This
/// daemon serves already, so a failure is only logged. A store that does not open is tried again.
fn acquire(mut channel: Channel, control: &Arc<Control>) {
    let _ = channel.receive::<FromOld>(); // or the old daemon has died, which does as well
    drop(channel);
    let open_stores = || control.loader.options.stores.as_ref().map_or(Ok(()), |it| it.acquire());
    let opened = open_stores();
    let mut are_stores_open = opened.is_ok();
    for error in [opened, carried::acquire(control)].into_iter().filter_map(Result::err) {
        control.loader.log.host_error(&format!("after the reload: {error:#}"));
    }
    control.unreleased.lift();
    while !are_stores_open {
        thread::sleep(STORE_RETRY_INTERVAL);
        are_stores_open = open_stores().is_ok();
    }
}

/// What is left of `End` to report.
struct Summary {
    ended: BTreeMap<String, usize>,
    paused_ns: u64,
}
