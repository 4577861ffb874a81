//! Reads a head and files of that same commit in one GraphQL query.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::GitHubRepository;
use crate::{
    clients::git::{
        Repository, Revision, Snapshot,
        json::build_unexpected_response_error,
        object::{Kind, Mode, Oid, build_commit_not_found_error, build_malformed_error},
        smart::{MAX_UNPACKED_BYTES, build_unpack_limit_error, format_ref_name},
    },
    model::{CommitId, Entry, Files, OperationError, RepoPath},
};

/// GitHub times out a query after ten seconds.
const PATHS_PER_QUERY: usize = 300;

#[derive(Clone, Copy, PartialEq)]
pub enum DetailLevel {
    Modes,
    Contents,
}

/// A commit, and the requested paths that exist in it.
pub struct CommitSnapshot {
    pub commit: CommitId,
    pub tree: String,
    pub entries: BTreeMap<RepoPath, TreeEntry>,
}

#[derive(Deserialize)]
struct Commit {
    oid: CommitId,
    tree: GitObject,
    #[serde(flatten)]
    files: HashMap<String, Option<TreeEntry>>,
}

#[derive(Deserialize)]
pub struct TreeEntry {
    pub mode: Mode,
    object: Option<GitObject>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct GitObject {
    oid: String,
    text: Option<String>,
    entries: Option<Vec<TreeEntryName>>,
}

#[derive(Clone, Deserialize)]
struct TreeEntryName {
    name: String,
}

impl GitHubRepository {
    pub(super) async fn read_snapshot(
        &self,
        revision: &Revision,
        paths: &[RepoPath],
    ) -> Result<Option<Snapshot>, OperationError> {
        let snapshot =
            match (self.read_commit(revision, paths, DetailLevel::Contents).await, revision) {
                // The API can lag behind a recent commit. The Git protocol does not.
                (Err(error), Revision::Commit(_)) if !error.is_transient() => {
                    return self.git.read_files(revision, paths).await;
                }
                (snapshot, _) => snapshot?,
            };
        let Some(snapshot) = snapshot else {
            return Ok(None);
        };
        let mut files = Files::new();
        let mut total_bytes = 0;
        for (path, TreeEntry { mode, object }) in snapshot.entries {
            let object = object.unwrap_or_default();
            let entry = match mode.to_object_kind() {
                Kind::Commit => Entry::Submodule,
                Kind::Tree => {
                    let entries = object.entries.ok_or_else(|| build_malformed_error("tree"))?;
                    let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
                    names.sort();
                    Entry::Directory { names }
                }
                _ => {
                    let contents = self.read_blob_contents(object).await?;
                    total_bytes += contents.len();
                    mode.to_entry(contents)
                }
            };
            if total_bytes > MAX_UNPACKED_BYTES {
                return Err(build_unpack_limit_error());
            }
            files.insert(path, entry);
        }
        Ok(Some(Snapshot { commit: snapshot.commit, files }))
    }

    /// `text` is truncated at 512,000 bytes, is null for a binary file, and has been decoded. It is
    /// used only if its hash equals the blob ID; otherwise the raw blob is fetched.
    async fn read_blob_contents(&self, blob: GitObject) -> Result<Bytes, OperationError> {
        let id = Oid::from_hex(&blob.oid)?;
        let is_exact = |contents: &Bytes| Oid::from_contents(Kind::Blob, contents) == id;
        if let Some(text) = blob.text.map(Bytes::from).filter(is_exact) {
            return Ok(text);
        }
        let raw_contents = self
            .api
            .send_rest_request(Method::GET, &format!("/git/blobs/{id}"), None)
            .await?
            .into_bytes()?;
        Some(raw_contents).filter(is_exact).ok_or_else(|| build_malformed_error("file"))
    }

    pub(super) async fn read_commit(
        &self,
        revision: &Revision,
        paths: &[RepoPath],
        detail: DetailLevel,
    ) -> Result<Option<CommitSnapshot>, OperationError> {
        let mut batches = paths.chunks(PATHS_PER_QUERY);
        let Some(mut snapshot) =
            self.query_commit(revision, batches.next().unwrap_or_default(), detail).await?
        else {
            return Ok(None);
        };
        for batch in batches {
            let batch_snapshot = self
                .query_commit(&Revision::Commit(snapshot.commit.clone()), batch, detail)
                .await?;
            snapshot.entries.extend(
                batch_snapshot.into_iter().flat_map(|batch_snapshot| batch_snapshot.entries),
            );
        }
        Ok(Some(snapshot))
    }

    async fn query_commit(
        &self,
        revision: &Revision,
        paths: &[RepoPath],
        detail: DetailLevel,
    ) -> Result<Option<CommitSnapshot>, OperationError> {
        let (root_paths, nested_paths): (Vec<_>, Vec<_>) =
            paths.iter().partition(|path| path.is_root());
        let mut variables = json!({"owner": self.api.owner, "name": self.api.name});
        let pointer = match revision {
            Revision::DefaultBranch => "/repository/at/target",
            Revision::Branch(branch) => {
                variables["at"] = format_ref_name(branch).into();
                "/repository/at/target"
            }
            Revision::Commit(id) => {
                variables["at"] = id.as_str().into();
                "/repository/at"
            }
        };
        for (index, path) in nested_paths.iter().enumerate() {
            variables[format!("p{index}")] = path.as_str().into();
        }
        let document =
            build_query_document(revision, nested_paths.len(), !root_paths.is_empty(), detail);
        let mut response = self.api.send_graphql_request(&document, variables).await?;
        // A missing file is reported as an error too. Any other error also leaves a null, which
        // must not be treated as a missing file.
        let mut errors = response.errors.iter();
        if let Some(error) =
            errors.find(|e| e.kind.as_deref() != Some("NOT_FOUND") || e.path.len() < 2)
        {
            return Err(error.to_operation_error());
        }
        if !response.data["repository"].is_object() {
            return Err(build_malformed_error("GraphQL response"));
        }
        let commit_json =
            response.data.pointer_mut(pointer).filter(|commit| commit.get("oid").is_some());
        let mut commit: Commit = match (commit_json, revision) {
            (Some(commit), _) => serde_json::from_value(commit.take())
                .map_err(|error| build_unexpected_response_error("GitHub", error))?,
            (None, Revision::Commit(id)) => return Err(build_commit_not_found_error(id)),
            (None, _) => return Ok(None),
        };
        let nested_paths = nested_paths.into_iter().enumerate().filter_map(|(index, path)| {
            Some((path.clone(), commit.files.remove(&format!("p{index}"))??))
        });
        let root_paths = root_paths.into_iter().map(|path| {
            (path.clone(), TreeEntry { mode: Mode::DIRECTORY, object: Some(commit.tree.clone()) })
        });
        let entries = nested_paths.chain(root_paths).collect();
        Ok(Some(CommitSnapshot { commit: commit.oid, tree: commit.tree.oid, entries }))
    }
}

/// User input is never interpolated into the document: it is passed as variables.
fn build_query_document(
    revision: &Revision,
    path_count: usize,
    include_root_entries: bool,
    detail: DetailLevel,
) -> String {
    let entry = match detail {
        DetailLevel::Modes => "mode",
        DetailLevel::Contents => {
            "mode object { oid ... on Blob { text } ... on Tree { entries { name } } }"
        }
    };
    let names = if include_root_entries { " entries { name }" } else { "" };
    let declarations: String = (0..path_count).map(|n| format!(", $p{n}: String!")).collect();
    let files: String =
        (0..path_count).map(|n| format!(" p{n}: file(path: $p{n}) {{ {entry} }}")).collect();
    let commit = format!("... on Commit {{ oid tree {{ oid{names} }}{files} }}");
    let (revision, field) = match revision {
        Revision::DefaultBranch => ("", format!("defaultBranchRef {{ target {{ {commit} }} }}")),
        Revision::Branch(_) => {
            (", $at: String!", format!("ref(qualifiedName: $at) {{ target {{ {commit} }} }}"))
        }
        Revision::Commit(_) => (", $at: GitObjectID!", format!("object(oid: $at) {{ {commit} }}")),
    };
    format!(
        "query($owner: String!, $name: String!{revision}{declarations}) \
         {{ repository(owner: $owner, name: $name) {{ at: {field} }} }}"
    )
}
