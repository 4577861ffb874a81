//! Gitea and Forgejo: repositories, and their image and chart registries.

use serde::Deserialize;
use url::{Position, Url};

use super::{Event, Hint, Request, WebhookError, auth::Secret, event::Push, github};
use crate::model::{ChartName, SourceId};

/// Unlike GitHub, Gitea signs the form's JSON `payload` field instead of the entire body.
pub(super) fn is_authenticated(secret: &Secret, request: &Request) -> bool {
    secret.verify_signature(&request.get_payload(), request.get_header("x-gitea-signature"))
        || github::is_authenticated(secret, request)
}

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    match request.get_event_name("X-Gitea-Event")? {
        "package" => Ok(request.parse_json::<PackageEvent>()?.into_event()),
        name => github::parse_repository_event(name, request),
    }
}

#[derive(Deserialize)]
struct PackageEvent {
    action: String,
    package: Package,
}

#[derive(Deserialize)]
struct Package {
    r#type: String,
    name: String,
    version: String,
    owner: Owner,
    /// `ROOT/OWNER/-/packages/…`, the only field that contains the server's URL.
    html_url: Url,
}

#[derive(Deserialize)]
struct Owner {
    login: String,
}

impl PackageEvent {
    fn into_event(self) -> Event {
        let Package { r#type, name, version, owner: Owner { login }, html_url } = self.package;
        match (self.action.as_str(), r#type.as_str()) {
            ("created", "container") => {
                let host = &html_url[Position::BeforeHost..Position::AfterPort];
                let tag = Some(version.as_str()).filter(|version| !version.contains(':'));
                Event::from_image_pushes([Push::new(&format!("{host}/{login}/{name}"), tag)])
            }
            ("created", "helm") => {
                let root =
                    html_url.as_str().split_once(&format!("/{login}/-/")).map(|(root, _)| root);
                let index =
                    root.and_then(|root| format!("{root}/api/packages/{login}/helm").parse().ok());
                let source = index.map(|index| SourceId::from_chart_index(&index));
                let description = format!("push of chart {name} {version}");
                let mut event = Event::new(&description, source.clone().map(Hint::Source));
                if let Some((source, name)) = source.zip(name.parse::<ChartName>().ok()) {
                    event.add_version(&format!("{}/{name}", source.get_location()), &version);
                }
                event
            }
            (action, kind) => Event::ignored(&format!("{kind} package {action}")),
        }
    }
}
