//! Promotion mechanisms: the updates that deploy a state to an environment.

use serde::{Deserialize, Serialize};

use super::{
    AppName, Branch, ChartName, ChartRegistry, EnvName, Image, ImageRepo, Instanced, InvalidValue,
    KeyPath, Name, Prereqs, RepoPath, RepoUrl, TerraformModule, TerraformUpdate,
    text::define_validated_string,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mechanisms {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub git_repo_updates: Vec<GitRepoUpdate>,
    #[serde(rename = "argoCDAppUpdates", default, skip_serializing_if = "Vec::is_empty")]
    pub app_updates: Vec<AppUpdate>,
    /// Defaults to true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pin_digests: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prereqs: Option<Prereqs>,
    /// Together with `prereqs`, replaces `gitRepoUpdates` and `argoCDAppUpdates`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instanced: Option<Instanced>,
}

/// Whether the digest is written with the tag, if the target field supports it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PinMode {
    Digest,
    TagOnly,
}

/// One environment's entries for one branch, which are written in one commit.
#[derive(Debug, Clone, PartialEq)]
pub struct BranchUpdate<'a> {
    pub repo: &'a RepoUrl,
    pub branch: &'a Branch,
    pub entries: Vec<&'a GitRepoUpdate>,
}

impl Mechanisms {
    pub fn get_pin_mode(&self) -> PinMode {
        if self.pin_digests == Some(false) { PinMode::TagOnly } else { PinMode::Digest }
    }

    pub fn has_modules(&self) -> bool {
        self.merge_all_parts().git_repo_updates.iter().any(|entry| entry.terraform.is_some())
    }

    /// Ordered by each branch's first occurrence.
    pub fn group_updates_by_branch(&self) -> Vec<BranchUpdate<'_>> {
        let mut updates: Vec<BranchUpdate> = Vec::new();
        for entry in &self.git_repo_updates {
            let repo = &entry.repo_url;
            let branch = &entry.write_branch;
            match updates.iter_mut().find(|u| u.repo == repo && u.branch == branch) {
                Some(update) => update.entries.push(entry),
                None => updates.push(BranchUpdate { repo, branch, entries: vec![entry] }),
            }
        }
        updates
    }
}

impl<'a> BranchUpdate<'a> {
    /// The branch to copy from, if it differs from `branch`. `apply` validates that entries agree.
    pub fn get_read_branch(&self) -> Option<&Branch> {
        let mut read_branches = self.entries.iter().filter_map(|entry| entry.read_branch.as_ref());
        read_branches.find(|read_branch| *read_branch != self.branch)
    }

    pub fn is_rendered(&self) -> bool {
        self.entries.iter().any(|entry| entry.bookkeeper.is_some())
    }

    pub fn uses_sync_waves(&self) -> bool {
        let mut settings = self.entries.iter().flat_map(|entry| &entry.bookkeeper);
        settings.any(|rendering| rendering.sync_waves == Some(SyncWaves::ByPhase))
    }

    pub fn iter_modules(&self) -> impl Iterator<Item = &'a TerraformModule> {
        self.entries.iter().flat_map(|entry| entry.get_modules())
    }

    pub fn requires_pull_request(&self) -> bool {
        self.entries.iter().any(|entry| entry.pull_request.is_some())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct GitRepoUpdate {
    #[serde(rename = "repoURL")]
    pub repo_url: RepoUrl,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read_branch: Option<Branch>,
    pub write_branch: Branch,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kustomize: Option<KustomizeUpdate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helm: Option<HelmUpdate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bookkeeper: Option<Rendering>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terraform: Option<TerraformUpdate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pull_request: Option<Enabled>,
}

impl GitRepoUpdate {
    pub fn get_modules(&self) -> &[TerraformModule] {
        self.terraform.as_ref().map_or(&[], |terraform| &terraform.modules)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rendering {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync_waves: Option<SyncWaves>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum SyncWaves {
    /// Annotates objects so that Argo CD applies the phases sequentially.
    ByPhase,
}

/// `{}`: enables a feature that has no settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Enabled {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct KustomizeUpdate {
    pub images: Vec<KustomizeImage>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct KustomizeImage {
    pub image: ImageRepo,
    pub path: RepoPath,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct HelmUpdate {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<HelmImage>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub charts: Vec<HelmDependency>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HelmImage {
    pub image: ImageRepo,
    pub values_file_path: RepoPath,
    pub key: KeyPath,
    pub value: ImageValue,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub enum ImageValue {
    Image,
    Tag,
    Digest,
}

impl ImageValue {
    /// Formats the value to write. `repo` is the image repository as written in the mechanism.
    pub fn format_value(self, repo: &ImageRepo, image: &Image, pin_mode: PinMode) -> String {
        match (self, pin_mode) {
            (Self::Image, PinMode::Digest) => format!("{repo}:{}@{}", image.tag, image.digest),
            (Self::Image, PinMode::TagOnly) => format!("{repo}:{}", image.tag),
            (Self::Tag, _) => image.tag.clone(),
            (Self::Digest, _) => image.digest.to_string(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HelmDependency {
    #[serde(rename = "registryURL")]
    pub registry_url: ChartRegistry,
    pub name: ChartName,
    pub chart_path: RepoPath,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AppUpdate<N = Name> {
    pub app_name: N,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_namespace: Option<N>,
    /// The name of the Argo CD Connection, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<N>,
    /// Defaults to the application's automated sync policy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prune: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source_updates: Vec<SourceUpdate>,
}

impl AppUpdate {
    pub fn get_app_name(&self, environment: &EnvName) -> AppName {
        environment.resolve_name(self.app_namespace.as_ref(), &self.app_name)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SourceUpdate {
    #[serde(rename = "repoURL")]
    pub repo_url: SourceUrl,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chart: Option<ChartName>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub update_target_revision: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kustomize: Option<SourceKustomize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helm: Option<SourceHelm>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct SourceKustomize {
    pub images: Vec<ImageRepo>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct SourceHelm {
    pub images: Vec<SourceHelmImage>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct SourceHelmImage {
    pub image: ImageRepo,
    pub key: KeyPath,
    pub value: ImageValue,
}

define_validated_string!(
    /// The `repoURL` of an Argo CD source: a Git repository or a chart registry.
    SourceUrl,
    parse_source_url
);

fn parse_source_url(text: &str) -> Result<String, InvalidValue> {
    let url = SourceUrl(text.to_owned());
    match text.parse::<RepoUrl>() {
        Err(error) if url.as_chart_registry().is_none() => Err(error),
        _ => Ok(url.0),
    }
}

impl SourceUrl {
    pub fn as_git(&self) -> Option<RepoUrl> {
        self.0.parse().ok()
    }

    /// Argo CD omits the scheme of an OCI registry.
    pub fn as_chart_registry(&self) -> Option<ChartRegistry> {
        let scheme = if self.0.contains("://") { "" } else { "oci://" };
        format!("{scheme}{}", self.0).parse().ok()
    }
}
