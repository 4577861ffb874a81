//! Monitors steady-state health with one list call per Argo CD server. The list is insufficient to
//! assess health, so this only enqueues the environments whose application fingerprints changed.

use std::collections::{BTreeSet, HashMap};

use crate::{
    engine::{Engine, client_factory::get_connection_id},
    model::{OperationError, ResourceId, RevisionMode, Task},
    store::keys,
};

pub async fn poll_server(engine: &Engine, server: &ResourceId) -> Result<(), OperationError> {
    let range = keys::watched_application_range(None).with_eventual_consistency();
    let (clients, mut watched) =
        tokio::try_join!(engine.load_clients(), engine.store.query_all(&range))?;
    watched.retain(|watcher| watcher.observed.connection == *server);
    let connection = clients.connections().iter().find(|c| get_connection_id(c) == *server);
    let Some(connection) = connection.filter(|_| !watched.is_empty()) else { return Ok(()) };

    // If the list fails, every application counts as unreadable, and `ReconcileEnvironment`
    // reports the cause.
    let listed = async { clients.get_argocd(connection).await?.list_applications().await }.await;
    let listed = listed.inspect_err(
        |error| tracing::warn!(%server, error = %error, "failed to list applications"),
    );
    let by_name: HashMap<_, _> = listed.iter().flatten().map(|app| (&app.name, app)).collect();
    watched.retain(|watcher| {
        let revision_mode = if watcher.observed.includes_revision {
            RevisionMode::Include
        } else {
            RevisionMode::Ignore
        };
        let listed =
            by_name.get(&watcher.observed.app).map(|app| app.compute_fingerprint(revision_mode));
        watcher.observed.has_waits || listed != watcher.observed.fingerprint
    });
    let changed_environments: BTreeSet<_> =
        watched.into_iter().map(|watcher| watcher.environment).collect();
    Ok(engine
        .enqueue_tasks(changed_environments.into_iter().map(Task::ReconcileEnvironment))
        .await?)
}
