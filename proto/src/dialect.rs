//! Two things that protoc takes and protox refuses.
//!
//! One is a proto3 message with both `file_name` and `filename`. The other is a file that starts
//! with `edition`, which a service may import for its options. protox links either as proto2,
//! whose rules are looser.

use protox::Error;
use protox::file::File;
use protox::prost_reflect::prost_types::{DescriptorProto, EnumDescriptorProto};
use protox::prost_reflect::prost_types::{FieldDescriptorProto, FileDescriptorProto};
use std::collections::HashSet;

/// Returns the file for protox to link, and whether it must be marked as proto3 again afterwards.
pub fn parse(name: &str, text: &str) -> Result<(File, bool), Error> {
    let file = match File::from_source(name, text) {
        Ok(file) => file,
        Err(error) => {
            let file = File::from_source(name, &edition_as_proto3(text).ok_or(error)?)?;
            let mut descriptor = file.file_descriptor_proto().clone();
            // protox does not know the `features` options, and no type of such a file is used.
            descriptor.options = None;
            let FileDescriptorProto { message_type, enum_type, extension, .. } = &mut descriptor;
            clear_options(message_type, enum_type, extension);
            return Ok((as_proto2(descriptor), false));
        }
    };
    let descriptor = file.file_descriptor_proto();
    if descriptor.syntax() == "proto3" && descriptor.message_type.iter().any(has_similar_fields) {
        return Ok((as_proto2(descriptor.clone()), true));
    }
    Ok((file, false))
}

fn as_proto2(descriptor: FileDescriptorProto) -> File {
    File::from_file_descriptor_proto(FileDescriptorProto { syntax: None, ..descriptor })
}

fn edition_as_proto3(text: &str) -> Option<String> {
    let line = text.lines().find(|line| line.trim_start().starts_with("edition"))?;
    let (statement, _) = line.split_once(';')?;
    Some(text.replacen(statement, r#"syntax = "proto3""#, 1))
}

/// Whether two fields' names differ only in case and underscores, here or in a nested message.
fn has_similar_fields(message: &DescriptorProto) -> bool {
    let names: HashSet<_> =
        message.field.iter().map(|field| field.name().replace('_', "").to_lowercase()).collect();
    names.len() < message.field.len() || message.nested_type.iter().any(has_similar_fields)
}

fn clear_options(
    messages: &mut [DescriptorProto],
    enums: &mut [EnumDescriptorProto],
    extensions: &mut [FieldDescriptorProto],
) {
    for message in messages {
        message.field.iter_mut().for_each(|field| field.options = None);
        clear_options(&mut message.nested_type, &mut message.enum_type, &mut message.extension);
        // A map's entry is marked by an option, which the parser has set by itself.
        if let Some(options) = &mut message.options {
            options.uninterpreted_option.clear();
        }
    }
    for options in enums.iter_mut().filter_map(|it| it.options.as_mut()) {
        let kept = &mut options.uninterpreted_option;
        kept.retain(|option| option.name.iter().all(|part| part.name_part == "allow_alias"));
    }
    extensions.iter_mut().for_each(|field| field.options = None);
}
