//! The runtime folder, which has one host at a time and that host's control socket.

use anyhow::{Context, Result};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

/// The right to be a folder's host. The kernel gives it up however the daemon ends.
pub(crate) struct FolderLock {
    folder: File,
}

impl FolderLock {
    /// Returns None if another host still has it after `patience`.
    pub(crate) fn take(folder: &Path, patience: Duration) -> Result<Option<Self>> {
        let end = Instant::now() + patience;
        loop {
            let lock = Self::try_take(folder).with_context(|| {
                format!("cannot use {} (EDGECTL_HOME chooses another place)", folder.display())
            })?;
            if lock.is_some() || Instant::now() >= end {
                return Ok(lock);
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn try_take(folder: &Path) -> Result<Option<Self>> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        let folder = File::open(folder)?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            locked => Ok(locked.map(|()| Some(Self { folder }))?),
        }
    }

    /// By way of the descriptor, because a socket's path may be only 107 bytes long.
    fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/control.sock", self.folder.as_raw_fd()).into()
    }

    pub(crate) fn listen(&self) -> Result<UnixListener> {
        let _ = fs::remove_file(self.socket());
        Ok(UnixListener::bind(self.socket())?)
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.socket());
    }
}
