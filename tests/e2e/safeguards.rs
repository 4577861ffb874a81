//! Terraform modules with real OpenTofu; instances, waits and preflight in the CLI and dashboard.

use std::{fs, path::Path, process::Command};

use fakes::{
    argocd::{App, AppFault, build_git_source},
    git::{GitServer, Repo},
    quickstart::Quickstart,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{browser::Browser, processes::start_server};

const TERRAFORM: &str = include_str!("../../examples/terraform/pipeline.yaml");
const INSTANCES: &str = include_str!("../../examples/prereqs-instances/pipeline.yaml");

/// Requires only the built-in provider, so that OpenTofu downloads nothing.
const REQUIRED_PROVIDERS: &str = r#"
terraform {
  required_providers {
    terraform = { source = "terraform.io/builtin/terraform" }
  }
}
"#;
const MODULE: &str = r#"
variable "name" { type = string }
variable "size_gb" { type = number }
variable "backup_days" { default = 0 }
variable "tags" { default = {} }
resource "terraform_data" "db" { input = { size_gb = var.size_gb, tags = var.tags } }
output "endpoint" { value = "${var.name}.VERSION" }
output "password" { value = sensitive("hidden") }
"#;

fn publish_module(modules: &Repo, version: &str, required_input: &str) {
    let schema = json!({"required": [required_input]}).to_string();
    let files = [
        ("postgres/main.tf", &*MODULE.replace("VERSION", version)),
        ("postgres/providers.tf", REQUIRED_PROVIDERS),
        ("postgres/schema.json", &schema),
    ];
    modules.commit("main", version, &files);
    modules.create_annotated_tag(version, "main");
}

fn run_tofu(directory: &Path, arguments: &str) -> Vec<u8> {
    let mut command = Command::new("tofu");
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", directory);
    let output = command
        .env("CHECKPOINT_DISABLE", "1")
        .current_dir(directory)
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "tofu {arguments}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

#[tokio::test(flavor = "multi_thread")]
async fn opentofu_plans_pinned_version_with_literal_inputs() {
    let git = GitServer::start().await;
    let config = git.create_repo("acme/config", &[("README.md", "")]);
    let modules = git.create_repo("acme/modules", &[("README.md", "")]);
    publish_module(&modules, "v1.0.0", "name");
    let tags = json!({"${key}": "${file(\"/etc/hostname\")}", "b": "%{ if true }", "c": "$${a} %%{b} $$ ${", "d": "é\n\"\\"});
    let extra_fields = format!(
        "tags: {tags}\n              sensitiveOutputs: [password]\n              providers: {{terraform: terraform.other}}"
    );
    let pipeline = TERRAFORM.replace(r#"tags: {log_path: "/var/log/${service}"}"#, &extra_fields);
    let towpath = start_server(&[]);
    towpath.apply_manifests(&pipeline.replace("https://github.com", &git.url()));
    let apply_in_test = |version: &str| {
        towpath.wait_until("infra/test has the version", |installation| {
            installation.get_status("infra/test")["currentState"]["commits"][0]["tag"] == version
        });
        towpath
            .run_command(&format!("report infra/test --version {version} --check applied --pass"));
    };
    apply_in_test("v1.0.0");
    towpath.wait_until("infra/prod has a state", |installation| {
        installation.get_status("infra/prod")["currentState"].is_object()
    });

    publish_module(&modules, "v2.0.0", "backup_days");
    towpath.run_command("refresh infra/test");
    apply_in_test("v2.0.0");
    towpath.wait_until("infra/prod reports an error", |installation| {
        installation.get_status("infra/prod")["error"].is_string()
    });
    assert!(
        towpath
            .run_command("explain infra/prod")
            .contains("at v2.0.0: it needs inputs.backup_days")
    );

    let work_directory = TempDir::new().unwrap();
    fs::write(
        work_directory.path().join("db.tf.json"),
        config.read_file("main", "infra/prod/db.tf.json"),
    )
    .unwrap();
    let providers = format!("{REQUIRED_PROVIDERS}provider \"terraform\" {{ alias = \"other\" }}\n");
    fs::write(work_directory.path().join("providers.tf"), providers).unwrap();
    run_tofu(work_directory.path(), "init -input=false");
    run_tofu(work_directory.path(), "plan -input=false -out=plan");
    let plan: Value =
        serde_json::from_slice(&run_tofu(work_directory.path(), "show -json plan")).unwrap();
    assert_eq!(
        plan["resource_changes"][0]["change"]["after"]["input"],
        json!({"size_gb": 500, "tags": tags})
    );
    let outputs = &plan["planned_values"]["outputs"];
    assert_eq!(
        (&outputs["db_endpoint"]["value"], &outputs["db_password"]["sensitive"]),
        (&json!("orders.v1.0.0"), &json!(true))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn cli_and_dashboard_show_rollout_waits_and_preflight() {
    let (mut quickstart, browser) =
        tokio::join!(Quickstart::new(env!("CARGO_BIN_EXE_towpath")), Browser::start());
    for (name, directory) in
        [("migrations", "migrations"), ("amber", "tenants/amber"), ("birch", "tenants/birch")]
    {
        let pod = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}, status: {{phase: Running}}}}\n"
        );
        let files = [
            (&*format!("{directory}/kustomization.yaml"), "resources: [../base]\n"),
            (&format!("{directory}/pod.yaml"), &pod),
        ];
        quickstart.repo.commit("main", "Add a part", &files);
        let source = build_git_source(&quickstart.repo.url(), "main", directory);
        quickstart
            .argocd
            .add_app(App::new(&format!("argocd/shop-{name}"), source).authorize("shop/prod"));
    }
    let safeguards = "  preflight: {}\n  verification:\n    waitFor:\n    - {appName: 'shop-{instance}', apiVersion: v1, \
                      kind: Pod, name: '{instance}', fields: {status.phase: Running}}\n  promotionMechanisms:";
    let pipeline =
        (INSTANCES.replace("platform.git", "config.git").replace(", cedar, dune, elm", ""))
            .replace("maxParallel: 2", "maxParallel: 1")
            .replace("  promotionMechanisms:", safeguards);
    quickstart.towpath.start_server(&["--poll-interval=2s"]);
    let towpath = &quickstart.towpath;
    towpath.run_command("apply -f connections.yaml");
    towpath.apply_manifests(&quickstart.replace_hosts(&pipeline));
    let wait_for_output = |command: &str, text: &str| {
        towpath.wait_until(text, |installation| installation.run_command(command).contains(text))
    };
    let link = fs::read_to_string(towpath.directory().join(".towpath/dashboard.url")).unwrap();
    let (origin, _) = link.split_once("/?token=").unwrap();
    browser.open_url(link.trim()).await;
    let visit = async |path: &str| {
        browser.open_url(&format!("{origin}/environments/shop/prod{path}")).await
    };

    quickstart.argocd.set_live_fields(
        "argocd/shop-amber",
        "Pod/amber",
        json!({"status": {"phase": "<b>Pending"}}),
    );
    quickstart.push_image("1.0.0").await;
    wait_for_output("get environment shop/prod", r#"Pod amber has status.phase at "<b>Pending""#);
    wait_for_output("explain shop/prod", "it has not reached instance birch");
    visit("").await;
    browser.wait_for_text("#part-2", "<b>Pending").await;
    browser.wait_for_text("#part-3", "Not reached").await;
    browser.wait_for_text("#current", "status.phase matches Running").await;
    browser.click("#promotions a").await;
    browser.wait_for_text("#facts", "2 of 3: instance amber").await;
    browser.wait_for_text("#preflight", "Create Pod default/amber").await;

    quickstart
        .argocd
        .set_project(json!({"destinations": [{"name": "in-cluster", "namespace": "other"}]}));
    quickstart.argocd.set_live_fields("argocd/shop-amber", "Pod/amber", json!({}));
    wait_for_output("explain shop/prod", "--override-preflight --reason WHY");
    wait_for_output(
        "diff shop/prod",
        r#"#   PROBLEM: project default does not allow namespace "default""#,
    );
    visit("/promote").await;
    browser.wait_for_text("[role=alert]", "Preflight will refuse this").await;
    browser.wait_for_text("main", "then instance amber; then instance birch").await;

    quickstart.argocd.inject_fault("name: birch", AppFault::Degraded);
    let retry_output =
        towpath.try_run_command("retry shop/prod --override-preflight --reason agreed --wait");
    let stderr = String::from_utf8_lossy(&retry_output.stderr);
    assert!(
        !retry_output.status.success() && stderr.contains("instance birch: Argo CD application"),
        "{stderr}"
    );
    assert!(quickstart.argocd.get_live_manifests("argocd/shop-birch").contains("1.0.0"));
}
