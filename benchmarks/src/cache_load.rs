//! A load generator for memcached servers over UDP: 135-byte values, 95% gets, every answer
//! checked. Prints the statistics as JSON.
//!
//! It stores every key before the clock starts, so each get is a hit. With `--rate` the load is
//! open loop. Without it the load is closed loop, and keeps a window of requests in flight.

use anyhow::{Result, ensure};
use load::Statistics;
use nix::sys::socket::{
    MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg, setsockopt, sockopt,
};
use std::io::{IoSlice, IoSliceMut};
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const KEYS: usize = 10_000;
const VALUE_LEN: usize = 135;
/// One request in this many is a set.
const REQUESTS_PER_SET: u8 = 20;
/// The most datagrams in one system call.
const BATCH: usize = 32;
/// The requests that a closed loop keeps in flight. They fit a socket's default buffer.
const WINDOW: usize = 128;
/// A run ends after this long with no answer.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_ANSWER_LEN: usize = 256;
const RECEIVE_BUFFER_SIZE: usize = 16 << 20;

/// memcached's header for UDP is four big-endian 16-bit numbers: the request's id, the datagram's
/// index (here 0), the number of datagrams (here 1), and a reserved 0.
const UDP_HEADER: [u8; 8] = [0, 0, 0, 0, 0, 1, 0, 0];
const REQUEST_IDS: usize = 1 << 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// The first server. The others are on the ports that follow
    target: SocketAddrV4,
    servers: usize,
    seconds: f64,
    /// Send this many a second whatever comes back, timed from when each was due
    #[arg(long)]
    rate: Option<f64>,
}

/// A request, with the answer that it must get.
struct Exchange {
    server: SockaddrIn,
    request: Vec<u8>,
    answer: Vec<u8>,
}

/// The two exchanges that there are for one key.
struct Key {
    set: Exchange,
    get: Exchange,
}

impl Key {
    fn new(arguments: &Arguments, index: usize) -> Self {
        let port = arguments.target.port() + (index % arguments.servers) as u16;
        let server = SocketAddrV4::new(*arguments.target.ip(), port).into();
        let name = format!("key:{index:012}");
        let value = format!("{index:0VALUE_LEN$}");
        let exchange = |request: String, answer: String| Exchange {
            server,
            request: request.into(),
            answer: answer.into(),
        };
        Self {
            set: exchange(
                format!("set {name} 0 0 {VALUE_LEN}\r\n{value}\r\n"),
                "STORED\r\n".into(),
            ),
            get: exchange(
                format!("get {name}\r\n"),
                format!("VALUE {name} 0 {VALUE_LEN}\r\n{value}\r\nEND\r\n"),
            ),
        }
    }
}

#[derive(Clone, Copy)]
struct Request<'a> {
    /// The time from which its latency is measured.
    due: Instant,
    exchange: &'a Exchange,
}

struct Generator<'a> {
    socket: UdpSocket,
    /// The requests that await an answer, by id.
    pending: Vec<Option<Request<'a>>>,
    /// By id: whether the id was ever used again while it still awaited an answer. A wrong answer
    /// with such an id may be the late answer to the earlier request, and is ignored.
    was_reused: Vec<bool>,
    last_id: u16,
    in_flight: usize,
    statistics: Statistics,
    send_headers: MultiHeaders<SockaddrIn>,
    receive_headers: MultiHeaders<SockaddrIn>,
    buffers: [[u8; MAX_ANSWER_LEN]; BATCH],
}

impl<'a> Generator<'a> {
    fn send(&mut self, batch: &[Request<'a>]) -> Result<()> {
        let mut headers = [UDP_HEADER; BATCH];
        let now = Instant::now();
        for (header, &request) in headers.iter_mut().zip(batch) {
            self.last_id = self.last_id.wrapping_add(1);
            header[..2].copy_from_slice(&self.last_id.to_be_bytes());
            let id = usize::from(self.last_id);
            if self.pending[id].replace(request).is_some() {
                self.was_reused[id] = true;
            }
            self.statistics.sent_late(now - request.due);
        }
        self.in_flight += batch.len();
        let datagrams: Vec<_> = headers
            .iter()
            .zip(batch)
            .map(|(header, request)| {
                [IoSlice::new(header), IoSlice::new(&request.exchange.request)]
            })
            .collect();
        let servers: Vec<_> = batch.iter().map(|request| Some(request.exchange.server)).collect();
        let fd = self.socket.as_raw_fd();
        sendmmsg(fd, &mut self.send_headers, &datagrams, servers, [], MsgFlags::empty())?;
        Ok(())
    }

    /// Takes a batch of answers without waiting, and returns whether there were any.
    fn receive(&mut self) -> Result<bool> {
        let mut buffers = self.buffers.each_mut().map(|buffer| [IoSliceMut::new(buffer)]);
        let fd = self.socket.as_raw_fd();
        let flags = MsgFlags::MSG_DONTWAIT;
        let Ok(datagrams) = recvmmsg(fd, &mut self.receive_headers, &mut buffers, flags, None)
        else {
            return Ok(false);
        };
        for datagram in datagrams {
            let (header, text) =
                datagram.iovs().next().unwrap_or_default().split_at(UDP_HEADER.len());
            let id = usize::from(u16::from_be_bytes([header[0], header[1]]));
            let Some(request) = self.pending[id] else { continue };
            if text != request.exchange.answer {
                ensure!(self.was_reused[id], "a wrong answer: {}", text.escape_ascii());
                continue;
            }
            self.pending[id] = None;
            self.statistics.answered(request.due, Instant::now());
            self.in_flight -= 1;
        }
        Ok(true)
    }

    /// Sends each exchange's request, at `rate` a second or else in a closed loop, and then waits
    /// for the last answers.
    fn run(
        &mut self,
        mut exchanges: impl Iterator<Item = &'a Exchange>,
        rate: Option<f64>,
    ) -> Result<()> {
        let interval = rate.map(|rate| Duration::from_secs_f64(rate.recip()));
        let mut batch = Vec::new();
        let mut next_due = Instant::now();
        let mut last_answer = Instant::now();
        let mut has_more = true;
        while (has_more || self.in_flight > 0) && last_answer.elapsed() < ANSWER_TIMEOUT {
            let now = Instant::now();
            batch.clear();
            while has_more && batch.len() < BATCH {
                let due = match interval {
                    Some(_) if next_due <= now => next_due,
                    None if self.in_flight + BATCH <= WINDOW => now,
                    _ => break,
                };
                match exchanges.next() {
                    Some(exchange) => batch.push(Request { due, exchange }),
                    None => has_more = false,
                }
                next_due += interval.unwrap_or_default();
            }
            if !batch.is_empty() {
                self.send(&batch)?;
            }
            if self.receive()? {
                last_answer = now;
            } else if batch.is_empty() {
                self.statistics.idle += now.elapsed();
            }
        }
        self.statistics.lost += self.in_flight as u64;
        Ok(())
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let keys: Vec<_> = (0..KEYS).map(|index| Key::new(&arguments, index)).collect();
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_SIZE)?;
    let mut generator = Generator {
        socket,
        pending: vec![None; REQUEST_IDS],
        was_reused: vec![false; REQUEST_IDS],
        last_id: 0,
        in_flight: 0,
        statistics: Statistics::default(),
        send_headers: MultiHeaders::preallocate(BATCH, None),
        receive_headers: MultiHeaders::preallocate(BATCH, None),
        buffers: [[0; MAX_ANSWER_LEN]; BATCH],
    };

    // One request goes first, alone, since the kernel queues only a few while ARP resolves the
    // address.
    generator.run(std::iter::once(&keys[0].set), None)?;
    generator.run(keys.iter().map(|key| &key.set), None)?;
    ensure!(generator.in_flight == 0, "not every key was stored");

    generator.statistics = Statistics::default();
    let mut rng = fastrand::Rng::with_seed(1);
    let end = Instant::now() + Duration::from_secs_f64(arguments.seconds);
    let random_exchange = || {
        if Instant::now() >= end {
            return None;
        }
        let key = &keys[rng.usize(..KEYS)];
        Some(if rng.u8(..REQUESTS_PER_SET) == 0 { &key.set } else { &key.get })
    };
    generator.run(std::iter::from_fn(random_exchange), arguments.rate)?;
    println!("{}", generator.statistics.report(arguments.seconds));
    Ok(())
}
