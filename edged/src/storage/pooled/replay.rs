//! Between a partition's log and the working copy: replays records, and writes a checkpoint's.

use crate::storage::Result;
use crate::storage::database::{Database, Names, Position};
use crate::storage::edit::apply_change;
use crate::storage::entries::Change;
use crate::storage::journal::{Journal, Record, logged_key};
use crate::storage::records::KeyId;
use anyhow::{Context, anyhow};

/// Applies a log's commits in order, and passes over those that the copy has.
pub(super) struct Replay {
    partition: u8,
    pub position: Position,
    is_applying: bool,
    /// The start of a record whose end is in the next part.
    unfinished: Vec<u8>,
}

impl Replay {
    pub(super) fn new(partition: u8, position: Position) -> Self {
        Self { partition, position, is_applying: false, unfinished: Vec::new() }
    }

    /// Takes the log's next bytes, within a transaction. `last_commit` is given if they end a commit.
    pub(super) fn feed(
        &mut self,
        copy: &Database,
        part: &[u8],
        last_commit: Option<u64>,
    ) -> Result<()> {
        let mut joined = std::mem::take(&mut self.unfinished);
        let mut bytes = part;
        if !joined.is_empty() {
            joined.extend_from_slice(part);
            bytes = &joined;
        }
        while let Some(record) = Record::take(&mut bytes)? {
            self.apply(copy, record)?;
        }
        self.unfinished = bytes.into();
        if last_commit.is_some_and(|last| last != self.position.commit || !bytes.is_empty()) {
            return Err(anyhow!("its log is damaged: a commit is cut short").into());
        }
        copy.save_position(self.partition, last_commit.map(|_| self.position))
    }

    fn apply(&mut self, copy: &Database, record: Record) -> Result<()> {
        if record.id()?.is_some_and(|id| id.partition() != self.partition) {
            return Err(anyhow!("its log is damaged: a key is another partition's").into());
        }
        let position = &mut self.position;
        match record {
            Record::Commit(number) if number <= position.commit => self.is_applying = false,
            Record::Commit(number) if number - 1 == position.commit => {
                (position.commit, self.is_applying) = (number, true);
            }
            Record::Commit(number) => {
                return Err(
                    anyhow!("its log is damaged: a commit before {number} is missing").into()
                );
            }
            _ if !self.is_applying => {}
            Record::Change(id, change) => drop(apply_change(copy, id, change)?),
            Record::Use(id, key_use) => {
                if let Some(head) = copy.head(id)? {
                    copy.update_head(id, &head.with_use(key_use))?;
                }
            }
            Record::Head { kind, text, head } => {
                let key = logged_key(kind, text)?;
                let (old, new) = (copy.head(KeyId::of(&key))?, (head.size > 0).then_some(head));
                copy.replace_head(&key, old, new)?;
                if old.is_some() != new.is_some() {
                    copy.index_key(&key, new.is_some())?;
                }
                let (old_count, old_size) = old.map_or((0, 0), |old| (1, old.size));
                position.count =
                    (position.count + u64::from(new.is_some())).saturating_sub(old_count);
                position.size = position.size.saturating_add(head.size).saturating_sub(old_size);
            }
        }
        Ok(())
    }
}

/// Writes all of a partition as one commit, and returns that commit's number.
pub(super) fn write_checkpoint(
    copy: &Database,
    partition: u8,
    journal: &mut Journal,
) -> Result<u64> {
    copy.snapshot(|| {
        let commit = copy.position(partition)?.context("the working copy is not whole")?.commit;
        journal.add(Record::Commit(commit))?;
        copy.each_key_of(partition, |key| {
            let id = KeyId::of(key);
            copy.scan(&Names::with_prefix(id, b""), true, |name, value| {
                journal.add(Record::Change(id, Change::Put { name, value }))?;
                Ok(true)
            })?;
            journal.add(Record::head(key, copy.head(id)?))
        })?;
        Ok(commit)
    })
}
