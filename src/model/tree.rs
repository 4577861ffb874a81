//! Git tree entries and file changes.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::RepoPath;

/// The object at a path in a commit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    File {
        contents: Bytes,
        executable: bool,
    },
    Symlink {
        target: String,
    },
    /// `names` lists the directory's children.
    Directory {
        names: Vec<String>,
    },
    Submodule,
}

/// Entries by path. A requested path that is absent from the map does not exist.
pub type Files = BTreeMap<RepoPath, Entry>;

/// New contents by path. An existing file keeps its mode, and `None` deletes the file.
pub type FileChanges = BTreeMap<RepoPath, Option<Bytes>>;
