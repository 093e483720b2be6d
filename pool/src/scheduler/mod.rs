//! Chooses what a worker runs next: the earliest deadline, within each tenant's share of the core.
//!
//! A tenant's work is ordered by deadline. Tenants are ordered by their first deadline, but never
//! before the time at which their share would have paid for what they have used. So a deadline decides
//! only when a tenant gets its share, and never how large that is.

mod wheel;

pub use wheel::SLOT_NS;

use crate::list::{Links, List};
use slab::Slab;
use wheel::Wheel;

/// Work without a deadline counts as due after this.
pub const PATIENCE_NS: u64 = 100_000_000;
/// While there is other work, the background gets one part in this many.
pub const BACKGROUND_PARTS: u64 = 16;

/// The most of a wait that counts toward a tenant's share.
const MAX_CREDIT_NS: u64 = 10_000_000;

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
struct Tenant {
    share: u64,
    due: Wheel,
    unfinished: List,
    unfinished_due_ns: u64,
    background: List,
    /// It holds only in the era in which it was set.
    paid_until_ns: u64,
    era: u64,
    /// Its place among the tenants with work in the foreground.
    slot: Option<u64>,
}

impl Tenant {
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
    foreground: Wheel,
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
    /// For up to `capacity` jobs of tenants with these shares, none of them 0.
    pub fn new(shares: &[u32], capacity: usize) -> Self {
        let tenant = |&share: &u32| Tenant { share: share.into(), ..Tenant::default() };
        Self {
            jobs: Slab::with_capacity(capacity),
            links: Links::new(capacity),
            tenants: shares.iter().map(tenant).collect(),
            foreground: Wheel::default(),
            foreground_links: Links::new(shares.len()),
            shares: 0,
            era: 0,
            background: List::default(),
            background_links: Links::new(shares.len()),
            background_due_ns: 0,
        }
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
        if tenant.slot.is_none_or(|placed| slot < placed) {
            self.place(job.tenant, now_ns);
        }
    }

    /// Each job that this returns must be `charge`d before the next call.
    pub fn pop(&mut self, now_ns: u64) -> Option<Job<T>> {
        let is_background_due = !self.background.is_empty() && now_ns >= self.background_due_ns;
        let id = match self.foreground.first().filter(|_| !is_background_due) {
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
        (tenant.paid_until_ns, tenant.era) =
            (from_ns + used_ns * self.shares / tenant.share, self.era);
        self.place(job.tenant, now_ns);
        self.era += u64::from(self.shares == 0);
    }

    /// Puts a tenant behind those that are as urgent as it now is.
    fn place(&mut self, index: u32, now_ns: u64) {
        let tenant = &mut self.tenants[index as usize];
        if let Some(slot) = tenant.slot.take() {
            self.foreground.remove(&mut self.foreground_links, index, slot);
            self.shares -= tenant.share;
        }
        if let Some((slot, _)) = tenant.first() {
            let due_ns = (slot * SLOT_NS).max(tenant.paid_until_ns(self.era));
            tenant.slot =
                Some(self.foreground.insert(&mut self.foreground_links, index, due_ns, now_ns));
            self.shares += tenant.share;
        }
    }
}
