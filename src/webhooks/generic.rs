//! A CI job that reports what it published. The body is user-written, so errors are rejected.

use std::collections::BTreeMap;

use super::{Event, Hint, Request, WebhookError, WebhookError::Malformed, event::Push};
use crate::model::{ChartRegistry, InvalidValue, SourceId, quote_value};

const USAGE: &str = r#"send {"image": REPOSITORY}, {"git": URL} or {"chart": URL}"#;

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let fields: BTreeMap<String, String> =
        request.parse_json().map_err(|error| Malformed(format!("{error}; {USAGE}")))?;
    let sources: Result<Vec<_>, _> =
        fields.iter().map(|(kind, name)| parse_source(kind, name)).collect();
    let sources = sources.map_err(|error| Malformed(error.0))?;
    let first =
        sources.first().ok_or_else(|| Malformed(format!("the body has no fields; {USAGE}")))?;
    let mut event =
        Event::new(&format!("notice of {first}"), sources.iter().cloned().map(Hint::Source));
    for ((kind, name), source) in fields.iter().zip(&sources) {
        if kind == "image" || name.starts_with("oci://") {
            event.add_version(source.get_location(), &Push::from_reference(name).tag);
        }
    }
    Ok(event)
}

fn parse_source(kind: &str, name: &str) -> Result<SourceId, InvalidValue> {
    let parse_oci =
        |reference| Ok(SourceId::from_oci_repo(&Push::from_reference(reference).repo.parse()?));
    match (kind, name.strip_prefix("oci://")) {
        ("git", _) => Ok(SourceId::from_git_repo(&name.parse()?)),
        ("image" | "chart", Some(reference)) => parse_oci(reference),
        ("image", None) => parse_oci(name),
        ("chart", None) => Ok(SourceId::from_chart_index(&name.parse::<ChartRegistry>()?)),
        _ => Err(InvalidValue(format!("unknown field {}; {USAGE}", quote_value(kind)))),
    }
}
