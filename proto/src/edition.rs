//! Reads a file that starts with `edition`, which protox does not know.
//!
//! A service may import such a file for its options, but not for its types. So the file is
//! rewritten as proto3 that declares the same names on the same lines, and its own options are
//! dropped.

use crate::tokens;
use protox::prost_reflect::prost_types::{
    DescriptorProto, EnumDescriptorProto, FileDescriptorProto,
};

/// Google's files that declare nothing but `features` options, which are dropped.
pub const FEATURE_FILES: [&str; 3] = [
    "google/protobuf/cpp_features.proto",
    "google/protobuf/go_features.proto",
    "google/protobuf/java_features.proto",
];

/// Returns the text as proto3, or `None` if it does not start with `edition`.
pub fn as_proto3(text: &str) -> Option<String> {
    if tokens::of(text).next()?.as_str() != "edition" {
        return None;
    }
    let mut in_reserved_names = false;
    // Each arm matches the tokens before the current token, and the tokens from that token on.
    Some(tokens::rewrite(text, |before, rest| match (before, rest) {
        // `edition = "..."` becomes `syntax = "proto3"`.
        ([], _) => Some("syntax".into()),
        (["edition", "="], _) => Some(r#""proto3""#.into()),
        // proto3 has no `import option`, and no `export` or `local`.
        ([.., "import"], ["option", ..]) => Some(String::new()),
        (_, ["export" | "local", "message" | "enum", _, "{", ..]) => Some(String::new()),
        // proto3 has no default values. As an unknown option, a default is dropped with the others.
        ([.., "[" | ","], ["default", "=", ..]) => Some("default_value".into()),
        // proto3 has reserved names in quotes.
        (_, [name, ..]) if in_reserved_names && is_name(name) => Some(format!("\"{name}\"")),
        ([.., "{" | "}" | ";"], ["reserved", name, "," | ";", ..]) => {
            in_reserved_names = is_name(name);
            None
        }
        (_, [";", ..]) => {
            in_reserved_names = false;
            None
        }
        _ => None,
    }))
}

fn is_name(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
}

/// Drops the file's options, since protox would refuse `features` and others that came with
/// editions.
pub fn clear_options(file: &mut FileDescriptorProto) {
    file.options = None;
    file.message_type.iter_mut().for_each(clear_message_options);
    file.enum_type.iter_mut().for_each(clear_enum_options);
    file.extension.iter_mut().for_each(|field| field.options = None);
    for service in &mut file.service {
        service.options = None;
        service.method.iter_mut().for_each(|method| method.options = None);
    }
}

fn clear_message_options(message: &mut DescriptorProto) {
    // A map's entry is marked by an option, which the parser has set by itself.
    if let Some(options) = &mut message.options {
        options.uninterpreted_option.clear();
    }
    message.field.iter_mut().for_each(|field| field.options = None);
    message.extension.iter_mut().for_each(|field| field.options = None);
    message.extension_range.iter_mut().for_each(|range| range.options = None);
    message.oneof_decl.iter_mut().for_each(|oneof| oneof.options = None);
    message.nested_type.iter_mut().for_each(clear_message_options);
    message.enum_type.iter_mut().for_each(clear_enum_options);
}

/// Keeps only `allow_alias`, without which an enum with two names for a number would be refused.
fn clear_enum_options(declared: &mut EnumDescriptorProto) {
    if let Some(options) = &mut declared.options {
        let kept = &mut options.uninterpreted_option;
        kept.retain(|option| option.name.iter().all(|part| part.name_part == "allow_alias"));
    }
    declared.value.iter_mut().for_each(|value| value.options = None);
}
