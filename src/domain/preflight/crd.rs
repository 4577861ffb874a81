//! Finds CustomResourceDefinition changes that could make stored objects unreadable or invalid.

use std::collections::BTreeSet;

use serde_json::Value;

const LOWER_BOUNDS: [&str; 4] = ["minimum", "minLength", "minItems", "minProperties"];
const UPPER_BOUNDS: [&str; 4] = ["maximum", "maxLength", "maxItems", "maxProperties"];

/// Keywords whose absence means false.
const BOOLEAN_KEYWORDS: [&str; 7] = [
    "exclusiveMaximum",
    "exclusiveMinimum",
    "nullable",
    "uniqueItems",
    "x-kubernetes-embedded-resource",
    "x-kubernetes-int-or-string",
    "x-kubernetes-preserve-unknown-fields",
];

/// No change to these keywords is known to be safe. Together with the other keywords in this module
/// and the documentation keywords, they are all that the API server stores of a schema.
const IMMUTABLE_KEYWORDS: [&str; 13] = [
    "type",
    "default",
    "pattern",
    "format",
    "multipleOf",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "x-kubernetes-list-map-keys",
    "x-kubernetes-list-type",
    "x-kubernetes-map-type",
    "x-kubernetes-validations",
];

pub(super) fn find_unsafe_changes(live: &Value, new: &Value) -> Vec<String> {
    let mut problems = Vec::new();
    let before = &live["spec"]["scope"];
    let after = &new["spec"]["scope"];
    if before != after {
        problems.push(format!("its scope changes from {before} to {after}"));
    }
    for stored_version in
        as_items(&live["status"]["storedVersions"]).iter().filter_map(Value::as_str)
    {
        if iter_versions(new).all(|(name, _)| name != stored_version) {
            problems.push(format!(
                "version {stored_version} is removed, though objects may be stored in it"
            ));
        }
    }
    for (name, before) in iter_versions(live) {
        for (_, after) in iter_versions(new).filter(|(other, _)| *other == name) {
            let changes = SchemaComparison::compare_versions(before, after, RemovalPolicy::Report);
            problems.extend(changes.iter().map(|change| format!("in {name}, {change}")));
        }
    }
    if new["spec"]["conversion"]["strategy"] != "Webhook" {
        let existing_problems = compare_served_versions(live);
        problems.extend(
            compare_served_versions(new).into_iter().filter(|new| !existing_problems.contains(new)),
        );
    }
    problems
}

/// Without a conversion webhook, the same stored object is served as every version.
fn compare_served_versions(crd: &Value) -> Vec<String> {
    let mut served: Vec<_> =
        iter_versions(crd).filter(|(_, version)| version["served"] == true).collect();
    served.sort_by_key(|(name, _)| get_version_priority(name));
    let mut problems = Vec::new();
    for (index, (newer, after)) in served.iter().enumerate() {
        for (older, before) in &served[..index] {
            let changes = SchemaComparison::compare_versions(before, after, RemovalPolicy::Ignore);
            problems
                .extend(changes.iter().map(|change| format!("from {older} to {newer}, {change}")));
        }
    }
    problems
}

/// Kubernetes' version order: alpha, then beta, then stable, each sorted numerically.
fn get_version_priority(version: &str) -> (u8, Vec<u32>) {
    let level = ["alpha", "beta"].iter().position(|label| version.contains(label)).unwrap_or(2);
    let numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
    (level as u8, numbers.collect())
}

fn as_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn iter_versions(crd: &Value) -> impl Iterator<Item = (&str, &Value)> {
    as_items(&crd["spec"]["versions"]).iter().filter_map(|v| Some((v["name"].as_str()?, v)))
}

/// `1` and `1.0` are equal, as the API server may return either.
pub(super) fn is_equivalent(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_equivalent(a, b))
        }
        (Value::Object(_), Value::Object(_)) => {
            collect_keys(a, b).iter().all(|k| is_equivalent(&a[k], &b[k]))
        }
        _ => a == b,
    }
}

fn collect_keys<'a>(a: &'a Value, b: &'a Value) -> BTreeSet<&'a str> {
    [a, b].into_iter().filter_map(Value::as_object).flatten().map(|(key, _)| &**key).collect()
}

#[derive(PartialEq)]
enum RemovalPolicy {
    Report,
    Ignore,
}

struct SchemaComparison {
    removal_policy: RemovalPolicy,
    changes: Vec<String>,
}

impl SchemaComparison {
    fn compare_versions(
        before: &Value,
        after: &Value,
        removal_policy: RemovalPolicy,
    ) -> Vec<String> {
        let mut comparison = Self { removal_policy, changes: Vec::new() };
        let [before, after] = [before, after].map(|version| &version["schema"]["openAPIV3Schema"]);
        comparison.visit_schema("", before, after);
        comparison.changes
    }

    fn visit_schema(&mut self, path: &str, old: &Value, new: &Value) {
        let child_path =
            |name: &str| format!("{path}{}{name}", if path.is_empty() { "" } else { "." });
        let subject = if path.is_empty() { "the object" } else { path };
        self.changes
            .extend(find_restrictions(old, new).iter().map(|change| format!("{subject} {change}")));
        for name in as_items(&new["required"])
            .iter()
            .filter(|name| !as_items(&old["required"]).contains(name))
        {
            self.changes.push(format!(
                "{} becomes required",
                child_path(name.as_str().unwrap_or_default())
            ));
        }
        for (name, before) in old["properties"].as_object().into_iter().flatten() {
            match new["properties"].get(name) {
                Some(after) => self.visit_schema(&child_path(name), before, after),
                None if self.removal_policy == RemovalPolicy::Report => {
                    self.changes.push(format!("{} is removed", child_path(name)));
                }
                None => {}
            }
        }
        for (keyword, suffix) in [("items", "[*]"), ("additionalProperties", ".*")] {
            match (&old[keyword], &new[keyword]) {
                (old @ Value::Object(_), new @ Value::Object(_)) => {
                    self.visit_schema(&format!("{path}{suffix}"), old, new)
                }
                (old, new) if is_equivalent(old, new) => {}
                _ => self.changes.push(format!("{subject} changes its {keyword}")),
            }
        }
    }
}

/// Compares only the keywords of `old` and `new` themselves, not their subschemas.
fn find_restrictions(old: &Value, new: &Value) -> Vec<String> {
    let mut problems = Vec::new();
    let change = |keyword: &str| match (&old[keyword], &new[keyword]) {
        (Value::Null, after) => format!("gains {keyword} {:.80}", after.to_string()),
        (before, Value::Null) => format!("loses {keyword} {:.80}", before.to_string()),
        (before, after) => {
            format!(
                "changes {keyword} from {:.80} to {:.80}",
                before.to_string(),
                after.to_string()
            )
        }
    };
    for keyword in IMMUTABLE_KEYWORDS {
        // The API server drops an empty array or string, except as a default.
        let normalize = |schema: &'_ Value| match &schema[keyword] {
            value
                if keyword != "default"
                    && (value == "" || value.as_array().is_some_and(Vec::is_empty)) =>
            {
                Value::Null
            }
            value => value.clone(),
        };
        problems
            .extend((!is_equivalent(&normalize(old), &normalize(new))).then(|| change(keyword)));
    }
    problems.extend(
        BOOLEAN_KEYWORDS
            .into_iter()
            .filter(|flag| (old[flag] == true) != (new[flag] == true))
            .map(change),
    );
    for (bounds, sign) in [(LOWER_BOUNDS, 1.0), (UPPER_BOUNDS, -1.0)] {
        let strictness = |bound: &Value| bound.as_f64().map(|number| number * sign);
        let is_tighter = |bound: &&str| strictness(&new[bound]) > strictness(&old[bound]);
        problems.extend(bounds.into_iter().filter(is_tighter).map(change));
    }
    let before = as_items(&old["enum"]);
    let after = as_items(&new["enum"]);
    if before.is_empty() && !after.is_empty() {
        problems.push(change("enum"));
    }
    let removed_values = before
        .iter()
        .filter(|value| !after.is_empty() && !after.iter().any(|v| is_equivalent(v, value)));
    problems
        .extend(removed_values.map(|value| format!("no longer allows {:.80}", value.to_string())));
    problems
}
