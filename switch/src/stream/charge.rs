//! What a socket costs its tenant: one connection, and the memory of its buffers.

use socket2::Socket;
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// The memory charged for the kernel's own records of a TCP socket, its file and its epoll entry.
const SOCKET_SIZE: usize = 4 << 10;
/// `TCP_NOTSENT_LOWAT` for every stream: the kernel takes no more from `send` while this many bytes
/// have not left yet. Without a bound it would hold up to 4 MiB for each client that does not read.
pub(crate) const MAX_UNSENT: u32 = 128 << 10;

/// The party that sockets are charged to. In the daemon, that is a tenant.
pub trait Account: Send + Sync {
    /// Tells the account from the host's others.
    fn id(&self) -> u32;

    /// Whether this many more bytes would stay within the limit on memory.
    fn can_afford(&self, bytes: usize) -> bool;

    /// Replaces a charge of `from` bytes with one of `to` bytes, even if that exceeds the limit.
    fn change_memory(&self, from: usize, to: usize);

    /// Lowers the count of open connections by one.
    fn release_connection(&self);
}

/// One socket's cost to its account. Dropping the charge gives back the connection and the memory.
pub struct Charge {
    account: Arc<dyn Account>,
    /// The bytes that are charged for buffers, on top of `SOCKET_SIZE`.
    buffers: usize,
}

impl Charge {
    /// Charges for a new socket's memory. The account must have counted the connection already.
    pub fn new(account: Arc<dyn Account>) -> Self {
        account.change_memory(0, SOCKET_SIZE);
        Self { account, buffers: 0 }
    }

    pub(super) fn account_id(&self) -> u32 {
        self.account.id()
    }

    /// Whether the buffers take at least `bytes`, and the account is over its limit.
    pub(super) fn is_large_and_over_limit(&self, bytes: usize) -> bool {
        self.buffers >= bytes && !self.account.can_afford(0)
    }

    /// Sets the bytes that are charged for buffers. Returns false, and changes nothing, if the
    /// account cannot afford an increase.
    pub(super) fn set_buffers(&mut self, bytes: usize) -> bool {
        if bytes > self.buffers && !self.account.can_afford(bytes - self.buffers) {
            return false;
        }
        if bytes != self.buffers {
            self.account.change_memory(self.buffers, bytes);
            self.buffers = bytes;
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
