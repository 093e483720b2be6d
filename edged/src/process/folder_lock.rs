//! The lock on the runtime folder. Only the host that holds it may have its control socket there.

use anyhow::{Context, Result};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Anyone who can reach the control socket can control the host, so the folder is its owner's
/// alone.
const FOLDER_MODE: u32 = 0o700;

/// An `flock` on the folder itself, which the kernel releases however the daemon ends.
pub(crate) struct FolderLock {
    folder: File,
}

impl FolderLock {
    /// Creates the folder if need be, and locks it. Returns `None` if another host still holds the
    /// lock after `timeout`.
    pub(crate) fn take(folder: &Path, timeout: Duration) -> Result<Option<Self>> {
        let deadline = Instant::now() + timeout;
        loop {
            let lock = Self::try_take(folder).with_context(|| {
                format!("cannot use {} (EDGECTL_HOME chooses another place)", folder.display())
            })?;
            if lock.is_some() || Instant::now() >= deadline {
                return Ok(lock);
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }

    fn try_take(folder: &Path) -> Result<Option<Self>> {
        DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(FOLDER_MODE))?;
        let folder = File::open(folder)?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Self { folder })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The path goes through the folder's descriptor, because a socket's path may be only 107 bytes
    /// long.
    fn socket_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/control.sock", self.folder.as_raw_fd()).into()
    }

    /// Binds the control socket, in place of any that an earlier host left behind.
    pub(crate) fn listen(&self) -> Result<UnixListener> {
        let _ = fs::remove_file(self.socket_path());
        Ok(UnixListener::bind(self.socket_path())?)
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.socket_path());
    }
}
