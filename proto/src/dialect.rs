//! Parses a .proto file, working around three things that protoc accepts and protox refuses:
//!
//! - A proto3 message with both `file_name` and `filename`. Its file is linked as proto2, whose
//!   rules are looser.
//! - A file that starts with `edition`. It is rewritten, and linked as proto2 too.
//! - Options after a single extension number, as in `extensions 9 [...]`.

use crate::{edition, tokens};
use protox::Error;
use protox::file::File;
use protox::prost_reflect::prost_types::{DescriptorProto, FileDescriptorProto};
use std::collections::HashSet;

pub struct Parsed {
    /// The file for protox to link.
    pub file: File,
    /// The file is proto3 that is labelled as proto2, and must get its own label back after
    /// linking.
    pub is_relabelled: bool,
}

pub fn parse(name: &str, text: &str) -> Result<Parsed, Error> {
    let text = &with_extension_ranges(text);
    if let Some(proto3) = edition::as_proto3(text) {
        let mut descriptor = File::from_source(name, &proto3)?.file_descriptor_proto().clone();
        edition::clear_options(&mut descriptor);
        return Ok(Parsed { file: as_proto2(descriptor), is_relabelled: false });
    }
    let file = File::from_source(name, text)?;
    let descriptor = file.file_descriptor_proto();
    if descriptor.syntax() == "proto3" && descriptor.message_type.iter().any(has_similar_fields) {
        return Ok(Parsed { file: as_proto2(descriptor.clone()), is_relabelled: true });
    }
    Ok(Parsed { file, is_relabelled: false })
}

/// Turns `extensions 9 [...]` into `extensions 9 to 9 [...]`.
fn with_extension_ranges(text: &str) -> String {
    tokens::rewrite(text, |before, rest| match (before, rest) {
        ([.., "extensions" | ","], [number, "[", ..]) if number.starts_with(char::is_numeric) => {
            Some(format!("{number} to {number}"))
        }
        _ => None,
    })
}

fn as_proto2(descriptor: FileDescriptorProto) -> File {
    File::from_file_descriptor_proto(FileDescriptorProto { syntax: None, ..descriptor })
}

/// Whether two fields' names differ only in case and underscores, here or in a nested message.
fn has_similar_fields(message: &DescriptorProto) -> bool {
    let names: HashSet<_> =
        message.field.iter().map(|field| field.name().replace('_', "").to_lowercase()).collect();
    names.len() < message.field.len() || message.nested_type.iter().any(has_similar_fields)
}
