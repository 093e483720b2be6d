//! A key space in a reload.

use super::{Counts, Definition, KeySpace, NS_PER_SECOND, Owner, lock};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// A key space as a daemon hands it to its successor.
#[derive(Serialize, Deserialize)]
pub struct SavedSpace {
    definition: Definition,
    moved: Vec<Option<Owner>>,
    held: Vec<Option<u64>>,
    logouts: Vec<(u64, u64)>,
    counts: [u64; 3],
}

impl KeySpace {
    fn all_counts(&self) -> [&AtomicU64; 3] {
        let Counts { calls_forwarded, calls_received, instances_fenced } = &self.counts;
        [calls_forwarded, calls_received, instances_fenced]
    }

    /// Returns `None` unless the key space is defined.
    pub fn save(&self) -> Option<SavedSpace> {
        let table = lock(&self.table);
        Some(SavedSpace {
            definition: Definition {
                store_id: table.store_id.clone()?,
                secret: self.session_state.secret(),
                session_lifetime_ns: self.session_s.load(SeqCst) * NS_PER_SECOND,
                new_session_lifetime_ns: self.new_session_s.load(SeqCst) * NS_PER_SECOND,
                owners: table.entries.iter().map(|entry| entry.listed.clone()).collect(),
            },
            moved: table.entries.iter().map(|entry| entry.moved.clone()).collect(),
            held: table.entries.iter().map(|entry| entry.held).collect(),
            logouts: self
                .session_state
                .logouts
                .all()
                .iter()
                .map(|it| (it.id, it.until_s))
                .collect(),
            counts: self.all_counts().map(|count| count.load(SeqCst)),
        })
    }

    pub fn restore(&self, saved: SavedSpace) -> Result<()> {
        self.check(&saved.definition)?;
        let mut table = lock(&self.table);
        self.set_definition(&mut table, saved.definition);
        for (entry, (moved, held)) in
            table.entries.iter_mut().zip(saved.moved.into_iter().zip(saved.held))
        {
            (entry.moved, entry.held) = (moved, held);
        }
        self.publish_all(&mut table);
        drop(table);
        for (count, saved) in self.all_counts().into_iter().zip(saved.counts) {
            count.store(saved, SeqCst);
        }
        self.add_logouts(&saved.logouts)
    }
}
