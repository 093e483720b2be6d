//! A single-producer, single-consumer ring of arrivals with their payloads. An *arrival* describes
//! a received packet, datagram or connection. The ring serves as a backlog, where arrivals wait for
//! sandboxes, and as the way from one worker to another.
//!
//! The `kind` in a message's header says whether it has a connection. A socket travels as the number
//! of its file descriptor, in the header's `conn`, and the end of a pipe in its raw form, after the
//! arrival. Only this module makes a connection of those again, and only once, so none can be closed
//! twice.

use super::context::KeyedCall;
use mma::abi::{self, Header};
use mma::pipe::End;
use mma::{Consumer, Full, Producer};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use switch::{Arrival, Connection, Incoming, Payload};

// The kinds of message that have a connection.
const SOCKET: u8 = 1;
const CALL: u8 = 2;
/// The bytes before the data, in a message that has a connection.
const CONNECTION_SIZE: usize = size_of::<Arrival>() + size_of::<RawEnd>();

type RawEnd = [usize; 2];

// The longest IPv6 packet, with its 40-byte header, must fit in one message.
const _: () = assert!(size_of::<Arrival>() + 40 + u16::MAX as usize <= abi::MAX_LEN);

pub(crate) struct Sender(Producer);
pub(crate) struct Receiver(Consumer);

/// Makes a ring with this many slots of 64 bytes. An arrival takes as many slots as it needs.
pub(crate) fn channel(slots: usize) -> io::Result<(Sender, Receiver)> {
    let (producer, consumer) = mma::channel(slots)?;
    Ok((Sender(producer), Receiver(consumer)))
}

/// Starts an empty queue again at its first slot, so that light use keeps to one page.
pub(crate) fn rewind(sender: &mut Sender, receiver: &mut Receiver) {
    receiver.0.rewind();
    sender.0.rewind();
}

impl Sender {
    /// Queues an arrival, which the receiver sees after `publish`. The payload's connection moves
    /// into the queue, unless the queue is full.
    pub(crate) fn push(&mut self, arrival: &Arrival, payload: &mut Payload) -> Result<(), Full> {
        let arrival = bytemuck::bytes_of(arrival);
        let (kind, conn, raw_end) = match &payload.connection {
            None => return self.0.push(Header::default(), &[arrival, payload.data]),
            Some(Incoming::Socket(socket)) => {
                (SOCKET, socket.as_raw_fd() as u32, RawEnd::default())
            }
            Some(Incoming::Call(end)) => (CALL, 0, end.as_raw()),
        };
        let header = Header { kind, conn, ..Header::default() };
        self.0.push(header, &[arrival, bytemuck::bytes_of(&raw_end), payload.data])?;
        std::mem::forget(payload.connection.take());
        Ok(())
    }

    pub(crate) fn publish(&mut self) {
        self.0.publish();
    }

    /// Learns how much room the receiver has released.
    pub(crate) fn sync(&mut self) {
        let _ = self.0.sync();
    }

    pub(crate) fn used_slots(&self) -> usize {
        self.0.used()
    }
}

impl Receiver {
    /// Learns what was published, and returns whether anything is waiting.
    pub(crate) fn sync(&mut self) -> bool {
        self.0.sync().is_ok() && !self.0.is_empty()
    }

    pub(crate) fn peek(&mut self) -> Option<Arrival> {
        let mut bytes = [0; size_of::<Arrival>()];
        self.0.peek().ok()??.read(&mut bytes);
        Some(bytemuck::pod_read_unaligned(&bytes))
    }

    /// The data of the oldest arrival, if that is a call to a `per-key` chain.
    pub(crate) fn peek_keyed_call(&mut self) -> Option<KeyedCall> {
        let message = self.0.peek().ok()?.filter(|message| message.header.kind == CALL)?;
        let mut bytes = [0; CONNECTION_SIZE + size_of::<KeyedCall>()];
        bytemuck::try_pod_read_unaligned(&message.read(&mut bytes)[CONNECTION_SIZE..]).ok()
    }

    /// Takes the oldest arrival, with its data copied into `scratch`, which must hold the longest
    /// message.
    pub(crate) fn pop<'a>(&mut self, scratch: &'a mut [u8]) -> Option<(Arrival, Payload<'a>)> {
        let message = self.0.peek().ok()??;
        let (header, bytes) = (message.header, message.read(scratch));
        self.0.pop();
        let (arrival, data) = bytes.split_at(size_of::<Arrival>());
        let arrival = bytemuck::pod_read_unaligned(arrival);
        if header.kind != SOCKET && header.kind != CALL {
            return Some((arrival, Payload { data, connection: None }));
        }
        let (raw_end, data) = data.split_at(size_of::<RawEnd>());
        // SAFETY: `push` gave this connection up, and its message has just left the queue.
        let connection = unsafe {
            if header.kind == CALL {
                Incoming::Call(End::from_raw(bytemuck::pod_read_unaligned(raw_end)))
            } else {
                Incoming::Socket(Connection::new(OwnedFd::from_raw_fd(header.conn as RawFd).into()))
            }
        };
        Some((arrival, Payload { data, connection: Some(connection) }))
    }

    /// Gives the room of all that was popped back to the sender.
    pub(crate) fn release(&mut self) {
        self.0.release();
    }
}

impl Drop for Receiver {
    /// Closes the connections that are left.
    fn drop(&mut self) {
        self.sync();
        while self.pop(&mut [0; CONNECTION_SIZE]).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use switch::{FlowKey, Route};

    fn is_open(mut peer: &UnixStream) -> bool {
        peer.set_nonblocking(true).unwrap();
        peer.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    #[test]
    fn a_connection_has_one_owner_at_a_time() {
        let (mut sender, mut receiver) = channel(128).unwrap();
        let arrival = Arrival::new(0, FlowKey::default(), Route::default(), Arrival::ACCEPTED);
        let mut peers = Vec::new();
        loop {
            let (own, peer) = UnixStream::pair().unwrap();
            let connection = Some(Incoming::Socket(Connection::new(OwnedFd::from(own).into())));
            let mut payload = Payload { data: &[], connection };
            let is_queued = sender.push(&arrival, &mut payload).is_ok();
            drop(payload);
            assert_eq!(is_open(&peer), is_queued);
            if !is_queued {
                break;
            }
            peers.push(peer);
        }
        sender.publish();
        assert!(receiver.sync() && receiver.peek().is_some() && receiver.peek().is_some());
        let mut scratch = [0; 256];
        let first = receiver.pop(&mut scratch);
        assert!(peers.len() > 2 && peers.iter().all(is_open));
        drop(first);
        assert!(!is_open(&peers[0]) && peers[1..].iter().all(is_open));
        drop(receiver);
        assert!(!peers.iter().any(is_open));
    }
}
