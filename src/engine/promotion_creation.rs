//! Creates promotions for both commands and reconcilers.

use crate::model::RollbackRecord;
use jiff::SignedDuration;

use super::Engine;
use crate::{
    domain::environment_update::EnvironmentUpdate,
    model::{EnvironmentUid, Metadata, Name, Promotion, Rejection, State, StateEvent},
    store::{StoreError, keys, records::StateIndexEntry},
};

/// Each takes up to three of the 100 actions of a transaction.
const MAX_ABANDONED_STATES: usize = 20;
/// Bounds the size of an environment record. Each state's own rejection has no such limit.
const MAX_ROLLBACK_RECORDS: usize = 8;

/// Creates a promotion of `source`. Generates an unused name if `metadata` is `None`.
pub async fn create_promotion(
    engine: &Engine,
    update: &EnvironmentUpdate,
    source: impl Into<SelectedState>,
    metadata: Option<Metadata>,
) -> Result<Promotion, StoreError> {
    let environment = &update.record.name;
    let SelectedState { state, verified_in, is_from_history } = source.into();
    let metadata = match metadata {
        Some(metadata) => metadata,
        None => {
            let mut name = build_promotion_name(&environment.name, &state, None);
            let existing = engine
                .store
                .get(&keys::promotion_name_key(&environment.resolve_name(None, &name)))
                .await?;
            if existing.is_some() {
                name = build_promotion_name(
                    &environment.name,
                    &state,
                    Some(&crate::store::generate_id()[10..]),
                );
            }
            Metadata {
                name,
                namespace: environment.namespace.clone(),
                labels: Default::default(),
                annotations: Default::default(),
            }
        }
    };
    // Promotions are sorted by creation time, so it must be strictly increasing.
    let latest = update
        .record
        .iter_unfinished_promotions()
        .map(|previous| previous.status.times.created)
        .max();
    let created =
        latest.map_or(update.now, |at| update.now.max(at + SignedDuration::from_millis(1)));
    Ok(Promotion {
        verified_in,
        is_redeployment: is_from_history,
        ..Promotion::new(metadata, environment.clone(), state, created)
    })
}

/// Rejects the states that a rollback to `target` leaves: the current one and those since `target`.
pub async fn reject_abandoned_states(
    engine: &Engine,
    update: &mut EnvironmentUpdate,
    target: &State,
) -> Result<(), StoreError> {
    let Some(current) = update.record.get_current_state().filter(|current| current.id != target.id)
    else {
        return Ok(());
    };
    let rollback = RollbackRecord::new(current, target);
    let rollbacks = &mut update.record.rollbacks;
    rollbacks.retain(|earlier| *earlier != rollback);
    rollbacks.insert(0, rollback);
    rollbacks.truncate(MAX_ROLLBACK_RECORDS);
    update.reject_current_state(Rejection::RolledBack);
    let range = keys::history_range(update.record.get_history_uid());
    let history = engine.store.query_first(&range, MAX_ABANDONED_STATES).await?;
    for entry in
        history.iter().map(|record| &record.entry).take_while(|entry| entry.state.id != target.id)
    {
        update.record_state_event(&entry.state, StateEvent::Rejected(Rejection::RolledBack));
    }
    Ok(())
}

pub struct SelectedState {
    pub state: State,
    /// The upstream environment that verified the state.
    pub verified_in: Option<EnvironmentUid>,
    /// Whether the state was deployed to the environment before.
    pub is_from_history: bool,
}

impl From<StateIndexEntry> for SelectedState {
    fn from(StateIndexEntry { index: state_index, state }: StateIndexEntry) -> Self {
        Self { state, verified_in: state_index.get_verifier_uid(), is_from_history: false }
    }
}

impl SelectedState {
    /// Selects a state from the environment's own history, which needs no upstream verification.
    pub fn from_history(state: State) -> Self {
        Self { state: state.strip_environment_fields(), verified_in: None, is_from_history: true }
    }
}

/// Returns `<environment>-to-<state>`. `suffix` resolves a name collision.
fn build_promotion_name(environment: &Name, state: &State, suffix: Option<&str>) -> Name {
    let prefix = format!("{environment:.200}");
    let suffix = suffix.map_or_default(|suffix| format!("-{suffix:.6}"));
    let name = format!("{}-to-{:.7}{suffix}", prefix.trim_end_matches(['.', '-']), state.id);
    name.parse().expect("a valid name followed by hex digits is a valid name")
}
