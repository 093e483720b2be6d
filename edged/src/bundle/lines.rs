//! Maps code addresses to source lines.
//!
//! The build boils DWARF down to this table, so a host never parses a tenant's DWARF.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, path::Path};

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Lines {
    /// Each like "on_message at counter.c:9".
    places: Vec<String>,
    /// By address: from there on, these places, the innermost inlined call first.
    ranges: Vec<(u64, Vec<usize>)>,
}

impl Lines {
    pub fn of_elf(path: &Path) -> Result<Self> {
        let failed = |error| anyhow!("{}: cannot read source lines: {error}", path.display());
        let dwarf = addr2line::Loader::new(path).map_err(failed)?;
        let mut lines = Self::default();
        let mut indices = HashMap::new();
        let code = (0, mma::abi::IMAGE_END as u64);
        for (address, len, _) in dwarf.find_location_range(code.0, code.1).map_err(failed)? {
            let mut frames = dwarf.find_frames(address).map_err(failed)?;
            let mut places = Vec::new();
            while let Some(frame) = frames.next()? {
                let function = frame.function.as_ref().map(|name| name.raw_name()).transpose()?;
                let (file, line) = frame.location.map_or((None, None), |at| (at.file, at.line));
                let file = file.unwrap_or("?").trim_start_matches("./");
                let line = line.map_or(String::new(), |line| format!(":{line}"));
                let place = format!("{} at {file}{line}", function.as_deref().unwrap_or("?"));
                places.push(*indices.entry(place).or_insert_with_key(|place| {
                    lines.places.push(place.clone());
                    lines.places.len() - 1
                }));
            }
            lines.ranges.extend([(address, places), (address + len, Vec::new())]);
        }
        // Where one range ends and the next starts, the start wins.
        lines.ranges.sort_by_key(|(address, places)| (*address, places.is_empty()));
        lines.ranges.dedup_by_key(|(address, _)| *address);
        lines.ranges.dedup_by(|later, earlier| later.1 == earlier.1);
        Ok(lines)
    }

    /// About how much memory it takes.
    pub(crate) fn size(&self) -> usize {
        let places = self.places.iter().map(|place| size_of_val(place) + place.len());
        let ranges = self.ranges.iter().map(|range| size_of_val(range) + size_of_val(&range.1[..]));
        places.chain(ranges).sum()
    }

    /// One line for each frame, without the runtime's own.
    pub(crate) fn backtrace(&self, frames: &[u64]) -> Vec<String> {
        const MAX_INLINED: usize = 8;
        let mut lines = Vec::new();
        for (depth, &address) in frames.iter().enumerate().filter(|(_, address)| **address != 0) {
            let range = self.ranges.partition_point(|(start, _)| *start <= address).checked_sub(1);
            let places = range.map_or(&[][..], |range| &self.ranges[range].1);
            if places.is_empty() && depth == 0 {
                lines.push(format!("{address:#x}"));
            }
            let places =
                places.iter().take(MAX_INLINED).filter_map(|&index| self.places.get(index));
            let is_machinery = |place: &&String| {
                place.contains(" at <edgectl>/") || place.starts_with("fwp_stage_")
            };
            lines.extend(
                places
                    .filter(|place| !is_machinery(place))
                    .map(|place| place.chars().take(256).collect()),
            );
        }
        lines
    }
}
