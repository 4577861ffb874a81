//! JFrog Artifactory's Docker events, which also cover OCI charts.

use serde::Deserialize;
use url::{Position, Url};

use super::{Event, Request, WebhookError, auth::Secret, event::Push};

/// The header contains a signature if payload signing is enabled, and otherwise the secret.
pub(super) fn is_authenticated(secret: &Secret, request: &Request) -> bool {
    let provided = request.get_header("x-jfrog-event-auth");
    secret.verify_signature(&request.body, provided) || secret.matches(provided)
}

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let Envelope { domain, event_type } = request.parse_json()?;
    if (domain.as_str(), event_type.as_str()) != ("docker", "pushed") {
        return Ok(Event::ignored(&format!("{domain} {event_type}")));
    }
    let PushEvent { jpd_origin, data: Data { repo_key, image_name, tag } } =
        request.parse_json()?;
    let host = &jpd_origin[Position::BeforeHost..Position::AfterPort];
    // The event names the local repository, while clients may pull through a virtual one.
    let keys = [Some(repo_key), request.get_query_parameter("virtual")].into_iter().flatten();
    let locations = keys.flat_map(|key| {
        let subdomain = match host.strip_suffix(".jfrog.io") {
            Some(account) => format!("{account}-{key}.jfrog.io"),
            None => format!("{key}.{host}"),
        };
        [format!("{host}/{key}"), subdomain]
    });
    let build_push = |location| Push::new(&format!("{location}/{image_name}"), tag.as_deref());
    Ok(Event::from_image_pushes(locations.map(build_push)))
}

#[derive(Deserialize)]
struct Envelope {
    domain: String,
    event_type: String,
}

#[derive(Deserialize)]
struct PushEvent {
    jpd_origin: Url,
    data: Data,
}

#[derive(Deserialize)]
struct Data {
    repo_key: String,
    image_name: String,
    tag: Option<String>,
}
