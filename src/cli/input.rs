//! Reads the manifest files given with `-f`.

use std::{fs, fs::File, io, io::Read, path::Path};

use super::options::FileArgs;
use crate::model::{MAX_INPUT_BYTES, ManifestFile, Problem};

/// Stops at the first unreadable path. Reading ends once the total exceeds `MAX_INPUT_BYTES`.
pub fn read_manifest_files(arguments: &FileArgs) -> Result<Vec<ManifestFile>, Vec<Problem>> {
    let mut reader = ManifestReader {
        files: Vec::new(),
        remaining_bytes: MAX_INPUT_BYTES,
        recursive: arguments.recursive,
    };
    for path in &arguments.paths {
        let previous_file_count = reader.files.len();
        match path.to_str() {
            Some("-") => reader.add_source("<stdin>".to_owned(), io::stdin()),
            _ if path.is_dir() => reader.add_directory(path),
            _ => reader.add_file(path),
        }
        .map_err(|problem| vec![problem])?;
        if reader.files.len() == previous_file_count {
            let hint = if arguments.recursive { "" } else { "; use -R to read subdirectories" };
            return Err(vec![build_path_problem(
                path,
                format!("has no .yaml, .yml or .json file{hint}"),
            )]);
        }
    }
    Ok(reader.files)
}

fn build_path_problem(path: &Path, message: impl std::fmt::Display) -> Problem {
    Problem::from_file_error(&path.display().to_string(), message)
}

struct ManifestReader {
    files: Vec<ManifestFile>,
    remaining_bytes: usize,
    recursive: bool,
}

impl ManifestReader {
    fn add_directory(&mut self, directory: &Path) -> Result<(), Problem> {
        let entries = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut entries = entries.map_err(|error| build_path_problem(directory, error))?;
        entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
            // `file_type` does not follow symlinks, so a cycle cannot cause infinite recursion.
            if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                if self.recursive {
                    self.add_directory(&path)?;
                }
            } else if matches!(extension.to_str(), Some("yaml" | "yml" | "json")) {
                self.add_file(&path)?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path) -> Result<(), Problem> {
        let file = File::open(path).map_err(|error| build_path_problem(path, error))?;
        self.add_source(path.display().to_string(), file)
    }

    fn add_source(&mut self, name: String, source: impl Read) -> Result<(), Problem> {
        let mut bytes = Vec::new();
        let read_result = source.take(self.remaining_bytes as u64 + 1).read_to_end(&mut bytes);
        read_result.map_err(|error| Problem::from_file_error(&name, error))?;
        self.remaining_bytes = self
            .remaining_bytes
            .checked_sub(bytes.len())
            .ok_or_else(|| Problem::input_too_large(&name))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| Problem::from_file_error(&name, "is not UTF-8 text; save it as UTF-8"))?;
        self.files.push(ManifestFile { name, text });
        Ok(())
    }
}
