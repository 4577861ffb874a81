//! `SendNotification`: delivers one notification at least once to each subscribed Notifier.

use futures::future::join_all;
use jiff::SignedDuration;
use secrecy::SecretString;

use super::outcome::{ReconcileResult, Requeue};
use crate::{
    clients::notify,
    engine::Engine,
    model::{AuditEntry, ENGINE_ACTOR, Kind, Notification, Notifier, OperationError},
    store::{Lease, Tx, generate_id, keys, records::OutboxEntry},
};

/// A notification is dropped after transient errors for this duration.
const RETRY_TIMEOUT: SignedDuration = SignedDuration::from_hours(6);

pub async fn run(engine: &Engine, lease: &Lease, id: &str) -> ReconcileResult {
    let key = keys::outbox_key(id);
    let (Some(stored), settings) =
        tokio::try_join!(engine.store.get(&key), engine.load_settings())?
    else {
        return Ok(Requeue::Idle);
    };
    let notification = &stored.notification;
    let now = engine.now();
    let mut notifiers: Vec<_> =
        settings.notifiers.iter().map(|n| (n.metadata.to_resource_id(Kind::Notifier), n)).collect();
    notifiers.retain(|(id, _)| stored.pending_notifiers.contains(id));
    let results = join_all(
        notifiers.iter().map(|(_, notifier)| deliver_notification(engine, notifier, notification)),
    )
    .await;

    let mut tx = Tx::default();
    let mut pending_notifiers = Vec::new();
    let mut retryable_error = None;
    for ((notifier, _), result) in notifiers.into_iter().zip(results) {
        let Err(error) = result.map_err(|error| error.with_context(&notifier)) else { continue };
        if error.is_transient() && now < notification.at + RETRY_TIMEOUT {
            pending_notifiers.push(notifier);
            retryable_error = Some(error);
        } else {
            tracing::warn!(error = %error, "failed to deliver notification");
            let entry = AuditEntry::new(
                generate_id(),
                now,
                ENGINE_ACTOR,
                "notify",
                notification.text.clone(),
            );
            tx.put(&AuditEntry {
                refused: Some(error.message),
                ..entry.with_environment(&notification.environment, None)
            });
        }
    }
    match pending_notifiers.is_empty() {
        true => tx.delete(key),
        false if pending_notifiers != stored.pending_notifiers => {
            tx.put(&OutboxEntry { notification: notification.clone(), pending_notifiers })
        }
        false => {}
    }
    engine.commit(Some(lease), tx).await?;
    retryable_error.map_or(Ok(Requeue::Idle), |error| Err(error.into()))
}

async fn deliver_notification(
    engine: &Engine,
    Notifier { spec, .. }: &Notifier,
    notification: &Notification,
) -> Result<(), OperationError> {
    let url = match (&spec.url_secret, &spec.url) {
        (Some(secret), _) => engine.secrets.read(secret).await?,
        (None, url) => SecretString::from(url.as_ref().map_or_default(ToString::to_string)),
    };
    let key = match &spec.signing_secret {
        Some(secret) => Some(engine.secrets.read(secret).await?),
        None => None,
    };
    notify::post_notification(spec.channel, &url, key.as_ref(), notification).await
}
