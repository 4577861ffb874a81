//! Determines the outcome of commits whose responses were lost.
//!
//! A commit applies only to the head that it was created for. Once the branch has advanced past
//! that head, the commit is either in the history, identified by its trailer, or never will be.

use std::collections::{HashMap, HashSet, VecDeque};

use jiff::Timestamp;

use crate::{
    clients::git::{Ancestry, Repository},
    domain::{commit_message::has_trailer, environment_update::IN_FLIGHT_WINDOW},
    model::{BranchUpdate, CommitId, CommitIntent, EnvironmentRecord, OperationError, Promotion},
};

/// Bounds the requests of one search for a commit.
const MAX_HISTORY_PAGES: usize = 20;

#[derive(Debug, Clone, PartialEq)]
pub enum CommitOutcome {
    Committed(CommitId),
    /// The commit can no longer be applied.
    NotCommitted,
    /// The commit may still be applied. Resending is safe: at most one attempt can succeed.
    InFlight,
    /// The observed head does not descend from the base, so the read may be stale.
    Unknown,
}

/// Queries the history of one head, memoized per commit range.
pub struct BranchHistory<'a> {
    repo: &'a dyn Repository,
    head: Option<CommitId>,
    now: Timestamp,
    ancestry_by_range: HashMap<(Option<CommitId>, CommitId), Ancestry>,
}

impl<'a> BranchHistory<'a> {
    pub fn new(repo: &'a dyn Repository, head: Option<&CommitId>, now: Timestamp) -> Self {
        Self { repo, head: head.cloned(), now, ancestry_by_range: HashMap::new() }
    }

    async fn get_ancestry(
        &mut self,
        base: Option<&CommitId>,
        tip: &CommitId,
    ) -> Result<&Ancestry, OperationError> {
        let range = (base.cloned(), tip.clone());
        if !self.ancestry_by_range.contains_key(&range) {
            let ancestry = self.repo.list_commits_since(base, tip).await?;
            self.ancestry_by_range.insert(range.clone(), ancestry);
        }
        Ok(&self.ancestry_by_range[&range])
    }

    async fn is_unrelated_to(&mut self, base: Option<&CommitId>) -> Result<bool, OperationError> {
        let Some(head) = self.head.clone() else { return Ok(true) };
        Ok(*self.get_ancestry(base, &head).await? == Ancestry::Unrelated)
    }

    /// Fails with a terminal error if the history is too long to search. Repeating the edit could
    /// then undo a later revert.
    pub async fn resolve_outcome(
        &mut self,
        promotion: &Promotion,
        intent: &CommitIntent,
    ) -> Result<CommitOutcome, OperationError> {
        let is_recent = self.now < intent.at + IN_FLIGHT_WINDOW;
        if intent.base == self.head {
            return Ok(if is_recent {
                CommitOutcome::InFlight
            } else {
                CommitOutcome::NotCommitted
            });
        }
        let is_unrelated = self.is_unrelated_to(intent.base.as_ref()).await?;
        if is_unrelated && is_recent {
            return Ok(CommitOutcome::Unknown);
        }
        // If the history was rewritten, it may still contain the commit, so search without a base.
        let base = intent.base.as_ref().filter(|_| !is_unrelated);
        let own_commit = self.find_commit(promotion, base).await?;
        Ok(own_commit.map_or(CommitOutcome::NotCommitted, CommitOutcome::Committed))
    }

    /// Searches the commits after `base`, and continues a truncated listing at its boundary.
    async fn find_commit(
        &mut self,
        promotion: &Promotion,
        base: Option<&CommitId>,
    ) -> Result<Option<CommitId>, OperationError> {
        let mut tips = VecDeque::from_iter(self.head.clone());
        let mut visited = HashSet::new();
        for _ in 0..MAX_HISTORY_PAGES {
            let Some(tip) = tips.pop_front() else { break };
            // The commit descends from `base`, so an unrelated tip cannot contain it.
            let Ancestry::Descendant { commits, is_complete } =
                self.get_ancestry(base, &tip).await?
            else {
                continue;
            };
            if let Some(commit) = commits.iter().find(|c| has_trailer(&c.message, promotion)) {
                return Ok(Some(commit.id.clone()));
            }
            visited.extend(commits.iter().map(|commit| commit.id.clone()));
            tips.retain(|tip| !visited.contains(tip));
            let parents = commits.iter().filter(|_| !is_complete).flat_map(|c| &c.parents);
            for parent in parents {
                if Some(parent) != base && !visited.contains(parent) && !tips.contains(parent) {
                    tips.push_back(parent.clone());
                }
            }
        }
        if tips.is_empty() {
            return Ok(None);
        }
        Err(OperationError::terminal(format!(
            "it is unclear whether a commit that got no response was applied: it is not among the \
             last {} commits; search the branch for `{}`, then promote again or roll back",
            visited.len(),
            promotion.format_trailer()
        )))
    }

    /// Fails if the head lacks this environment's recent commit. GitHub can serve stale reads,
    /// which would make a rollback look like a no-op and towpath's last write look like drift.
    pub async fn require_fresh_head(
        &mut self,
        record: &EnvironmentRecord,
        update: &BranchUpdate<'_>,
    ) -> Result<(), OperationError> {
        let now = self.now;
        let recent = record.current.iter().filter(|current| now < current.since + IN_FLIGHT_WINDOW);
        let mut written = recent
            .flat_map(|current| &current.branch_writes)
            .map(|branch_write| &branch_write.written);
        if let Some(last_write) = written.find(|last_write| {
            last_write.repo == *update.repo && last_write.branch == *update.branch
        }) && self.head.as_ref() != Some(&last_write.commit)
            && self.is_unrelated_to(Some(&last_write.commit)).await?
        {
            return Err(OperationError::transient(format!(
                "stale read of {}: head {} does not contain commit {}",
                update.branch,
                self.head.as_ref().map_or("(none)", |head| head.as_str()),
                last_write.commit
            )));
        }
        Ok(())
    }
}
