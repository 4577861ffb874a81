//! The context of one command: its caller, its audit entry and its idempotency record.

use std::sync::{Arc, Mutex};

use jiff::SignedDuration;
use serde::Serialize;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::{
    Caller,
    error::{CommandError, find_closest_matches, reject_command, reject_with_choices},
};
use crate::{
    domain::preconditions::{check_preconditions, compute_plan_hash},
    engine::{Engine, environment_record::RecordChange, settings::Settings},
    model::{
        ApiError, AuditEntry, AuditSummary, EnvName, EnvironmentRecord, ErrorCode, Kind, Request,
        Resource, State, compute_fingerprint,
    },
    store::{
        Stored, Tx, generate_id, keys,
        records::{IdempotencyRecord, StoredResult},
    },
};

const MAX_ATTEMPTS: usize = 8;
const MAX_INLINE_RESULT_BYTES: usize = 64 << 10;
/// The context of one command invocation.
pub(super) struct CommandContext<'a> {
    pub engine: &'a Engine,
    pub caller: &'a Caller,
    pub request: &'a Request,
    pub time_left: SignedDuration,
    pub settings: Arc<Settings>,
    /// The state that the command resolved, for the audit log and the plan hash.
    pub state: Mutex<Option<State>>,
    /// Set when a command that supports preconditions has computed its change.
    pub plan_hash: Mutex<Option<String>>,
}

impl CommandContext<'_> {
    pub async fn retry_on_conflict<T, F: Future<Output = Result<T, CommandError>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T, ApiError> {
        for _ in 0..MAX_ATTEMPTS {
            match attempt().await {
                Ok(result) => return Ok(result),
                Err(CommandError::Rejected(error)) => return Err(error),
                Err(CommandError::Conflict) => {}
            }
        }
        Err(ApiError::new(
            ErrorCode::Unavailable,
            format!("write conflict after {MAX_ATTEMPTS} attempts; retry the command"),
        ))
    }

    pub async fn load_record(
        &self,
        name: &EnvName,
    ) -> Result<Stored<EnvironmentRecord>, CommandError> {
        if let Some(record) = self.engine.load_environment(name).await? {
            return Ok(record);
        }
        let resources =
            self.engine.store.query_all(&keys::resource_range(Kind::Environment, None)).await?;
        let names = resources
            .iter()
            .filter_map(Resource::as_environment)
            .map(|environment| environment.get_name().to_string());
        Err(reject_with_choices(
            ErrorCode::NotFound,
            format!("there is no environment {name}"),
            find_closest_matches(&name.to_string(), names, 5),
        ))
    }

    /// Loads an environment's record, and requires the caller to be one of its promoters.
    pub async fn load_record_as_promoter(
        &self,
        name: &EnvName,
    ) -> Result<Stored<EnvironmentRecord>, CommandError> {
        let record = self.load_record(name).await?;
        self.require_promoter(&record).await?;
        Ok(record)
    }

    pub fn require_reason(&self) -> Result<(), CommandError> {
        match self.request.reason.as_ref().is_some_and(|reason| !reason.trim().is_empty()) {
            true => Ok(()),
            false => Err(reject_command(
                ErrorCode::InvalidRequest,
                "a hotfix, an override or a direct rollback requires a non-empty `reason`",
            )),
        }
    }

    pub fn set_audit_state(&self, state: &State) {
        *self.state.lock().unwrap() = Some(state.clone());
    }

    fn get_idempotency_id(&self) -> Option<String> {
        let is_mutation = self.request.command.is_change() && !self.request.dry_run;
        let id = self.request.request_id.as_ref().filter(|_| is_mutation)?;
        Some(compute_fingerprint(&(self.caller.to_string(), id)))
    }

    pub async fn load_stored_result(&self) -> Result<Option<Value>, CommandError> {
        let Some(id) = self.get_idempotency_id() else { return Ok(None) };
        let Some(idempotency_record) = self.engine.store.get(&keys::idempotency_key(&id)).await?
        else {
            return Ok(None);
        };
        if idempotency_record.command_fingerprint != compute_fingerprint(&self.request.command) {
            return Err(reject_command(
                ErrorCode::InvalidRequest,
                "`requestId` was already used for a different command; use a new one",
            ));
        }
        Ok(match idempotency_record.value.result {
            StoredResult::Inline(result) => Some(result),
            StoredResult::Blob(blob) => self.engine.store.get_blob(&blob).await?,
        })
    }

    pub fn build_audit_entry(&self, rejection: Option<String>) -> AuditEntry {
        let AuditSummary { action, subject, environment } = self.request.command.to_audit_summary();
        let entry = AuditEntry::new(
            generate_id(),
            self.engine.now(),
            &self.caller.to_string(),
            &action,
            subject,
        );
        let entry = AuditEntry { reason: self.request.reason.clone(), refused: rejection, ..entry };
        match environment {
            Some(name) => entry.with_environment(&name, self.state.lock().unwrap().as_ref()),
            None => entry,
        }
    }

    /// Audits a rejection by authorization and, except in a dry run, by a gate or a precondition.
    pub async fn audit_rejection(&self, api_error: &ApiError, environment: Option<&EnvName>) {
        match api_error.code {
            ErrorCode::Unauthenticated | ErrorCode::Forbidden => {}
            ErrorCode::Blocked | ErrorCode::PreconditionFailed if !self.request.dry_run => {}
            _ => return,
        }
        let mut entry = self.build_audit_entry(Some(api_error.message.clone()));
        entry.environment = environment.cloned().or(entry.environment);
        warn!(
            actor = entry.actor,
            action = entry.action,
            subject = entry.subject,
            reason = api_error.message,
            "command refused"
        );
        if let Err(error) = self.engine.store.put(&entry).await {
            warn!(%error, "failed to store the audit entry of a rejected command");
        }
    }

    /// Commits `tx` with its audit entry and idempotency record, unless this is a dry run.
    pub async fn commit_result<T: Serialize>(
        &self,
        mut tx: Tx,
        result: T,
    ) -> Result<T, CommandError> {
        if self.request.dry_run {
            return Ok(result);
        }
        let entry = self.build_audit_entry(None);
        tx.put(&entry);
        if let Some(id) = self.get_idempotency_id() {
            let result_json = json!(result);
            let result = match result_json.to_string().len() <= MAX_INLINE_RESULT_BYTES {
                true => StoredResult::Inline(result_json),
                false => {
                    StoredResult::Blob(self.engine.store.put_blob(&result_json, entry.at).await?)
                }
            };
            tx.create(IdempotencyRecord {
                id,
                command_fingerprint: compute_fingerprint(&self.request.command),
                created_at: entry.at,
                result,
            });
        }
        self.engine.commit(None, tx).await?;
        info!(actor = entry.actor, action = entry.action, subject = entry.subject, "command done");
        Ok(result)
    }

    /// [`Self::commit_change_for_state`] with the state that the command resolved, if any.
    pub async fn commit_change<T: Serialize>(
        &self,
        change: RecordChange,
        result: T,
    ) -> Result<T, CommandError> {
        let state = self.state.lock().unwrap().clone();
        self.commit_change_for_state(change, state.as_ref(), result).await
    }

    /// Checks the request's preconditions, then commits `change`. The write is conditional on the
    /// record that was checked, so after a concurrent update the command checks them again.
    pub async fn commit_change_for_state<T: Serialize>(
        &self,
        mut change: RecordChange,
        state: Option<&State>,
        result: T,
    ) -> Result<T, CommandError> {
        if self.request.command.supports_preconditions() {
            let effect = change.get_effect();
            let plan_hash = compute_plan_hash(&self.request.command, &effect, state);
            check_preconditions(self.request, &effect, &plan_hash)
                .map_err(|message| reject_command(ErrorCode::PreconditionFailed, message))?;
            *self.plan_hash.lock().unwrap() = Some(plan_hash);
        }
        let tx = self.engine.build_transaction(&mut change).await?;
        let result = self.commit_result(tx, result).await?;
        if !self.request.dry_run {
            change.log_committed();
        }
        Ok(result)
    }
}
