//! Logic shared by the tasks that execute one step of an environment's promotion.

use super::outcome::{ReconcileError, ReconcileResult, Requeue};
use crate::{
    domain::{environment_update::EnvironmentUpdate, planner::NextAction},
    engine::{
        Engine, client_factory::ClientFactory, environment_record::RecordChange,
        evidence::build_gated_tx,
    },
    model::{EnvName, EnvironmentRecord, OperationError, Outcome, PromotionRun},
    store::{Lease, Stored, Tx},
};

pub struct ActiveRun<'a> {
    engine: &'a Engine,
    lease: &'a Lease,
    pub clients: ClientFactory<'a>,
    pub record: Stored<EnvironmentRecord>,
    /// If set, the step must not write: it ends the promotion unless an earlier write took effect.
    pub termination: Option<Outcome>,
}

impl<'a> ActiveRun<'a> {
    /// Loads the run, or returns a [`Requeue`] if the leased task has no step to execute now.
    pub async fn load(
        engine: &'a Engine,
        lease: &'a Lease,
        name: &EnvName,
    ) -> Result<Result<Self, Requeue>, ReconcileError> {
        let (record, clients) =
            tokio::try_join!(engine.load_environment(name), engine.load_clients())?;
        let is_due = |record: &Stored<EnvironmentRecord>| {
            record.run.as_ref().is_some_and(|run| run.get_current_task() == lease.task)
        };
        let Some(record) = record.filter(is_due) else { return Ok(Err(Requeue::Idle)) };
        let mut active_run = Self { engine, lease, clients, record, termination: None };
        Ok(active_run.follow_plan().await?.map_or(Ok(active_run), Err))
    }

    /// Plans again, and ends the promotion if the planner does. Returns `None` to execute the step.
    pub async fn follow_plan(&mut self) -> Result<Option<Requeue>, ReconcileError> {
        let plan = self.engine.plan_step(&self.record, &self.clients.settings.rules).await?;
        self.termination = match plan.action {
            NextAction::Continue => None,
            NextAction::ConfirmThenFinish(outcome) => Some(outcome),
            NextAction::Finish(outcome) => return self.end(outcome).await.map(Some),
            _ => return Ok(Some(plan.recheck_at.into())),
        };
        Ok(None)
    }

    /// Panics if the promotion has ended.
    pub fn run(&self) -> &PromotionRun {
        self.record.run.as_ref().expect("the promotion is running")
    }

    pub fn begin_update(&self) -> EnvironmentUpdate {
        self.engine.begin_update(&self.record)
    }

    pub async fn save(&mut self, update: EnvironmentUpdate) -> Result<(), ReconcileError> {
        self.save_with_tx(update, Tx::default()).await
    }

    async fn save_with_tx(
        &mut self,
        update: EnvironmentUpdate,
        tx: Tx,
    ) -> Result<(), ReconcileError> {
        self.record = self
            .engine
            .save_change(self.lease, RecordChange::new(&self.record, update, tx))
            .await?;
        Ok(())
    }

    /// Records the start of the promotion, conditional on the gates still passing.
    pub async fn start(&mut self, mut update: EnvironmentUpdate) -> Result<(), ReconcileError> {
        update.start_promotion();
        let tx = build_gated_tx(&self.record, &self.clients.settings);
        self.save_with_tx(update, tx).await
    }

    pub async fn end(&mut self, outcome: Outcome) -> ReconcileResult {
        let mut update = self.begin_update();
        update.end_active_promotion(outcome);
        self.save(update).await.map(|()| Requeue::Idle)
    }

    pub async fn handle_error(&mut self, error: OperationError) -> ReconcileResult {
        self.save_error(self.begin_update(), error).await
    }

    /// Records `error`, and either fails the promotion or returns the error so the task retries.
    pub async fn save_error(
        &mut self,
        mut update: EnvironmentUpdate,
        error: OperationError,
    ) -> ReconcileResult {
        update.handle_error(&error);
        self.save(update).await?;
        if error.is_transient() { Err(error.into()) } else { Ok(Requeue::Idle) }
    }
}
