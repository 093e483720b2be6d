//! Checks a chain's manifest. A bundle may come from anywhere, so the limits that `edgectl build`
//! enforced are checked again here, and the rest of the daemon relies on these limits. The ranges
//! of single numbers are in `Manifest::check_ranges`, beside their fields.
//!
//! `tests/test_facts.py` checks that the limits equal those in the Python package.

use super::manifest::{Kind, Listen, Manifest, Service, Stage};
use anyhow::{Result, ensure};
use std::collections::HashSet;
use std::net::IpAddr;
use switch::failover::{MAX_SERVERS, Server};

pub(super) const MAX_STAGES: usize = 16;
const MAX_NAME_LEN: usize = 63;
const MAX_HOST_LEN: usize = 255;
/// The most bytes in a group's heap.
const MAX_MEMORY: u32 = 1 << 30;
/// The most bytes that a microVM may need to load an image.
const MAX_FOOTPRINT: usize = 384 << 20;
/// The most items in `addresses`, `listen`, `backends` or `matches`, or in a list within a match.
const MAX_LIST: usize = 64;

fn is_alphanumeric_or(punctuation: &[u8], text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

/// Checks the name of a chain, a tenant or the like; `what` says which, for the error. Some names
/// become parts of paths, so a name of dots alone is refused.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    ensure!(
        is_alphanumeric_or(b"-_.", name)
            && !name.trim_matches('.').is_empty()
            && name.len() <= MAX_NAME_LEN,
        "the {what}'s name is not 1 to {MAX_NAME_LEN} letters, digits, '-', '_' or '.'"
    );
    Ok(())
}

impl Manifest {
    pub(super) fn check(&self) -> Result<()> {
        check_name("chain", &self.name)?;
        check_name("tenant", &self.tenant)?;
        self.check_traffic()?;
        self.check_ranges()?;
        self.check_backends()?;
        self.check_groups()?;
        self.check_services()?;
        self.check_stages()
    }

    fn check_traffic(&self) -> Result<()> {
        // The last condition refuses an IPv4-mapped IPv6 address.
        let is_usable = |address: &IpAddr| {
            !address.is_multicast()
                && !address.is_unspecified()
                && address.to_canonical() == *address
        };
        ensure!(
            self.addresses.len() <= MAX_LIST && self.addresses.iter().all(is_usable),
            "`addresses` is out of range"
        );

        let has_port_zero = self.listen.contains(&Listen::Udp { port: 0 })
            || self.listen.contains(&Listen::Tcp { port: 0 });
        let has_repeats = self.listen.iter().collect::<HashSet<_>>().len() < self.listen.len();
        let has_listen_and_matches = !self.listen.is_empty() && !self.matches.is_empty();
        ensure!(
            self.listen.len() <= MAX_LIST
                && !has_port_zero
                && !has_repeats
                && !has_listen_and_matches
                && (!self.is_internal() || self.has_host_calls())
                && (!self.is_keyed() || self.is_internal()),
            "`listen` is out of range"
        );
        ensure!(self.storage.is_none() || self.is_keyed(), "it has `storage`, but no keys");

        ensure!(
            self.matches.len() <= MAX_LIST
                && self.matches.iter().all(|rule| rule.longest_list() <= MAX_LIST),
            "`match` is out of range"
        );
        ensure!(
            self.proxy_protocol.as_ref().is_none_or(|settings| settings.from.len() <= MAX_LIST),
            "`proxy_protocol` is out of range"
        );
        if self.is_middlebox() {
            ensure!(
                self.stages().all(|stage| stage.gives == Kind::Packet && stage.socket.is_none()),
                "a stage of a middlebox does not give packets"
            );
        }
        Ok(())
    }

    fn check_backends(&self) -> Result<()> {
        for (name, backend) in &self.backends {
            check_name("backend", name)?;
            if let Some(chain) = &backend.chain {
                check_name("chain", chain)?;
                ensure!(self.has_host_calls() && !backend.tls, "`backends` is out of range");
            }
            let is_valid = |server: &Server| {
                is_alphanumeric_or(b"-_.:", &server.host)
                    && (1..=MAX_HOST_LEN).contains(&server.host.len())
                    && server.port != 0
            };
            let servers = backend.servers();
            ensure!(
                servers.iter().all(is_valid)
                    && servers.len() <= MAX_SERVERS
                    && self.backends.len() <= MAX_LIST,
                "`backends` is out of range"
            );
        }
        Ok(())
    }

    fn check_groups(&self) -> Result<()> {
        ensure!(
            (1..=MAX_STAGES).contains(&self.stages().count()),
            "it does not have 1 to {MAX_STAGES} stages"
        );
        for group in &self.groups {
            check_name("group", &group.name)?;
            ensure!(!group.stages.is_empty(), "a group has no stages");
            ensure!(
                group.images.values().all(|blobs| blobs.footprint <= MAX_FOOTPRINT),
                "`footprint` is out of range"
            );
            ensure!(group.memory <= MAX_MEMORY, "`memory` is out of range");
        }
        let mut from_last = self.groups.iter().rev();
        let last = from_last.next().filter(|group| group.program.is_some());
        ensure!(
            last.is_none_or(|group| group.stages.len() == 1 && !self.is_middlebox())
                && from_last.all(|group| group.program.is_none()),
            "a program is not the only stage of a service's last group"
        );
        ensure!(
            last.is_none() || self.abi == mma::abi::LINUX_VERSION as u64,
            "its interface version does not fit its groups"
        );
        Ok(())
    }

    /// Checks that each service is granted at most once, and to the group of the stage that needs it.
    fn check_services(&self) -> Result<()> {
        let mut granted = HashSet::new();
        for group in &self.groups {
            let tls = group.stages.iter().find(|stage| stage.is_built_in("tls"));
            // A resumed client shows no certificate.
            let admits_anyone = |tls: &Stage| {
                !tls.settings.contains_key("client_ca") && !tls.secrets.contains_key("client_ca")
            };
            for &service in &group.services {
                let fits = match service {
                    Service::Ledger => group.is_caplets_alone(),
                    Service::Sign => tls.is_some(),
                    Service::Storage => self.storage.is_some(),
                    Service::Tickets => {
                        group.services.contains(&Service::Sign) && tls.is_some_and(admits_anyone)
                    }
                };
                ensure!(
                    fits && granted.insert(service) && self.has_host_calls(),
                    "group {} is granted a service that it cannot have",
                    group.name
                );
            }
        }
        Ok(())
    }

    /// Checks each stage, and that it takes a kind of message that can reach it.
    fn check_stages(&self) -> Result<()> {
        // What the previous stage gives, and what it lets through from the stage before it. The two
        // differ only after a transport stage: `udp` and `tcp` let each other's traffic through, so
        // a stage that comes after both may take either kind.
        let mut given = if self.is_internal() { Kind::Stream } else { Kind::Packet };
        let mut let_through = given;
        for stage in self.stages() {
            check_name("stage", &stage.name)?;
            let is_transport = stage.socket.is_some() && stage.takes == Kind::Packet;
            ensure!(
                !self.is_internal() || stage.socket.is_none(),
                "stage {} needs a chain that listens",
                stage.name
            );
            ensure!(
                is_transport || stage.takes == given || stage.takes == let_through,
                "stage {} does not fit the one before it",
                stage.name
            );
            let_through = if is_transport { given } else { stage.gives };
            given = stage.gives;

            for secret in stage.secrets.values() {
                check_name("secret", secret)?;
            }
            // A zero byte ends a name or a value in the encoded settings.
            let mut settings = stage.settings.iter().chain(&stage.secrets);
            ensure!(
                !settings.any(|(name, value)| name.contains('\0') || value.contains('\0')),
                "a setting of stage {} has a zero byte",
                stage.name
            );
        }
        Ok(())
    }
}
