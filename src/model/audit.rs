//! The append-only audit log of applied and rejected changes and their actors.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Artifact, EnvName, PullRequestLink, State};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub id: String,
    pub at: Timestamp,
    pub actor: String,
    /// A command name or a promotion outcome.
    pub action: String,
    pub subject: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<EnvName>,
    /// The image digests and commit IDs of the affected state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub digests: Vec<String>,
    /// The pull requests of a promotion that ended.
    #[serde(default, rename = "pullRequests", skip_serializing_if = "Vec::is_empty")]
    pub pull_requests: Vec<PullRequestLink>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The rejection reason, if the action was rejected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
    /// The fields of the resource that an `apply` changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<FieldChanges>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FieldChanges {
    pub fields: Vec<FieldChange>,
    /// The number of further changes, which exceed the size limit of an entry.
    pub omitted_count: usize,
}

/// `before` or `after` is `None` if the field is unset.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FieldChange {
    pub field: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
}

impl fmt::Display for FieldChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_change = |FieldChange { field, before, after }: &FieldChange| {
            let [before, after] =
                [before, after].map(|value| value.as_deref().unwrap_or("(unset)"));
            format!("{field}: {before} → {after}")
        };
        let omitted = (self.omitted_count > 0).then(|| format!("and {} more", self.omitted_count));
        let parts: Vec<_> = self.fields.iter().map(format_change).chain(omitted).collect();
        f.write_str(&parts.join("; "))
    }
}

impl AuditEntry {
    pub fn new(id: String, at: Timestamp, actor: &str, action: &str, subject: String) -> Self {
        let actor = actor.to_owned();
        let action = action.to_owned();
        Self {
            id,
            at,
            actor,
            action,
            subject,
            environment: None,
            digests: Vec::new(),
            pull_requests: Vec::new(),
            reason: None,
            refused: None,
            changes: None,
        }
    }

    pub fn with_environment(self, environment: &EnvName, state: Option<&State>) -> Self {
        let get_digest = |artifact| match artifact {
            Artifact::Image(image) => Some(image.digest.to_string()),
            Artifact::Commit(commit) => Some(commit.id.to_string()),
            Artifact::Chart(_) => None,
        };
        let digests =
            state.into_iter().flat_map(State::iter_artifacts).filter_map(get_digest).collect();
        Self { environment: Some(environment.clone()), digests, ..self }
    }
}

/// An entry must match every field that is set.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AuditFilter {
    pub since: Option<Timestamp>,
    /// Exclusive.
    pub until: Option<Timestamp>,
    pub environment: Option<EnvName>,
    /// A substring of the actor name.
    pub actor: Option<String>,
    /// A prefix of an image digest or commit ID.
    pub digest: Option<String>,
}

impl AuditFilter {
    /// Ignores `since` and `until`: the caller applies them while it reads the log in time order.
    pub fn matches(&self, entry: &AuditEntry) -> bool {
        let get_hex = |digest: &str| digest.rsplit(':').next().unwrap_or_default().to_owned();
        self.environment.as_ref().is_none_or(|name| entry.environment.as_ref() == Some(name))
            && self.actor.as_ref().is_none_or(|actor| entry.actor.contains(actor))
            && self.digest.as_ref().is_none_or(|prefix| {
                entry.digests.iter().any(|d| get_hex(d).starts_with(&get_hex(prefix)))
            })
    }
}
