//! Sends one request from each of many new clients, at a steady rate, and times the first replies.
//!
//! It polls, and sends when a request is due whether or not earlier ones were answered. Prints the
//! latencies in nanoseconds as JSON, in order, with null for a request that got no right answer.

use anyhow::{Result, ensure};
use clap::Parser;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

#[derive(Parser)]
struct Options {
    target: SocketAddrV4,
    /// The first client's address. This machine must own it and all that follow
    first: Ipv4Addr,
    clients: u32,
    interval_us: u64,
    /// What a right answer is
    expect: String,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.clients <= 100_000, "too many clients");
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_nonblocking(true)?;
    setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
    let (fd, target) = (socket.as_raw_fd(), SockaddrIn::from(options.target));

    let mut sent = Vec::with_capacity(options.clients as usize);
    let mut latencies = vec![None; options.clients as usize];
    let (mut answered, mut due) = (0, Instant::now());
    let mut control = nix::cmsg_space!(nix::libc::in_pktinfo);
    while answered < options.clients && due.elapsed() < Duration::from_secs(2) {
        if sent.len() < latencies.len() && Instant::now() >= due {
            let source = nix::libc::in_addr {
                s_addr: (options.first.to_bits() + sent.len() as u32).to_be(),
            };
            let from =
                nix::libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
            sent.push(Instant::now());
            sendmsg(
                fd,
                &[IoSlice::new(b"hi")],
                &[ControlMessage::Ipv4PacketInfo(&from)],
                MsgFlags::empty(),
                Some(&target),
            )?;
            due += Duration::from_micros(options.interval_us);
        }
        let mut reply = [0; 64];
        let mut parts = [IoSliceMut::new(&mut reply)];
        let Ok(received) = recvmsg::<()>(fd, &mut parts, Some(&mut control), MsgFlags::empty())
        else {
            continue;
        };
        let (now, len) = (Instant::now(), received.bytes);
        let Some(ControlMessageOwned::Ipv4PacketInfo(to)) = received.cmsgs()?.next() else {
            continue;
        };
        let client =
            u32::from_be(to.ipi_addr.s_addr).wrapping_sub(options.first.to_bits()) as usize;
        if client < sent.len()
            && latencies[client].is_none()
            && &reply[..len] == options.expect.as_bytes()
        {
            latencies[client] = Some((now - sent[client]).as_nanos() as u64);
            answered += 1;
        }
    }
    println!("{}", serde_json::json!(latencies));
    Ok(())
}
