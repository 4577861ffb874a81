//! The metadata file that records a rendered branch's source commit and image substitutions.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::bookfile::load_file;
use crate::model::{CommitId, Files, OperationError, RepoPath, is_within};

const METADATA_DIRECTORY: &str = ".bookkeeper";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metadata {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_substitutions: Vec<String>,
    pub source_commit: CommitId,
}

impl Metadata {
    pub fn load(files: &Files) -> Result<Option<Self>, OperationError> {
        load_file(files, &get_metadata_path())
    }

    pub fn to_bytes(&self) -> Bytes {
        serde_saphyr::to_string(self).expect("metadata serializes").into()
    }
}

pub fn get_metadata_path() -> RepoPath {
    format!("{METADATA_DIRECTORY}/metadata.yaml").parse().expect("the path is valid")
}

pub(super) fn is_reserved(path: &RepoPath) -> bool {
    is_within(path.as_str(), METADATA_DIRECTORY)
}

/// The commit that `files` were rendered from, or `None` if they are not a rendered branch.
pub fn read_source_commit(files: &Files) -> Result<Option<CommitId>, OperationError> {
    Ok(Metadata::load(files)?.map(|metadata| metadata.source_commit))
}
