//! The Kubernetes envelope of a resource: lists, `apiVersion`, `kind` and metadata.

use super::{
    MAX_RESOURCE_BYTES,
    decode::decode_node,
    error::format_suggestion,
    format_resource_size_error,
    problem::FileReport,
    yaml::{Field, NODE_WEIGHT, Node, Value},
};
use crate::model::{API_VERSION, Kind, Name, Resource, quote_value};

const API_VERSIONS: [&str; 2] = [API_VERSION, "kargo.akuity.io/v1alpha1"];
const KINDS: [&str; 8] = [
    "Environment",
    "PromotionPolicy",
    "Promotion",
    "Connection",
    "Receiver",
    "Group",
    "Freeze",
    "Notifier",
];
const SERVER_SIDE_METADATA: [&str; 11] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

fn get_field_text<'a>(object: &'a Node, key: &str) -> Option<&'a str> {
    object.get_field(key)?.node.as_text().map(|text| &**text)
}

/// Appends `document` to `objects`, or its items if it is a list.
pub(super) fn collect_objects(document: &Node, objects: &mut Vec<Node>, report: &mut FileReport) {
    // The output of `towpath get` has `items` and no `kind`.
    let is_list = match get_field_text(document, "kind") {
        Some(kind) => kind.ends_with("List"),
        None => document.get_field("items").is_some(),
    };
    match (&document.value, document.get_field("items").map(|items| &items.node.value)) {
        (Value::Null { .. }, _) => {}
        (Value::Map(_), _) if !is_list => objects.push(document.clone()),
        (_, Some(Value::List(items))) => {
            items.iter().for_each(|i| collect_objects(i, objects, report))
        }
        (_, Some(Value::Null { .. })) => {}
        (Value::Map(_), _) => {
            report.add(document.find_line("items"), "items", "expected a list of resources");
        }
        (Value::Plain(_), _) => report.add(
            document.line,
            "",
            "expected a resource, but YAML reads this as plain text; \
             put an ordinary space after each colon, and start comments with #",
        ),
        _ => {
            report.add(document.line, "", "expected a resource, with apiVersion, kind and metadata")
        }
    }
}

/// None if the object is skipped or has problems.
pub(super) fn decode_resource(object: &Node, report: &mut FileReport) -> Option<Resource> {
    let kind = parse_kind(object, report)?;
    let body = normalize_object(object, kind);
    // Each node is at least two bytes of JSON. Admission checks the exact size; this bounds work.
    if body.compute_weight() > MAX_RESOURCE_BYTES * NODE_WEIGHT / 2 {
        report.add(object.line, "", format_resource_size_error());
        return None;
    }
    match kind {
        Kind::Connection => decode_node(&body, report).map(Resource::Connection),
        Kind::Receiver => decode_node(&body, report).map(Resource::Receiver),
        Kind::Group => decode_node(&body, report).map(Resource::Group),
        Kind::Freeze => decode_node(&body, report).map(Resource::Freeze),
        Kind::Notifier => decode_node(&body, report).map(Resource::Notifier),
        Kind::PromotionPolicy => decode_node(&body, report).map(Resource::PromotionPolicy),
        Kind::Environment => decode_node(&body, report).map(Resource::Environment),
        Kind::Promotion => decode_node(&body, report).map(Resource::Promotion),
    }
}

fn parse_kind(object: &Node, report: &mut FileReport) -> Option<Kind> {
    let mut add_problem =
        |field, message: String| report.add(object.find_line(field), field, message);
    match get_field_text(object, "kind") {
        Some("Namespace") => {}
        Some(kind) if KINDS.contains(&kind) => {
            if !get_field_text(object, "apiVersion")
                .is_some_and(|api_version| API_VERSIONS.contains(&api_version))
            {
                add_problem("apiVersion", format!("must be {}", API_VERSIONS.join(" or ")));
            }
            return kind.parse().ok();
        }
        Some("Secret") => add_problem(
            "kind",
            "Secrets are not stored; write a Connection whose authSecret references the value"
                .into(),
        ),
        Some(kind) => {
            add_problem(
                "kind",
                format!("unknown kind {}; {}", quote_value(kind), format_suggestion(kind, &KINDS)),
            );
        }
        None => add_problem("kind", format!("is required; {}", format_suggestion("", &KINDS))),
    }
    None
}

/// Removes ignored fields from `object`, and sets the default namespace.
fn normalize_object(object: &Node, kind: Kind) -> Node {
    edit_fields(object, |fields| {
        fields.retain(|field| !matches!(&*field.key, "apiVersion" | "kind" | "status"));
        for metadata in fields.iter_mut().filter(|field| &*field.key == "metadata") {
            metadata.node = normalize_metadata(&metadata.node, kind);
        }
    })
}

fn normalize_metadata(metadata: &Node, kind: Kind) -> Node {
    edit_fields(metadata, |fields| {
        fields.retain(|field| !SERVER_SIDE_METADATA.contains(&&*field.key));
        // Annotations affect nothing, and Helm templates often leave them empty.
        fields.retain(|field| !(&*field.key == "annotations" && field.node.is_null()));
        for annotations in fields.iter_mut().filter(|field| &*field.key == "annotations") {
            annotations.node = edit_fields(&annotations.node, |entries| {
                entries.retain(|entry| &*entry.key != LAST_APPLIED && !entry.node.is_null())
            });
        }
        if !kind.can_be_shared() && !fields.iter().any(|field| &*field.key == "namespace") {
            let line = metadata.line;
            let value = Value::Quoted(Name::default_namespace().as_str().into());
            fields.push(Field { key: "namespace".into(), line, node: Node { line, value } });
        }
    })
}

/// Returns a non-mapping unchanged, so that decoding reports the type error.
fn edit_fields(node: &Node, edit: impl FnOnce(&mut Vec<Field>)) -> Node {
    let Some(mut fields) = node.as_map().map(<[Field]>::to_vec) else { return node.clone() };
    edit(&mut fields);
    Node { line: node.line, value: Value::Map(fields.into()) }
}
