//! The error type of operations, with its retry policy.

use jiff::SignedDuration;

use super::truncate_text;

/// An error formatted for `status.error`. It names the affected resource and contains no secrets.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct OperationError {
    pub message: String,
    pub retry: RetryPolicy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    /// A retry would return the same error.
    Never,
    WithBackoff,
    /// The service specified a retry delay.
    After(SignedDuration),
}

impl OperationError {
    /// Bounds error text from external services, which is written to stored items.
    const MAX_CHARS: usize = 2000;

    pub fn terminal(message: impl Into<String>) -> Self {
        Self::new(message.into(), RetryPolicy::Never)
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(message.into(), RetryPolicy::WithBackoff)
    }

    pub fn rate_limited(message: impl Into<String>, retry_after: SignedDuration) -> Self {
        Self::new(message.into(), RetryPolicy::After(retry_after))
    }

    fn new(message: String, retry: RetryPolicy) -> Self {
        Self { message: truncate_text(message, Self::MAX_CHARS), retry }
    }

    pub fn is_transient(&self) -> bool {
        self.retry != RetryPolicy::Never
    }

    /// Prefixes the message: "`operation`: message".
    pub fn with_context(self, operation: impl std::fmt::Display) -> Self {
        Self::new(format!("{operation}: {}", self.message), self.retry)
    }
}
