//! Chooses the job that a worker runs next: earliest deadline first (EDF), with a virtual clock for
//! each tenant that holds it to its weighted share of the core. The queues are timing wheels, so
//! each operation takes constant time, and deadlines within one *slot*, a wheel's 0.52 ms unit of
//! time, count as equal.
//!
//! **The rule.** A job that runs for `t` advances its tenant's virtual clock by `t × (sum of the
//! waiting tenants' shares) / (this tenant's share)`. The next tenant to run is the one with the
//! least `max(its earliest deadline, its virtual clock)`, and it runs its earliest job. So a
//! deadline decides when a tenant gets its share, and never how large that share is.
//!
//! ```text
//! A and B have equal shares and both have work. A runs from 0 to 2 ms, so its clock reads 4 ms.
//! A's next job is due at 2.5 ms but sorts at 4 ms, so B's job that is due at 3 ms runs first.
//! ```
//!
//! A tenant's *debt* is how far its virtual clock is ahead of the real one. Debts are cancelled
//! whenever no foreground job waits, and capped at about 100 ms while only the debtor has such
//! jobs.
//!
//! **Deferral.** A tenant with over 10 ms of debt runs only when no undeferred tenant has a
//! foreground job. That lasts until its debt is down to 10 ms, or its earliest job is halfway to
//! its deadline. Otherwise a stream of short deadlines would take all the spare time, and another
//! tenant's long job would wait until the last moment and then need the core in one piece.
//!
//! **The background.** Jobs of `Class::Background` are outside all of this. They run round-robin,
//! in idle time and for one part in `BACKGROUND_PARTS` of busy time. All others are the foreground.

mod wheel;

pub use wheel::SLOT_NS;

use crate::list::{Links, List};
use slab::Slab;
use wheel::{Entry, Wheel};

/// The implicit deadline: work that has no deadline counts as due after this long.
pub const IMPLICIT_DEADLINE_NS: u64 = 100_000_000;
/// While the foreground has work, the background gets one part in this many of the core.
pub const BACKGROUND_PARTS: u64 = 32;

/// How far a virtual clock may lag behind the start of a run, as credit for time spent waiting.
const MAX_CREDIT_NS: u64 = 10_000_000;
/// A tenant with more debt than this is deferred.
const TOLERATED_DEBT_NS: u64 = 10_000_000;
/// The implicit deadline of preempted jobs. The extra slot sorts them behind new work.
const UNFINISHED_DEADLINE_NS: u64 = IMPLICIT_DEADLINE_NS + SLOT_NS;
/// The cap on the debt of a tenant that is alone in the foreground. It is just past both implicit
/// deadlines, so that a second tenant's work runs at once even if it has no deadline.
const MAX_UNCONTENDED_DEBT_NS: u64 = UNFINISHED_DEADLINE_NS + SLOT_NS;

/// How a job is queued.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// A job with this deadline, in nanoseconds of `clock::now_ns`.
    Due(u64),
    /// A job that has no deadline and was preempted. A tenant's unfinished jobs run round-robin,
    /// and share one implicit deadline.
    Unfinished,
    /// A job that has overrun its time. Tenants run round-robin, and so do each tenant's jobs.
    Background,
}

/// One turn on the core that `item` is waiting for.
#[derive(Clone, Copy)]
pub struct Job<T> {
    pub item: T,
    /// The tenant's index, in the order of `Scheduler::add_tenant`.
    pub tenant: u32,
    pub class: Class,
    /// When the job began to wait.
    pub since_ns: u64,
}

/// One tenant's share, job queues and virtual clock.
#[derive(Default)]
pub struct Tenant {
    share: u64,
    /// The jobs of each `Class`.
    due: Wheel,
    unfinished: List,
    background: List,
    /// The deadline that all of `unfinished` share.
    unfinished_due_ns: u64,
    /// Valid only while `epoch` equals the scheduler's. Read it through `virtual_clock_ns()`.
    virtual_clock_ns: u64,
    epoch: u64,
    /// Where the tenant is queued, if it has foreground jobs.
    position: Option<Position>,
}

/// The two wheels of tenants that have foreground jobs.
#[derive(Clone, Copy, PartialEq)]
enum Queue {
    /// Ordered by the later of a tenant's earliest deadline and its virtual clock.
    Ready,
    /// Ordered by when a tenant's deferral ends.
    Deferred,
}

#[derive(Clone, Copy)]
struct Position {
    queue: Queue,
    slot: u64,
}

/// A tenant's most urgent foreground job.
#[derive(Clone, Copy)]
enum NextJob {
    Due(Entry),
    /// The head of `Tenant::unfinished`.
    Unfinished {
        slot: u64,
    },
}

impl NextJob {
    /// The wheel slot of the job's deadline.
    fn slot(self) -> u64 {
        match self {
            Self::Due(Entry { slot, .. }) | Self::Unfinished { slot } => slot,
        }
    }
}

impl Tenant {
    /// Makes a tenant whose weight against the others is `share`, which must not be 0.
    pub fn new(share: u32) -> Self {
        Self { share: share.into(), ..Self::default() }
    }

    fn next_job(&self) -> Option<NextJob> {
        let due = self.due.first();
        if self.unfinished.is_empty() {
            return due.map(NextJob::Due);
        }
        let unfinished_slot = self.unfinished_due_ns / SLOT_NS;
        match due {
            Some(entry) if entry.slot <= unfinished_slot => Some(NextJob::Due(entry)),
            _ => Some(NextJob::Unfinished { slot: unfinished_slot }),
        }
    }

    /// The virtual clock, or 0 if it was set in an earlier epoch and its debt is thus cancelled.
    fn virtual_clock_ns(&self, epoch: u64) -> u64 {
        if self.epoch == epoch { self.virtual_clock_ns } else { 0 }
    }
}

/// One worker's run queue. It allocates only when it is made.
pub struct Scheduler<T> {
    jobs: Slab<Job<T>>,
    /// The links of every tenant's job queues, by index in `jobs`.
    job_links: Links,
    tenants: Vec<Tenant>,
    /// The tenants that have foreground jobs, indexed by `Queue`.
    foreground: [Wheel; 2],
    foreground_links: Links,
    /// The sum of the shares of the tenants in `foreground`.
    active_shares: u64,
    /// Advances whenever the foreground empties, which cancels every debt in constant time. No
    /// tenant is then waiting because of another's use.
    epoch: u64,
    /// The tenants that have background jobs.
    background: List,
    background_links: Links,
    /// From this time on, a background job runs ahead of the foreground.
    background_due_ns: u64,
}

impl<T: Copy> Scheduler<T> {
    /// Makes a scheduler for up to `capacity` jobs, with a tenant for each of `shares`.
    pub fn new(shares: &[u32], capacity: usize) -> Self {
        let mut scheduler = Self::with_capacity(shares.len(), capacity);
        for &share in shares {
            scheduler.add_tenant(Tenant::new(share));
        }
        scheduler
    }

    /// Makes a scheduler for up to `capacity` jobs, with room to add `tenants` tenants later.
    pub fn with_capacity(tenants: usize, capacity: usize) -> Self {
        Self {
            jobs: Slab::with_capacity(capacity),
            job_links: Links::new(capacity),
            tenants: Vec::with_capacity(tenants),
            foreground: Default::default(),
            foreground_links: Links::new(tenants),
            active_shares: 0,
            epoch: 0,
            background: List::default(),
            background_links: Links::new(tenants),
            background_due_ns: 0,
        }
    }

    /// Adds a tenant, which gets the next index from 0 up. The scheduler must have room for it.
    pub fn add_tenant(&mut self, tenant: Tenant) {
        self.tenants.push(tenant);
    }

    /// How many jobs are queued.
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    /// Whether no job is queued.
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Queues a job.
    pub fn push(&mut self, job: Job<T>, now_ns: u64) {
        let id = self.jobs.insert(job) as u32;
        let tenant = &mut self.tenants[job.tenant as usize];
        let due_slot = match job.class {
            Class::Due(due_ns) => tenant.due.insert(&mut self.job_links, id, due_ns, now_ns),
            Class::Unfinished => {
                if tenant.unfinished.is_empty() {
                    tenant.unfinished_due_ns = now_ns + UNFINISHED_DEADLINE_NS;
                }
                self.job_links.push(&mut tenant.unfinished, id);
                tenant.unfinished_due_ns / SLOT_NS
            }
            Class::Background => {
                if tenant.background.is_empty() {
                    self.background_links.push(&mut self.background, job.tenant);
                }
                self.job_links.push(&mut tenant.background, id);
                return;
            }
        };
        // A ready tenant keeps its position unless the new job moves it forward.
        let slot = due_slot.max(tenant.virtual_clock_ns(self.epoch) / SLOT_NS);
        if tenant.position.is_none_or(|old| old.queue == Queue::Deferred || slot < old.slot) {
            self.requeue_tenant(job.tenant, now_ns);
        }
    }

    /// Takes the job that is to run next. The caller must `charge` it before the next `pop`.
    pub fn pop(&mut self, now_ns: u64) -> Option<Job<T>> {
        let is_background_due = !self.background.is_empty() && now_ns >= self.background_due_ns;
        while let Some(deferred) = self.foreground[Queue::Deferred as usize].first()
            && deferred.slot <= now_ns / SLOT_NS
        {
            self.requeue_tenant(deferred.id, now_ns);
        }
        // A deferred tenant is chosen only if no tenant is ready.
        let id = match self.foreground.iter().find_map(Wheel::first) {
            Some(tenant) if !is_background_due => self.pop_foreground(tenant.id)?,
            _ => self.pop_background()?,
        };
        Some(self.jobs.remove(id as usize))
    }

    /// Unlinks a tenant's most urgent job. The tenant keeps its position until `charge`.
    fn pop_foreground(&mut self, tenant_index: u32) -> Option<u32> {
        let tenant = &mut self.tenants[tenant_index as usize];
        match tenant.next_job()? {
            NextJob::Due(Entry { slot, id }) => {
                tenant.due.remove(&mut self.job_links, id, slot);
                Some(id)
            }
            NextJob::Unfinished { .. } => self.job_links.pop(&mut tenant.unfinished),
        }
    }

    /// Unlinks the first tenant's first background job, and sends that tenant to the back.
    fn pop_background(&mut self) -> Option<u32> {
        let tenant_index = self.background_links.pop(&mut self.background)?;
        let jobs = &mut self.tenants[tenant_index as usize].background;
        let id = self.job_links.pop(jobs)?;
        if !jobs.is_empty() {
            self.background_links.push(&mut self.background, tenant_index);
        }
        Some(id)
    }

    /// Accounts for a job from `pop` that has just run for `used_ns`.
    pub fn charge(&mut self, job: &Job<T>, used_ns: u64, now_ns: u64) {
        if job.class == Class::Background {
            self.background_due_ns = now_ns + used_ns * (BACKGROUND_PARTS - 1);
            return;
        }
        let tenant = &mut self.tenants[job.tenant as usize];
        if job.class == Class::Unfinished {
            tenant.unfinished_due_ns = now_ns + UNFINISHED_DEADLINE_NS;
        }
        // The virtual clock first catches up to when the job began to wait, so that an idle tenant
        // cannot save up credit.
        let waiting_since_ns = job.since_ns.max(now_ns.saturating_sub(used_ns + MAX_CREDIT_NS));
        let start_ns = tenant.virtual_clock_ns(self.epoch).max(waiting_since_ns);
        let mut virtual_clock_ns = start_ns + used_ns * self.active_shares / tenant.share;
        let is_alone = self.active_shares == tenant.share;
        if is_alone {
            // Every other tenant has had all the time that it wanted, so none is owed any.
            virtual_clock_ns = virtual_clock_ns.min(now_ns + MAX_UNCONTENDED_DEBT_NS);
        }
        tenant.virtual_clock_ns = virtual_clock_ns;
        tenant.epoch = self.epoch;
        self.requeue_tenant(job.tenant, now_ns);
        if self.active_shares == 0 {
            self.epoch += 1;
        }
    }

    /// Moves a tenant to where its most urgent job and its debt put it, behind the other tenants in
    /// that slot. A tenant with no foreground job leaves the foreground.
    fn requeue_tenant(&mut self, tenant_index: u32, now_ns: u64) {
        let tenant = &mut self.tenants[tenant_index as usize];
        if let Some(Position { queue, slot }) = tenant.position.take() {
            self.foreground[queue as usize].remove(&mut self.foreground_links, tenant_index, slot);
            self.active_shares -= tenant.share;
        }
        let Some(next_job) = tenant.next_job() else { return };
        let due_ns = next_job.slot() * SLOT_NS;
        let virtual_clock_ns = tenant.virtual_clock_ns(self.epoch);

        let mut deferred_until_ns = virtual_clock_ns.saturating_sub(TOLERATED_DEBT_NS);
        if deferred_until_ns > now_ns {
            let halfway_ns = match next_job {
                NextJob::Due(job) => self.jobs[job.id as usize].since_ns.midpoint(due_ns),
                NextJob::Unfinished { .. } => 0, // an unfinished job is never deferred
            };
            deferred_until_ns =
                deferred_until_ns.min(halfway_ns).min(now_ns + IMPLICIT_DEADLINE_NS);
        }
        let (queue, key_ns) = if deferred_until_ns / SLOT_NS > now_ns / SLOT_NS {
            (Queue::Deferred, deferred_until_ns)
        } else {
            (Queue::Ready, due_ns.max(virtual_clock_ns))
        };
        let wheel = &mut self.foreground[queue as usize];
        let slot = wheel.insert(&mut self.foreground_links, tenant_index, key_ns, now_ns);
        tenant.position = Some(Position { queue, slot });
        self.active_shares += tenant.share;
    }
}
