//! Sends frames from many clients on one interface, and times their arrival on another.

use crate::frames;
use anyhow::{Result, ensure};
use load::Statistics;
use std::time::{Duration, Instant};
use switch::port::{self, Options};

/// Where a frame says when it was due, in nanoseconds from the start.
const STAMP: std::ops::Range<usize> = 42..50;
/// Without a rate, this many are kept on their way.
const WINDOW: usize = 1024;
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    from: String,
    to: String,
    len: usize,
    clients: usize,
    seconds: f64,
    /// Frames a second, sent whether or not earlier ones have arrived
    #[arg(long)]
    rate: Option<f64>,
}

pub fn run(Arguments { from, to, len, clients, seconds, rate }: Arguments) -> Result<()> {
    let options = Options { workers: 1, promiscuous: true, xdp_filter: &[] };
    let open = |name| anyhow::Ok(port::open(&format!("packet:{name}"), &options)?.ports.remove(0));
    let (from, to) = (open(from)?, open(to)?);
    let mut all: Vec<_> = (0..clients).map(|client| frames::from_client(client, len)).collect();
    let (mut rng, mut statistics) = (fastrand::Rng::with_seed(1), Statistics::default());
    let (start, mut sent, mut arrived, mut last_arrival) = (statistics.start, 0, 0, Duration::ZERO);
    let mut lost = 0;
    loop {
        let now = start.elapsed();
        let is_over = now.as_secs_f64() > seconds;
        if now - last_arrival > PATIENCE && (is_over || rate.is_none()) {
            (lost, last_arrival) = (sent - arrived, now);
        }
        if is_over && arrived + lost >= sent {
            break;
        }
        let due = rate.map_or(arrived + lost + WINDOW, |rate| (now.as_secs_f64() * rate) as usize);
        let count = if is_over { 0 } else { due.saturating_sub(sent).min(64) };
        for _ in 0..count {
            sent += 1;
            let due = rate.map_or(now, |rate| Duration::from_secs_f64(sent as f64 / rate));
            statistics.sent_late(now.saturating_sub(due));
            let frame = &mut all[rng.usize(..clients)];
            frame[STAMP].copy_from_slice(&(due.as_nanos() as u64).to_le_bytes());
            ensure!(from.send(&[frame]).is_ok());
        }
        from.flush(&mut |_| {});
        let before = arrived;
        to.receive(0, &mut |frame| {
            if let (true, Some(stamp)) =
                (frame.bytes.get(26..28) == Some(&[198, 19]), frame.bytes.get(STAMP))
            {
                statistics.answered(
                    start + Duration::from_nanos(stamp.try_into().map_or(0, u64::from_le_bytes)),
                    Instant::now(),
                );
                arrived += 1;
            }
        });
        if arrived > before {
            last_arrival = now;
        } else if count == 0 {
            statistics.idle += start.elapsed() - now;
        }
    }
    statistics.lost = sent.saturating_sub(arrived) as u64;
    println!("{}", statistics.report(seconds));
    Ok(())
}
