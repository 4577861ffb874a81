//! Human-readable detail views of a single resource or result.

use clap::builder::styling::{AnsiColor, Style};
use jiff::Timestamp;

use super::{
    console::{format_table, format_table_with_headers},
    tables,
    tables::{format_age, format_health},
};
use crate::model::{
    Diff, EnvironmentView, PartStatus, Preflight, PromotionView, State, TagsResponse, WrittenBranch,
};

pub fn format_state(state: &State) -> String {
    format!("{} ({})", state.format_summary(), state.id.as_short())
}

pub fn format_commit(written_branch: &WrittenBranch) -> String {
    format!(
        "{} to {} of {}",
        written_branch.commit.as_short(),
        written_branch.branch,
        written_branch.repo
    )
}

/// Label and value rows. A label with no values is omitted.
#[derive(Default)]
struct FieldList(Vec<[String; 2]>);

impl FieldList {
    fn add_field(&mut self, label: &str, values: impl IntoIterator<Item = impl ToString>) {
        let values =
            values.into_iter().map(|value| value.to_string()).filter(|value| !value.is_empty());
        self.0.extend(values.map(|value| [format!("{label}:"), value]));
    }
}

fn format_section(title: &str, lines: Vec<String>) -> Vec<String> {
    let heading = (!lines.is_empty()).then(|| [String::new(), format!("{title}:")]);
    heading.into_iter().flatten().chain(lines.iter().map(|line| format!("  {line}"))).collect()
}

pub fn format_environment(view: &EnvironmentView, now: Timestamp) -> Vec<String> {
    let name = view.metadata.get_qualified_name();
    let status = &view.status;
    let current = status.current_state.as_ref();
    let mut fields = FieldList::default();
    fields.add_field("Name", [&name]);
    fields.add_field("Labels", [tables::format_labels(&view.metadata.labels)]);
    fields.add_field("Follows", tables::list_sources(view));
    fields.add_field("Current", [current.map_or("nothing yet".to_owned(), format_state)]);
    fields.add_field("Health", current.map(format_health));
    fields.add_field(
        "Issue",
        current.iter().flat_map(|state| &state.health).flat_map(|health| &health.issues),
    );
    fields.add_field("Promoting", &status.promotions);
    let hold = status.hold.as_ref();
    fields.add_field(
        "On hold",
        hold.map(|hold| format!("{} ({} ago)", hold.reason, format_age(hold.since, now))),
    );
    fields.add_field("Waiting", &status.waiting);
    fields.add_field("Note", &status.notes);
    fields.add_field("Note", status.deleting.then_some("being deleted"));
    fields.add_field("Error", &status.error);

    let available = status.available_states.iter();
    let available = available.map(|state| {
        [state.id.as_short().to_owned(), state.format_summary(), format_age(state.first_seen, now)]
    });
    [
        format_table(fields.0),
        format_section(
            "Rollout",
            format_table_with_headers(
                ["PART", "HEALTH", "ISSUE"],
                status.parts.iter().map(format_part_row),
            ),
        ),
        format_section(
            "Available",
            format_table_with_headers(["STATE", "RELEASE", "AGE"], available),
        ),
        format_section("History", tables::format_history(&status.history, now)),
    ]
    .concat()
}

fn format_part_row(part: &PartStatus) -> [String; 3] {
    let health = part.health.map_or("not reached".to_owned(), |health| format!("{health:?}"));
    [part.get_name().to_string(), health, part.issue.clone().unwrap_or_default()]
}

fn format_preflight(report: &Preflight) -> Vec<String> {
    let changes = report.changes.iter().map(|change| format!("  {change}"));
    let problems = report.problems.iter().map(|problem| format!("  PROBLEM: {problem}"));
    let skipped_checks = report.not_checked.iter().map(|check| format!("  not checked: {check}"));
    let omitted_line = (report.left_out > 0).then(|| format!("  and {} more", report.left_out));
    let heading = format!("{}: {}", report.app, report.action);
    [heading]
        .into_iter()
        .chain(changes)
        .chain(problems)
        .chain(skipped_checks)
        .chain(omitted_line)
        .collect()
}

pub fn format_promotion(view: &PromotionView, _: Timestamp) -> Vec<String> {
    let name = view.metadata.get_qualified_name();
    let status = &view.status.progress;
    let mut fields = FieldList::default();
    fields.add_field("Name", [&name]);
    fields.add_field("Environment", [name.resolve_name(None, &view.spec.environment)]);
    fields.add_field("Release", [&view.status.summary]);
    fields.add_field("State", [&view.spec.state]);
    fields.add_field("Phase", [format!("{:?}", status.phase)]);
    fields.add_field("Stage", &status.stage);
    fields.add_field("By", [status.requested_by.as_deref().unwrap_or("automatic")]);
    fields.add_field("Reason", &status.reason);
    fields.add_field("Note", status.rollback.then_some("a rollback"));
    fields.add_field("Note", status.hotfix.then_some("a hotfix"));
    fields.add_field(
        "Note",
        status.overridden.then_some("overrides freezes, the soak and approvals"),
    );
    fields.add_field("Note", status.preflight_overridden.then_some("overrides preflight"));
    fields.add_field("Note", status.forced.then_some("forced past the registry checks"));
    fields.add_field("Waiting", &status.waiting);
    fields.add_field("Error", &status.error);
    fields.add_field("Pull request", &status.pull_requests);
    fields.add_field("Commit", status.commits.iter().map(format_commit));
    let times = &status.times;
    for (label, time) in [
        ("Noticed", times.noticed),
        ("Created", Some(times.created)),
        ("Checked", times.checked),
        ("Started", times.started),
        ("Written", times.written),
        ("Ended", times.ended),
    ] {
        fields.add_field(label, time.map(|time| format!("{time:.3}")));
    }
    [
        format_table(fields.0),
        format_section("Preflight", status.preflight.iter().flat_map(format_preflight).collect()),
    ]
    .concat()
}

pub fn format_tags(tags: TagsResponse) -> Vec<String> {
    let sections = tags.subscriptions.into_iter().flat_map(|subscription| {
        let omitted_count = subscription.total.saturating_sub(subscription.candidates.len());
        let rows = subscription.candidates.into_iter().map(|candidate| {
            [
                candidate.tag,
                if candidate.selected { "selected".to_owned() } else { candidate.reason },
            ]
        });
        let mut lines = format_table_with_headers(["TAG", "VERDICT"], rows);
        lines.extend(
            (omitted_count > 0).then(|| format!("and {omitted_count} more; --limit shows them")),
        );
        lines.extend(subscription.notes.iter().map(|note| format!("note: {note}")));
        lines.extend(subscription.error.map(|error| format!("error: {error}")));
        lines.extend(lines.is_empty().then(|| "no tags".to_owned()));
        format_section(&subscription.source, lines)
    });
    sections.skip(1).collect()
}

pub fn format_diff(diff: Diff) -> Vec<String> {
    let mut lines = vec![format!("# {}", format_state(&diff.state))];
    for branch in diff.branches {
        let suffix = if branch.files.is_empty() { ": no change" } else { "" };
        lines.push(format!("# {} of {}{suffix}", branch.branch, branch.repo));
        lines.extend(branch.files.iter().flat_map(|file| file.patch.lines()).map(str::to_owned));
    }
    for application in diff.applications {
        let suffix =
            if application.changes.is_empty() { ": refreshed and synced only" } else { "" };
        lines.push(format!("# Argo CD application {}{suffix}", application.app));
        lines.extend(application.warning.map(|warning| format!("# warning: {warning}")));
        for change in application.changes {
            lines.extend(change.before.map(|before| format!("-{}: {before}", change.field)));
            lines.push(format!("+{}: {}", change.field, change.after));
        }
    }
    for mut report in diff.preflight.iter().map(format_preflight) {
        report[0].insert_str(0, "Preflight of ");
        lines.extend(report.iter().map(|line| format!("# {line}")));
    }
    lines.extend(diff.notes.iter().map(|note| format!("# note: {note}")));
    lines
}

pub fn get_diff_line_style(line: &str) -> Style {
    match line.as_bytes() {
        [b'#', ..] | [b'-', b'-', b'-', b' ', ..] | [b'+', b'+', b'+', b' ', ..] => {
            Style::new().bold()
        }
        [b'-', ..] => AnsiColor::Red.on_default(),
        [b'+', ..] => AnsiColor::Green.on_default(),
        [b'@', ..] => AnsiColor::Cyan.on_default(),
        _ => Style::new(),
    }
}
