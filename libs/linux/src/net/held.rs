//! The messages to clients and backends that wait until the changes to `/data` before them are on
//! disk. Each stream's window limits how much it can have here.

use crate::host::abi::{self, Header};
use crate::host::clock;
use alloc::vec::Vec;

pub type Message = (Header, Vec<u8>);

#[derive(Default)]
pub struct Held {
    /// These wait for the commit that is under way.
    committing: Vec<Message>,
    /// These wait for the commit after that.
    later: Vec<Message>,
    /// When the first of `later` was sent.
    since_ns: Option<u64>,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.committing.is_empty() && self.later.is_empty()
    }

    /// Since when a message has waited for a commit to begin.
    pub fn since_ns(&self) -> Option<u64> {
        self.since_ns
    }

    pub(super) fn push(&mut self, header: Header, body: &[u8]) {
        self.since_ns.get_or_insert_with(clock::now);
        self.later.push((header, body.into()));
    }

    /// Adds `data` to the last message, if that has this header and can grow so far.
    pub(super) fn extend_last(&mut self, header: Header, data: &[u8]) -> bool {
        let can_grow =
            |last: &&mut Message| last.0 == header && last.1.len() + data.len() <= abi::WINDOW;
        self.later.last_mut().filter(can_grow).map(|(_, body)| body.extend(data)).is_some()
    }

    /// Drops the messages of a connection that has closed, whose number another may get.
    pub(super) fn forget(&mut self, conn: u32) {
        for messages in [&mut self.committing, &mut self.later] {
            messages.retain(|(header, _)| header.conn != conn || header.event == abi::EVENT_EXIT);
        }
    }

    pub fn start_commit(&mut self) {
        self.committing.append(&mut self.later);
        self.since_ns = None;
    }

    /// The messages that waited for the commit that has ended.
    pub(super) fn take_committed(&mut self) -> Vec<Message> {
        core::mem::take(&mut self.committing)
    }
}
