//! PromotionPolicy and Group: promotion authorization, gates and automation.

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::{EnvName, Metadata, Name, SharedMetadata, Span};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct PromotionPolicy {
    pub metadata: Metadata,
    pub environment: Name,
    #[serde(default)]
    pub enable_auto_promotion: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub authorized_promoters: Vec<Subject>,
    /// How long a state must have been continuously healthy upstream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<Span>,
    /// Whether all or any of the upstream environments must have verified a state as healthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstreams: Option<Quorum>,
    /// The number of principals, excluding the requester, that must approve a state.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub approvals: u8,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub auto_rollback: bool,
    /// The period in which `autoRollback` monitors a new state and requires it to become healthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_deadline: Option<Span>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Quorum {
    All,
    Any,
}

fn is_zero(count: &u8) -> bool {
    *count == 0
}

const DEFAULT_HEALTH_DEADLINE: Span = Span(SignedDuration::from_mins(15));

/// The policy fields copied to an `EnvironmentRecord`: all except `authorized_promoters`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EffectivePolicy {
    pub name: Name,
    pub automatic: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstreams: Option<Quorum>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub approvals: u8,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auto_rollback_within: Option<Span>,
}

impl PromotionPolicy {
    pub fn to_effective_policy(&self) -> EffectivePolicy {
        EffectivePolicy {
            name: self.metadata.name.clone(),
            automatic: self.enable_auto_promotion,
            soak: self.soak,
            upstreams: self.upstreams,
            approvals: self.approvals,
            auto_rollback_within: self
                .auto_rollback
                .then(|| self.health_deadline.unwrap_or(DEFAULT_HEALTH_DEADLINE)),
        }
    }

    pub fn get_environment(&self) -> EnvName {
        self.metadata.get_qualified_name().resolve_name(None, &self.environment)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Subject {
    pub subject_type: SubjectType,
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub enum SubjectType {
    User,
    Role,
    ServiceAccount,
    Group,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Group {
    pub metadata: SharedMetadata,
    pub spec: GroupSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct GroupSpec {
    pub members: Vec<Subject>,
}
