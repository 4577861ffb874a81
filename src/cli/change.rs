//! Mutating commands that do not create a promotion.

use serde::Deserialize;

use super::{
    describe,
    failure::Failure,
    options::{ChangeArgs, NameArg, ReleaseArgs, WaitArgs},
    session::Session,
    tables::join_with_commas,
};
use crate::model::{
    ApplyResponse, ApproveResponse, BlocksResponse, CancelResponse, Command, CommitId,
    DeleteResponse, EnvName, HoldResponse, Kind, ManifestFile, Name, RefreshResponse,
    ReportResponse, ResumeResponse,
};

impl ChangeArgs {
    pub fn append_dry_run_suffix(&self, line: String) -> String {
        if self.dry_run { line + " (dry run)" } else { line }
    }
}

impl Session<'_, '_> {
    pub async fn apply_manifests(
        &mut self,
        files: Vec<ManifestFile>,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let result = self.send_change(Command::Apply { files }, change).await?;
        let format_lines = |applied: ApplyResponse| {
            let mut lines = Vec::new();
            for resource in applied.resources {
                let change_type = format!("{:?}", resource.change).to_lowercase();
                lines.push(change.append_dry_run_suffix(format!("{} {change_type}", resource.id)));
                lines.extend(resource.diff.iter().flat_map(|diff| diff.lines()).map(str::to_owned));
            }
            lines.extend(
                applied.promotions.iter().map(|promotion| format!("Would promote to {promotion}")),
            );
            lines
        };
        self.console.print_styled_result(&result, format_lines, describe::get_diff_line_style)?;
        self.console.print_notes(&ApplyResponse::deserialize(&result)?.notes);
        Ok(())
    }

    pub async fn delete_resource(
        &mut self,
        kind: Kind,
        resource_name: NameArg,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let namespace = resource_name.resolve_namespace(kind, self.namespace.as_ref())?;
        let result = self
            .send_change(Command::Delete { kind, namespace, name: resource_name.name }, change)
            .await?;
        self.print_change_result(&result, |DeleteResponse { id, waiting_for, .. }| {
            vec![change.append_dry_run_suffix(match waiting_for {
                Some(promotion) => format!("{id} will be deleted once promotion {promotion} ends"),
                None => format!("{id} deleted"),
            })]
        })?;
        self.console.print_notes(&DeleteResponse::deserialize(&result)?.notes);
        Ok(())
    }

    pub async fn resume_environment(
        &mut self,
        environment: EnvName,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let result =
            self.send_change(Command::Resume { environment: environment.clone() }, change).await?;
        self.print_change_result(&result, |ResumeResponse { lifted, next, .. }| {
            let summary = match lifted {
                Some(hold) => format!("{environment} resumed; it was on hold: {}", hold.reason),
                None => format!("{environment} was not on hold"),
            };
            vec![change.append_dry_run_suffix(summary), format!("Next: {next}")]
        })
    }

    pub async fn refresh_environment(
        &mut self,
        environment: EnvName,
        reset: bool,
        wait: &WaitArgs,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let result = self
            .send_change(Command::Refresh { environment: environment.clone(), reset }, change)
            .await?;
        let Some(deadline) = wait.start_deadline() else {
            let line = change.append_dry_run_suffix(format!("{environment} is being refreshed"));
            return self.print_change_result(&result, |_: RefreshResponse| vec![line]);
        };
        let requested_at = RefreshResponse::deserialize(&result)?.requested_at;
        let status = self.wait_until_refreshed(&environment, requested_at, &deadline).await?.status;
        let newest_state = status.available_states.first().map(describe::format_state);
        let line = format!(
            "{environment} refreshed; newest state: {}",
            newest_state.as_deref().unwrap_or("none")
        );
        self.print_change_result(&result, |_: RefreshResponse| vec![line])?;
        self.console.print_notes(&status.notes);
        status
            .error
            .iter()
            .for_each(|error| self.console.print_diagnostic(&format!("warning: {error}")));
        Ok(())
    }

    pub async fn hold_environment(
        &mut self,
        environment: EnvName,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let line = change.append_dry_run_suffix(format!(
            "{environment} is on hold: nothing is promoted by itself until `towpath resume {environment}`"
        ));
        let result = self.send_change(Command::Hold { environment }, change).await?;
        self.print_change_result(&result, |_: HoldResponse| vec![line])
    }

    pub async fn cancel_promotions(
        &mut self,
        environment: EnvName,
        promotion: Option<Name>,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let namespace = environment.namespace.clone();
        let result = self.send_change(Command::Cancel { environment, promotion }, change).await?;
        self.print_change_result(&result, |CancelResponse { cancelled, stopping }| {
            let cancelled = cancelled.iter().map(|name| format!("{namespace}/{name} cancelled"));
            let stopping = stopping.map(|name| {
                format!("{namespace}/{name} has started; it stops when that is safe, or completes")
            });
            cancelled
                .chain(stopping)
                .map(|line| change.append_dry_run_suffix(format!("Promotion {line}")))
                .collect()
        })
    }

    pub async fn approve_state(
        &mut self,
        name: EnvName,
        ReleaseArgs { state, version }: ReleaseArgs,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let command = Command::Approve { environment: name.clone(), state, version };
        let result = self.send_change(command, change).await?;
        self.print_change_result(&result, |ApproveResponse { state, approvers, required }| {
            vec![change.append_dry_run_suffix(format!(
                "{} has {} of {required} approvals for {name}: {}",
                describe::format_state(&state),
                approvers.len(),
                join_with_commas(&approvers)
            ))]
        })
    }

    pub async fn report_check(
        &mut self,
        name: EnvName,
        ReleaseArgs { state, version }: ReleaseArgs,
        check: Name,
        passed: bool,
        commit: Option<CommitId>,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let check_result = format!("Check {check} {}", if passed { "passed" } else { "failed" });
        let command =
            Command::Report { environment: name.clone(), state, version, check, passed, commit };
        let result = self.send_change(command, change).await?;
        self.print_change_result(&result, |ReportResponse { state, outstanding }| {
            let summary = change.append_dry_run_suffix(format!(
                "{check_result} for {} in {name}",
                describe::format_state(&state)
            ));
            let pending_line = (!outstanding.is_empty())
                .then(|| format!("Still to pass: {}", join_with_commas(&outstanding)));
            [summary].into_iter().chain(pending_line).collect()
        })
    }

    pub async fn update_block(
        &mut self,
        command: Command,
        outcome: &str,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let result = self.send_change(command, change).await?;
        self.print_change_result(&result, |BlocksResponse { blocks }| {
            let artifacts = blocks.into_iter().map(|block| block.artifact);
            artifacts
                .map(|artifact| {
                    change.append_dry_run_suffix(format!(
                        "{} {} {outcome}",
                        artifact.get_location(),
                        artifact.get_version()
                    ))
                })
                .collect()
        })
    }
}
