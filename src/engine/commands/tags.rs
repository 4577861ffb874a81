//! `tags`: lists each subscription's candidates, and why each was not selected. Read-only.

use futures::future::join_all;
use tokio::time::Instant;

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
};
use crate::{
    domain::selection::{DiscoveryContext, DiscoveryResult, update_observation},
    engine::discovery::{DiscoveryReport, ReadPurpose, SourceReader, format_source},
    model::{
        Artifact, EnvName, ErrorCode, Observation, OperationError, SubscriptionTags, TagVerdict,
        TagsResponse, Watch,
    },
    store::keys,
};

const DEFAULT_CANDIDATES: usize = 50;
const MAX_CANDIDATES: usize = 1000;

pub async fn run(
    context: &CommandContext<'_>,
    environment: &EnvName,
    limit: Option<usize>,
) -> Result<TagsResponse, CommandError> {
    read_tags(context, environment, limit.unwrap_or(DEFAULT_CANDIDATES).min(MAX_CANDIDATES)).await
}

pub async fn read_tags(
    context: &CommandContext<'_>,
    environment: &EnvName,
    limit: usize,
) -> Result<TagsResponse, CommandError> {
    let engine = context.engine;
    let subscriptions = context.load_record(environment).await?.spec.get_repo_subscriptions();
    if subscriptions.is_empty() {
        let message = format!(
            "{environment} subscribes to upstream environments, not tags; `towpath get states` lists its available states"
        );
        return Err(reject_command(ErrorCode::InvalidRequest, message));
    }
    let keys: Vec<_> = subscriptions
        .iter()
        .map(|subscription| keys::watch_key(environment, subscription))
        .collect();
    let (clients, watches) = tokio::try_join!(engine.load_clients(), engine.store.get_many(keys))?;
    let watches: Vec<_> =
        watches.into_iter().collect::<Option<_>>().ok_or(CommandError::Conflict)?;

    // Reserve time to report the other sources if one hangs.
    let deadline = Instant::now() + context.time_left.unsigned_abs() * 2 / 3;
    let now = engine.now();
    let discovery_context = DiscoveryContext { now, requested_at: now, connection: "" };
    let explain = async |watch: &Watch| {
        let connection =
            clients.find_subscription_connection(&environment.namespace, &watch.subscription);
        let purpose = ReadPurpose::Explain { environment };
        let reader = SourceReader::new(engine, &clients, connection, purpose, [watch]);
        describe_subscription(
            watch,
            reader.with_deadline(deadline).discover_artifacts(watch).await,
            &discovery_context,
            limit,
        )
    };
    let explanations: Vec<_> = watches.iter().map(|watch| explain(watch)).collect();
    Ok(TagsResponse { subscriptions: join_all(explanations).await })
}

fn describe_subscription(
    watch: &Watch,
    read_result: Result<DiscoveryReport, OperationError>,
    discovery_context: &DiscoveryContext,
    limit: usize,
) -> SubscriptionTags {
    let (result, mut candidates, warning) = match read_result {
        Ok(DiscoveryReport { result, verdicts, warning }) => (Ok(result), verdicts, warning),
        Err(error) => (Err(error), Vec::new(), None),
    };
    let observation = update_observation(&watch.observation, &result, discovery_context);
    let mut notes: Vec<String> =
        warning.into_iter().chain(observation.skip_reason.clone()).collect();
    if let Ok(DiscoveryResult::Selected(selected)) = &result {
        notes.extend(describe_skipped_commits(&observation));
        // A branch has one candidate.
        if candidates.is_empty() {
            candidates.push(TagVerdict::from_selected(selected.artifact.get_version()));
        }
    }
    let total_count = candidates.len();
    candidates.sort_by_key(|verdict| !verdict.selected);
    candidates.truncate(limit);
    let source = format_source(&watch.subscription);
    SubscriptionTags { source, candidates, total: total_count, error: observation.error, notes }
}

fn describe_skipped_commits(observation: &Observation) -> Option<String> {
    let (artifact @ Artifact::Commit(selected), head) =
        (observation.artifact()?, observation.head.as_ref()?)
    else {
        return None;
    };
    (selected.id != *head).then(|| {
        format!(
            "it stays at {}: the commits up to {} are towpath's own or change no followed path",
            artifact.get_version(),
            head.as_short()
        )
    })
}
