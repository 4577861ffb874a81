//! Stores environments and policies. Each is written atomically with its environment record, so
//! that the engine never uses a spec or policy other than the one that users see.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt, stream};

use super::{ResourceIndex, put_audited};
use crate::{
    domain::{environment_update::EnvironmentUpdate, gates::GateRules},
    engine::{
        Engine,
        commands::{context::CommandContext, error::CommandError},
        environment_record::{RecordChange, replace_index},
    },
    manifest::Manifests,
    model::{
        EffectivePolicy, EnvName, Environment, EnvironmentRecord, EnvironmentSpec, EnvironmentUid,
        Problem, Resource, SourceId, Subscription, Task, Watch, compute_fingerprint,
    },
    store::{
        Record, StoreError, Stored, Tx, generate_id, keys,
        records::{Downstream, Source},
    },
};

const MAX_ATTEMPTS: usize = 8;

/// The changes for one environment name, whether or not the environment exists.
#[derive(Default)]
struct PlanEntry<'a> {
    resources: Vec<&'a Resource>,
    record: Option<Stored<EnvironmentRecord>>,
    deleted_record: Option<EnvironmentRecord>,
}

pub struct ApplyPlan<'a> {
    entries: BTreeMap<EnvName, PlanEntry<'a>>,
    /// The policies after the apply.
    policies: HashMap<EnvName, EffectivePolicy>,
    /// The environments in the input, changed or not, that are being deleted.
    deleting: Vec<&'a Resource>,
}

impl<'a> ApplyPlan<'a> {
    pub async fn load(
        context: &CommandContext<'_>,
        manifests: &'a Manifests,
        stored: &[Resource],
        changed: &[&'a Resource],
    ) -> Result<Self, CommandError> {
        let mut entries: BTreeMap<EnvName, PlanEntry> = BTreeMap::new();
        let mut policies = HashMap::new();
        let retained = stored.iter().filter(|resource| !manifests.contains(&resource.get_id()));
        for resource in retained.chain(manifests.resources()) {
            if let Resource::PromotionPolicy(policy) = resource {
                policies.insert(policy.get_environment(), policy.to_effective_policy());
            }
        }
        // A policy that now targets another environment must be removed from the previous one.
        let replaced = stored.iter().filter(|resource| manifests.contains(&resource.get_id()));
        for name in replaced.chain(manifests.resources()).filter_map(get_environment_name) {
            entries.entry(name).or_default();
        }
        for (name, resource) in
            changed.iter().filter_map(|resource| Some((get_environment_name(resource)?, *resource)))
        {
            entries.entry(name).or_default().resources.push(resource);
        }
        let mut plan = Self { entries, policies, deleting: Vec::new() };
        plan.load_records(context.engine).await?;
        // `ReconcileEnvironment` finalizes deletions without the lock, so `stored` may be stale.
        let is_deleted =
            |name: &EnvName| plan.entries.get(name).is_some_and(|entry| entry.record.is_none());
        if stored.iter().any(
            |resource| matches!(resource, Resource::Environment(e) if is_deleted(&e.get_name())),
        ) {
            return Err(CommandError::Conflict);
        }
        let is_deleting = |resource: &&Resource| match resource {
            Resource::Environment(e) => {
                plan.entries[&e.get_name()].record.as_ref().is_some_and(|record| record.deleting)
            }
            _ => false,
        };
        plan.deleting = manifests.resources().filter(is_deleting).collect();
        Ok(plan)
    }

    async fn load_records(&mut self, engine: &Engine) -> Result<(), StoreError> {
        let names: Vec<_> = self.entries.keys().cloned().collect();
        let records = engine.load_environments(&names).await?;
        self.entries.values_mut().zip(records).for_each(|(entry, record)| entry.record = record);

        let absent: Vec<_> =
            self.entries.iter_mut().filter(|(_, entry)| entry.record.is_none()).collect();
        let keys: Vec<_> =
            absent.iter().map(|(name, _)| keys::deleted_environment_key(name)).collect();
        for ((_, entry), deleted) in absent.into_iter().zip(engine.store.get_many(keys).await?) {
            entry.deleted_record = deleted.map(|deleted| deleted.value.0);
        }
        Ok(())
    }

    pub fn list_problems(&self, manifests: &Manifests) -> Vec<Problem> {
        let message = "the environment will be deleted when its running promotion ends; apply it again after that";
        self.deleting
            .iter()
            .map(|resource| manifests.build_problem(resource, "metadata.name", message))
            .collect()
    }

    pub async fn store(
        mut self,
        context: &CommandContext<'_>,
        stored_by_id: &ResourceIndex<'_>,
    ) -> Result<(), CommandError> {
        let engine = context.engine;
        let mut unwatched_sources = BTreeSet::new();
        for _ in 0..MAX_ATTEMPTS {
            let mut transactions = Vec::new();
            let mut changes = Vec::new();
            let mut changed_names = Vec::new();
            for (name, entry) in &self.entries {
                match self.build_write(context, name, entry, stored_by_id, &mut unwatched_sources) {
                    PlannedWrite::Transaction(tx) => transactions.push(tx),
                    PlannedWrite::Change(change) => {
                        changes.push(*change);
                        changed_names.push(name.clone());
                    }
                }
            }
            let saved = engine.save_changes(None, changes).await?;
            if engine.commit_each(None, &transactions).await?.contains(&false) {
                return Err(CommandError::Conflict);
            }
            let conflicted =
                changed_names.into_iter().zip(saved).filter(|(_, saved)| saved.is_none());
            self.entries =
                conflicted.filter_map(|(name, _)| self.entries.remove_entry(&name)).collect();
            if self.entries.is_empty() {
                return Ok(delete_unwatched_sources(engine, unwatched_sources).await?);
            }
            self.load_records(engine).await?;
        }
        Err(CommandError::Conflict)
    }

    /// Builds the record update for `name`. Returns `None` if the environment does not exist.
    fn build_update(
        &self,
        engine: &Engine,
        name: &EnvName,
        entry: &PlanEntry,
    ) -> Option<EnvironmentUpdate> {
        let environment = entry.resources.iter().find_map(|resource| resource.as_environment());
        let mut update = match &entry.record {
            Some(stored) => engine.begin_update(stored),
            None => {
                let record = EnvironmentRecord::new(environment?, EnvironmentUid(generate_id()));
                engine.begin_update(
                    &entry
                        .deleted_record
                        .clone()
                        .into_iter()
                        .fold(record, EnvironmentRecord::inherit_from),
                )
            }
        };
        update.record.policy = self.policies.get(name).cloned();
        if let Some(Environment { metadata, spec }) = environment {
            update.record.labels = metadata.labels.clone();
            if compute_fingerprint(spec) != compute_fingerprint(&update.record.spec) {
                update.set_spec(spec.clone());
            }
        }
        Some(update)
    }

    /// Predicts the automatic promotions in the input's environments after the apply.
    pub async fn predict_promotions(
        &self,
        engine: &Engine,
        rules: &GateRules,
    ) -> Result<Vec<String>, StoreError> {
        let drafts =
            self.entries.iter().filter_map(|(name, entry)| self.build_update(engine, name, entry));
        let automatic_records = drafts
            .map(|update| update.record)
            .filter(|record| record.policy.as_ref().is_some_and(|policy| policy.automatic));
        let predict = |record: EnvironmentRecord| async move {
            let next_state = match record.spec.subscriptions.repos.is_some()
                && !record.discovery.up_to_date
            {
                true => Some("what its subscriptions then give".to_owned()),
                false => {
                    let decision = engine
                        .decide_promotion(&record, rules, engine.find_newest_state(&record).await?)
                        .await?;
                    decision.next_state.map(|next_state| next_state.state.format_summary())
                }
            };
            Ok::<_, StoreError>(
                next_state.map(|next_state| format!("{}: {next_state}", record.name)),
            )
        };
        let results: Vec<_> = stream::iter(automatic_records.map(predict).collect::<Vec<_>>())
            .buffered(16)
            .try_collect()
            .await?;
        Ok(results.into_iter().flatten().collect())
    }

    fn build_write(
        &self,
        context: &CommandContext,
        name: &EnvName,
        entry: &PlanEntry,
        stored_by_id: &ResourceIndex,
        unwatched_sources: &mut BTreeSet<SourceId>,
    ) -> PlannedWrite {
        let mut tx = Tx::default();
        for resource in &entry.resources {
            put_audited(context, &mut tx, resource, stored_by_id);
        }
        let Some(update) = self.build_update(context.engine, name, entry) else {
            return PlannedWrite::Transaction(tx);
        };
        unwatched_sources.extend(update_subscriptions(
            &mut tx,
            name,
            entry.record.as_ref().map(|stored| &stored.spec),
            Some(&update.record.spec),
        ));
        let Some(stored) = &entry.record else {
            // An environment with subscriptions is enqueued by their first discovery instead.
            if update.record.spec.subscriptions.repos.is_none() {
                tx.enqueue_task(Task::ReconcileEnvironment(name.clone()));
            }
            tx.create(update.record);
            return PlannedWrite::Transaction(tx);
        };
        if update.record != stored.value {
            tx.enqueue_task(Task::ReconcileEnvironment(name.clone()));
        }
        PlannedWrite::Change(RecordChange::new(stored, update, tx).into())
    }
}

enum PlannedWrite {
    Transaction(Tx),
    Change(Box<RecordChange>),
}

pub fn get_environment_name(resource: &Resource) -> Option<EnvName> {
    match resource {
        Resource::Environment(environment) => Some(environment.get_name()),
        Resource::PromotionPolicy(policy) => Some(policy.get_environment()),
        _ => None,
    }
}

/// Updates an environment's watches and upstream edges from spec `before` to `after`. An unchanged
/// subscription keeps its watch and thus its `min_rank`. Returns the sources that lost a watch.
pub fn update_subscriptions(
    tx: &mut Tx,
    name: &EnvName,
    before: Option<&EnvironmentSpec>,
    after: Option<&EnvironmentSpec>,
) -> Vec<SourceId> {
    let edges = |spec: Option<&EnvironmentSpec>| {
        let upstreams = spec.map_or_default(|spec| spec.get_upstreams(name));
        upstreams.into_iter().map(|upstream| Downstream { upstream, environment: name.clone() })
    };
    replace_index(tx, edges(before), edges(after));

    let subscriptions = |spec: Option<&EnvironmentSpec>| -> BTreeMap<String, Subscription> {
        spec.iter()
            .flat_map(|spec| spec.get_repo_subscriptions())
            .map(|s| (compute_fingerprint(&s), s))
            .collect()
    };
    let mut before = subscriptions(before);
    let after = subscriptions(after);
    for (id, subscription) in after {
        if before.remove(&id).is_none() {
            tx.put(&Source(subscription.get_source_id()));
            tx.enqueue_task(Task::DiscoverArtifacts(subscription.get_source_id()));
            tx.put(&Watch {
                environment: name.clone(),
                subscription,
                observation: Default::default(),
            });
        }
    }
    before.values().for_each(|removed| tx.delete(keys::watch_key(name, removed)));
    before.values().map(Subscription::get_source_id).collect()
}

/// Stops polling each of `sources` that has no watches. The caller must hold the apply lock.
pub async fn delete_unwatched_sources(
    engine: &Engine,
    sources: impl IntoIterator<Item = SourceId>,
) -> Result<(), StoreError> {
    let build_delete_tx = |source: SourceId| async move {
        let mut tx = Tx::default();
        if engine.store.query_first(&keys::watch_range(&source), 1).await?.is_empty() {
            tx.delete_task(&Task::DiscoverArtifacts(source.clone()));
            tx.delete(Source(source).get_key());
        }
        Ok::<_, StoreError>(tx)
    };
    let reads: Vec<_> = sources.into_iter().map(build_delete_tx).collect();
    let transactions: Vec<Tx> = stream::iter(reads).buffered(16).try_collect().await?;
    engine.commit_each(None, &transactions).await.map(drop)
}
