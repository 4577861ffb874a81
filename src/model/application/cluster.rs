//! Argo CD API types for an application's cluster objects and its project's restrictions.

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// An application sets either `server` or `name`. In an AppProject, all fields are patterns.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Destination {
    pub server: String,
    pub name: String,
    pub namespace: String,
}

/// An object that is in the application's current manifests or that it has deployed.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ManagedObject {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// Null if the object does not exist in the cluster.
    #[serde(deserialize_with = "deserialize_json_string")]
    pub live_state: Value,
    /// Null if the manifests no longer contain the object.
    #[serde(deserialize_with = "deserialize_json_string")]
    pub target_state: Value,
    /// Whether Argo CD reports a difference between `live_state` and `target_state`.
    pub modified: bool,
}

/// A Kubernetes object, which Argo CD encodes as a JSON string.
#[derive(Debug, Deserialize)]
pub struct Manifest(#[serde(deserialize_with = "deserialize_json_string")] pub Value);

fn deserialize_json_string<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    serde_json::from_str(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// The spec of an AppProject, merged with the specs of its global projects.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProjectRules {
    pub destinations: Vec<Destination>,
    pub cluster_resource_whitelist: Vec<KindPattern>,
    pub cluster_resource_blacklist: Vec<KindPattern>,
    /// Empty allows all.
    pub namespace_resource_whitelist: Vec<KindPattern>,
    pub namespace_resource_blacklist: Vec<KindPattern>,
    pub permit_only_project_scoped_clusters: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct KindPattern {
    pub group: String,
    pub kind: String,
    /// Empty matches all.
    pub name: String,
}

impl ProjectRules {
    pub fn with_global(mut self, global: Self) -> Self {
        self.destinations.extend(global.destinations);
        self.cluster_resource_whitelist.extend(global.cluster_resource_whitelist);
        self.cluster_resource_blacklist.extend(global.cluster_resource_blacklist);
        self.namespace_resource_whitelist.extend(global.namespace_resource_whitelist);
        self.namespace_resource_blacklist.extend(global.namespace_resource_blacklist);
        self
    }
}

/// The objects that would be deployed.
#[derive(Debug)]
pub enum RenderedObjects {
    Objects(Vec<Value>),
    /// Argo CD failed to render the manifests. Contains its error message.
    RenderFailed(String),
    Unknown(String),
}
