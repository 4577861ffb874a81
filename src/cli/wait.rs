//! `--wait`: polls until a refresh or a promotion completes.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    failure::{ExitStatus, Failure},
    session::Session,
};
use crate::model::{
    EnvName, EnvironmentView, Health, HealthStatus, Kind, Name, Phase, PromotionView,
    QualifiedName, Span, State,
};

const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Minimum timeout of one poll, even at the deadline, so completed work is reported as completed.
pub const MIN_POLL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Deadline {
    started_at: Instant,
    expires_at: Instant,
    timeout: Span,
}

impl Deadline {
    pub fn from_timeout(timeout: Span) -> Self {
        let started_at = Instant::now();
        Self { started_at, expires_at: started_at + timeout.0.unsigned_abs(), timeout }
    }
}

enum PollStatus<T> {
    Done(T),
    /// The reason for waiting, shown as progress.
    Waiting(String),
}

impl Session<'_, '_> {
    /// Polls with backoff and prints each new wait reason. Transient errors count as wait reasons.
    async fn poll_until_done<T>(
        &mut self,
        deadline: &Deadline,
        poll_once: impl AsyncFn(&Self) -> Result<PollStatus<T>, Failure>,
    ) -> Result<T, Failure> {
        let mut interval = self.initial_backoff;
        let mut last_reason = "no response".to_owned();
        let outcome = loop {
            let poll_deadline = deadline.expires_at.max(Instant::now() + MIN_POLL_TIMEOUT);
            let reason = match timeout_at(poll_deadline, poll_once(self)).await {
                Ok(Ok(PollStatus::Done(result))) => break Some(Ok(result)),
                Ok(Ok(PollStatus::Waiting(reason))) => reason,
                Ok(Err(failure)) if failure.is_transient => failure.lines.join(" "),
                Ok(Err(failure)) => break Some(Err(failure)),
                Err(_) => break None,
            };
            self.console.print_progress(
                &reason,
                reason != last_reason,
                deadline.started_at.elapsed(),
            );
            last_reason = reason;
            if Instant::now() >= deadline.expires_at {
                break None;
            }
            sleep_until(deadline.expires_at.min(Instant::now() + interval)).await;
            interval = MAX_POLL_INTERVAL.min(interval * 3 / 2);
        };
        self.console.end_progress();
        outcome.unwrap_or_else(|| {
            let message = format!(
                "timed out after {} ({last_reason}); the operation continues on the server",
                deadline.timeout
            );
            Err(Failure::new(ExitStatus::TimedOut, message))
        })
    }

    pub async fn wait_until_refreshed(
        &mut self,
        name: &EnvName,
        requested_at: Timestamp,
        deadline: &Deadline,
    ) -> Result<EnvironmentView, Failure> {
        self.poll_until_done(deadline, async |session| {
            let view: EnvironmentView =
                session.client.get_resource(Kind::Environment, name).await?;
            if view.status.refreshed_at >= Some(requested_at) {
                return Ok(PollStatus::Done(view));
            }
            Ok(PollStatus::Waiting(
                view.status.error.unwrap_or_else(|| "reading the sources".into()),
            ))
        })
        .await
    }

    pub async fn wait_until_ended(
        &mut self,
        name: &QualifiedName,
        deadline: &Deadline,
    ) -> Result<PromotionView, Failure> {
        self.poll_until_done(deadline, async |session| {
            let view: PromotionView = session.client.get_resource(Kind::Promotion, name).await?;
            let status = &view.status.progress;
            if status.phase.has_ended() {
                return Ok(PollStatus::Done(view));
            }
            let reason = status.error.as_ref().or(status.waiting.as_ref());
            let stage = status.stage.as_ref().map_or_default(|stage| format!(" at {stage}"));
            Ok(PollStatus::Waiting(append_reason(
                format!("{name} is {:?}{stage}", status.phase),
                reason,
            )))
        })
        .await
    }

    /// Fails unless `promotion` completed. Returns whether the environment has health checks.
    pub async fn wait_until_healthy(
        &mut self,
        promotion: &PromotionView,
        deadline: &Deadline,
    ) -> Result<bool, Failure> {
        let promotion_name = promotion.metadata.get_qualified_name();
        let status = &promotion.status.progress;
        if status.phase != Phase::Completed {
            let message = format!("promotion {promotion_name} ended as {:?}", status.phase);
            return Err(Failure::failed(append_reason(message, status.error.as_ref())));
        }
        let name = promotion_name.resolve_name(None, &promotion.spec.environment);
        self.poll_until_done(deadline, async |session| {
            let mut view: EnvironmentView =
                session.client.get_resource(Kind::Environment, &name).await?;
            narrow_health(&mut view, status.instance.as_ref());
            let is_expected_state = |state: &State| state.id.as_str() == promotion.spec.state;
            assess_health(
                &name,
                &view,
                &promotion.status.summary,
                is_expected_state,
                Some(&promotion_name.name),
            )
        })
        .await
    }

    /// Like [`Self::wait_until_healthy`], for a promotion that this command did not create.
    pub async fn wait_until_deployed(
        &mut self,
        name: &EnvName,
        summary: &str,
        deadline: &Deadline,
    ) -> Result<bool, Failure> {
        self.poll_until_done(deadline, async |session| {
            let view: EnvironmentView =
                session.client.get_resource(Kind::Environment, name).await?;
            let is_expected_state = |state: &State| state.format_summary() == summary;
            match view.status.promotions.first() {
                Some(active_promotion) => {
                    Ok(PollStatus::Waiting(format!("{name} is running {active_promotion}")))
                }
                None if view.status.current_state.as_ref().is_some_and(is_expected_state) => {
                    assess_health(name, &view, summary, is_expected_state, None)
                }
                None => {
                    let message = format!("{summary} was not promoted to {name}");
                    Err(Failure::failed(append_reason(message, view.status.error.as_ref())))
                }
            }
        })
        .await
    }
}

/// Replaces the environment's health with that of `instance`, the only part that a rollback changed.
fn narrow_health(view: &mut EnvironmentView, instance: Option<&Name>) {
    let part = instance.and_then(|name| {
        view.status.parts.iter().find(|part| part.instance.as_ref() == Some(name))
    });
    if let Some((part, state)) = part.zip(view.status.current_state.as_mut()) {
        state.health =
            part.health.map(|status| Health { status, issues: Vec::from_iter(part.issue.clone()) });
    }
}

fn assess_health(
    name: &EnvName,
    view: &EnvironmentView,
    summary: &str,
    is_expected_state: impl Fn(&State) -> bool,
    promotion: Option<&Name>,
) -> Result<PollStatus<bool>, Failure> {
    if !view.spec.has_health_checks() {
        return Ok(PollStatus::Done(false));
    }
    let current = view.status.current_state.as_ref().filter(|state| is_expected_state(state));
    let history_entry =
        view.status.history.iter().find(|entry| Some(&entry.promotion) == promotion);
    let health =
        current.or(history_entry.map(|entry| &entry.state)).and_then(|state| state.health.as_ref());
    let status = health.map_or(HealthStatus::Unknown, |health| health.status);
    let issues = health.map(|health| health.issues.join("; ")).filter(|issues| !issues.is_empty());
    let message = append_reason(format!("{name} is {status:?}"), issues.as_ref());
    match status {
        HealthStatus::Healthy => Ok(PollStatus::Done(true)),
        _ if current.is_none() => Err(Failure::failed(append_reason(
            format!("{summary} was replaced in {name} before it was healthy"),
            issues.as_ref(),
        ))),
        HealthStatus::Unhealthy => Err(Failure::failed(message)),
        HealthStatus::Progressing | HealthStatus::Unknown => Ok(PollStatus::Waiting(message)),
    }
}

pub fn append_reason(message: String, reason: Option<&String>) -> String {
    reason.iter().fold(message, |message, reason| format!("{message}: {reason}"))
}
