//! Where a host gets its traffic.

use crate::bundle::manifest::Manifest;
use std::net::IpAddr;

pub enum Mode {
    Sockets(IpAddr),
    Packets { interface: String, uplink: Option<String>, xdp_filter: Vec<u8> },
}

impl Mode {
    pub(crate) fn addresses<'a>(&'a self, manifest: &'a Manifest) -> &'a [IpAddr] {
        match self {
            Self::Sockets(address) => std::slice::from_ref(address),
            Self::Packets { .. } => &manifest.addresses,
        }
    }
}
