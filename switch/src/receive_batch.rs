//! Buffers for one `recvmmsg` call, with which the socket gateway reads datagrams.

use libc::{cmsghdr, iovec, mmsghdr, sockaddr_storage};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{array, mem, ptr};

/// The most datagrams that one call receives.
pub(crate) const DATAGRAMS_PER_CALL: usize = 32;
/// Enough for the longest IP packet, even with its link headers.
const BUFFER_SIZE: usize = 66 << 10;
/// Room for a datagram's control message, aligned as `cmsghdr` requires.
type ControlBuffer = [u64; 8];

/// Room for a batch of datagrams. Only the pages that datagrams have reached take memory.
pub(crate) struct ReceiveBatch {
    /// `BUFFER_SIZE` bytes for each datagram.
    data: Vec<u8>,
    arguments: Box<Arguments>,
}

/// The C structures that `recvmmsg` takes, one of each for each datagram.
struct Arguments {
    headers: [mmsghdr; DATAGRAMS_PER_CALL],
    vectors: [iovec; DATAGRAMS_PER_CALL],
    senders: [sockaddr_storage; DATAGRAMS_PER_CALL],
    controls: [ControlBuffer; DATAGRAMS_PER_CALL],
}

// SAFETY: the pointers in a batch lead only to memory that the batch owns.
unsafe impl Send for ReceiveBatch {}

/// One datagram of a batch.
pub(crate) struct Received<'a> {
    pub data: &'a mut [u8],
    sender: &'a sockaddr_storage,
    control: &'a [u8],
}

impl Default for ReceiveBatch {
    fn default() -> Self {
        // SAFETY: these are C structures, for which zero is valid.
        let mut arguments: Box<Arguments> = Box::new(unsafe { mem::zeroed() });
        let mut data = vec![0; DATAGRAMS_PER_CALL * BUFFER_SIZE];
        arguments.vectors = array::from_fn(|n| iovec {
            iov_base: data.as_mut_ptr().wrapping_add(n * BUFFER_SIZE).cast(),
            iov_len: BUFFER_SIZE,
        });
        Self { data, arguments }
    }
}

impl ReceiveBatch {
    /// Reads the datagrams that are waiting on a socket, without blocking. After an error it yields
    /// none.
    pub(crate) fn receive(&mut self, socket: BorrowedFd) -> impl Iterator<Item = Received<'_>> {
        let Arguments { headers, vectors, senders, controls } = &mut *self.arguments;
        for (n, header) in headers.iter_mut().enumerate() {
            let header = &mut header.msg_hdr;
            header.msg_iov = &raw mut vectors[n];
            header.msg_iovlen = 1;
            header.msg_name = (&raw mut senders[n]).cast();
            header.msg_namelen = size_of::<sockaddr_storage>() as _;
            header.msg_control = (&raw mut controls[n]).cast();
            header.msg_controllen = size_of::<ControlBuffer>() as _;
        }
        // SAFETY: every pointer in the headers leads to a buffer of the stated size.
        let count = unsafe {
            libc::recvmmsg(
                socket.as_raw_fd(),
                headers.as_mut_ptr(),
                DATAGRAMS_PER_CALL as u32,
                libc::MSG_DONTWAIT as _,
                ptr::null_mut(),
            )
        };
        let buffers = self.data.chunks_exact_mut(BUFFER_SIZE).take(count.max(0) as usize);
        buffers.enumerate().map(|(n, buffer)| Received {
            data: &mut buffer[..headers[n].msg_len as usize],
            sender: &senders[n],
            control: &bytemuck::bytes_of(&controls[n])[..headers[n].msg_hdr.msg_controllen as _],
        })
    }
}

impl Received<'_> {
    /// The address that the datagram came from.
    ///
    /// # Safety
    /// `T` must be a C socket address.
    pub(crate) unsafe fn sender<T: Copy>(&self) -> T {
        // SAFETY: the storage is large enough and aligned for any socket address.
        unsafe { ptr::from_ref(self.sender).cast::<T>().read() }
    }

    /// The value of the datagram's control message. The socket must have asked for only one kind.
    ///
    /// # Safety
    /// `T` must be a C structure of integers.
    pub(crate) unsafe fn control<T: Copy>(&self) -> Option<T> {
        let bytes = self.control.get(size_of::<cmsghdr>()..)?.get(..size_of::<T>())?;
        // SAFETY: the length was just checked.
        Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }
}
