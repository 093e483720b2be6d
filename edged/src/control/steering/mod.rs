//! What the operator can change in the lookup, which steers each packet to a chain and a client.
//!
//! - `plugin`: an eBPF program that makes that choice, and its maps. `verifier` checks the program,
//!   and `vale` copies it into the kernel.
//! - `subscriptions`: a chain's named clients, with their address prefixes and settings.
//!
//! A control thread makes the edits on copies, and the chain registry gives the result to the
//! workers.

mod plugin;
mod subscriptions;
pub(crate) mod vale;
mod verifier;

pub(crate) use plugin::PluginEditor;
pub(crate) use subscriptions::{Draft, Edit, Edited, SavedSubscriptions, Subscriptions};
pub use verifier::verify_standard_input;

use plugin::{Hex, MapEdit};
use serde::Deserialize;

/// One change, as it comes on the control socket or when the daemon starts.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Change {
    /// Loads a plugin from its compiled object, in place of any other.
    Plugin {
        name: String,
        object: Hex,
    },
    /// Removes the plugin and its maps.
    NoPlugin,
    Map(MapEdit),
    /// Edits the subscribers of a chain, which is named as `tenant/name`.
    #[serde(rename = "clients")]
    Subscribers {
        chain: String,
        edit: Edit,
    },
}

impl Change {
    pub(crate) fn concerns_plugin(&self) -> bool {
        !matches!(self, Self::Subscribers { .. })
    }
}

/// Whether changes are made as the host starts, or for a later request. The difference is that at
/// the start, the kernel may still have an earlier host's plugin to remove.
#[derive(Clone, Copy)]
pub(crate) enum Occasion {
    HostStart,
    Request,
}
