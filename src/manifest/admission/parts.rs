//! Expands an environment's mechanisms for every instance, and maps each part to its field path.

use std::collections::HashSet;

use super::{MECHANISMS_FIELD, ResourceReport, enumerate_with_paths};
use crate::{
    manifest::MAX_RESOURCE_BYTES,
    model::{AppUpdate, Environment, GitRepoUpdate, Mechanisms, Part, PartName},
};

pub const MAX_INSTANCES: usize = 100;
/// The total for all parts. Every health assessment reads each application.
const MAX_TOTAL_APPS: usize = 200;

pub(super) fn get_field_path(part: &Part) -> String {
    match part.name {
        PartName::Whole => MECHANISMS_FIELD.to_owned(),
        PartName::Prereqs => format!("{MECHANISMS_FIELD}.prereqs"),
        PartName::Instance(_) => format!("{MECHANISMS_FIELD}.instanced"),
    }
}

pub(super) fn iter_git_updates<'a>(
    part: &'a Part,
) -> impl Iterator<Item = (String, &'a GitRepoUpdate)> {
    enumerate_with_paths(
        format!("{}.gitRepoUpdates", get_field_path(part)),
        &part.mechanisms.git_repo_updates,
    )
}

pub(super) fn iter_app_updates<'a>(
    part: &'a Part,
) -> impl Iterator<Item = (String, &'a AppUpdate)> {
    enumerate_with_paths(
        format!("{}.argoCDAppUpdates", get_field_path(part)),
        &part.mechanisms.app_updates,
    )
}

/// Omits the parts that [`check_instances`] rejects as over a limit, duplicate or invalid.
pub(super) fn expand_parts(environment: &Environment) -> Vec<Part<'_>> {
    let mechanisms = &environment.spec.promotion_mechanisms;
    if find_exceeded_limit(mechanisms).is_some() {
        return Vec::new();
    }
    let mut names = mechanisms.get_stages().concat();
    let mut unique_names = HashSet::new();
    names.retain(
        |name| !matches!(name, PartName::Instance(name) if !unique_names.insert(name.clone())),
    );
    names.iter().filter_map(|name| mechanisms.try_get_part(name).ok()).collect()
}

/// Does not expand the instances, so that a large input is rejected quickly.
fn find_exceeded_limit(mechanisms: &Mechanisms) -> Option<String> {
    let instanced = mechanisms.instanced.as_ref()?;
    let instance_count = instanced.instances.len();
    let prereq_app_count =
        mechanisms.prereqs.as_ref().map_or_default(|prereqs| prereqs.app_updates.len());
    let app_count = prereq_app_count + instance_count * instanced.app_updates.len();
    let instance_bytes = compute_json_size(&(&instanced.git_repo_updates, &instanced.app_updates));
    if instance_count > MAX_INSTANCES {
        Some(format!("has {instance_count} instances, and the limit is {MAX_INSTANCES}"))
    } else if app_count > MAX_TOTAL_APPS {
        Some(format!("expands to {app_count} applications, and the limit is {MAX_TOTAL_APPS}"))
    } else {
        (compute_json_size(&mechanisms.prereqs) + instance_count * instance_bytes
            > MAX_RESOURCE_BYTES)
            .then(format_size_error)
    }
}

fn compute_json_size(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).map_or_default(|json| json.len())
}

fn format_size_error() -> String {
    let limit = MAX_RESOURCE_BYTES >> 10;
    format!("is over {limit} KB as JSON when expanded for every instance; split the environment")
}

pub(super) fn check_instances(
    mechanisms: &Mechanisms,
    parts: &[Part],
    report: &mut ResourceReport,
) {
    let Some(instanced) = &mechanisms.instanced else {
        if mechanisms.prereqs.is_some() {
            let message = "requires instanced; add it, or move its lists up a level";
            report.add_problem(format!("{MECHANISMS_FIELD}.prereqs"), message);
        }
        return;
    };
    if !mechanisms.git_repo_updates.is_empty() || !mechanisms.app_updates.is_empty() {
        report.add_problem(
            MECHANISMS_FIELD,
            "has both top-level updates and instanced; move the updates into instanced or prereqs",
        );
    }
    let field = format!("{MECHANISMS_FIELD}.instanced");
    let check_size = || {
        (compute_json_size(&mechanisms.merge_parts(parts)) > MAX_RESOURCE_BYTES)
            .then(format_size_error)
    };
    if let Some(message) = find_exceeded_limit(mechanisms).or_else(check_size) {
        return report.add_problem(field, message);
    }
    if instanced.instances.is_empty() {
        report.add_problem(format!("{field}.instances"), "is empty; name at least one");
    }
    if instanced.max_parallel == Some(0) {
        report.add_problem(format!("{field}.maxParallel"), "must be at least 1");
    }
    let mut unique_names = HashSet::new();
    for (field, instance) in
        enumerate_with_paths(format!("{field}.instances"), &instanced.instances)
    {
        let name = PartName::Instance(instance.clone());
        if !unique_names.insert(instance) {
            report.add_problem(field, "is a duplicate; keep one");
        } else if parts.iter().all(|part| part.name != name)
            && let Err(invalid) = mechanisms.try_get_part(&name)
        {
            report.add_problem(field, format!("cannot replace {{instance}}: {invalid}"));
        }
    }
    for part in parts.iter().filter(|part| part.mechanisms.app_updates.is_empty()) {
        let message = "is empty; name an application, as the next stage waits for its health";
        report.add_problem(format!("{}.argoCDAppUpdates", get_field_path(part)), message);
    }
}

/// An unreplaced `{instance}` would become part of a file or branch name. Terraform inputs are
/// exempt, as they may contain any text.
pub(super) fn check_placeholders(parts: &[Part], report: &mut ResourceReport) {
    for (field, entry) in parts.iter().flat_map(iter_git_updates) {
        let files: Vec<_> = entry.get_modules().iter().map(|module| &module.file).collect();
        let templated_fields =
            (&entry.write_branch, &entry.read_branch, &entry.kustomize, &entry.helm, files);
        if serde_json::to_string(&templated_fields).is_ok_and(|json| json.contains("{instance}")) {
            let message = "has an {instance} that is not replaced; use it only under instanced, with one pair of braces and no $";
            report.add_problem(field, message);
        }
    }
}
