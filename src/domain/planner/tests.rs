//! Case tables and properties of the planner.

use std::assert_matches;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, from_value, json};

use super::*;
use crate::{
    domain::environment_update::EnvironmentUpdate,
    model::{
        Block, CommitIntent, EnvironmentUid, Gate, Hold, OperationError, Promotion, Rejection, Step,
    },
};

const NOW: Timestamp = Timestamp::constant(1_900_000_000, 0);
const PATCH: &str = r#"{"argoCDAppUpdates": [{"appName": "a", "sourceUpdates": [
    {"repoURL": "https://git.example/a/b", "kustomize": {"images": ["acme/api"]}}]}]}"#;
const COMMIT: &str = r#"{"gitRepoUpdates": [{"repoURL": "https://git.example/a/b",
    "writeBranch": "main", "kustomize": {"images": [{"image": "acme/api", "path": "a"}]}}]}"#;

/// `sequence` is the state's position in discovery order.
fn build_state(version: &str, sequence: i64) -> State {
    let image = json!({"repoURL": "acme/api", "tag": version, "digest": format!("sha256:{:064x}", sequence)});
    State::new(
        [from_value(json!({"image": image})).unwrap()],
        NOW - SignedDuration::from_secs(1000 - sequence),
    )
}

fn build_promotion(state: State, requester: Option<&str>) -> Promotion {
    let metadata =
        from_value(json!({"namespace": "shop", "name": format!("to-{}", state.id.as_short())}))
            .unwrap();
    let mut promotion = Promotion::new(metadata, "shop/prod".parse().unwrap(), state, NOW);
    promotion.requester = requester.map(str::to_owned);
    promotion.status.requested_by = promotion.requester.clone();
    promotion
}

/// An automatic environment in which `current` is deployed.
fn build_update(mechanisms: &str, current: State) -> EnvironmentUpdate {
    let mechanisms: Value = serde_json::from_str(mechanisms).unwrap();
    let environment = json!({
        "metadata": {"namespace": "shop", "name": "prod"},
        "spec": {"subscriptions": {"upstreamEnvs": [{"name": "stage"}]}, "promotionMechanisms": mechanisms},
    });
    let mut record =
        EnvironmentRecord::new(&from_value(environment).unwrap(), EnvironmentUid("uid".into()));
    record.policy = from_value(json!({"name": "prod", "automatic": true})).unwrap();
    let mut update = EnvironmentUpdate::new(&record, NOW);
    start_promotion(&mut update, build_promotion(current, None));
    update.set_current_state();
    update.record.run = None;
    let fingerprint = crate::model::compute_fingerprint(&record.spec.promotion_mechanisms);
    update.record.current.as_mut().unwrap().mechanisms_fingerprint = Some(fingerprint);
    update
}

fn start_promotion(update: &mut EnvironmentUpdate, promotion: Promotion) {
    update.enqueue_promotion(promotion);
    update.begin_run(Vec::new());
}

fn build_block(state: &State) -> Block {
    Block {
        artifact: state.iter_artifacts().next().unwrap(),
        by: "admin".into(),
        at: NOW,
        reason: None,
    }
}

fn plan_action(
    record: &EnvironmentRecord,
    blocks: Vec<Block>,
    candidates: Vec<(State, GateInputs)>,
    now: Timestamp,
) -> NextAction {
    let rules = &GateRules { blocks, freezes: Vec::new() };
    plan_next_action(record, &Evidence { rules, active: GateInputs::default(), candidates }, now)
        .action
}

#[test]
fn closed_gate_ends_promotion_according_to_write_status() {
    type Setup = fn(&mut EnvironmentUpdate);
    let store_intent: Setup = |update| {
        update.start_promotion();
        let intent = CommitIntent { base: None, at: NOW, value_fingerprints: Default::default() };
        update.record.run.as_mut().unwrap().step = Step::Write { intent: Some(intent) };
    };
    let cases: [(&str, Setup, WriteStatus); 6] = [
        (COMMIT, |_| {}, WriteStatus::NotWritten),
        (COMMIT, EnvironmentUpdate::start_promotion, WriteStatus::NotWritten),
        (COMMIT, store_intent, WriteStatus::Unconfirmed),
        (PATCH, |_| {}, WriteStatus::NotWritten),
        (PATCH, EnvironmentUpdate::start_promotion, WriteStatus::Unconfirmed),
        (PATCH, EnvironmentUpdate::record_patch, WriteStatus::Written),
    ];
    for (index, (mechanisms, set_up, expected)) in cases.into_iter().enumerate() {
        let state = build_state("1.1.0", 2);
        let mut update = build_update(mechanisms, build_state("1.0.0", 1));
        start_promotion(&mut update, build_promotion(state.clone(), None));
        set_up(&mut update);
        assert_eq!(get_write_status(&update.record), expected, "case {index}");
        assert_eq!(plan_action(&update.record, Vec::new(), Vec::new(), NOW), NextAction::Continue);

        let action = plan_action(&update.record, vec![build_block(&state)], Vec::new(), NOW);
        match expected {
            WriteStatus::NotWritten => {
                assert_matches!(action, NextAction::Finish(Outcome::Blocked(_)))
            }
            WriteStatus::Unconfirmed => {
                assert_matches!(action, NextAction::ConfirmThenFinish(Outcome::Blocked(_)))
            }
            WriteStatus::Written => assert_eq!(action, NextAction::Continue),
        }
    }
}

#[test]
fn only_stalled_promotion_yields_to_successor() {
    for (is_failing, successor, elapsed_seconds, is_superseded) in [
        (false, Some("alice"), 600, false),
        (false, None, 600, false),
        (true, Some("alice"), 0, true),
        (true, None, 59, false),
        (true, None, 60, true),
    ] {
        let mut update = build_update(COMMIT, build_state("1.0.0", 1));
        start_promotion(&mut update, build_promotion(build_state("1.1.0", 2), None));
        update.start_promotion();
        if is_failing {
            update.handle_error(&OperationError::transient("503"));
        }
        update.enqueue_promotion(build_promotion(build_state("1.2.0", 3), successor));
        let now = NOW + SignedDuration::from_secs(elapsed_seconds);
        let action = plan_action(&update.record, Vec::new(), Vec::new(), now);
        let is_finished = matches!(action, NextAction::Finish(Outcome::Superseded { .. }));
        assert_eq!(
            is_finished, is_superseded,
            "{is_failing} {successor:?} {elapsed_seconds}: {action:?}"
        );
    }
}

#[test]
fn version_before_blocked_one_is_minimum() {
    let current = build_state("20240101.0.0", 1);
    let record = build_update(COMMIT, current.clone()).record;
    let build_candidates = |last_unblocked: Option<&str>| {
        let last_unblocked = last_unblocked.map(|version| build_state(version, 0));
        vec![(build_state("1.1.0", 2), GateInputs { last_unblocked, ..GateInputs::default() })]
    };
    for last_unblocked in [None, Some("1.1.0"), Some("1.2.0")] {
        let action = plan_action(
            &record,
            vec![build_block(&current)],
            build_candidates(last_unblocked),
            NOW,
        );
        assert_matches!(action, NextAction::Wait(_), "{last_unblocked:?}");
    }
    let candidates = build_candidates(Some("1.0.0"));
    assert_matches!(
        plan_action(&record, Vec::new(), candidates.clone(), NOW),
        NextAction::Wait(WaitReason::Gate { error, .. }) if error.gate == Gate::Order
    );
    assert_eq!(
        plan_action(&record, vec![build_block(&current)], candidates, NOW),
        NextAction::Promote { index: 0 }
    );
}

#[test]
fn automatic_promotion_takes_newest_eligible_state() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut promoted_count = 0;
    for _ in 0..2000 {
        let current_minor = random.u32(..6);
        let current_sequence = random.i64(0..4) * 2;
        let mut update =
            build_update(COMMIT, build_state(&format!("1.{current_minor}.0"), current_sequence));
        let is_held = random.u8(..8) == 0;
        update.record.hold =
            is_held.then(|| Hold { since: NOW, by: "alice".into(), reason: "test".into() });

        let mut blocks = Vec::new();
        let mut candidates = Vec::new();
        let mut expected = None;
        let mut is_searching = !is_held;
        for (index, sequence) in [9, 7, 5, 3, 1].into_iter().enumerate() {
            let minor = random.u32(..6);
            let state = build_state(&format!("1.{minor}.{sequence}"), sequence);
            let is_blocked = random.u8(..4) == 0;
            let is_rejected = random.u8(..6) == 0;
            is_searching &= !is_rejected && sequence > current_sequence;
            if is_searching && !is_blocked && minor >= current_minor {
                expected.get_or_insert(index);
            }
            blocks.extend(is_blocked.then(|| build_block(&state)));
            let rejection = is_rejected.then_some(Rejection::RolledBack);
            candidates.push((state, GateInputs { rejection, ..GateInputs::default() }));
        }
        match plan_action(&update.record, blocks, candidates, NOW) {
            NextAction::Promote { index } => assert_eq!(Some(index), expected),
            action => {
                assert_eq!(expected, None);
                assert_matches!(action, NextAction::Wait(_));
            }
        }
        promoted_count += usize::from(expected.is_some());
    }
    assert!(promoted_count > 500, "only {promoted_count} cases promote");
}
