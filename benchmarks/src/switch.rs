//! Times one worker of the daemon between ports in memory, on 64-byte frames from clients in a
//! random order. Prints frames a second.

use crate::endless::{CYCLE_FRAMES, Counts, EndlessPort};
use anyhow::{Result, ensure};
use edged::control::steering::Change;
use edged::host::Host;
use pool::Isolation;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::{path::PathBuf, time::Instant};
use switch::port::BATCH_FRAMES;

const CLIENTS_PORT: usize = 0;

#[derive(clap::Args)]
pub struct Arguments {
    bundle: PathBuf,
    isolation: Isolation,
    clients: usize,
    seconds: f64,
    /// Enter no sandbox: only look up, sort and copy
    #[arg(long)]
    alone: bool,
    /// A JSON file of steering changes, such as loading a plugin
    #[arg(long)]
    changes: Option<PathBuf>,
}

pub fn run(
    Arguments { bundle, isolation, clients, seconds, alone, changes }: Arguments,
) -> Result<()> {
    let counts = Arc::<[Counts]>::from([Counts::default()]);
    let changes: Vec<Change> = match changes {
        Some(path) => serde_json::from_slice(&std::fs::read(path)?)?,
        None => Vec::new(),
    };
    let host =
        Host { bundles: vec![bundle], isolation: Some(isolation), changes, ..Host::default() };
    let mut timed_frames = 0;
    let mut rate = 0.0;
    let report =
        host.drive_on_ports(EndlessPort::pair(clients, &counts, 0, usize::MAX)?, |worker| {
            // To warm up, one cycle of frames starts every client's instance.
            for _ in 0..CYCLE_FRAMES / BATCH_FRAMES {
                worker.receive(CLIENTS_PORT);
                worker.settle()?;
            }
            let start = Instant::now();
            while start.elapsed().as_secs_f64() < seconds {
                worker.receive(CLIENTS_PORT);
                if alone {
                    ensure!(worker.discard() > 0)
                } else {
                    worker.settle()?
                }
                timed_frames += BATCH_FRAMES;
            }
            rate = timed_frames as f64 / start.elapsed().as_secs_f64();
            Ok(())
        })?;

    // The rate counts only if every frame reached an instance, and was forwarded.
    let chain = &report["chains"][0];
    ensure!(
        chain["started"] == clients && chain["messages_in"] == CYCLE_FRAMES + timed_frames,
        "{chain}"
    );
    ensure!(
        chain["drops"].as_object().is_some_and(|drops| drops.values().all(|count| count == 0)),
        "{chain}"
    );
    let expected_sent = if alone { CYCLE_FRAMES } else { CYCLE_FRAMES + timed_frames };
    ensure!(counts[0].sent.load(Relaxed) == expected_sent, "frames were lost");
    println!("{rate}");
    Ok(())
}
