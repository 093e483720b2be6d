//! Queues messages for one `sendmmsg` call. The socket gateway and the AF_PACKET port send this
//! way.

use crate::Dropped;
use libc::{iovec, mmsghdr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::{io, mem};

/// The queue is sent early rather than grow past either of these, so it never allocates.
const MAX_MESSAGES: usize = 64;
const MAX_BYTES: usize = 256 << 10;

/// The lengths of a queued message's three pieces, in their order in `SendBatch::bytes`.
struct Lengths {
    control: usize,
    address: usize,
    data: usize,
}

pub(crate) struct SendBatch {
    /// The queued messages, end to end.
    bytes: Vec<u8>,
    messages: Vec<Lengths>,
    /// The socket that all the queued messages are for.
    socket: RawFd,
    /// How many messages the kernel refused since the last `flush`: as too large, and otherwise.
    too_large: usize,
    failed: usize,
}

impl Default for SendBatch {
    fn default() -> Self {
        Self {
            bytes: Vec::with_capacity(MAX_BYTES),
            messages: Vec::with_capacity(MAX_MESSAGES),
            socket: -1,
            too_large: 0,
            failed: 0,
        }
    }
}

impl SendBatch {
    /// Queues a copy of one message, whose data is `parts` joined. `control` and `address` may be
    /// empty. The socket must stay open until the next `flush`.
    pub(crate) fn add(
        &mut self,
        socket: BorrowedFd,
        control: &[u8],
        address: &[u8],
        parts: &[&[u8]],
    ) {
        let data_len = parts.iter().map(|part| part.len()).sum();
        let is_full = self.messages.len() == MAX_MESSAGES
            || self.bytes.len() + control.len() + address.len() + data_len > MAX_BYTES;
        if is_full || socket.as_raw_fd() != self.socket {
            self.send();
        }
        self.socket = socket.as_raw_fd();
        self.messages.push(Lengths {
            control: control.len(),
            address: address.len(),
            data: data_len,
        });
        self.bytes.extend_from_slice(control);
        self.bytes.extend_from_slice(address);
        for part in parts {
            self.bytes.extend_from_slice(part);
        }
    }

    /// Sends and empties the queue, and counts the messages that fail.
    fn send(&mut self) {
        if self.messages.is_empty() {
            return;
        }
        // SAFETY: zero is valid for this C structure.
        let mut headers: [mmsghdr; MAX_MESSAGES] = unsafe { mem::zeroed() };
        // SAFETY: zero is valid for this C structure.
        let mut vectors: [iovec; MAX_MESSAGES] = unsafe { mem::zeroed() };
        let mut cursor = self.bytes.as_mut_ptr();
        // Steps over the next `len` bytes, and returns a pointer to them, or null if there are
        // none.
        let mut next_piece = |len: usize| {
            let start = if len == 0 { std::ptr::null_mut() } else { cursor.cast() };
            cursor = cursor.wrapping_add(len);
            start
        };
        for ((header, vector), lengths) in headers.iter_mut().zip(&mut vectors).zip(&self.messages)
        {
            let header = &mut header.msg_hdr;
            header.msg_control = next_piece(lengths.control);
            header.msg_controllen = lengths.control as _;
            header.msg_name = next_piece(lengths.address);
            header.msg_namelen = lengths.address as _;
            *vector = iovec { iov_base: next_piece(lengths.data), iov_len: lengths.data };
            header.msg_iov = vector;
            header.msg_iovlen = 1;
        }
        let mut unsent = &mut headers[..self.messages.len()];
        while !unsent.is_empty() {
            // SAFETY: every pointer in the headers leads to bytes of the stated length.
            let sent =
                unsafe { libc::sendmmsg(self.socket, unsent.as_mut_ptr(), unsent.len() as u32, 0) };
            if sent > 0 {
                unsent = &mut unsent[sent as usize..];
                continue;
            }
            // The error is about the first message alone, so the rest are tried again.
            match io::Error::last_os_error().raw_os_error() {
                Some(libc::EMSGSIZE) => self.too_large += 1,
                _ => self.failed += 1,
            }
            unsent = &mut unsent[1..];
        }
        self.bytes.clear();
        self.messages.clear();
    }

    /// Sends the queue, and calls `failed` for each message that failed since the last `flush`.
    pub(crate) fn flush(&mut self, failed: &mut dyn FnMut(Dropped)) {
        self.send();
        for _ in 0..mem::take(&mut self.too_large) {
            failed(Dropped::TooLarge);
        }
        for _ in 0..mem::take(&mut self.failed) {
            failed(Dropped::SendFailed);
        }
    }
}
