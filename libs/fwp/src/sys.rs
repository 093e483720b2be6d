//! The C interface that this crate wraps. fwp.h documents each item.

use crate::{ConnectionError, Direction};
use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

/// `struct fwp_msg`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RawMessage {
    pub(crate) data: *mut u8,
    pub(crate) len: usize,
    pub(crate) conn: u32,
    pub(crate) kind: u8,
    pub(crate) direction: u8,
    pub(crate) more: bool,
}

/// `struct fwp_peer`.
#[repr(C)]
pub struct RawPeer {
    pub address: [u8; 16],
    pub local_address: [u8; 16],
    pub port: u16,
    pub local_port: u16,
    pub mtu: u16,
    pub ip_version: u8,
    pub protocol: u8,
}

/// `struct fwp_request`.
#[repr(C)]
pub struct RawRequest {
    pub method: *const c_char,
    pub path: *const c_char,
    pub query: *const c_char,
    pub body: *const u8,
    pub body_len: usize,
}

/// `struct fwp_header`.
#[repr(C)]
pub struct RawHeader {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// `enum fwp_websocket_type`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WebSocketType {
    Text = 1,
    Binary,
}

/// `struct fwp_websocket_msg`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RawWebSocketMessage {
    pub data: *const u8,
    pub len: usize,
    pub conn: u32,
    pub kind: WebSocketType,
    pub more: bool,
}

/// `struct fwp_response`.
#[repr(C)]
#[derive(Debug)]
pub struct RawResponse {
    pub status: c_int,
    pub error: *const c_char,
    pub headers: *const *const c_char,
    pub body: *const u8,
    pub body_len: usize,
}

/// `struct fwp_fetch`.
#[repr(C)]
pub struct RawFetch {
    pub backend: *const c_char,
    pub method: *const c_char,
    pub target: *const c_char,
    pub headers: *const *const c_char,
    pub body: *const u8,
    pub body_len: usize,
    pub timeout_ns: u64,
    pub max_body: usize,
    pub on_response: unsafe extern "C" fn(context: *mut c_void, response: &RawResponse),
    pub context: *mut c_void,
    pub key: *const c_char,
}

/// `struct fwp_key`.
#[repr(C)]
pub struct RawKey {
    pub kind: c_int,
    pub text: *const c_char,
}

/// `struct fwp_entry`.
#[repr(C)]
pub struct RawEntry {
    pub name: *const c_char,
    pub value: *const u8,
    pub len: usize,
}

/// `struct fwp_page`.
#[repr(C)]
#[derive(Debug)]
pub struct RawPage {
    pub entries: *const RawEntry,
    pub count: usize,
    pub more: bool,
}

/// `struct fwp_list`.
#[repr(C)]
pub struct RawList {
    pub prefix: *const c_char,
    pub after: *const c_char,
    pub limit: usize,
    pub names_only: bool,
    pub on_page: unsafe extern "C" fn(context: *mut c_void, result: c_int, page: &RawPage),
    pub context: *mut c_void,
}

/// Declares the runtime's functions. Outside edgectl's build they are defined to panic, so that a
/// stage's crate links under `cargo test`.
macro_rules! runtime {
    ($($safety:ident fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        #[cfg(edgectl)]
        unsafe extern "C" {
            $(pub $safety fn $name($($argument: $type),*) $(-> $result)?;)*
        }
        $(
            #[cfg(not(edgectl))]
            absent!($safety $name($($type),*) $(-> $result)?);
        )*
    };
}

#[cfg(not(edgectl))]
macro_rules! absent {
    (safe $name:ident($($type:ty),*) $(-> $result:ty)?) => {
        pub fn $name($(_: $type),*) $(-> $result)? { outside_an_instance() }
    };
    (unsafe $name:ident($($type:ty),*) $(-> $result:ty)?) => {
        pub unsafe fn $name($(_: $type),*) $(-> $result)? { outside_an_instance() }
    };
}

#[cfg(not(edgectl))]
fn outside_an_instance() -> ! {
    panic!("fwp's calls work only in an instance; test this code with pytest's `serve` fixture")
}

runtime! {
    unsafe fn fwp_forward(msg: *mut RawMessage) -> c_int;
    unsafe fn fwp_drop(msg: *const RawMessage);
    unsafe fn fwp_keep(msg: *const RawMessage) -> c_int;
    unsafe fn fwp_send(conn: u32, direction: Direction, data: *const u8, len: usize) -> c_int;

    safe fn fwp_peer(conn: u32) -> *const RawPeer;
    safe fn fwp_count(conn: u32, direction: Direction, messages: u64, bytes: u64) -> c_int;
    safe fn fwp_close(conn: u32) -> c_int;
    safe fn fwp_abort(conn: u32) -> c_int;
    safe fn fwp_hold_open();
    unsafe fn fwp_open(conn: u32, facts: *const *const c_char) -> c_int;
    unsafe fn fwp_fact(conn: u32, name: *const c_char) -> *const c_char;

    safe fn fwp_is_blocked(conn: u32, direction: Direction) -> bool;
    safe fn fwp_pause(conn: u32, direction: Direction) -> c_int;
    safe fn fwp_resume(conn: u32, direction: Direction) -> c_int;
    safe fn fwp_end(conn: u32, direction: Direction) -> c_int;
    unsafe fn fwp_connect(backend: *const c_char) -> u32;

    safe fn fwp_key() -> RawKey;
    unsafe fn fwp_connect_key(backend: *const c_char, name: *const c_char) -> u32;

    unsafe fn fwp_storage_get(
        name: *const c_char,
        on_value: unsafe extern "C" fn(*mut c_void, c_int, *const u8, usize),
        context: *mut c_void
    ) -> c_int;
    unsafe fn fwp_storage_put(name: *const c_char, value: *const u8, len: usize) -> c_int;
    unsafe fn fwp_storage_delete(name: *const c_char) -> c_int;
    unsafe fn fwp_storage_sync(
        on_commit: unsafe extern "C" fn(*mut c_void, c_int), context: *mut c_void
    ) -> c_int;
    unsafe fn fwp_storage_list(list: *const RawList) -> c_int;

    unsafe fn fwp_request(msg: *const RawMessage) -> RawRequest;
    unsafe fn fwp_header(msg: *const RawMessage, name: *const c_char) -> *const c_char;
    unsafe fn fwp_target(msg: *const RawMessage) -> *const c_char;
    unsafe fn fwp_request_id(msg: *const RawMessage) -> *const c_char;
    unsafe fn fwp_next_header(msg: *const RawMessage, header: *mut RawHeader) -> bool;
    unsafe fn fwp_respond(
        conn: u32, status: c_int, headers: *const *const c_char, body: *const u8, len: usize
    ) -> c_int;
    unsafe fn fwp_respond_start(
        conn: u32, status: c_int, headers: *const *const c_char, length: i64
    ) -> c_int;
    unsafe fn fwp_respond_part(conn: u32, data: *const u8, len: usize, more: bool) -> c_int;

    unsafe fn fwp_is_websocket(msg: *const RawMessage) -> bool;
    unsafe fn fwp_websocket_accept(
        conn: u32,
        headers: *const *const c_char,
        on_message: unsafe extern "C" fn(&RawWebSocketMessage)
    ) -> c_int;
    unsafe fn fwp_websocket_send(
        conn: u32, kind: WebSocketType, data: *const u8, len: usize, more: bool
    ) -> c_int;
    unsafe fn fwp_websocket_close(conn: u32, code: u16, reason: *const c_char) -> c_int;

    unsafe fn fwp_fetch(fetch: *const RawFetch) -> c_int;
    unsafe fn fwp_response_header(response: *const RawResponse, name: *const c_char)
        -> *const c_char;

    unsafe fn fwp_answer(reply: *mut c_void, error: *const c_char);

    safe fn fwp_set_timer(delay_ns: u64);
    safe fn fwp_cancel_timer();
    unsafe fn fwp_random(buffer: *mut u8, len: usize);
    unsafe fn fwp_setting(name: *const c_char) -> *const c_char;
    unsafe fn fwp_exit() -> !;

    // These are not in fwp.h, but in fwp_private.h and the runtime's own runtime.h.
    safe fn fwp_set_on_idle_(on_idle: extern "C" fn());
    unsafe fn rt_log(text: *const u8, len: usize);
    safe fn platform_abort() -> !;
    safe fn rt_enable_exit_delay();
    safe fn rt_delay_exit();
    safe fn rt_end_exit_delay() -> bool;
}

/// Names and values in turn and then a null pointer, as `FWP_PAIRS` makes them.
pub struct Pairs {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl Pairs {
    pub fn new(pairs: &[(&str, &str)]) -> Result<Self, ConnectionError> {
        let strings = pairs.iter().flat_map(|&(name, value)| [name, value]).map(CString::new);
        let strings: Vec<_> =
            strings.collect::<Result<_, _>>().map_err(|_| ConnectionError::ZeroByte)?;
        let pointers = strings.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { pointers, _strings: strings })
    }

    pub fn as_ptr(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}

/// The bytes of a C string, or `None` for a null pointer.
///
/// # Safety
/// `string` must be null, or a C string that does not change during `'a`.
pub unsafe fn bytes_of<'a>(string: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_bytes())
}

/// Like [`bytes_of`], as text in which bytes that are not UTF-8 have become U+FFFD.
///
/// # Safety
/// As for [`bytes_of`].
pub unsafe fn text_of<'a>(string: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    unsafe { bytes_of(string) }.map(String::from_utf8_lossy)
}
