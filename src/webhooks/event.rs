//! The parsed form of a webhook delivery, with the constructors that senders share.

use crate::model::{AppName, ImageRepo, PushedVersion, RepoUrl, SourceId, is_signature_tag};

/// Each delivery is recorded in one transaction. The poll detects changes beyond this limit.
pub const MAX_HINTS: usize = 50;
const MAX_DESCRIPTION_CHARS: usize = 120;
/// The limit on an OCI tag.
const MAX_VERSION_BYTES: usize = 128;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    /// A short description, such as "push to main".
    pub description: String,
    /// Deduplicated and limited to [`MAX_HINTS`]. Empty if the event is irrelevant.
    pub hints: Vec<Hint>,
    /// Used only by `explain`. Limited to [`MAX_HINTS`].
    pub versions: Vec<PushedVersion>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hint {
    Source(SourceId),
    /// The pull request was closed or merged.
    PullRequest {
        repo: RepoUrl,
        number: u64,
    },
    Application(AppName),
}

impl Event {
    pub(super) fn new(description: &str, candidates: impl IntoIterator<Item = Hint>) -> Self {
        let mut hints = Vec::new();
        for hint in candidates {
            if hints.len() < MAX_HINTS && !hints.contains(&hint) {
                hints.push(hint);
            }
        }
        let printable = description.chars().filter(|c| !c.is_control());
        let description = printable.take(MAX_DESCRIPTION_CHARS).collect();
        Self { description, hints, versions: Vec::new() }
    }

    /// Adds a version of the artifact at the canonical `location`, unless it is empty or too long.
    pub(super) fn add_version(&mut self, location: &str, version: &str) {
        if self.versions.len() >= MAX_HINTS || !(1..=MAX_VERSION_BYTES).contains(&version.len()) {
            return;
        }
        let pushed = PushedVersion { location: location.to_owned(), version: version.to_owned() };
        if !self.versions.contains(&pushed) {
            self.versions.push(pushed);
        }
    }

    pub(super) fn ignored(description: &str) -> Self {
        Self::new(description, [])
    }

    /// `urls` are the repository's HTTPS and SSH URLs. Their canonical forms differ if the host
    /// serves the two protocols on different names or ports.
    pub(super) fn from_git_push(reference: &str, head: &str, urls: [&str; 2]) -> Self {
        let (description, version) = match reference.strip_prefix("refs/tags/") {
            Some(tag) => (format!("push of tag {tag}"), tag),
            None => (format!("push to {}", reference.trim_start_matches("refs/heads/")), head),
        };
        let hints = parse_repo_urls(urls).map(|repo| Hint::Source(SourceId::from_git_repo(&repo)));
        let mut event = Self::new(&description, hints);
        parse_repo_urls(urls).for_each(|repo| event.add_version(repo.canonical(), version));
        event
    }

    pub(super) fn from_pull_request(
        number: u64,
        action: &str,
        has_ended: bool,
        urls: [&str; 2],
    ) -> Self {
        let hints = parse_repo_urls(urls)
            .filter(|_| has_ended)
            .map(|repo| Hint::PullRequest { repo, number });
        Self::new(&format!("pull request {number}: {action}"), hints)
    }

    pub(super) fn from_image_pushes(pushes: impl IntoIterator<Item = Push>) -> Self {
        let (signatures, pushes): (Vec<Push>, Vec<Push>) =
            pushes.into_iter().partition(|push| is_signature_tag(&push.tag));
        let description = match pushes.iter().find(|push| !push.tag.is_empty()).or(pushes.first()) {
            Some(Push { repo, tag }) if tag.is_empty() => format!("push to {repo}"),
            Some(Push { repo, tag }) => format!("push of {repo}:{tag}"),
            None if signatures.is_empty() => "no manifest was pushed".to_owned(),
            None => "push of a signature".to_owned(),
        };
        let repos: Vec<(ImageRepo, _)> =
            pushes.iter().filter_map(|push| Some((push.repo.parse().ok()?, &push.tag))).collect();
        let hints = repos.iter().map(|(repo, _)| Hint::Source(SourceId::from_oci_repo(repo)));
        let mut event = Self::new(&description, hints);
        repos.iter().for_each(|(repo, tag)| event.add_version(repo.canonical(), tag));
        event
    }
}

fn parse_repo_urls(urls: [&str; 2]) -> impl Iterator<Item = RepoUrl> {
    urls.into_iter().filter_map(|url| url.parse().ok())
}

/// A manifest pushed to a registry. Some senders omit the tag even if there is one, so a push
/// without a tag still produces a hint.
pub(super) struct Push {
    pub repo: String,
    pub tag: String,
}

impl Push {
    /// Lowercases `repo`: senders preserve the case of account names, but registries do not.
    pub fn new(repo: &str, tag: Option<&str>) -> Self {
        Self { repo: repo.to_lowercase(), tag: tag.unwrap_or_default().to_owned() }
    }

    /// Parses `host/path[:tag][@digest]`.
    pub fn from_reference(reference: &str) -> Self {
        let name = reference.split_once('@').map_or(reference, |(name, _)| name);
        match name.rsplit_once(':') {
            Some((repo, tag)) if !tag.contains('/') => Self::new(repo, Some(tag)),
            _ => Self::new(name, None),
        }
    }
}
