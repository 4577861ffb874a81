//! The path to one value in a YAML document.

use std::str::FromStr;

use super::text::{InvalidValue, impl_canonical_traits};

/// `a.b`, `a.0.b`, `a[0].b` or `a\.b`. A numeric segment is an index when applied to a list.
#[derive(Debug, Clone)]
pub struct KeyPath {
    original: String,
    canonical: Vec<String>,
}

impl KeyPath {
    pub fn segments(&self) -> &[String] {
        &self.canonical
    }
}

impl FromStr for KeyPath {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_short = text.len() <= 512 && !text.contains(char::is_control);
        let canonical = split_segments(text).filter(|_| is_short).ok_or_else(|| {
            InvalidValue::new(
                text,
                "a key path",
                r"write it like image.tag or sidecars[0].image, with \. for a dot inside a key",
            )
        })?;
        Ok(Self { original: text.to_owned(), canonical })
    }
}

fn split_segments(text: &str) -> Option<Vec<String>> {
    let mut segments = Vec::new();
    let mut chars = text.chars().peekable();
    loop {
        let mut key = String::new();
        while let Some(c) = chars.next_if(|c| !matches!(c, '.' | '[' | ']')) {
            key.push(if c == '\\' { chars.next()? } else { c });
        }
        if key.is_empty() {
            return None;
        }
        segments.push(key);
        while chars.next_if_eq(&'[').is_some() {
            let digits: String =
                std::iter::from_fn(|| chars.next_if(char::is_ascii_digit)).collect();
            chars.next_if_eq(&']')?;
            segments.push(digits.parse::<usize>().ok()?.to_string());
        }
        match chars.next() {
            None => return Some(segments),
            Some('.') => {}
            Some(_) => return None,
        }
    }
}

impl_canonical_traits!(KeyPath);
