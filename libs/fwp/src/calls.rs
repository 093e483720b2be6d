//! Typed calls between chains. [`procedures!`](crate::procedures) has the generated part.

use crate::generated::{Record, to_raw};
use crate::sys;
use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

/// Declares the module `procedures`, which the build generates from the stage's `service` and
/// `calls`. Write it once: `fwp::procedures!();`.
///
/// The module has a type for each message and enum, and a module for each backend under `calls`,
/// with a function for each procedure. For a `service` it has a trait, and the function `dispatch`.
/// Its text is in `.edgectl/procedures.rs`, so plain `cargo` works once edgectl has built the stage.
#[macro_export]
macro_rules! procedures {
    () => {
        include!(concat!(env!("CARGO_MANIFEST_DIR"), "/.edgectl/procedures.rs"));
    };
}

/// The options of one call. By default it has the instance's own key, and a timeout of 10 s.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call<'a> {
    pub(crate) key: Option<&'a str>,
    pub(crate) timeout: Option<Duration>,
}

impl<'a> Call<'a> {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls the instance for this name. A callee that is not `per-key` ignores it.
    pub fn key(self, name: &'a str) -> Self {
        Self { key: Some(name), ..self }
    }

    /// Limits the time until the result.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

/// The ways in which a call can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallErrorKind {
    /// The procedure ran, and failed with a text of its own.
    Failed,
    /// The callee is not deployed, was refused, is busy or has crashed.
    Unavailable,
    /// No answer came in time.
    TimedOut,
    /// The answer is malformed, or over the limits of the caller's .proto.
    BadReply,
    /// The request does not fit the callee's .proto.
    BadRequest,
    /// The callee's .proto has no such procedure.
    NoProcedure,
}

/// Why a call has no reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallError {
    /// What went wrong.
    pub kind: CallErrorKind,
    /// If false, the procedure has not run, and it never will for this call.
    pub may_have_run: bool,
    /// The procedure's own text, or else the cause.
    pub text: String,
}

impl fmt::Display for CallError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl std::error::Error for CallError {}

/// The right to answer one call with a `T`, at once or in a later event. Dropping it fails the call.
#[derive(Debug)]
#[must_use = "the call fails if its answer is dropped"]
pub struct Answer<T: Record> {
    /// The `reply` of the procedure in C, which is a `T::Raw`.
    reply: *mut c_void,
    record: PhantomData<T>,
}

impl<T: Record> Answer<T> {
    /// # Safety
    /// `reply` must be that of a procedure which returns a `T`, and which nothing else answers.
    pub(crate) unsafe fn new(reply: *mut c_void) -> Self {
        Self { reply, record: PhantomData }
    }

    /// Sends the reply. If that is over the limits of the .proto, the call fails instead.
    pub fn send(self, reply: &T) {
        let Some(raw) = to_raw(reply) else {
            return self.fail("it ran, but its result is over its limits");
        };
        // SAFETY: `new`'s caller has promised the pointer's type.
        unsafe { self.reply.cast::<T::Raw>().write(raw) };
        self.finish(None);
    }

    /// Fails the call with a text, which is cut at 120 bytes.
    pub fn fail(self, text: impl fmt::Display) {
        let text = CString::new(text.to_string().replace('\0', "?")).unwrap_or_default();
        self.finish(Some(&text));
    }

    fn finish(self, error: Option<&CStr>) {
        let reply = self.reply;
        std::mem::forget(self);
        // SAFETY: the reply is unanswered, and its `Answer` is gone.
        unsafe { sys::fwp_answer(reply, error.map_or(std::ptr::null(), CStr::as_ptr)) }
    }
}

impl<T: Record> Drop for Answer<T> {
    fn drop(&mut self) {
        // SAFETY: `finish` has not run, so the reply is unanswered.
        unsafe { sys::fwp_answer(self.reply, c"the procedure ended without an answer".as_ptr()) }
    }
}
