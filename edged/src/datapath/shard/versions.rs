//! How a shard's version stands among the versions of its chain. A version is named by its *slot*,
//! which is the index of its shard in every worker.
//!
//! After a deploy, the newest version takes new clients, while older versions *drain*: they go on
//! serving the clients that they have. A version that is *ending* ends its instances too.

use crate::datapath::instances::Instance;

#[derive(Clone, Copy, PartialEq)]
pub struct Standing {
    /// The slot of the version that takes new clients.
    pub newest: usize,
    /// The slot of the next older version that still serves.
    pub older: Option<usize>,
    /// This version will never take a new client again, so it keeps no spares.
    pub is_draining: bool,
    /// This version is ending all its instances.
    pub is_ending: bool,
}

impl Standing {
    /// The standing of a chain's only version.
    pub fn alone(slot: usize) -> Self {
        Self { newest: slot, older: None, is_draining: false, is_ending: false }
    }

    /// Whether the version's standing calls for an instance to end now. A shared instance has no
    /// idle timeout by default, and a key may never be idle for long. So in a draining version, such
    /// an instance (`is_long_lived`) ends with its last flow.
    pub(super) fn wants_to_end(&self, instance: &Instance, is_long_lived: bool) -> bool {
        let has_no_flows = || instance.has_started() && instance.flows.oldest().next().is_none();
        self.is_ending || (self.is_draining && is_long_lived && has_no_flows())
    }
}
