//! A host pool's object store: named, sealed objects, and compare-and-swap on one of them.
//!
//! | Module | Job |
//! | --- | --- |
//! | this one | Retries, and finds out what became of a write whose answer was lost |
//! | `s3` | One request to an S3 endpoint |
//! | `seal` | Encrypts an object, and binds it to its name |
//! | `check` | Refuses a store that ignores conditional writes |

mod check;
mod s3;
mod seal;

pub(crate) use s3::ObjectStoreSettings;

use super::threads::in_parallel;
use super::{Error, Result};
use anyhow::{Context, anyhow};
use seal::Sealer;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

/// The most bytes in an object, before it is sealed.
pub(super) const MAX_OBJECT_SIZE: usize = 1 << 20;
/// A request that fails is made again, at least once, until this much time has passed.
const PATIENCE: Duration = Duration::from_millis(if cfg!(test) { 30 } else { 8000 });
const FIRST_BACKOFF: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 25 });
const MAX_BACKOFF: Duration = Duration::from_millis(500);
const PARALLEL_DELETES: usize = 8;

/// An object's ETag. No two sealed objects have the same bytes, so a tag never comes back.
pub(super) type Tag = String;

pub(super) struct Object {
    pub bytes: Vec<u8>,
    pub tag: Tag,
}

#[derive(Clone, PartialEq)]
pub(super) enum Condition {
    Always,
    /// `If-None-Match: *`
    Absent,
    /// `If-Match`
    Matches(Tag),
}

pub(super) enum Fault {
    /// Another attempt may succeed. This one may have taken effect, or may yet do so.
    Transient(String),
    /// Only the operator can mend this.
    Permanent(String),
}

/// One page of names, and the token for the next page.
pub(super) type Page = (Vec<String>, Option<String>);

/// Makes one attempt at each request, in a bounded time.
pub(super) trait Bucket: Send + Sync {
    fn get(&self, name: &str) -> Result<Option<Object>, Fault>;
    /// Returns the new tag, or `None` if the condition did not hold.
    fn put(&self, name: &str, bytes: &[u8], condition: &Condition) -> Result<Option<Tag>, Fault>;
    fn delete(&self, name: &str) -> Result<(), Fault>;
    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page, Fault>;
}

/// A passing failure is `Error::Unavailable`, and a lasting one is `Error::Other`.
pub(super) struct ObjectStore {
    bucket: Box<dyn Bucket>,
    /// For messages.
    url: String,
    sealer: Sealer,
    last_check: Mutex<Option<check::Outcome>>,
}

impl ObjectStore {
    pub(super) fn new(bucket: Box<dyn Bucket>, url: String, sealing_key: &[u8]) -> Self {
        Self { bucket, url, sealer: Sealer::new(sealing_key), last_check: Mutex::new(None) }
    }

    /// This makes no request.
    pub(super) fn connect(settings: &ObjectStoreSettings) -> anyhow::Result<Self> {
        let key = hex::decode(&settings.sealing_key).ok().filter(|key| key.len() >= 32);
        let key = key.context("the sealing key is not 32 or more bytes in hexadecimal")?;
        let bucket = s3::S3::new(settings)?;
        let url = bucket.url();
        Ok(Self::new(Box::new(bucket), url, &key))
    }

    fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T> {
        let (deadline, url) = (Instant::now() + PATIENCE, &self.url);
        let mut backoff = FIRST_BACKOFF;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Fault::Permanent(why)) => {
                    return Err(anyhow!("the object store {url} {why}").into());
                }
                Err(Fault::Transient(why))
                    if backoff > FIRST_BACKOFF && Instant::now() + backoff >= deadline =>
                {
                    return Err(Error::Unavailable(format!("the object store {url} {why}")));
                }
                Err(Fault::Transient(_)) => thread::sleep(backoff),
            }
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    pub(super) fn read(&self, name: &str) -> Result<Option<Object>> {
        let Some(Object { bytes, tag }) = self.retry(|| self.bucket.get(name))? else {
            return Ok(None);
        };
        let bytes = self.sealer.open(name, bytes).with_context(|| self.describe(name))?;
        Ok(Some(Object { bytes, tag }))
    }

    pub(super) fn describe(&self, name: &str) -> String {
        format!("cannot use the object {}{name}", self.url)
    }

    /// Writes an object under a name that no other object will ever have.
    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let sealed = self.sealer.seal(name, bytes)?;
        let refused = || Fault::Permanent("refuses a write that has no condition".into());
        self.retry(|| self.bucket.put(name, &sealed, &Condition::Always)?.ok_or_else(refused))?;
        Ok(())
    }

    /// Replaces the object if it has the tag `old`, or makes it if it has none. Returns the new tag,
    /// or `None` if another writer has changed the object.
    ///
    /// Only a tag is a sure answer. With `None`, the other writer may have come after this write.
    /// After an error, this write may have landed, or may land until the object next changes.
    pub(super) fn swap(&self, name: &str, bytes: &[u8], old: Option<&Tag>) -> Result<Option<Tag>> {
        let sealed = self.sealer.seal(name, bytes)?;
        let condition = old.cloned().map_or(Condition::Absent, Condition::Matches);
        self.retry(|| {
            if let Some(tag) = self.bucket.put(name, &sealed, &condition)? {
                return Ok(Some(tag));
            }
            // An earlier attempt, or a copy that a proxy made of this one, may have landed.
            match self.bucket.get(name)? {
                Some(found) if found.bytes == sealed => Ok(Some(found.tag)),
                found if found.as_ref().map(|it| &it.tag) == old => Err(Fault::Transient(
                    "refuses a conditional write whose condition holds".into(),
                )),
                _ => Ok(None),
            }
        })
    }

    /// Calls `visit` with each page of the names that start with `prefix`, until it returns false.
    fn list(&self, prefix: &str, mut visit: impl FnMut(Vec<String>) -> Result<bool>) -> Result<()> {
        let mut token = None;
        loop {
            let (mut names, next) = self.retry(|| self.bucket.list(prefix, token.as_deref()))?;
            // Some stores list their folders too.
            names.retain(|name| name.starts_with(prefix) && !name.ends_with('/'));
            if !visit(names)? || next.is_none() || next == token {
                return Ok(());
            }
            token = next;
        }
    }

    pub(super) fn has_any(&self, prefix: &str) -> Result<bool> {
        let mut has_any = false;
        self.list(prefix, |names| {
            has_any = !names.is_empty();
            Ok(!has_any)
        })?;
        Ok(has_any)
    }

    /// Deletes the objects under `prefix` for which `is_garbage` holds, given the rest of the name.
    pub(super) fn delete_all(&self, prefix: &str, is_garbage: impl Fn(&str) -> bool) -> Result<()> {
        self.list(prefix, |mut names| {
            names.retain(|name| is_garbage(&name[prefix.len()..]));
            for some in names.chunks(PARALLEL_DELETES) {
                let delete = |name: &String| self.retry(|| self.bucket.delete(name));
                in_parallel(some, delete).into_iter().collect::<Result<()>>()?;
            }
            Ok(true)
        })
    }
}
