//! A hosted repository, with helpers that read and modify it directly.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, Mutex},
};

use tempfile::TempDir;

use super::{
    plumbing::{BareRepo, Change},
    pulls::PullRequest,
};

/// Rejects a push to any ref listed in the file `protected`.
const PRE_RECEIVE_HOOK: &str = r#"#!/bin/sh
while read old new ref; do
  if grep -qxF "$ref" protected; then
    echo "error: $ref is a protected branch; open a pull request" >&2
    exit 1
  fi
done
"#;

/// A shared handle. A `revision` is a branch, tag or commit ID. Methods panic if Git fails.
#[derive(Clone)]
pub struct Repo {
    name: String,
    origin: String,
    pub(crate) bare: Arc<BareRepo>,
    pub(crate) pulls: Arc<Mutex<Vec<PullRequest>>>,
    /// The pull request number and body of each comment.
    pub(crate) comments: Arc<Mutex<Vec<(u64, String)>>>,
    _directory: Arc<TempDir>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Commit {
    pub id: String,
    pub parents: Vec<String>,
    /// `Name <email>`.
    pub author: String,
    /// Without the final newline.
    pub message: String,
}

impl Repo {
    pub(super) fn create(directory: Arc<TempDir>, origin: String, name: &str) -> Self {
        let bare = Arc::new(BareRepo::create(&directory.path().join(format!("{name}.git"))));
        Self {
            name: name.to_owned(),
            origin,
            bare,
            pulls: Arc::default(),
            comments: Arc::default(),
            _directory: directory,
        }
    }

    /// Creates an empty, unserved repository that represents a user's clone from `origin`.
    pub fn create_local(origin: &str, name: &str) -> Self {
        Self::create(Arc::new(tempfile::tempdir().unwrap()), origin.to_owned(), name)
    }

    /// Such as `acme/config`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The clone URL.
    pub fn url(&self) -> String {
        format!("{}.git", self.web_url())
    }

    pub fn web_url(&self) -> String {
        format!("{}/{}", self.origin, self.name)
    }

    /// The bare repository.
    pub fn path(&self) -> &Path {
        &self.bare.path
    }

    /// Runs `git` with `arguments` in the bare repository, and returns its stdout.
    pub fn run_git(&self, arguments: &[&str]) -> String {
        self.bare
            .run_git(arguments, b"")
            .unwrap_or_else(|error| panic!("git {arguments:?}: {error}"))
    }

    /// Commits text files and returns the commit. A new branch starts from the default branch.
    pub fn commit(&self, branch: &str, message: &str, files: &[(&str, &str)]) -> String {
        let changes: Vec<_> =
            files.iter().map(|&(path, text)| (path, Change::File(text.into()))).collect();
        self.commit_changes(branch, message, &changes)
    }

    pub fn commit_changes(
        &self,
        branch: &str,
        message: &str,
        changes: &[(&str, Change)],
    ) -> String {
        self.append_commits(branch, &[(message, changes)])
    }

    /// Adds `count` distinct files in one commit, ten per directory, as `bulk/A/B/N.yaml`.
    pub fn commit_many_files(&self, branch: &str, count: usize) -> String {
        let paths: Vec<_> =
            (0..count).map(|n| format!("bulk/{}/{}/{n}.yaml", n / 1000, n / 10)).collect();
        let file = |path| format!("apiVersion: v1\nkind: ConfigMap\ndata:\n  path: {path}\n");
        let changes: Vec<_> =
            paths.iter().map(|path| (&**path, Change::File(file(path).into()))).collect();
        self.commit_changes(branch, &format!("Add {count} files"), &changes)
    }

    /// Creates `count` empty commits, with the messages `Commit 1`, `Commit 2` and so on.
    pub fn create_empty_commits(&self, branch: &str, count: usize) -> String {
        let messages: Vec<_> = (1..=count).map(|n| format!("Commit {n}")).collect();
        self.append_commits(
            branch,
            &messages.iter().map(|message| (&**message, &[][..])).collect::<Vec<_>>(),
        )
    }

    fn append_commits(&self, branch: &str, commits: &[(&str, &[(&str, Change)])]) -> String {
        self.advance_branch(branch, |head| {
            let start =
                head.map(str::to_owned).or_else(|| self.bare.get_head(&self.get_default_branch()));
            self.bare.write_commits(start.as_deref(), commits)
        })
    }

    /// Sets `branch` to the commit that `build` creates from its head. Retries on conflict.
    pub(crate) fn advance_branch(
        &self,
        branch: &str,
        build: impl Fn(Option<&str>) -> String,
    ) -> String {
        loop {
            let head = self.bare.get_head(branch);
            let id = build(head.as_deref());
            match self.bare.move_branch(branch, head.as_deref(), &id) {
                Ok(()) => return id,
                Err(error)
                    if error.contains("File exists") || self.bare.get_head(branch) != head => {}
                Err(error) => panic!("{error}"),
            }
        }
    }

    pub fn create_tag(&self, name: &str, revision: &str) {
        self.run_git(&["tag", "--force", name, revision]);
    }

    pub fn create_annotated_tag(&self, name: &str, revision: &str) {
        self.run_git(&["tag", "--force", "--annotate", "--message", name, name, revision]);
    }

    /// Creates or force-updates `branch` at `revision`.
    pub fn set_branch(&self, branch: &str, revision: &str) {
        self.run_git(&["update-ref", &format!("refs/heads/{branch}"), revision]);
    }

    pub fn delete_branch(&self, branch: &str) {
        self.run_git(&["update-ref", "-d", &format!("refs/heads/{branch}")]);
    }

    pub fn get_default_branch(&self) -> String {
        self.bare.get_default_branch()
    }

    pub fn set_default_branch(&self, branch: &str) {
        self.run_git(&["symbolic-ref", "HEAD", &format!("refs/heads/{branch}")]);
    }

    /// Rejects pushes and API writes to `branch`. `Repo` methods and merges still update it.
    pub fn protect_branch(&self, branch: &str) {
        let hook = self.path().join("hooks/pre-receive");
        fs::write(
            self.path().join("protected"),
            self.read_protected_refs() + &format!("refs/heads/{branch}\n"),
        )
        .unwrap();
        fs::write(&hook, PRE_RECEIVE_HOOK).unwrap();
        fs::set_permissions(hook, fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn unprotect_branch(&self, branch: &str) {
        let remaining_refs =
            self.read_protected_refs().replace(&format!("refs/heads/{branch}\n"), "");
        fs::write(self.path().join("protected"), remaining_refs).unwrap();
    }

    pub fn is_protected(&self, branch: &str) -> bool {
        self.read_protected_refs().contains(&format!("refs/heads/{branch}\n"))
    }

    fn read_protected_refs(&self) -> String {
        fs::read_to_string(self.path().join("protected")).unwrap_or_default()
    }

    pub fn has_branch(&self, branch: &str) -> bool {
        self.bare.get_head(branch).is_some()
    }

    pub fn list_branches(&self) -> Vec<String> {
        let names = self.run_git(&["for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads"]);
        names.lines().map(str::to_owned).collect()
    }

    pub fn get_head(&self, branch: &str) -> String {
        self.bare.get_head(branch).unwrap_or_else(|| panic!("branch {branch} not found"))
    }

    /// Returns the object ID of a `git rev-parse` expression, such as `main~2` or `main:env`.
    pub fn resolve_revision(&self, name: &str) -> String {
        self.bare.read_object(name).unwrap_or_else(|| panic!("object {name} not found")).id
    }

    /// Reads a text file. Panics if `path` does not exist at `revision`.
    pub fn read_file(&self, revision: &str, path: &str) -> String {
        let contents = self.read_bytes(revision, path);
        String::from_utf8(contents.unwrap_or_else(|| panic!("{revision} has no file {path}")))
            .unwrap()
    }

    pub fn read_bytes(&self, revision: &str, path: &str) -> Option<Vec<u8>> {
        let object = self.bare.read_object(&self.bare.find_entry(revision, path)?.id)?;
        (object.kind == "blob").then_some(object.data)
    }

    /// Such as `0o100755`.
    pub fn get_mode(&self, revision: &str, path: &str) -> Option<u32> {
        Some(self.bare.find_entry(revision, path)?.mode)
    }

    /// The path of every file, symlink and submodule.
    pub fn list_files(&self, revision: &str) -> Vec<String> {
        let paths = self.run_git(&["ls-tree", "-r", "-z", "--name-only", revision]);
        paths.split_terminator('\0').map(str::to_owned).collect()
    }

    /// The commits of a revision or of a range such as `base..main`, newest first.
    pub fn list_commits(&self, range: &str) -> Vec<Commit> {
        let log = self.run_git(&[
            "log",
            "-z",
            "--date-order",
            "--format=%H%n%P%n%an <%ae>%n%B",
            range,
            "--",
        ]);
        let parse_commit = |record: &str| {
            let [id, parents, author, message] = record.splitn(4, '\n').collect::<Vec<_>>()[..]
            else {
                panic!("invalid git log record {record:?}")
            };
            let parents = parents.split_whitespace().map(str::to_owned).collect();
            Commit {
                id: id.into(),
                parents,
                author: author.into(),
                message: message.trim_end().into(),
            }
        };
        log.split_terminator('\0').map(parse_commit).collect()
    }

    /// The diff of `revision` against its first parent.
    pub fn get_diff(&self, revision: &str) -> String {
        self.run_git(&["show", "--format=", "--first-parent", revision, "--"])
    }

    /// A commit counts as its own ancestor.
    pub fn is_ancestor(&self, ancestor: &str, descendant: &str) -> bool {
        self.bare.run_git(&["merge-base", "--is-ancestor", ancestor, descendant], b"").is_ok()
    }

    /// All refs as a `git fast-export` stream. Every file must be UTF-8.
    pub fn export_history(&self) -> String {
        self.run_git(&["fast-export", "--all", "--use-done-feature"]) + "\n"
    }

    /// Recreates the refs and commit IDs of a `stream` from [`Self::export_history`].
    pub fn import_history(&self, stream: &str) {
        self.bare.run_git(&["fast-import", "--quiet"], stream.as_bytes()).unwrap();
    }

    /// Panics if `git fsck` reports an error.
    pub fn run_fsck(&self) {
        self.run_git(&["fsck", "--strict", "--no-dangling"]);
    }
}
