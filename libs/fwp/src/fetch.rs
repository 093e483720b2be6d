//! HTTP requests to the chain's backends.

use crate::error::check;
use crate::sys::{self, Pairs, RawFetch, RawResponse};
use crate::{Connection, ConnectionError, dispatch};
use std::borrow::Cow;
use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::time::Duration;

/// An HTTP/1.1 request to one of the chain's `backends`, which any stage may make. The instance
/// keeps its connections for later requests.
///
/// ```no_run
/// # fn example(request: fwp::Request) -> fwp::Result {
/// fwp::Fetch::new("api", "POST", "/orders")
///     .header("Content-Type", "application/json")
///     .body(request.body())
///     .for_connection(request.connection())
///     .send()?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use = "a request is made only by `send`"]
pub struct Fetch<'a> {
    backend: &'a str,
    method: &'a str,
    target: &'a str,
    headers: Vec<(&'a str, &'a str)>,
    body: &'a [u8],
    timeout: Option<Duration>,
    max_body: Option<usize>,
    key: Option<&'a str>,
    connection: Option<Connection>,
}

/// Names one [`Fetch`] that was sent. Use it as the key of a map, to keep state for the response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FetchId(u64);

/// What a request's context points to, until the response comes.
#[derive(Clone, Copy, Debug)]
struct Pending {
    id: FetchId,
    connection: Option<Connection>,
}

thread_local! {
    static LAST_ID: Cell<u64> = const { Cell::new(0) };
}

impl<'a> Fetch<'a> {
    /// `backend` is a name under `backends`. `target` is the path and query, with any %-escapes
    /// made already.
    pub fn new(backend: &'a str, method: &'a str, target: &'a str) -> Self {
        Self {
            backend,
            method,
            target,
            headers: Vec::new(),
            body: &[],
            timeout: None,
            max_body: None,
            key: None,
            connection: None,
        }
    }

    /// Adds a header, which may not be `Content-Length`, `Connection` or another hop-by-hop one.
    /// Without a `Host`, the request gets that of the backend's URL.
    pub fn header(mut self, name: &'a str, value: &'a str) -> Self {
        self.headers.push((name, value));
        self
    }

    /// Sets the body, which may have any length.
    pub fn body(self, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { body: body.as_ref(), ..self }
    }

    /// Limits the time of the whole exchange. The default is 60 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Makes a response with a longer body a failure. The default is 1 MiB, and the least is 1.
    pub fn max_body(self, len: usize) -> Self {
        Self { max_body: Some(len), ..self }
    }

    /// Chooses the instance of a `per-key` chain, for a `chain://` backend. The default is this
    /// instance's own key.
    pub fn key(self, name: &'a str) -> Self {
        Self { key: Some(name), ..self }
    }

    /// Names the client's connection that waits for the answer, for [`Response::connection`].
    pub fn for_connection(self, connection: Connection) -> Self {
        Self { connection: Some(connection), ..self }
    }

    /// Starts the request, of which it makes a copy. [`on_response`](crate::Stage::on_response)
    /// then runs once, unless this has failed or the instance ends first.
    ///
    /// The error is [`Invalid`](ConnectionError::Invalid) for an unknown backend, or a method,
    /// target, key or header that is not allowed; [`TooBig`](ConnectionError::TooBig) for a head over
    /// 32 KiB; and [`Full`](ConnectionError::Full), with no `on_drain`, if the instance has no room.
    /// Calling this from [`init`](crate::Stage::init) is a crash.
    #[inline] // so that the build links the HTTP parser only into a stage that calls this
    pub fn send(self) -> Result<FetchId, ConnectionError> {
        let c_string = |text: &str| CString::new(text).map_err(|_| ConnectionError::ZeroByte);
        let (backend, method) = (c_string(self.backend)?, c_string(self.method)?);
        let (target, headers) = (c_string(self.target)?, Pairs::new(&self.headers)?);
        let key = self.key.map(c_string).transpose()?;
        let timeout_ns = self.timeout.map(|it| it.as_nanos().try_into().unwrap_or(u64::MAX));
        LAST_ID.set(LAST_ID.get() + 1);
        let id = FetchId(LAST_ID.get());
        let pending = Box::into_raw(Box::new(Pending { id, connection: self.connection }));
        let raw = RawFetch {
            backend: backend.as_ptr(),
            method: method.as_ptr(),
            target: target.as_ptr(),
            headers: headers.as_ptr(),
            body: self.body.as_ptr(),
            body_len: self.body.len(),
            // In C, 0 means the default.
            timeout_ns: timeout_ns.map_or(0, |it| it.max(1)),
            max_body: self.max_body.map_or(0, |it| it.max(1)),
            on_response,
            context: pending.cast(),
            key: key.as_ref().map_or(std::ptr::null(), |it| it.as_ptr()),
        };
        // SAFETY: each pointer is valid for this call, which copies all but the context.
        let result = check(unsafe { sys::fwp_fetch(&raw) });
        if result.is_err() {
            // SAFETY: `on_response` will not run, so the box is still this function's.
            drop(unsafe { Box::from_raw(pending) });
        }
        result.map(|()| id)
    }
}

/// # Safety
/// `context` must be the box that `Fetch::send` made, and `raw` a response from the runtime.
unsafe extern "C" fn on_response(context: *mut c_void, raw: &RawResponse) {
    // SAFETY: the caller's promise. The runtime calls this once for each request.
    let pending = *unsafe { Box::from_raw(context.cast::<Pending>()) };
    dispatch::on_response(Response { raw, pending });
}

/// A backend's whole response to a [`Fetch`], or that request's failure.
#[derive(Debug)]
pub struct Response<'a> {
    raw: &'a RawResponse,
    pending: Pending,
}

impl Response<'_> {
    /// What [`Fetch::send`] returned.
    pub fn id(&self) -> FetchId {
        self.pending.id
    }

    /// What [`Fetch::for_connection`] was given. That connection may have closed meanwhile.
    pub fn connection(&self) -> Option<Connection> {
        self.pending.connection
    }

    /// The backend's status. After a failure, it is 504 for a timeout and otherwise 502.
    pub fn status(&self) -> u16 {
        self.raw.status as u16
    }

    /// The cause, if the request has failed. The response then has no headers and no body.
    pub fn error(&self) -> Option<Cow<'_, str>> {
        // SAFETY: the pointer is null, or a C string that lives as long as the response.
        unsafe { sys::text_of(self.raw.error) }
    }

    /// The value of the first header with this name, whose case is ignored. Bytes that are not
    /// UTF-8 become U+FFFD.
    pub fn header(&self, name: &str) -> Option<Cow<'_, str>> {
        let name = CString::new(name).ok()?;
        // SAFETY: the arguments are valid, and the result lives as long as the response.
        unsafe { sys::text_of(sys::fwp_response_header(self.raw, name.as_ptr())) }
    }

    /// The name and value of each header, but for `Content-Length` and the hop-by-hop ones.
    pub fn headers(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
        let mut pair = self.raw.headers;
        std::iter::from_fn(move || {
            // SAFETY: the list has pairs of C strings and then a null pointer, which `pair` never
            // passes. It lives as long as the response.
            unsafe {
                let header = (sys::text_of(*pair)?, sys::text_of(*pair.add(1))?);
                pair = pair.add(2);
                Some(header)
            }
        })
    }

    /// The whole body.
    pub fn body(&self) -> &[u8] {
        // SAFETY: the body is never null, and lives as long as the response.
        unsafe { std::slice::from_raw_parts(self.raw.body, self.raw.body_len) }
    }
}
