//! The calls that concern the whole instance: settings, its key, the timer, random bytes and its
//! end.

use crate::{Result, Stage, dispatch, sys};
use std::cell::Cell;
use std::ffi::CString;
use std::time::Duration;

/// A value under this stage's `with:` in chain.yaml. Nested values have dotted names, and lists
/// count from 0: `"rules.0.port"`. A subscriber's own settings take the place of the chain's.
pub fn setting(name: &str) -> Option<String> {
    let name = CString::new(name).ok()?;
    // SAFETY: `name` is a C string, and the result is copied before the settings can change.
    let value = unsafe { sys::bytes_of(sys::fwp_setting(name.as_ptr())) }?;
    Some(String::from_utf8_lossy(value).into_owned())
}

/// The key of a `per-key` chain's instance. Each kind is a namespace of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Key {
    /// Public: whoever knows the name can reach the instance. It may be any text from a client.
    Name(&'static str),
    /// A hash of the client's cookie, in 64 hexadecimal digits.
    Session(&'static str),
    /// Reached by the sessions that a login service has bound to it.
    Account(&'static str),
}

impl Key {
    /// The key without its kind.
    pub fn text(self) -> &'static str {
        let (Self::Name(text) | Self::Session(text) | Self::Account(text)) = self;
        text
    }
}

/// The instance's key. It is `None` if the chain is not `per-key`, and in [`init`](Stage::init).
pub fn key() -> Option<Key> {
    let raw = sys::fwp_key();
    // SAFETY: the text is a C string, which lasts as long as the instance.
    let text = std::str::from_utf8(unsafe { sys::bytes_of(raw.text) }?).ok()?;
    match raw.kind {
        1 => Some(Key::Name(text)),
        2 => Some(Key::Session(text)),
        3 => Some(Key::Account(text)),
        _ => None,
    }
}

/// Has [`on_timer`](crate::Stage::on_timer) run once, no sooner than `delay` from now.
///
/// A stage has one timer, so this replaces an earlier call. A timer that is set in
/// [`init`](crate::Stage::init) counts from each instance's start. A timer does not keep an idle
/// instance alive.
pub fn set_timer(delay: Duration) {
    sys::fwp_set_timer(delay.as_nanos().try_into().unwrap_or(u64::MAX));
}

/// Undoes [`set_timer`].
pub fn cancel_timer() {
    sys::fwp_cancel_timer();
}

/// Fills `buffer` with unpredictable bytes, which are fit for keys and differ in every instance.
/// The crates `getrandom` and `rand` draw on the same source.
///
/// Calling this from [`init`](crate::Stage::init) is a crash, because every instance would share
/// the result.
pub fn fill_random(buffer: &mut [u8]) {
    // SAFETY: the pointer and the length are those of a mutable slice.
    unsafe { sys::fwp_random(buffer.as_mut_ptr(), buffer.len()) }
}

/// Has `hook` run when the host is about to end the instance, because it is idle or no longer
/// wanted. Call this from [`init`](Stage::init), as in `fwp::on_idle(Self::save)`. A later call is a
/// crash.
///
/// The hook may write to [`storage`](crate::storage) and call backends: the instance ends once that
/// work is done, or after the chain's `stop_grace`. It does not run after a crash or [`exit`].
pub fn on_idle<S: Stage>(hook: impl FnOnce(&mut S) -> Result + 'static) {
    type Hook = Box<dyn FnOnce(&mut dyn Stage) -> Result>;
    thread_local! {
        static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
    }
    extern "C" fn call() {
        if let Some(hook) = HOOK.take() {
            dispatch::run("on_idle", hook);
        }
    }
    HOOK.set(Some(Box::new(|stage| hook(dispatch::downcast(stage)))));
    sys::fwp_set_on_idle_(call);
}

/// Ends this instance cleanly, once the running handler has returned, the closures that wait for
/// [`storage`](crate::storage) have run, and its responses have gone. What was written is committed.
/// What was sent is delivered, and the client's next packet gets a fresh instance.
///
/// Calling this from [`init`](crate::Stage::init) is a crash.
pub fn exit() {
    dispatch::request_exit();
}
