//! The messages between `edgectl` and `edged`: on the control socket, and from the subcommands.
//!
//! Both ends are of one install, so a message may change, unless the tables say that it is stored
//! or public. The Python types are in `edgectl/_internal/daemon_protocol.py`. Every message is
//! JSON. `requests` answers the routes, and a refusal has status 400 and the body
//! `{"error": TEXT}`.
//!
//! # Routes of any host
//!
//! The agent's HTTP API has these routes too, and passes many of the messages on unchanged. So they
//! also reach other programs, and an `edgectl` of another release: only add to them.
//!
//! | Route | Body | Reply |
//! | --- | --- | --- |
//! | `/health` | | null, once every worker has answered |
//! | `/v1/status[?tenant=NAME]` | | `status::host_json` |
//! | `/v1/logs?after=SEQUENCE` | | A list of `log::Entry` |
//! | `/v1/flows[?tenant=NAME]` | | `status::flows` |
//! | `/v1/capture` | `CaptureRequest` | A stream of frames, not JSON: see `capture` |
//! | `/v1/map?number=NUMBER` | | A list of `steering::plugin::MapEntry`, which the agent stores |
//! | `/v1/steering` | A list of `steering::Change`, which the agent stores | `SteeringReply` |
//! | `/v1/chains/CHAIN/clients[?name=NAME]` | | `Subscriptions::list` or `show` |
//! | `/v1/chains/CHAIN/clients` | `steering::Edit`, stored in part | `SteeringReply` |
//!
//! # Routes of a managed host
//!
//! A host that starts with no bundles is managed by its parent: the agent of `edgectl serve`, or
//! `edgectl run --watch`. The parent deploys a version with `/load`, then `/switch`, and then
//! `/retire` for the version before.
//!
//! | Route | Job | Body | Reply |
//! | --- | --- | --- | --- |
//! | `/load` | Loads a version | `LoadRequest` | `LoadReply`, or null for a trial |
//! | `/switch` | Sends the chain's new clients to a version | `VersionRequest` | null |
//! | `/version` | Reports on a version | `VersionRequest` | `status::version` |
//! | `/retire` | Ends a version | `RetireRequest` | null |
//! | `/try` | Checks an edit of subscribers, and changes nothing | `TryEditRequest` | null |
//! | `/open` | Lets the ports take traffic | `{}` | null |
//!
//! # Subcommands
//!
//! | Subcommand | Standard output |
//! | --- | --- |
//! | `run` | `StartupInfo`, if the host is managed |
//! | `replay` | The report of `replay::run`, which `edgectl replay --json` makes public |
//! | `verify` | `{"Ok": Program}` or `{"Err": Refusal}`, with the types of `switch::plugin` |
//! | `inspect` | `inspect` in `main.rs` |
//! | `snapshot` | `SnapshotReport` |
//! | `probe` | `probe_isolations` in `main.rs` |
//! | `links` | A list of `Hazard`, which `edgectl doctor --json` makes public |
//! | `lines` | `bundle::lines::Lines`, which bundles store |

use crate::bundle::settings::Secrets;
use crate::control::steering::Edit;
use pool::Isolation;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use switch::port::hazards::Hazard;

/// The body of `/v1/capture`.
#[derive(Deserialize)]
pub(crate) struct CaptureRequest {
    /// As `tenant/name`. Without a chain, the capture is of the host's ports.
    pub chain: Option<String>,
    /// The index of the group before which to capture.
    #[serde(default)]
    pub group: u8,
    /// Stop after this many frames.
    pub count: Option<u64>,
}

/// The reply to `/v1/steering`, and to an edit of subscribers.
#[derive(Serialize)]
pub(crate) struct SteeringReply {
    /// Whether a plugin was also installed in the kernel, as a VALE switch's lookup function.
    pub in_kernel: bool,
}

/// The body of `/load`.
#[derive(Deserialize)]
pub(crate) struct LoadRequest {
    pub bundle: PathBuf,
    pub secrets: Secrets,
    /// The chain's number, which all of its versions share.
    pub number: u32,
    /// Only find out whether the chain would start, and keep nothing.
    pub is_trial: bool,
}

/// The reply to `/load`.
#[derive(Serialize)]
pub(crate) struct LoadReply {
    /// Names the version in later requests.
    pub slot: usize,
    /// The bytes that the version's warm pools take.
    pub memory: usize,
}

/// The body of `/switch` and of `/version`.
#[derive(Deserialize)]
pub(crate) struct VersionRequest {
    pub slot: usize,
}

/// The body of `/retire`.
#[derive(Deserialize)]
pub(crate) struct RetireRequest {
    pub slot: usize,
    /// How long the version's clients may stay.
    pub drain_ns: u64,
}

/// The body of `/try`.
#[derive(Deserialize)]
pub(crate) struct TryEditRequest {
    /// As `tenant/name`.
    pub chain: String,
    pub edit: Edit,
}

/// The line that a managed host prints once its control socket answers.
#[derive(Serialize)]
pub(crate) struct StartupInfo {
    /// The isolation of a chain that asks for none.
    pub auto: Isolation,
    /// Why the daemon has kept all its capabilities, if it has.
    pub keeps_privileges: Option<&'static str>,
    /// The settings of the host's links that would lose traffic.
    pub link_hazards: Vec<Hazard>,
}

/// What `edged snapshot` prints.
#[derive(Serialize)]
pub struct SnapshotReport {
    /// The bytes of each group's snapshot, in the order of the manifest's groups.
    pub snapshot_sizes: Vec<usize>,
}
