//! Deserializes a tree into a serde type, and reports each problem with its line and field.
//!
//! serde stops at the first error. To find the rest, the invalid value is skipped and decoding
//! restarts.
//!
//! A null is an error, not an absent field. A template leaves one for an unset variable, and the
//! default of most fields disables a check.

use std::{cell::RefCell, collections::HashSet};

use serde::{
    de,
    de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor, value::MapAccessDeserializer},
};

use super::{
    error::{Cause, Error, find_closest_match, format_suggestion},
    problem::FileReport,
    yaml::{Field, Node, Value},
};
use crate::model::{is_quotable, quote_value};

/// `None` if a value in `root` fails to decode.
pub(super) fn decode_node<T: DeserializeOwned>(root: &Node, report: &mut FileReport) -> Option<T> {
    let mut pass = DecodePass::default();
    let mut is_valid = true;
    while !report.is_full() {
        let result = T::deserialize(NodeDeserializer {
            node: root,
            line: root.line,
            path: String::new(),
            pass: &pass,
        });
        for unknown in pass.unknown_fields.take() {
            report.add(unknown.line, &unknown.path, unknown.message);
            pass.reported_paths.extend(unknown.suggested_path);
        }
        let Error { cause, location } = match result {
            Ok(value) => return is_valid.then_some(value),
            Err(error) => error,
        };
        let (line, path) = location.unwrap_or((root.line, String::new()));
        match &cause {
            Cause::Missing(key) if pass.reported_paths.contains(&join_path(&path, key)) => {}
            Cause::Missing(key) => report.add(line, &join_path(&path, key), &cause),
            _ => report.add(line, &path, &cause),
        }
        is_valid = false;
        pass.reported_paths.insert(path.clone());
        if path.is_empty() || !pass.skipped_paths.insert(path) {
            break;
        }
    }
    None
}

fn join_path(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

#[derive(Default)]
struct DecodePass {
    /// Paths that this pass treats as absent.
    skipped_paths: HashSet<String>,
    /// Paths covered by an earlier problem, which are not reported again as missing.
    reported_paths: HashSet<String>,
    unknown_fields: RefCell<Vec<UnknownField>>,
}

struct UnknownField {
    line: u64,
    path: String,
    message: String,
    suggested_path: Option<String>,
}

/// A deserializer for one node, with its line and field path.
struct NodeDeserializer<'a> {
    node: &'a Node,
    line: u64,
    path: String,
    pass: &'a DecodePass,
}

impl<'a> NodeDeserializer<'a> {
    fn build_type_error(&self, expected: &str) -> Error {
        let found = match self.node.value {
            Value::Null { .. } => return Cause::Null.into(),
            Value::Plain(_) => "a single value",
            Value::Quoted(_) => "quoted text",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        };
        de::Error::custom(format!("expected {expected}, not {found}"))
    }

    /// Sets the error's location to this node, unless a nested node already set it.
    fn attach_location<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.map_err(|mut error| {
            error.location.get_or_insert_with(|| (self.line, self.path.clone()));
            error
        })
    }

    fn build_child(&self, node: &'a Node, line: u64, path: String) -> Option<Self> {
        (!self.pass.skipped_paths.contains(&path)).then_some(Self {
            node,
            line,
            path,
            pass: self.pass,
        })
    }

    fn format_field_path(&self, key: &str) -> String {
        let is_in_secret = self.path.to_lowercase().ends_with("secret");
        join_path(&self.path, if is_quotable(key) && !is_in_secret { key } else { "…" })
    }

    fn build_entries(&self, fields: impl Iterator<Item = &'a Field>) -> Entries<'a> {
        let entry = |field: &'a Field| {
            Some((
                &*field.key,
                self.build_child(&field.node, field.line, join_path(&self.path, &field.key))?,
            ))
        };
        Entries { remaining: fields.filter_map(entry).collect::<Vec<_>>().into_iter(), value: None }
    }

    fn record_unknown_field(&self, field: &Field, valid_names: &[&str]) {
        self.pass.unknown_fields.borrow_mut().push(UnknownField {
            line: field.line,
            path: self.format_field_path(&field.key),
            message: format!("unknown field; {}", format_suggestion(&field.key, valid_names)),
            suggested_path: find_closest_match(&field.key, valid_names)
                .map(|name| join_path(&self.path, name)),
        });
    }

    /// Attaches this location to any error from `seed`, including post-decode validation errors.
    fn deserialize_seed<'de, S: de::DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<S::Value, Error> {
        let location = NodeDeserializer { path: self.path.clone(), ..self };
        location.attach_location(seed.deserialize(self))
    }
}

struct Entries<'a> {
    remaining: std::vec::IntoIter<(&'a str, NodeDeserializer<'a>)>,
    value: Option<NodeDeserializer<'a>>,
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Error;

    fn next_key_seed<S: de::DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some((key, value)) = self.remaining.next() else { return Ok(None) };
        self.value = Some(value);
        seed.deserialize(key.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: de::DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value.take().ok_or(Cause::Null)?.deserialize_seed(seed)
    }
}

struct Items<'a>(std::vec::IntoIter<NodeDeserializer<'a>>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: de::DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.0.next().map(|item| item.deserialize_seed(seed)).transpose()
    }
}

/// All unsigned integer types are parsed as `u64`; the visitor checks the range.
macro_rules! deserialize_unsigned {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let number = self.node.as_text().and_then(|text| text.parse().ok());
            visitor.visit_u64(number.ok_or_else(|| match self.node.as_text() {
                Some(_) => de::Error::custom("expected a non-negative integer, like 2"),
                None => self.build_type_error("a non-negative integer"),
            })?)
        }
    )*};
}

impl<'de> Deserializer<'de> for NodeDeserializer<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.node.value {
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
            _ => self.deserialize_string(visitor),
        }
    }

    /// An unquoted `1.20` stays `1.20`.
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(self.node.as_text().ok_or_else(|| self.build_type_error("text"))?)
    }

    /// kubectl reads YAML 1.1, where `yes` and `off` are booleans.
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Value::Plain(text) = &self.node.value else {
            return Err(self.build_type_error("true or false"));
        };
        match text.to_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => visitor.visit_bool(true),
            "false" | "no" | "n" | "off" => visitor.visit_bool(false),
            _ => Err(de::Error::custom("expected true or false")),
        }
    }

    deserialize_unsigned!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.node.as_text().is_some_and(|text| text.trim().is_empty()) {
            return Err(Cause::Null.into());
        }
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            "Input" if self.node.has_blank_value() => Err(de::Error::custom(
                "has an empty value; give it a value, write null, or remove it",
            )),
            "Input" => visitor.visit_newtype_struct(self.node.to_json()).map_err(de::Error::custom),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items =
            self.node.as_list().ok_or_else(|| self.build_type_error("a list"))?.iter().enumerate();
        let items = items.filter_map(|(i, item)| {
            self.build_child(item, item.line, format!("{}[{i}]", self.path))
        });
        visitor.visit_seq(Items(items.collect::<Vec<_>>().into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let fields = self.node.as_map().ok_or_else(|| self.build_type_error("a mapping"))?;
        // Dropping such an entry would silently weaken a wait, or select another provider.
        let needs_values =
            [".fields", ".providers"].iter().any(|suffix| self.path.ends_with(suffix));
        if let Some(field) =
            fields.iter().find(|field| needs_values && field.node.as_text().is_none())
        {
            let key = quote_value(&field.key);
            return Err(de::Error::custom(format!(
                "{key} needs one value; write each entry like a.b.c: value"
            )));
        }
        visitor.visit_map(self.build_entries(fields.iter()))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        valid_names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if self.node.is_null() && matches!(name, "Enabled" | "Rendering") {
            return Err(de::Error::custom("is empty; write {} to enable it, or remove it"));
        }
        let describe_expected = || match valid_names {
            [] => "{} to enable it".to_owned(),
            [first, ..] => format!("a mapping like {{{first}: …}}"),
        };
        let fields =
            self.node.as_map().ok_or_else(|| self.build_type_error(&describe_expected()))?;
        let (known, unknown): (Vec<_>, Vec<_>) =
            fields.iter().partition(|field| valid_names.contains(&&*field.key));
        unknown.into_iter().for_each(|field| self.record_unknown_field(field, valid_names));
        visitor.visit_map(self.build_entries(known.into_iter()))
    }

    /// `SecretRef` is the only enum that is written as a mapping.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        valid_names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match (name, &self.node.value) {
            (_, Value::Null { .. }) => Err(Cause::Null.into()),
            ("SecretRef", Value::Map(fields)) if matches!(&**fields, [one] if valid_names.contains(&&*one.key) && one.node.as_text().is_some()) => {
                visitor.visit_enum(MapAccessDeserializer::new(self.build_entries(fields.iter())))
            }
            ("SecretRef", _) => Err(de::Error::custom(format!(
                "expected a reference like {{env: NAME}}, never the secret's value; use one of {}",
                valid_names.join(", ")
            ))),
            (_, Value::Plain(text) | Value::Quoted(text)) => {
                visitor.visit_enum(text.into_deserializer())
            }
            _ => Err(self.build_type_error(&format!("one of {}", valid_names.join(", ")))),
        }
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct
        identifier ignored_any
    }
}
