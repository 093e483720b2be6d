//! An open-loop load generator for the benchmarks of deadlines, whose server is `stages/work.c`.
//!
//! It sends several streams of UDP requests at once, each a Poisson process from clients in a
//! random order. A request is timed from when it was due. Prints a JSON list with each stream's
//! statistics.

use anyhow::{Result, ensure};
use load::{Statistics, multi_source::MultiSourceSocket};
use serde::Deserialize;
use serde_json::json;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

/// The port from which every client sends. The sockets of `peers/work_server.c` are connected to
/// it.
const CLIENT_PORT: u16 = 7999;
const MAX_SECONDS: f64 = 60.0;
const MAX_REQUESTS_PER_STREAM: f64 = 3e6;

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's address. Each stream has its own port
    target: SocketAddrV4,
    seconds: f64,
    /// A JSON list of streams
    streams: String,
}

#[derive(Deserialize)]
struct Stream {
    /// The server's port.
    port: u16,
    /// The first client's address. The other clients have the addresses that follow.
    first: Ipv4Addr,
    /// The number of clients. With 0, each request is from a new client.
    clients: u32,
    /// Requests a second, on average.
    rate: f64,
    /// How much work each request asks for.
    steps: u32,
    /// In seconds. After the last request, replies are awaited for the longest deadline of any
    /// stream.
    deadline: f64,

    /// When the next request is due, in seconds from the start.
    #[serde(skip)]
    next_due: f64,
    #[serde(skip)]
    sent: u32,
    #[serde(skip)]
    answered: u32,
    #[serde(skip)]
    statistics: Statistics,
}

/// A request, which the server sends back as its reply. Each field is a little-endian 64-bit word.
struct Message {
    steps: u64,
    /// The index of the stream.
    stream: usize,
    /// When the request was due, in seconds from the start.
    due: f64,
    /// Tells this run's replies from those to earlier runs, which an overloaded server may still
    /// send.
    run: u64,
}

type Words = [[u8; 8]; 4];

impl Message {
    fn encode(&self) -> Words {
        [self.steps, self.stream as u64, self.due.to_bits(), self.run].map(u64::to_le_bytes)
    }

    fn decode(words: Words) -> Self {
        let [steps, stream, due, run] = words.map(u64::from_le_bytes);
        Self { steps, stream: stream as usize, due: f64::from_bits(due), run }
    }
}

pub fn run(Arguments { target, seconds, streams }: Arguments) -> Result<()> {
    let mut streams: Vec<Stream> = serde_json::from_str(&streams)?;
    ensure!(
        seconds <= MAX_SECONDS
            && streams.iter().all(|stream| stream.rate * seconds < MAX_REQUESTS_PER_STREAM),
        "too many requests"
    );
    let mut socket = MultiSourceSocket::new(CLIENT_PORT)?;
    let mut rng = fastrand::Rng::with_seed(1);
    let end = seconds + streams.iter().map(|stream| stream.deadline).fold(0.0, f64::max);
    let run = u64::from(std::process::id());
    let mut idle_seconds = 0.0;
    let start = Instant::now();
    loop {
        let now = start.elapsed().as_secs_f64();
        if now >= end {
            break;
        }
        let mut has_worked = false;

        for (index, stream) in streams.iter_mut().enumerate() {
            let due = stream.next_due;
            if due >= now.min(seconds) {
                continue;
            }
            let client = if stream.clients == 0 { stream.sent } else { rng.u32(..stream.clients) };
            let request = Message { steps: stream.steps.into(), stream: index, due, run };
            let server = SocketAddrV4::new(*target.ip(), stream.port);
            socket.send(
                stream.first.to_bits() + client,
                server,
                request.encode().as_flattened(),
            )?;
            stream.statistics.sent_late(Duration::from_secs_f64(now - due));
            stream.sent += 1;
            // The gaps in a Poisson process are exponentially distributed.
            stream.next_due += -(1.0 - rng.f64()).ln() / stream.rate;
            has_worked = true;
        }

        let mut words = Words::default();
        while socket.receive(words.as_flattened_mut()).is_some() {
            let reply = Message::decode(words);
            if reply.run != run {
                continue;
            }
            let stream = &mut streams[reply.stream];
            stream.statistics.answered(start + Duration::from_secs_f64(reply.due), Instant::now());
            stream.answered += 1;
            has_worked = true;
        }

        if !has_worked && now < seconds {
            idle_seconds += start.elapsed().as_secs_f64() - now;
        }
    }

    let mut reports = Vec::new();
    for Stream { statistics, sent, answered, .. } in &mut streams {
        statistics.lost = sent.saturating_sub(*answered).into();
        statistics.idle = Duration::from_secs_f64(idle_seconds);
        reports.push(statistics.report(seconds));
    }
    println!("{}", json!(reports));
    Ok(())
}
