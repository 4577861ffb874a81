//! GitLab project and group webhooks. Its registry uses the `distribution` format.

use serde::{Deserialize, de::IgnoredAny};

use super::{Event, Request, WebhookError, auth::Secret};

pub(super) fn is_authenticated(secret: &Secret, request: &Request) -> bool {
    secret.matches(request.get_header("x-gitlab-token")) || secret.is_token_in(request)
}

pub(super) fn parse(request: &Request) -> Result<Event, WebhookError> {
    match request.get_event_name("X-Gitlab-Event")? {
        "Push Hook" | "Tag Push Hook" => {
            let push: PushEvent = request.parse_json()?;
            Ok(Event::from_git_push(&push.r#ref, &push.after, push.repository.get_urls()))
        }
        "Merge Request Hook" => {
            let MergeRequestEvent { object_attributes: merge, project } = request.parse_json()?;
            let action = merge.action.as_deref().unwrap_or("test");
            let has_ended = matches!(action, "merge" | "close");
            Ok(Event::from_pull_request(merge.iid, action, has_ended, project.get_urls()))
        }
        name => request.parse_json::<IgnoredAny>().map(|_| Event::ignored(name)),
    }
}

#[derive(Deserialize)]
struct PushEvent {
    r#ref: String,
    #[serde(default)]
    after: String,
    repository: Repository,
}

/// The clone URLs are in `project`, not in `repository`.
#[derive(Deserialize)]
struct MergeRequestEvent {
    object_attributes: MergeRequest,
    project: Repository,
}

#[derive(Deserialize)]
struct MergeRequest {
    /// The per-project number shown in the UI; `id` is unique across the server.
    iid: u64,
    action: Option<String>,
}

#[derive(Deserialize)]
struct Repository {
    git_http_url: String,
    #[serde(default)]
    git_ssh_url: String,
}

impl Repository {
    fn get_urls(&self) -> [&str; 2] {
        [&self.git_http_url, &self.git_ssh_url]
    }
}
