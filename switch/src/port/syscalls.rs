//! The system calls that ports need, and that no library wraps for their C structures.

use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use std::io;
use std::os::fd::AsRawFd;

/// `setsockopt`, with a value of any type.
pub(crate) fn set_option<T>(socket: &Socket, level: i32, option: i32, value: T) -> io::Result<()> {
    let pointer = (&raw const value).cast();
    let size = size_of::<T>() as u32;
    // SAFETY: the pointer and the size describe the value.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, size) };
    Ok(Errno::result(result).map(drop)?)
}

/// `getsockopt`, for a value of any type.
///
/// # Safety
/// `T` must be a C structure of integers.
pub(crate) unsafe fn get_option<T>(socket: &Socket, level: i32, option: i32) -> io::Result<T> {
    // SAFETY: any bytes are a valid `T`, and the pointer and the size describe it.
    unsafe {
        let mut value = std::mem::zeroed::<T>();
        let mut size = size_of::<T>() as u32;
        Errno::result(libc::getsockopt(
            socket.as_raw_fd(),
            level,
            option,
            (&raw mut value).cast(),
            &mut size,
        ))?;
        Ok(value)
    }
}

/// `bind`, with a C socket address of any family.
pub(crate) fn bind<T>(socket: &Socket, address: T) -> io::Result<()> {
    // SAFETY: the pointer and the size describe `address`.
    let result = unsafe {
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of::<T>() as u32)
    };
    Ok(Errno::result(result).map(drop)?)
}

/// Makes an `ioctl` about the interface with this name, and returns the answer in its `ifreq`.
///
/// For an ethtool request, `data` holds the command and must have room for all of its answer.
pub(super) fn interface_ioctl(
    name: &str,
    request: libc::c_ulong,
    data: &mut [u32],
) -> io::Result<libc::__c_anonymous_ifr_ifru> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: zero is valid for this C structure.
    let mut ifreq: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, byte) in ifreq.ifr_name.iter_mut().zip(name.bytes()) {
        *to = byte as _;
    }
    ifreq.ifr_ifru.ifru_data = data.as_mut_ptr().cast();
    // SAFETY: the requests that are used take an `ifreq`, and ethtool's stay within `data`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &mut ifreq) })?;
    Ok(ifreq.ifr_ifru)
}
