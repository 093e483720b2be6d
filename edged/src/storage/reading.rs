//! Answers a guest's read.

use super::database::{Database, Names};
use super::entries::{self, ENTRY_HEADER_SIZE, LISTING_SIZE, Read};
use super::records::KeyId;
use super::{Error, Result};
use mma::abi;

/// Replaces the contents of `answer`. `limit` gives the key's limit from its size.
pub(super) fn read(
    database: &Database,
    id: KeyId,
    limit: impl FnOnce(u64) -> u64,
    request: &[u8],
    answer: &mut Vec<u8>,
) -> Result<()> {
    let read = Read::parse(request).ok_or(Error::Malformed)?;
    answer.clear();
    answer.resize(LISTING_SIZE, 0);
    let (mut count, mut has_more) = (0, false);
    let used = database.snapshot(|| -> Result<u64> {
        let Some(head) = database.head(id)? else { return Ok(0) };
        let names = if read.is_exact { Names::exactly } else { Names::with_prefix };
        let names = names(id, read.prefix).after(id, read.after);
        database.scan(&names, read.wants_values, |name, value| {
            let len = answer.len() + ENTRY_HEADER_SIZE + name.len() + value.len();
            has_more = count == read.max_count || len > abi::MAX_LEN;
            if !has_more {
                entries::append(answer, name, value);
                count += 1;
            }
            Ok(!has_more)
        })?;
        Ok(head.size)
    })?;
    answer[..LISTING_SIZE].copy_from_slice(&entries::listing(
        used,
        limit(used),
        count as u32,
        has_more,
    ));
    Ok(())
}
