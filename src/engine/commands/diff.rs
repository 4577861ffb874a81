//! `diff`: computes what promoting a state would change, using the promotion code. Read-only.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    resume, safeguards, state_selector,
    state_selector::StateSelector,
};
use crate::{
    clients::argocd::Refresh,
    domain::{checks, preflight::truncate_reports, sources},
    engine::{
        branch::BranchJob,
        preflight::{PlannedUpdate, PreflightContext, PreflightPurpose},
        preview,
    },
    model::{
        ApplicationDiff, BranchDiff, Diff, EnvName, EnvironmentRecord, ErrorCode, OperationError,
        Part, State,
    },
};

const MAX_PREFLIGHT_BYTES: usize = 1 << 20;

pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    selector: Option<StateSelector<'_>>,
) -> Result<Diff, CommandError> {
    let engine = context.engine;
    let record = context.load_record_as_promoter(name).await?;
    let (state, selection_note) = match selector {
        Some(selector) => {
            (state_selector::find_state(context, &record, selector).await?.state, None)
        }
        None => select_default_state(context, &record).await?,
    };
    let clients = engine.load_clients().await?;
    let spec = &record.spec;
    let parts = spec.promotion_mechanisms.get_parts();
    let all_mechanisms = spec.promotion_mechanisms.merge_parts(&parts);

    let mut branches = Vec::new();
    let mut planned_updates = Vec::new();
    for mut job in BranchJob::list_all(&name.namespace, &all_mechanisms, &state) {
        let location = job.describe_branch();
        let compute_diff = async {
            let repo = clients.get_repository(job.namespace, job.update.repo).await?;
            job.render_manifests(engine, &*repo).await?;
            let (base, edited) = job.compute_edits(&clients, &*repo, engine.now()).await?;
            Ok((preview::diff_files(&*repo, &base, &edited.changes).await?, base, edited))
        };
        let (files, base, edited) =
            compute_diff.await.map_err(|error: OperationError| error.with_context(location))?;
        let repo = job.update.repo.clone();
        let branch = job.update.branch.clone();
        branches.push(BranchDiff { repo, branch, files });
        if spec.preflight.is_some() {
            planned_updates.push(PlannedUpdate::new(job, base, edited));
        }
    }
    let mut applications = Vec::new();
    for Part { mechanisms, .. } in &parts {
        for update in &mechanisms.app_updates {
            let app = clients.get_application(name, update, Refresh::No).await?;
            let changes = checks::plan_source_changes(name, mechanisms, &state, update, &app)?;
            let warning = sources::format_revert_warning(&app).filter(|_| !changes.is_empty());
            applications.push(ApplicationDiff { app: update.get_app_name(name), changes, warning });
        }
    }
    let mut preflight = Vec::new();
    if spec.preflight.is_some() {
        let clients = &clients;
        let state = &state;
        let planned_updates = &planned_updates;
        let preflight_context = PreflightContext {
            engine,
            clients,
            environment: name,
            state,
            planned_updates,
            purpose: PreflightPurpose::Diff,
        };
        preflight = preflight_context.run(&parts).await?;
        truncate_reports(&mut preflight, MAX_PREFLIGHT_BYTES);
    }
    drop(planned_updates);
    let notes = selection_note.into_iter().chain(safeguards::build_notes(spec)).collect();
    Ok(Diff { state, branches, applications, preflight, notes })
}

/// Selects the state that `resume` would promote, or else the newest. Returns a note if the
/// selected state is not the newest.
async fn select_default_state(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
) -> Result<(State, Option<String>), CommandError> {
    let name = &record.name;
    let Some(newest) = context.engine.find_newest_state(record).await? else {
        let message = format!("no state is available to {name} yet");
        return Err(reject_command(ErrorCode::NotFound, message));
    };
    let (_, response) = resume::plan_resume(context, record).await?;
    let Some(next_state) = response.next_state.filter(|next| next.id != newest.state.id) else {
        return Ok((newest.state, None));
    };
    let note = format!(
        "automatic promotion selects this state instead of the newer {}; `towpath explain {name}` shows why",
        newest.state.format_summary()
    );
    Ok((next_state, Some(note)))
}
