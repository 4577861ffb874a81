//! A commit's files as a program would see them on disk, with symlinks followed.

use std::{collections::BTreeSet, fs, fs::File, io, io::Write, os::unix::fs::symlink, path::Path};

use bytes::Bytes;

use crate::model::{Entry, Files, OperationError, RepoPath};

pub(super) const MAX_TREE_BYTES: usize = 128 << 20;
/// Per path resolution, as on Linux.
const MAX_SYMLINKS: usize = 40;

pub(super) struct Tree<'a>(&'a Files);

/// The target of a path. The contained path has no symlink.
pub(super) enum ResolvedPath<'a> {
    File(RepoPath, &'a Bytes),
    Directory(RepoPath),
}

impl ResolvedPath<'_> {
    fn path(&self) -> &RepoPath {
        let (Self::File(path, _) | Self::Directory(path)) = self;
        path
    }
}

impl<'a> Tree<'a> {
    pub fn new(files: &'a Files) -> Result<Self, OperationError> {
        let get_size = |entry: &Entry| {
            if let Entry::File { contents, .. } = entry { contents.len() } else { 0 }
        };
        if files.values().map(get_size).sum::<usize>() > MAX_TREE_BYTES {
            return Err(OperationError::terminal(format!(
                "the tree to render is larger than {} MiB; keep large files in another repository",
                MAX_TREE_BYTES >> 20
            )));
        }
        Ok(Self(files))
    }

    /// Returns `None` if `path` does not exist. Fails if it leaves the tree or enters a submodule.
    pub fn resolve_path(
        &self,
        path: &RepoPath,
    ) -> Result<Option<ResolvedPath<'a>>, OperationError> {
        let build_error = |reason: &str| OperationError::terminal(format!("{path} {reason}"));
        let build_traversal_error = || {
            build_error("resolves outside the repository through a symlink; commit the file itself")
        };
        let mut pending_segments: Vec<&str> = path.as_str().rsplit('/').collect();
        let mut current_path = RepoPath::root();
        let mut symlink_count = 0;
        while let Some(segment) = pending_segments.pop() {
            let next_path = current_path.join(segment).map_err(|_| build_traversal_error())?;
            match self.0.get(&next_path) {
                Some(Entry::Symlink { target }) if target.starts_with('/') => {
                    return Err(build_traversal_error());
                }
                Some(Entry::Symlink { .. }) if symlink_count == MAX_SYMLINKS => {
                    return Err(build_error("contains a symlink loop"));
                }
                Some(Entry::Symlink { target }) => {
                    symlink_count += 1;
                    pending_segments.extend(target.rsplit('/'));
                }
                Some(Entry::Submodule) => {
                    return Err(build_error(
                        "needs a submodule, and those are not fetched; commit its files",
                    ));
                }
                _ => current_path = next_path,
            }
        }
        Ok(match self.0.get(&current_path) {
            Some(Entry::File { contents, .. }) => Some(ResolvedPath::File(current_path, contents)),
            _ => self
                .iter_descendants(&current_path)
                .next()
                .map(|_| ResolvedPath::Directory(current_path.clone())),
        })
    }

    pub fn resolve_existing_path(
        &self,
        path: &RepoPath,
    ) -> Result<ResolvedPath<'a>, OperationError> {
        let build_not_found_error = || {
            OperationError::terminal(format!("{path} does not exist; add it, or correct the path"))
        };
        self.resolve_path(path)?.ok_or_else(build_not_found_error)
    }

    pub fn get_file_contents(&self, path: &RepoPath) -> Result<&'a Bytes, OperationError> {
        match self.resolve_existing_path(path)? {
            ResolvedPath::File(_, contents) => Ok(contents),
            ResolvedPath::Directory(_) => {
                Err(OperationError::terminal(format!("{path} is a directory; specify a file")))
            }
        }
    }

    pub fn resolve_directory(&self, path: &RepoPath) -> Result<RepoPath, OperationError> {
        match self.resolve_existing_path(path)? {
            ResolvedPath::Directory(real_path) => Ok(real_path),
            ResolvedPath::File(..) => {
                Err(OperationError::terminal(format!("{path} is a file; specify a directory")))
            }
        }
    }

    /// Returns every file reachable from `directory`, with its unresolved path. Fails on a symlink
    /// or a submodule that the traversal would silently skip.
    pub fn walk_directory(
        &self,
        directory: RepoPath,
    ) -> Result<Vec<(&'a RepoPath, &'a Bytes)>, OperationError> {
        let mut files = Vec::new();
        let mut visited = BTreeSet::new();
        let mut pending = vec![directory];
        while let Some(directory) = pending.pop() {
            if !visited.insert(directory.clone()) {
                continue;
            }
            for path in self.iter_descendants(&directory) {
                match self.resolve_existing_path(path)? {
                    ResolvedPath::File(_, contents) => files.push((path, contents)),
                    ResolvedPath::Directory(real_path) => pending.push(real_path),
                }
            }
        }
        Ok(files)
    }

    fn iter_descendants(&self, directory: &RepoPath) -> impl Iterator<Item = &'a RepoPath> {
        let prefix = if directory.is_root() { String::new() } else { format!("{directory}/") };
        let paths = if directory.is_root() {
            self.0.range::<RepoPath, _>(..)
        } else {
            self.0.range(directory..)
        };
        // Names like `a-b` sort between `a` and `a/b`.
        let stem = prefix.trim_end_matches('/').to_owned();
        let candidates =
            paths.map(|(path, _)| path).take_while(move |path| path.as_str().starts_with(&stem));
        candidates.filter(move |path| path.as_str().starts_with(&prefix))
    }

    /// No file is made executable, and a symlink is created only if it resolves inside the tree.
    pub fn write_to(&self, root: &Path) -> io::Result<()> {
        let mut symlinks = Vec::new();
        for (path, entry) in self.0 {
            let output_path = root.join(path.as_str());
            fs::create_dir_all(output_path.parent().unwrap_or(root))?;
            match entry {
                Entry::File { contents, .. } => {
                    File::create_new(output_path)?.write_all(contents)?
                }
                Entry::Symlink { .. } => symlinks.push((output_path, self.resolve_path(path))),
                Entry::Directory { .. } | Entry::Submodule => {}
            }
        }
        // Created last, so that no file is written through a symlink.
        for (output_path, resolved) in symlinks {
            if let Ok(Some(resolved)) = resolved {
                symlink(root.join(resolved.path().as_str()), output_path)?;
            }
        }
        Ok(())
    }
}
