//! The commands that simulated users sent, and their results.

use jiff::Timestamp;
use serde_json::Value;

use super::{
    deployments::{Deployment, Trigger},
    version::{Tag, Version},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RequestKind {
    Promote(Version),
    /// `promote --override`.
    Override(Version),
    /// `None` lets the engine select the state.
    Rollback(Option<Version>),
    Hotfix(Tag),
    Approve(Version),
    Block(Tag),
    Unblock(Tag),
    Resume,
    Refresh,
    /// Updates or recreates the environment.
    Apply {
        is_prune_enabled: bool,
    },
    Delete,
}

impl RequestKind {
    /// The version that the command names for deployment.
    pub fn get_target(self) -> Option<Version> {
        match self {
            Self::Promote(version) | Self::Override(version) => Some(version),
            Self::Rollback(version) => version,
            _ => None,
        }
    }

    pub fn creates_promotion(self) -> bool {
        matches!(self, Self::Promote(_) | Self::Override(_) | Self::Rollback(_) | Self::Hotfix(_))
    }
}

pub struct Request {
    /// Used as both `requestId` and `reason`.
    pub id: String,
    pub env: &'static str,
    pub kind: RequestKind,
    pub sent_at: Timestamp,
    /// The version that a promotion had deployed at `sent_at`. `None` if one was unfinished.
    pub deployed_version: Option<Version>,
    /// `None` until the command is acknowledged or rejected.
    pub completed_at: Option<Timestamp>,
    /// None unless it succeeded.
    pub result: Option<Value>,
}

impl Request {
    /// The version that the command names, or else the one in its response.
    pub fn get_target(&self) -> Option<Version> {
        self.kind.get_target().or_else(|| {
            Version::try_from_text(
                self.result.as_ref()?["promotion"]["status"]["summary"].as_str()?,
            )
        })
    }

    /// Whether the request created a promotion of `version`, or is pending and may create one.
    pub fn may_promote(&self, version: Version) -> bool {
        self.kind.creates_promotion()
            && (self.result.is_some() || self.completed_at.is_none())
            && self.get_target().is_none_or(|target| target == version)
    }

    /// Includes a `promote` whose response reported a rollback.
    pub fn is_accepted_rollback(&self) -> bool {
        self.result.as_ref().is_some_and(|result| {
            matches!(self.kind, RequestKind::Rollback(_))
                || result["promotion"]["status"]["rollback"] == true
        })
    }
}

/// Oldest first. An environment has at most one pending request.
#[derive(Default)]
pub struct Requests(pub Vec<Request>);

impl Requests {
    pub fn list_for_env(&self, env: &str) -> impl DoubleEndedIterator<Item = &Request> {
        self.0.iter().filter(move |request| request.env == env)
    }

    /// The requests for `env` that could have taken effect at `time` or later.
    pub fn list_since(&self, env: &str, time: Timestamp) -> impl Iterator<Item = &Request> {
        self.list_for_env(env).filter(move |request| {
            request.completed_at.is_none_or(|completed_at| completed_at >= time)
        })
    }

    /// The requests for `env` since its last `Delete`, newest first.
    pub fn list_since_last_delete(&self, env: &str) -> impl Iterator<Item = &Request> {
        self.list_for_env(env).rev().take_while(|request| request.kind != RequestKind::Delete)
    }

    pub fn find_request(&self, deployment: &Deployment) -> Option<&Request> {
        let Trigger::Request(id) = &deployment.promotion.as_ref()?.trigger else { return None };
        self.0.iter().find(|request| request.id == *id)
    }

    pub fn find_kind(&self, deployment: &Deployment) -> Option<RequestKind> {
        self.find_request(deployment).map(|request| request.kind)
    }

    pub fn was_block_sent(&self, tag: Tag, time: Timestamp) -> bool {
        self.0
            .iter()
            .any(|request| request.kind == RequestKind::Block(tag) && request.sent_at <= time)
    }

    /// Whether a block of `tag` was acknowledged before `from`, and not removed by `to`.
    pub fn is_blocked_throughout(&self, tag: Tag, from: Timestamp, to: Timestamp) -> bool {
        let requests = self.0.iter().rev().filter(|request| request.sent_at <= to);
        requests.take_while(|request| request.kind != RequestKind::Unblock(tag)).any(|request| {
            request.kind == RequestKind::Block(tag)
                && request.result.is_some()
                && request.completed_at < Some(from)
        })
    }

    pub fn is_blocked(&self, tag: Tag) -> bool {
        self.is_blocked_throughout(tag, Timestamp::MAX, Timestamp::MAX)
    }

    pub fn was_deleted(&self, env: &str) -> bool {
        self.list_for_env(env).any(|request| request.kind == RequestKind::Delete)
    }

    pub fn has_pending_request(&self, env: &str) -> bool {
        self.list_for_env(env).any(|request| request.completed_at.is_none())
    }
}
