//! Parses the input files of `apply`, and records the source line of each field.
//!
//! `yaml` parses text into a tree with line numbers, `document` finds the resources in it, and
//! `decode` deserializes each into the model's serde types, so the fields are declared only once.

pub mod admission;
mod decode;
mod document;
mod error;
mod problem;
#[cfg(test)]
mod tests;
mod yaml;

use std::{collections::HashMap, fmt::Display};

pub use problem::{MAX_PROBLEMS, Problems};

use self::yaml::Node;
use crate::model::{MAX_INPUT_BYTES, ManifestFile, Problem, Resource, ResourceId};

/// The maximum size of one resource, as JSON.
pub const MAX_RESOURCE_BYTES: usize = 48 << 10;

/// Well-formed resources with distinct IDs. [`admission`] does the semantic validation.
#[derive(Debug, Default)]
pub struct Manifests {
    entries: Vec<Entry>,
    index_by_id: HashMap<ResourceId, usize>,
}

#[derive(Debug)]
struct Entry {
    resource: Resource,
    file: String,
    source: Node,
}

/// Fails with every problem found, up to [`MAX_PROBLEMS`]. Input without a resource is a problem.
pub fn parse(files: &[ManifestFile]) -> Result<Manifests, Vec<Problem>> {
    let mut total_bytes = 0;
    for file in files {
        total_bytes += file.text.len();
        if total_bytes > MAX_INPUT_BYTES {
            return Err(vec![Problem::input_too_large(&file.name)]);
        }
    }
    let mut manifests = Manifests::default();
    let mut problems = Problems::default();
    let mut budget = yaml::Budget::default();
    let mut has_objects = false;
    for file in files {
        let mut report = problems.open_report(&file.name);
        let documents = yaml::parse_documents(&file.text, &mut budget, &mut report);
        let mut objects = Vec::new();
        documents
            .iter()
            .for_each(|node| document::collect_objects(node, &mut objects, &mut report));
        has_objects |= !objects.is_empty();
        for source in objects {
            let Some(resource) = document::decode_resource(&source, &mut report) else { continue };
            let id = resource.get_id();
            if let Some(first) = manifests.get_entry(&id) {
                let location =
                    format!("{}:{}", first.file, first.source.find_line("metadata.name"));
                let message = format!("{id} is already defined at {location}; keep one of them");
                report.add(source.find_line("metadata.name"), "metadata.name", message);
                continue;
            }
            manifests.index_by_id.insert(id, manifests.entries.len());
            manifests.entries.push(Entry { resource, file: file.name.clone(), source });
        }
        if budget.is_exhausted() {
            break;
        }
    }
    if !has_objects && problems.is_empty() {
        let file = files.first().map_or("input", |file| &file.name);
        problems.push(Problem::from_file_error(file, "no resources found"));
    }
    problems.into_result(manifests)
}

impl Manifests {
    /// In input order.
    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        self.entries.iter().map(|entry| &entry.resource)
    }

    pub fn contains(&self, id: &ResourceId) -> bool {
        self.index_by_id.contains_key(id)
    }

    /// A problem with `field` (like `spec.subscriptions.upstreamEnvs[0].name`, or empty for the
    /// whole resource), at the line of the longest prefix of that path that exists in the input.
    pub fn build_problem(
        &self,
        resource: &Resource,
        field: &str,
        message: impl Display,
    ) -> Problem {
        let id = resource.get_id();
        let entry = self.get_entry(&id);
        Problem {
            file: entry.map_or_else(|| id.to_string(), |entry| entry.file.clone()),
            line: entry.map(|entry| entry.source.find_line(field)),
            field: (!field.is_empty()).then(|| field.to_owned()),
            message: message.to_string(),
        }
    }

    fn get_entry(&self, id: &ResourceId) -> Option<&Entry> {
        self.index_by_id.get(id).map(|&index| &self.entries[index])
    }
}

/// The message for a resource above [`MAX_RESOURCE_BYTES`].
pub fn format_resource_size_error() -> String {
    format!("a resource can be at most {} KB as JSON; split this one", MAX_RESOURCE_BYTES >> 10)
}
