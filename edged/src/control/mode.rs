//! Where a host gets its traffic: from the kernel's sockets, or as raw frames from network
//! interfaces.

use crate::bundle::manifest::Manifest;
use std::net::IpAddr;

pub enum Mode {
    /// Ordinary UDP and TCP sockets, bound to each of these addresses. `::` takes IPv4 too.
    Sockets(Vec<IpAddr>),
    Packets {
        /// The link on the clients' side. A prefix such as `xdp:` chooses how its frames are read.
        interface: String,
        /// The link on the far side of middleboxes.
        uplink: Option<String>,
        /// The compiled XDP program that chooses which frames an AF_XDP port gets.
        xdp_filter: Vec<u8>,
    },
}

impl Mode {
    pub(crate) fn is_sockets(&self) -> bool {
        matches!(self, Self::Sockets(_))
    }

    pub(crate) fn interface(&self) -> Option<&str> {
        match self {
            Self::Sockets(_) => None,
            Self::Packets { interface, .. } => Some(interface),
        }
    }

    pub(crate) fn uplink(&self) -> Option<&str> {
        match self {
            Self::Sockets(_) => None,
            Self::Packets { uplink, .. } => uplink.as_deref(),
        }
    }

    /// The addresses at which the chain listens in this mode.
    pub(crate) fn addresses<'a>(&'a self, manifest: &'a Manifest) -> &'a [IpAddr] {
        self.addresses_among(&manifest.addresses)
    }

    /// The same for a chain whose own `address` has these.
    pub(crate) fn addresses_among<'a>(&'a self, own: &'a [IpAddr]) -> &'a [IpAddr] {
        match self {
            Self::Sockets(addresses) => addresses,
            Self::Packets { .. } => own,
        }
    }
}
