//! Formats a string so that YAML 1.1 (Helm, Kustomize) and YAML 1.2 parse it to the same value.

use std::sync::LazyLock;

use regex::Regex;
use serde_saphyr::granit_parser::ScalarKind;

/// Unquoted text that at least one parser reads as a non-string, after underscores are removed.
static NON_STRING_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?ix-u) ^(?:
        | ~ | null | y | yes | n | no | on | off | true | false | [-+]?\.inf | \.nan
        | [-+]? (?: 0x[0-9a-f]* | 0o[-+]?[0-7]* | 0b[-+]?[01]* )
        | [-+]? (?: \d+\.?\d* | \.\d+ ) (?: e[-+]?\d+ )?
        | [-+]? \d+ (?: :[0-5]?\d )+ (?: \.\d* )?
        | \d{4}-\d\d?-\d\d? (?: [t\x20]\d\d?:[\x20-\x7e]* )?
    )$";
    Regex::new(pattern).expect("the pattern is valid")
});

/// Whether `text`, left unquoted, is a string to every parser.
pub(super) fn is_string_unquoted(text: &str) -> bool {
    !NON_STRING_PATTERN.is_match(&text.replace('_', ""))
}

/// Formats `value` in `style`, or in double quotes if `style` cannot represent it.
pub(super) fn format_scalar(value: &str, style: ScalarKind) -> String {
    match style {
        ScalarKind::Plain if can_omit_quotes(value) => value.to_owned(),
        ScalarKind::SingleQuoted if !value.contains(char::is_control) => {
            format!("'{}'", value.replace('\'', "''"))
        }
        _ => serde_json::Value::from(value).to_string(),
    }
}

fn can_omit_quotes(value: &str) -> bool {
    let is_word_char = |c: char| c.is_ascii_alphanumeric() || c == '_';
    value.starts_with(is_word_char)
        && !value.ends_with(':')
        && value.chars().all(|c| is_word_char(c) || ".-+/@:".contains(c))
        && is_string_unquoted(value)
}
