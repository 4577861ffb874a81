//! The effects of a health assessment on the current state: its soak and deadline timers.

use jiff::{SignedDuration, Timestamp};

use crate::model::{Application, CurrentState, Health, HealthStatus, Name};

/// What Argo CD reports about the time between health checks.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct HealthTiming {
    /// The latest change of an application's health.
    pub changed_at: Option<Timestamp>,
    /// The earliest change to `Degraded` that still applies.
    pub degraded_at: Option<Timestamp>,
    /// Whether an application is paused deliberately, such as at a canary step.
    pub is_suspended: bool,
}

impl HealthTiming {
    pub fn from_application(app: &Application) -> Self {
        let health = &app.status.health;
        Self {
            changed_at: health.last_transition_time,
            degraded_at: health.last_transition_time.filter(|_| health.status == "Degraded"),
            is_suspended: health.status == "Suspended",
        }
    }

    pub fn aggregate(timings: impl IntoIterator<Item = Self>) -> Self {
        timings.into_iter().fold(Self::default(), |all, next| Self {
            changed_at: all.changed_at.max(next.changed_at),
            degraded_at: all.degraded_at.into_iter().chain(next.degraded_at).min(),
            is_suspended: all.is_suspended || next.is_suspended,
        })
    }
}

impl CurrentState {
    /// The longest period of continuous health that health checks have confirmed.
    pub fn get_confirmed_soak(&self) -> SignedDuration {
        let period = self.healthy_since.zip(self.healthy_until);
        period.map_or_default(|(since, until)| since.duration_until(until)).max(self.longest_soak)
    }

    /// Returns the worst health among the reports for `checks`.
    pub fn assess_reported_checks(&self, checks: &[Name]) -> Health {
        Health::aggregate(checks.iter().map(|check| match self.reports.get(check) {
            Some(report) if report.passed => Health::HEALTHY,
            Some(report) => Health::with_issue(
                HealthStatus::Unhealthy,
                format!("check {check} failed, as {} reported", report.reported_by),
            ),
            None => Health::with_issue(
                HealthStatus::Progressing,
                format!("check {check} has not been reported"),
            ),
        }))
    }

    /// `confirms_soak` stores the time of a `Healthy` check. Storing every check would rewrite the
    /// record on each poll.
    pub fn update_timers(
        &mut self,
        status: HealthStatus,
        timing: HealthTiming,
        confirms_soak: bool,
        now: Timestamp,
    ) {
        let changed_at = timing.changed_at.map(|at| at.min(now));
        let is_unreadable = self.health_error.is_some();
        match status {
            HealthStatus::Healthy => {
                // Argo CD's health changed and recovered between two checks.
                if let Some(recovered_at) =
                    changed_at.filter(|at| self.healthy_since.is_some_and(|since| *at > since))
                {
                    self.end_healthy_period();
                    self.healthy_since = Some(recovered_at);
                }
                self.healthy_since.get_or_insert(now);
                self.healthy_until = confirms_soak.then_some(now).or(self.healthy_until);
                self.was_ever_healthy = true;
                self.unhealthy_since = None;
            }
            HealthStatus::Unhealthy => {
                self.end_healthy_period();
                self.longest_soak = SignedDuration::ZERO;
                self.unhealthy_since.get_or_insert(timing.degraded_at.unwrap_or(now).min(now));
            }
            // Neither a failed read nor a sync that changes nothing is evidence against the state.
            _ if is_unreadable || self.is_resyncing => {}
            _ => self.end_healthy_period(),
        }
        self.is_resyncing &= !matches!(status, HealthStatus::Healthy | HealthStatus::Unhealthy);

        if (timing.is_suspended || is_unreadable) && !self.was_ever_healthy {
            self.paused_since.get_or_insert(now);
        } else if let Some(since) = self.paused_since.take() {
            self.paused_duration += since.duration_until(now);
        }
    }

    fn end_healthy_period(&mut self) {
        self.longest_soak = self.get_confirmed_soak();
        self.healthy_since = None;
        self.healthy_until = None;
    }
}
