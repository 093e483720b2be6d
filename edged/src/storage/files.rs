//! The two kinds of file that carry data out of a store and into one: an *entries file* has one
//! key's entries, and a *backup* has a whole store. `docs/storage.md` gives their bytes.
//!
//! Neither depends on the engine. A tenant may have written either, so reading checks everything.

use super::entries::{self, Change, ENTRY_HEADER_SIZE};
use super::records::Use;
use crate::keys::{Key, KeyKind, Logout, Logouts};
use anyhow::{Context, Result, bail, ensure};
use mma::abi;
use ring::digest::{self, SHA256};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

const VERSION: u32 = 1;
const MAX_FIRST_LINE: u64 = 32;
/// In a backup, the end of a key's entries.
const END_OF_KEY: [u8; ENTRY_HEADER_SIZE] = [0; ENTRY_HEADER_SIZE];
/// Times in a backup are cut to this, so that no sum of times overflows.
const MAX_TIME_S: u64 = 1 << 40;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Entries,
    Backup,
}

impl Format {
    /// The file's first line is this, and then the version.
    fn prefix(self) -> &'static str {
        match self {
            Self::Entries => "edgectl-store-",
            Self::Backup => "edgectl-backup-",
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Entries => "an export of a key",
            Self::Backup => "a backup of a store",
        }
    }
}

pub(super) struct Output {
    format: Format,
    file: BufWriter<File>,
    checksum: digest::Context,
    entry: Vec<u8>,
}

impl Output {
    pub(super) fn create(path: &Path, format: Format) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        let file =
            BufWriter::new(file.with_context(|| format!("cannot write {}", path.display()))?);
        let mut output =
            Self { format, file, checksum: digest::Context::new(&SHA256), entry: Vec::new() };
        output.bytes(format!("{}{VERSION}\n", format.prefix()).as_bytes())?;
        Ok(output)
    }

    pub(super) fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum.update(bytes);
        self.file.write_all(bytes).context("cannot write the copy")
    }

    pub(super) fn entry(&mut self, name: &[u8], value: &[u8]) -> Result<()> {
        let mut entry = std::mem::take(&mut self.entry);
        entry.clear();
        entries::append(&mut entry, name, value);
        self.bytes(&entry)?;
        self.entry = entry;
        Ok(())
    }

    pub(super) fn logouts(&mut self, logouts: &[Logout]) -> Result<()> {
        self.bytes(&(logouts.len() as u32).to_le_bytes())?;
        let mut numbers = logouts.iter().flat_map(|it| [it.id, it.until_s]);
        numbers.try_for_each(|number| self.bytes(&number.to_le_bytes()))
    }

    pub(super) fn begin_key(&mut self, key: &Key, key_use: Use) -> Result<()> {
        self.bytes(&[key.kind() as u8])?;
        self.bytes(&(key.text().len() as u16).to_le_bytes())?;
        self.bytes(key.text().as_bytes())?;
        self.bytes(&key_use.used_s.to_le_bytes())?;
        self.bytes(&key_use.expires_s.to_le_bytes())
    }

    pub(super) fn end_key(&mut self) -> Result<()> {
        self.bytes(&END_OF_KEY)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        if self.format == Format::Backup {
            self.bytes(&[abi::KEY_NONE])?;
            self.bytes(self.checksum.clone().finish().as_ref())?;
        }
        self.file.flush().context("cannot write the copy")
    }
}

pub(super) struct Input {
    format: Format,
    file: BufReader<File>,
    checksum: digest::Context,
    entry: Vec<u8>,
}

impl Input {
    pub(super) fn open(path: &Path, format: Format) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut file = BufReader::new(file);
        let mut line = Vec::new();
        (&mut file).take(MAX_FIRST_LINE).read_until(b'\n', &mut line)?;
        let text = str::from_utf8(&line).unwrap_or_default();
        let version = text.strip_prefix(format.prefix()).and_then(|it| it.strip_suffix('\n'));
        match version.and_then(|it| it.parse().ok()) {
            Some(VERSION) => {}
            Some(version) if version > VERSION => bail!(
                "the file's format is version {version}, and this edgectl reads up to {VERSION}.\nUpgrade edgectl."
            ),
            _ => bail!("the file is not {}", format.noun()),
        }
        let mut checksum = digest::Context::new(&SHA256);
        checksum.update(&line);
        Ok(Self { format, file, checksum, entry: Vec::new() })
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.file.read_exact(bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("the file is cut short")
            }
            result => result?,
        }
        self.checksum.update(bytes);
        Ok(())
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn time(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.array()?).min(MAX_TIME_S))
    }

    pub(super) fn logouts(&mut self) -> Result<Vec<Logout>> {
        let count = u32::from_le_bytes(self.array()?) as usize;
        ensure!(count <= Logouts::CAPACITY, "the file is damaged: it has too many logouts");
        let read =
            |_| Ok(Logout { id: u64::from_le_bytes(self.array()?).max(1), until_s: self.time()? });
        (0..count).map(read).collect()
    }

    /// The key's next entry, as a put.
    pub(super) fn entry(&mut self) -> Result<Option<Change<'_>>> {
        if self.format == Format::Entries && self.file.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let header = self.array()?;
        if self.format == Format::Backup && header == END_OF_KEY {
            return Ok(None);
        }
        let [operation, name_len, value_len] = entries::fields(header);
        ensure!(
            operation == abi::WRITE_PUT
                && (1..=abi::MAX_NAME).contains(&name_len)
                && value_len <= abi::MAX_VALUE,
            "the file is damaged: an entry is not valid"
        );
        let mut entry = std::mem::take(&mut self.entry);
        entry.resize(name_len + value_len, 0);
        self.fill(&mut entry)?;
        self.entry = entry;
        let (name, value) = self.entry.split_at(name_len);
        Ok(Some(Change::Put { name, value }))
    }

    /// A backup's next key. After the last one, this checks the file's checksum.
    pub(super) fn key(&mut self) -> Result<Option<(Key, Use)>> {
        let [kind] = self.array()?;
        if kind == abi::KEY_NONE {
            let expected = self.checksum.clone().finish();
            let is_whole =
                self.array::<32>()? == expected.as_ref() && self.file.fill_buf()?.is_empty();
            ensure!(is_whole, "the file is damaged: its checksum is wrong");
            return Ok(None);
        }
        let mut text = vec![0; u16::from_le_bytes(self.array()?).into()];
        self.fill(&mut text)?;
        let key = KeyKind::from_repr(kind).and_then(|kind| Key::new(kind, &text));
        let key = key.context("the file is damaged: a key is not valid")?;
        Ok(Some((key, Use { used_s: self.time()?, expires_s: self.time()? })))
    }
}
