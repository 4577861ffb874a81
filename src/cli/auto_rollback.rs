//! Reports the automatic rollback of a promotion that `--wait` waited for.

use tokio::time::timeout;

use super::{
    failure::{ExitStatus, Failure},
    session::Session,
    wait::{MIN_POLL_TIMEOUT, append_reason},
};
use crate::model::{Command, ENGINE_ACTOR, EnvName, Kind, Page, Phase, PromotionView};

/// The number of an environment's newest promotions that are searched.
const SEARCH_LIMIT: usize = 20;

impl Session<'_, '_> {
    /// Adds a note to `failure` if `autoRollback` reverted the newest promotion that satisfies
    /// `is_awaited`, because a manual rollback would then go back further. Returns that rollback.
    pub async fn report_auto_rollback(
        &self,
        environment: &EnvName,
        is_awaited: impl Fn(&PromotionView) -> bool,
        failure: &mut Failure,
    ) -> Option<PromotionView> {
        if failure.exit_status == ExitStatus::TimedOut {
            return None;
        }
        let request = self.client.send_command::<Page<PromotionView>>(Command::List {
            coverage: false,
            kind: Kind::Promotion,
            namespace: Some(environment.namespace.clone()),
            environment: Some(environment.name.clone()),
            selector: None,
            limit: Some(SEARCH_LIMIT),
            next: None,
        });
        let Ok(Ok(page)) = timeout(MIN_POLL_TIMEOUT, request).await else {
            failure.lines.push(format!(
                "note: could not check for an automatic rollback; see `towpath get promotions -e {environment}`"
            ));
            return None;
        };
        let rollback = find_auto_rollback(&page.items, is_awaited)?;
        failure.lines.push(format_note(environment, rollback));
        Some(rollback.clone())
    }
}

/// `promotions` is sorted newest first.
fn find_auto_rollback(
    promotions: &[PromotionView],
    is_awaited: impl Fn(&PromotionView) -> bool,
) -> Option<&PromotionView> {
    let is_auto_rollback = |view: &&PromotionView| {
        let status = &view.status.progress;
        status.rollback && status.requested_by.as_deref() == Some(ENGINE_ACTOR)
    };
    let later_promotions = &promotions[..promotions.iter().position(is_awaited)?];
    // A rollback that follows another completed promotion reverts that promotion instead.
    later_promotions
        .iter()
        .rfind(|view| is_auto_rollback(view) || view.status.progress.phase == Phase::Completed)
        .filter(is_auto_rollback)
}

fn format_note(environment: &EnvName, rollback: &PromotionView) -> String {
    let summary = &rollback.status.summary;
    let name = rollback.metadata.get_qualified_name();
    let status = &rollback.status.progress;
    let action = match status.phase {
        Phase::Pending | Phase::Promoting => "is rolling",
        Phase::Completed => "rolled",
        phase => {
            let note = format!("note: autoRollback to {summary} ({name}) ended as {phase:?}");
            return append_reason(note, status.error.as_ref());
        }
    };
    format!(
        "note: autoRollback {action} {environment} back to {summary} as {name}; `towpath rollback` is not needed"
    )
}
