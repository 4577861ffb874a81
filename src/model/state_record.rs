//! What one environment knows about one state. It outlives the state's time as the current one.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{EnvironmentUid, StateId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StateRecord {
    pub history_uid: EnvironmentUid,
    pub state: StateId,
    /// When the state last became current.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployed_at: Option<Timestamp>,
    /// Whether its last conclusive health status was `Healthy`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_verified: bool,
    /// Whether a hotfix replaced it since it last became current.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_hotfixed: bool,
    /// The longest confirmed period of continuous health before it was replaced.
    #[serde(default, skip_serializing_if = "SignedDuration::is_zero")]
    pub longest_soak: SignedDuration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejection: Option<Rejection>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvers: Vec<String>,
}

/// Excludes a state from automatic promotion, from rollbacks and from downstream environments.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "cause", rename_all = "camelCase")]
pub enum Rejection {
    RolledBack,
    /// Its values in Git were changed outside towpath.
    Reverted,
    /// It was `Unhealthy` when it was replaced.
    Unhealthy,
}

#[derive(Debug, Clone, PartialEq)]
pub enum StateEvent {
    /// Only a manual promotion lifts a rejection.
    Deployed {
        at: Timestamp,
        is_manual: bool,
    },
    Healthy,
    Unhealthy,
    Replaced {
        longest_soak: SignedDuration,
    },
    Hotfixed,
    Rejected(Rejection),
    Approved {
        approver: String,
    },
}

impl StateRecord {
    pub fn new(history_uid: EnvironmentUid, state: StateId) -> Self {
        Self {
            history_uid,
            state,
            deployed_at: None,
            is_verified: false,
            is_hotfixed: false,
            longest_soak: SignedDuration::ZERO,
            rejection: None,
            approvers: Vec::new(),
        }
    }

    pub fn apply_event(&mut self, event: StateEvent) {
        match event {
            StateEvent::Deployed { at, is_manual } => {
                self.deployed_at = Some(at);
                self.is_hotfixed = false;
                // The state must be verified again before it is offered downstream.
                if is_manual && self.rejection.take().is_some() {
                    self.is_verified = false;
                    self.longest_soak = SignedDuration::ZERO;
                }
            }
            StateEvent::Hotfixed => self.is_hotfixed = true,
            StateEvent::Healthy => self.is_verified = true,
            StateEvent::Unhealthy => {
                self.is_verified = false;
                self.longest_soak = SignedDuration::ZERO;
            }
            StateEvent::Replaced { longest_soak } => {
                self.longest_soak = self.longest_soak.max(longest_soak);
            }
            StateEvent::Rejected(rejection) => {
                self.rejection.get_or_insert(rejection);
            }
            StateEvent::Approved { approver } => {
                if !self.approvers.contains(&approver) {
                    self.approvers.push(approver);
                }
            }
        }
    }

    /// Whether the state was healthy here and has not been rejected since.
    pub fn is_known_good(&self) -> bool {
        self.is_verified && self.rejection.is_none()
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RolledBack => "it was rolled back here",
            Self::Reverted => "it was reverted in Git",
            Self::Unhealthy => "it was Unhealthy here",
        })
    }
}
