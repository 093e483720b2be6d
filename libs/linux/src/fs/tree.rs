//! Reads the image's tree of files, where the host has mapped it. `docs/bundles.md` has the format.
//! A node that points outside the tree or its layer reads as empty.

use super::Ino;
use bytemuck::{Pod, Zeroable};
use core::ops::Range;
use linux_raw_sys::general::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};

const MAGIC_AND_VERSION: &[u8] = b"edgetree\x01\0\0\0";
const HEADER_SIZE: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Node {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    name_offset: u32,
    name_len: u32,
    /// A folder's parent, or a file's layer.
    pub link: u32,
    offset: usize,
    size: usize,
    pub mtime: i64,
}

#[derive(Clone, Copy)]
pub struct Tree<'a> {
    /// All that the host has mapped.
    files: &'a [u8],
    nodes: &'a [Node],
    strings: &'a [u8],
}

fn slice(bytes: &[u8], offset: usize, len: usize) -> Option<&[u8]> {
    bytes.get(offset..)?.get(..len)
}

/// The tree, which is part 0, or a layer. `files` starts with the offset of each part.
fn part(files: &[u8], index: usize) -> Option<&[u8]> {
    let offsets = slice(files, index * size_of::<usize>(), 2 * size_of::<usize>())?;
    let [start, end]: [usize; 2] = bytemuck::pod_read_unaligned(offsets);
    files.get(start..end)
}

impl<'a> Tree<'a> {
    pub fn parse(files: &'a [u8]) -> Option<Self> {
        let (header, rest) = part(files, 0)?.split_at_checked(HEADER_SIZE)?;
        let count: u32 = bytemuck::pod_read_unaligned(header.strip_prefix(MAGIC_AND_VERSION)?);
        let (nodes, strings) = rest.split_at_checked(count as usize * size_of::<Node>())?;
        let nodes: &[Node] = bytemuck::try_cast_slice(nodes).ok()?;
        (nodes.first()?.mode & S_IFMT == S_IFDIR).then_some(Self { files, nodes, strings })
    }

    pub fn len(&self) -> Ino {
        self.nodes.len() as Ino
    }

    pub fn node(&self, ino: Ino) -> Option<&'a Node> {
        self.nodes.get(ino as usize)
    }

    pub fn name(&self, node: &Node) -> &'a [u8] {
        slice(self.strings, node.name_offset as usize, node.name_len as usize).unwrap_or_default()
    }

    /// A file's bytes, or a link's target.
    pub fn contents(&self, node: &Node) -> &'a [u8] {
        let bytes = match node.mode & S_IFMT {
            S_IFREG => part(self.files, node.link as usize + 1),
            S_IFLNK => Some(self.strings),
            _ => None,
        };
        bytes.and_then(|bytes| slice(bytes, node.offset, node.size)).unwrap_or_default()
    }

    /// What is in a folder. Anything else, also a number that is not in the tree, has nothing.
    pub fn children(&self, ino: Ino) -> Range<Ino> {
        match self.node(ino) {
            Some(node)
                if node.mode & S_IFMT == S_IFDIR
                    && node.offset.saturating_add(node.size) <= self.nodes.len() =>
            {
                node.offset as Ino..(node.offset + node.size) as Ino
            }
            _ => 0..0,
        }
    }

    pub fn child(&self, folder: Ino, name: &[u8]) -> Option<Ino> {
        let children = self.children(folder);
        let nodes = &self.nodes[children.start as usize..children.end as usize];
        let index = nodes.binary_search_by(|node| self.name(node).cmp(name)).ok()?;
        Some(children.start + index as Ino)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use alloc::vec::Vec;

    /// The files of an image with `/bin/sh`, which has "hello", and the link `/link` to `bin/sh`.
    pub fn example() -> Vec<usize> {
        let node = |mode, name: Range<u32>, link, offset, size| {
            let (name_offset, name_len) = (name.start, name.len() as u32);
            Node { mode, name_offset, name_len, link, offset, size, ..Node::zeroed() }
        };
        let nodes = [
            node(S_IFDIR, 0..0, 0, 1, 2),
            node(S_IFDIR, 0..3, 0, 3, 1),
            node(S_IFLNK, 6..10, 0, 0, 6),
            node(S_IFREG, 4..6, 0, 0, 5),
        ];
        let parts: [&[u8]; 6] = [
            bytemuck::cast_slice(&[24_usize, 248, 256]),
            MAGIC_AND_VERSION,
            &4_u32.to_le_bytes(),
            bytemuck::cast_slice(&nodes),
            b"bin/shlink\0\0\0\0\0\0",
            b"hello\0\0\0",
        ];
        parts.concat().chunks(8).map(bytemuck::pod_read_unaligned).collect()
    }

    #[test]
    fn a_file_is_found_by_its_names() {
        let files = example();
        let tree = Tree::parse(bytemuck::cast_slice(&files)).unwrap();
        let file = tree.child(tree.child(0, b"bin").unwrap(), b"sh").unwrap();
        assert_eq!(tree.contents(tree.node(file).unwrap()), b"hello");
        assert_eq!(tree.child(0, b"sh"), None);
    }
}
