//! Shared helpers for types that are serialized as strings.

use std::{
    fmt,
    ops::{Index, RangeFrom},
    str::FromStr,
};

use jiff::SignedDuration;
use serde::Serialize;
use sha2::{Digest, Sha256};

/// A parse error with a user-facing message.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub String);

impl InvalidValue {
    /// Formats "`text` is not `expected`; `remedy`".
    pub fn new(text: &str, expected: &str, remedy: impl fmt::Display) -> Self {
        Self(format!("{} is not {expected}; {remedy}", quote_value(text)))
    }
}

/// Quotes `text` for an error message, or redacts it if it could be a secret.
pub(crate) fn quote_value(text: &str) -> String {
    if is_quotable(text) { format!("{text:?}") } else { "(value not shown)".to_owned() }
}

/// Conservative: an error that names the field is still useful without the value.
pub(crate) fn is_quotable(text: &str) -> bool {
    let is_random =
        |segment: &str| segment.len() >= 16 && segment.contains(|c: char| c.is_ascii_digit());
    let contains_in_order =
        |first, second| text.split_once(first).is_some_and(|(_, r)| r.contains(second));
    text.len() <= 120
        && !text.contains(char::is_control)
        && !is_token(text)
        && !contains_in_order(':', '@')
        && !contains_in_order('?', '=')
        && !text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
}

/// Whether `text` contains a credential with a known token prefix or a PEM header.
pub(crate) fn is_token(text: &str) -> bool {
    const PREFIXES: [&str; 9] =
        ["ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "gldt-", "dckr_pat_", "eyJ"];
    let mut tokens = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c));
    text.contains("-----BEGIN")
        || tokens.any(|token| token.len() >= 20 && PREFIXES.iter().any(|p| token.starts_with(p)))
}

/// Implements serde for a type through its `Display` and `FromStr` implementations.
macro_rules! impl_string_serde {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }

        #[cfg(feature = "cli")]
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }
    };
}
pub(crate) use impl_string_serde;

/// Declares a string newtype validated by `$parse`, a `fn(&str) -> Result<String, InvalidValue>`.
macro_rules! define_validated_string {
    ($(#[$doc:meta])* $name:ident, $parse:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::InvalidValue;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                $parse(text).map(Self)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        $crate::model::text::impl_string_serde!($name);
    };
}
pub(crate) use define_validated_string;

/// Implements comparison and hashing by the `canonical` field, and `Display` by `original`.
macro_rules! impl_canonical_traits {
    ($type:ty) => {
        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.canonical == other.canonical
            }
        }

        impl Eq for $type {}

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
                Some(self.cmp(other))
            }
        }

        impl Ord for $type {
            fn cmp(&self, other: &Self) -> std::cmp::Ordering {
                self.canonical.cmp(&other.canonical)
            }
        }

        impl std::hash::Hash for $type {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                self.canonical.hash(state);
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.original)
            }
        }

        $crate::model::text::impl_string_serde!($type);
    };
}
pub(crate) use impl_canonical_traits;

/// Truncates `text` to `max_chars` characters and appends an ellipsis if it was longer.
pub fn truncate_text(mut text: String, max_chars: usize) -> String {
    if let Some((offset, _)) = text.char_indices().nth(max_chars) {
        text.replace_range(offset.., "…");
    }
    text
}

pub(crate) fn is_lower_hex(text: &str) -> bool {
    text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

/// The first 16 hex digits of the SHA-256 of `value` serialized as JSON.
pub fn compute_fingerprint(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).expect("model types serialize");
    hex::encode(&Sha256::digest(json)[..8])
}

/// A duration of at most one year, such as `90s` or `1h30m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub SignedDuration);

impl FromStr for Span {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.parse::<SignedDuration>() {
            Ok(span) if !span.is_negative() && span.as_hours() <= 366 * 24 => Ok(Self(span)),
            _ => Err(InvalidValue::new(
                text,
                "a duration of at most a year",
                "write it like 90s, 10m or 1h30m",
            )),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl_string_serde!(Span);

/// Removes a leading UTF-8 byte order mark from a `str` or a `[u8]`.
pub fn strip_bom<T>(input: &T) -> &T
where
    T: AsRef<[u8]> + Index<RangeFrom<usize>, Output = T> + ?Sized,
{
    let bytes = input.as_ref();
    &input[bytes.len() - bytes.trim_prefix("\u{feff}".as_bytes()).len()..]
}
