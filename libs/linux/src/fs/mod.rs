//! The file system: the image's read-only tree, with the instance's own changes over it.
//!
//! An inode has a number, which for the image's files is the node's index in the tree. Changing one
//! of those puts a copy of its attributes in `changed`. No permission is checked, since the program
//! is alone with its files. The inodes of `/data` are in `changed` too, and `volume` follows them.

mod attributes;
mod calls;
pub mod open;
mod path;
mod special;
mod tree;
mod volume;
pub mod watches;

pub use path::Place;
pub use special::Device;
pub use volume::{DATA, is_stored};

use crate::host::clock::{self, SECOND};
use crate::host::{self, abi};
use crate::kernel::Kernel;
use crate::storage::file::StoredFile;
use alloc::{borrow::Cow, boxed::Box, collections::BTreeMap, vec::Vec};
use linux_raw_sys::general::*;
use tree::Tree;
use volume::Volume;

pub type Ino = u32;
pub const ROOT: Ino = 0;

#[derive(Clone, Copy)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    /// A file is zero from the end of its contents up to this size.
    pub size: usize,
    pub mtime_ns: i64,
}

impl Attributes {
    pub fn is(&self, file_type: u32) -> bool {
        self.mode & S_IFMT == file_type
    }
}

enum Body {
    /// A file's contents, or a link's target.
    Bytes(Cow<'static, [u8]>),
    /// The contents of a file in `/data`.
    Stored(Box<StoredFile>),
    /// `None` hides an entry of the image's.
    Folder {
        parent: Ino,
        entries: BTreeMap<Vec<u8>, Option<Ino>>,
    },
    Device(Device),
    /// A link in `/proc/self/fd` to a file that has no path.
    Nameless(Ino),
    /// A file whose contents are made each time that it is opened.
    Generated(fn(&Kernel) -> Vec<u8>),
    /// The same, for a file that only an instance can open.
    OfKey(fn(&Kernel) -> Vec<u8>),
}

impl Body {
    const EMPTY: Self = Self::Bytes(Cow::Borrowed(&[]));

    fn folder(parent: Ino) -> Self {
        Self::Folder { parent, entries: BTreeMap::new() }
    }
}

struct Inode {
    attributes: Attributes,
    body: Body,
}

pub struct FileSystem {
    tree: Tree<'static>,
    changed: BTreeMap<Ino, Inode>,
    next_ino: Ino,
    pub volume: Volume,
    pub working_folder: Ino,
    pub umask: u32,
    /// The owner of new files.
    pub owner: (u32, u32),
}

/// The address after the image's files.
pub fn end_of_files() -> usize {
    // SAFETY: the host maps a page of offsets there, of which the last that is not 0 is the size.
    let offsets = unsafe { &*(abi::FILES as *const [usize; abi::PAGE / size_of::<usize>()]) };
    abi::FILES + offsets[offsets.partition_point(|&offset| offset != 0) - 1]
}

impl FileSystem {
    pub fn of_image() -> Self {
        // SAFETY: the host maps these bytes, and nothing changes them.
        let files =
            unsafe { core::slice::from_raw_parts(abi::FILES as _, end_of_files() - abi::FILES) };
        let tree = Tree::parse(files);
        Self::new(tree.unwrap_or_else(|| host::crash(format_args!("its tree of files is damaged"))))
    }

    fn new(tree: Tree<'static>) -> Self {
        let (changed, next_ino, volume) = (BTreeMap::new(), tree.len(), Volume::default());
        Self { tree, changed, next_ino, volume, working_folder: ROOT, umask: 0o022, owner: (0, 0) }
    }

    /// An inode that has been freed has no type.
    pub fn attributes(&self, ino: Ino) -> Attributes {
        match (self.changed.get(&ino), self.tree.node(ino)) {
            (Some(inode), _) => inode.attributes,
            (None, Some(node)) => Attributes {
                mode: node.mode,
                uid: node.uid,
                gid: node.gid,
                links: 1,
                size: self.tree.contents(node).len(),
                mtime_ns: node.mtime.saturating_mul(SECOND as i64),
            },
            (None, None) => Attributes { mode: 0, uid: 0, gid: 0, links: 0, size: 0, mtime_ns: 0 },
        }
    }

    fn body(&self, ino: Ino) -> Option<&Body> {
        self.changed.get(&ino).map(|inode| &inode.body)
    }

    /// A link's target, or the contents without any final hole of a file outside `/data`.
    pub fn contents(&self, ino: Ino) -> &[u8] {
        match self.body(ino) {
            Some(Body::Bytes(bytes)) => bytes,
            Some(Body::Nameless(_)) => b"/memfd: (deleted)",
            Some(_) => &[],
            None => self.tree.node(ino).map_or(&[], |node| self.tree.contents(node)),
        }
    }

    pub fn device(&self, ino: Ino) -> Option<Device> {
        match self.body(ino)? {
            Body::Device(device) => Some(*device),
            _ => None,
        }
    }

    fn parent(&self, folder: Ino) -> Ino {
        match self.body(folder) {
            Some(Body::Folder { parent, .. }) => *parent,
            _ => self.tree.node(folder).map_or(ROOT, |node| node.link),
        }
    }

    fn child(&self, folder: Ino, name: &[u8]) -> Option<Ino> {
        match self.body(folder) {
            Some(Body::Folder { entries, .. }) if entries.contains_key(name) => entries[name],
            _ => self.tree.child(folder, name),
        }
    }

    /// The name and number of everything in a folder.
    fn children(&self, folder: Ino) -> impl Iterator<Item = (&[u8], Ino)> {
        let entries = match self.body(folder) {
            Some(Body::Folder { entries, .. }) => Some(entries),
            _ => None,
        };
        let named = |ino| Some((self.tree.name(self.tree.node(ino)?), ino));
        let of_image = self.tree.children(folder).filter_map(named);
        let own =
            entries.into_iter().flatten().filter_map(|(name, ino)| Some((&name[..], (*ino)?)));
        of_image
            .filter(move |(name, _)| entries.is_none_or(|it| !it.contains_key(*name)))
            .chain(own)
    }

    /// The instance's own copy of an inode.
    fn edit(&mut self, ino: Ino) -> &mut Inode {
        self.note_inode(ino);
        let (attributes, parent, tree) = (self.attributes(ino), self.parent(ino), self.tree);
        self.changed.entry(ino).or_insert_with(|| {
            let body = match tree.node(ino) {
                Some(_) if attributes.is(S_IFDIR) => Body::folder(parent),
                Some(node) => Body::Bytes(Cow::Borrowed(tree.contents(node))),
                None => Body::EMPTY,
            };
            Inode { attributes, body }
        })
    }

    /// Like `edit`, for a change to the contents.
    fn modify(&mut self, ino: Ino) -> &mut Inode {
        let inode = self.edit(ino);
        inode.attributes.mtime_ns = wall_time();
        inode
    }

    /// Makes an inode that no folder has yet, on the side of `/data`'s edge that `folder` is on.
    fn create(&mut self, folder: Ino, mode: u32, mut body: Body) -> Ino {
        let size = if let Body::Bytes(bytes) = &body { bytes.len() } else { 0 };
        let (uid, gid) = self.owner;
        let attributes = Attributes { mode, uid, gid, links: 0, size, mtime_ns: wall_time() };
        let ino = if is_stored(folder) {
            if attributes.is(S_IFREG) {
                body = Body::Stored(Box::default());
            }
            self.allot_stored(&body)
        } else {
            self.next_ino += 1;
            self.next_ino - 1
        };
        self.changed.insert(ino, Inode { attributes, body });
        ino
    }

    fn free(&mut self, ino: Ino) {
        self.note_inode(ino);
        if let Some(inode) = self.changed.remove(&ino).filter(|_| is_stored(ino)) {
            self.volume.used -= inode.body.cost();
        }
    }

    /// Has `name` in `folder` lead to an inode, or with `None` to nothing. Returns what it led to.
    fn set_entry(&mut self, folder: Ino, name: &[u8], ino: Option<Ino>) -> Option<Ino> {
        let (old, is_in_image) =
            (self.child(folder, name), self.tree.child(folder, name).is_some());
        self.note_child(folder, name, [old, ino]);
        if let Body::Folder { entries, .. } = &mut self.modify(folder).body {
            if ino.is_some() || is_in_image {
                entries.insert(name.into(), ino);
            } else {
                entries.remove(name);
            }
        }
        if let Some(inode) = ino.map(|ino| self.edit(ino)) {
            inode.attributes.links += 1;
            if let Body::Folder { parent, .. } = &mut inode.body {
                *parent = folder;
            }
        }
        if let Some(inode) = old.map(|old| self.edit(old)) {
            inode.attributes.links = inode.attributes.links.saturating_sub(1);
        }
        old
    }

    /// Makes an inode, and puts it in a folder.
    fn add(&mut self, folder: Ino, name: &[u8], mode: u32, body: Body) -> Ino {
        let ino = self.create(folder, mode, body);
        self.set_entry(folder, name, Some(ino));
        ino
    }

    /// Reads from a file, and returns how many bytes there were.
    pub fn read(&self, ino: Ino, offset: usize, buffer: &mut [u8]) -> usize {
        let len = buffer.len().min(self.attributes(ino).size.saturating_sub(offset));
        if let Some(file) = self.stored_file(ino) {
            file.read(offset, &mut buffer[..len]);
            return len;
        }
        let stored = self.contents(ino).get(offset..).unwrap_or_default();
        let (data, hole) = buffer[..len].split_at_mut(len.min(stored.len()));
        data.copy_from_slice(&stored[..data.len()]);
        hole.fill(0);
        len
    }

    /// Whether a file's contents can grow to `end`, if all files together may have `limit` bytes. The
    /// files are added up only when one reaches another mebibyte.
    pub fn has_room(&self, ino: Ino, end: usize, limit: usize) -> bool {
        let own_size = |body: &Body| match body {
            Body::Bytes(Cow::Owned(bytes)) => bytes.len(),
            _ => 0,
        };
        let before = self.body(ino).map_or(0, own_size);
        let after = end.max(self.contents(ino).len());
        let total = || self.changed.values().map(|inode| own_size(&inode.body)).sum::<usize>();
        after >> 20 == before >> 20 || after - before <= limit.saturating_sub(total())
    }

    pub fn write(&mut self, ino: Ino, offset: usize, data: &[u8]) {
        if data.is_empty() {
            return;
        } else if is_stored(ino) {
            let size = self.attributes(ino).size.max(offset + data.len());
            return self.change_stored(ino, size, |file| file.write(offset, data));
        }
        let Inode { attributes, body: Body::Bytes(bytes) } = self.modify(ino) else { return };
        let (bytes, end) = (bytes.to_mut(), offset + data.len());
        if bytes.len() < end {
            bytes.resize(end, 0);
        }
        bytes[offset..end].copy_from_slice(data);
        attributes.size = attributes.size.max(end);
    }

    fn set_size(&mut self, ino: Ino, size: usize) {
        if is_stored(ino) {
            return self.change_stored(ino, size, |file| file.truncate(size));
        }
        let Inode { attributes, body: Body::Bytes(bytes) } = self.modify(ino) else { return };
        attributes.size = size;
        match bytes {
            _ if size == 0 => *bytes = Cow::Borrowed(&[]),
            Cow::Borrowed(bytes) => *bytes = &bytes[..size.min(bytes.len())],
            Cow::Owned(bytes) => bytes.truncate(size),
        }
    }
}

fn wall_time() -> i64 {
    // A test has no control block to read the time from.
    if cfg!(test) { 0 } else { clock::wall() as i64 }
}
