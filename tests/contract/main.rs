//! Tests each external service's client against a fake written from that service's contract.

mod argocd;
mod charts;
mod git;
mod registry;
