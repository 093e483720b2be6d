//! Opens each worker's gateway, after checking that the chains' claims fit it and each other.

use crate::chain::check_fits_sockets;
use crate::manifest::{Listen, Manifest};
use anyhow::{Result, anyhow, bail, ensure};
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use switch::{AfPacket, Claim, Gateway, PacketGateway, SocketGateway, wire};

pub enum Mode {
    Sockets(IpAddr),
    Packets(String),
}

impl Mode {
    pub fn addresses<'a>(&'a self, manifest: &'a Manifest) -> &'a [IpAddr] {
        match self {
            Self::Sockets(address) => std::slice::from_ref(address),
            Self::Packets(_) => &manifest.addresses,
        }
    }
}

fn claims(mode: &Mode, chains: &[&Manifest]) -> Result<HashMap<Claim, u32>> {
    let (mut claims, mut names) = (HashMap::new(), HashMap::new());
    for (index, chain) in (0..).zip(chains) {
        let (tenant, name) = (&chain.tenant, &chain.name);
        ensure!(
            names.insert((tenant, name), ()).is_none(),
            "tenant {tenant} has two chains named {name}.\nRename one of them."
        );
        if let Mode::Sockets(_) = mode {
            check_fits_sockets(chain)?;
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

pub fn open(mode: &Mode, chains: &[&Manifest], workers: usize) -> Result<Vec<Box<dyn Gateway>>> {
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
            Ok(gateways.into_iter().map(|gateway| Box::new(gateway) as _).collect())
        }
        Mode::Packets(interface) => {
            let ports = AfPacket::open(interface, workers).map_err(|error| {
                anyhow!("cannot use interface {interface:?}: {error}{}", interface_advice(&error))
            })?;
            Ok(ports
                .into_iter()
                .map(|port| Box::new(PacketGateway::new(port, claims.clone())) as _)
                .collect())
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
            "\n--interface needs root or CAP_NET_RAW. Without it, edgectl uses ordinary sockets."
        }
        Some(libc::ENODEV) => "\n`ip link` lists the interfaces.",
        _ => "",
    }
}
