//! Sets images in a kustomization.

use std::{cell::LazyCell, collections::BTreeSet};

use super::{
    EditInputs, ValueEdit,
    file_editor::{FileEditor, build_not_found_error, join_path, list_directory},
    reference::{Reference, Version},
    usage::ImageUsage,
    yaml::{Edit, Node},
};
use crate::model::{Files, ImageRepo, KustomizeImage, OperationError, RepoPath};

pub(crate) const KUSTOMIZATION_NAMES: [&str; 3] =
    ["kustomization.yaml", "kustomization.yml", "Kustomization"];

pub(super) fn set_images(
    editor: &mut FileEditor,
    directory: &RepoPath,
    targets: &[&KustomizeImage],
    inputs: &EditInputs,
) -> Result<(), OperationError> {
    let path = find_kustomization(editor.files, directory)?;
    let file = editor.open_document(&path)?;
    let root = file.require_single_map()?;
    let entries = parse_image_entries(&root)?;
    let files = editor.files;
    let mut edits = Vec::new();
    let usage = LazyCell::new(|| ImageUsage::from_kustomization(files, directory));
    for target in targets {
        let image = inputs.require_image(&target.image, &path)?;
        let new_version = Version::from_image(image, inputs.pin);
        let mut record_edit = |name: &str, old_version: Version| {
            editor.record_value_edit(ValueEdit {
                file: path.clone(),
                key: format!("images[name={name}]"),
                artifact: image.repo_url.get_short_name().to_owned(),
                before: old_version.format_version(),
                after: new_version.format_version().unwrap_or_default(),
                version_before: old_version.tag.map(str::to_owned),
                version_after: Some(image.tag.clone()),
            });
        };
        let mut matching =
            entries.iter().filter(|entry| entry.matches_repo(&target.image)).peekable();
        let names_to_add = if matching.peek().is_none() {
            find_image_names(&usage, &target.image, &path)?
        } else {
            Vec::new()
        };
        for name in names_to_add {
            record_edit(&name, Version { tag: None, digest: None });
            let fields = [
                ("name", Some(name.as_str())),
                ("newTag", new_version.tag),
                ("digest", new_version.digest),
            ];
            let item = fields.into_iter().filter_map(|(key, text)| Some((key, text?.to_owned())));
            edits.push(Edit::Append(root.path(), "images", item.collect()));
        }
        for entry in matching {
            let is_conflicting =
                |other: &&&KustomizeImage| *other != target && entry.matches_repo(&other.image);
            if let Some(conflicting) = targets.iter().find(is_conflicting) {
                return Err(entry.node.build_error(format_args!(
                    "matches both {} and {}, but can have only one tag; update only one image",
                    target.image, conflicting.image
                )));
            }
            record_edit(entry.name, entry.version);
            edits.extend(entry.build_field_edit("newTag", new_version.tag)?);
            // A stale digest would override the new tag.
            edits.extend(entry.build_field_edit("digest", new_version.digest)?);
        }
    }
    editor.save_document(&path, file, &edits)
}

/// The `name` values that new entries for `image` need in order to match the manifests.
fn find_image_names(
    usage: &ImageUsage,
    image: &ImageRepo,
    path: &RepoPath,
) -> Result<Vec<String>, OperationError> {
    let is_same_repo = |name: &&String| name.parse::<ImageRepo>().is_ok_and(|repo| repo == *image);
    let names: Vec<String> = usage.names.iter().filter(is_same_repo).cloned().collect();
    match names.is_empty() {
        false => Ok(names),
        true if usage.is_partial => Ok(vec![image.to_string()]),
        true => Err(OperationError::terminal(format!(
            "{path} builds nothing that uses {image}; correct the mechanism, or add an `images` entry \
             with the image name in the manifests as `name` and {image} as `newName`"
        ))),
    }
}

/// The paths still to be read before missing entries can be added to the kustomization in
/// `directory`. Empty if no entry is missing.
pub(super) fn list_unread_paths(
    files: &Files,
    directory: &RepoPath,
    targets: &[&KustomizeImage],
) -> BTreeSet<RepoPath> {
    let is_entry_missing = || -> Result<bool, OperationError> {
        let file = FileEditor::new(files).open_document(&find_kustomization(files, directory)?)?;
        let entries = parse_image_entries(&file.require_single_map()?)?;
        Ok(targets
            .iter()
            .any(|target| !entries.iter().any(|entry| entry.matches_repo(&target.image))))
    };
    if is_entry_missing() == Ok(true) {
        ImageUsage::from_kustomization(files, directory).unread_paths
    } else {
        BTreeSet::new()
    }
}

fn find_kustomization(files: &Files, directory: &RepoPath) -> Result<RepoPath, OperationError> {
    list_directory(files, directory)?;
    let mut paths = Vec::new();
    for name in KUSTOMIZATION_NAMES {
        paths.extend(Some(join_path(directory, name)?).filter(|path| files.contains_key(path)));
    }
    match paths.as_slice() {
        [path] => Ok(path.clone()),
        [] => Err(build_not_found_error(files, &join_path(directory, KUSTOMIZATION_NAMES[0])?)),
        [first, second, ..] => Err(OperationError::terminal(format!(
            "both {first} and {second} exist, which Kustomize rejects; keep one"
        ))),
    }
}

struct ImageEntry<'a> {
    node: Node<'a>,
    name: &'a str,
    repos: [Option<ImageRepo>; 2],
    version: Version<'a>,
}

fn parse_image_entries<'a>(root: &Node<'a>) -> Result<Vec<ImageEntry<'a>>, OperationError> {
    let mut entries = Vec::new();
    // Kustomize still supports the deprecated `imageTags`, and applies it last.
    for list in [root.get_field("images")?, root.get_field("imageTags")?].into_iter().flatten() {
        if !list.is_list() && !list.is_null() {
            return Err(list.build_error("must be a list of entries like `- name: nginx`"));
        }
        for node in list.get_items() {
            let Some(name) = node.get_field_text("name")? else {
                return Err(node.build_error("has no `name`; write it like `- name: nginx`"));
            };
            let new_repo = node.get_field_text("newName")?.and_then(|name| name.parse().ok());
            let repos = [Reference::parse(name).parse_repo(), new_repo];
            let tag = node.get_field_text("newTag")?;
            let digest = node.get_field_text("digest")?;
            entries.push(ImageEntry { node, name, repos, version: Version { tag, digest } });
        }
    }
    Ok(entries)
}

impl ImageEntry<'_> {
    fn matches_repo(&self, repo: &ImageRepo) -> bool {
        self.repos.iter().flatten().any(|candidate| candidate == repo)
    }

    fn build_field_edit(
        &self,
        key: &'static str,
        value: Option<&str>,
    ) -> Result<Option<Edit>, OperationError> {
        Ok(match (self.node.get_field(key)?, value) {
            (Some(old), Some(value)) => Some(Edit::Set(old.path(), value.to_owned())),
            (None, Some(value)) => Some(Edit::Insert(self.node.path(), key, value.to_owned())),
            (Some(old), None) => Some(Edit::Remove(old.path())),
            (None, None) => None,
        })
    }
}
