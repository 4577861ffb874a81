//! The revision that each source of an application would resolve to after a promotion is written.

use serde_json::Value;

use crate::{
    domain::{
        checks::build_placeholder_branches, health::list_tracked_branches, sources,
        sources::DeployTarget,
    },
    model::{
        AppSource, AppUpdate, Application, BranchId, Entry, EnvName, Files, Mechanisms,
        OperationError, RepoPath, State, WrittenBranch,
    },
};

#[derive(Debug, Clone, PartialEq)]
pub enum SourceRevision {
    Unchanged,
    /// A commit or a chart's version.
    Revision(String),
    /// The commit that the promotion will write to this branch.
    Branch(BranchId),
}

#[derive(Debug, Clone, PartialEq)]
pub struct RevisionPlan {
    /// One for each source.
    pub sources: Vec<SourceRevision>,
    /// Changes that Argo CD cannot render in advance.
    pub unpreviewed: Vec<String>,
    /// Whether the application itself is edited.
    pub is_patched: bool,
}

impl RevisionPlan {
    pub fn iter_branches(&self) -> impl Iterator<Item = &BranchId> {
        self.sources.iter().filter_map(|revision| match revision {
            SourceRevision::Branch(branch) => Some(branch),
            _ => None,
        })
    }
}

pub fn plan_revisions(
    environment: &EnvName,
    mechanisms: &Mechanisms,
    state: &State,
    update: &AppUpdate,
    app: &Application,
) -> Result<RevisionPlan, OperationError> {
    let written = build_placeholder_branches(mechanisms);
    let target = DeployTarget {
        environment,
        update,
        state,
        pin: mechanisms.get_pin_mode(),
        written: &written,
    };
    let rewritten = sources::rewrite_sources(app, app.get_sources(), &target)?;
    let overrides = rewritten.changes.iter().filter(|c| !c.field.ends_with(".targetRevision"));
    let mut unpreviewed: Vec<_> = overrides
        .map(|change| format!("the new {}, as Argo CD previews only other revisions", change.field))
        .collect();

    let mut sources = Vec::new();
    let pairs = app.get_sources().iter().zip(&rewritten.sources);
    for ((before, after), branches) in pairs.zip(list_tracked_branches(&rewritten.sources, &target))
    {
        let [before, after] = [before, after].map(AppSource);
        sources.push(match branches[..] {
            [WrittenBranch { repo, branch, .. }] => SourceRevision::Branch(BranchId {
                repo: repo.canonical().to_owned(),
                branch: branch.clone(),
            }),
            [] if before.get_target_revision() == after.get_target_revision() => {
                SourceRevision::Unchanged
            }
            [] => SourceRevision::Revision(after.get_target_revision().to_owned()),
            _ => {
                let url = after.get_redacted_url();
                unpreviewed.push(format!("{url}, as HEAD may be any of the written branches"));
                SourceRevision::Unchanged
            }
        });
    }
    Ok(RevisionPlan { sources, unpreviewed, is_patched: !rewritten.changes.is_empty() })
}

/// Parses a directory of plain manifests as Argo CD does. Returns `None` unless `source` consists
/// only of plain manifests.
pub fn parse_plain_manifests(source: AppSource, files: &Files) -> Option<Vec<Value>> {
    let settings = |tool: &str| source.0[tool].as_object().into_iter().flatten();
    let is_set = |value: &Value| value.as_object().is_none_or(|settings| !settings.is_empty());
    if ["helm", "kustomize", "plugin"].iter().any(|tool| source.0[tool].is_object())
        || settings("directory").any(|(key, value)| key != "recurse" && is_set(value))
    {
        return None;
    }
    let directory: RepoPath = source.get_string("path").parse().ok()?;
    let mut objects = Vec::new();
    for (path, entry) in files.iter().filter(|(path, _)| directory.contains(path.as_str())) {
        let (parent, name) = path.as_str().rsplit_once('/').unwrap_or((".", path.as_str()));
        if parent != directory.as_str() && source.0["directory"]["recurse"] != true {
            continue;
        }
        let is_tool_file = crate::edit::KUSTOMIZATION_NAMES.contains(&name)
            || name == "Chart.yaml"
            || name.starts_with(".argocd-source")
            || name.ends_with(".jsonnet");
        match entry {
            Entry::File { contents, .. } if !is_tool_file => {
                if [".yaml", ".yml", ".json"].iter().any(|extension| name.ends_with(extension)) {
                    let text = str::from_utf8(contents).ok()?;
                    objects.extend(serde_saphyr::from_multiple::<Value>(text).ok()?);
                }
            }
            Entry::Directory { .. } => {}
            _ => return None,
        }
    }
    objects.retain(|object| object["kind"].is_string());
    let has_lists = objects.iter().any(|object| object["items"].is_array());
    (!objects.is_empty() && !has_lists).then_some(objects)
}
