//! Runs docs/tutorial.md as written, against the code of `make playground`.
//!
//! The page's code blocks come in pairs: an action, then a `text` block with its exact output. An
//! action is either an `sh` block with one command, or a `text input` block for the playground.

#[path = "../../examples/playground/console.rs"]
mod console;
#[path = "../../examples/playground/sample.rs"]
mod sample;

use std::{
    process::Command,
    sync::LazyLock,
    time::{Duration, Instant},
};

use console::Console;
use regex::Regex;

const PAGE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/tutorial.md");
const PROGRAM: &str = env!("CARGO_BIN_EXE_towpath");
const TIMEOUT: Duration = Duration::from_secs(120);

/// Output that differs between runs.
static VARIABLE_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        '/.*'                       # the paths in the alias
        | 127\.0\.0\.1:\d+          # ports
        | \d{4}-\d\d-\d\dT[\d:]+Z   # timestamps
        | \b[0-9a-f]{6,}\b          # IDs, digests and tokens
        | \b(\d+[ms])+\b            # ages";
    Regex::new(pattern).unwrap()
});

struct Step<'a> {
    language: &'a str,
    action: &'a str,
    expected_output: &'a str,
}

fn parse_steps(page: &str) -> Vec<Step<'_>> {
    let fenced = page.split("```").skip(1).step_by(2);
    let blocks: Vec<_> = fenced.map(|block| block.split_once('\n').unwrap()).collect();
    let pairs = blocks.chunks(2).map(|pair| match *pair {
        [(language, action), ("text", expected_output)] => {
            Step { language, action: action.trim(), expected_output }
        }
        _ => panic!("expected an action block and a `text` output block, found {pair:?}"),
    });
    pairs.collect()
}

/// Masks `VARIABLE_TEXT`, and collapses the column padding that depends on its width.
fn normalize_output(output: &str) -> Vec<String> {
    let masked = VARIABLE_TEXT.replace_all(output.trim(), "#");
    masked.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Returns stdout and stderr interleaved, as on a terminal. The command must fail if, and only if,
/// the page shows an error.
fn run_in_shell(alias: &str, step: &Step) -> String {
    let script = format!("exec 2>&1\n{alias}\n{}", step.action);
    let output = Command::new("/bin/sh").args(["-c", &script]).env_clear().output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let expects_success = !step.expected_output.starts_with("error: ");
    assert_eq!(output.status.success(), expects_success, "{}\n{text}", step.action);
    text
}

/// The page tells the reader to repeat `status` until it matches. Other commands run once.
async fn run_command(alias: &str, step: &Step<'_>) -> String {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let output = run_in_shell(alias, step);
        let is_match = normalize_output(&output) == normalize_output(step.expected_output);
        if is_match || step.action != "towpath status" || Instant::now() > deadline {
            return output;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Progress lines depend on timing, and a terminal overwrites them, so the page omits them.
fn remove_progress_lines(output: &str) -> String {
    let lines = output.lines().filter(|line| !line.starts_with("waiting: "));
    lines.collect::<Vec<_>>().join("\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn tutorial_commands_print_the_documented_output() {
    let page = std::fs::read_to_string(PAGE_PATH).unwrap();
    let steps = parse_steps(&page);
    assert_eq!(steps[0].action, "make playground");

    let mut console = Console::start(PROGRAM, None).await.unwrap();
    let banner = console.format_banner();
    assert_eq!(normalize_output(&banner), normalize_output(steps[0].expected_output));
    let alias = banner.lines().find(|line| line.starts_with("alias ")).unwrap();

    for step in &steps[1..] {
        let output = match step.language {
            "text input" => console.handle_input(step.action).await.unwrap(),
            "sh" => remove_progress_lines(&run_command(alias, step).await),
            language => panic!("unsupported code block language {language:?}"),
        };
        let expected = normalize_output(step.expected_output);
        assert_eq!(normalize_output(&output), expected, "{}\n{output}", step.action);
    }

    for subcommand in ["promote", "explain", "rollback", "resume"] {
        let prefix = format!("towpath {subcommand} ");
        let is_covered = steps.iter().any(|step| step.action.starts_with(&prefix));
        assert!(is_covered, "the tutorial has no `{prefix}` step");
    }
}
