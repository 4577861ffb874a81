//! Reads and updates state records, and keeps the index of verified states consistent with them.

use super::Engine;
use crate::{
    domain::gates::GateRules,
    model::{EnvironmentRecord, State, StateEvent, StateId, StateRecord, Task},
    store::{StoreError, Tx, keys, records::StateIndex},
};

const HISTORY_PAGE_SIZE: usize = 100;

impl Engine {
    /// One result for each of `requests`, in order. An unknown state has an empty record.
    pub(super) async fn load_state_records(
        &self,
        requests: &[(&EnvironmentRecord, &StateId)],
    ) -> Result<Vec<StateRecord>, StoreError> {
        let keys = requests
            .iter()
            .map(|(record, id)| keys::state_record_key(record.get_history_uid(), id));
        let stored = self.store.get_many(keys.collect::<Vec<_>>()).await?;
        let records = stored.into_iter().zip(requests).map(|(stored, (record, id))| match stored {
            Some(stored) => stored.value,
            None => StateRecord::new(record.get_history_uid().clone(), (*id).clone()),
        });
        Ok(records.collect())
    }

    pub(super) async fn load_state_record(
        &self,
        record: &EnvironmentRecord,
        id: &StateId,
    ) -> Result<StateRecord, StoreError> {
        Ok(self.load_state_records(&[(record, id)]).await?.remove(0))
    }

    /// Adds the effects of `events` to `tx`, given the `state_records` of their states. `tx` must be
    /// conditional on the environment record, which serializes all writes of its state records.
    pub(super) async fn apply_state_events(
        &self,
        tx: &mut Tx,
        record: &EnvironmentRecord,
        events: &[(State, StateEvent)],
        state_records: Vec<StateRecord>,
    ) -> Result<(), StoreError> {
        for (index, ((state, _), before)) in events.iter().zip(state_records).enumerate() {
            if events[..index].iter().any(|(earlier, _)| earlier.id == state.id) {
                continue;
            }
            let own_events: Vec<_> =
                events.iter().filter(|(other, _)| other.id == state.id).collect();
            let mut after = before.clone();
            own_events.iter().for_each(|(_, event)| after.apply_event(event.clone()));
            if after != before {
                tx.put(&after);
            }
            let verified_index = StateIndex::Verified(record.environment_uid.clone());
            let is_newly_healthy =
                own_events.iter().any(|(_, event)| *event == StateEvent::Healthy);
            let is_withdrawn = own_events
                .iter()
                .any(|(_, event)| matches!(event, StateEvent::Unhealthy | StateEvent::Rejected(_)));
            if after.is_known_good() && is_newly_healthy {
                let provenance = Some(record.name.clone());
                let state = State { provenance, ..state.clone().strip_environment_fields() };
                self.index_state(tx, verified_index, state).await?;
            } else if is_withdrawn {
                self.unindex_state(tx, verified_index, state).await?;
            } else {
                continue;
            }
            tx.enqueue_task(Task::EnqueueDownstream(record.name.clone()));
        }
        Ok(())
    }

    /// Finds the latest state in the history that was healthy here, and is not rejected or blocked.
    pub(super) async fn find_rollback_target(
        &self,
        record: &EnvironmentRecord,
        rules: &GateRules,
    ) -> Result<Option<State>, StoreError> {
        self.find_unblocked_state(record, rules, StateRecord::is_known_good).await
    }

    /// Finds the latest unblocked state before the current one whose record satisfies `predicate`.
    pub(super) async fn find_unblocked_state(
        &self,
        record: &EnvironmentRecord,
        rules: &GateRules,
        predicate: fn(&StateRecord) -> bool,
    ) -> Result<Option<State>, StoreError> {
        let Some(current) = record.get_current_state() else { return Ok(None) };
        let range = keys::history_range(record.get_history_uid());
        let mut cursor = None;
        loop {
            let page = self.store.query_page(&range, cursor.as_deref(), HISTORY_PAGE_SIZE).await?;
            let states = page.items.iter().map(|history| &history.entry.state);
            let states: Vec<_> = states
                .filter(|state| state.id != current.id && rules.find_block(state).is_none())
                .collect();
            let requests: Vec<_> = states.iter().map(|state| (record, &state.id)).collect();
            let index = self.load_state_records(&requests).await?.iter().position(predicate);
            if index.is_some() || page.next.is_none() {
                return Ok(index.map(|index| states[index].clone().strip_environment_fields()));
            }
            cursor = page.next;
        }
    }
}
