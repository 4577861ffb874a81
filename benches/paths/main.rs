//! Measures each path against its baseline, and prints the table in docs/internals/performance.md.

mod baseline;
mod harness;
mod installed;
mod lambda;
mod meter;
mod queue;
mod report;
mod rows;
#[allow(dead_code)]
#[path = "../../tests/support/harness/samples.rs"]
mod samples;
mod services;

use std::{process::ExitCode, time::Instant};

use futures::future::LocalBoxFuture;

type BenchmarkGroup = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

const GROUPS: &[BenchmarkGroup] = &[
    ("commit", || Box::pin(rows::commit::measure_by_repository_size())),
    ("github", || Box::pin(rows::github::count_calls_per_commit())),
    ("burst", || Box::pin(rows::burst::run())),
    ("pace", || Box::pin(rows::github::measure_write_rate())),
    ("webhook", || Box::pin(rows::sources::measure_many_subscribers())),
    ("tags", || Box::pin(rows::sources::measure_many_tags())),
    ("start", || Box::pin(rows::functions::measure_cold_start())),
    ("memory", || Box::pin(rows::functions::measure_peak_memory())),
    ("commands", || Box::pin(rows::commands::run())),
    ("safeguards", || Box::pin(rows::safeguards::run())),
    ("bill", || Box::pin(rows::bill::run())),
];

// Fakes run on worker threads, so the main thread can block on a subprocess that calls them.
#[tokio::main(worker_threads = 4)]
async fn main() -> ExitCode {
    let requested: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let names: Vec<_> = GROUPS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = requested.iter().find(|argument| !names.contains(&argument.as_str())) {
        eprintln!("unknown row group {unknown}; expected one of: {}", names.join(" "));
        return ExitCode::from(2);
    }
    meter::init_log_counter();
    report::print_header();
    for (name, run) in GROUPS {
        if requested.is_empty() || requested.iter().any(|argument| argument == name) {
            let started = Instant::now();
            run().await;
            eprintln!("({name} took {:.0?})", started.elapsed());
        }
    }
    ExitCode::SUCCESS
}
