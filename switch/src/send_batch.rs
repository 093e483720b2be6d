//! Messages on their way to one `sendmmsg` call.

use crate::Dropped;
use libc::{iovec, mmsghdr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::{io, mem};

const MESSAGES: usize = 64;
const BYTES: usize = 256 << 10;

/// Each message is its control data, its address and its bytes, one after the other.
pub(crate) struct SendBatch {
    bytes: Vec<u8>,
    lengths: Vec<[usize; 3]>,
    socket: RawFd,
    /// Since the last `flush`.
    too_large: usize,
    failed: usize,
}

impl Default for SendBatch {
    fn default() -> Self {
        Self {
            bytes: Vec::with_capacity(BYTES),
            lengths: Vec::with_capacity(MESSAGES),
            socket: -1,
            too_large: 0,
            failed: 0,
        }
    }
}

impl SendBatch {
    /// The socket must stay open until the next `flush`.
    pub(crate) fn add(
        &mut self,
        socket: BorrowedFd,
        control: &[u8],
        address: &[u8],
        parts: &[&[u8]],
    ) {
        let lengths = [control.len(), address.len(), parts.iter().map(|part| part.len()).sum()];
        let is_full = self.lengths.len() == MESSAGES
            || self.bytes.len() + lengths.iter().sum::<usize>() > BYTES;
        if is_full || socket.as_raw_fd() != self.socket {
            self.send();
        }
        self.socket = socket.as_raw_fd();
        self.lengths.push(lengths);
        [control, address].iter().chain(parts).for_each(|part| self.bytes.extend_from_slice(part));
    }

    fn send(&mut self) {
        if self.lengths.is_empty() {
            return;
        }
        // SAFETY: zero is valid for these C structures.
        let (mut headers, mut vectors): ([mmsghdr; MESSAGES], [iovec; MESSAGES]) =
            unsafe { mem::zeroed() };
        let mut at = self.bytes.as_mut_ptr();
        let mut next = |len: usize| {
            let start = if len == 0 { std::ptr::null_mut() } else { at.cast() };
            at = at.wrapping_add(len);
            start
        };
        for ((header, vector), &[control, address, len]) in
            headers.iter_mut().zip(&mut vectors).zip(&self.lengths)
        {
            let header = &mut header.msg_hdr;
            (header.msg_control, header.msg_controllen) = (next(control), control as _);
            (header.msg_name, header.msg_namelen) = (next(address), address as _);
            *vector = iovec { iov_base: next(len), iov_len: len };
            (header.msg_iov, header.msg_iovlen) = (vector, 1);
        }
        let mut left = &mut headers[..self.lengths.len()];
        while !left.is_empty() {
            // SAFETY: every pointer in the headers leads to bytes of the stated length.
            let sent =
                unsafe { libc::sendmmsg(self.socket, left.as_mut_ptr(), left.len() as u32, 0) };
            if sent < 1 {
                let too_large = io::Error::last_os_error().raw_os_error() == Some(libc::EMSGSIZE);
                *(if too_large { &mut self.too_large } else { &mut self.failed }) += 1;
            }
            left = &mut left[sent.max(1) as usize..];
        }
        self.bytes.clear();
        self.lengths.clear();
    }

    pub(crate) fn flush(&mut self, failed: &mut dyn FnMut(Dropped)) {
        self.send();
        (0..mem::take(&mut self.too_large)).for_each(|_| failed(Dropped::TooLarge));
        (0..mem::take(&mut self.failed)).for_each(|_| failed(Dropped::SendFailed));
    }
}
