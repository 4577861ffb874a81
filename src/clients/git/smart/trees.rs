//! Reads and compares trees one level at a time, so that the cost depends on the depth of the paths
//! and not on the size of the repository.

use std::collections::BTreeSet;

use super::session::Session;
use crate::{
    clients::git::object::{Kind, Mode, Node, Oid},
    model::{Entry, Files, OperationError, RepoPath},
};

/// Trees can share subtrees, so a few small objects can expand to billions of paths.
const MAX_PATHS: usize = 250_000;
const MAX_PATH_BYTES: usize = 32 << 20;

impl Session<'_> {
    pub fn get_root_node(&self, commit: Oid) -> Result<Node, OperationError> {
        Ok(Node { mode: Mode::DIRECTORY, id: self.get_commit(commit)?.tree })
    }

    /// Resolves the `paths` that exist, loading the ancestor directories of all `paths`.
    pub async fn resolve_paths<'p>(
        &mut self,
        root: Node,
        paths: Vec<&'p RepoPath>,
    ) -> Result<Vec<(&'p RepoPath, Node)>, OperationError> {
        let (root_paths, nested_paths): (Vec<_>, Vec<_>) =
            paths.into_iter().partition(|path| path.is_root());
        let mut resolved: Vec<_> = root_paths.into_iter().map(|path| (path, root)).collect();
        let mut traversals: Vec<_> =
            nested_paths.into_iter().map(|path| (path, path.as_str(), root)).collect();
        while !traversals.is_empty() {
            self.load_nodes(traversals.iter().map(|traversal| traversal.2).collect()).await?;
            for (path, remaining_path, directory) in std::mem::take(&mut traversals) {
                let (name, remaining_path) =
                    remaining_path.split_once('/').unwrap_or((remaining_path, ""));
                match self.get_tree(directory.id)?.0.get(name.as_bytes()) {
                    Some(&node) if remaining_path.is_empty() => resolved.push((path, node)),
                    Some(&node) if node.mode == Mode::DIRECTORY => {
                        traversals.push((path, remaining_path, node))
                    }
                    _ => {}
                }
            }
        }
        Ok(resolved)
    }

    pub async fn read_files(
        &mut self,
        commit: Oid,
        paths: &[RepoPath],
    ) -> Result<Files, OperationError> {
        let resolved =
            self.resolve_paths(self.get_root_node(commit)?, paths.iter().collect()).await?;
        self.load_entries(resolved.into_iter().map(|(path, node)| (path.clone(), node)).collect())
            .await
    }

    pub async fn read_all_files(&mut self, commit: Oid) -> Result<Files, OperationError> {
        let leaves = self.diff_trees(None, self.get_root_node(commit)?).await?;
        // Paths that are not a valid `RepoPath`, such as `..` or control characters, are skipped.
        let valid_leaves = leaves.into_iter().filter_map(|(path, node)| {
            let parsed: RepoPath = str::from_utf8(&path).ok()?.parse().ok()?;
            (parsed.as_str().as_bytes() == path && !parsed.is_root()).then_some((parsed, node?))
        });
        self.load_entries(valid_leaves.collect()).await
    }

    pub async fn list_changed_paths(
        &mut self,
        from: Oid,
        to: Oid,
    ) -> Result<Vec<String>, OperationError> {
        let leaves =
            self.diff_trees(Some(self.get_root_node(from)?), self.get_root_node(to)?).await?;
        let paths = leaves.iter().map(|(path, _)| String::from_utf8_lossy(path).into_owned());
        Ok(paths.collect::<BTreeSet<_>>().into_iter().collect())
    }

    async fn load_entries(
        &mut self,
        nodes: Vec<(RepoPath, Node)>,
    ) -> Result<Files, OperationError> {
        self.load_nodes(nodes.iter().map(|(_, node)| *node).collect()).await?;
        let mut files = Files::new();
        for (path, node) in nodes {
            let entry = match node.mode.to_object_kind() {
                Kind::Tree => {
                    let tree = self.get_tree(node.id)?;
                    let names = tree.0.keys().map(|name| String::from_utf8_lossy(name).into());
                    Entry::Directory { names: names.collect() }
                }
                Kind::Commit => Entry::Submodule,
                _ => node.mode.to_entry(self.get_blob(node.id)?),
            };
            files.insert(path, entry);
        }
        Ok(files)
    }

    /// Returns each file, symlink and submodule that differs, with its node in `new`.
    async fn diff_trees(
        &mut self,
        old: Option<Node>,
        new: Node,
    ) -> Result<Vec<(Vec<u8>, Option<Node>)>, OperationError> {
        let mut leaves = Vec::new();
        let mut path_count = 0;
        let mut path_bytes = 0;
        let mut directories = vec![(Vec::new(), [old, Some(new)])];
        while !directories.is_empty() {
            self.load_nodes(
                directories.iter().flat_map(|(_, node_pair)| *node_pair).flatten().collect(),
            )
            .await?;
            for (prefix, [old, new]) in std::mem::take(&mut directories) {
                let old = old.map(|node| self.get_tree(node.id)).transpose()?.unwrap_or_default();
                let new = new.map(|node| self.get_tree(node.id)).transpose()?.unwrap_or_default();
                let added = new.0.keys().filter(|name| !old.0.contains_key(*name));
                for name in old.0.keys().chain(added) {
                    let node_pair = [old.0.get(name).copied(), new.0.get(name).copied()];
                    if node_pair[0] == node_pair[1] {
                        continue;
                    }
                    let path = [&prefix[..], name].concat();
                    path_count += 1;
                    path_bytes += path.len();
                    if path_count > MAX_PATHS || path_bytes > MAX_PATH_BYTES {
                        return Err(OperationError::terminal(format!(
                            "the paths to read exceed the limit of {MAX_PATHS}, or {} MiB of names",
                            MAX_PATH_BYTES >> 20
                        )));
                    }
                    let directory_nodes =
                        node_pair.map(|node| node.filter(|n| n.mode == Mode::DIRECTORY));
                    let leaf_nodes =
                        node_pair.map(|node| node.filter(|n| n.mode != Mode::DIRECTORY));
                    if directory_nodes != [None, None] {
                        directories.push(([&path[..], b"/"].concat(), directory_nodes));
                    }
                    if leaf_nodes != [None, None] {
                        leaves.push((path, leaf_nodes[1]));
                    }
                }
            }
        }
        Ok(leaves)
    }
}
