//! The *bridge*: a process that stands between the daemon and one booted guest. To the daemon it
//! looks like a chain's last group, and to the guest like a router.
//!
//! The bridge parses whatever a hostile kernel sends, and it allocates. So it is a process of its
//! own, where a panic or a flood costs one instance and never a worker.
//!
//! - `channel` carries the rings' messages between the daemon and the bridge.
//! - `router` turns those messages into packets and back, with no kernel and no clock. It uses
//!   `packets`, `streams`, `datagrams`, `names` and `readiness`.
//! - `governor` pauses a guest that has no connection, and applies `cpu_limit`.
//! - This file is the event loop.

pub(super) mod channel;
mod datagrams;
mod governor;
mod names;
mod packets;
mod readiness;
mod router;
mod streams;
#[cfg(test)]
mod tests;

pub(super) use packets::{GATEWAY, GUEST};

use super::process::PidFd;
use crate::clock;
use channel::{MAX_MESSAGE, Notice};
use governor::{Action, Governor};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::socket::{setsockopt, sockopt};
use nix::time::ClockId;
use nix::unistd::{self, Pid};
use router::Router;
use serde::{Deserialize, Serialize};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// The most frames that are read from the guest before the daemon gets its turn.
const FRAMES_IN_BATCH: usize = 64;
/// The guest's frames are left unread while this many messages wait for the daemon.
const MAX_QUEUED_MESSAGES: usize = 64;
/// Room for the frames of many connections' windows, so that few are lost and sent again.
const LINK_BUFFER_SIZE: usize = 4 << 20;

/// What a guest serves, and what it may reach.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Network {
    pub port: u16,
    pub has_tcp: bool,
    pub has_udp: bool,
    pub backends: Vec<BackendAddress>,
    /// The text of the guest's `/etc/hosts`, from which its DNS queries are answered.
    pub hosts: String,
}

/// An address at which the guest reaches the backend `name`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct BackendAddress {
    pub address: Ipv4Addr,
    /// 0 stands for any port.
    pub port: u16,
    pub name: String,
}

/// The body of the daemon's first message to a bridge, as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub network: Network,
    pub cpu_limit: Duration,
    /// The daemon ends the bridge before it reaps Firecracker, so this id is not another's while the
    /// bridge starts.
    pub firecracker: u32,
}

/// The daemon's `bridge` subcommand. Standard input is the channel to the daemon, and standard
/// output is a packet socket on the guest's tap. Returns once the daemon has closed the channel.
pub fn bridge() -> io::Result<()> {
    // A terminal's Ctrl-C is for the daemon, which lets its instances finish.
    unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    crate::headroom::prefer_as_oom_victim();
    let (stdin, stdout) = (io::stdin(), io::stdout());
    let (daemon, link) = (stdin.as_fd(), stdout.as_fd());
    // Only root may exceed the system's limit on a socket's buffer.
    setsockopt(&link, sockopt::RcvBufForce, &LINK_BUFFER_SIZE)
        .or_else(|_| setsockopt(&link, sockopt::RcvBuf, &LINK_BUFFER_SIZE))?;

    let mut buffer = vec![0; MAX_MESSAGE];
    let (_, orders) = channel::receive(daemon, &mut buffer)?;
    let orders: Orders = serde_json::from_slice(orders)?;
    let mut bridge = Bridge {
        daemon,
        link,
        buffer,
        router: Router::new(orders.network, getrandom::u64()?),
        governor: Governor::new(orders.cpu_limit),
        firecracker: PidFd::open(orders.firecracker)?,
        firecracker_id: Pid::from_raw(orders.firecracker as i32),
        parent: Some(PidFd::open(std::os::unix::process::parent_id())?),
        started: Instant::now(),
    };
    loop {
        match bridge.run_round() {
            Err(Errno::EPIPE | Errno::ECONNRESET) => return Ok(()),
            result => result?,
        }
    }
}

struct Bridge<'a> {
    daemon: BorrowedFd<'a>,
    link: BorrowedFd<'a>,
    buffer: Vec<u8>,
    router: Router,
    governor: Governor,
    firecracker: PidFd,
    firecracker_id: Pid,
    /// The daemon that started the bridge, until it has exited after a reload.
    parent: Option<PidFd>,
    started: Instant,
}

impl Bridge<'_> {
    fn run_round(&mut self) -> nix::Result<()> {
        let now = self.started.elapsed();
        self.read_daemon()?;
        self.read_guest(now);
        let router_due = self.router.poll(now);
        self.govern(now)?;
        for frame in self.router.take_frames() {
            // A link may lose a frame.
            let _ = unistd::write(self.link, &frame);
        }
        self.write_daemon()?;
        // A paused guest would not answer a retransmission.
        let router_due = router_due.filter(|_| !self.governor.is_paused());
        self.wait(router_due.into_iter().chain(self.governor.due()).min())
    }

    /// Takes all of the daemon's messages. Flow control bounds what the router keeps of them.
    fn read_daemon(&mut self) -> nix::Result<()> {
        let mut cost = 0;
        loop {
            match channel::receive(self.daemon, &mut self.buffer) {
                Ok((header, body)) => {
                    cost += channel::cost(body);
                    self.router.take_message(header, body);
                }
                Err(Errno::EAGAIN) => break,
                Err(error) => return Err(error),
            }
        }
        if cost >= channel::NEARLY_FULL {
            self.router.messages.notify(Notice::Drained);
        }
        Ok(())
    }

    fn has_room_for_messages(&self) -> bool {
        self.router.messages.queue.len() < MAX_QUEUED_MESSAGES
    }

    fn read_guest(&mut self, now: Duration) {
        for _ in 0..FRAMES_IN_BATCH {
            if !self.has_room_for_messages() {
                break;
            }
            let Ok(len) = unistd::read(self.link, &mut self.buffer) else { break };
            self.router.take_frame(&self.buffer[..len], now);
        }
    }

    fn govern(&mut self, now: Duration) -> nix::Result<()> {
        // The bridge's own time counts too, since the guest's packets cause it.
        let cpu_time = || {
            let guest = ClockId::pid_cpu_clock_id(self.firecracker_id).and_then(ClockId::now);
            guest.map_or(Duration::ZERO, Duration::from)
                + clock::read(ClockId::CLOCK_PROCESS_CPUTIME_ID)
        };
        match self.governor.decide(now, self.router.take_activity(), cpu_time) {
            Some(Action::Pause) => self.firecracker.signal(Signal::SIGSTOP)?,
            Some(Action::Resume) => self.firecracker.signal(Signal::SIGCONT)?,
            Some(Action::End) => {
                self.firecracker.signal(Signal::SIGSTOP)?;
                self.router.messages.notify(Notice::CpuLimit);
            }
            None => {}
        }
        Ok(())
    }

    fn write_daemon(&mut self) -> nix::Result<()> {
        let queue = &mut self.router.messages.queue;
        while let Some((header, body)) = queue.front() {
            match channel::send(self.daemon, *header, body) {
                Ok(()) => drop(queue.pop_front()),
                Err(Errno::EAGAIN) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Sleeps until there is something to read or room to write, or until the time `due`.
    fn wait(&mut self, due: Option<Duration>) -> nix::Result<()> {
        let mut daemon = PollFlags::POLLIN;
        daemon.set(PollFlags::POLLOUT, !self.router.messages.queue.is_empty());
        let count = if self.has_room_for_messages() { 3 } else { 2 };
        let parent = self.parent.as_ref().map_or(self.daemon, AsFd::as_fd);
        let mut watched = [
            PollFd::new(parent, PollFlags::POLLIN),
            PollFd::new(self.daemon, daemon),
            PollFd::new(self.link, PollFlags::POLLIN),
        ];
        let timeout = due.map_or(PollTimeout::NONE, |due| {
            let millis = due.saturating_sub(self.started.elapsed()).as_micros().div_ceil(1000);
            PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut watched[..count], timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error),
        }
        // The parent's exit orphans Firecracker's process group, and Linux then continues it.
        if watched[0].any() == Some(true)
            && self.parent.take().is_some()
            && self.governor.is_paused()
        {
            self.firecracker.signal(Signal::SIGSTOP)?;
        }
        Ok(())
    }
}
