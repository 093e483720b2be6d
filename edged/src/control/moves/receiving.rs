//! The target's side of a move, which has a thread of its own.

use super::UnderWay;
use super::channel::Channel;
use super::messages::{BatchHeader, FromSource, FromTarget, Offer, Subject};
use super::versions::{self, Live, Match, Pinned};
use crate::control::state::Control;
use crate::control::transfer::{Importer, Translation};
use crate::datapath::shard::{Refusal, Terms};
use crate::image::batch::{Clocks, Origin};
use crate::image::{self, processor::Processor};
use crate::keys::{self, KeySpace, MAX_HOSTS, Owner, Partition};
use crate::peers::StreamTicket;
use anyhow::{Context, Result, bail, ensure};
use pool::clock;
use std::collections::{BTreeMap, HashSet};
use std::iter::once;
use std::sync::Arc;
use std::time::{Duration, Instant};
use switch::stream::Carrier;

/// How long this host's table of owners may be behind the source's.
const TABLE_TIMEOUT: Duration = Duration::from_secs(1);
const TABLE_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// More versions than any chain has.
const MAX_VERSIONS: usize = 256;

/// Has this host take the moves that others make to it.
pub(crate) fn take_moves(control: &Arc<Control>) {
    let weak = Arc::downgrade(control);
    control.peers.on_move(move |source, tls| {
        let Some(control) = weak.upgrade() else { return };
        let mut channel = Channel::new(tls);
        if let Err(error) = take_move(&control, &source, &mut channel) {
            channel.close_with(&FromTarget::Refused(format!("{error:#}")));
        }
    });
}

fn out_of_turn<T>() -> Result<T> {
    bail!("a message of the move came out of turn")
}

fn take_move(control: &Control, source: &str, channel: &mut Channel) -> Result<()> {
    let (FromSource::Format(format), _) = channel.receive()? else { return out_of_turn() };
    image::check_format(format)?;
    let (FromSource::Offer(offer), _) = channel.receive()? else { return out_of_turn() };
    ensure!(
        offer.versions.len() <= MAX_VERSIONS && offer.hosts.len() <= MAX_HOSTS,
        "the image is damaged: it names too many versions or hosts"
    );
    let under_way = UnderWay::begin(control, &offer.chain, false)?;
    let own = versions::live(control, under_way.number);
    let newest = own.first().context("it does not serve the chain")?.clone();
    let keys = check_subject(control, source, offer.subject, &newest)?;

    let peer = control.peers.number_of(source)?;
    let membership = &control.loader.options.key_spaces.membership;
    let others = offer.hosts.iter().map(|host| membership.find(host).unwrap_or(peer));
    let mut importer = Importer::default();
    importer.translation = Some(Translation {
        hosts: once(peer).chain(others).collect(),
        subscribers: Default::default(),
        partition: keys.as_ref().map(|keys| keys.partition),
    });
    let _pinned = match_versions(control, channel, &offer, &own, &mut importer)?;

    let mut arrivals = Arrivals { control, newest, peer, keys, importer, refused: Vec::new() };
    let result = arrivals.receive(channel);
    arrivals.importer.retain(&mut control.registry(), |_| false);
    result
}

/// The partition that is coming, and its epoch on the source.
struct Keys {
    space: Arc<KeySpace>,
    partition: Partition,
    epoch: u64,
}

fn check_subject(
    control: &Control,
    source: &str,
    subject: Subject,
    Live { chain, .. }: &Live,
) -> Result<Option<Keys>> {
    let (partition, epoch) = match subject {
        Subject::Keys { partition, epoch } => (partition, epoch),
        Subject::Clients { is_socket_mode } => {
            let is_same_mode = control.registry().listeners.mode.is_sockets() == is_socket_mode;
            ensure!(is_same_mode, "one host is in packet mode, and the other in socket mode");
            return Ok(None);
        }
    };
    let space = chain.key_space.clone().context("the image is foreign: the chain has no keys")?;
    let membership = &control.loader.options.key_spaces.membership;
    let expected = Owner { host: source.into(), epoch, next: Some(membership.name().into()) };
    let deadline = Instant::now() + TABLE_TIMEOUT;
    while space.owner(partition).as_ref() != Some(&expected) {
        ensure!(
            Instant::now() < deadline,
            "the image is foreign: partition {partition} is not being moved here from {source} in epoch {epoch}"
        );
        std::thread::sleep(TABLE_POLL_INTERVAL);
    }
    ensure!(membership.has_lease(), "it has no lease");
    if let Some(store) = chain.storage() {
        store.prefetch(partition)?;
    }
    Ok(Some(Keys { space, partition, epoch }))
}

/// Gives the importer a version for each offered one that this host can run, and tells the source of the
/// others.
fn match_versions(
    control: &Control,
    channel: &mut Channel,
    offer: &Offer,
    own: &[Live],
    importer: &mut Importer,
) -> Result<Vec<Pinned>> {
    let processor = Processor::of_this_host();
    let find = |offered| {
        processor.check_can_follow(&offer.processor)?;
        versions::find(own, offered, offer.subject)
    };
    let matches: Vec<_> = offer.versions.iter().map(|it| (it, find(it))).collect();
    let wanted = matches.iter().filter(|(_, found)| matches!(found, Ok(Match::NeedsSnapshots(_))));
    channel.send(&FromTarget::Wanted(wanted.map(|(offered, _)| offered.slot).collect()), &[])?;

    let (mut all_pinned, mut refused) = (Vec::new(), BTreeMap::new());
    for (offered, found) in matches {
        let pinned = match found {
            Ok(Match::Same(pinned)) => Ok(pinned),
            Ok(Match::NeedsSnapshots(base)) => {
                let receive = |_| match channel.receive()? {
                    (FromSource::Snapshot, bytes) => Ok(bytes),
                    _ => out_of_turn(),
                };
                let snapshots = offered.snapshots.iter().map(receive).collect::<Result<_>>()?;
                versions::adopt(control, &base, offered, snapshots)
            }
            Err(error) => Err(error),
        };
        match pinned {
            Ok(pinned) => {
                importer.add_target(
                    offered.slot,
                    pinned.version.slot,
                    pinned.version.chain.clone(),
                );
                all_pinned.push(pinned);
            }
            Err(error) => drop(refused.insert(offered.slot, format!("{error:#}"))),
        }
    }
    channel.send(&FromTarget::Accepted { refused }, &[])?;
    Ok(all_pinned)
}

/// The instances that have come, and wait for a commit.
struct Arrivals<'a> {
    control: &'a Control,
    newest: Live,
    /// The source's number.
    peer: u16,
    keys: Option<Keys>,
    importer: Importer,
    refused: Vec<(Origin, Refusal)>,
}

impl Arrivals<'_> {
    /// A partition comes in one commit. Clients come in any number, until the source closes the
    /// connection.
    fn receive(&mut self, channel: &mut Channel) -> Result<()> {
        let mut last_nonce = None;
        loop {
            let (message, expected) = (channel.receive()?, last_nonce.take());
            match message {
                (FromSource::Images(header), batch) => self.import(&header, batch)?,
                (FromSource::Prepare, _) => {
                    let nonce = *last_nonce.insert(u64::from_le_bytes(keys::random()?));
                    channel
                        .send(&FromTarget::Ready { refused: self.take_refused(), nonce }, &[])?;
                }
                (FromSource::Commit { nonce, instances, streams }, records) => {
                    ensure!(
                        expected == Some(nonce),
                        "the image is foreign: its commit is another move's"
                    );
                    self.commit(&HashSet::from_iter(instances), streams, records)?;
                    channel.send(&FromTarget::Done, &[])?;
                    if self.keys.is_some() {
                        return channel.flush();
                    }
                }
                _ => return out_of_turn(),
            }
        }
    }

    /// The instances that were refused, or have ended here, since the last call.
    fn take_refused(&mut self) -> Vec<(Origin, String)> {
        let ended = self.importer.take_ended(&mut self.control.registry());
        let ended = ended.into_iter().map(|origin| (origin, Refusal::Ended));
        self.refused.drain(..).chain(ended).map(|(origin, why)| (origin, why.to_string())).collect()
    }

    fn import(&mut self, header: &BatchHeader, batch: Vec<u8>) -> Result<()> {
        let shift_ns = clock::now_ns().wrapping_sub(header.now_ns).cast_signed();
        let clocks =
            Clocks { shift_ns, sender_wall_lead_ns: header.wall_ns.saturating_sub(header.now_ns) };
        let registry = &mut self.control.registry();
        if let Some(translation) = &mut self.importer.translation {
            let own = registry.subscriptions_of(self.newest.chain.number);
            let ids =
                header.subscribers.iter().filter_map(|(&id, name)| Some((id, own.id_of(name)?)));
            translation.subscribers = ids.collect();
        }
        let refused =
            self.importer.import(registry, batch, Terms { clocks, peer: Some(self.peer) })?;
        self.refused.extend(refused);
        Ok(())
    }

    fn commit(
        &mut self,
        instances: &HashSet<Origin>,
        streams: Vec<StreamTicket>,
        records: Vec<u8>,
    ) -> Result<()> {
        let (peers, tenant) = (&self.control.peers, &self.newest.chain.tenant);
        let registry = &mut self.control.registry();
        self.importer.retain(registry, |origin| instances.contains(&origin));
        if !records.is_empty() {
            let mut ends = streams.into_iter().map(|ticket| peers.attach(ticket, tenant).ok());
            let carrier = |_: &[u8]| Ok(ends.next().flatten().map(Carrier::Pipe));
            self.importer.import_streams(registry, records, |_| None, carrier)?;
        }
        if let Some(Keys { space, partition, epoch }) = &self.keys {
            space.receive(*partition, *epoch)?;
        }
        self.importer.activate(registry);
        Ok(())
    }
}
