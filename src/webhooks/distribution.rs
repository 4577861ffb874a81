//! CNCF distribution notifications, which also report blobs and pulls, including towpath's own.

use serde::Deserialize;

use super::{Event, Request, WebhookError, event::Push};

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let envelope: Envelope = request.parse_json()?;
    Ok(Event::from_image_pushes(envelope.events.iter().filter_map(Notification::to_push)))
}

#[derive(Deserialize)]
struct Envelope {
    events: Vec<Notification>,
}

/// Most fields are optional: rejecting one unexpected event would block the sender's queue.
#[derive(Deserialize)]
pub(super) struct Notification {
    pub action: String,
    #[serde(default)]
    target: Target,
    #[serde(default)]
    request: Origin,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Target {
    media_type: String,
    repository: String,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Origin {
    host: String,
}

impl Notification {
    pub fn to_push(&self) -> Option<Push> {
        let Target { media_type, repository, tag } = &self.target;
        let is_manifest = media_type.contains(".manifest.") || media_type.contains(".index.");
        (self.action == "push" && is_manifest)
            .then(|| Push::new(&format!("{}/{repository}", self.request.host), tag.as_deref()))
    }
}
