//! The `signer` threads, which make the signatures that take too long for a worker.
//!
//! Each worker has one, which starts with the first chain that has such a key. It serves tenants by
//! start-time fair queuing over processor time, so a tenant gains nothing by having more chains,
//! more clients or a larger key.

use super::call::{Answers, Buffers, Call};
use super::tls::{MAX_SIGNATURE, Tls};
use crate::tenancy::tenant::Tenant;
use crossbeam_queue::ArrayQueue;
use nix::time::ClockId;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

pub(crate) const BUFFERS: [Buffers; 1] = [Buffers { count: 512, size: MAX_SIGNATURE }];

/// One shard's requests.
struct Queue {
    tls: Arc<Tls>,
    tenant: Arc<Tenant>,
    waiting: ArrayQueue<Call>,
    answers: Arc<Answers>,
}

struct Registered {
    thread: Thread,
    /// The least recently served queue comes first.
    queues: Vec<Weak<Queue>>,
}

/// By worker.
static SIGNERS: Mutex<BTreeMap<usize, Registered>> = Mutex::new(BTreeMap::new());

fn signers() -> MutexGuard<'static, BTreeMap<usize, Registered>> {
    SIGNERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A shard's way to its worker's signer.
pub(crate) struct Signer {
    queue: Arc<Queue>,
    thread: Thread,
}

impl Signer {
    /// Starts the worker's signer if need be, so this must not be called on a worker.
    pub(crate) fn connect(
        worker: usize,
        tls: Arc<Tls>,
        tenant: Arc<Tenant>,
        answers: Arc<Answers>,
        calls: usize,
    ) -> io::Result<Self> {
        let waiting = ArrayQueue::new(calls);
        let queue = Arc::new(Queue { tls, tenant, waiting, answers });
        let mut signers = signers();
        let thread = match signers.get(&worker) {
            Some(signer) => signer.thread.clone(),
            None => {
                let builder = thread::Builder::new().name("signer".into());
                builder.spawn(move || sign_forever(worker))?.thread().clone()
            }
        };
        let new = Registered { thread: thread.clone(), queues: Vec::new() };
        let queues = &mut signers.entry(worker).or_insert(new).queues;
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        Ok(Self { queue, thread })
    }

    /// Passes on a call whose request has been checked. This neither allocates nor blocks.
    pub(crate) fn submit(&self, call: Call) {
        let _ = self.queue.waiting.push(call);
        self.thread.unpark();
    }
}

/// Each tenant's virtual time: the processor time that it has had, divided by its share.
#[derive(Default)]
struct VirtualTimes {
    by_tenant: HashMap<u32, u64>,
    /// When the latest signature began. A tenant that has been idle starts from here, and so
    /// cannot save up time.
    now: u64,
}

impl VirtualTimes {
    /// The tenant with the least goes first.
    fn of(&self, tenant: u32) -> u64 {
        self.by_tenant.get(&tenant).map_or(self.now, |&time| time.max(self.now))
    }

    fn charge(&mut self, tenant: u32, share: u64, cost_ns: u64) {
        self.now = self.of(tenant);
        self.by_tenant.insert(tenant, self.now + cost_ns.div_ceil(share));
    }
}

/// Chooses the queue to serve, and puts it last among the worker's queues.
fn next_queue(worker: usize, times: &VirtualTimes) -> Option<Arc<Queue>> {
    let mut signers = signers();
    let queues = &mut signers.get_mut(&worker)?.queues;
    let open = queues.iter().enumerate().filter_map(|(at, queue)| Some((at, queue.upgrade()?)));
    let (at, queue) = open
        .filter(|(_, queue)| !queue.waiting.is_empty())
        .min_by_key(|(_, queue)| times.of(queue.tenant.index))?;
    queues[at..].rotate_left(1);
    Some(queue)
}

fn sign_forever(worker: usize) {
    let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
    let mut times = VirtualTimes::default();
    loop {
        let Some(queue) = next_queue(worker, &times) else {
            thread::park();
            continue;
        };
        let Some(mut call) = queue.waiting.pop() else { continue };
        let start = cpu_time();
        let signature = queue.tls.check_signing(call.kind, &call.body).and_then(|it| it.sign());
        call.body.clear();
        call.result = signature.map(|signature| call.body.extend_from_slice(&signature));
        call.cost_ns = cpu_time().saturating_sub(start).as_nanos() as u64;

        let share = queue.tenant.quota.cpu_share.map_or(1, |share| share.get().into());
        times.charge(queue.tenant.index, share, call.cost_ns);
        queue.answers.push(call);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Serves tenants that always have work, each given as its share and the cost of its
    /// signatures. Returns the processor time that each has had.
    fn serve(times: &mut VirtualTimes, tenants: &[(u64, u64)]) -> Vec<u64> {
        let mut used = vec![0; tenants.len()];
        for _ in 0..10_000 {
            let next = (0..tenants.len()).min_by_key(|&tenant| times.of(tenant as u32)).unwrap();
            let (share, cost_ns) = tenants[next];
            times.charge(next as u32, share, cost_ns);
            used[next] += cost_ns;
        }
        used
    }

    #[test]
    fn tenants_get_the_signer_s_time_by_their_shares_whatever_their_keys_cost() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            let mut tenant = || (random.u64(1..5), random.u64(500_000..8_000_000));
            let tenants = [tenant(), tenant(), tenant()];
            let mut times = VirtualTimes::default();
            // The others save up nothing while the first has the signer to itself.
            serve(&mut times, &tenants[..1]);
            let used = serve(&mut times, &tenants);
            let each = used.iter().zip(tenants).map(|(used, (share, _))| used / share);
            let (least, most) = (each.clone().min().unwrap(), each.max().unwrap());
            assert!(most - least <= 2 * 8_000_000, "{tenants:?}: {used:?}");
        }
    }
}
