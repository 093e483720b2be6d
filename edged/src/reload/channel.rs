//! The connection between a daemon and its successor: a Unix socket that carries messages, each with
//! JSON, plain bytes and open files.
//!
//! A message is three 64-bit numbers (the lengths of the JSON and of the bytes, and the count of
//! files), one byte for each batch of files, the JSON and the bytes.

use anyhow::{Context, Result, anyhow, ensure};
use mma::Descriptors;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Linux takes 253.
const FILES_PER_BATCH: usize = 250;
const SEND_BUFFER_SIZE: usize = 4 << 20;

pub(super) struct Channel(UnixStream);

/// What comes with a message.
pub(super) struct Attachments {
    pub bytes: Vec<u8>,
    pub files: Descriptors,
}

pub(super) fn numbers_of(files: &Descriptors) -> Vec<RawFd> {
    files.iter().map(AsRawFd::as_raw_fd).collect()
}

fn explain(error: std::io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock => anyhow!("the other daemon does not answer"),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            anyhow!("the other daemon has gone")
        }
        _ => error.into(),
    }
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        let _ = socket2::SockRef::from(&stream).set_send_buffer_size(SEND_BUFFER_SIZE);
        Self(stream)
    }

    /// How long the other daemon may stall. `None` is for ever.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.set_read_timeout(timeout)?;
        Ok(self.0.set_write_timeout(timeout)?)
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_with(message, &[], &[])
    }

    pub fn send_with(
        &mut self,
        message: &impl Serialize,
        bytes: &[u8],
        files: &[RawFd],
    ) -> Result<()> {
        let json = serde_json::to_vec(message)?;
        let sizes = [json.len(), bytes.len(), files.len()];
        self.0.write_all(bytemuck::bytes_of(&sizes)).map_err(explain)?;
        for batch in files.chunks(FILES_PER_BATCH) {
            let (byte, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(batch)]);
            let send =
                || sendmsg::<()>(self.0.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None);
            retrying(send).map_err(explain)?;
        }
        self.0.write_all(&json).and_then(|()| self.0.write_all(bytes)).map_err(explain)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Attachments)> {
        let mut sizes = [0_usize; 3];
        self.0.read_exact(bytemuck::bytes_of_mut(&mut sizes)).map_err(explain)?;
        let [json_size, size, file_count] = sizes;
        let mut files = Descriptors::default();
        for _ in 0..file_count.div_ceil(FILES_PER_BATCH) {
            self.receive_files(&mut files)?;
        }
        ensure!(files.iter().count() == file_count, "it cannot have that many open files");
        let json = self.receive_bytes(json_size)?;
        let bytes = self.receive_bytes(size)?;
        let message =
            serde_json::from_slice(&json).context("the other daemon's message is not valid")?;
        Ok((message, Attachments { bytes, files }))
    }

    fn receive_bytes(&mut self, size: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).context("this host is short of memory")?;
        (&self.0).take(size as u64).read_to_end(&mut bytes).map_err(explain)?;
        ensure!(bytes.len() == size, "the other daemon has gone");
        Ok(bytes)
    }

    fn receive_files(&mut self, files: &mut Descriptors) -> Result<()> {
        let mut space = nix::cmsg_space!([RawFd; FILES_PER_BATCH]);
        let receive = || {
            let (mut byte, flags) = ([0], MsgFlags::MSG_CMSG_CLOEXEC);
            let mut buffers = [IoSliceMut::new(&mut byte)];
            let message = recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
            // The list is cut short if this process may open no more files.
            Ok(message.cmsgs().into_iter().flatten().collect::<Vec<_>>())
        };
        for message in retrying(receive).map_err(explain)? {
            if let ControlMessageOwned::ScmRights(numbers) = message {
                // SAFETY: the kernel has just made these descriptors.
                numbers.into_iter().for_each(|it| files.push(unsafe { OwnedFd::from_raw_fd(it) }));
            }
        }
        Ok(())
    }
}

fn retrying<T>(mut call: impl FnMut() -> nix::Result<T>) -> std::io::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            result => return Ok(result?),
        }
    }
}
