//! What a tenant can do to a store from outside: list, delete, log out, export, import, back up and
//! restore.
//!
//! All of it runs on a control thread. Whatever only reads has a `Database` of its own, and holds
//! up no commit. Whatever replaces a key's entries also fences the key's instances, which know the
//! old entries. The caller then ends them.

use super::backup_parts;
use super::database::{Database, Names};
use super::edit::{Edit, KeyEdit};
use super::files::{Format, Input, Output};
use super::port::Terms;
use super::records::{KeyId, Partitions, Use};
use super::store::Store;
use super::{Error, Result};
use crate::bundle::manifest::Manifest;
use crate::keys::{self, Key, KeyKind, Logout, Logouts};
use anyhow::{Context, anyhow};
use std::path::Path;

/// How many keys a backup reads at once.
const PAGE_SIZE: usize = 1024;

/// Times are in seconds since 1970.
#[derive(Clone, Copy)]
pub(crate) struct StoredKey {
    pub key: Key,
    pub size: u64,
    pub used_s: u64,
    /// `u64::MAX` is never.
    pub expiry_s: u64,
}

pub(super) fn write_entries(database: &Database, key: &Key, output: &mut Output) -> Result<()> {
    database.scan(&Names::with_prefix(KeyId::of(key), b""), true, |name, value| {
        output.entry(name, value)?;
        Ok(true)
    })
}

/// Adds the input's next entries to a key that has none.
pub(super) fn read_entries(input: &mut Input, edit: &mut KeyEdit, limit: u64) -> Result<()> {
    while let Some(change) = input.entry()? {
        edit.apply(change)?;
        if edit.size > limit {
            return Err(Error::OverLimit(limit));
        }
    }
    Ok(())
}

/// Gives each of a backup's keys its entries, in place of any that the key has. A key may be larger
/// than the chain's `storage`, as after that has been lowered.
fn read_keys(input: &mut Input, edit: &mut Edit) -> Result<()> {
    let limit = edit.allowance.limit.min(Manifest::MAX_STORAGE);
    while let Some((key, key_use)) = input.key()? {
        edit.change_key(&key, key_use, limit, |edit| {
            if edit.size > 0 {
                edit.clear()?;
            }
            read_entries(input, edit, limit)
        })?;
    }
    // Clients have used their keys since the backup was made.
    edit.summary.uses_lost_s = keys::now_s();
    Ok(())
}

fn save_logouts(database: &Database, logouts: &[Logout]) -> Result<()> {
    logouts.iter().try_for_each(|&logout| database.save_logout(logout))?;
    if database.count_logouts()? <= Logouts::CAPACITY {
        return Ok(());
    }
    database.delete_logouts_before(keys::now_s().saturating_sub(Logouts::KEPT_S))?;
    if database.count_logouts()? > Logouts::CAPACITY {
        let most = Logouts::CAPACITY;
        return Err(anyhow!("a chain keeps the logouts of up to {most} keys, for 400 days").into());
    }
    Ok(())
}

impl Store {
    /// Up to `limit` stored keys, in the order of kind and text, from this kind and text on.
    pub(crate) fn list(
        &self,
        manifest: &Manifest,
        partitions: Partitions,
        (kind, text): (KeyKind, &[u8]),
        limit: usize,
    ) -> Result<Vec<StoredKey>> {
        let database = self.reader_of(partitions)?;
        let retention = Terms::of(manifest).retention;
        // The uses that have yet to be recorded are included.
        self.dispatch();
        database.snapshot(|| {
            let describe = |key: Key| {
                let id = KeyId::of(&key);
                let head = database.head(id)?.context("a stored key is damaged")?;
                let latest = self.with_claims(|claims| claims.uses.get(&id).copied());
                let head = head.with_use(latest.unwrap_or_default());
                let expiry_s = retention.expiry_s(key.kind(), &head);
                Ok(StoredKey { key, size: head.size, used_s: head.used_s, expiry_s })
            };
            database.keys_from(kind, text, limit)?.into_iter().map(describe).collect()
        })
    }

    /// The number of these partitions' keys, and the sum of their sizes.
    pub(crate) fn totals(&self, partitions: Partitions) -> Result<(u64, u64)> {
        let summary = self.reader_of(partitions)?.summary()?;
        Ok((summary.count, summary.size))
    }

    /// The size of a key's entries.
    pub(crate) fn size_of(&self, key: &Key) -> Result<u64> {
        let head = self.reader(key)?.head(KeyId::of(key))?;
        Ok(head.map_or(0, |head| head.size))
    }

    /// Returns whether the key had any entries.
    pub(crate) fn delete(&self, key: &Key) -> Result<bool> {
        let mut size = 0;
        self.replace(&[key], |edit| {
            size = edit.delete_key(key)?;
            Ok(true)
        })?;
        Ok(size > 0)
    }

    /// Gives a session's entries to an account, if only the session has any. Returns whether it
    /// did.
    pub(crate) fn adopt(&self, session: &Key, account: &Key) -> Result<bool> {
        let key_use = Use { used_s: keys::now_s(), expires_s: 0 };
        self.replace(&[session, account], |edit| edit.move_key(session, account, key_use))
    }

    /// Makes every cookie that the key has had invalid.
    pub(crate) fn log_out(&self, key: &Key) -> Result<()> {
        self.with_writer(|writer| {
            let until_s = keys::now_s().max(self.sessions.logouts.valid_from_s(key));
            let logout = Logout { id: Logout::id_of(key), until_s };
            writer.commit(|edit| save_logouts(edit.database, &[logout]))?;
            self.show_logout(logout);
            Ok(())
        })
    }

    /// Writes an entries file. Returns false, and writes nothing, if the key has neither entries
    /// nor an instance.
    pub(crate) fn export(&self, key: &Key, path: &Path) -> Result<bool> {
        self.dispatch();
        let database = self.reader(key)?;
        database.snapshot(|| {
            if database.head(KeyId::of(key))?.is_none()
                && !self.with_claims(|it| it.is_claimed(key))
            {
                return Ok(false);
            }
            let mut output = Output::create(path, Format::Entries)?;
            write_entries(&database, key, &mut output)?;
            output.finish()?;
            Ok(true)
        })
    }

    /// Gives a key the entries of an entries file, and returns their size.
    pub(crate) fn import(
        &self,
        manifest: &Manifest,
        key: &Key,
        path: &Path,
        may_replace: bool,
    ) -> Result<u64> {
        let Terms { limit, retention, .. } = Terms::of(manifest);
        let used_s = keys::now_s();
        let expires_s =
            if key.kind() == KeyKind::Session { used_s + retention.session_s } else { 0 };
        let mut size = 0;
        self.replace(&[key], |edit| {
            let mut input = Input::open(path, Format::Entries)?;
            size = edit.change_key(key, Use { used_s, expires_s }, limit, |edit| {
                if edit.size > 0 && !may_replace {
                    return Err(anyhow!(
                        "key {key} has data already.\nTo replace it, add --replace."
                    )
                    .into());
                }
                edit.clear()?;
                read_entries(&mut input, edit, limit)
            })?;
            Ok(true)
        })?;
        Ok(size)
    }

    /// Writes a backup, and returns the number of its keys and the sum of their sizes.
    pub(crate) fn back_up(&self, partitions: Partitions, path: &Path) -> Result<(u64, u64)> {
        self.flush_uses()?;
        let database = self.reader_of(partitions)?;
        let mut output = Output::create(path, Format::Backup)?;
        let summary = database.snapshot(|| -> Result<_> {
            let summary = database.summary()?;
            output.bytes(&summary.secret)?;
            output.logouts(&database.logouts()?)?;
            let mut page = database.keys_from(KeyKind::Name, b"", PAGE_SIZE)?;
            while let Some(last) = page.last() {
                for key in &page {
                    let head = database.head(KeyId::of(key))?.context("a stored key is damaged")?;
                    output
                        .begin_key(key, Use { used_s: head.used_s, expires_s: head.expires_s })?;
                    write_entries(&database, key, &mut output)?;
                    output.end_key()?;
                }
                let next = [last.text().as_bytes(), &[0]].concat();
                page = database.keys_from(last.kind(), &next, PAGE_SIZE)?;
            }
            Ok(summary)
        })?;
        output.finish()?;
        Ok((summary.count, summary.size))
    }

    /// In a host pool, gives a partition the keys of its part of a backup, and fences its instances.
    pub(crate) fn restore_part(&self, partition: u8, path: &Path) -> Result<()> {
        self.replace_partition(partition, |edit| {
            read_keys(&mut backup_parts::open(path)?.0, edit)?;
            Ok(true)
        })?;
        Ok(())
    }

    /// Fills a store that has no keys from a backup, and returns the number of keys. It fences
    /// every instance.
    pub(crate) fn restore(&self, path: &Path) -> Result<u64> {
        self.with_writer(|writer| {
            writer.commit(|edit| {
                let count = edit.summary.count;
                if count > 0 {
                    let advice = "A backup is restored only into an empty store.";
                    let noun = if count == 1 { "key" } else { "keys" };
                    return Err(anyhow!("the chain's store has {count} {noun}.\n{advice}").into());
                }
                let (mut input, header) = backup_parts::open(path)?;
                edit.summary.secret = header.secret;
                save_logouts(edit.database, &header.logouts)?;
                read_keys(&mut input, edit)
            })?;
            writer.uses_lost_s = writer.summary.uses_lost_s;
            self.load_logouts(&writer.database)?;
            self.sessions.set_secret(&writer.summary.secret);
            self.with_claims(|claims| {
                self.take_calls(claims);
                claims.fence_all(Partitions::ALL);
            });
            Ok(writer.summary.count)
        })
    }
}
