//! Matches the source's versions of a chain with the target's.
//!
//! An image holds its instance's differences from the source's snapshots. The target has taken its own,
//! which differ, since each init gets a random seed. The target then *adopts* the
//! source's: it loads the same revision once more, from those snapshots. An adopted version takes no
//! new clients, and ends when its instances have.

use super::messages::{OfferedVersion, Subject};
use crate::chain::Chain;
use crate::control::source::Source;
use crate::control::state::Control;
use anyhow::{Context, Result, ensure};
use pool::NamedSnapshot;
use sha2::{Digest, Sha256};
use std::sync::Arc;

/// The most adopted versions that one chain may have on a host.
const MAX_ADOPTED: usize = 16;

/// A version that is serving or draining.
#[derive(Clone)]
pub(super) struct Live {
    pub slot: usize,
    pub chain: Arc<Chain>,
    source: Arc<Source>,
    is_adopted: bool,
}

/// A version whose snapshots stay as they are.
pub(super) struct Pinned {
    pub version: Live,
    pub snapshots: Vec<NamedSnapshot>,
}

pub(super) enum Match {
    Same(Pinned),
    /// This version is of the same revision, but has other snapshots.
    NeedsSnapshots(Live),
}

/// The versions of the chain with this number, newest first.
pub(super) fn live(control: &Control, number: u32) -> Vec<Live> {
    let registry = control.registry();
    let versions = registry.chains.get(&number).into_iter().flat_map(|it| it.live_versions().rev());
    let live = versions.filter_map(|version| {
        Some(Live {
            slot: version.slot,
            chain: version.chain.clone(),
            source: version.source.clone()?,
            is_adopted: version.host_slot.is_some(),
        })
    });
    live.collect()
}

impl Live {
    /// A revision's number would not do: it also changes with a chain's placement, and each host learns
    /// of that in its own time.
    fn revision(&self) -> String {
        let recipe = &self.source.recipe;
        let parts = serde_json::json!([self.chain.digest, recipe.fingerprint, recipe.secrets]);
        hex::encode(Sha256::digest(parts.to_string()))
    }

    pub fn pin(self) -> Result<Pinned> {
        Ok(Pinned { snapshots: self.chain.snapshots()?, version: self })
    }
}

impl Pinned {
    fn digests(&self) -> Vec<String> {
        self.snapshots.iter().map(|snapshot| hex::encode(snapshot.digest())).collect()
    }

    pub fn offer(&self) -> OfferedVersion {
        OfferedVersion {
            slot: self.version.slot as u32,
            revision: self.version.revision(),
            isolation: self.version.chain.isolation,
            snapshots: self.digests(),
        }
    }
}

/// Finds the version that can take the offered one's instances, or says why none can.
pub(super) fn find(own: &[Live], offered: &OfferedVersion, subject: Subject) -> Result<Match> {
    let mut same: Vec<_> = own.iter().filter(|it| it.revision() == offered.revision).collect();
    let first = same.first().context("the image is foreign: it is of another revision")?;
    // A chain's versions may differ in this, and a key must never move but with its partition.
    let (is_keyed, is_for_keys) =
        (first.chain.manifest.is_keyed(), matches!(subject, Subject::Keys { .. }));
    ensure!(
        is_keyed == is_for_keys && !first.chain.is_shared(),
        "the image is foreign: its version has no instance for each {}",
        if is_for_keys { "key" } else { "client" }
    );
    let isolation = first.chain.isolation;
    same.retain(|version| version.chain.isolation == offered.isolation);
    let first = same.first().with_context(|| {
        format!(
            "it runs the chain under `{isolation}`, and the image is of `{}`",
            offered.isolation
        )
    })?;
    ensure!(
        first.chain.can_park() && offered.snapshots.len() == first.chain.templates.len(),
        "the image is damaged: it does not name a snapshot for each group"
    );
    for &version in &same {
        let pinned = version.clone().pin()?;
        if pinned.digests() == offered.snapshots {
            return Ok(Match::Same(pinned));
        }
    }
    check_can_adopt(own)?;
    Ok(Match::NeedsSnapshots((*first).clone()))
}

fn check_can_adopt(own: &[Live]) -> Result<()> {
    let adopted = own.iter().filter(|version| version.is_adopted).count();
    ensure!(adopted < MAX_ADOPTED, "it has the chain's snapshots of {adopted} other hosts already");
    Ok(())
}

/// Loads the revision of `base` from the offered version's snapshots.
pub(super) fn adopt(
    control: &Control,
    base: &Live,
    offered: &OfferedVersion,
    snapshots: Vec<Vec<u8>>,
) -> Result<Pinned> {
    let digests = snapshots.iter().map(|bytes| hex::encode(Sha256::digest(bytes)));
    ensure!(
        digests.eq(offered.snapshots.iter().cloned()),
        "the image is damaged: a snapshot does not match its digest"
    );
    check_can_adopt(&live(control, base.chain.number))?; // one offer may ask for many
    let has_room = base.chain.tenant.has_room_for(base.chain.snapshots_size());
    ensure!(has_room, "it has no room for the image's snapshots");
    let mut bundle = base.source.open_adopted()?;
    (bundle.manifest.isolation, bundle.snapshots) = (Some(base.chain.isolation), snapshots);
    let slot = control.load_again(bundle, base.source.clone(), None)?.slot;
    let adopted = control.registry().adopt(slot, base.slot);
    control.version_retired.notify_one();
    Live { slot, chain: adopted?, source: base.source.clone(), is_adopted: true }.pin()
}
