//! One non-blocking TLS connection to or from another host.

use crate::keys::HostNumber;
use socket2::{Domain, SockRef, Socket, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

/// `TCP_NOTSENT_LOWAT`. It bounds what the kernel queues ahead of a short request.
const MAX_UNSENT: u32 = 128 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The far end has yet to say and prove who it is.
    Accepted,
    /// The host has yet to answer this one's greeting.
    Dialled(HostNumber),
    /// The connection carries the link to this host.
    Linked(HostNumber),
}

pub struct Connection {
    pub socket: TcpStream,
    pub tls: rustls::Connection,
    pub address: SocketAddr,
    pub stage: Stage,
    /// What has been decrypted, and is not a whole frame yet.
    pub input: Vec<u8>,
    /// When the connection began, or once it is linked, when it last brought anything.
    pub heard_ns: u64,
    /// Epoll is to report room to write.
    pub awaits_room: bool,
}

fn is_temporary(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Starts to connect. The outcome shows in the socket's first read or write.
pub fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket.into()),
    }
}

impl Connection {
    pub fn new(
        socket: TcpStream,
        tls: rustls::Connection,
        address: SocketAddr,
        stage: Stage,
        now_ns: u64,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_notsent_lowat(MAX_UNSENT)?;
        let input = Vec::new();
        Ok(Self { socket, tls, address, stage, input, heard_ns: now_ns, awaits_room: false })
    }

    pub fn is_tls_server(&self) -> bool {
        matches!(self.tls, rustls::Connection::Server(_))
    }

    /// Reads from the socket once, and adds to `input`. A fault of TLS has the kind `InvalidData`.
    pub fn read(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        let mut received = match self.socket.read(scratch) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(len) => &scratch[..len],
            Err(error) if is_temporary(&error) => return Ok(()),
            Err(error) => return Err(error),
        };
        while !received.is_empty() {
            if self.tls.read_tls(&mut received)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into()); // after a `close_notify`
            }
            let state = self.tls.process_new_packets().map_err(|error| {
                let _ = self.tls.write_tls(&mut self.socket); // the alert that says why
                io::Error::new(ErrorKind::InvalidData, error)
            })?;
            let start = self.input.len();
            self.input.resize(start + state.plaintext_bytes_to_read(), 0);
            self.tls.reader().read_exact(&mut self.input[start..])?;
        }
        Ok(())
    }

    /// Sends as much of `output` as the socket takes, and removes that from it. Returns whether all has
    /// been sent.
    pub fn write(&mut self, output: &mut Vec<u8>) -> io::Result<bool> {
        let mut taken = 0;
        let is_all_sent = loop {
            if self.tls.wants_write() {
                match self.tls.write_tls(&mut self.socket) {
                    Ok(_) => {}
                    Err(error) if is_temporary(&error) => break false,
                    Err(error) => return Err(error),
                }
            } else if taken == output.len() {
                break true;
            } else {
                match self.tls.writer().write(&output[taken..])? {
                    0 => return Err(ErrorKind::WriteZero.into()),
                    len => taken += len,
                }
            }
        };
        output.drain(..taken);
        Ok(is_all_sent)
    }
}
