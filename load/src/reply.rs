//! Decides whether the bytes that a client has received are a whole reply, and a correct one.
//!
//! A wrong reply is an error. For a stream, `Ok(None)` means that the reply is not whole yet.

use anyhow::{Result, anyhow, ensure};
use memchr::memmem;

const MAX_REPLY_LEN: usize = 64 << 20;
/// How many bytes of a wrong reply its error shows.
const EXCERPT_LEN: usize = 60;
const MAX_HTTP_HEADERS: usize = 100;

/// What a client can do after a correct reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    AskAgain,
    /// The server is closing the connection, so a new client has to take this one's place.
    Leave,
}

/// Checks that a whole reply contains the expected bytes.
pub fn check(reply: &[u8], expect: &[u8]) -> Result<Next> {
    let excerpt = &reply[..reply.len().min(EXCERPT_LEN)];
    let is_correct = memmem::find(reply, expect).is_some();
    ensure!(is_correct, "a reply lacks what was expected: `{}`", excerpt.escape_ascii());
    Ok(Next::AskAgain)
}

fn check_len(received: &[u8]) -> Result<()> {
    ensure!(received.len() <= MAX_REPLY_LEN, "a reply is over {} MiB", MAX_REPLY_LEN >> 20);
    Ok(())
}

/// Judges a reply that ends with the expected bytes. An earlier call has already searched the first
/// `searched_len` bytes.
pub fn of_stream(received: &[u8], searched_len: usize, expect: &[u8]) -> Result<Option<Next>> {
    check_len(received)?;
    // The expected bytes may begin in the part that was searched.
    let tail = &received[searched_len.saturating_sub(expect.len())..];
    let is_whole = !tail.is_empty() && memmem::find(tail, expect).is_some();
    Ok(is_whole.then_some(Next::AskAgain))
}

/// Judges an HTTP response, whose status must be from 200 to 399 and whose body must contain the
/// expected bytes. `is_closed` is whether the server has closed the connection.
pub fn of_http(received: &[u8], is_closed: bool, expect: &[u8]) -> Result<Option<Next>> {
    const NO_CONTENT: u16 = 204;
    const NOT_MODIFIED: u16 = 304;
    check_len(received)?;
    let mut headers = [httparse::EMPTY_HEADER; MAX_HTTP_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    let parsed = head.parse(received).map_err(|error| anyhow!("a reply is not HTTP: {error}"))?;
    let httparse::Status::Complete(head_len) = parsed else { return Ok(None) };
    let body = &received[head_len..];
    let code = head.code.unwrap_or_default();
    ensure!((200..400).contains(&code), "a reply has status {code}");
    let header = |name| {
        let found = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| header.value)
    };

    let is_whole = if matches!(code, NO_CONTENT | NOT_MODIFIED) {
        true
    } else if header("transfer-encoding").is_some() {
        // The last chunk is empty.
        received.ends_with(b"\r\n0\r\n\r\n")
    } else if let Some(length) = header("content-length") {
        body.len() >= str::from_utf8(length)?.parse()?
    } else {
        is_closed
    };
    if !is_whole {
        return Ok(None);
    }
    check(body, expect)?;
    let is_http_1_0 = head.version == Some(0);
    let says_close = header("connection").is_some_and(|value| value.eq_ignore_ascii_case(b"close"));
    Ok(Some(if is_http_1_0 || says_close { Next::Leave } else { Next::AskAgain }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: [&[u8]; 3] = [
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
        b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n",
    ];

    #[test]
    fn an_http_reply_ends_with_its_last_byte() {
        for reply in WHOLE {
            for len in 0..=reply.len() {
                let ended = of_http(&reply[..len], false, b"").unwrap();
                assert_eq!(ended.is_some(), len == reply.len());
            }
        }
        let unframed = b"HTTP/1.0 200 OK\r\n\r\nhello";
        assert_eq!(of_http(unframed, false, b"hello").unwrap(), None);
        assert_eq!(of_http(unframed, true, b"hello").unwrap(), Some(Next::Leave));
        assert!(of_http(unframed, true, b"OK").is_err());
    }

    #[test]
    fn no_reply_makes_it_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut reply = WHOLE[rng.usize(..3)].to_vec();
            let at = rng.usize(..reply.len());
            reply.splice(at..rng.usize(at..=reply.len().min(at + 2)), [rng.u8(..), b'9']);
            let _ = of_http(&reply, rng.bool(), b"hello");
        }
    }

    #[test]
    fn what_ends_a_stream_s_reply_is_found_however_it_is_cut() {
        let reply = b"VALUE\r\nEND\r\n";
        for cut in 0..reply.len() {
            assert_eq!(of_stream(&reply[..cut], 0, b"END\r\n").unwrap(), None);
            assert!(of_stream(reply, cut, b"END\r\n").unwrap().is_some());
        }
    }
}
