//! Runs full command lines against a mock transport with scripted responses.

use std::{
    collections::VecDeque,
    fs,
    sync::{Arc, Mutex},
};

use clap::CommandFactory;
use serde_json::{Value, json};

use super::*;
use crate::{
    api_client::{ApiClient, Transport},
    manifest,
    manifest::admission,
    model::{CommandResponse, Request},
};

mod commands;
mod safeguards;

const NOW: &str = "2026-03-02T09:30:00Z";

/// A null response simulates a connection error. The last response repeats.
struct MockTransport {
    responses: Mutex<VecDeque<Value>>,
    requests: Mutex<Vec<Value>>,
}

#[async_trait::async_trait]
impl Transport for MockTransport {
    async fn send_request(&self, request: Request) -> anyhow::Result<CommandResponse> {
        self.requests.lock().unwrap().push(json!(request));
        let mut responses = self.responses.lock().unwrap();
        let response =
            if responses.len() > 1 { responses.pop_front().unwrap() } else { responses[0].clone() };
        Ok(match response {
            Value::Null => anyhow::bail!("connection reset"),
            error if error.get("code").is_some() => {
                CommandResponse::Error(serde_json::from_value(error).unwrap())
            }
            result => CommandResponse::Result(result),
        })
    }
}

#[derive(Debug)]
struct CliOutput {
    exit_status: u8,
    stdout: String,
    stderr: String,
    requests: Vec<Value>,
}

fn parse_args(line: &str) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(["towpath"].into_iter().chain(line.split(' ')))
}

async fn run_cli(line: &str, responses: &[Value]) -> CliOutput {
    let cli = parse_args(line).unwrap();
    let transport = Arc::new(MockTransport {
        responses: Mutex::new(responses.to_vec().into()),
        requests: Mutex::default(),
    });
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let console = &mut Console::new(&mut stdout, &mut stderr, cli.common.output);
    let outcome = match cli.action {
        Action::Remote(command) => {
            let namespace = cli.common.namespace;
            Session::new(ApiClient::new(transport.clone()), console, namespace, Duration::ZERO)
                .run(*command)
                .await
        }
        _ => run(cli, console).await,
    };
    let status = console.report_outcome(outcome);
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let requests = transport.requests.lock().unwrap().clone();
    CliOutput { exit_status: status, stdout, stderr, requests }
}

fn build_state(id: &str, health: &str) -> Value {
    let image = json!({"repoURL": "acme/api", "tag": "1.5.0", "digest": format!("sha256:{}", "0".repeat(64))});
    json!({"id": id.repeat(64), "firstSeen": NOW, "images": [image], "health": {"status": health}})
}

fn build_environment(current: Value) -> Value {
    let mechanisms = json!({"argoCDAppUpdates": [{"appName": "shop"}]});
    json!({
        "metadata": {"namespace": "shop", "name": "prod"},
        "spec": {"subscriptions": {"upstreamEnvs": [{"name": "stage"}]}, "promotionMechanisms": mechanisms},
        "status": {"availableStates": [], "history": [], "currentState": current},
    })
}

fn build_promotion(phase: &str) -> Value {
    json!({
        "metadata": {"namespace": "shop", "name": "prod-to-a"},
        "spec": {"environment": "prod", "state": "a".repeat(64)},
        "status": {"summary": "api 1.5.0", "phase": phase, "times": {"created": NOW}},
    })
}

fn build_api_error(code: &str) -> Value {
    json!({"code": code, "message": "no"})
}

#[test]
fn conflicting_or_missing_arguments_are_usage_errors() {
    Cli::command().debug_assert();
    for line in [
        "promote prod",
        "promote prod --state a --version 1",
        "promote prod --state a --wait --dry-run",
        "refresh prod --timeout 1m",
        "refresh Prod",
        "get environments -l team",
        "get environment prod -l a=b",
        "audit --limit 0",
        "audit --stack a --data b",
        "delete pod a",
        "promote -l a=b",
        "promote --from stage",
        "promote --version 1",
        "promote prod --from stage",
        "promote prod -l a=b --from stage",
        "promote -l a=b --from stage --force",
        "promote prod --version 1 --override",
        "rollback prod --to 1 --state a",
        "hotfix prod --set api=1",
        "hotfix prod --set api --reason r",
        "approve prod",
        "report prod --version 1 --check e2e",
        "report prod --version 1 --check e2e --pass --fail",
        "block prod",
        "audit --since yesterday",
        "get audit",
        "apply",
    ] {
        assert_eq!(parse_args(line).err().map(|error| error.exit_code()), Some(2), "{line}");
    }
}

#[test]
fn target_flags_override_environment_variables() {
    let resolve_target = |line, set_variables: &[&str]| {
        let get_variable = |name: &str| set_variables.contains(&name).then(|| "set".into());
        target::ServerTarget::resolve(&parse_args(line).unwrap().common, get_variable)
            .ok()
            .map(|target| format!("{target:?}"))
    };
    let both_variables = ["TOWPATH_STACK", "TOWPATH_DATA"];
    assert_eq!(resolve_target("audit", &[]).unwrap(), r#"Data(".towpath")"#);
    assert_eq!(resolve_target("audit", &both_variables[..1]).unwrap(), r#"Stack("set")"#);
    assert_eq!(resolve_target("audit --data d", &both_variables).unwrap(), r#"Data("d")"#);
    assert_eq!(resolve_target("--stack s audit", &both_variables).unwrap(), r#"Stack("s")"#);
    assert_eq!(resolve_target("audit", &both_variables), None);
    assert_eq!(resolve_target("--stack s audit --data d", &[]), None);
}

#[tokio::test]
async fn namespace_resolves_from_prefix_flag_or_default() {
    for (line, namespace) in [
        ("get env shop/prod", json!("shop")),
        ("get env -n shop prod", json!("shop")),
        ("-n shop delete policy shop/prod", json!("shop")),
        ("get env prod", json!("default")),
        ("get promotions -e shop/prod", json!("shop")),
        ("get connection git", json!(null)),
        ("get environments", json!(null)),
    ] {
        let output = run_cli(line, &[build_api_error("NotFound")]).await;
        assert_eq!(output.requests[0]["namespace"], namespace, "{line}");
    }
    let output = run_cli("resume -n bank shop/prod", &[]).await;
    assert_eq!((output.exit_status, output.requests.len()), (2, 0));
}

#[tokio::test]
async fn api_error_sets_exit_status() {
    for (code, status) in [("Forbidden", 1), ("NotFound", 1), ("InvalidRequest", 2), ("Blocked", 3)]
    {
        let output = run_cli("resume prod", &[build_api_error(code)]).await;
        assert_eq!(
            (output.exit_status, &*output.stdout, &*output.stderr, output.requests.len()),
            (status, "", "error: no\n", 1)
        );
    }
    let ambiguous = json!({"code": "Ambiguous", "message": "which?", "choices": ["a", "b"]});
    let output = run_cli("promote prod --version 1", &[ambiguous]).await;
    assert_eq!((output.exit_status, &*output.stderr), (2, "error: which?\n  a\n  b\n"));
}

#[tokio::test]
async fn request_id_is_reused_on_retry_and_unique_per_change() {
    let responses = [Value::Null, build_api_error("Unavailable"), json!({"next": "nothing"})];
    let output = run_cli("resume prod --reason fixed", &responses).await;
    assert_eq!((output.exit_status, output.requests.len()), (0, 3));
    assert!(output.requests.iter().all(|request| *request == output.requests[0]));
    assert_eq!(output.requests[0]["reason"], "fixed");

    let failed_output = run_cli("resume prod", &[Value::Null]).await;
    assert_eq!((failed_output.exit_status, failed_output.requests.len()), (1, 4));
    assert!(failed_output.stderr.contains("may have been applied"), "{failed_output:?}");
    assert_ne!(failed_output.requests[0]["requestId"], output.requests[0]["requestId"]);
}

#[tokio::test]
async fn pagination_skips_empty_pages_and_stops_at_limit() {
    let pages = [
        json!({"items": [1], "next": "a"}),
        json!({"items": [], "next": "b"}),
        json!({"items": [2]}),
    ];
    let output = run_cli("get groups -o json -l team=shop", &pages).await;
    assert_eq!(serde_json::from_str::<Value>(&output.stdout).unwrap(), json!({"items": [1, 2]}));
    assert_eq!(
        (&output.requests[2]["next"], &output.requests[2]["selector"]),
        (&json!("b"), &json!("team=shop"))
    );

    let output = run_cli("audit -o yaml --limit 2", &pages[..1]).await;
    assert_eq!(output.requests.iter().map(|request| &request["limit"]).collect::<Vec<_>>(), [2, 1]);
    assert!(output.stderr.contains("there may be more"));
}

#[tokio::test]
async fn output_escapes_control_characters() {
    let mut view = build_environment(build_state("a", "Healthy"));
    view["status"]["error"] = json!("a\u{1b}[2J\nb\u{202e}");
    let output = run_cli("status", &[json!({"items": [view]})]).await;
    let expected = r"
NAME        VERSION     HEALTH    AGE   NEXT
shop/prod   api 1.5.0   Healthy   -     error: a\u{1b}[2J\nb\u{202e}
";
    assert_eq!(output.stdout, expected[1..]);
    let detail = run_cli("get environment shop/prod", &[view]).await;
    assert!(detail.stdout.ends_with("Error:     a\\u{1b}[2J\\nb\\u{202e}\n"), "{}", detail.stdout);
}

#[tokio::test]
async fn promote_waits_for_completion_then_health() {
    let initial_responses = [
        json!({"promotion": build_promotion("Pending")}),
        build_promotion("Promoting"),
        Value::Null,
    ];
    let health = |id, health| build_environment(build_state(id, health));
    let completed = build_promotion("Completed");
    #[rustfmt::skip]
    let cases = [
        (vec![completed.clone(), health("a", "Progressing"), health("a", "Healthy")], 0, "now has api 1.5.0 and is healthy"),
        (vec![completed.clone(), health("a", "Unhealthy")], 1, "shop/prod is Unhealthy"),
        (vec![completed.clone(), health("b", "Healthy")], 1, "was replaced"),
        (vec![build_promotion("Superseded")], 1, "ended as Superseded"),
    ];
    for (later_responses, exit_status, expected_text) in cases {
        let output = run_cli(
            "promote shop/prod --state a --wait",
            &[&initial_responses[..], &later_responses].concat(),
        )
        .await;
        assert_eq!(output.exit_status, exit_status, "{output:?}");
        assert!(
            format!("{}{}", output.stdout, output.stderr).contains(expected_text),
            "{output:?}"
        );
    }

    let responses = [initial_responses[0].clone(), completed, health("a", "Healthy")];
    let output = run_cli("promote shop/prod --state a --wait -o json", &responses).await;
    let document: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(document["promotion"]["status"]["phase"], "Completed");
    let output =
        run_cli("promote shop/prod --state a --wait --timeout 0s", &initial_responses[..2]).await;
    assert_eq!(output.exit_status, 4, "{output:?}");
}

#[tokio::test]
async fn refresh_waits_until_requested_at() {
    let build_view = |refreshed_at: &str| {
        let mut view = build_environment(Value::Null);
        view["status"]["refreshedAt"] = json!(refreshed_at);
        view
    };
    let responses =
        [json!({"requestedAt": NOW}), build_view("2026-03-02T09:29:59Z"), build_view(NOW)];
    let output = run_cli("refresh shop/prod --wait", &responses).await;
    assert_eq!((output.exit_status, output.requests.len()), (0, 3));
}

#[tokio::test]
async fn validate_reads_directories_and_reports_locations() {
    let directory = tempfile::tempdir().unwrap();
    let write_file =
        |path: &str, text: &[u8]| fs::write(directory.path().join(path), text).unwrap();
    fs::create_dir(directory.path().join("inner")).unwrap();
    write_file(
        "a.yml",
        b"{apiVersion: towpath/v1alpha1, kind: Group, metadata: {name: a}, spec: {members: []}}",
    );
    write_file(".hidden.yaml", b"[");
    write_file("README.md", b"[");
    write_file("inner/b.yaml", b"\nkind: Grup");
    write_file("inner/b.txt", b"\xff\xfe");
    let root = directory.path().display();

    let output = run_cli(&format!("validate -f {root}"), &[]).await;
    assert_eq!((output.exit_status, &*output.stdout), (0, "Group a is valid\n"));
    for (arguments, problem) in [
        (format!("-R -f {root}"), "inner/b.yaml:2: kind: unknown kind"),
        (format!("-f {root}/inner/b.txt"), "inner/b.txt: is not UTF-8"),
        (format!("-f {root}/missing"), "missing: "),
    ] {
        let output = run_cli(&format!("validate {arguments}"), &[]).await;
        assert!(
            output.exit_status == 2 && output.stderr.starts_with(&format!("{root}/{problem}")),
            "{output:?}"
        );
    }
}

#[test]
fn broken_pipe_is_not_error() {
    let (reader, mut stdout) = io::pipe().unwrap();
    drop(reader);
    let mut stderr = io::sink();
    let mut console = Console::new(&mut stdout, &mut stderr, OutputFormat::Json);
    assert!(console.print_result(&json!(1), |_: u8| Vec::new()).is_ok() && console.is_closed);
}

pub fn extract_doc_manifests() -> impl Iterator<Item = &'static str> {
    let pages = [
        include_str!("../../../docs/reference/resources.md"),
        include_str!("../../../docs/guides/gates.md"),
        include_str!("../../../docs/guides/rollbacks.md"),
        include_str!("../../../docs/guides/reported-checks.md"),
        include_str!("../../../docs/guides/notifiers.md"),
    ];
    let blocks = pages.into_iter().flat_map(|page| page.split("```yaml").skip(1));
    blocks.map(|block| block.split("```").next().unwrap())
}

#[test]
fn doc_manifests_are_valid() {
    assert!(extract_doc_manifests().count() > 10);
    for text in extract_doc_manifests() {
        let file = crate::model::ManifestFile { name: "manual".into(), text: text.into() };
        admission::check_manifests(&manifest::parse(&[file]).expect(text), &[]).expect(text);
    }
}
