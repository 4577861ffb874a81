//! Builds a sample state for testing an environment's mechanisms before it has a real state.

use std::collections::HashSet;

use super::Doctor;
use crate::{
    domain::selection::DiscoveryResult,
    engine::{
        commands::error::CommandError,
        discovery::{ReadPurpose, SourceReader, format_source},
    },
    model::{Artifact, EnvName, EnvironmentRecord, Image, State, Subscription},
    store::keys,
};

impl Doctor<'_> {
    /// Returns a state with one artifact per subscription of the environment and its transitive
    /// upstreams, and a description of a missing input, if any.
    pub(super) async fn build_sample_state(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<(State, Option<String>), CommandError> {
        let engine = self.context.engine;
        let mut artifacts = Vec::new();
        let mut missing_input = None;
        let mut pending = vec![record.name.clone()];
        let mut visited = HashSet::new();
        while let Some(name) = pending.pop() {
            let Some(ancestor) = engine.load_environment(&name).await? else {
                missing_input = Some(format!("{name} does not exist"));
                continue;
            };
            pending.extend(
                ancestor
                    .get_upstreams()
                    .into_iter()
                    .filter(|upstream| visited.insert(upstream.clone())),
            );
            for subscription in ancestor.spec.get_repo_subscriptions() {
                match self.get_sample_artifact(&name, &subscription).await? {
                    Some(artifact) => artifacts.push(artifact),
                    None => {
                        missing_input =
                            Some(format!("{} gives nothing", format_source(&subscription)))
                    }
                }
            }
        }
        Ok((State::new(artifacts, engine.now()), missing_input))
    }

    async fn get_sample_artifact(
        &self,
        name: &EnvName,
        subscription: &Subscription,
    ) -> Result<Option<Artifact>, CommandError> {
        let engine = self.context.engine;
        let watch = engine
            .store
            .get(&keys::watch_key(name, subscription))
            .await?
            .ok_or(CommandError::Conflict)?
            .value;
        if let Some(observed) = watch.observation.artifact() {
            return Ok(Some(observed.clone()));
        }
        // Images are only written, so a placeholder suffices. Commits and charts are also read.
        if let Subscription::Image(image) = subscription {
            let digest = format!("sha256:{:064}", 0).parse().expect("64 hex digits");
            let repo_url = image.repo_url.clone();
            let tag = "0.0.0".to_owned();
            return Ok(Some(Artifact::Image(Image { repo_url, tag, digest })));
        }
        let connection = self.clients.find_subscription_connection(&name.namespace, subscription);
        let mut reader = SourceReader::new(
            engine,
            &self.clients,
            connection,
            ReadPurpose::Explain { environment: &watch.environment },
            [&watch],
        );
        Ok(match self.run_with_deadline(reader.get_result(&watch)).await {
            Ok(DiscoveryResult::Selected(selected)) => Some(selected.artifact),
            // The subscribing environment's own check reports the cause.
            _ => None,
        })
    }
}
