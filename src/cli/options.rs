//! Argument groups shared by commands. The doc comments are the `--help` text.

use std::{num::NonZeroUsize, path::PathBuf, str::FromStr};

use clap::{Arg, ArgGroup, Args};
use jiff::{SpanRelativeTo, Timestamp, civil::DateTime, tz::Offset};

use super::{failure::Failure, wait::Deadline};
use crate::model::{EnvName, InvalidValue, Kind, Name, Selector, Span};

#[derive(Args)]
pub struct ResourceArgs {
    /// Show only this resource
    #[arg(value_name = "[NS/]NAME", conflicts_with_all = ["selector", "limit", "all"])]
    pub name: Option<NameArg>,
    /// Filter by label selector, such as team=shop,tier!=canary
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<Selector>,
    #[command(flatten)]
    pub paging: PagingArgs,
}

#[derive(Args)]
pub struct PagingArgs {
    /// Maximum number of results
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,
    /// Show all results
    #[arg(long, conflicts_with = "limit")]
    pub all: bool,
}

#[derive(Args)]
pub struct FileArgs {
    /// Files, directories (their .yaml, .yml and .json files), or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true, num_args = 1..)]
    pub paths: Vec<PathBuf>,
    /// Read subdirectories recursively
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

#[derive(Args)]
pub struct ChangeArgs {
    /// Validate the command and print its effect, without applying it
    #[arg(long)]
    pub dry_run: bool,
    /// Reason to record in the audit log and in any commit message
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Fail unless the command's plan has this hash, which --dry-run prints
    #[arg(long, value_name = "HASH")]
    pub if_plan: Option<String>,
    /// Fail unless the environment's current state has this version or ID
    #[arg(long, value_name = "[ARTIFACT=]V")]
    pub if_current: Option<String>,
}

/// Hides `--if-plan` and `--if-current` in the help of a command that rejects them.
pub fn hide_preconditions(argument: Arg) -> Arg {
    match argument.get_id().as_str() {
        "if_plan" | "if_current" => argument.hide(true),
        _ => argument,
    }
}

#[derive(Args)]
#[group(multiple = false)]
pub struct ReleaseArgs {
    /// Select the state with this ID or ID prefix
    #[arg(long, value_name = "ID")]
    pub state: Option<String>,
    /// Select the state with this image tag, chart version or commit
    #[arg(long, value_name = "[ARTIFACT=]V")]
    pub version: Option<String>,
}

#[derive(Args)]
pub struct WaitArgs {
    /// Wait until the promotion has ended and the environment is healthy
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Timeout for --wait, such as 90s or 1h
    #[arg(long, value_name = "DURATION", default_value = "10m", requires = "wait")]
    timeout: Span,
}

impl WaitArgs {
    pub fn start_deadline(&self) -> Option<Deadline> {
        self.wait.then(|| Deadline::from_timeout(self.timeout))
    }
}

#[derive(Args)]
pub struct ForceArgs {
    /// Proceed even if an image is missing from its registry or its tag has moved
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct OverrideArgs {
    /// Bypass freezes, the soak and approvals; admins only, requires --reason
    #[arg(long = "override", requires = "reason")]
    pub overriding: bool,
}

#[derive(Args)]
pub struct OverridePreflightArgs {
    /// Proceed despite preflight problems; admins only, requires --reason
    #[arg(long = "override-preflight", requires = "reason")]
    pub overriding_preflight: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").args(["state", "version", "from"]).required(true)))]
pub struct StateArgs {
    /// Environment name
    #[arg(value_name = "[NS/]ENV", required_unless_present = "selector")]
    pub environment: Option<NameArg>,
    #[command(flatten)]
    pub release: ReleaseArgs,
    /// Instead of ENV, promote to every environment that matches this selector, such as tier=prod
    #[arg(short = 'l', long, value_name = "LABELS", requires = "from")]
    #[arg(conflicts_with_all = ["environment", "state", "version", "force", "overriding_preflight"])]
    pub selector: Option<Selector>,
    /// With -l, promote the current state of each environment's upstream with this name
    #[arg(long, value_name = "ENV", requires = "selector", conflicts_with = "environment")]
    pub from: Option<Name>,
    #[command(flatten)]
    pub force: ForceArgs,
    #[command(flatten)]
    pub gates: OverrideArgs,
    #[command(flatten)]
    pub preflight: OverridePreflightArgs,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct CheckResultArgs {
    /// Report that the check passed
    #[arg(long)]
    pub pass: bool,
    /// Report that the check failed, which makes the state Unhealthy
    #[arg(long)]
    fail: bool,
}

#[derive(Args)]
pub struct AuditArgs {
    /// Start time, inclusive: a duration ago (24h, 7d), 2027-03-01, or 2027-03-01T09:00+01:00
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub since: Option<Timestamp>,
    /// End time, exclusive
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub until: Option<Timestamp>,
    /// Filter by environment, which may have been deleted
    #[arg(short, long, alias = "env", value_name = "[NS/]ENV")]
    pub environment: Option<NameArg>,
    /// Filter by a substring of the actor's name or ARN
    #[arg(long, value_name = "TEXT")]
    pub actor: Option<String>,
    /// Filter by a prefix of an image digest or commit ID
    #[arg(long, value_name = "HEX")]
    pub digest: Option<String>,
    #[command(flatten)]
    pub paging: PagingArgs,
}

fn parse_time(text: &str) -> Result<Timestamp, InvalidValue> {
    parse_time_relative_to(text, Timestamp::now())
}

/// A time without an offset is parsed as UTC, which matches the audit log's output.
pub fn parse_time_relative_to(text: &str, now: Timestamp) -> Result<Timestamp, InvalidValue> {
    let parse_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let parse_relative = || {
        let span = text.parse::<jiff::Span>().ok()?;
        now.checked_sub(span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.abs()).ok()
    };
    text.parse().ok().or_else(parse_utc).or_else(parse_relative).ok_or_else(|| {
        InvalidValue::new(
            text,
            "a time",
            "use a format such as 24h, 7d, 2027-03-01 or 2027-03-01T09:00+01:00",
        )
    })
}

/// Parses `ARTIFACT=VERSION`.
pub fn parse_assignment(text: &str) -> Result<(String, String), InvalidValue> {
    let parts =
        text.split_once('=').filter(|(name, version)| !name.is_empty() && !version.is_empty());
    parts.map(|(name, version)| (name.to_owned(), version.to_owned())).ok_or_else(|| {
        InvalidValue::new(text, "an ARTIFACT=VERSION pair", "use a format such as api=1.4.1")
    })
}

#[derive(Args)]
pub struct EnvironmentArgs {
    /// Environment name
    #[arg(id = "environment", value_name = "[NS/]ENV")]
    pub named: NameArg,
}

/// `NAME` or `NS/NAME`.
#[derive(Clone)]
pub struct NameArg {
    namespace: Option<Name>,
    pub name: Name,
}

impl FromStr for NameArg {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let EnvName { namespace, name } = text.parse()?;
        Ok(Self { namespace: text.contains('/').then_some(namespace), name })
    }
}

impl NameArg {
    /// Returns the `NS/` prefix, or else `namespace_flag`. `None` denotes a shared resource.
    pub fn resolve_namespace(
        &self,
        kind: Kind,
        namespace_flag: Option<&Name>,
    ) -> Result<Option<Name>, Failure> {
        match (self.namespace.as_ref(), namespace_flag) {
            (Some(prefix), Some(namespace_flag)) if prefix != namespace_flag => {
                Err(Failure::usage(format!(
                    "{prefix}/{} is not in namespace {namespace_flag}; omit -n",
                    self.name
                )))
            }
            (None, None) if !kind.can_be_shared() => Ok(Some(Name::default_namespace())),
            (prefix, namespace_flag) => Ok(prefix.or(namespace_flag).cloned()),
        }
    }

    pub fn resolve_environment(&self, namespace_flag: Option<&Name>) -> Result<EnvName, Failure> {
        let namespace = self.resolve_namespace(Kind::Environment, namespace_flag)?;
        Ok(EnvName {
            namespace: namespace.unwrap_or_else(Name::default_namespace),
            name: self.name.clone(),
        })
    }
}
