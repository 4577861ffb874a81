//! Runs many independent test cases, and reports all that fail.

use std::{
    env,
    fmt::Debug,
    panic::{AssertUnwindSafe, catch_unwind},
    str::FromStr,
    sync::Mutex,
    thread,
};

/// The value of an environment variable, if it is set.
pub fn read_env_var<T: FromStr<Err: Debug>>(name: &str) -> Option<T> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|error| panic!("{name}={text}: {error:?}")))
}

/// Runs `future` on a new runtime, so that no task outlives its test case.
pub fn run_isolated<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(Box::pin(future))
}

/// Runs `cases` on `TOWPATH_THREADS` threads, and prints the replay command of each that fails.
pub fn run_cases<Case: Sync>(
    cases: &[Case],
    run_case: impl Fn(&Case) + Sync,
    format_replay_command: impl Fn(&Case) -> String + Sync,
) {
    assert!(!cases.is_empty(), "no test cases selected");
    let remaining_cases = Mutex::new(cases.iter());
    let replay_commands = Mutex::new(Vec::new());
    let take_next_case = || remaining_cases.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..read_env_var("TOWPATH_THREADS").unwrap_or(1usize).max(1) {
            scope.spawn(|| {
                while let Some(case) = take_next_case() {
                    if catch_unwind(AssertUnwindSafe(|| run_case(case))).is_err() {
                        eprintln!("To reproduce, run: {}\n", format_replay_command(case));
                        replay_commands.lock().unwrap().push(format_replay_command(case));
                    }
                }
            });
        }
    });
    let replay_commands = replay_commands.into_inner().unwrap();
    assert!(
        replay_commands.is_empty(),
        "{} of {} failed:\n{}",
        replay_commands.len(),
        cases.len(),
        replay_commands.join("\n")
    );
}
