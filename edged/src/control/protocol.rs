//! The messages between `edgectl` and `edged`: on the control socket, and from the subcommands.
//!
//! Each message is JSON, except the reply to `/v1/capture`. The Python types are in
//! `edgectl/_internal/daemon_protocol.py`. `requests` answers the routes, and a refusal has status
//! 400 and the body `{"error": TEXT}`. A client sends a POST if the route has a body, and otherwise
//! a GET. The daemon looks at the method only for `/v1/chains/CHAIN/clients`.
//!
//! # Routes of any host
//!
//! Only add to these messages. The agent's public HTTP API has the same routes, and passes many of
//! the messages on unchanged, so they also reach other programs and other releases of `edgectl`.
//! The agent also stores map entries, steering changes and the subscribers within an edit, and
//! sends them again after an upgrade.
//!
//! | Route | Body | Reply |
//! | --- | --- | --- |
//! | `/health` | | null, once every worker has answered |
//! | `/v1/status[?tenant=NAME]` | | `status::host_json` |
//! | `/v1/logs?after=SEQUENCE` | | A list of `log::Entry` |
//! | `/v1/flows[?tenant=NAME]` | | `status::flows` |
//! | `/v1/chains/CHAIN/access-log[?after=CURSOR]`, or `?last=COUNT` | | A page: see `access_log::reader` |
//! | `/v1/capture` | `CaptureRequest` | A pcapng stream: see `capture` |
//! | `/v1/map?number=NUMBER` | | A list of `steering::plugin::MapEntry` |
//! | `/v1/steering` | A list of `steering::Change` | `SteeringReply` |
//! | `/v1/chains/CHAIN/clients[?name=NAME]` | | `Subscriptions::list` or `show` |
//! | `/v1/chains/CHAIN/clients` | `steering::Edit` | `SteeringReply` |
//!
//! These are under `/v1/chains/CHAIN/instances`, and `instances` answers them. A key is as users
//! type it. A path is of a scratch file, which the agent or a local command chooses, and never a
//! tenant.
//!
//! | Route | Body | Reply |
//! | --- | --- | --- |
//! | (none) | `ListRequest` | `keys`, the cursor `next`, and the stored keys' `count` and `size` |
//! | `/end` | `KeyRequest` | `key`, `ended` |
//! | `/delete` | `KeyRequest` | `key`, `deleted` |
//! | `/logout` | `KeyRequest` | `key` |
//! | `/size` | `KeyRequest` | `size` |
//! | `/export` | `KeyFileRequest` | `key` |
//! | `/import` | `KeyFileRequest` | `key`, `size` |
//! | `/backup` | `FileRequest` | `keys`, `size` |
//! | `/restore` | `FileRequest` | `keys` |
//! | `/bind` | `BindRequest` | `cookie`, `max_age`, `adopted` |
//! | `/summary` | `{}` | `count`, `size`; also for a chain that has been removed |
//! | `/purge` | `{}` | null; only for a chain that has been removed |
//!
//! # Routes of a managed host
//!
//! A host that starts with no bundles is managed by its parent: the agent of `edgectl serve`, or
//! `edgectl run --watch`. The parent deploys a version with `/load`, then `/switch`, and then
//! `/retire` for the version before.
//!
//! These messages may change freely, because the parent and the daemon come from the same package.
//! The exception is the `steering::Edit` within `/try`, which is the public one.
//!
//! | Route | Job | Body | Reply |
//! | --- | --- | --- | --- |
//! | `/load` | Loads a version | `LoadRequest` | `LoadReply`, or null for a trial |
//! | `/revision` | Gives a version the revision that its access log shows | `RevisionRequest` | null |
//! | `/switch` | Sends the chain's new clients to a version | `VersionRequest` | null |
//! | `/version` | Reports on a version | `VersionRequest` | `status::version_health` |
//! | `/retire` | Ends a version | `RetireRequest` | null |
//! | `/try` | Checks an edit of subscribers, and changes nothing | `TryEditRequest` | null |
//! | `/open` | Lets the ports take traffic | `{}` | null |
//! | `/object-store` | Says where a host pool keeps its stores | `storage::ObjectStoreSettings` | null |
//! | `/object-store/check` | Refuses a store that is away, denies the host, or ignores conditions | `{}` | null |
//! | `/reserve` | Holds the ports of chains that are about to be loaded | A list of `Reservation` | null |
//! | `/unreserve` | Gives up one chain's | The chain's number | null |
//! | `/awaited` | Finds the reserved chains that clients wait for | | A list of chains' numbers |
//! | `/filling` | Reports on loads with `serves_early` | | Whether any warm pool is still filling |
//! | `/drain` | Prepares for a stop, for good: see `draining` | `DrainRequest` | `DrainReply` |
//!
//! These are for a host pool, and `host_pool` answers them. `/peers` comes first.
//!
//! | Route | Job | Body | Reply |
//! | --- | --- | --- | --- |
//! | `/peers` | Joins the pool, and listens for the other hosts | `peers::Settings` | `port` |
//! | `/peers/addresses` | Says where all hosts listen | `ADDRESS:PORT` by name | null |
//! | `/lease` | Renews the right to run keys' instances | `LeaseRequest` | null |
//! | `/keyspace` | Says who owns a chain's partitions | `KeySpaceRequest` | null |
//! | `/keyspace/logouts` | Adds logouts | `LogoutsRequest` | null |
//! | `/keyspace/remove` | Forgets a key space | `ChainRequest` | null |
//! | `/move/keys` | Moves a partition to its next owner | `MoveKeysRequest` | `MoveKeysReply` |
//! | `/move/clients` | Moves a chain's `per-client` instances | `MoveClientsRequest` | `MoveClientsReply` |
//!
//! # Subcommands
//!
//! `edgectl` runs the `edged` of its own package, so an output may change freely, unless its row
//! says that it is public or stored.
//!
//! | Subcommand | Standard output |
//! | --- | --- |
//! | `run` | `StartupInfo`, if the host is managed; with `--take-over`, after the line `go`, `TakeOverReport` |
//! | `replay` | Counts, notes, drops, flows and logs, which `edgectl replay --json` makes public |
//! | `verify` | `{"Ok": Program}` or `{"Err": Refusal}`, with the types of `switch::plugin` |
//! | `inspect` | A bundle's digest, manifest, sizes and processors: see `inspect` in `main.rs` |
//! | `snapshot` | `SnapshotReport` |
//! | `probe` | `{"problem": TEXT or null, "using": TEXT}` for each isolation, by name |
//! | `try-object-store` | Nothing |
//! | `links` | A list of `Hazard`, which `edgectl doctor --json` makes public |
//! | `lines` | `bundle::lines::Lines`, which bundles store |

use crate::bundle::manifest::Listen;
use crate::bundle::settings::Secrets;
use crate::control::steering::Edit;
use crate::keys::Definition;
use crate::services::tls::TicketSecret;
use pool::Isolation;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use switch::port::hazards::Hazard;

/// The body of `/v1/capture`.
#[derive(Deserialize)]
pub(crate) struct CaptureRequest {
    /// As `tenant/name`. Without a chain, the capture is of the host's ports.
    pub chain: Option<String>,
    /// The index of the group before which to capture. One past the last index means after the last
    /// group.
    #[serde(default)]
    pub group: u8,
    /// How many of that group's stages come before the capture too.
    #[serde(default)]
    pub stage: u8,
    /// Whether to capture the chain's connections to backends as well.
    #[serde(default)]
    pub backends: bool,
    /// Stop after this many frames.
    pub count: Option<u64>,
}

/// The body of `/v1/chains/CHAIN/instances`.
#[derive(Deserialize)]
pub(crate) struct ListRequest {
    /// The `next` of the page before.
    pub after: Option<String>,
    pub limit: usize,
}

#[derive(Deserialize)]
pub(crate) struct KeyRequest {
    pub key: String,
}

#[derive(Deserialize)]
pub(crate) struct KeyFileRequest {
    pub key: String,
    pub path: PathBuf,
    /// Whether an import may replace data that the key has.
    #[serde(default)]
    pub replace: bool,
}

#[derive(Deserialize)]
pub(crate) struct FileRequest {
    pub path: PathBuf,
}

#[derive(Deserialize)]
pub(crate) struct BindRequest {
    pub account: String,
    /// The cookie of a session whose data the account is to adopt, if the account has none.
    pub session: Option<String>,
}

/// The reply to `/v1/steering`, and to an edit of subscribers.
#[derive(Serialize)]
pub(crate) struct SteeringReply {
    /// Whether the change of plugin also went to the kernel, where the plugin is the lookup
    /// function of a VALE switch (netmap's software switch).
    pub in_kernel: bool,
}

/// The body of `/load`.
#[derive(Deserialize)]
pub(crate) struct LoadRequest {
    pub bundle: PathBuf,
    pub secrets: Secrets,
    /// In hexadecimal. Hosts that are given the same one resume each other's TLS sessions.
    pub ticket_secret: Option<TicketSecret>,
    /// The number that identifies the chain on this host. The parent chooses it, and gives the same
    /// one to all of the chain's versions.
    pub number: u32,
    /// Only find out whether the chain would start, and keep nothing.
    pub is_trial: bool,
    /// Answer before the warm pools are full.
    #[serde(default)]
    pub serves_early: bool,
}

/// An entry in the body of `/reserve`.
#[derive(Deserialize)]
pub(crate) struct Reservation {
    /// As in the chain's `LoadRequest`.
    pub number: u32,
    /// These two are as in its manifest.
    pub listen: Vec<Listen>,
    pub addresses: Vec<IpAddr>,
}

/// The body of `/drain`.
#[derive(Deserialize)]
pub(crate) struct DrainRequest {
    /// How long the requests in flight may take.
    pub timeout_ns: u64,
}

/// The reply to `/drain`.
#[derive(Serialize)]
pub(crate) struct DrainReply {
    /// Whether they all finished in that time.
    pub has_finished: bool,
}

/// The reply to `/load`.
#[derive(Serialize)]
pub(crate) struct LoadReply {
    /// The version's index in each worker's table of shards, which names it in later requests.
    pub slot: usize,
    /// The bytes that the version's warm pools take.
    pub memory: usize,
}

/// The body of `/switch` and of `/version`.
#[derive(Deserialize)]
pub(crate) struct VersionRequest {
    pub slot: usize,
}

/// The body of `/revision`.
#[derive(Deserialize)]
pub(crate) struct RevisionRequest {
    pub slot: usize,
    pub revision: u64,
}

/// The body of `/retire`.
#[derive(Deserialize)]
pub(crate) struct RetireRequest {
    pub slot: usize,
    /// How long the version may go on serving the clients that it has.
    pub drain_ns: u64,
    /// Whether the drain of a newer version may cut that time short.
    #[serde(default)]
    pub is_provisional: bool,
}

/// The body of `/try`.
#[derive(Deserialize)]
pub(crate) struct TryEditRequest {
    /// As `tenant/name`.
    pub chain: String,
    pub edit: Edit,
}

/// The body of `/lease`.
#[derive(Deserialize)]
pub(crate) struct LeaseRequest {
    /// By `CLOCK_BOOTTIME`.
    pub until_ns: u64,
}

/// The body of `/keyspace`.
#[derive(Deserialize)]
pub(crate) struct KeySpaceRequest {
    /// As `tenant/name`.
    pub chain: String,
    #[serde(flatten)]
    pub definition: Definition,
}

/// The body of `/keyspace/logouts`.
#[derive(Deserialize)]
pub(crate) struct LogoutsRequest {
    pub chain: String,
    /// The `id` and `until_s` of each `Logout`.
    pub logouts: Vec<(u64, u64)>,
}

/// The body of `/keyspace/remove`.
#[derive(Deserialize)]
pub(crate) struct ChainRequest {
    pub chain: String,
}

/// The line that a managed host prints once its control socket answers.
#[derive(Serialize)]
pub(crate) struct StartupInfo {
    /// The isolation of a chain that asks for none.
    pub auto: Isolation,
    /// Why the daemon has kept all its Linux capabilities, if it has.
    pub keeps_privileges: Option<&'static str>,
    /// The settings of the host's links that would lose traffic.
    pub link_hazards: Vec<Hazard>,
}

/// The line that `run --take-over` prints once the reload has committed.
#[derive(Serialize)]
pub(crate) struct TakeOverReport {
    pub instances: usize,
    pub connections: usize,
    /// By `tenant/name`, the instances that were ended because they would not come to rest.
    pub ended: BTreeMap<String, usize>,
    /// For how long no client was served.
    pub pause_ns: u64,
    /// By the slot of a version that the new settings outdate, the version that has replaced it.
    pub replaced: BTreeMap<usize, LoadReply>,
}

/// What `edged snapshot` prints.
#[derive(Serialize)]
pub struct SnapshotReport {
    /// The bytes of each group's snapshot, in the order of the manifest's groups.
    pub snapshot_sizes: Vec<usize>,
    /// The stage's name and the text of each line that the inits logged.
    pub log: Vec<(String, String)>,
}

#[derive(Deserialize)]
pub(crate) struct MoveKeysRequest {
    pub chain: String,
    pub partition: u8,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MoveOutcome {
    Moved,
    /// The partition and its instances are here as before.
    Refused,
    /// This host has given up the partition, and its instances may have ended.
    Uncertain,
}

#[derive(Serialize)]
pub(crate) struct MoveKeysReply {
    pub outcome: MoveOutcome,
    pub instances: usize,
    pub pause_ns: u64,
    /// Empty after `Moved`.
    pub reason: String,
}

#[derive(Deserialize)]
pub(crate) struct MoveClientsRequest {
    pub chain: String,
    pub to: String,
}

#[derive(Default, Serialize)]
pub(crate) struct MoveClientsReply {
    pub moved: usize,
    /// The instances that this host has given up, and that may have ended.
    pub uncertain: usize,
    /// The longest that any instance was held.
    pub pause_ns: u64,
    /// By the reason, how many instances are still here.
    pub stayed: BTreeMap<String, usize>,
}
