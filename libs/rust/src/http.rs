//! httparse's parsers, for the `http` stage. `guest.h` documents these functions.

use crate::Bytes;
use core::mem::MaybeUninit;
use httparse::{Error, Request, Status};

const MAX_HEADERS: usize = 100;

/// C's `struct httparse_head`.
#[repr(C)]
struct Head {
    method: Bytes,
    target: Bytes,
    minor_version: usize,
    count: usize,
    /// Each header's name and value. The first `count` are set.
    headers: [[Bytes; 2]; MAX_HEADERS],
}

#[unsafe(no_mangle)]
extern "C" fn httparse_head(text: Bytes, head: &mut Head) -> i32 {
    let mut headers = [MaybeUninit::uninit(); MAX_HEADERS];
    let mut request = Request::new(&mut []);
    match request.parse_with_uninit_headers(text.get(), &mut headers) {
        Ok(Status::Complete(len)) if len == text.len => {}
        Err(Error::TooManyHeaders) => return 431,
        _ => return 400,
    }
    let bytes = |text: Option<&str>| Bytes::of(text.unwrap_or_default().as_bytes());
    (head.method, head.target) = (bytes(request.method), bytes(request.path));
    (head.minor_version, head.count) = (request.version.unwrap_or(0).into(), request.headers.len());
    for (to, header) in head.headers.iter_mut().zip(request.headers) {
        *to = [bytes(Some(header.name)), Bytes::of(header.value)];
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn httparse_chunk_size(line: Bytes, size: &mut u64) -> bool {
    let Ok(Status::Complete((len, found))) = httparse::parse_chunk_size(line.get()) else {
        return false;
    };
    *size = found;
    len == line.len
}
