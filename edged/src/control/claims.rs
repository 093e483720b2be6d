//! The traffic that chains claim, which must fit the host and must not be another's.

use crate::bundle::manifest::{Listen, Manifest};
use crate::chain::check_fits_sockets;
use crate::control::mode::Mode;
use anyhow::{Result, bail, ensure};
use std::collections::HashMap;
use switch::{Claim, wire};

/// A chain's number, and a version of it.
pub(crate) type Numbered<'a> = (u32, &'a Manifest);
pub(crate) type Wanted<'a> = HashMap<Claim, Numbered<'a>>;

impl Listen {
    pub(crate) fn protocol_and_port(self) -> (u8, u16) {
        match self {
            Self::Udp { port } => (wire::UDP, port),
            Self::Tcp { port } => (wire::TCP, port),
            Self::Icmp => (wire::ICMP, 0),
        }
    }
}

fn check_fits(mode: &Mode, chain: &Manifest) -> Result<()> {
    let name = &chain.name;
    match mode {
        Mode::Sockets(_) => check_fits_sockets(chain)?,
        Mode::Packets { uplink, .. } if chain.is_middlebox() => ensure!(
            uplink.is_some(),
            "chain {name} is a middlebox, so it needs a second link.\nAdd --uplink NAME."
        ),
        Mode::Packets { .. } => ensure!(
            !chain.addresses.is_empty(),
            "chain {name} has no address, and --interface needs one.\nAdd `address:` to its chain.yaml."
        ),
    }
    Ok(())
}

/// Those of chains that were checked before, and of new ones. If `is_discreet`, an error names no
/// chain of another tenant's.
pub(crate) fn gather<'a>(
    mode: &Mode,
    checked: &[Numbered<'a>],
    new: &[Numbered<'a>],
    is_discreet: bool,
) -> Result<Wanted<'a>> {
    let (mut wanted, all) = (Wanted::new(), [checked, new].concat());
    for (index, &(number, chain)) in all.iter().enumerate() {
        let (tenant, name) = (&chain.tenant, &chain.name);
        let both = |other: &Manifest| match is_discreet && other.tenant != *tenant {
            true => format!("chain {tenant}/{name} and another tenant's"),
            false => format!("chains {}/{} and {tenant}/{name}", other.tenant, other.name),
        };
        if index >= checked.len() {
            for &(_, other) in all[..index].iter().filter(|other| other.0 != number) {
                ensure!(
                    (&other.tenant, &other.name) != (tenant, name),
                    "tenant {tenant} has two chains named {name}.\nRename one of them."
                );
                // Within a tenant, the closest fit wins. Between tenants there is nobody to decide.
                let overlaps =
                    chain.matches.iter().any(|a| other.matches.iter().any(|b| a.overlaps(b)));
                ensure!(
                    other.tenant == *tenant || !overlaps,
                    "{} match some of the same traffic.\nGive each tenant its own `client` prefixes, `vlan` or ports.",
                    both(other)
                );
            }
            check_fits(mode, chain)?;
        }
        for &address in mode.addresses(chain) {
            for &listen in &chain.listen {
                let (protocol, port) = listen.protocol_and_port();
                let before = wanted.insert(Claim { address, protocol, port }, (number, chain));
                if let Some((_, other)) = before.filter(|other| other.0 != number) {
                    bail!(
                        "{} both claim {listen} on {address}.\nChange `listen` in one of them.",
                        both(other)
                    );
                }
            }
        }
    }
    Ok(wanted)
}
