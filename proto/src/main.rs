//! `edged-proto FILE FOLDER...`, the compiler of .proto files that `edgectl` runs. It is not a
//! public interface.
//!
//! It finds FILE and its imports in the folders, and writes their descriptor set to standard
//! output, as `protoc --include_imports --include_source_info` would. An error starts with
//! `FILE:LINE:COLUMN:` if it has a place.

mod dialect;
mod edition;
mod tokens;

use protox::file::{File, FileResolver, GoogleFileResolver};
use protox::prost::encoding;
use protox::{Compiler, Error};
use std::cell::RefCell;
use std::collections::HashSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{env, fs, process::ExitCode};

/// The field numbers of `FileDescriptorSet.file` and `FileDescriptorProto.syntax`.
const FILE_FIELD: u32 = 1;
const SYNTAX_FIELD: u32 = 12;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Finds and parses the files that protox asks for.
struct Folders {
    /// The places to search, before Google's own files.
    paths: Vec<PathBuf>,
    /// The names of the proto3 files that are linked as proto2.
    relabelled: Rc<RefCell<HashSet<String>>>,
}

impl FileResolver for Folders {
    fn open_file(&self, name: &str) -> Result<File, Error> {
        // As in protoc, an import cannot lead out of the folders.
        if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return Err(Error::file_not_found(name));
        }
        match self.paths.iter().map(|folder| folder.join(name)).find(|path| path.is_file()) {
            Some(path) => {
                // protoc takes a comment in any encoding.
                let bytes = fs::read(path).map_err(Error::new)?;
                let text = String::from_utf8_lossy(&bytes);
                let dialect::Parsed { file, is_relabelled } =
                    dialect::parse(name, text.trim_start_matches(BYTE_ORDER_MARK))?;
                if is_relabelled {
                    self.relabelled.borrow_mut().insert(name.into());
                }
                Ok(file)
            }
            None if edition::FEATURE_FILES.contains(&name) => File::from_source(name, ""),
            None => GoogleFileResolver::new().open_file(name),
        }
    }
}

/// Compiles `file`, and writes the descriptor set to standard output.
fn compile(file: &Path, paths: Vec<PathBuf>) -> Result<(), Error> {
    let relabelled = Rc::default();
    let folders = Folders { paths, relabelled: Rc::clone(&relabelled) };
    let mut compiler = Compiler::with_file_resolver(folders);
    compiler.open_file(file)?;
    let mut set = Vec::new();
    for file in compiler.descriptor_pool().files() {
        let mut encoded = file.encode_to_vec();
        if relabelled.borrow().contains(file.name()) {
            // When a field is encoded twice, the last value wins.
            encoding::string::encode(SYNTAX_FIELD, &"proto3".into(), &mut encoded);
        }
        encoding::bytes::encode(FILE_FIELD, &encoded, &mut set);
    }
    io::stdout().write_all(&set).map_err(Error::new)
}

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1).map(PathBuf::from);
    let file = arguments.next().unwrap_or_default();
    match compile(&file, arguments.collect()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // protox's `Debug` form is the one that starts with the place.
            eprintln!("{error:?}");
            ExitCode::FAILURE
        }
    }
}
