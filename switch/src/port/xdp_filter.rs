//! The XDP program that chooses which frames go to the AF_XDP port's sockets. Its source is
//! `libs/lookup/xdp.c`, and this file fills in its maps.

use super::Options;
use super::interface::Interface;
use crate::plugin::{Program, kernel};
use crate::wire::ethernet::MAX_HEADER_LEN;
use crate::{Claim, FlowKey};
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};

/// The filter counts a frame's length in units of this many bytes.
const FRAME_LEN_UNIT: usize = 16;

/// The filter, attached to an interface.
pub struct Filter {
    program: kernel::Loaded,
    /// The program stays attached only while this is open, so it never outlives the host.
    pub(super) attachment: OwnedFd,
}

/// Loads the filter, and tells it of the interface and of each queue's socket, in order of queue.
pub(super) fn load(
    interface: &Interface,
    options: &Options,
    sockets: impl Iterator<Item = RawFd>,
) -> io::Result<kernel::Loaded> {
    let program =
        kernel::Loaded::new(&Program::read(options.xdp_filter).map_err(io::Error::other)?)?;
    let mac = interface.link.mac.unwrap_or_default();
    let has_uplink = u8::from(options.promiscuous);
    let longest_frame = (interface.link.mtu + MAX_HEADER_LEN).div_ceil(FRAME_LEN_UNIT) as u8;
    // The value is a `struct port`, and the only entry of its array.
    program.set("port", &0u32.to_ne_bytes(), &[&mac[..], &[has_uplink, longest_frame]].concat())?;
    for (queue, socket) in (0u32..).zip(sockets) {
        program.set("sockets", &queue.to_ne_bytes(), &socket.to_ne_bytes())?;
    }
    Ok(program)
}

impl Filter {
    pub(super) fn attach(program: kernel::Loaded, interface: &Interface) -> io::Result<Self> {
        Ok(Self { attachment: program.attach(interface.index)?, program })
    }

    /// Makes a filter that is to replace the one that another daemon has attached.
    pub(super) fn beside(program: kernel::Loaded, attachment: OwnedFd) -> Self {
        Self { program, attachment }
    }

    /// Replaces the other daemon's filter with this one, between two frames.
    pub fn take_over(&self) -> io::Result<()> {
        self.program.replace(self.attachment.as_fd())
    }

    /// Makes the filter redirect the traffic for `claim`, an address, protocol and port that a
    /// chain listens on, to the AF_XDP sockets. If `is_claimed` is false, the filter leaves that
    /// traffic to the kernel's network stack again.
    pub fn set(&self, claim: &Claim, is_claimed: bool) -> io::Result<()> {
        // The filter matches on TCP and UDP ports, so ICMP, whose claims have port 0, is always
        // left to the packet socket.
        if claim.port == 0 {
            return Ok(());
        }
        // The key is a `struct claim`, whose last byte is padding.
        let address = FlowKey::octets(claim.address);
        let key = [&address[..], &claim.port.to_be_bytes(), &[claim.protocol, 0]].concat();
        if is_claimed {
            self.program.set("claims", &key, &[1])
        } else {
            self.program.remove("claims", &key)
        }
    }
}
