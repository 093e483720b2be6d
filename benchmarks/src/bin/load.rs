//! Sends one request from each of many new clients, at a steady rate, and times the first replies.
//!
//! It polls, and sends when a request is due whether or not earlier ones were answered. Prints the
//! latencies in nanoseconds as JSON, in order, with null for a request that got no right answer.

use anyhow::{Result, ensure};
use benchmarks::crowd::Crowd;
use clap::Parser;
use std::net::{Ipv4Addr, SocketAddrV4};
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
    ensure!(options.clients <= 1_000_000, "too many clients");
    let mut crowd = Crowd::new()?;

    let mut sent = Vec::with_capacity(options.clients as usize);
    let mut latencies = vec![None; options.clients as usize];
    let (mut answered, mut due) = (0, Instant::now());
    while answered < options.clients && due.elapsed() < Duration::from_secs(2) {
        if sent.len() < latencies.len() && Instant::now() >= due {
            let source = options.first.to_bits() + sent.len() as u32;
            sent.push(Instant::now());
            crowd.send(source, options.target, b"hi")?;
            due += Duration::from_micros(options.interval_us);
        }
        let mut reply = [0; 64];
        let Some((source, len)) = crowd.receive(&mut reply) else { continue };
        let (now, client) = (Instant::now(), source.wrapping_sub(options.first.to_bits()) as usize);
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
