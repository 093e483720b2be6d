//! Sends requests for `stages/work.c` in several streams, each a Poisson process from clients in a
//! random order. A request is timed from when it was due. Prints each stream's outcome as JSON.

use anyhow::{Result, ensure};
use load::{Statistics, multi_source::MultiSourceSocket};
use serde::Deserialize;
use serde_json::json;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

/// The sockets of `peers/work_server.c` are connected to it.
const PORT: u16 = 7999;

#[derive(clap::Args)]
pub struct Arguments {
    target: SocketAddrV4,
    seconds: f64,
    /// A JSON list
    streams: String,
}

#[derive(Deserialize)]
struct Stream {
    port: u16,
    first: Ipv4Addr,
    /// With none, each request is from a new one.
    clients: u32,
    rate: f64,
    steps: u32,
    /// In seconds.
    deadline: f64,
    #[serde(skip)]
    sent: u32,
    #[serde(skip)]
    due: f64,
    #[serde(skip)]
    answered: u32,
    #[serde(skip)]
    statistics: Statistics,
}

pub fn run(Arguments { target, seconds, streams }: Arguments) -> Result<()> {
    let mut streams: Vec<Stream> = serde_json::from_str(&streams)?;
    ensure!(
        seconds <= 60.0 && streams.iter().all(|it| it.rate * seconds < 3e6),
        "too many requests"
    );
    let (mut socket, mut rng) = (MultiSourceSocket::new(PORT)?, fastrand::Rng::with_seed(1));
    let end = seconds + streams.iter().map(|it| it.deadline).fold(0.0, f64::max);
    let run = u64::from(std::process::id()); // an overloaded server still answers earlier runs
    let (start, mut idle) = (Instant::now(), 0.0);
    while let Some(now) = Some(start.elapsed().as_secs_f64()).filter(|&now| now < end) {
        let mut has_worked = false;
        for (index, stream) in
            streams.iter_mut().enumerate().filter(|(_, it)| it.due < now.min(seconds))
        {
            let client = if stream.clients == 0 { stream.sent } else { rng.u32(..stream.clients) };
            let request = [stream.steps.into(), index as u64, stream.due.to_bits(), run]
                .map(u64::to_le_bytes);
            let target = SocketAddrV4::new(*target.ip(), stream.port);
            socket.send(stream.first.to_bits() + client, target, request.as_flattened())?;
            has_worked = true;
            stream.statistics.sent_late(Duration::from_secs_f64(now - stream.due));
            (stream.sent, stream.due) =
                (stream.sent + 1, stream.due - (1.0 - rng.f64()).ln() / stream.rate);
        }
        let mut reply = [[0; 8]; 4];
        while socket.receive(reply.as_flattened_mut()).is_some() {
            let [_, index, due, of_run] = reply.map(u64::from_le_bytes);
            if of_run != run {
                continue;
            }
            let (stream, due) =
                (&mut streams[index as usize], Duration::from_secs_f64(f64::from_bits(due)));
            stream.statistics.answered(start + due, Instant::now());
            (stream.answered, has_worked) = (stream.answered + 1, true);
        }
        if !has_worked && now < seconds {
            idle += start.elapsed().as_secs_f64() - now;
        }
    }
    let outcomes = streams.iter_mut().map(|Stream { statistics, sent, answered, .. }| {
        (statistics.lost, statistics.idle) =
            (sent.saturating_sub(*answered).into(), Duration::from_secs_f64(idle));
        statistics.report(seconds)
    });
    println!("{}", json!(outcomes.collect::<Vec<_>>()));
    Ok(())
}
