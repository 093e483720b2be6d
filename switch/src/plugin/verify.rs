//! Checks a lookup plugin, which is an eBPF program, against the host's limits, and has the PREVAIL
//! verifier prove that the plugin stays within its memory and terminates.
//!
//! PREVAIL may take long over a hostile file, or panic, so call `verify` in a process of its own.

use super::instruction::{Instruction, opcode};
use super::interpreter::{HELPER_LOOKUP, HELPER_TIME};
use super::map::{ARRAY, HASH, PREFIX_SIZE, PREFIXES, Shape};
use super::memory::MAX_KEY_SIZE;
use super::program::{CODE_SECTION, Program};
use object::{Object, ObjectSection};
use prevail::crab::{ebpf_domain::DomainContext, var_registry::VariableRegistry};
use prevail::linux::linux_platform::{LinuxPlatform, conformance_groups};
use prevail::platform::EbpfPlatform;
use prevail::spec::config::EbpfVerifierOptions;
use prevail::spec::type_descriptors::{EbpfMapDescriptor, ProgramInfo};
use prevail::spec::vm_isa::EbpfInst;
use serde::{Deserialize, Serialize};

const MAX_INSTRUCTIONS: usize = 4096;
/// The most times that a loop may run.
const MAX_ITERATIONS: i32 = 1024;
const MAX_MAPS: usize = 32;
const MAX_VALUE_SIZE: usize = 4096;
const MAX_ENTRIES: usize = 1 << 20;
/// For all the keys and values of one map.
const MAX_MAP_BYTES: usize = 64 << 20;

/// Why a plugin may not be loaded.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Refusal {
    pub reason: String,
    /// The line of the plugin's source that the reason is about, if that is known.
    pub line: Option<SourceLine>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SourceLine {
    pub file: String,
    pub number: u32,
    pub text: String,
}

/// A reason to refuse a program, before it has been traced to a source line.
struct Problem {
    reason: String,
    /// The index of the instruction that the reason is about.
    instruction: Option<usize>,
}

impl Problem {
    /// A problem that is not about any one instruction.
    fn general(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), instruction: None }
    }
}

fn check_shape(shape: &Shape) -> Result<(), Problem> {
    let Shape { name, kind, key_size, value_size, max_entries, .. } = shape;
    let key_fits = match *kind {
        HASH => (1..=MAX_KEY_SIZE).contains(key_size),
        ARRAY => *key_size == size_of::<u32>(),
        PREFIXES => *key_size == PREFIX_SIZE,
        _ => false,
    };
    let entries_fit = (1..=MAX_VALUE_SIZE).contains(value_size)
        && (1..=MAX_ENTRIES).contains(max_entries)
        && (key_size + value_size) * max_entries <= MAX_MAP_BYTES;
    if key_fits && entries_fit {
        Ok(())
    } else {
        let limits = format!(
            "keys of {MAX_KEY_SIZE} bytes, values of {MAX_VALUE_SIZE}, {MAX_ENTRIES} entries and 64 MiB"
        );
        Err(Problem::general(format!("map {name} is past the limits: {limits}")))
    }
}

/// Runs PREVAIL on the program.
fn analyse(program: &Program) -> Result<(), Problem> {
    let descriptor = |(number, shape): (i32, &Shape)| EbpfMapDescriptor {
        original_fd: number,
        map_type: shape.kind,
        key_size: shape.key_size as u32,
        value_size: shape.value_size as u32,
        max_entries: shape.max_entries as u32,
        inner_map_fd: -1,
        name: shape.name.clone(),
        is_inner_map_template: false,
    };
    let mut platform = LinuxPlatform::new();
    platform.conformance_groups = conformance_groups::DEFAULT_GROUPS;
    platform.map_descriptors = (0..).zip(&program.maps).map(descriptor).collect();
    let mut info = ProgramInfo {
        map_descriptors: platform.map_descriptors.clone(),
        program_type: platform.get_program_type(CODE_SECTION, ""),
        ..ProgramInfo::default()
    };
    platform.set_program_type(&info.program_type);
    let mut options = EbpfVerifierOptions::default();
    options.runtime.check_for_termination = true;

    let convert = |instruction: &Instruction| EbpfInst {
        opcode: instruction.opcode,
        dst_src: instruction.registers,
        offset: instruction.offset,
        imm: instruction.immediate,
    };
    let code: Vec<_> = program.code.iter().map(convert).collect();
    // The empty vector takes the decoder's notes on each instruction, which are not needed.
    let decoded =
        prevail::ir::unmarshal::unmarshal(&code, &mut Vec::new(), &info, &platform, &options)
            .map_err(Problem::general)?;
    let graph =
        prevail::ir::program::Program::from_sequence(&decoded, &mut info, &platform, &options)
            .map_err(Problem::general)?;
    let context = DomainContext {
        program_info: &info,
        program: &graph,
        runtime: &options.runtime,
        options: &options,
        platform: &platform,
    };
    let result = prevail::fwd_analyzer::analyze(&graph, &context, &mut VariableRegistry::new());
    match result.find_first_error() {
        Some(error) => {
            // A label's `from` is an instruction's index. The label of the graph's entry has -1,
            // which is discarded because it is no instruction.
            let instruction = error.label.and_then(|label| label.from.try_into().ok());
            Err(Problem { reason: error.message, instruction })
        }
        None if result.failed => Err(Problem::general("the verifier could not prove it safe")),
        None if result.max_loop_count > MAX_ITERATIONS => {
            Err(Problem::general(format!("a loop may run more than {MAX_ITERATIONS} times")))
        }
        None => Ok(()),
    }
}

/// Whether the instruction calls anything but the two eBPF helpers that the interpreter has. A
/// plugin's source knows `HELPER_LOOKUP` as `edge_find`, and `HELPER_TIME` as `edge_now_ns`.
fn is_forbidden_call(instruction: &Instruction) -> bool {
    // In a call to a helper, both register fields are 0. A source field other than 0 makes it a
    // call to a function of the program or of the kernel.
    let is_known_helper =
        instruction.registers == 0 && matches!(instruction.immediate, HELPER_LOOKUP | HELPER_TIME);
    instruction.opcode == opcode::CALL && !is_known_helper
}

fn check(program: &Program) -> Result<(), Problem> {
    if program.code.len() > MAX_INSTRUCTIONS || program.maps.len() > MAX_MAPS {
        let reason = format!("it has over {MAX_INSTRUCTIONS} instructions or {MAX_MAPS} maps");
        return Err(Problem::general(reason));
    }
    program.maps.iter().try_for_each(check_shape)?;
    if let Some(at) = program.code.iter().position(is_forbidden_call) {
        let reason = "it calls something other than edge_find and edge_now_ns".into();
        return Err(Problem { reason, instruction: Some(at) });
    }
    analyse(program)
}

/// Finds an instruction's source line, from the file's debugging information (BTF). For code that
/// was inlined from edgectl's own headers, it gives the nearest earlier line of the plugin itself.
fn line_of(elf: &[u8], instruction: usize) -> Option<SourceLine> {
    const OWN_HEADERS: [&str; 2] = ["/edge_lookup.h", "/bpf.h"];
    let file = object::File::parse(elf).ok()?;
    let section = |name| file.section_by_name(name)?.data().ok();
    let lines =
        prevail::btf::parse::parse_line_information(section(".BTF")?, section(".BTF.ext")?).ok()?;
    let candidates = lines.into_iter().filter(|line| {
        line.section == CODE_SECTION
            && line.instruction_offset as usize / size_of::<Instruction>() <= instruction
            && line.line_number > 0
            && !OWN_HEADERS.iter().any(|header| line.file_name.ends_with(header))
    });
    let line = candidates.max_by_key(|line| line.instruction_offset)?;
    Some(SourceLine { file: line.file_name, number: line.line_number, text: line.source })
}

/// Reads a plugin's object file, and returns its program if that is safe to run.
pub fn verify(elf: &[u8]) -> Result<Program, Refusal> {
    let program =
        Program::read(elf).map_err(|error| Refusal { reason: error.to_string(), line: None })?;
    match check(&program) {
        Ok(()) => Ok(program),
        Err(Problem { reason, instruction }) => {
            Err(Refusal { reason, line: instruction.and_then(|at| line_of(elf, at)) })
        }
    }
}
