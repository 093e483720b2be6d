//! Works out which chain gets which traffic, and refuses a chain that does not fit the host or that
//! wants another chain's traffic.
//!
//! A `Claim` is one address, protocol and port on which a chain listens. This file only computes
//! the table of claims; `listeners` puts it into effect.

use crate::bundle::manifest::Manifest;
use crate::chain::{Chain, check_fits_sockets};
use crate::control::mode::Mode;
use anyhow::{Result, bail, ensure};
use std::collections::HashMap;
use switch::Claim;

/// A version of a chain that claims traffic. Versions of one chain may claim the same traffic.
#[derive(Clone, Copy)]
pub(crate) struct Claimant<'a> {
    /// Identifies the chain across its versions.
    pub number: u32,
    pub manifest: &'a Manifest,
}

impl<'a> Claimant<'a> {
    pub(crate) fn of(chain: &'a Chain) -> Self {
        Self { number: chain.number, manifest: &chain.manifest }
    }
}

pub(crate) type ClaimTable<'a> = HashMap<Claim, Claimant<'a>>;

/// Who reads the error when two chains conflict.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    Operator,
    /// The tenant that deploys the new chain, who must not learn the names of other tenants'
    /// chains.
    Tenant,
}

impl Audience {
    /// Names two conflicting chains, as the subject of an error.
    fn name_both(self, earlier: &Manifest, new: &Manifest) -> String {
        let Manifest { tenant, name, .. } = new;
        if self == Self::Tenant && earlier.tenant != *tenant {
            format!("chain {tenant}/{name} and another tenant's")
        } else {
            format!("chains {}/{} and {tenant}/{name}", earlier.tenant, earlier.name)
        }
    }
}

/// Builds the table of claims of the `existing` chains, which have been checked already, and of the
/// `new` ones. Fails if a new chain does not fit the host's mode (sockets or packets), or conflicts
/// with any other chain.
pub(crate) fn build_table<'a>(
    mode: &Mode,
    existing: &[Claimant<'a>],
    new: &[Claimant<'a>],
    audience: Audience,
) -> Result<ClaimTable<'a>> {
    let all = [existing, new].concat();
    let mut table = ClaimTable::new();
    for (index, &claimant) in all.iter().enumerate() {
        let Claimant { number, manifest } = claimant;
        let is_new = index >= existing.len();
        if is_new {
            for earlier in all[..index].iter().filter(|earlier| earlier.number != number) {
                check_can_coexist(earlier.manifest, manifest, audience)?;
            }
            check_fits_mode(mode, manifest)?;
        }
        for &address in mode.addresses(manifest) {
            for &listen in &manifest.listen {
                let claim = Claim { address, protocol: listen.protocol(), port: listen.port() };
                if let Some(earlier) = table.insert(claim, claimant)
                    && earlier.number != number
                {
                    bail!(
                        "{} both claim {listen} on {address}.\nChange `listen` in one of them.",
                        audience.name_both(earlier.manifest, manifest)
                    );
                }
            }
        }
    }
    Ok(table)
}

/// Fails if two chains have the same name, or are different tenants' middleboxes for the same
/// traffic.
fn check_can_coexist(earlier: &Manifest, new: &Manifest, audience: Audience) -> Result<()> {
    let Manifest { tenant, name, .. } = new;
    if earlier.tenant == *tenant {
        // One tenant's matches may overlap: the most specific wins.
        ensure!(
            earlier.name != *name,
            "tenant {tenant} has two chains named {name}.\nRename one of them."
        );
    } else {
        let overlaps =
            new.matches.iter().any(|rule| earlier.matches.iter().any(|other| rule.overlaps(other)));
        ensure!(
            !overlaps,
            "{} match some of the same traffic.\nGive each tenant its own `client` prefixes, `vlan` or ports.",
            audience.name_both(earlier, new)
        );
    }
    Ok(())
}

fn check_fits_mode(mode: &Mode, manifest: &Manifest) -> Result<()> {
    let name = &manifest.name;
    match mode {
        Mode::Sockets(_) => check_fits_sockets(manifest)?,
        Mode::Packets { .. } if manifest.proxy_protocol.is_some() => bail!(
            "chain {name} has `proxy_protocol`, which works only in socket mode.\nServe it without --interface, or remove that key."
        ),
        Mode::Packets { uplink, .. } if manifest.is_middlebox() => ensure!(
            uplink.is_some(),
            "chain {name} is a middlebox, so it needs a second link.\nAdd --uplink NAME."
        ),
        Mode::Packets { .. } => ensure!(
            manifest.is_internal() || !manifest.addresses.is_empty(),
            "chain {name} has no address, and --interface needs one.\nAdd `address:` to its chain.yaml."
        ),
    }
    Ok(())
}
