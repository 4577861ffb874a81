//! One commit attempt for a batch of promotions: read the branch, apply the edits, store the
//! intents, commit, and store the result.

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use tracing::info;

use crate::{
    clients::git::{PushResult, Repository},
    domain::{
        commit_message::{CommitEntry, format_commit_message},
        drift,
        environment_update::{EnvironmentUpdate, IN_FLIGHT_WINDOW},
        planner::NextAction,
        rate_limit::{WRITES_PER_TREE, WriteCost},
    },
    edit,
    edit::EditResult,
    engine::{
        Engine,
        branch::{BranchJob, EditBase, build_branch_write},
        client_factory::ClientFactory,
        environment_record::RecordChange,
        evidence::build_gated_tx,
        metrics::{Metric, emit_metric},
        reconcilers::{
            commit_recovery::{BranchHistory, CommitOutcome},
            outcome::{ReconcileError, Requeue},
        },
        write_budget::RATE_LIMITED_MESSAGE,
    },
    model::{
        BranchId, CommitId, CommitIntent, EnvironmentRecord, FileChanges, OperationError, Outcome,
        PromotionRun, Step, ValueFingerprints,
    },
    store::{Lease, Stored, Tx},
};

const COMMIT_RECOVERY_POLL_INTERVAL: SignedDuration = SignedDuration::from_secs(5);

pub struct CommitBatch<'a> {
    engine: &'a Engine,
    lease: &'a Lease,
    clients: &'a ClientFactory<'a>,
    branch: &'a BranchId,
    progress: BatchProgress,
    /// The error that makes the task retry, returned after the rest of the batch is processed.
    error: Option<ReconcileError>,
}

pub struct BatchProgress {
    pub committed: bool,
    pub requeue: Requeue,
}

struct BatchMember {
    record: Stored<EnvironmentRecord>,
    /// The intent of an earlier attempt whose outcome is unknown.
    unresolved_intent: Option<CommitIntent>,
    /// The outcome to end the promotion with, once none of its commits is in flight.
    termination: Option<Outcome>,
}

impl BatchMember {
    fn run(&self) -> &PromotionRun {
        self.record.run.as_ref().expect("batch members have a running promotion")
    }

    /// While true, the promotion must not end without a commit: a delayed one would be unrecorded.
    fn has_commit_in_flight(&self, now: Timestamp) -> bool {
        self.unresolved_intent.as_ref().is_some_and(|intent| now < intent.at + IN_FLIGHT_WINDOW)
    }
}

enum MemberAction {
    /// Persist this update and exclude the promotion from the commit.
    Store(Box<EnvironmentUpdate>),
    Commit(EditResult),
}

impl<'a> CommitBatch<'a> {
    pub fn new(
        engine: &'a Engine,
        lease: &'a Lease,
        clients: &'a ClientFactory<'a>,
        branch: &'a BranchId,
    ) -> Self {
        let progress = BatchProgress { committed: false, requeue: Requeue::Idle };
        Self { engine, lease, clients, branch, progress, error: None }
    }

    pub async fn write(
        mut self,
        records: Vec<Stored<EnvironmentRecord>>,
    ) -> Result<BatchProgress, ReconcileError> {
        let values: Vec<_> = records.iter().map(|record| &record.value).collect();
        let plans = self.engine.plan_steps(&values, &self.clients.settings.rules).await?;
        let mut members = Vec::new();
        let mut cancelled = Vec::new();
        for (record, plan) in records.into_iter().zip(plans) {
            let termination = match plan.action {
                NextAction::Continue => None,
                NextAction::ConfirmThenFinish(outcome) => Some(outcome),
                NextAction::Finish(outcome) => {
                    let mut update = self.engine.begin_update(&record);
                    update.end_active_promotion(outcome);
                    cancelled.push(RecordChange::new(&record, update, Tx::default()));
                    continue;
                }
                _ => {
                    self.progress.requeue = self.progress.requeue.min(plan.recheck_at.into());
                    continue;
                }
            };
            let unresolved_intent = get_intent(&record).cloned();
            members.push(BatchMember { record, unresolved_intent, termination });
        }
        self.save_changes(cancelled).await?;
        // The host may reject only one promotion's file, so retry each member individually.
        for member in self.attempt_commit(members).await? {
            self.attempt_commit(vec![member]).await?;
        }
        self.error.map_or(Ok(self.progress), Err)
    }

    /// Returns `members` if there are several and the batch failed with a terminal error.
    async fn attempt_commit(
        &mut self,
        members: Vec<BatchMember>,
    ) -> Result<Vec<BatchMember>, ReconcileError> {
        let Some(first_job) = members.first().map(|member| BranchJob::from_run(member.run()))
        else {
            return Ok(members);
        };
        let for_rollback = members.iter().any(|member| member.run().promotion.status.rollback);
        let write_cost = WriteCost {
            count: if first_job.is_in_place() { 1 } else { WRITES_PER_TREE },
            is_rollback: for_rollback,
        };
        if let Some(retry_at) =
            self.engine.reserve_writes(self.clients, &first_job, write_cost).await?
        {
            let to_deferred_change = |member: &BatchMember| {
                RecordChange::new(
                    &member.record,
                    self.defer_member(member, retry_at, RATE_LIMITED_MESSAGE),
                    Tx::default(),
                )
            };
            let changes = members.iter().map(to_deferred_change).collect();
            return self.save_changes(changes).await.map(|_| Vec::new());
        }
        let jobs: Vec<_> = members.iter().map(|member| BranchJob::from_run(member.run())).collect();
        let base_read = async {
            let repo =
                self.clients.get_repository(first_job.namespace, first_job.update.repo).await?;
            let base = first_job.read_base(&*repo, &Vec::from_iter(&jobs)).await?;
            Ok((repo, base))
        };
        let (repo, base) = match base_read.await {
            Ok(base_read) => base_read,
            Err(error) => return self.handle_batch_error(members, error).await,
        };
        let (members, edits) = match self.store_intents(members, &*repo, &base).await? {
            Some(writers) if !writers.0.is_empty() => writers,
            _ => return Ok(Vec::new()),
        };

        let commit_entries: Vec<_> = members
            .iter()
            .zip(&edits)
            .map(|(member, edited)| {
                let in_place_values = if BranchJob::from_run(member.run()).is_in_place() {
                    &edited.values[..]
                } else {
                    &[]
                };
                CommitEntry::new(
                    &member.run().promotion,
                    member.record.get_current_state(),
                    in_place_values,
                )
            })
            .collect();
        let changes: FileChanges = edits.iter().flat_map(|edited| edited.changes.clone()).collect();
        let commit =
            base.build_commit(&self.branch.branch, changes, format_commit_message(&commit_entries));
        match (repo.create_commit(&commit).await, base.head()) {
            (Ok(PushResult::Committed(commit)), _) => {
                self.progress.committed = true;
                self.finish_members(&members, &commit, true).await?;
            }
            (Ok(PushResult::Unchanged), Some(head)) => {
                self.finish_members(&members, head, false).await?
            }
            (Ok(PushResult::BranchMoved | PushResult::Unchanged), _) => {
                self.error = Some(ReconcileError::Conflict)
            }
            (Err(error), _) if error.is_transient() => {
                let mark_unresolved = |member: BatchMember| BatchMember {
                    unresolved_intent: get_intent(&member.record).cloned(),
                    ..member
                };
                return self
                    .handle_batch_error(members.into_iter().map(mark_unresolved).collect(), error)
                    .await;
            }
            (Err(error), _) => return self.handle_batch_error(members, error).await,
        }
        Ok(Vec::new())
    }

    /// Persists each member's action, and returns the members to commit with their edits. Returns
    /// `None` if one of those conflicted, because the other edits may depend on its edits.
    async fn store_intents(
        &mut self,
        members: Vec<BatchMember>,
        repo: &dyn Repository,
        base: &EditBase,
    ) -> Result<Option<(Vec<BatchMember>, Vec<EditResult>)>, ReconcileError> {
        // Prefetch archives concurrently, so that a slow chart registry delays the batch only once.
        let jobs: Vec<_> = members.iter().map(|member| BranchJob::from_run(member.run())).collect();
        join_all(jobs.iter().map(|job| job.fetch_chart_archives(self.clients, base))).await;

        let mut history = BranchHistory::new(repo, base.head(), self.engine.now());
        let mut edited_base = base.clone();
        let mut changes = Vec::new();
        let mut writers = Vec::new();
        for mut member in members {
            let decision = self.decide_action(&mut member, &mut history, &edited_base).await;
            let (update, edited) = match decision.unwrap_or_else(|error| {
                MemberAction::Store(self.handle_member_error(&member, &error).into())
            }) {
                MemberAction::Store(update) => (*update, None),
                MemberAction::Commit(edited) => {
                    edit::overlay_changes(&mut edited_base.files, &edited.changes);
                    (self.record_intent(&member, base, &edited), Some(edited))
                }
            };
            let is_starting = member.termination.is_none()
                && (edited.is_some() || update.record.current != member.record.current);
            let tx = if is_starting {
                build_gated_tx(&member.record, &self.clients.settings)
            } else {
                Tx::default()
            };
            changes.push(RecordChange::new(&member.record, update, tx));
            writers.push(edited.map(|edited| (member, edited)));
        }
        let saved = self.save_changes(changes).await?;
        let stored =
            writers.into_iter().zip(saved).filter_map(|(writer, saved)| Some((writer?, saved)));
        Ok(stored
            .map(|((member, edited), saved)| {
                Some((BatchMember { record: saved?, ..member }, edited))
            })
            .collect())
    }

    async fn decide_action(
        &mut self,
        member: &mut BatchMember,
        history: &mut BranchHistory<'_>,
        base: &EditBase,
    ) -> Result<MemberAction, OperationError> {
        let run = &member.run().clone();
        let mut update = self.engine.begin_update(&member.record);
        if let Some(intent) = member.unresolved_intent.clone() {
            match history.resolve_outcome(&run.promotion, &intent).await? {
                CommitOutcome::Committed(commit) => {
                    return Ok(MemberAction::Store(
                        self.record_completion(member, &commit, true).into(),
                    ));
                }
                CommitOutcome::Unknown => {
                    return Ok(MemberAction::Store(self.defer_for_commit_recovery(member).into()));
                }
                CommitOutcome::NotCommitted => member.unresolved_intent = None,
                CommitOutcome::InFlight => {}
            }
        }
        if let Some(outcome) = member.termination.clone() {
            update.end_active_promotion(outcome);
        } else {
            let job = BranchJob::load(self.engine, run).await?;
            let edited = job.apply_edits(self.clients, base, update.now).await?;
            let is_held = job.is_in_place() && update.hold_on_drift(self.branch, &edited.values);
            let unchanged_at =
                base.head().filter(|_| edited.changes.is_empty() && base.tree_source.is_none());
            // A commit on a stale head is rejected. All other outcomes need an explicit check.
            let needs_fresh_head = is_held || unchanged_at.is_some() || base.tree_source.is_some();
            if needs_fresh_head {
                history.require_fresh_head(&member.record, &job.update).await?;
            }
            match unchanged_at {
                _ if is_held => {}
                None => return Ok(MemberAction::Commit(edited)),
                Some(head) => {
                    update.record_values(self.branch, get_guarded_values(&job, &edited));
                    update.finish_branch_update(build_branch_write(run, head.clone()), false);
                }
            }
        }
        let update = if member.has_commit_in_flight(update.now) {
            self.defer_for_commit_recovery(member)
        } else {
            update
        };
        Ok(MemberAction::Store(update.into()))
    }

    fn record_intent(
        &self,
        member: &BatchMember,
        base: &EditBase,
        edited: &EditResult,
    ) -> EnvironmentUpdate {
        let mut update = self.engine.begin_update(&member.record);
        let job = BranchJob::from_run(member.run());
        if job.is_in_place() {
            update.reject_if_reverted(self.branch, &edited.values);
        }
        let values = get_guarded_values(&job, edited);
        let intent =
            CommitIntent { base: base.head().cloned(), at: update.now, value_fingerprints: values };
        update.start_promotion();
        update
            .record
            .run
            .iter_mut()
            .for_each(|run| run.step = Step::Write { intent: Some(intent.clone()) });
        update
    }

    fn record_completion(
        &self,
        member: &BatchMember,
        commit: &CommitId,
        is_own_commit: bool,
    ) -> EnvironmentUpdate {
        let mut update = self.engine.begin_update(&member.record);
        let values = get_intent(&member.record).map(|intent| intent.value_fingerprints.clone());
        update.record_values(self.branch, values.unwrap_or_default());
        update
            .finish_branch_update(build_branch_write(member.run(), commit.clone()), is_own_commit);
        update
    }

    async fn finish_members(
        &mut self,
        members: &[BatchMember],
        commit: &CommitId,
        is_own_commit: bool,
    ) -> Result<(), ReconcileError> {
        let now = self.engine.now();
        let mut changes = Vec::new();
        for member in members {
            let promotion = &member.run().promotion;
            if is_own_commit {
                if let Some(noticed_at) = promotion.status.times.noticed {
                    emit_metric(Metric::WebhookToCommit(noticed_at.duration_until(now)));
                }
                let latency_ms = promotion
                    .status
                    .times
                    .noticed
                    .map(|at| at.duration_until(now).as_millis() as i64);
                let environment = promotion.environment.to_string();
                let state = promotion.state.id.as_short();
                info!(
                    environment,
                    state,
                    commit = commit.as_str(),
                    webhook_to_commit_ms = latency_ms,
                    "committed"
                );
            }
            let update = match !is_own_commit && member.has_commit_in_flight(now) {
                true => self.defer_for_commit_recovery(member),
                false => self.record_completion(member, commit, is_own_commit),
            };
            changes.push(RecordChange::new(&member.record, update, Tx::default()));
        }
        self.save_changes(changes).await.map(drop)
    }

    async fn handle_batch_error(
        &mut self,
        members: Vec<BatchMember>,
        error: OperationError,
    ) -> Result<Vec<BatchMember>, ReconcileError> {
        if members.len() > 1 && !error.is_transient() {
            return Ok(members);
        }
        let to_error_change = |member: &BatchMember| {
            RecordChange::new(
                &member.record,
                self.handle_member_error(member, &error),
                Tx::default(),
            )
        };
        let changes = members.iter().map(to_error_change).collect();
        self.save_changes(changes).await.map(|_| Vec::new())
    }

    fn handle_member_error(
        &mut self,
        member: &BatchMember,
        error: &OperationError,
    ) -> EnvironmentUpdate {
        let error = error.clone().with_context(BranchJob::from_run(member.run()).describe_branch());
        let mut update = self.engine.begin_update(&member.record);
        // Restore the previous intent: an attempt that was rejected cannot be in flight.
        update
            .record
            .run
            .iter_mut()
            .for_each(|run| run.step = Step::Write { intent: member.unresolved_intent.clone() });
        if member.has_commit_in_flight(update.now) {
            update.record_error(&error)
        } else {
            update.handle_error(&error)
        }
        if update.ended_promotions.is_empty() {
            self.error.get_or_insert(error.into());
        }
        update
    }

    fn defer_for_commit_recovery(&mut self, member: &BatchMember) -> EnvironmentUpdate {
        self.defer_member(
            member,
            self.engine.now() + COMMIT_RECOVERY_POLL_INTERVAL,
            "a commit that got no answer could still land",
        )
    }

    fn defer_member(
        &mut self,
        member: &BatchMember,
        until: Timestamp,
        reason: &str,
    ) -> EnvironmentUpdate {
        let mut update = self.engine.begin_update(&member.record);
        self.progress.requeue = self.progress.requeue.min(Requeue::At(until));
        if let Some(promotion) = update.get_active_promotion() {
            promotion.status.waiting = Some(reason.to_owned());
        }
        update
    }

    async fn save_changes(
        &mut self,
        changes: Vec<RecordChange>,
    ) -> Result<Vec<Option<Stored<EnvironmentRecord>>>, ReconcileError> {
        let saved = self.engine.save_changes(Some(self.lease), changes).await?;
        if saved.iter().any(Option::is_none) {
            self.error = Some(ReconcileError::Conflict);
        }
        Ok(saved)
    }
}

fn get_intent(record: &EnvironmentRecord) -> Option<&CommitIntent> {
    match &record.run.as_ref()?.step {
        Step::Write { intent } => intent.as_ref(),
        _ => None,
    }
}

/// Drift detection covers only in-place edits: towpath fully owns a replaced tree.
fn get_guarded_values(job: &BranchJob, edited: &EditResult) -> ValueFingerprints {
    if job.is_in_place() {
        drift::fingerprint_values(&edited.values)
    } else {
        ValueFingerprints::new()
    }
}
