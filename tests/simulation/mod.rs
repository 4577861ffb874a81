//! Runs the real engine under seeded fault injection. Workers interleave at external calls, while
//! calls fail and users act. Invariants are checked after every step, and again once idle.
//!
//! To cover a new feature, add its user actions to `actions`, and its checks to `invariants`.

mod actions;
mod deployments;
mod events;
mod fault_injection;
mod invariants;
mod observations;
mod pipeline;
mod remedies;
mod requests;
mod version;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use self::events::run_simulation;
use crate::harness::case_runner::{read_env_var, run_cases, run_isolated};

/// The number of seeds to run if `TOWPATH_SEEDS` is unset.
const DEFAULT_SEED_COUNT: u64 = 16;

/// The label of each reported counter, and the substring that it counts in trace lines.
const TRACE_COUNTERS: [(&str, &str); 11] = [
    ("steps", ""),
    ("invocations", " begins"),
    ("actions", " == "),
    ("failed calls", ": Failed("),
    ("late effects", " takes effect late"),
    ("killed workers", ": WorkerKilled("),
    ("rollback commands", ": Rollback("),
    ("hotfix commands", ": Hotfix("),
    ("automatic rollbacks", " by AutoRollback"),
    ("merged pull requests", " merges pull request "),
    ("remedies", " a remedy of explain"),
];

#[test]
fn invariants_hold_under_fault_injection() {
    let single_seed = read_env_var("TOWPATH_SEED");
    let first_seed = read_env_var("TOWPATH_FIRST_SEED").unwrap_or(0);
    let list_seeds = || {
        (first_seed..first_seed + read_env_var("TOWPATH_SEEDS").unwrap_or(DEFAULT_SEED_COUNT))
            .collect()
    };
    let seeds: Vec<u64> = single_seed.map_or_else(list_seeds, |seed| vec![seed]);
    let counts = TRACE_COUNTERS.map(|_| AtomicUsize::new(0));
    let run_seed = |&seed: &u64| {
        let trace = run_isolated(run_simulation(seed, single_seed.is_some()));
        for ((_, marker), count) in TRACE_COUNTERS.iter().zip(&counts) {
            count.fetch_add(trace.iter().filter(|line| line.contains(marker)).count(), Relaxed);
        }
    };
    run_cases(&seeds, run_seed, |seed| {
        format!("TOWPATH_SEED={seed} cargo test --test integration simulation::invariants_hold")
    });
    println!("{} seeds", seeds.len());
    for ((label, _), count) in TRACE_COUNTERS.iter().zip(counts) {
        println!("{} {label}", count.into_inner());
    }
}

#[test]
fn same_seed_produces_same_trace() {
    let seeds: Vec<u64> = (0..read_env_var("TOWPATH_REPLAYS").unwrap_or(1)).collect();
    let compare_traces = |&seed: &u64| {
        let [first, second] =
            [(); 2].map(|()| run_isolated(run_simulation(seed, false)).join("\n"));
        let diff = similar::TextDiff::from_lines(&first, &second);
        assert!(first == second, "{:.3000}", diff.unified_diff().to_string());
    };
    run_cases(&seeds, compare_traces, |seed| {
        format!("TOWPATH_REPLAYS={} cargo test --test integration simulation::same_seed", seed + 1)
    });
}
