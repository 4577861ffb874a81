//! A state: the immutable set of artifacts that is promoted through environments.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::{
    Branch, ChartName, ChartRegistry, CommitId, Digest, EnvName, ImageRepo, InvalidValue, RepoUrl,
    SourceId,
    text::{define_validated_string, is_lower_hex},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub id: StateId,
    /// The sort key of states. Set when the state is derived and inherited downstream.
    pub first_seen: Timestamp,
    /// The upstream environment from which the state was promoted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provenance: Option<EnvName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commits: Vec<Commit>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub charts: Vec<Chart>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Commit {
    #[serde(rename = "repoURL")]
    pub repo_url: RepoUrl,
    pub id: CommitId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<Branch>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// The commit written for one environment. Excluded from the ID and not propagated downstream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check_commit: Option<CommitId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    #[serde(rename = "repoURL")]
    pub repo_url: ImageRepo,
    pub tag: String,
    /// The digest of the image index if one exists, never of a platform manifest within it.
    pub digest: Digest,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chart {
    #[serde(rename = "registryURL")]
    pub registry_url: ChartRegistry,
    pub name: ChartName,
    pub version: String,
}

/// The result of one subscription.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Artifact {
    Commit(Commit),
    Image(Image),
    Chart(Chart),
}

impl Artifact {
    /// The canonical identity. State IDs hash these strings, so the format must not change.
    pub fn format_identity(&self) -> String {
        match self {
            Self::Commit(c) => format!("commit {} {}", c.repo_url.canonical(), c.id),
            Self::Image(i) => format!("image {} {} {}", i.repo_url.canonical(), i.tag, i.digest),
            Self::Chart(c) => {
                format!("chart {} {} {}", c.registry_url.canonical(), c.name, c.version)
            }
        }
    }

    /// The display name: `api` for `ghcr.io/acme/api`.
    pub fn get_short_name(&self) -> &str {
        match self {
            Self::Commit(c) => c.repo_url.canonical().rsplit('/').next().unwrap_or_default(),
            Self::Image(i) => i.repo_url.get_short_name(),
            Self::Chart(c) => c.name.as_str(),
        }
    }

    /// The canonical repository or chart path.
    pub fn get_location(&self) -> String {
        match self {
            Self::Commit(c) => c.repo_url.canonical().to_owned(),
            Self::Image(i) => i.repo_url.canonical().to_owned(),
            Self::Chart(c) => format!("{}/{}", c.registry_url.canonical(), c.name),
        }
    }

    pub fn get_source_id(&self) -> SourceId {
        match self {
            Self::Commit(commit) => SourceId::from_git_repo(&commit.repo_url),
            Self::Image(image) => SourceId::from_oci_repo(&image.repo_url),
            Self::Chart(chart) => SourceId::from_chart(&chart.registry_url, &chart.name),
        }
    }

    pub fn matches_name(&self, name: &str) -> bool {
        matches_location(&self.get_location(), name)
    }

    /// Whether `text` is the version, with or without `v`, or a prefix of the commit ID or digest.
    pub fn has_version(&self, text: &str) -> bool {
        let is_prefix_of = |id: &str, min_length| text.len() >= min_length && id.starts_with(text);
        self.get_version().trim_start_matches('v') == text.trim_start_matches('v')
            || match self {
                Self::Commit(commit) => is_prefix_of(commit.id.as_str(), 7),
                Self::Image(image) => is_prefix_of(image.digest.as_str(), "sha256:".len() + 7),
                Self::Chart(_) => false,
            }
    }

    pub fn get_version(&self) -> &str {
        match self {
            Self::Commit(c) => c.tag.as_deref().unwrap_or(c.id.as_short()),
            Self::Image(i) => &i.tag,
            Self::Chart(c) => &c.version,
        }
    }
}

/// Whether `name` equals an artifact's `location` or its trailing path components.
pub fn matches_location(location: &str, name: &str) -> bool {
    format!("/{location}").ends_with(&format!("/{name}"))
}

define_validated_string!(
    /// A SHA-256 over a state's artifacts.
    StateId,
    parse_state_id
);

fn parse_state_id(text: &str) -> Result<String, InvalidValue> {
    if text.len() == 64 && is_lower_hex(text) {
        return Ok(text.to_owned());
    }
    Err(InvalidValue::new(text, "a state ID", "use all 64 hex digits"))
}

impl StateId {
    pub fn as_short(&self) -> &str {
        &self.0[..12]
    }
}

impl State {
    pub fn new(artifacts: impl IntoIterator<Item = Artifact>, first_seen: Timestamp) -> Self {
        let mut commits = Vec::new();
        let mut images = Vec::new();
        let mut charts = Vec::new();
        let mut identities = Vec::new();
        for artifact in artifacts {
            identities.push(artifact.format_identity());
            match artifact {
                Artifact::Commit(commit) => commits.push(commit),
                Artifact::Image(image) => images.push(image),
                Artifact::Chart(chart) => charts.push(chart),
            }
        }
        identities.sort();
        let id = StateId(hex::encode(Sha256::digest(identities.join("\n"))));
        Self { id, first_seen, provenance: None, commits, images, charts, health: None }
    }

    pub fn iter_artifacts(&self) -> impl Iterator<Item = Artifact> + '_ {
        let images = self.images.iter().cloned().map(Artifact::Image);
        let charts = self.charts.iter().cloned().map(Artifact::Chart);
        images.chain(charts).chain(self.commits.iter().cloned().map(Artifact::Commit))
    }

    pub fn find_commit(&self, repo: &RepoUrl) -> Option<&Commit> {
        self.commits.iter().find(|commit| commit.repo_url == *repo)
    }

    pub fn find_image(&self, repo: &ImageRepo) -> Option<&Image> {
        self.images.iter().find(|image| image.repo_url == *repo)
    }

    pub fn find_chart(&self, registry: &ChartRegistry, name: &ChartName) -> Option<&Chart> {
        self.charts.iter().find(|chart| chart.registry_url == *registry && chart.name == *name)
    }

    /// Clears the environment-specific fields `health` and `health_check_commit`.
    pub fn strip_environment_fields(mut self) -> Self {
        self.commits.iter_mut().for_each(|commit| commit.health_check_commit = None);
        Self { health: None, ..self }
    }

    /// `api 1.4.0, web 2.0.1`.
    pub fn format_summary(&self) -> String {
        let describe = |artifact: Artifact| {
            format!("{} {}", artifact.get_short_name(), artifact.get_version())
        };
        self.iter_artifacts().map(describe).collect::<Vec<_>>().join(", ")
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Health {
    pub status: HealthStatus,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub issues: Vec<String>,
}

/// Ordered by increasing severity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HealthStatus {
    Healthy,
    Progressing,
    Unknown,
    Unhealthy,
}

impl Health {
    pub const HEALTHY: Self = Self { status: HealthStatus::Healthy, issues: Vec::new() };

    pub fn with_issue(status: HealthStatus, issue: impl Into<String>) -> Self {
        Self { status, issues: vec![issue.into()] }
    }

    /// Combines `results` into the most severe status and all issues.
    pub fn aggregate(results: impl IntoIterator<Item = Self>) -> Self {
        results.into_iter().fold(Self::HEALTHY, |mut worst, next| {
            worst.status = worst.status.max(next.status);
            worst.issues.extend(next.issues);
            worst
        })
    }
}
