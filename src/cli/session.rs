//! Context of a CLI command that sends requests to a server.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{console::Console, failure::Failure, options::ChangeArgs};
use crate::{
    api_client::ApiClient,
    model::{Command, Name, PLAN_HASH_FIELD, Request},
};

pub struct Session<'a, 'c> {
    pub client: ApiClient,
    pub console: &'a mut Console<'c>,
    /// From `-n`.
    pub namespace: Option<Name>,
    /// Initial delay between retries and between polls.
    pub initial_backoff: Duration,
}

impl<'a, 'c> Session<'a, 'c> {
    pub fn new(
        client: ApiClient,
        console: &'a mut Console<'c>,
        namespace: Option<Name>,
        initial_backoff: Duration,
    ) -> Self {
        Self { client: client.with_retries(initial_backoff), console, namespace, initial_backoff }
    }

    pub fn reject_namespace_flag(&self, subject: &str) -> Result<(), Failure> {
        match self.namespace {
            Some(_) => Err(Failure::usage(format!("{subject} covers all namespaces; omit -n"))),
            None => Ok(()),
        }
    }

    /// Prints the result of a change. Table output of a dry run ends with its plan hash.
    pub fn print_change_result<T: DeserializeOwned>(
        &mut self,
        result: &Value,
        format_lines: impl FnOnce(T) -> Vec<String>,
    ) -> Result<(), Failure> {
        let plan_line = result[PLAN_HASH_FIELD].as_str().map(|hash| {
            format!("To run exactly this plan, replace --dry-run with --if-plan {hash}")
        });
        self.console.print_result(result, |response| {
            format_lines(response).into_iter().chain(plan_line).collect()
        })
    }

    /// All attempts share one request ID, so a retry after a lost response is idempotent.
    pub async fn send_change(
        &self,
        command: Command,
        change: &ChangeArgs,
    ) -> Result<Value, Failure> {
        let request = Request {
            request_id: Some(uuid::Uuid::new_v4().to_string()),
            reason: change.reason.clone(),
            dry_run: change.dry_run,
            if_plan: change.if_plan.clone(),
            if_current: change.if_current.clone(),
            ..command.into()
        };
        self.client.send_request(request).await.map_err(|error| {
            let mut failure = Failure::from(error);
            if failure.is_transient && !change.dry_run {
                failure
                    .lines
                    .push("note: the change may have been applied; check `towpath audit`".into());
            }
            failure
        })
    }
}
