//! The control socket's HTTP server. It takes one request on each connection, and passes it to a
//! handler, which is `Control::handle` in `requests`.
//!
//! A few `acceptor` threads wait for connections, and start a `request` thread for each. The server
//! goes on answering when the host is out of descriptors or threads, so that the operator can still
//! control an overloaded host.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

/// The most bytes in a request's line and headers together.
const MAX_HEAD: u64 = 16 << 10;
const MAX_HEADERS: usize = 64;
const MAX_BODY: u64 = 256 << 20;
/// Parsed JSON takes up to about this many times the size of its text.
const PARSED_SIZE_FACTOR: u64 = 8;
/// How long a peer may stall while it sends a request or reads an answer.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Each acceptor answers a request itself when no thread can be started for that request.
const ACCEPTORS: usize = 4;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

type Reader = BufReader<UnixStream>;

pub(crate) struct Request {
    pub method: String,
    pub url: String,
    /// The body, or why it could not be read. Only a route that asks for the body gets that error.
    body: Result<Vec<u8>>,
    stream: UnixStream,
}

/// Reads up to and including `end`, which ends with a line feed.
fn read_through(reader: &mut Reader, end: &[u8]) -> Result<Vec<u8>> {
    let mut reader = reader.take(MAX_HEAD);
    let mut bytes = Vec::new();
    while !bytes.ends_with(end) {
        ensure!(reader.read_until(b'\n', &mut bytes)? > 0, "the request is cut short");
    }
    Ok(bytes)
}

/// Appends exactly `length` bytes to `body`.
fn append_to_body(reader: &mut Reader, length: u64, body: &mut Vec<u8>) -> Result<()> {
    let total = length.saturating_add(body.len() as u64);
    ensure!(total <= MAX_BODY, "the request is over 256 MiB");
    if total > MAX_HEAD {
        pool::reserve::check_address_space((total * PARSED_SIZE_FACTOR) as usize)
            .context("this host is short of memory")?;
    }
    body.reserve(length as usize);
    ensure!(reader.take(length).read_to_end(body)? as u64 == length, "the request is cut short");
    Ok(())
}

fn read_body(reader: &mut Reader, headers: &[httparse::Header]) -> Result<Vec<u8>> {
    let header = |name| headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    if header("expect").is_some() {
        reader.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    let mut body = Vec::new();
    if header("transfer-encoding").is_some() {
        // The body is in chunks, each with a line before it for its size. An empty chunk ends it.
        loop {
            let line = read_through(reader, b"\r\n")?;
            let Ok(httparse::Status::Complete((_, length))) = httparse::parse_chunk_size(&line)
            else {
                bail!("a chunk's size is not valid");
            };
            append_to_body(reader, length, &mut body)?;
            read_through(reader, b"\r\n")?;
            if length == 0 {
                break;
            }
        }
    } else if let Some(length) = header("content-length") {
        append_to_body(reader, std::str::from_utf8(length.value)?.parse()?, &mut body)?;
    }
    Ok(body)
}

impl Request {
    fn read(stream: UnixStream) -> Result<Self> {
        stream.set_read_timeout(Some(STALL_TIMEOUT))?;
        stream.set_write_timeout(Some(STALL_TIMEOUT))?;
        let mut reader = BufReader::new(stream);
        let head = read_through(&mut reader, b"\r\n\r\n")?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(&head)?;
        Ok(Self {
            method: parsed.method.context("the request has no method")?.to_owned(),
            url: parsed.path.context("the request has no target")?.to_owned(),
            body: read_body(&mut reader, parsed.headers),
            stream: reader.into_inner(),
        })
    }

    /// Takes the body, and parses it as JSON.
    pub(crate) fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        let body = std::mem::replace(&mut self.body, Ok(Vec::new()))?;
        serde_json::from_slice(&body).context("the request is not valid")
    }

    /// Sends the JSON with status 200, or the error as JSON with status 400.
    pub(crate) fn respond(self, answer: Result<String>) {
        let (status, body) = match answer {
            Ok(body) => ("200 OK", body),
            Err(error) => {
                ("400 Bad Request", serde_json::json!({"error": format!("{error:#}")}).to_string())
            }
        };
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
        );
        let mut stream = self.into_stream();
        let _ = stream.write_all(head.as_bytes()).and_then(|()| stream.write_all(body.as_bytes()));
    }

    /// Gives up the connection, for a handler that streams its own response.
    pub(crate) fn into_stream(self) -> UnixStream {
        self.stream
    }
}

type Handler = Arc<dyn Fn(Request) + Send + Sync>;

/// Starts the threads that serve the listener for as long as the process lives.
pub(crate) fn serve(listener: UnixListener, handler: Handler) -> io::Result<()> {
    let listener = Arc::new(listener);
    for _ in 0..ACCEPTORS {
        let (listener, handler) = (listener.clone(), handler.clone());
        thread::Builder::new().name("acceptor".into()).spawn(move || {
            loop {
                // Linux reserves the new descriptor when `accept` begins to wait, so each acceptor
                // holds a descriptor that the chains' clients cannot use up.
                match listener.accept() {
                    Ok((stream, _)) => handle_on_own_thread(stream, &handler),
                    Err(_) => thread::sleep(ACCEPT_RETRY),
                }
            }
        })?;
    }
    Ok(())
}

fn handle_on_own_thread(stream: UnixStream, handler: &Handler) {
    // The stream goes through a channel, so that it is not lost with a thread that fails to start.
    let (sender, receiver) = mpsc::channel();
    let handler_for_thread = handler.clone();
    let spawned = thread::Builder::new().name("request".into()).spawn(move || {
        if let Ok(stream) = receiver.recv() {
            handle(stream, &handler_for_thread);
        }
    });
    if spawned.is_ok() {
        let _ = sender.send(stream);
    } else {
        handle(stream, handler);
    }
}

fn handle(stream: UnixStream, handler: &Handler) {
    if let Ok(request) = Request::read(stream) {
        handler(request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(bytes: &[u8]) -> Result<(String, serde_json::Value)> {
        let (mut client, server) = UnixStream::pair()?;
        client.write_all(bytes)?;
        drop(client);
        let mut request = Request::read(server)?;
        Ok((request.url.clone(), request.json()?))
    }

    #[test]
    fn a_request_is_read_and_a_damaged_one_is_an_error() {
        let valid = b"POST /a?b=c HTTP/1.1\r\nHost: x\r\ncontent-LENGTH: 5\r\n\r\n[1,2]junk";
        assert_eq!(parse(valid).unwrap(), ("/a?b=c".into(), serde_json::json!([1, 2])));
        for end in 0..valid.len() - "junk".len() {
            assert!(parse(&valid[..end]).is_err(), "cut at {end}");
        }
        let chunked = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n[1\r\n3\r\n,2]\r\n0\r\n\r\n";
        assert_eq!(parse(chunked).unwrap().1, serde_json::json!([1, 2]));
        let huge = b"POST / HTTP/1.1\r\nContent-Length: 18446744073709551615\r\n\r\n";
        assert!(parse(huge).unwrap_err().to_string().contains("over 256 MiB"));
        assert!(parse(&[b'a'; 2 * MAX_HEAD as usize]).is_err());

        let (mut rng, mut refused) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let mut damaged = if rng.bool() { valid.to_vec() } else { chunked.to_vec() };
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..damaged.len());
                damaged[at] = rng.u8(..);
            }
            refused += usize::from(parse(&damaged).is_err());
        }
        assert!(refused > 1000);
    }
}
