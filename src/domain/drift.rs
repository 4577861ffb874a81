//! Detects values in Git that differ from what towpath last wrote, so that automatic promotion does
//! not undo a manual rollback.

use super::{environment_update::EnvironmentUpdate, selection::parse_version};
use crate::{
    edit::ValueEdit,
    model::{
        BranchId, ENGINE_ACTOR, Outcome, Rejection, Trigger, ValueFingerprints, compute_fingerprint,
    },
};

enum Drift {
    /// A value differs from the one that towpath last wrote.
    Changed(String),
    /// towpath has not written the value yet, and would lower it.
    Higher(String),
}

impl EnvironmentUpdate {
    /// If no user requested the active promotion and `edits` would overwrite drift, cancels it, sets
    /// a hold and returns true.
    pub fn hold_on_drift(&mut self, branch: &BranchId, edits: &[ValueEdit]) -> bool {
        let trigger = self.get_active_promotion().map(|promotion| promotion.get_trigger());
        let last_written = self.record.value_fingerprints.get(&compute_fingerprint(branch));
        let detail = match (trigger, detect_drift(edits, last_written)) {
            (Some(Trigger::Automatic | Trigger::AutoRollback), Some(Drift::Changed(detail))) => {
                self.reject_if_reverted(branch, edits);
                detail
            }
            (Some(Trigger::Automatic), Some(Drift::Higher(detail))) => detail,
            _ => return false,
        };
        // Recording the observed values lets the next attempt after `resume` proceed.
        let observed_values =
            edits.iter().map(|edit| (get_edit_key(edit), compute_fingerprint(&edit.before)));
        self.record_values(branch, observed_values.collect());
        let outcome = Outcome::Drifted { detail: detail.clone() };
        self.end_active_promotion(outcome.clone());
        // `autoRollback` ignores the hold, and would no longer detect this drift.
        self.record.current.iter_mut().for_each(|current| current.can_auto_rollback = false);
        self.end_unstarted_promotions(
            |promotion| promotion.get_trigger() == Trigger::AutoRollback,
            &outcome,
        );
        self.set_hold(ENGINE_ACTOR.to_owned(), detail);
        true
    }

    /// Rejects the current state if `edits` overwrite a value that was changed in Git.
    pub fn reject_if_reverted(&mut self, branch: &BranchId, edits: &[ValueEdit]) {
        let last_written = self.record.value_fingerprints.get(&compute_fingerprint(branch));
        let is_changed = matches!(detect_drift(edits, last_written), Some(Drift::Changed(_)));
        // In a later stage, the current state is the new one, which nobody has reverted.
        if is_changed && !self.record.has_run_written() {
            self.reject_current_state(Rejection::Reverted);
        }
    }

    pub fn record_values(&mut self, branch: &BranchId, values: ValueFingerprints) {
        let rollout = self.record.run.as_mut().and_then(|run| run.rollout.as_mut());
        if let Some(rollout) = rollout {
            // A stage writes only some of the branch's keys.
            for branch_values in
                [&mut rollout.value_fingerprints, &mut self.record.value_fingerprints]
                    .into_iter()
                    .filter(|_| !values.is_empty())
            {
                branch_values
                    .entry(compute_fingerprint(branch))
                    .or_default()
                    .extend(values.clone());
            }
            return;
        }
        match values.is_empty() {
            true => self.record.value_fingerprints.remove(&compute_fingerprint(branch)),
            false => self.record.value_fingerprints.insert(compute_fingerprint(branch), values),
        };
    }
}

fn get_edit_key(edit: &ValueEdit) -> String {
    compute_fingerprint(&(&edit.file, &edit.key))
}

/// Returns the fingerprint of the value that each of `edits` writes.
pub fn fingerprint_values(edits: &[ValueEdit]) -> ValueFingerprints {
    edits.iter().map(|edit| (get_edit_key(edit), compute_fingerprint(&Some(&edit.after)))).collect()
}

/// Returns the reason that an automatic promotion must not apply `edits`, given `last_written`.
fn detect_drift(edits: &[ValueEdit], last_written: Option<&ValueFingerprints>) -> Option<Drift> {
    let mut changed_edits = edits.iter().filter(|edit| edit.before.as_ref() != Some(&edit.after));
    changed_edits.find_map(|edit| {
        let ValueEdit { file, key: key_path, .. } = edit;
        let observed =
            edit.version_before.as_deref().or(edit.before.as_deref()).unwrap_or("nothing");
        match last_written.and_then(|values| values.get(&get_edit_key(edit))) {
            Some(written_fingerprint)
                if *written_fingerprint == compute_fingerprint(&edit.before) =>
            {
                None
            }
            Some(_) => Some(Drift::Changed(format!(
                "{key_path} in {file} was changed in Git to {observed:.200}"
            ))),
            None => {
                let to_version = |text: &Option<String>| parse_version(text.as_deref()?);
                let (before, after) =
                    to_version(&edit.version_before).zip(to_version(&edit.version_after))?;
                let is_downgrade = after.cmp_precedence(&before).is_lt();
                is_downgrade.then(|| {
                    Drift::Higher(format!(
                        "{key_path} in {file} is at {before}, which is above {after}"
                    ))
                })
            }
        }
    })
}
