//! Invariant: `explain` is true. Running the remedies that it prints has the effect that it states.

use serde_json::{Value, json};
use towpath::model::{Explanation, Finding, FindingStatus};

use super::{
    events::Simulation,
    pipeline::Env,
    requests::RequestKind,
    version::{Tag, Version},
};
use crate::harness::worker_pool::Job;

/// Runs the remedies of one state that is stopped, if there is one. Requires an idle pipeline.
pub async fn check_remedies(sim: &mut Simulation) {
    let mut candidates = Vec::new();
    for env in sim.pipeline.envs.iter().filter(|env| env.instance == env.name) {
        let observed = sim.observed.get_env(env.name);
        let Some(status) = &observed.status else { continue };
        let history = status.history.iter().map(|entry| &entry.state);
        let versions = status.available_states.iter().chain(history).map(Version::from_state);
        let versions = versions.filter(|version| Some(*version) != observed.get_current_version());
        candidates.extend(versions.map(|version| (env.clone(), version)));
    }
    sim.rng.shuffle(&mut candidates);
    for (env, version) in candidates {
        let steps = explain_version(sim, &env, version).await;
        let stopped_steps = steps.iter().filter(|step| step.standing == FindingStatus::Stopped);
        let remedies: Option<Vec<_>> = stopped_steps
            .map(|step| parse_remedy(step.remedy.as_deref()?, &env, version))
            .collect();
        if let Some(remedies) = remedies.filter(|remedies| !remedies.is_empty()) {
            return run_remedies(sim, &env, version, &steps, remedies).await;
        }
    }
}

async fn run_remedies(
    sim: &mut Simulation,
    env: &Env,
    version: Version,
    steps: &[Finding],
    mut remedies: Vec<(RequestKind, Value)>,
) {
    let is_promotion = |kind: RequestKind| kind.get_target().is_some();
    // One command can be the remedy of several gates, and it needs the other gates to be open.
    remedies.sort_by_key(|(kind, _)| is_promotion(*kind));
    remedies.dedup();
    let is_manual = remedies.iter().any(|(kind, _)| is_promotion(*kind));
    // The simulation has one caller, whose approval does not count for its own promotion.
    if is_manual && remedies.iter().any(|(kind, _)| matches!(kind, RequestKind::Approve(_))) {
        return;
    }
    let was_held = sim.observed.get_env(env.name).is_held();
    let deployment_count = sim.observed.get_env(env.name).deployments.len();
    for (kind, command) in remedies {
        let description = sim.send_request(env, kind, Job::Command(command));
        sim.log_step(format!("== a remedy of explain, {description}"));
        sim.run_recovery_phase().await;
        let is_accepted = sim.requests.0.last().unwrap().result.is_some();
        assert!(is_accepted, "the remedy {description} was rejected: {steps:#?}");
    }

    // `explain` does not read Git. A revert that is detected only now requires another `resume`.
    let has_revert = sim.observed.list_instances(&sim.pipeline, env.name).iter().any(|instance| {
        instance.deployments.last().is_some_and(|deployment| deployment.promotion.is_none())
    });
    if has_revert && !is_manual && sim.observed.get_env(env.name).is_held() {
        let command = json!({"command": "resume", "environment": env.id()});
        sim.send_request(env, RequestKind::Resume, Job::Command(command));
        sim.run_recovery_phase().await;
    }

    let observed = sim.observed.get_env(env.name);
    let new_deployments = &observed.deployments[deployment_count..];
    assert!(
        observed.specified_version == version
            || new_deployments.iter().any(|deployment| deployment.after == version),
        "the remedies did not deploy {version} to {}: {steps:#?}\n{}",
        env.name,
        sim.get_state()
    );
    let states_hold =
        steps.iter().any(|step| step.check == "hold" && step.standing == FindingStatus::Noted);
    // `autoRollback` sets a hold of its own.
    let may_roll_back = env.has_auto_rollback && sim.pipeline.get_fault(version).is_some();
    assert!(
        !is_manual || may_roll_back || observed.is_held() == (was_held || states_hold),
        "the hold of {} differs from the stated effect: {steps:#?}\n{}",
        env.name,
        sim.get_state()
    );
}

async fn explain_version(sim: &Simulation, env: &Env, version: Version) -> Vec<Finding> {
    let terms = version.iter_tags().map(|tag| format!("{}={tag}", tag.get_artifact_name()));
    let selector = terms.collect::<Vec<_>>().join(",");
    let request = json!({"command": "explain", "environment": env.id(), "version": selector});
    let response = sim.pool.context.send_command(request).await.unwrap();
    serde_json::from_value::<Explanation>(response).unwrap().steps
}

/// Converts a command line to its request. `None` if `remedy` is not a changing command for `env`.
fn parse_remedy(remedy: &str, env: &Env, version: Version) -> Option<(RequestKind, Value)> {
    let words: Vec<_> = remedy.strip_prefix("towpath ")?.split(' ').collect();
    let (kind, state) = match words[..] {
        ["unblock", artifact, "--version", tag] => {
            let command = json!({"command": "unblock", "artifact": artifact, "version": tag});
            return Some((RequestKind::Unblock(Tag::parse_all(tag)[0]), command));
        }
        [_, environment, ..] if environment != env.id() => return None,
        ["resume", _] => (RequestKind::Resume, None),
        ["approve", _, "--state", state] => (RequestKind::Approve(version), Some(state)),
        ["rollback", _, "--state", state] => (RequestKind::Rollback(Some(version)), Some(state)),
        ["promote", _, "--state", state] => (RequestKind::Promote(version), Some(state)),
        ["promote", _, "--state", state, "--override", "--reason", _] => {
            (RequestKind::Override(version), Some(state))
        }
        _ => panic!("unknown remedy: {remedy}"),
    };
    let mut command = json!({"command": words[0], "environment": words[1]});
    if let Some(state) = state {
        command["state"] = state.into();
    }
    if matches!(kind, RequestKind::Override(_)) {
        command["override"] = true.into();
    }
    Some((kind, command))
}
