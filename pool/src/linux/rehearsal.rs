//! Finds a program's *usual pages*: those that it writes for an ordinary client. Each new sandbox
//! gets its copies of them at once, so that its first client does not wait for hundreds of faults.
//!
//! One sandbox is given a made-up client. Nothing that it sends goes anywhere, and it is then
//! destroyed.

use crate::{Outcome, Sandbox, Tick};
use mma::abi::{self, Header, Peer};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

/// A program that takes longer has little to gain.
const TIME_ALLOWED: Duration = Duration::from_millis(200);

/// Starts an instance, gives it a connection with `request` unless that is empty, and runs it until
/// it is idle. A failure only leaves fewer pages written.
pub(crate) fn rehearse(sandbox: &mut dyn Sandbox, request: &[u8]) -> Option<()> {
    let mut seed = [0; abi::SEED_SIZE];
    getrandom::fill(&mut seed).ok()?;
    let mut address = [0; 16];
    address[..4].copy_from_slice(&Ipv4Addr::LOCALHOST.octets());
    let protocol = libc::IPPROTO_TCP as u8;
    let peer = Peer {
        address,
        local_address: address,
        port: 1,
        ip_version: 4,
        protocol,
        ..Peer::default()
    };

    let inbox = &mut sandbox.mailbox().inbox;
    inbox.push(Header::new(abi::EVENT_START, 0), &[&seed]).ok()?;
    if !request.is_empty() {
        inbox.push(Header::new(abi::EVENT_OPEN, 1), &[bytemuck::bytes_of(&peer)]).ok()?;
        inbox.push(Header::new(abi::EVENT_DATA, 1), &[request]).ok()?;
    }
    inbox.publish();

    let mut tick = Tick::new().ok()?;
    tick.start().ok()?;
    let deadline = Instant::now() + TIME_ALLOWED;
    while Instant::now() < deadline && matches!(sandbox.run(TIME_ALLOWED), Outcome::Preempted(_)) {}
    Some(())
}
