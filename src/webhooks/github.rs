//! GitHub, GitHub Enterprise Server and GHCR.

use serde::{Deserialize, de::IgnoredAny};

use super::{Event, Request, WebhookError, auth::Secret, event::Push};

pub(super) fn is_authenticated(secret: &Secret, request: &Request) -> bool {
    let signature = request.get_header("x-hub-signature-256");
    secret
        .verify_signature(&request.body, signature.and_then(|value| value.strip_prefix("sha256=")))
}

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    match request.get_event_name("X-GitHub-Event")? {
        "package" | "registry_package" => Ok(request.parse_json::<PackageEvent>()?.into_event()),
        name => parse_repository_event(name, request),
    }
}

/// Also used for Gitea, whose repository events have the same schema.
pub(super) fn parse_repository_event(name: &str, request: &Request) -> Result<Event, WebhookError> {
    match name {
        "push" => {
            let push: PushEvent = request.parse_json()?;
            Ok(Event::from_git_push(&push.r#ref, &push.after, push.repository.get_urls()))
        }
        "pull_request" => {
            let PullRequestEvent { action, number, repository } = request.parse_json()?;
            Ok(Event::from_pull_request(number, &action, action == "closed", repository.get_urls()))
        }
        _ => request.parse_json::<IgnoredAny>().map(|_| Event::ignored(name)),
    }
}

#[derive(Deserialize)]
struct PushEvent {
    r#ref: String,
    #[serde(default)]
    after: String,
    repository: Repository,
}

#[derive(Deserialize)]
struct PullRequestEvent {
    action: String,
    number: u64,
    repository: Repository,
}

#[derive(Deserialize)]
struct Repository {
    clone_url: String,
    #[serde(default)]
    ssh_url: String,
}

impl Repository {
    fn get_urls(&self) -> [&str; 2] {
        [&self.clone_url, &self.ssh_url]
    }
}

#[derive(Deserialize)]
struct PackageEvent {
    #[serde(alias = "registry_package")]
    package: Package,
}

#[derive(Deserialize)]
struct Package {
    package_type: String,
    package_version: Option<PackageVersion>,
}

#[derive(Deserialize)]
struct PackageVersion {
    package_url: Option<String>,
    container_metadata: Option<IgnoredAny>,
}

impl PackageEvent {
    fn into_event(self) -> Event {
        let kind = self.package.package_type.to_lowercase();
        match self.package.package_version {
            Some(PackageVersion { package_url: Some(url), container_metadata })
                if container_metadata.is_some() || kind == "container" || kind == "docker" =>
            {
                Event::from_image_pushes([Push::from_reference(&url)])
            }
            _ => Event::ignored(&format!("{kind} package")),
        }
    }
}
