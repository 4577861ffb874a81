//! Assesses whether a live object satisfies a `waitFor`.

#[cfg(test)]
mod tests;
mod workload;

use jiff::Timestamp;
use serde_json::Value;

pub use self::workload::WORKLOAD_KINDS;
use super::health::sanitize_message;
use crate::model::{
    Application, CommitId, ExpectedCondition, FieldPath, Health,
    HealthStatus::{Healthy, Progressing, Unhealthy, Unknown},
    ResolvedWait, Span, ValuePattern, truncate_text,
};

/// Argo CD finds a cluster-scoped object only if the requested namespace is empty.
pub fn resolve_namespace(wait: &ResolvedWait, app: &Application) -> String {
    let group = wait.spec.api_version.get_group();
    let kind = wait.spec.kind.as_str();
    let mut resource = app.status.resources.iter();
    let resource =
        resource.find(|r| r.group == group && r.kind == kind && r.name == wait.name.as_str());
    let explicit_namespace = wait.namespace.as_ref().map(ToString::to_string);
    explicit_namespace
        .or(resource.map(|r| r.namespace.clone()))
        .unwrap_or_else(|| app.get_destination().namespace)
}

/// `object` is `None` if it does not exist. `commits` are the commits that contain the state. Each
/// issue includes the observed value.
pub fn assess_wait(wait: &ResolvedWait, object: Option<&Value>, commits: &[CommitId]) -> Health {
    let expected = wait.spec;
    let mut health = match object {
        None => to_progressing("does not exist yet, or is not part of its application"),
        Some(object) if is_stale(&object["status"], object) => {
            to_progressing("has a status that describes its previous generation")
        }
        Some(object) => {
            let rollout =
                expected.rollout.then(|| workload::assess_rollout(expected.kind.as_str(), object));
            let conditions =
                expected.conditions.iter().map(|expected| assess_condition(expected, object));
            let fields = expected
                .fields
                .iter()
                .map(|(path, pattern)| assess_field(path, pattern, object, commits));
            Health::aggregate(rollout.into_iter().chain(conditions).chain(fields))
        }
    };
    for issue in &mut health.issues {
        *issue = format!("{} {} {issue}", expected.kind, wait.name);
    }
    health
}

/// Sets or clears `unmet_since`, and makes `health` `Unhealthy` once `timeout` has elapsed. Returns
/// the deadline while it is pending.
pub fn apply_timeout(
    health: &mut Health,
    unmet_since: &mut Option<Timestamp>,
    timeout: Span,
    now: Timestamp,
) -> Option<Timestamp> {
    if health.status == Healthy {
        *unmet_since = None;
        return None;
    }
    let deadline = *unmet_since.get_or_insert(now) + timeout.0;
    if now < deadline {
        return Some(deadline);
    }
    health.status = Unhealthy;
    health.issues.iter_mut().for_each(|issue| *issue = format!("after {timeout}, {issue}"));
    None
}

fn to_progressing(issue: impl Into<String>) -> Health {
    Health::with_issue(Progressing, issue)
}

/// Whether `status`, or a condition, was written before the object's last change.
fn is_stale(status: &Value, object: &Value) -> bool {
    let observed = &status["observedGeneration"];
    // Argo Rollouts writes the number as a string.
    let observed = observed.as_i64().or_else(|| observed.as_str()?.parse().ok());
    observed
        .zip(object["metadata"]["generation"].as_i64())
        .is_some_and(|(observed_generation, generation)| observed_generation < generation)
}

fn find_condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    object["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind)
}

fn assess_condition(expected: &ExpectedCondition, object: &Value) -> Health {
    let kind = expected.kind.as_str();
    let status = expected.get_status();
    let Some(condition) = find_condition(object, kind) else {
        return to_progressing(format!("has no condition {kind} yet"));
    };
    let observed = format_scalar(&condition["status"]).unwrap_or_default();
    if is_stale(condition, object) {
        return to_progressing(format!(
            "has a condition {kind} that describes its previous generation"
        ));
    }
    // An unquoted `true` in YAML means the same as Kubernetes' "True".
    if observed.eq_ignore_ascii_case(status) {
        return Health::HEALTHY;
    }
    let reason = ["message", "reason"]
        .into_iter()
        .find_map(|key| format_scalar(&condition[key]).filter(|t| !t.is_empty()));
    let reason = reason.map_or_default(|reason| format!(" ({})", sanitize_message(&reason)));
    to_progressing(format!(
        "has condition {kind} at {}, not {status}{reason}",
        quote_value(observed)
    ))
}

fn assess_field(
    path: &FieldPath,
    pattern: &ValuePattern,
    object: &Value,
    commits: &[CommitId],
) -> Health {
    let field_value = path.segments().iter().try_fold(object, |value, step| match value {
        Value::Array(items) => items.get(step.parse::<usize>().ok()?),
        other => other.get(step),
    });
    let Some(field_value) = field_value.filter(|field_value| !field_value.is_null()) else {
        return to_progressing(format!("has no {path} yet"));
    };
    match format_scalar(field_value) {
        _ if pattern.is_any() => Health::HEALTHY,
        Some(observed) if pattern.matches(&observed, commits) => Health::HEALTHY,
        Some(observed) => to_progressing(format!(
            "has {path} at {}, which does not match {pattern}",
            quote_value(observed)
        )),
        None => Health::with_issue(
            Unknown,
            format!("has a list or a map at {path}; name one value inside it in waitFor"),
        ),
    }
}

fn format_scalar(scalar: &Value) -> Option<String> {
    match scalar {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(scalar.to_string()),
        _ => None,
    }
}

fn quote_value(value: String) -> String {
    format!("{:?}", truncate_text(value, 200))
}
