//! Maps an image's code addresses to source lines, for the backtrace in a crash report.
//!
//! The build reduces the image's DWARF to this table (`edged lines`), and puts the table in the
//! bundle. So a host never parses a tenant's DWARF.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, path::Path};

// A bundle's table is untrusted, so these bound what one frame adds to a backtrace.
const MAX_INLINED_CALLS: usize = 8;
const MAX_PLACE_CHARS: usize = 256;

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Lines {
    /// Places in the source, each like "on_message at counter.c:9".
    places: Vec<String>,
    /// Sorted by address. Each range ends where the next starts.
    ranges: Vec<Range>,
}

/// Code that comes from one source line. A bundle has it as `[start, places]`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(from = "(u64, Vec<usize>)", into = "(u64, Vec<usize>)")]
struct Range {
    start: u64,
    /// Indices into `Lines::places`: the innermost inlined call first, and then its callers. Empty
    /// for code that has no source line.
    places: Vec<usize>,
}

impl From<(u64, Vec<usize>)> for Range {
    fn from((start, places): (u64, Vec<usize>)) -> Self {
        Self { start, places }
    }
}

impl From<Range> for (u64, Vec<usize>) {
    fn from(Range { start, places }: Range) -> Self {
        (start, places)
    }
}

impl Lines {
    /// Makes the table from the DWARF of an ELF file.
    pub fn of_elf(path: &Path) -> Result<Self> {
        let failed = |error| anyhow!("{}: cannot read source lines: {error}", path.display());
        let dwarf = addr2line::Loader::new(path).map_err(failed)?;
        let mut lines = Self::default();
        let mut index_of_place = HashMap::new();
        let locations = dwarf.find_location_range(0, mma::abi::IMAGE_END as u64).map_err(failed)?;
        for (start, len, _) in locations {
            let mut frames = dwarf.find_frames(start).map_err(failed)?;
            let mut places = Vec::new();
            while let Some(frame) = frames.next()? {
                let function = frame.function.as_ref().map(|name| name.demangle()).transpose()?;
                let place = describe_place(function.as_deref(), frame.location.as_ref());
                let index = index_of_place.entry(place).or_insert_with_key(|place| {
                    lines.places.push(place.clone());
                    lines.places.len() - 1
                });
                places.push(*index);
            }
            lines.ranges.push(Range { start, places });
            lines.ranges.push(Range { start: start + len, places: Vec::new() });
        }
        // Where one range ends and the next starts, the empty range that marks the end is dropped.
        lines.ranges.sort_by_key(|range| (range.start, range.places.is_empty()));
        lines.ranges.dedup_by_key(|range| range.start);
        // Neighbours with the same places become one range.
        lines.ranges.dedup_by(|later, earlier| later.places == earlier.places);
        Ok(lines)
    }

    /// Roughly how many bytes of memory the table takes.
    pub(crate) fn size(&self) -> usize {
        let places = self.places.iter().map(|place| size_of::<String>() + place.len());
        let ranges =
            self.ranges.iter().map(|range| size_of::<Range>() + size_of_val(&range.places[..]));
        places.chain(ranges).sum()
    }

    /// Describes a stack, given each frame's code address with the innermost first, and 0 for no
    /// frame. An inlined call gets a line of its own, and edgectl's runtime and generated glue get
    /// none.
    pub(crate) fn backtrace(&self, frames: &[u64]) -> Vec<String> {
        let mut lines = Vec::new();
        for (depth, &address) in frames.iter().enumerate() {
            if address == 0 {
                continue;
            }
            let indices = self.places_at(address);
            if indices.is_empty() && depth == 0 {
                lines.push(format!("{address:#x}"));
            }
            for &index in indices.iter().take(MAX_INLINED_CALLS) {
                if let Some(place) = self.places.get(index)
                    && !is_in_runtime(place)
                {
                    lines.push(place.chars().take(MAX_PLACE_CHARS).collect());
                }
            }
        }
        lines
    }

    fn places_at(&self, address: u64) -> &[usize] {
        let count_started = self.ranges.partition_point(|range| range.start <= address);
        self.ranges[..count_started].last().map_or(&[], |range| &range.places)
    }
}

fn describe_place(function: Option<&str>, location: Option<&addr2line::Location>) -> String {
    let function = function.unwrap_or("?");
    let file = location.and_then(|location| location.file).unwrap_or("?").trim_start_matches("./");
    match location.and_then(|location| location.line) {
        Some(line) => format!("{function} at {file}:{line}"),
        None => format!("{function} at {file}"),
    }
}

fn is_in_runtime(place: &str) -> bool {
    place.contains(" at <edgectl>/") || place.starts_with("fwp_stage_")
}
