//! Integration tests with the real handlers, the embedded DynamoDB, real Git and a virtual clock.

mod admission;
mod audit_changes;
mod authorization;
mod callers;
mod commands;
mod commit_recovery;
mod coverage;
#[path = "../crash/mod.rs"]
mod crash;
mod dashboard_review;
mod diagnostics;
mod discovery;
mod discovery_blocks;
mod discovery_faults;
mod discovery_git;
mod discovery_own_commits;
mod doc_links;
mod doctor;
mod events;
mod explain_source;
mod format;
mod fuzz;
mod gates;
#[path = "../support/harness/mod.rs"]
mod harness;
mod health;
mod how_to;
mod limits;
mod mechanisms;
mod notifications;
mod operating;
mod outages;
mod pipeline;
mod preconditions;
mod pull_request_outcomes;
mod pull_requests;
mod rules;
mod safeguards;
mod secrets;
#[path = "../simulation/mod.rs"]
mod simulation;
mod states;
mod tutorial;
mod version_selectors;
mod webhooks;
mod writing;
