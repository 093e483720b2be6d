//! Loads an eBPF program into the kernel, whose own verifier then checks it. The AF_XDP port does
//! this with its filter, and the daemon does it with a plugin for the VALE module.

use super::instruction::{opcode, wide};
use super::map::{PREFIXES, Shape};
use super::program::Program;
use nix::errno::Errno;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// Commands of the `bpf` system call.
const BPF_MAP_CREATE: i32 = 0;
const BPF_MAP_UPDATE_ELEM: i32 = 2;
const BPF_MAP_DELETE_ELEM: i32 = 3;
const BPF_PROG_LOAD: i32 = 5;
const BPF_PROG_TEST_RUN: i32 = 10;
const BPF_LINK_CREATE: i32 = 28;
const BPF_LINK_UPDATE: i32 = 29;

const BPF_PROG_TYPE_XDP: u32 = 6;
/// The attach type.
const BPF_XDP: u32 = 37;
/// A map flag, which the kernel requires for a map of prefixes.
const BPF_F_NO_PREALLOC: u32 = 1;

const VERIFIER_LOG_SIZE: usize = 1 << 20;

// Each of these is the start of one command's member of `union bpf_attr`. The kernel takes the
// fields that are left out as 0. An address is a `u64`, and no structure has implicit padding.

#[repr(C)]
struct MapCreate {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    flags: u32,
}

#[repr(C)]
struct MapElement {
    map_fd: RawFd,
    padding: u32,
    key: u64,
    value: u64,
}

#[repr(C)]
struct ProgramLoad {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    licence: u64,
    log_level: u32,
    log_size: u32,
    log: u64,
}

#[repr(C)]
#[derive(Default)]
struct TestRun {
    program_fd: RawFd,
    result: u32,
    input_len: u32,
    output_len: u32,
    input: u64,
    output: u64,
    repeat: u32,
    duration_ns: u32,
}

#[repr(C)]
struct LinkCreate {
    program_fd: RawFd,
    interface_index: u32,
    attach_type: u32,
}

#[repr(C)]
struct LinkUpdate {
    link_fd: RawFd,
    program_fd: RawFd,
}

/// Makes the `bpf` system call.
///
/// # Safety
/// `attributes` must be the command's own, and each address in them must be that of the memory
/// which the command expects.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the pointer and the size describe the attributes.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    Ok(Errno::result(result)? as i32)
}

/// # Safety
/// As for `bpf`, and the command must return a new descriptor.
unsafe fn create<T>(command: i32, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}

/// A map in the kernel.
struct LoadedMap {
    shape: Shape,
    fd: OwnedFd,
}

impl LoadedMap {
    fn new(shape: &Shape) -> io::Result<Self> {
        let mut attributes = MapCreate {
            map_type: shape.kind,
            key_size: shape.key_size as u32,
            value_size: shape.value_size as u32,
            max_entries: shape.max_entries as u32,
            flags: if shape.kind == PREFIXES { BPF_F_NO_PREALLOC } else { 0 },
        };
        // SAFETY: the attributes hold no address.
        let fd = unsafe { create(BPF_MAP_CREATE, &mut attributes) }?;
        Ok(Self { shape: shape.clone(), fd })
    }

    fn element(&self, key: &[u8], value: *const u8) -> MapElement {
        let map_fd = self.fd.as_raw_fd();
        MapElement { map_fd, padding: 0, key: key.as_ptr() as u64, value: value as u64 }
    }
}

/// A program in the kernel, with maps of its own.
pub struct Loaded {
    pub fd: OwnedFd,
    maps: Vec<LoadedMap>,
}

impl Loaded {
    /// Creates the program's maps, empty, and loads the program.
    pub fn new(program: &Program) -> io::Result<Self> {
        let maps = program.maps.iter().map(LoadedMap::new).collect::<io::Result<Vec<_>>>()?;
        // The code names a map by its number, and the kernel needs its descriptor.
        let mut code = program.code.clone();
        for instruction in &mut code {
            if instruction.opcode == opcode::LOAD_WIDE && instruction.source() != wide::CONSTANT {
                let map = maps.get(instruction.immediate as usize).ok_or(Errno::EINVAL)?;
                instruction.immediate = map.fd.as_raw_fd();
            }
        }
        let mut attributes = ProgramLoad {
            program_type: BPF_PROG_TYPE_XDP,
            instruction_count: code.len() as u32,
            instructions: code.as_ptr() as u64,
            licence: c"".as_ptr() as u64,
            log_level: 0,
            log_size: 0,
            log: 0,
        };
        // SAFETY: the addresses are those of the code, with its length, and of a C string.
        if let Ok(fd) = unsafe { create(BPF_PROG_LOAD, &mut attributes) } {
            return Ok(Self { fd, maps });
        }

        // Try again with the verifier's log, to learn the reason.
        let mut log = vec![0u8; VERIFIER_LOG_SIZE];
        attributes.log_level = 1;
        attributes.log_size = log.len() as u32;
        attributes.log = log.as_mut_ptr() as u64;
        // SAFETY: as above, and the log has the stated size.
        match unsafe { create(BPF_PROG_LOAD, &mut attributes) } {
            Ok(fd) => Ok(Self { fd, maps }),
            Err(error) => Err(verifier_error(&log).unwrap_or(error)),
        }
    }

    /// Sets a key of the map with this name. Fails with `EINVAL` if the sizes are not the map's.
    pub fn set(&self, name: &str, key: &[u8], value: &[u8]) -> io::Result<()> {
        let fits = |shape: &Shape| {
            shape.name == name && shape.key_size == key.len() && shape.value_size == value.len()
        };
        let map = self.maps.iter().find(|map| fits(&map.shape)).ok_or(Errno::EINVAL)?;
        // SAFETY: the key and the value have the map's sizes.
        unsafe { bpf(BPF_MAP_UPDATE_ELEM, &mut map.element(key, value.as_ptr())) }?;
        Ok(())
    }

    /// Removes a key from the map with this name.
    pub fn remove(&self, name: &str, key: &[u8]) -> io::Result<()> {
        let fits = |shape: &Shape| shape.name == name && shape.key_size == key.len();
        let map = self.maps.iter().find(|map| fits(&map.shape)).ok_or(Errno::EINVAL)?;
        // SAFETY: the key has the map's size, and this command takes no value.
        unsafe { bpf(BPF_MAP_DELETE_ELEM, &mut map.element(key, std::ptr::null())) }?;
        Ok(())
    }

    /// Attaches the program to an interface's XDP hook, for as long as the result stays open.
    pub(crate) fn attach(&self, interface_index: u32) -> io::Result<OwnedFd> {
        let program_fd = self.fd.as_raw_fd();
        let mut attributes = LinkCreate { program_fd, interface_index, attach_type: BPF_XDP };
        // SAFETY: the attributes hold no address.
        unsafe { create(BPF_LINK_CREATE, &mut attributes) }
    }

    /// Puts the program in the place of another, for which `attach` returned `attachment`.
    pub(crate) fn replace(&self, attachment: BorrowedFd) -> io::Result<()> {
        let link_fd = attachment.as_raw_fd();
        let mut attributes = LinkUpdate { link_fd, program_fd: self.fd.as_raw_fd() };
        // SAFETY: the attributes hold no address.
        unsafe { bpf(BPF_LINK_UPDATE, &mut attributes) }?;
        Ok(())
    }

    /// Has the kernel run the program once on this frame, and returns the program's result.
    pub fn try_on(&self, frame: &[u8]) -> io::Result<u32> {
        let mut attributes = TestRun {
            program_fd: self.fd.as_raw_fd(),
            input_len: frame.len() as u32,
            input: frame.as_ptr() as u64,
            ..TestRun::default()
        };
        // SAFETY: the only address is that of the frame, with its length.
        unsafe { bpf(BPF_PROG_TEST_RUN, &mut attributes) }?;
        Ok(attributes.result)
    }
}

/// Makes an error of the last line in the verifier's log, apart from its closing statistics.
fn verifier_error(log: &[u8]) -> Option<io::Error> {
    let log = String::from_utf8_lossy(log);
    let reason = log.trim_end_matches('\0').lines().rfind(|line| !line.starts_with("processed"))?;
    Some(io::Error::other(format!("the kernel's verifier says: {reason}")))
}
