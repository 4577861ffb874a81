//! Runs the commands in docs/guides/operating.md, and the remedies that towpath prints, in a shell.

use std::process::{Command, Output};

use fakes::quickstart::Quickstart;

const GUIDE: &str = include_str!("../../docs/guides/operating.md");
const PROGRAM: &str = env!("CARGO_BIN_EXE_towpath");

async fn start_quickstart() -> Quickstart {
    let mut quickstart = Quickstart::new(PROGRAM).await;
    quickstart.towpath.start_server(&[]);
    quickstart.towpath.run_command("apply -f connections.yaml pipeline.yaml");
    quickstart
}

/// Runs `line`, asserts `expected_exit_code`, and returns stderr followed by stdout.
fn run_shell(quickstart: &Quickstart, line: &str, expected_exit_code: i32) -> String {
    let script = format!("towpath() {{ \"$0\" \"$@\"; }}\n{line}");
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &script, PROGRAM]).env_clear().current_dir(quickstart.towpath.directory());
    let Output { status, stdout, stderr } = shell.output().unwrap();
    let output = String::from_utf8([stderr, stdout].concat()).unwrap();
    assert_eq!(status.code(), Some(expected_exit_code), "{line}\n{output}");
    output
}

/// Splits `line` into words, and replaces IDs, ages and timestamps with `#`. Keeps versions.
fn normalize_line(line: &str) -> Vec<&str> {
    let is_variable = |word: &str| {
        let is_id = word.len() >= 7 && word.chars().all(|c| c.is_ascii_hexdigit());
        let has_digit = word.contains(|c: char| c.is_ascii_digit());
        is_id || word.contains("-to-") || (has_digit && !word.starts_with("1."))
    };
    line.split_whitespace().map(|word| if is_variable(word) { "#" } else { word }).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn operating_guide_runs_as_written() {
    let quickstart = start_quickstart().await;
    let mut output = String::new();
    let mut highest_tag = "";
    for block in GUIDE.split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        match language {
            "yaml" => {
                quickstart.towpath.write_file(&text.lines().next().unwrap()["# ".len()..], text)
            }
            "text" => {
                for line in text.lines() {
                    let is_printed =
                        output.lines().any(|output| normalize_line(output) == normalize_line(line));
                    assert!(is_printed, "`{line}` is not in:\n{output}");
                }
            }
            _ => output.clear(),
        }
        for line in text.lines().filter(|_| language == "sh") {
            let Some(tag) = line.strip_prefix("docker push ghcr.io/acme/api:") else {
                assert!(line.starts_with("towpath "), "{line}");
                let exit_code =
                    line.split_once("# exits ").map_or_default(|(_, n)| n.parse().unwrap());
                output += &run_shell(&quickstart, line, exit_code);
                continue;
            };
            quickstart.push_image(tag).await;
            // Wait for the highest tag, because a lower version is never promoted to shop/stage.
            highest_tag = highest_tag.max(tag);
            quickstart.towpath.wait_until_healthy("shop/stage", highest_tag);
        }
    }
    let history = quickstart.towpath.run_json_command("history shop/prod");
    let tags = history["items"].as_array().unwrap().iter().map(|entry| &entry["images"][0]["tag"]);
    assert_eq!(Vec::from_iter(tags), ["1.5.2", "1.4.1", "1.5.1", "1.4.1", "1.4.0"]);
    assert!(quickstart.repo.read_file("main", "env/prod/kustomization.yaml").contains("1.5.2"));
    let export = std::fs::read_to_string(quickstart.towpath.directory().join("audit.csv")).unwrap();
    assert!(export.starts_with("time,") && export.contains("\"promote --override\""), "{export}");
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_remedies_clear_gates() {
    let quickstart = start_quickstart().await;
    let towpath = &quickstart.towpath;
    let pipeline = std::fs::read_to_string(towpath.directory().join("pipeline.yaml")).unwrap();
    let verification = "  verification: {checks: [e2e]}\n  promotionMechanisms:";
    let (before, prod) = pipeline.rsplit_once("  promotionMechanisms:").unwrap();
    towpath.apply_manifests(&format!(
        "{before}{verification}{prod}enableAutoPromotion: true\napprovals: 1\n"
    ));
    quickstart.push_image("1.4.0").await;
    towpath.wait_until_healthy("shop/stage", "1.4.0");
    towpath.run_command("block shop/prod --version 1.4.0");
    towpath.run_command("hold shop/prod");

    for command in ["unblock", "approve", "resume"] {
        let explain_output = run_shell(&quickstart, "towpath explain shop/prod", 0);
        let (_, remedy) = explain_output.split_once("To clear it: ").expect(&explain_output);
        assert!(remedy.starts_with(&format!("towpath {command} ")), "{explain_output}");
        run_shell(&quickstart, remedy, 0);
    }
    towpath.wait_until("shop/prod has a current state", |installation| {
        installation.get_status("shop/prod")["currentState"].is_object()
    });
    towpath.run_command("report shop/prod --version 1.4.0 --check e2e --pass");

    // shop/test has no upstream environment, and shop/stage has a different one.
    let promote_output =
        run_shell(&quickstart, "towpath promote -l 'tier!=canary' --from stage --wait", 1);
    let lines: Vec<_> = promote_output.lines().map(|line| normalize_line(line).join(" ")).collect();
    assert!(
        lines.contains(&"shop/prod now has api 1.4.0 and is healthy".into()),
        "{promote_output}"
    );
    assert!(promote_output.contains("2 of 3 environments did not succeed"), "{promote_output}");
}
