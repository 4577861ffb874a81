//! Tests of the diagnostic, promotion control and offline commands.

use super::*;

#[tokio::test]
async fn arguments_map_to_api_commands() {
    #[rustfmt::skip]
    let cases = [
        ("rollback shop/prod --to 1.4.0", json!({"command": "rollback", "environment": "shop/prod", "version": "1.4.0"})),
        ("hotfix prod --set api=1 --set web=2 --reason r --override", json!({"set": {"api": "1", "web": "2"}, "override": true})),
        ("retry prod --force", json!({"command": "retry", "force": true, "override": false})),
        ("cancel -n shop prod --promotion p", json!({"environment": "shop/prod", "promotion": "p"})),
        ("approve prod --state abc --dry-run", json!({"command": "approve", "state": "abc", "dryRun": true})),
        ("report prod --version 1 --check e2e --fail", json!({"check": "e2e", "passed": false})),
        ("report prod --version 1 --check e2e --pass", json!({"passed": true})),
        ("block prod --version 1 --artifact api", json!({"command": "block", "artifact": "api"})),
        ("promote -n shop -l a=b --from stage", json!({"command": "promoteMany", "namespace": "shop", "from": "stage"})),
        ("status -n shop -l a=b", json!({"kind": "Environment", "namespace": "shop", "selector": "a=b"})),
        ("audit -e shop/prod --actor ci --digest ab", json!({"environment": "shop/prod", "actor": "ci", "digest": "ab", "limit": 50})),
        ("audit --since 2027-03-01", json!({"since": "2027-03-01T00:00:00Z", "limit": null})),
        ("doctor -n shop", json!({"namespace": "shop", "environment": null})),
        ("get notifiers", json!({"kind": "Notifier"})),
    ];
    for (line, fields) in cases {
        let request = &run_cli(line, &[build_api_error("NotFound")]).await.requests[0];
        for (field, value) in fields.as_object().unwrap() {
            assert_eq!(request[field], *value, "{line}");
        }
    }
    for line in [
        "hotfix prod --set api=1 --set api=2 --reason r",
        "audit -n shop",
        "audit --since 1h --until 2h",
        "unblock -n shop api --version 1",
        "schema -o csv",
    ] {
        assert_eq!(run_cli(line, &[]).await.exit_status, 2, "{line}");
    }
}

#[test]
fn parses_absolute_and_relative_times() {
    for (text, expected) in [
        ("90m", Some("2026-03-02T08:00:00Z")),
        ("7d", Some("2026-02-23T09:30:00Z")),
        ("24h ago", Some("2026-03-01T09:30:00Z")),
        ("2026-03-01", Some("2026-03-01T00:00:00Z")),
        ("2026-03-01T09:00+01:00", Some("2026-03-01T08:00:00Z")),
        ("7000000d", None),
        ("", None),
    ] {
        let time = options::parse_time_relative_to(text, NOW.parse().unwrap()).ok();
        assert_eq!(time, expected.map(|timestamp| timestamp.parse().unwrap()), "{text}");
    }
}

#[tokio::test]
async fn bulk_promote_reports_each_environment_and_fails_if_any_fails() {
    let build_item = |name: &str, key: &str, value: Value| json!({"environment": name, key: value});
    let freeze_error = json!({"code": "Blocked", "message": "no", "gate": "freeze"});
    let started = build_item("a/prod", "promotion", build_promotion("Pending"));
    let unchanged = build_item("b/prod", "unchanged", "api 1.5.0".into());
    let blocked = build_item("c/prod", "error", freeze_error);
    let rejected = build_item("d/prod", "error", build_api_error("InvalidRequest"));
    let first_page = json!({"items": [started, unchanged], "next": "b"});
    for (second_page, status, line_count) in [
        (json!({"items": []}), 0, 2),
        (json!({"items": [blocked]}), 3, 3),
        (json!({"items": [rejected]}), 1, 3),
        (json!({"items": [blocked, rejected]}), 1, 4),
        (Value::Null, 1, 2),
    ] {
        let output =
            run_cli("promote -l a=b --from stage", &[first_page.clone(), second_page]).await;
        assert_eq!(
            (output.exit_status, output.stdout.lines().count()),
            (status, line_count),
            "{output:?}"
        );
        assert_ne!(output.requests[0]["requestId"], output.requests[1]["requestId"]);
    }
    let output = run_cli("promote -l a=b --from stage", &[json!({"items": [blocked]})]).await;
    assert_eq!(output.stdout, "c/prod   error: blocked by the freeze gate: no\n");
    assert_eq!(
        run_cli("promote -l a=b --from stage", &[json!({"items": []})]).await.exit_status,
        1
    );

    let healthy = build_state("a", "Healthy");
    let unhealthy = build_state("a", "Unhealthy");
    let page = json!({"items": [started, unchanged]});
    let responses = [
        page,
        build_promotion("Completed"),
        build_environment(unhealthy),
        json!({"items": [build_promotion("Completed")]}),
        build_environment(healthy),
    ];
    let output = run_cli("promote -l a=b --from stage --wait", &responses).await;
    let expected =
        "a/prod   error: shop/prod is Unhealthy\nb/prod   now has api 1.5.0 and is healthy\n";
    assert_eq!((output.exit_status, &*output.stdout), (1, expected));
}

#[tokio::test]
async fn stopped_finding_is_highlighted_and_fails_only_doctor() {
    let build_step = |standing: &str, remedy: &str| json!({"subject": "a/b", "check": "c", "standing": standing, "detail": "d", "remedy": remedy});
    let steps = [
        build_step("noted", "look"),
        build_step("stopped", "first"),
        build_step("stopped", "second"),
    ];
    let output = run_cli("explain prod", &[json!({"summary": "so", "steps": steps})]).await;
    let expected = "note      a/b   c   d\nSTOPPED   a/b   c   d\nlater     a/b   c   d\n\nso\nTo clear it: first\n";
    assert_eq!((output.exit_status, &*output.stdout), (0, expected));

    let output = run_cli("doctor", &[json!({"items": steps})]).await;
    assert_eq!((output.exit_status, &*output.stderr), (1, "error: 2 of 3 checks failed\n"));
    assert!(output.stdout.ends_with("FAILED   a/b   c   d\n  To clear it: second\n"), "{output:?}");
    assert_eq!(run_cli("doctor", &[json!({"items": steps[..1]})]).await.exit_status, 0);
}

#[tokio::test]
async fn watch_prints_changes_and_retries_during_outage() {
    let page = |health| json!({"items": [build_environment(build_state("a", health))]});
    let responses = [
        vec![page("Progressing"); 3],
        vec![Value::Null; 8],
        vec![page("Healthy"), page("Healthy"), build_api_error("Forbidden")],
    ];
    let output = run_cli("status --watch", &responses.concat()).await;
    assert_eq!(
        (output.stdout.matches("NAME").count(), output.stderr.matches("retrying").count()),
        (2, 1)
    );
}

#[tokio::test]
async fn apply_dry_run_prints_diff_and_promotions() {
    let resource =
        json!({"kind": "Group", "name": "a", "change": "configured", "diff": "-a\n+b\n"});
    let response =
        json!({"resources": [resource], "notes": [], "promotions": ["shop/prod: api 1.5.0"]});
    let output = run_cli("apply -f src/cli/starter.yaml --dry-run", &[response]).await;
    let expected = "Group a configured (dry run)\n-a\n+b\nWould promote to shop/prod: api 1.5.0\n";
    assert_eq!(output.stdout, expected);
}

#[test]
fn progress_redraws_on_terminal_and_appends_otherwise() {
    for (can_redraw_stderr, line_count, occurrence_count) in [(true, 0, 2), (false, 1, 1)] {
        let mut stdout = io::sink();
        let mut stderr = Vec::new();
        let mut console = Console {
            can_redraw_stderr,
            ..Console::new(&mut stdout, &mut stderr, OutputFormat::Table)
        };
        console.print_progress("syncing", true, Duration::ZERO);
        console.print_progress("syncing", false, Duration::from_secs(1));
        console.end_progress();
        let stderr = String::from_utf8(stderr).unwrap();
        assert_eq!(
            (stderr.matches('\n').count(), stderr.matches("syncing").count()),
            (line_count, occurrence_count)
        );
        assert_eq!(stderr.contains('\x1b'), can_redraw_stderr);
    }
}

#[tokio::test]
async fn init_writes_valid_pipeline_without_overwriting() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("p.yaml").display().to_string();
    assert_eq!(run_cli(&format!("init {path}"), &[]).await.exit_status, 0);
    let output = run_cli(&format!("validate -f {path}"), &[]).await;
    assert_eq!((output.exit_status, &*output.stderr), (0, ""));

    fs::write(&path, "mine").unwrap();
    assert_eq!(run_cli(&format!("init {path}"), &[]).await.exit_status, 1);
    assert_eq!(fs::read_to_string(&path).unwrap(), "mine");
}

#[tokio::test]
async fn completions_support_every_shell() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        assert!(run_cli(&format!("completions {shell}"), &[]).await.stdout.contains("rollback"));
    }
}
