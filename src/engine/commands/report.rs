//! `report`: records the result of a check. A report identifies the tested state, so a late report
//! never applies to a newer state.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    state_selector,
    state_selector::StateSelector,
};
use crate::{
    engine::{branch::BranchJob, environment_record::RecordChange},
    model::{
        CheckReport, CommitId, CurrentState, EnvName, EnvironmentRecord, ErrorCode, Name,
        ReportResponse, Task,
    },
    store::Tx,
};

pub struct CheckResult<'a> {
    pub check: &'a Name,
    pub passed: bool,
    /// The commit of a written branch that was applied or tested.
    pub commit: Option<&'a CommitId>,
}

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    selector: Option<StateSelector<'_>>,
    CheckResult { check, passed, commit }: CheckResult<'_>,
) -> Result<ReportResponse, CommandError> {
    let invalid_request = |message: String| reject_command(ErrorCode::InvalidRequest, message);
    let selector = selector.ok_or_else(|| {
        invalid_request("specify the `state` or `version` that was checked".into())
    })?;
    let stored = context.load_record_as_promoter(name).await?;
    let checks = stored.spec.get_checks();
    if !checks.contains(check) {
        let choices = checks.iter().map(Name::to_string).collect();
        let message = format!("{check} is not among the verification.checks of {name}");
        return Err(super::reject_with_choices(ErrorCode::NotFound, message, choices));
    }
    let state = state_selector::find_state(context, &stored, selector).await?.state;
    context.set_audit_state(&state);
    let mut update = context.engine.begin_update(&stored);
    let mut tx = Tx::default();
    let summary = state.format_summary();
    let Some(current) =
        update.record.current.as_mut().filter(|current| current.state.id == state.id)
    else {
        return Err(invalid_request(format!("{summary} is not the current state of {name}")));
    };
    match commit {
        Some(commit) if !is_contained_in_commit(context, &stored, current, commit).await? => {
            return Err(invalid_request(format!(
                "commit {} does not contain the current state of {name}",
                commit.as_short()
            )));
        }
        None if current.has_new_inputs => {
            return Err(invalid_request(format!(
                "{summary} was written to {name} again with other inputs; specify the applied commit with --commit"
            )));
        }
        _ => {}
    }
    current
        .reports
        .insert(check.clone(), CheckReport { passed, reported_by: context.caller.to_string() });
    let has_passed = |check: &Name| current.reports.get(check).is_some_and(|report| report.passed);
    let outstanding = checks.iter().filter(|check| !has_passed(check)).cloned().collect();
    tx.enqueue_task(Task::ReconcileEnvironment(name.clone()));
    context
        .commit_change(
            RecordChange::new(&stored, update, tx),
            ReportResponse { state, outstanding },
        )
        .await
}

/// Whether `commit` is one of the current state's commits, or a descendant that preserves its
/// changes. If there are Terraform modules, only their branches count.
async fn is_contained_in_commit(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    current: &CurrentState,
    commit: &CommitId,
) -> Result<bool, CommandError> {
    let clients = context.engine.load_clients().await?;
    let all_mechanisms = record.spec.promotion_mechanisms.merge_all_parts();
    let mut jobs = BranchJob::list_all(&record.name.namespace, &all_mechanisms, &current.state);
    jobs.retain(|job| job.update.iter_modules().next().is_some() == all_mechanisms.has_modules());
    for job in &jobs {
        let Some(branch_write) =
            current.branch_writes.iter().find(|write| write.is_on_branch(&job.update))
        else {
            continue;
        };
        if branch_write.written.commit == *commit {
            return Ok(true);
        }
        let repo = clients.get_repository(job.namespace, job.update.repo).await?;
        if job.is_preserved_by(&*repo, branch_write, commit, context.engine.now()).await? {
            return Ok(true);
        }
    }
    Ok(false)
}
