//! Decides which keys have expired.
//!
//! Each key has a place in a queue: for a session its expiry, and for any other key its last use. A
//! use does not move the key in the queue, which would cost a page for each use. So the place is
//! only a lower bound, and a key that reaches the front too soon is queued again.
//!
//! No reply waits for a use to be recorded, so a crash can lose one, such as the return of a new
//! session's cookie. A key that may have had such a use is *spared*, once: it is kept as if it had
//! been used when the uses were lost.

use super::Result;
use super::database::Database;
use super::edit::Edit;
use super::records::{Head, KeyId, Partitions};
use crate::keys::{Key, KeyKind};

/// The most sessions, and the most other keys, that one commit looks at.
pub(super) const KEYS_PER_COMMIT: usize = 128;
/// A commit deletes no further key once it has deleted this many bytes.
const BYTES_PER_COMMIT: u64 = 4 << 20;
/// The longest that a key with an instance waits until it is looked at again.
const MAX_DELAY_S: u64 = 3600;

/// How long keys outlast their last use, in seconds.
#[derive(Clone, Copy)]
pub(super) struct Retention {
    pub session_s: u64,
    /// For names and accounts. `u64::MAX` is for ever.
    pub other_s: u64,
}

/// A key at the front of the queue.
pub(super) struct Candidate {
    pub key: Key,
    /// The key has an instance, or a use that has yet to be recorded.
    pub is_in_use: bool,
}

impl Retention {
    /// The last second in which the key is kept, unless it is used again. `u64::MAX` is never.
    pub(super) fn expiry_s(self, kind: KeyKind, head: &Head) -> u64 {
        match kind {
            KeyKind::Session if head.spared_s == 0 => head.expires_s,
            KeyKind::Session => head.expires_s.max(head.spared_s + self.session_s),
            _ => head.used_s.max(head.spared_s).saturating_add(self.other_s),
        }
    }

    /// By how much a key's place in the queue comes before its expiry.
    fn lead_s(self, is_session: bool) -> u64 {
        if is_session { 0 } else { self.other_s }
    }

    /// Some of the keys that may have expired.
    pub(super) fn front_of_queue(
        self,
        database: &Database,
        partitions: Partitions,
        now_s: u64,
    ) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for is_session in [true, false] {
            let before_s = now_s.saturating_sub(self.lead_s(is_session));
            keys.extend(database.queued_keys(partitions, is_session, before_s, KEYS_PER_COMMIT)?);
        }
        Ok(keys)
    }

    /// Deletes each candidate that has expired, and queues the others again.
    pub(super) fn expire(
        self,
        edit: &mut Edit,
        candidates: &[Candidate],
        now_s: u64,
    ) -> Result<()> {
        let mut deleted = 0;
        for Candidate { key, is_in_use } in candidates {
            let Some(old) = edit.database.head(KeyId::of(key))? else { continue };
            let mut head = old;
            if head.spared_s == 0 && head.used_s <= edit.summary.uses_lost_s {
                head.spared_s = edit.summary.uses_lost_s;
            }
            let mut expiry_s = self.expiry_s(key.kind(), &head);
            if expiry_s < now_s && *is_in_use {
                // Exponential backoff: the delay is as long as the key is overdue.
                expiry_s = now_s + (now_s - expiry_s - 1).min(MAX_DELAY_S);
            }
            if expiry_s >= now_s {
                head.queued_s = expiry_s - self.lead_s(key.kind() == KeyKind::Session);
                edit.replace_head(key, Some(old), Some(head))?;
            } else if deleted < BYTES_PER_COMMIT {
                deleted += edit.delete_key(key)?;
            }
        }
        Ok(())
    }
}
