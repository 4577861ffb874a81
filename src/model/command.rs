//! The JSON commands that the `api` function accepts from the CLI or `aws lambda invoke`.

use std::{collections::BTreeMap, fmt, str::FromStr};

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    CommitId, EnvName, InvalidValue, Kind, Labels, ManifestFile, Name, ResourceId,
    text::impl_string_serde,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[serde(flatten)]
    pub command: Command,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<IdentityToken>,
    /// Idempotency key: repeating a mutating command with the same ID returns the first response.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
    /// Precondition: the command's plan has this hash, which a dry run returns as `planHash`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "deserialize_precondition")]
    pub if_plan: Option<String>,
    /// Precondition: the environment's current state has this version or ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "deserialize_precondition")]
    pub if_current: Option<String>,
}

/// Rejects `null`, so that a script's unset variable cannot disable a precondition.
fn deserialize_precondition<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    let message = "`ifPlan` and `ifCurrent` cannot be null; specify a string, or omit the field";
    Option::deserialize(deserializer)?.map(Some).ok_or_else(|| serde::de::Error::custom(message))
}

impl From<Command> for Request {
    fn from(command: Command) -> Self {
        Self {
            command,
            identity: None,
            request_id: None,
            reason: None,
            dry_run: false,
            if_plan: None,
            if_current: None,
        }
    }
}

/// A presigned STS request. It is a bearer credential for its signer, so it is never printed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct IdentityToken(pub String);

impl fmt::Debug for IdentityToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("IdentityToken(..)")
    }
}

/// Each variant documents the type of its response's `result`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "camelCase", deny_unknown_fields)]
pub enum Command {
    /// [`ApplyResponse`](super::ApplyResponse).
    Apply { files: Vec<ManifestFile> },
    /// [`DeleteResponse`](super::DeleteResponse).
    Delete { kind: Kind, namespace: Option<Name>, name: Name },
    /// The resource with its `apiVersion` and `kind`: an [`EnvironmentView`](super::EnvironmentView),
    /// a [`PromotionView`](super::PromotionView), or otherwise a [`Resource`](super::Resource).
    Get { kind: Kind, namespace: Option<Name>, name: Name },
    /// A [`Page`](super::Page) of `get` results. Covers all namespaces if `namespace` is unset.
    List {
        kind: Kind,
        namespace: Option<Name>,
        /// Applies only to promotions, which are then sorted newest first.
        environment: Option<Name>,
        selector: Option<Selector>,
        /// Applies only to freezes: adds the covered environments, which reads every environment.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        coverage: bool,
        limit: Option<usize>,
        next: Option<String>,
    },
    /// A page of [`AvailableState`](super::AvailableState): all states of `environment`, or the
    /// newest ten of each environment.
    States {
        namespace: Option<Name>,
        environment: Option<EnvName>,
        limit: Option<usize>,
        next: Option<String>,
    },
    /// A page of [`HistoryEntry`](super::HistoryEntry), newest first.
    History { environment: EnvName, limit: Option<usize>, next: Option<String> },
    /// A page of [`Delivery`](super::Delivery), newest first.
    Deliveries { limit: Option<usize>, next: Option<String> },
    /// A page of [`AuditEntry`](super::AuditEntry), newest first.
    Audit {
        since: Option<Timestamp>,
        until: Option<Timestamp>,
        environment: Option<EnvName>,
        actor: Option<String>,
        digest: Option<String>,
        limit: Option<usize>,
        next: Option<String>,
    },
    /// [`BlocksResponse`](super::BlocksResponse) with all blocks.
    Blocks {},
    /// [`Explanation`](super::Explanation). `version` defaults to the newest incoming state.
    Explain { environment: EnvName, version: Option<String> },
    /// A page of [`Finding`](super::Finding). `limit` counts environments.
    Doctor {
        namespace: Option<Name>,
        environment: Option<EnvName>,
        limit: Option<usize>,
        next: Option<String>,
    },
    /// [`TagsResponse`](super::TagsResponse). `limit` caps the candidates per subscription.
    Tags { environment: EnvName, limit: Option<usize> },
    /// [`RefreshResponse`](super::RefreshResponse).
    Refresh {
        environment: EnvName,
        /// Clears the `min_rank` of each subscription.
        #[serde(default)]
        reset: bool,
    },
    /// [`PromoteResponse`](super::PromoteResponse). Requires exactly one of `state` and `version`.
    Promote {
        environment: EnvName,
        state: Option<String>,
        version: Option<String>,
        /// Skips the registry checks.
        #[serde(default)]
        force: bool,
        /// Bypasses freezes, soak and approvals. Requires an admin and a `reason`.
        #[serde(default, rename = "override")]
        overriding: bool,
        /// Ignores preflight problems. Requires an admin and a `reason`.
        #[serde(default, rename = "overridePreflight")]
        overriding_preflight: bool,
    },
    /// A page of [`PromoteManyItem`](super::PromoteManyItem). Promotes the current state of the
    /// upstream `from` to each selected environment.
    PromoteMany {
        selector: Selector,
        from: Name,
        namespace: Option<Name>,
        /// Bypasses freezes, soak and approvals. Requires an admin and a `reason`.
        #[serde(default, rename = "override")]
        overriding: bool,
        limit: Option<usize>,
        next: Option<String>,
    },
    /// [`PromoteResponse`](super::PromoteResponse). Defaults to the previous healthy state if
    /// `state` and `version` are unset.
    Rollback {
        environment: EnvName,
        state: Option<String>,
        version: Option<String>,
        /// Skips the registry checks.
        #[serde(default)]
        force: bool,
        /// Ignores preflight problems. Requires an admin and a `reason`.
        #[serde(default, rename = "overridePreflight")]
        overriding_preflight: bool,
        /// Pushes where a pull request is configured. Requires an admin and a `reason`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        direct: bool,
        /// Limits the rollback to one instance.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        instance: Option<Name>,
    },
    /// [`PromoteResponse`](super::PromoteResponse) for the state of the last promotion.
    Retry {
        environment: EnvName,
        /// Skips the registry checks.
        #[serde(default)]
        force: bool,
        /// Bypasses freezes, soak and approvals. Requires an admin and a `reason`.
        #[serde(default, rename = "override")]
        overriding: bool,
        /// Ignores preflight problems. Requires an admin and a `reason`.
        #[serde(default, rename = "overridePreflight")]
        overriding_preflight: bool,
    },
    /// [`PromoteResponse`](super::PromoteResponse). `set` replaces artifact versions in the current
    /// state.
    Hotfix {
        environment: EnvName,
        set: BTreeMap<String, String>,
        /// Bypasses freezes, soak and approvals. Requires an admin and a `reason`.
        #[serde(default, rename = "override")]
        overriding: bool,
        /// Ignores preflight problems. Requires an admin and a `reason`.
        #[serde(default, rename = "overridePreflight")]
        overriding_preflight: bool,
    },
    /// [`HoldResponse`](super::HoldResponse).
    Hold { environment: EnvName },
    /// [`CancelResponse`](super::CancelResponse). Cancels all unfinished promotions if `promotion`
    /// is unset.
    Cancel { environment: EnvName, promotion: Option<Name> },
    /// [`ApproveResponse`](super::ApproveResponse). Requires exactly one of `state` and `version`.
    Approve { environment: EnvName, state: Option<String>, version: Option<String> },
    /// [`ReportResponse`](super::ReportResponse). Requires exactly one of `state` and `version`.
    Report {
        environment: EnvName,
        state: Option<String>,
        version: Option<String>,
        check: Name,
        passed: bool,
        /// The commit on a written branch that was applied or tested.
        commit: Option<CommitId>,
    },
    /// [`BlocksResponse`](super::BlocksResponse) with the created block. `version` is resolved in
    /// `environment`.
    Block { environment: EnvName, version: String, artifact: Option<String> },
    /// [`BlocksResponse`](super::BlocksResponse) with the removed block.
    Unblock { artifact: Option<String>, version: String },
    /// [`Diff`](super::Diff). Defaults to the state that `resume` would promote, or else the
    /// newest. With `promotion`, returns the changes in that promotion's commits.
    Diff {
        environment: EnvName,
        state: Option<String>,
        version: Option<String>,
        promotion: Option<Name>,
    },
    /// [`ResumeResponse`](super::ResumeResponse).
    Resume { environment: EnvName },
}

/// The fields of a command that the audit log records.
pub struct AuditSummary {
    pub action: String,
    pub subject: String,
    pub environment: Option<EnvName>,
}

impl Command {
    pub fn to_audit_summary(&self) -> AuditSummary {
        let json = serde_json::json!(self.clone_without_files());
        let get_field = |field: &str| json[field].as_str().map(|value| format!("{value:.300}"));
        let flags = [
            ("force", "--force"),
            ("override", "--override"),
            ("overridePreflight", "--override-preflight"),
            ("reset", "--reset"),
            ("direct", "--direct"),
        ];
        let flags = flags.into_iter().filter(|(field, _)| json[field] == true);
        let action = get_field("command").into_iter().chain(flags.map(|(_, flag)| flag.to_owned()));
        let mut subject: Vec<String> = [
            "kind",
            "environment",
            "selector",
            "from",
            "artifact",
            "promotion",
            "state",
            "version",
            "instance",
            "check",
            "commit",
        ]
        .into_iter()
        .filter_map(get_field)
        .collect();
        let mut environment = get_field("environment").and_then(|name| name.parse().ok());
        match self {
            Self::Apply { files } => {
                subject.extend(files.iter().take(10).map(|file| format!("{:.100}", file.name)))
            }
            Self::Delete { kind, namespace, name } | Self::Get { kind, namespace, name } => {
                subject = vec![
                    ResourceId { kind: *kind, namespace: namespace.clone(), name: name.clone() }
                        .to_string(),
                ];
                let namespace = namespace.clone().unwrap_or_else(Name::default_namespace);
                environment =
                    (*kind == Kind::Environment).then(|| EnvName { namespace, name: name.clone() });
            }
            Self::Hotfix { set, .. } => subject.extend(
                set.iter().take(20).map(|(name, version)| format!("{name:.100}={version:.128}")),
            ),
            Self::Report { passed, .. } => {
                subject.push(if *passed { "passed" } else { "failed" }.into())
            }
            _ => {}
        }
        let action = action.collect::<Vec<_>>().join(" ");
        AuditSummary { action, subject: subject.join(" "), environment }
    }

    fn clone_without_files(&self) -> Self {
        match self {
            Self::Apply { .. } => Self::Apply { files: Vec::new() },
            other => other.clone(),
        }
    }

    /// Whether the command enforces `ifPlan` and `ifCurrent`. This requires that its effect is
    /// known in advance, and is stored in one conditional write to one environment's record.
    pub fn supports_preconditions(&self) -> bool {
        matches!(
            self,
            Self::Promote { .. }
                | Self::Rollback { .. }
                | Self::Retry { .. }
                | Self::Hotfix { .. }
                | Self::Hold { .. }
                | Self::Resume { .. }
                | Self::Cancel { .. }
                | Self::Approve { .. }
                | Self::Report { .. }
        )
    }

    pub fn is_change(&self) -> bool {
        !matches!(
            self,
            Self::Get { .. }
                | Self::List { .. }
                | Self::States { .. }
                | Self::History { .. }
                | Self::Deliveries { .. }
                | Self::Audit { .. }
                | Self::Blocks {}
                | Self::Explain { .. }
                | Self::Doctor { .. }
                | Self::Tags { .. }
                | Self::Diff { .. }
        )
    }
}

/// A label selector whose terms must all match: `team=shop,tier!=canary`.
#[derive(Debug, Clone, PartialEq)]
pub struct Selector {
    original: String,
    terms: Vec<Term>,
}

#[derive(Debug, Clone, PartialEq)]
struct Term {
    key: String,
    value: String,
    must_equal: bool,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.terms
            .iter()
            .all(|term| (labels.get(&term.key) == Some(&term.value)) == term.must_equal)
    }
}

impl FromStr for Selector {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let term = |term: &str| {
            let (key, value) = term.split_once('=')?;
            let value = value.trim_prefix('=').trim().to_owned();
            let must_equal = !key.ends_with('!');
            let key = key.trim_end_matches('!').trim().to_owned();
            (!key.is_empty()).then_some(Term { key, value, must_equal })
        };
        let terms = text.split(',').map(term).collect::<Option<_>>().ok_or_else(|| {
            InvalidValue::new(text, "a label selector", "write it like team=shop,tier!=canary")
        })?;
        Ok(Self { original: text.to_owned(), terms })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.original)
    }
}

impl_string_serde!(Selector);
