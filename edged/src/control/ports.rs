//! Opens a gateway for each worker as the host starts: in packet mode, on a port of each link. A
//! *link* is a network interface, and a *port* is one worker's means of sending and receiving
//! frames on it.
//!
//! The workers own the gateways. The control threads keep only a `Ports`, with what they need to
//! report on the links and to filter them.

use crate::control::mode::Mode;
use crate::telemetry::counters::Counters;
use anyhow::{Result, anyhow, ensure};
use std::io;
use std::sync::Arc;
use switch::port::{self, Filter, Handover, LossMeter, Opened, Port, hazards::Hazard};
use switch::tap::{Tapped, Taps};
use switch::{DhcpRequests, Dropped, Gateway, PacketGateway, SocketGateway};

// The index by which a capture knows each link.
const CLIENTS_LINK: u8 = 0;
const UPLINK: u8 = 1;

/// The control threads' view of the host's links. Every field is empty in socket mode.
#[derive(Default)]
pub(crate) struct Ports {
    /// For each link, its name with the kind of its ports in brackets. The clients' link is first.
    pub names: Vec<String>,
    /// The XDP program on the clients' link, if that link has one. It has to be told of each
    /// address, protocol and TCP or UDP port on which a chain listens.
    pub filter: Option<Arc<Filter>>,
    /// Settings of the links that would lose traffic, to warn the operator of.
    pub hazards: Vec<Hazard>,
    /// Each returns how many frames were lost before a worker could read them.
    loss_meters: Vec<LossMeter>,
    /// What to add to the meters' sum, with wrapping, to count an older daemon's losses just once.
    loss_offset: u64,
    /// The table that the gateways share.
    pub dhcp_requests: Option<Arc<DhcpRequests>>,
    /// For each link, what a successor needs to take it.
    pub handovers: Vec<Handover>,
    /// The older daemon's links that have yet to be taken.
    inherited: std::vec::IntoIter<Handover>,
}

impl Ports {
    /// Has `open_gateways` take these links of an older daemon, and open none itself.
    pub(crate) fn inheriting(links: Vec<Handover>) -> Self {
        Self { inherited: links.into_iter(), ..Self::default() }
    }

    /// Returns a gateway for each worker. A capture can read their frames through `taps`.
    pub(crate) fn open_gateways(
        &mut self,
        mode: &Mode,
        workers: usize,
        taps: &Arc<Taps>,
    ) -> Result<Vec<Box<dyn Gateway>>> {
        let mut gateways: Vec<Box<dyn Gateway>> = Vec::new();
        let Mode::Packets { interface, uplink, xdp_filter } = mode else {
            for _ in 0..workers {
                gateways.push(Box::new(SocketGateway::new()?));
            }
            return Ok(gateways);
        };
        ensure!(
            uplink.as_deref().map(port::link_name) != Some(port::link_name(interface)),
            "--interface and --uplink are the same link"
        );
        let options = port::Options { workers, promiscuous: uplink.is_some(), xdp_filter };
        let client_ports = self.open_link(interface, CLIENTS_LINK, &options, taps)?;
        let mut uplink_ports = match uplink {
            Some(name) => self.open_link(name, UPLINK, &options, taps)?.into_iter(),
            None => Vec::new().into_iter(),
        };
        let requests = self.dhcp_requests.insert(Arc::default());
        for client_port in client_ports {
            let gateway = PacketGateway::new(client_port, uplink_ports.next(), []);
            gateways.push(Box::new(gateway.with_dhcp_requests(requests.clone())));
        }
        Ok(gateways)
    }

    /// Returns a port on this link for each worker.
    fn open_link(
        &mut self,
        name: &str,
        index: u8,
        options: &port::Options,
        taps: &Arc<Taps>,
    ) -> Result<Vec<Box<dyn Port>>> {
        let opened = match self.inherited.next() {
            Some(handover) => port::inherit(name, options, handover),
            None => port::open(name, options),
        };
        let Opened { ports, kind, losses, hazards, handover } = opened.map_err(|error| {
            anyhow!("cannot use interface {name:?}: {error}{}", interface_advice(&error))
        })?;
        self.names.push(format!("{} ({kind})", port::link_name(name)));
        self.loss_meters.extend(losses);
        self.hazards.extend(hazards);
        self.handovers.push(handover);
        if index == CLIENTS_LINK {
            self.filter = ports[0].filter();
        }
        let mut tapped: Vec<Box<dyn Port>> = Vec::new();
        for port in ports {
            tapped.push(Box::new(Tapped { port, index, tap: taps.tap()? }));
        }
        Ok(tapped)
    }

    /// Counts the frames that the kernel or a card dropped because a ring was full. No worker sees
    /// those.
    pub(crate) fn frames_lost(&self) -> u64 {
        self.loss_meters.iter().map(|meter| meter()).fold(self.loss_offset, u64::wrapping_add)
    }

    /// Has `frames_lost` go on from an older daemon's count.
    pub(crate) fn count_losses_from(&mut self, frames_lost: u64) {
        self.loss_offset = frames_lost.wrapping_sub(self.frames_lost());
    }

    /// `frames_lost`, as drops.
    pub(crate) fn kernel_losses(&self) -> Counters {
        let counters = Counters::default();
        counters.count_drops(Dropped::PortFull, self.frames_lost() as usize);
        counters
    }
}

fn interface_advice(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "\n--interface needs root or CAP_NET_RAW, and xdp: needs root. Without it, edgectl uses ordinary sockets."
        }
        Some(libc::EBUSY | libc::EEXIST) => {
            "\nAnother program has it, or its XDP hook. Stop that, or put packet: before the name."
        }
        Some(libc::ENODEV) => "\n`ip link` lists the interfaces.",
        _ => "",
    }
}
