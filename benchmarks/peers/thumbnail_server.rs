//! The thumbnail example's own resize.rs, in one ordinary process that serves one upload after
//! another. bench_thumbnails.py builds this as the `main.rs` of a copy of that package.

#[rustfmt::skip] // the file is not beside this one
mod resize;

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::num::NonZeroU32;

/// Answers one POST. The benchmark's requests are the only ones that it has to understand.
fn serve(mut stream: &TcpStream, size: NonZeroU32) -> Result<(), Box<dyn Error>> {
    let mut reader = BufReader::new(stream);
    let mut length = 0;
    for line in reader.by_ref().lines() {
        let line = line?;
        if line.is_empty() {
            break;
        }
        if let Some(value) = line.strip_prefix("Content-Length: ") {
            length = value.parse()?;
        }
    }
    let mut upload = Vec::with_capacity(length);
    reader.take(length as u64).read_to_end(&mut upload)?;

    let (status, body) = match resize::thumbnail(&upload, size) {
        Ok(png) => (200, png),
        Err(error) => (resize::status_of(&error), Vec::new()),
    };
    let headers = "Content-Type: image/png\r\nConnection: close";
    let head = format!("HTTP/1.1 {status} \r\n{headers}\r\nContent-Length: {}\r\n\r\n", body.len());
    Ok(stream.write_all(&[head.as_bytes(), &body].concat())?)
}

/// The arguments are the port, and the thumbnails' size.
fn main() -> Result<(), Box<dyn Error>> {
    let [_, port, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a port and a size".into());
    };
    for stream in TcpListener::bind(("0.0.0.0", port.parse()?))?.incoming() {
        // The generator's clients leave in mid-request when a round ends.
        let _ = serve(&stream?, size.parse()?);
    }
    Ok(())
}
