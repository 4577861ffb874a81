//! The mutable state of one environment. It is stored as one item, so a conditional write
//! serializes all concurrent updates from tasks and commands.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    AppName, CurrentState, EffectivePolicy, EnvName, Environment, EnvironmentSpec, Labels,
    PartName, PartStatus, Promotion, PromotionRun, ResourceId, Selector, SharedMetadata, State,
    StateId, Step, compute_fingerprint,
};

/// Unique ID of an environment. A deleted and recreated environment gets a new ID, and keeps only
/// what [`EnvironmentRecord::inherit_from`] lists.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EnvironmentUid(pub String);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EnvironmentRecord {
    pub name: EnvName,
    /// A format 1 worker requires `incarnation`, so it fails to read a format 2 record instead of
    /// rewriting it without the fields that it does not know.
    #[serde(rename = "uid", alias = "incarnation")]
    pub environment_uid: EnvironmentUid,
    /// False until the state records of a format 1 environment are written.
    #[serde(default)]
    pub is_migrated: bool,
    /// The UID of a deleted environment with the same name, whose history this one continues.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history_uid: Option<EnvironmentUid>,
    /// The latest rollbacks that no manual promotion has undone, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rollbacks: Vec<RollbackRecord>,
    /// Set by a downstream environment whose soak has elapsed, until the next health check.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_soak_check_requested: bool,
    /// A copy of the applied spec, written in the same transaction.
    pub spec: EnvironmentSpec,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: Labels,
    /// Incremented on each spec change.
    pub generation: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<EffectivePolicy>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deleting: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    #[serde(default)]
    pub discovery: DiscoveryStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub current: Option<CurrentState>,
    /// The active promotion, which has passed its checks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<PromotionRun>,
    /// The promotions queued after `run`, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queue: Vec<Promotion>,
    /// The most recent states that automatic promotion must not retry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "spent")]
    pub excluded_states: Vec<ExcludedState>,
    /// The error of the last failed promotion. Cleared when another promotion completes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// The values last written to each branch that is edited in place, for drift detection.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(rename = "values")]
    pub value_fingerprints: BTreeMap<String, ValueFingerprints>,
    /// Until this time, a patch whose response was lost could overwrite the next promotion's patch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "unsettledUntil")]
    pub patch_in_flight_until: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub applications: Vec<ObservedApplication>,
    /// The last state for which an `AwaitingApproval` notification was sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "approvalAskedFor")]
    pub approval_requested_for: Option<StateId>,
}

/// Extends a rejection to the states that would undo the rollback.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RollbackRecord {
    pub abandoned: StateRef,
    /// Fingerprints of the artifacts that the rollback replaced.
    pub removed_artifacts: Vec<String>,
}

impl RollbackRecord {
    pub fn new(abandoned: &State, target: &State) -> Self {
        let kept = fingerprint_artifacts(target);
        let mut removed_artifacts = fingerprint_artifacts(abandoned);
        removed_artifacts.retain(|artifact| !kept.contains(artifact));
        Self { abandoned: abandoned.to_state_ref(), removed_artifacts }
    }

    /// Whether `state` has every artifact that the rollback replaced.
    pub fn is_undone_by(&self, state: &State) -> bool {
        let artifacts = fingerprint_artifacts(state);
        !self.removed_artifacts.is_empty()
            && self.removed_artifacts.iter().all(|removed| artifacts.contains(removed))
    }
}

fn fingerprint_artifacts(state: &State) -> Vec<String> {
    state
        .iter_artifacts()
        .map(|artifact| compute_fingerprint(&artifact.format_identity()))
        .collect()
}

/// Maps the fingerprint of each edited key to the fingerprint of its value.
pub type ValueFingerprints = BTreeMap<String, String>;

/// Stops automatic promotion until `resume`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub since: Timestamp,
    pub by: String,
    pub reason: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DiscoveryStatus {
    /// The state most recently derived from the subscriptions.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "newest")]
    pub latest: Option<StateRef>,
    /// A state whose `quietPeriod` has not elapsed yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "settling")]
    pub debouncing: Option<StateRef>,
    /// Arrival time of the webhook or poll that produced `latest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "noticedAt")]
    pub triggered_at: Option<Timestamp>,
    /// Whether `latest` was derived from the current subscriptions.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub up_to_date: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// The artifacts that discovery skipped, for example due to `min_rank`, with the reasons.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh_requested_at: Option<Timestamp>,
    /// The last refresh request that was completed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refreshed_at: Option<Timestamp>,
    /// When the subscriptions were last edited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edited_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StateRef {
    pub state: StateId,
    #[serde(rename = "at")]
    pub first_seen: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExcludedState {
    pub state: StateRef,
    pub generation: u64,
    /// Completes the sentence "It is not promoted again because…".
    #[serde(rename = "because")]
    pub reason: String,
    /// False only in format 1, whose migration converts such an entry to a rejection.
    #[serde(rename = "renewable")]
    pub is_resumable: bool,
}

/// Snapshot of an Argo CD application at the last health assessment. A poll that observes a
/// different fingerprint enqueues the environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObservedApplication {
    pub app: AppName,
    pub connection: ResourceId,
    #[serde(rename = "countsRevision")]
    pub includes_revision: bool,
    /// `None` if the application could not be read.
    pub fingerprint: Option<String>,
    /// Whether `waitFor` refers to the application's objects. List responses omit those, so every
    /// poll enqueues the environment.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_waits: bool,
}

impl EnvironmentRecord {
    pub fn new(environment: &Environment, environment_uid: EnvironmentUid) -> Self {
        Self {
            name: environment.get_name(),
            environment_uid,
            is_migrated: true,
            history_uid: None,
            rollbacks: Vec::new(),
            is_soak_check_requested: false,
            spec: environment.spec.clone(),
            labels: environment.metadata.labels.clone(),
            generation: 1,
            policy: None,
            deleting: false,
            hold: None,
            discovery: DiscoveryStatus::default(),
            current: None,
            run: None,
            queue: Vec::new(),
            excluded_states: Vec::new(),
            failure: None,
            value_fingerprints: BTreeMap::new(),
            patch_in_flight_until: None,
            applications: Vec::new(),
            approval_requested_for: None,
        }
    }

    /// The partition of the environment's history and state records.
    pub fn get_history_uid(&self) -> &EnvironmentUid {
        self.history_uid.as_ref().unwrap_or(&self.environment_uid)
    }

    /// The position of the next history entry to be stored: that of the current state, if any.
    pub fn get_history_end(&self) -> u64 {
        self.current.as_ref().map_or(1, |current| current.position)
    }

    /// Continues from `deleted`. Its state is still deployed, and must be verified again.
    pub fn inherit_from(self, deleted: Self) -> Self {
        let history_uid = Some(deleted.get_history_uid().clone());
        let current = deleted.current.map(|current| CurrentState {
            last_conclusive_health: None,
            healthy_since: None,
            healthy_until: None,
            can_auto_rollback: false,
            ..current
        });
        let Self { rollbacks, value_fingerprints, .. } = deleted;
        Self { history_uid, current, rollbacks, value_fingerprints, ..self }
    }

    pub fn get_upstreams(&self) -> Vec<EnvName> {
        self.spec.get_upstreams(&self.name)
    }

    /// Whether a Freeze or Notifier applies to this environment. A namespaced one applies only
    /// within its namespace.
    pub fn is_selected_by(&self, metadata: &SharedMetadata, selector: Option<&Selector>) -> bool {
        metadata.covers_environment(selector, &self.name.namespace, &self.labels)
    }

    /// Oldest first.
    pub fn iter_unfinished_promotions(&self) -> impl DoubleEndedIterator<Item = &Promotion> {
        self.run.iter().map(|run| &run.promotion).chain(&self.queue)
    }

    pub fn get_current_state(&self) -> Option<&State> {
        self.current.as_ref().map(|current| &current.state)
    }

    /// Whether the running promotion has made its state the current one.
    pub fn has_run_written(&self) -> bool {
        let run_and_current = self.run.as_ref().zip(self.current.as_ref());
        run_and_current
            .is_some_and(|(run, current)| current.promotion_id == run.promotion.compute_id())
    }

    /// The running promotion, if it is waiting for a stage to become healthy.
    pub fn get_run_between_stages(&self) -> Option<&PromotionRun> {
        self.run.as_ref().filter(|run| matches!(run.step, Step::AwaitHealth { .. }))
    }

    /// The running promotion, if its previous stages are complete and the next has had no side
    /// effects. Health and gates can still stop it at this point.
    pub fn get_run_before_stage(&self) -> Option<&PromotionRun> {
        self.run.as_ref().filter(|run| match run.step {
            _ if run.rollout.is_none() || !self.has_run_written() => false,
            Step::AwaitHealth { .. } => true,
            Step::Prepare | Step::Write { .. } | Step::PullRequest(_) => {
                run.branch_writes.is_empty()
            }
            Step::Sync { .. } => false,
        })
    }

    /// The state that a rollback has only partially deployed.
    pub fn get_unfinished_rollback(&self) -> Option<&State> {
        let is_partial = |current: &&CurrentState| {
            current.is_rollback && current.mechanisms_fingerprint.is_none()
        };
        self.current.as_ref().filter(is_partial).map(|current| &current.state)
    }

    /// Empty unless the environment has instances.
    pub fn get_part_statuses(&self) -> Vec<PartStatus> {
        let get_status = |name: PartName| {
            let part = self.current.as_ref().and_then(|current| current.find_part(&name));
            let instance = match name {
                PartName::Whole => return None,
                PartName::Prereqs => None,
                PartName::Instance(instance) => Some(instance),
            };
            let issue = part.and_then(|part| part.issue.clone());
            Some(PartStatus { instance, health: part.map(|part| part.health), issue })
        };
        self.spec
            .promotion_mechanisms
            .get_stages()
            .into_iter()
            .flatten()
            .filter_map(get_status)
            .collect()
    }

    /// The error of the last failed promotion, if that promotion was for `state`.
    pub fn get_failure(&self, state: &State) -> Option<&String> {
        let excluded =
            self.excluded_states.iter().find(|excluded| excluded.state.state == state.id)?;
        self.failure.as_ref().filter(|failure| failure.starts_with(&excluded.reason))
    }

    /// Joins the errors that block discovery, health checks or promotion.
    pub fn format_errors(&self) -> Option<String> {
        let retrying = self
            .iter_unfinished_promotions()
            .filter_map(|promotion| promotion.status.error.as_ref());
        let health = self.current.iter().filter_map(|current| current.health_error.as_ref());
        let messages = retrying.chain(&self.failure).chain(&self.discovery.errors).chain(health);
        let mut errors: Vec<&str> = messages.map(String::as_str).collect();
        errors.dedup();
        (!errors.is_empty()).then(|| errors.join("; "))
    }
}

impl State {
    pub fn to_state_ref(&self) -> StateRef {
        StateRef { state: self.id.clone(), first_seen: self.first_seen }
    }
}
