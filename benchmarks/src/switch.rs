//! Times one worker of the daemon between ports in memory, on 64-byte frames from clients in a random
//! order. Prints frames a second.

use crate::endless::{Counts, Endless, ORDER};
use anyhow::{Result, ensure};
use edged::control::steering::Change;
use edged::host::Host;
use pool::Isolation;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::{path::PathBuf, time::Instant};
use switch::port::BATCH_FRAMES;

#[derive(clap::Args)]
pub struct Arguments {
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

pub fn run(
    Arguments { bundle, isolation, clients, seconds, alone, changes }: Arguments,
) -> Result<()> {
    let counts = Arc::<[Counts]>::from([Counts::default()]);
    let changes: Vec<Change> = changes.map_or(Ok(Vec::new()), |path| {
        anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?)
    })?;
    let host =
        Host { bundles: vec![bundle], isolation: Some(isolation), changes, ..Host::default() };
    let (mut count, mut rate) = (0, 0.0);
    let report = host.offline(Endless::pair(clients, &counts, 0, usize::MAX)?, |worker| {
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
    ensure!(
        counts[0].sent.load(Relaxed) == ORDER + if alone { 0 } else { count },
        "frames were lost"
    );
    println!("{rate}");
    Ok(())
}
