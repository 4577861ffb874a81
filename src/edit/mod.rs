//! Computes file changes from a state and a mechanism. No I/O: the caller reads the results of
//! [`list_required_paths`] and [`list_required_archives`], and writes that of [`apply_edits`].

pub mod bookkeeper;
mod chart;
mod chart_lock;
mod file_editor;
mod kustomize;
mod reference;
mod suggestion;
pub mod terraform;
#[cfg(test)]
pub(crate) mod tests;
mod usage;
mod values;
pub(crate) mod yaml;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use jiff::Timestamp;

use self::file_editor::FileEditor;
pub use self::file_editor::overlay_changes;
pub(crate) use self::kustomize::KUSTOMIZATION_NAMES;
use crate::model::{
    BranchUpdate, Chart, FileChanges, Files, HelmDependency, HelmImage, Image, ImageRepo,
    KustomizeImage, OperationError, PinMode, RepoPath, State,
};

pub struct EditInputs<'a> {
    pub state: &'a State,
    pub pin: PinMode,
    /// The archives of the charts returned by [`list_required_archives`].
    pub archives: &'a [(Chart, Bytes)],
    pub now: Timestamp,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct EditResult {
    /// Only the files whose bytes differ.
    pub changes: FileChanges,
    /// Every target, changed or not.
    pub values: Vec<ValueEdit>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ValueEdit {
    pub file: RepoPath,
    /// With `file`, identifies the target across promotions.
    pub key: String,
    /// The artifact's short name.
    pub artifact: String,
    /// Equals the previous promotion's `after`, unless the value was modified externally.
    pub before: Option<String>,
    /// The full value, including any digest.
    pub after: String,
    /// Only the tag or chart version, if the value contains one.
    pub version_before: Option<String>,
    pub version_after: Option<String>,
}

/// The paths that [`apply_edits`] reads. Directory entries must include their listing.
pub fn list_required_paths(update: &BranchUpdate) -> Vec<RepoPath> {
    let mut paths = BTreeSet::new();
    let mut add_directory = |directory: &RepoPath, names: &[&str]| {
        paths.extend(names.iter().filter_map(|name| directory.join(name).ok()));
        // The listing is used for the error message if a file is missing.
        paths.insert(directory.clone());
    };
    iter_kustomize_images(update)
        .for_each(|target| add_directory(&target.path, &KUSTOMIZATION_NAMES));
    iter_dependencies(update)
        .for_each(|target| add_directory(&target.chart_path, &chart::ENTRY_NAMES));
    let values_files = iter_helm_images(update).map(|target| &target.values_file_path);
    for file in values_files.chain(update.iter_modules().map(|module| &module.file)) {
        let (directory, name) = file_editor::split_path(file);
        add_directory(&directory, &[name]);
    }
    paths.into_iter().collect()
}

/// Whether [`apply_edits`] could write or delete `file`.
pub fn can_change(update: &BranchUpdate, file: &RepoPath) -> bool {
    let required_paths = list_required_paths(update);
    let (directory, _) = file_editor::split_path(file);
    required_paths.contains(file)
        || (file_editor::split_path(&directory).1 == chart::VENDOR_DIRECTORY
            && required_paths.contains(&directory))
}

/// Additional paths that [`apply_edits`] can use, given `files`. Read them and call again until no
/// new path is returned. Empty unless a kustomization needs a new `images` entry.
pub fn list_additional_paths(update: &BranchUpdate, files: &Files) -> BTreeSet<RepoPath> {
    let directories = group_by_path(iter_kustomize_images(update), |target| &target.path);
    directories
        .iter()
        .flat_map(|(directory, targets)| kustomize::list_unread_paths(files, directory, targets))
        .collect()
}

/// The vendored charts that have no archive for the version in `state`.
pub fn list_required_archives(update: &BranchUpdate, state: &State, files: &Files) -> Vec<Chart> {
    let mut charts = Vec::new();
    for target in iter_dependencies(update) {
        if let Some(chart) = state.find_chart(&target.registry_url, &target.name)
            && chart::is_archive_missing(&target.chart_path, chart, files)
            && !charts.contains(chart)
        {
            charts.push(chart.clone());
        }
    }
    charts
}

/// Applies all Kustomize, Helm and Terraform edits of `update`. Errors are terminal and name the
/// file.
pub fn apply_edits(
    update: &BranchUpdate,
    inputs: &EditInputs,
    files: &Files,
) -> Result<EditResult, OperationError> {
    let mut editor = FileEditor::new(files);
    for (directory, targets) in group_by_path(iter_kustomize_images(update), |target| &target.path)
    {
        kustomize::set_images(&mut editor, directory, &targets, inputs)?;
    }
    for (file, targets) in
        group_by_path(iter_helm_images(update), |target| &target.values_file_path)
    {
        values::set_images(&mut editor, file, &targets, inputs)?;
    }
    for (directory, targets) in
        group_by_path(iter_dependencies(update), |target| &target.chart_path)
    {
        chart::set_dependencies(&mut editor, directory, &targets, inputs)?;
    }
    for (file, modules) in group_by_path(update.iter_modules(), |module| &module.file) {
        terraform::set_modules(&mut editor, file, &modules, inputs)?;
    }
    Ok(editor.into_result())
}

fn iter_kustomize_images<'a>(
    update: &BranchUpdate<'a>,
) -> impl Iterator<Item = &'a KustomizeImage> {
    update.entries.iter().flat_map(|entry| &entry.kustomize).flat_map(|update| &update.images)
}

fn iter_helm_images<'a>(update: &BranchUpdate<'a>) -> impl Iterator<Item = &'a HelmImage> {
    update.entries.iter().flat_map(|entry| &entry.helm).flat_map(|update| &update.images)
}

fn iter_dependencies<'a>(update: &BranchUpdate<'a>) -> impl Iterator<Item = &'a HelmDependency> {
    update.entries.iter().flat_map(|entry| &entry.helm).flat_map(|update| &update.charts)
}

/// Groups `targets` by path and removes duplicates.
fn group_by_path<'a, T: PartialEq>(
    targets: impl Iterator<Item = &'a T>,
    get_path: impl Fn(&'a T) -> &'a RepoPath,
) -> BTreeMap<&'a RepoPath, Vec<&'a T>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for target in targets {
        let group = groups.entry(get_path(target)).or_default();
        if !group.contains(&target) {
            group.push(target);
        }
    }
    groups
}

impl EditInputs<'_> {
    fn require_image(&self, repo: &ImageRepo, file: &RepoPath) -> Result<&Image, OperationError> {
        self.state
            .find_image(repo)
            .ok_or_else(|| self.build_missing_artifact_error(format!("image {repo}"), file))
    }

    fn build_missing_artifact_error(&self, artifact: String, file: &RepoPath) -> OperationError {
        OperationError::terminal(format!(
            "{file} requires {artifact}, which state {} does not contain; promote a state that \
             does, or remove it from the mechanism",
            self.state.id.as_short()
        ))
    }
}
