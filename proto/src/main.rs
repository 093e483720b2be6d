//! `edged-proto FILE FOLDER...` is `edgectl`'s to use, and is not a public interface.
//!
//! It finds a .proto and its imports in those folders, and writes their descriptor set, as
//! `protoc --include_imports --include_source_info` would. An error starts `FILE:LINE:COLUMN:`
//! if it has a place.

use protox::file::{File, FileResolver, GoogleFileResolver};
use protox::{Compiler, Error};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, process::ExitCode};

/// The places to search, before Google's own files.
struct Folders(Vec<PathBuf>);

impl FileResolver for Folders {
    fn open_file(&self, name: &str) -> Result<File, Error> {
        // As in protoc, an import cannot lead out of the folders.
        if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return Err(Error::file_not_found(name));
        }
        match self.0.iter().map(|folder| folder.join(name)).find(|path| path.is_file()) {
            Some(path) => {
                // protoc takes a comment in any encoding.
                let bytes = fs::read(path).map_err(Error::new)?;
                let text = String::from_utf8_lossy(&bytes);
                File::from_source(name, text.trim_start_matches('\u{feff}'))
            }
            None => GoogleFileResolver::new().open_file(name),
        }
    }
}

fn compile(file: &Path, folders: Folders) -> Result<(), Error> {
    let mut compiler = Compiler::with_file_resolver(folders);
    compiler.include_imports(true).include_source_info(true).open_file(file)?;
    io::stdout().write_all(&compiler.encode_file_descriptor_set()).map_err(Error::new)
}

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1).map(PathBuf::from);
    let file = arguments.next().unwrap_or_default();
    let Err(error) = compile(&file, Folders(arguments.collect())) else { return ExitCode::SUCCESS };
    eprintln!("{error:?}");
    ExitCode::FAILURE
}
