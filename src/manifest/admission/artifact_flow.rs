//! Validates each environment's mechanisms against its pipeline's subscriptions.

use std::collections::HashMap;

use super::{
    ProblemCollector, enumerate_with_paths,
    mechanisms::{CHART_FORBIDDEN, CHART_REQUIRED},
    parts::{iter_app_updates, iter_git_updates},
    pipeline::{PipelineNode, Pipelines, SubscriptionKey},
};
use crate::model::{
    BranchUpdate, ChartName, ChartRegistry, GitRepoUpdate, ImageRepo, SourceUpdate,
};

pub(super) fn check_artifact_flow(pipelines: &Pipelines, collector: &mut ProblemCollector) {
    let mut writers: HashMap<_, Vec<BranchWriter>> = HashMap::new();
    // Each part is a separate writer, because it applies only its own edits.
    let parts = pipelines.nodes.iter().flat_map(|node| node.parts.iter().map(move |p| (node, p)));
    for (node, part) in parts {
        let mut checker = FlowChecker {
            pipelines,
            node,
            collector,
            branches: part.mechanisms.group_updates_by_branch(),
        };
        for (field, entry) in iter_git_updates(part) {
            checker.check_git_update(&field, entry);
            let is_first = |update: &&BranchUpdate| std::ptr::eq(update.entries[0], entry);
            if let Some(update) = checker.branches.iter().find(is_first).cloned() {
                let writer = checker.check_branch(&field, &update);
                writers.entry((update.repo, update.branch)).or_default().push(writer);
            }
        }
        for (field, app) in iter_app_updates(part) {
            for (field, source) in
                enumerate_with_paths(format!("{field}.sourceUpdates"), &app.source_updates)
            {
                checker.check_source_update(&field, source);
            }
        }
    }
    let mut shared_branches: Vec<_> =
        writers.into_iter().filter(|(_, branch_writers)| branch_writers.len() > 1).collect();
    shared_branches.sort_by_key(|(branch, _)| *branch);
    for (_, writers) in shared_branches {
        reject_overwrites(&writers, pipelines, collector);
    }
}

/// An environment that writes a branch.
struct BranchWriter<'a> {
    node: &'a PipelineNode<'a>,
    field: String,
    /// Why it replaces the branch's tree, if it does.
    replace_reason: Option<&'static str>,
}

fn reject_overwrites(
    writers: &[BranchWriter],
    pipelines: &Pipelines,
    collector: &mut ProblemCollector,
) {
    let remedy = "give each a separate branch";
    let stored_replacer = writers.iter().find(|w| w.replace_reason.is_some() && !w.node.is_input);
    for (index, writer) in writers.iter().enumerate() {
        let message = match (writer.replace_reason, stored_replacer) {
            (Some(reason), _) => {
                let other = match writers[usize::from(index == 0)].node {
                    node if std::ptr::eq(node, writer.node) => {
                        "another instance or prereqs".to_owned()
                    }
                    other => other.environment.get_name().to_string(),
                };
                format!("is also written by {other}, and {reason} would replace its tree; {remedy}")
            }
            (None, Some(replacer)) if writer.node.is_input => {
                let other = replacer.node.environment.get_name();
                format!("has its whole tree replaced by {other}; {remedy}")
            }
            _ => continue,
        };
        pipelines.add_problem(writer.node, &writer.field, message, collector);
    }
}

struct FlowChecker<'a, 'f, 'm> {
    pipelines: &'a Pipelines<'a>,
    node: &'a PipelineNode<'a>,
    branches: Vec<BranchUpdate<'a>>,
    collector: &'f mut ProblemCollector<'m>,
}

impl<'a> FlowChecker<'a, '_, '_> {
    fn is_subscribed(&self, key: SubscriptionKey) -> bool {
        self.pipelines.is_subscribed(self.node, &key)
    }

    fn can_receive(&self, key: SubscriptionKey) -> bool {
        self.pipelines.can_receive(self.node, &key)
    }

    fn add_problem(&mut self, field: &str, message: impl std::fmt::Display) {
        self.pipelines.add_problem(self.node, field, message, self.collector);
    }

    fn require_artifact(
        &mut self,
        field: &str,
        key: SubscriptionKey,
        name: impl std::fmt::Display,
    ) {
        if !self.can_receive(key) {
            let remedy = "subscribe to it here or upstream, or correct the name";
            self.add_problem(field, format!("{name} can never reach this environment; {remedy}"));
        }
    }

    fn require_image(&mut self, field: &str, image: &ImageRepo) {
        self.require_artifact(
            field,
            SubscriptionKey::Image(image.clone()),
            format_args!("image {image}"),
        );
    }

    fn require_chart(&mut self, field: &str, registry: &ChartRegistry, name: &ChartName) {
        let chart = SubscriptionKey::Chart(registry.clone(), name.clone());
        self.require_artifact(field, chart, format_args!("chart {name} of {registry}"));
    }

    fn check_git_update(&mut self, field: &str, entry: &GitRepoUpdate) {
        if let Some(kustomize) = &entry.kustomize {
            for (field, target) in
                enumerate_with_paths(format!("{field}.kustomize.images"), &kustomize.images)
            {
                self.require_image(&format!("{field}.image"), &target.image);
            }
        }
        if let Some(helm) = &entry.helm {
            for (field, target) in
                enumerate_with_paths(format!("{field}.helm.images"), &helm.images)
            {
                self.require_image(&format!("{field}.image"), &target.image);
            }
            for (field, chart) in enumerate_with_paths(format!("{field}.helm.charts"), &helm.charts)
            {
                self.require_chart(&field, &chart.registry_url, &chart.name);
            }
        }
        for (field, module) in
            enumerate_with_paths(format!("{field}.terraform.modules"), entry.get_modules())
        {
            let repo = &module.source.repo;
            let name = format_args!("a commit of {repo} (put a subdirectory after //)");
            self.require_artifact(
                &format!("{field}.source"),
                SubscriptionKey::Commit(repo.clone()),
                name,
            );
        }
    }

    /// `entry` is the path of the first entry for the branch.
    fn check_branch(&mut self, entry: &str, update: &BranchUpdate) -> BranchWriter<'a> {
        let repo = update.repo;
        let branch = update.branch;
        let field = format!("{entry}.writeBranch");
        if self.is_subscribed(SubscriptionKey::Branch(repo.clone(), Some(branch.clone()))) {
            self.add_problem(
                &field,
                format!(
                    "the pipeline subscribes to {branch}, so each promotion would start another; \
                 write to another branch"
                ),
            );
        } else if matches!(branch.as_str(), "main" | "master")
            && self.is_subscribed(SubscriptionKey::Branch(repo.clone(), None))
        {
            self.add_problem(
                &field,
                format!(
                    "the pipeline subscribes to tags or to the default branch, which may be {branch}; \
                 write to another branch, or name the subscription's branch"
                ),
            );
        }

        let replace_reason = if update.is_rendered() {
            Some("rendering")
        } else if self.is_subscribed(SubscriptionKey::Commit(repo.clone())) {
            Some("copying the subscribed commit")
        } else {
            update.get_read_branch().map(|_| "copying readBranch")
        };
        let has_edits = update
            .entries
            .iter()
            .any(|e| e.kustomize.is_some() || e.helm.is_some() || e.terraform.is_some());
        if replace_reason.is_none() && !has_edits && !self.is_subscribed(SubscriptionKey::Unknown) {
            self.add_problem(
                entry,
                "has nothing to write; add kustomize, helm, bookkeeper, terraform or readBranch, \
                                or subscribe to this repository",
            );
        }
        BranchWriter { node: self.node, field, replace_reason }
    }

    fn check_source_update(&mut self, field: &str, source: &SourceUpdate) {
        if let Some(kustomize) = &source.kustomize {
            for (field, image) in
                enumerate_with_paths(format!("{field}.kustomize.images"), &kustomize.images)
            {
                self.require_image(&field, image);
            }
        }
        if let Some(helm) = &source.helm {
            for (field, target) in
                enumerate_with_paths(format!("{field}.helm.images"), &helm.images)
            {
                self.require_image(&format!("{field}.image"), &target.image);
            }
        }

        // An https:// URL may be a Git repository or a chart registry; infer it from the pipeline.
        let repo = source.repo_url.as_git();
        let registry = source.repo_url.as_chart_registry();
        let written_branch_count =
            self.branches.iter().filter(|u| Some(u.repo) == repo.as_ref()).count();
        let is_git = written_branch_count > 0
            || repo.clone().is_some_and(|r| self.is_subscribed(SubscriptionKey::Commit(r)));
        let is_chart_registry =
            registry.clone().is_some_and(|r| self.is_subscribed(SubscriptionKey::AnyChart(r)));
        let chart_field = format!("{field}.chart");
        match (&source.chart, repo, registry) {
            (Some(_), ..) if is_git && !is_chart_registry => {
                self.add_problem(&chart_field, CHART_FORBIDDEN)
            }
            (None, ..) if is_chart_registry && !is_git => {
                self.add_problem(&chart_field, CHART_REQUIRED)
            }
            _ if !source.update_target_revision => {}
            (Some(chart), _, Some(registry)) => self.require_chart(&chart_field, &registry, chart),
            (None, Some(repo), _) if written_branch_count != 1 => {
                let name = format!("a commit of {repo}");
                self.require_artifact(
                    &format!("{field}.updateTargetRevision"),
                    SubscriptionKey::Commit(repo),
                    name,
                );
            }
            _ => {}
        }
    }
}
