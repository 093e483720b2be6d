//! Ports in memory for the benchmarks `switch` and `workers`. The clients' port never runs out of
//! 64-byte frames, from clients in a random order. A frame that is sent to either port is only
//! counted.

use crate::frames;
use anyhow::Result;
use edged::host::PortPair;
use nix::sys::eventfd::EventFd;
use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use switch::Dropped;
use switch::port::{BATCH_FRAMES, Frame, Link, Port};

const FRAME_LEN: usize = 64;
/// The number of frames after which a port's sequence repeats.
pub const CYCLE_FRAMES: usize = 1 << 16;

/// The frames that one worker has received and sent. Only that worker adds to them, and the
/// alignment keeps them off other workers' cache lines.
#[derive(Default)]
#[repr(align(128))]
pub struct Counts {
    pub received: AtomicUsize,
    pub sent: AtomicUsize,
}

pub struct EndlessPort {
    /// What the worker polls. It is always readable on the clients' side, and never on the uplink.
    event: EventFd,
    /// One cycle of frames, end to end. Empty on the uplink.
    frames: Vec<u8>,
    next_frame: Cell<usize>,
    /// Indexed by worker.
    counts: Arc<[Counts]>,
    worker: usize,
    window: usize,
}

impl EndlessPort {
    /// A worker's two ports. As backpressure, no more frames come while all workers together have
    /// received `window` more than they have sent.
    pub fn pair(
        clients: usize,
        counts: &Arc<[Counts]>,
        worker: usize,
        window: usize,
    ) -> Result<PortPair> {
        let mut senders: Vec<_> = (0..CYCLE_FRAMES).map(|index| index % clients).collect();
        fastrand::Rng::with_seed(1 + worker as u64).shuffle(&mut senders);
        let cycle = senders.iter().flat_map(|&client| frames::from_client(client, FRAME_LEN));
        let port = |event: EventFd, frames: Vec<u8>| {
            let counts = counts.clone();
            Box::new(Self { event, frames, next_frame: Cell::new(0), counts, worker, window })
        };
        Ok(PortPair {
            clients: port(EventFd::from_value(1)?, cycle.collect()),
            uplink: port(EventFd::from_value(0)?, Vec::new()),
        })
    }

    fn frames_in_flight(&self) -> usize {
        let received: usize = self.counts.iter().map(|counts| counts.received.load(Relaxed)).sum();
        let sent: usize = self.counts.iter().map(|counts| counts.sent.load(Relaxed)).sum();
        received.saturating_sub(sent)
    }
}

/// Adds with a load and a store. A count has one writer, so it needs no locked instruction.
fn add(count: &AtomicUsize, more: usize) {
    count.store(count.load(Relaxed) + more, Relaxed);
}

impl Port for EndlessPort {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.event.as_fd()]
    }

    fn link(&self) -> Link {
        Link { mac: None, mtu: 1500 }
    }

    fn receive(&self, _: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        if self.frames_in_flight() < self.window {
            let first = self.next_frame.get();
            self.next_frame.set((first + BATCH_FRAMES) % CYCLE_FRAMES);
            add(&self.counts[self.worker].received, BATCH_FRAMES);
            let batch = self.frames[first * FRAME_LEN..].chunks(FRAME_LEN).take(BATCH_FRAMES);
            batch.for_each(|frame| sink(Frame::whole(frame)));
        }
        0
    }

    fn send(&self, _: &[&[u8]]) -> Result<(), Dropped> {
        add(&self.counts[self.worker].sent, 1);
        Ok(())
    }
}
