//! Read-only commands.

use std::num::NonZeroUsize;

use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    args::GetCommand,
    console::OutputFormat,
    csv, describe,
    failure::Failure,
    findings,
    options::{AuditArgs, NameArg, PagingArgs, ResourceArgs},
    session::Session,
    tables,
};
use crate::model::{BlocksResponse, Command, EnvName, Finding, FindingStatus, Kind, Name, Page};

/// Number of audit entries or deliveries shown without `--limit` or `--all`.
const DEFAULT_LOG_LIMIT: usize = 50;

type TableFormatter<T> = fn(&[T], Timestamp) -> Vec<String>;

impl Session<'_, '_> {
    pub async fn run_get(&mut self, command: GetCommand) -> Result<(), Failure> {
        let namespace_flag = self.namespace.clone();
        match command {
            GetCommand::Environments(resource_args) => {
                let format_detail = Some(describe::format_environment as _);
                self.show_resources(
                    Kind::Environment,
                    resource_args,
                    None,
                    tables::format_environments,
                    format_detail,
                )
                .await
            }
            GetCommand::Promotions { resources, environment } => {
                let environment = self.resolve_environment(environment)?;
                self.namespace = environment
                    .as_ref()
                    .map(|env_name| env_name.namespace.clone())
                    .or(namespace_flag);
                let name = environment.map(|env_name| env_name.name);
                let format_detail = Some(describe::format_promotion as _);
                self.show_resources(
                    Kind::Promotion,
                    resources,
                    name,
                    tables::format_promotions,
                    format_detail,
                )
                .await
            }
            GetCommand::Policies(resource_args) => {
                self.show_resources(
                    Kind::PromotionPolicy,
                    resource_args,
                    None,
                    tables::format_policies,
                    None,
                )
                .await
            }
            GetCommand::Connections(resource_args) => {
                self.show_resources(
                    Kind::Connection,
                    resource_args,
                    None,
                    tables::format_connections,
                    None,
                )
                .await
            }
            GetCommand::Receivers(resource_args) => {
                self.show_resources(
                    Kind::Receiver,
                    resource_args,
                    None,
                    tables::format_receivers,
                    None,
                )
                .await
            }
            GetCommand::Groups(resource_args) => {
                self.show_resources(Kind::Group, resource_args, None, tables::format_groups, None)
                    .await
            }
            GetCommand::States { environment, paging } => {
                let environment = self.resolve_environment(environment)?;
                let namespace = namespace_flag.filter(|_| environment.is_none());
                self.fetch_and_show_list(&paging, None, tables::format_states, |limit, next| {
                    Command::States {
                        namespace: namespace.clone(),
                        environment: environment.clone(),
                        limit,
                        next,
                    }
                })
                .await
            }
            GetCommand::Freezes(resource_args) => {
                self.show_resources(Kind::Freeze, resource_args, None, tables::format_freezes, None)
                    .await
            }
            GetCommand::Notifiers(resource_args) => {
                self.show_resources(
                    Kind::Notifier,
                    resource_args,
                    None,
                    tables::format_notifiers,
                    None,
                )
                .await
            }
            GetCommand::Blocks => {
                self.reject_namespace_flag("`get blocks`")?;
                let BlocksResponse { blocks } =
                    self.client.send_command(Command::Blocks {}).await?;
                let items = blocks.iter().map(|block| json!(block)).collect();
                self.show_list(&Page { items, next: None }, tables::format_blocks)
            }
            GetCommand::Deliveries(paging) => {
                self.reject_namespace_flag("`get deliveries`")?;
                let build_command = |limit, next| Command::Deliveries { limit, next };
                self.fetch_and_show_list(
                    &paging,
                    Some(DEFAULT_LOG_LIMIT),
                    tables::format_deliveries,
                    build_command,
                )
                .await
            }
        }
    }

    pub async fn show_history(
        &mut self,
        name: EnvName,
        paging: &PagingArgs,
    ) -> Result<(), Failure> {
        let build_command =
            |limit, next| Command::History { environment: name.clone(), limit, next };
        self.fetch_and_show_list(paging, None, tables::format_history, build_command).await
    }

    pub async fn show_audit_log(&mut self, search: AuditArgs) -> Result<(), Failure> {
        let AuditArgs { since, until, environment, actor, digest, paging } = search;
        let environment = self.resolve_environment(environment)?;
        if environment.is_none() {
            self.reject_namespace_flag("`audit` without -e")?;
        }
        if since.zip(until).is_some_and(|(since, until)| until <= since) {
            return Err(Failure::usage("--since must be earlier than --until"));
        }
        let is_export = self.console.format == OutputFormat::Csv;
        let default_limit = (since.is_none() && !is_export).then_some(DEFAULT_LOG_LIMIT);
        let format_table: TableFormatter<_> =
            if is_export { csv::format_audit_log } else { tables::format_audit_log };
        self.fetch_and_show_list(&paging, default_limit, format_table, |limit, next| {
            let environment = environment.clone();
            let actor = actor.clone();
            let digest = digest.clone();
            Command::Audit { since, until, environment, actor, digest, limit, next }
        })
        .await
    }

    pub async fn run_doctor(&mut self, environment: Option<NameArg>) -> Result<(), Failure> {
        let namespace = self.namespace.clone();
        let environment = self.resolve_environment(environment)?;
        let build_command = |limit, next| {
            let namespace = namespace.clone();
            let environment = environment.clone();
            Command::Doctor { namespace, environment, limit, next }
        };
        let result = json!(self.client.collect_pages::<Value>(None, build_command).await?);
        self.console.print_styled_result(
            &result,
            findings::format_doctor_report,
            findings::get_line_style,
        )?;
        let items = Page::<Finding>::deserialize(&result)?.items;
        match items.iter().filter(|finding| finding.standing == FindingStatus::Stopped).count() {
            0 if items.is_empty() => Err(Failure::failed("no resources to check")),
            0 => Ok(()),
            failure_count => {
                Err(Failure::failed(format!("{failure_count} of {} checks failed", items.len())))
            }
        }
    }

    fn resolve_environment(
        &self,
        environment: Option<NameArg>,
    ) -> Result<Option<EnvName>, Failure> {
        environment.map(|name| name.resolve_environment(self.namespace.as_ref())).transpose()
    }

    /// A named resource is formatted by `format_detail` if given, and otherwise as a one-row table.
    async fn show_resources<T: DeserializeOwned>(
        &mut self,
        kind: Kind,
        ResourceArgs { name, selector, paging }: ResourceArgs,
        environment: Option<Name>,
        format_table: TableFormatter<T>,
        format_detail: Option<fn(&T, Timestamp) -> Vec<String>>,
    ) -> Result<(), Failure> {
        let Some(resource_name) = name else {
            let namespace = self.namespace.clone();
            let build_command = |limit, next| Command::List {
                kind,
                namespace: namespace.clone(),
                environment: environment.clone(),
                selector: selector.clone(),
                coverage: kind == Kind::Freeze,
                limit,
                next,
            };
            return self.fetch_and_show_list(&paging, None, format_table, build_command).await;
        };
        let namespace = resource_name.resolve_namespace(kind, self.namespace.as_ref())?;
        let result = self
            .client
            .send_command(Command::Get { kind, namespace, name: resource_name.name })
            .await?;
        self.console.print_result(&result, |resource: T| match format_detail {
            Some(format_detail) => format_detail(&resource, Timestamp::now()),
            None => format_table(&[resource], Timestamp::now()),
        })
    }

    async fn fetch_and_show_list<T: DeserializeOwned>(
        &mut self,
        paging: &PagingArgs,
        default_limit: Option<usize>,
        format_table: TableFormatter<T>,
        build_command: impl Fn(Option<usize>, Option<String>) -> Command,
    ) -> Result<(), Failure> {
        let limit = paging.limit.map(NonZeroUsize::get).or(default_limit.filter(|_| !paging.all));
        let results = self.client.collect_pages::<Value>(limit, build_command).await?;
        self.show_list(&results, format_table)
    }

    pub fn show_list<T: DeserializeOwned>(
        &mut self,
        results: &Page<Value>,
        format_table: TableFormatter<T>,
    ) -> Result<(), Failure> {
        self.console.print_result(&json!(results), |page: Page<T>| {
            format_table(&page.items, Timestamp::now())
        })?;
        if results.next.is_some() {
            self.console.print_diagnostic("note: there may be more; raise --limit, or use --all");
        } else if results.items.is_empty() {
            self.console.print_diagnostic("None found.");
        }
        Ok(())
    }
}
