//! Migrates one environment from format 1, on first use.
//!
//! Each transaction is conditional on the environment record and replaces whole states, so a
//! migration can be interrupted, repeated or run twice concurrently.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    FORMAT_VERSION, Key, Range, Record, Store, StoreError, Stored, Tx, keys,
    keys::archive_partition_key,
    records::{Format, StateIndex, StateIndexEntry},
};
use crate::model::{
    EnvironmentRecord, EnvironmentUid, HistoryEntry, Rejection, StateId, StateRecord,
};

/// Keeps a transaction under DynamoDB's 100 actions: a state takes two, plus its approvals.
const STATES_PER_TRANSACTION: usize = 8;
const MAX_DELETED_APPROVALS: usize = 8;

#[derive(Serialize, Deserialize)]
struct Format1Soak {
    incarnation: EnvironmentUid,
    state: StateId,
    longest: SignedDuration,
}

#[derive(Serialize, Deserialize)]
struct Format1Approval {
    incarnation: EnvironmentUid,
    state: StateId,
    by: String,
}

impl Record for Format1Soak {
    fn get_key(&self) -> Key<Self> {
        Key::new(archive_partition_key(&self.incarnation), format!("stint#{}", self.state))
    }
}

impl Record for Format1Approval {
    fn get_key(&self) -> Key<Self> {
        let sort_key = format!("approval#{}#{}", self.state, self.by);
        Key::new(archive_partition_key(&self.incarnation), sort_key)
    }
}

impl Store {
    /// Fails with `Conflict` if the record changed since `stored` was read.
    pub async fn migrate_environment(
        &self,
        stored: Stored<EnvironmentRecord>,
        now: Timestamp,
    ) -> Result<Stored<EnvironmentRecord>, StoreError> {
        self.put(&Format { version: FORMAT_VERSION }).await?;
        // Once rewritten, the record is unreadable to format 1 workers, so the items stop changing.
        let stored = self.replace_record(&stored, stored.value.clone(), now).await?;

        let uid = &stored.environment_uid.clone();
        let partition = archive_partition_key(uid);
        let verified_index = StateIndex::Verified(uid.clone());
        let history = self.query_all(&keys::history_range(uid)).await?;
        let verified = self.query_all(&keys::state_index_range(&verified_index)).await?;
        let soaks: Vec<Format1Soak> = self.query_all(&Range::new(&partition, "stint#")).await?;
        let approvals: Vec<Format1Approval> =
            self.query_all(&Range::new(&partition, "approval#")).await?;

        let history = history.into_iter().rev().map(|record| record.entry);
        let mut state_records = convert_states(&stored, history, &verified, &soaks, &approvals);
        for migrated in self.query_all(&keys::state_record_range(uid)).await? {
            state_records.remove(&migrated.state);
        }
        for chunk in Vec::from_iter(state_records.into_values()).chunks(STATES_PER_TRANSACTION) {
            let mut tx = Tx::default();
            for record in chunk {
                tx.put(record);
                let incarnation = uid.clone();
                let state = record.state.clone();
                for by in record.approvers.iter().take(MAX_DELETED_APPROVALS).cloned() {
                    tx.delete(
                        Format1Approval { incarnation: uid.clone(), state: state.clone(), by }
                            .get_key(),
                    );
                }
                if !record.longest_soak.is_zero() {
                    tx.delete(
                        Format1Soak { incarnation, state, longest: record.longest_soak }.get_key(),
                    );
                }
            }
            tx.require_unchanged(&stored);
            self.commit_one(tx, now).await?;
        }

        let mut record = stored.value.clone();
        record.is_migrated = true;
        record.excluded_states.retain(|excluded| excluded.is_resumable);
        self.replace_record(&stored, record, now).await
    }

    async fn replace_record(
        &self,
        stored: &Stored<EnvironmentRecord>,
        record: EnvironmentRecord,
        now: Timestamp,
    ) -> Result<Stored<EnvironmentRecord>, StoreError> {
        let mut tx = Tx::default();
        let replaced = tx.replace(stored, record);
        self.commit_one(tx, now).await.map(|()| replaced)
    }

    async fn commit_one(&self, tx: Tx, now: Timestamp) -> Result<(), StoreError> {
        match self.commit_transactions(None, &[tx], now).await?[..] {
            [true] => Ok(()),
            _ => Err(StoreError::Conflict),
        }
    }
}

/// `history` is oldest first. A state that was rolled back stays in the verified index, so that the
/// migration does not change what is available downstream.
fn convert_states(
    record: &EnvironmentRecord,
    history: impl Iterator<Item = HistoryEntry>,
    verified: &[StateIndexEntry],
    soaks: &[Format1Soak],
    approvals: &[Format1Approval],
) -> BTreeMap<StateId, StateRecord> {
    let mut states = BTreeMap::new();
    let mut edit = |id: &StateId, apply: &dyn Fn(&mut StateRecord)| {
        let create = || StateRecord::new(record.environment_uid.clone(), id.clone());
        apply(states.entry(id.clone()).or_insert_with(create));
    };
    for excluded in record.excluded_states.iter().filter(|excluded| !excluded.is_resumable) {
        edit(&excluded.state.state, &|state| state.rejection = Some(Rejection::Unhealthy));
    }
    let current = record.current.iter().map(|current| current.to_history_entry());
    let entries: Vec<_> = history.chain(current).collect();
    // In format 1, every move to a state that was discovered earlier was a rollback.
    let mut earliest_later = vec![None; entries.len()];
    for index in (1..entries.len()).rev() {
        let first_seen = entries[index].state.first_seen;
        earliest_later[index - 1] = earliest_later[index].into_iter().chain([first_seen]).min();
    }
    for (entry, earliest_later) in entries.iter().zip(earliest_later) {
        let is_rolled_back =
            earliest_later.is_some_and(|first_seen| first_seen < entry.state.first_seen);
        edit(&entry.state.id, &|state| {
            state.deployed_at = Some(entry.promoted_at);
            // A later healthy deployment lifts an earlier rejection.
            if entry.was_healthy || earliest_later.is_none() {
                state.rejection = None;
            }
            if is_rolled_back {
                state.rejection.get_or_insert(Rejection::RolledBack);
            }
        });
    }
    for entry in verified {
        edit(&entry.state.id, &|state| state.is_verified = true);
    }
    for soak in soaks {
        edit(&soak.state, &|state| state.longest_soak = soak.longest);
    }
    for approval in approvals {
        edit(&approval.state, &|state| state.approvers.push(approval.by.clone()));
    }
    states
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::model::State;

    /// Each number in a history is a state's position in discovery order.
    #[test]
    fn states_that_format_1_rollbacks_left_are_rejected() {
        let environment = json!({"metadata": {"name": "a", "namespace": "b"}, "spec": {"subscriptions": {}, "promotionMechanisms": {}}});
        let record =
            EnvironmentRecord::new(&from_value(environment).unwrap(), EnvironmentUid("uid".into()));
        let build_state = |number: i64| {
            let chart = json!({"chart": {"registryURL": "https://charts.example", "name": "a", "version": format!("1.{number}.0")}});
            State::new([from_value(chart).unwrap()], Timestamp::from_second(number).unwrap())
        };
        for (history, expected) in [
            (&[1, 2, 3][..], &[][..]),
            (&[1, 2, 3, 2], &[3]),
            (&[1, 2, 3, 1], &[2, 3]),
            (&[1, 2, 1, 2, 3], &[]),
        ] {
            let entries = history.iter().map(|&number| HistoryEntry {
                state: build_state(number),
                position: 0,
                promoted_at: Timestamp::UNIX_EPOCH,
                promotion: "p".parse().unwrap(),
                was_healthy: true,
            });
            let states = convert_states(&record, entries, &[], &[], &[]);
            let is_rejected = |number: &i64| states[&build_state(*number).id].rejection.is_some();
            assert_eq!(Vec::from_iter((1..=3).filter(is_rejected)), expected, "{history:?}");
        }
    }
}
