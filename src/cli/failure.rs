//! CLI errors and their exit statuses.

use crate::{
    api_client::to_decode_error,
    model::{ApiError, ErrorCode, Problem},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitStatus {
    Failed = 1,
    Usage = 2,
    Blocked = 3,
    TimedOut = 4,
    PreconditionFailed = 5,
}

#[derive(Debug)]
pub struct Failure {
    pub exit_status: ExitStatus,
    /// The lines to print on stderr.
    pub lines: Vec<String>,
    /// Whether retrying the same request may succeed.
    pub is_transient: bool,
}

impl Failure {
    pub fn new(exit_status: ExitStatus, message: impl std::fmt::Display) -> Self {
        Self { exit_status, lines: vec![format!("error: {message}")], is_transient: false }
    }

    pub fn usage(message: impl std::fmt::Display) -> Self {
        Self::new(ExitStatus::Usage, message)
    }

    pub fn failed(message: impl std::fmt::Display) -> Self {
        Self::new(ExitStatus::Failed, message)
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        let exit_status = match error.code {
            ErrorCode::InvalidRequest | ErrorCode::InvalidManifest | ErrorCode::Ambiguous => {
                ExitStatus::Usage
            }
            ErrorCode::Blocked => ExitStatus::Blocked,
            ErrorCode::PreconditionFailed => ExitStatus::PreconditionFailed,
            _ => ExitStatus::Failed,
        };
        // Problems come first, without a prefix, so editors and CI systems can parse `file:line`.
        let mut lines: Vec<String> = error.problems.iter().map(Problem::to_string).collect();
        let message = match &error.gate {
            Some(gate) => format!("blocked by the {gate} gate: {}", error.message),
            None => error.message,
        };
        lines.push(format!("error: {message}"));
        lines.extend(error.choices.iter().map(|choice| format!("  {choice}")));
        Self { exit_status, lines, is_transient: error.code == ErrorCode::Unavailable }
    }
}

impl From<Vec<Problem>> for Failure {
    fn from(problems: Vec<Problem>) -> Self {
        ApiError {
            problems,
            ..ApiError::new(ErrorCode::InvalidManifest, "manifest validation failed")
        }
        .into()
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::failed(format!("{error:#}"))
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        to_decode_error(error).into()
    }
}
