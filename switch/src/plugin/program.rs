//! Reads a compiled eBPF program from its object file, and links its code to its maps.
//!
//! The maps are numbered, and each reference in the code gets its map's number. A section of
//! globals becomes one more map: an array with a single entry.

use super::instruction::{Instruction, opcode, wide};
use super::map::{ARRAY, Shape};
use bytemuck::{Pod, Zeroable};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};
use serde::{Deserialize, Serialize};

/// The sections that hold the code, and the declarations of maps.
pub(super) const CODE_SECTION: &str = "xdp";
const MAPS_SECTION: &str = "maps";

#[derive(Clone, Deserialize, Serialize)]
pub struct Program {
    pub code: Vec<Instruction>,
    /// A map's number is its index here.
    pub maps: Vec<Shape>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not a usable object file: {0}")]
    Elf(#[from] object::Error),
    #[error("it has no EDGE_LOOKUP")]
    NoCode,
    #[error(
        "it uses `{0}`, which is not one of its maps or globals; functions must be static and inlined"
    )]
    Symbol(String),
}

/// `struct edge_map_` of `libs/lookup/bpf.h`: a map's declaration in the object file.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Declaration {
    kind: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    /// The names of two C types, padded with zeros.
    key_type: [u8; 64],
    value_type: [u8; 64],
}

/// Reads the declaration at the start of `bytes`, if they are long enough to hold one.
fn declared_shape(name: &str, bytes: &[u8]) -> Option<Shape> {
    let declaration: Declaration =
        bytemuck::pod_read_unaligned(bytes.get(..size_of::<Declaration>())?);
    let text = |padded: &[u8]| String::from_utf8_lossy(padded).trim_end_matches('\0').to_owned();
    Some(Shape {
        name: name.into(),
        kind: declaration.kind,
        key_size: declaration.key_size as usize,
        value_size: declaration.value_size as usize,
        max_entries: declaration.max_entries as usize,
        key_type: text(&declaration.key_type),
        value_type: text(&declaration.value_type),
        initial: Vec::new(),
    })
}

fn declared_maps(file: &object::File) -> Result<Vec<Shape>, ReadError> {
    let mut maps = Vec::new();
    let Some(section) = file.section_by_name(MAPS_SECTION) else { return Ok(maps) };
    for symbol in file.symbols() {
        if symbol.size() > 0 && symbol.section_index() == Some(section.index()) {
            let bytes = section.data()?.get(symbol.address() as usize..).unwrap_or_default();
            maps.extend(declared_shape(symbol.name()?, bytes));
        }
    }
    Ok(maps)
}

/// The shape of the array that stands for a section of globals.
fn globals_shape(section: &object::Section) -> Result<Shape, ReadError> {
    Ok(Shape {
        name: section.name()?.into(),
        kind: ARRAY,
        key_size: 4,
        value_size: section.size() as usize,
        max_entries: 1,
        key_type: String::new(),
        value_type: String::new(),
        initial: section.data()?.into(),
    })
}

impl Program {
    /// Reads and links a program, without verifying it.
    pub fn read(elf: &[u8]) -> Result<Self, ReadError> {
        let file = object::File::parse(elf)?;
        let section = file.section_by_name(CODE_SECTION).ok_or(ReadError::NoCode)?;
        let encoded = section.data()?.chunks_exact(size_of::<Instruction>());
        let code = encoded.map(bytemuck::pod_read_unaligned).collect();
        let mut program = Self { code, maps: declared_maps(&file)? };
        for (offset, relocation) in section.relocations() {
            if let RelocationTarget::Symbol(index) = relocation.target() {
                let at = offset as usize / size_of::<Instruction>();
                program.relocate(&file, at, &file.symbol_by_index(index)?)?;
            }
        }
        Ok(program)
    }

    /// Makes the wide load at instruction `at` refer to `symbol`, which must be a map or a global.
    fn relocate(
        &mut self,
        file: &object::File,
        at: usize,
        symbol: &object::Symbol,
    ) -> Result<(), ReadError> {
        let unusable = || {
            let name = symbol.name().ok().filter(|name| !name.is_empty());
            ReadError::Symbol(name.unwrap_or("a function").into())
        };
        let section = file.section_by_index(symbol.section_index().ok_or_else(unusable)?)?;
        let Some([load, second_half]) = self.code.get_mut(at..at + 2) else {
            return Err(unusable());
        };
        let is_map = section.name()? == MAPS_SECTION;
        let map_name = if is_map { symbol.name()? } else { section.name()? };
        if !is_map && !self.maps.iter().any(|map| map.name == map_name) {
            self.maps.push(globals_shape(&section)?);
        }
        if load.opcode != opcode::LOAD_WIDE || section.name() == Ok(".text") {
            return Err(unusable());
        }
        let number = self.maps.iter().position(|map| map.name == map_name).ok_or_else(unusable)?;
        if is_map {
            load.set_source(wide::MAP);
        } else {
            load.set_source(wide::MAP_VALUE);
            // The global's offset in its section is the symbol's, plus the addend in the code.
            second_half.immediate = load.immediate.wrapping_add(symbol.address() as i32);
        }
        load.immediate = number as i32;
        Ok(())
    }
}
