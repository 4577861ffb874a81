//! Builds a commit from changes. Only the ancestor directories of changed paths are rewritten.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{session::Session, wire::ObjectFilter};
use crate::{
    clients::git::{
        CommitBase, NewCommit,
        object::{Commit, Kind, Mode, Node, Object, Oid, Tree},
    },
    model::{OperationError, RepoPath},
};

struct Change<'a> {
    path: &'a RepoPath,
    /// The path relative to the directory being rewritten.
    remaining_path: &'a str,
    contents: Option<&'a Bytes>,
    executable: bool,
}

impl Session<'_> {
    /// Returns the commit ID and the objects to push, or `None` if the tree is unchanged.
    pub async fn build_commit(
        &mut self,
        new_commit: &NewCommit,
    ) -> Result<Option<(Oid, Vec<Object>)>, OperationError> {
        let parent = new_commit.base.parent().map(Oid::try_from).transpose()?;
        let source = new_commit.tree_source.as_ref().map(Oid::try_from).transpose()?.or(parent);
        self.open_commits(
            &parent.into_iter().chain(source).collect::<Vec<_>>(),
            ObjectFilter::RootTreeOnly,
        )
        .await?;
        let mut root = source.map(|source| self.get_root_node(source)).transpose()?;
        if let Some(root) = root {
            self.resolve_paths(root, new_commit.changes.keys().collect()).await?;
        }
        let mut objects = Vec::new();
        let changes = new_commit.changes.iter().map(|(path, contents)| Change {
            path,
            remaining_path: path.as_str(),
            contents: contents.as_ref(),
            executable: new_commit.executables.contains(path),
        });
        if !new_commit.changes.is_empty() {
            root = self.rewrite_tree(root, changes.collect(), &mut objects)?;
        }
        let tree =
            root.map_or_else(|| add_object(&mut objects, Tree::default().encode()), |root| root.id);
        if let (CommitBase::Head(_), Some(head)) = (&new_commit.base, parent)
            && self.get_root_node(head)?.id == tree
        {
            return Ok(None);
        }
        let id = add_object(&mut objects, Commit::new(tree, parent, &new_commit.message).encode());
        // A server with strict pack checks rejects duplicate objects.
        objects.sort_by_key(|object| object.id);
        objects.dedup_by_key(|object| object.id);
        Ok(Some((id, objects)))
    }

    /// Returns `None` if the directory becomes empty, as Git stores no empty directories.
    fn rewrite_tree(
        &mut self,
        directory: Option<Node>,
        changes: Vec<Change>,
        objects: &mut Vec<Object>,
    ) -> Result<Option<Node>, OperationError> {
        let old = directory.map(|directory| self.get_tree(directory.id)).transpose()?;
        let mut tree = old.as_deref().cloned().unwrap_or_default();
        let mut writes = Vec::new();
        let mut nested: BTreeMap<&str, Vec<Change>> = BTreeMap::new();
        // Deletions come first and writes last, so a file can replace a directory and vice versa.
        for change in changes {
            match (change.remaining_path.split_once('/'), change.contents) {
                (Some((name, remaining_path)), _) => {
                    nested.entry(name).or_default().push(Change { remaining_path, ..change });
                }
                (None, Some(contents)) => writes.push((change, contents)),
                (None, None) => drop(tree.0.remove(change.remaining_path.as_bytes())),
            }
        }
        for (name, changes) in nested {
            let node = tree.0.get(name.as_bytes()).copied();
            if node.is_none_or(|node| node.mode == Mode::DIRECTORY) {
                match self.rewrite_tree(node, changes, objects)? {
                    Some(node) => tree.0.insert(name.to_owned().into(), node),
                    None => tree.0.remove(name.as_bytes()),
                };
            } else if let Some(write) = changes.iter().find(|change| change.contents.is_some()) {
                let path = write.path;
                return Err(OperationError::terminal(format!(
                    "cannot write {path}: {name} is not a directory"
                )));
            }
        }
        for (Change { path, remaining_path: name, executable, .. }, contents) in writes {
            let old = tree.0.get(name.as_bytes()).map(|node| node.mode);
            let old = if path.is_root() { Some(Mode::DIRECTORY) } else { old };
            let mode = Mode::resolve_for_write(old, executable, path.as_str())?;
            let id = add_object(objects, Object::new(Kind::Blob, contents.clone()));
            tree.0.insert(name.to_owned().into(), Node { mode, id });
        }
        Ok((!tree.0.is_empty())
            .then(|| Node { mode: Mode::DIRECTORY, id: add_object(objects, tree.encode()) }))
    }
}

fn add_object(objects: &mut Vec<Object>, object: Object) -> Oid {
    objects.push_mut(object).id
}
