//! A plugin's maps. Workers share one and may change its values; an edit of its keys is made on a copy.

use crate::CowMap;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The kernel's numbers for the kinds of map.
pub(crate) const HASH: u32 = 1;
pub(crate) const ARRAY: u32 = 2;
pub(crate) const PREFIXES: u32 = 11;
/// A length of 32 bits, then an IPv6 address.
pub(crate) const PREFIX_SIZE: usize = 20;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Shape {
    pub name: String,
    pub kind: u32,
    pub key_size: usize,
    pub value_size: usize,
    pub max_entries: usize,
    /// As the source names them.
    pub key_type: String,
    pub value_type: String,
    /// Of an array that stands for a section of globals.
    pub initial: Vec<u8>,
}

impl Shape {
    pub fn is_section(&self) -> bool {
        self.name.starts_with('.')
    }
}

#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error("a key or a value has the wrong size")]
    Size,
    #[error("it holds at most {0} entries")]
    Full(usize),
    #[error("its indices end at {0}")]
    Index(usize),
    #[error("it has no such key")]
    Missing,
}

/// A number that no other call gives, and never 0.
pub(super) fn new_revision() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone)]
struct Entry {
    value: Arc<[AtomicU64]>,
    /// The revision with which the operator added the key, and that of the last change of its value.
    added: u64,
    revision: u64,
}

impl Entry {
    fn words(&self) -> impl Iterator<Item = u64> {
        self.value.iter().map(|word| word.load(Relaxed))
    }
}

#[derive(Clone)]
pub struct Map {
    pub shape: Shape,
    entries: CowMap<Box<[u8]>, Entry>,
    /// The prefix lengths that have been in use, the longest first.
    lengths: Vec<u32>,
    revision: u64,
}

fn split(key: &[u8]) -> Option<(u32, u128)> {
    let (len, address) = key.split_first_chunk()?;
    Some((u32::from_le_bytes(*len), u128::from_be_bytes(address.try_into().ok()?)))
}

fn prefix(len: u32, address: u128) -> [u8; PREFIX_SIZE] {
    let mut key = [0; PREFIX_SIZE];
    key[..4].copy_from_slice(&len.to_le_bytes());
    key[4..].copy_from_slice(&(address & !u128::MAX.unbounded_shr(len)).to_be_bytes());
    key
}

fn words(value: &[u8], size: usize) -> Arc<[AtomicU64]> {
    let byte = |at: usize| value.get(at).copied().unwrap_or(0);
    (0..size.div_ceil(8))
        .map(|word| u64::from_le_bytes(std::array::from_fn(|n| byte(word * 8 + n))).into())
        .collect()
}

impl Map {
    pub fn new(shape: Shape) -> Self {
        let mut entries = CowMap::new(shape.max_entries);
        let count = if shape.kind == ARRAY { shape.max_entries as u32 } else { 0 };
        for index in 0..count {
            let (value, revision) = (words(&shape.initial, shape.value_size), new_revision());
            entries.insert(index.to_le_bytes().into(), Entry { value, added: revision, revision });
        }
        Self { entries, lengths: Vec::new(), revision: new_revision(), shape }
    }

    /// For a map that replaces `old`: an entry that is the same in both does not count as changed.
    pub fn inherit(&mut self, old: &Self) {
        for (key, before) in old.entries.iter() {
            if let Some(entry) = self.entries.get(key).filter(|it| it.words().eq(before.words())) {
                self.entries.insert(key.clone(), Entry { added: entry.added, ..before.clone() });
            }
        }
    }

    /// Changes with each of the operator's edits.
    pub(super) fn revision(&self) -> u64 {
        self.revision
    }

    /// Changes when an edit changes what `find` gives for the key.
    pub(super) fn revision_of(&self, key: &[u8]) -> u64 {
        self.find(key).and_then(|entry| self.entries.by_number(entry)).map_or(0, |it| it.revision)
    }

    /// The number of the key's entry.
    pub fn find(&self, key: &[u8]) -> Option<usize> {
        if self.shape.kind != PREFIXES {
            return self.entries.number_of(key);
        }
        let (longest, address) = split(key)?;
        let mut lengths = self.lengths.iter().filter(|&&len| len <= longest);
        lengths.find_map(|&len| self.entries.number_of(&prefix(len, address)[..]))
    }

    pub fn value(&self, entry: usize) -> Option<&[AtomicU64]> {
        self.entries.by_number(entry).map(|entry| &*entry.value)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// In the order in which their keys were added.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], Vec<u8>)> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.added);
        entries.into_iter().map(|(key, entry)| {
            let bytes = entry.words().flat_map(u64::to_le_bytes);
            (&**key, bytes.take(self.shape.value_size).collect())
        })
    }

    fn own_key(&self, key: &[u8]) -> Result<Box<[u8]>, MapError> {
        match split(key).filter(|&(len, _)| len <= 128) {
            Some((len, address)) if self.shape.kind == PREFIXES => Ok(prefix(len, address).into()),
            _ if self.shape.kind == PREFIXES || key.len() != self.shape.key_size => {
                Err(MapError::Size)
            }
            _ => Ok(key.into()),
        }
    }

    pub fn set(&mut self, key: &[u8], value: &[u8]) -> Result<(), MapError> {
        let (key, most) = (self.own_key(key)?, self.shape.max_entries);
        if value.len() != self.shape.value_size {
            return Err(MapError::Size);
        }
        let old = self.entries.get(&key);
        if self.len() == most && old.is_none() {
            return Err(if self.shape.kind == ARRAY {
                MapError::Index(most - 1)
            } else {
                MapError::Full(most)
            });
        }
        if let (PREFIXES, Some((len, _))) = (self.shape.kind, split(&key))
            && let Err(at) = self.lengths.binary_search_by(|other| len.cmp(other))
        {
            self.lengths.insert(at, len);
        }
        let revision = new_revision();
        let added = old.map_or(revision, |old| old.added);
        let entry = Entry { value: words(value, value.len()), added, revision };
        if old.is_none_or(|old| old.words().ne(entry.words())) {
            self.entries.insert(key, entry);
            self.revision = revision;
        }
        Ok(())
    }

    /// An array's entry goes back to zero.
    pub fn remove(&mut self, key: &[u8]) -> Result<(), MapError> {
        if self.shape.kind == ARRAY {
            return self.set(key, &vec![0; self.shape.value_size]);
        }
        self.entries.remove(&self.own_key(key)?).ok_or(MapError::Missing)?;
        self.revision = new_revision();
        Ok(())
    }
}
