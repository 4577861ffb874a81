//! Fake Argo CD: the applications API, and a controller that advances only when stepped.
//!
//! A sync takes four steps: queued by the request, running, finished with the previous release's
//! health, and reconciled. Applications are named `namespace/name`.

mod api;
mod controller;
mod objects;
mod resolver;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use controller::{Cluster, ManagedApp};
use jiff::Timestamp;
pub use resolver::{ResolvedSource, create_git_resolver};
use serde_json::{Value, json};

use crate::Server;

/// The only bearer token that is accepted.
pub const TOKEN: &str = "argocd-fake-token";

/// An entry of `source` or `sources`.
pub fn build_git_source(repo_url: &str, target_revision: &str, path: &str) -> Value {
    json!({ "repoURL": repo_url, "path": path, "targetRevision": target_revision })
}

/// An Application manifest. By default, auto-sync is off and no environment is authorized.
#[derive(Debug, Clone)]
pub struct App(pub Value);

impl App {
    pub fn new(name: &str, source: Value) -> Self {
        Self::with_source_field(name, "source", source)
    }

    pub fn with_sources(name: &str, sources: impl IntoIterator<Item = Value>) -> Self {
        Self::with_source_field(name, "sources", sources.into_iter().collect())
    }

    fn with_source_field(name: &str, field: &str, sources: Value) -> Self {
        let (namespace, name) =
            name.split_once('/').expect("name must have the form namespace/name");
        let destination = json!({ "name": "in-cluster", "namespace": "default" });
        Self(json!({
            "metadata": { "name": name, "namespace": namespace },
            "spec": { field: sources, "destination": destination, "project": "default" },
        }))
    }

    /// Authorizes `environment`, given as `namespace/name`, to deploy the application.
    pub fn authorize(self, environment: &str) -> Self {
        self.annotate("towpath/authorized-env", &environment.replace('/', ":"))
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn with_auto_sync(self) -> Self {
        self.with_auto_sync_policy(json!({}))
    }

    /// Enables auto-sync with a `policy` such as `{"prune": true, "selfHeal": true}`.
    pub fn with_auto_sync_policy(mut self, policy: Value) -> Self {
        self.0["spec"]["syncPolicy"]["automated"] = policy;
        self
    }
}

/// A failure mode of the manifests that match [`ArgoCd::inject_fault`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AppFault {
    Degraded,
    Progressing,
    /// Paused deliberately, as an Argo Rollouts canary is.
    Suspended,
    /// The sync fails, after its retries, and applies nothing.
    SyncFails,
    /// The sync applies the manifests, then blocks until it is terminated.
    SyncHangs,
}

/// Which of two overlapping edits of an application is written last. The other edit is lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LastWriter {
    Patch,
    Concurrent,
}

pub struct ArgoCd {
    server: Server,
    cluster: Arc<Mutex<Cluster>>,
}

impl ArgoCd {
    /// `resolver` returns a source's current revision and manifests; see [`create_git_resolver`].
    /// The source's `kustomize` and `helm` settings are appended to those manifests.
    pub async fn start(
        resolver: impl Fn(&Value) -> Result<ResolvedSource, String> + Send + 'static,
        clock: impl Fn() -> Timestamp + Send + 'static,
    ) -> Self {
        Self::start_at(0, resolver, clock).await
    }

    /// Listens on loopback `port`. See [`Server::start_at`].
    pub async fn start_at(
        port: u16,
        resolver: impl Fn(&Value) -> Result<ResolvedSource, String> + Send + 'static,
        clock: impl Fn() -> Timestamp + Send + 'static,
    ) -> Self {
        let context = controller::ControllerContext {
            resolver: Box::new(resolver),
            clock: Box::new(clock),
            faults: Vec::new(),
            denied_permissions: Vec::new(),
            project: json!({
                "destinations": [{"server": "*", "namespace": "*"}],
                "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
            }),
        };
        let cluster = Arc::new(Mutex::new(Cluster { context, apps: BTreeMap::new() }));
        Self {
            server: Server::start_at(port, |_| api::build_router(cluster.clone())).await,
            cluster,
        }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    /// Adds an application that has been compared but never synced.
    pub fn add_app(&self, app: App) {
        self.lock_cluster().add_app(app.0, false);
    }

    /// Adds an application whose live manifests already match its sources.
    pub fn add_deployed_app(&self, app: App) {
        self.lock_cluster().add_app(app.0, true);
    }

    /// Restores saved results of [`Self::get_app`] and [`Self::get_live_manifests`].
    pub fn restore_app(&self, app: App, live_manifests: String) {
        self.lock_cluster().add_app_with_manifests(app.0, Some(live_manifests));
    }

    pub fn list_app_names(&self) -> Vec<String> {
        self.lock_cluster().apps.keys().cloned().collect()
    }

    pub fn remove_app(&self, app: &str) {
        self.lock_cluster().apps.remove(app);
    }

    /// Advances every application by one step, and returns whether any changed. An idle application
    /// detects new commits only on a refresh, or three minutes after its last comparison.
    pub fn step(&self) -> bool {
        self.lock_cluster().step()
    }

    /// Steps until no application changes, and returns whether any did.
    pub fn run_until_idle(&self) -> bool {
        let has_changed = self.step();
        while has_changed && self.step() {}
        has_changed
    }

    /// Compares every application with its sources now, as Argo CD's own poll does.
    pub fn reconcile_all(&self) {
        let Cluster { context, apps } = &mut *self.lock_cluster();
        apps.values_mut().for_each(|app| app.reconcile(context));
    }

    /// Steps every `interval` until this fake is dropped.
    pub fn run_in_background(&self, interval: Duration) {
        let cluster = Arc::downgrade(&self.cluster);
        tokio::spawn(async move {
            while cluster.upgrade().map(|cluster| cluster.lock().unwrap().step()).is_some() {
                tokio::time::sleep(interval).await;
            }
        });
    }

    /// From the next step on, applies `fault` to manifests that contain `text`.
    pub fn inject_fault(&self, text: &str, fault: AppFault) {
        self.update_faults(|faults| faults.push((text.to_owned(), fault)));
    }

    pub fn clear_faults(&self) {
        self.update_faults(Vec::clear);
    }

    fn update_faults(&self, change: impl FnOnce(&mut Vec<(String, AppFault)>)) {
        let mut cluster = self.lock_cluster();
        change(&mut cluster.context.faults);
        cluster.apps.values_mut().for_each(|app| app.needs_reconcile = true);
    }

    /// Merges `fields` into the live `object`, given as `Kind/name`. They persist across syncs.
    pub fn set_live_fields(&self, app: &str, object: &str, fields: Value) {
        self.with_app(app, |app| app.overlays.insert(object.to_owned(), fields));
    }

    /// Reports `permission`, such as `applications, sync`, as denied for the token.
    pub fn deny_permission(&self, permission: &str) {
        self.lock_cluster().context.denied_permissions.push(permission.to_owned());
    }

    /// Sets the `spec` that the API returns for every AppProject. Syncs do not enforce it.
    pub fn set_project(&self, spec: Value) {
        self.lock_cluster().context.project = spec;
    }

    /// Blocks manual and automatic syncs.
    pub fn close_sync_window(&self, app: &str) {
        self.with_app(app, |app| app.is_window_closed = true);
    }

    pub fn open_sync_window(&self, app: &str) {
        self.with_app(app, |app| (app.is_window_closed, app.needs_reconcile) = (false, true));
    }

    /// From now on, the next step or refresh undoes any change to the spec.
    pub fn set_application_set_owner(&self, app: &str, set_name: &str) {
        self.with_app(app, |app| {
            let owner = json!({ "kind": "ApplicationSet", "name": set_name, "controller": true });
            app.edit(|json| json["metadata"]["ownerReferences"] = json!([owner]));
            app.template_spec = Some(app.json["spec"].clone());
        });
    }

    /// Edits the application directly, as kubectl would.
    pub fn edit_app(&self, app: &str, edit: impl FnOnce(&mut Value)) {
        self.with_app(app, |app| app.edit(edit));
    }

    /// Applies `edit` just before the next request that contains `needle`. Replaces the rule set by
    /// [`Server::fail_when`].
    pub fn edit_before_request(
        &self,
        needle: &'static str,
        app: &str,
        edit: impl FnOnce(&mut Value) + Send + 'static,
    ) {
        let cluster = self.cluster.clone();
        let app = app.to_owned();
        let mut pending_edit = Some(edit);
        self.server.fail_when(move |request| {
            let edit = pending_edit.take_if(|_| request.contains(needle))?;
            cluster.lock().unwrap().apps.get_mut(&app)?.edit(edit);
            None
        });
    }

    /// Applies `concurrent_edit` to the version of the application that the next PATCH reads.
    pub fn race_next_patch(
        &self,
        app: &str,
        last_writer: LastWriter,
        concurrent_edit: impl FnOnce(&mut Value) + Send + 'static,
    ) {
        self.with_app(app, |app| {
            app.concurrent_edit = Some((last_writer, Box::new(concurrent_edit)))
        });
    }

    /// The application as the API returns it.
    pub fn get_app(&self, app: &str) -> Value {
        self.with_app(app, |app| app.json.clone())
    }

    /// The manifests applied in the cluster, regardless of the status. Empty before the first sync.
    pub fn get_live_manifests(&self, app: &str) -> String {
        self.with_app(app, |app| app.live_manifests.clone().unwrap_or_default())
    }

    /// The number of sync requests that the API accepted. Automatic syncs are not counted.
    pub fn count_sync_requests(&self, app: &str) -> usize {
        self.with_app(app, |app| app.sync_request_count)
    }

    fn with_app<T>(&self, app: &str, action: impl FnOnce(&mut ManagedApp) -> T) -> T {
        action(
            self.lock_cluster().apps.get_mut(app).unwrap_or_else(|| panic!("no application {app}")),
        )
    }

    fn lock_cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().unwrap()
    }
}
