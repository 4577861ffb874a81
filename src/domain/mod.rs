//! Decision logic, as pure functions of observed state. No I/O.

pub mod access;
pub mod checks;
pub mod commit_message;
pub mod connections;
mod current_transition;
pub mod derivation;
pub mod drift;
pub mod environment_update;
pub mod events;
pub mod gates;
pub mod health;
pub mod health_transition;
pub mod ordering;
pub mod planner;
pub mod preconditions;
pub mod preflight;
pub mod pull_request;
pub mod rate_limit;
pub mod rollout;
pub mod selection;
pub mod sources;
pub mod status_problems;
pub mod sync;
pub mod version_selector;
pub mod waits;
