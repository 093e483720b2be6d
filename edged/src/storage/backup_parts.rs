//! Turns a backup into parts, which a host pool's owners restore, and their parts into a backup. A
//! part is a backup of some partitions' keys, whose secret and logouts mean nothing.

use super::entries::Change;
use super::files::{Format, Input, Output};
use super::records::Use;
use crate::keys::{Key, Logout, Partition, SessionSecret};
use anyhow::Result;
use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};

/// What a backup has besides its keys.
#[derive(Default)]
pub(crate) struct BackupHeader {
    pub secret: SessionSecret,
    pub logouts: Vec<Logout>,
}

pub(super) fn open(path: &Path) -> Result<(Input, BackupHeader)> {
    let mut input = Input::open(path, Format::Backup)?;
    let header = BackupHeader { secret: input.array()?, logouts: input.logouts()? };
    Ok((input, header))
}

fn create(path: &Path, header: &BackupHeader) -> Result<Output> {
    let mut output = Output::create(path, Format::Backup)?;
    output.bytes(&header.secret)?;
    output.logouts(&header.logouts)?;
    Ok(output)
}

fn copy_key(input: &mut Input, key: &Key, key_use: Use, output: &mut Output) -> Result<()> {
    output.begin_key(key, key_use)?;
    while let Some(Change::Put { name, value }) = input.entry()? {
        output.entry(name, value)?;
    }
    output.end_key()
}

/// Checks a whole backup, and writes a part for each partition that has keys, named by its number.
/// Returns the backup's header, and how many keys each of those partitions has.
pub(crate) fn split(
    path: &Path,
    folder: &Path,
) -> Result<(BackupHeader, BTreeMap<Partition, u64>)> {
    let (mut input, header) = open(path)?;
    let (mut outputs, mut counts) = (BTreeMap::new(), BTreeMap::new());
    while let Some((key, key_use)) = input.key()? {
        let output = match outputs.entry(key.partition()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let path = folder.join(key.partition().to_string());
                entry.insert(create(&path, &BackupHeader::default())?)
            }
        };
        copy_key(&mut input, &key, key_use, output)?;
        *counts.entry(key.partition()).or_default() += 1;
    }
    outputs.into_values().try_for_each(Output::finish)?;
    Ok((header, counts))
}

/// Checks the parts, writes a backup of all their keys, and returns the number of keys.
pub(crate) fn join(header: &BackupHeader, parts: &[PathBuf], path: &Path) -> Result<u64> {
    let mut output = create(path, header)?;
    let mut count = 0;
    for part in parts {
        let (mut input, _) = open(part)?;
        while let Some((key, key_use)) = input.key()? {
            copy_key(&mut input, &key, key_use, &mut output)?;
            count += 1;
        }
    }
    output.finish()?;
    Ok(count)
}
