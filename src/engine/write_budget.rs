//! Enforces GitHub's write rate limits per Connection, across all of its branches.

use jiff::Timestamp;

use super::{
    Engine,
    branch::BranchJob,
    client_factory::{ClientFactory, get_connection_id},
};
use crate::{
    domain::{rate_limit, rate_limit::WriteCost},
    model::Provider,
    store::{StoreError, Tx, keys, records::WriteBudget},
};

pub(super) const RATE_LIMITED_MESSAGE: &str =
    "writes are being spaced to stay inside GitHub's rate limits";

impl Engine {
    /// Deducts `writes` from the budget of the job's Connection. Returns the retry time if the
    /// budget is insufficient.
    pub(super) async fn reserve_writes(
        &self,
        clients: &ClientFactory<'_>,
        job: &BranchJob<'_>,
        writes: WriteCost,
    ) -> Result<Option<Timestamp>, StoreError> {
        let repo = job.update.repo;
        let infer_provider = || Provider::from_host(repo.http_url().host_str()?);
        let Some(connection) =
            clients.find_git_connection(job.namespace, repo).filter(|connection| {
                connection.spec.provider.or_else(infer_provider) == Some(Provider::GitHub)
                    && connection.spec.pace_writes != Some(false)
            })
        else {
            return Ok(None);
        };
        let connection = get_connection_id(connection);
        let stored = self.store.get(&keys::write_budget_key(&connection)).await?;
        let budget = match rate_limit::consume_budget(
            stored.as_ref().map(|budget| budget.full_at),
            writes,
            self.now(),
        ) {
            Ok(full_at) => WriteBudget { connection, full_at },
            Err(retry_at) => return Ok(Some(retry_at)),
        };
        let mut tx = Tx::default();
        match stored {
            Some(stored) => tx.replace(&stored, budget),
            None => tx.create(budget),
        };
        self.commit(None, tx).await.map(|()| None)
    }
}
