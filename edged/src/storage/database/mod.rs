//! The engine under a store: one SQLite database, with a write-ahead log that each commit syncs.
//!
//! This file has a `Database`'s file and its transactions, and `rows` has what is in them. A store
//! has one `Database` that writes, and others that read beside it. `copy` has the kind of
//! database that a host pool uses.

mod copy;
mod rows;

pub(super) use copy::{OpenLog, Position};
pub(super) use rows::Names;

use super::records::{Partitions, Summary};
use super::{Error, Result};
use anyhow::{Context, anyhow, ensure};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags, Params};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The format's version, which is the database's `user_version`.
const VERSION: i32 = 1;
/// The database's `application_id`, and where the file has it.
const APPLICATION_ID: [u8; 4] = *b"EdgS";
const APPLICATION_ID_OFFSET: u64 = 68;

const WRITER_CACHE_SIZE: usize = 2 << 20;
const READER_CACHE_SIZE: usize = 256 << 10;
/// The memory of a store's writer and reader.
pub(super) const MEMORY: usize = WRITER_CACHE_SIZE + READER_CACHE_SIZE + (256 << 10);
const PAGE_SIZE: i64 = 4096;
/// A log that has grown past this is cut back. SQLite starts it afresh at about half of this.
const MAX_LOG_SIZE: u64 = 8 << 20;
/// The unused pages that the file keeps, and the most that `shrink` gives back at once.
const SPARE_PAGES: i64 = 1024;
/// SQLite's own bound on a file's pages.
const MAX_PAGES: i64 = 0xffff_fffe;

pub(super) struct Database {
    connection: Connection,
    /// The writer's own descriptor of the file. It must be closed after every connection.
    file: Option<File>,
    /// For a working copy, the partitions that its lists and totals have.
    partitions: Option<Partitions>,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Self::DiskFull,
            _ => Self::Other(anyhow!("{error}")),
        }
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn remove_if_there(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

impl Database {
    /// Makes an empty database, which gets its name only once it is whole. The caller syncs the
    /// folder.
    pub(super) fn create(path: &Path, summary: &Summary) -> anyhow::Result<()> {
        let new = with_suffix(path, ".new");
        Self::remove(path)?;
        // SQLite gives the log the same mode as this file.
        File::options().write(true).create_new(true).mode(0o600).open(&new)?;
        let database = Self::connect(&new)?;
        database.connection.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL;
             PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;
             PRAGMA application_id = {}; PRAGMA user_version = {VERSION}; {}",
            i32::from_be_bytes(APPLICATION_ID),
            rows::SCHEMA,
        ))?;
        database.save_summary(summary)?;
        database.connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        database.connection.execute_batch("PRAGMA journal_mode = WAL")?;
        drop(database);
        File::open(&new)?.sync_all()?;
        Ok(fs::rename(new, path)?)
    }

    /// Deletes the files of a database that is not open.
    pub(super) fn remove(path: &Path) -> io::Result<()> {
        let suffixes = ["", "-wal", "-shm", ".new", ".new-wal", ".new-shm"];
        suffixes.iter().try_for_each(|suffix| remove_if_there(&with_suffix(path, suffix)))
    }

    /// Reads a database's summary, and changes nothing. Fails if the file is newer or damaged.
    ///
    /// This process must not have the database open: closing any descriptor of a file releases all
    /// of the process's locks on that file.
    pub(super) fn inspect(path: &Path) -> anyhow::Result<Summary> {
        let mut id = [0; 4];
        let _ = File::open(path)?.read_exact_at(&mut id, APPLICATION_ID_OFFSET);
        ensure!(id == APPLICATION_ID, "it is damaged, or is no store");
        let damaged = |error| anyhow!("it is damaged or cannot be read: {error}");
        let database = Self::open_reader(path).map_err(damaged)?;
        let version = database.number("PRAGMA user_version").map_err(damaged)?;
        ensure!(
            version <= VERSION.into(),
            "its format is version {version}, and this edgectl reads up to {VERSION}.\nUpgrade edgectl."
        );
        database.summary().map_err(damaged)
    }

    fn connect(path: &Path) -> Result<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.set_prepared_statement_cache_capacity(32);
        // A refused file stays as it is. And the log's index stays, so a full disk has room for it.
        connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        Ok(Self { connection, file: None, partitions: None })
    }

    pub(super) fn open_reader(path: &Path) -> Result<Self> {
        let database = Self::connect(path)?;
        let kib = READER_CACHE_SIZE >> 10;
        let settings = format!("PRAGMA query_only = ON; PRAGMA cache_size = -{kib}");
        database.connection.execute_batch(&settings)?;
        Ok(database)
    }

    pub(super) fn open_writer(path: &Path) -> Result<Self> {
        let mut database = Self::connect(path)?;
        database.connection.execute_batch(&format!(
            "PRAGMA synchronous = FULL; PRAGMA cache_size = -{};
             PRAGMA journal_size_limit = {MAX_LOG_SIZE}",
            WRITER_CACHE_SIZE >> 10,
        ))?;
        database.file = Some(File::options().write(true).open(path).context("cannot open it")?);
        Ok(database)
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<()> {
        self.connection.prepare_cached(sql)?.execute(parameters)?;
        Ok(())
    }

    fn number(&self, sql: &str) -> Result<i64> {
        Ok(self.connection.prepare_cached(sql)?.query_row([], |row| row.get(0))?)
    }

    /// Runs `body` on one state of the database, which holds up no writer.
    pub(super) fn snapshot<T, E: From<Error>>(
        &self,
        body: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.execute("BEGIN", [])?;
        let result = body();
        let _ = self.execute("ROLLBACK", []);
        result
    }

    /// Runs `body`, whose changes are then all on the disk, or have all been undone.
    pub(super) fn transaction<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let run = || {
            self.execute("BEGIN IMMEDIATE", [])?;
            let pages_before = self.number("PRAGMA page_count")?;
            let value = body()?;
            self.allocate(pages_before, self.number("PRAGMA page_count")?)?;
            self.execute("COMMIT", [])?;
            Ok(value)
        };
        run().map_err(|error| {
            let is_full = matches!(error, Error::Other(_)) && self.has_run_out_of_space();
            let _ = self.execute("ROLLBACK", []);
            if is_full { Error::DiskFull } else { error }
        })
    }

    /// Runs `body`, and then undoes its changes.
    pub(super) fn rehearse<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.snapshot(|| {
            body().map_err(|error| match error {
                Error::Other(_) if self.has_run_out_of_space() => Error::DiskFull,
                error => error,
            })
        })
    }

    /// Sets aside the disk's blocks for the file's new pages, which are in the log at first. A log
    /// that could not be copied into the file could never be used again, even for a deletion.
    fn allocate(&self, first_page: i64, end_page: i64) -> Result<()> {
        let Some(file) = self.file.as_ref().filter(|_| end_page > first_page) else {
            return Ok(());
        };
        let (offset, len) = (first_page * PAGE_SIZE, (end_page - first_page) * PAGE_SIZE);
        match fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, offset, len) {
            Err(Errno::ENOSPC | Errno::EDQUOT | Errno::EFBIG) => Err(Error::DiskFull),
            _ => Ok(()), // not every file system can do this
        }
    }

    /// SQLite reports a disk quota and `ulimit -f` as it does any failure of a system call.
    fn has_run_out_of_space(&self) -> bool {
        // SAFETY: the connection is open, and no other thread is using it.
        let (code, errno) = unsafe {
            let handle = self.connection.handle();
            (rusqlite::ffi::sqlite3_errcode(handle), rusqlite::ffi::sqlite3_system_errno(handle))
        };
        code == rusqlite::ffi::SQLITE_IOERR
            && [libc::ENOSPC, libc::EDQUOT, libc::EFBIG].contains(&errno)
    }

    /// Within a transaction, runs `body`, and undoes its changes alone if it passes a limit or a
    /// quota. Any other error is for the whole transaction.
    pub(super) fn attempt<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<Result<T>> {
        self.execute("SAVEPOINT attempt", [])?;
        let result = match body() {
            Ok(value) => Ok(value),
            Err(error @ (Error::OverLimit(_) | Error::OverQuota(_))) => {
                self.execute("ROLLBACK TO attempt", [])?;
                Err(error)
            }
            Err(error) => return Err(error),
        };
        self.execute("RELEASE attempt", [])?;
        Ok(result)
    }

    /// Copies the log into the database, so that the next commit can write over the log.
    pub(super) fn checkpoint(&self) {
        let _ = self.number("PRAGMA wal_checkpoint(PASSIVE)");
    }

    /// The same, and then the database's file alone has all the data.
    pub(super) fn empty_log(&self) -> Result<()> {
        self.number("PRAGMA wal_checkpoint(TRUNCATE)").map(drop)
    }

    /// While the file may not grow, a change that needs more than its unused pages is `DiskFull`.
    pub(super) fn allow_growth(&self, may_grow: bool) {
        // SQLite raises a limit that is too low to the file's size.
        let pages = if may_grow { MAX_PAGES } else { 1 };
        let _ = self.connection.pragma(None, "max_page_count", pages, |_| Ok(()));
    }

    /// Gives some unused pages back to the file system, if there are many.
    pub(super) fn shrink(&self) -> Result<()> {
        if self.number("PRAGMA freelist_count")? > SPARE_PAGES {
            self.connection.pragma(None, "incremental_vacuum", SPARE_PAGES, |_| Ok(()))?;
        }
        Ok(())
    }
}
