//! The lock on the runtime folder. Only the host that holds it may have its control socket there.

use anyhow::{Context, Result};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) const CONTROL_SOCKET: &str = "control.sock";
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

    /// The lock that an older daemon has handed over, and shares until it exits.
    pub(crate) fn shared(folder: OwnedFd) -> Self {
        Self { folder: folder.into() }
    }

    /// Binds a socket in the folder, in place of any that an earlier daemon has or left behind. The
    /// name is never missing meanwhile.
    pub(crate) fn listen(&self, name: &str) -> Result<UnixListener> {
        let new = path_in(&self.folder, &format!("{name}.new"));
        let _ = fs::remove_file(&new);
        let listener = UnixListener::bind(&new)?;
        fs::rename(new, path_in(&self.folder, name))?;
        Ok(listener)
    }

    /// Removes a socket that `listen` has made.
    pub(crate) fn stop_listening(&self, name: &str) {
        let _ = fs::remove_file(path_in(&self.folder, name));
    }
}

impl AsFd for FolderLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

/// The path goes through the folder's descriptor, because a socket's path may be only 107 bytes long.
fn path_in(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

/// Connects to a socket of the daemon that has the folder.
pub(crate) fn connect(folder: &Path, name: &str) -> Result<UnixStream> {
    Ok(UnixStream::connect(path_in(&File::open(folder)?, name))?)
}
