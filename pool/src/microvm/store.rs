//! A microVM's snapshot in the cache. It can always be made again, so anything odd counts as none.

use mma::abi::PAGE;
use sha2::{Digest, Sha256};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Part of the key, so that a snapshot in another format is never found.
const FORMAT: &[u8] = b"1";

pub(crate) struct SnapshotStore {
    folder: PathBuf,
}

fn digest(parts: &[&[u8]]) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part.len().to_le_bytes());
        hasher.update(part);
    }
    hex::encode(hasher.finalize())
}

impl SnapshotStore {
    /// An empty folder. Each Firecracker sees a file system of its own there.
    pub(crate) fn scratch(cache: &Path) -> io::Result<PathBuf> {
        // A jailed Firecracker reads a snapshot as a user of its own, so the folder above keeps others out.
        let scratch = cache.join("snapshots/scratch");
        DirBuilder::new().recursive(true).mode(0o700).create(&scratch)?;
        fs::canonicalize(scratch)
    }

    pub(crate) fn open(scratch: &Path, key: &[&[u8]]) -> io::Result<Self> {
        Self::at(scratch.with_file_name(digest(&[&[FORMAT], key].concat())))
    }

    pub(crate) fn at(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        Ok(Self { folder })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        Ok(folder)
    }

    fn seal(state: &[u8], memory: &[u8], program: u64) -> String {
        format!("{program} {}", digest(&[state, memory, &program.to_le_bytes()]))
    }

    /// Returns the program's address, if the snapshot is as it was saved.
    pub(crate) fn verify(&self) -> Option<u64> {
        let read = |name| fs::read(self.folder.join(name)).ok();
        let seal = String::from_utf8(read("seal")?).ok()?;
        let program = seal.split(' ').next()?.parse().ok()?;
        (seal == Self::seal(&read("state")?, &read("memory")?, program)).then_some(program)
    }

    pub(crate) fn save(&self, state: &[u8], memory: &[u8], program: u64) -> io::Result<()> {
        let seal = Self::seal(state, memory, program);
        let files = [("state", state), ("memory", memory), ("seal", seal.as_bytes())];
        // Running clones may have the old files mapped, so those are unlinked and never overwritten.
        let clear =
            || files.iter().for_each(|(name, _)| drop(fs::remove_file(self.folder.join(name))));
        clear();
        files
            .iter()
            .try_for_each(|(name, contents)| write_sparse(&self.folder.join(name), contents))
            .inspect_err(|_| clear())
    }

    pub(crate) fn size(&self) -> usize {
        fs::metadata(self.folder.join("memory")).map_or(0, |file| file.blocks() as usize * 512)
    }
}

fn write_sparse(path: &Path, contents: &[u8]) -> io::Result<()> {
    let file = File::create_new(path)?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    file.set_len(contents.len() as u64)?;
    for (index, page) in contents.chunks(PAGE).enumerate().filter(|(_, page)| *page != [0; PAGE]) {
        file.write_all_at(page, (index * PAGE) as u64)?;
    }
    Ok(())
}
