//! Lists the fields that an `apply` changes, for the audit log. The log is permanent, so its
//! entries are bounded in size and omit any value that could be a secret.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::model::{FieldChange, FieldChanges, Resource, is_quotable, is_token, truncate_text};

/// As JSON. A full page of entries must fit in one response.
const MAX_CHANGES_BYTES: usize = 4 << 10;
const MAX_TEXT_CHARS: usize = 256;
const REDACTED: &str = "(value not shown)";

/// `old` is `None` for a new resource.
pub fn list_field_changes(old: Option<&Resource>, new: &Resource) -> FieldChanges {
    let to_json = |resource: &Resource| {
        let mut value = json!(resource);
        // The entry's subject has the resource's ID.
        value["kind"].take();
        value["metadata"]["name"].take();
        value["metadata"]["namespace"].take();
        value
    };
    let mut collector =
        ChangeCollector { is_notifier: matches!(new, Resource::Notifier(_)), changes: Vec::new() };
    collector.compare_values("", &old.map_or_default(to_json), &to_json(new));

    let mut fields = collector.changes;
    // Metadata comes last, so that it cannot displace a change to a gate.
    fields.sort_by_key(|change| change.field.starts_with("metadata."));
    let mut total_bytes = 0;
    let fits_limit = |change: &&FieldChange| {
        total_bytes += json!(change).to_string().len();
        total_bytes <= MAX_CHANGES_BYTES
    };
    let retained_count = fields.iter().take_while(fits_limit).count();
    let omitted_count = fields.split_off(retained_count).len();
    FieldChanges { fields, omitted_count }
}

struct ChangeCollector {
    is_notifier: bool,
    changes: Vec<FieldChange>,
}

impl ChangeCollector {
    /// An absent field is null.
    fn compare_values(&mut self, path: &str, before: &Value, after: &Value) {
        if before == after {
            return;
        }
        let values = [before, after];
        let keys: BTreeSet<_> = values
            .iter()
            .filter_map(|value| value.as_object())
            .flat_map(|map| map.keys())
            .collect();
        let item_count = values.iter().filter_map(|value| value.as_array()).map(Vec::len).max();
        let item_count = item_count.unwrap_or(0);
        if self.is_opaque(path) || (keys.is_empty() && item_count == 0) {
            let [before, after] = values.map(|value| self.format_value(path, value));
            let field = truncate_text(path.to_owned(), MAX_TEXT_CHARS);
            return self.changes.push(FieldChange { field, before, after });
        }
        for key in keys {
            let name = if is_token(key) { "…" } else { key };
            let child_path = format!("{path}{}{name}", if path.is_empty() { "" } else { "." });
            self.compare_values(&child_path, &before[key], &after[key]);
        }
        for index in 0..item_count {
            self.compare_values(&format!("{path}[{index}]"), &before[index], &after[index]);
        }
    }

    /// Whether `path` is a field in which a secret has no recognizable form: an annotation, a
    /// Terraform input or a webhook's URL.
    fn is_opaque(&self, path: &str) -> bool {
        path.starts_with("metadata.annotations.")
            || path.contains("].inputs.")
            || (self.is_notifier && path == "spec.url")
    }

    fn format_value(&self, path: &str, value: &Value) -> Option<String> {
        // The ARN of an SSO role ends with a random suffix, which `is_quotable` rejects.
        let is_subject =
            path.starts_with("authorizedPromoters[") || path.starts_with("spec.members[");
        Some(match value {
            Value::Null => return None,
            _ if self.is_opaque(path) => REDACTED.to_owned(),
            Value::String(text)
                if is_quotable(text) || (is_subject && text.starts_with("arn:")) =>
            {
                truncate_text(text.clone(), MAX_TEXT_CHARS)
            }
            Value::String(_) => REDACTED.to_owned(),
            _ => value.to_string(),
        })
    }
}
