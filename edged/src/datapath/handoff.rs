//! Passes a packet to the worker that owns its instance, through a ring for each pair of workers.

use crate::datapath::arrival_queue::{self, Receiver, Sender};
use crate::datapath::context::Network;
use mma::Doorbell;
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use switch::{Arrival, Dropped, Payload};

/// The most streams that the `peers` thread has, and so the size of its doorbell.
pub const MAX_FORWARDED_STREAMS: usize = 1 << 16;

/// Wakes a worker from its wait in epoll.
pub(crate) struct Waker {
    pub fd: EventFd,
    /// Set while the worker may be asleep. Other workers skip the system call when it is clear.
    asleep: AtomicBool,
}

impl Waker {
    pub(crate) fn wake(&self) {
        let _ = self.fd.write(1);
    }

    fn wake_if_asleep(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.wake();
        }
    }
}

/// One worker's ends of the rings to and from all the others.
pub(crate) struct Handoff {
    /// This worker's own waker.
    pub waker: Arc<Waker>,
    /// Indexed by worker. Each is rung with the ids of that worker's streams whose pipes have news.
    /// One more comes last, for the `peers` thread.
    pub doorbells: Arc<[Doorbell]>,
    /// This and `incoming` are indexed by worker. The ring from a worker to itself stays empty.
    outgoing: Vec<Outgoing>,
    incoming: Vec<Receiver>,
}

struct Outgoing {
    ring: Sender,
    waker: Arc<Waker>,
    /// Packets have been pushed since the last `flush`.
    unpublished: bool,
}

impl Handoff {
    /// Makes the `Handoff` of each worker.
    pub(crate) fn connect(workers: usize) -> io::Result<Vec<Self>> {
        // A slot is 64 bytes. With up to 8 workers, the rings into one worker take 2 to 4 MiB
        // together. With more, each ring stays at 256 KiB, so that the longest packet fits.
        let slots = (32_768 / workers).next_power_of_two().max(4096);
        let mut wakers = Vec::new();
        for _ in 0..workers {
            let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            wakers.push(Arc::new(Waker { fd, asleep: AtomicBool::new(false) }));
        }
        let doorbell = |waker: Arc<Waker>| {
            Doorbell::new(Network::MAX_STREAMS, Box::new(move || waker.wake_if_asleep()))
        };
        // A worker wakes the `peers` thread itself, once for its whole round.
        let for_peers = Doorbell::new(MAX_FORWARDED_STREAMS, Box::new(|| {}));
        let doorbells: Arc<[_]> = wakers.iter().cloned().map(doorbell).chain([for_peers]).collect();
        let handoff = |waker| Self {
            waker,
            doorbells: doorbells.clone(),
            outgoing: Vec::new(),
            incoming: Vec::new(),
        };
        let mut all: Vec<_> = wakers.into_iter().map(handoff).collect();
        for from in 0..workers {
            for to in 0..workers {
                let (ring, consumer) = arrival_queue::channel(slots)?;
                let waker = all[to].waker.clone();
                all[from].outgoing.push(Outgoing { ring, waker, unpublished: false });
                all[to].incoming.push(consumer);
            }
        }
        Ok(all)
    }

    /// Queues an arrival (a packet, datagram or connection) for another worker, which sees it after
    /// `flush`.
    pub(crate) fn send(
        &mut self,
        worker: usize,
        arrival: &Arrival,
        payload: &mut Payload,
    ) -> Result<(), Dropped> {
        let to = &mut self.outgoing[worker];
        if !to.unpublished {
            to.unpublished = true;
            to.ring.sync();
        }
        to.ring.push(arrival, payload).map_err(|_| Dropped::HandoffFull)
    }

    /// Wakes every worker, including the caller's own.
    pub(crate) fn wake_all(&self) {
        for to in &self.outgoing {
            to.waker.wake();
        }
    }

    /// Publishes what `send` has queued, and wakes the receivers that are asleep.
    pub(crate) fn flush(&mut self) {
        for to in self.outgoing.iter_mut().filter(|to| to.unpublished) {
            to.unpublished = false;
            to.ring.publish();
            // This fence pairs with the one in `set_asleep`: either the receiver sees the packet
            // before it sleeps, or this worker sees that the receiver is asleep.
            fence(SeqCst);
            to.waker.wake_if_asleep();
        }
    }

    /// Takes a batch from each of the other workers, and returns whether there was anything.
    pub(crate) fn receive(
        &mut self,
        scratch: &mut [u8],
        mut sink: impl FnMut(Arrival, Payload),
    ) -> bool {
        const BATCH: usize = 2 * switch::port::BATCH_FRAMES;
        let mut has_received = false;
        for ring in &mut self.incoming {
            if !ring.sync() {
                continue;
            }
            let mut bytes = 0;
            for _ in 0..BATCH {
                let Some((arrival, payload)) = ring.pop(scratch) else { break };
                bytes += payload.data.len();
                sink(arrival, payload);
                if bytes >= switch::port::BATCH_BYTES {
                    break;
                }
            }
            ring.release();
            has_received = true;
        }
        has_received
    }

    /// Takes one arrival from any of the other workers.
    pub(crate) fn pop<'a>(&mut self, scratch: &'a mut [u8]) -> Option<(Arrival, Payload<'a>)> {
        let ring = self.incoming.iter_mut().find_map(|ring| ring.sync().then_some(ring))?;
        let popped = ring.pop(scratch);
        ring.release();
        popped
    }

    /// Tells the other workers whether this one is going to sleep, and so must be woken for a
    /// packet. Returns whether all its incoming rings are empty. If they are not, it must not
    /// sleep.
    pub(crate) fn set_asleep(&mut self, asleep: bool) -> bool {
        self.waker.asleep.store(asleep, SeqCst);
        fence(SeqCst);
        self.incoming.iter_mut().all(|ring| !ring.sync())
    }
}
