//! The resources that `apply` accepts.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    Connection, Environment, Freeze, Group, InvalidValue, Labels, Metadata, Name, Notifier,
    PromotionPolicy, Receiver, SharedMetadata,
};

pub const API_VERSION: &str = "towpath/v1alpha1";

/// Declared in the order in which `apply` stores resources: referenced kinds come first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Connection,
    Receiver,
    Group,
    Freeze,
    Notifier,
    PromotionPolicy,
    Environment,
    Promotion,
}

impl Kind {
    /// Whether a resource of this kind with no namespace is shared by all namespaces.
    pub fn can_be_shared(self) -> bool {
        !matches!(self, Self::PromotionPolicy | Self::Environment | Self::Promotion)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Case-insensitive. Accepts singular and plural forms.
impl FromStr for Kind {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.to_lowercase().trim_end_matches('s') {
            "connection" => Ok(Self::Connection),
            "receiver" => Ok(Self::Receiver),
            "group" => Ok(Self::Group),
            "freeze" => Ok(Self::Freeze),
            "notifier" => Ok(Self::Notifier),
            "promotionpolicy" | "promotionpolicie" | "policy" | "policie" => {
                Ok(Self::PromotionPolicy)
            }
            "environment" | "env" => Ok(Self::Environment),
            "promotion" => Ok(Self::Promotion),
            _ => Err(InvalidValue::new(
                text,
                "a resource kind",
                "use environment, promotion, promotionpolicy, connection, receiver, group, freeze or notifier",
            )),
        }
    }
}

/// The manifest form of a Promotion: a request to deploy a state to an environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct PromotionRequest {
    pub metadata: Metadata,
    pub spec: PromotionSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct PromotionSpec {
    pub environment: Name,
    /// A state ID or ID prefix.
    pub state: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
pub enum Resource {
    Connection(Connection),
    Receiver(Receiver),
    Group(Group),
    Freeze(Freeze),
    Notifier(Notifier),
    PromotionPolicy(PromotionPolicy),
    Environment(Environment),
    Promotion(PromotionRequest),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceId {
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Name>,
    pub name: Name,
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

impl Metadata {
    pub fn to_resource_id(&self, kind: Kind) -> ResourceId {
        ResourceId { kind, namespace: Some(self.namespace.clone()), name: self.name.clone() }
    }
}

impl SharedMetadata {
    pub fn to_resource_id(&self, kind: Kind) -> ResourceId {
        ResourceId { kind, namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

impl Resource {
    pub fn as_environment(&self) -> Option<&Environment> {
        match self {
            Self::Environment(environment) => Some(environment),
            _ => None,
        }
    }

    pub fn get_id(&self) -> ResourceId {
        match self {
            Self::Connection(r) => r.metadata.to_resource_id(Kind::Connection),
            Self::Receiver(r) => r.metadata.to_resource_id(Kind::Receiver),
            Self::Group(r) => r.metadata.to_resource_id(Kind::Group),
            Self::Freeze(r) => r.metadata.to_resource_id(Kind::Freeze),
            Self::Notifier(r) => r.metadata.to_resource_id(Kind::Notifier),
            Self::PromotionPolicy(r) => r.metadata.to_resource_id(Kind::PromotionPolicy),
            Self::Environment(r) => r.metadata.to_resource_id(Kind::Environment),
            Self::Promotion(r) => r.metadata.to_resource_id(Kind::Promotion),
        }
    }

    pub fn labels(&self) -> &Labels {
        match self {
            Self::Connection(r) => &r.metadata.labels,
            Self::Receiver(r) => &r.metadata.labels,
            Self::Group(r) => &r.metadata.labels,
            Self::Freeze(r) => &r.metadata.labels,
            Self::Notifier(r) => &r.metadata.labels,
            Self::PromotionPolicy(r) => &r.metadata.labels,
            Self::Environment(r) => &r.metadata.labels,
            Self::Promotion(r) => &r.metadata.labels,
        }
    }
}
