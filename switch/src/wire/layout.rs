//! The sizes, field offsets and type numbers of IP, UDP and ICMP headers. TCP's are in `tcp`.
//!
//! A name that ends in `_AT` is a field's offset in bytes from the start of its header.

/// RFC 791.
pub(crate) mod ipv4 {
    /// Without options.
    pub const HEADER_LEN: usize = 20;
    /// The first byte of a header without options: version 4, and a length of five words.
    pub const PLAIN_START: u8 = 0x45;

    pub const TYPE_OF_SERVICE_AT: usize = 1;
    pub const TOTAL_LEN_AT: usize = 2;
    pub const ID_AT: usize = 4;
    pub const FRAGMENT_AT: usize = 6;
    pub const TTL_AT: usize = 8;
    pub const PROTOCOL_AT: usize = 9;
    pub const CHECKSUM_AT: usize = 10;
    pub const SOURCE_AT: usize = 12;
    pub const DESTINATION_AT: usize = 16;

    /// Parts of the field at `FRAGMENT_AT`. The offset counts `FRAGMENT_UNIT`s.
    pub const MORE_FRAGMENTS: u16 = 0x2000;
    pub const OFFSET_MASK: u16 = 0x1fff;

    /// The length in bytes that a header claims for itself, options included.
    pub fn header_len(header: &[u8; HEADER_LEN]) -> usize {
        usize::from(header[0] & 0xf) * 4
    }
}

/// RFC 8200.
pub(crate) mod ipv6 {
    pub const HEADER_LEN: usize = 40;
    /// The header's first word is the version, and then the traffic class and the flow label.
    pub const VERSION: u32 = 6 << 28;
    pub const CLASS_AND_LABEL_MASK: u32 = 0x0fff_ffff;

    pub const PAYLOAD_LEN_AT: usize = 4;
    pub const NEXT_HEADER_AT: usize = 6;
    pub const HOP_LIMIT_AT: usize = 7;
    pub const SOURCE_AT: usize = 8;
    pub const DESTINATION_AT: usize = 24;

    /// The protocol numbers of the extension headers that are skipped to reach the payload.
    const HOP_BY_HOP: u8 = 0;
    const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    const DESTINATION_OPTIONS: u8 = 60;

    /// An extension header's length is a multiple of this. Its first byte is the next protocol.
    pub const EXTENSION_UNIT: usize = 8;

    pub const FRAGMENT_HEADER_LEN: usize = 8;
    pub const FRAGMENT_OFFSET_AT: usize = 2;
    pub const FRAGMENT_ID_AT: usize = 4;
    /// Parts of the field at `FRAGMENT_OFFSET_AT`. The masked offset is in bytes.
    pub const OFFSET_MASK: u16 = 0xfff8;
    pub const MORE_FRAGMENTS: u16 = 1;

    pub fn is_extension(protocol: u8) -> bool {
        matches!(protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)
    }

    /// The length in bytes of the extension header of this protocol that starts with these bytes.
    pub fn extension_len(protocol: u8, start: &[u8; EXTENSION_UNIT]) -> usize {
        match protocol {
            FRAGMENT => FRAGMENT_HEADER_LEN,
            _ => (1 + usize::from(start[1])) * EXTENSION_UNIT,
        }
    }
}

/// In both IP versions, a fragment starts at a multiple of this many bytes.
pub(crate) const FRAGMENT_UNIT: usize = 8;

/// TCP and UDP headers both start with the two ports.
pub(crate) const SOURCE_PORT_AT: usize = 0;
pub(crate) const DESTINATION_PORT_AT: usize = 2;

/// RFC 768.
pub(crate) mod udp {
    pub const HEADER_LEN: usize = 8;
    pub const LEN_AT: usize = 4;
    pub const CHECKSUM_AT: usize = 6;
}

/// RFC 792. ICMPv6 has the same layout. The first byte is the type, and the second the code.
pub(crate) mod icmp {
    /// In an error, the start of the packet that caused it follows the header.
    pub const HEADER_LEN: usize = 8;
    pub const CHECKSUM_AT: usize = 2;
    pub const ECHO_ID_AT: usize = 4;

    pub const ECHO_REPLY: u8 = 0;
    pub const ECHO_REQUEST: u8 = 8;

    /// Destination unreachable, time exceeded, or parameter problem.
    pub fn is_error(kind: u8) -> bool {
        matches!(kind, 3 | 11 | 12)
    }
}

/// The types of ICMPv6 (RFC 4443), of multicast listener discovery (RFC 3810) and of neighbour
/// discovery (RFC 4861).
pub(crate) mod icmp6 {
    pub const ECHO_REQUEST: u8 = 128;
    pub const ECHO_REPLY: u8 = 129;
    pub const LISTENER_QUERY: u8 = 130;
    pub const LISTENER_REPORT: u8 = 131;
    pub const LISTENER_DONE: u8 = 132;
    pub const ROUTER_SOLICITATION: u8 = 133;
    pub const NEIGHBOUR_SOLICITATION: u8 = 135;
    pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
    pub const REDIRECT: u8 = 137;
    pub const LISTENER_REPORT_V2: u8 = 143;

    /// Neighbour discovery is sent with this hop limit. A router would lower it, so a packet that
    /// still has it comes from this link.
    pub const DISCOVERY_HOP_LIMIT: u8 = 255;

    /// Destination unreachable, packet too big, time exceeded, or parameter problem.
    pub fn is_error(kind: u8) -> bool {
        matches!(kind, 1..=4)
    }
}
