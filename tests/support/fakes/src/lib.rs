//! Stateful fakes of the services that towpath calls, each served over HTTP on loopback.
//!
//! They follow each service's published contract and do not depend on towpath's clients.

pub mod argocd;
pub mod chart_index;
pub mod git;
pub mod github;
pub mod gitlab;
pub mod mutation;
pub mod quickstart;
pub mod registry;
mod server;
pub mod sigv4;
pub mod sts;

pub use server::{HttpFault, InterceptedRequest, Server};
pub mod installation;
pub mod webhook_sink;
