//! Loads memcached servers over UDP: 135-byte values, 95% gets, every answer checked.
//!
//! It stores every key before the clock starts, so each get is a hit.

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
const BATCH: usize = 32;
/// Requests in flight when there is no rate. They fit a socket's default buffer.
const WINDOW: usize = 128;
const PATIENCE: Duration = Duration::from_millis(500);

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

struct Exchange {
    to: SockaddrIn,
    request: Vec<u8>,
    answer: Vec<u8>,
}

fn exchanges(options: &Arguments, key: usize) -> [Exchange; 2] {
    let port = options.target.port() + (key % options.servers) as u16;
    let (name, value) = (format!("key:{key:012}"), format!("{key:0135}"));
    let set = (format!("set {name} 0 0 135\r\n{value}\r\n"), "STORED\r\n".into());
    let get = (format!("get {name}\r\n"), format!("VALUE {name} 0 135\r\n{value}\r\nEND\r\n"));
    let to = SocketAddrV4::new(*options.target.ip(), port).into();
    [set, get].map(|(request, answer)| Exchange {
        to,
        request: request.into(),
        answer: answer.into(),
    })
}

struct Load<'a> {
    socket: UdpSocket,
    /// By the 16-bit number in memcached's frame header.
    open: Vec<Option<(Instant, &'a Exchange)>>,
    /// The number was used again before its answer came, so that one may come in the new one's place.
    is_reused: Vec<bool>,
    number: u16,
    in_flight: usize,
    statistics: Statistics,
    headers: [MultiHeaders<SockaddrIn>; 2],
    buffers: [[u8; 256]; BATCH],
}

impl<'a> Load<'a> {
    fn send(&mut self, batch: &[(Instant, &'a Exchange)]) -> Result<()> {
        let (mut frames, now) = ([[0, 0, 0, 0, 0, 1, 0, 0]; BATCH], Instant::now());
        for (frame, &each) in frames.iter_mut().zip(batch) {
            self.number = self.number.wrapping_add(1);
            frame[..2].copy_from_slice(&self.number.to_be_bytes());
            let number = usize::from(self.number);
            self.is_reused[number] |= self.open[number].replace(each).is_some();
            self.statistics.sent_late(now - each.0);
        }
        self.in_flight += batch.len();
        let parts = frames
            .iter()
            .zip(batch)
            .map(|(frame, (_, each))| [IoSlice::new(frame), IoSlice::new(&each.request)]);
        let parts: Vec<_> = parts.collect();
        let to: Vec<_> = batch.iter().map(|(_, each)| Some(each.to)).collect();
        sendmmsg(self.socket.as_raw_fd(), &mut self.headers[0], &parts, to, [], MsgFlags::empty())?;
        Ok(())
    }

    fn receive(&mut self) -> Result<bool> {
        let mut parts = self.buffers.each_mut().map(|buffer| [IoSliceMut::new(buffer)]);
        let (fd, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        let Ok(all) = recvmmsg(fd, &mut self.headers[1], &mut parts, flags, None) else {
            return Ok(false);
        };
        for received in all {
            let (frame, text) = received.iovs().next().unwrap_or_default().split_at(8);
            let number = usize::from(frame[0]) << 8 | usize::from(frame[1]);
            let is_its = |it: &mut (_, &Exchange)| !self.is_reused[number] || it.1.answer == text;
            if let Some((asked, exchange)) = self.open[number].take_if(is_its) {
                ensure!(text == exchange.answer, "a wrong answer: {}", text.escape_ascii());
                self.statistics.answered(asked, Instant::now());
                self.in_flight -= 1;
            }
        }
        Ok(true)
    }

    /// Sends them all, and waits for the last answers.
    fn run(
        &mut self,
        mut all: impl Iterator<Item = &'a Exchange>,
        rate: Option<f64>,
    ) -> Result<()> {
        let (mut batch, mut due, mut heard) = (Vec::new(), Instant::now(), Instant::now());
        let mut is_sending = true;
        while (is_sending || self.in_flight > 0) && heard.elapsed() < PATIENCE {
            let now = Instant::now();
            batch.clear();
            while is_sending
                && batch.len() < BATCH
                && rate.map_or(self.in_flight + BATCH <= WINDOW, |_| due <= now)
            {
                let next = all.next();
                is_sending = next.is_some();
                batch.extend(next.map(|each| (rate.map_or(now, |_| due), each)));
                due += Duration::from_secs_f64(rate.map_or(0.0, f64::recip));
            }
            if !batch.is_empty() {
                self.send(&batch)?;
            }
            if self.receive()? {
                heard = now;
            } else if batch.is_empty() {
                self.statistics.idle += now.elapsed();
            }
        }
        self.statistics.lost += self.in_flight as u64;
        Ok(())
    }
}

pub fn run(options: Arguments) -> Result<()> {
    let keys: Vec<_> = (0..KEYS).map(|key| exchanges(&options, key)).collect();
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
    let mut load = Load {
        socket,
        open: vec![None; 1 << 16],
        is_reused: vec![false; 1 << 16],
        number: 0,
        in_flight: 0,
        statistics: Statistics::default(),
        headers: [(); 2].map(|()| MultiHeaders::preallocate(BATCH, None)),
        buffers: [[0; 256]; BATCH],
    };
    // The first alone, since few can wait for the address to be resolved.
    load.run(keys.iter().take(1).map(|[set, _]| set), None)?;
    load.run(keys.iter().map(|[set, _]| set), None)?;
    ensure!(load.in_flight == 0, "not every key was stored");
    load.statistics = Statistics::default();
    let (mut rng, end) =
        (fastrand::Rng::with_seed(1), Instant::now() + Duration::from_secs_f64(options.seconds));
    let pick =
        || (Instant::now() < end).then(|| &keys[rng.usize(..KEYS)][usize::from(rng.u8(..20) > 0)]);
    load.run(std::iter::from_fn(pick), options.rate)?;
    println!("{}", load.statistics.report(options.seconds));
    Ok(())
}
