//! The addresses of a stream to a backend, for a capture.

use super::Streams;
use crate::FlowKey;
use crate::wire::TCP;
use socket2::SockAddr;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

const FIRST_CALL_PORT: u16 = 20_000;

impl Streams {
    /// The stream's two ends as a flow, with this host as the client. While the connection is being
    /// made, the other end is the address that is being tried. A call to another chain has no
    /// addresses, so it is shown as a connection on loopback, from a port that tells it from others.
    pub fn outgoing_flow(&self, id: u32) -> Option<FlowKey> {
        let Some(socket) = self.all[id as usize].transport.socket() else {
            let loopback = FlowKey::octets(Ipv4Addr::LOCALHOST.into());
            return Some(FlowKey {
                client: loopback,
                service: loopback,
                client_port: FIRST_CALL_PORT.wrapping_add(id as u16),
                service_port: 80,
                vlans: [0; 2],
                protocol: TCP.into(),
            });
        };
        let local = socket.local_addr().ok()?;
        // Unlike `getpeername`, this option works before the handshake has ended. It refuses a
        // buffer that is longer than the address.
        // SAFETY: the kernel writes `len` bytes, and the storage has room for any address.
        let ((), remote) = unsafe {
            SockAddr::try_init(|storage, len| {
                *len = local.len();
                let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERNAME);
                match libc::getsockopt(socket.as_raw_fd(), level, name, storage.cast(), len) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                }
            })
        }
        .ok()?;
        let (local, remote) = (local.as_socket()?, remote.as_socket()?);
        let key = FlowKey {
            client: FlowKey::octets(local.ip()),
            service: FlowKey::octets(remote.ip()),
            client_port: local.port(),
            service_port: remote.port(),
            vlans: [0; 2],
            protocol: TCP.into(),
        };
        // After a failure, an IPv6 socket with a mapped peer may have lost its own address.
        (key.client_address().is_ipv4() == key.service_address().is_ipv4()).then_some(key)
    }
}
