//! `/data` as part of the file system: its inodes, what they take of the store, and what has
//! changed since the last commit. `storage` does the talking to the host.

use super::{Attributes, Body, FileSystem, Ino, Inode, ROOT, wall_time};
use crate::storage::extents::Extents;
use crate::storage::file::StoredFile;
use crate::storage::layout::{self, Name, Record, Transaction};
use alloc::{borrow::Cow, collections::BTreeMap, vec::Vec};
use linux_raw_sys::general::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};

/// The folder `/data`. The inodes in it have the numbers above this one.
pub const DATA: Ino = 1 << 31;

pub fn is_stored(ino: Ino) -> bool {
    ino >= DATA
}

#[derive(Default)]
pub struct Volume {
    /// Whether the folders and inodes have been read from the store.
    pub is_mounted: bool,
    /// The store's size, once all changes are in it.
    pub used: usize,
    /// Whether anything may have changed since the last commit began.
    pub is_dirty: bool,
    /// Whether a call has set a mode or a time since then.
    pub(super) has_new_attributes: bool,
    /// Whether the store has the entry with the layout's version.
    has_version: bool,
    last_ino: Ino,
    /// The value that the store has for each inode that may have changed.
    old_inodes: BTreeMap<Ino, Option<Vec<u8>>>,
    /// What the store has under each name in a folder that may have changed.
    old_children: BTreeMap<(Ino, Vec<u8>), Option<Ino>>,
}

impl Body {
    /// How much of `storage` an inode with this body takes.
    pub(super) fn cost(&self) -> usize {
        match self {
            Self::Stored(file) => layout::INODE_COST + file.extents.cost(),
            Self::Bytes(target) => layout::INODE_COST + target.len(),
            _ => layout::INODE_COST,
        }
    }
}

impl Inode {
    fn parse(value: &[u8], (uid, gid): (u32, u32)) -> Option<Self> {
        let Record { mode, size, mtime_ns, rest } = Record::parse(value)?;
        let body = match mode & S_IFMT {
            S_IFREG => Body::Stored(StoredFile::new(Extents::parse(rest, size)?).into()),
            S_IFDIR => Body::folder(ROOT),
            S_IFLNK => Body::Bytes(rest.to_vec().into()),
            _ => Body::EMPTY,
        };
        Some(Self { attributes: Attributes { mode, uid, gid, links: 0, size, mtime_ns }, body })
    }

    fn pack(&self) -> Vec<u8> {
        let rest = match &self.body {
            Body::Stored(file) => Cow::Owned(file.extents.pack()),
            Body::Bytes(target) => Cow::Borrowed(&target[..]),
            _ => Cow::Borrowed(&[][..]),
        };
        let Attributes { mode, size, mtime_ns, .. } = self.attributes;
        Record { mode, size, mtime_ns, rest: &rest }.pack()
    }
}

impl FileSystem {
    /// Puts a `/data` that is not yet mounted in place of any that the image has.
    pub fn add_volume(&mut self) {
        let (mode, (uid, gid)) = (S_IFDIR | 0o755, self.owner);
        let attributes = Attributes { mode, uid, gid, links: 0, size: 0, mtime_ns: wall_time() };
        self.changed.insert(DATA, Inode { attributes, body: Body::folder(ROOT) });
        self.set_entry(ROOT, b"data", Some(DATA));
    }

    /// Takes the next of the store's entries of metadata. Returns `None` if that is malformed.
    pub fn mount_entry(&mut self, name: &[u8], value: &[u8]) -> Option<()> {
        match Name::parse(name)? {
            Name::Version => self.volume.has_version = true,
            Name::Inode(ino) if self.volume.has_version => {
                let mut inode = Inode::parse(value, self.owner)?;
                inode.attributes.links = u32::from(ino == DATA);
                self.changed.insert(ino, inode);
            }
            Name::Child { folder, name } => {
                let ino = layout::parse_number(value)?;
                let child = self.changed.get_mut(&ino)?;
                child.attributes.links += 1;
                if let Body::Folder { parent, .. } = &mut child.body {
                    (child.attributes.links == 1).then(|| *parent = folder)?;
                }
                let Body::Folder { entries, .. } = &mut self.changed.get_mut(&folder)?.body else {
                    return None;
                };
                entries.insert(name.into(), Some(ino));
            }
            _ => return None,
        }
        Some(())
    }

    /// Opens `/data` for use, once all of the metadata of a store of `used` bytes has been taken.
    pub fn finish_mounting(&mut self, used: usize) {
        (self.volume.is_mounted, self.volume.used, self.volume.last_ino) = (true, used, DATA);
        if !self.volume.has_version {
            // An empty store stays empty until there is a file to put in it.
            self.volume.used += layout::VERSION_COST + layout::INODE_COST;
            self.volume.old_inodes.insert(DATA, None);
        }
        // An earlier instance ended while it had these removed files open.
        let orphans = self.changed.range(DATA..).filter(|(_, inode)| inode.attributes.links == 0);
        for ino in orphans.map(|(&ino, _)| ino).collect::<Vec<_>>() {
            self.free(ino);
        }
    }

    pub fn stored_file(&self, ino: Ino) -> Option<&StoredFile> {
        match self.body(ino)? {
            Body::Stored(file) => Some(file),
            _ => None,
        }
    }

    /// For a change that the store need not hear of.
    pub fn stored_file_mut(&mut self, ino: Ino) -> Option<&mut StoredFile> {
        match &mut self.changed.get_mut(&ino)?.body {
            Body::Stored(file) => Some(file),
            _ => None,
        }
    }

    pub fn evict_blocks(&mut self) {
        for (_, inode) in self.changed.range_mut(DATA..) {
            if let Body::Stored(file) = &mut inode.body {
                file.evict();
            }
        }
    }

    /// Notes that an inode is about to be made, changed or freed.
    pub(super) fn note_inode(&mut self, ino: Ino) {
        if is_stored(ino) && self.volume.is_mounted {
            let old = || self.changed.get(&ino).map(Inode::pack);
            self.volume.old_inodes.entry(ino).or_insert_with(old);
            self.volume.is_dirty = true;
        }
    }

    /// Notes that a name in a folder is to lead to `new`, in place of `old`.
    pub(super) fn note_child(&mut self, folder: Ino, name: &[u8], [old, new]: [Option<Ino>; 2]) {
        if is_stored(folder) {
            let cost = |ino: Option<Ino>| ino.map_or(0, |_| layout::NAME_COST + name.len());
            self.volume.used = self.volume.used + cost(new) - cost(old);
            self.volume.old_children.entry((folder, name.into())).or_insert(old);
        }
    }

    /// Finds a number for a new inode in `/data`, and counts the inode as part of the store.
    pub(super) fn allot_stored(&mut self, body: &Body) -> Ino {
        let volume = &mut self.volume;
        let ino = loop {
            volume.last_ino = volume.last_ino.wrapping_add(1) | DATA;
            let ino = volume.last_ino;
            if !self.changed.contains_key(&ino) && !volume.old_inodes.contains_key(&ino) {
                break ino;
            }
        };
        volume.used += body.cost();
        self.note_inode(ino);
        ino
    }

    /// Changes the contents of a file in `/data`, which is then `size` bytes long.
    pub(super) fn change_stored(
        &mut self,
        ino: Ino,
        size: usize,
        change: impl FnOnce(&mut StoredFile),
    ) {
        let Inode { attributes, body: Body::Stored(file) } = self.modify(ino) else { return };
        let cost_before = file.extents.cost();
        change(file);
        attributes.size = size;
        let cost = file.extents.cost();
        self.volume.used = self.volume.used + cost - cost_before;
    }

    /// The transaction that brings the store up to date, unless it would have nothing of note.
    ///
    /// A folder's time alone waits for a later transaction. A request that only reads with SQLite
    /// may make and remove files, and then costs no commit.
    pub fn take_changes(&mut self) -> Option<Transaction> {
        if !core::mem::take(&mut self.volume.is_dirty) {
            return None;
        }
        let mut transaction = Transaction::default();
        for ((folder, name), old) in core::mem::take(&mut self.volume.old_children) {
            let entry = layout::child_name(folder, &name);
            match self.child(folder, &name) {
                new if new == old => {}
                Some(ino) => transaction.put(&entry, &layout::number(ino)),
                None => transaction.delete(&entry),
            }
        }
        let mut folders = BTreeMap::new();
        for (ino, old) in core::mem::take(&mut self.volume.old_inodes) {
            if self.attributes(ino).is(S_IFDIR) {
                folders.insert(ino, old);
            } else {
                self.save_inode(ino, old, &mut transaction);
            }
        }
        if !core::mem::take(&mut self.volume.has_new_attributes) && transaction.parts.is_empty() {
            self.volume.old_inodes = folders;
            return None;
        }
        for (ino, old) in folders {
            self.save_inode(ino, old, &mut transaction);
        }
        if !core::mem::replace(&mut self.volume.has_version, true) {
            transaction.put(layout::METADATA, &layout::VERSION.to_be_bytes());
        }
        Some(transaction).filter(|transaction| !transaction.parts.is_empty())
    }

    /// `old` is the value that the store has for the inode.
    fn save_inode(&mut self, ino: Ino, old: Option<Vec<u8>>, transaction: &mut Transaction) {
        let Some(inode) = self.changed.get_mut(&ino) else {
            if old.is_some() {
                transaction.delete(&layout::inode_name(ino));
                transaction.delete_prefix(&layout::blocks_prefix(ino));
            }
            return;
        };
        if let Body::Stored(file) = &mut inode.body {
            file.save(ino, transaction);
        }
        let value = inode.pack();
        if old.as_ref() != Some(&value) {
            transaction.put(&layout::inode_name(ino), &value);
        }
    }
}
