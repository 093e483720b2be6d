//! Runs chains on a capture file, by the capture's own clock, and writes what leaves them.

mod files;
mod link_layer;
mod notes;
mod restore;
mod sides;

use crate::Offline;
use crate::host::Host;
use anyhow::{Context, Result, ensure};
use files::{Input, Output};
use ipnet::IpNet;
use notes::Note;
use pool::clock;
use restore::Restorer;
use serde_json::{Value, json};
use sides::Sides;
use std::path::Path;
use switch::port::{Link, Memory};

/// Timers are this coarse on a host that sleeps, too.
const TIMER_STEP_NS: u64 = 1_000_000;
/// Timers go on for this long after the last packet.
const AFTERMATH_NS: u64 = 2_000_000_000;

struct Replay<'a> {
    ports: &'a [Memory; 2],
    output: Output,
    written: usize,
}

impl Replay<'_> {
    /// `made_up` is the length of the frame just given, and how many of its last bytes the capture
    /// lacked. The output lacks them too.
    fn settle(&mut self, worker: &mut Offline, made_up: Option<(usize, usize)>) -> Result<()> {
        worker.settle()?;
        for frame in self.ports.iter().flat_map(Memory::take_sent) {
            let missing = made_up.filter(|&(len, _)| len == frame.len()).map_or(0, |(_, it)| it);
            self.output.write(clock::now_ns(), &frame, missing)?;
            self.written += 1;
        }
        Ok(())
    }

    /// A time that is past leaves the clock where it is.
    fn advance(&mut self, worker: &mut Offline, to_ns: u64) -> Result<()> {
        while let Some(due_ns) = worker.next_timer_ns().filter(|&due_ns| due_ns <= to_ns) {
            clock::freeze_at(
                due_ns.max(clock::now_ns() + TIMER_STEP_NS).min(to_ns.max(clock::now_ns())),
            );
            self.settle(worker, None)?;
        }
        clock::freeze_at(to_ns.max(clock::now_ns()));
        Ok(())
    }
}

pub fn run(host: Host, input: &Path, output: &Path, clients: Vec<IpNet>) -> Result<Value> {
    let name = || input.display().to_string();
    let mut capture = Input::open(input).with_context(name)?;
    let mut next = capture.next_record().with_context(name)?;
    clock::freeze_at(next.as_ref().map_or(1, |first| first.wall_ns));
    let link = Link { mac: None, mtu: 1500 };
    let ports = [Memory::new(link)?, Memory::new(link)?];
    let mut replay = Replay { ports: &ports, output: Output::create(output)?, written: 0 };
    let (mut sides, mut restorer) = (Sides::new(clients), Restorer::default());
    let (mut read, mut skipped) = (0, 0);
    let mut report = host.offline(ports.clone().map(|port| Box::new(port) as _), |worker| {
        let matches = || worker.chains().flat_map(|chain| &chain.manifest.matches);
        let has_uplink = matches().next().is_some();
        if sides.clients.is_empty() && matches().all(|each| !each.clients.is_empty()) {
            sides.clients = matches().flat_map(|each| each.clients.clone()).collect();
        }
        let services = worker.chains().filter(|chain| !chain.manifest.is_middlebox());
        restorer.services = services.flat_map(|chain| chain.manifest.addresses.clone()).collect();
        while let Some(record) = next {
            replay.advance(worker, record.wall_ns)?;
            let frames = restorer.frames(&record);
            read += 1;
            skipped += usize::from(frames.is_empty());
            for frame in frames {
                let port = if has_uplink {
                    record.port.unwrap_or_else(|| sides.of(&frame.bytes))
                } else {
                    0
                };
                let made_up = (frame.bytes.len(), frame.missing);
                ports[port].give(frame.bytes);
                worker.receive(port);
                replay.settle(worker, Some(made_up))?;
            }
            next = capture.next_record().with_context(name)?;
        }
        replay.advance(worker, clock::now_ns() + AFTERMATH_NS)
    })?;
    replay.output.finish()?;
    let mut notes = restorer.notes;
    if let Some(number) = capture.cut_off_at {
        notes.add(Note::CutOff, number);
    }
    ensure!(read == 0 || skipped < read, "{}: no packet could be used\n{notes}", name());
    (report["read"], report["written"]) = (json!(read), json!(replay.written));
    (report["skipped"], report["notes"]) = (json!(skipped), notes.to_json());
    report["guessed_sides"] = json!(sides.has_guessed());
    Ok(report)
}
