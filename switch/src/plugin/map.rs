//! A plugin's maps: hash tables, arrays and tables of address prefixes.
//!
//! All workers share a map. A plugin may change its values in place, since those are atomic words.
//! The operator's edits, which alone add and remove keys, are made on a copy that replaces the map.
//! Each edit gets a *revision*, a number that is never used again. The lookup stores the plugin's
//! answer for each flow, and tells by revisions whether that answer is still valid.

use crate::CowMap;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// The kernel's numbers for the kinds of map. `PREFIXES` is its longest-prefix-match trie.
pub(crate) const HASH: u32 = 1;
pub(crate) const ARRAY: u32 = 2;
pub(crate) const PREFIXES: u32 = 11;
/// The size of a key in a map of prefixes: a 32-bit length, and then an IPv6 address.
pub(crate) const PREFIX_SIZE: usize = 20;

/// A map's declaration.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Shape {
    pub name: String,
    /// `HASH`, `ARRAY` or `PREFIXES`. A program that runs only in the kernel may have other kinds.
    pub kind: u32,
    pub key_size: usize,
    pub value_size: usize,
    pub max_entries: usize,
    /// The C types of keys and values, as the plugin's source names them.
    pub key_type: String,
    pub value_type: String,
    /// The first contents of an array that stands for a section of globals. Otherwise it is empty.
    pub initial: Vec<u8>,
}

impl Shape {
    /// Whether the map stands for a section of the program's globals, such as `.data`.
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

/// Returns a revision number that is unique in this process, and never 0.
pub(super) fn new_revision() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// Says whether the plugin has written to a value since `Map::forget_writes`.
#[derive(Default)]
struct Written(AtomicBool);

impl Written {
    fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// It stores only a change, so that workers do not contend for the cache line.
    fn set(&self, is_written: bool) {
        if self.get() != is_written {
            self.0.store(is_written, Relaxed);
        }
    }
}

impl Clone for Written {
    fn clone(&self) -> Self {
        Self(self.get().into())
    }
}

#[derive(Clone)]
struct Entry {
    value: Arc<[AtomicU64]>,
    /// The revision at which the key was added, which gives the order of `Map::entries`.
    added: u64,
    /// The revision at which the operator last changed the value.
    revision: u64,
    written: Written,
}

impl Entry {
    fn new(value: Arc<[AtomicU64]>, added: u64, revision: u64) -> Self {
        Self { value, added, revision, written: Written::default() }
    }

    fn bytes(&self, size: usize) -> Vec<u8> {
        self.words().flat_map(u64::to_le_bytes).take(size).collect()
    }

    fn words(&self) -> impl Iterator<Item = u64> {
        self.value.iter().map(|word| word.load(Relaxed))
    }
}

#[derive(Clone)]
pub struct Map {
    pub shape: Shape,
    entries: CowMap<Box<[u8]>, Entry>,
    /// In a map of prefixes: every length that has been in use, the longest first.
    lengths: Vec<u32>,
    /// The revision of the operator's last edit.
    revision: u64,
    /// Set if any entry's is.
    written: Written,
}

/// A key of a map of prefixes.
#[derive(Clone, Copy)]
struct Prefix {
    len: u32,
    address: u128,
}

impl Prefix {
    fn parse(key: &[u8]) -> Option<Self> {
        let (len, address) = key.split_first_chunk()?;
        let address = u128::from_be_bytes(address.try_into().ok()?);
        Some(Self { len: u32::from_le_bytes(*len), address })
    }

    /// Encodes the prefix, with the address's bits beyond its length cleared.
    fn to_key(self) -> [u8; PREFIX_SIZE] {
        let network = self.address & !u128::MAX.unbounded_shr(self.len);
        let mut key = [0; PREFIX_SIZE];
        key[..4].copy_from_slice(&self.len.to_le_bytes());
        key[4..].copy_from_slice(&network.to_be_bytes());
        key
    }
}

/// Makes the atomic words for a value of `size` bytes. It starts with `bytes`, and the rest is
/// zero.
fn to_words(bytes: &[u8], size: usize) -> Arc<[AtomicU64]> {
    let byte = |at: usize| bytes.get(at).copied().unwrap_or(0);
    let word = |index: usize| u64::from_le_bytes(std::array::from_fn(|n| byte(index * 8 + n)));
    (0..size.div_ceil(8)).map(|index| AtomicU64::new(word(index))).collect()
}

impl Map {
    /// Makes a map. An array has all its entries from the start, and any other map is empty.
    pub fn new(shape: Shape) -> Self {
        let mut entries = CowMap::new(shape.max_entries);
        if shape.kind == ARRAY {
            for index in 0..shape.max_entries as u32 {
                let value = to_words(&shape.initial, shape.value_size);
                let revision = new_revision();
                entries.insert(index.to_le_bytes().into(), Entry::new(value, revision, revision));
            }
        }
        Self {
            entries,
            lengths: Vec::new(),
            revision: new_revision(),
            written: Written::default(),
            shape,
        }
    }

    /// For a map that replaces `old`: takes over each old entry whose key and value are the same in
    /// both, so that the answers which depend on that entry stay valid.
    pub fn inherit(&mut self, old: &Self) {
        for (key, old_entry) in old.entries.iter() {
            if let Some(entry) = self.entries.get(key)
                && entry.words().eq(old_entry.words())
            {
                self.entries.insert(key.clone(), Entry { added: entry.added, ..old_entry.clone() });
            }
        }
    }

    /// The map's revision, which changes with each of the operator's edits.
    pub(super) fn revision(&self) -> u64 {
        self.revision
    }

    /// The revision of the entry that `find` gives for the key, or 0 if it gives none.
    pub(super) fn revision_of(&self, key: &[u8]) -> u64 {
        let entry = self.find(key).and_then(|number| self.entries.by_number(number));
        entry.map_or(0, |entry| entry.revision)
    }

    /// Returns the number of the key's entry, for `value`. In a map of prefixes, that is the entry
    /// with the longest prefix that contains the key.
    pub fn find(&self, key: &[u8]) -> Option<usize> {
        if self.shape.kind != PREFIXES {
            return self.entries.number_of(key);
        }
        let wanted = Prefix::parse(key)?;
        let mut lengths = self.lengths.iter().filter(|&&len| len <= wanted.len);
        lengths.find_map(|&len| self.entries.number_of(&Prefix { len, ..wanted }.to_key()[..]))
    }

    /// The value of the entry with this number, as little-endian words.
    pub fn value(&self, entry: usize) -> Option<&[AtomicU64]> {
        self.entries.by_number(entry).map(|entry| &*entry.value)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Yields each key with a copy of its value, in the order in which the keys were added.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], Vec<u8>)> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.added);
        entries.into_iter().map(|(key, entry)| (&**key, entry.bytes(self.shape.value_size)))
    }

    /// Records that the plugin writes to the entry with this number.
    pub(super) fn mark_written(&self, entry: usize) {
        if let Some(entry) = self.entries.by_number(entry) {
            entry.written.set(true);
            self.written.set(true);
        }
    }

    /// Starts `written_entries` afresh. It may miss the writes of a run that is under way.
    pub fn forget_writes(&self) {
        self.written.set(false);
        self.entries.iter().for_each(|(_, entry)| entry.written.set(false));
    }

    /// As `entries`, but in any order, and only those that the plugin has written to since
    /// `forget_writes`. The operator must have made no edit since then.
    pub fn written_entries(&self) -> impl Iterator<Item = (&[u8], Vec<u8>)> {
        let entries = self.written.get().then(|| self.entries.iter()).into_iter().flatten();
        let written = entries.filter(|(_, entry)| entry.written.get());
        written.map(|(key, entry)| (&**key, entry.bytes(self.shape.value_size)))
    }

    /// Changes a value in place, as the plugin would. That is no edit, so answers stay valid.
    pub fn overwrite(&self, key: &[u8], value: &[u8]) -> Result<(), MapError> {
        let entry = self.entries.get(key).ok_or(MapError::Missing)?;
        for (word, bytes) in entry.value.iter().zip(value.chunks(size_of::<u64>())) {
            word.store(bytes.iter().rfold(0, |sum, &byte| (sum << 8) | u64::from(byte)), Relaxed);
        }
        Ok(())
    }

    /// Checks a key from the operator, and returns it in the form in which it is stored.
    fn stored_key(&self, key: &[u8]) -> Result<Box<[u8]>, MapError> {
        if self.shape.kind == PREFIXES {
            let prefix = Prefix::parse(key).filter(|prefix| prefix.len <= u128::BITS);
            return Ok(prefix.ok_or(MapError::Size)?.to_key().into());
        }
        if key.len() != self.shape.key_size {
            return Err(MapError::Size);
        }
        Ok(key.into())
    }

    /// Adds a key or changes its value. Setting the value that a key already has is not an edit.
    pub fn set(&mut self, key: &[u8], value: &[u8]) -> Result<(), MapError> {
        let key = self.stored_key(key)?;
        let max_entries = self.shape.max_entries;
        if value.len() != self.shape.value_size {
            return Err(MapError::Size);
        }
        let old = self.entries.get(&key);
        if self.len() == max_entries && old.is_none() {
            return Err(if self.shape.kind == ARRAY {
                MapError::Index(max_entries - 1)
            } else {
                MapError::Full(max_entries)
            });
        }
        if self.shape.kind == PREFIXES
            && let Some(Prefix { len, .. }) = Prefix::parse(&key)
            && let Err(at) = self.lengths.binary_search_by(|other| len.cmp(other))
        {
            self.lengths.insert(at, len);
        }
        let revision = new_revision();
        let added = old.map_or(revision, |old| old.added);
        let entry = Entry::new(to_words(value, value.len()), added, revision);
        if old.is_none_or(|old| old.words().ne(entry.words())) {
            self.entries.insert(key, entry);
            self.revision = revision;
        }
        Ok(())
    }

    /// Removes a key. In an array, the key stays and its value goes back to zero.
    pub fn remove(&mut self, key: &[u8]) -> Result<(), MapError> {
        if self.shape.kind == ARRAY {
            return self.set(key, &vec![0; self.shape.value_size]);
        }
        self.entries.remove(&self.stored_key(key)?).ok_or(MapError::Missing)?;
        self.revision = new_revision();
        Ok(())
    }
}
