//! Parses the requests of `storage`, which `abi.h` defines. A guest wrote them, so any bytes may
//! come.

use super::{Error, Result};
use mma::abi;

/// The sizes of `struct abi_entry` and `struct abi_listing`.
pub(super) const ENTRY_HEADER_SIZE: usize = 8;
pub(super) const LISTING_SIZE: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change<'a> {
    Put { name: &'a [u8], value: &'a [u8] },
    Delete { name: &'a [u8] },
    DeletePrefix { prefix: &'a [u8] },
}

/// What an entry takes of its chain's `storage`.
pub(super) fn cost(name_len: usize, value_len: usize) -> u64 {
    (abi::ENTRY_COST + name_len + value_len) as u64
}

/// The three fields of a `struct abi_entry`, or of a `struct abi_read`.
pub(super) fn fields([a, b, c, d, rest @ ..]: [u8; ENTRY_HEADER_SIZE]) -> [usize; 3] {
    let last = u32::from_le_bytes(rest) as usize;
    [u16::from_le_bytes([a, b]).into(), u16::from_le_bytes([c, d]).into(), last]
}

/// Appends an entry, as a put.
pub(super) fn append(bytes: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    Change::Put { name, value }.append_to(bytes);
}

/// A `struct abi_listing`.
pub(super) fn listing(used: u64, limit: u64, count: u32, has_more: bool) -> [u8; LISTING_SIZE] {
    let last = u64::from(count) | (u64::from(has_more) << 32);
    bytemuck::cast([used, limit, last].map(u64::to_le_bytes))
}

impl<'a> Change<'a> {
    pub(super) fn append_to(self, bytes: &mut Vec<u8>) {
        let (operation, name, value) = match self {
            Self::Put { name, value } => (abi::WRITE_PUT, name, value),
            Self::Delete { name } => (abi::WRITE_DELETE, name, &[][..]),
            Self::DeletePrefix { prefix } => (abi::WRITE_DELETE_PREFIX, prefix, &[][..]),
        };
        bytes.extend((operation as u16).to_le_bytes());
        bytes.extend((name.len() as u16).to_le_bytes());
        bytes.extend((value.len() as u32).to_le_bytes());
        bytes.extend_from_slice(name);
        bytes.extend_from_slice(value);
    }

    /// Returns the first entry of `bytes`, and the bytes after it.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (&header, rest) = bytes.split_first_chunk()?;
        let [operation, name_len, value_len] = fields(header);
        let (name, rest) = rest.split_at_checked(name_len)?;
        let (value, rest) = rest.split_at_checked(value_len)?;
        let change = match operation {
            _ if name_len > abi::MAX_NAME || value_len > abi::MAX_VALUE => return None,
            abi::WRITE_PUT if name_len > 0 => Self::Put { name, value },
            abi::WRITE_DELETE if name_len > 0 && value_len == 0 => Self::Delete { name },
            abi::WRITE_DELETE_PREFIX if value_len == 0 => Self::DeletePrefix { prefix: name },
            _ => return None,
        };
        Some((change, rest))
    }
}

/// The entries of a write. The first malformed one is the last item.
pub(super) fn changes(mut bytes: &[u8]) -> impl Iterator<Item = Result<Change<'_>>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let parsed = Change::parse(bytes);
        bytes = parsed.map_or(&[], |(_, rest)| rest);
        Some(parsed.map(|(change, _)| change).ok_or(Error::Malformed))
    })
}

pub(super) struct Read<'a> {
    pub prefix: &'a [u8],
    /// Only names after this one are wanted.
    pub after: &'a [u8],
    pub is_exact: bool,
    pub wants_values: bool,
    pub max_count: usize,
}

impl<'a> Read<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&header, rest) = bytes.split_first_chunk()?;
        let [flags, prefix_len, limit] = fields(header);
        let (prefix, after) = rest.split_at_checked(prefix_len)?;
        let is_valid = flags & !(abi::READ_EXACT | abi::READ_NAMES_ONLY) == 0
            && prefix.len().max(after.len()) <= abi::MAX_NAME;
        is_valid.then_some(Self {
            prefix,
            after,
            is_exact: flags & abi::READ_EXACT != 0,
            wants_values: flags & abi::READ_NAMES_ONLY == 0,
            max_count: if limit == 0 { usize::MAX } else { limit },
        })
    }
}
