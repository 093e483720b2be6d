//! Standard output and standard error, whose lines go to the chain's log.
//!
//! Both claim to be terminals. A C library would otherwise hold the output back in a buffer, which
//! an instance never flushes, and which the snapshot would copy into every instance. The colours
//! that programs add for a terminal are taken out again.

use super::{FileId, Kind};
use crate::fs::Device;
use crate::host::abi::{self, Header};
use crate::host::rings;
use crate::kernel::Kernel;
use crate::{Errno, Result};
use alloc::{format, string::String, vec::Vec};
use core::fmt;

/// How many of the layer's own messages are remembered, so as not to be repeated.
const MAX_NOTICES: usize = 64;

#[derive(Default)]
pub struct Output {
    /// The unfinished line of each stream.
    lines: [Vec<u8>; 2],
    notices: Vec<String>,
}

/// Removes each control sequence that starts with `ESC [`, and a final carriage return.
fn remove_terminal_codes(line: &mut Vec<u8>) {
    while let Some(start) = line.windows(2).position(|pair| pair == b"\x1b[") {
        let last = line[start + 2..].iter().position(|byte| (b'@'..=b'~').contains(byte));
        line.drain(start..last.map_or(line.len(), |last| start + 2 + last + 1));
    }
    line.pop_if(|byte| *byte == b'\r');
}

pub fn log(line: &[u8]) {
    for part in line.chunks(abi::MAX_LOG) {
        rings::put_control(Header::new(abi::EVENT_LOG, 0), part);
    }
}

fn log_and_clear(line: &mut Vec<u8>) {
    remove_terminal_codes(line);
    log(line);
    line.clear();
}

impl Output {
    /// Whether `log_once` has logged this message.
    pub fn has_logged(&self, message: &str) -> bool {
        self.notices.iter().any(|notice| notice == message)
    }

    /// Logs the lines that have not been finished.
    pub fn flush(&mut self) {
        self.lines.iter_mut().for_each(log_and_clear);
    }
}

impl Kernel {
    /// Whether the file is standard output or standard error.
    pub(super) fn is_output(&self, file: FileId) -> bool {
        let Kind::Inode(open) = &self.files[file].kind else { return false };
        matches!(self.fs.device(open.ino), Some(Device::Output(_)))
    }

    /// Takes `data` up to the end of its first line, and returns how much that is.
    pub fn write_output(&mut self, file: FileId, stream: usize, data: &[u8]) -> Result {
        if !self.check_outbox(file) {
            return Err(Errno::EAGAIN);
        }
        let line = &mut self.output.lines[stream];
        let data = &data[..data.len().min(abi::MAX_LOG - line.len())];
        let newline = data.iter().position(|&byte| byte == b'\n');
        line.extend(&data[..newline.unwrap_or(data.len())]);
        if newline.is_some() || line.len() == abi::MAX_LOG {
            log_and_clear(line);
        }
        Ok(newline.map_or(data.len(), |newline| newline + 1))
    }

    /// Logs a message of the layer's own, unless this instance or its snapshot has already.
    pub fn log_once(&mut self, message: &str) {
        if self.output.notices.len() < MAX_NOTICES && !self.output.has_logged(message) {
            log(format!("edgectl: {message}").as_bytes());
            self.output.notices.push(message.into());
        }
    }

    /// Fails with `ENOSYS`, and says so once.
    pub fn unsupported(&mut self, what: fmt::Arguments) -> Result {
        self.log_once(&format!("{what} is not supported, and fails with ENOSYS"));
        Err(Errno::ENOSYS)
    }
}
