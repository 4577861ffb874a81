//! The Environment resource.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::{
    Enabled, EnvName, Mechanisms, Name, RepoSubscriptions, Span, Subscription, Subscriptions,
    WaitFor,
};

const DEFAULT_TIMEOUT: SignedDuration = SignedDuration::from_mins(15);

pub type Labels = BTreeMap<String, String>;

/// Metadata of a namespaced resource.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Metadata {
    pub name: Name,
    #[cfg_attr(feature = "cli", schemars(default = "Name::default_namespace"))]
    pub namespace: Name,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: Labels,
}

impl Metadata {
    pub fn get_qualified_name(&self) -> EnvName {
        EnvName { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub struct Environment {
    pub metadata: Metadata,
    pub spec: EnvironmentSpec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EnvironmentSpec {
    pub subscriptions: Subscriptions,
    pub promotion_mechanisms: Mechanisms,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verification: Option<Verification>,
    /// Compares the objects to be deployed with the live objects and rejects unsafe changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preflight: Option<Enabled>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Verification {
    /// Treats states as healthy in an environment with no health checks, so they can be promoted
    /// downstream.
    #[serde(default)]
    pub assume_healthy: bool,
    /// A state is not healthy until each of these checks is reported as passed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Name>,
    /// A state is not healthy until each of these live objects meets its conditions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wait_for: Vec<WaitFor>,
    /// Timeout for a `waitFor` entry or a stage of instances. Defaults to 15m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
}

impl Environment {
    pub fn get_name(&self) -> EnvName {
        self.metadata.get_qualified_name()
    }

    pub fn get_upstreams(&self) -> Vec<EnvName> {
        self.spec.get_upstreams(&self.get_name())
    }
}

impl EnvironmentSpec {
    pub fn get_upstreams(&self, environment: &EnvName) -> Vec<EnvName> {
        let upstreams = self.subscriptions.upstream_envs.iter();
        upstreams
            .map(|upstream| environment.resolve_name(upstream.namespace.as_ref(), &upstream.name))
            .collect()
    }

    pub fn get_repo_subscriptions(&self) -> Vec<Subscription> {
        self.subscriptions.repos.iter().flat_map(RepoSubscriptions::iter).collect()
    }

    pub fn get_checks(&self) -> &[Name] {
        self.verification.as_ref().map_or(&[], |verification| &verification.checks)
    }

    pub fn get_waits(&self) -> &[WaitFor] {
        self.verification.as_ref().map_or(&[], |verification| &verification.wait_for)
    }

    pub fn get_timeout(&self) -> Span {
        self.verification.as_ref().and_then(|v| v.timeout).unwrap_or(Span(DEFAULT_TIMEOUT))
    }

    pub fn has_applications(&self) -> bool {
        let mechanisms = &self.promotion_mechanisms;
        mechanisms.is_staged() || !mechanisms.app_updates.is_empty()
    }

    pub fn has_health_checks(&self) -> bool {
        self.has_applications() || !self.get_checks().is_empty()
    }

    pub fn assumes_healthy(&self) -> bool {
        self.verification.as_ref().is_some_and(|v| v.assume_healthy)
    }
}
