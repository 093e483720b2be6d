//! A group's snapshot, as another daemon needs it: its digest, and its bytes.

use crate::memory::snapshot::Snapshot;
use sha2::{Digest, Sha256};
use std::io::{self, Write};
use std::sync::Arc;

/// While this exists, its template neither releases nor replaces the snapshot.
pub struct NamedSnapshot(pub(crate) Arc<Snapshot>);

struct Hashing(Sha256);

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NamedSnapshot {
    /// What `Template::with_snapshot` takes.
    pub fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve(self.0.size())?;
        self.0.write(&mut bytes)?;
        Ok(bytes)
    }

    /// The SHA-256 of `bytes`.
    pub fn digest(&self) -> [u8; 32] {
        *self.0.digest.get_or_init(|| {
            let mut hashing = Hashing(Sha256::new());
            let _ = self.0.write(&mut hashing);
            hashing.0.finalize().into()
        })
    }
}
