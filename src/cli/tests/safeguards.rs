//! Tests of preconditions, the order of problems in `status`, and automatic rollback reports.

use super::*;

#[tokio::test]
async fn dry_run_prints_plan_hash_and_failed_precondition_exits_5() {
    let plan_hash = "0123456789abcdef";
    for (line, mut result) in [
        ("resume prod --dry-run", json!({"next": "nothing"})),
        ("promote prod --version 1 --dry-run", json!({"promotion": build_promotion("Pending")})),
    ] {
        result["planHash"] = plan_hash.into();
        let output = run_cli(line, &[result]).await;
        assert!(output.stdout.ends_with(&format!("--if-plan {plan_hash}\n")), "{output:?}");
    }

    let line = format!("rollback prod --if-plan {plan_hash} --if-current api=1.5.0");
    let output = run_cli(&line, &[build_api_error("PreconditionFailed")]).await;
    assert_eq!((output.exit_status, output.requests.len()), (5, 1));
    assert_eq!(output.requests[0]["ifPlan"], plan_hash);
    assert_eq!(output.requests[0]["ifCurrent"], "api=1.5.0");
}

#[tokio::test]
async fn status_shows_most_severe_problem_first() {
    for (health, fields, expected) in [
        ("Unhealthy", json!({}), "   CrashLoopBackOff; on hold: audit\n"),
        ("Progressing", json!({}), "   CrashLoopBackOff; on hold: audit\n"),
        ("Unhealthy", json!({"error": "503"}), "   CrashLoopBackOff; error: 503; on hold: audit\n"),
        ("Unknown", json!({"error": "503"}), "   error: 503; on hold: audit\n"),
        ("Progressing", json!({"promotions": ["prod-to-b"]}), "   api 1.6.0 is waiting\n"),
        ("Healthy", json!({}), "   api 1.6.0 is waiting\n"),
    ] {
        let mut view = build_environment(build_state("a", health));
        let status = &mut view["status"];
        status["currentState"]["health"]["issues"] = json!(["CrashLoopBackOff"]);
        status["hold"] = json!({"since": NOW, "by": "ann", "reason": "audit"});
        status["waiting"] = json!("api 1.6.0 is waiting");
        status.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let output = run_cli("status", &[json!({"items": [view]})]).await;
        assert!(output.stdout.ends_with(expected), "{output:?}");
    }
}

#[tokio::test]
async fn wait_reports_auto_rollback_of_awaited_promotion() {
    let build_rollback = |phase: &str, requested_by: &str| {
        let mut promotion = build_promotion(phase);
        promotion["metadata"]["name"] = json!("prod-to-b");
        promotion["status"]["summary"] = json!("api 1.4.0");
        promotion["status"]["rollback"] = json!(true);
        promotion["status"]["requestedBy"] = json!(requested_by);
        promotion
    };
    let build_auto_rollback = |phase| build_rollback(phase, crate::model::ENGINE_ACTOR);
    let awaited = build_promotion("Completed");
    let manual = build_rollback("Completed", "ann");
    #[rustfmt::skip]
    let cases = [
        (json!([build_auto_rollback("Pending"), awaited]), Some("is rolling shop/prod back to api 1.4.0")),
        (json!([build_auto_rollback("Completed"), awaited]), Some("rolled shop/prod back to api 1.4.0")),
        (json!([build_auto_rollback("Failed"), awaited]), Some("ended as Failed")),
        (json!([awaited, build_auto_rollback("Completed")]), None),
        (json!([build_auto_rollback("Pending"), manual, awaited]), None),
    ];
    for (promotions, expected_note) in cases {
        let started = json!({"environment": "shop/prod", "promotion": build_promotion("Pending")});
        for (line, first_response, pointer) in [
            ("promote shop/prod --state a", started.clone(), "/autoRollback"),
            ("promote -l a=b --from stage", json!({"items": [started]}), "/items/0/autoRollback"),
        ] {
            let unhealthy = build_environment(build_state("a", "Unhealthy"));
            let responses =
                [first_response, awaited.clone(), unhealthy, json!({"items": promotions})];
            let output = run_cli(&format!("{line} --wait -o json"), &responses).await;
            let document: Value = serde_json::from_str(&output.stdout).unwrap();
            let text = format!("{}{}", output.stdout, output.stderr);
            assert_eq!(output.exit_status, 1);
            assert_eq!(document.pointer(pointer).is_some(), expected_note.is_some(), "{output:?}");
            match expected_note {
                Some(note) => assert!(text.contains(note), "{output:?}"),
                None => assert!(!text.contains("note:"), "{output:?}"),
            }
        }
    }
}
