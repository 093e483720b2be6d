//! Times one worker of the daemon between ports in memory, on 64-byte frames from clients in a random
//! order. Prints frames a second.

use anyhow::{Result, ensure};
use clap::Parser;
use edged::host::Host;
use edged::steering::Change;
use pool::Isolation;
use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;
use switch::Dropped;
use switch::port::{BATCH_FRAMES, Frame, Link, Memory, Port};

#[global_allocator]
static ALLOCATOR: edged::allocations::Counting = edged::allocations::Counting;

const LEN: usize = 64;
/// Frames before the order repeats.
const ORDER: usize = 1 << 16;

#[derive(Parser)]
struct Arguments {
    bundle: PathBuf,
    isolation: Isolation,
    clients: usize,
    seconds: f64,
    /// Enter no sandbox: only look up, sort and copy
    #[arg(long)]
    alone: bool,
    /// JSON for the daemon, which loads a plugin
    #[arg(long)]
    changes: Option<PathBuf>,
}

/// Has a full batch every time, and counts what it is sent.
struct Endless {
    idle: Memory,
    frames: Vec<u8>,
    next: Cell<usize>,
    sent: Arc<AtomicUsize>,
}

impl Port for Endless {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.idle.fds()
    }

    fn link(&self) -> Link {
        self.idle.link()
    }

    fn receive(&self, _: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        let first = self.next.replace((self.next.get() + BATCH_FRAMES) % ORDER);
        self.frames[first * LEN..]
            .chunks(LEN)
            .take(BATCH_FRAMES)
            .for_each(|frame| sink(Frame::whole(frame)));
        0
    }

    fn send(&self, _: &[&[u8]]) -> Result<(), Dropped> {
        self.sent.store(self.sent.load(Relaxed) + 1, Relaxed);
        Ok(())
    }
}

fn main() -> Result<()> {
    // A host has its own program verify a plugin.
    if std::env::args().nth(1).as_deref() == Some("verify") {
        println!("{}", serde_json::to_string(&edged::steering::verify_standard_input()?)?);
        return Ok(());
    }
    let Arguments { bundle, isolation, clients, seconds, alone, changes } = Arguments::parse();
    let mut order: Vec<_> = (0..ORDER).map(|n| n % clients).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let frames: Vec<_> =
        order.iter().flat_map(|&client| benchmarks::frames::from_client(client, LEN)).collect();
    let sent = Arc::<AtomicUsize>::default();
    let port = || {
        let idle = Memory::new(Link { mac: None, mtu: 1500 })?;
        anyhow::Ok(Box::new(Endless {
            idle,
            frames: frames.clone(),
            next: Cell::new(0),
            sent: sent.clone(),
        }) as _)
    };
    let changes: Vec<Change> = changes.map_or(Ok(Vec::new()), |path| {
        anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?)
    })?;
    let host =
        Host { bundles: vec![bundle], isolation: Some(isolation), changes, ..Host::default() };
    let (mut count, mut rate) = (0, 0.0);
    let report = host.offline([port()?, port()?], |worker| {
        for _ in 0..ORDER / BATCH_FRAMES {
            worker.receive(0);
            worker.settle()?;
        }
        let start = Instant::now();
        while start.elapsed().as_secs_f64() < seconds {
            worker.receive(0);
            if alone {
                ensure!(worker.discard() > 0)
            } else {
                worker.settle()?
            }
            count += BATCH_FRAMES;
        }
        rate = count as f64 / start.elapsed().as_secs_f64();
        Ok(())
    })?;
    let chain = &report["chains"][0];
    ensure!(chain["started"] == clients && chain["messages_in"] == ORDER + count, "{chain}");
    ensure!(
        chain["drops"].as_object().is_some_and(|drops| drops.values().all(|count| count == 0)),
        "{chain}"
    );
    ensure!(sent.load(Relaxed) == ORDER + if alone { 0 } else { count }, "frames were lost");
    println!("{rate}");
    Ok(())
}
