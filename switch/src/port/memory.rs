//! A port with no real link: its owner hands it the frames to receive, and takes the frames that it
//! has sent. Replays of capture files and tests use it.

use super::{Frame, Link, Port};
use crate::Dropped;
use nix::sys::eventfd::EventFd;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// All clones are the same port. Unlike other ports it allocates, and its descriptor never becomes
/// readable, so the owner must call `receive` itself.
#[derive(Clone)]
pub struct Memory {
    link: Link,
    fd: Arc<EventFd>,
    incoming: Arc<Mutex<Vec<Vec<u8>>>>,
    sent: Arc<Mutex<Vec<Vec<u8>>>>,
}

fn lock<T>(frames: &Mutex<T>) -> MutexGuard<'_, T> {
    frames.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Memory {
    pub fn new(link: Link) -> io::Result<Self> {
        let fd = EventFd::new()?.into();
        Ok(Self { link, fd, incoming: Arc::default(), sent: Arc::default() })
    }

    /// Queues a frame for the next `receive`.
    pub fn give(&self, frame: Vec<u8>) {
        lock(&self.incoming).push(frame);
    }

    /// Returns the frames that were sent since the last call.
    pub fn take_sent(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut lock(&self.sent))
    }
}

impl Port for Memory {
    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.fd.as_fd()]
    }

    fn link(&self) -> Link {
        self.link
    }

    fn receive(&self, _: usize, sink: &mut dyn FnMut(Frame)) -> usize {
        lock(&self.incoming).drain(..).for_each(|frame| sink(Frame::whole(&frame)));
        0
    }

    fn send(&self, parts: &[&[u8]]) -> Result<(), Dropped> {
        lock(&self.sent).push(parts.concat());
        Ok(())
    }
}
