//! Accumulates edits to the files of a commit.

use bytes::Bytes;

use super::{
    EditResult, ValueEdit,
    suggestion::find_closest_match,
    yaml::{Document, Edit},
};
use crate::model::{Entry, FileChanges, Files, OperationError, RepoPath};

pub(super) struct FileEditor<'a> {
    pub files: &'a Files,
    result: EditResult,
}

impl<'a> FileEditor<'a> {
    pub fn new(files: &'a Files) -> Self {
        Self { files, result: EditResult::default() }
    }

    pub fn open_document(&self, path: &RepoPath) -> Result<Document, OperationError> {
        if let Some(Some(contents)) = self.result.changes.get(path) {
            return Document::parse(path, contents);
        }
        let contents = get_contents(self.files, path)?
            .ok_or_else(|| build_not_found_error(self.files, path))?;
        Document::parse(path, contents)
    }

    pub fn save_document(
        &mut self,
        path: &RepoPath,
        mut file: Document,
        edits: &[Edit],
    ) -> Result<(), OperationError> {
        file.apply_edits(edits)?;
        self.write_file(path.clone(), file.to_bytes());
        Ok(())
    }

    pub fn write_file(&mut self, path: RepoPath, new_contents: Bytes) {
        match self.files.get(&path) {
            Some(Entry::File { contents, .. }) if *contents == new_contents => {
                self.result.changes.remove(&path)
            }
            _ => self.result.changes.insert(path, Some(new_contents)),
        };
    }

    pub fn delete_file(&mut self, path: RepoPath) {
        self.result.changes.insert(path, None);
    }

    pub fn record_value_edit(&mut self, value: ValueEdit) {
        // If two targets have the same file and key, the later one takes effect.
        self.result.values.retain(|other| other.file != value.file || other.key != value.key);
        self.result.values.push(value);
    }

    pub fn has_changes(&self) -> bool {
        !self.result.changes.is_empty()
    }

    pub fn into_result(self) -> EditResult {
        self.result
    }
}

/// Fails if `path` exists and is not a regular file.
pub(super) fn get_contents<'a>(
    files: &'a Files,
    path: &RepoPath,
) -> Result<Option<&'a Bytes>, OperationError> {
    match files.get(path) {
        None => Ok(None),
        Some(Entry::File { contents, .. }) => Ok(Some(contents)),
        Some(other) => Err(build_entry_type_error(path, other, "file")),
    }
}

/// The entry names of a directory. Fails if `path` exists and is not a directory.
pub(super) fn list_directory<'a>(
    files: &'a Files,
    path: &RepoPath,
) -> Result<Option<&'a [String]>, OperationError> {
    match files.get(path) {
        None => Ok(None),
        Some(Entry::Directory { names }) => Ok(Some(names)),
        Some(other) => Err(build_entry_type_error(path, other, "directory")),
    }
}

fn build_entry_type_error(path: &RepoPath, entry: &Entry, expected_type: &str) -> OperationError {
    OperationError::terminal(match entry {
        Entry::Symlink { target } => {
            format!(
                "{path} is a symlink to {target}; name the {expected_type} that it points to instead"
            )
        }
        Entry::Submodule => format!("{path} is a submodule; name its own repository instead"),
        Entry::Directory { .. } => format!("{path} is a directory; name a file in it"),
        Entry::File { .. } => format!("{path} is a file; name a directory"),
    })
}

pub(super) fn build_not_found_error(files: &Files, path: &RepoPath) -> OperationError {
    let (directory, name) = split_path(path);
    let remedy = match list_directory(files, &directory) {
        Err(error) => return error,
        Ok(None) => format!("there is no directory {directory}, so check the path and the branch"),
        Ok(Some(names)) => match find_closest_match(name, names.iter().map(String::as_str)) {
            Some(suggestion) => format!("did you mean {suggestion}?"),
            None => "add it, or correct the path".to_owned(),
        },
    };
    OperationError::terminal(format!("{path} does not exist; {remedy}"))
}

/// Returns the parent directory and the file name.
pub(super) fn split_path(path: &RepoPath) -> (RepoPath, &str) {
    let name = path.as_str().rsplit('/').next().unwrap_or_default();
    (path.join("..").unwrap_or_else(|_| RepoPath::root()), name)
}

pub(super) fn join_path(directory: &RepoPath, name: &str) -> Result<RepoPath, OperationError> {
    directory.join(name).map_err(|invalid| OperationError::terminal(invalid.0))
}

/// Updates `files` to match what a read would return after `changes` are committed.
pub fn overlay_changes(files: &mut Files, changes: &FileChanges) {
    for (path, change) in changes {
        let old = files.remove(path);
        if let Some(contents) = change.clone() {
            let executable = matches!(old, Some(Entry::File { executable: true, .. }));
            files.insert(path.clone(), Entry::File { contents, executable });
        }
        let (directory, name) = split_path(path);
        if let Some(Entry::Directory { names }) = files.get_mut(&directory) {
            match (names.iter().position(|other| other == name), change) {
                (Some(index), None) => drop(names.remove(index)),
                (None, Some(_)) => names.push(name.to_owned()),
                _ => {}
            }
        }
    }
}
