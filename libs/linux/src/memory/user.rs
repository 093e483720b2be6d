//! Access to the program's memory, for a system call. A bad address gives `EFAULT`, as on Linux.
//!
//! The slices here are not tied to a lifetime, since the areas stay as they are during one call.

use super::Memory;
use crate::host::abi;
use crate::{Errno, Result, fs, require};
use alloc::vec::Vec;
use linux_raw_sys::general::{PROT_WRITE, UIO_MAXIOV};

const MAX_STRING: usize = 128 << 10;

impl Memory {
    pub fn bytes(&self, address: usize, len: usize) -> Result<&'static [u8]> {
        if len == 0 {
            return Ok(&[]);
        }
        let range = address..address.checked_add(len).ok_or(Errno::EFAULT)?;
        let is_in_files = address >= abi::FILES && range.end <= fs::end_of_files();
        require(is_in_files || self.areas.covers(range, |area| area.rights != 0), Errno::EFAULT)?;
        // SAFETY: the bytes are readable.
        Ok(unsafe { core::slice::from_raw_parts(address as *const u8, len) })
    }

    pub fn bytes_mut(&self, address: usize, len: usize) -> Result<&'static mut [u8]> {
        if len == 0 {
            return Ok(&mut []);
        }
        let range = address..address.checked_add(len).ok_or(Errno::EFAULT)?;
        require(self.areas.covers(range, |area| area.rights & PROT_WRITE != 0), Errno::EFAULT)?;
        // SAFETY: the bytes are writable, and none is the layer's.
        Ok(unsafe { core::slice::from_raw_parts_mut(address as *mut u8, len) })
    }

    /// `T` must be a C structure or number, for which any bytes are valid.
    pub fn read<T: Copy>(&self, address: usize) -> Result<T> {
        let bytes = self.bytes(address, size_of::<T>())?;
        // SAFETY: see above.
        Ok(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }

    /// Like `read`, but a null address gives `None`.
    pub fn read_optional<T: Copy>(&self, address: usize) -> Result<Option<T>> {
        (address != 0).then(|| self.read(address)).transpose()
    }

    /// Returns 0, which is what most calls return once they have written their result.
    pub fn write<T: Copy>(&self, address: usize, value: T) -> Result {
        let bytes = self.bytes_mut(address, size_of::<T>())?;
        // SAFETY: the bytes are as many as a `T` has.
        unsafe { bytes.as_mut_ptr().cast::<T>().write_unaligned(value) };
        Ok(0)
    }

    /// Like `write`, but does nothing with a null address.
    pub fn write_optional<T: Copy>(&self, address: usize, value: T) -> Result {
        if address == 0 { Ok(0) } else { self.write(address, value) }
    }

    /// Writes as much of `bytes` as fits in `room`, and returns how much that is.
    pub fn write_some(&self, address: usize, room: usize, bytes: &[u8]) -> Result {
        let len = bytes.len().min(room);
        self.bytes_mut(address, len)?.copy_from_slice(&bytes[..len]);
        Ok(len)
    }

    /// A C string, without its final zero.
    pub fn string(&self, address: usize) -> Result<&'static [u8]> {
        let mut len = 0;
        while len < MAX_STRING {
            let next = address.checked_add(len).ok_or(Errno::EFAULT)?;
            let rest_of_page = self.bytes(next, abi::PAGE - next % abi::PAGE)?;
            if let Some(zero) = rest_of_page.iter().position(|&byte| byte == 0) {
                return self.bytes(address, len + zero);
            }
            len += rest_of_page.len();
        }
        Err(Errno::ENAMETOOLONG)
    }

    /// The buffers that an array of `struct iovec` names. `access` is `bytes` or `bytes_mut`.
    pub fn buffers<T>(
        &self,
        address: usize,
        count: usize,
        access: impl Fn(&Self, usize, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        require(count <= UIO_MAXIOV as usize, Errno::EINVAL)?;
        let buffer = |index| {
            let [start, len]: [usize; 2] = self.read(address.wrapping_add(16 * index))?;
            require(len as isize >= 0, Errno::EINVAL)?;
            access(self, start, len)
        };
        (0..count).map(buffer).collect()
    }
}
