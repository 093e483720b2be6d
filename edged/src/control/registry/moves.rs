//! What the registry keeps for moves between hosts: which are under way, and the versions that have
//! been adopted from other hosts' snapshots.

use super::entry::State;
use super::{ChainEntry, ChainRegistry, VersionLocation};
use crate::chain::Chain;
use crate::control::steering::Subscriptions;
use anyhow::{Context, Result, bail, ensure};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// An adopted version outlasts the chain's last move by this long even if it is empty, since a drain
/// makes many moves.
const ADOPTED_GRACE: Duration = Duration::from_secs(10);

/// One chain's moves.
#[derive(Default)]
pub(super) struct Moves {
    /// How many are under way, to this host and from it.
    count: usize,
    is_sending: bool,
    ended: Option<Instant>,
}

impl Moves {
    pub(super) fn is_any_under_way(&self) -> bool {
        self.count > 0
    }
}

impl ChainEntry {
    /// The slots of the serving versions that have been adopted, each with its `host_slot`.
    pub(super) fn adopted(&self) -> impl Iterator<Item = (usize, usize)> {
        let serving = self.versions.iter().filter(|version| version.state == State::Serving);
        serving.filter_map(|version| Some((version.slot, version.host_slot?)))
    }

    /// The slots of the adopted versions that nothing needs any more.
    pub(super) fn unused_adopted(&self) -> impl Iterator<Item = usize> {
        let is_quiet = self.moves.ended.is_none_or(|ended| ended.elapsed() > ADOPTED_GRACE);
        let unused = self.versions.iter().filter(move |version| {
            let is_adopted = version.host_slot.is_some() && version.state == State::Serving;
            is_quiet && is_adopted && version.chain.instance_count.load(SeqCst) == 0
        });
        unused.map(|version| version.slot)
    }
}

impl ChainRegistry {
    pub(crate) fn has_moves(&self) -> bool {
        self.chains.values().any(|entry| entry.moves.is_any_under_way())
    }

    /// Returns the number of the chain whose `tenant/name` this is. The workers keep track of one
    /// export from a chain at a time.
    pub(crate) fn begin_move(&mut self, name: &str, is_sending: bool) -> Result<u32> {
        self.check_can_change()?;
        let number = self.number_of(name).ok().context("it does not serve the chain")?;
        let moves = &mut self.chains.get_mut(&number).context("the chain has gone")?.moves;
        ensure!(!(is_sending && moves.is_sending), "another move of the chain is under way");
        moves.count += 1;
        moves.is_sending |= is_sending;
        Ok(number)
    }

    pub(crate) fn end_move(&mut self, number: u32, is_sending: bool) {
        if let Some(ChainEntry { moves, .. }) = self.chains.get_mut(&number) {
            (moves.count, moves.ended) = (moves.count - 1, Some(Instant::now()));
            moves.is_sending &= !is_sending;
        }
    }

    pub(crate) fn subscriptions_of(&self, number: u32) -> Arc<Subscriptions> {
        self.chains.get(&number).map(|entry| entry.subscriptions.clone()).unwrap_or_default()
    }

    /// Makes the version in `slot`, which has just been added, the next older one to that in
    /// `base_slot`, and gives it the same state. If that one has ended meanwhile, this ends too.
    pub(crate) fn adopt(&mut self, slot: usize, base_slot: usize) -> Result<Arc<Chain>> {
        let VersionLocation { entry, index } = self.locate(slot)?;
        let is_base = |version: &super::Version| version.slot == base_slot && version.is_live();
        let Some(base_index) = entry.versions.iter().position(is_base) else {
            self.retire(slot, Duration::ZERO, false)?;
            bail!("the image is foreign: its revision has just been replaced");
        };
        let base = &entry.versions[base_index];
        let (state, host_slot) = (base.state, base.host_slot.unwrap_or(base_slot));
        let revision = base.chain.revision.load(SeqCst);
        let mut version = entry.versions.remove(index);
        (version.state, version.host_slot) = (state, Some(host_slot));
        let chain = version.chain.clone();
        chain.revision.store(revision, SeqCst);
        entry.versions.insert(base_index - usize::from(index < base_index), version);
        self.publish([chain.number]);
        Ok(chain)
    }
}
