//! A stretch of a partition's log, as it is written: the records, and the spool that holds them.
//!
//! A record says what changed, and not why, so replaying it needs no limit, quota or clock.
//! `docs/storage.md` gives the bytes.

use super::entries::Change;
use super::objects::MAX_OBJECT_SIZE;
use super::records::{Head, KeyId, Use};
use super::{Error, Result};
use crate::keys::{self, Key, KeyKind};
use anyhow::{Context, anyhow};
use mma::abi;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// A journal that has more than this in memory writes it to its file.
const MAX_IN_MEMORY: usize = 256 << 10;
const MAX_RECORD_SIZE: usize = 64 + abi::MAX_NAME + abi::MAX_VALUE;

const COMMIT: u8 = 1;
const CHANGE: u8 = 2;
const HEAD: u8 = 3;
const USE: u8 = 4;

#[derive(Clone, Copy)]
pub(super) enum Record<'a> {
    /// Begins the commit with this number. A partition's first is 1.
    Commit(u64),
    Change(KeyId, Change<'a>),
    /// A key whose size is 0 has no head.
    Head {
        kind: KeyKind,
        text: &'a [u8],
        head: Head,
    },
    Use(KeyId, Use),
}

pub(super) fn append_numbers(bytes: &mut Vec<u8>, numbers: &[u64]) {
    bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
}

pub(super) fn take_numbers<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    let (numbers, _) = bytes.split_off(..N * size_of::<u64>())?.as_chunks();
    Some(std::array::from_fn(|index| u64::from_le_bytes(numbers[index])))
}

/// The same for sizes, counts and times, which are cut so that no sum of them overflows.
pub(super) fn take_amounts<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    Some(take_numbers(bytes)?.map(|number| number.min(1 << 48)))
}

pub(super) fn logged_key(kind: KeyKind, text: &[u8]) -> Result<Key> {
    Ok(Key::new(kind, text).context("its log is damaged: a key is not valid")?)
}

impl<'a> Record<'a> {
    pub(super) fn head(key: &'a Key, head: Option<Head>) -> Self {
        Self::Head { kind: key.kind(), text: key.text().as_bytes(), head: head.unwrap_or_default() }
    }

    /// The key that the record is about.
    pub(super) fn id(&self) -> Result<Option<KeyId>> {
        Ok(match *self {
            Self::Commit(_) => None,
            Self::Change(id, _) | Self::Use(id, _) => Some(id),
            Self::Head { kind, text, .. } => Some(KeyId::of(&logged_key(kind, text)?)),
        })
    }

    fn append_to(self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.extend([0; size_of::<u32>()]);
        match self {
            Self::Commit(number) => {
                bytes.push(COMMIT);
                append_numbers(bytes, &[number]);
            }
            Self::Change(id, change) => {
                bytes.push(CHANGE);
                bytes.extend(id.0);
                change.append_to(bytes);
            }
            Self::Head { kind, text, head } => {
                let Head { size, used_s, expires_s, spared_s, queued_s } = head;
                bytes.push(HEAD);
                append_numbers(bytes, &[size, used_s, expires_s, spared_s, queued_s]);
                bytes.push(kind as u8);
                bytes.extend_from_slice(text);
            }
            Self::Use(id, Use { used_s, expires_s }) => {
                bytes.push(USE);
                bytes.extend(id.0);
                append_numbers(bytes, &[used_s, expires_s]);
            }
        }
        let len = (bytes.len() - start - size_of::<u32>()) as u32;
        bytes[start..][..size_of::<u32>()].copy_from_slice(&len.to_le_bytes());
    }

    /// Takes the first record off `bytes`, if they have all of it.
    pub(super) fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>> {
        let Some((&len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(len) as usize;
        let damaged = || anyhow!("its log is damaged: a record is not valid");
        if len > MAX_RECORD_SIZE {
            return Err(damaged().into());
        }
        let Some((body, rest)) = rest.split_at_checked(len) else { return Ok(None) };
        *bytes = rest;
        Ok(Some(Self::parse(body).ok_or_else(damaged)?))
    }

    fn parse(mut body: &'a [u8]) -> Option<Self> {
        let body = &mut body;
        let take_id =
            |body: &mut &[u8]| Some(KeyId(body.split_off(..size_of::<KeyId>())?.try_into().ok()?));
        let record = match *body.split_off_first()? {
            COMMIT => Self::Commit(take_numbers::<1>(body)?[0]),
            CHANGE => {
                let id = take_id(body)?;
                let change;
                (change, *body) = Change::parse(body)?;
                Self::Change(id, change)
            }
            HEAD => {
                let [size, used_s, expires_s, spared_s, queued_s] = take_amounts(body)?;
                let head = Head { size, used_s, expires_s, spared_s, queued_s };
                let kind = KeyKind::from_repr(*body.split_off_first()?)?;
                Self::Head { kind, text: std::mem::take(body), head }
            }
            USE => {
                let id = take_id(body)?;
                let [used_s, expires_s] = take_amounts(body)?;
                Self::Use(id, Use { used_s, expires_s })
            }
            _ => return None,
        };
        body.is_empty().then_some(record)
    }
}

/// Records of one partition. A long journal is mostly in a file without a name.
pub(super) struct Journal {
    partition: u8,
    folder: PathBuf,
    file: Option<File>,
    /// The bytes in the file, which come before `recent`.
    spooled: u64,
    recent: Vec<u8>,
}

fn disk_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            Error::DiskFull
        }
        _ => anyhow!("cannot use a scratch file: {error}").into(),
    }
}

impl Journal {
    pub(super) fn new(partition: u8, folder: &Path) -> Self {
        Self { partition, folder: folder.into(), file: None, spooled: 0, recent: Vec::new() }
    }

    pub(super) fn len(&self) -> u64 {
        self.spooled + self.recent.len() as u64
    }

    /// Fails if the record is of a key in another partition.
    pub(super) fn add(&mut self, record: Record) -> Result<()> {
        if record.id()?.is_some_and(|id| id.partition() != self.partition) {
            return Err(anyhow!("one change cannot span two partitions of a chain's keys").into());
        }
        record.append_to(&mut self.recent);
        self.spool()
    }

    /// Adds bytes of the same partition's log.
    pub(super) fn extend(&mut self, bytes: &[u8]) -> Result<()> {
        self.recent.extend_from_slice(bytes);
        self.spool()
    }

    fn spool(&mut self) -> Result<()> {
        if self.recent.len() <= MAX_IN_MEMORY {
            return Ok(());
        }
        let file = match &self.file {
            Some(file) => file,
            None => {
                let path = self.folder.join(format!("@{}", hex::encode(keys::random::<8>()?)));
                let file =
                    File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
                let file = file.map_err(disk_error)?;
                fs::remove_file(path).map_err(disk_error)?;
                self.file.insert(file)
            }
        };
        file.write_all_at(&self.recent, self.spooled).map_err(disk_error)?;
        self.spooled += self.recent.len() as u64;
        self.recent.clear();
        Ok(())
    }

    pub(super) fn truncate(&mut self, len: u64) {
        self.spooled = self.spooled.min(len);
        self.recent.truncate((len - self.spooled) as usize);
    }

    /// The bytes in order, `MAX_OBJECT_SIZE` at a time. A record may span two parts.
    pub(super) fn parts(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        (0..self.len()).step_by(MAX_OBJECT_SIZE).map(|start| {
            let end = self.len().min(start + MAX_OBJECT_SIZE as u64);
            let mut part = Vec::new();
            part.try_reserve_exact((end - start) as usize).or(Err(Error::NoMemory))?;
            part.resize(self.spooled.min(end).saturating_sub(start) as usize, 0);
            if let Some(file) = &self.file {
                file.read_exact_at(&mut part, start).map_err(disk_error)?;
            }
            let [from, to] = [start, end].map(|at| at.saturating_sub(self.spooled) as usize);
            part.extend_from_slice(&self.recent[from..to]);
            Ok(part)
        })
    }
}
