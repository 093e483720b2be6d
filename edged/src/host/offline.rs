//! Runs a host for a replay or a benchmark, on ports (sources and sinks of frames) that the caller
//! provides.
//!
//! Such a host has no control socket, and reaches no network: its chains lose their backends, and a
//! chain that asks for a microVM gets the isolation of `auto`.

use super::Host;
use super::assembly::{Assembly, Network, start_chains};
use crate::bundle::Bundle;
use crate::control::listeners::Listeners;
use crate::control::mode::Mode;
use crate::control::ports::Ports;
use crate::control::status;
use crate::datapath::worker::Offline;
use crate::process::settings;
use anyhow::Result;
use serde_json::{Value, json};
use std::sync::Arc;
use switch::port::Port;
use switch::{Gateway, PacketGateway};

/// One worker's ports.
pub struct PortPair {
    pub clients: Box<dyn Port>,
    /// Unused unless a chain is a middlebox.
    pub uplink: Box<dyn Port>,
}

impl Host {
    /// Runs a worker thread on each pair of ports, for as long as `meanwhile` runs on this thread.
    pub fn run_on_ports<T>(
        mut self,
        ports: Vec<PortPair>,
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Assembly { control, mut threads, workers, chains, .. } =
            self.assemble_offline(ports)?;
        let result = threads
            .start(workers)
            .and_then(|()| start_chains(&control, chains, self.changes))
            .and_then(|()| meanwhile());
        threads.stop()?;
        result
    }

    /// Makes one worker on these ports. The worker has no thread: `drive` runs it step by step.
    /// Returns a report with the worker's drops, chains, flows and log.
    pub fn drive_on_ports(
        mut self,
        ports: PortPair,
        drive: impl FnOnce(&mut Offline) -> Result<()>,
    ) -> Result<Value> {
        let Assembly { control, threads, mut workers, log_queue, chains } =
            self.assemble_offline(vec![ports])?;
        let prepare = || start_chains(&control, chains, self.changes);
        let result = Offline::new(workers.remove(0), threads.handles[0].cpu, prepare)
            .and_then(|mut worker| drive(&mut worker));
        threads.stop()?;
        result?;

        log_queue.flush();
        let status: Value = serde_json::from_str(&status::host_json(&control, None)?)?;
        Ok(json!({
            "drops": status["drops"],
            "chains": status["chains"],
            "flows": status::flows(&control, None),
            "logs": control.loader.log.after(0),
        }))
    }

    fn assemble_offline(&mut self, ports: Vec<PortPair>) -> Result<Assembly> {
        let cpus = settings::prepare()?;
        // Packet mode with two links, which are never opened by name.
        let mode = Mode::Packets {
            interface: String::new(),
            uplink: Some(String::new()),
            xdp_filter: Vec::new(),
        };
        let loader = self.make_loader(&mode, ports.len());
        let mut bundles = self.open_bundles(&loader, &mode)?;
        for Bundle { manifest, .. } in &mut bundles {
            manifest.backends.clear();
            if manifest.isolation.is_some_and(|isolation| isolation.is_micro_vm()) {
                manifest.isolation = None;
            }
        }
        let has_middlebox = bundles.iter().any(|bundle| bundle.manifest.is_middlebox());
        let mut gateways: Vec<Box<dyn Gateway>> = Vec::new();
        for PortPair { clients, uplink } in ports {
            gateways.push(Box::new(PacketGateway::new(
                clients,
                has_middlebox.then_some(uplink),
                [],
            )));
        }
        let listeners = Listeners::new(mode, Ports::default());
        self.assemble(loader, bundles, Network { listeners, gateways, taps: Arc::default() }, &cpus)
    }
}
