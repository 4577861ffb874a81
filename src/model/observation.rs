//! Discovery state for one subscription of one environment.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Artifact, CommitId, EnvName, Rank, Subscription};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub environment: EnvName,
    pub subscription: Subscription,
    pub observation: Observation,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Observation {
    /// The last selected artifact. Retained when discovery fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub artifact: Option<Artifact>,
    /// `Lease::due_since` of the discovery run that last changed `artifact`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "noticedAt")]
    pub triggered_at: Option<Timestamp>,
    /// Why the last discovery run failed or matched nothing. Includes the source name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Why the source's current result was not selected. Includes the source name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "heldBack")]
    pub skip_reason: Option<String>,
    /// Set by `refresh`. Cleared when the next discovery run ends, even if it fails.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub refresh_requested: bool,
    /// Set by `refresh --reset`. The next successful run ignores `min_rank` and clears this flag.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reset_requested: bool,
    /// `Rank` of the last selected artifact. Lower ranks are not selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "floor")]
    pub min_rank: Option<Rank>,
    /// The last commit examined. Ahead of `artifact` if the newer commits are irrelevant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<CommitId>,
    /// Fingerprint of the listing. Set while only the listing and the selected artifact's digest
    /// can change the selection.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "listing")]
    pub listing_fingerprint: Option<String>,
    /// Fingerprints of the previously selected artifacts, newest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "earlier")]
    pub previous_fingerprints: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "secondLook")]
    pub pending_rewind: Option<PendingRewind>,
    /// Set if the last discovery run produced no result.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "setback")]
    pub failure: Option<DiscoveryFailure>,
}

/// A move to an older artifact that was observed once and may be caused by replica lag.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingRewind {
    /// Fingerprint of the discovery result.
    #[serde(rename = "offer")]
    pub result_fingerprint: String,
    /// The rewind is accepted if discovery returns the same result at or after this time.
    #[serde(rename = "at")]
    pub confirm_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DiscoveryFailure {
    /// Retried only by the poll.
    #[serde(rename = "refused")]
    Terminal,
    /// The task is retried automatically.
    Retrying,
    /// The source is not queried before `until` unless the Connection's fingerprint changes.
    RateLimited { until: Timestamp, connection: String },
}

impl Observation {
    pub fn artifact(&self) -> Option<&Artifact> {
        self.artifact.as_ref()
    }

    /// Whether `self` and `other` differ only in internal fields, which enqueue no environment.
    pub fn has_same_result(&self, other: &Self) -> bool {
        self.artifact == other.artifact
            && self.error == other.error
            && self.skip_reason == other.skip_reason
            && self.refresh_requested == other.refresh_requested
    }
}
