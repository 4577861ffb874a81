//! Compares the loaded values of two documents, without expanding either in memory.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Document, NodePath, parse::NodeKind};

/// The expected value at a path. `None` means that the path is removed.
pub(super) type ExpectedValue = (NodePath, Option<Value>);

/// The first path at which `edited` differs from `original` with `expected_values` applied.
pub(super) fn find_difference(
    original: &Document,
    expected_values: &[ExpectedValue],
    edited: &Document,
) -> Option<NodePath> {
    let expected_values: Vec<_> = expected_values
        .iter()
        .map(|(node_path, value)| (&node_path.0[..], value.as_ref()))
        .collect();
    let [original, edited] = [original, edited].map(|document| Some(ValueRef::Parsed(document, 0)));
    let mut segments = find_difference_path(original, &expected_values, edited)?;
    segments.reverse();
    Some(NodePath(segments))
}

#[derive(Clone, Copy)]
enum ValueRef<'a> {
    Parsed(&'a Document, usize),
    Json(&'a Value),
}

/// One level of a value, with aliases and merges resolved. Every scalar but null is text.
enum Level<'a> {
    Scalar(Option<&'a str>),
    List(Vec<ValueRef<'a>>),
    Map(BTreeMap<&'a str, ValueRef<'a>>),
}

impl<'a> ValueRef<'a> {
    fn resolve_level(self) -> Level<'a> {
        match self {
            Self::Json(Value::Array(items)) => Level::List(items.iter().map(Self::Json).collect()),
            Self::Json(Value::Object(map)) => {
                Level::Map(map.iter().map(|(key, value)| (&**key, Self::Json(value))).collect())
            }
            Self::Json(scalar) => Level::Scalar(scalar.as_str()),
            Self::Parsed(document, id) => {
                let node = &document.nodes[id];
                let child = |id| Self::Parsed(document, id);
                match node.kind {
                    NodeKind::Alias(target) => child(target).resolve_level(),
                    NodeKind::Scalar(..) => {
                        Level::Scalar(node.as_scalar().filter(|_| !node.is_null()))
                    }
                    NodeKind::List(_) => {
                        Level::List(node.children.iter().copied().map(child).collect())
                    }
                    NodeKind::Map(_) => {
                        let mut map = BTreeMap::new();
                        for pair in document.get_pairs(id) {
                            map.entry(pair.key).or_insert(child(pair.value));
                        }
                        Level::Map(map)
                    }
                }
            }
        }
    }
}

/// Returns the segments innermost first. Paths in `expected_values` are relative to this value.
fn find_difference_path<'a>(
    original: Option<ValueRef<'a>>,
    expected_values: &[(&'a [String], Option<&'a Value>)],
    edited: Option<ValueRef<'a>>,
) -> Option<Vec<String>> {
    let replaced = expected_values.iter().rfind(|(segments, _)| segments.is_empty());
    let expected = replaced.map_or(original, |(_, value)| value.map(ValueRef::Json));
    let Some((expected, actual)) = expected.zip(edited) else {
        return (expected.is_some() || edited.is_some()).then(Vec::new);
    };
    let nested_values = || {
        expected_values
            .iter()
            .filter_map(|(segments, value)| Some((segments.split_first()?, *value)))
    };
    let compare_child = |segment: &str,
                         expected: Option<&ValueRef<'a>>,
                         actual: Option<&ValueRef<'a>>| {
        let child_values = nested_values().filter(|((first, _), _)| *first == segment);
        let child_values: Vec<_> = child_values.map(|((_, rest), value)| (rest, value)).collect();
        let mut segments = find_difference_path(expected.copied(), &child_values, actual.copied())?;
        segments.push(segment.to_owned());
        Some(segments)
    };
    match (expected.resolve_level(), actual.resolve_level()) {
        (Level::Scalar(a), Level::Scalar(b)) => {
            (a != b || nested_values().next().is_some()).then(Vec::new)
        }
        // Includes the index one past the end, where an appended item may be expected.
        (Level::List(a), Level::List(b)) => (0..=a.len().max(b.len()))
            .find_map(|index| compare_child(&index.to_string(), a.get(index), b.get(index))),
        (Level::Map(a), Level::Map(b)) => {
            let expected_keys = nested_values().map(|((first, _), _)| first.as_str());
            let keys: BTreeSet<&str> =
                a.keys().chain(b.keys()).copied().chain(expected_keys).collect();
            keys.into_iter().find_map(|key| compare_child(key, a.get(key), b.get(key)))
        }
        _ => Some(Vec::new()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn accepts_only_expected_change() {
        let original = "base: &b {tag: a}\napp: {<<: *b, ports: [1]}\nnone:\n";
        let replace = |from, to| original.replace(from, to);
        for (path, value, edited, expected_path) in [
            ("app.ports.0", Some(json!("2")), replace("[1]", "['2']"), None),
            ("app.ports.1", Some(json!({"a": "b"})), replace("[1]", "[1, {a: b}]"), None),
            ("app.ports", None, replace(", ports: [1]", ""), None),
            ("app.tag", Some(json!("c")), replace("*b,", "*b, tag: c,"), None),
            ("base.tag", Some(json!("c")), replace("tag: a", "tag: c"), Some("`app.tag`")),
            ("app.ports.1", Some(json!("2")), original.into(), Some("`app.ports.1`")),
            ("app.new", Some(json!("2")), original.into(), Some("`app.new`")),
            ("none.new", Some(json!("2")), original.into(), Some("`none`")),
            ("app.ports", None, original.into(), Some("`app.ports`")),
            ("app.ports.0", Some(json!("1")), replace("none:", "none: ''"), Some("`none`")),
            ("app.ports.0", Some(json!("1")), replace("none:\n", ""), Some("`none`")),
        ] {
            let parse = |text: &str| Document::parse("a.yaml", text.as_bytes()).unwrap();
            let node_path =
                NodePath(["0"].into_iter().chain(path.split('.')).map(Into::into).collect());
            let actual = find_difference(&parse(original), &[(node_path, value)], &parse(&edited));
            assert_eq!(
                actual.map(|node_path| node_path.to_string()).as_deref(),
                expected_path,
                "{edited}"
            );
        }
    }
}
