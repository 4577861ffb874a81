//! Serializes applies and deletes, because each validates its input against all stored resources.

use std::time::Duration;

use crate::{
    engine::commands::{
        context::CommandContext,
        error::{CommandError, reject_command},
    },
    model::ErrorCode,
    store::{StoreError, Stored, Tx, keys, records::ApplyLock},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const MAX_ATTEMPTS: usize = 50;

pub async fn run_with_lock<T>(
    context: &CommandContext<'_>,
    future: impl Future<Output = Result<T, CommandError>>,
) -> Result<T, CommandError> {
    if context.request.dry_run {
        return future.await;
    }
    let lock = acquire_lock(context).await?;
    let result = future.await;
    let mut tx = Tx::default();
    tx.delete_unchanged(&lock);
    if let Err(error) = context.engine.commit(None, tx).await {
        tracing::warn!(%error, "failed to release the apply lock; it will expire");
    }
    result
}

/// The lock expires after this invocation, so a timed-out holder cannot overlap with the next.
async fn acquire_lock(context: &CommandContext<'_>) -> Result<Stored<ApplyLock>, CommandError> {
    let engine = context.engine;
    for _ in 0..MAX_ATTEMPTS {
        let existing = engine.store.get(&keys::apply_lock_key()).await?;
        let now = engine.now();
        let mut tx = Tx::default();
        let lock = ApplyLock { until: now + context.time_left };
        let lock = match existing {
            None => tx.create(lock),
            Some(expired) if expired.until <= now => tx.replace(&expired, lock),
            Some(_) => {
                tokio::time::sleep(RETRY_INTERVAL).await;
                continue;
            }
        };
        match engine.commit(None, tx).await {
            Err(StoreError::Conflict) => {}
            other => return Ok(other.map(|()| lock)?),
        }
    }
    Err(reject_command(
        ErrorCode::Unavailable,
        "another apply or delete is running; retry the command",
    ))
}
