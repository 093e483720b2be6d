//! Buffers for one `recvmmsg` call.

use libc::{cmsghdr, iovec, mmsghdr, sockaddr_storage};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{array, mem, ptr};

pub(crate) const PACKETS: usize = 32;
/// The longest IP packet, with its link headers.
const BUFFER: usize = 66 << 10;
type Control = [u64; 8];

/// Room for a batch of packets. Only the pages that packets have reached take memory.
pub(crate) struct ReceiveBatch {
    data: Vec<u8>,
    parts: Box<Parts>,
}

struct Parts {
    headers: [mmsghdr; PACKETS],
    vectors: [iovec; PACKETS],
    names: [sockaddr_storage; PACKETS],
    controls: [Control; PACKETS],
}

// SAFETY: the pointers in it lead only to memory that it owns.
unsafe impl Send for ReceiveBatch {}

pub(crate) struct Received<'a> {
    pub data: &'a mut [u8],
    name: &'a sockaddr_storage,
    control: &'a [u8],
}

impl Default for ReceiveBatch {
    fn default() -> Self {
        // SAFETY: these are C structures, for which zero is valid.
        let mut parts: Box<Parts> = Box::new(unsafe { mem::zeroed() });
        let mut data = vec![0; PACKETS * BUFFER];
        parts.vectors = array::from_fn(|n| iovec {
            iov_base: data.as_mut_ptr().wrapping_add(n * BUFFER).cast(),
            iov_len: BUFFER,
        });
        Self { data, parts }
    }
}

impl ReceiveBatch {
    /// Takes what is waiting on a socket. An error is as good as nothing waiting.
    pub(crate) fn receive(&mut self, socket: BorrowedFd) -> impl Iterator<Item = Received<'_>> {
        let Parts { headers, vectors, names, controls } = &mut *self.parts;
        for (n, header) in headers.iter_mut().enumerate() {
            let header = &mut header.msg_hdr;
            (header.msg_iov, header.msg_iovlen) = (&raw mut vectors[n], 1);
            (header.msg_name, header.msg_namelen) =
                ((&raw mut names[n]).cast(), size_of::<sockaddr_storage>() as _);
            (header.msg_control, header.msg_controllen) =
                ((&raw mut controls[n]).cast(), size_of::<Control>() as _);
        }
        // SAFETY: every pointer in the headers leads to a buffer of the stated size.
        let count = unsafe {
            libc::recvmmsg(
                socket.as_raw_fd(),
                headers.as_mut_ptr(),
                PACKETS as u32,
                libc::MSG_DONTWAIT as _,
                ptr::null_mut(),
            )
        };
        let buffers = self.data.chunks_exact_mut(BUFFER).take(count.max(0) as usize);
        buffers.enumerate().map(|(n, buffer)| Received {
            data: &mut buffer[..headers[n].msg_len as usize],
            name: &names[n],
            control: &bytemuck::bytes_of(&controls[n])[..headers[n].msg_hdr.msg_controllen as _],
        })
    }
}

impl Received<'_> {
    /// # Safety
    /// `T` must be a C socket address.
    pub(crate) unsafe fn name<T: Copy>(&self) -> T {
        // SAFETY: the storage is large enough and aligned for any socket address.
        unsafe { ptr::from_ref(self.name).cast::<T>().read() }
    }

    /// The one control message that the socket was asked for.
    ///
    /// # Safety
    /// `T` must be a C structure of integers.
    pub(crate) unsafe fn control<T: Copy>(&self) -> Option<T> {
        let bytes = self.control.get(size_of::<cmsghdr>()..)?.get(..size_of::<T>())?;
        // SAFETY: the length was just checked.
        Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }
}
