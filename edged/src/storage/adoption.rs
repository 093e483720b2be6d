//! The commits by which a session's entries reach an account in a host pool, where the two keys may
//! have different owners. `agent/api/pooled_keys/adoptions.py` has their order.
//!
//! Each commit can be repeated, since it leaves its result in a *hidden key*: a session of the same
//! partition, whose text no cookie stands for and no user can type.

use super::Result;
use super::edit::Edit;
use super::entries::Change;
use super::files::{Format, Input, Output};
use super::manage::{read_entries, write_entries};
use super::port::Terms;
use super::records::{KEY_COST, KeyId, Use};
use super::store::Store;
use crate::bundle::manifest::Manifest;
use crate::keys::{self, Key, KeyKind};
use anyhow::Context;
use ring::digest::{SHA256, digest};
use std::path::Path;

/// A hidden key's expiry, which no clock reaches.
const NEVER_S: u64 = 1 << 40;
/// An entry counts for at most this many times its bytes in an entries file.
const COST_PER_FILE_BYTE: u64 = 4;

/// One session's data on its way to one account.
pub(crate) struct Adoption<'a> {
    pub store: &'a Store,
    /// Random.
    pub id: &'a str,
}

fn has_entries(edit: &Edit, key: &Key) -> Result<bool> {
    Ok(edit.database.head(KeyId::of(key))?.is_some())
}

fn lasting_use() -> Use {
    Use { used_s: keys::now_s(), expires_s: NEVER_S }
}

impl Adoption<'_> {
    /// A session in the same partition as `key`. Its text is `prefix`, and then a hash.
    fn beside(&self, key: &Key, purpose: &str, prefix: &str) -> Result<Key> {
        let mut candidates = (0..u16::MAX).filter_map(|attempt| {
            let hash = digest(&SHA256, format!("{} {purpose} {attempt}", self.id).as_bytes());
            Key::new(KeyKind::Session, format!("{prefix}{}", hex::encode(hash)).as_bytes())
        });
        let found = candidates.find(|it| it.partition() == key.partition());
        Ok(found.context("cannot name a key for the adoption")?)
    }

    fn hidden(&self, key: &Key, purpose: &str) -> Result<Key> {
        self.beside(key, purpose, "~")
    }

    /// Moves the session's entries to a hidden key, and returns whether that key has any.
    pub(crate) fn hold(&self, session: &Key) -> Result<bool> {
        let held = self.hidden(session, "held")?;
        let mut is_held = false;
        self.store.replace(&[session, &held], |edit| {
            let has_moved = edit.move_key(session, &held, lasting_use())?;
            is_held = has_entries(edit, &held)?;
            Ok(has_moved)
        })?;
        Ok(is_held)
    }

    /// Writes what `hold` has moved as an entries file, which may have no entries.
    pub(crate) fn copy(&self, session: &Key, path: &Path) -> Result<()> {
        let held = self.hidden(session, "held")?;
        let database = self.store.reader(&held)?;
        let mut output = Output::create(path, Format::Entries)?;
        database.snapshot(|| write_entries(&database, &held, &mut output))?;
        Ok(output.finish()?)
    }

    /// Gives the file's entries to the account, if only the file has any. Returns whether the
    /// adoption's first such call did.
    pub(crate) fn give(&self, account: &Key, path: &Path) -> Result<bool> {
        let [accepted, refused] = self.receipts(account)?;
        let file_size = path.metadata().context("cannot read the file")?.len();
        let mut is_adopted = false;
        self.store.replace(&[account, &accepted, &refused], |edit| {
            is_adopted = has_entries(edit, &accepted)?;
            if is_adopted || has_entries(edit, &refused)? {
                return Ok(false);
            }
            // A full quota must stop no login, and the held entries are about to be deleted.
            edit.charge_past_quota(COST_PER_FILE_BYTE * (file_size + KEY_COST));
            if !has_entries(edit, account)? {
                let mut input = Input::open(path, Format::Entries)?;
                let key_use = Use { used_s: keys::now_s(), expires_s: 0 };
                let limit = Manifest::MAX_STORAGE;

                is_adopted = edit.change_key(account, key_use, limit, |it| {
                    read_entries(&mut input, it, limit)
                })? > 0;
            }
            let receipt = if is_adopted { &accepted } else { &refused };
            let entry = Change::Put { name: b"receipt", value: b"" };
            edit.change_key(receipt, lasting_use(), u64::MAX, |it| it.apply(entry))?;
            Ok(is_adopted)
        })?;
        Ok(is_adopted)
    }

    fn receipts(&self, account: &Key) -> Result<[Key; 2]> {
        Ok([self.hidden(account, "accepted")?, self.hidden(account, "refused")?])
    }

    /// Deletes the held entries, which the account has now.
    pub(crate) fn discard(&self, session: &Key) -> Result<()> {
        self.store.delete(&self.hidden(session, "held")?).map(drop)
    }

    /// Moves the held entries back, and returns whether the session has got them. If it has stored
    /// others meanwhile, they become a session of their own, which can be listed and exported.
    pub(crate) fn give_back(&self, manifest: &Manifest, session: &Key) -> Result<bool> {
        let (held, spare) = (self.hidden(session, "held")?, self.beside(session, "spare", "")?);
        let used_s = keys::now_s();
        let key_use = Use { used_s, expires_s: used_s + Terms::of(manifest).retention.session_s };
        self.store.replace(&[session, &held, &spare], |edit| {
            let is_back = edit.move_key(&held, session, key_use)?;
            edit.move_key(&held, &spare, key_use)?;
            Ok(is_back)
        })
    }

    /// Deletes what `give` has noted.
    pub(crate) fn forget(&self, account: &Key) -> Result<()> {
        let [accepted, refused] = self.receipts(account)?;
        self.store.replace(&[&accepted, &refused], |edit| {
            Ok(edit.delete_key(&accepted)? + edit.delete_key(&refused)? > 0)
        })?;
        Ok(())
    }
}
