//! The command API: each JSON request produces one JSON response.

mod apply;
mod approve;
mod audit;
mod authorize;
mod block;
mod caller;
mod cancel;
mod context;
mod delete;
mod diff;
mod diff_promotion;
mod dispatch;
mod doctor;
mod error;
mod explain;
mod freezes;
mod get;
mod history;
mod hold;
mod hotfix;
mod list;
mod lookup;
mod paging;
mod promote;
mod promote_many;
mod promotion_request;
mod pull_request;
mod refresh;
mod report;
mod resume;
mod retry;
mod rollback;
mod safeguards;
mod state_selector;
mod states;
mod tags;
mod unblock;
mod views;

use std::sync::Mutex;

use jiff::SignedDuration;
use serde_json::Value;

pub use self::caller::Caller;
use self::{
    context::CommandContext,
    error::{CommandError, find_closest_matches, reject_command, reject_with_choices},
};
use super::{Engine, deadline::run_with_timeout};
use crate::{
    domain::preconditions::validate_preconditions,
    model::{ApiError, CommandResponse, ErrorCode, OperationError, PLAN_HASH_FIELD, Request},
};

const MAX_REASON_BYTES: usize = 1000;

impl Request {
    /// The error describes the problem, and quotes nothing that could be a token.
    pub fn from_json(json: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(json).map_err(|error| {
            let message = error.to_string();
            let message = if message.contains("k8s-aws-v1") {
                "pass the identity token in the `identity` field"
            } else {
                &message
            };
            ApiError::new(ErrorCode::InvalidRequest, format!("invalid command: {message:.300}"))
        })
    }
}

impl Engine {
    pub async fn handle_command(
        &self,
        caller: &Caller,
        request: &Request,
        time_left: SignedDuration,
    ) -> CommandResponse {
        let settings = match self.load_settings().await {
            Ok(settings) => settings,
            Err(error) => return CommandResponse::Error(OperationError::from(error).into()),
        };
        let context = CommandContext {
            engine: self,
            caller,
            request,
            time_left,
            settings,
            state: Mutex::default(),
            plan_hash: Mutex::default(),
        };
        let timed_out = || Err(ApiError::new(ErrorCode::Unavailable, "the command timed out"));
        let execution = context.retry_on_conflict(|| Box::pin(context.dispatch()));
        match run_with_timeout(time_left, execution).await.unwrap_or_else(timed_out) {
            Ok(result) => CommandResponse::Result(result),
            Err(error) => {
                context.audit_rejection(&error, None).await;
                CommandResponse::Error(error)
            }
        }
    }
}

impl CommandContext<'_> {
    async fn dispatch(&self) -> Result<Value, CommandError> {
        self.reject_invalid_identity()?;
        if self.request.reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON_BYTES) {
            return Err(reject_command(
                ErrorCode::InvalidRequest,
                format!("`reason` can be at most {MAX_REASON_BYTES} bytes"),
            ));
        }
        validate_preconditions(self.request)
            .map_err(|message| reject_command(ErrorCode::InvalidRequest, message))?;
        // A repeated request returns its first result, although it changed its own preconditions.
        if let Some(stored_result) = self.load_stored_result().await? {
            return Ok(stored_result);
        }
        let mut result = dispatch::dispatch_command(self)?.await?;
        let plan_hash = self.plan_hash.lock().unwrap().take();
        if let Some(plan_hash) = plan_hash.filter(|_| self.request.dry_run) {
            result[PLAN_HASH_FIELD] = plan_hash.into();
        }
        Ok(result)
    }
}
