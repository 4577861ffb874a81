//! Computes the exact diff of a pending commit, for `diff` and for pull requests.

use std::{collections::BTreeSet, time::Duration};

use similar::TextDiff;

use super::branch::{EditBase, read_source};
use crate::{
    clients::git::{CommitBase, Repository, Revision},
    edit,
    model::{Entry, FileChanges, FileDiff, Files, OperationError, RepoPath},
};

/// Beyond these limits, a changed file is listed without its patch.
const MAX_DIFF_FILES: usize = 500;
const MAX_DIFF_BYTES: usize = 256 << 10;

/// Empty if the commit would change nothing.
pub(super) async fn diff_files(
    repo: &dyn Repository,
    base: &EditBase,
    changes: &FileChanges,
) -> Result<Vec<FileDiff>, OperationError> {
    let mut paths: BTreeSet<RepoPath> = changes.keys().cloned().collect();
    let mut omitted_paths = Vec::new();
    let (before, mut after) = match (&base.tree_source, &base.commit_base) {
        (Some(source), CommitBase::Head(head)) => {
            for path in repo.list_changed_paths(head, source).await? {
                match path.parse::<RepoPath>() {
                    Ok(path) if paths.len() < MAX_DIFF_FILES || paths.contains(&path) => {
                        paths.insert(path);
                    }
                    _ => omitted_paths.push(path),
                }
            }
            let paths: Vec<_> = paths.iter().cloned().collect();
            let head = Revision::Commit(head.clone());
            let source = Revision::Commit(source.clone());
            let (before, after) = tokio::try_join!(
                read_source(repo, &head, &paths),
                read_source(repo, &source, &paths)
            )?;
            (before.files, after.files)
        }
        (Some(source), CommitBase::NewBranch { .. }) => {
            let source_files = repo.read_tree(source).await?;
            paths.extend(source_files.keys().cloned());
            (Files::new(), source_files)
        }
        (None, _) => (base.files.clone(), base.files.clone()),
    };
    edit::overlay_changes(&mut after, changes);

    let get_leaf = |files: &'_ Files, path| {
        files.get(path).filter(|e| !matches!(e, Entry::Directory { .. })).cloned()
    };
    let mut diffs = Vec::new();
    let mut diff_bytes = 0;
    for path in &paths {
        let before = get_leaf(&before, path);
        let after = get_leaf(&after, path);
        // A submodule is listed only if its commit differs, which `Entry` does not record.
        if before == after && before != Some(Entry::Submodule) {
            continue;
        }
        let patch = (diff_bytes < MAX_DIFF_BYTES)
            .then(|| format_patch(path, before.as_ref(), after.as_ref()));
        match patch.filter(|patch| patch.len() <= MAX_DIFF_BYTES) {
            Some(patch) => {
                diff_bytes += patch.len();
                diffs.push(FileDiff { path: path.to_string(), patch });
            }
            None => omitted_paths.push(path.to_string()),
        }
    }
    let to_placeholder =
        |path| FileDiff { patch: format!("{path} changes; there is too much to show\n"), path };
    Ok(diffs.into_iter().chain(omitted_paths.into_iter().map(to_placeholder)).collect())
}

fn format_patch(path: &RepoPath, before: Option<&Entry>, after: Option<&Entry>) -> String {
    fn get_text(entry: Option<&Entry>) -> Option<&str> {
        match entry {
            None => Some(""),
            Some(Entry::File { contents, .. }) => str::from_utf8(contents).ok(),
            Some(Entry::Symlink { target }) => Some(target),
            Some(Entry::Directory { .. } | Entry::Submodule) => None,
        }
    }
    let format_header = |side: &str, entry: Option<&Entry>| {
        entry.map_or("/dev/null".into(), |_| format!("{side}/{path}"))
    };
    match get_text(before).zip(get_text(after)) {
        None => format!("{path} changes; it is not text\n"),
        Some((old, new)) if old == new => format!("{path} changes, but none of its lines do\n"),
        Some((old, new)) => TextDiff::configure()
            .timeout(Duration::from_secs(1))
            .diff_lines(old, new)
            .unified_diff()
            .header(&format_header("a", before), &format_header("b", after))
            .to_string(),
    }
}
