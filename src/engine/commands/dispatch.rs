//! Routes each command to its handler.

use futures::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, ok},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    apply, approve, audit, block, cancel,
    context::CommandContext,
    delete, diff, diff_promotion, doctor,
    error::{CommandError, reject_command},
    explain, get, history, hold, hotfix, list,
    list::ListFilter,
    lookup,
    paging::Paging,
    promote, promote_many,
    promote_many::PromoteManyArgs,
    promotion_request::PromotionOptions,
    refresh, report, resume, retry, rollback,
    state_selector::StateSelector,
    states, tags, unblock,
};
use crate::{
    model::{AuditFilter, BlocksResponse, Command, ErrorCode},
    store::keys,
};

type CommandFuture<'a> = BoxFuture<'a, Result<Value, CommandError>>;

/// Boxes `handler`, so that the dispatch future is not as large as the largest handler's.
fn box_handler<'a, T: Serialize>(
    handler: impl Future<Output = Result<T, CommandError>> + Send + 'a,
) -> CommandFuture<'a> {
    handler.map_ok(|result| json!(result)).boxed()
}

pub fn dispatch_command<'a>(
    context: &'a CommandContext<'_>,
) -> Result<CommandFuture<'a>, CommandError> {
    let build_options = |force: &bool, overriding: &bool, preflight: &bool| PromotionOptions {
        force: *force,
        override_gates: *overriding,
        override_preflight: *preflight,
        ..PromotionOptions::default()
    };
    Ok(match &context.request.command {
        Command::Apply { files } => box_handler(apply::run(context, files)),
        Command::Delete { kind, namespace, name } => {
            box_handler(delete::run(context, lookup::build_resource_id(*kind, namespace, name)))
        }

        Command::Get { kind, namespace, name } => box_handler(async {
            get::run(context, &lookup::build_resource_id(*kind, namespace, name)).await
        }),
        Command::List { kind, namespace, environment, selector, coverage, limit, next } => {
            let filter = ListFilter { namespace, environment, selector };
            box_handler(list::run(context, *kind, filter, *coverage, Paging::new(limit, next)))
        }
        Command::States { namespace, environment, limit, next } => {
            box_handler(states::run(context, namespace, environment, Paging::new(limit, next)))
        }
        Command::History { environment, limit, next } => {
            box_handler(history::run(context, environment, Paging::new(limit, next)))
        }
        Command::Deliveries { limit, next } => box_handler(async {
            Paging::new(limit, next).read_page(context, &keys::delivery_range()).await
        }),
        Command::Audit { since, until, environment, actor, digest, limit, next } => {
            let environment = environment.clone();
            let actor = actor.clone();
            let digest = digest.clone();
            let filter = AuditFilter { since: *since, until: *until, environment, actor, digest };
            box_handler(audit::run(context, filter, Paging::new(limit, next)))
        }
        Command::Blocks {} => {
            box_handler(ok(BlocksResponse { blocks: context.settings.rules.blocks.clone() }))
        }
        Command::Explain { environment, version } => {
            box_handler(explain::run(context, environment, version.as_deref()))
        }
        Command::Doctor { namespace, environment, limit, next } => {
            box_handler(doctor::run(context, namespace, environment, Paging::new(limit, next)))
        }
        Command::Tags { environment, limit } => {
            box_handler(tags::run(context, environment, *limit))
        }
        Command::Diff { environment, state, version, promotion } => {
            match (promotion, StateSelector::new(state, version)?) {
                (None, selector) => box_handler(diff::run(context, environment, selector)),
                (Some(promotion), None) => {
                    box_handler(diff_promotion::run(context, environment, promotion))
                }
                (Some(_), Some(_)) => {
                    let message = "specify only one of `promotion`, `state` and `version`";
                    return Err(reject_command(ErrorCode::InvalidRequest, message));
                }
            }
        }

        Command::Promote {
            environment,
            state,
            version,
            force,
            overriding,
            overriding_preflight,
        } => {
            let selector = StateSelector::new(state, version)?;
            box_handler(promote::run(
                context,
                environment,
                selector,
                build_options(force, overriding, overriding_preflight),
            ))
        }
        Command::PromoteMany { selector, from, namespace, overriding, limit, next } => {
            let arguments = PromoteManyArgs { namespace, selector, from, overriding: *overriding };
            box_handler(promote_many::run(context, arguments, Paging::new(limit, next)))
        }
        Command::Rollback {
            environment,
            state,
            version,
            force,
            overriding_preflight,
            direct,
            instance,
        } => {
            let selector = StateSelector::new(state, version)?;
            box_handler(rollback::run(
                context,
                environment,
                selector,
                PromotionOptions {
                    direct: *direct,
                    instance: instance.clone(),
                    ..build_options(force, &false, overriding_preflight)
                },
            ))
        }
        Command::Retry { environment, force, overriding, overriding_preflight } => {
            box_handler(retry::run(
                context,
                environment,
                build_options(force, overriding, overriding_preflight),
            ))
        }
        Command::Hotfix { environment, set, overriding, overriding_preflight } => {
            box_handler(hotfix::run(
                context,
                environment,
                set,
                build_options(&false, overriding, overriding_preflight),
            ))
        }

        Command::Refresh { environment, reset } => {
            box_handler(refresh::run(context, environment, *reset))
        }
        Command::Hold { environment } => box_handler(hold::run(context, environment)),
        Command::Resume { environment } => box_handler(resume::run(context, environment)),
        Command::Cancel { environment, promotion } => {
            box_handler(cancel::run(context, environment, promotion.as_ref()))
        }
        Command::Approve { environment, state, version } => {
            box_handler(approve::run(context, environment, StateSelector::new(state, version)?))
        }
        Command::Report { environment, state, version, check, passed, commit } => {
            let selector = StateSelector::new(state, version)?;
            let result = report::CheckResult { check, passed: *passed, commit: commit.as_ref() };
            box_handler(report::run(context, environment, selector, result))
        }
        Command::Block { environment, version, artifact } => {
            box_handler(block::run(context, environment, version, artifact.as_deref()))
        }
        Command::Unblock { artifact, version } => {
            box_handler(unblock::run(context, artifact.as_deref(), version))
        }
    })
}
