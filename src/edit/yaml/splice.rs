//! Computes the byte range and replacement text of an edit, matching the file's existing layout.

use std::ops::Range;

use serde_saphyr::granit_parser::{ScalarKind, StructureStyle};

use super::{
    Document,
    change::Item,
    parse::{NodeKind, ParsedNode},
    scalar::format_scalar,
};

const LINE_BREAKS: [char; 2] = ['\r', '\n'];

pub(super) struct Splice {
    pub range: Range<usize>,
    pub text: String,
}

impl Splice {
    fn insert(offset: usize, text: String) -> Self {
        Self { range: offset..offset, text }
    }

    fn delete(range: Range<usize>) -> Self {
        Self { range, text: String::new() }
    }
}

/// The value of a new key.
#[derive(Clone, Copy)]
pub(super) enum NewValue<'a> {
    Text(&'a str),
    Map(&'a Item),
    ListOf(&'a Item),
}

impl ParsedNode {
    fn is_flow(&self) -> bool {
        matches!(
            self.kind,
            NodeKind::List(StructureStyle::Flow) | NodeKind::Map(StructureStyle::Flow)
        )
    }
}

// These methods return `None` for an unsupported layout.
impl Document {
    pub(super) fn splice_scalar(&self, id: usize, value: &str) -> Option<Splice> {
        let node = &self.nodes[id];
        let NodeKind::Scalar(old, style) = &node.kind else { return None };
        if self.is_blank(id) {
            let formatted = format_scalar(value, ScalarKind::Plain);
            return Some(Splice::insert(self.find_value_end(id)?, format!(" {formatted}")));
        }
        if !matches!(style, ScalarKind::Literal | ScalarKind::Folded) {
            return Some(Splice { range: node.span.clone(), text: format_scalar(value, *style) });
        }
        // Formatters fold long image references into `>-`.
        let start = node.span.start + self.text.get(node.span.clone())?.rfind(&**old)?;
        let is_one_line = !old.is_empty() && !old.contains(LINE_BREAKS);
        // If the scalar ends the file, parsers differ on whether it has a trailing line break.
        let header = self.text[..start].trim_end().rsplit(LINE_BREAKS).next()?;
        let is_stripped = self.text[start..].contains(LINE_BREAKS)
            || [">-", "|-"].iter().any(|indicator| header.contains(indicator));
        let range = start..start + old.len();
        (is_one_line && is_stripped).then(|| Splice { range, text: value.to_owned() })
    }

    /// Candidate insertions for a new key, in order of preference. The first fails if the map ends
    /// in a block scalar whose value would change when a line follows it.
    pub(super) fn splice_key(&self, map: usize, key: &str, value: NewValue) -> Option<Vec<Splice>> {
        let node = &self.nodes[map];
        let formatted = match value {
            NewValue::Text(text) => format!("{key}: {}", format_scalar(text, ScalarKind::Plain)),
            NewValue::Map(item) => format!("{key}: {}", format_flow_item(item)),
            NewValue::ListOf(item) if node.is_flow() => {
                format!("{key}: [{}]", format_flow_item(item))
            }
            NewValue::ListOf(item) => {
                format!("{key}:{}", self.format_block_item(item, self.infer_item_prefix(map)))
            }
        };
        if node.is_flow() {
            return Some(vec![self.append_to_flow(map, &formatted)?]);
        }
        let [last_key, _] = node.children.last_chunk()?;
        let last_key = &self.nodes[*last_key];
        let new_line = format!("{}{}", self.detect_line_break(), " ".repeat(last_key.column));
        Some(vec![
            Splice::insert(
                self.find_line_end(self.find_value_end(map)?),
                format!("{new_line}{formatted}"),
            ),
            Splice::insert(last_key.span.start, format!("{formatted}{new_line}")),
        ])
    }

    /// `list` may also be null.
    pub(super) fn splice_item(&self, list: usize, item: &Item) -> Option<Vec<Splice>> {
        let node = &self.nodes[list];
        let end = self.find_value_end(list)?;
        let in_flow = self.nodes[node.parent].is_flow();
        if node.is_flow() && (in_flow || !node.children.is_empty()) {
            return Some(vec![self.append_to_flow(list, &format_flow_item(item))?]);
        }
        if let Some(item_prefix) = self.find_item_prefix(list) {
            return Some(vec![Splice::insert(
                self.find_line_end(end),
                self.format_block_item(item, item_prefix),
            )]);
        }
        let start = if self.is_blank(list) { end } else { node.span.start };
        let old = self.text[..start].trim_end_matches(' ').len()..end;
        if in_flow {
            return Some(vec![Splice {
                range: old,
                text: format!(" [{}]", format_flow_item(item)),
            }]);
        }
        let lines = self.format_block_item(item, self.infer_item_prefix(node.parent));
        Some(vec![Splice::delete(old), Splice::insert(self.find_line_end(end), lines)])
    }

    /// Removes the key whose value is `id`.
    pub(super) fn splice_removal(&self, id: usize) -> Option<Splice> {
        let map = &self.nodes[self.nodes[id].parent];
        let index = map.children.iter().position(|&child| child == id)?;
        let start = self.nodes[map.children[index.checked_sub(1)?]].span.start;
        let end = self.find_value_end(id)?;
        let before = self.text[..start].trim_end_matches(' ');
        let range = if map.is_flow() && index > 1 {
            self.find_value_end(map.children[index - 2])?..end
        } else if map.is_flow() {
            start..self.nodes[*map.children.get(index + 1)?].span.start
        } else if let Some(preceding_lines) = before.strip_suffix(self.detect_line_break()) {
            preceding_lines.len()..self.find_line_end(end)
        } else {
            // The key is on the same line as the item's dash, so the next key replaces it there.
            start..self.text.len() - self.text[end..].trim_start().len()
        };
        Some(Splice::delete(range))
    }

    fn append_to_flow(&self, id: usize, formatted: &str) -> Option<Splice> {
        let node = &self.nodes[id];
        Some(match node.children.last() {
            Some(&last) => Splice::insert(self.find_value_end(last)?, format!(", {formatted}")),
            None => Splice::insert(node.span.start + 1, formatted.to_owned()),
        })
    }

    /// The lines of a list item, each preceded by a line break.
    fn format_block_item(&self, item: &Item, item_prefix: String) -> String {
        let mut prefix = item_prefix;
        let mut lines = String::new();
        for pair in format_pairs(item) {
            lines.extend([self.detect_line_break(), &prefix, &pair]);
            prefix = " ".repeat(prefix.len());
        }
        lines
    }

    /// The prefix of the items of a block list, such as `"  - "`.
    fn find_item_prefix(&self, list: usize) -> Option<String> {
        let node = &self.nodes[list];
        let NodeKind::List(StructureStyle::Block) = node.kind else { return None };
        let before = &self.text[..self.nodes[*node.children.first()?].span.start];
        before.rsplit(LINE_BREAKS).find_map(|line| {
            let (indent, rest) =
                line.split_once('-').filter(|(prefix, _)| prefix.trim().is_empty())?;
            let gap = if rest.trim().is_empty() { rest.len().max(1) } else { 1 };
            Some(format!("{indent}-{}", " ".repeat(gap)))
        })
    }

    /// The item prefix of the other lists in `map`, or Kustomize's default if there are none.
    fn infer_item_prefix(&self, map: usize) -> String {
        let children = &self.nodes[map].children;
        children.iter().find_map(|&child| self.find_item_prefix(child)).unwrap_or_else(|| {
            let column = children.first().map_or_default(|&key| self.nodes[key].column);
            format!("{}- ", " ".repeat(column))
        })
    }

    /// The exclusive end offset of the value `id`.
    fn find_value_end(&self, id: usize) -> Option<usize> {
        let node = &self.nodes[id];
        if self.is_blank(id) {
            let parent = &self.nodes[node.parent];
            let NodeKind::Map(_) = parent.kind else { return None };
            let index = parent.children.iter().position(|&child| child == id)?;
            let key_end = self.nodes[parent.children[index.checked_sub(1)?]].span.end;
            let rest = self.text[key_end..].trim_start().strip_prefix(':')?;
            return Some(self.text.len() - rest.len());
        }
        match node.children.last() {
            Some(&last) if !node.is_flow() => self.find_value_end(last),
            _ => Some(self.text[..node.span.end].trim_end().len()),
        }
    }

    /// Whether the value is omitted, as in `tag:`. Its span is then not a valid insertion offset.
    fn is_blank(&self, id: usize) -> bool {
        let node = &self.nodes[id];
        let is_explicit = self.text.get(node.span.clone()) == Some("~");
        matches!(&node.kind, NodeKind::Scalar(text, ScalarKind::Plain) if text.is_empty() || (&**text == "~" && !is_explicit))
    }

    fn find_line_end(&self, from: usize) -> usize {
        self.text[from..].find(LINE_BREAKS).map_or(self.text.len(), |length| from + length)
    }

    fn detect_line_break(&self) -> &'static str {
        let rest = &self.text[self.find_line_end(0)..];
        ["\r\n", "\r"].into_iter().find(|ending| rest.starts_with(ending)).unwrap_or("\n")
    }
}

fn format_flow_item(item: &Item) -> String {
    format!("{{{}}}", format_pairs(item).collect::<Vec<_>>().join(", "))
}

fn format_pairs(item: &Item) -> impl Iterator<Item = String> {
    item.iter().map(|(key, value)| format!("{key}: {}", format_scalar(value, ScalarKind::Plain)))
}
