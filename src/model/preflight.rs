//! The predicted effect of a promotion on the cluster.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::AppName;

/// The preflight result for one application.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Preflight {
    pub app: AppName,
    pub action: Action,
    /// Sorted by phase.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<ObjectChange>,
    /// Any entry causes the promotion to be rejected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_checked: Vec<String>,
    /// The number of entries truncated from `changes`, `problems` and `not_checked`.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub left_out: usize,
}

impl Preflight {
    pub fn unchecked(app: AppName, not_checked: Vec<String>) -> Self {
        Self {
            app,
            action: Action::NotChecked,
            changes: Default::default(),
            problems: Default::default(),
            not_checked,
            left_out: Default::default(),
        }
    }
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Install,
    Upgrade,
    Unchanged,
    NotChecked,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Install => "install",
            Self::Upgrade => "upgrade",
            Self::Unchanged => "unchanged",
            Self::NotChecked => "not checked",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ObjectChange {
    pub phase: ApplyPhase,
    pub change: ObjectChangeKind,
    /// `Deployment shop/api`.
    pub object: String,
    /// The first few changed fields. Values are omitted because they may be secret.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ObjectChangeKind {
    Create,
    Update,
    Prune,
    /// The object is no longer in the manifests, and the sync will not prune it.
    Abandon,
}

/// `deploy: update Deployment shop/api (spec.replicas)`.
impl fmt::Display for ObjectChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = format!("{:?}: {:?}", self.phase, self.change).to_lowercase();
        write!(f, "{prefix} {}", self.object)?;
        if self.fields.is_empty() { Ok(()) } else { write!(f, " ({})", self.fields.join(", ")) }
    }
}

/// An apply order in which each object follows its dependencies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ApplyPhase {
    Namespaces,
    Policies,
    Identity,
    Configuration,
    Storage,
    Crds,
    Roles,
    Bindings,
    Infrastructure,
    Deploy,
    Scaling,
    Publish,
    Admission,
}

impl ApplyPhase {
    /// Matches on `group` too: Knative's Service and a cloud operator's Role are workloads.
    pub fn from_group_kind(group: &str, kind: &str) -> Self {
        match (group, kind) {
            ("", "Namespace") => Self::Namespaces,
            ("networking.k8s.io", "NetworkPolicy")
            | ("policy", "PodDisruptionBudget")
            | ("scheduling.k8s.io", "PriorityClass") => Self::Policies,
            ("", "ServiceAccount") => Self::Identity,
            ("", "Secret" | "ConfigMap") => Self::Configuration,
            ("", "PersistentVolume" | "PersistentVolumeClaim")
            | ("storage.k8s.io", "StorageClass") => Self::Storage,
            ("apiextensions.k8s.io", "CustomResourceDefinition") => Self::Crds,
            ("rbac.authorization.k8s.io", "ClusterRole" | "Role") => Self::Roles,
            ("rbac.authorization.k8s.io", "ClusterRoleBinding" | "RoleBinding") => Self::Bindings,
            ("", "Service") | ("cert-manager.io", "Issuer" | "Certificate") => Self::Infrastructure,
            ("autoscaling.k8s.io", "VerticalPodAutoscaler") => Self::Scaling,
            ("monitoring.coreos.com", "PrometheusRule" | "ServiceMonitor" | "PodMonitor")
            | ("networking.k8s.io", "Ingress")
            | ("route.openshift.io", "Route")
            | (
                "console.openshift.io",
                "ConsoleYAMLSample" | "ConsoleQuickStart" | "ConsoleCLIDownload" | "ConsoleLink"
                | "ConsolePlugin",
            ) => Self::Publish,
            (
                "admissionregistration.k8s.io",
                "ValidatingWebhookConfiguration" | "MutatingWebhookConfiguration",
            ) => Self::Admission,
            _ => Self::Deploy,
        }
    }

    /// Workloads are in Argo CD's default wave.
    pub fn to_sync_wave(self) -> i8 {
        self as i8 - Self::Deploy as i8
    }
}

/// The group of an `apiVersion`.
pub fn parse_api_group(api_version: &str) -> &str {
    api_version.split_once('/').map_or_default(|(group, _)| group)
}
