//! Table formatters, one per list type. Free text goes in the last column.

use std::fmt::Display;

use jiff::Timestamp;
use serde::Serialize;

use super::console::format_table_with_headers;
use crate::{
    domain::status_problems::{StatusProblem, list_problems},
    model::{
        AuditEntry, AvailableState, Block, Connection, Delivery, EnvironmentView, Freeze,
        FreezeView, Group, HistoryEntry, Labels, Notifier, PromotionPolicy, PromotionView,
        Receiver, SecretRef, Selector, SharedMetadata, State, Subject, Subscription,
    },
};

/// Longer notes are truncated. `get` with the resource's name shows the full text.
const MAX_NOTE_CHARS: usize = 100;

/// Formats the time from `timestamp` to `now`, such as `45s`, `12m`, `30h` or `9d`.
pub fn format_age(timestamp: Timestamp, now: Timestamp) -> String {
    match now.duration_since(timestamp).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn format_health(state: &State) -> String {
    state.health.as_ref().map_or_default(|health| format!("{:?}", health.status))
}

pub fn join_with_commas(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn truncate_note(note: Option<String>) -> String {
    let note = note.unwrap_or_default();
    match note.char_indices().nth(MAX_NOTE_CHARS) {
        Some((end, _)) => format!("{}…", &note[..end]),
        None => note,
    }
}

/// Formats an enum variant with its serialized name, as in manifests.
fn format_enum(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

fn format_shared_name(metadata: &SharedMetadata) -> String {
    match &metadata.namespace {
        Some(namespace) => format!("{namespace}/{}", metadata.name),
        None => metadata.name.to_string(),
    }
}

fn format_secret_ref(reference: &SecretRef) -> String {
    match reference {
        SecretRef::SecretsManager(name) => format!("secretsManager:{name}"),
        SecretRef::Ssm(name) => format!("ssm:{name}"),
        SecretRef::Env(name) => format!("env:{name}"),
        SecretRef::File(path) => format!("file:{}", path.display()),
    }
}

fn format_subjects(items: &[Subject]) -> String {
    join_with_commas(
        items.iter().map(|subject| format!("{:?} {}", subject.subject_type, subject.name)),
    )
}

/// Formats the problems, most severe first, and then the hold. Without a problem, formats what the
/// next release waits for.
fn format_next_column(view: &EnvironmentView) -> String {
    let status = &view.status;
    if status.deleting {
        return "being deleted".to_owned();
    }
    let hold = status.hold.as_ref().map(|hold| format!("on hold: {}", hold.reason));
    let problems = list_problems(view);
    if !problems.is_empty() {
        let messages = problems.into_iter().map(|problem| match problem {
            StatusProblem::HealthIssue(issue) => issue.to_owned(),
            StatusProblem::Error(error) => format!("error: {error}"),
        });
        return messages.chain(hold).collect::<Vec<_>>().join("; ");
    }
    let health = status.current_state.as_ref().and_then(|state| state.health.as_ref());
    let note = status.notes.first().or(health.and_then(|health| health.issues.first()));
    status.waiting.clone().or(hold).or(note.cloned()).unwrap_or_default()
}

/// The last column is never truncated, because it may end with a command to run.
pub fn format_status(items: &[EnvironmentView], now: Timestamp) -> Vec<String> {
    let format_row = |view: &EnvironmentView| {
        let EnvironmentView { metadata, status, .. } = view;
        let current = status.current_state.as_ref();
        [
            metadata.get_qualified_name().to_string(),
            current.map_or_default(State::format_summary),
            current.map_or_default(format_health),
            status.history.first().map_or_default(|entry| format_age(entry.promoted_at, now)),
            format_next_column(view),
        ]
    };
    format_table_with_headers(
        ["NAME", "VERSION", "HEALTH", "AGE", "NEXT"],
        items.iter().map(format_row),
    )
}

pub fn format_environments(items: &[EnvironmentView], _: Timestamp) -> Vec<String> {
    let format_row = |view: &EnvironmentView| {
        let current = view.status.current_state.as_ref();
        [
            view.metadata.get_qualified_name().to_string(),
            current.map_or_default(State::format_summary),
            current.map_or_default(format_health),
            format_labels(&view.metadata.labels),
            truncate_note(Some(join_with_commas(list_sources(view)))),
        ]
    };
    format_table_with_headers(
        ["NAME", "VERSION", "HEALTH", "LABELS", "FOLLOWS"],
        items.iter().map(format_row),
    )
}

pub fn format_labels(labels: &Labels) -> String {
    join_with_commas(labels.iter().map(|(key, value)| format!("{key}={value}")))
}

pub fn list_sources(EnvironmentView { metadata, spec, .. }: &EnvironmentView) -> Vec<String> {
    let repos = spec.get_repo_subscriptions().into_iter().map(|subscription| match subscription {
        Subscription::Git(git) => git.repo_url.to_string(),
        Subscription::Image(image) => image.repo_url.to_string(),
        Subscription::Chart(chart) => format!("{} in {}", chart.name, chart.registry_url),
    });
    let upstreams = spec.get_upstreams(&metadata.get_qualified_name());
    repos.chain(upstreams.iter().map(ToString::to_string)).collect()
}

pub fn format_promotions(items: &[PromotionView], now: Timestamp) -> Vec<String> {
    let format_row = |view: &PromotionView| {
        let status = &view.status.progress;
        [
            view.metadata.get_qualified_name().to_string(),
            view.status.summary.clone(),
            format!("{:?}", status.phase),
            format_age(status.times.created, now),
            status.requested_by.clone().unwrap_or_else(|| "automatic".into()),
            truncate_note(
                status.error.clone().or(status.waiting.clone()).or(status.reason.clone()),
            ),
        ]
    };
    format_table_with_headers(
        ["NAME", "RELEASE", "PHASE", "AGE", "BY", "NOTE"],
        items.iter().map(format_row),
    )
}

pub fn format_states(items: &[AvailableState], now: Timestamp) -> Vec<String> {
    let format_row = |AvailableState { environment, state }: &AvailableState| {
        let id = state.id.as_short().to_owned();
        let provenance = join_with_commas(&state.provenance);
        [
            environment.to_string(),
            id,
            format_age(state.first_seen, now),
            provenance,
            state.format_summary(),
        ]
    };
    format_table_with_headers(
        ["ENVIRONMENT", "STATE", "AGE", "FROM", "RELEASE"],
        items.iter().map(format_row),
    )
}

pub fn format_history(items: &[HistoryEntry], now: Timestamp) -> Vec<String> {
    let format_row = |HistoryEntry { state, promoted_at, promotion, .. }: &HistoryEntry| {
        let id = state.id.as_short().to_owned();
        [
            id,
            state.format_summary(),
            format_health(state),
            format_age(*promoted_at, now),
            promotion.to_string(),
        ]
    };
    format_table_with_headers(
        ["STATE", "RELEASE", "HEALTH", "AGE", "PROMOTION"],
        items.iter().map(format_row),
    )
}

pub fn format_deliveries(items: &[Delivery], now: Timestamp) -> Vec<String> {
    let format_row = |delivery: &Delivery| {
        let matched = match (&delivery.matched[..], &delivery.unmatched[..]) {
            ([], []) => "nothing".to_owned(),
            ([], unmatched) => format!("nothing follows {}", join_with_commas(unmatched)),
            (matched, _) => join_with_commas(matched),
        };
        [
            format_age(delivery.received_at, now),
            delivery.receiver.clone(),
            delivery.event.clone(),
            matched,
        ]
    };
    format_table_with_headers(["AGE", "RECEIVER", "EVENT", "MATCHED"], items.iter().map(format_row))
}

pub fn format_audit_log(items: &[AuditEntry], _: Timestamp) -> Vec<String> {
    let format_row = |entry: &AuditEntry| {
        let refused = entry.refused.as_ref().map(|message| format!("refused: {message}"));
        let AuditEntry { at, actor, action, subject, reason, .. } = entry.clone();
        let changes =
            entry.changes.as_ref().map(|changes| truncate_note(Some(changes.to_string())));
        let notes: Vec<_> = refused
            .or(reason)
            .into_iter()
            .chain(entry.pull_requests.iter().map(ToString::to_string))
            .chain(changes)
            .collect();
        [format!("{at:.0}"), actor, action, subject, notes.join("; ")]
    };
    format_table_with_headers(
        ["TIME", "BY", "ACTION", "SUBJECT", "NOTE"],
        items.iter().map(format_row),
    )
}

pub fn format_policies(items: &[PromotionPolicy], _: Timestamp) -> Vec<String> {
    let format_row = |policy: &PromotionPolicy| {
        let gates = [
            policy.soak.map(|soak| format!("soak {soak}")),
            policy.upstreams.map(|quorum| format!("upstreams {}", format_enum(quorum))),
            (policy.approvals > 0).then(|| format!("approvals {}", policy.approvals)),
            policy.auto_rollback.then(|| "autoRollback".to_owned()),
        ];
        [
            policy.metadata.get_qualified_name().to_string(),
            policy.environment.to_string(),
            if policy.enable_auto_promotion { "yes" } else { "no" }.to_owned(),
            join_with_commas(gates.into_iter().flatten()),
            format_subjects(&policy.authorized_promoters),
        ]
    };
    format_table_with_headers(
        ["NAME", "ENVIRONMENT", "AUTOMATIC", "GATES", "PROMOTERS"],
        items.iter().map(format_row),
    )
}

pub fn format_connections(items: &[Connection], _: Timestamp) -> Vec<String> {
    let format_row = |Connection { metadata, spec }: &Connection| {
        let namespaces = match (&metadata.namespace, &spec.namespaces) {
            (None, None) => "all".to_owned(),
            (namespace, allowed_namespaces) => {
                join_with_commas(namespace.iter().chain(allowed_namespaces.iter().flatten()))
            }
        };
        let auth = spec.auth_secret.as_ref().map_or_default(format_secret_ref);
        [
            format_shared_name(metadata),
            format_enum(spec.service),
            spec.url.to_string(),
            auth,
            namespaces,
        ]
    };
    format_table_with_headers(
        ["NAME", "TYPE", "URL", "SECRET", "NAMESPACES"],
        items.iter().map(format_row),
    )
}

pub fn format_receivers(items: &[Receiver], _: Timestamp) -> Vec<String> {
    let format_row = |Receiver { metadata, spec }: &Receiver| {
        let path = format!("/hooks/{}", metadata.name);
        [
            format_shared_name(metadata),
            format_enum(spec.sender),
            path,
            format_secret_ref(&spec.secret),
        ]
    };
    format_table_with_headers(["NAME", "SENDER", "PATH", "SECRET"], items.iter().map(format_row))
}

pub fn format_groups(items: &[Group], _: Timestamp) -> Vec<String> {
    let format_row =
        |group: &Group| [format_shared_name(&group.metadata), format_subjects(&group.spec.members)];
    format_table_with_headers(["NAME", "MEMBERS"], items.iter().map(format_row))
}

fn format_selector(selector: &Option<Selector>) -> String {
    selector.as_ref().map_or("all".to_owned(), Selector::to_string)
}

pub fn format_freezes(items: &[FreezeView], now: Timestamp) -> Vec<String> {
    let format_row = |FreezeView { freeze: Freeze { metadata, spec }, status }: &FreezeView| {
        let active_until = spec.get_active_window_end(now).filter(|_| !status.is_empty());
        [
            format_shared_name(metadata),
            format_selector(&spec.selector),
            spec.from.to_string(),
            spec.to.to_string(),
            spec.time_zone.to_string(),
            active_until.map_or("no".to_owned(), |until| format!("until {until:.0}")),
            status.to_string(),
            truncate_note(spec.reason.clone()),
        ]
    };
    let headers = ["NAME", "SELECTOR", "FROM", "TO", "ZONE", "ACTIVE", "COVERS", "REASON"];
    format_table_with_headers(headers, items.iter().map(format_row))
}

pub fn format_notifiers(items: &[Notifier], _: Timestamp) -> Vec<String> {
    let format_row = |Notifier { metadata, spec }: &Notifier| {
        let url = spec
            .url_secret
            .as_ref()
            .map(format_secret_ref)
            .or(spec.url.as_ref().map(|plain_url| plain_url.to_string()));
        [
            format_shared_name(metadata),
            format_enum(spec.channel),
            format_selector(&spec.selector),
            spec.events.as_ref().map_or("all".to_owned(), |events| {
                join_with_commas(events.iter().map(format_enum))
            }),
            url.unwrap_or_default(),
        ]
    };
    format_table_with_headers(
        ["NAME", "TYPE", "ENVIRONMENTS", "EVENTS", "URL"],
        items.iter().map(format_row),
    )
}

pub fn format_blocks(items: &[Block], now: Timestamp) -> Vec<String> {
    let format_row = |Block { artifact, by, at, reason }: &Block| {
        let version = artifact.get_version().to_owned();
        let reason = reason.clone().unwrap_or_default();
        [artifact.get_location(), version, format_age(*at, now), by.clone(), reason]
    };
    format_table_with_headers(
        ["ARTIFACT", "VERSION", "AGE", "BY", "REASON"],
        items.iter().map(format_row),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn freeze_is_active_only_if_it_covers_an_environment() {
        for (environment_count, environments, expected) in [
            (0, json!([]), "no no environment"),
            (3, json!(["shop/prod"]), "until 2027-01-08T18:00:00Z shop/prod and 2 more"),
        ] {
            let view = serde_json::from_value(json!({
                "metadata": {"name": "day"},
                "spec": {"from": "08:00", "to": "18:00", "timeZone": "UTC"},
                "status": {"environmentCount": environment_count, "environments": environments},
            }));
            let rows =
                super::format_freezes(&[view.unwrap()], "2027-01-08T12:00:00Z".parse().unwrap());
            let row = Vec::from_iter(rows[1].split_whitespace()).join(" ");
            assert_eq!(row, format!("day all 08:00 18:00 UTC {expected} -"));
        }
    }
}
