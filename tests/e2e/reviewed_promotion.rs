//! A built `towpath` runs a reviewed plan, and reports the automatic rollback of its release.

use fakes::{argocd::AppFault, quickstart::Quickstart};

const PROD_POLICY: &str = "
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: shop, name: prod}
environment: prod
autoRollback: true
";

#[tokio::test(flavor = "multi_thread")]
async fn cli_enforces_plan_and_reports_auto_rollback() {
    let mut quickstart = Quickstart::new(env!("CARGO_BIN_EXE_towpath")).await;
    quickstart.towpath.start_server(&["--poll-interval=3s"]);
    let towpath = &quickstart.towpath;
    towpath.run_command("apply -f connections.yaml pipeline.yaml");
    towpath.apply_manifests(PROD_POLICY);
    quickstart.push_image("1.4.0").await;
    towpath.wait_until_healthy("shop/stage", "1.4.0");
    towpath.run_command("promote shop/prod --version api=1.4.0 --wait");
    quickstart.push_image("1.5.0").await;
    towpath.wait_until_healthy("shop/stage", "1.5.0");

    let promote = "promote shop/prod --version api=1.5.0";
    let dry_run = towpath.run_command(&format!("{promote} --dry-run"));
    let (_, plan_hash) = dry_run.trim().split_once("--if-plan ").unwrap();
    let output = towpath.try_run_command(&format!("{promote} --if-current 1.3.0"));
    assert_eq!(output.status.code(), Some(5), "{output:?}");

    // shop/test and shop/stage have already verified 1.5.0, so only shop/prod may degrade.
    quickstart.argocd.remove_app("argocd/shop-test");
    quickstart.argocd.remove_app("argocd/shop-stage");
    quickstart.argocd.inject_fault("1.5.0", AppFault::Degraded);
    let output = towpath.try_run_command(&format!("{promote} --if-plan {plan_hash} --wait"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains("shop/prod back to api 1.4.0"), "{stderr}");
    towpath.wait_until_healthy("shop/prod", "1.4.0");
}
