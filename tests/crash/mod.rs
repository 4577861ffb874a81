//! Crash tests. Each scenario runs once without faults, then once for each combination of external
//! call and `FaultKind`. Every run must end in the same state as the fault-free run.

mod final_state;
mod safeguards;
mod scenario_runner;
mod scenarios;

use similar::TextDiff;

use self::{
    scenario_runner::{FaultKind, InjectedFault},
    scenarios::{SCENARIOS, Scenario},
};
use crate::harness::case_runner::{read_env_var, run_cases, run_isolated};

/// The number of cases to run if `TOWPATH_CRASHES` is unset.
const DEFAULT_CASE_COUNT: usize = 80;

struct Case<'a> {
    scenario: Scenario,
    fault: InjectedFault,
    expected_state: &'a str,
}

impl Case<'_> {
    fn format_name(&self) -> String {
        let InjectedFault { call_id, kind } = &self.fault;
        format!("{}: {call_id}: {kind:?}", self.scenario)
    }

    fn check_final_state(&self) {
        let actual = run_isolated(self.scenario.run_scenario(Some(self.fault.clone()))).final_state;
        let expected = self.fault.normalize_state(self.expected_state);
        let actual = self.fault.normalize_state(&actual);
        let diff = TextDiff::from_lines(&expected, &actual);
        assert!(
            expected == actual,
            "{}: final state differs:\n{}",
            self.format_name(),
            diff.unified_diff()
        );
    }
}

#[test]
fn final_state_is_unchanged_by_any_single_fault() {
    let name_filter: String = read_env_var("TOWPATH_CRASH").unwrap_or_default();
    let baselines: Vec<_> = SCENARIOS
        .iter()
        .map(|scenario| (*scenario, run_isolated(scenario.run_scenario(None))))
        .collect();
    let mut cases = Vec::new();
    for (scenario, result) in &baselines {
        for (call_id, fault_kinds) in &result.calls {
            let faults =
                fault_kinds.iter().map(|&kind| InjectedFault { call_id: call_id.clone(), kind });
            let case =
                |fault| Case { scenario: *scenario, fault, expected_state: &result.final_state };
            cases.extend(faults.map(case));
        }
    }
    let call_count = baselines.iter().map(|(_, result)| result.calls.len()).sum::<usize>();
    let case_count = cases.len();
    cases.retain(|case| case.format_name().contains(&name_filter));

    // Concurrent calls arrive in any order, so the names are sorted before sampling.
    cases.sort_by_cached_key(Case::format_name);
    fastrand::Rng::with_seed(1).shuffle(&mut cases);
    // Kills after a Git or Argo CD write run first: they are few, and the hardest to recover from.
    let is_priority = |case: &Case| {
        let InjectedFault { call_id, kind } = &case.fault;
        *kind == FaultKind::KilledAfter
            && (call_id.contains("> Git ") || call_id.contains("> ArgoCd "))
            && !call_id.contains("refresh")
    };
    cases.sort_by_key(|case| !is_priority(case));
    if read_env_var::<String>("TOWPATH_CRASHES").as_deref() != Some("all") {
        cases.truncate(read_env_var("TOWPATH_CRASHES").unwrap_or(DEFAULT_CASE_COUNT));
    }
    println!(
        "{} scenarios make {call_count} calls; running {} of {case_count} cases",
        baselines.len(),
        cases.len()
    );
    run_cases(&cases, Case::check_final_state, |case| {
        format!("TOWPATH_CRASH='{}' cargo test --test integration crash::", case.format_name())
    });
}
