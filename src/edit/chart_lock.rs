//! The digest that Helm uses to check that `Chart.lock` is in sync with `Chart.yaml`.

use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::yaml::Node;
use crate::model::OperationError;

/// A dependency as Helm encodes it for the digest, which depends on the order of the fields.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Dependency {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub version: String,
    pub repository: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    condition: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tags: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    enabled: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    import_values: Vec<Value>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub alias: String,
}

impl Dependency {
    pub fn from_node(node: &Node) -> Result<Self, OperationError> {
        let get_text = |key| {
            Ok::<_, OperationError>(node.get_field(key)?.as_ref().map_or_default(normalize_scalar))
        };
        let get_list = |key| {
            Ok::<_, OperationError>(node.get_field(key)?.map_or_default(|list| list.get_items()))
        };
        let mut import_values: Vec<_> =
            get_list("import-values")?.iter().map(Node::to_json).collect();
        import_values.iter_mut().for_each(Value::sort_all_objects);
        Ok(Self {
            name: get_text("name")?,
            version: get_text("version")?,
            repository: get_text("repository")?,
            condition: get_text("condition")?,
            tags: get_list("tags")?.iter().map(normalize_scalar).collect(),
            enabled: ["true", "yes", "y", "on"]
                .contains(&get_text("enabled")?.to_lowercase().as_str()),
            import_values,
            alias: get_text("alias")?,
        })
    }
}

/// Helm loads `1.20` as `1.2`, and replaces each whitespace character with a space.
fn normalize_scalar(node: &Node) -> String {
    let text = node.as_text().unwrap_or_default();
    match text.parse::<f32>() {
        Ok(number) if !node.is_string() && text.contains('.') => number.to_string(),
        _ => text.replace(char::is_whitespace, " "),
    }
}

pub(super) fn compute_digest(required: &[Dependency], locked: &[Dependency]) -> String {
    let json = serde_json::to_string(&[required, locked]).expect("dependencies serialize");
    // Go's encoder escapes these for HTML.
    let json = json.replace('<', r"\u003c").replace('>', r"\u003e").replace('&', r"\u0026");
    format!("sha256:{}", hex::encode(Sha256::digest(json)))
}
