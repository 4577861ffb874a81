//! Command errors, with suggestions for names that were not found.

use crate::{
    model::{ApiError, ErrorCode, GateError, OperationError},
    store::StoreError,
};

const MAX_CHOICES: usize = 10;
pub(super) enum CommandError {
    /// An item was modified concurrently after it was read, so the command is retried.
    Conflict,
    Rejected(ApiError),
}

impl From<ApiError> for CommandError {
    fn from(error: ApiError) -> Self {
        Self::Rejected(error)
    }
}

impl From<OperationError> for CommandError {
    fn from(error: OperationError) -> Self {
        Self::Rejected(error.into())
    }
}

impl From<StoreError> for CommandError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Conflict => Self::Conflict,
            StoreError::Unavailable(_) => OperationError::from(error).into(),
            other => reject_command(ErrorCode::Failed, other.to_string()),
        }
    }
}

impl From<GateError> for CommandError {
    fn from(blocked: GateError) -> Self {
        ApiError {
            gate: Some(blocked.gate.to_name()),
            remedy: blocked.remedy.as_deref().map(Box::from),
            ..ApiError::new(ErrorCode::Blocked, blocked.to_string())
        }
        .into()
    }
}

/// Builds an error that suggests up to [`MAX_CHOICES`] of `choices`.
pub fn reject_with_choices(
    code: ErrorCode,
    message: String,
    mut choices: Vec<String>,
) -> CommandError {
    choices.truncate(MAX_CHOICES);
    ApiError { choices, ..ApiError::new(code, message) }.into()
}

/// Returns the `limit` of `candidates` with the smallest edit distance to `input`.
pub fn find_closest_matches(
    input: &str,
    candidates: impl Iterator<Item = String>,
    limit: usize,
) -> Vec<String> {
    let mut candidates: Vec<_> = candidates.collect();
    candidates.sort_by_cached_key(|name| compute_edit_distance(input, name));
    candidates.truncate(limit);
    candidates
}

pub fn compute_edit_distance(input: &str, candidate: &str) -> usize {
    strsim::damerau_levenshtein(&format!("{input:.256}"), candidate)
}

pub fn reject_command(code: ErrorCode, message: impl Into<String>) -> CommandError {
    ApiError::new(code, message).into()
}
