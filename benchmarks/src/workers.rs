//! Times the daemon's worker threads as they forward frames between ports in memory. Prints the
//! frames forwarded a second, by all workers together.
//!
//! Each worker's port gives frames of every client, like a card whose hash differs from the
//! daemon's. So the result includes handing frames from one worker to another.

use crate::endless::{Counts, EndlessPort};
use anyhow::{Result, ensure};
use edged::host::Host;
use pool::Isolation;
use std::path::PathBuf;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The most frames in flight, for each worker.
const WINDOW: usize = 2048;
const WARM_UP: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    bundle: PathBuf,
    isolation: Isolation,
    clients: usize,
    seconds: f64,
    workers: usize,
}

pub fn run(Arguments { bundle, isolation, clients, seconds, workers }: Arguments) -> Result<()> {
    let counts: Arc<[Counts]> = (0..workers).map(|_| Counts::default()).collect();
    // The window is made to look full until the chain is in force. Frames that came before then
    // would never be forwarded, and so would fill it for good.
    counts[0].received.store(usize::MAX / 2, Relaxed);
    let ports = (0..workers)
        .map(|worker| EndlessPort::pair(clients, &counts, worker, WINDOW * workers))
        .collect::<Result<_>>()?;
    let host = Host { bundles: vec![bundle], isolation: Some(isolation), ..Host::default() };
    let total_sent = || counts.iter().map(|counts| counts.sent.load(Relaxed)).sum::<usize>();
    let rate = host.run_on_ports(ports, || {
        counts[0].received.store(0, Relaxed);
        sleep(WARM_UP);
        let sent_before = total_sent();
        let start = Instant::now();
        sleep(Duration::from_secs_f64(seconds));
        let forwarded = total_sent() - sent_before;
        let elapsed = start.elapsed();
        ensure!(forwarded > 0, "nothing was forwarded");
        Ok(forwarded as f64 / elapsed.as_secs_f64())
    })?;
    println!("{rate}");
    Ok(())
}
