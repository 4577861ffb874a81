//! Commits on GitHub: with one `createCommitOnBranch` mutation if possible, else the Git Data API.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    GitHubRepository,
    read::{CommitSnapshot, DetailLevel},
};
use crate::{
    clients::git::{
        CommitBase, NewCommit, PushResult, Repository, Revision,
        json::{build_unexpected_response_error, encode_url_component},
        object::{Mode, sanitize_commit_message},
        smart::format_ref_name,
    },
    model::{CommitId, OperationError, RepoPath},
};

const CREATE_COMMIT: &str = "mutation($input: CreateCommitOnBranchInput!) \
    { createCommitOnBranch(input: $input) { commit { oid } } }";

#[derive(Deserialize)]
struct CreatedObject {
    sha: CommitId,
}

impl GitHubRepository {
    pub(super) async fn try_commit(
        &self,
        new_commit: &NewCommit,
    ) -> Result<PushResult, OperationError> {
        match &new_commit.base {
            // The mutation cannot set modes, create a branch or use another commit's tree.
            CommitBase::Head(head)
                if new_commit.tree_source.is_none() && new_commit.executables.is_empty() =>
            {
                match self.commit_with_graphql(new_commit, head).await {
                    Err(error) if error.message.contains("requested for deletion") => {}
                    result => return result,
                }
            }
            // Git Data does not work in an empty repository.
            CommitBase::NewBranch { parent: None }
                if self
                    .read_commit(&Revision::DefaultBranch, &[], DetailLevel::Modes)
                    .await?
                    .is_none() =>
            {
                return self.git.create_commit(new_commit).await;
            }
            _ => {}
        }
        self.commit_with_git_data(new_commit).await
    }

    async fn commit_with_graphql(
        &self,
        new_commit: &NewCommit,
        head: &CommitId,
    ) -> Result<PushResult, OperationError> {
        // GitHub would create an empty commit.
        if new_commit.changes.is_empty() {
            return Ok(PushResult::Unchanged);
        }
        let mut additions = Vec::new();
        let mut deletions = Vec::new();
        for (path, contents) in &new_commit.changes {
            match contents {
                Some(contents) => {
                    additions
                        .push(json!({"path": path, "contents": BASE64_STANDARD.encode(contents)}));
                }
                None => deletions.push(json!({"path": path})),
            }
        }
        let message = sanitize_commit_message(&new_commit.message);
        let (headline, body) = message.split_once('\n').unwrap_or((&message, ""));
        let input = json!({
            "branch": {
                "repositoryNameWithOwner": format!("{}/{}", self.api.owner, self.api.name),
                "branchName": new_commit.branch,
            },
            "expectedHeadOid": head,
            "message": {"headline": headline, "body": body.trim_start_matches('\n')},
            "fileChanges": {"additions": additions, "deletions": deletions},
        });
        let response =
            self.api.send_graphql_request(CREATE_COMMIT, json!({"input": input})).await?;
        let id = CommitId::deserialize(&response.data["createCommitOnBranch"]["commit"]["oid"]);
        match (id, response.errors.first()) {
            (Ok(id), _) => Ok(PushResult::Committed(id)),
            (Err(error), None) => Err(build_unexpected_response_error("GitHub", error)),
            // Concurrent writes fail with this message and no reliable error type.
            (_, Some(error))
                if error.kind.as_deref() == Some("STALE_DATA")
                    || error.message.contains("but expected") =>
            {
                Ok(PushResult::BranchMoved)
            }
            (_, Some(error)) => Err(error.to_operation_error()),
        }
    }

    async fn commit_with_git_data(
        &self,
        new_commit: &NewCommit,
    ) -> Result<PushResult, OperationError> {
        let branch = Revision::Branch(new_commit.branch.clone());
        let (head, source) = futures::try_join!(
            self.read_commit(&branch, &[], DetailLevel::Modes),
            self.read_source_entries(new_commit)
        )?;
        // The ref update checks only for a fast-forward, which would pass on a rewound branch.
        if head.as_ref().map(|head| &head.commit) != new_commit.base.expected_head() {
            return Ok(PushResult::BranchMoved);
        }
        let entries = self.build_tree_entries(new_commit, source.as_ref()).await?;
        let tree = match source {
            Some(source) if entries.is_empty() => source.tree,
            // The API rejects an empty tree.
            None if entries.is_empty() => return self.git.create_commit(new_commit).await,
            source => {
                let mut body = json!({"tree": entries});
                if let Some(source) = source {
                    body["base_tree"] = source.tree.into();
                }
                self.api.post_json::<CreatedObject>("/git/trees", &body).await?.sha.to_string()
            }
        };
        if head.as_ref().is_some_and(|head| head.tree == tree) {
            return Ok(PushResult::Unchanged);
        }
        // GitHub signs an App's commit only if it specifies no author.
        let parents = Vec::from_iter(new_commit.base.parent());
        let commit = json!({"message": sanitize_commit_message(&new_commit.message), "tree": tree, "parents": parents});
        let CreatedObject { sha } = self.api.post_json("/git/commits", &commit).await?;
        let (method, path, body) = match head {
            None => (
                Method::POST,
                "/git/refs".to_owned(),
                json!({"ref": format_ref_name(&new_commit.branch), "sha": sha}),
            ),
            Some(_) => {
                let name: Vec<_> =
                    new_commit.branch.as_str().split('/').map(encode_url_component).collect();
                let path = format!("/git/refs/heads/{}", name.join("/"));
                (Method::PATCH, path, json!({"sha": sha, "force": false}))
            }
        };
        match self.api.send_rest_request(method, &path, Some(&body)).await?.into_bytes() {
            Ok(_) => Ok(PushResult::Committed(sha)),
            Err(error) if error.message.contains("not a fast forward") => {
                Ok(PushResult::BranchMoved)
            }
            Err(error) => Err(error),
        }
    }

    /// Reads the source tree's entries at each changed path and its ancestor directories.
    async fn read_source_entries(
        &self,
        new_commit: &NewCommit,
    ) -> Result<Option<CommitSnapshot>, OperationError> {
        let Some(source) = new_commit.tree_source.as_ref().or(new_commit.base.parent()) else {
            return Ok(None);
        };
        let paths = new_commit
            .changes
            .keys()
            .flat_map(|path| list_ancestor_directories(path).chain([path.clone()]));
        let paths = Vec::from_iter(paths.collect::<BTreeSet<_>>());
        self.read_commit(&Revision::Commit(source.clone()), &paths, DetailLevel::Modes).await
    }

    async fn build_tree_entries(
        &self,
        new_commit: &NewCommit,
        source: Option<&CommitSnapshot>,
    ) -> Result<Vec<Value>, OperationError> {
        let get_mode = |path: &RepoPath| Some(source?.entries.get(path)?.mode);
        let mut entries = Vec::new();
        for (path, contents) in &new_commit.changes {
            let (mode, (key, value)) = match (contents, get_mode(path)) {
                // Deleting a missing path would be an error.
                (None, None) => continue,
                (None, Some(mode)) => (mode, ("sha", Value::Null)),
                (Some(contents), old_mode) => {
                    // The API would replace such a file, symlink or submodule with a directory.
                    if let Some(conflicting_path) =
                        list_ancestor_directories(path).find(|ancestor| {
                            get_mode(ancestor).is_some_and(|mode| mode != Mode::DIRECTORY)
                                && new_commit.changes.get(ancestor) != Some(&None)
                        })
                    {
                        return Err(OperationError::terminal(format!(
                            "cannot write {path}: {conflicting_path} is not a directory"
                        )));
                    }
                    let mode = Mode::resolve_for_write(
                        old_mode,
                        new_commit.executables.contains(path),
                        path.as_str(),
                    )?;
                    (mode, self.build_blob_field(contents).await?)
                }
            };
            let kind = mode.to_object_kind().name();
            let mode = format!("{:06o}", mode.0);
            entries.push(json!({"path": path, "mode": mode, "type": kind, key: value}));
        }
        Ok(entries)
    }

    /// Text is sent inline, which saves a write request against the rate limit.
    async fn build_blob_field(
        &self,
        contents: &Bytes,
    ) -> Result<(&'static str, Value), OperationError> {
        match str::from_utf8(contents) {
            Ok(text) if !text.is_empty() && !text.contains(['\0', '\u{feff}']) => {
                Ok(("content", text.into()))
            }
            _ => {
                let blob =
                    json!({"content": BASE64_STANDARD.encode(contents), "encoding": "base64"});
                Ok((
                    "sha",
                    self.api
                        .post_json::<CreatedObject>("/git/blobs", &blob)
                        .await?
                        .sha
                        .as_str()
                        .into(),
                ))
            }
        }
    }
}

fn list_ancestor_directories(path: &RepoPath) -> impl Iterator<Item = RepoPath> {
    path.as_str().match_indices('/').filter_map(|(end, _)| path.as_str()[..end].parse().ok())
}
