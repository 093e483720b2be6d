//! The calls that concern the whole instance: settings, the timer, random bytes and exiting.

use crate::{dispatch, sys};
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

/// Ends this instance cleanly, once the running handler has returned and its responses have gone.
/// What was sent is delivered, and the client's next packet gets a fresh instance.
///
/// Calling this from [`init`](crate::Stage::init) is a crash.
pub fn exit() {
    dispatch::request_exit();
}
