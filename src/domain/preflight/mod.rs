//! Compares the objects that an application would deploy with the live objects, and reports what
//! makes the deployment unsafe or impossible.

mod crd;
mod objects;
mod project;
pub mod source_revisions;
#[cfg(test)]
mod tests;

use self::objects::Inventory;
use crate::model::{
    Action, AppName, AppUpdate, Application, ManagedObject, ObjectChange, ObjectChangeKind,
    OperationError, Preflight, ProjectRules, RenderedObjects, truncate_text,
};

/// Reports are stored with their promotion.
pub const MAX_STORED_BYTES: usize = 32 << 10;
const MAX_LINE_CHARS: usize = 600;

/// A fetched value, or the reason that it is unavailable.
pub type LookupResult<T> = Result<T, String>;

/// The data fetched for one application.
pub struct PreflightInput<'a> {
    pub app: &'a Application,
    pub update: &'a AppUpdate,
    pub candidate: RenderedObjects,
    /// Changes of the promotion that `candidate` does not include.
    pub unpreviewed: Vec<String>,
    pub live: LookupResult<Vec<ManagedObject>>,
    pub project: LookupResult<ProjectRules>,
    /// For each action that the promotion performs, whether the token is allowed to perform it.
    pub permissions: Vec<(&'static str, LookupResult<bool>)>,
}

pub fn evaluate_preflight(input: PreflightInput) -> Preflight {
    let PreflightInput { app, update, candidate, unpreviewed, live, project, permissions } = input;
    let is_fully_previewed = unpreviewed.is_empty();
    let mut report = Preflight::unchecked(app.get_name(), unpreviewed);
    for (action, is_allowed) in permissions {
        let rule = format!("`applications, {action}, {}`", app.get_rbac_name());
        match is_allowed {
            Ok(true) => {}
            Ok(false) => {
                report.problems.push(format!("the token may not {action} it; give its role {rule}"))
            }
            Err(reason) => {
                report.not_checked.push(format!("whether the token may {action} it: {reason}"))
            }
        }
    }
    let objects = match candidate {
        RenderedObjects::Objects(objects) => Some(objects),
        RenderedObjects::RenderFailed(reason) => {
            report.problems.push(format!("Argo CD cannot render its manifests: {reason}"));
            None
        }
        RenderedObjects::Unknown(reason) => {
            report.not_checked.push(format!("its objects: {reason}"));
            None
        }
    };
    let inventory = Inventory::new(
        app,
        objects.as_deref().unwrap_or_default(),
        live.as_deref().unwrap_or_default(),
    );
    match project {
        Ok(rules) => project::check_project(app, &rules, &inventory, &mut report),
        Err(reason) => {
            report.not_checked.push(format!("what project {} allows: {reason}", app.get_project()))
        }
    }
    match (&live, &objects) {
        (Ok(live), Some(_)) => {
            // With auto-sync, Argo CD prunes by its own policy regardless of `update.prune`.
            let prunes = update.prune == Some(true) || app.prunes_automatically();
            inventory.compare_objects(prunes, &mut report);
            let is_new = live.iter().all(|object| object.live_state.is_null());
            report.action =
                match report.changes.iter().any(|c| c.change != ObjectChangeKind::Abandon) {
                    true if is_new => Action::Install,
                    true => Action::Upgrade,
                    false if is_fully_previewed => Action::Unchanged,
                    false => Action::NotChecked,
                };
        }
        (Err(reason), _) => report.not_checked.push(format!("the live objects: {reason}")),
        (Ok(_), None) => {}
    }
    for lines in [&mut report.problems, &mut report.not_checked] {
        let mut unique_lines = std::collections::HashSet::new();
        lines.retain(|line| unique_lines.insert(line.clone()));
        lines
            .iter_mut()
            .for_each(|line| *line = truncate_text(std::mem::take(line), MAX_LINE_CHARS));
    }
    report
}

/// The report of a preflight that could not run.
pub fn build_skipped_report(app: AppName, error: &OperationError) -> Preflight {
    let reason = truncate_text(format!("anything: {error}"), MAX_LINE_CHARS);
    Preflight::unchecked(app, vec![reason])
}

/// Fails with every problem of every application.
pub fn check_reports(reports: &[Preflight]) -> Result<(), OperationError> {
    let format_problems = |report: &Preflight| {
        let problems = report.problems.iter();
        problems.map(|problem| format!("{}: {problem}", report.app)).collect::<Vec<_>>()
    };
    let problems: Vec<_> = reports.iter().flat_map(format_problems).collect();
    let count_text = match problems.len() {
        0 => return Ok(()),
        1 => "a problem".to_owned(),
        problem_count => format!("{problem_count} problems"),
    };
    Err(OperationError::terminal(format!("preflight found {count_text}: {}", problems.join(" | "))))
}

/// Truncates `reports` to `remaining_bytes`, prioritizing `problems`, then `not_checked`, then
/// `changes`.
pub fn truncate_reports(reports: &mut [Preflight], mut remaining_bytes: usize) {
    fn truncate_list<T>(
        list: &mut Vec<T>,
        size: fn(&T) -> usize,
        remaining_bytes: &mut usize,
    ) -> usize {
        let fits = |item: &&T| {
            remaining_bytes
                .checked_sub(size(item))
                .map(|remainder| *remaining_bytes = remainder)
                .is_some()
        };
        let kept_count = list.iter().take_while(fits).count();
        list.split_off(kept_count).len()
    }
    let change_size = |change: &ObjectChange| serde_json::json!(change).to_string().len();
    for report in reports.iter_mut() {
        report.left_out += truncate_list(&mut report.problems, String::len, &mut remaining_bytes);
    }
    for report in reports.iter_mut() {
        report.left_out +=
            truncate_list(&mut report.not_checked, String::len, &mut remaining_bytes);
    }
    for report in reports {
        report.left_out += truncate_list(&mut report.changes, change_size, &mut remaining_bytes);
    }
}
