//! A bundle's manifest: chain.yaml with its defaults filled in, and each group's stages and images.
//!
//! `docs/chain-yaml.md` explains the keys, and `check_ranges` and the module `check` hold them to
//! their limits.

use anyhow::{Result, ensure};
use pool::Isolation;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::{fmt, net::IpAddr};
use switch::failover::{Balance, Server};
use switch::lookup::Match;
pub(crate) use switch::lookup::Sharing;
use switch::proxy_protocol::ProxyProtocol;
use switch::wire;

// In nanoseconds.
const MICROSECOND: u64 = 1000;
const MILLISECOND: u64 = 1000 * MICROSECOND;
const SECOND: u64 = 1000 * MILLISECOND;
const MINUTE: u64 = 60 * SECOND;
const DAY: u64 = 24 * 60 * MINUTE;
const WEEK: u64 = 7 * DAY;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// The version of the bundle's format.
    pub format: u64,
    /// The version of the interface between host and guest.
    pub abi: u64,
    pub name: String,
    pub tenant: String,
    /// The chain's own addresses, which it needs on a host that has an `--interface`.
    pub addresses: Vec<IpAddr>,
    /// The traffic that ends at the chain. Empty for a middlebox, and for a chain that only other
    /// chains call.
    pub listen: Vec<Listen>,
    /// The traffic that passes through the chain. Empty unless it is a middlebox.
    pub matches: Vec<Match>,
    /// The load balancers whose PROXY headers say who the client is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_protocol: Option<ProxyProtocol>,
    /// Which traffic shares an instance.
    pub instance: Sharing,
    /// `None` is `auto`.
    pub isolation: Option<Isolation>,
    /// The time allowed for a message, from its arrival. `None` if the chain sets no deadline.
    pub deadline_ns: Option<u64>,
    /// The processor time that a guest may spend on one message before it is stopped.
    pub cpu_limit_ns: u64,
    /// How long an idle instance or flow lasts. `None`, which only a shared instance may have,
    /// means that the instance never times out.
    pub idle_timeout_ns: Option<u64>,
    /// Takes the place of `idle_timeout_ns` for a TCP connection, and for an instance that has one.
    pub connection_timeout_ns: u64,
    /// The most connections from clients that one instance may have.
    pub max_connections: usize,
    /// By name.
    pub backends: BTreeMap<String, Backend>,
    pub pool: WarmPoolSize,
    /// The most instances, parked or not, on all workers together.
    pub max_clients: usize,
    /// The bytes that each key may store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<u64>,
    /// How long the store of a name or an account outlasts its last use. `None` is for ever.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expire_after_ns: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    session_lifetime_ns: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    new_session_lifetime_ns: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stop_grace_ns: Option<u64>,
    pub groups: Vec<Group>,
}

impl Manifest {
    /// The most that any chain's `storage` can be.
    pub(crate) const MAX_STORAGE: u64 = 1 << 30;

    /// Holds each number to its range, which is the range that the Python package's `model.py`
    /// gives its key in chain.yaml.
    pub(super) fn check_ranges(&self) -> Result<()> {
        let check = |key: &str, is_in_range: bool| -> Result<()> {
            ensure!(is_in_range, "`{key}` is out of range");
            Ok(())
        };
        check("cpu_limit", (MILLISECOND..=MINUTE).contains(&self.cpu_limit_ns))?;
        if let Some(deadline_ns) = self.deadline_ns {
            check("deadline", (MICROSECOND..=MINUTE).contains(&deadline_ns))?;
        }
        let idle_timeouts = MILLISECOND..=WEEK;
        match self.idle_timeout_ns {
            Some(timeout_ns) => check("idle_timeout", idle_timeouts.contains(&timeout_ns))?,
            None => check("idle_timeout", self.instance == Sharing::Shared)?,
        }
        check("idle_timeout", idle_timeouts.contains(&self.connection_timeout_ns))?;
        check("max_connections", (1..=mma::abi::SHARED_CONNS).contains(&self.max_connections))?;
        for backend in self.backends.values() {
            check("backends", (1..=1_000_000).contains(&backend.max_connections))?;
            check("backends", (MILLISECOND..=MINUTE).contains(&backend.connect_timeout_ns))?;
            check("backends", (MILLISECOND..=60 * MINUTE).contains(&backend.retry_after_ns))?;
        }
        if let Some(settings) = &self.proxy_protocol {
            check("proxy_protocol", (100 * MILLISECOND..=MINUTE).contains(&settings.timeout_ns))?;
        }
        for program in self.groups.iter().flat_map(|group| &group.program) {
            let timeouts = MILLISECOND..=10 * MINUTE;
            check("start_timeout", timeouts.contains(&program.start_timeout_ns))?;
        }
        let is_within =
            |value: Option<u64>, low, high| value.is_none_or(|it| low <= it && it <= high);
        check("storage", is_within(self.storage, 1 << 10, 1 << 30))?;
        check("expire_after", is_within(self.expire_after_ns, SECOND, 3650 * DAY))?;
        check("session_lifetime", is_within(self.session_lifetime_ns, SECOND, 400 * DAY))?;
        check("new_session_lifetime", is_within(self.new_session_lifetime_ns, SECOND, 400 * DAY))?;
        check("stop_grace", is_within(self.stop_grace_ns, MILLISECOND, MINUTE))?;
        check("pool", (1..=16_384).contains(&self.pool.max))?;
        check("pool", self.pool.warm <= self.pool.max)?;
        check("max_clients", (1..=10_000_000).contains(&self.max_clients))
    }

    /// How long a session outlasts its last request.
    pub(crate) fn session_lifetime_ns(&self) -> u64 {
        self.session_lifetime_ns.unwrap_or(30 * DAY)
    }

    /// How long a session lasts if its cookie never comes back.
    pub(crate) fn new_session_lifetime_ns(&self) -> u64 {
        self.new_session_lifetime_ns.unwrap_or(15 * MINUTE).min(self.session_lifetime_ns())
    }

    /// How long an instance may go on after it has had notice of its end.
    pub(crate) fn stop_grace_ns(&self) -> u64 {
        self.stop_grace_ns.unwrap_or(5 * SECOND)
    }

    /// Whether each key has an instance of its own.
    pub(crate) fn is_keyed(&self) -> bool {
        self.instance == Sharing::PerKey
    }

    /// Whether only other chains reach the chain.
    pub(crate) fn is_internal(&self) -> bool {
        self.listen.is_empty() && self.matches.is_empty()
    }

    /// The stages of all groups, in order.
    pub(crate) fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.groups.iter().flat_map(|group| &group.stages)
    }

    /// Whether the chain's `http` stage has `access_log: true`.
    pub(crate) fn has_access_log(&self) -> bool {
        let is_on = |stage: &Stage| stage.settings.get("access_log").is_some_and(|it| it == "true");
        self.stages().any(|stage| stage.is_http() && is_on(stage))
    }

    /// Whether the chain tells the host of its HTTP responses. The `http` stage of release 0.1.0,
    /// which had no host calls either, does not.
    pub(crate) fn reports_responses(&self) -> bool {
        self.has_host_calls() && self.stages().any(Stage::is_http)
    }

    /// Whether the bundle's guests reach the host's services by host calls.
    pub(crate) fn has_host_calls(&self) -> bool {
        self.abi >= mma::abi::CALLS_VERSION as u64
    }

    /// The index of the group that has been granted the service.
    pub(crate) fn group_with(&self, service: Service) -> Option<usize> {
        self.groups.iter().position(|group| group.services.contains(&service))
    }

    /// Whether traffic passes through the chain, between the clients' link and the uplink.
    pub(crate) fn is_middlebox(&self) -> bool {
        !self.matches.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(tag = "protocol", rename_all = "lowercase", deny_unknown_fields)]
pub enum Listen {
    Udp { port: u16 },
    Tcp { port: u16 },
    Icmp,
}

impl Listen {
    /// The IP protocol number.
    pub(crate) fn protocol(self) -> u8 {
        match self {
            Self::Udp { .. } => wire::UDP,
            Self::Tcp { .. } => wire::TCP,
            Self::Icmp => wire::ICMP,
        }
    }

    /// The port, or 0 for ICMP.
    pub(crate) fn port(self) -> u16 {
        match self {
            Self::Udp { port } | Self::Tcp { port } => port,
            Self::Icmp => 0,
        }
    }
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

/// A server to which the chain may connect, or another chain that it may call.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Backend {
    /// For a `chain://` URL, the name of a chain of the same tenant. There is then no `host`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<String>,
    /// With `port`, the first URL.
    #[serde(default)]
    pub host: String,
    #[serde(default)]
    pub port: u16,
    /// The URLs after the first.
    #[serde(default)]
    pub others: Vec<Server>,
    /// Whether the URLs are `tls://`.
    #[serde(default)]
    pub tls: bool,
    #[serde(default)]
    pub balance: Balance,
    #[serde(default = "default_retry_after_ns")]
    pub retry_after_ns: u64,
    pub max_connections: usize,
    pub connect_timeout_ns: u64,
}

fn default_retry_after_ns() -> u64 {
    10_000 * MILLISECOND
}

impl Backend {
    /// The host and port of each URL.
    pub(crate) fn servers(&self) -> Vec<Server> {
        if self.chain.is_some() {
            return Vec::new();
        }
        let first = Server { host: self.host.clone(), port: self.port };
        [&[first], &self.others[..]].concat()
    }
}

/// chain.yaml's `pool`. Both numbers count instances, on all workers together.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct WarmPoolSize {
    /// How many spare instances to keep ready.
    pub warm: usize,
    /// The most instances that may be in sandboxes at once.
    pub max: usize,
}

/// Neighbouring stages that are linked into one image, and so share a sandbox.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: String,
    /// The size of the heap, in bytes.
    pub memory: u32,
    pub stages: Vec<Stage>,
    /// By platform, such as `x86_64-sandbox`.
    pub images: BTreeMap<String, Blobs>,
    /// The host's services that the group may call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Service>,
    /// For a group whose image is the Linux layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<LinuxProgram>,
    /// Whether the group is not the tenant's, but one that the operator puts around every chain.
    #[serde(skip)]
    pub is_required: bool,
}

/// What a group may be granted. The module `services` describes each.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Service {
    Ledger,
    Sign,
    Storage,
    Tickets,
}

impl Group {
    /// Whether the group may have the ledger. Any other stage beside `caplets` could reach it too.
    pub(crate) fn is_caplets_alone(&self) -> bool {
        matches!(&self.stages[..], [stage] if stage.is_built_in("caplets"))
    }

    /// The name of the stage with this index. The index comes from a guest and may be out of range,
    /// in which case this returns the group's name.
    pub(crate) fn stage_name(&self, index: u32) -> &str {
        self.guest_stages().get(index as usize).map_or(&self.name, |stage| &stage.name)
    }

    /// The stages that the group's image has. A program's has only the program, although the group
    /// may have been given the stages before it, whose work the host's sockets do.
    pub(crate) fn guest_stages(&self) -> &[Stage] {
        let first = if self.program.is_some() { self.stages.len().saturating_sub(1) } else { 0 };
        &self.stages[first..]
    }
}

/// An unmodified Linux program. Its command and the like are its stage's settings.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct LinuxProgram {
    /// The digest of the tree of its files.
    pub tree: String,
    /// The digests of the layers that have the files' contents.
    pub layers: Vec<String>,
    pub start_timeout_ns: u64,
}

/// A group's files for one platform.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Blobs {
    /// The digest of the image.
    pub image: String,
    /// The digest of the image's source lines.
    pub lines: String,
    /// The bytes of memory that a microVM needs to load the image.
    pub footprint: usize,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub name: String,
    pub built_in: bool,
    pub takes: Kind,
    pub gives: Kind,
    /// The kind of host socket, `udp` or `tcp`, that can do this stage's work in its place.
    pub socket: Option<String>,
    pub settings: BTreeMap<String, String>,
    /// Settings whose values are secret. Each maps the setting's name to the secret's name.
    pub secrets: BTreeMap<String, String>,
}

impl Stage {
    /// Whether this is the built-in `http`.
    pub(crate) fn is_http(&self) -> bool {
        self.built_in && self.name == "http"
    }
}

impl Stage {
    /// Whether this is the built-in stage of that name, and not a tenant's namesake.
    pub(crate) fn is_built_in(&self, name: &str) -> bool {
        self.built_in && self.name == name
    }
}

/// The kind of message that a stage takes from the stage before it, or gives to the next.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Packet,
    Datagram,
    Stream,
    Request,
}
