//! Brings the old daemon to a stop at which every instance is parked and has its image.
//!
//! Only a guest that has yielded can be parked, so the daemon waits for those at work. All clients
//! wait for a few milliseconds. A chain that needs longer then goes on alone: its own clients wait,
//! and the other chains are served until the next attempt.

use crate::control::registry::ChainRegistry;
use crate::control::transfer::Exporter;
use crate::datapath::worker::{Activity, ActivityUpdate, Patience, Worker};
use crate::image::batch::Origin;
use anyhow::{Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// How long all clients wait in the first attempt. Each further attempt has this much more.
const FIRST_ATTEMPT: Duration = Duration::from_millis(20);
const MAX_ATTEMPTS: u32 = 8;
/// A chain that comes to rest this soon does not wait for a slower one.
const QUICK: Duration = Duration::from_millis(200);
/// This long after the first attempt, an instance that is still at work is ended.
const PATIENCE: Duration = Duration::from_secs(10);
/// No instance is ended before it has been held for this long, though another has used up `PATIENCE`.
/// It is also how long all clients wait in the last attempt.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// The images that are written early leave about this many instances for the pause.
const FEW: usize = 256;
const MAX_EARLY_PASSES: usize = 4;

/// Where the images go.
pub(super) trait Successor {
    fn send_images(&mut self, batch: &[u8]) -> Result<()>;
    /// Waits until the successor has taken all that was sent.
    fn sync(&mut self) -> Result<()>;
}

pub(super) struct Settling<'a> {
    pub registry: &'a mut ChainRegistry,
    pub exporter: &'a mut Exporter,
    pub successor: &'a mut dyn Successor,
    pub slots: &'a [usize],
    pub ended: BTreeSet<(u32, u32, u32)>,
}

/// The slots of the versions that have made an attempt fail. They are held again between all later
/// attempts, or two busy chains could take turns at making those fail.
#[derive(Default)]
struct LateVersions {
    held: BTreeSet<usize>,
    /// Those that have taken longer than `QUICK`.
    slow: BTreeSet<usize>,
}

pub(super) fn set_activity(registry: &mut ChainRegistry, activity: Activity, held_slots: &[usize]) {
    let update = ActivityUpdate { activity, held_slots: held_slots.to_vec() };
    registry.command(std::iter::repeat(update), Worker::set_activity);
}

fn slots_of(instances: &[Origin]) -> impl Iterator<Item = usize> {
    instances.iter().map(|origin| origin.slot as usize)
}

impl Settling<'_> {
    /// Sends the images of the members that are parked. Returns how many bytes those took.
    fn send_images(&mut self) -> Result<usize> {
        let mut size = 0;
        while self.exporter.write_images(self.registry)? {
            self.exporter.take_batches(|batch| {
                size += batch.len();
                self.successor.send_images(batch)
            })?;
        }
        Ok(size)
    }

    /// Sends the images of the parked instances, and again of those that have changed meanwhile.
    fn copy_early(&mut self) -> Result<()> {
        for _ in 0..MAX_EARLY_PASSES {
            self.exporter.select(self.registry, self.slots, false);
            let size = self.send_images()?;
            self.successor.sync()?;
            if size < FEW << 10 {
                break;
            }
        }
        Ok(())
    }

    /// Parks the held instances of these versions as they come to rest, until the deadline. Returns
    /// the rest.
    fn park_until(&mut self, slots: &[usize], deadline: Instant) -> Vec<Origin> {
        loop {
            self.exporter.select(self.registry, slots, false);
            let busy = self.exporter.settle(self.registry, Patience::Wait);
            if busy.is_empty() || Instant::now() >= deadline {
                return busy;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn end_busy(&mut self, slots: &[usize]) {
        self.exporter.select(self.registry, slots, false);
        let ended = self.exporter.settle(self.registry, Patience::End);
        self.ended.extend(ended.iter().map(|it| (it.slot, it.worker, it.id)));
        self.park_until(slots, Instant::now() + QUICK);
    }

    /// Serves all but the versions that have been late, until the instances of those are parked or have
    /// been ended. `busy` are the instances that are late now.
    fn wait_for_late(
        &mut self,
        busy: &[Origin],
        late: &mut LateVersions,
        deadline: Instant,
    ) -> Result<()> {
        late.held.extend(slots_of(busy));
        let mut held = Vec::from_iter(late.held.iter().copied());
        set_activity(self.registry, Activity::Serving, &held);
        let mut busy = self.park_until(&held, Instant::now() + QUICK);
        if !busy.is_empty() {
            late.slow.extend(slots_of(&busy));
            held = Vec::from_iter(late.slow.iter().copied());
            set_activity(self.registry, Activity::Serving, &held);
            busy = self.park_until(&held, deadline.max(Instant::now() + LEAST_PATIENCE));
        }
        if !busy.is_empty() {
            self.end_busy(&held);
        }
        self.copy_early()
    }

    /// Leaves the workers frozen, with every instance's image sent. `before_freezing` is to stop all
    /// else that feeds the workers, and `after_thawing` to undo that. Returns when the pause began.
    pub fn freeze(
        &mut self,
        before_freezing: impl Fn(&mut ChainRegistry),
        after_thawing: impl Fn(),
    ) -> Result<u64> {
        self.copy_early()?;
        let deadline = Instant::now() + PATIENCE;
        let mut late = LateVersions::default();
        for attempt in 1..=MAX_ATTEMPTS {
            let is_last = attempt == MAX_ATTEMPTS;
            let wait = if is_last { LEAST_PATIENCE } else { FIRST_ATTEMPT * attempt };
            let paused_ns = pool::clock::now_ns();
            set_activity(self.registry, Activity::Settling, &[]);
            let mut busy = self.park_until(self.slots, Instant::now() + wait);
            if !busy.is_empty() && is_last {
                self.end_busy(self.slots);
                busy.clear();
            }
            if busy.is_empty() {
                before_freezing(self.registry);
                set_activity(self.registry, Activity::Frozen, &[]);
                busy = self.park_until(self.slots, Instant::now());
                if busy.is_empty() {
                    self.send_images()?;
                    return Ok(paused_ns);
                }
                after_thawing();
            }
            self.wait_for_late(&busy, &mut late, deadline)?;
        }
        bail!("its instances do not come to rest")
    }

    /// How many instances have been ended, by `tenant/name`.
    pub fn count_ended(&mut self) -> Result<BTreeMap<String, usize>> {
        let mut counts = BTreeMap::new();
        for &(slot, ..) in &self.ended {
            let manifest = &self.registry.version(slot as usize)?.chain.manifest;
            *counts.entry(format!("{}/{}", manifest.tenant, manifest.name)).or_default() += 1;
        }
        Ok(counts)
    }
}
