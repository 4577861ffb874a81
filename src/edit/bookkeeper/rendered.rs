//! Rendered manifests as the files of a branch.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    App, Plan, images,
    images::Substitutions,
    layout, metadata,
    metadata::{Metadata, get_metadata_path},
    waves,
};
use crate::{
    edit::{
        EditResult, ValueEdit,
        file_editor::{FileEditor, get_contents},
        reference::{Reference, Version},
        yaml::Document,
    },
    model::{
        CommitId, Entry, Files, Image, ImageRepo, ImageValue, OperationError, PinMode, RepoPath,
        State,
    },
};

/// The total for all apps of a branch.
pub const MAX_OUTPUT_BYTES: usize = 32 << 20;

/// The standard output of the renderers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// Multi-document YAML, by the app's name.
    pub manifests: BTreeMap<String, String>,
}

/// Manifests split into files, before image substitution. Independent of the state and of the
/// branch's contents, so it can be computed before the write.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RenderedManifests {
    source_commit: CommitId,
    /// The objects of each file, by output directory and then by path.
    #[serde(rename = "folders")]
    directories: BTreeMap<RepoPath, layout::ObjectsByPath>,
}

impl RenderedManifests {
    /// Fails if an app has no output, or its output is not Kubernetes objects.
    pub fn new(
        plan: &Plan,
        output: Output,
        source_commit: CommitId,
    ) -> Result<Self, OperationError> {
        let mut manifests = output.manifests;
        let split_output = |app: &App| {
            let missing_output_error =
                || OperationError::terminal(format!("app {} was not rendered", app.name));
            let text = manifests.remove(&app.name).ok_or_else(missing_output_error)?;
            Ok((app.output_directory.clone(), layout::split_into_files(app, &text)?))
        };
        Ok(Self {
            source_commit,
            directories: plan
                .apps
                .iter()
                .map(split_output)
                .collect::<Result<_, OperationError>>()?,
        })
    }

    /// Gives each object the sync wave of its phase.
    pub fn annotate_waves(&mut self) -> Result<(), OperationError> {
        for (path, objects) in self.directories.values_mut().flatten() {
            for text in objects {
                let mut object = Document::parse(path, text.as_bytes())?;
                waves::annotate_wave(&mut object)?;
                *text = String::from_utf8_lossy(&object.to_bytes()).into_owned();
            }
        }
        Ok(())
    }

    /// The output directories, which are emptied and rewritten.
    pub fn list_directories(&self) -> Vec<RepoPath> {
        self.directories.keys().cloned().collect()
    }

    pub fn source_commit(&self) -> &CommitId {
        &self.source_commit
    }

    /// The changes to commit. `target` is `None` if the branch does not exist. Otherwise it
    /// contains at least [`get_metadata_path`] and every file under [`Self::list_directories`].
    pub fn compute_changes(
        &self,
        state: &State,
        pin: PinMode,
        target: Option<&Files>,
    ) -> Result<EditResult, OperationError> {
        let empty = Files::new();
        let existing = target.unwrap_or(&empty);
        let recorded_metadata = Metadata::load(existing)?;
        let substitutions = merge_substitutions(recorded_metadata.as_ref(), state, pin)?;
        let mut editor = FileEditor::new(existing);
        for (directory, files) in &self.directories {
            let old_paths =
                list_replaceable_files(existing, directory, recorded_metadata.is_some())?;
            let mut used_repos = BTreeSet::new();
            old_paths
                .iter()
                .filter(|path| !files.contains_key(**path))
                .for_each(|&path| editor.delete_file(path.clone()));
            for (path, objects) in files {
                // Rejects symlinks: overwriting one would keep its file mode.
                get_contents(existing, path)?;
                let mut texts = Vec::new();
                for object in objects {
                    let mut object = Document::parse(path, object.as_bytes())?;
                    used_repos.extend(images::substitute_images(&mut object, &substitutions)?);
                    texts.push(object.to_bytes());
                }
                editor.write_file(path.clone(), texts.join(&b"---\n"[..]).into());
            }
            let deployed = read_deployed_versions(existing, &old_paths);
            for image in state.images.iter().filter(|image| used_repos.contains(&image.repo_url)) {
                editor.record_value_edit(build_value_edit(
                    directory,
                    image,
                    pin,
                    deployed.get(&image.repo_url),
                ));
            }
        }
        if editor.has_changes() || target.is_none() {
            let image_substitutions = substitutions.into_values().collect();
            let metadata =
                Metadata { image_substitutions, source_commit: self.source_commit.clone() };
            editor.write_file(get_metadata_path(), metadata.to_bytes());
        }
        Ok(editor.into_result())
    }
}

fn merge_substitutions(
    recorded_metadata: Option<&Metadata>,
    state: &State,
    pin: PinMode,
) -> Result<Substitutions, OperationError> {
    let mut substitutions = Substitutions::new();
    for text in recorded_metadata.iter().flat_map(|metadata| &metadata.image_substitutions) {
        let reference = Reference::parse(text);
        let repo = reference
            .parse_repo()
            .filter(|_| reference.version.format_version().is_some())
            .ok_or_else(|| {
                let path = get_metadata_path();
                OperationError::terminal(format!(
                    "{path}: {text:?} is not an image with a tag; correct or remove it"
                ))
            })?;
        substitutions.insert(repo, text.clone());
    }
    for image in &state.images {
        substitutions.insert(
            image.repo_url.clone(),
            ImageValue::Image.format_value(&image.repo_url, image, pin),
        );
    }
    Ok(substitutions)
}

/// The existing files in `directory`. Fails if they may have been written manually.
fn list_replaceable_files<'a>(
    files: &'a Files,
    directory: &RepoPath,
    has_metadata: bool,
) -> Result<Vec<&'a RepoPath>, OperationError> {
    let mut paths = Vec::new();
    for (path, _) in files.iter().filter(|(_, entry)| !matches!(entry, Entry::Directory { .. })) {
        if path.contains(directory.as_str()) {
            return Err(OperationError::terminal(format!(
                "{path} on the rendered branch is not a directory, so {directory} cannot be written; \
                 remove it, or change the app's `outputPath`"
            )));
        }
        if directory.contains(path.as_str()) && !metadata::is_reserved(path) {
            paths.push(path);
        }
    }
    match paths.first() {
        Some(path) if !has_metadata => Err(OperationError::terminal(format!(
            "the branch has no {}, so it was not rendered, and rendering would replace {path}; \
             write to another branch, or empty {directory} on this one first",
            get_metadata_path()
        ))),
        _ => Ok(paths),
    }
}

/// For each image, a map from full version (`tag@digest`) to tag.
type DeployedVersions = BTreeMap<ImageRepo, BTreeMap<String, Option<String>>>;

/// Reads the manifests rather than the metadata, since manual edits are made there. A file that
/// does not parse is skipped: it deploys nothing and is about to be replaced.
fn read_deployed_versions(files: &Files, paths: &[&RepoPath]) -> DeployedVersions {
    let mut deployed = DeployedVersions::new();
    for path in paths {
        let Ok(Some(text)) = get_contents(files, path) else { continue };
        let objects = layout::split_documents(str::from_utf8(text).unwrap_or_default());
        for file in objects.filter_map(|object| Document::parse(path, object.as_bytes()).ok()) {
            for (repo, version) in images::iter_image_versions(&file) {
                let full_version = version
                    .format_version()
                    .map(|full_version| (full_version, version.tag.map(str::to_owned)));
                deployed.entry(repo).or_default().extend(full_version);
            }
        }
    }
    deployed
}

fn build_value_edit(
    directory: &RepoPath,
    image: &Image,
    pin: PinMode,
    deployed: Option<&BTreeMap<String, Option<String>>>,
) -> ValueEdit {
    let deployed = deployed.filter(|versions| !versions.is_empty());
    ValueEdit {
        file: directory.clone(),
        key: format!("images[name={}]", image.repo_url.canonical()),
        artifact: image.repo_url.get_short_name().to_owned(),
        before: deployed.map(|versions| versions.keys().cloned().collect::<Vec<_>>().join(", ")),
        after: Version::from_image(image, pin).format_version().unwrap_or_default(),
        version_before: deployed.and_then(|versions| versions.values().flatten().next().cloned()),
        version_after: Some(image.tag.clone()),
    }
}
