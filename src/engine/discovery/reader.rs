//! One read of one source through one Connection. Requests and selections are memoized.

use std::{collections::HashMap, sync::Arc};

use tokio::time::{Instant, timeout_at};

use super::{git::GitSource, oci::OciSource};
use crate::{
    clients::{
        git::RefQuery,
        registry::{ChartIndex, Registry},
    },
    domain::selection::{
        DiscoveryResult, InspectedTags, SelectedArtifact, Selection, SelectionRules, SourceBlocks,
        decode_oci_chart_version, get_baseline, select_tag,
    },
    engine::{Engine, client_factory::ClientFactory},
    model::{
        Artifact, Chart, ChartSubscription, Connection, EnvName, Observation, OperationError,
        Subscription, TagVerdict, Watch, compute_fingerprint,
    },
    store::Lease,
};

/// Why a source is read, which determines the request budget and what is persisted.
#[derive(Clone, Copy)]
pub enum ReadPurpose<'a> {
    /// Persists image metadata in the catalog.
    Discover { lease: &'a Lease, scan_deadline: Instant },
    /// Pulls no manifest: an unknown image already counts as a change.
    Poll,
    /// Returns the verdict of every candidate, with remedies for `environment`.
    Explain { environment: &'a EnvName },
}

pub struct DiscoveryReport {
    pub result: DiscoveryResult,
    /// Set only for [`ReadPurpose::Explain`].
    pub verdicts: Vec<TagVerdict>,
    pub warning: Option<String>,
}

impl From<DiscoveryResult> for DiscoveryReport {
    fn from(result: DiscoveryResult) -> Self {
        Self { result, verdicts: Vec::new(), warning: None }
    }
}

#[derive(Clone, Copy)]
pub(super) struct ReadContext<'a> {
    pub engine: &'a Engine,
    pub clients: &'a ClientFactory<'a>,
    pub connection: Option<&'a Connection>,
    pub purpose: ReadPurpose<'a>,
}

impl ReadContext<'_> {
    pub async fn get_registry(&self) -> Result<Arc<Registry>, OperationError> {
        self.clients.get_registry(self.connection).await
    }

    /// Builds the report for `selection`. `selected` is the artifact of its top candidate.
    pub fn build_report(
        &self,
        source: &str,
        selection: &Selection,
        selected: Option<SelectedArtifact>,
    ) -> DiscoveryReport {
        let prefix_source = |reason: String| format!("{source}: {reason}");
        let mut report = DiscoveryReport::from(match (selected, selection.explain_withheld()) {
            (Some(selected), _) => selected.into(),
            (None, Some(reason)) => DiscoveryResult::Withheld(prefix_source(reason)),
            (None, None) if selection.is_decided() => {
                DiscoveryResult::NoMatch(prefix_source(selection.explain_no_match()))
            }
            (None, None) => DiscoveryResult::Incomplete(prefix_source(format!(
                "{} tags are still to be inspected",
                selection.list_uninspected().len()
            ))),
        });
        if let ReadPurpose::Explain { environment } = self.purpose {
            report.verdicts = selection.explain_verdicts(environment);
            report.warning = selection.get_ordering_warning();
        }
        report
    }
}

pub struct SourceReader<'a> {
    context: ReadContext<'a>,
    deadline: Option<Instant>,
    git: GitSource,
    oci: OciSource,
    chart_index: Option<Result<Arc<ChartIndex>, OperationError>>,
    /// Keyed by a fingerprint of all inputs of the result.
    result_cache: HashMap<String, Result<DiscoveryResult, OperationError>>,
}

impl<'a> SourceReader<'a> {
    /// `watches` must include every watch that the reader will be queried for.
    pub fn new<'w>(
        engine: &'a Engine,
        clients: &'a ClientFactory<'a>,
        connection: Option<&'a Connection>,
        purpose: ReadPurpose<'a>,
        watches: impl IntoIterator<Item = &'w Watch>,
    ) -> Self {
        let mut ref_query = RefQuery::default();
        for watch in watches {
            if let Subscription::Git(git) = &watch.subscription {
                ref_query.tags |= git.semver_constraint.is_some();
                ref_query.default_branch |= git.semver_constraint.is_none() && git.branch.is_none();
                ref_query.branches.extend(git.branch.clone());
            }
        }
        ref_query.branches.sort_unstable();
        ref_query.branches.dedup();
        Self {
            context: ReadContext { engine, clients, connection, purpose },
            deadline: None,
            git: GitSource::new(ref_query),
            oci: OciSource::default(),
            chart_index: None,
            result_cache: HashMap::new(),
        }
    }

    pub fn with_deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Memoized by subscription and previous observation.
    pub async fn get_result(&mut self, watch: &Watch) -> Result<DiscoveryResult, OperationError> {
        let Observation {
            artifact,
            min_rank,
            head,
            listing_fingerprint: listing,
            reset_requested,
            ..
        } = &watch.observation;
        let key = compute_fingerprint(&(
            &watch.subscription,
            artifact,
            min_rank,
            head,
            listing,
            reset_requested,
        ));
        if let Some(cached) = self.result_cache.get(&key) {
            return cached.clone();
        }
        let result = self.discover_artifacts(watch).await.map(|report| report.result);
        self.result_cache.entry(key).or_insert(result).clone()
    }

    pub async fn discover_artifacts(
        &mut self,
        watch: &Watch,
    ) -> Result<DiscoveryReport, OperationError> {
        let context = self.context;
        let deadline = self.deadline;
        let source = format_source(&watch.subscription);
        let all_blocks = &context.clients.settings.rules.blocks;
        let blocks = SourceBlocks::new(all_blocks, &watch.subscription.get_source_id());
        let mut previous = get_baseline(&watch.observation);
        let was_blocked = blocks.clear_blocked_selection(&mut previous);
        let discovery = async {
            match &watch.subscription {
                Subscription::Git(git) => {
                    self.git.discover_artifacts(context, git, &previous, &blocks).await
                }
                Subscription::Image(image) => {
                    self.oci.discover_artifacts(context, image, &previous, &blocks).await
                }
                Subscription::Chart(chart) => {
                    self.discover_chart(&source, chart, &previous, &blocks).await
                }
            }
        };
        let timed_out = || OperationError::transient(format!("reading {source} timed out"));
        let mut report = match deadline {
            Some(at) if at <= Instant::now() => Err(timed_out()),
            Some(at) => timeout_at(at, discovery).await.map_err(|_| timed_out())?,
            None => discovery.await,
        }?;
        if let DiscoveryResult::Selected(selected) = &mut report.result {
            selected.replaces_blocked = was_blocked;
        }
        Ok(report)
    }

    async fn discover_chart(
        &mut self,
        source: &str,
        subscription: &ChartSubscription,
        previous: &Observation,
        blocks: &SourceBlocks<'_>,
    ) -> Result<DiscoveryReport, OperationError> {
        let ChartSubscription { registry_url, name, .. } = subscription;
        let context = self.context;
        let repo = registry_url.get_oci_repository(name.as_str());
        let tags = match &repo {
            Some(Ok(repo)) => self.oci.list_tags(context, repo).await?,
            Some(Err(error)) => return Err(OperationError::terminal(error.to_string())),
            None => {
                let fetch_index =
                    async { context.get_registry().await?.fetch_chart_index(registry_url).await };
                get_or_init(&mut self.chart_index, fetch_index).await?.list_versions(name).into()
            }
        };
        let rules = SelectionRules::from_chart(subscription);
        let build_artifact = |tag: &str| {
            let version =
                if repo.is_some() { decode_oci_chart_version(tag) } else { tag.to_owned() };
            Artifact::Chart(Chart {
                registry_url: registry_url.clone(),
                name: name.clone(),
                version,
            })
        };
        let is_blocked = |tag: &str| blocks.contains(&build_artifact(tag));
        let selection = select_tag(
            &rules,
            &tags,
            &InspectedTags::new(),
            previous.min_rank.as_ref(),
            is_blocked,
        );
        let selected = (selection.get_selected_rank())
            .map(|rank| SelectedArtifact::new(build_artifact(&rank.tag), Some(rank)));
        Ok(context.build_report(source, &selection, selected))
    }
}

/// Formats the repository or chart as the user wrote it.
pub fn format_source(subscription: &Subscription) -> String {
    match subscription {
        Subscription::Git(git) => git.repo_url.to_string(),
        Subscription::Image(image) => image.repo_url.to_string(),
        Subscription::Chart(chart) => format!("chart {} in {}", chart.name, chart.registry_url),
    }
}

/// Runs `init` unless `slot` contains its result. Errors are cached too, to avoid repeat requests.
pub(super) async fn get_or_init<T: Clone>(
    slot: &mut Option<T>,
    init: impl Future<Output = T>,
) -> T {
    match slot {
        Some(cached) => cached.clone(),
        None => slot.insert(init.await).clone(),
    }
}
