//! Promotion gates. Automatic and manual promotion, dry runs, `explain` and the final check before
//! the write all use [`evaluate_gates`].

use jiff::{SignedDuration, Timestamp};

use super::{
    ordering::{is_above, is_discovered_after, iter_lowered_artifacts},
    selection::parse_version,
};
use crate::model::{
    Artifact, Block, EnvName, EnvironmentRecord, EnvironmentUid, Freeze, Gate, GateError, Kind,
    Promotion, Quorum, Rejection, Span, State,
};

/// The freezes and blocks, which apply across environments.
#[derive(Debug, Clone, Default)]
pub struct GateRules {
    pub freezes: Vec<Freeze>,
    pub blocks: Vec<Block>,
}

/// A requested or hypothetical promotion.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub state: &'a State,
    pub verified_in: Option<&'a EnvironmentUid>,
    /// `None` for automatic promotion.
    pub requester: Option<&'a str>,
    /// The state has run in this environment before.
    pub is_redeployment: bool,
    /// Requested by `rollback` or `autoRollback`, and so exempt from freezes.
    pub is_rollback: bool,
    pub is_hotfix: bool,
    /// An admin has waived the freezes, the soak and the approvals.
    pub is_overridden: bool,
}

/// The upstream status and approvals of the candidate's state.
#[derive(Debug, Clone, Default)]
pub struct GateInputs {
    /// The state is no longer available from its upstream environment.
    pub is_withdrawn: bool,
    /// One per upstream environment. Loaded only if the policy needs them.
    pub verifications: Vec<UpstreamVerification>,
    pub approvers: Vec<String>,
    pub rejection: Option<Rejection>,
    pub was_deployed: bool,
    pub is_hotfixed: bool,
    /// The latest unblocked state in the history. Loaded only if the current state is blocked.
    pub last_unblocked: Option<State>,
}

#[derive(Debug, Clone)]
pub struct UpstreamVerification {
    pub upstream: EnvName,
    pub is_verified: bool,
    /// The longest confirmed period of continuous health in `upstream`.
    pub longest_healthy: SignedDuration,
    /// The start of the current healthy period in `upstream`, if any.
    pub healthy_since: Option<Timestamp>,
}

impl<'a> Candidate<'a> {
    pub fn new_automatic(state: &'a State) -> Self {
        Self {
            state,
            verified_in: None,
            requester: None,
            is_redeployment: false,
            is_rollback: false,
            is_hotfix: false,
            is_overridden: false,
        }
    }

    pub fn from_promotion(promotion: &'a Promotion) -> Self {
        let status = &promotion.status;
        Self {
            state: &promotion.state,
            verified_in: promotion.verified_in.as_ref(),
            requester: promotion.requester.as_deref(),
            is_redeployment: promotion.is_redeployment,
            is_rollback: promotion.is_emergency_rollback(),
            is_hotfix: status.hotfix,
            is_overridden: status.overridden,
        }
    }

    /// Whether the candidate is exempt from the soak and approvals.
    pub fn is_exempt(&self) -> bool {
        self.is_redeployment || self.is_hotfix || self.is_overridden
    }
}

fn reject(gate: Gate, reason: impl Into<String>, remedy: Option<String>) -> Result<(), GateError> {
    Err(GateError { remedy, ..GateError::new(gate, reason) })
}

/// Fails with the first gate that rejects `candidate`, or else with one that awaits a health check.
pub fn check_gates(
    record: &EnvironmentRecord,
    rules: &GateRules,
    candidate: &Candidate,
    inputs: &GateInputs,
    now: Timestamp,
) -> Result<(), GateError> {
    let results = evaluate_gates(record, rules, candidate, inputs, now).into_iter();
    let errors = results.filter_map(|(_, result)| result.err());
    errors.min_by_key(|error| error.awaits_check_in.is_some()).map_or(Ok(()), Err)
}

/// Returns every applicable gate with its result, in order.
pub fn evaluate_gates(
    record: &EnvironmentRecord,
    rules: &GateRules,
    candidate: &Candidate,
    inputs: &GateInputs,
    now: Timestamp,
) -> Vec<(Gate, Result<(), GateError>)> {
    let name = &record.name;
    let policy = record.policy.as_ref();
    let is_automatic = candidate.requester.is_none();
    let enforced_policy = policy.filter(|_| !candidate.is_exempt());
    let has_upstream = !record.spec.subscriptions.upstream_envs.is_empty();
    let requires_all = enforced_policy.is_some_and(|policy| policy.upstreams == Some(Quorum::All));
    let soak = enforced_policy.and_then(|policy| policy.soak).filter(|_| has_upstream);
    let approvals =
        enforced_policy.map(|policy| policy.approvals).filter(|required_count| *required_count > 0);
    let is_freezable =
        !(candidate.is_overridden || candidate.is_rollback && candidate.is_redeployment);
    let gates = [
        (
            Gate::Deletion,
            record
                .deleting
                .then(|| reject(Gate::Deletion, format!("{name} is being deleted"), None)),
        ),
        (Gate::Block, Some(check_block(rules, candidate.state))),
        (Gate::Order, is_automatic.then(|| check_order(record, rules, candidate.state, inputs))),
        (Gate::Retry, is_automatic.then(|| check_retry(record, candidate.state))),
        (Gate::Upstream, has_upstream.then(|| check_upstream(inputs, requires_all))),
        (Gate::Soak, soak.map(|Span(soak)| check_soak(inputs, soak, requires_all, now))),
        (
            Gate::Approvals,
            approvals
                .map(|required_count| check_approvals(name, candidate, inputs, required_count)),
        ),
        (Gate::Hold, is_automatic.then(|| check_hold(record))),
        (Gate::Rejection, is_automatic.then(|| check_rejection(record, candidate.state, inputs))),
        (Gate::Policy, is_automatic.then(|| check_policy(record, candidate.state))),
        (Gate::Freeze, is_freezable.then(|| check_freeze(record, rules, now))),
    ];
    gates.into_iter().filter_map(|(gate, result)| Some((gate, result?))).collect()
}

impl Block {
    /// An image matches by digest under any tag, or by tag under any digest if the tag is a
    /// version.
    pub fn matches_artifact(&self, artifact: &Artifact) -> bool {
        match (&self.artifact, artifact) {
            (Artifact::Image(blocked), Artifact::Image(image))
                if blocked.repo_url == image.repo_url =>
            {
                blocked.digest == image.digest
                    || (blocked.tag == image.tag && parse_version(&image.tag).is_some())
            }
            (blocked, artifact) => blocked.format_identity() == artifact.format_identity(),
        }
    }
}

impl GateRules {
    pub fn find_block(&self, state: &State) -> Option<&Block> {
        self.blocks
            .iter()
            .find(|block| state.iter_artifacts().any(|artifact| block.matches_artifact(&artifact)))
    }
}

pub fn check_block(rules: &GateRules, state: &State) -> Result<(), GateError> {
    let Some(Block { artifact, by, reason, .. }) = rules.find_block(state) else { return Ok(()) };
    let name = artifact.get_short_name();
    let version = artifact.get_version();
    let message = format!("{name} {version} was blocked by {by}{}", format_parenthetical(reason));
    let blocked_artifacts = rules.blocks.iter().map(|block| &block.artifact);
    let is_unique =
        blocked_artifacts.filter(|a| a.matches_name(name) && a.has_version(version)).count() == 1;
    let (name, version) = match artifact {
        _ if is_unique => (name.to_owned(), version),
        Artifact::Image(image) => (artifact.get_location(), image.digest.as_str()),
        _ => (artifact.get_location(), version),
    };
    reject(Gate::Block, message, Some(format!("towpath unblock {name} --version {version}")))
}

pub fn format_promote_command(environment: &EnvName, state: &State) -> String {
    format!("towpath promote {environment} --state {}", state.id.as_short())
}

pub fn format_rollback_command(environment: &EnvName, state: &State) -> String {
    format!("towpath rollback {environment} --state {}", state.id.as_short())
}

/// A blocked version sets no minimum, so that a mistaken high tag does not stop later releases. Its
/// replacement must exceed the version before it, or else a block would cause a rollback.
fn check_order(
    record: &EnvironmentRecord,
    rules: &GateRules,
    state: &State,
    inputs: &GateInputs,
) -> Result<(), GateError> {
    let Some(current) = record.get_current_state().filter(|current| current.id != state.id) else {
        return Ok(());
    };
    let is_blocked = |artifact| rules.blocks.iter().any(|block| block.matches_artifact(artifact));
    let is_release = |artifact| {
        inputs.last_unblocked.as_ref().is_some_and(|earlier| is_above(artifact, earlier))
    };
    let lowered: Vec<_> = iter_lowered_artifacts(current, state).collect();
    let reason = match lowered.iter().find(|(from, to)| !is_blocked(from) || !is_release(to)) {
        Some((from, to)) => format!(
            "it is older than the current state: {} {} is below {}",
            to.get_short_name(),
            to.get_version(),
            from.get_version()
        ),
        None if !is_discovered_after(state, current) => {
            "it was discovered before the current state".to_owned()
        }
        // Discovery selects an earlier state again when a later one is blocked.
        None if inputs.is_hotfixed => "it was replaced by a hotfix".to_owned(),
        None if inputs.was_deployed && rules.find_block(current).is_some() => {
            "it ran before the current state".to_owned()
        }
        None if record
            .rollbacks
            .iter()
            .any(|rollback| state.first_seen < rollback.abandoned.first_seen) =>
        {
            "it was discovered before a state that was rolled back here".to_owned()
        }
        None => return Ok(()),
    };
    reject(Gate::Order, reason, Some(format_promote_command(&record.name, state)))
}

fn check_retry(record: &EnvironmentRecord, state: &State) -> Result<(), GateError> {
    let mut excluded_states = record.excluded_states.iter();
    let excluded = excluded_states.find(|excluded| {
        excluded.state.state == state.id && excluded.generation == record.generation
    });
    excluded.map_or(Ok(()), |excluded| reject_repeat(Gate::Retry, record, state, &excluded.reason))
}

fn check_rejection(
    record: &EnvironmentRecord,
    state: &State,
    inputs: &GateInputs,
) -> Result<(), GateError> {
    match &inputs.rejection {
        Some(rejection) => reject_repeat(Gate::Rejection, record, state, rejection),
        None if record.rollbacks.iter().any(|rollback| rollback.is_undone_by(state)) => {
            reject_repeat(
                Gate::Rejection,
                record,
                state,
                "it has the artifacts that were rolled back here",
            )
        }
        None => Ok(()),
    }
}

fn reject_repeat(
    gate: Gate,
    record: &EnvironmentRecord,
    state: &State,
    cause: impl std::fmt::Display,
) -> Result<(), GateError> {
    let reason = format!("it is not promoted again because {cause}");
    reject(gate, reason, Some(format_promote_command(&record.name, state)))
}

fn check_upstream(inputs: &GateInputs, requires_all: bool) -> Result<(), GateError> {
    if inputs.is_withdrawn {
        return reject(
            Gate::Upstream,
            "the state turned Unhealthy upstream or was rolled back there, or that environment is gone",
            None,
        );
    }
    match inputs.verifications.iter().find(|verification| requires_all && !verification.is_verified)
    {
        Some(UpstreamVerification { upstream, .. }) => reject(
            Gate::Upstream,
            format!("it has not been Healthy in {upstream}"),
            Some(format!("towpath explain {upstream}")),
        ),
        None => Ok(()),
    }
}

fn check_soak(
    inputs: &GateInputs,
    soak: SignedDuration,
    requires_all: bool,
    now: Timestamp,
) -> Result<(), GateError> {
    // `None` means that the soak cannot end unless the state is deployed upstream again.
    let get_end_time =
        |verification: &UpstreamVerification| match verification.longest_healthy >= soak {
            true => Some(Timestamp::MIN),
            false => verification.healthy_since.map(|since| since + soak),
        };
    let verifications = inputs.verifications.iter().filter(|verification| verification.is_verified);
    let sort_key =
        |verification: &&UpstreamVerification| get_end_time(verification).unwrap_or(Timestamp::MAX);
    let decisive_verification = if requires_all {
        verifications.max_by_key(sort_key)
    } else {
        verifications.min_by_key(sort_key)
    };
    let Some(verification @ UpstreamVerification { upstream, .. }) = decisive_verification else {
        return reject(Gate::Soak, format!("it has not begun its soak of {soak:#}"), None);
    };
    let (until, reason) = match get_end_time(verification) {
        _ if verification.longest_healthy >= soak => return Ok(()),
        Some(end_time) if end_time <= now => {
            let reason = format!("its soak in {upstream} awaits a final health check");
            let awaits_check_in = Some(upstream.clone().into());
            return Err(GateError { awaits_check_in, ..GateError::new(Gate::Soak, reason) });
        }
        Some(end_time) => (Some(end_time), format!("it soaks in {upstream} until {end_time:.0}")),
        None => {
            let longest_healthy = SignedDuration::from_secs(verification.longest_healthy.as_secs());
            (
                None,
                format!(
                    "it was Healthy in {upstream} for {longest_healthy:#}, short of the soak of {soak:#}"
                ),
            )
        }
    };
    Err(GateError { until, ..GateError::new(Gate::Soak, reason) })
}

fn check_approvals(
    name: &EnvName,
    candidate: &Candidate,
    inputs: &GateInputs,
    required_count: u8,
) -> Result<(), GateError> {
    let approval_count = inputs
        .approvers
        .iter()
        .filter(|approver| Some(approver.as_str()) != candidate.requester)
        .count();
    if approval_count >= required_count.into() {
        return Ok(());
    }
    let requester_note = if approval_count < inputs.approvers.len() {
        ", as the requester's own does not count; another promoter must approve or request it"
    } else {
        ""
    };
    let remedy = format!("towpath approve {name} --state {}", candidate.state.id.as_short());
    reject(
        Gate::Approvals,
        format!("it has {approval_count} of {required_count} approvals{requester_note}"),
        requester_note.is_empty().then_some(remedy),
    )
}

fn check_hold(record: &EnvironmentRecord) -> Result<(), GateError> {
    match &record.hold {
        Some(hold) => reject(
            Gate::Hold,
            format!("held: {}", hold.reason),
            Some(format!("towpath resume {}", record.name)),
        ),
        None => Ok(()),
    }
}

fn check_policy(record: &EnvironmentRecord, state: &State) -> Result<(), GateError> {
    let reason = match &record.policy {
        None => "no PromotionPolicy enables automatic promotion",
        Some(policy) if !policy.automatic => "automatic promotion is off",
        Some(policy)
            if policy.upstreams.is_none() && record.spec.subscriptions.upstream_envs.len() > 1 =>
        {
            "with several upstream environments, automatic promotion needs `upstreams: all` or `any`"
        }
        Some(_) => return Ok(()),
    };
    reject(Gate::Policy, reason, Some(format_promote_command(&record.name, state)))
}

fn check_freeze(
    record: &EnvironmentRecord,
    rules: &GateRules,
    now: Timestamp,
) -> Result<(), GateError> {
    let matching_freezes = rules
        .freezes
        .iter()
        .filter(|freeze| record.is_selected_by(&freeze.metadata, freeze.spec.selector.as_ref()));
    let active_freezes = matching_freezes
        .filter_map(|freeze| Some((freeze.spec.get_active_window_end(now)?, freeze)));
    let Some((until, Freeze { metadata, spec })) = active_freezes.max_by_key(|(until, _)| *until)
    else {
        return Ok(());
    };
    let reason = format!(
        "{} lasts until {until:.0}{}",
        metadata.to_resource_id(Kind::Freeze),
        format_parenthetical(&spec.reason)
    );
    Err(GateError { until: Some(until), ..GateError::new(Gate::Freeze, reason) })
}

pub fn format_parenthetical(reason: &Option<String>) -> String {
    reason.as_ref().map_or_default(|reason| format!(" ({reason})"))
}
