//! The application controller: comparison, auto-sync and operations.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{AppFault, LastWriter, ResolvedSource};

const POLL_SECONDS: i64 = 180;
const AUTO_SYNC_RETRIES: u64 = 5;

type Resolver = Box<dyn Fn(&Value) -> Result<ResolvedSource, String> + Send>;
type Edit = Box<dyn FnOnce(&mut Value) + Send>;

pub(super) struct Cluster {
    pub context: ControllerContext,
    pub apps: BTreeMap<String, ManagedApp>,
}

/// Controller state that all applications share.
pub(super) struct ControllerContext {
    pub resolver: Resolver,
    pub clock: Box<dyn Fn() -> Timestamp + Send>,
    pub faults: Vec<(String, AppFault)>,
    /// Permissions reported as denied for the token, such as `applications, sync`.
    pub denied_permissions: Vec<String>,
    /// The spec of every AppProject.
    pub project: Value,
}

pub(super) struct RenderOutput {
    pub revisions: Vec<String>,
    pub manifests: String,
}

#[derive(Default)]
pub(super) struct ManagedApp {
    pub json: Value,
    pub live_manifests: Option<String>,
    pub needs_reconcile: bool,
    pub is_window_closed: bool,
    pub sync_request_count: usize,
    /// The spec that the owning ApplicationSet restores.
    pub template_spec: Option<Value>,
    pub concurrent_edit: Option<(LastWriter, Edit)>,
    /// The manifests of the last comparison.
    pub compared_manifests: Option<String>,
    /// Fields that controllers added to live objects, by `Kind/name`.
    pub overlays: BTreeMap<String, Value>,
    resource_version: u64,
    /// The latest timestamp in the status, in Unix seconds.
    last_event_at: i64,
    polled_at: i64,
}

impl Cluster {
    pub fn add_app(&mut self, json: Value, is_deployed: bool) {
        let live_manifests = is_deployed
            .then(|| self.context.render_sources(&get_sources(&json["spec"])).unwrap().manifests);
        self.add_app_with_manifests(json, live_manifests);
    }

    pub fn add_app_with_manifests(&mut self, json: Value, live_manifests: Option<String>) {
        let text = |field: &str| json["metadata"][field].as_str().unwrap();
        let name = format!("{}/{}", text("namespace"), text("name"));
        let mut app = ManagedApp { json, live_manifests, ..ManagedApp::default() };
        app.reconcile(&self.context);
        self.apps.insert(name, app);
    }

    pub fn step(&mut self) -> bool {
        self.apps
            .values_mut()
            .map(|app| app.step(&self.context))
            .filter(|has_changed| *has_changed)
            .count()
            > 0
    }
}

impl ControllerContext {
    pub fn render_sources(&self, sources: &[Value]) -> Result<RenderOutput, String> {
        let mut rendered = RenderOutput { revisions: Vec::new(), manifests: String::new() };
        for source in sources {
            let ResolvedSource { revision, manifests } = (self.resolver)(source)?;
            rendered.revisions.push(revision);
            rendered.manifests += &manifests;
            for file in source["helm"]["valueFiles"].as_array().into_iter().flatten() {
                rendered.manifests += &self.read_ref_file(file, sources)?.unwrap_or_default();
            }
            for settings in ["kustomize", "helm"].iter().filter_map(|tool| source.get(tool)) {
                rendered.manifests += &format!("---\n{settings}\n");
            }
        }
        Ok(rendered)
    }

    /// Reads `$name/path` from the source whose `ref` is `name`.
    fn read_ref_file(&self, file: &Value, sources: &[Value]) -> Result<Option<String>, String> {
        let reference = file.as_str().and_then(|file| file.strip_prefix('$')?.split_once('/'));
        let Some((name, path)) = reference else { return Ok(None) };
        let ref_source = sources.iter().find(|source| source["ref"] == name);
        let mut ref_source = ref_source.ok_or(format!("no source has ref {name}"))?.clone();
        ref_source["path"] = path.into();
        Ok(Some((self.resolver)(&ref_source)?.manifests))
    }

    fn has_fault(&self, fault: AppFault, manifests: &str) -> bool {
        self.faults.iter().any(|(text, kind)| *kind == fault && manifests.contains(text))
    }

    fn now(&self) -> i64 {
        (self.clock)().as_second()
    }
}

fn is_multi_source(parent: &Value) -> bool {
    parent["sources"].get(0).is_some()
}

/// The sources of a spec, an operation or a comparison.
pub(super) fn get_sources(parent: &Value) -> Vec<Value> {
    match parent["sources"].as_array() {
        Some(sources) if !sources.is_empty() => sources.clone(),
        _ => vec![parent["source"].clone()],
    }
}

/// `{"source": …, "revision": …}`, or the plural fields for a spec with `sources`.
pub(super) fn build_sync_inputs(spec: &Value, revisions: &[String]) -> Value {
    match is_multi_source(spec) {
        true => json!({ "sources": spec["sources"], "revisions": revisions }),
        false => json!({ "source": spec["source"], "revision": revisions[0] }),
    }
}

fn select_fields(object: &Value, fields: &[&str]) -> Value {
    let present = fields.iter().filter_map(|field| Some((*field, object.get(field)?.clone())));
    present.collect()
}

fn remove_field(object: &mut Value, field: &str) {
    object.as_object_mut().map(|object| object.remove(field));
}

const INPUT_FIELDS: [&str; 4] = ["source", "sources", "revision", "revisions"];

impl ManagedApp {
    pub fn edit(&mut self, edit: impl FnOnce(&mut Value)) {
        edit(&mut self.json);
        self.resource_version += 1;
        self.json["metadata"]["resourceVersion"] = self.resource_version.to_string().into();
    }

    pub fn has_auto_sync(&self) -> bool {
        let automated = &self.json["spec"]["syncPolicy"]["automated"];
        automated.is_object() && automated["enabled"] != false
    }

    pub fn enqueue_operation(&mut self, mut operation: Value) {
        if let Some(retry) = self.json["spec"]["syncPolicy"].get("retry") {
            operation["retry"] = retry.clone();
        }
        self.edit(|json| {
            json["operation"] = operation;
            remove_field(&mut json["status"], "operationState");
        });
    }

    /// Returns a timestamp at least `min_gap_seconds` after the previous one. Timestamps have
    /// one-second resolution and a test's clock may not advance, so this keeps events ordered.
    fn next_timestamp(&mut self, context: &ControllerContext, min_gap_seconds: i64) -> Value {
        self.last_event_at = context.now().max(self.last_event_at + min_gap_seconds);
        json!(Timestamp::from_second(self.last_event_at).unwrap())
    }

    fn step(&mut self, context: &ControllerContext) -> bool {
        let compared = &self.json["status"]["sync"]["comparedTo"];
        let must_compare = self.needs_reconcile
            || get_sources(compared) != get_sources(&self.json["spec"])
            || self.template_spec.as_ref().is_some_and(|spec| *spec != self.json["spec"])
            || context.now() >= self.polled_at + POLL_SECONDS;
        if self.json.get("operation").is_some() && self.advance_operation(context) {
            return true;
        }
        if must_compare {
            self.reconcile(context);
        }
        must_compare
    }

    pub fn reconcile(&mut self, context: &ControllerContext) {
        if let Some(spec) = &self.template_spec {
            self.json["spec"] = spec.clone();
        }
        self.needs_reconcile = false;
        self.polled_at = context.now();
        let spec = self.json["spec"].clone();
        let rendered = context.render_sources(&get_sources(&spec));
        self.compared_manifests = rendered.as_ref().ok().map(|rendered| rendered.manifests.clone());

        let mut sync = json!({});
        let mut conditions = Vec::new();
        match &rendered {
            Ok(rendered) => {
                let inputs = build_sync_inputs(&spec, &rendered.revisions);
                sync = select_fields(&inputs, &["revision", "revisions"]);
                conditions.extend(self.try_auto_sync(inputs));
            }
            Err(error) => conditions.push(json!({
                "type": "ComparisonError",
                "message": format!("Failed to load target state: {error}"),
            })),
        }
        sync["status"] = self.get_sync_status().into();
        sync["comparedTo"] = match is_multi_source(&spec) {
            true => json!({ "source": { "repoURL": "" }, "sources": spec["sources"] }),
            false => json!({ "source": spec["source"] }),
        };
        sync["comparedTo"]["destination"] = spec["destination"].clone();
        let health = match &self.live_manifests {
            None if rendered.is_ok() => "Missing",
            Some(live_manifests) if context.has_fault(AppFault::Degraded, live_manifests) => {
                "Degraded"
            }
            Some(live_manifests) if context.has_fault(AppFault::Suspended, live_manifests) => {
                "Suspended"
            }
            Some(live_manifests) if context.has_fault(AppFault::Progressing, live_manifests) => {
                "Progressing"
            }
            Some(live_manifests) if context.has_fault(AppFault::SyncHangs, live_manifests) => {
                "Progressing"
            }
            _ => "Healthy",
        };
        let now = self.next_timestamp(context, 0);
        self.edit(|json| {
            let status = &mut json["status"];
            if status["health"]["status"] != health {
                status["health"] = json!({ "status": health, "lastTransitionTime": now });
            }
            status["sync"] = sync;
            status["summary"] = json!({});
            status["reconciledAt"] = now;
            remove_field(status, "conditions");
            if !conditions.is_empty() {
                status["conditions"] = conditions.into();
            }
        });
    }

    fn get_sync_status(&self) -> &'static str {
        match &self.compared_manifests {
            None => "Unknown",
            compared if *compared == self.live_manifests => "Synced",
            _ => "OutOfSync",
        }
    }

    /// Enqueues an automatic sync if needed. Returns a `SyncError` if `inputs` already failed.
    fn try_auto_sync(&mut self, mut inputs: Value) -> Option<Value> {
        let can_sync = self.json.get("operation").is_none() && !self.is_window_closed;
        if !self.has_auto_sync() || !can_sync || self.get_sync_status() != "OutOfSync" {
            return None;
        }
        let policy = &self.json["spec"]["syncPolicy"]["automated"];
        let last_operation = &self.json["status"]["operationState"];
        if select_fields(&last_operation["syncResult"], &INPUT_FIELDS) == inputs {
            if last_operation["phase"] != "Succeeded" {
                let message = format!("Failed last sync attempt: {}", last_operation["message"]);
                return Some(json!({ "type": "SyncError", "message": message }));
            }
            if policy["selfHeal"] != true {
                return None;
            }
        }
        if policy["prune"] == true {
            inputs["prune"] = true.into();
        }
        self.enqueue_operation(json!({
            "sync": inputs,
            "initiatedBy": { "automated": true },
            "retry": { "limit": AUTO_SYNC_RETRIES },
        }));
        None
    }

    /// Advances the operation by one step. Returns whether anything changed.
    fn advance_operation(&mut self, context: &ControllerContext) -> bool {
        let operation = self.json["operation"].clone();
        let state = self.json["status"]["operationState"].clone();
        if state["phase"] == "Terminating" {
            self.finish_operation(context, "Failed", "Operation terminated");
            return true;
        }
        if state["phase"] != "Running" {
            let state = json!({
                "operation": operation,
                "phase": "Running",
                "startedAt": self.next_timestamp(context, 0),
                "syncResult": select_fields(&operation["sync"], &INPUT_FIELDS),
            });
            self.edit(|json| json["status"]["operationState"] = state);
            return true;
        }
        if self.is_window_closed {
            return self.set_wait_message("Sync operation blocked by sync window");
        }
        match context
            .render_sources(&get_pinned_sources(&operation["sync"]))
            .map(|rendered| rendered.manifests)
        {
            Err(error) => {
                self.fail_operation(context, "Error", &format!("ComparisonError: {error}"))
            }
            Ok(manifests) if context.has_fault(AppFault::SyncFails, &manifests) => {
                self.fail_operation(context, "Failed", "one or more objects failed to apply");
            }
            Ok(manifests) => {
                let is_hanging = context.has_fault(AppFault::SyncHangs, &manifests);
                if operation["sync"]["dryRun"] != true {
                    self.live_manifests = Some(manifests);
                }
                if is_hanging {
                    return self
                        .set_wait_message("waiting for healthy state of apps/Deployment/app");
                }
                self.finish_operation(context, "Succeeded", "successfully synced (all tasks run)");
            }
        }
        true
    }

    fn set_wait_message(&mut self, message: &str) -> bool {
        let has_changed = self.json["status"]["operationState"]["message"] != message;
        if has_changed {
            self.edit(|json| json["status"]["operationState"]["message"] = message.into());
            self.needs_reconcile = true;
        }
        has_changed
    }

    fn fail_operation(&mut self, context: &ControllerContext, phase: &str, message: &str) {
        let retry_count = self.json["status"]["operationState"]["retryCount"].as_u64().unwrap_or(0);
        if retry_count >= self.json["operation"]["retry"]["limit"].as_u64().unwrap_or(0) {
            return self.finish_operation(context, phase, message);
        }
        let now = self.next_timestamp(context, 0);
        let attempt = retry_count + 1;
        self.edit(|json| {
            let state = &mut json["status"]["operationState"];
            state["message"] = format!("{message}. Retrying attempt #{attempt} at {now}.").into();
            state["retryCount"] = attempt.into();
            state["finishedAt"] = now;
        });
    }

    /// Leaves the worst-case status that the API allows: `Synced`, with the previous health.
    fn finish_operation(&mut self, context: &ControllerContext, phase: &str, message: &str) {
        let now = self.next_timestamp(context, 1);
        let sync_status = self.get_sync_status();
        self.needs_reconcile = true;
        self.edit(|json| {
            remove_field(json, "operation");
            json["status"]["sync"]["status"] = sync_status.into();
            let state = &mut json["status"]["operationState"];
            state["phase"] = phase.into();
            state["message"] = message.into();
            state["finishedAt"] = now;
        });
    }
}

/// An operation's sources, at the revisions that were resolved when it was queued.
fn get_pinned_sources(sync: &Value) -> Vec<Value> {
    let mut sources = get_sources(sync);
    for (index, source) in sources.iter_mut().enumerate() {
        source["targetRevision"] =
            sync["revisions"].get(index).unwrap_or(&sync["revision"]).clone();
    }
    sources
}
