//! The Notifier resource and the notifications that it sends.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{EnvName, Name, SecretRef, Selector, SharedMetadata, State, UrlPrefix};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Notifier {
    pub metadata: SharedMetadata,
    pub spec: NotifierSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NotifierSpec {
    #[serde(rename = "type")]
    pub channel: Channel,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<UrlPrefix>,
    /// Alternative to `url` for a URL that is a secret, such as a Slack webhook URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url_secret: Option<SecretRef>,
    /// The key that signs `webhook` request bodies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signing_secret: Option<SecretRef>,
    /// Label selector for the environments to notify about. Defaults to all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    /// Defaults to all events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub events: Option<Vec<EventKind>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    Slack,
    Webhook,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub enum EventKind {
    Promoted,
    Failed,
    Unhealthy,
    AwaitingApproval,
    RolledBack,
    Stalled,
}

/// The body of a `webhook` notification.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notification {
    /// Unchanged on redelivery.
    pub id: String,
    pub event: EventKind,
    pub at: Timestamp,
    pub environment: EnvName,
    /// A one-sentence, human-readable summary.
    pub text: String,
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promotion: Option<Name>,
}
