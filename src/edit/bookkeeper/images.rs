//! Kustomize's image substitution, applied to rendered objects.

use std::collections::BTreeMap;

use crate::{
    edit::{
        reference::{Reference, Version},
        yaml::{Document, Edit, Node},
    },
    model::{ImageRepo, OperationError},
};

/// The reference to record for each repository.
pub(super) type Substitutions = BTreeMap<ImageRepo, String>;

/// Returns the substituted repositories that `file` uses. Image names are kept as written.
pub(super) fn substitute_images(
    file: &mut Document,
    substitutions: &Substitutions,
) -> Result<Vec<ImageRepo>, OperationError> {
    let mut used_repos = Vec::new();
    let mut edits = Vec::new();
    for (node, old) in find_references(file) {
        let Some((repo, new)) =
            old.parse_repo().and_then(|repo| substitutions.get_key_value(&repo))
        else {
            continue;
        };
        let new = Reference { name: old.name, version: Reference::parse(new).version };
        edits.push(Edit::Set(node.path(), new.to_string()));
        used_repos.push(repo.clone());
    }
    file.apply_edits(&edits)?;
    Ok(used_repos)
}

pub(super) fn iter_image_versions(
    file: &Document,
) -> impl Iterator<Item = (ImageRepo, Version<'_>)> {
    find_references(file)
        .into_iter()
        .filter_map(|(_, image)| Some((image.parse_repo()?, image.version)))
}

fn find_references(file: &Document) -> Vec<(Node<'_>, Reference<'_>)> {
    let mut image_nodes = Vec::new();
    file.get_roots().iter().for_each(|root| collect_image_nodes(root, &mut image_nodes));
    image_nodes
        .into_iter()
        .filter_map(|node| node.as_text().map(|text| (node, Reference::parse(text))))
        .collect()
}

/// Containers and image volumes at any depth, so that custom workloads are covered too.
fn collect_image_nodes<'a>(node: &Node<'a>, image_nodes: &mut Vec<Node<'a>>) {
    let entries = node.get_entries();
    // A CRD's schema can have a `containers` key that is not a container list.
    if entries
        .iter()
        .any(|(key, kind)| *key == "kind" && kind.as_text() == Some("CustomResourceDefinition"))
    {
        return;
    }
    for (key, value) in entries {
        let images = || value.get_items().into_iter().flat_map(|item| get_child(&item, "image"));
        match key {
            "containers" | "initContainers" => image_nodes.extend(images()),
            "volumes" => {
                image_nodes.extend(images().flat_map(|image| get_child(&image, "reference")))
            }
            _ => {}
        }
        collect_image_nodes(&value, image_nodes);
    }
    node.get_items().iter().for_each(|item| collect_image_nodes(item, image_nodes));
}

fn get_child<'a>(map: &Node<'a>, key: &str) -> Option<Node<'a>> {
    map.get_entries().into_iter().find_map(|(other, value)| (other == key).then_some(value))
}
