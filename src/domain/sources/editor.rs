//! Sets values in one source, preserving its other fields.

use serde_json::{Value, json};

use super::SourceChange;
use crate::model::{Image, ImageRepo, ImageValue, KeyPath, PinMode};

/// Edits one source and records the differences from its original value.
pub(super) struct SourceEditor {
    /// Such as `spec.sources[1]`.
    pub path: String,
    pub source: Value,
    pub changes: Vec<SourceChange>,
}

impl SourceEditor {
    fn record_change(&mut self, field: &str, before: Option<&str>, after: &str) {
        let field = format!("{}.{field}", self.path);
        let before = match self.changes.iter().position(|change| change.field == field) {
            Some(_) if before == Some(after) => return,
            Some(index) => self.changes.remove(index).before,
            None => before.map(str::to_owned),
        };
        if before.as_deref() != Some(after) {
            self.changes.push(SourceChange { field, before, after: after.to_owned() });
        }
    }

    fn get_list(&self, tool: &str, name: &str) -> Vec<Value> {
        self.source[tool][name].as_array().cloned().unwrap_or_default()
    }

    fn set_list(&mut self, tool: &str, name: &str, items: Vec<Value>) {
        if !self.source[tool].is_object() {
            self.source[tool] = json!({});
        }
        self.source[tool][name] = items.into();
    }

    pub fn set_target_revision(&mut self, revision: &str) {
        let before = std::mem::replace(&mut self.source["targetRevision"], revision.into());
        self.record_change("targetRevision", before.as_str(), revision);
    }

    /// An override has the form `[name=]newName[:tag][@digest]`. Either name can match `repo`, and
    /// both are preserved.
    pub fn set_image(&mut self, repo: &ImageRepo, image: &Image, pin: PinMode) {
        let reference = ImageValue::Image.format_value(repo, image, pin);
        let version = &reference[repo.to_string().len()..];
        let is_repo = |name: &str| strip_version(name).parse().is_ok_and(|r: ImageRepo| r == *repo);
        let mut overrides = self.get_list("kustomize", "images");
        let mut has_override = false;
        for entry in &mut overrides {
            let Some(before) = entry.as_str().filter(|text| text.split('=').any(is_repo)) else {
                continue;
            };
            let (rename, new) = before.split_at(before.find('=').map_or_default(|index| index + 1));
            let after = format!("{rename}{}{version}", strip_version(new));
            let name = strip_version(rename.strip_suffix('=').unwrap_or(new));
            self.record_change(&format!("kustomize.images[{name}]"), Some(before), &after);
            *entry = after.into();
            has_override = true;
        }
        if !has_override {
            self.record_change(&format!("kustomize.images[{repo}]"), None, &reference);
            overrides.push(reference.into());
        }
        self.set_list("kustomize", "images", overrides);
    }

    pub fn set_parameter(&mut self, key: &KeyPath, value: &str) {
        let get_name =
            |parameter: &Value| parameter["name"].as_str().unwrap_or_default().to_owned();
        let canonical_name = format_parameter_name(key);
        let is_key = |parameter: &Value| {
            let name = get_name(parameter);
            name == canonical_name
                || name.parse().is_ok_and(|parsed_key: KeyPath| parsed_key == *key)
        };
        let mut parameters = self.get_list("helm", "parameters");
        if !parameters.iter().any(is_key) {
            parameters.push(json!({ "name": canonical_name }));
        }
        for parameter in parameters.iter_mut().filter(|parameter| is_key(parameter)) {
            let field = format!("helm.parameters[{}]", get_name(parameter));
            self.record_change(&field, parameter["value"].as_str(), value);
            // Without forceString, Helm reads a tag such as 20240115 as a number.
            if parameter["value"] == value && parameter["forceString"] != true {
                self.record_change(&format!("{field}.forceString"), Some("false"), "true");
            }
            parameter["value"] = value.into();
            parameter["forceString"] = true.into();
        }
        self.set_list("helm", "parameters", parameters);
    }
}

/// A colon starts a tag only after the last slash; before it, a port.
fn strip_version(reference: &str) -> &str {
    let name = reference.split('@').next().unwrap_or_default();
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name)
}

/// Formats `key` in `helm --set` syntax. Helm parses `a.0` as a map, which would replace the list.
fn format_parameter_name(key: &KeyPath) -> String {
    let mut name = String::new();
    for step in key.segments() {
        if !name.is_empty() && step.bytes().all(|byte| byte.is_ascii_digit()) {
            name += &format!("[{step}]");
            continue;
        }
        if !name.is_empty() {
            name.push('.');
        }
        for c in step.chars() {
            name.extend(r"\.[],=".contains(c).then_some('\\'));
            name.push(c);
        }
    }
    name
}
