//! Sets images in a Helm values file.

use super::{
    EditInputs, ValueEdit,
    file_editor::FileEditor,
    reference::Reference,
    yaml::{Document, Edit, Node},
};
use crate::model::{HelmImage, ImageValue, KeyPath, OperationError, RepoPath};

pub(super) fn set_images(
    editor: &mut FileEditor,
    path: &RepoPath,
    targets: &[&HelmImage],
    inputs: &EditInputs,
) -> Result<(), OperationError> {
    let file = editor.open_document(path)?;
    let mut edits = Vec::new();
    for target in targets {
        let image = inputs.require_image(&target.image, path)?;
        let node = find_key(&file, &target.key)?;
        if target.value == ImageValue::Tag {
            reject_stale_digest(&file, target, targets)?;
        }
        let before = node.as_text().filter(|text| !text.is_empty());
        let after = target.value.format_value(&target.image, image, inputs.pin);
        let parse_version = |text: &str| match target.value {
            ImageValue::Image => Reference::parse(text).version.tag.map(str::to_owned),
            ImageValue::Tag => text.split('@').next().map(str::to_owned),
            ImageValue::Digest => None,
        };
        edits.push(Edit::Set(node.path(), after.clone()));
        editor.record_value_edit(ValueEdit {
            file: path.clone(),
            key: canonicalize_key(&target.key),
            artifact: image.repo_url.get_short_name().to_owned(),
            version_before: before.and_then(parse_version),
            version_after: parse_version(&after),
            before: before.map(str::to_owned),
            after,
        });
    }
    editor.save_document(path, file, &edits)
}

/// In charts that accept both, `digest` overrides `tag`, so the old image would stay deployed.
fn reject_stale_digest(
    file: &Document,
    tag_target: &HelmImage,
    targets: &[&HelmImage],
) -> Result<(), OperationError> {
    let mut segments = tag_target.key.segments().to_vec();
    segments.pop();
    segments.push("digest".to_owned());
    let is_digest_targeted = targets.iter().any(|other| other.key.segments() == segments);
    let mut digests =
        file.get_roots().into_iter().filter_map(|root| root.resolve_path(&segments).ok()?.ok());
    match digests
        .find(|digest| !is_digest_targeted && digest.as_text().is_some_and(|text| !text.is_empty()))
    {
        Some(digest) => Err(digest
            .build_error("would keep the old image; empty it, or set it with `value: Digest`")),
        None => Ok(()),
    }
}

/// Helm versions handle multi-document files differently, so only one document may contain `key`.
fn find_key<'a>(file: &'a Document, key: &KeyPath) -> Result<Node<'a>, OperationError> {
    let mut found = None;
    for root in file.get_roots() {
        found = match (found, root.resolve_path(key.segments())?) {
            (Some(Ok(_)), Ok(duplicate)) => {
                return Err(Node::build_error(
                    &duplicate,
                    "is in two documents of the file; keep one",
                ));
            }
            (Some(earlier), Err(_)) => Some(earlier),
            (_, latest) => Some(latest),
        };
    }
    found.unwrap_or_else(|| Err(file.build_error(format_args!("is empty; add the key `{key}`"))))
}

/// Maps `a[0].b` and `a.0.b` to the same string.
fn canonicalize_key(key: &KeyPath) -> String {
    key.segments().iter().map(|segment| segment.replace('.', r"\.")).collect::<Vec<_>>().join(".")
}
