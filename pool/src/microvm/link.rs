//! The link between the host and one microVM: UDP datagrams, as raw Ethernet frames on the guest's
//! tap. `machine` decides what to send.
//!
//! Nothing that arrives is ever forwarded. A frame is a datagram of the link, or an ARP request for
//! the host's address, or is ignored.

use mma::abi::{self, LINK_GUEST, LINK_HOST, LINK_SIZE};
use nix::sys::uio::writev;
use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub(crate) const MAX_BODY: usize = abi::LINK_SLOTS * abi::SLOT;
pub(crate) const MAX_FRAME: usize = 1514;

const ETHERNET_HEADER: usize = 14;
const IP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
const HEADERS: usize = ETHERNET_HEADER + IP_HEADER + UDP_HEADER;

const ETHERTYPE_IPV4: [u8; 2] = [0x08, 0x00];
const ETHERTYPE_ARP: [u8; 2] = [0x08, 0x06];
/// The first byte of an IPv4 header that has no options.
const IPV4_NO_OPTIONS: u8 = 0x45;
const DONT_FRAGMENT: u16 = 0x4000;
const TTL: u8 = 64;
const PROTOCOL_UDP: u8 = 17;
/// An ARP packet's start: the types of address (Ethernet and IPv4), and their lengths.
const ARP_ETHERNET_IPV4: [u8; 6] = [0, 1, 0x08, 0x00, 6, 4];

/// Where fields lie in a frame.
mod field {
    use std::ops::Range;

    pub const ETHERTYPE: Range<usize> = 12..14;
    pub const IP_VERSION_AND_LENGTH: usize = 14;
    pub const IP_PROTOCOL: usize = 23;
    pub const IP_DESTINATION: Range<usize> = 30..34;
    pub const UDP_DESTINATION_PORT: Range<usize> = 36..38;
    pub const ARP_OPERATION_LOW_BYTE: usize = 21;
    pub const ARP_TARGET_IP: Range<usize> = 38..42;
}

/// An ARP operation.
#[derive(Clone, Copy)]
pub(crate) enum Arp {
    Request = 1,
    Reply = 2,
}

pub(crate) struct Link {
    /// A non-blocking packet socket, bound to the tap.
    socket: OwnedFd,
}

pub(crate) enum Received<'a> {
    /// No frame is waiting.
    Nothing,
    /// A frame that is not a datagram of the link.
    Other,
    Datagram(abi::Link, &'a [u8]),
}

fn ip(address: usize) -> [u8; 4] {
    (address as u32).to_be_bytes()
}

/// The MAC address of the end of the link that has this IP address.
pub(crate) fn mac(address: usize) -> [u8; 6] {
    let [a, b, c, d] = ip(address);
    [2, 0, a, b, c, d]
}

/// The IPv4 header of a datagram from the host to the guest, as words in network byte order.
fn ip_header(udp_len: u16) -> [u16; IP_HEADER / 2] {
    const CHECKSUM: usize = 5;
    let mut words = [
        u16::from_be_bytes([IPV4_NO_OPTIONS, 0]),
        IP_HEADER as u16 + udp_len,
        0, // identification
        DONT_FRAGMENT,
        u16::from_be_bytes([TTL, PROTOCOL_UDP]),
        0, // checksum
        (LINK_HOST >> 16) as u16,
        LINK_HOST as u16,
        (LINK_GUEST >> 16) as u16,
        LINK_GUEST as u16,
    ];
    // Reducing modulo 0xffff folds the carries of a one's complement sum.
    let sum: u32 = words.iter().map(|&word| u32::from(word)).sum();
    words[CHECKSUM] = !((sum % 0xffff) as u16);
    words.map(u16::to_be)
}

impl Link {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self { socket }
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Sends the guest one datagram.
    pub(crate) fn send(&self, header: &abi::Link, body: &[u8]) -> nix::Result<()> {
        let udp_len = (UDP_HEADER + LINK_SIZE + body.len()) as u16;
        let ip = ip_header(udp_len);
        // The ports, the length, and no checksum.
        let udp = [abi::LINK_PORT as u16, abi::LINK_PORT as u16, udp_len, 0].map(u16::to_be);
        let parts: [&[u8]; _] = [
            &mac(LINK_GUEST),
            &mac(LINK_HOST),
            &ETHERTYPE_IPV4,
            bytemuck::bytes_of(&ip),
            bytemuck::bytes_of(&udp),
            bytemuck::bytes_of(header),
            body,
        ];
        writev(&self.socket, &parts.map(IoSlice::new)).map(drop)
    }

    /// Tells the guest the host's MAC address. Unikraft's network stack learns it from a request as
    /// well as from a reply.
    pub(crate) fn send_arp(&self, operation: Arp) {
        let guest_mac = mac(LINK_GUEST);
        let host_mac = mac(LINK_HOST);
        let parts: [&[u8]; _] = [
            &guest_mac,
            &host_mac,
            &ETHERTYPE_ARP,
            &ARP_ETHERNET_IPV4,
            &(operation as u16).to_be_bytes(),
            &host_mac,
            &ip(LINK_HOST),
            &guest_mac,
            &ip(LINK_GUEST),
        ];
        let _ = writev(&self.socket, &parts.map(IoSlice::new));
    }

    /// Reads one frame without blocking, and answers it if it is an ARP request for the host.
    pub(crate) fn receive<'a>(&self, buffer: &'a mut [u8; MAX_FRAME]) -> Received<'a> {
        let Ok(len) = nix::unistd::read(&self.socket, buffer) else { return Received::Nothing };
        let Some((headers, payload)) = buffer[..len].split_first_chunk::<HEADERS>() else {
            return Received::Other;
        };
        let asks_for_host = headers[field::ETHERTYPE] == ETHERTYPE_ARP
            && headers[field::ARP_OPERATION_LOW_BYTE] == Arp::Request as u8
            && headers[field::ARP_TARGET_IP] == ip(LINK_HOST);
        if asks_for_host {
            self.send_arp(Arp::Reply);
        }
        let is_ours = headers[field::ETHERTYPE] == ETHERTYPE_IPV4
            && headers[field::IP_VERSION_AND_LENGTH] == IPV4_NO_OPTIONS
            && headers[field::IP_PROTOCOL] == PROTOCOL_UDP
            && headers[field::IP_DESTINATION] == ip(LINK_HOST)
            && headers[field::UDP_DESTINATION_PORT] == (abi::LINK_PORT as u16).to_be_bytes();
        match payload.split_first_chunk::<LINK_SIZE>() {
            Some((header, body)) if is_ours => {
                Received::Datagram(bytemuck::pod_read_unaligned(header), body)
            }
            _ => Received::Other,
        }
    }
}
