//! Matches each desired object to its live object, and computes the differences.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::crd;
use crate::model::{
    Application, ApplyPhase, ManagedObject, ObjectChange, ObjectChangeKind, Preflight,
    parse_api_group, truncate_text,
};

const MAX_LISTED_FIELDS: usize = 5;

/// The built-in Kubernetes kinds that are cluster-scoped.
const CLUSTER_KINDS: [&str; 27] = [
    "APIService",
    "CSIDriver",
    "CSINode",
    "CertificateSigningRequest",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "DeviceClass",
    "FlowSchema",
    "GatewayClass",
    "IngressClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PriorityClass",
    "PriorityLevelConfiguration",
    "RuntimeClass",
    "ServiceCIDR",
    "StorageClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
    "VolumeAttachment",
    "VolumeAttributesClass",
];

/// The API groups in which every kind outside `CLUSTER_KINDS` is namespaced.
const BUILT_IN_GROUPS: [&str; 10] = [
    "",
    "apps",
    "autoscaling",
    "batch",
    "coordination.k8s.io",
    "discovery.k8s.io",
    "networking.k8s.io",
    "policy",
    "rbac.authorization.k8s.io",
    "storage.k8s.io",
];

/// Fields set by the cluster or by Argo CD, which are not part of the deployed manifest.
const IGNORED_FIELDS: [&str; 11] = [
    "status",
    "metadata.creationTimestamp",
    "metadata.generation",
    "metadata.managedFields",
    "metadata.namespace",
    "metadata.resourceVersion",
    "metadata.selfLink",
    "metadata.uid",
    "metadata.annotations.argocd.argoproj.io/installation-id",
    "metadata.annotations.argocd.argoproj.io/tracking-id",
    "metadata.labels.app.kubernetes.io/instance",
];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ObjectId {
    pub group: String,
    pub kind: String,
    /// Empty if the object is known to be cluster-scoped.
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for ObjectId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{:.63} {:.63}{slash}{:.253}", self.kind, self.namespace, self.name)
    }
}

impl ObjectId {
    fn is_crd(&self) -> bool {
        ApplyPhase::from_group_kind(&self.group, &self.kind) == ApplyPhase::Crds
    }
}

pub(super) struct DesiredObject<'a> {
    pub object: &'a Value,
    /// `None` if the scope of the object's kind is unknown.
    pub is_namespaced: Option<bool>,
}

pub(super) struct Inventory<'a> {
    pub desired: BTreeMap<ObjectId, DesiredObject<'a>>,
    managed: BTreeMap<ObjectId, &'a ManagedObject>,
}

fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl<'a> Inventory<'a> {
    pub fn new(app: &Application, objects: &'a [Value], managed: &'a [ManagedObject]) -> Self {
        let mut scopes: HashMap<(&str, &str), bool> = HashMap::new();
        for live_object in managed.iter().filter(|object| !object.live_state.is_null()) {
            scopes
                .insert((&live_object.group, &live_object.kind), !live_object.namespace.is_empty());
        }
        let all_objects = managed.iter().map(|object| &object.live_state).chain(objects);
        for crd in all_objects.filter(|object| object["kind"] == "CustomResourceDefinition") {
            let spec = &crd["spec"];
            scopes.insert(
                (as_text(&spec["group"]), as_text(&spec["names"]["kind"])),
                spec["scope"] != "Cluster",
            );
        }
        let default_namespace = app.get_destination().namespace;
        let to_desired_entry = |object: &'a Value| {
            let group = parse_api_group(as_text(&object["apiVersion"]));
            let kind = as_text(&object["kind"]);
            let is_built_in = BUILT_IN_GROUPS.contains(&group);
            let is_namespaced =
                scopes.get(&(group, kind)).copied().or(match CLUSTER_KINDS.contains(&kind) {
                    true if is_built_in || group.ends_with(".k8s.io") => Some(false),
                    _ => is_built_in.then_some(true),
                });
            let metadata = &object["metadata"];
            let namespace = match as_text(&metadata["namespace"]) {
                _ if is_namespaced == Some(false) => "",
                "" => &default_namespace,
                explicit_namespace => explicit_namespace,
            };
            let name = metadata["name"].as_str().unwrap_or(as_text(&metadata["generateName"]));
            let [group, kind, namespace, name] = [group, kind, namespace, name].map(str::to_owned);
            (ObjectId { group, kind, namespace, name }, DesiredObject { object, is_namespaced })
        };
        let to_managed_entry = |object: &'a ManagedObject| {
            let ManagedObject { group, kind, namespace, name, .. } = object;
            let [group, kind, namespace, name] = [group, kind, namespace, name].map(String::clone);
            (ObjectId { group, kind, namespace, name }, object)
        };
        Self {
            desired: objects.iter().map(to_desired_entry).collect(),
            managed: managed.iter().map(to_managed_entry).collect(),
        }
    }

    pub fn compare_objects(&self, prunes: bool, report: &mut Preflight) {
        for (id, DesiredObject { object, .. }) in &self.desired {
            let managed = self.managed.get(id);
            let live = managed.filter(|managed| !managed.live_state.is_null());
            match live {
                Some(live) => compare_object(id, object, live, report),
                // Argo CD does not list hooks: it recreates them on each sync.
                None if is_hook(object) && !id.is_crd() => {}
                None => report.changes.push(build_change(id, ObjectChangeKind::Create, Vec::new())),
            }
            if id.is_crd() && managed.is_none() {
                report.not_checked.push(format!(
                    "{id} is new to this application, so a copy that something else installed is not compared"
                ));
            }
        }
        let removed = self.managed.iter().filter(|(id, _)| !self.desired.contains_key(id));
        for (id, managed) in removed.filter(|(_, managed)| !managed.live_state.is_null()) {
            let options = get_annotation(&managed.live_state, "argocd.argoproj.io/sync-options");
            let is_pruned = prunes && !options.contains("Prune=false");
            let verb = if is_pruned { ObjectChangeKind::Prune } else { ObjectChangeKind::Abandon };
            report.changes.push(build_change(id, verb, Vec::new()));
            if is_pruned && id.is_crd() {
                report
                    .problems
                    .push(format!("{id} would be pruned, and every object of its kind with it"));
            }
        }
        report.changes.sort_by_key(|change| change.phase);
    }
}

fn get_annotation<'a>(object: &'a Value, key: &str) -> &'a str {
    as_text(&object["metadata"]["annotations"][key])
}

fn is_hook(object: &Value) -> bool {
    ["argocd.argoproj.io/hook", "helm.sh/hook"]
        .iter()
        .any(|key| !get_annotation(object, key).is_empty())
}

fn build_change(id: &ObjectId, verb: ObjectChangeKind, mut fields: Vec<String>) -> ObjectChange {
    if fields.len() > MAX_LISTED_FIELDS {
        let omitted_count = fields.split_off(MAX_LISTED_FIELDS).len();
        fields.push(format!("{omitted_count} more"));
    }
    let fields = fields.into_iter().map(|field| truncate_text(field, 200)).collect();
    ObjectChange {
        phase: ApplyPhase::from_group_kind(&id.group, &id.kind),
        change: verb,
        object: id.to_string(),
        fields,
    }
}

fn compare_object(id: &ObjectId, new: &Value, managed: &ManagedObject, report: &mut Preflight) {
    let is_secret = id.group.is_empty() && id.kind == "Secret";
    if is_secret {
        report.not_checked.push(format!("the values of {id}, which Argo CD hides"));
    }
    if id.is_crd() {
        let unsafe_changes = crd::find_unsafe_changes(&managed.live_state, new);
        report.problems.extend(unsafe_changes.into_iter().map(|reason| format!("{id}: {reason}")));
    }
    let mut visitor = DiffVisitor { is_secret, has_drifted: managed.modified, fields: Vec::new() };
    visitor.visit_value("", new, &managed.target_state, &managed.live_state);
    if !visitor.fields.is_empty() {
        report.changes.push(build_change(id, ObjectChangeKind::Update, visitor.fields));
    }
}

/// A three-way comparison. The cluster adds defaults and normalizes quantities, so a value that is
/// unchanged in the manifests counts only if Argo CD reports the object as out of sync.
struct DiffVisitor {
    is_secret: bool,
    has_drifted: bool,
    fields: Vec<String>,
}

impl DiffVisitor {
    fn visit_value(&mut self, path: &str, new: &Value, old: &Value, live: &Value) {
        let is_hidden = self.is_secret && matches!(path, "data" | "stringData");
        if is_hidden || IGNORED_FIELDS.contains(&path) || (new == old && !self.has_drifted) {
            return;
        }
        let is_map = |value: &Value| value.is_object() || value.is_null();
        match (new, live) {
            (Value::Array(items), Value::Array(live_items)) if items.len() == live_items.len() => {
                for (index, (new, live)) in items.iter().zip(live_items).enumerate() {
                    self.visit_value(&format!("{path}[{index}]"), new, &old[index], live);
                }
            }
            (_, Value::Object(_)) if is_map(new) && is_map(old) => {
                let list_keys = |value: &'_ Value| {
                    value
                        .as_object()
                        .into_iter()
                        .flat_map(|map| map.keys().cloned())
                        .collect::<Vec<_>>()
                };
                let removed_keys = list_keys(old).into_iter().filter(|key| new.get(key).is_none());
                for key in list_keys(new).into_iter().chain(removed_keys) {
                    let child_path =
                        if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                    self.visit_value(&child_path, &new[&key], &old[&key], &live[&key]);
                }
            }
            _ if crd::is_equivalent(new, live) || (is_empty(new) && is_empty(live)) => {}
            _ if new.is_null() && old.is_null() => {}
            _ => self.fields.push(path.to_owned()),
        }
    }
}

/// The cluster does not store empty values.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}
