//! An environment's Argo CD applications, read at most once for both health and checks.

use futures::future::join_all;
use tokio::sync::OnceCell;

use crate::{
    clients::argocd::Refresh,
    engine::client_factory::ClientFactory,
    model::{AppUpdate, Application, EnvironmentRecord, OperationError, Part},
};

/// Maximum number of an environment's parts that are checked concurrently.
pub const MAX_CONCURRENT_PARTS: usize = 8;

/// The applications of one part.
pub struct PartApplications<'a> {
    pub part: Part<'a>,
    clients: &'a ClientFactory<'a>,
    record: &'a EnvironmentRecord,
    cache: OnceCell<Vec<Result<Application, OperationError>>>,
}

impl<'a> PartApplications<'a> {
    /// During a rollout, uses the mechanisms that the rollout started with.
    pub fn list_by_part(
        clients: &'a ClientFactory<'a>,
        record: &'a EnvironmentRecord,
    ) -> Vec<Self> {
        let applied = &record.spec.promotion_mechanisms;
        let parts = record.get_run_before_stage().map_or(applied, |run| run.get_plan()).get_parts();
        parts
            .into_iter()
            .map(|part| Self { part, clients, record, cache: OnceCell::new() })
            .collect()
    }

    pub fn updates(&self) -> &[AppUpdate] {
        &self.part.mechanisms.app_updates
    }

    /// Returns one result for each of [`Self::updates`].
    pub async fn get_all(&self) -> &[Result<Application, OperationError>] {
        let fetch_all =
            || join_all(self.updates().iter().map(|update| self.get(update, Refresh::No)));
        self.cache.get_or_init(fetch_all).await
    }

    pub async fn get(
        &self,
        update: &AppUpdate,
        refresh: Refresh,
    ) -> Result<Application, OperationError> {
        self.clients.get_application(&self.record.name, update, refresh).await
    }
}
