//! How `/data` lies in a key's store, and the entries of the host's calls.
//! `edgectl/_internal/stored_files.py` describes the layout.

use crate::fs::{DATA, Ino};
use crate::host::abi;
use alloc::{collections::VecDeque, vec, vec::Vec};

pub const VERSION: u32 = 1;
pub const BLOCK: usize = 4096;
pub const MAX_FILE_SIZE: usize = 1 << 40;

/// The name of the version's entry, and the prefix of all entries but blocks.
pub const METADATA: &[u8] = b"\0m";
const INODE: &[u8] = b"\0mi";
const NAME: &[u8] = b"\0mn";
const BLOCKS: &[u8] = b"\0s";

const NUMBER_SIZE: usize = size_of::<u32>();
/// A mode, a size and a time.
const ATTRIBUTES_SIZE: usize = 20;
pub const EXTENT_SIZE: usize = 16;

/// How much of `storage` each kind of entry takes, without its part of varying length.
pub const VERSION_COST: usize = abi::ENTRY_COST + METADATA.len() + NUMBER_SIZE;
pub const INODE_COST: usize = abi::ENTRY_COST + INODE.len() + NUMBER_SIZE + ATTRIBUTES_SIZE;
pub const NAME_COST: usize = abi::ENTRY_COST + NAME.len() + 2 * NUMBER_SIZE;
pub const BLOCK_COST: usize = abi::ENTRY_COST + BLOCKS.len() + 2 * NUMBER_SIZE;

/// An inode's number in the store.
pub fn number(ino: Ino) -> [u8; NUMBER_SIZE] {
    (ino - DATA).to_be_bytes()
}

pub fn parse_number(bytes: &[u8]) -> Option<Ino> {
    DATA.checked_add(u32::from_be_bytes(bytes.try_into().ok()?))
}

pub fn inode_name(ino: Ino) -> Vec<u8> {
    [INODE, &number(ino)].concat()
}

/// The name of the entry for what a folder has under `name`.
pub fn child_name(folder: Ino, name: &[u8]) -> Vec<u8> {
    [NAME, &number(folder), name].concat()
}

pub fn blocks_prefix(ino: Ino) -> Vec<u8> {
    [BLOCKS, &number(ino)].concat()
}

pub fn block_name(ino: Ino, index: usize) -> Vec<u8> {
    [BLOCKS, &number(ino), &(index as u32).to_be_bytes()].concat()
}

/// What an entry is, by its name.
pub enum Name<'a> {
    Version,
    Inode(Ino),
    Child { folder: Ino, name: &'a [u8] },
    Block { ino: Ino, index: usize },
}

impl<'a> Name<'a> {
    pub fn parse(name: &'a [u8]) -> Option<Self> {
        if let Some(number) = name.strip_prefix(INODE) {
            Some(Self::Inode(parse_number(number)?))
        } else if let Some(rest) = name.strip_prefix(NAME) {
            let (folder, name) = rest.split_at_checked(NUMBER_SIZE)?;
            Some(Self::Child { folder: parse_number(folder)?, name })
        } else if let Some(rest) = name.strip_prefix(BLOCKS) {
            let (number, index) = rest.split_at_checked(NUMBER_SIZE)?;
            let index = u32::from_be_bytes(index.try_into().ok()?) as usize;
            Some(Self::Block { ino: parse_number(number)?, index })
        } else {
            (name == METADATA).then_some(Self::Version)
        }
    }
}

/// The value of an inode's entry.
pub struct Record<'a> {
    pub mode: u32,
    pub size: usize,
    pub mtime_ns: i64,
    /// A link's target, or a file's extents.
    pub rest: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn parse(value: &'a [u8]) -> Option<Self> {
        let (mode, value) = value.split_first_chunk()?;
        let (size, value) = value.split_first_chunk()?;
        let (mtime, rest) = value.split_first_chunk()?;
        let (mode, size) = (u32::from_be_bytes(*mode), usize::from_be_bytes(*size));
        let mtime_ns = i64::from_be_bytes(*mtime);
        (size <= MAX_FILE_SIZE).then_some(Self { mode, size, mtime_ns, rest })
    }

    pub fn pack(&self) -> Vec<u8> {
        let (size, mtime) = (self.size.to_be_bytes(), self.mtime_ns.to_be_bytes());
        [&self.mode.to_be_bytes()[..], &size, &mtime, self.rest].concat()
    }
}

/// The body of a `CALL_READ`.
pub fn read_request(prefix: &[u8], after: &[u8], limit: u32) -> Vec<u8> {
    let (flags, prefix_len) = (0_u16.to_le_bytes(), (prefix.len() as u16).to_le_bytes());
    [&flags[..], &prefix_len, &limit.to_le_bytes(), prefix, after].concat()
}

/// The answer to a read or a commit: `struct abi_listing`, and its entries.
pub struct Listing<'a> {
    pub used: usize,
    pub limit: usize,
    pub has_more: bool,
    /// Each name and value.
    pub entries: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Listing<'a> {
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let (used, body) = body.split_first_chunk()?;
        let (limit, body) = body.split_first_chunk()?;
        let (count, body) = body.split_first_chunk()?;
        let (has_more, mut body) = body.split_first_chunk()?;
        let next_entry = |_| {
            let (&[_, _, a, b, c, d, e, f], rest) = body.split_first_chunk()?;
            let (name, rest) = rest.split_at_checked(u16::from_le_bytes([a, b]).into())?;
            let (value, rest) = rest.split_at_checked(u32::from_le_bytes([c, d, e, f]) as usize)?;
            body = rest;
            Some((name, value))
        };
        Some(Self {
            used: usize::from_le_bytes(*used),
            limit: usize::from_le_bytes(*limit),
            has_more: u32::from_le_bytes(*has_more) != 0,
            entries: (0..u32::from_le_bytes(*count)).map(next_entry).collect::<Option<_>>()?,
        })
    }
}

/// The bodies of the `CALL_WRITE`s of one transaction.
#[derive(Default)]
pub struct Transaction {
    pub parts: VecDeque<Vec<u8>>,
}

impl Transaction {
    fn add(&mut self, operation: usize, name: &[u8], value: &[u8]) {
        let (operation, name_len) = (operation as u16, name.len() as u16);
        let value_len = (value.len() as u32).to_le_bytes();
        let pieces =
            [&operation.to_le_bytes()[..], &name_len.to_le_bytes(), &value_len, name, value];
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        // A part's first byte says whether another follows.
        match self.parts.back_mut() {
            Some(last) if last.len() + len <= abi::MAX_LEN => {}
            Some(last) => {
                last[0] = 1;
                last.shrink_to_fit();
                self.parts.push_back(vec![0]);
            }
            None => self.parts.push_back(vec![0]),
        }
        if let Some(last) = self.parts.back_mut() {
            pieces.iter().for_each(|piece| last.extend_from_slice(piece));
        }
    }

    pub fn put(&mut self, name: &[u8], value: &[u8]) {
        self.add(abi::WRITE_PUT, name, value);
    }

    pub fn delete(&mut self, name: &[u8]) {
        self.add(abi::WRITE_DELETE, name, &[]);
    }

    pub fn delete_prefix(&mut self, prefix: &[u8]) {
        self.add(abi::WRITE_DELETE_PREFIX, prefix, &[]);
    }
}
