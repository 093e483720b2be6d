//! `inotify`. Servers use it to reload files that another process changes, and there is no other
//! process here. So watches are accepted, and report nothing.

use crate::files::Kind;
use crate::fs::Ino;
use crate::kernel::Kernel;
use crate::{Errno, Result, require};
use alloc::collections::BTreeMap;
use linux_raw_sys::general::*;

#[derive(Default)]
pub struct Watches {
    numbers: BTreeMap<Ino, usize>,
    last_number: usize,
}

impl Kernel {
    pub fn inotify_init(&mut self, flags: u32) -> Result {
        require(flags & !(O_NONBLOCK | O_CLOEXEC) == 0, Errno::EINVAL)?;
        self.open_file(Kind::Watches(Watches::default()), O_RDONLY | flags)
    }

    fn watches(&mut self, fd: i32) -> Result<&mut Watches> {
        let file = self.files.find(fd)?;
        match &mut self.files[file].kind {
            Kind::Watches(watches) => Ok(watches),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn inotify_add_watch(&mut self, fd: i32, path: usize, mask: u32) -> Result {
        let ino = self.look_up(AT_FDCWD, path, mask & IN_DONT_FOLLOW == 0)?.place()?.ino;
        let Watches { numbers, last_number } = self.watches(fd)?;
        Ok(*numbers.entry(ino).or_insert_with(|| {
            *last_number += 1;
            *last_number
        }))
    }

    pub fn inotify_rm_watch(&mut self, fd: i32, number: u32) -> Result {
        let numbers = &mut self.watches(fd)?.numbers;
        let removed = numbers.extract_if(.., |_, other| *other == number as usize).next();
        removed.map(|_| 0).ok_or(Errno::EINVAL)
    }
}
