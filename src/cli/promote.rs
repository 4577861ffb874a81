//! Commands that create promotions and optionally wait for them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::{
    console::format_table,
    describe,
    failure::{ExitStatus, Failure},
    options::{ChangeArgs, WaitArgs},
    session::Session,
    wait::Deadline,
};
use crate::model::{
    Command, Name, Page, PromoteManyItem, PromoteManyOutcome, PromoteResponse, PromotionView,
    Selector,
};

/// The field of JSON output that has the automatic rollback of a failed release.
const AUTO_ROLLBACK_FIELD: &str = "autoRollback";

/// Collects the `--set` assignments of a hotfix. Fails on a duplicate artifact.
pub fn collect_hotfix_versions(
    assignments: Vec<(String, String)>,
) -> Result<BTreeMap<String, String>, Failure> {
    let mut versions = BTreeMap::new();
    for (artifact, version) in assignments {
        if versions.insert(artifact.clone(), version).is_some() {
            return Err(Failure::usage(format!("duplicate --set for {artifact}; remove one")));
        }
    }
    Ok(versions)
}

fn format_outcome(summary: &str, has_health_checks: bool) -> String {
    format!("now has {summary}{}", if has_health_checks { " and is healthy" } else { "" })
}

impl Session<'_, '_> {
    /// Runs any command whose response is a single promotion.
    pub async fn run_promotion(
        &mut self,
        command: Command,
        wait: &WaitArgs,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let mut result = self.send_change(command, change).await?;
        let PromoteResponse { promotion, merge_count, warnings, hold } =
            PromoteResponse::deserialize(&result)?;
        let name = promotion.metadata.get_qualified_name();
        let summary = &promotion.status.summary;
        let environment = name.resolve_name(None, &promotion.spec.environment);
        let start_message =
            change.append_dry_run_suffix(match promotion.status.progress.rollback {
                true => format!("Rolling {environment} back to {summary} as {name}"),
                false => format!("Promoting {summary} to {environment} as {name}"),
            });
        let hold = hold.map(|_| {
            change.append_dry_run_suffix(format!(
                "automatic promotion is on hold until `towpath resume {environment}`"
            ))
        });
        let merges = (merge_count > 0).then(|| format!("pull requests to merge: {merge_count}"));
        let notes: Vec<_> = warnings.into_iter().chain(merges).chain(hold).collect();
        let Some(deadline) = wait.start_deadline() else {
            self.print_change_result(&result, |_: PromoteResponse| vec![start_message])?;
            self.console.print_notes(&notes);
            return Ok(());
        };

        self.console.print_diagnostic(&start_message);
        self.console.print_notes(&notes);
        let ended_promotion = self.wait_until_ended(&name, &deadline).await?;
        let mut health = self.wait_until_healthy(&ended_promotion, &deadline).await;
        let is_awaited = |view: &PromotionView| view.metadata.name == name.name;
        if let Err(failure) = &mut health
            && let Some(rollback) =
                self.report_auto_rollback(&environment, is_awaited, failure).await
        {
            result[AUTO_ROLLBACK_FIELD] = json!(rollback);
        }
        // Print the commits even if the promotion failed or the release is unhealthy.
        result["promotion"]["status"] = json!(ended_promotion.status);
        self.console.print_result(&result, |_: PromoteResponse| {
            let commits =
                ended_promotion.status.progress.commits.iter().map(describe::format_commit);
            let outcome = health
                .as_ref()
                .ok()
                .map(|&has_health_checks| format_outcome(summary, has_health_checks));
            let outcome = outcome.map(|outcome| format!("{environment} {outcome}"));
            commits.map(|commit| format!("Committed {commit}")).chain(outcome).collect()
        })?;
        health.map(drop)
    }

    /// Prints one line per environment. Fails if any environment fails.
    pub async fn run_bulk_promotion(
        &mut self,
        selector: Selector,
        from: Name,
        overriding: bool,
        wait: &WaitArgs,
        change: &ChangeArgs,
    ) -> Result<(), Failure> {
        let mut results = Vec::new();
        let mut cursor = None;
        // Earlier pages are already applied, so they are printed even if a later page fails.
        let page_failure = loop {
            let selector = selector.clone();
            let from = from.clone();
            let namespace = self.namespace.clone();
            let limit = None;
            let command =
                Command::PromoteMany { selector, from, namespace, overriding, limit, next: cursor };
            let page = match self.send_change(command, change).await {
                Ok(page) => Page::<PromoteManyItem>::deserialize(page)?,
                Err(failure) if results.is_empty() => return Err(failure),
                Err(failure) => break Some(failure),
            };
            results.extend(page.items);
            cursor = page.next;
            if cursor.is_none() {
                break None;
            }
        };
        if results.is_empty() {
            return Err(Failure::failed(format!("no environment matches selector {selector}")));
        }

        let deadline = wait.start_deadline();
        let mut items = Vec::new();
        let mut rows = Vec::new();
        let mut exit_statuses = Vec::new();
        for mut result in results {
            let outcome = self.track_outcome(&mut result, deadline.as_ref()).await;
            let mut item = json!(result);
            let line = match outcome {
                Ok(line) => change.append_dry_run_suffix(line),
                Err(mut failure) => {
                    if let Some(rollback) = self.report_item_rollback(&result, &mut failure).await {
                        item[AUTO_ROLLBACK_FIELD] = json!(rollback);
                    }
                    exit_statuses.push(failure.exit_status);
                    let line = failure.lines.join(" ");
                    item["failure"] = json!(line.trim_start_matches("error: "));
                    line
                }
            };
            rows.push([result.environment.to_string(), line]);
            items.push(item);
        }
        self.console.print_result(&json!({"items": items}), |_: Page<serde_json::Value>| {
            format_table(rows)
        })?;

        if let Some(mut failure) = page_failure {
            failure
                .lines
                .push("note: some environments may be unprocessed; rerun the command".into());
            return Err(failure);
        }
        let Some(&first_status) = exit_statuses.first() else { return Ok(()) };
        let is_uniform = first_status != ExitStatus::Usage
            && exit_statuses.iter().all(|exit_status| *exit_status == first_status);
        let message =
            format!("{} of {} environments did not succeed", exit_statuses.len(), items.len());
        Err(Failure::new(if is_uniform { first_status } else { ExitStatus::Failed }, message))
    }

    /// [`Self::report_auto_rollback`] for one environment of a bulk promotion.
    async fn report_item_rollback(
        &self,
        PromoteManyItem { environment, outcome }: &PromoteManyItem,
        failure: &mut Failure,
    ) -> Option<PromotionView> {
        match outcome {
            PromoteManyOutcome::Error(_) => None,
            PromoteManyOutcome::Unchanged(summary) => {
                let is_awaited = |view: &PromotionView| view.status.summary == *summary;
                self.report_auto_rollback(environment, is_awaited, failure).await
            }
            PromoteManyOutcome::Promotion(awaited) => {
                let is_awaited = |view: &PromotionView| view.metadata.name == awaited.metadata.name;
                self.report_auto_rollback(environment, is_awaited, failure).await
            }
        }
    }

    /// Formats one environment's outcome. With a `deadline`, waits and updates its promotion view.
    async fn track_outcome(
        &mut self,
        PromoteManyItem { environment, outcome }: &mut PromoteManyItem,
        deadline: Option<&Deadline>,
    ) -> Result<String, Failure> {
        match (outcome, deadline) {
            (PromoteManyOutcome::Error(error), _) => Err(error.clone().into()),
            (PromoteManyOutcome::Unchanged(summary), None) => {
                Ok(format!("already has {summary}, or is getting it"))
            }
            (PromoteManyOutcome::Unchanged(summary), Some(deadline)) => {
                let has_health_checks =
                    self.wait_until_deployed(environment, summary, deadline).await?;
                Ok(format_outcome(summary, has_health_checks))
            }
            (PromoteManyOutcome::Promotion(view), None) => {
                Ok(format!("promoting {} as {}", view.status.summary, view.metadata.name))
            }
            (PromoteManyOutcome::Promotion(view), Some(deadline)) => {
                **view =
                    self.wait_until_ended(&view.metadata.get_qualified_name(), deadline).await?;
                let has_health_checks = self.wait_until_healthy(view, deadline).await?;
                Ok(format_outcome(&view.status.summary, has_health_checks))
            }
        }
    }
}
