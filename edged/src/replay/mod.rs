//! `edged replay`: runs chains on a capture file, and writes the frames that leave them to another.
//!
//! The main thread drives one worker, whose network ports are simulated in memory. The clock is
//! frozen, and follows the capture's timestamps, so timers fire as they would have, however fast
//! the replay runs.
//!
//! Each packet goes through `files` (read it), `link_layer` and `restore` (turn it back into the
//! Ethernet frames that were on the wire) and `sides` (choose the link by which it comes in).
//! `notices` collects what to tell the user about packets that were skipped or altered.

mod files;
mod ip_header;
mod link_layer;
mod notices;
mod restore;
mod sides;

use crate::datapath::worker::Offline;
use crate::host::{Host, PortPair};
use anyhow::{Context, Result, ensure};
use files::{Input, Output, Record};
use ipnet::IpNet;
use notices::Notice;
use pool::clock;
use restore::{Frame, Restorer};
use serde_json::{Value, json};
use sides::{Side, Sides};
use std::path::Path;
use switch::port::{Link, Memory};

/// The clock moves in steps of at least this to fire timers. A real worker's timers are as coarse
/// while it sleeps.
const TIMER_STEP_NS: u64 = 1_000_000;
/// Timers go on firing for this long after the last packet.
const RUN_ON_NS: u64 = 2_000_000_000;
const MTU: usize = 1500;

/// How the snap length cut the frame that was just given to the worker.
#[derive(Clone, Copy)]
struct Truncation {
    frame_len: usize,
    /// How many of the frame's last bytes the capture lacked.
    missing: usize,
}

struct Replay {
    clients_port: Memory,
    uplink_port: Memory,
    /// Whether any chain is a middlebox. If none is, every frame comes in by the clients' port.
    has_uplink: bool,
    sides: Sides,
    restorer: Restorer,
    output: Output,
    packets_read: usize,
    packets_skipped: usize,
    frames_written: usize,
}

impl Replay {
    /// Takes from the chains' manifests what is needed to interpret the capture.
    fn learn_from_chains(&mut self, worker: &Offline) {
        let matches: Vec<_> = worker.chains().flat_map(|chain| &chain.manifest.matches).collect();
        self.has_uplink = !matches.is_empty();
        // Without `--client`, the chains' `match` rules say who the clients are, provided that
        // every rule has `client` prefixes.
        if self.sides.clients.is_empty() && matches.iter().all(|rule| !rule.clients.is_empty()) {
            self.sides.clients = matches.iter().flat_map(|rule| rule.clients.clone()).collect();
        }
        let services = worker.chains().filter(|chain| !chain.manifest.is_middlebox());
        self.restorer.service_addresses =
            services.flat_map(|chain| chain.manifest.addresses.clone()).collect();
    }

    /// Moves the clock to the packet's time, and gives the worker the packet's frames one by one.
    fn feed(&mut self, worker: &mut Offline, record: &Record) -> Result<()> {
        self.advance_clock(worker, record.wall_ns)?;
        let frames = self.restorer.frames(record);
        self.packets_read += 1;
        if frames.is_empty() {
            self.packets_skipped += 1;
        }
        for Frame { bytes, missing } in frames {
            let side = if self.has_uplink {
                record.port.unwrap_or_else(|| self.sides.of_frame(&bytes))
            } else {
                Side::Clients
            };
            let truncation = Truncation { frame_len: bytes.len(), missing };
            match side {
                Side::Clients => self.clients_port.give(bytes),
                Side::Uplink => self.uplink_port.give(bytes),
            }
            worker.receive(side as usize);
            self.run_and_write(worker, Some(truncation))?;
        }
        Ok(())
    }

    /// Runs the worker until it is idle, and writes out the frames that it sent.
    ///
    /// A frame of the same length as a truncated input is taken to be that input, passed on. It is
    /// truncated again, so that the zeros that stood in for the missing bytes are not written.
    fn run_and_write(&mut self, worker: &mut Offline, input: Option<Truncation>) -> Result<()> {
        worker.settle()?;
        for frame in [&self.clients_port, &self.uplink_port].into_iter().flat_map(Memory::take_sent)
        {
            let missing = match input {
                Some(input) if input.frame_len == frame.len() => input.missing,
                _ => 0,
            };
            self.output.write(clock::now_ns(), &frame, missing)?;
            self.frames_written += 1;
        }
        Ok(())
    }

    /// Moves the clock to `to_ns`, stopping on the way to fire each timer. The clock never goes
    /// back.
    fn advance_clock(&mut self, worker: &mut Offline, to_ns: u64) -> Result<()> {
        let end_ns = to_ns.max(clock::now_ns());
        while let Some(due_ns) = worker.next_timer_ns()
            && due_ns <= to_ns
        {
            let stop_ns = due_ns.max(clock::now_ns() + TIMER_STEP_NS);
            clock::freeze_at(stop_ns.min(end_ns));
            self.run_and_write(worker, None)?;
        }
        clock::freeze_at(end_ns);
        Ok(())
    }
}

/// Replays `input` into `output`, and returns a report. `clients` has the prefixes of the addresses
/// that are on the clients' side of a middlebox, if the user gave any.
pub fn run(host: Host, input: &Path, output: &Path, clients: Vec<IpNet>) -> Result<Value> {
    let input_name = || input.display().to_string();
    let mut capture = Input::open(input).with_context(input_name)?;
    let mut next = capture.next_record().with_context(input_name)?;
    // The chains' `on_init` hooks run at the time of the first packet. An empty file gets the
    // earliest time at which the clock can be frozen, 1 ns.
    clock::freeze_at(next.as_ref().map_or(1, |first| first.wall_ns));
    let link = Link { mac: None, mtu: MTU };
    let mut replay = Replay {
        clients_port: Memory::new(link)?,
        uplink_port: Memory::new(link)?,
        has_uplink: false,
        sides: Sides::new(clients),
        restorer: Restorer::default(),
        output: Output::create(output)?,
        packets_read: 0,
        packets_skipped: 0,
        frames_written: 0,
    };
    let ports = PortPair {
        clients: Box::new(replay.clients_port.clone()),
        uplink: Box::new(replay.uplink_port.clone()),
    };
    let mut report = host.drive_on_ports(ports, |worker| {
        replay.learn_from_chains(worker);
        while let Some(record) = next {
            replay.feed(worker, &record)?;
            next = capture.next_record().with_context(input_name)?;
        }
        replay.advance_clock(worker, clock::now_ns() + RUN_ON_NS)
    })?;
    replay.output.finish()?;

    let mut notices = replay.restorer.notices;
    if let Some(number) = capture.cut_off_at {
        notices.add(Notice::CutOff, number);
    }
    ensure!(
        replay.packets_read == 0 || replay.packets_skipped < replay.packets_read,
        "{}: no packet could be used\n{notices}",
        input_name()
    );
    report["read"] = json!(replay.packets_read);
    report["written"] = json!(replay.frames_written);
    report["skipped"] = json!(replay.packets_skipped);
    report["notes"] = notices.to_json();
    report["guessed_sides"] = json!(replay.sides.has_guessed());
    Ok(report)
}
