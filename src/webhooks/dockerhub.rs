//! Docker Hub, which reports only pushes and does not support custom headers.

use serde::Deserialize;

use super::{Event, Request, WebhookError, event::Push};
use crate::model::DOCKER_HUB;

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let PushEvent { repository, push_data } = request.parse_json()?;
    let repo = format!("{DOCKER_HUB}/{}", repository.repo_name);
    Ok(Event::from_image_pushes([Push::new(&repo, push_data.tag.as_deref())]))
}

#[derive(Deserialize)]
struct PushEvent {
    repository: Repository,
    push_data: PushData,
}

#[derive(Deserialize)]
struct Repository {
    repo_name: String,
}

#[derive(Deserialize)]
struct PushData {
    tag: Option<String>,
}
