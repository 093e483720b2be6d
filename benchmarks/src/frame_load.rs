//! A load generator for a middlebox: sends frames from many clients on one interface, and times
//! their arrival on another. Prints the statistics as JSON.
//!
//! With `--rate` the load is open loop, and a frame is timed from when it was due. Without it the
//! load is closed loop, and keeps a window of frames in flight.

use crate::frames::{self, DATA_START};
use anyhow::{Result, ensure};
use load::Statistics;
use std::ops::Range;
use std::time::{Duration, Instant};
use switch::port::{self, Options};

/// The bytes in which a frame carries the time that it was due, in nanoseconds from the start.
const TIMESTAMP: Range<usize> = DATA_START..DATA_START + size_of::<u64>();
/// The frames that a closed loop keeps in flight.
const WINDOW: usize = 1024;
/// The most frames that are sent between two looks for arrivals.
const MAX_BATCH: usize = 64;
/// After this long with no arrival, the frames in flight are given up for lost.
const LOSS_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    /// The interface on which to send
    from: String,
    /// The interface on which to receive
    to: String,
    /// The length of each frame
    len: usize,
    clients: usize,
    seconds: f64,
    /// Frames a second, sent whether or not earlier ones have arrived
    #[arg(long)]
    rate: Option<f64>,
}

/// When the frame was due, from the start. `None` if it is not one of this program's frames.
fn due_time(frame: &[u8]) -> Option<Duration> {
    if !frames::is_from_client(frame) {
        return None;
    }
    Some(Duration::from_nanos(u64::from_le_bytes(frame.get(TIMESTAMP)?.try_into().ok()?)))
}

pub fn run(Arguments { from, to, len, clients, seconds, rate }: Arguments) -> Result<()> {
    let options = Options { workers: 1, promiscuous: true, xdp_filter: &[] };
    let open = |name| anyhow::Ok(port::open(&format!("packet:{name}"), &options)?.ports.remove(0));
    let sender = open(from)?;
    let receiver = open(to)?;
    let mut frame_of_client: Vec<_> =
        (0..clients).map(|client| frames::from_client(client, len)).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut statistics = Statistics::default();
    let start = statistics.start;
    let mut sent = 0;
    let mut arrived = 0;
    let mut given_up = 0;
    let mut last_progress = Duration::ZERO;
    loop {
        let now = start.elapsed();
        let is_time_up = now.as_secs_f64() > seconds;
        // Lost frames would otherwise hold up a closed loop, or the end of the run, for ever.
        if now - last_progress > LOSS_TIMEOUT && (is_time_up || rate.is_none()) {
            given_up = sent - arrived;
            last_progress = now;
        }
        if is_time_up && arrived + given_up >= sent {
            break;
        }

        let should_have_sent = match rate {
            Some(rate) => (now.as_secs_f64() * rate) as usize,
            None => arrived + given_up + WINDOW,
        };
        let batch =
            if is_time_up { 0 } else { should_have_sent.saturating_sub(sent).min(MAX_BATCH) };
        for _ in 0..batch {
            sent += 1;
            let due = rate.map_or(now, |rate| Duration::from_secs_f64(sent as f64 / rate));
            statistics.sent_late(now.saturating_sub(due));
            let frame = &mut frame_of_client[rng.usize(..clients)];
            frame[TIMESTAMP].copy_from_slice(&(due.as_nanos() as u64).to_le_bytes());
            ensure!(sender.send(&[frame]).is_ok());
        }
        sender.flush(&mut |_| {});

        let arrived_before = arrived;
        receiver.receive(0, &mut |frame| {
            if let Some(due) = due_time(frame.bytes) {
                statistics.answered(start + due, Instant::now());
                arrived += 1;
            }
        });
        if arrived > arrived_before {
            last_progress = now;
        } else if batch == 0 {
            statistics.idle += start.elapsed() - now;
        }
    }
    statistics.lost = sent.saturating_sub(arrived) as u64;
    println!("{}", statistics.report(seconds));
    Ok(())
}
