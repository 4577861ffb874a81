//! Applies edits, and verifies that each changes only its target.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    Document, Node, NodePath,
    parse::TagKind,
    semantic_diff::{ExpectedValue, find_difference},
    splice::{NewValue, Splice},
};
use crate::model::OperationError;

/// The keys and values of a new map or list item.
pub type Item = Vec<(&'static str, String)>;

pub enum Edit {
    /// Sets an existing scalar to this string.
    Set(NodePath, String),
    /// Adds a key to a map.
    Insert(NodePath, &'static str, String),
    /// Adds a key to a map, with a new map as its value.
    InsertMap(NodePath, &'static str, Item),
    /// Adds an item to the list under a map's key. The list may be null or missing.
    Append(NodePath, &'static str, Item),
    /// Removes the key of this value.
    Remove(NodePath),
}

impl Document {
    /// Applies all `Set` edits first, as one batch, so keys that share an anchor change together.
    pub fn apply_edits(&mut self, edits: &[Edit]) -> Result<(), OperationError> {
        let sets = edits.iter().filter_map(|edit| match edit {
            Edit::Set(node_path, value) => Some((node_path, value.as_str())),
            _ => None,
        });
        if let Some(edited) = self.set_scalars(sets.collect())? {
            *self = edited;
        }
        for edit in edits {
            *self = match edit {
                Edit::Set(..) => continue,
                Edit::Insert(map, key, value) => {
                    self.insert_key(map, key, NewValue::Text(value))?
                }
                Edit::InsertMap(map, key, item) => {
                    self.insert_key(map, key, NewValue::Map(item))?
                }
                Edit::Append(map, key, item) => self.append_item(map, key, item)?,
                Edit::Remove(node_path) => self.remove_key(node_path)?,
            };
        }
        Ok(())
    }

    fn set_scalars(&self, targets: Vec<(&NodePath, &str)>) -> Result<Option<Self>, OperationError> {
        let mut values = BTreeMap::new();
        let mut splices = Vec::new();
        let mut changed = Vec::new();
        for &(node_path, value) in &targets {
            let node = self.get_node(node_path)?;
            if node.is_map() || node.is_list() {
                return Err(node.build_error("is a map or list; name a scalar inside it"));
            }
            if node.as_parsed().tag == TagKind::Other {
                return Err(node.build_error("has a YAML tag that is not !!str; remove the tag"));
            }
            match values.insert(node.id, value) {
                Some(other) if other != value => {
                    return Err(node.build_error(format_args!(
                        "would be set to both {other} and {value}; give each target a separate value"
                    )));
                }
                None if !node.is_string() || node.as_text() != Some(value) => {
                    let splice = self.splice_scalar(node.id, value);
                    splices.push(splice.ok_or_else(|| build_layout_error(&node))?);
                    changed.push(node);
                }
                _ => {}
            }
        }
        let Some(first) = changed.first() else { return Ok(None) };
        let expected =
            targets.iter().map(|&(node_path, value)| (node_path.clone(), Some(value.into())));
        self.apply_splices(splices, &Vec::from_iter(expected), first).map(Some)
    }

    fn insert_key(
        &self,
        map: &NodePath,
        key: &str,
        value: NewValue,
    ) -> Result<Self, OperationError> {
        let node = self.get_node(map)?;
        let json = match value {
            NewValue::Text(text) => text.into(),
            NewValue::Map(item) => item_to_json(item),
            NewValue::ListOf(item) => Value::Array(vec![item_to_json(item)]),
        };
        let expected = [(map.join(key), Some(json))];
        let mut result = Err(build_layout_error(&node));
        for splice in self.splice_key(node.id, key, value).unwrap_or_default() {
            result = result.or_else(|_| self.apply_splices(vec![splice], &expected, &node));
        }
        result
    }

    fn append_item(&self, map: &NodePath, key: &str, item: &Item) -> Result<Self, OperationError> {
        let Some(list) = self.get_node(map)?.get_field(key)? else {
            return self.insert_key(map, key, NewValue::ListOf(item));
        };
        let expected = match list.is_list() {
            true => {
                (list.path().join(list.as_parsed().children.len().to_string()), item_to_json(item))
            }
            false => (list.path(), Value::Array(vec![item_to_json(item)])),
        };
        let splices = self.splice_item(list.id, item).ok_or_else(|| build_layout_error(&list))?;
        self.apply_splices(splices, &[(expected.0, Some(expected.1))], &list)
    }

    fn remove_key(&self, node_path: &NodePath) -> Result<Self, OperationError> {
        let node = self.get_node(node_path)?;
        let splice = self.splice_removal(node.id).ok_or_else(|| build_layout_error(&node))?;
        self.apply_splices(vec![splice], &[(node_path.clone(), None)], &node)
    }

    fn get_node(&self, node_path: &NodePath) -> Result<Node<'_>, OperationError> {
        Node::from_document(self).resolve_path(&node_path.0)?
    }

    fn apply_splices(
        &self,
        mut splices: Vec<Splice>,
        expected: &[ExpectedValue],
        target: &Node,
    ) -> Result<Self, OperationError> {
        splices.sort_by_key(|splice| splice.range.start);
        let added_bytes: usize = splices.iter().map(|splice| splice.text.len()).sum();
        let mut text = String::with_capacity(self.text.len() + added_bytes);
        let mut offset = 0;
        for splice in &splices {
            let unchanged = self
                .text
                .get(offset..splice.range.start)
                .ok_or_else(|| build_layout_error(target))?;
            text.extend([unchanged, &splice.text]);
            offset = splice.range.end;
        }
        text.push_str(&self.text[offset..]);

        let edited =
            Self::from_text(&self.name, self.bom, text).map_err(|_| build_layout_error(target))?;
        let Some(node_path) = find_difference(self, expected, &edited) else { return Ok(edited) };
        if !self.has_aliases() {
            return Err(build_layout_error(target));
        }
        Err(OperationError::terminal(format!(
            "{}: the edit would also change {node_path}, through a YAML anchor; replace the alias with \
             an explicit value",
            self.name
        )))
    }
}

fn build_layout_error(node: &Node) -> OperationError {
    node.build_error(
        "cannot be edited in its current layout; write each key on one line, as `key: value`",
    )
}

fn item_to_json(item: &Item) -> Value {
    item.iter().map(|(key, value)| (*key, value.as_str())).collect()
}
