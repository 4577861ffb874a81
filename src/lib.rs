//! towpath promotes releases through environments for teams that deploy with Git and Argo CD.
//!
//! Dependencies are layered: the entry points (`lambda`, `server`, `cli`, `dashboard`) use `engine`
//! or `api_client`, which use `store`, `clients` and `render`, which use the I/O-free `manifest`,
//! `domain`, `edit`, `webhooks` and `model`.

#[cfg(feature = "cli")]
pub mod api_client;
#[cfg(feature = "cli")]
pub mod cli;
pub mod clients;
#[cfg(feature = "cli")]
pub mod dashboard;
pub mod domain;
pub mod edit;
pub mod engine;
pub mod lambda;
pub mod manifest;
pub mod model;
pub mod render;
#[cfg(feature = "cli")]
pub mod server;
pub mod store;
pub mod webhooks;
