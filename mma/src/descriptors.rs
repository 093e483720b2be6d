//! The open files that go with a message from a daemon to its successor, in a reload. The message
//! names each by its index here.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

#[derive(Default)]
pub struct Descriptors(Vec<Option<OwnedFd>>);

impl Descriptors {
    /// Adds a duplicate of `file`, and returns its index.
    pub fn add(&mut self, file: impl AsFd) -> io::Result<usize> {
        self.push(file.as_fd().try_clone_to_owned()?);
        Ok(self.0.len() - 1)
    }

    pub fn push(&mut self, file: OwnedFd) {
        self.0.push(Some(file));
    }

    /// Fails if there is no such file, or it has been taken.
    pub fn take(&mut self, index: usize) -> io::Result<OwnedFd> {
        let file = self.0.get_mut(index).and_then(Option::take);
        file.ok_or_else(|| io::Error::other(format!("descriptor {index} was not handed over")))
    }

    /// The files that have not been taken.
    pub fn iter(&self) -> impl Iterator<Item = &OwnedFd> {
        self.0.iter().flatten()
    }
}
