//! The old daemon's side of a reload. It waits for a successor on a thread of its own.

use super::carried::{self, Early, Late};
use super::channel::{Channel, numbers_of};
use super::machines::Machines;
use super::messages::{End, FromNew, FromOld, Greeting, PROTOCOL, SavedVersion, Start};
use super::settling::{Settling, Successor, set_activity};
use super::undelivered::Taken;
use crate::chain::Chain;
use crate::control::registry::{self, ChainRegistry, SavedState};
use crate::control::source::Source;
use crate::control::state::Control;
use crate::control::transfer::Exporter;
use crate::datapath::shard::Filter;
use crate::datapath::worker::{Activity, Worker};
use crate::image;
use crate::process::folder_lock::FolderLock;
use crate::process::succession;
use anyhow::{Context, Result, bail, ensure};
use mma::Descriptors;
use pool::NamedSnapshot;
use std::iter::repeat;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long the successor may stall once it has said `Go`, and once clients are waiting.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const FROZEN_STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to wait for moves to finish, and for versions that are ending.
const QUIET_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

static HAS_HANDED_OVER: AtomicBool = AtomicBool::new(false);

/// Whether a successor serves in this daemon's place. Nothing may be cleaned up then, since the
/// successor has it.
pub(crate) fn has_handed_over() -> bool {
    HAS_HANDED_OVER.load(SeqCst)
}

/// A version that is to be handed over.
struct Version {
    slot: usize,
    state: SavedState,
    host_slot: Option<usize>,
    chain: Arc<Chain>,
    source: Arc<Source>,
}

struct Link<'a> {
    channel: &'a mut Channel,
    control: &'a Control,
}

impl Successor for Link<'_> {
    fn send_images(&mut self, batch: &[u8]) -> Result<()> {
        self.channel.send_with(&FromOld::Images, batch, &[])
    }

    fn sync(&mut self) -> Result<()> {
        let connections =
            self.control.loader.tenants().all.first().map_or(0, |it| it.host_connections());
        self.channel.send(&FromOld::Sync { connections })?;
        let (FromNew::Synced, _) = self.channel.receive()? else {
            bail!("it answered out of turn")
        };
        Ok(())
    }
}

/// Serves successors one after another, and ends the process once one has taken over.
pub(crate) fn serve_successors(control: &Control, listener: &UnixListener, lock: &FolderLock) -> ! {
    loop {
        let Ok((stream, _)) = listener.accept() else {
            sleep(POLL_INTERVAL);
            continue;
        };
        let mut channel = Channel::new(stream);
        let Err(error) = hand_over(control, &mut channel, lock) else { finish(control, channel) };
        control.registry().is_handing_over = false;
        let _ = channel.set_timeout(Some(POLL_INTERVAL));
        let _ = channel.send(&FromOld::Failed(format!("{error:#}")));
    }
}

/// Returns once the reload has committed. After an error this daemon serves as before.
fn hand_over(control: &Control, channel: &mut Channel, lock: &FolderLock) -> Result<()> {
    channel.send(&Greeting { protocol: PROTOCOL, image_format: image::FORMAT })?;
    control.await_release()?;
    let versions = stop_changes(control)?;
    let slots: Vec<_> = versions.iter().map(|version| version.slot).collect();
    let mut files = Descriptors::default();
    let early = Early::collect(control, &mut control.registry(), &mut files)?;
    let start = Start {
        lock: files.add(lock)?,
        early,
        peers: control.peers.hand_over_early(&mut files)?,
        object_store: control
            .loader
            .options
            .stores
            .as_ref()
            .and_then(|it| it.object_store_settings()),
        versions: versions.len(),
        tenants: control.loader.tenants().all.iter().map(|it| it.name.clone()).collect(),
    };
    channel.send_with(&FromOld::Start(start.into()), &[], &numbers_of(&files))?;
    drop(files);
    let mut snapshots = Vec::new();
    for version in versions {
        snapshots.extend(send_version(channel, version)?);
    }
    let (FromNew::Go, _) = channel.receive()? else { bail!("it answered out of turn") };

    channel.set_timeout(Some(STALL_TIMEOUT))?;
    let mut registry = control.registry();
    let mut taken = Taken::default();
    let result = give_instances(control, &mut registry, channel, &slots, &mut taken);
    if result.is_ok() {
        HAS_HANDED_OVER.store(true, SeqCst);
        control.peers.release();
        registry.command(repeat(()), Worker::close_streams);
        taken.close();
    } else {
        taken.give_back(&mut registry);
        set_activity(&mut registry, Activity::Serving, &[]);
        control.peers.resume();
    }
    result
}

/// Lets go of all that the successor now has, and ends the process. Its clean-up must not hold up the
/// successor's workers, which have the same cores.
fn finish(control: &Control, mut channel: Channel) -> ! {
    carried::release(control);
    if let Some(stores) = &control.loader.options.stores {
        stores.finish();
    }
    let _ = channel.send(&FromOld::Released);
    succession::step_aside();
    pool::end_sandboxes_one_by_one();
    std::process::exit(0)
}

/// Waits until no move is under way and no version is ending, keeps it so, and lists the versions.
fn stop_changes(control: &Control) -> Result<Vec<Version>> {
    let deadline = Instant::now() + QUIET_TIMEOUT;
    loop {
        let mut registry = control.registry();
        registry.reap()?;
        let all = || registry.chains.values().flat_map(|entry| &entry.versions);
        if !registry.has_moves() && all().all(|version| version.saved_state().is_some()) {
            let versions = all().map(describe).collect();
            registry.is_handing_over = true;
            return versions;
        }
        ensure!(Instant::now() < deadline, "it is still moving instances, or ending a version");
        drop(registry);
        sleep(POLL_INTERVAL);
    }
}

fn describe(version: &registry::Version) -> Result<Version> {
    Ok(Version {
        slot: version.slot(),
        state: version.saved_state().context("a version is ending")?,
        host_slot: version.host_slot,
        chain: version.chain.clone(),
        source: version.source.clone().context("a version is being loaded")?,
    })
}

/// Returns the version's snapshots, which stay the same for as long as they are kept.
fn send_version(channel: &mut Channel, version: Version) -> Result<Vec<NamedSnapshot>> {
    let Version { slot, state, host_slot, chain, source } = version;
    let snapshots = chain.snapshots()?;
    let mut files = Descriptors::default();
    let saved = SavedVersion {
        slot,
        state,
        revision: chain.revision.load(SeqCst),
        isolation: chain.isolation,
        source: source.hand_over(&mut files)?,
        snapshots: snapshots.len(),
        host_slot,
    };
    channel.send_with(&FromOld::Version(saved.into()), &[], &numbers_of(&files))?;
    for snapshot in &snapshots {
        channel.send_with(&FromOld::Snapshot, &snapshot.bytes()?, &[])?;
    }
    Ok(snapshots)
}

/// Stops the workers, sends all that they have, and commits.
fn give_instances(
    control: &Control,
    registry: &mut ChainRegistry,
    channel: &mut Channel,
    slots: &[usize],
    taken: &mut Taken,
) -> Result<()> {
    let losses = control.peers.losses();
    let mut exporter = Exporter::new(registry, slots, Filter::All);
    let successor = &mut Link { channel, control };
    let mut settling =
        Settling { registry, exporter: &mut exporter, successor, slots, ended: Default::default() };
    let paused_ns = settling.freeze(ChainRegistry::pause_peers, || control.peers.resume())?;
    let ended = settling.count_ended()?;

    channel.set_timeout(Some(FROZEN_STALL_TIMEOUT))?;
    channel.send(&FromOld::Copied(exporter.copied(registry, slots)?))?;
    taken.take(registry);
    exporter.all_streams(registry, |bytes, sockets| {
        channel.send_with(&FromOld::Streams, bytes, sockets)
    })?;
    taken.send(channel)?;
    let mut files = Descriptors::default();
    let (mut pipes, mut forwarded_pipes) = (Vec::new(), Vec::new());
    let peers = control.peers.hand_over(|end| {
        let start = pipes.len();
        end.save(&mut pipes);
        forwarded_pipes.push((end.as_raw(), pipes.len() - start));
    });
    // The successor could not tell that partition's instances from those that have come since.
    ensure!(control.peers.losses() == losses, "it has just lost a partition. Try again.");
    let late = Late::collect(control, registry, &mut files)?;
    let machines = Machines::collect(registry, &mut files)?;
    let end = End { machines, late, peers, forwarded_pipes, ended, paused_ns };
    channel.send_with(&FromOld::End(end.into()), &pipes, &numbers_of(&files))?;
    let (FromNew::Ready, _) = channel.receive()? else { bail!("it answered out of turn") };
    channel.send(&FromOld::Commit)
}
