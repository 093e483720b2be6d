//! What a bundle says about its chain. A bundle may come from anywhere, so all that the toolchain
//! checked is checked again here.

use anyhow::{Result, ensure};
use pool::Isolation;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};
use std::{fmt, net::IpAddr};
use switch::lookup::Match;
pub(crate) use switch::lookup::Sharing;

/// One chain's, by name.
pub(crate) type Secrets = BTreeMap<String, String>;

/// The oldest format. `bundle` knows the newer ones.
pub(crate) const FORMAT: u64 = 1;
pub(crate) const MAX_STAGES: usize = 16;
const MAX_MEMORY: u32 = 1 << 30;
const MAX_FOOTPRINT: usize = 384 << 20;
const MAX_POOL: usize = 16_384;
const MAX_CLIENTS: usize = 10_000_000;
const MAX_BACKEND_CONNECTIONS: usize = 1_000_000;
const MAX_LIST: usize = 64;
const MILLISECOND: u64 = 1_000_000;
const MAX_CPU_LIMIT_NS: u64 = 60_000 * MILLISECOND;
const MAX_IDLE_NS: u64 = 7 * 24 * 3_600_000 * MILLISECOND;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u64,
    pub abi: u64,
    pub name: String,
    pub tenant: String,
    pub addresses: Vec<IpAddr>,
    pub listen: Vec<Listen>,
    /// A middlebox has these instead of `listen`.
    pub matches: Vec<Match>,
    pub instance: Sharing,
    /// None is `auto`.
    pub isolation: Option<Isolation>,
    pub deadline_ns: Option<u64>,
    pub cpu_limit_ns: u64,
    /// With none, a shared instance never ends.
    pub idle_timeout_ns: Option<u64>,
    /// The same for a TCP connection, and an instance that has one.
    pub connection_timeout_ns: u64,
    /// From clients, in one instance.
    pub max_connections: usize,
    pub backends: BTreeMap<String, Backend>,
    pub pool: Pool,
    pub max_clients: usize,
    pub groups: Vec<Group>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(tag = "protocol", rename_all = "lowercase", deny_unknown_fields)]
pub enum Listen {
    Udp { port: u16 },
    Tcp { port: u16 },
    Icmp,
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Udp { port } => write!(f, "udp/{port}"),
            Self::Tcp { port } => write!(f, "tcp/{port}"),
            Self::Icmp => write!(f, "icmp"),
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Backend {
    pub host: String,
    pub port: u16,
    pub max_connections: usize,
    pub connect_timeout_ns: u64,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub warm: usize,
    pub max: usize,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: String,
    pub memory: u32,
    pub stages: Vec<Stage>,
    /// By platform.
    pub images: BTreeMap<String, Blobs>,
    /// The operator added it.
    #[serde(skip)]
    pub is_required: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Blobs {
    /// Digests.
    pub image: String,
    pub lines: String,
    /// The memory that a microVM needs to load the image.
    pub footprint: usize,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub name: String,
    pub built_in: bool,
    pub takes: Kind,
    pub gives: Kind,
    /// The kind of socket that can do its work.
    pub socket: Option<String>,
    pub settings: BTreeMap<String, String>,
    /// More settings, each with the name of the secret that is its value.
    pub secrets: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Packet,
    Datagram,
    Stream,
    Request,
}

pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    ensure!(
        plain && !name.trim_matches('.').is_empty() && (1..=63).contains(&name.len()),
        "the {what}'s name is not 1 to 63 letters, digits, '-', '_' or '.'"
    );
    Ok(())
}

impl Manifest {
    pub(crate) fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.groups.iter().flat_map(|group| &group.stages)
    }

    pub(crate) fn is_middlebox(&self) -> bool {
        !self.matches.is_empty()
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_name("chain", &self.name)?;
        check_name("tenant", &self.tenant)?;
        let usable = |address: &IpAddr| {
            !address.is_multicast()
                && !address.is_unspecified()
                && address.to_canonical() == *address
        };
        ensure!(
            self.addresses.len() <= MAX_LIST && self.addresses.iter().all(usable),
            "`addresses` is out of range"
        );
        let distinct: HashSet<_> = self
            .listen
            .iter()
            .filter(|listen| !matches!(listen, Listen::Udp { port: 0 } | Listen::Tcp { port: 0 }))
            .collect();
        ensure!(
            self.listen.len() <= MAX_LIST
                && distinct.len() == self.listen.len()
                && self.listen.is_empty() == self.is_middlebox(),
            "`listen` is out of range"
        );
        ensure!(
            self.matches
                .iter()
                .map(Match::longest_list)
                .chain([self.matches.len()])
                .all(|len| len <= MAX_LIST),
            "`match` is out of range"
        );
        ensure!(
            !self.is_middlebox()
                || self.stages().all(|stage| stage.gives == Kind::Packet && stage.socket.is_none()),
            "a stage of a middlebox does not give packets"
        );
        ensure!(
            (MILLISECOND..=MAX_CPU_LIMIT_NS).contains(&self.cpu_limit_ns),
            "`cpu_limit` is out of range"
        );
        ensure!(
            self.deadline_ns.is_none_or(|deadline| (1000..=MAX_CPU_LIMIT_NS).contains(&deadline)),
            "`deadline` is out of range"
        );
        let idle_fits = self.idle_timeout_ns.map_or(self.instance == Sharing::Shared, |idle| {
            (MILLISECOND..=MAX_IDLE_NS).contains(&idle)
        });
        ensure!(
            idle_fits && (MILLISECOND..=MAX_IDLE_NS).contains(&self.connection_timeout_ns),
            "`idle_timeout` is out of range"
        );
        ensure!(
            (1..=mma::abi::SHARED_CONNS).contains(&self.max_connections),
            "`max_connections` is out of range"
        );
        for (name, backend) in &self.backends {
            check_name("backend", name)?;
            let plain = backend
                .host
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte));
            let fits = plain
                && (1..256).contains(&backend.host.len())
                && backend.port != 0
                && (1..=MAX_BACKEND_CONNECTIONS).contains(&backend.max_connections)
                && (MILLISECOND..=MAX_CPU_LIMIT_NS).contains(&backend.connect_timeout_ns);
            ensure!(fits && self.backends.len() <= MAX_LIST, "`backends` is out of range");
        }
        ensure!(
            (1..=MAX_POOL).contains(&self.pool.max) && self.pool.warm <= self.pool.max,
            "`pool` is out of range"
        );
        ensure!((1..=MAX_CLIENTS).contains(&self.max_clients), "`max_clients` is out of range");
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
        let mut arriving = [Kind::Packet; 2];
        for stage in self.stages() {
            check_name("stage", &stage.name)?;
            // `udp` and `tcp` let each other's traffic through, so either kind may come after both.
            let beside = stage.socket.is_some() && stage.takes == Kind::Packet;
            ensure!(
                beside || arriving.contains(&stage.takes),
                "stage {} does not fit the one before it",
                stage.name
            );
            arriving = [if beside { arriving[1] } else { stage.gives }, stage.gives];
            stage.secrets.values().try_for_each(|name| check_name("secret", name))?;
            let has_zero = stage
                .settings
                .iter()
                .chain(&stage.secrets)
                .any(|(name, value)| name.contains('\0') || value.contains('\0'));
            ensure!(!has_zero, "a setting of stage {} has a zero byte", stage.name);
        }
        Ok(())
    }
}

/// One, as `abi.h` describes it.
pub(crate) fn setting(stage: u8, name: &str, value: &str) -> Vec<u8> {
    [&[stage], name.as_bytes(), b"\0", value.as_bytes(), b"\0"].concat()
}

impl Group {
    /// A secret that is not given is empty. It stops once they are too large for init to take.
    pub(crate) fn settings(&self, secrets: &Secrets) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (index, stage) in (0..).zip(&self.stages) {
            let plain = stage.settings.iter().map(|(name, value)| (name, value.as_str()));
            let secret = stage
                .secrets
                .iter()
                .map(|(name, secret)| (name, secrets.get(secret).map_or("", String::as_str)));
            for (name, value) in plain.chain(secret) {
                if bytes.len() > mma::abi::MAX_SETTINGS {
                    return bytes;
                }
                bytes.extend(setting(index, name, value));
            }
        }
        bytes
    }
}
