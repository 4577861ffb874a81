//! GitHub webhook requests. A test sends them itself, so it can drop, repeat or reorder them.

use std::sync::atomic::{AtomicU64, Ordering};

use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use super::rest::serialize_pull;
use crate::git::{PullState, Repo, plumbing::ZERO_OID};

#[derive(Debug, Clone)]
pub struct Webhook {
    /// With lower-case names.
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

impl Webhook {
    /// A `push` event for the current head of `branch`, or for its deletion if it does not exist.
    pub fn from_push(repo: &Repo, branch: &str, secret: &str) -> Self {
        let after = repo.bare.get_head(branch);
        let before = after.as_ref().and_then(|head| repo.bare.read_object(&format!("{head}^")));
        let commit = after.as_ref().map(|head| json!({"id": head}));
        let payload = json!({
            "ref": format!("refs/heads/{branch}"),
            "before": before.as_ref().map_or(ZERO_OID, |parent| &parent.id),
            "after": after.as_deref().unwrap_or(ZERO_OID),
            "created": after.is_some() && before.is_none(),
            "deleted": after.is_none(),
            "forced": false,
            "commits": Vec::from_iter(&commit),
            "head_commit": commit,
        });
        Self::new_signed("push", repo, payload, secret)
    }

    pub fn from_tag(repo: &Repo, tag: &str, secret: &str) -> Self {
        let name = format!("refs/tags/{tag}");
        let payload = json!({
            "ref": name,
            "before": ZERO_OID,
            "after": repo.resolve_revision(&name),
            "created": true,
            "deleted": false,
            "forced": false,
            "commits": [],
        });
        Self::new_signed("push", repo, payload, secret)
    }

    /// The action is `opened` for an open pull request, and `closed` for a merged or closed one.
    pub fn from_pull_request(repo: &Repo, number: u64, secret: &str) -> Self {
        let pull = repo.get_pull_request(number).expect("pull request not found");
        let action = if pull.state == PullState::Open { "opened" } else { "closed" };
        let payload = json!({"action": action, "number": number, "pull_request": serialize_pull(repo, &pull)});
        Self::new_signed("pull_request", repo, payload, secret)
    }

    fn new_signed(event: &str, repo: &Repo, mut payload: Value, secret: &str) -> Self {
        static NEXT_DELIVERY_ID: AtomicU64 = AtomicU64::new(1);
        payload["repository"] = json!({
            "full_name": repo.name(),
            "html_url": repo.web_url(),
            "clone_url": repo.url(),
            "ssh_url": format!("git@127.0.0.1:{}.git", repo.name()),
            "default_branch": repo.get_default_branch(),
        });
        let body = payload.to_string().into_bytes();
        let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).unwrap().chain_update(&body);
        let delivery_id = NEXT_DELIVERY_ID.fetch_add(1, Ordering::Relaxed);
        let headers = vec![
            ("content-type", "application/json".to_owned()),
            ("user-agent", "GitHub-Hookshot/fake".to_owned()),
            ("x-github-event", event.to_owned()),
            ("x-github-delivery", format!("00000000-0000-4000-8000-{delivery_id:012x}")),
            ("x-hub-signature-256", format!("sha256={}", hex::encode(mac.finalize().into_bytes()))),
        ];
        Self { headers, body }
    }
}
