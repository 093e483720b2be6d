//! Opens each worker's gateway, after checking that the chains' claims fit it and each other.

use crate::chain::check_fits_sockets;
use crate::manifest::{Listen, Manifest};
use anyhow::{Result, anyhow, bail, ensure};
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use switch::port::{self, Port};
use switch::tap::{Tapped, Taps};
use switch::{Claim, Gateway, PacketGateway, SocketGateway, wire};

pub enum Mode {
    Sockets(IpAddr),
    Packets { interface: String, uplink: Option<String>, xdp_filter: Vec<u8> },
}

impl Mode {
    pub fn addresses<'a>(&'a self, manifest: &'a Manifest) -> &'a [IpAddr] {
        match self {
            Self::Sockets(address) => std::slice::from_ref(address),
            Self::Packets { .. } => &manifest.addresses,
        }
    }
}

pub fn claims(mode: &Mode, chains: &[&Manifest]) -> Result<HashMap<Claim, u32>> {
    let (mut claims, mut names) = (HashMap::new(), HashMap::new());
    for (index, chain) in (0..).zip(chains) {
        let (tenant, name) = (&chain.tenant, &chain.name);
        ensure!(
            names.insert((tenant, name), ()).is_none(),
            "tenant {tenant} has two chains named {name}.\nRename one of them."
        );
        match mode {
            Mode::Sockets(_) => check_fits_sockets(chain)?,
            Mode::Packets { uplink, .. } if chain.is_middlebox() => {
                ensure!(
                    uplink.is_some(),
                    "chain {name} is a middlebox, so it needs a second link.\nAdd --uplink NAME."
                );
                continue;
            }
            Mode::Packets { .. } => {}
        }
        let addresses = mode.addresses(chain);
        ensure!(
            !addresses.is_empty(),
            "chain {name} has no address, and --interface needs one.\nAdd `address:` to its chain.yaml."
        );
        for (&address, &listen) in addresses
            .iter()
            .flat_map(|address| chain.listen.iter().map(move |listen| (address, listen)))
        {
            let claim = match listen {
                Listen::Udp { port } => Claim { address, protocol: wire::UDP, port },
                Listen::Tcp { port } => Claim { address, protocol: wire::TCP, port },
                Listen::Icmp => Claim { address, protocol: wire::ICMP, port: 0 },
            };
            if let Some(other) = claims.insert(claim, index).map(|other| chains[other as usize]) {
                bail!(
                    "chains {}/{} and {tenant}/{name} both claim {listen} on {address}.\nChange `listen` in one of them.",
                    other.tenant,
                    other.name
                );
            }
        }
    }
    Ok(claims)
}

/// One for each worker, and each link's name with the kind of its ports.
type Opened = (Vec<Box<dyn Gateway>>, Vec<String>);

pub fn open(mode: &Mode, chains: &[&Manifest], workers: usize, taps: &Arc<Taps>) -> Result<Opened> {
    let claims = claims(mode, chains)?;
    match mode {
        Mode::Sockets(_) => {
            let mut gateways: Vec<_> = (0..workers).map(|_| SocketGateway::default()).collect();
            for (claim, chain) in claims {
                let address = SocketAddr::new(claim.address, claim.port);
                SocketGateway::listen(&mut gateways, address, claim.protocol, chain).map_err(
                    |error| {
                        anyhow!(
                            "chain {} cannot listen on {address}: {error}{}",
                            chains[chain as usize].name,
                            bind_advice(&error)
                        )
                    },
                )?;
            }
            Ok((gateways.into_iter().map(|gateway| Box::new(gateway) as _).collect(), Vec::new()))
        }
        Mode::Packets { interface, uplink, xdp_filter } => {
            let bare = |name: &str| {
                ["packet:", "xdp:", "netmap:"]
                    .iter()
                    .fold(name, |name, kind| name.trim_start_matches(kind))
                    .to_owned()
            };
            ensure!(
                uplink.as_deref().map(bare) != Some(bare(interface)),
                "--interface and --uplink are the same link"
            );
            let mut names = Vec::new();
            let mut open = |name: &String, index: u8| -> Result<Vec<Box<dyn Port>>> {
                let claims =
                    claims.keys().copied().filter(|claim| index == 0 && claim.port != 0).collect();
                let options =
                    port::Options { workers, promiscuous: uplink.is_some(), claims, xdp_filter };
                let (ports, kind) = port::open(name, &options).map_err(|error| {
                    anyhow!("cannot use interface {name:?}: {error}{}", interface_advice(&error))
                })?;
                names.push(format!("{} ({kind})", bare(name)));
                ports
                    .into_iter()
                    .map(|port| Ok(Box::new(Tapped { port, index, tap: taps.tap()? }) as _))
                    .collect()
            };
            let clients = open(interface, 0)?;
            let mut uplinks =
                uplink.as_ref().map_or(Ok(Vec::new()), |name| open(name, 1))?.into_iter();
            let gateway =
                |port| Box::new(PacketGateway::new(port, uplinks.next(), claims.clone())) as _;
            Ok((clients.into_iter().map(gateway).collect(), names))
        }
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
