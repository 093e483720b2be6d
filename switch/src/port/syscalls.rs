//! Socket calls that no library wraps.

use nix::errno::Errno;
use socket2::{Domain, Socket, Type};
use std::io;
use std::os::fd::AsRawFd;

pub(crate) fn set_option<T>(socket: &Socket, level: i32, option: i32, value: T) -> io::Result<()> {
    let (value, size) = ((&raw const value).cast(), size_of::<T>() as u32);
    // SAFETY: the pointer and the size describe the value.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, size) };
    Ok(Errno::result(result).map(drop)?)
}

/// # Safety
/// `T` must be a C structure of integers.
pub(crate) unsafe fn get_option<T>(socket: &Socket, level: i32, option: i32) -> io::Result<T> {
    // SAFETY: any bytes are a valid `T`, and the pointer and the size describe it.
    unsafe {
        let (mut value, mut size) = (std::mem::zeroed::<T>(), size_of::<T>() as u32);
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

pub(crate) fn bind<T>(socket: &Socket, address: T) -> io::Result<()> {
    // SAFETY: the pointer and the size describe `address`.
    let result = unsafe {
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of::<T>() as u32)
    };
    Ok(Errno::result(result).map(drop)?)
}

/// For an ethtool request, `data` holds the command and has room for all of its answer.
pub(super) fn interface_ioctl(
    name: &str,
    request: libc::c_ulong,
    data: &mut [u32],
) -> io::Result<libc::__c_anonymous_ifr_ifru> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: zero is valid for this C structure.
    let mut question: libc::ifreq = unsafe { std::mem::zeroed() };
    question.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    question.ifr_ifru.ifru_data = data.as_mut_ptr().cast();
    // SAFETY: the requests that are used take an `ifreq`, and ethtool's stay within `data`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &mut question) })?;
    Ok(question.ifr_ifru)
}
