//! The preconditions `ifPlan` and `ifCurrent`, and the plan hash that a dry run returns.
//!
//! The hash must be equal for a dry run and its confirmation, whoever sends them and whenever. It
//! therefore excludes timestamps, generated names, and the request's caller and reason.

use serde_json::{Value, json};

use super::version_selector::matches_version_or_id;
use crate::model::{
    Command, EnvironmentRecord, Promotion, Request, State, compute_fingerprint, is_lower_hex,
};

const PLAN_HASH_LENGTH: usize = 16;
/// The command fields that only select a state. The hash covers the selected state instead.
const SELECTOR_FIELDS: [&str; 3] = ["state", "version", "set"];

/// The effect of a command on one environment.
pub struct RecordEffect<'a> {
    pub before: &'a EnvironmentRecord,
    pub after: &'a EnvironmentRecord,
    pub created: &'a [Promotion],
    pub ended: &'a [Promotion],
}

/// Rejects a precondition that is malformed, or that the command cannot enforce.
pub fn validate_preconditions(request: &Request) -> Result<(), String> {
    let Request { command, if_plan, if_current, .. } = request;
    if (if_plan.is_some() || if_current.is_some()) && !command.supports_preconditions() {
        return Err("this command does not support `ifPlan` or `ifCurrent`; omit them".into());
    }
    if let Some(hash) = if_plan
        && (hash.len() != PLAN_HASH_LENGTH || !is_lower_hex(hash))
    {
        return Err(format!(
            "`ifPlan` must be the `planHash` of a dry run, which has {PLAN_HASH_LENGTH} hex digits"
        ));
    }
    if if_current.as_ref().is_some_and(|version| version.trim().is_empty()) {
        return Err("`ifCurrent` is blank; specify a version or a state ID".into());
    }
    Ok(())
}

/// `state` is the state that the command acts on or, for `resume`, the one that is promoted next.
pub fn compute_plan_hash(
    command: &Command,
    effect: &RecordEffect,
    state: Option<&State>,
) -> String {
    let RecordEffect { before, after, created, ended } = effect;
    let mut arguments = json!(command);
    if let Value::Object(fields) = &mut arguments {
        fields.retain(|name, _| !SELECTOR_FIELDS.contains(&name.as_str()));
    }
    compute_fingerprint(&json!({
        "arguments": arguments,
        "state": state.map(|state| &state.id),
        // The generation alone is insufficient, because it restarts in a recreated environment.
        "spec": (before.generation, &before.spec),
        "current": before.get_current_state().map(|state| &state.id),
        "holdBefore": before.hold.as_ref().map(|hold| (&hold.by, &hold.reason)),
        "isHeldAfter": after.hold.is_some(),
        "unfinished": summarize_promotions(before.iter_unfinished_promotions()),
        "created": summarize_promotions(created.iter()),
        "ended": summarize_promotions(ended.iter()),
    }))
}

fn summarize_promotions<'a>(promotions: impl Iterator<Item = &'a Promotion>) -> Vec<Value> {
    let summarize_promotion = |promotion: &Promotion| {
        let status = &promotion.status;
        json!({
            "state": promotion.state.id,
            "automatic": promotion.is_automatic(),
            "rollback": status.rollback,
            "hotfix": status.hotfix,
            "waivers": [status.forced, status.overridden, status.preflight_overridden],
        })
    };
    promotions.map(summarize_promotion).collect()
}

/// Returns the message of the first precondition of `request` that does not hold.
pub fn check_preconditions(
    request: &Request,
    effect: &RecordEffect,
    plan_hash: &str,
) -> Result<(), String> {
    if let Some(expected) = &request.if_current {
        check_current_state(expected, effect)?;
    }
    match &request.if_plan {
        Some(expected) if expected != plan_hash => Err(format!(
            "the plan for {} is no longer {expected}, so nothing was changed; review a new dry run",
            effect.before.name
        )),
        _ => Ok(()),
    }
}

fn check_current_state(expected: &str, effect: &RecordEffect) -> Result<(), String> {
    let name = &effect.before.name;
    let current = effect.before.get_current_state();
    if !current.is_some_and(|state| matches_version_or_id(state, expected)) {
        let actual = current.map_or("no current state".to_owned(), State::format_summary);
        return Err(format!(
            "`ifCurrent` is {expected:.128}, but {name} has {actual}, so nothing was changed; review `towpath history {name}`"
        ));
    }
    // A new promotion replaces the state of the promotion that precedes it in the queue.
    let preceding = effect.after.iter_unfinished_promotions().rev().nth(effect.created.len());
    match preceding.filter(|_| !effect.created.is_empty()) {
        Some(promotion) if !matches_version_or_id(&promotion.state, expected) => Err(format!(
            "`ifCurrent` is {expected:.128}, but promotion {} deploys {} to {name} first, so nothing was changed; wait for it or cancel it",
            promotion.metadata.name,
            promotion.state.format_summary()
        )),
        _ => Ok(()),
    }
}
