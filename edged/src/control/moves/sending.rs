//! The source's side of a move: the connection to the target, and the steps that keys and clients share.

use super::UnderWay;
use super::channel::Channel;
use super::messages::{BatchHeader, FromSource, FromTarget, Offer, Subject};
use super::versions::{self, Live, Pinned};
use crate::control::state::Control;
use crate::control::transfer::Exporter;
use crate::datapath::shard::Filter;
use crate::datapath::worker::Patience;
use crate::image::batch::{Image, Origin};
use crate::image::{self, processor::Processor};
use crate::telemetry::log::printable;
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result, bail};
use pool::clock;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// How long the target may stall: while it loads snapshots, and then while clients wait.
const LOAD_TIMEOUT: Duration = Duration::from_secs(60);
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_POLL_INTERVAL: Duration = Duration::from_micros(50);
const LAST_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The most of the target's reason that is passed on, in bytes.
const MAX_REASON_SIZE: usize = 500;

const MICRO_VM: &str = "a microVM cannot be parked, so it cannot move";
pub(super) const BUSY: &str = "an instance is at work, and does not come to rest";

pub(super) struct Sender<'a> {
    pub control: &'a Control,
    pub exporter: Exporter,
    /// The slots of the versions that the target takes.
    pub accepted: Vec<usize>,
    /// By slot, why a version's instances cannot go.
    pub refused: BTreeMap<usize, String>,
    target: &'a str,
    tenant: Arc<Tenant>,
    channel: Channel,
    /// The subscribers' names by id, from when an image first needs one.
    subscribers: Option<HashMap<u32, String>>,
    /// What the next commit has to repeat.
    nonce: u64,
    _pinned: Vec<Pinned>,
    pub under_way: UnderWay<'a>,
}

fn quote(reason: &str) -> String {
    printable(&reason.as_bytes()[..reason.floor_char_boundary(MAX_REASON_SIZE)])
}

fn receive(channel: &mut Channel) -> Result<FromTarget> {
    match channel.receive()? {
        (FromTarget::Refused(reason), _) => bail!("{}", quote(&reason)),
        (message, _) => Ok(message),
    }
}

fn out_of_turn<T>() -> Result<T> {
    bail!("it answered out of turn")
}

/// Returns the slots that the target has refused, with its reasons.
fn offer(channel: &mut Channel, offer: Offer, pinned: &[Pinned]) -> Result<BTreeMap<u32, String>> {
    channel.set_timeout(LOAD_TIMEOUT)?;
    channel.send(&FromSource::Format(image::FORMAT), &[])?;
    channel.send(&FromSource::Offer(offer.into()), &[])?;
    let FromTarget::Wanted(slots) = receive(channel)? else { return out_of_turn() };
    let wanted = pinned.iter().filter(|it| slots.contains(&(it.version.slot as u32)));
    for snapshot in wanted.flat_map(|it| &it.snapshots) {
        channel.send(&FromSource::Snapshot, &snapshot.bytes()?)?;
    }
    let FromTarget::Accepted { refused } = receive(channel)? else { return out_of_turn() };
    channel.set_timeout(STALL_TIMEOUT)?;
    Ok(refused)
}

impl<'a> Sender<'a> {
    /// Agrees with the target on the versions that have instances now. No client waits meanwhile.
    pub fn connect(
        control: &'a Control,
        chain: &str,
        target: &'a str,
        subject: Subject,
    ) -> Result<Self> {
        let under_way = UnderWay::begin(control, chain, true)?;
        let all = versions::live(control, under_way.number);
        let tenant =
            all.first().context("this host does not serve the chain")?.chain.tenant.clone();
        let in_use = all.into_iter().filter(|it| it.chain.instance_count.load(SeqCst) > 0);
        let (parking, others) = in_use.partition::<Vec<_>, _>(|it| it.chain.can_park());
        let pinned = parking.into_iter().map(Live::pin).collect::<Result<Vec<_>>>()?;

        let mut channel = Channel::new(control.peers.connect(target)?);
        let description = Offer {
            chain: chain.into(),
            subject,
            processor: Processor::of_this_host(),
            versions: pinned.iter().map(Pinned::offer).collect(),
            hosts: control.loader.options.key_spaces.membership.others(),
        };
        let by_target = offer(&mut channel, description, &pinned)?;
        let mut refused: BTreeMap<_, _> =
            others.iter().map(|it| (it.slot, MICRO_VM.into())).collect();
        let offered = pinned.iter().map(|it| it.version.slot);
        let with_reason = |slot| Some((slot, quote(by_target.get(&(slot as u32))?)));
        refused.extend(offered.clone().filter_map(with_reason));
        let accepted: Vec<_> = offered.filter(|slot| !refused.contains_key(slot)).collect();

        let filter = match subject {
            Subject::Keys { partition, .. } => Filter::Partition(partition),
            Subject::Clients { .. } => Filter::WithoutSockets,
        };
        Ok(Self {
            control,
            exporter: Exporter::new(&mut control.registry(), &accepted, filter),
            accepted,
            refused,
            target,
            tenant,
            channel,
            subscribers: None,
            nonce: 0,
            _pinned: pinned,
            under_way,
        })
    }

    /// Parks the held instances as they come to rest. Returns those that have not within `patience`.
    pub fn settle(&mut self, patience: Duration) -> Vec<Origin> {
        let (deadline, mut interval) = (Instant::now() + patience, FIRST_POLL_INTERVAL);
        loop {
            let is_last = Instant::now() >= deadline;
            let patience = if is_last { Patience::Wait } else { Patience::WaitForBackends };
            let busy = self.exporter.settle(&mut self.control.registry(), patience);
            if busy.is_empty() || is_last {
                return busy;
            }
            std::thread::sleep(interval);
            interval = LAST_POLL_INTERVAL.min(2 * interval);
        }
    }

    /// Sends the images of the members that are parked, and that the target does not have yet.
    pub fn send_images(&mut self) -> Result<()> {
        let Self { control, exporter, channel, subscribers, under_way, .. } = self;
        while exporter.write_images(&mut control.registry())? {
            exporter.take_batches(|batch| {
                let ids = Image::all(batch).map(|image| image.record.client.subscriber);
                let named = ids.filter(|&id| id != 0).filter_map(|id| {
                    let all =
                        || control.registry().subscriptions_of(under_way.number).names_by_id();
                    Some((id, subscribers.get_or_insert_with(all).get(&id)?.clone()))
                });
                let (now_ns, wall_ns) = (clock::now_ns(), clock::wall_ns());
                let header = BatchHeader { now_ns, wall_ns, subscribers: named.collect() };
                channel.send(&FromSource::Images(header), batch)
            })?;
        }
        Ok(())
    }

    /// Waits until the target has all the images. Returns the members that it has refused.
    pub fn prepare(&mut self) -> Result<Vec<(Origin, String)>> {
        self.channel.send(&FromSource::Prepare, &[])?;
        let FromTarget::Ready { refused, nonce } = receive(&mut self.channel)? else {
            return out_of_turn();
        };
        self.nonce = nonce;
        if refused.is_empty() {
            return Ok(Vec::new());
        }
        // An early image's instance may have ended since, and is no loss.
        let reasons: HashMap<_, _> = refused.into_iter().collect();
        let with_reason = |origin| Some((origin, quote(reasons.get(&origin)?)));
        Ok(self.exporter.members().into_iter().filter_map(with_reason).collect())
    }

    /// Ends this host's copies, but for those that are `refused`, and has the target run its own. With
    /// `forwards`, the clients' packets follow them. Returns how many instances have left, and whether
    /// they are known to have arrived.
    pub fn commit(&mut self, refused: &[Origin], forwards: bool) -> (usize, Result<()>) {
        let peers = &self.control.peers;
        let peer = peers.number_of(self.target).ok().filter(|_| forwards);
        let (instances, streams) =
            self.exporter.depart(&mut self.control.registry(), refused, peer);
        let count = instances.len();
        // Without tickets the streams are reset, and the instances still move.
        let tickets = peers.detach(streams.carriers, self.target, &self.tenant).unwrap_or_default();
        let commit = FromSource::Commit { nonce: self.nonce, instances, streams: tickets };
        let sent = self.channel.send(&commit, &streams.bytes);
        let done = sent.and_then(|()| match receive(&mut self.channel)? {
            FromTarget::Done => Ok(()),
            _ => out_of_turn(),
        });
        (count, done)
    }

    /// Lets the instances that are still held go on here, and returns how many those are.
    pub fn release(&mut self) -> usize {
        self.exporter.release(&mut self.control.registry()).len()
    }
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        self.release();
    }
}
