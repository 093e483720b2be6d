//! Reads a program's tree of files, as the build wrote it into the bundle. The bundle is hostile,
//! so every index is checked, and folders may form cycles.

use crate::Files;
use bytemuck::{Pod, Zeroable};
use memmap2::Mmap;
use std::io;
use std::ops::Range;

const MAGIC_AND_VERSION: &[u8] = b"edgetree\x01\0\0\0";
const HEADER_SIZE: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Node {
    pub mode: u32,
    uid: u32,
    gid: u32,
    /// Among the strings, which follow the nodes.
    name_offset: u32,
    name_length: u32,
    /// For a regular file, the index of its layer.
    link: u32,
    /// A folder's children among the nodes, a file's bytes in its layer, or a link's target among
    /// the strings.
    offset: u64,
    size: u64,
    pub mtime: i64,
}

impl Node {
    pub(super) fn is_folder(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    /// The indices of a folder's children.
    pub(super) fn children(&self) -> Range<u64> {
        if self.is_folder() { self.offset..self.offset.saturating_add(self.size) } else { 0..0 }
    }
}

/// The parts that `Files` has laid out: the tree itself, and then the layers.
pub(super) struct Tree(Mmap);

fn damaged() -> io::Error {
    io::Error::other("the bundle's tree of files is damaged")
}

fn slice(bytes: &[u8], offset: u64, size: u64) -> io::Result<&[u8]> {
    bytes.get(offset as usize..).and_then(|rest| rest.get(..size as usize)).ok_or_else(damaged)
}

impl Tree {
    pub(super) fn map(files: &Files) -> io::Result<Self> {
        // SAFETY: the file is sealed, so its contents cannot change.
        unsafe { Mmap::map(&files.file) }.map(Self)
    }

    fn part(&self, index: usize) -> io::Result<&[u8]> {
        let offsets: &[usize] = bytemuck::cast_slice(&self.0[..mma::abi::PAGE]);
        let Some(&[start, end]) = offsets.get(index..index + 2) else { return Err(damaged()) };
        self.0.get(start..end).ok_or_else(damaged)
    }

    /// The nodes, and the strings.
    fn sections(&self) -> io::Result<(&[Node], &[u8])> {
        let tree = self.part(0)?;
        let count = tree.strip_prefix(MAGIC_AND_VERSION).and_then(<[u8]>::first_chunk);
        let size = u32::from_le_bytes(*count.ok_or_else(damaged)?) as usize * size_of::<Node>();
        let (nodes, strings) = tree[HEADER_SIZE..].split_at_checked(size).ok_or_else(damaged)?;
        Ok((bytemuck::try_cast_slice(nodes).map_err(|_| damaged())?, strings))
    }

    /// The root has the index 0.
    pub(super) fn node(&self, index: u64) -> io::Result<&Node> {
        self.sections()?.0.get(index as usize).ok_or_else(damaged)
    }

    pub(super) fn name(&self, node: &Node) -> io::Result<&[u8]> {
        slice(self.sections()?.1, node.name_offset.into(), node.name_length.into())
    }

    /// A file's bytes, or a link's target. A folder has none.
    pub(super) fn contents(&self, node: &Node) -> io::Result<&[u8]> {
        match node.mode & libc::S_IFMT {
            libc::S_IFDIR => Ok(&[]),
            libc::S_IFREG => slice(self.part(node.link as usize + 1)?, node.offset, node.size),
            libc::S_IFLNK => slice(self.sections()?.1, node.offset, node.size),
            _ => Err(damaged()),
        }
    }

    /// The bytes of the file at `path`. Links are not followed.
    pub(super) fn read(&self, path: &str) -> io::Result<&[u8]> {
        let mut node = self.node(0)?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let Range { start, end } = node.children();
            let children = self.sections()?.0.get(start as usize..end as usize);
            let children = children.ok_or_else(damaged)?;
            let found = children
                .binary_search_by_key(&name.as_bytes(), |child| self.name(child).unwrap_or(&[]));
            node = &children[found.map_err(|_| io::Error::other(format!("{path} is missing")))?];
        }
        self.contents(node)
    }
}
