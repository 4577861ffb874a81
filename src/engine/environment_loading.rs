//! Loads environment records, migrating each from format 1 on first use.

use futures::{StreamExt, TryStreamExt, stream};

use super::Engine;
use crate::{
    model::{EnvName, EnvironmentRecord},
    store::{StoreError, Stored, keys},
};

const MAX_CONCURRENT_MIGRATIONS: usize = 8;

type StoredRecord = Option<Stored<EnvironmentRecord>>;

impl Engine {
    pub(super) async fn load_environment(
        &self,
        name: &EnvName,
    ) -> Result<StoredRecord, StoreError> {
        let stored = self.store.get(&keys::environment_record_key(name)).await?;
        self.ensure_migrated(stored).await
    }

    /// One result for each of `names`, in order.
    pub(super) async fn load_environments(
        &self,
        names: &[EnvName],
    ) -> Result<Vec<StoredRecord>, StoreError> {
        let keys: Vec<_> = names.iter().map(keys::environment_record_key).collect();
        let records = self.store.get_many(keys).await?;
        let migrations: Vec<_> =
            records.into_iter().map(|stored| self.ensure_migrated(stored)).collect();
        stream::iter(migrations).buffered(MAX_CONCURRENT_MIGRATIONS).try_collect().await
    }

    async fn ensure_migrated(&self, mut stored: StoredRecord) -> Result<StoredRecord, StoreError> {
        while let Some(record) = stored.take_if(|record| !record.is_migrated) {
            let key = keys::environment_record_key(&record.name);
            stored = match Box::pin(self.store.migrate_environment(record, self.now())).await {
                Err(StoreError::Conflict) => {
                    // Jitter keeps two concurrent migrations from invalidating each other forever.
                    let delay = std::time::Duration::from_millis(fastrand::u64(20..500));
                    tokio::time::sleep(delay).await;
                    self.store.get(&key).await?
                }
                result => Some(result?),
            };
        }
        Ok(stored)
    }
}
