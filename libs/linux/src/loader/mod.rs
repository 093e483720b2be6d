//! `execve`: replaces the program by another, which may be a script.

mod elf;
mod vdso;

use crate::fs::Place;
use crate::host::abi::PAGE;
use crate::kernel::Kernel;
use crate::memory::STACK;
use crate::memory::areas::{Area, MappedFile, Sharing};
use crate::process::Ending;
use crate::{Errno, Result, require};
use alloc::{format, rc::Rc, string::String, vec, vec::Vec};
use elf::Elf;
use linux_raw_sys::auxvec::*;
use linux_raw_sys::general::*;
use rand_chacha::rand_core::Rng;

/// How many scripts may each name the next as their interpreter, as on Linux.
const MAX_SCRIPTS: usize = 5;
const MAX_SCRIPT_LINE: usize = 256;
/// The most bytes of arguments and environment: a quarter of the stack, as on Linux.
const MAX_ARGUMENTS_SIZE: usize = 2 << 20;

pub struct Command {
    pub path: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

/// Text that an environment variable must have, even after an entrypoint script has set it.
#[derive(Clone)]
pub struct Prefix {
    pub name: String,
    pub text: String,
}

impl Prefix {
    fn apply(&self, environment: &mut Vec<Vec<u8>>) {
        let (start, text) = (format!("{}=", self.name), self.text.as_bytes());
        match environment.iter_mut().find(|variable| variable.starts_with(start.as_bytes())) {
            None => environment.push([start.as_bytes(), text].concat()),
            Some(variable) if !String::from_utf8_lossy(variable).contains(&self.text) => {
                *variable = [start.as_bytes(), text, b" ", &variable[start.len()..]].concat();
            }
            Some(_) => {}
        }
    }
}

/// Why a command cannot be run, and the file that is at fault.
pub struct ExecError {
    pub error: Errno,
    pub path: String,
}

/// The interpreter that a script's first line names, and its argument if it has one.
fn interpreter_of(file: &[u8]) -> Option<Vec<Vec<u8>>> {
    let line = file[..file.len().min(MAX_SCRIPT_LINE)].strip_prefix(b"#!")?;
    let line = line.split(|&byte| byte == b'\n').next()?.trim_ascii();
    let words = line.splitn(2, |&byte| byte == b' ' || byte == b'\t');
    Some(words.map(|word| word.trim_ascii().into()).collect())
}

/// Fills a new stack from the top down.
struct StackWriter {
    top: usize,
}

impl StackWriter {
    /// Returns the address of the bytes.
    fn push(&mut self, bytes: &[u8]) -> usize {
        self.top -= bytes.len();
        // SAFETY: the stack is mapped, and `MAX_ARGUMENTS_SIZE` keeps this inside it.
        unsafe { (self.top as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        self.top
    }

    /// Pushes C strings so that they lie in order. Returns their addresses, and then a null.
    fn push_strings(&mut self, strings: &[Vec<u8>]) -> Vec<usize> {
        let mut addresses = vec![0; strings.len() + 1];
        for (address, string) in addresses.iter_mut().zip(strings).rev() {
            self.push(&[0]);
            *address = self.push(string);
        }
        addresses
    }
}

impl Kernel {
    pub fn execve(&mut self, path: usize, arguments: usize, environment: usize) -> Result {
        let mut size = 0;
        let mut read_list = |mut address: usize| {
            let mut strings = Vec::new();
            while let Some(string @ 1..) = self.memory.read_optional(address)? {
                let string = self.memory.string(string)?;
                size += string.len() + 1 + size_of::<usize>();
                require(size <= MAX_ARGUMENTS_SIZE, Errno::E2BIG)?;
                strings.push(string.to_vec());
                address += size_of::<usize>();
            }
            Ok(strings)
        };
        let (arguments, environment) = (read_list(arguments)?, read_list(environment)?);
        let path = self.memory.string(path)?.to_vec();
        self.execute(Command { path, arguments, environment }).map(|()| 0).map_err(|it| it.error)
    }

    /// Finds a file that may be executed.
    pub fn find_executable(&mut self, path: &[u8]) -> Result<Place> {
        let place = self.resolve(AT_FDCWD, path, true)?.place()?;
        let attributes = self.fs.attributes(place.ino);
        require(attributes.is(S_IFREG) && attributes.mode & 0o111 != 0, Errno::EACCES)?;
        require(!crate::fs::is_stored(place.ino), Errno::EACCES)?;
        Ok(place)
    }

    fn find_elf(&mut self, path: &[u8]) -> core::result::Result<(Place, Elf), ExecError> {
        let place = self.find_executable(path);
        let parse = |place: Place| {
            Ok((place, Elf::parse(self.fs.contents(place.ino)).ok_or(Errno::ENOEXEC)?))
        };
        place
            .and_then(parse)
            .map_err(|error| ExecError { error, path: String::from_utf8_lossy(path).into() })
    }

    /// Replaces the program. Its main thread is then ready to run.
    pub fn execute(&mut self, mut command: Command) -> core::result::Result<(), ExecError> {
        let mut path = command.path.clone();
        for scripts in 0.. {
            let Ok(place) = self.find_executable(&path) else { break };
            let Some(interpreter) = interpreter_of(self.fs.contents(place.ino)) else { break };
            if scripts == MAX_SCRIPTS {
                return Err(ExecError {
                    error: Errno::ELOOP,
                    path: String::from_utf8_lossy(&path).into(),
                });
            }
            let script = core::mem::replace(&mut path, interpreter[0].clone());
            let first = ..command.arguments.len().min(1);
            command.arguments.splice(first, interpreter.into_iter().chain([script]));
        }
        for prefix in &self.process.prefixes {
            prefix.apply(&mut command.environment);
        }
        let program = self.find_elf(&path)?;
        let loader = program.1.interpreter.as_ref().map(|path| self.find_elf(path)).transpose()?;

        // From here on there is no old program to return an error to.
        self.write_back(0..usize::MAX);
        self.memory.clear();
        self.close_on_exec();
        self.signals.forget_handlers();
        self.timers.delete_posix_timers();
        if self.load(&command, &program, loader.as_ref()).is_err() {
            let span = program.1.span();
            self.log_once(&format!(
                "the program has to be at the addresses {:#x} to {:#x}, and some of those are not \
                 free. Link it as a position-independent executable.",
                span.start, span.end
            ));
            let _ = self.exit(Ending::Signal(SIGSEGV));
        }
        Ok(())
    }

    /// Maps an ELF file's segments. Returns what was added to their addresses.
    fn map_elf(&mut self, (place, elf): &(Place, Elf)) -> Result {
        let span = elf.span();
        let mut bias = 0;
        if elf.is_position_independent {
            bias = self.memory.find_room(span.len(), elf.alignment)?.wrapping_sub(span.start);
        }
        let path: Rc<[u8]> = self.fs.path_of(*place).into();
        for segment in &elf.segments {
            let range =
                segment.pages.start.wrapping_add(bias)..segment.pages.end.wrapping_add(bias);
            let stored_end = range.start + segment.offsets.len().next_multiple_of(PAGE);
            let origin = range.start.wrapping_sub(segment.offsets.start);
            let file = MappedFile {
                ino: place.ino,
                path: path.clone(),
                origin,
                sharing: Sharing::Private,
            };
            let stored = Area {
                file: Some(file),
                ..Area::anonymous(range.start..stored_end, segment.rights)
            };
            let zeros = Area::anonymous(stored_end..range.end, segment.rights);
            let contents = &self.fs.contents(place.ino)[segment.offsets.clone()];
            for (area, contents) in [(stored, contents), (zeros, &[])] {
                if !area.range.is_empty() {
                    self.memory.map(area, contents)?;
                }
            }
        }
        Ok(bias)
    }

    fn load(
        &mut self,
        command: &Command,
        program: &(Place, Elf),
        loader: Option<&(Place, Elf)>,
    ) -> Result<()> {
        let (bias, elf) = (self.map_elf(program)?, &program.1);
        let loader_bias = loader.map_or(Ok(0), |loader| self.map_elf(loader))?;
        let entry = elf.entry.wrapping_add(bias);
        let vdso = self.memory.find_room(PAGE, PAGE)?;
        self.memory
            .map(Area::anonymous(vdso..vdso + PAGE, PROT_READ | PROT_EXEC), &vdso::image())?;
        self.memory.map(
            Area { keeps_contents: true, ..Area::anonymous(STACK, PROT_READ | PROT_WRITE) },
            &[],
        )?;

        let mut stack = StackWriter { top: STACK.end - size_of::<usize>() };
        let path = stack.push_strings(core::slice::from_ref(&command.path))[0];
        let environment = stack.push_strings(&command.environment);
        let arguments = stack.push_strings(&command.arguments);
        let mut random = [0; 16];
        self.random.fill_bytes(&mut random);
        const HAS_FSGSBASE: usize = 2;
        let (uid, gid) = (self.process.uid as usize, self.process.gid as usize);
        let auxiliary = [
            (AT_SYSINFO_EHDR, vdso),
            (AT_MINSIGSTKSZ, 3632),
            (AT_HWCAP, core::arch::x86_64::__cpuid(1).edx as usize),
            (AT_HWCAP2, HAS_FSGSBASE),
            (AT_PAGESZ, PAGE),
            (AT_CLKTCK, 100),
            (AT_PHDR, elf.headers.0.wrapping_add(bias)),
            (AT_PHENT, size_of::<object::elf::ProgramHeader64<object::LittleEndian>>()),
            (AT_PHNUM, elf.headers.1),
            (AT_BASE, loader_bias),
            (AT_FLAGS, 0),
            (AT_ENTRY, entry),
            (AT_UID, uid),
            (AT_EUID, uid),
            (AT_GID, gid),
            (AT_EGID, gid),
            (AT_SECURE, 0),
            (AT_RANDOM, stack.push(&random)),
            (AT_PLATFORM, stack.push(b"x86_64\0")),
            (AT_EXECFN, path),
            (AT_NULL, 0),
        ]
        .map(|(key, value)| [key as usize, value]);
        let count = [command.arguments.len()];
        let words = [&count, &arguments[..], &environment, auxiliary.as_flattened()].concat();
        // The stack pointer has to be a multiple of 16.
        stack.top -= (stack.top - size_of_val(&words[..])) % 16;
        let stack_pointer = stack.push(bytemuck::cast_slice(&words));

        self.fs.put_link("/proc/self/exe", self.fs.path_of(program.0));
        let process = &mut self.process;
        let joined = |strings: &[Vec<u8>]| {
            strings.iter().flat_map(|it| it.iter().chain(&[0])).copied().collect()
        };
        process.command_line = joined(&command.arguments);
        process.environment = joined(&command.environment);
        process.auxiliary_vector = bytemuck::cast_slice(&auxiliary).into();
        (process.initial_stack, process.main_tid) = (stack_pointer, process.pid);
        process.path = command.path.clone();
        let name = process.name().to_vec();
        let first = loader.map_or(entry, |(_, loader)| loader.entry.wrapping_add(loader_bias));
        self.start_main_thread(first, stack_pointer, &name);
        Ok(())
    }
}
