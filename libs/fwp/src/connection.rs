//! Connections: their addresses, sending, flow control, and closing.

use crate::error::check;
use crate::sys::{self, Pairs};
use crate::{ConnectionError, Direction, dispatch, http};
use std::ffi::CString;
use std::net::{IpAddr, SocketAddr};

/// One flow of the client, or a stream to a backend. For TCP and UDP, a flow is a pair of addresses
/// and ports.
///
/// This is only a handle. To keep state for each connection, use it as the key of a map, and remove
/// the entry in [`on_close`](crate::Stage::on_close), after which the handle may be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Connection(pub(crate) u32);

/// The two ends of a client's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// The client's address.
    pub address: SocketAddr,
    /// The client's destination. In a middlebox, that is the remote end.
    pub local_address: SocketAddr,
    /// The IP protocol number.
    pub protocol: u8,
    /// The link's MTU, if the host runs with `--interface`.
    pub mtu: Option<u16>,
}

impl Connection {
    /// Opens a stream to one of the chain's `backends`, for this stage alone. The stage may send on
    /// it at once, with [`Direction::Forward`].
    ///
    /// The backend's answers go to [`on_reply`](crate::Stage::on_reply), and a failure to connect
    /// is an [`on_close`](crate::Stage::on_close). The error is [`ConnectionError::Full`] if no
    /// more connections fit. Calling this from [`init`](crate::Stage::init) is a crash.
    pub fn to_backend(name: &str) -> Result<Self, ConnectionError> {
        let name = CString::new(name).map_err(|_| ConnectionError::ZeroByte)?;
        // SAFETY: `name` is a C string.
        match unsafe { sys::fwp_connect(name.as_ptr()) } {
            0 => Err(ConnectionError::Full),
            number => Ok(Self(number)),
        }
    }

    /// Like [`to_backend`](Self::to_backend), to a `chain://` backend's instance for a key.
    /// `to_backend` passes on this instance's own [`key`](crate::key).
    ///
    /// A key is 1 to 256 bytes, without control characters. Any other is a failure to connect,
    /// whose cause the host logs. A backend that is not `per-key` ignores the key.
    pub fn connect_key(backend: &str, key: &str) -> Result<Self, ConnectionError> {
        let c_string = |text| CString::new(text).map_err(|_| ConnectionError::ZeroByte);
        let (backend, key) = (c_string(backend)?, c_string(key)?);
        // SAFETY: both are C strings.
        match unsafe { sys::fwp_connect_key(backend.as_ptr(), key.as_ptr()) } {
            0 => Err(ConnectionError::Full),
            number => Ok(Self(number)),
        }
    }

    /// The connection's addresses, or `None` if it is a backend's or is not open.
    pub fn peer(self) -> Option<Peer> {
        // SAFETY: the pointer is null, or valid until the connection has closed.
        let peer = unsafe { sys::fwp_peer(self.0).as_ref() }?;
        let socket_address = |bytes: [u8; 16], port| match peer.ip_version {
            4 => Some(SocketAddr::from(([bytes[0], bytes[1], bytes[2], bytes[3]], port))),
            6 => Some(SocketAddr::new(IpAddr::from(bytes), port)),
            _ => None,
        };
        Some(Peer {
            address: socket_address(peer.address, peer.port)?,
            local_address: socket_address(peer.local_address, peer.local_port)?,
            protocol: peer.protocol,
            mtu: (peer.mtu != 0).then_some(peer.mtu),
        })
    }

    /// A fact that an earlier stage added, such as the `tls` stage's `"server_name"`.
    pub fn fact(self, name: &str) -> Option<String> {
        let name = CString::new(name).ok()?;
        // SAFETY: `name` is a C string, and the result is copied before the facts can change.
        let fact = unsafe { sys::bytes_of(sys::fwp_fact(self.0, name.as_ptr())) }?;
        Some(String::from_utf8_lossy(fact).into_owned())
    }

    /// Sends a copy of `data`, as one message of at most [`MAX_LEN`](crate::MAX_LEN) bytes.
    ///
    /// On a stream, what the next stage cannot take yet waits on the heap, and this stage gets no
    /// more input from the side that it was handling until then. The error
    /// [`Full`](ConnectionError::Full) comes only when 192 KiB are waiting.
    pub fn send(self, direction: Direction, data: impl AsRef<[u8]>) -> Result<(), ConnectionError> {
        let data = data.as_ref();
        // SAFETY: the pointer and the length are a slice's, which is only read.
        check(unsafe { sys::fwp_send(self.0, direction, data.as_ptr(), data.len()) })
    }

    /// Whether data that this stage sent on a stream is waiting. If so,
    /// [`on_drain`](crate::Stage::on_drain) follows.
    pub fn is_blocked(self, direction: Direction) -> bool {
        sys::fwp_is_blocked(self.0, direction)
    }

    /// Stops taking the messages of a stream that travel in that direction.
    pub fn pause(self, direction: Direction) -> Result<(), ConnectionError> {
        dispatch::cancel_resume(self, direction);
        check(sys::fwp_pause(self.0, direction))
    }

    /// Undoes [`pause`](Self::pause) or [`Message::keep`](crate::Message::keep).
    pub fn resume(self, direction: Direction) -> Result<(), ConnectionError> {
        check(sys::fwp_resume(self.0, direction))
    }

    /// Half-closes a stream: this stage sends no more in that direction.
    pub fn end(self, direction: Direction) -> Result<(), ConnectionError> {
        check(sys::fwp_end(self.0, direction))
    }

    /// Ends the connection after what was already sent, and takes no more from it.
    /// [`on_close`](crate::Stage::on_close) follows; for a stream, once the other end has closed.
    pub fn close(self) -> Result<(), ConnectionError> {
        if http::close_after_body(self) { Ok(()) } else { check(sys::fwp_close(self.0)) }
    }

    /// Resets a stream now, and drops what has not left. Any other connection is closed.
    pub fn abort(self) -> Result<(), ConnectionError> {
        check(sys::fwp_abort(self.0))
    }

    /// Hides the connection from the later stages, until [`open`](Self::open) or this stage's first
    /// send to them. Panics outside the connection's [`on_open`](crate::Stage::on_open).
    #[track_caller]
    pub fn hold_open(self) {
        dispatch::hold_open(self);
    }

    /// Shows a held connection to the later stages, which can read these named facts with
    /// [`fact`](Self::fact). Only a stream has facts, of up to 600 bytes in all.
    pub fn open(self, facts: &[(&str, &str)]) -> Result<(), ConnectionError> {
        let facts = Pairs::new(facts)?;
        // SAFETY: `facts` is a list of pairs.
        check(unsafe { sys::fwp_open(self.0, facts.as_ptr()) })
    }

    /// Adds to what `edgectl flows` shows. Each call costs as much as a send, so count in bulk.
    pub fn count(
        self,
        direction: Direction,
        messages: u64,
        bytes: u64,
    ) -> Result<(), ConnectionError> {
        check(sys::fwp_count(self.0, direction, messages, bytes))
    }
}
