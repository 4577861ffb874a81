//! Computes the source settings that an Argo CD application needs to deploy a state.

mod editor;
#[cfg(test)]
pub(super) mod fixtures;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::editor::SourceEditor;
use crate::model::{
    AppManager, AppSource, AppUpdate, Application, EnvName, ImageRepo, OperationError, PinMode,
    SourceUpdate, State, WrittenBranch,
};

/// A state, and the settings with which one application of one environment deploys it.
#[derive(Debug, Clone, Copy)]
pub struct DeployTarget<'a> {
    pub environment: &'a EnvName,
    pub update: &'a AppUpdate,
    pub state: &'a State,
    pub pin: PinMode,
    pub written: &'a [WrittenBranch],
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceChange {
    /// Such as `spec.sources[1].helm.parameters[image.tag]`.
    pub field: String,
    pub before: Option<String>,
    pub after: String,
}

/// Sources with a target's values applied.
#[derive(Debug)]
pub(super) struct RewrittenSources {
    pub sources: Vec<Value>,
    pub changes: Vec<SourceChange>,
}

/// Returns the changes that `app` needs for `target`; empty if it is up to date.
///
/// Fails if an update matches no source, or references an artifact that is not in the state.
pub fn compute_changes(
    app: &Application,
    target: &DeployTarget,
) -> Result<Vec<SourceChange>, OperationError> {
    Ok(rewrite_sources(app, app.get_sources(), target)?.changes)
}

/// Warns that the application's manager will revert a patch. This is not an error, as the manager
/// may be configured to ignore these fields, which is not visible in the application.
pub fn format_revert_warning(app: &Application) -> Option<String> {
    let manager = app.find_manager()?;
    let name = app.get_name();
    let remedy = get_revert_remedy(manager);
    Some(format!("{manager} manages Argo CD application {name} and reverts edits to it; {remedy}"))
}

pub(super) fn get_revert_remedy(manager: AppManager) -> &'static str {
    match manager {
        AppManager::ApplicationSet(_) => {
            "exempt these fields in its ignoreApplicationDifferences, or use gitRepoUpdates"
        }
        AppManager::Parent(_) => {
            "exempt these fields in its ignoreDifferences with RespectIgnoreDifferences=true, or use gitRepoUpdates"
        }
    }
}

/// Applies the values of `target` to `sources`, the application's current or last synced sources.
pub(super) fn rewrite_sources(
    app: &Application,
    sources: &[Value],
    target: &DeployTarget,
) -> Result<RewrittenSources, OperationError> {
    let to_app_error = |problem: String| {
        OperationError::terminal(problem)
            .with_context(format_args!("Argo CD application {}", app.get_name()))
    };
    if app.uses_hydrator() {
        return Err(to_app_error(
            "towpath does not support spec.sourceHydrator; use spec.source or spec.sources".into(),
        ));
    }
    let mut editors: Vec<SourceEditor> = (sources.iter().enumerate())
        .map(|(index, source)| SourceEditor {
            path: match app.has_source_list() {
                true => format!("spec.sources[{index}]"),
                false => "spec.source".to_owned(),
            },
            source: source.clone(),
            changes: Vec::new(),
        })
        .collect();
    for update in &target.update.source_updates {
        let mut selected: Vec<&mut SourceEditor> =
            editors.iter_mut().filter(|e| matches_source(update, AppSource(&e.source))).collect();
        if selected.is_empty() {
            return Err(to_app_error(format_no_match_error(update, sources)));
        }
        apply_update(update, &mut selected, target).map_err(to_app_error)?;
    }
    let changes = editors.iter().flat_map(|editor| editor.changes.clone()).collect();
    Ok(RewrittenSources {
        sources: editors.into_iter().map(|editor| editor.source).collect(),
        changes,
    })
}

fn matches_source(update: &SourceUpdate, source: AppSource) -> bool {
    match &update.chart {
        Some(chart) => source.get_chart().is_some_and(|(registry, name)| {
            name == *chart && Some(registry) == update.repo_url.as_chart_registry()
        }),
        None => source.get_git_repo().is_some_and(|repo| Some(repo) == update.repo_url.as_git()),
    }
}

fn format_no_match_error(update: &SourceUpdate, sources: &[Value]) -> String {
    let describe = |url: String, chart: &str| match chart {
        "" => url,
        _ => format!("chart {chart} of {url}"),
    };
    let expected_chart = update.chart.as_ref().map_or_default(|chart| chart.as_str());
    let available_sources = sources
        .iter()
        .map(AppSource)
        .map(|s| describe(s.get_redacted_url(), s.get_string("chart")));
    format!(
        "no source is {}; set repoURL and chart in sourceUpdates to one of: {}",
        describe(update.repo_url.to_string(), expected_chart),
        available_sources.collect::<Vec<_>>().join(", "),
    )
}

fn apply_update(
    update: &SourceUpdate,
    selected: &mut [&mut SourceEditor],
    target: &DeployTarget,
) -> Result<(), String> {
    let get_image = |repo: &ImageRepo| {
        target.state.find_image(repo).ok_or_else(|| format!("the state contains no image {repo}"))
    };
    if update.update_target_revision {
        let revision = resolve_target_revision(update, target)?;
        selected.iter_mut().for_each(|editor| editor.set_target_revision(&revision));
    }
    for repo in update.kustomize.iter().flat_map(|kustomize| &kustomize.images) {
        for editor in filter_by_tool("kustomize", update, selected)? {
            editor.set_image(repo, get_image(repo)?, target.pin);
        }
    }
    for helm_image in update.helm.iter().flat_map(|helm| &helm.images) {
        let value = helm_image.value.format_value(
            &helm_image.image,
            get_image(&helm_image.image)?,
            target.pin,
        );
        for editor in filter_by_tool("helm", update, selected)? {
            editor.set_parameter(&helm_image.key, &value);
        }
    }
    Ok(())
}

fn resolve_target_revision(update: &SourceUpdate, target: &DeployTarget) -> Result<String, String> {
    let url = &update.repo_url;
    if let Some(name) = &update.chart {
        let chart =
            url.as_chart_registry().and_then(|registry| target.state.find_chart(&registry, name));
        let version = chart.map(|chart| chart.version.clone());
        return version.ok_or_else(|| format!("the state contains no chart {name} of {url}"));
    }
    let repo = url.as_git();
    let written: Vec<_> =
        target.written.iter().filter(|written| Some(&written.repo) == repo.as_ref()).collect();
    match (written.as_slice(), repo.as_ref().and_then(|repo| target.state.find_commit(repo))) {
        ([branch], _) => Ok(branch.commit.to_string()),
        (_, Some(commit)) => Ok(commit.id.to_string()),
        _ => Err(format!(
            "updateTargetRevision requires the state to contain a commit of {url}, or the environment to write exactly one branch of it"
        )),
    }
}

/// Excludes ref-only sources, which only provide files to other sources, and sources configured for
/// another tool: Argo CD rejects a source with settings for two tools.
fn filter_by_tool<'a>(
    tool: &str,
    update: &SourceUpdate,
    selected: &'a mut [&mut SourceEditor],
) -> Result<Vec<&'a mut SourceEditor>, String> {
    let supports_tool = |source: AppSource| {
        let has_field = |field: &str| !source.get_string(field).is_empty();
        let is_configured = |name: &str| source.0[name].as_object().is_some_and(|s| !s.is_empty());
        let tools = ["helm", "kustomize", "directory", "plugin"];
        let renders =
            if source.is_chart() { tool == "helm" } else { has_field("path") || !has_field("ref") };
        renders && !tools.into_iter().any(|other| other != tool && is_configured(other))
    };
    let editors = selected.iter_mut().map(|editor| &mut **editor);
    let matching_editors: Vec<_> =
        editors.filter(|editor| supports_tool(AppSource(&editor.source))).collect();
    if matching_editors.is_empty() {
        return Err(format!(
            "no source of {} is rendered with {tool}; remove `{tool}` from that entry of sourceUpdates",
            update.repo_url
        ));
    }
    Ok(matching_editors)
}
