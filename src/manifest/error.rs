//! Decoding errors. Messages never include the value, which could be a pasted secret.

use std::fmt;

use serde::de;

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(super) struct Error {
    pub cause: Cause,
    /// The line and path of the innermost value that failed.
    pub location: Option<(u64, String)>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("is required")]
    Missing(&'static str),
    #[error("is empty; give it a value or remove it")]
    Null,
    #[error("{0}")]
    Other(String),
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self { cause, location: None }
    }
}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Cause::Other(message.to_string()).into()
    }

    fn missing_field(key: &'static str) -> Self {
        Cause::Missing(key).into()
    }

    fn invalid_type(_: de::Unexpected, expected: &dyn de::Expected) -> Self {
        Self::custom(format!("expected {expected}"))
    }

    fn unknown_variant(input: &str, candidates: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown value; {}", format_suggestion(input, candidates)))
    }
}

/// "did you mean …?" if one of `candidates` is close to `input`, otherwise a list of all of them.
pub(super) fn format_suggestion(input: &str, candidates: &[&str]) -> String {
    match find_closest_match(input, candidates) {
        Some(name) => format!("did you mean {name}?"),
        None if candidates.is_empty() => "this takes no settings, so write {}".to_owned(),
        None => format!("use one of {}", candidates.join(", ")),
    }
}

pub(super) fn find_closest_match<'a>(input: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let input: String = input.chars().take(64).flat_map(char::to_lowercase).collect();
    let similarity = |name: &str| strsim::jaro_winkler(&input, &name.to_lowercase());
    let best = candidates.iter().copied().max_by(|a, b| similarity(a).total_cmp(&similarity(b)))?;
    (similarity(best) > 0.8).then_some(best)
}
