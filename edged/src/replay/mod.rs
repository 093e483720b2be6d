//! Runs chains on a capture file, by the capture's own clock, and writes what leaves them.

mod files;

use crate::Offline;
use crate::host::Host;
use anyhow::{Context, Result};
use files::Output;
use ipnet::IpNet;
use pool::clock;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;
use switch::port::{Link, Memory};
use switch::wire::{ethernet::Ethernet, offload};

/// Timers are this coarse on a host that sleeps, too.
const TIMER_STEP_NS: u64 = 1_000_000;
/// Timers go on for this long after the last packet.
const AFTERMATH_NS: u64 = 2_000_000_000;

/// Tells which port a frame would have come in by.
struct Sides {
    clients: Vec<IpNet>,
    /// Without those: for each address so far, its port. A stranger who writes to one is a client.
    learned: HashMap<IpAddr, usize>,
}

impl Sides {
    fn of(&mut self, frame: &[u8]) -> usize {
        let Ok(Some((ip, _))) = Ethernet::parse(frame, None).and_then(|link| link.ip()) else {
            return 0;
        };
        let is_client = |address| self.clients.iter().any(|prefix| prefix.contains(&address));
        if !self.clients.is_empty() {
            return usize::from(!is_client(ip.source) && is_client(ip.destination));
        }
        let opposite = self.learned.get(&ip.destination).map_or(0, |port| port ^ 1);
        let port = *self.learned.entry(ip.source).or_insert(opposite);
        self.learned.entry(ip.destination).or_insert(port ^ 1);
        port
    }
}

struct Replay<'a> {
    ports: &'a [Memory; 2],
    output: Output,
    written: usize,
}

impl Replay<'_> {
    fn settle(&mut self, worker: &mut Offline) -> Result<()> {
        worker.settle()?;
        for frame in self.ports.iter().flat_map(Memory::take_sent) {
            self.output.write(clock::now_ns(), &frame)?;
            self.written += 1;
        }
        Ok(())
    }

    /// A time that is past leaves the clock where it is.
    fn advance(&mut self, worker: &mut Offline, to_ns: u64) -> Result<()> {
        while let Some(due_ns) = worker.next_timer_ns().filter(|&due_ns| due_ns <= to_ns) {
            clock::hold_at(
                due_ns.max(clock::now_ns() + TIMER_STEP_NS).min(to_ns.max(clock::now_ns())),
            );
            self.settle(worker)?;
        }
        clock::hold_at(to_ns.max(clock::now_ns()));
        Ok(())
    }
}

pub fn run(host: Host, input: &Path, output: &Path, clients: Vec<IpNet>) -> Result<Value> {
    let name = || input.display().to_string();
    let mut frames = files::read(input).with_context(name)?.peekable();
    clock::hold_at(
        frames.peek().and_then(|first| first.as_ref().ok()).map_or(1, |first| first.wall_ns),
    );
    let link = Link { mac: None, mtu: 1500 };
    let ports = [Memory::new(link)?, Memory::new(link)?];
    let mut replay = Replay { ports: &ports, output: Output::create(output)?, written: 0 };
    let (mut sides, mut read) = (Sides { clients, learned: HashMap::new() }, 0);
    let mut report = host.offline(ports.clone().map(|port| Box::new(port) as _), |worker| {
        let matches = || worker.chains().flat_map(|chain| &chain.manifest.matches);
        let has_uplink = matches().next().is_some();
        if sides.clients.is_empty() && matches().all(|each| !each.clients.is_empty()) {
            sides.clients = matches().flat_map(|each| each.clients.clone()).collect();
        }
        for frame in frames {
            read += 1;
            let mut frame = frame.with_context(|| format!("{}: packet {read}", name()))?;
            replay.advance(worker, frame.wall_ns)?;
            offload::finish_checksum_if_due(&mut frame.bytes);
            let port =
                if has_uplink { frame.port.unwrap_or_else(|| sides.of(&frame.bytes)) } else { 0 };
            ports[port].give(frame.bytes);
            worker.receive(port);
            replay.settle(worker)?;
        }
        replay.advance(worker, clock::now_ns() + AFTERMATH_NS)
    })?;
    replay.output.finish()?;
    (report["read"], report["written"]) = (json!(read), json!(replay.written));
    report["guessed_sides"] = json!(!sides.learned.is_empty());
    Ok(report)
}
