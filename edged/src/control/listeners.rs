//! Opens each worker's gateway, and keeps it listening for what the chains claim.

use crate::bundle::manifest::Manifest;
use crate::control::claims::Wanted;
use crate::control::mode::Mode;
use crate::datapath::worker::{CommandQueue, GatewayUpdate, Worker};
use crate::telemetry::counters::Counters;
use anyhow::{Result, anyhow, ensure};
use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use switch::port::{self, Filter, LossMeter, Opened, Port, hazards::Hazard};
use switch::tap::{Tapped, Taps};
use switch::{
    Claim, Dropped, Gateway, Listener, MAX_LISTENERS, PacketGateway, Part, SocketGateway,
};

pub(crate) struct Listeners {
    pub mode: Mode,
    /// Each link's name, with the kind of its ports.
    pub ports: Vec<String>,
    pub filter: Option<Arc<Filter>>,
    /// What the operator should hear of the links at the start.
    pub hazards: Vec<Hazard>,
    losses: Vec<LossMeter>,
    /// With the index of its listeners.
    claimed: HashMap<Claim, usize>,
}

impl Listeners {
    pub(crate) fn new(mode: Mode) -> Self {
        Self {
            mode,
            ports: Vec::new(),
            filter: None,
            hazards: Vec::new(),
            losses: Vec::new(),
            claimed: HashMap::new(),
        }
    }

    /// The frames that the kernel or a card dropped for want of room, and that no worker has counted.
    pub(crate) fn kernel_losses(&self) -> Counters {
        let (counters, lost) = (Counters::default(), self.losses.iter().map(|meter| meter()));
        counters.drop_many(Dropped::PortFull, lost.sum::<u64>() as usize);
        counters
    }

    /// One for each worker.
    pub(crate) fn open(
        &mut self,
        workers: usize,
        taps: &Arc<Taps>,
    ) -> Result<Vec<Box<dyn Gateway>>> {
        let Mode::Packets { interface, uplink, xdp_filter } = &self.mode else {
            return (0..workers).map(|_| Ok(Box::new(SocketGateway::new()?) as _)).collect();
        };
        ensure!(
            uplink.as_deref().map(port::link_name) != Some(port::link_name(interface)),
            "--interface and --uplink are the same link"
        );
        let mut open = |name: &String, index: u8| -> Result<Vec<Box<dyn Port>>> {
            let options = port::Options { workers, promiscuous: uplink.is_some(), xdp_filter };
            let Opened { ports, kind, losses, hazards } =
                port::open(name, &options).map_err(|error| {
                    anyhow!("cannot use interface {name:?}: {error}{}", interface_advice(&error))
                })?;
            self.ports.push(format!("{} ({kind})", port::link_name(name)));
            self.losses.extend(losses);
            self.hazards.extend(hazards);
            if index == 0 {
                self.filter = ports[0].filter();
            }
            ports
                .into_iter()
                .map(|port| Ok(Box::new(Tapped { port, index, tap: taps.tap()? }) as _))
                .collect()
        };
        let clients = open(interface, 0)?;
        let mut uplinks = uplink.as_ref().map_or(Ok(Vec::new()), |name| open(name, 1))?.into_iter();
        let requests = Arc::default();
        let gateway = |port| {
            Box::new(PacketGateway::new(port, uplinks.next(), []).sharing(Arc::clone(&requests)))
                as _
        };
        Ok(clients.into_iter().map(gateway).collect())
    }

    /// Each worker's sockets for the claims that are new. Nothing reads them until `claim`.
    pub(crate) fn bind(
        &self,
        wanted: &Wanted,
        workers: usize,
    ) -> Result<Vec<(Claim, Vec<Listener>)>> {
        ensure!(wanted.len() < MAX_LISTENERS, "a host takes up to {MAX_LISTENERS} claims");
        let is_new =
            |claim| matches!(self.mode, Mode::Sockets(_)) && !self.claimed.contains_key(claim);
        let bind = |(&claim, &(number, chain)): (&Claim, &(u32, &Manifest))| {
            let listeners = Listener::bind(claim, number, workers).map_err(|error| {
                let address = SocketAddr::new(claim.address, claim.port);
                anyhow!(
                    "chain {} cannot listen on {address}: {error}{}",
                    chain.name,
                    bind_advice(&error)
                )
            })?;
            Ok((claim, listeners))
        };
        wanted.iter().filter(|(claim, _)| is_new(claim)).map(bind).collect()
    }

    /// Has the workers listen for these and nothing else.
    pub(crate) fn claim(
        &mut self,
        wanted: &Wanted,
        bound: Vec<(Claim, Vec<Listener>)>,
        command_queues: &mut [Arc<CommandQueue>],
    ) -> Result<()> {
        let mut parts: Vec<_> = command_queues.iter().map(|_| Vec::new()).collect();
        let gone: Vec<_> =
            self.claimed.extract_if(|claim, _| !wanted.contains_key(claim)).collect();
        let mut filtered = Ok(());
        if matches!(self.mode, Mode::Sockets(_)) {
            for &(_, index) in &gone {
                parts.iter_mut().for_each(|own| own.push(Part::Listener(index, None)));
            }
            let used: HashSet<_> = self.claimed.values().copied().collect();
            for ((claim, listeners), index) in
                bound.into_iter().zip((0..).filter(|it| !used.contains(it)))
            {
                self.claimed.insert(claim, index);
                parts
                    .iter_mut()
                    .zip(listeners)
                    .for_each(|(own, it)| own.push(Part::Listener(index, Some(it))));
            }
        } else {
            let all = || wanted.iter().map(|(&claim, &(number, _))| (claim, number));
            parts.iter_mut().for_each(|own| own.push(Part::Claims(all().collect())));
            let new = wanted.keys().filter(|&&claim| self.claimed.insert(claim, 0).is_none());
            for (claim, is_claimed) in
                gone.iter().map(|(claim, _)| (claim, false)).chain(new.map(|it| (it, true)))
            {
                filtered =
                    filtered.and(self.filter.iter().try_for_each(|it| it.set(claim, is_claimed)));
            }
        }
        for GatewayUpdate { parts, result } in CommandQueue::run_on_each(
            command_queues,
            parts.into_iter().map(|parts| GatewayUpdate { parts, result: Ok(()) }),
            Worker::update_gateway,
        ) {
            for part in parts {
                if let Part::Listener(_, Some(old)) = part {
                    old.close();
                }
            }
            result?;
        }
        Ok(filtered?)
    }
}

fn bind_advice(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::AddrInUse => {
            "\nStop the program that has the port (`ss -tulpn` shows it), or change `listen`."
        }
        ErrorKind::PermissionDenied => {
            "\nA port below 1024 needs root or CAP_NET_BIND_SERVICE; or choose a higher one."
        }
        ErrorKind::AddrNotAvailable => "\nGive --bind an address that this machine has.",
        _ => "",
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
