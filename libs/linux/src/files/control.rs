//! `fcntl` and `ioctl`.

use super::{Descriptor, Kind};
use crate::kernel::Kernel;
use crate::{Errno, Result, require};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::*;

impl Kernel {
    fn set_close_on_exec(&mut self, fd: i32, closes_on_exec: bool) -> Result {
        let file = self.files.find(fd)?;
        self.files.descriptors[fd as usize] = Some(Descriptor { file, closes_on_exec });
        Ok(0)
    }

    /// Every lock is granted, since there is no other process to have one.
    pub fn fcntl(&mut self, fd: i32, command: u32, argument: usize) -> Result {
        let Descriptor { file, closes_on_exec } = self.files.descriptor(fd)?;
        match command {
            F_DUPFD | F_DUPFD_CLOEXEC => {
                let lowest = argument as u32 as usize;
                require(lowest < self.process.descriptor_limit(), Errno::EINVAL)?;
                self.duplicate(file, lowest, command == F_DUPFD_CLOEXEC)
            }
            F_GETFD => Ok(closes_on_exec.into()),
            F_SETFD => self.set_close_on_exec(fd, argument as u32 & FD_CLOEXEC != 0),
            F_GETFL => Ok(self.files[file].flags as usize),
            F_SETFL => {
                const CHANGEABLE: u32 = O_APPEND | O_NONBLOCK;
                let flags = &mut self.files[file].flags;
                *flags = *flags & !CHANGEABLE | argument as u32 & CHANGEABLE;
                Ok(0)
            }
            F_GETLK | F_OFD_GETLK => self.memory.write(argument, F_UNLCK as u16),
            F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => Ok(0),
            F_SETOWN | F_GETOWN | F_ADD_SEALS | F_GET_SEALS => Ok(0),
            F_GETPIPE_SZ | F_SETPIPE_SZ => match &self.files[file].kind {
                Kind::Socket(socket) if socket.is_pipe() => Ok(socket.capacity()),
                _ => Err(Errno::EBADF),
            },
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn ioctl(&mut self, fd: i32, request: u32, address: usize) -> Result {
        let file = self.files.find(fd)?;
        let is_terminal = self.is_output(file);
        match (request, &self.files[file].kind) {
            (FIOCLEX | FIONCLEX, _) => self.set_close_on_exec(fd, request == FIOCLEX),
            (FIONBIO, _) => {
                let non_blocking =
                    if self.memory.read::<i32>(address)? != 0 { O_NONBLOCK } else { 0 };
                self.files[file].flags = self.files[file].flags & !O_NONBLOCK | non_blocking;
                Ok(0)
            }
            (FIOASYNC, _) => Ok(0),
            (FIONREAD, Kind::Socket(socket)) => self.memory.write(address, socket.unread() as i32),
            (FIONREAD, Kind::Inode(open)) => {
                let left = self.fs.attributes(open.ino).size.saturating_sub(open.offset);
                self.memory.write(address, left as i32)
            }
            (FIONREAD, Kind::Watches(_)) | (TIOCOUTQ, Kind::Socket(_)) => {
                self.memory.write(address, 0_i32)
            }
            (SIOCGIFCONF, Kind::Socket(_)) => self.list_interfaces(address),
            (SIOCGIFNAME..=SIOCGIFINDEX, Kind::Socket(_)) => {
                self.describe_interface(request, address)
            }
            (TCGETS, _) if is_terminal => self.memory.write(address, [0_u8; size_of::<termios>()]),
            (TCGETS2, _) if is_terminal => {
                self.memory.write(address, [0_u8; size_of::<termios2>()])
            }
            (TCSETS | TCSETSW | TCSETSF, _) if is_terminal => Ok(0),
            // The rows and columns, and no size in pixels.
            (TIOCGWINSZ, _) if is_terminal => self.memory.write(address, [24_u16, 120, 0, 0]),
            _ => Err(Errno::ENOTTY),
        }
    }
}
