//! The Bookfile's configuration for one branch, with defaults applied.

use regex::{Captures, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{
    bookfile::{AppConfig, Bookfile, BranchConfig, Kustomize, Tools},
    metadata,
};
use crate::model::{Branch, Files, OperationError, RepoPath};

const MAX_PATTERN_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    /// Never empty, and no app's `output_directory` contains another's.
    pub apps: Vec<App>,
    pub pull_requests: Option<PullRequestBranch>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PullRequestBranch {
    /// `prs/bookkeeper/<target>`, with one pull request kept open.
    Shared,
    /// A branch and a pull request for each change.
    Unique,
}

#[derive(Debug, Clone, PartialEq)]
pub struct App {
    pub name: String,
    pub tool: Tool,
    /// The directory for the app's manifests on the rendered branch.
    pub output_directory: RepoPath,
    pub combine_manifests: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Tool {
    Kustomize { path: RepoPath, enable_helm: bool },
    Helm { release: String, chart: RepoPath, values: Vec<RepoPath> },
    Ytt { paths: Vec<RepoPath> },
}

impl Plan {
    /// Fails, naming the Bookfile, if that is invalid.
    pub fn for_branch(source: &Files, target: &Branch) -> Result<Self, OperationError> {
        let branch_context = BranchContext { branch: target, captures: None };
        match Bookfile::find(source)? {
            None => branch_context.build_plan(Vec::new(), None),
            Some((path, file)) => {
                Self::from_bookfile(file, branch_context).map_err(|error| error.with_context(path))
            }
        }
    }

    fn from_bookfile(
        file: Bookfile,
        mut branch_context: BranchContext,
    ) -> Result<Self, OperationError> {
        for (index, config) in file.branch_configs.into_iter().enumerate() {
            if branch_context
                .match_config(&config)
                .map_err(|f| f.with_context(format_args!("branchConfigs[{index}]")))?
            {
                let pull_requests = match (config.prs.enabled, config.prs.use_unique_branch_names) {
                    (false, _) => None,
                    (true, false) => Some(PullRequestBranch::Shared),
                    (true, true) => Some(PullRequestBranch::Unique),
                };
                return branch_context
                    .build_plan(config.app_configs.into_iter().collect(), pull_requests);
            }
        }
        branch_context.build_plan(Vec::new(), None)
    }
}

struct BranchContext<'a> {
    branch: &'a Branch,
    /// The capture groups of the entry's `pattern`.
    captures: Option<Captures<'a>>,
}

impl BranchContext<'_> {
    /// Whether `config` matches `branch`. Sets `captures` if `pattern` is evaluated.
    fn match_config(&mut self, config: &BranchConfig) -> Result<bool, OperationError> {
        if config.name.as_deref() == Some(self.branch.as_str()) {
            return Ok(true);
        }
        let Some(pattern) = &config.pattern else {
            let missing_name_error = || OperationError::terminal("`name` or `pattern` is required");
            return config.name.as_ref().map(|_| false).ok_or_else(missing_name_error);
        };
        let pattern = RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build();
        let pattern =
            pattern.map_err(|error| OperationError::terminal(format!("`pattern`: {error}")))?;
        self.captures = pattern.captures(self.branch.as_str());
        Ok(self.captures.is_some())
    }

    fn build_plan(
        &self,
        mut configs: Vec<(String, AppConfig)>,
        pull_requests: Option<PullRequestBranch>,
    ) -> Result<Plan, OperationError> {
        if configs.is_empty() {
            let tools = Tools { kustomize: Some(Kustomize::default()), ..Tools::default() };
            configs
                .push(("app".into(), AppConfig { config_management: tools, ..Default::default() }));
        }
        let mut apps: Vec<App> = Vec::new();
        for (name, config) in configs {
            let app = self
                .build_app(&name, config)
                .map_err(|f| f.with_context(format_args!("app {name}")))?;
            let overlaps = |other: &&App| {
                other.output_directory.contains(app.output_directory.as_str())
                    || app.output_directory.contains(other.output_directory.as_str())
            };
            if let Some(other) = apps.iter().find(overlaps) {
                return Err(OperationError::terminal(format!(
                    "apps {} and {name} have overlapping directories, {} and {}; give each a \
                     separate `outputPath`",
                    other.name, other.output_directory, app.output_directory
                )));
            }
            apps.push(app);
        }
        Ok(Plan { apps, pull_requests })
    }

    fn build_app(&self, name: &str, config: AppConfig) -> Result<App, OperationError> {
        let output_directory = self.resolve_path(config.output_path, name)?;
        if metadata::is_reserved(&output_directory) {
            return Err(OperationError::terminal(format!(
                "{output_directory} is reserved; choose another `outputPath`"
            )));
        }
        let branch = self.branch.as_str();
        let Tools { kustomize, helm, ytt } = config.config_management;
        let tool = match (kustomize, helm, ytt) {
            (Some(Kustomize { path, enable_helm }), None, None) => {
                Tool::Kustomize { path: self.resolve_path(path, branch)?, enable_helm }
            }
            (None, Some(helm), None) => Tool::Helm {
                release: helm.release_name,
                chart: self.resolve_path(helm.chart_path, "base")?,
                values: self
                    .resolve_paths(helm.values_paths, &[&format!("{branch}/values.yaml")])?,
            },
            (None, None, Some(ytt)) => {
                Tool::Ytt { paths: self.resolve_paths(ytt.paths, &["base", branch])? }
            }
            _ => {
                return Err(OperationError::terminal(
                    "`configManagement` needs exactly one of `kustomize`, `helm` and `ytt`; for \
                     the defaults, write `configManagement: {kustomize: {}}`",
                ));
            }
        };
        Ok(App {
            name: name.to_owned(),
            tool,
            output_directory,
            combine_manifests: config.combine_manifests,
        })
    }

    fn resolve_paths(
        &self,
        configured: Vec<String>,
        defaults: &[&str],
    ) -> Result<Vec<RepoPath>, OperationError> {
        if configured.is_empty() {
            return defaults.iter().map(|default| self.resolve_path(None, default)).collect();
        }
        configured.into_iter().map(|path| self.resolve_path(Some(path), "")).collect()
    }

    fn resolve_path(
        &self,
        configured: Option<String>,
        default: &str,
    ) -> Result<RepoPath, OperationError> {
        let path = match configured.filter(|path| !path.is_empty()) {
            Some(template) => self.expand_template(&template)?,
            None => default.to_owned(),
        };
        path.parse().map_err(|invalid| OperationError::terminal(format!("{invalid}")))
    }

    fn expand_template(&self, template: &str) -> Result<String, OperationError> {
        let mut fragments = template.split("${");
        let mut path = fragments.next().unwrap_or_default().to_owned();
        for fragment in fragments {
            let expanded = fragment.split_once('}').and_then(|(number, rest)| {
                let group = self.captures.as_ref()?.iter().nth(number.parse().ok()?)?;
                Some([group.map_or_default(|group| group.as_str()), rest])
            });
            path.extend(expanded.ok_or_else(|| {
                OperationError::terminal(format!(
                    "{template:?} uses a group that the entry's `pattern` does not have; ${{0}} is \
                     the whole match and ${{1}} the first group"
                ))
            })?);
        }
        Ok(path)
    }
}
