//! Packs a program's files as a cpio archive in the "newc" format, which Unikraft unpacks into
//! memory as it boots. The host only writes this archive, so a hostile name reaches no host file.

use super::tree::Tree;
use std::io::{self, Write};

/// More than half of the most memory that a guest can have. This also ends a walk of a tree that
/// has a cycle.
const MAX_SIZE: usize = 2 << 30;
const MAX_MEMBERS: usize = 1 << 20;
const MAX_PATH: usize = 4000;
const ALIGNMENT: usize = 4;

struct Archive<'a, W> {
    out: &'a mut W,
    size: usize,
    members: usize,
}

impl<W: Write> Archive<'_, W> {
    fn write_padded(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let padding = &[0; ALIGNMENT][..len.next_multiple_of(ALIGNMENT) - len];
        self.size += len + padding.len();
        if self.size > MAX_SIZE {
            return Err(io::Error::other(format!("they take over {} GiB", MAX_SIZE >> 30)));
        }
        parts.iter().chain([&padding]).try_for_each(|part| self.out.write_all(part))
    }

    fn add(&mut self, path: &[u8], mode: u32, mtime: u32, contents: &[u8]) -> io::Result<()> {
        self.members += 1;
        if self.members > MAX_MEMBERS || path.len() > MAX_PATH {
            return Err(io::Error::other("they are too many, or a path is too long"));
        }
        let (inode, size, name_size) = (self.members, contents.len(), path.len() + 1);
        // The zeros are the owner and the group, the four device numbers, and the checksum.
        let header = format!(
            "070701{inode:08x}{mode:08x}{0:016}{1:08x}{mtime:08x}{size:08x}{0:032}{name_size:08x}{0:08}",
            0, 1
        );
        self.write_padded(&[header.as_bytes(), path, b"\0"])?;
        self.write_padded(&[contents])
    }
}

/// Writes the tree, with `/tmp` and the working folder `cwd`. Returns the archive's size.
pub(super) fn write(tree: &Tree, cwd: &str, out: &mut impl Write) -> io::Result<usize> {
    let mut archive = Archive { out, size: 0, members: 0 };
    // These come first, so that whatever the tree has in their place replaces them.
    for folder in ["/tmp", cwd] {
        let mut path = Vec::new();
        for name in folder.split('/').filter(|name| !name.is_empty()) {
            path.push(name);
            archive.add(path.join("/").as_bytes(), libc::S_IFDIR | 0o777, 0, &[])?;
        }
    }

    let mut path = Vec::new();
    // For each folder that is being listed: its remaining children, and the length of its path.
    let mut folders = vec![(tree.node(0)?.children(), 0)];
    while let Some((children, path_len)) = folders.last_mut() {
        let Some(index) = children.next() else {
            folders.pop();
            continue;
        };
        let node = tree.node(index)?;
        path.truncate(*path_len);
        path.extend(tree.name(node)?.iter().take(MAX_PATH + 1));
        archive.add(&path, node.mode, node.mtime as u32, tree.contents(node)?)?;
        if node.is_folder() {
            path.push(b'/');
            folders.push((node.children(), path.len()));
        }
    }
    archive.add(b"TRAILER!!!", 0, 0, &[])?;
    Ok(archive.size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Files;

    /// The tree of `/etc`, `/etc/hosts` and the link `/etc/link`. `children` is where `/etc`'s start.
    fn encoded_tree(children: u32) -> Vec<u8> {
        let (folder, file, link) = (libc::S_IFDIR, libc::S_IFREG, libc::S_IFLNK);
        let nodes: [[u32; 12]; 4] = [
            [folder, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0],
            [folder, 0, 0, 0, 3, 0, children, 0, 2, 0, 0, 0],
            [file, 0, 0, 3, 5, 0, 2, 0, 4, 0, 0, 0],
            [link, 0, 0, 8, 4, 0, 3, 0, 5, 0, 0, 0],
        ];
        [b"edgetree\x01\0\0\0\x04\0\0\0", bytemuck::bytes_of(&nodes), b"etchostslink"].concat()
    }

    fn tree(encoded: &[u8]) -> Tree {
        Tree::map(&Files::new(&[encoded, b"..text.."]).unwrap()).unwrap()
    }

    #[test]
    fn a_folder_that_holds_itself_is_refused() {
        assert_eq!(tree(&encoded_tree(2)).read("/etc/hosts").unwrap(), b"text");
        assert!(write(&tree(&encoded_tree(2)), "/", &mut io::sink()).is_ok());
        assert!(write(&tree(&encoded_tree(1)), "/", &mut io::sink()).is_err());
    }

    #[test]
    fn a_damaged_tree_causes_no_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..3000 {
            let mut encoded = encoded_tree(2);
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..encoded.len());
                encoded[at] = random.choice([0, 1, 2, 0x80, 0xff]).unwrap();
            }
            let tree = tree(&encoded);
            let _ = tree.read("/etc/hosts");
            let mut archive = Vec::new();
            match write(&tree, "/a/b", &mut archive) {
                Ok(size) => assert_eq!(size, archive.len()),
                Err(_) => refused += 1,
            }
        }
        assert!((300..2700).contains(&refused), "{refused}");
    }
}
