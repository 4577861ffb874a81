//! `apply`: validates the whole input, then stores it. Safe to rerun after an interruption.

mod environments;
mod lock;

use std::collections::HashMap;

use futures::future::try_join_all;

pub(super) use self::{
    environments::{delete_unwatched_sources, update_subscriptions},
    lock::run_with_lock,
};
use super::{
    context::CommandContext, error::CommandError, promotion_request,
    promotion_request::PromotionOptions, state_selector, state_selector::StateSelector,
};
use crate::{
    domain::{audit_changes::list_field_changes, coverage},
    engine::{environment_record::RecordChange, settings},
    manifest,
    manifest::{Manifests, admission},
    model::{
        ApiError, AppliedResource, ApplyResponse, AuditEntry, Change, ErrorCode, Kind,
        ManifestFile, Problem, PromotionRequest, Resource, ResourceId, Task, compute_fingerprint,
    },
    store,
    store::{Tx, keys, records::Format},
};

const DECLARATIVE_KINDS: [Kind; 7] = [
    Kind::Connection,
    Kind::Receiver,
    Kind::Group,
    Kind::Freeze,
    Kind::Notifier,
    Kind::PromotionPolicy,
    Kind::Environment,
];

type ResourceIndex<'a> = HashMap<ResourceId, &'a Resource>;

pub async fn run(
    context: &CommandContext<'_>,
    files: &[ManifestFile],
) -> Result<ApplyResponse, CommandError> {
    let manifests = manifest::parse(files).map_err(ApiError::from)?;
    if manifests.resources().any(|resource| !matches!(resource, Resource::Promotion(_))) {
        context.require_admin()?;
    }
    run_with_lock(context, Box::pin(apply_manifests(context, &manifests))).await
}

async fn apply_manifests(
    context: &CommandContext<'_>,
    manifests: &Manifests,
) -> Result<ApplyResponse, CommandError> {
    let ranges = DECLARATIVE_KINDS.map(|kind| keys::resource_range(kind, None));
    let stored = try_join_all(ranges.iter().map(|range| context.engine.store.query_all(range)))
        .await?
        .concat();
    let mut notes = admission::check_manifests(manifests, &stored).map_err(ApiError::from)?;
    let input: Vec<_> = manifests.resources().collect();
    let retained: Vec<_> = stored.iter().filter(|r| !manifests.contains(&r.get_id())).collect();
    notes.extend(coverage::list_apply_notes(&input, &stored, &retained, context.engine.now()));
    let stored_by_id: ResourceIndex = stored.iter().map(|r| (r.get_id(), r)).collect();

    let mut problems = validate_secret_refs(context, manifests);
    let mut resources = Vec::new();
    let mut changed = Vec::new();
    let mut promotions = Vec::new();
    for resource in manifests.resources() {
        let change = match (resource, stored_by_id.get(&resource.get_id())) {
            (Resource::Promotion(request), _) => match check_promotion(context, request).await {
                Ok(change) => change,
                Err(CommandError::Rejected(error))
                    if matches!(
                        error.code,
                        ErrorCode::NotFound | ErrorCode::Ambiguous | ErrorCode::InvalidRequest
                    ) =>
                {
                    problems.push(manifests.build_problem(resource, "spec", error));
                    continue;
                }
                Err(error) => return Err(error),
            },
            (_, None) => Change::Created,
            // `==` compares canonical URLs, so it would miss a respelled URL.
            (_, Some(old)) if compute_fingerprint(old) == compute_fingerprint(resource) => {
                Change::Unchanged
            }
            (_, Some(_)) => Change::Configured,
        };
        match resource {
            _ if change == Change::Unchanged => {}
            Resource::Promotion(request) => promotions.push(request),
            _ => changed.push(resource),
        }
        let old = stored_by_id
            .get(&resource.get_id())
            .filter(|_| context.request.dry_run && change == Change::Configured);
        resources.push(AppliedResource {
            id: resource.get_id(),
            change,
            diff: old.map(|old| diff_resources(old, resource)),
        });
    }
    let plan = environments::ApplyPlan::load(context, manifests, &stored, &changed).await?;
    problems.extend(plan.list_problems(manifests));
    if !problems.is_empty() {
        return Err(ApiError::from(problems).into());
    }

    if context.request.dry_run {
        let mut rules = context.settings.rules.clone();
        rules
            .freezes
            .retain(|freeze| !manifests.contains(&freeze.metadata.to_resource_id(Kind::Freeze)));
        rules.freezes.extend(manifests.resources().filter_map(|resource| match resource {
            Resource::Freeze(freeze) => Some(freeze.clone()),
            _ => None,
        }));
        return Ok(ApplyResponse {
            resources,
            notes,
            promotions: plan.predict_promotions(context.engine, &rules).await?,
        });
    }
    store_shared_resources(context, &changed, &stored_by_id).await?;
    plan.store(context, &stored_by_id).await?;
    for request in promotions {
        while matches!(create_promotion(context, request).await?, CreateResult::Conflict) {}
    }
    context
        .commit_result(Tx::default(), ApplyResponse { resources, notes, promotions: Vec::new() })
        .await
}

fn diff_resources(old: &Resource, new: &Resource) -> String {
    let [old, new] =
        [old, new].map(|resource| serde_saphyr::to_string(resource).unwrap_or_default());
    similar::TextDiff::from_lines(&old, &new).unified_diff().context_radius(2).to_string()
}

/// Stores a resource together with its entry in the audit log.
fn put_audited(
    context: &CommandContext,
    tx: &mut Tx,
    resource: &Resource,
    stored_by_id: &ResourceIndex,
) {
    let id = resource.get_id();
    tx.put(resource);
    tx.put(&AuditEntry {
        subject: id.to_string(),
        environment: environments::get_environment_name(resource),
        changes: Some(list_field_changes(stored_by_id.get(&id).copied(), resource)),
        ..context.build_audit_entry(None)
    });
}

fn validate_secret_refs(context: &CommandContext, manifests: &Manifests) -> Vec<Problem> {
    let mut problems = Vec::new();
    for resource in manifests.resources() {
        let secrets = match resource {
            Resource::Connection(c) => {
                vec![
                    ("spec.authSecret", c.spec.auth_secret.as_ref()),
                    ("spec.certSecret", c.spec.cert_secret.as_ref()),
                ]
            }
            Resource::Notifier(n) => vec![
                ("spec.urlSecret", n.spec.url_secret.as_ref()),
                ("spec.signingSecret", n.spec.signing_secret.as_ref()),
            ],
            Resource::Receiver(receiver) => vec![("spec.secret", Some(&receiver.spec.secret))],
            _ => Vec::new(),
        };
        for (field, secret) in secrets {
            let violation = secret.and_then(|s| {
                context.engine.secrets.validate_secret_ref(s, resource.get_id().kind)
            });
            problems
                .extend(violation.map(|message| manifests.build_problem(resource, field, message)));
        }
    }
    problems
}

/// Stores all resources except environments and policies, which reference these and follow later.
async fn store_shared_resources(
    context: &CommandContext<'_>,
    changed: &[&Resource],
    stored_by_id: &ResourceIndex<'_>,
) -> Result<(), CommandError> {
    let engine = context.engine;
    let shared: Vec<_> =
        changed.iter().filter(|resource| resource.get_id().kind.can_be_shared()).collect();
    let mut format_tx = Tx::default();
    format_tx.put(&Format { version: store::FORMAT_VERSION });
    let mut transactions = vec![format_tx];
    transactions.extend(shared.chunks(40).map(|chunk| {
        let mut tx = Tx::default();
        chunk.iter().for_each(|resource| put_audited(context, &mut tx, resource, stored_by_id));
        settings::invalidate_cache(&mut tx);
        if chunk.iter().any(|resource| matches!(resource, Resource::Freeze(_))) {
            tx.enqueue_task(Task::EnqueueAllEnvironments);
        }
        tx
    }));
    engine.commit_each(None, &transactions).await?;
    engine.receiver_cache.clear();

    // A changed Connection may make a failing source readable.
    let prefixes: Vec<_> = changed
        .iter()
        .filter_map(|resource| match resource {
            Resource::Connection(connection) => Some(&connection.spec.url),
            _ => None,
        })
        .collect();
    if !prefixes.is_empty() {
        let sources =
            engine.store.query_all(&keys::source_range()).await?.into_iter().map(|source| source.0);
        let covered =
            sources.filter(|source| prefixes.iter().any(|url| url.contains(source.get_location())));
        engine.enqueue_tasks(covered.map(Task::DiscoverArtifacts).collect::<Vec<_>>()).await?;
    }
    Ok(())
}

async fn check_promotion(
    context: &CommandContext<'_>,
    request: &PromotionRequest,
) -> Result<Change, CommandError> {
    let name = request.metadata.get_qualified_name();
    let record = context.load_record(&name.resolve_name(None, &request.spec.environment)).await?;
    context.require_promoter(&record).await?;
    match super::lookup::find_promotion(context, &name).await? {
        Some(existing)
            if existing.environment == record.name
                && existing.state.id.as_str().starts_with(&request.spec.state) =>
        {
            Ok(Change::Unchanged)
        }
        Some(_) => Err(super::reject_command(
            ErrorCode::InvalidRequest,
            format!("Promotion {name} exists and cannot be changed; use another metadata.name"),
        )),
        None => {
            let selected = state_selector::find_state(
                context,
                &record,
                StateSelector::State(&request.spec.state),
            )
            .await?;
            promotion_request::enqueue_promotion(
                context,
                &record,
                selected,
                PromotionOptions::default(),
            )
            .await
            .map(|_| Change::Created)
        }
    }
}

enum CreateResult {
    Created,
    Conflict,
}

async fn create_promotion(
    context: &CommandContext<'_>,
    request: &PromotionRequest,
) -> Result<CreateResult, CommandError> {
    let name = request.metadata.get_qualified_name();
    if context.engine.store.get(&keys::promotion_name_key(&name)).await?.is_some() {
        return Ok(CreateResult::Created);
    }
    let stored = context.load_record(&name.resolve_name(None, &request.spec.environment)).await?;
    let selected =
        state_selector::find_state(context, &stored, StateSelector::State(&request.spec.state))
            .await?;
    let mut tx = Tx::default();
    let entry =
        context.build_audit_entry(None).with_environment(&stored.name, Some(&selected.state));
    tx.put(&AuditEntry {
        subject: request.metadata.to_resource_id(Kind::Promotion).to_string(),
        ..entry
    });
    let options = PromotionOptions {
        metadata: Some(request.metadata.clone()),
        ..PromotionOptions::default()
    };
    let (update, _) =
        promotion_request::enqueue_promotion(context, &stored, selected, options).await?;
    let saved =
        context.engine.save_changes(None, vec![RecordChange::new(&stored, update, tx)]).await?;
    Ok(if saved.iter().all(Option::is_some) {
        CreateResult::Created
    } else {
        CreateResult::Conflict
    })
}
