//! Looks up values in a document, with aliases and merge keys resolved.

use std::{fmt, fmt::Display};

use serde_json::Value;
use serde_saphyr::granit_parser::ScalarKind;

use super::{
    Document,
    parse::{NodeKind, ParsedNode, TagKind},
    scalar::is_string_unquoted,
};
use crate::{edit::suggestion::find_closest_match, model::OperationError};

/// A value, with aliases resolved.
#[derive(Clone)]
pub struct Node<'a> {
    document: &'a Document,
    pub(super) id: usize,
    path: NodePath,
}

/// The document index, followed by map keys and list indexes. Remains valid across edits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodePath(pub(super) Vec<String>);

impl NodePath {
    pub(super) fn join(&self, segment: impl Into<String>) -> Self {
        Self(self.0.iter().cloned().chain([segment.into()]).collect())
    }
}

impl Display for NodePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let segments: Vec<_> =
            self.0.iter().skip(1).map(|segment| segment.replace('.', r"\.")).collect();
        if segments.is_empty() {
            f.write_str("the file")
        } else {
            write!(f, "`{}`", segments.join("."))
        }
    }
}

impl<'a> Node<'a> {
    pub(super) fn from_document(document: &'a Document) -> Self {
        Self { document, id: 0, path: NodePath(Vec::new()) }
    }

    pub fn path(&self) -> NodePath {
        self.path.clone()
    }

    pub(super) fn as_parsed(&self) -> &'a ParsedNode {
        &self.document.nodes[self.id]
    }

    pub fn is_map(&self) -> bool {
        matches!(self.as_parsed().kind, NodeKind::Map(_))
    }

    pub fn is_list(&self) -> bool {
        matches!(self.as_parsed().kind, NodeKind::List(_))
    }

    pub fn is_null(&self) -> bool {
        self.as_parsed().is_null()
    }

    /// A scalar's text, even if it would load as a number. `None` for null.
    pub fn as_text(&self) -> Option<&'a str> {
        self.as_parsed().as_scalar().filter(|_| !self.is_null())
    }

    /// Whether every parser loads it as a string.
    pub fn is_string(&self) -> bool {
        let parsed = self.as_parsed();
        parsed.as_scalar().is_some() && parsed.as_plain_scalar().is_none_or(is_string_unquoted)
    }

    /// Empty unless this node is a list.
    pub fn get_items(&self) -> Vec<Self> {
        self.get_first_items(usize::MAX)
    }

    pub fn get_first_items(&self, count: usize) -> Vec<Self> {
        let children = if self.is_list() { self.as_parsed().children.as_slice() } else { &[] };
        children
            .iter()
            .take(count)
            .enumerate()
            .map(|(index, &id)| self.build_child(index.to_string(), id))
            .collect()
    }

    /// All entries of a map, including duplicate keys: explicit entries first, then `<<` merges.
    pub fn get_entries(&self) -> Vec<(&'a str, Self)> {
        let pairs = self.document.get_pairs(self.id);
        pairs.into_iter().map(|pair| (pair.key, self.build_child(pair.key, pair.value))).collect()
    }

    /// Fails on a duplicate key, since parsers differ on which occurrence takes effect.
    pub fn get(&self, key: &str) -> Result<Option<Self>, OperationError> {
        self.find_entry(|candidate| candidate == key)
    }

    /// Like [`Self::get`], but case-insensitive, as Go programs match struct fields.
    pub fn get_field(&self, name: &str) -> Result<Option<Self>, OperationError> {
        self.find_entry(|candidate| candidate.eq_ignore_ascii_case(name))
    }

    /// The text of the field `name`, if it is present and not empty.
    pub fn get_field_text(&self, name: &str) -> Result<Option<&'a str>, OperationError> {
        Ok(self.get_field(name)?.and_then(|field| field.as_text()).filter(|text| !text.is_empty()))
    }

    fn find_entry(&self, is_match: impl Fn(&str) -> bool) -> Result<Option<Self>, OperationError> {
        let pairs = self.document.get_pairs(self.id);
        let mut matching = pairs.iter().filter(|pair| is_match(pair.key));
        let Some(first) = matching.next() else { return Ok(None) };
        match matching.find(|other| other.map == first.map) {
            Some(duplicate) => Err(self
                .build_child(duplicate.key, duplicate.value)
                .build_error("is given twice; keep one")),
            None => Ok(Some(self.build_child(first.key, first.value))),
        }
    }

    /// Descends through `segments`. The inner error names the missing key or index.
    pub fn resolve_path(
        &self,
        segments: &[String],
    ) -> Result<Result<Self, OperationError>, OperationError> {
        let mut node = self.clone();
        for segment in segments {
            let next = if node.is_list() {
                let item = |index: usize| {
                    Some(
                        node.build_child(index.to_string(), *node.as_parsed().children.get(index)?),
                    )
                };
                segment.parse().ok().and_then(item)
            } else {
                node.get(segment)?
            };
            match next {
                Some(next) => node = next,
                None => return Ok(Err(node.build_missing_key_error(segment))),
            }
        }
        Ok(Ok(node))
    }

    fn build_missing_key_error(&self, segment: &str) -> OperationError {
        if self.is_list() {
            let count = self.as_parsed().children.len();
            return self.build_error(format_args!(
                "is a list of length {count} (indexes start at 0) and has no item `{segment}`; correct the key"
            ));
        }
        let keys: Vec<&str> =
            self.document.get_pairs(self.id).iter().map(|pair| pair.key).collect();
        let dotted_key = keys.iter().find(|key| key.split('.').next() == Some(segment)).copied();
        let remedy = match dotted_key.or_else(|| find_closest_match(segment, keys.iter().copied()))
        {
            Some(key) => format!("did you mean {}?", self.path.join(key)),
            None => "add it, or correct the key".to_owned(),
        };
        self.build_error(format_args!("has no key `{segment}`; {remedy}"))
    }

    /// The message has the format "file, line 3: `a.b` `predicate`".
    pub fn build_error(&self, predicate: impl Display) -> OperationError {
        let name = &self.document.name;
        let line = self.as_parsed().line;
        OperationError::terminal(format!("{name}, line {line}: {} {predicate}", self.path))
    }

    /// With aliases and merges expanded. Every scalar but null is a string.
    pub fn to_json(&self) -> Value {
        self.document.expand_to_json(self.id)
    }

    fn build_child(&self, segment: impl Into<String>, id: usize) -> Self {
        Self {
            document: self.document,
            id: self.document.resolve_alias(id),
            path: self.path.join(segment),
        }
    }
}

impl ParsedNode {
    pub(super) fn as_scalar(&self) -> Option<&str> {
        if let NodeKind::Scalar(text, _) = &self.kind { Some(text) } else { None }
    }

    fn as_plain_scalar(&self) -> Option<&str> {
        match &self.kind {
            NodeKind::Scalar(text, ScalarKind::Plain) if self.tag != TagKind::String => Some(text),
            _ => None,
        }
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self.as_plain_scalar(), Some("" | "~" | "null" | "Null" | "NULL"))
    }
}

pub(super) struct Pair<'a> {
    pub key: &'a str,
    pub value: usize,
    /// The map that defines the pair.
    map: usize,
}

impl Document {
    fn resolve_alias(&self, id: usize) -> usize {
        if let NodeKind::Alias(target) = self.nodes[id].kind { target } else { id }
    }

    /// In order of precedence. A key that is not a scalar counts as empty.
    pub(super) fn get_pairs(&self, map: usize) -> Vec<Pair<'_>> {
        let NodeKind::Map(_) = self.nodes[map].kind else { return Vec::new() };
        let mut pairs = Vec::new();
        let mut merged = Vec::new();
        for &[key, value] in self.nodes[map].children.as_chunks().0 {
            let key = &self.nodes[self.resolve_alias(key)];
            if key.as_plain_scalar() != Some("<<") {
                pairs.push(Pair { key: key.as_scalar().unwrap_or_default(), value, map });
                continue;
            }
            let source = self.resolve_alias(value);
            let sources = match self.nodes[source].kind {
                NodeKind::List(_) => self.nodes[source].children.as_slice(),
                _ => &[source],
            };
            merged.extend(
                sources.iter().flat_map(|&source| self.get_pairs(self.resolve_alias(source))),
            );
        }
        pairs.append(&mut merged);
        pairs
    }

    fn expand_to_json(&self, id: usize) -> Value {
        let node = &self.nodes[id];
        match &node.kind {
            NodeKind::Alias(target) => self.expand_to_json(*target),
            NodeKind::Scalar(..) if node.is_null() => Value::Null,
            NodeKind::Scalar(text, _) => (**text).into(),
            NodeKind::List(_) => {
                node.children.iter().map(|&item| self.expand_to_json(item)).collect()
            }
            NodeKind::Map(_) => {
                let mut map = serde_json::Map::new();
                for pair in self.get_pairs(id) {
                    map.entry(pair.key).or_insert_with(|| self.expand_to_json(pair.value));
                }
                map.into()
            }
        }
    }
}
