//! `unblock`: removes a block.

use super::{
    block::{build_blocks_tx, describe_artifact},
    context::CommandContext,
    error::{CommandError, reject_with_choices},
};
use crate::{
    domain::version_selector::VersionSelector,
    model::{Block, BlocksResponse, ErrorCode},
    store::Record,
};

pub async fn run(
    context: &CommandContext<'_>,
    artifact: Option<&str>,
    version: &str,
) -> Result<BlocksResponse, CommandError> {
    context.require_admin()?;
    let all_blocks = &context.settings.rules.blocks;
    let selector = VersionSelector::parse(version);
    let is_match = |block: &&Block| {
        selector.matches_artifact(&block.artifact)
            && artifact.is_none_or(|name| block.artifact.matches_name(name))
    };
    let blocks: Vec<Block> = all_blocks.iter().filter(is_match).cloned().collect();
    let [block] = &blocks[..] else {
        let (code, suggestions) = if blocks.is_empty() {
            (ErrorCode::NotFound, all_blocks)
        } else {
            (ErrorCode::Ambiguous, &blocks)
        };
        let choices = suggestions.iter().map(|block| describe_artifact(&block.artifact)).collect();
        let prefix = artifact.map_or_default(|name| format!("{name:.300} "));
        return Err(reject_with_choices(
            code,
            format!("{prefix}{version:.128} does not match exactly one block"),
            choices,
        ));
    };
    let mut tx = build_blocks_tx(context, &block.artifact).await?;
    tx.delete(block.get_key());
    context.commit_result(tx, BlocksResponse { blocks }).await
}
