//! Formats the findings of `explain` and `doctor`. Failures are labelled, so color is optional.

use clap::builder::styling::{AnsiColor, Style};

use super::console::format_table;
use crate::model::{Explanation, Finding, FindingStatus, Page};

const STOPPED_LABEL: &str = "STOPPED";
const FAILED_LABEL: &str = "FAILED";
const NOTE_LABEL: &str = "note";
const REMEDY_PREFIX: &str = "To clear it:";

/// Formats one line per finding. `get_stopped_label` labels the stopped finding at an index.
fn format_rows(
    findings: &[Finding],
    get_stopped_label: impl Fn(usize) -> &'static str,
) -> Vec<String> {
    format_table(findings.iter().enumerate().map(|(index, finding)| {
        let label = match finding.standing {
            FindingStatus::Passed => "ok",
            FindingStatus::Noted => NOTE_LABEL,
            FindingStatus::Stopped => get_stopped_label(index),
        };
        [label, &finding.subject, &finding.check, &finding.detail].map(str::to_owned)
    }))
}

pub fn format_explanation(Explanation { summary, steps }: Explanation) -> Vec<String> {
    let first_stopped_index = steps.iter().position(|step| step.standing == FindingStatus::Stopped);
    let mut lines = format_rows(&steps, |index| {
        if Some(index) == first_stopped_index { STOPPED_LABEL } else { "later" }
    });
    lines.extend([String::new(), summary]);
    let remedy = first_stopped_index.and_then(|index| steps[index].remedy.as_ref());
    lines.extend(remedy.map(|remedy| format!("{REMEDY_PREFIX} {remedy}")));
    lines
}

pub fn format_doctor_report(Page { items, .. }: Page<Finding>) -> Vec<String> {
    let with_remedy = |(row, finding): (String, &Finding)| {
        let label =
            if finding.standing == FindingStatus::Stopped { REMEDY_PREFIX } else { "Next:" };
        [row].into_iter().chain(finding.remedy.as_ref().map(|remedy| format!("  {label} {remedy}")))
    };
    format_rows(&items, |_| FAILED_LABEL).into_iter().zip(&items).flat_map(with_remedy).collect()
}

pub fn get_line_style(line: &str) -> Style {
    match line.split(' ').next() {
        Some(STOPPED_LABEL | FAILED_LABEL) => AnsiColor::Red.on_default().bold(),
        Some(NOTE_LABEL) => AnsiColor::Yellow.on_default(),
        _ if line.trim_start().starts_with(REMEDY_PREFIX) => Style::new().bold(),
        _ => Style::new(),
    }
}
