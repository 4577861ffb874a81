//! An environment's subscriptions to repositories and upstream environments.

use serde::{Deserialize, Serialize};

use super::{
    Branch, ChartName, ChartRegistry, Constraint, ImageRepo, InvalidValue, Name, Platform, RepoUrl,
    Span, text::define_validated_string,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Subscriptions {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repos: Option<RepoSubscriptions>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub upstream_envs: Vec<UpstreamEnv>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RepoSubscriptions {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub git: Vec<GitSubscription>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageSubscription>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub charts: Vec<ChartSubscription>,
    /// How long all artifacts must be unchanged before a state is derived.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet_period: Option<Span>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct GitSubscription {
    #[serde(rename = "repoURL")]
    pub repo_url: RepoUrl,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<Branch>,
    /// Tracks tags instead of a branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub semver_constraint: Option<Constraint>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub include_paths: Vec<PathGlob>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude_paths: Vec<PathGlob>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ImageSubscription {
    #[serde(rename = "repoURL")]
    pub repo_url: ImageRepo,
    #[serde(default)]
    pub update_strategy: UpdateStrategy,
    /// A version constraint or, for the `Digest` strategy, the tag name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub semver_constraint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow_tags: Option<TagPattern>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignore_tags: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    /// Defaults to true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strict_semvers: Option<bool>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub enum UpdateStrategy {
    #[default]
    SemVer,
    Latest,
    Name,
    Digest,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ChartSubscription {
    #[serde(rename = "registryURL")]
    pub registry_url: ChartRegistry,
    pub name: ChartName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub semver_constraint: Option<Constraint>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct UpstreamEnv {
    pub name: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Name>,
}

/// One entry of `repos`, of any kind.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Subscription {
    Git(GitSubscription),
    Image(ImageSubscription),
    Chart(ChartSubscription),
}

impl RepoSubscriptions {
    pub fn iter(&self) -> impl Iterator<Item = Subscription> + '_ {
        let git = self.git.iter().cloned().map(Subscription::Git);
        let images = self.images.iter().cloned().map(Subscription::Image);
        let charts = self.charts.iter().cloned().map(Subscription::Chart);
        git.chain(images).chain(charts)
    }
}

impl Subscription {
    pub fn get_source_id(&self) -> SourceId {
        match self {
            Self::Git(git) => SourceId::from_git_repo(&git.repo_url),
            Self::Image(image) => SourceId::from_oci_repo(&image.repo_url),
            Self::Chart(chart) => SourceId::from_chart(&chart.registry_url, &chart.name),
        }
    }
}

/// Identifies a source, which is read once for all subscribers and can be named by a webhook.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SourceId(String);

impl SourceId {
    /// The canonical `host/path`.
    pub fn get_location(&self) -> &str {
        self.0.split_once(':').map_or_default(|(_, location)| location)
    }

    pub fn from_git_repo(repo: &RepoUrl) -> Self {
        Self(format!("git:{}", repo.canonical()))
    }

    /// Used for both images and OCI charts, because registry webhooks do not distinguish them.
    pub fn from_oci_repo(repo: &ImageRepo) -> Self {
        Self(format!("oci:{}", repo.canonical()))
    }

    /// All charts in one `index.yaml` share a source.
    pub fn from_chart_index(registry: &ChartRegistry) -> Self {
        Self(format!("index:{}", registry.canonical()))
    }

    pub fn from_chart(registry: &ChartRegistry, name: &ChartName) -> Self {
        match registry.get_index_base_url() {
            Some(_) => Self::from_chart_index(registry),
            None => Self(format!("oci:{}/{name}", registry.canonical())),
        }
    }
}

impl std::fmt::Display for SourceId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.0)
    }
}

define_validated_string!(
    /// An unanchored regular expression over tags. A `regexp:` prefix is accepted.
    TagPattern,
    |text: &str| compile_pattern(text).map(|_| text.to_owned())
);

impl TagPattern {
    pub fn to_regex(&self) -> regex::Regex {
        compile_pattern(&self.0).expect("the regex was validated during parsing")
    }
}

fn compile_pattern(text: &str) -> Result<regex::Regex, InvalidValue> {
    let invalid = |remedy: &str| InvalidValue::new(text, "a valid regular expression", remedy);
    if text.len() > 1024 {
        return Err(invalid("use at most 1,024 bytes"));
    }
    // Tags are ASCII, but `.` and `[^x]` compile only with Unicode mode enabled.
    regex::RegexBuilder::new(text.trim_prefix("regexp:")).size_limit(8 << 20).build().map_err(
        |error| {
            invalid(
                error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: "),
            )
        },
    )
}

define_validated_string!(
    /// A glob over repository paths. `*` does not match `/`, and `**` matches across directories.
    PathGlob,
    |text: &str| compile_glob(text).map(|_| text.to_owned())
);

impl PathGlob {
    pub fn to_glob(&self) -> globset::Glob {
        compile_glob(&self.0).expect("the glob was validated during parsing")
    }
}

fn compile_glob(text: &str) -> Result<globset::Glob, InvalidValue> {
    let invalid = |remedy: &str| InvalidValue::new(text, "a path glob", remedy);
    let pattern = text.trim_start_matches("./").trim_matches('/');
    if pattern.is_empty() || pattern.len() > 256 {
        return Err(invalid("use 1 to 256 bytes, like services/api or **/*.md"));
    }
    globset::GlobBuilder::new(pattern)
        .literal_separator(true)
        .build()
        .map_err(|error| invalid(&error.kind().to_string()))
}
