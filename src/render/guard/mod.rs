//! Rejects, before a tool runs, any input that would make it access data outside the tree.

mod chart;
mod kustomization;
#[cfg(test)]
mod tests;

use super::tree::{ResolvedPath, Tree};
use crate::{
    edit::bookkeeper::Tool,
    model::{OperationError, RepoPath},
};

pub(super) fn check_tool_inputs(tree: &Tree, tool: &Tool) -> Result<(), OperationError> {
    match tool {
        Tool::Kustomize { path, enable_helm } => {
            kustomization::check_kustomization(tree, path, *enable_helm)
        }
        Tool::Helm { release, chart, values } => {
            chart::check_release_name(release)?;
            values.iter().try_for_each(|path| chart::check_values(tree, path))?;
            chart::check_chart(tree, chart)
        }
        Tool::Ytt { paths } => paths.iter().try_for_each(|path| check_ytt_path(tree, path)),
    }
}

/// ytt's templates can read only the files that it is given.
fn check_ytt_path(tree: &Tree, path: &RepoPath) -> Result<(), OperationError> {
    if path.as_str().contains('=') {
        return Err(OperationError::terminal(format!(
            "ytt would read {path} as `name=path`; rename it"
        )));
    }
    match tree.resolve_existing_path(path)? {
        ResolvedPath::File(..) => Ok(()),
        ResolvedPath::Directory(directory) => tree.walk_directory(directory).map(drop),
    }
}
