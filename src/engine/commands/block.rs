//! `block`: excludes a version in every namespace, so it requires an admin.

use super::{
    context::CommandContext,
    error::{CommandError, reject_command, reject_with_choices},
    state_selector,
    state_selector::StateSelector,
};
use crate::{
    domain::version_selector::VersionSelector,
    engine::settings,
    model::{Artifact, Block, BlocksResponse, EnvName, ErrorCode, Task},
    store::{Tx, keys},
};

/// Bounded because every process caches all blocks in memory.
const MAX_BLOCKS: usize = 2000;

pub fn describe_artifact(artifact: &Artifact) -> String {
    match artifact {
        Artifact::Image(image) => format!("{}:{}@{}", image.repo_url, image.tag, image.digest),
        other => format!("{} {}", other.get_location(), other.get_version()),
    }
}

/// Enqueues the tasks that a change to the block on `artifact` affects.
pub async fn build_blocks_tx(
    context: &CommandContext<'_>,
    artifact: &Artifact,
) -> Result<Tx, CommandError> {
    let mut tx = Tx::default();
    settings::invalidate_cache(&mut tx);
    tx.enqueue_task(Task::EnqueueAllEnvironments);
    // Webhooks treat a source as subscribed if its task exists, so do not create one.
    let source = artifact.get_source_id();
    if !context.engine.store.query_first(&keys::watch_range(&source), 1).await?.is_empty() {
        tx.enqueue_task(Task::DiscoverArtifacts(source));
    }
    Ok(tx)
}

/// The environment `name` is used only to resolve `version`.
pub async fn run(
    context: &CommandContext<'_>,
    name: &EnvName,
    version: &str,
    artifact: Option<&str>,
) -> Result<BlocksResponse, CommandError> {
    context.require_admin()?;
    if context.settings.rules.blocks.len() >= MAX_BLOCKS {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!("{MAX_BLOCKS} versions are blocked, which is the limit; unblock some"),
        ));
    }
    let record = context.load_record(name).await?;
    let states =
        state_selector::find_all_states(context, &record, StateSelector::Version(version)).await?;
    let actor = context.caller.to_string();
    let now = context.engine.now();
    let reason = context.request.reason.clone();
    let mut blocks: Vec<Block> = Vec::new();
    for candidate in states.iter().flat_map(|selected| selected.state.iter_artifacts()) {
        let is_match = VersionSelector::parse(version).matches_artifact(&candidate)
            && artifact.is_none_or(|name| candidate.matches_name(name));
        if is_match && !blocks.iter().any(|block| block.matches_artifact(&candidate)) {
            blocks.push(Block {
                artifact: candidate,
                by: actor.clone(),
                at: now,
                reason: reason.clone(),
            });
        }
    }
    let [block] = &blocks[..] else {
        let code = if blocks.is_empty() { ErrorCode::NotFound } else { ErrorCode::Ambiguous };
        let choices = blocks.iter().map(|block| describe_artifact(&block.artifact)).collect();
        return Err(reject_with_choices(
            code,
            format!(
                "{version:.128} does not match exactly one artifact; specify one ARTIFACT=VERSION, or a digest as the version"
            ),
            choices,
        ));
    };
    context.set_audit_state(&crate::model::State::new([block.artifact.clone()], now));
    let mut tx = build_blocks_tx(context, &block.artifact).await?;
    tx.put(block);
    context.commit_result(tx, BlocksResponse { blocks }).await
}
