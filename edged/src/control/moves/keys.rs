//! Moves a partition to its next owner, with all its instances or not at all.

use super::messages::Subject;
use super::sending::{BUSY, Sender};
use crate::control::protocol::{MoveKeysReply, MoveKeysRequest, MoveOutcome};
use crate::control::state::Control;
use crate::keys::{KeySpace, Owner, Partition};
use anyhow::{Context, Result, bail, ensure};
use std::time::{Duration, Instant};

/// How long a partition's calls may wait for one of its instances to come to rest.
const PATIENCE: Duration = Duration::from_secs(2);
/// A move is made again if a version gets its first instance after the offer.
const MAX_ATTEMPTS: usize = 3;

/// While this exists, the partition's new calls wait.
struct Pause<'a>(&'a KeySpace, Partition);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.resume(self.1);
    }
}

impl Control {
    pub(in crate::control) fn move_keys(&self, request: &MoveKeysRequest) -> MoveKeysReply {
        let mut attempts = (0..MAX_ATTEMPTS).map(|_| self.try_to_move_keys(request));
        let outcome = attempts.find_map(Result::transpose).context("its versions keep changing");
        outcome.flatten().unwrap_or_else(|error| MoveKeysReply {
            outcome: MoveOutcome::Refused,
            instances: 0,
            pause_ns: 0,
            reason: format!("{error:#}"),
        })
    }

    /// After an error or `None`, the partition and its instances are here as before.
    fn try_to_move_keys(&self, request: &MoveKeysRequest) -> Result<Option<MoveKeysReply>> {
        let &MoveKeysRequest { ref chain, partition } = request;
        let space = self.loader.options.key_spaces.get(chain).context("it has no key space")?;
        let Some(Owner { epoch, next: Some(target), .. }) = space.owner(partition) else {
            bail!("partition {partition} is not being moved");
        };
        let subject = Subject::Keys { partition, epoch };
        let mut sender = Sender::connect(self, chain, &target, subject)?;
        // The instances that are parked, and stay so, add nothing to the pause.
        if sender.exporter.select(&mut self.registry(), &sender.accepted, false) > 0 {
            sender.send_images()?;
            check_all_taken(&mut sender)?;
        }

        let start = Instant::now();
        space.pause(partition)?;
        let _pause = Pause(&space, partition);
        let slots = self.registry().slots_of(sender.under_way.number);
        sender.exporter.select(&mut self.registry(), &slots, true);
        let is_left_out = |slot: &usize| !sender.accepted.contains(slot);
        if let Some(slot) =
            sender.exporter.members().iter().map(|it| it.slot as usize).find(is_left_out)
        {
            return sender.refused.get(&slot).map_or(Ok(None), |reason| bail!("{reason}"));
        }
        ensure!(sender.settle(PATIENCE).is_empty(), BUSY);
        sender.send_images()?;
        check_all_taken(&mut sender)?;

        // This is the last step that can fail and leave the partition here.
        space.hand_to_next(partition, epoch, &target)?;
        let (instances, done) = sender.commit(&[], false);
        let (outcome, reason) = match done {
            Ok(()) => (MoveOutcome::Moved, String::new()),
            Err(error) => (MoveOutcome::Uncertain, format!("{error:#}")),
        };
        Ok(Some(MoveKeysReply {
            outcome,
            instances,
            pause_ns: start.elapsed().as_nanos() as u64,
            reason,
        }))
    }
}

fn check_all_taken(sender: &mut Sender) -> Result<()> {
    match sender.prepare()?.first() {
        Some((_, reason)) => bail!("it refuses an instance: {reason}"),
        None => Ok(()),
    }
}
