//! The store of the instance's key: a sorted map from names to values, which outlives instances,
//! deploys and crashes.
//!
//! It needs `instance: per-key` and `storage` in chain.yaml, and is for the chain's last group that
//! has a stage of your own. Any other use is a crash, and so is a call from [`init`](Stage::init).
//!
//! Writes take effect at once for this instance. They are committed after their handler returns, all
//! together or not at all, even if it returns an error. Whatever the group sends after a write waits
//! until that is on disk, so a stage may put and then reply.
//!
//! A closure that is given to a call runs once, as a handler of its own, unless the call has failed.
//! Its first argument is the type that [`stage!`](crate::stage!) declares. An error from it is
//! treated like one from the handler that made the call. While a read or a commit is under way the
//! stage gets no other event, so nothing comes between a [`get`] and a [`put`] in its closure.
//!
//! ```no_run
//! # struct Counter;
//! # impl fwp::Stage for Counter {
//! # fn init() -> fwp::Result<Self> { Ok(Self) }
//! fn on_request(&mut self, request: fwp::Request) -> fwp::Result {
//!     let connection = request.connection();
//!     fwp::storage::get("count", move |_: &mut Self, value| {
//!         let count = u64::from_le_bytes(value?.unwrap_or(&[0; 8]).try_into()?) + 1;
//!         fwp::storage::put("count", count.to_le_bytes())?;
//!         Ok(connection.respond(200, &[], format!("{count}\n"))?)
//!     })?;
//!     Ok(())
//! }
//! # }
//! ```

// The functions that call the runtime are generic or inline, so that the build finds their symbols
// only in a stage that uses storage.

use crate::dispatch::Callback;
use crate::sys::{self, RawList, RawPage};
use crate::{Result, Stage};
use std::borrow::Cow;
use std::ffi::{CString, c_int, c_void};
use std::fmt;

/// The most bytes in a name.
pub const MAX_NAME: usize = 1100;
/// The most bytes in a value.
pub const MAX_VALUE: usize = 61_440;

/// Why a call on the store, a read or a commit failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// From a call, the heap is full. From a commit, so is the store, the quota, the disk or the
    /// heap.
    Full,
    /// A name is longer than [`MAX_NAME`], or a value than [`MAX_VALUE`].
    TooBig,
    /// A name is empty, or holds a zero byte.
    InvalidName,
    /// The host could not read or write the store.
    Failed,
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Full => "the store or the heap is full",
            Self::TooBig => "a name or a value is too long for the store",
            Self::InvalidName => "a name in the store is empty or holds a zero byte",
            Self::Failed => "the host could not read or write the store",
        })
    }
}

impl std::error::Error for Error {}

const NOT_FOUND: c_int = -5;

/// Converts an `enum fwp_result`.
fn check(result: c_int) -> Result<(), Error> {
    match result {
        0 => Ok(()),
        -1 => Err(Error::Full),
        -2 => Err(Error::TooBig),
        -4 => Err(Error::InvalidName),
        _ => Err(Error::Failed),
    }
}

fn c_string(name: &str) -> Result<CString, Error> {
    CString::new(name).map_err(|_| Error::InvalidName)
}

/// Reads a value, as it is when `on_value` runs. That gets `None` if the store has no such name.
pub fn get<S: Stage, F>(name: &str, on_value: F) -> Result<(), Error>
where
    F: FnOnce(&mut S, Result<Option<&[u8]>, Error>) -> Result + 'static,
{
    unsafe extern "C" fn call<S: Stage, F>(
        context: *mut c_void,
        result: c_int,
        value: *const u8,
        len: usize,
    ) where
        F: FnOnce(&mut S, Result<Option<&[u8]>, Error>) -> Result,
    {
        let value = match result {
            NOT_FOUND => Ok(None),
            // SAFETY: a value that was found has `len` bytes, which live until this call returns.
            _ => check(result).map(|()| Some(unsafe { std::slice::from_raw_parts(value, len) })),
        };
        // SAFETY: the runtime gives back the context that `get` made, once.
        unsafe { Callback::<F>::run(context, "a get's closure", |it, stage| it(stage, value)) }
    }

    let name = c_string(name)?;
    // SAFETY: `name` is a C string, and `call` takes this context.
    let start = |context| unsafe { sys::fwp_storage_get(name.as_ptr(), call::<S, F>, context) };
    check(Callback::start(on_value, start))
}

/// Sets a name's value. After [`Error::Full`] from this or from [`delete`], the whole commit fails.
pub fn put(name: &str, value: impl AsRef<[u8]>) -> Result<(), Error> {
    let (name, value) = (c_string(name)?, value.as_ref());
    // SAFETY: `name` is a C string, and the value is a slice, which is only read.
    check(unsafe { sys::fwp_storage_put(name.as_ptr(), value.as_ptr(), value.len()) })
}

/// Removes a name, if the store has it.
#[inline]
pub fn delete(name: &str) -> Result<(), Error> {
    let name = c_string(name)?;
    // SAFETY: `name` is a C string.
    check(unsafe { sys::fwp_storage_delete(name.as_ptr()) })
}

/// Learns how the commit of the writes so far ends. After a failure, the store is as it was before
/// the commit. Call this from the handler that wrote, after its writes, and reply from `on_commit`.
///
/// If a commit fails, and a handler has written without this call or has sent anything after the
/// write, the instance crashes instead, and nothing that followed the write leaves. Handlers that
/// run close together share a commit, and its result.
pub fn sync<S: Stage, F>(on_commit: F) -> Result<(), Error>
where
    F: FnOnce(&mut S, Result<(), Error>) -> Result + 'static,
{
    unsafe extern "C" fn call<S: Stage, F>(context: *mut c_void, result: c_int)
    where
        F: FnOnce(&mut S, Result<(), Error>) -> Result,
    {
        let result = check(result);
        // SAFETY: the runtime gives back the context that `sync` made, once.
        unsafe { Callback::<F>::run(context, "a sync's closure", |it, stage| it(stage, result)) }
    }

    // SAFETY: `call` takes this context.
    let start = |context| unsafe { sys::fwp_storage_sync(call::<S, F>, context) };
    check(Callback::start(on_commit, start))
}

/// A request for one [`Page`] of the entries whose names start with a prefix.
#[derive(Clone, Copy, Debug, Default)]
#[must_use = "a page is read only by `read`"]
pub struct List<'a> {
    prefix: &'a str,
    after: &'a str,
    limit: usize,
    names_only: bool,
}

impl<'a> List<'a> {
    /// Lists the names that start with `prefix`, which may be empty.
    pub fn new(prefix: &'a str) -> Self {
        Self { prefix, ..Self::default() }
    }

    /// Starts after this name, which is usually a page's [`next_after`](Page::next_after).
    pub fn after(self, after: &'a str) -> Self {
        Self { after, ..self }
    }

    /// Limits the page's entries, to at least 1. A page never has over 1000, or over 64 KiB.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit: limit.max(1), ..self }
    }

    /// Leaves the values empty.
    pub fn names_only(self) -> Self {
        Self { names_only: true, ..self }
    }

    /// Reads the page. Any earlier writes are committed first.
    pub fn read<S: Stage, F>(self, on_page: F) -> Result<(), Error>
    where
        F: FnOnce(&mut S, Result<Page, Error>) -> Result + 'static,
    {
        unsafe extern "C" fn call<S: Stage, F>(context: *mut c_void, result: c_int, raw: &RawPage)
        where
            F: FnOnce(&mut S, Result<Page, Error>) -> Result,
        {
            let page = check(result).map(|()| Page(raw));
            // SAFETY: the runtime gives back the context that `read` made, once.
            unsafe { Callback::<F>::run(context, "a list's closure", |it, stage| it(stage, page)) }
        }

        let (prefix, after) = (c_string(self.prefix)?, c_string(self.after)?);
        check(Callback::start(on_page, |context| {
            let raw = RawList {
                prefix: prefix.as_ptr(),
                after: after.as_ptr(),
                limit: self.limit,
                names_only: self.names_only,
                on_page: call::<S, F>,
                context,
            };
            // SAFETY: the strings are valid for this call, and `call` takes this context.
            unsafe { sys::fwp_storage_list(&raw) }
        }))
    }
}

/// Some of a [`List`]'s entries.
#[derive(Clone, Copy, Debug)]
pub struct Page<'a>(&'a RawPage);

impl<'a> Page<'a> {
    /// The names and values, in the order of the names' bytes. In a name that a stage in another
    /// language wrote, bytes that are not UTF-8 become U+FFFD.
    pub fn entries(
        self,
    ) -> impl DoubleEndedIterator<Item = (Cow<'a, str>, &'a [u8])> + ExactSizeIterator {
        // SAFETY: a page that was read has `count` entries, which live as long as it does.
        let entries = unsafe { std::slice::from_raw_parts(self.0.entries, self.0.count) };
        // SAFETY: each has a C string and `len` bytes, which live as long.
        entries.iter().map(|it| unsafe {
            (
                sys::text_of(it.name).unwrap_or_default(),
                std::slice::from_raw_parts(it.value, it.len),
            )
        })
    }

    /// What to give [`List::after`] for the next page, or `None` if this is the last.
    pub fn next_after(self) -> Option<Cow<'a, str>> {
        self.entries().next_back().filter(|_| self.0.more).map(|(name, _)| name)
    }
}
