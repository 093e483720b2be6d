//! What the operator can change in the lookup: the plugin, its maps and the subscribers.

mod plugin;
mod subscriptions;

pub(crate) use plugin::Editor;
pub use plugin::verify_standard_input;
pub(crate) use subscriptions::{Draft, Edit, Edited, Subscriptions};

use plugin::Hex;
use serde::Deserialize;

/// `replace` first empties what is edited.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Change {
    Plugin {
        name: String,
        object: Hex,
    },
    NoPlugin,
    Map {
        name: String,
        replace: bool,
        remove: Vec<Hex>,
        set: Vec<(Hex, Hex)>,
    },
    /// The chain is `tenant/name`.
    #[serde(rename = "clients")]
    Subscribers {
        chain: String,
        edit: Edit,
    },
}
