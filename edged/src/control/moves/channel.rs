//! A move's connection, which is mutual TLS. A message is the length of its JSON and the length of its
//! plain bytes, in 32 bits each and little-endian, and then those two.

use crate::peers;
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

const MAX_JSON_SIZE: usize = 256 << 20;
/// Bytes up to this size are written together with the JSON.
const SMALL: usize = 64 << 10;

pub(super) struct Channel {
    tls: peers::Channel,
    /// Messages that go with the next `flush`.
    unsent: Vec<u8>,
}

fn explain(error: std::io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => anyhow!("it does not answer"),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            anyhow!("it has closed the connection")
        }
        _ => error.into(),
    }
}

impl Channel {
    pub fn new(tls: peers::Channel) -> Self {
        Self { tls, unsent: Vec::new() }
    }

    /// How long the other host may stall.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        Ok(self.tls.set_timeout(timeout)?)
    }

    /// Queues a message. `receive` sends it at the latest.
    pub fn send(&mut self, message: &impl Serialize, bytes: &[u8]) -> Result<()> {
        let json = serde_json::to_vec(message)?;
        for size in [json.len(), bytes.len()] {
            let size = u32::try_from(size).context("an image or a snapshot is over 4 GiB")?;
            self.unsent.extend(size.to_le_bytes());
        }
        self.unsent.extend(json);
        if self.unsent.len() + bytes.len() <= SMALL {
            self.unsent.extend(bytes);
            return Ok(());
        }
        self.flush()?;
        self.tls.write_all(bytes).map_err(explain)
    }

    pub fn flush(&mut self) -> Result<()> {
        let unsent = std::mem::take(&mut self.unsent);
        self.tls.write_all(&unsent).and_then(|()| self.tls.flush()).map_err(explain)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        self.flush()?;
        let mut sizes = [[0; 4]; 2];
        self.tls.read_exact(sizes.as_flattened_mut()).map_err(explain)?;
        let [json_size, size] = sizes.map(|size| u32::from_le_bytes(size) as usize);
        ensure!(json_size <= MAX_JSON_SIZE, "a message of the move is damaged: it is too long");
        let json = self.receive_bytes(json_size)?;
        let bytes = self.receive_bytes(size)?;
        // The parser's own message could quote a stream's data.
        let message = serde_json::from_slice(&json).ok();
        Ok((message.context("a message of the move is damaged")?, bytes))
    }

    fn receive_bytes(&mut self, size: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).context("there is no memory for a message of the move")?;
        (&mut self.tls).take(size as u64).read_to_end(&mut bytes).map_err(explain)?;
        ensure!(bytes.len() == size, "it has closed the connection");
        Ok(bytes)
    }

    /// Sends a last message, and reads on until the other host closes. To close with bytes unread would
    /// reset the connection, and the message could be lost.
    pub fn close_with(mut self, message: &impl Serialize) {
        if self.send(message, &[]).and_then(|()| self.flush()).is_ok() {
            let _ = std::io::copy(&mut self.tls, &mut std::io::sink());
        }
    }
}
