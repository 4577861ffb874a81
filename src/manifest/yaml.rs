//! Parses YAML or JSON into a tree that keeps line numbers and the source text of scalars.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde::de::IgnoredAny;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::problem::FileReport;
use crate::model::{quote_value, strip_bom};

const MAX_DEPTH: u32 = 64;
/// The fixed weight of a node, which is added to its text length in bytes.
pub(super) const NODE_WEIGHT: usize = 16;
/// For the whole input with its aliases expanded: a million values, or 16 MB of text.
const MAX_WEIGHT: usize = 16 << 20;

/// Cheap to clone: an alias shares its anchor's data.
#[derive(Debug, Clone)]
pub(super) struct Node {
    pub line: u64,
    pub value: Value,
}

#[derive(Debug, Clone)]
pub(super) enum Value {
    /// `is_blank` is false if the source has `null` or `~`.
    Null {
        is_blank: bool,
    },
    /// Unquoted, so it may represent a boolean.
    Plain(Arc<str>),
    Quoted(Arc<str>),
    List(Arc<[Node]>),
    Map(Arc<[Field]>),
}

#[derive(Debug, Clone)]
pub(super) struct Field {
    pub key: Arc<str>,
    pub line: u64,
    pub node: Node,
}

impl Node {
    pub fn as_text(&self) -> Option<&Arc<str>> {
        match &self.value {
            Value::Plain(text) | Value::Quoted(text) => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null { .. })
    }

    /// Whether this node or a descendant is a null that is not spelled out.
    pub fn has_blank_value(&self) -> bool {
        match &self.value {
            Value::Null { is_blank } => *is_blank,
            Value::Plain(_) | Value::Quoted(_) => false,
            Value::List(items) => items.iter().any(Self::has_blank_value),
            Value::Map(fields) => fields.iter().any(|field| field.node.has_blank_value()),
        }
    }

    pub fn as_list(&self) -> Option<&[Node]> {
        if let Value::List(items) = &self.value { Some(items) } else { None }
    }

    pub fn as_map(&self) -> Option<&[Field]> {
        if let Value::Map(fields) = &self.value { Some(fields) } else { None }
    }

    pub fn get_field(&self, key: &str) -> Option<&Field> {
        self.as_map()?.iter().find(|field| &*field.key == key)
    }

    /// The line of the last segment of `path` (`a.b[0].c`) that exists.
    pub fn find_line(&self, path: &str) -> u64 {
        let mut node = self;
        let mut line = self.line;
        for segment in path.split(['.', '[', ']']).filter(|segment| !segment.is_empty()) {
            let item = || node.as_list()?.get(segment.parse::<usize>().ok()?);
            (node, line) = match (node.get_field(segment), item()) {
                (Some(field), _) => (&field.node, field.line),
                (None, Some(item)) => (item, item.line),
                (None, None) => break,
            };
        }
        line
    }

    /// Unquoted text is a number or boolean only in canonical JSON form: `1.20` and `no` are text.
    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null { .. } => serde_json::Value::Null,
            Value::Plain(text) => serde_json::from_str::<serde_json::Value>(text)
                .ok()
                .filter(|typed| serde_json::to_string(typed).is_ok_and(|json| json == **text))
                .unwrap_or_else(|| (**text).into()),
            Value::Quoted(text) => (**text).into(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(fields) => fields.iter().map(|f| (&*f.key, f.node.to_json())).collect(),
        }
    }

    /// The size of the tree with its aliases expanded.
    pub fn compute_weight(&self) -> usize {
        NODE_WEIGHT
            + match &self.value {
                Value::Null { .. } => 0,
                Value::Plain(text) | Value::Quoted(text) => text.len(),
                Value::List(items) => items.iter().map(Self::compute_weight).sum(),
                Value::Map(fields) => {
                    fields.iter().map(|f| f.key.len() + f.node.compute_weight()).sum()
                }
            }
    }

    fn compute_depth(&self) -> u32 {
        match &self.value {
            Value::List(items) => 1 + items.iter().map(Self::compute_depth).max().unwrap_or(0),
            Value::Map(fields) => {
                1 + fields.iter().map(|f| f.node.compute_depth()).max().unwrap_or(0)
            }
            _ => 0,
        }
    }
}

/// The total weight parsed so far, across all files.
#[derive(Default)]
pub(super) struct Budget(usize);

impl Budget {
    pub fn is_exhausted(&self) -> bool {
        self.0 > MAX_WEIGHT
    }
}

/// The documents of one file, up to its first syntax error.
pub(super) fn parse_documents(
    text: &str,
    budget: &mut Budget,
    report: &mut FileReport,
) -> Vec<Node> {
    let text = strip_bom(text);
    let mut builder = TreeBuilder {
        budget,
        report,
        open_collections: Vec::new(),
        anchors: HashMap::new(),
        documents: Vec::new(),
    };
    let mut line_offset = 0;
    for chunk in split_json(text).unwrap_or_else(|| vec![text]) {
        if let Err((line, message)) = builder.parse_chunk(chunk, line_offset) {
            builder.report.add(line, "", message);
            break;
        }
        line_offset += chunk.matches('\n').count() as u64;
    }
    builder.documents
}

/// Splits JSON objects concatenated without `---`, as `jq` prints them. Each is also valid YAML.
fn split_json(text: &str) -> Option<Vec<&str>> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let mut chunks = Vec::new();
    let mut start = 0;
    while let Some(value) = stream.next() {
        value.ok()?;
        chunks.push(&text[start..stream.byte_offset()]);
        start = stream.byte_offset();
    }
    Some(chunks)
}

/// A list or mapping whose end has not been read. A mapping's keys and values alternate.
struct OpenCollection {
    line: u64,
    anchor: usize,
    children: Vec<Node>,
}

struct TreeBuilder<'a, 'r> {
    budget: &'a mut Budget,
    report: &'a mut FileReport<'r>,
    open_collections: Vec<OpenCollection>,
    anchors: HashMap<usize, Node>,
    documents: Vec<Node>,
}

impl TreeBuilder<'_, '_> {
    fn parse_chunk(&mut self, text: &str, line_offset: u64) -> Result<(), (u64, String)> {
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| {
                let line = line_offset + error.marker().line() as u64;
                let info = error.info().to_string();
                let needs_quoting_hint = ["flow", "alias"].iter().any(|word| info.contains(word));
                let hint = if needs_quoting_hint {
                    "; a value with {, [ or a leading * needs quotes"
                } else {
                    ""
                };
                (line, format!("not valid YAML or JSON: {info}{hint}"))
            })?;
            let line = line_offset + span.start.line() as u64;
            self.handle_event(event, line).map_err(|message| (line, message))?;
        }
        Ok(())
    }

    fn handle_event(&mut self, event: Event, line: u64) -> Result<(), String> {
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema()) {
            return Err("YAML tags are not supported; quote a value that starts with !".into());
        }
        match event {
            Event::DocumentStart { .. } => self.anchors = HashMap::new(),
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                self.consume_budget(NODE_WEIGHT + value.len(), 0)?;
                let is_text = tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let value = match &*value {
                    text if is_text || !matches!(style, ScalarStyle::Plain { .. }) => {
                        Value::Quoted(text.into())
                    }
                    "" | "~" | "null" | "Null" | "NULL" => Value::Null {
                        is_blank: matches!(style, ScalarStyle::Plain { implicit: true, .. }),
                    },
                    text => Value::Plain(text.into()),
                };
                self.attach_node(Node { line, value }, anchor_id);
            }
            Event::Alias { anchor_id, .. } => {
                let node = self.anchors.get(&anchor_id).cloned();
                let node =
                    node.ok_or("an alias cannot be used inside the value that it refers to")?;
                self.consume_budget(node.compute_weight(), node.compute_depth())?;
                self.attach_node(Node { line, ..node }, 0);
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                self.consume_budget(NODE_WEIGHT, 1)?;
                self.open_collections.push(OpenCollection {
                    line,
                    anchor: anchor_id,
                    children: Vec::new(),
                });
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(OpenCollection { line, anchor, children }) = self.open_collections.pop()
                else {
                    return Ok(());
                };
                let value = match event {
                    Event::SequenceEnd { .. } => Value::List(children.into()),
                    _ => Value::Map(self.build_fields(&children).into()),
                };
                self.attach_node(Node { line, value }, anchor);
            }
            _ => {}
        }
        Ok(())
    }

    fn consume_budget(&mut self, weight: usize, depth: u32) -> Result<(), String> {
        self.budget.0 += weight;
        if self.budget.is_exhausted() {
            let limit = MAX_WEIGHT >> 20;
            return Err(format!(
                "with aliases expanded, the input is over a million values or {limit} MB"
            ));
        }
        if self.open_collections.len() as u32 + depth > MAX_DEPTH {
            return Err(format!("values are nested more than {MAX_DEPTH} levels deep"));
        }
        Ok(())
    }

    fn attach_node(&mut self, node: Node, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        self.open_collections
            .last_mut()
            .map_or(&mut self.documents, |parent| &mut parent.children)
            .push(node);
    }

    /// A mapping's explicit fields, then the fields merged by `<<` that it does not override.
    fn build_fields(&mut self, children: &[Node]) -> Vec<Field> {
        let mut fields = Vec::new();
        let mut inherited = Vec::new();
        let mut keys = HashSet::new();
        for [key, node] in children.as_chunks().0 {
            match key.as_text() {
                None => self.report.add(key.line, "", "a key must be text; is this a template?"),
                Some(text) if &**text == "<<" => {
                    for base in node.as_list().unwrap_or(std::slice::from_ref(node)) {
                        match base.as_map() {
                            Some(fields) => inherited.extend(fields),
                            None => self.report.add(key.line, "", "<< merges only mappings"),
                        }
                    }
                }
                Some(text) if keys.insert(text) => {
                    fields.push(Field { key: text.clone(), line: key.line, node: node.clone() });
                }
                Some(text) => {
                    let message = format!(
                        "the key {} is given twice; remove one, or put --- between resources",
                        quote_value(text)
                    );
                    self.report.add(key.line, "", message);
                }
            }
        }
        fields.extend(inherited.into_iter().filter(|field| keys.insert(&field.key)).cloned());
        fields
    }
}
