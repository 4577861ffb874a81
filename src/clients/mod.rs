//! Clients of external services. Each failure is a transient or terminal
//! [`OperationError`](crate::model::OperationError). No client retries a write, sleeps or sends a
//! request without a timeout.

mod access;
pub mod argocd;
pub mod aws;
pub mod git;
pub mod http;
pub mod identity;
pub mod notify;
pub mod queue;
mod redact;
pub mod registry;
pub mod secrets;

pub use access::{Access, Credential};
