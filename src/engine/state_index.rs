//! The states available to an environment. They are read from the index of the environment that
//! derived or verified them and are never copied, so a new environment needs no backfill.

use std::collections::HashSet;

use futures::future::try_join_all;

use super::{Engine, environment_record::replace_index};
use crate::{
    model::{EnvironmentRecord, EnvironmentUid, Page, State},
    store::{
        Record, StoreError, Tx, keys,
        records::{StateIndex, StateIndexEntry, StateIndexIdEntry},
    },
};

impl StateIndex {
    /// The upstream environment that verified the states in this index.
    pub(super) fn get_verifier_uid(&self) -> Option<EnvironmentUid> {
        match self {
            Self::Derived(_) => None,
            Self::Verified(upstream) => Some(upstream.clone()),
        }
    }
}

impl Engine {
    /// Returns the indexes that contain the environment's available states.
    pub(super) async fn get_state_indexes(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<Vec<StateIndex>, StoreError> {
        if record.spec.subscriptions.repos.is_some() {
            return Ok(vec![StateIndex::Derived(record.environment_uid.clone())]);
        }
        let upstreams = self.load_environments(&record.get_upstreams()).await?;
        Ok(upstreams
            .into_iter()
            .flatten()
            .map(|upstream| StateIndex::Verified(upstream.value.environment_uid))
            .collect())
    }

    /// Lists states newest first. All indexes use the same key format, so they share one cursor.
    pub(super) async fn list_available_states(
        &self,
        state_indexes: &[StateIndex],
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<StateIndexEntry>, StoreError> {
        let ranges: Vec<_> = state_indexes.iter().map(keys::state_index_range).collect();
        let pages =
            try_join_all(ranges.iter().map(|range| self.store.query_page(range, after, limit)))
                .await?;
        // The merged order is unknown beyond the first point at which an index's page ended.
        let mut next = pages.iter().filter_map(|page| page.next.clone()).max();
        let cursor = |entry: &StateIndexEntry| Some(entry.get_key().into_cursor());
        let entries = pages.into_iter().flat_map(|page| page.items).map(|stored| stored.value);
        let mut items: Vec<StateIndexEntry> =
            entries.filter(|entry| cursor(entry) >= next).collect();
        items.sort_by_cached_key(|entry| std::cmp::Reverse(cursor(entry)));
        let mut visited_ids = HashSet::new();
        items.retain(|entry| visited_ids.insert(entry.state.id.clone()));
        if items.len() > limit {
            items.truncate(limit);
            next = items.last().and_then(cursor);
        }
        Ok(Page { items, next })
    }

    pub(super) async fn find_newest_state(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<Option<StateIndexEntry>, StoreError> {
        Ok(self
            .list_available_states(&self.get_state_indexes(record).await?, None, 1)
            .await?
            .items
            .pop())
    }

    /// Inserts `state` into `state_index`, or moves it if its `first_seen` is newer. `tx` must be
    /// conditional on the owning environment's record.
    pub(super) async fn index_state(
        &self,
        tx: &mut Tx,
        state_index: StateIndex,
        state: State,
    ) -> Result<(), StoreError> {
        let existing = self.store.get(&keys::state_by_id_key(&state_index, &state.id)).await?;
        if existing.as_ref().is_some_and(|existing| existing.state.first_seen >= state.first_seen) {
            return Ok(());
        }
        let to_entry = |state| StateIndexEntry { index: state_index.clone(), state };
        replace_index(
            tx,
            existing.map(|existing| to_entry(existing.value.state)),
            [to_entry(state.clone())],
        );
        tx.put(&StateIndexIdEntry { index: state_index, state });
        Ok(())
    }

    pub(super) async fn unindex_state(
        &self,
        tx: &mut Tx,
        state_index: StateIndex,
        state: &State,
    ) -> Result<(), StoreError> {
        if let Some(found) = self.store.get(&keys::state_by_id_key(&state_index, &state.id)).await?
        {
            tx.delete(found.get_key());
            tx.delete(StateIndexEntry { index: state_index, state: found.value.state }.get_key());
        }
        Ok(())
    }
}
