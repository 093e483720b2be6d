//! What a socket costs its tenant: one connection, and the memory of its buffers.

use socket2::Socket;
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// The kernel's own records of a TCP socket, its file and its place in epoll.
const SOCKET_SIZE: usize = 4 << 10;
/// The kernel takes no more from `send` while this much has not left yet. Without a bound it would
/// hold up to 4 MiB for each client that does not read.
pub(crate) const MAX_UNSENT: u32 = 128 << 10;

/// Whom sockets are charged to.
pub trait Account: Send + Sync {
    /// Whether this many more bytes would stay within the limit on memory.
    fn can_afford(&self, bytes: usize) -> bool;

    fn change_memory(&self, from: usize, to: usize);

    fn release_connection(&self);
}

/// Dropping it gives back the connection and the memory.
pub struct Charge {
    account: Arc<dyn Account>,
    buffers: usize,
}

impl Charge {
    /// The account must have counted the connection already.
    pub fn new(account: Arc<dyn Account>) -> Self {
        account.change_memory(0, SOCKET_SIZE);
        Self { account, buffers: 0 }
    }

    /// Whether the buffers take this much or more, while the account is over its limit.
    pub(super) fn is_excess(&self, bytes: usize) -> bool {
        self.buffers >= bytes && !self.account.can_afford(0)
    }

    /// Returns false, and changes nothing, if the account cannot afford the growth.
    pub(super) fn set_buffers(&mut self, bytes: usize) -> bool {
        if bytes > self.buffers && !self.account.can_afford(bytes - self.buffers) {
            return false;
        }
        if bytes != self.buffers {
            self.account.change_memory(std::mem::replace(&mut self.buffers, bytes), bytes);
        }
        true
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.change_memory(SOCKET_SIZE + self.buffers, 0);
        self.account.release_connection();
    }
}

/// The memory of a socket's receive and send queues in the kernel.
pub(super) fn queued_in_kernel(socket: &Socket) -> usize {
    let mut info = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes. After a failure the array is still all zeros.
    unsafe {
        let pointer = info.as_mut_ptr().cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_MEMINFO, pointer, &mut len)
    };
    let field = |index: libc::c_int| info[index as usize] as usize;
    field(libc::SK_MEMINFO_RMEM_ALLOC) + field(libc::SK_MEMINFO_WMEM_QUEUED)
}
