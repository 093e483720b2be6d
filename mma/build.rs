//! Turns each `#define ABI_NAME VALUE` in the guest's `abi.h` into a constant `NAME` of
//! `src/abi.rs`. The Linux layer, which shares that file, runs this script too.

use std::{env, error::Error, fmt::Write, fs, path::Path};

const HEADER: &str = include_str!("../libs/runtime/abi.h");

pub fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let mut constants = String::new();
    for line in HEADER.lines() {
        let mut words = line.strip_prefix("#define ABI_").unwrap_or("").split_whitespace();
        if let (Some(name), Some(value)) = (words.next(), words.next()) {
            // Most values of a header's one-byte fields get that type.
            let is_header_byte = name.starts_with("EVENT_")
                || name.starts_with("CALL_")
                || name.starts_with("KEY_")
                || matches!(name, "FORWARD" | "REPLY" | "PACKET" | "DATAGRAM" | "STREAM");
            let rust_type = if is_header_byte { "u8" } else { "usize" };
            writeln!(constants, "pub const {name}: {rust_type} = {value};")?;
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("abi.rs"), constants)?)
}
