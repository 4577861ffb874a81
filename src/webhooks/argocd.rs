//! Argo CD's notifications, whose body comes from a template: `{"app": …, "namespace": …}`.

use serde::Deserialize;

use super::{Event, Hint, Request, WebhookError};
use crate::model::{AppName, Name};

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    let Notification { app, namespace } = request.parse_json()?;
    let app = AppName { namespace, name: app };
    Ok(Event::new(&format!("application {app} changed"), [Hint::Application(app)]))
}

#[derive(Deserialize)]
struct Notification {
    app: Name,
    namespace: Name,
}
