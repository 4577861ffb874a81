//! Staged promotion: the shared prereqs first, then the instances.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    AppUpdate, BranchWrite, GitRepoUpdate, HealthCheckState, HealthStatus, InvalidValue,
    Mechanisms, Name, Span, ValueFingerprints, text::define_validated_string,
};

const PLACEHOLDER: &str = "{instance}";

/// Updates that must be deployed and healthy before any instance is written.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Prereqs {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub git_repo_updates: Vec<GitRepoUpdate>,
    #[serde(rename = "argoCDAppUpdates")]
    pub app_updates: Vec<AppUpdate>,
}

/// Updates that are applied once per instance, with `{instance}` replaced by the instance name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Instanced {
    /// Instance names in promotion order.
    pub instances: Vec<Name>,
    /// The number of instances promoted concurrently. Defaults to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_parallel: Option<u32>,
    /// How long each stage must stay healthy before the next starts. A rollback does not wait.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bake_time: Option<Span>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub git_repo_updates: Vec<GitRepoUpdate>,
    #[serde(rename = "argoCDAppUpdates")]
    pub app_updates: Vec<AppUpdate<NamePattern>>,
}

define_validated_string!(
    /// A name that may contain `{instance}`.
    NamePattern,
    parse_name_pattern
);

fn parse_name_pattern(text: &str) -> Result<String, InvalidValue> {
    match text.replace(PLACEHOLDER, "x").parse::<Name>() {
        Ok(_) => Ok(text.to_owned()),
        Err(_) if text.contains('{') => {
            Err(InvalidValue::new(text, "a valid name", "write it like shop-{instance}"))
        }
        Err(error) => Err(error),
    }
}

impl NamePattern {
    /// Fails if the pattern contains `{instance}` and `part` is not an instance.
    pub fn expand_for_part(&self, part: &PartName) -> Result<Name, InvalidValue> {
        match part {
            PartName::Instance(instance) => expand_placeholder(&self.0, instance).parse(),
            _ => self.0.parse(),
        }
    }
}

/// `${instance}` and `{{instance}}` are not expanded: they are other tools' template syntax.
fn expand_placeholder(text: &str, instance: &Name) -> String {
    let mut segments = text.split(PLACEHOLDER);
    let mut expanded = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        let is_foreign =
            expanded.ends_with('$') || (expanded.ends_with('{') && segment.starts_with('}'));
        expanded.extend([if is_foreign { PLACEHOLDER } else { instance.as_str() }, segment]);
    }
    expanded
}

fn expand_placeholders(value: &mut Value, instance: &Name) {
    match value {
        Value::String(text) => *text = expand_placeholder(text, instance),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| expand_placeholders(item, instance))
        }
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| expand_placeholders(field, instance))
        }
        _ => {}
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PartName {
    /// An entire environment that has no instances.
    Whole,
    Prereqs,
    Instance(Name),
}

impl fmt::Display for PartName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("the environment"),
            Self::Prereqs => f.write_str("prereqs"),
            Self::Instance(name) => write!(f, "instance {name}"),
        }
    }
}

impl PartName {
    /// `prereqs`, `instance eu`, or `instances eu, us and 7 more`.
    pub fn format_list(parts: &[Self]) -> String {
        const MAX_LISTED: usize = 5;
        let instances = parts.iter().filter_map(|part| match part {
            Self::Instance(name) => Some(name.as_str()),
            _ => None,
        });
        let instances: Vec<_> = instances.collect();
        let instances = match &instances[..] {
            [] => None,
            [name] => Some(format!("instance {name}")),
            names if names.len() <= MAX_LISTED => Some(format!("instances {}", names.join(", "))),
            names => Some(format!(
                "instances {} and {} more",
                names[..MAX_LISTED].join(", "),
                names.len() - MAX_LISTED
            )),
        };
        let shared = parts.iter().filter(|part| !matches!(part, Self::Instance(_)));
        shared.map(Self::to_string).chain(instances).collect::<Vec<_>>().join(" and ")
    }
}

/// A group of updates whose health is assessed together. `mechanisms` has no nested stages.
#[derive(Debug, Clone)]
pub struct Part<'a> {
    pub name: PartName,
    pub mechanisms: Cow<'a, Mechanisms>,
}

impl Mechanisms {
    pub fn is_staged(&self) -> bool {
        self.instanced.is_some()
    }

    pub fn has_instance(&self, name: &Name) -> bool {
        self.instanced.as_ref().is_some_and(|instanced| instanced.instances.contains(name))
    }

    /// The parts of each stage, in promotion order.
    pub fn get_stages(&self) -> Vec<Vec<PartName>> {
        let Some(instanced) = &self.instanced else { return vec![vec![PartName::Whole]] };
        let batches =
            instanced.instances.chunks(instanced.max_parallel.unwrap_or(1).max(1) as usize);
        let batches = batches.map(|batch| batch.iter().cloned().map(PartName::Instance).collect());
        self.prereqs.iter().map(|_| vec![PartName::Prereqs]).chain(batches).collect()
    }

    /// Fails if substituting the instance name makes a field invalid.
    pub fn try_get_part(&self, name: &PartName) -> Result<Part<'_>, InvalidValue> {
        let build_mechanisms = |git_repo_updates, app_updates| {
            let pin_digests = self.pin_digests;
            Cow::Owned(Self { git_repo_updates, app_updates, pin_digests, ..Self::default() })
        };
        let mechanisms = match (name, &self.prereqs, &self.instanced) {
            (PartName::Prereqs, Some(prereqs), _) => {
                build_mechanisms(prereqs.git_repo_updates.clone(), prereqs.app_updates.clone())
            }
            (PartName::Instance(instance), _, Some(instanced)) => {
                let mut lists = json!([instanced.git_repo_updates, instanced.app_updates]);
                expand_placeholders(&mut lists, instance);
                let (git, apps) = serde_json::from_value(lists)
                    .map_err(|error| InvalidValue(error.to_string()))?;
                build_mechanisms(git, apps)
            }
            _ => Cow::Borrowed(self),
        };
        Ok(Part { name: name.clone(), mechanisms })
    }

    /// Panics unless `apply` has validated the mechanisms.
    pub fn get_part(&self, name: &PartName) -> Part<'_> {
        self.try_get_part(name).expect("`apply` has expanded every instance")
    }

    pub fn get_parts(&self) -> Vec<Part<'_>> {
        self.get_stages().concat().iter().map(|name| self.get_part(name)).collect()
    }

    /// Concatenates the updates of `parts`.
    pub fn merge_parts(&self, parts: &[Part]) -> Self {
        let mut merged = Self { pin_digests: self.pin_digests, ..Self::default() };
        for Part { mechanisms, .. } in parts {
            merged.git_repo_updates.extend_from_slice(&mechanisms.git_repo_updates);
            merged.app_updates.extend_from_slice(&mechanisms.app_updates);
        }
        merged
    }

    /// Excludes the pull requests that a Bookfile requires, which are known only after rendering.
    pub fn count_pull_requests(&self, stages: &[Vec<PartName>]) -> usize {
        let count_in_stage = |stage: &Vec<PartName>| {
            let parts: Vec<_> = stage.iter().map(|name| self.get_part(name)).collect();
            let merged = self.merge_parts(&parts);
            merged
                .group_updates_by_branch()
                .iter()
                .filter(|update| update.requires_pull_request())
                .count()
        };
        stages.iter().map(count_in_stage).sum()
    }

    /// The updates of all stages.
    pub fn merge_all_parts(&self) -> Cow<'_, Self> {
        if self.is_staged() {
            Cow::Owned(self.merge_parts(&self.get_parts()))
        } else {
            Cow::Borrowed(self)
        }
    }
}

impl Part<'_> {
    /// The entries of a stage's `branch_writes` that are on this part's branches.
    pub fn filter_branch_writes(&self, branch_writes: &[BranchWrite]) -> Vec<BranchWrite> {
        let entries = &self.mechanisms.git_repo_updates;
        let is_on_part_branch = |BranchWrite { written, .. }: &&BranchWrite| {
            entries.iter().any(|e| e.repo_url == written.repo && e.write_branch == written.branch)
        };
        branch_writes.iter().filter(is_on_part_branch).cloned().collect()
    }
}

/// The progress of a running promotion through its stages.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    /// Snapshot of the mechanisms of all stages, taken when the promotion started.
    pub plan: Mechanisms,
    /// The remaining stages, starting with the current one.
    pub stages: Vec<Vec<PartName>>,
    #[serde(rename = "stage_began")]
    pub stage_started_at: Timestamp,
    /// Instances that failed their checks. A rollback processes them last and checks them again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deferred: Vec<PartName>,
    /// The values written to each branch so far.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(rename = "values")]
    pub value_fingerprints: BTreeMap<String, ValueFingerprints>,
}

impl Rollout {
    /// `urgent` instances go first, after the prereqs, and `deferred` instances go last.
    pub fn new(
        plan: Mechanisms,
        urgent: &[PartName],
        deferred: Vec<PartName>,
        now: Timestamp,
    ) -> Self {
        let mut ordered = plan.clone();
        if let Some(instanced) = &mut ordered.instanced {
            instanced
                .instances
                .sort_by_key(|name| !urgent.contains(&PartName::Instance(name.clone())));
        }
        let mut stages = ordered.get_stages();
        stages.iter_mut().for_each(|stage| stage.retain(|part| !deferred.contains(part)));
        stages.retain(|stage| !stage.is_empty());
        stages.extend(deferred.iter().map(|part| vec![part.clone()]));
        Self { plan, stages, stage_started_at: now, deferred, value_fingerprints: BTreeMap::new() }
    }

    /// The parts of the current stage.
    pub fn get_current_parts(&self) -> &[PartName] {
        &self.stages[0]
    }

    pub fn is_stage_deferred(&self) -> bool {
        self.get_current_parts().iter().any(|part| self.deferred.contains(part))
    }
}

/// The current stage of a staged promotion.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// One-based.
    pub number: usize,
    pub count: usize,
    /// A human-readable list of the stage's parts.
    pub name: String,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stage {} of {} ({})", self.number, self.count, self.name)
    }
}

/// A part to which the current state has been written and synced.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DeployedPart {
    pub name: PartName,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "footprints")]
    pub branch_writes: Vec<BranchWrite>,
    #[serde(flatten)]
    pub health_check: HealthCheckState,
    pub health: HealthStatus,
    /// The first health issue, truncated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issue: Option<String>,
}

/// The prereqs or one instance, as shown by `status`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PartStatus {
    /// `None` for the prereqs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<Name>,
    /// `None` until the current state is deployed to the part.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<HealthStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issue: Option<String>,
}

impl PartStatus {
    pub fn get_name(&self) -> PartName {
        self.instance.clone().map_or(PartName::Prereqs, PartName::Instance)
    }
}
