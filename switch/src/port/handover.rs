//! How a link's ports pass to another daemon, in a reload.
//!
//! The successor gets the same sockets and maps the same rings, so the frames that wait in them stay
//! there. It makes its ports with `inherit` while the old daemon still serves, and reads nothing
//! until it has the old ports' `Positions`.

use super::interface::Interface;
use super::{Opened, Options, af_packet, link_name, netmap, xdp};
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use std::io;

/// All that another process needs to use a link's open ports.
pub struct Handover {
    pub layout: Layout,
    /// Duplicates of the ports' files.
    pub files: Descriptors,
}

/// Says what each of a `Handover`'s files is. It names them by their indices.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layout(pub(super) Kind);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    Packet(af_packet::Layout),
    Xdp(xdp::Layout),
    Netmap(netmap::Layout),
}

/// Makes ports of those that another daemon opened with the same `name`, for as many workers. This
/// changes nothing that the other daemon relies on.
pub fn inherit(name: &str, options: &Options, handover: Handover) -> io::Result<Opened> {
    let Handover { layout: Layout(kind), mut files } = handover;
    let files = &mut files;
    let name = link_name(name);
    match kind {
        Kind::Packet(layout) => af_packet::inherit(&Interface::find(name)?, options, layout, files),
        Kind::Xdp(layout) => xdp::inherit(&Interface::find(name)?, options, layout, files),
        Kind::Netmap(layout) => netmap::inherit(name, options, layout, files),
    }
}

/// How far one worker has got in its ports' rings, where the rings themselves do not show that. Each
/// port takes its numbers in the order in which it put them.
#[derive(Serialize, Deserialize)]
pub struct Positions {
    numbers: Vec<u32>,
    #[serde(skip)]
    taken: usize,
}

impl Positions {
    /// Has room for two links' ports, so that a worker need not allocate.
    pub fn reserved() -> Self {
        Self { numbers: Vec::with_capacity(2 * xdp::MAX_POSITIONS), taken: 0 }
    }

    pub(super) fn put(&mut self, number: u32) {
        self.numbers.push(number);
    }

    pub(super) fn take(&mut self) -> Option<u32> {
        self.taken += 1;
        self.numbers.get(self.taken - 1).copied()
    }

    pub(crate) fn are_all_taken(&self) -> bool {
        self.taken == self.numbers.len()
    }
}
