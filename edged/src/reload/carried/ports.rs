//! The ports of packet mode, and what the gateways on them remember.

use crate::control::mode::Mode;
use crate::control::ports::Ports;
use crate::control::registry::ChainRegistry;
use crate::datapath::worker::{PacketState, Worker};
use anyhow::{Result, bail, ensure};
use mma::Descriptors;
use pool::clock;
use serde::{Deserialize, Serialize};
use std::io;
use std::iter::repeat_with;
use switch::port::{Handover, Layout};
use switch::wire::cookie::Cookies;
use switch::{DhcpRequest, Progress};

/// The links of a host in packet mode.
#[derive(Serialize, Deserialize)]
pub(super) struct Links {
    interface: String,
    uplink: Option<String>,
    workers: usize,
    /// The clients' link is first.
    links: Vec<Link>,
}

#[derive(Serialize, Deserialize)]
struct Link {
    layout: Layout,
    /// The files that the layout names, in its order.
    files: Vec<usize>,
}

impl Links {
    /// Returns `None` in socket mode.
    pub(super) fn collect(
        mode: &Mode,
        ports: &Ports,
        workers: usize,
        files: &mut Descriptors,
    ) -> Result<Option<Self>> {
        let Mode::Packets { interface, uplink, .. } = mode else { return Ok(None) };
        let mut links = Vec::new();
        for handover in &ports.handovers {
            let files = handover.files.iter().map(|file| files.add(file));
            let files = files.collect::<io::Result<_>>()?;
            links.push(Link { layout: handover.layout.clone(), files });
        }
        Ok(Some(Self { interface: interface.clone(), uplink: uplink.clone(), workers, links }))
    }

    /// Returns what `Ports::open_gateways` needs to take the `old` links. Fails if the new settings
    /// ask for other ports.
    pub(super) fn unpack(
        old: Option<Self>,
        mode: &Mode,
        workers: usize,
        files: &mut Descriptors,
    ) -> Result<Vec<Handover>> {
        const ADVICE: &str = "Change it back, or restart the host.";
        let old = match (old, mode.is_sockets()) {
            (None, true) => return Ok(Vec::new()),
            (Some(old), false) => old,
            _ => bail!("a reload cannot change between socket mode and packet mode.\n{ADVICE}"),
        };
        let has_interface = mode.interface() == Some(&old.interface);
        ensure!(has_interface, "a reload cannot change `interface`.\n{ADVICE}");
        ensure!(
            mode.uplink() == old.uplink.as_deref(),
            "a reload cannot change `uplink`.\n{ADVICE}"
        );
        ensure!(
            workers == old.workers,
            "in packet mode a reload cannot change `workers`, which is {}.\n{ADVICE}",
            old.workers
        );
        let mut handovers = Vec::new();
        for link in old.links {
            let mut handover = Handover { layout: link.layout, files: Descriptors::default() };
            for index in link.files {
                handover.files.push(files.take(index)?);
            }
            handovers.push(handover);
        }
        Ok(handovers)
    }
}

/// The state of the old daemon's gateways, once its workers are frozen.
#[derive(Serialize, Deserialize)]
pub(super) struct Gateways {
    workers: Vec<PacketState>,
    dhcp_requests: Vec<DhcpRequest>,
    /// How many frames the kernel or a card has dropped.
    frames_lost: u64,
    has_open_ports: bool,
}

impl Gateways {
    /// Returns `None` in socket mode.
    pub(super) fn collect(registry: &mut ChainRegistry) -> Option<Self> {
        if registry.listeners.mode.is_sockets() {
            return None;
        }
        let blank = || PacketState {
            progress: Progress::reserved(),
            cookies: Cookies::default(),
            has_resumed: false,
        };
        let workers = registry.command(repeat_with(blank), Worker::save_packets);
        let ports = &registry.listeners.ports;
        Some(Self {
            workers,
            dhcp_requests: ports
                .dhcp_requests
                .as_ref()
                .map_or(Vec::new(), |all| all.waiting(clock::now_ns())),
            frames_lost: ports.frames_lost(),
            has_open_ports: registry.has_open_ports,
        })
    }

    pub(super) fn restore(mut self, registry: &mut ChainRegistry) -> Result<()> {
        // A client may belong to another worker now than the one that sent its cookie.
        if let Some(cookies) = Cookies::latest(self.workers.iter().map(|state| state.cookies)) {
            self.workers.iter_mut().for_each(|state| state.cookies = cookies);
        }
        let states = registry.command(self.workers, Worker::resume_packets);
        ensure!(
            states.iter().all(|state| state.has_resumed),
            "the ports' positions do not fit them"
        );
        let ports = &mut registry.listeners.ports;
        if let Some(requests) = &ports.dhcp_requests {
            requests.extend(self.dhcp_requests);
        }
        ports.count_losses_from(self.frames_lost);
        // This comes no sooner, because to poll a netmap ring also moves it on.
        if self.has_open_ports { registry.open_ports() } else { Ok(()) }
    }
}
