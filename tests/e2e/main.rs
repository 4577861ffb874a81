//! Tests the built binaries and the clients against real programs, which `make e2e` installs.

mod aws;
mod browser;
mod dashboard;
mod distribution;
mod edits;
mod git;
mod gitea;
mod github_examples;
mod github_schema;
mod limits;
mod private_ca;
mod processes;
mod real_argocd;
mod registries;
mod release;
mod render;
mod reviewed_promotion;
mod safeguards;
