//! Passes a packet to the worker that owns its instance, through a ring for each pair of workers.

use crate::datapath::arrival_queue::{self, Receiver, Sender};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use switch::{Arrival, Dropped, Payload};

/// Wakes a worker that sleeps.
pub(crate) struct Waker {
    pub fd: EventFd,
    asleep: AtomicBool,
}

impl Waker {
    pub(crate) fn ring(&self) {
        let _ = self.fd.write(1);
    }
}

pub(crate) struct Handoff {
    pub waker: Arc<Waker>,
    /// By worker. The entry for this one is never used.
    outgoing: Vec<Outgoing>,
    incoming: Vec<Receiver>,
}

struct Outgoing {
    ring: Sender,
    waker: Arc<Waker>,
    unpublished: bool,
}

impl Handoff {
    pub(crate) fn connect(workers: usize) -> io::Result<Vec<Self>> {
        // About 2 MiB into each worker, and never too little for the longest packet.
        let slots = (32_768 / workers).next_power_of_two().max(4096);
        let mut all = Vec::new();
        for _ in 0..workers {
            let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            let waker = Arc::new(Waker { fd, asleep: AtomicBool::new(false) });
            all.push(Self { waker, outgoing: Vec::new(), incoming: Vec::new() });
        }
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

    pub(crate) fn send(
        &mut self,
        worker: usize,
        arrival: &Arrival,
        payload: &mut Payload,
    ) -> Result<(), Dropped> {
        let to = &mut self.outgoing[worker];
        if !std::mem::replace(&mut to.unpublished, true) {
            to.ring.sync();
        }
        to.ring.push(arrival, payload).map_err(|_| Dropped::HandoffFull)
    }

    /// This one's too.
    pub(crate) fn ring_all(&self) {
        self.outgoing.iter().for_each(|to| to.waker.ring());
    }

    pub(crate) fn flush(&mut self) {
        for to in self.outgoing.iter_mut().filter(|to| to.unpublished) {
            to.unpublished = false;
            to.ring.publish();
            // With the fence in `set_asleep`: either the sleeper sees the packet, or this sees it asleep.
            fence(SeqCst);
            if to.waker.asleep.load(SeqCst) {
                to.waker.ring();
            }
        }
    }

    /// Takes a batch from each of the other workers, and returns whether there was anything.
    pub(crate) fn receive(
        &mut self,
        scratch: &mut [u8],
        mut sink: impl FnMut(Arrival, Payload),
    ) -> bool {
        const BATCH: usize = 2 * switch::port::BATCH_FRAMES;
        let mut any = false;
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
            any = true;
        }
        any
    }

    /// Returns whether the worker may sleep, because nothing is waiting for it.
    pub(crate) fn set_asleep(&mut self, asleep: bool) -> bool {
        self.waker.asleep.store(asleep, SeqCst);
        fence(SeqCst);
        self.incoming.iter_mut().all(|ring| !ring.sync())
    }
}
