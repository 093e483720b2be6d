//! Chooses what a worker runs next: the earliest deadline, within each tenant's share of the core.
//!
//! A tenant's work is ordered by deadline. Tenants are ordered by their first deadline, but never
//! before the time at which their share would have paid for what they have used. So a deadline decides
//! only when a tenant gets its share, and never how large that is.
//!
//! A tenant that is well past its share also yields to all others until half of its own time is gone.
//! Otherwise they would wait until the last moment, and then need the core in one long piece.

mod wheel;

pub use wheel::SLOT_NS;

use crate::list::{Links, List};
use slab::Slab;
use wheel::Wheel;

/// Work without a deadline counts as due after this.
pub const PATIENCE_NS: u64 = 100_000_000;
/// While there is other work, the background gets one part in this many.
pub const BACKGROUND_PARTS: u64 = 32;

/// The most of a wait that counts toward a tenant's share.
const MAX_CREDIT_NS: u64 = 10_000_000;
/// A tenant yields once its share needs longer than this to pay for what it has used.
const TOLERATED_DEBT_NS: u64 = 10_000_000;

/// The foreground's tenants are in two rings: by when they are due, or by when they stop yielding.
const READY: usize = 0;
const YIELDING: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Due(u64),
    /// It has no deadline and was preempted. These take turns, and together count as one job.
    Unfinished,
    /// It has overrun. Tenants take turns, and so do each one's jobs.
    Background,
}

#[derive(Clone, Copy)]
pub struct Job<T> {
    pub item: T,
    pub tenant: u32,
    pub class: Class,
    /// Since when it has been waiting.
    pub since_ns: u64,
}

#[derive(Default)]
pub struct Tenant {
    share: u64,
    due: Wheel,
    unfinished: List,
    unfinished_due_ns: u64,
    background: List,
    /// It holds only in the era in which it was set.
    paid_until_ns: u64,
    era: u64,
    /// Its ring and slot, if it has work in the foreground.
    place: Option<(usize, u64)>,
}

impl Tenant {
    /// The share must not be 0.
    pub fn new(share: u32) -> Self {
        Self { share: share.into(), ..Self::default() }
    }

    /// The slot of its most urgent job in the foreground, and that job unless it is an unfinished one.
    fn first(&self) -> Option<(u64, Option<u32>)> {
        let due = self.due.first().map(|(slot, id)| (slot, Some(id)));
        let unfinished = self.unfinished.first().map(|_| (self.unfinished_due_ns / SLOT_NS, None));
        due.into_iter().chain(unfinished).min_by_key(|&(slot, _)| slot)
    }

    fn paid_until_ns(&self, era: u64) -> u64 {
        if self.era == era { self.paid_until_ns } else { 0 }
    }
}

pub struct Scheduler<T> {
    jobs: Slab<Job<T>>,
    links: Links,
    tenants: Vec<Tenant>,
    foreground: [Wheel; 2],
    foreground_links: Links,
    /// Of the tenants in `foreground`.
    shares: u64,
    /// Whenever the foreground is empty, nobody has lost by another's use, and all debts are forgiven.
    era: u64,
    background: List,
    background_links: Links,
    background_due_ns: u64,
}

impl<T: Copy> Scheduler<T> {
    /// For up to `capacity` jobs of tenants with these shares.
    pub fn new(shares: &[u32], capacity: usize) -> Self {
        let mut scheduler = Self::with_room(shares.len(), capacity);
        shares.iter().for_each(|&share| scheduler.enrol(Tenant::new(share)));
        scheduler
    }

    /// For up to `capacity` jobs, of tenants that are yet to come.
    pub fn with_room(tenants: usize, capacity: usize) -> Self {
        Self {
            jobs: Slab::with_capacity(capacity),
            links: Links::new(capacity),
            tenants: Vec::with_capacity(tenants),
            foreground: Default::default(),
            foreground_links: Links::new(tenants),
            shares: 0,
            era: 0,
            background: List::default(),
            background_links: Links::new(tenants),
            background_due_ns: 0,
        }
    }

    /// They are numbered from 0 in this order. There must be room.
    pub fn enrol(&mut self, tenant: Tenant) {
        self.tenants.push(tenant);
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn push(&mut self, job: Job<T>, now_ns: u64) {
        let (id, tenant) = (self.jobs.insert(job) as u32, &mut self.tenants[job.tenant as usize]);
        let slot = match job.class {
            Class::Due(due_ns) => tenant.due.insert(&mut self.links, id, due_ns, now_ns),
            Class::Unfinished => {
                if tenant.unfinished.is_empty() {
                    tenant.unfinished_due_ns = now_ns + PATIENCE_NS + SLOT_NS;
                }
                self.links.push(&mut tenant.unfinished, id);
                tenant.unfinished_due_ns / SLOT_NS
            }
            Class::Background => {
                if tenant.background.is_empty() {
                    self.background_links.push(&mut self.background, job.tenant);
                }
                return self.links.push(&mut tenant.background, id);
            }
        };
        let slot = slot.max(tenant.paid_until_ns(self.era) / SLOT_NS);
        if tenant.place.is_none_or(|(ring, placed)| ring == YIELDING || slot < placed) {
            self.place(job.tenant, now_ns);
        }
    }

    /// Each job that this returns must be `charge`d before the next call.
    pub fn pop(&mut self, now_ns: u64) -> Option<Job<T>> {
        let is_background_due = !self.background.is_empty() && now_ns >= self.background_due_ns;
        let is_over = |&(slot, _): &(u64, u32)| slot <= now_ns / SLOT_NS;
        while let Some((_, index)) = self.foreground[YIELDING].first().filter(is_over) {
            self.place(index, now_ns);
        }
        let id = match self.foreground.iter().find_map(Wheel::first).filter(|_| !is_background_due)
        {
            Some((_, index)) => {
                let tenant = &mut self.tenants[index as usize];
                match tenant.first()? {
                    (slot, Some(id)) => {
                        tenant.due.remove(&mut self.links, id, slot);
                        id
                    }
                    (_, None) => self.links.pop(&mut tenant.unfinished)?,
                }
            }
            None => {
                let index = self.background_links.pop(&mut self.background)?;
                let jobs = &mut self.tenants[index as usize].background;
                let id = self.links.pop(jobs)?;
                if !jobs.is_empty() {
                    self.background_links.push(&mut self.background, index);
                }
                id
            }
        };
        Some(self.jobs.remove(id as usize))
    }

    pub fn charge(&mut self, job: &Job<T>, used_ns: u64, now_ns: u64) {
        if job.class == Class::Background {
            self.background_due_ns = now_ns + used_ns * (BACKGROUND_PARTS - 1);
            return;
        }
        let tenant = &mut self.tenants[job.tenant as usize];
        if job.class == Class::Unfinished {
            tenant.unfinished_due_ns = now_ns + PATIENCE_NS + SLOT_NS;
        }
        // Its share counts from when it wanted the core, so an idle tenant saves nothing up.
        let since_ns = job.since_ns.max(now_ns.saturating_sub(used_ns + MAX_CREDIT_NS));
        let from_ns = tenant.paid_until_ns(self.era).max(since_ns);
        let mut paid_ns = from_ns + used_ns * self.shares / tenant.share;
        if self.shares == tenant.share {
            // The others have had all that they wanted. What remains lets them in at once next time.
            paid_ns = paid_ns.min(now_ns + PATIENCE_NS + 2 * SLOT_NS);
        }
        (tenant.paid_until_ns, tenant.era) = (paid_ns, self.era);
        self.place(job.tenant, now_ns);
        self.era += u64::from(self.shares == 0);
    }

    /// Puts a tenant behind those that are as urgent as it now is.
    fn place(&mut self, index: u32, now_ns: u64) {
        let tenant = &mut self.tenants[index as usize];
        if let Some((ring, slot)) = tenant.place.take() {
            self.foreground[ring].remove(&mut self.foreground_links, index, slot);
            self.shares -= tenant.share;
        }
        let Some((slot, id)) = tenant.first() else { return };
        let (due_ns, paid_ns) = (slot * SLOT_NS, tenant.paid_until_ns(self.era));
        let mut until_ns = paid_ns.saturating_sub(TOLERATED_DEBT_NS);
        if until_ns > now_ns {
            let half_ns = |id: u32| self.jobs[id as usize].since_ns.midpoint(due_ns);
            until_ns = until_ns.min(id.map_or(0, half_ns)).min(now_ns + PATIENCE_NS);
        }
        let yields = until_ns / SLOT_NS > now_ns / SLOT_NS;
        let (ring, time_ns) =
            if yields { (YIELDING, until_ns) } else { (READY, due_ns.max(paid_ns)) };
        let slot = self.foreground[ring].insert(&mut self.foreground_links, index, time_ns, now_ns);
        tenant.place = Some((ring, slot));
        self.shares += tenant.share;
    }
}
