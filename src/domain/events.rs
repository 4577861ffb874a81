//! Derives audit log entries and notifications from a change to an environment record.

use super::{
    environment_update::{EnvironmentUpdate, STALL_ALERT_DELAY},
    gates::format_parenthetical,
};
use crate::model::{
    AuditEntry, ENGINE_ACTOR, EnvironmentRecord, EventKind, HealthStatus, Name, Notification,
    Phase, Promotion, State, compute_fingerprint,
};

/// Returns an entry for each ended promotion, and for a hold that the engine set.
pub fn build_audit_entries(
    before: &EnvironmentRecord,
    update: &EnvironmentUpdate,
) -> Vec<AuditEntry> {
    let name = &update.record.name;
    let at = update.now;
    let promotion_entries = update.ended_promotions.iter().map(|promotion| {
        let Promotion { metadata, state, status, .. } = promotion;
        let actor = status.requested_by.as_deref().unwrap_or(ENGINE_ACTOR);
        let phase = format!("{:?}", status.phase);
        let subject = format!("{name} {} ({})", state.format_summary(), metadata.name);
        let entry =
            AuditEntry::new(promotion.compute_id(), at, actor, &phase.to_lowercase(), subject)
                .with_environment(name, Some(state));
        let reason = status.error.clone().or(status.reason.clone());
        AuditEntry { reason, pull_requests: status.pull_requests.clone(), ..entry }
    });
    let hold_entries = update
        .record
        .hold
        .iter()
        .filter(|hold| before.hold.as_ref() != Some(hold) && hold.by == ENGINE_ACTOR);
    let hold_entries = hold_entries.map(|hold| {
        let entry = AuditEntry::new(
            compute_fingerprint(&(name, hold)),
            at,
            ENGINE_ACTOR,
            "hold",
            name.to_string(),
        );
        AuditEntry { reason: Some(hold.reason.clone()), ..entry.with_environment(name, None) }
    });
    promotion_entries.chain(hold_entries).collect()
}

pub fn build_notifications(
    before: &EnvironmentRecord,
    update: &EnvironmentUpdate,
) -> Vec<Notification> {
    let after = &update.record;
    let at = update.now;
    let name = &after.name;
    let build_notification =
        |event, state: &State, promotion: Option<&Name>, text: String| Notification {
            id: compute_fingerprint(&(event, name, &state.id, promotion, at)),
            event,
            at,
            environment: name.clone(),
            text: format!("{name}: {text}"),
            state: state.clone().strip_environment_fields(),
            promotion: promotion.cloned(),
        };
    let mut notifications = Vec::new();
    for Promotion { metadata, state, status, .. } in &update.ended_promotions {
        let summary = state.format_summary();
        let attribution =
            status.requested_by.as_ref().map_or_default(|requester| format!(" by {requester}"))
                + &format_parenthetical(&status.reason);
        let (event, text) = match status.phase {
            Phase::Completed if status.rollback => {
                (EventKind::RolledBack, format!("rolled back to {summary}{attribution}"))
            }
            Phase::Completed => {
                (EventKind::Promoted, format!("{summary} was promoted{attribution}"))
            }
            Phase::Failed => (
                EventKind::Failed,
                format!("{summary} could not be promoted{}", format_parenthetical(&status.error)),
            ),
            _ => continue,
        };
        notifications.push(build_notification(event, state, Some(&metadata.name), text));
    }
    let get_unhealthy_id = |record: &'_ EnvironmentRecord| {
        let current = record
            .current
            .as_ref()
            .filter(|c| c.last_conclusive_health == Some(HealthStatus::Unhealthy));
        current.map(|current| current.promotion_id.clone())
    };
    if let Some(current) = after.current.as_ref().filter(|_| {
        get_unhealthy_id(after).is_some() && get_unhealthy_id(after) != get_unhealthy_id(before)
    }) {
        let issue = current.state.health.as_ref().and_then(|health| health.issues.first().cloned());
        let text = format!(
            "{} is Unhealthy{}",
            current.state.format_summary(),
            format_parenthetical(&issue)
        );
        notifications.push(build_notification(
            EventKind::Unhealthy,
            &current.state,
            Some(&current.promotion),
            text,
        ));
    }
    if let Some(Promotion { metadata, state, status, .. }) = &update.newly_stalled {
        let text = format!(
            "{} has been retrying for {STALL_ALERT_DELAY:#}{}",
            state.format_summary(),
            format_parenthetical(&status.error)
        );
        notifications.push(build_notification(
            EventKind::Stalled,
            state,
            Some(&metadata.name),
            text,
        ));
    }
    if let Some(state) = &update.newly_awaiting_approval {
        let text = format!(
            "{} awaits approval; use `towpath approve {name} --state {}`",
            state.format_summary(),
            state.id.as_short()
        );
        notifications.push(build_notification(EventKind::AwaitingApproval, state, None, text));
    }
    notifications
}
