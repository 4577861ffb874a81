//! The `towpath` CLI: parses arguments, sends commands and prints responses.

mod args;
mod auto_rollback;
mod change;
mod console;
mod csv;
mod describe;
mod failure;
mod findings;
mod input;
mod offline;
mod options;
mod promote;
mod read;
mod schema;
mod session;
mod status;
mod tables;
mod target;
#[cfg(test)]
mod tests;
mod wait;

use std::{env, io, io::IsTerminal, num::NonZeroUsize, process::ExitCode, time::Duration};

use clap::Parser;
use tracing_subscriber::EnvFilter;

use self::{
    args::{Action, Cli, LogFormat, RemoteCommand},
    console::{Console, OutputFormat},
    failure::Failure,
    options::{EnvironmentArgs, ReleaseArgs, StateArgs},
    session::Session,
    target::ServerTarget,
};
use crate::{model::Command, server};

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);

#[tokio::main]
pub async fn main() -> ExitCode {
    let cli = Cli::parse();
    let mut stdout = io::stdout();
    let mut stderr = io::stderr();
    let use_color = supports_color(&stdout);
    let can_redraw_stdout = can_redraw(&stdout);
    let can_redraw_stderr = can_redraw(&stderr);
    let mut console = Console {
        use_color,
        can_redraw_stdout,
        can_redraw_stderr,
        ..Console::new(&mut stdout, &mut stderr, cli.common.output)
    };
    let outcome = run(cli, &mut console).await;
    ExitCode::from(console.report_outcome(outcome))
}

fn supports_color(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

fn can_redraw(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

async fn run(Cli { action, common }: Cli, console: &mut Console<'_>) -> Result<(), Failure> {
    if common.output == OutputFormat::Csv
        && !matches!(&action, Action::Remote(command) if matches!(**command, RemoteCommand::Audit(_)))
    {
        return Err(Failure::usage("only `towpath audit` supports -o csv; use -o json"));
    }
    match action {
        Action::Init { file } => {
            offline::write_starter_pipeline(&file, common.namespace.as_ref(), console)
        }
        Action::Validate(files) => {
            offline::validate_manifests(&files, common.namespace.as_ref(), console)
        }
        Action::Schema { kind } => console.print(&format!("{:#}\n", schema::generate_schema(kind))),
        Action::Completions { shell } => offline::print_completions(shell, console),
        Action::Remote(command) => {
            let client =
                ServerTarget::resolve(&common, |name| env::var_os(name))?.connect().await?;
            Session::new(client, console, common.namespace, INITIAL_BACKOFF).run(*command).await
        }
        Action::Ui { port } => {
            let target = ServerTarget::resolve(&common, |name| env::var_os(name))?;
            let client = target.connect().await?;
            let print_link = |link: &str| writeln!(console.stdout, "{link}");
            Ok(crate::dashboard::run(client, target.get_display_name(), port, print_link).await?)
        }
        Action::Serve { options, log_format } => {
            let get_variable_except_stack =
                |name: &str| env::var_os(name).filter(|_| name != target::STACK_VARIABLE);
            let ServerTarget::Data(directory) =
                ServerTarget::resolve(&common, get_variable_except_stack)?
            else {
                return Err(Failure::usage("`towpath serve` runs locally; omit --stack"));
            };
            start_logging(log_format);
            Ok(server::run(directory, options).await?)
        }
    }
}

fn start_logging(format: LogFormat) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,towpath=info".into());
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // Reporting a failed write to standard error, as on a full disk, would panic.
    let subscriber = subscriber.log_internal_errors(false);
    match format {
        LogFormat::Text => {
            subscriber.with_ansi(supports_color(&io::stderr())).with_target(false).init()
        }
        LogFormat::Json => subscriber.json().init(),
    }
}

impl Session<'_, '_> {
    async fn run(&mut self, command: RemoteCommand) -> Result<(), Failure> {
        let namespace_flag = self.namespace.clone();
        let resolve_name =
            |argument: EnvironmentArgs| argument.named.resolve_environment(namespace_flag.as_ref());
        match command {
            RemoteCommand::Get(what) => self.run_get(what).await,
            RemoteCommand::Status { selector, watch } => self.show_status(selector, watch).await,
            RemoteCommand::History { environment, paging } => {
                self.show_history(resolve_name(environment)?, &paging).await
            }
            RemoteCommand::Audit(search) => self.show_audit_log(search).await,
            RemoteCommand::Doctor { environment } => self.run_doctor(environment).await,
            RemoteCommand::Explain { environment, version } => {
                let environment = resolve_name(environment)?;
                let result =
                    self.client.send_command(Command::Explain { environment, version }).await?;
                self.console.print_styled_result(
                    &result,
                    findings::format_explanation,
                    findings::get_line_style,
                )
            }
            RemoteCommand::Tags { environment, limit } => {
                let environment = resolve_name(environment)?;
                let limit = limit.map(NonZeroUsize::get);
                let result = self.client.send_command(Command::Tags { environment, limit }).await?;
                self.console.print_result(&result, describe::format_tags)
            }
            RemoteCommand::Diff {
                environment,
                release: ReleaseArgs { state, version },
                promotion,
            } => {
                let environment = resolve_name(environment)?;
                let result = self
                    .client
                    .send_command(Command::Diff { environment, state, version, promotion })
                    .await?;
                self.console.print_styled_result(
                    &result,
                    describe::format_diff,
                    describe::get_diff_line_style,
                )
            }

            RemoteCommand::Promote { what, wait, change } => {
                let StateArgs { environment, release, selector, from, force, gates, preflight } =
                    what;
                if let Some((selector, from)) = selector.zip(from) {
                    return self
                        .run_bulk_promotion(selector, from, gates.overriding, &wait, &change)
                        .await;
                }
                let environment =
                    environment.expect("clap requires ENV unless --selector is given");
                let command = Command::Promote {
                    environment: environment.resolve_environment(namespace_flag.as_ref())?,
                    state: release.state,
                    version: release.version,
                    force: force.force,
                    overriding: gates.overriding,
                    overriding_preflight: preflight.overriding_preflight,
                };
                self.run_promotion(command, &wait, &change).await
            }
            RemoteCommand::Rollback {
                environment,
                to,
                state,
                direct,
                instance,
                force,
                preflight,
                wait,
                change,
            } => {
                let command = Command::Rollback {
                    environment: resolve_name(environment)?,
                    state,
                    version: to,
                    direct,
                    instance,
                    force: force.force,
                    overriding_preflight: preflight.overriding_preflight,
                };
                self.run_promotion(command, &wait, &change).await
            }
            RemoteCommand::Hotfix { environment, set, gates, preflight, wait, change } => {
                let command = Command::Hotfix {
                    environment: resolve_name(environment)?,
                    set: promote::collect_hotfix_versions(set)?,
                    overriding: gates.overriding,
                    overriding_preflight: preflight.overriding_preflight,
                };
                self.run_promotion(command, &wait, &change).await
            }
            RemoteCommand::Retry { environment, force, gates, preflight, wait, change } => {
                let command = Command::Retry {
                    environment: resolve_name(environment)?,
                    force: force.force,
                    overriding: gates.overriding,
                    overriding_preflight: preflight.overriding_preflight,
                };
                self.run_promotion(command, &wait, &change).await
            }

            RemoteCommand::Apply { files, change } => {
                self.apply_manifests(offline::read_files(&files, namespace_flag.as_ref())?, &change)
                    .await
            }
            RemoteCommand::Delete { kind, name, change } => {
                self.delete_resource(kind, name, &change).await
            }
            RemoteCommand::Hold { environment, change } => {
                self.hold_environment(resolve_name(environment)?, &change).await
            }
            RemoteCommand::Resume { environment, change } => {
                self.resume_environment(resolve_name(environment)?, &change).await
            }
            RemoteCommand::Cancel { environment, promotion, change } => {
                self.cancel_promotions(resolve_name(environment)?, promotion, &change).await
            }
            RemoteCommand::Approve { environment, release, change } => {
                self.approve_state(resolve_name(environment)?, release, &change).await
            }
            RemoteCommand::Report { environment, release, check, verdict, commit, change } => {
                self.report_check(
                    resolve_name(environment)?,
                    release,
                    check,
                    verdict.pass,
                    commit,
                    &change,
                )
                .await
            }
            RemoteCommand::Block { environment, version, artifact, change } => {
                let environment = environment.resolve_environment(namespace_flag.as_ref())?;
                let command = Command::Block { environment, version, artifact };
                self.update_block(command, "is blocked in every environment", &change).await
            }
            RemoteCommand::Unblock { artifact, version, change } => {
                self.reject_namespace_flag("a block")?;
                let command = Command::Unblock { artifact, version };
                self.update_block(command, "is no longer blocked", &change).await
            }
            RemoteCommand::Refresh { environment, reset, wait, change } => {
                self.refresh_environment(resolve_name(environment)?, reset, &wait, &change).await
            }
        }
    }
}
