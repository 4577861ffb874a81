//! Quay notifications. They have no event type; only a push has `updated_tags`.

use serde::Deserialize;

use super::{Event, Request, WebhookError, event::Push};

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let Notification { docker_url, updated_tags } = request.parse_json()?;
    Ok(Event::from_image_pushes(updated_tags.iter().map(|tag| Push::new(&docker_url, Some(tag)))))
}

#[derive(Deserialize)]
struct Notification {
    docker_url: String,
    #[serde(default)]
    updated_tags: Vec<String>,
}
