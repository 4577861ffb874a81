//! The result of one run of a reconciler.

use jiff::{SignedDuration, Timestamp};

use crate::{model::OperationError, store::StoreError};

/// When a task is next due after a successful run, unless it is enqueued earlier.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Requeue {
    Idle,
    At(Timestamp),
}

impl Requeue {
    pub fn min(self, other: Self) -> Self {
        match (self, other) {
            (Self::At(a), Self::At(b)) => Self::At(a.min(b)),
            (Self::Idle, requeue) | (requeue, Self::Idle) => requeue,
        }
    }

    /// Requeues after a quarter of the time since `since`, between `min_delay` and 5 minutes.
    pub fn with_backoff(since: Timestamp, now: Timestamp, min_delay: SignedDuration) -> Self {
        Self::At(
            now + (since.duration_until(now) / 4).clamp(min_delay, SignedDuration::from_mins(5)),
        )
    }
}

impl From<Option<Timestamp>> for Requeue {
    fn from(at: Option<Timestamp>) -> Self {
        at.map_or(Self::Idle, Self::At)
    }
}

/// Why a run stopped early. The task is retried in both cases.
#[derive(Debug)]
pub(super) enum ReconcileError {
    /// An item was modified concurrently after it was read.
    Conflict,
    Operation(OperationError),
}

pub(super) type ReconcileResult = Result<Requeue, ReconcileError>;

impl From<OperationError> for ReconcileError {
    fn from(error: OperationError) -> Self {
        Self::Operation(error)
    }
}

impl From<StoreError> for ReconcileError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Conflict => Self::Conflict,
            other => Self::Operation(other.into()),
        }
    }
}
