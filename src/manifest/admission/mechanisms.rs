//! Validates one environment's `promotionMechanisms`.

use std::collections::{HashMap, HashSet};

use super::{
    MAX_APPS, MAX_BRANCHES, MECHANISMS_FIELD, ResourceReport, enumerate_with_paths,
    parts::{get_field_path, iter_app_updates, iter_git_updates},
    terraform,
};
use crate::model::{Branch, GitRepoUpdate, Mechanisms, Part, SourceUpdate};

pub(super) const CHART_REQUIRED: &str = "is required, because repoURL is a chart registry";
pub(super) const CHART_FORBIDDEN: &str = "must be omitted, because repoURL is a Git repository";
const NO_IMAGES: &str = "is empty; name at least one image";

pub(super) fn check_mechanisms(
    mechanisms: &Mechanisms,
    parts: &[Part],
    report: &mut ResourceReport,
) {
    let has_stages = mechanisms.is_staged() || mechanisms.prereqs.is_some();
    if mechanisms.git_repo_updates.is_empty() && mechanisms.app_updates.is_empty() && !has_stages {
        report.add_problem(
            MECHANISMS_FIELD,
            "does nothing; give gitRepoUpdates or argoCDAppUpdates an entry",
        );
    }
    for part in parts {
        let mut branches = HashMap::new();
        for (field, entry) in iter_git_updates(part) {
            check_git_update(&field, entry, report);
            let first = branches.entry((&entry.repo_url, &entry.write_branch)).or_insert(entry);
            check_consistency(&field, first, entry, report);
        }
        for (field, app) in iter_app_updates(part) {
            for (field, source) in
                enumerate_with_paths(format!("{field}.sourceUpdates"), &app.source_updates)
            {
                check_source_update(&field, source, report);
            }
        }
    }
    for names in mechanisms.get_stages() {
        let stage: Vec<_> = parts.iter().filter(|part| names.contains(&part.name)).collect();
        check_stage_size(&stage, report);
    }
}

fn check_stage_size(stage: &[&Part], report: &mut ResourceReport) {
    let Some(field) = stage.first().map(|part| get_field_path(part)) else { return };
    let hint = if stage.len() > 1 { " at a time; lower maxParallel" } else { "" };
    let entries = stage.iter().flat_map(|part| &part.mechanisms.git_repo_updates);
    let branch_count =
        entries.map(|e| (&e.repo_url, &e.write_branch)).collect::<HashSet<_>>().len();
    if branch_count > MAX_BRANCHES {
        let message =
            format!("writes {branch_count} branches, and the limit is {MAX_BRANCHES}{hint}");
        report.add_problem(format!("{field}.gitRepoUpdates"), message);
    }
    let app_count: usize = stage.iter().map(|part| part.mechanisms.app_updates.len()).sum();
    if app_count > MAX_APPS {
        let message = format!("has {app_count} entries, and the limit is {MAX_APPS}{hint}");
        report.add_problem(format!("{field}.argoCDAppUpdates"), message);
    }
}

fn check_git_update(field: &str, entry: &GitRepoUpdate, report: &mut ResourceReport) {
    let branches =
        [("readBranch", entry.read_branch.as_ref()), ("writeBranch", Some(&entry.write_branch))];
    for (name, branch) in branches {
        if let Some(error) = branch.and_then(Branch::find_ref_error) {
            report.add_problem(format!("{field}.{name}"), error);
        }
    }
    let tools = [
        entry.kustomize.is_some(),
        entry.helm.is_some(),
        entry.bookkeeper.is_some(),
        entry.terraform.is_some(),
    ];
    if tools.iter().filter(|&&is_set| is_set).count() > 1 {
        report.add_problem(
            field,
            "has more than one of kustomize, helm, bookkeeper and terraform; keep one",
        );
    }
    if let Some(modules) = &entry.terraform {
        terraform::check_modules(&format!("{field}.terraform"), modules, report);
    }
    if entry.kustomize.as_ref().is_some_and(|kustomize| kustomize.images.is_empty()) {
        report.add_problem(format!("{field}.kustomize.images"), NO_IMAGES);
    }
    if entry.helm.as_ref().is_some_and(|helm| helm.images.is_empty() && helm.charts.is_empty()) {
        report.add_problem(format!("{field}.helm"), "is empty; name at least one image or chart");
    }
    let images = entry.helm.as_ref().map_or(&[][..], |helm| &helm.images);
    for (field, image) in enumerate_with_paths(format!("{field}.helm.images"), images) {
        if image.values_file_path.is_root() {
            report.add_problem(
                format!("{field}.valuesFilePath"),
                "must name a file, like values.yaml",
            );
        }
    }
}

/// The entries for one branch produce one commit, so its base and write method must match.
fn check_consistency(
    field: &str,
    first: &GitRepoUpdate,
    entry: &GitRepoUpdate,
    report: &mut ResourceReport,
) {
    fn get_source_branch(entry: &GitRepoUpdate) -> Option<&Branch> {
        entry.read_branch.as_ref().filter(|read_branch| **read_branch != entry.write_branch)
    }
    let settings = [
        ("readBranch", get_source_branch(first) == get_source_branch(entry)),
        ("pullRequest", first.pull_request == entry.pull_request),
        ("bookkeeper", first.bookkeeper == entry.bookkeeper),
    ];
    for (name, _) in settings.iter().filter(|(_, is_equal)| !is_equal) {
        let message = format!(
            "differs from an earlier entry for branch {}; they share one commit, so use the same value",
            entry.write_branch
        );
        report.add_problem(format!("{field}.{name}"), message);
    }
}

fn check_source_update(field: &str, source: &SourceUpdate, report: &mut ResourceReport) {
    let url = &source.repo_url;
    let is_git_url =
        url.as_chart_registry().is_none() || url.as_str().trim_end_matches('/').ends_with(".git");
    match source.chart {
        None if url.as_git().is_none() => {
            report.add_problem(format!("{field}.chart"), CHART_REQUIRED)
        }
        Some(_) if is_git_url => report.add_problem(format!("{field}.chart"), CHART_FORBIDDEN),
        _ => {}
    }
    match (&source.kustomize, &source.helm) {
        (None, None) if !source.update_target_revision => {
            report.add_problem(field, "does nothing; set updateTargetRevision, kustomize or helm");
        }
        (None, None) => {}
        (Some(_), Some(_)) => report.add_problem(field, "has both kustomize and helm; keep one"),
        (Some(_), None) if source.chart.is_some() => {
            report.add_problem(format!("{field}.kustomize"), "does not apply to a chart; use helm");
        }
        (Some(kustomize), None) if kustomize.images.is_empty() => {
            report.add_problem(format!("{field}.kustomize.images"), NO_IMAGES);
        }
        (Some(_), None) => {}
        (None, Some(helm)) => {
            if helm.images.is_empty() {
                report.add_problem(format!("{field}.helm.images"), NO_IMAGES);
            }
            let mut keys = HashSet::new();
            for (field, image) in enumerate_with_paths(format!("{field}.helm.images"), &helm.images)
            {
                if !keys.insert(&image.key) {
                    report
                        .add_problem(format!("{field}.key"), "is already set by an earlier entry");
                }
            }
        }
    }
}
