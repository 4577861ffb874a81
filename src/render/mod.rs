//! Runs `helm`, `kustomize` and `ytt` to render a repository's files into manifests.
//!
//! A repository's contents are untrusted. Input that would make a tool access the network, run
//! another program or read outside the tree is rejected before the tool starts.

mod guard;
mod local;
mod process;
#[cfg(test)]
mod tests;
mod tree;
mod wire;

use async_trait::async_trait;

pub use self::local::LocalRenderer;
pub use crate::edit::bookkeeper::Output;
use crate::{
    edit::bookkeeper::{Plan, Tool},
    model::{Files, OperationError},
};

#[async_trait]
pub trait Renderer: Send + Sync {
    /// Renders every app. The error lists each failed app with the tool's error message.
    async fn render(&self, job: RenderJob) -> Result<Output, OperationError>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct RenderJob {
    /// The name and tool of each app.
    apps: Vec<(String, Tool)>,
    source: Files,
}

impl RenderJob {
    /// `source` is a commit's whole tree.
    pub fn new(plan: &Plan, source: Files) -> Self {
        let apps = plan.apps.iter().map(|app| (app.name.clone(), app.tool.clone())).collect();
        Self { apps, source }
    }

    pub fn source(&self) -> &Files {
        &self.source
    }
}
