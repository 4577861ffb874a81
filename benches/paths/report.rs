//! The Markdown table. Rows are printed as they are measured.

use std::{
    fmt::Display,
    time::{Duration, Instant},
};

pub fn print_header() {
    println!("| Path | Target | Figure | Baseline | Ratio | Result |\n|---|---|---|---|---|---|");
}

fn print_row(cells: [&str; 5], is_met: bool) {
    println!("| {} | {} |", cells.join(" | "), if is_met { "Met" } else { "**Missed**" });
}

pub fn print_note(label: &str, measured: &str) {
    println!("| {label} | | {measured} | | | |");
}

pub fn print_check(label: &str, target: &str, measured: impl Display, is_met: bool) {
    print_row([label, target, &measured.to_string(), "", ""], is_met);
}

pub fn print_limit_check(label: &str, limit: usize, unit: &str, measured: usize) {
    print_check(label, &format!("At most {limit} {unit}"), measured, measured <= limit);
}

pub fn print_speedup_check(label: &str, min_speedup: f64, measured: Duration, baseline: Duration) {
    let ratio = baseline.div_duration_f64(measured);
    let target =
        if min_speedup > 1.0 { format!("{min_speedup}× faster") } else { "No slower".to_owned() };
    print_row(
        [
            label,
            &target,
            &format_duration(measured),
            &format_duration(baseline),
            &format!("{ratio:.1}×"),
        ],
        ratio >= min_speedup,
    );
}

pub fn print_growth_check(label: &str, max_ratio: f64, large: Duration, small: Duration) {
    let ratio = large.div_duration_f64(small);
    let target = format!("At most {max_ratio}× as long");
    print_row(
        [label, &target, &format_duration(large), &format_duration(small), &format!("{ratio:.1}×")],
        ratio <= max_ratio,
    );
}

fn format_duration(duration: Duration) -> String {
    match duration.as_millis() {
        ..10_000 => format!("{} ms", duration.as_millis()),
        _ => format!("{:.0} s", duration.as_secs_f64()),
    }
}

pub fn measure_duration<T>(operation: impl FnOnce() -> T) -> Duration {
    let started = Instant::now();
    operation();
    started.elapsed()
}

pub fn compute_median(trials: impl IntoIterator<Item = Duration>) -> Duration {
    let mut trials: Vec<_> = trials.into_iter().collect();
    trials.sort();
    trials[trials.len() / 2]
}
