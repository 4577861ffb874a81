//! Harbor, in its default and CloudEvents formats.

use serde::Deserialize;

use super::{Event, Request, WebhookError, auth::Secret, event::Push};

/// Harbor sends its "Auth Header" setting verbatim.
pub(super) fn is_authenticated(secret: &Secret, request: &Request) -> bool {
    secret.matches(request.get_header("authorization")) || secret.is_token_in(request)
}

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let Notification { r#type, event_data } = request.parse_json()?;
    if !matches!(r#type.as_str(), "PUSH_ARTIFACT" | "harbor.artifact.pushed") {
        return Ok(Event::ignored(&r#type));
    }
    let resources = event_data.and_then(|data| data.resources).unwrap_or_default();
    Ok(Event::from_image_pushes(
        resources.iter().map(|artifact| Push::from_reference(&artifact.resource_url)),
    ))
}

#[derive(Deserialize)]
struct Notification {
    r#type: String,
    #[serde(alias = "data")]
    event_data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    resources: Option<Vec<Artifact>>,
}

#[derive(Deserialize)]
struct Artifact {
    #[serde(default)]
    resource_url: String,
}
