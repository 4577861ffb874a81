//! The Bookfile schema.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    edit::{
        file_editor::{get_contents, join_path},
        yaml::Document,
    },
    model::{Files, OperationError, RepoPath},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Bookfile {
    #[serde(rename = "configVersion")]
    _version: Version,
    #[serde(default)]
    pub branch_configs: Vec<BranchConfig>,
}

#[derive(Deserialize)]
enum Version {
    #[serde(rename = "v1alpha1")]
    V1Alpha1,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct BranchConfig {
    pub name: Option<String>,
    pub pattern: Option<String>,
    #[serde(default)]
    pub app_configs: BTreeMap<String, AppConfig>,
    #[serde(default)]
    pub prs: PullRequests,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct PullRequests {
    pub enabled: bool,
    pub use_unique_branch_names: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct AppConfig {
    pub config_management: Tools,
    pub output_path: Option<String>,
    pub combine_manifests: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Tools {
    pub kustomize: Option<Kustomize>,
    pub helm: Option<Helm>,
    pub ytt: Option<Ytt>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Kustomize {
    pub path: Option<String>,
    pub enable_helm: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Helm {
    pub release_name: String,
    pub chart_path: Option<String>,
    #[serde(default)]
    pub values_paths: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Ytt {
    pub paths: Vec<String>,
}

impl Bookfile {
    /// Returns the Bookfile and its path.
    pub fn find(source: &Files) -> Result<Option<(RepoPath, Self)>, OperationError> {
        for name in ["Bookfile.json", "Bookfile.yaml"] {
            let path = join_path(&RepoPath::root(), name)?;
            if let Some(bookfile) = load_file(source, &path)? {
                return Ok(Some((path, bookfile)));
            }
        }
        Ok(None)
    }
}

/// Reads a YAML or JSON file, if it exists.
pub(super) fn load_file<T: DeserializeOwned>(
    files: &Files,
    path: &RepoPath,
) -> Result<Option<T>, OperationError> {
    let Some(contents) = get_contents(files, path)? else { return Ok(None) };
    // Enforces the same limits as for every other YAML file.
    Document::parse(path, contents)?.require_single_map()?;
    let loaded = serde_saphyr::from_slice(contents);
    loaded
        .map(Some)
        .map_err(|error| OperationError::terminal(format!("{path}: {}", error.without_snippet())))
}
