//! Command-line argument definitions. The doc comments are the `--help` text.

use std::{num::NonZeroUsize, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::{
    console::OutputFormat,
    options::{
        AuditArgs, ChangeArgs, CheckResultArgs, EnvironmentArgs, FileArgs, ForceArgs, NameArg,
        OverrideArgs, OverridePreflightArgs, PagingArgs, ReleaseArgs, ResourceArgs, StateArgs,
        WaitArgs, hide_preconditions, parse_assignment,
    },
};
use crate::{
    model::{CommitId, Kind, Name, Selector},
    server,
};

const AFTER_HELP: &str = "\
Examples:
  towpath init
  towpath apply -f pipeline.yaml
  towpath status
  towpath explain shop/prod --version 1.5.0
  towpath promote shop/prod --version 1.5.0 --wait
  towpath rollback shop/prod --reason \"checkout errors\"

Exit status: 0 success, 1 failure, 2 invalid usage or input, 3 blocked by a gate, 4 timeout,
5 --if-plan or --if-current does not hold";

/// Promote releases through environments with Git and Argo CD
#[derive(Parser)]
#[command(name = "towpath", version, after_help = AFTER_HELP, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Action,
    #[command(flatten)]
    pub common: CommonArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct CommonArgs {
    /// Name of the AWS stack to connect to [env: TOWPATH_STACK]
    #[arg(long, global = true, value_name = "NAME", conflicts_with = "data")]
    pub stack: Option<String>,
    /// Data directory of `towpath serve` [env: TOWPATH_DATA] [default: .towpath]
    #[arg(long, global = true, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// Namespace for unqualified names, or the namespace to list
    #[arg(short, long, global = true, value_name = "NS")]
    pub namespace: Option<Name>,
    /// Output format
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "table")]
    pub output: OutputFormat,
}

#[derive(Subcommand)]
pub enum Action {
    /// Write a commented starter pipeline
    Init {
        /// Path of the file to create
        #[arg(default_value = "pipeline.yaml")]
        file: PathBuf,
    },
    /// Validate manifests offline, without a server
    Validate(FileArgs),
    /// Print the JSON Schema of manifests, for use in an editor
    #[command(display_order = 100)]
    Schema {
        /// Print the schema of this resource kind only
        kind: Option<Kind>,
    },
    /// Print a shell completion script
    #[command(display_order = 101)]
    Completions {
        /// Shell to generate completions for
        shell: clap_complete::Shell,
    },
    #[command(flatten)]
    Remote(Box<RemoteCommand>),
    /// Serve the dashboard locally, using your credentials
    Ui {
        /// Port to listen on at 127.0.0.1; 0 selects a free port
        #[arg(long, default_value = "8788")]
        port: u16,
    },
    /// Run the towpath server locally, with webhooks at /hooks/RECEIVER
    Serve {
        #[command(flatten)]
        options: server::Options,
        /// Format of the logs on standard error; RUST_LOG sets the log level
        #[arg(long, value_name = "FORMAT", default_value = "text")]
        log_format: LogFormat,
    },
}

#[derive(Subcommand)]
pub enum RemoteCommand {
    /// Create or update resources; nothing is applied if any resource is invalid
    #[command(mut_args(hide_preconditions))]
    Apply {
        #[command(flatten)]
        files: FileArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Check each Connection, subscription, path, annotation and Receiver, without writing
    Doctor {
        /// Check only this environment
        #[arg(value_name = "[NS/]ENV")]
        environment: Option<NameArg>,
    },
    /// Show each environment's version and health, and what blocks its next release
    Status {
        /// Filter by label selector, such as team=shop,tier!=canary
        #[arg(short = 'l', long, value_name = "LABELS")]
        selector: Option<Selector>,
        /// Print updates until interrupted with Ctrl-C
        #[arg(short, long)]
        watch: bool,
    },
    /// Trace a version through the pipeline to an environment, and show what blocks it
    Explain {
        #[command(flatten)]
        environment: EnvironmentArgs,
        /// Image tag, chart version, commit or state ID [default: the newest in the pipeline]
        #[arg(long, value_name = "[ARTIFACT=]V")]
        version: Option<String>,
    },
    /// List an environment's past states, newest first
    History {
        #[command(flatten)]
        environment: EnvironmentArgs,
        #[command(flatten)]
        paging: PagingArgs,
    },
    /// Search the audit log of changes and rejected commands, newest first; -o csv exports it
    Audit(AuditArgs),
    /// Show environments, promotions, states and other resources
    #[command(subcommand)]
    Get(GetCommand),
    /// List an environment's candidate tags, and why each was or was not selected
    Tags {
        #[command(flatten)]
        environment: EnvironmentArgs,
        /// Maximum number of tags per subscription
        #[arg(long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// Show the changes a promotion would make (default: of the next state), without writing
    Diff {
        #[command(flatten)]
        environment: EnvironmentArgs,
        #[command(flatten)]
        release: ReleaseArgs,
        /// Show the changes in this promotion's commits instead
        #[arg(long, value_name = "NAME", conflicts_with = "ReleaseArgs")]
        promotion: Option<Name>,
    },
    /// Promote a state to one or more environments; any state but the newest also sets a hold
    Promote {
        #[command(flatten)]
        what: StateArgs,
        #[command(flatten)]
        wait: WaitArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Roll back to the previous healthy state, and set a hold
    Rollback {
        #[command(flatten)]
        environment: EnvironmentArgs,
        /// Roll back to the state with this image tag, chart version or commit
        #[arg(long, value_name = "[ARTIFACT=]V")]
        to: Option<String>,
        /// Roll back to the state with this ID or ID prefix
        #[arg(long, value_name = "ID", conflicts_with = "to")]
        state: Option<String>,
        /// Push where a pull request is configured. Requires an admin
        #[arg(long, requires = "reason")]
        direct: bool,
        /// Roll back only this instance
        #[arg(long, value_name = "NAME")]
        instance: Option<Name>,
        #[command(flatten)]
        force: ForceArgs,
        #[command(flatten)]
        preflight: OverridePreflightArgs,
        #[command(flatten)]
        wait: WaitArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Replace artifacts of the current state, bypassing upstream environments, and set a hold
    #[command(mut_arg("reason", |reason| reason.required(true)))]
    Hotfix {
        #[command(flatten)]
        environment: EnvironmentArgs,
        /// Artifact and its new version, such as api=1.4.1; can be repeated
        #[arg(long, value_name = "ARTIFACT=V", required = true, value_parser = parse_assignment)]
        set: Vec<(String, String)>,
        #[command(flatten)]
        gates: OverrideArgs,
        #[command(flatten)]
        preflight: OverridePreflightArgs,
        #[command(flatten)]
        wait: WaitArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Retry the last promotion, if it failed or was cancelled
    Retry {
        #[command(flatten)]
        environment: EnvironmentArgs,
        #[command(flatten)]
        force: ForceArgs,
        #[command(flatten)]
        gates: OverrideArgs,
        #[command(flatten)]
        preflight: OverridePreflightArgs,
        #[command(flatten)]
        wait: WaitArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Cancel an environment's unfinished promotions
    Cancel {
        #[command(flatten)]
        environment: EnvironmentArgs,
        /// Cancel only this promotion
        #[arg(long, value_name = "NAME")]
        promotion: Option<Name>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Approve a state for an environment whose policy requires approvals
    #[command(mut_group("ReleaseArgs", |group| group.required(true)))]
    Approve {
        #[command(flatten)]
        environment: EnvironmentArgs,
        #[command(flatten)]
        release: ReleaseArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Report the result of one of an environment's verification.checks
    #[command(mut_group("ReleaseArgs", |group| group.required(true)))]
    Report {
        #[command(flatten)]
        environment: EnvironmentArgs,
        #[command(flatten)]
        release: ReleaseArgs,
        /// Name of the check
        #[arg(long, value_name = "NAME")]
        check: Name,
        #[command(flatten)]
        verdict: CheckResultArgs,
        /// Full ID of the commit on the write branch that was applied or tested
        #[arg(long, value_name = "ID")]
        commit: Option<CommitId>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Block a version from promotion to all environments
    #[command(mut_args(hide_preconditions))]
    Block {
        /// Any environment that has the version available or in its history
        #[arg(value_name = "[NS/]ENV")]
        environment: NameArg,
        /// Image tag or digest, chart version or commit
        #[arg(long, value_name = "[ARTIFACT=]V")]
        version: String,
        /// Artifact name, such as api, if several artifacts have that version
        #[arg(long)]
        artifact: Option<String>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Remove the block on a version
    #[command(mut_args(hide_preconditions))]
    Unblock {
        /// Artifact name, such as api or ghcr.io/acme/api
        artifact: Option<String>,
        /// Image tag or digest, chart version or commit
        #[arg(long, value_name = "[ARTIFACT=]V")]
        version: String,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Suspend automatic promotion to an environment until `towpath resume`
    Hold {
        #[command(flatten)]
        environment: EnvironmentArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Remove an environment's hold and resume automatic promotion
    Resume {
        #[command(flatten)]
        environment: EnvironmentArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Read an environment's sources now
    #[command(mut_arg("wait", |wait| wait.help("Return once the result is stored")))]
    #[command(mut_args(hide_preconditions))]
    Refresh {
        #[command(flatten)]
        environment: EnvironmentArgs,
        /// Allow each subscription to select a lower version than it last selected
        #[arg(long)]
        reset: bool,
        #[command(flatten)]
        wait: WaitArgs,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Delete a resource
    #[command(mut_args(hide_preconditions))]
    Delete {
        /// Resource kind: environment, promotion, policy, connection, receiver, group, freeze or
        /// notifier
        kind: Kind,
        /// Resource name
        #[arg(value_name = "[NS/]NAME")]
        name: NameArg,
        #[command(flatten)]
        change: ChangeArgs,
    },
}

#[derive(Subcommand)]
pub enum GetCommand {
    /// List environments with their subscriptions and versions, or show one in detail
    #[command(visible_aliases = ["environment", "env"], alias = "envs")]
    Environments(ResourceArgs),
    /// List promotions, or show one in detail
    #[command(visible_alias = "promotion")]
    Promotions {
        #[command(flatten)]
        resources: ResourceArgs,
        /// List only this environment's promotions, newest first
        #[arg(short, long, alias = "env", value_name = "[NS/]ENV", conflicts_with = "name")]
        environment: Option<NameArg>,
    },
    /// List available states: all of one environment, or the newest 10 of each environment
    #[command(alias = "state")]
    States {
        /// Environment name
        #[arg(value_name = "[NS/]ENV")]
        environment: Option<NameArg>,
        #[command(flatten)]
        paging: PagingArgs,
    },
    /// List the newest 50 webhook deliveries, and what each matched
    Deliveries(PagingArgs),
    /// List blocked versions
    #[command(alias = "block")]
    Blocks,
    /// List freezes: time windows that block promotions
    #[command(visible_alias = "freeze")]
    Freezes(ResourceArgs),
    /// List Notifiers: destinations for event notifications
    #[command(visible_alias = "notifier")]
    Notifiers(ResourceArgs),
    /// List promotion policies: authorized promoters, gates and automatic promotion
    #[command(visible_alias = "policy", aliases = ["promotionpolicy", "promotionpolicies"])]
    Policies(ResourceArgs),
    /// List Connections: access settings for Git hosts, registries and Argo CD
    #[command(visible_alias = "connection")]
    Connections(ResourceArgs),
    /// List Receivers: webhook endpoints
    #[command(visible_alias = "receiver")]
    Receivers(ResourceArgs),
    /// List groups: named sets of users and roles
    #[command(visible_alias = "group")]
    Groups(ResourceArgs),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}
