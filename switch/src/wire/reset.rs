//! Builds the TCP reset with which the packet gateway refuses or aborts a connection.

use super::ip::Ip;
use super::tcp::{self, ACK, RST};
use super::{TCP, put16};
use crate::Reset;

/// Builds the reset's packet on the stack, and passes it to `send`.
pub(crate) fn with_packet<T>(reset: &Reset, send: impl FnOnce(&Ip) -> T) -> T {
    let key = &reset.key;
    let mut header = tcp::Header {
        source_port: key.service_port,
        destination_port: key.client_port,
        sequence: 0,
        acknowledged: 0,
        flags: RST,
        window: 0,
    };
    if reset.answers_syn {
        header.flags |= ACK;
        header.acknowledged = reset.number;
    } else {
        header.sequence = reset.number;
    }
    let mut segment = header.to_bytes(0);
    let ip = Ip::new(key.service_address(), key.client_address(), TCP, &[]);
    let checksum = Ip { payload: &segment, ..ip }.payload_checksum();
    put16(&mut segment, tcp::CHECKSUM_AT, checksum);
    send(&Ip { payload: &segment, ..ip })
}
