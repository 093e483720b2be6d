//! Keeps `/data` in the store of the instance's key.
//!
//! The folders and inodes are read when `/data` is first used, and a file's blocks when they are
//! needed. Changes are made in memory. Once all threads wait, all of the changes are *committed* as
//! one transaction, so the store only ever has a state that the files had at some instant.
//!
//! Whatever the program sends is held back until the changes before it are on disk. Nobody outside
//! can therefore tell that `fsync` does not wait, and a request costs one commit.
//!
//! The layer has one call to the host under way at a time.

pub mod access;
pub mod extents;
pub mod file;
pub mod layout;

use crate::fs::Ino;
use crate::host::abi::{self, Header};
use crate::host::clock::{self, MILLISECOND, SECOND};
use crate::host::{self, rings};
use crate::kernel::Kernel;
use crate::threads::ThreadId;
use alloc::{collections::VecDeque, format, string::String, vec::Vec};
use layout::{BLOCK, Listing, Name};

/// A program that stays busy gets a commit once its output, or a change, has waited this long.
const MAX_OUTPUT_DELAY: u64 = 5 * MILLISECOND;
const MAX_CHANGE_DELAY: u64 = SECOND;
/// How long output waits for a journal that has passed the store's limit to go.
const MAX_OVERDRAFT_DELAY: u64 = 2 * SECOND;
/// Other keys use the same quota and disk, so an older limit is asked for again before it is used.
const LIMIT_LIFETIME: u64 = 20 * MILLISECOND;
const RETRY_DELAY: u64 = MILLISECOND;
/// Once this many bytes of blocks have been written, a write waits for a commit to begin.
const MAX_UNCOMMITTED: usize = 4 << 20;
/// Each time that this many bytes of blocks have been read or written, the clean ones are freed.
const CACHE_SIZE: usize = 16 << 20;
/// The blocks that one read asks for, which is as many as an answer can have.
const READ_AHEAD: u32 = 16;

#[derive(Clone, Copy)]
enum Read {
    Metadata,
    /// From this block on.
    Blocks {
        ino: Ino,
        index: usize,
    },
    Limit,
}

/// A read, or a commit, that is under way.
struct Exchange {
    /// `None` for a commit.
    read: Option<Read>,
    /// The bodies of the calls that have yet to be answered.
    calls: VecDeque<Vec<u8>>,
    /// When to send the first of `calls`, unless it has been sent.
    send_ns: Option<u64>,
}

#[derive(Default)]
pub struct Storage {
    exchange: Option<Exchange>,
    /// The read that is to be made next. Any other thread asks again after each answer.
    wanted: Option<Read>,
    waiters: Vec<ThreadId>,
    /// A read goes before a second commit in a row, so that neither starves the other.
    was_last_a_commit: bool,
    /// The store's size and its limit, as of the last answer.
    size: usize,
    limit: usize,
    answered_ns: u64,
    is_limit_stale: bool,
    /// Whether a journal has passed the limit since the last commit began.
    has_overdrawn: bool,
    dirty_since_ns: Option<u64>,
    /// Bytes of blocks since the last commit began, and since blocks were last freed.
    uncommitted: usize,
    cached: usize,
    has_mapped_files: bool,
    /// What to crash with, once all changes are on disk.
    last_words: Option<String>,
}

impl Storage {
    /// Notes that the host has entered the guest.
    pub fn enter(&mut self) {
        if self.answered_ns > 0 && self.exchange.is_none() {
            self.is_limit_stale = clock::now() > self.answered_ns + LIMIT_LIFETIME;
        }
    }

    /// Whether a thread waits for the store.
    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }

    fn count_written(&mut self, bytes: usize) {
        self.uncommitted += bytes;
        self.cached += bytes;
    }

    fn commit(&self) -> Option<&Exchange> {
        self.exchange.as_ref().filter(|exchange| exchange.read.is_none())
    }

    fn start_read(&mut self, read: Read, after: &[u8]) {
        let call = match read {
            Read::Metadata => layout::read_request(layout::METADATA, after, 0),
            Read::Limit => layout::read_request(layout::METADATA, after, 1),
            Read::Blocks { ino, index } => {
                let previous = index.checked_sub(1).map(|index| layout::block_name(ino, index));
                let prefix = layout::blocks_prefix(ino);
                layout::read_request(&prefix, &previous.unwrap_or_default(), READ_AHEAD)
            }
        };
        self.exchange = Some(Exchange { read: Some(read), calls: [call].into(), send_ns: Some(0) });
    }

    fn send(&mut self) {
        let Some(Exchange { read, calls, send_ns }) = &mut self.exchange else { return };
        let kind = if read.is_some() { abi::CALL_READ } else { abi::CALL_WRITE };
        if send_ns.is_some_and(|send_ns| send_ns <= clock::now())
            && rings::put_data(Header { kind, ..Header::new(abi::EVENT_CALL, 0) }, &calls[0])
        {
            *send_ns = None;
            rings::publish();
        }
    }
}

impl Kernel {
    /// Blocks the running thread, whose call has returned `WAIT_FOR_STORE`.
    pub fn wait_for_store(&mut self) {
        let id = self.threads.current_id();
        if !self.storage.waiters.contains(&id) {
            self.storage.waiters.push(id);
        }
        self.threads.block();
        if !self.instance.has_started {
            self.snapshot_early();
        } else if !self.fs.volume.is_mounted && self.storage.exchange.is_none() {
            self.storage.start_read(Read::Metadata, &[]);
        }
    }

    pub fn wake_store_waiters(&mut self) {
        for id in core::mem::take(&mut self.storage.waiters) {
            self.threads.wake(id);
        }
    }

    /// Whether the program may have made a change that is not on disk.
    pub fn has_unsaved_changes(&self) -> bool {
        self.fs.volume.is_dirty
            || self.storage.commit().is_some()
            || (self.storage.has_mapped_files && self.can_write_stored_mapping())
    }

    /// Whether a change would be lost if the host ended the instance now.
    pub fn has_unsent_changes(&self) -> bool {
        let is_unsent = |commit: &Exchange| commit.calls.len() > 1 || commit.send_ns.is_some();
        self.fs.volume.is_dirty || self.storage.commit().is_some_and(is_unsent)
    }

    /// Whether a journal has made the store so large that the host would refuse a commit.
    fn is_overdrawn(&self) -> bool {
        self.storage.has_overdrawn
            && self.fs.volume.used > self.storage.limit.max(self.storage.size)
    }

    fn has_too_much_to_commit(&self) -> bool {
        self.storage.uncommitted >= MAX_UNCOMMITTED && !self.is_overdrawn()
    }

    /// When a commit is to begin, if the program stays as idle or as busy as it is.
    fn commit_ns(&self, is_idle: bool) -> Option<u64> {
        let held_ns = self.chain.held.since_ns();
        if self.storage.last_words.is_some() {
            Some(0)
        } else if self.is_overdrawn() {
            held_ns.map(|since_ns| since_ns + MAX_OVERDRAFT_DELAY)
        } else if is_idle || self.has_too_much_to_commit() {
            Some(0)
        } else {
            let for_change = self.storage.dirty_since_ns.map(|it| it + MAX_CHANGE_DELAY);
            held_ns.map(|it| it + MAX_OUTPUT_DELAY).into_iter().chain(for_change).min()
        }
    }

    /// When `advance_storage` has next to be called, in an instance whose threads all wait.
    pub fn storage_wake_ns(&self) -> Option<u64> {
        match &self.storage.exchange {
            Some(exchange) => exchange.send_ns,
            None if self.is_overdrawn() => self.commit_ns(true),
            None => None,
        }
    }

    /// Begins a read or a commit if one is due, and sends the next call. `is_idle` says that all
    /// threads wait.
    pub fn advance_storage(&mut self, is_idle: bool) {
        if self.fs.volume.is_mounted && self.storage.exchange.is_none() {
            let now_ns = clock::now();
            if self.fs.volume.is_dirty {
                self.storage.dirty_since_ns.get_or_insert(now_ns);
            }
            let wants_read = self.storage.wanted.is_some();
            let is_due = self.commit_ns(is_idle && !wants_read).is_some_and(|it| it <= now_ns);
            if is_due && !(wants_read && self.storage.was_last_a_commit) {
                self.start_commit();
            }
            if self.storage.exchange.is_none()
                && let Some(read) = self.storage.wanted.take()
            {
                self.storage.start_read(read, &[]);
            }
        }
        self.storage.send();
    }

    fn start_commit(&mut self) {
        if self.storage.has_mapped_files {
            self.write_back_stored_mappings();
        }
        if self.has_too_much_to_commit() {
            self.wake_store_waiters();
        }
        (self.storage.dirty_since_ns, self.storage.uncommitted) = (None, 0);
        self.storage.has_overdrawn = false;
        self.chain.held.start_commit();
        if let Some(transaction) = self.fs.take_changes() {
            let calls = transaction.parts;
            self.storage.exchange = Some(Exchange { read: None, calls, send_ns: Some(0) });
            return;
        }
        self.chain.release_held();
        if let Some(last_words) = &self.storage.last_words {
            host::crash(format_args!("{last_words}"));
        }
    }

    /// Acts on the answer to a call.
    pub fn receive_from_store(&mut self, header: Header, body: &[u8]) {
        let Some(mut exchange) = self.storage.exchange.take() else { return };
        match usize::from(header.more) {
            abi::ANSWER_OK => {
                exchange.calls.pop_front();
                exchange.send_ns = Some(0);
            }
            abi::ANSWER_BUSY => exchange.send_ns = Some(clock::now() + RETRY_DELAY),
            abi::ANSWER_FULL => self
                .fail_storage("the store, the tenant's quota `storage` or the host's disk is full"),
            _ if exchange.read.is_some() => self.fail_storage("the host could not read the store"),
            _ => self.fail_storage("the host could not write to the store"),
        }
        if !exchange.calls.is_empty() {
            self.storage.exchange = Some(exchange);
            return self.storage.send();
        }

        let Some(listing) = Listing::parse(body) else {
            self.fail_storage("the host's answer is malformed");
        };
        let storage = &mut self.storage;
        (storage.size, storage.limit) = (listing.used, listing.limit);
        (storage.answered_ns, storage.is_limit_stale) = (clock::now(), false);
        storage.was_last_a_commit = exchange.read.is_none();
        if storage.cached > CACHE_SIZE.min(self.memory.limit / 8) {
            storage.cached = 0;
            self.fs.evict_blocks();
        }
        match exchange.read {
            None => self.chain.release_held(),
            Some(Read::Metadata) => self.take_metadata(&listing),
            Some(Read::Blocks { ino, index }) => self.take_blocks(ino, index, &listing),
            Some(Read::Limit) => {}
        }
        self.wake_store_waiters();
    }

    fn take_metadata(&mut self, listing: &Listing) {
        for &(name, value) in &listing.entries {
            let version = value.try_into().map_or(0, u32::from_be_bytes);
            if name == layout::METADATA && version != layout::VERSION {
                let known = layout::VERSION;
                self.fail_storage(&format!(
                    "the store's files have format {version}, and this bundle reads {known}. Build \
                     it with a newer edgectl"
                ));
            }
            if self.fs.mount_entry(name, value).is_none() {
                self.fail_storage("the store's folders are damaged");
            }
        }
        match listing.entries.last().filter(|_| listing.has_more) {
            Some((last, _)) => self.storage.start_read(Read::Metadata, last),
            None => {
                self.fs.finish_mounting(listing.used);
                // An older instance of the key may have kept this one waiting.
                self.renew_start_timeout();
            }
        }
    }

    fn take_blocks(&mut self, ino: Ino, wanted: usize, listing: &Listing) {
        let Some(file) = self.fs.stored_file_mut(ino) else { return };
        for &(name, value) in &listing.entries {
            if let Some(Name::Block { ino: owner, index }) = Name::parse(name)
                && owner == ino
            {
                file.accept(index, value);
                self.storage.cached += BLOCK;
            }
        }
        if file.lacks(wanted) {
            self.fail_storage("the store lacks a block of a file");
        }
    }

    fn fail_storage(&mut self, cause: &str) -> ! {
        self.output.flush();
        if let Some(last_words) = &self.storage.last_words {
            crate::files::output::log(last_words.as_bytes());
        }
        host::crash(format_args!(
            "edgectl: /data failed, since {cause}. The instance ends, and sends nothing that \
             follows a change that was not saved."
        ))
    }

    /// Stops the program, and crashes with this log line once what it wrote is on disk.
    pub fn crash_once_saved(&mut self, last_words: String) -> ! {
        if !self.has_unsaved_changes() && self.chain.held.is_empty() {
            host::crash(format_args!("{last_words}"));
        }
        self.storage.last_words = Some(last_words);
        self.remove_all_threads();
        self.startup = None;
        self.run()
    }
}
