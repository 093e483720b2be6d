//! The cache of microVM snapshots on disk. Each snapshot is a folder, named by a digest of all that
//! it depends on, with Firecracker's `state` and `memory` files and a checksum of them in `seal`.
//!
//! A snapshot can always be taken again, so one that is damaged in any way counts as missing.

use mma::abi::PAGE;
use sha2::{Digest, Sha256};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Part of the key, so that a snapshot in another format is never found.
const FORMAT: &[u8] = b"1";
/// The unit of `st_blocks`.
const STAT_BLOCK_SIZE: usize = 512;

/// The folder of one snapshot, which may not have been saved yet.
pub(crate) struct SnapshotStore {
    folder: PathBuf,
}

/// A SHA-256 of `parts`, in hex. Each part's length is included, so that their boundaries count.
fn digest(parts: &[&[u8]]) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part.len().to_le_bytes());
        hasher.update(part);
    }
    hex::encode(hasher.finalize())
}

impl SnapshotStore {
    /// Makes the empty folder in the cache over which each Firecracker mounts its private tmpfs.
    pub(crate) fn scratch(cache: &Path) -> io::Result<PathBuf> {
        // A jailed Firecracker has a user of its own, so snapshots have to be readable by all. It
        // is the mode of their parent, `snapshots`, that keeps other users out.
        let scratch = cache.join("snapshots/scratch");
        DirBuilder::new().recursive(true).mode(0o700).create(&scratch)?;
        fs::canonicalize(scratch)
    }

    /// Opens or makes the cache's folder for `key`, beside `scratch`.
    pub(crate) fn open(scratch: &Path, key: &[&[u8]]) -> io::Result<Self> {
        Self::at(scratch.with_file_name(digest(&[&[FORMAT], key].concat())))
    }

    /// Opens or makes a folder at any path.
    pub(crate) fn at(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        Ok(Self { folder })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Waits for an exclusive lock on the folder, which lasts until the returned file is dropped.
    pub(crate) fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        Ok(folder)
    }

    /// The text of the `seal` file: the program's load address, and a checksum.
    fn seal(state: &[u8], memory: &[u8], load_address: u64) -> String {
        format!("{load_address} {}", digest(&[state, memory, &load_address.to_le_bytes()]))
    }

    /// Returns the program's load address, if the snapshot is as it was saved.
    pub(crate) fn verify(&self) -> Option<u64> {
        let read = |name| fs::read(self.folder.join(name)).ok();
        let seal = String::from_utf8(read("seal")?).ok()?;
        let load_address = seal.split(' ').next()?.parse().ok()?;
        (seal == Self::seal(&read("state")?, &read("memory")?, load_address))
            .then_some(load_address)
    }

    /// Replaces the snapshot. After a failure, none of its files is left.
    pub(crate) fn save(&self, state: &[u8], memory: &[u8], load_address: u64) -> io::Result<()> {
        let seal = Self::seal(state, memory, load_address);
        let files = [("state", state), ("memory", memory), ("seal", seal.as_bytes())];
        // Running microVMs may have the old files mapped, so those are unlinked and never
        // overwritten.
        let remove_all = || {
            for (name, _) in files {
                let _ = fs::remove_file(self.folder.join(name));
            }
        };
        remove_all();
        files
            .iter()
            .try_for_each(|(name, contents)| write_sparse(&self.folder.join(name), contents))
            .inspect_err(|_| remove_all())
    }

    /// The bytes that the memory file takes, without its holes.
    pub(crate) fn size(&self) -> usize {
        fs::metadata(self.folder.join("memory"))
            .map_or(0, |file| file.blocks() as usize * STAT_BLOCK_SIZE)
    }
}

/// Writes a new read-only file, with a hole for each page of zeros.
fn write_sparse(path: &Path, contents: &[u8]) -> io::Result<()> {
    let file = File::create_new(path)?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    file.set_len(contents.len() as u64)?;
    for (index, page) in contents.chunks(PAGE).enumerate().filter(|(_, page)| *page != [0; PAGE]) {
        file.write_all_at(page, (index * PAGE) as u64)?;
    }
    Ok(())
}
