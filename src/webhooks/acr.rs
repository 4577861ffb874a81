//! Azure Container Registry, which sends one CNCF distribution event per request.

use super::{Event, Request, WebhookError, distribution::Notification};

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let notification: Notification = request.parse_json()?;
    Ok(match notification.to_push() {
        Some(push) => Event::from_image_pushes([push]),
        None => Event::ignored(&notification.action),
    })
}
