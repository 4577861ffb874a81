//! Actions of users and external services during a fault phase.

use fakes::{
    argocd::AppFault,
    git::{MergeMethod, PullState},
    github::Webhook,
};
use serde_json::{Value, json};

use super::{
    events::Simulation,
    pipeline::Env,
    requests::RequestKind,
    version::{Tag, Version},
};
use crate::harness::{IMAGE, WEBHOOK_SECRET, worker_pool::Job};

/// Returns a description for the trace, or `None` if the action does not currently apply.
type Action = fn(&mut Simulation) -> Option<String>;

/// Each action with its selection weight.
const ACTIONS: &[(usize, Action)] = &[
    (4, release_with_webhook),
    (1, release_without_webhook),
    (2, redeliver_webhook),
    (1, delete_latest_tag),
    (1, degrade_live_release),
    (4, release_worker),
    (5, promote_version),
    (4, roll_back_env),
    (3, hotfix_env),
    (6, merge_pull_request),
    (8, resume_env),
    (2, refresh_env),
    (3, apply_env),
    (1, delete_env),
    (2, push_unrelated_file),
    (1, push_comment),
    (4, revert_promotion),
];

/// Additional actions for a pipeline with gates.
const GATE_ACTIONS: &[(usize, Action)] = &[(12, approve_version), (4, block_version)];

pub fn run_random_action(sim: &mut Simulation) -> String {
    let gates = GATE_ACTIONS.iter().filter(|_| sim.pipeline.has_gates);
    let weighted = ACTIONS
        .iter()
        .chain(gates)
        .flat_map(|&(weight, action)| std::iter::repeat_n(action, weight));
    let weighted: Vec<Action> = weighted.collect();
    loop {
        if let Some(description) = sim.rng.choice(&weighted).unwrap()(sim) {
            return description;
        }
    }
}

fn publish_version(sim: &mut Simulation) -> (Tag, String) {
    let fault = match sim.rng.u8(..10) {
        0..3 => Some(AppFault::Degraded),
        3 => Some(AppFault::SyncFails),
        _ => None,
    };
    let tag = sim.pipeline.get_latest_version().api.get_next();
    sim.pipeline.publish_release(&sim.pool.context, tag);
    fault.inspect(|fault| sim.pipeline.inject_fault(&sim.pool.context, tag, *fault));
    (tag, format!("{tag} is released, with fault {fault:?}"))
}

pub fn release_with_webhook(sim: &mut Simulation) -> Option<String> {
    let (version, description) = publish_version(sim);
    let webhook = Job::from_image_push(&sim.pool.context, &version.to_string());
    sim.webhooks.push(webhook.clone());
    sim.send_job(webhook);
    Some(description)
}

fn release_without_webhook(sim: &mut Simulation) -> Option<String> {
    sim.needs_poll = true;
    Some(publish_version(sim).1 + ", and no webhook")
}

fn release_worker(sim: &mut Simulation) -> Option<String> {
    let tag = sim.pipeline.get_latest_version().worker?.get_next();
    sim.pipeline.publish_release(&sim.pool.context, tag);
    let request = sim.pool.context.build_registry_webhook(&tag.get_repository(), &tag.to_string());
    sim.send_job(Job::Webhook("registry", request));
    Some(format!("{tag} is released"))
}

fn redeliver_webhook(sim: &mut Simulation) -> Option<String> {
    let webhook = sim.rng.choice(&sim.webhooks)?.clone();
    sim.send_job(webhook);
    Some("an earlier webhook is redelivered".into())
}

fn delete_latest_tag(sim: &mut Simulation) -> Option<String> {
    let version = Version::from_state(
        sim.observed.get_env("test").status.as_ref()?.available_states.first()?,
    )
    .api;
    sim.pool.context.registry.delete_tag(IMAGE, &version.to_string());
    sim.pipeline.releases.get_mut(&version).unwrap().is_tagged = false;
    redeliver_webhook(sim);
    Some(format!("the tag {version} is deleted"))
}

fn degrade_live_release(sim: &mut Simulation) -> Option<String> {
    let env = choose_env(sim);
    let live = sim.observed.get_env(env.name).live_version.api;
    (live != Tag::FIRST_API && sim.pipeline.releases[&live].fault.is_none()).then_some(())?;
    sim.pipeline.inject_fault(&sim.pool.context, live, AppFault::Degraded);
    sim.needs_poll = true;
    Some(format!("{live} becomes Degraded"))
}

/// Chooses a random environment, weighted towards those with an active promotion.
fn choose_env(sim: &mut Simulation) -> Env {
    let is_busy = |env: &&Env| {
        sim.observed
            .get_env(env.name)
            .status
            .as_ref()
            .is_some_and(|status| !status.promotions.is_empty())
    };
    let envs = &sim.pipeline.envs;
    let busy = envs.iter().filter(is_busy).flat_map(|env| [env; 4]);
    sim.rng.choice(envs.iter().chain(busy).collect::<Vec<_>>()).unwrap().clone()
}

/// Like `choose_env`, but returns `None` if the environment has a pending request.
fn choose_idle_env(sim: &mut Simulation) -> Option<Env> {
    Some(choose_env(sim)).filter(|env| !sim.requests.has_pending_request(env.name))
}

fn send_command(
    sim: &mut Simulation,
    env: &Env,
    kind: RequestKind,
    request: Value,
) -> Option<String> {
    sim.observed.get_env(env.name).status.as_ref()?;
    Some(sim.send_request(env, kind, Job::Command(request)))
}

/// Promotes an available or historical state, so the promotion is often a rollback.
fn promote_version(sim: &mut Simulation) -> Option<String> {
    let env = choose_idle_env(sim)?;
    let status = sim.observed.get_env(env.name).status.as_ref()?;
    let history = status.history.iter().map(|entry| &entry.state).take(3);
    let choices: Vec<_> = status.available_states.iter().take(2).chain(history).collect();
    let state = sim.rng.choice(choices)?;
    let request = json!({"command": "promote", "environment": env.id(), "state": state.id});
    send_command(sim, &env, RequestKind::Promote(Version::from_state(state)), request)
}

/// Rolls back to a state in the history, or to the default target.
fn roll_back_env(sim: &mut Simulation) -> Option<String> {
    let env = choose_idle_env(sim)?;
    let history = sim.observed.get_env(env.name).status.as_ref()?.history.get(1..)?;
    let entry = sim.rng.choice(history)?;
    let state = sim.rng.bool().then_some(&entry.state);
    let id = state.map(|state| &state.id);
    let request = json!({"command": "rollback", "environment": env.id(), "state": id});
    send_command(sim, &env, RequestKind::Rollback(state.map(Version::from_state)), request)
}

/// Sets one artifact to any of its releases, which need not have been healthy upstream.
fn hotfix_env(sim: &mut Simulation) -> Option<String> {
    let env = choose_idle_env(sim).filter(|env| !env.upstreams.is_empty())?;
    let tag = *sim.rng.choice(sim.pipeline.releases.keys())?;
    let set = json!({tag.get_artifact_name(): tag.to_string()});
    let request = json!({"command": "hotfix", "environment": env.id(), "set": set});
    send_command(sim, &env, RequestKind::Hotfix(tag), request)
}

/// Merges by rebase, which keeps the message that attributes the commit to its promotion.
pub fn merge_pull_request(sim: &mut Simulation) -> Option<String> {
    let repo = &sim.pool.context.repo;
    let pull_request = repo.list_pull_requests().into_iter().find(|pull_request| {
        pull_request.state == PullState::Open
            && repo.has_branch(&pull_request.head)
            && !repo.has_conflict(pull_request)
    })?;
    let number = pull_request.number;
    repo.merge_pull_request(number, MergeMethod::Rebase);
    let webhook = Webhook::from_pull_request(repo, number, WEBHOOK_SECRET);
    if sim.rng.u8(..4) > 0 {
        sim.send_job(Job::from_github_webhook(webhook));
    }
    Some(format!("a user merges pull request {number}"))
}

fn approve_version(sim: &mut Simulation) -> Option<String> {
    let env = sim
        .pipeline
        .envs
        .iter()
        .find(|env| env.needs_approval && !sim.requests.has_pending_request(env.name))?
        .clone();
    let state = sim.observed.get_env(env.name).status.as_ref()?.available_states.first()?;
    let request = json!({"command": "approve", "environment": env.id(), "state": state.id});
    send_command(sim, &env, RequestKind::Approve(Version::from_state(state)), request)
}

fn block_version(sim: &mut Simulation) -> Option<String> {
    let env = choose_idle_env(sim)?;
    let state = sim.observed.get_env(env.name).status.as_ref()?.available_states.first()?;
    let tag = Version::from_state(state).api;
    let request = json!({"command": "block", "environment": env.id(), "artifact": "api", "version": tag.to_string()});
    send_command(sim, &env, RequestKind::Block(tag), request)
}

fn resume_env(sim: &mut Simulation) -> Option<String> {
    let env = choose_idle_env(sim)?;
    sim.observed.get_env(env.name).status.as_ref()?.hold.as_ref()?;
    send_command(
        sim,
        &env,
        RequestKind::Resume,
        json!({"command": "resume", "environment": env.id()}),
    )
}

fn refresh_env(sim: &mut Simulation) -> Option<String> {
    let env = choose_idle_env(sim)?;
    send_command(
        sim,
        &env,
        RequestKind::Refresh,
        json!({"command": "refresh", "environment": env.id()}),
    )
}

fn apply_env(sim: &mut Simulation) -> Option<String> {
    let is_deleted = |env: &&Env| sim.observed.get_env(env.name).status.is_none();
    let deleted_env = sim.pipeline.envs.iter().find(is_deleted).cloned();
    let mut env = deleted_env
        .or_else(|| choose_idle_env(sim))
        .filter(|env| !sim.requests.has_pending_request(env.name))?;
    sim.is_apply_lock_free().then_some(())?;
    env.is_prune_enabled = sim.rng.bool();
    let job = Job::from_manifests(&sim.pool.context, &env.format_manifests());
    Some(sim.send_request(&env, RequestKind::Apply { is_prune_enabled: env.is_prune_enabled }, job))
}

/// Skips the first environment: once recreated, it could not rediscover a deleted tag.
fn delete_env(sim: &mut Simulation) -> Option<String> {
    let env =
        choose_idle_env(sim).filter(|env| !env.upstreams.is_empty() && sim.is_apply_lock_free())?;
    let request =
        json!({"command": "delete", "kind": "Environment", "namespace": "shop", "name": env.name});
    send_command(sim, &env, RequestKind::Delete, request)
}

fn push_unrelated_file(sim: &mut Simulation) -> Option<String> {
    let text = format!("{}\n", sim.rng.u64(..));
    sim.pool.context.repo.commit("main", "Take notes", &[("NOTES.md", &text)]);
    Some("a user pushes an unrelated file".into())
}

fn push_comment(sim: &mut Simulation) -> Option<String> {
    let env = Some(choose_env(sim)).filter(|env| env.writes_git)?;
    let text = format!("{}# Reviewed.\n", sim.observed.get_env(env.instance).file_text);
    sim.pool.context.repo.commit("main", "Comment", &[(&env.get_file_path(), &text)]);
    Some(format!("a user adds a comment to {}", env.get_file_path()))
}

/// Undoes the last promotion commit, and sometimes earlier ones too, if that only lowers tags.
fn revert_promotion(sim: &mut Simulation) -> Option<String> {
    let env = Some(choose_env(sim)).filter(|env| env.writes_git)?;
    let observed = sim.observed.get_env(env.instance);
    let last = observed.deployments.last().filter(|last| last.promotion.is_some())?;
    let earliest = if sim.rng.bool() { last } else { sim.rng.choice(&observed.deployments)? };
    let (current, target) = (last.after, earliest.before);
    (target.has_tag_below(current) && !current.has_tag_below(target)).then_some(())?;
    let text = sim.pipeline.replace_version(&observed.file_text, target);
    sim.pool.context.repo.commit("main", "Revert", &[(&env.get_file_path(), &text)]);
    Some(format!("a user reverts {} from {current} to {target}", env.instance))
}
