//! Parses YAML into nodes with byte spans.

use std::{collections::HashMap, fmt::Display, ops::Range};

use bytes::Bytes;
use serde_saphyr::granit_parser::{
    Event, Options, Parser, ScalarKind, ScanError, StructureStyle, Tag,
};

use super::Node;
use crate::model::{OperationError, strip_bom};

pub const MAX_BYTES: usize = 8 << 20;
pub const MAX_DEPTH: usize = 128;
/// Like the two limits above, this also applies with all aliases expanded.
pub const MAX_NODES: usize = 400_000;

const BOM: &str = "\u{feff}";

/// A parsed file, which may contain several YAML documents.
pub struct Document {
    /// The name used in error messages.
    pub(super) name: String,
    pub(super) bom: &'static str,
    pub(super) text: String,
    /// `nodes[0]` is the list of documents.
    pub(super) nodes: Vec<ParsedNode>,
}

pub(super) struct ParsedNode {
    pub kind: NodeKind,
    pub tag: TagKind,
    /// Keys and values alternate in a map.
    pub children: Vec<usize>,
    pub parent: usize,
    /// Excludes the anchor and tag. `end` is not meaningful for a block list or map.
    pub span: Range<usize>,
    pub line: usize,
    pub column: usize,
}

pub(super) enum NodeKind {
    Scalar(Box<str>, ScalarKind),
    List(StructureStyle),
    Map(StructureStyle),
    Alias(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TagKind {
    Untagged,
    String,
    Other,
}

#[derive(Clone, Copy, Default)]
struct ExpandedSize {
    node_count: usize,
    byte_count: usize,
    depth: usize,
}

impl Document {
    /// Fails on anything but UTF-8 YAML within the limits, naming `name` and the line.
    pub fn parse(name: impl Display, contents: &[u8]) -> Result<Self, OperationError> {
        if contents.len() > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return Err(OperationError::terminal(format!(
                "{name} is larger than {limit} MiB; split it"
            )));
        }
        let text = str::from_utf8(contents).map_err(|_| {
            OperationError::terminal(format!("{name} is not UTF-8 text; save it as UTF-8"))
        })?;
        let bom = if text.starts_with(BOM) { BOM } else { "" };
        Self::from_text(name, bom, strip_bom(text).to_owned())
    }

    pub(super) fn from_text(
        name: impl Display,
        bom: &'static str,
        text: String,
    ) -> Result<Self, OperationError> {
        let nodes = parse_nodes(&text).map_err(|(line, reason)| {
            OperationError::terminal(format!("{name}, line {line}: {reason}"))
        })?;
        Ok(Self { name: name.to_string(), bom, text, nodes })
    }

    pub fn to_bytes(&self) -> Bytes {
        [self.bom, &self.text].concat().into()
    }

    /// The documents that are not empty.
    pub fn get_roots(&self) -> Vec<Node<'_>> {
        Node::from_document(self).get_items().into_iter().filter(|root| !root.is_null()).collect()
    }

    /// The root map. Fails unless the file has exactly one document and that is a map.
    pub fn require_single_map(&self) -> Result<Node<'_>, OperationError> {
        match self.get_roots().as_slice() {
            [root] if root.is_map() => Ok(root.clone()),
            [] => Err(self.build_error("is empty")),
            [root] => Err(root.build_error("must be a map of keys and values")),
            [_, second, ..] => {
                Err(second.build_error("must be one YAML document; remove the others"))
            }
        }
    }

    /// The message has the format "`name` `predicate`".
    pub fn build_error(&self, predicate: impl Display) -> OperationError {
        OperationError::terminal(format!("{} {predicate}", self.name))
    }

    pub(super) fn has_aliases(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.kind, NodeKind::Alias(_)))
    }

    /// Whether a YAML 1.1 parser could read different keys or values than this parser.
    pub fn is_ambiguous(&self) -> bool {
        self.text.contains(['\u{85}', '\u{2028}', '\u{2029}', '\u{feff}'])
            || self.nodes.iter().any(|node| node.tag == TagKind::Other)
    }
}

impl ParsedNode {
    fn new(kind: NodeKind) -> Self {
        let tag = TagKind::Untagged;
        let children = Vec::new();
        Self { kind, tag, children, parent: 0, span: 0..0, line: 1, column: 0 }
    }
}

impl ExpandedSize {
    fn from_kind(kind: &NodeKind) -> Self {
        let bytes = if let NodeKind::Scalar(text, _) = kind { text.len() } else { 0 };
        Self { node_count: 1, byte_count: bytes, depth: 0 }
    }

    fn add_child(&mut self, child: Self) -> Result<(), String> {
        self.node_count += child.node_count;
        self.byte_count += child.byte_count;
        self.depth = self.depth.max(child.depth + 1);
        if self.depth > MAX_DEPTH {
            return Err(format_depth_error());
        }
        if self.node_count > MAX_NODES || self.byte_count > MAX_BYTES {
            return Err(format_size_error());
        }
        Ok(())
    }
}

fn format_depth_error() -> String {
    format!("values are nested more than {MAX_DEPTH} levels deep; flatten them")
}

fn format_size_error() -> String {
    let mib = MAX_BYTES >> 20;
    format!("with its aliases expanded, the file exceeds {MAX_NODES} values or {mib} MiB; split it")
}

fn describe_scan_error(text: &str, error: &ScanError) -> (usize, String) {
    let line = error.marker().line();
    // A no-break space from pasted text is invisible, and the parser fails on the next line.
    let nbsp_index = text.lines().take(line).position(|text| text.contains(":\u{a0}"));
    match nbsp_index.map(|index| index + 1).filter(|nbsp_line| nbsp_line + 1 >= line) {
        Some(nbsp_line) => {
            (nbsp_line, "invalid YAML: a no-break space follows a colon; retype it".to_owned())
        }
        None => (line, format!("invalid YAML: {}", error.info())),
    }
}

fn parse_nodes(text: &str) -> Result<Vec<ParsedNode>, (usize, String)> {
    let mut options = Options::default();
    // Matches the behavior of Helm and Kustomize.
    options.block_scalar_eof_without_line_feed = true;

    let mut nodes = vec![ParsedNode::new(NodeKind::List(StructureStyle::Block))];
    // With aliases expanded, one for each node.
    let mut sizes = vec![ExpandedSize::from_kind(&nodes[0].kind)];
    let mut open_collections: Vec<(usize, usize)> = Vec::new();
    let mut anchors = HashMap::new();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|error| describe_scan_error(text, &error))?;
        let line = span.start.line();
        let column = span.start.col();
        let bytes = span.byte_range().unwrap_or_default();
        let parent = open_collections.last().map_or_default(|&(id, _)| id);
        let mut add_node = |kind, tag: Option<&Tag>| {
            let tag = match tag {
                None => TagKind::Untagged,
                Some(tag) if tag.is_yaml_core_schema_tag("str") => TagKind::String,
                Some(_) => TagKind::Other,
            };
            let span = bytes.clone();
            sizes.push(ExpandedSize::from_kind(&kind));
            nodes.push(ParsedNode { tag, parent, span, line, column, ..ParsedNode::new(kind) });
            nodes.len() - 1
        };
        let finished = match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => Some((
                add_node(NodeKind::Scalar(Box::from(&*value), style.kind()), tag.as_deref()),
                anchor_id,
            )),
            Event::Alias { anchor_id, .. } => {
                let recursion_error =
                    || (line, "an alias refers to the value that contains it".to_owned());
                let target = *anchors.get(&anchor_id).ok_or_else(recursion_error)?;
                let id = add_node(NodeKind::Alias(target), None);
                sizes[id] = sizes[target];
                Some((id, 0))
            }
            Event::SequenceStart { style, anchor_id, tag, .. } => {
                open_collections.push((add_node(NodeKind::List(style), tag.as_deref()), anchor_id));
                None
            }
            Event::MappingStart { style, anchor_id, tag, .. } => {
                open_collections.push((add_node(NodeKind::Map(style), tag.as_deref()), anchor_id));
                None
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                open_collections.pop().inspect(|&(id, _)| nodes[id].span.end = bytes.end)
            }
            _ => None,
        };
        if open_collections.len() > MAX_DEPTH {
            return Err((line, format_depth_error()));
        }
        if nodes.len() > MAX_NODES {
            return Err((line, format_size_error()));
        }
        if let Some((id, anchor)) = finished {
            anchors.insert(anchor, id);
            let parent = nodes[id].parent;
            let size = sizes[id];
            nodes[parent].children.push(id);
            sizes[parent].add_child(size).map_err(|reason| (line, reason))?;
        }
    }
    Ok(nodes)
}
