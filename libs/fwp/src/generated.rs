//! What the module of `procedures!` is built on. It is public only for that module.
//!
//! Rust stages use the same codec as C, in libs/service. So each message has a twin with the layout
//! of its C struct, and this module converts between the two.

use crate::dispatch::{self, Callback};
use crate::error::check;
use crate::sys::{self, RawMessage};
use crate::{Answer, Call, CallError, CallErrorKind, ConnectionError, Message, Result, Stage};
use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_void};

// ---- Values ----

/// A value as the codec holds it.
///
/// # Safety
/// The type must have the layout of its C type, and be valid when it is all zeros.
pub unsafe trait Raw {
    type Value;

    /// Overwrites a zeroed value. Returns `None` if the new value is over its limits.
    fn store(&mut self, value: &Self::Value) -> Option<()>;
    fn load(&self) -> Self::Value;
}

/// A message of a .proto.
pub trait Record: Sized + 'static {
    type Raw: Raw<Value = Self>;
}

pub(crate) fn to_raw<T: Record>(record: &T) -> Option<T::Raw> {
    // SAFETY: `Raw` promises that zeros are valid.
    let mut raw: T::Raw = unsafe { std::mem::zeroed() };
    raw.store(record).map(|()| raw)
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        // SAFETY: these are the same in C.
        unsafe impl Raw for $type {
            type Value = Self;

            fn store(&mut self, value: &Self) -> Option<()> {
                *self = *value;
                Some(())
            }

            fn load(&self) -> Self {
                *self
            }
        }
    )*};
}
scalars!(bool, u8, i32, i64, u32, u64, f32, f64);

/// A `string` in `N` bytes, with its terminating zero.
#[repr(C)]
pub struct Text<const N: usize>([u8; N]);

// SAFETY: it is an array of `char`.
unsafe impl<const N: usize> Raw for Text<N> {
    type Value = String;

    fn store(&mut self, value: &String) -> Option<()> {
        let fits = value.len() < N && !value.contains('\0');
        fits.then(|| self.0[..value.len()].copy_from_slice(value.as_bytes()))
    }

    fn load(&self) -> String {
        let text = self.0.split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(text).into_owned()
    }
}

/// A `bytes` of up to `N`.
#[repr(C)]
pub struct Bytes<const N: usize> {
    len: u16,
    data: [u8; N],
}

// SAFETY: the generated C has the same two members.
unsafe impl<const N: usize> Raw for Bytes<N> {
    type Value = Vec<u8>;

    fn store(&mut self, value: &Vec<u8>) -> Option<()> {
        store_repeated(&mut self.len, &mut self.data, value)
    }

    fn load(&self) -> Vec<u8> {
        self.data[..self.len.into()].to_vec()
    }
}

pub fn store_optional<R: Raw>(has: &mut bool, raw: &mut R, value: &Option<R::Value>) -> Option<()> {
    *has = value.is_some();
    value.as_ref().map_or(Some(()), |value| raw.store(value))
}

pub fn load_optional<R: Raw>(has: bool, raw: &R) -> Option<R::Value> {
    has.then(|| raw.load())
}

pub fn store_repeated<R: Raw>(count: &mut u16, raw: &mut [R], values: &[R::Value]) -> Option<()> {
    *count = values.len().try_into().ok()?;
    let mut pairs = raw.get_mut(..values.len())?.iter_mut().zip(values);
    pairs.try_for_each(|(raw, value)| raw.store(value))
}

pub fn load_repeated<R: Raw>(count: u16, raw: &[R]) -> Vec<R::Value> {
    raw[..count.into()].iter().map(Raw::load).collect()
}

// ---- Calling ----

/// `struct fwp_call`.
#[repr(C)]
pub struct RawCall {
    key: *const c_char,
    timeout_ns: u64,
}

/// `struct fwp_call_result`.
#[repr(C)]
pub struct RawCallResult {
    status: c_int,
    may_have_run: bool,
    error: *const c_char,
}

pub type OnResult = unsafe extern "C" fn(*mut c_void, &RawCallResult, *const c_void);

/// Calls a procedure through its function in the generated C.
///
/// # Safety
/// `stub` must be such a function, for a procedure that takes a `Q` and returns an `A`.
pub unsafe fn call<S: Stage, Q: Record, A: Record, F>(
    stub: impl FnOnce(&RawCall, *const c_void, OnResult, *mut c_void) -> c_int,
    options: Call,
    request: &Q,
    on_result: F,
) -> Result<(), ConnectionError>
where
    F: FnOnce(&mut S, Result<A, CallError>) -> Result + 'static,
{
    let key = options.key.map(CString::new).transpose().map_err(|_| ConnectionError::ZeroByte)?;
    let request = to_raw(request).ok_or(ConnectionError::Invalid)?;
    let timeout_ns = options.timeout.map(|it| it.as_nanos().try_into().unwrap_or(u64::MAX));
    let options = RawCall {
        key: key.as_ref().map_or(std::ptr::null(), |key| key.as_ptr()),
        timeout_ns: timeout_ns.map_or(0, |it| it.max(1)), // in C, 0 means the default
    };
    check(Callback::start(on_result, |context| {
        stub(&options, (&raw const request).cast(), deliver::<S, A, F>, context)
    }))
}

/// # Safety
/// `context` must be the one that `call` made, and the rest must be that call's result.
unsafe extern "C" fn deliver<S: Stage, A: Record, F>(
    context: *mut c_void,
    result: &RawCallResult,
    reply: *const c_void,
) where
    F: FnOnce(&mut S, Result<A, CallError>) -> Result,
{
    // SAFETY: the caller's promise.
    let (reply, text) = unsafe { (&*reply.cast::<A::Raw>(), sys::text_of(result.error)) };
    let kind = match result.status {
        1 => CallErrorKind::Failed,
        2 => CallErrorKind::Unavailable,
        3 => CallErrorKind::TimedOut,
        5 => CallErrorKind::BadRequest,
        6 => CallErrorKind::NoProcedure,
        _ => CallErrorKind::BadReply,
    };
    let result = match text {
        None => Ok(reply.load()),
        Some(text) => Err(CallError { kind, may_have_run: result.may_have_run, text: text.into() }),
    };
    // SAFETY: the caller's promise. The runtime calls this once for each call.
    unsafe { Callback::<F>::run(context, "on_result", |closure, stage| closure(stage, result)) }
}

// ---- Serving ----

thread_local! {
    /// While `serve` runs, a pointer to its reference to the service.
    static SERVICE: Cell<*mut c_void> = const { Cell::new(std::ptr::null_mut()) };
}

/// Runs the calls in a message through the dispatcher in the generated C.
pub fn serve<S: ?Sized>(
    c_dispatch: impl FnOnce(*mut RawMessage),
    mut service: &mut S,
    mut message: Message,
) -> Result {
    // The connection carries other calls too, so an error in one's callback must not reset it.
    dispatch::serve(None, || {
        SERVICE.set((&raw mut service).cast());
        c_dispatch(&mut message.as_raw());
        SERVICE.set(std::ptr::null_mut());
        Ok(())
    })
}

/// The body of a procedure's function, which the generated C calls.
///
/// # Safety
/// It must run inside `serve` for an `S`, with the arguments of a procedure from `Q` to `A`.
pub unsafe fn run<S: ?Sized, Q: Record, A: Record>(
    name: &str,
    request: *const c_void,
    reply: *mut c_void,
    procedure: impl FnOnce(&mut S, Q, Answer<A>) -> Result,
) -> *const c_char {
    // SAFETY: the caller's promise. `serve` does not use its reference meanwhile.
    let (service, request, answer) = unsafe {
        (&mut **SERVICE.get().cast::<*mut S>(), &*request.cast::<Q::Raw>(), Answer::new(reply))
    };
    if let Err(error) = procedure(service, request.load(), answer) {
        dispatch::log_error(name, &*error);
    }
    later()
}

/// `FWP_LATER`. The `Answer` decides when the call is answered, which may have been already.
#[inline] // so that only a stage which serves refers to the symbol
fn later() -> *const c_char {
    #[cfg(edgectl)]
    unsafe extern "C" {
        static fwp_later_: c_char;
    }
    #[cfg(edgectl)]
    return &raw const fwp_later_;
    #[cfg(not(edgectl))]
    std::ptr::null()
}
