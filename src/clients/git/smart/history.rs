//! Lists the commits that are reachable from a head but not from a base.

use std::collections::{BinaryHeap, HashMap};

use super::{
    session::{Session, parse_commits},
    wire::ObjectFilter,
};
use crate::{
    clients::git::{
        Ancestry, LogEntry,
        object::{Commit, Oid, build_commit_not_found_error},
    },
    model::OperationError,
};

const MAX_COMMITS_SINCE_BASE: usize = 1000;
const MAX_COMMITS_WITHOUT_BASE: usize = 100;

impl Session<'_> {
    pub async fn get_ancestry(
        &mut self,
        base: Option<Oid>,
        head: Oid,
    ) -> Result<Ancestry, OperationError> {
        let limit = if base.is_some() { MAX_COMMITS_SINCE_BASE } else { MAX_COMMITS_WITHOUT_BASE };
        if let Some(commits) = base.and_then(|base| self.get_cached_linear_history(base, head)) {
            return Ok(Ancestry::Descendant { commits, is_complete: true });
        }
        let fetched = self.fetch_commit(head, base, limit, ObjectFilter::CommitsOnly).await?;
        let fetched = fetched.ok_or_else(|| build_commit_not_found_error(head))?;
        let mut log = sort_newest_first(head, parse_commits(&fetched.objects)?);
        let is_truncated = log.iter().any(|(id, commit)| {
            fetched.shallow.contains(id) && commit.parents.iter().any(|&p| Some(p) != base)
        });
        if let Some(base) = base {
            let reaches_base = log.iter().any(|(_, commit)| commit.parents.contains(&base));
            if !(reaches_base || is_truncated && self.has_ancestor(head, base).await?) {
                return Ok(Ancestry::Unrelated);
            }
        }
        let is_complete = !is_truncated && log.len() <= limit;
        log.truncate(limit);
        Ok(Ancestry::Descendant {
            commits: log.into_iter().map(to_log_entry).collect(),
            is_complete,
        })
    }

    /// Fast path with no request: every commit from `base` to `head` is cached and is not a merge.
    fn get_cached_linear_history(&mut self, base: Oid, head: Oid) -> Option<Vec<LogEntry>> {
        let mut log = Vec::new();
        let mut next = head;
        while next != base {
            let is_cached = log.len() < MAX_COMMITS_SINCE_BASE && self.has_object(next);
            let commit = self.get_commit(next).ok().filter(|_| is_cached)?;
            let [parent] = commit.parents[..] else { return None };
            log.push(to_log_entry((next, commit)));
            next = parent;
        }
        Some(log)
    }

    /// Given `have head`, a server omits all ancestors of `head`, at any depth.
    async fn has_ancestor(&mut self, head: Oid, commit: Oid) -> Result<bool, OperationError> {
        let fetched = self.fetch_commit(commit, Some(head), 1, ObjectFilter::CommitsOnly).await?;
        Ok(fetched.is_some_and(|fetched| fetched.objects.iter().all(|object| object.id != commit)))
    }
}

fn to_log_entry((id, commit): (Oid, Commit)) -> LogEntry {
    let parents = commit.parents.into_iter().map(Into::into).collect();
    LogEntry { id: id.into(), parents, message: commit.message }
}

/// Sorts the `commits` reachable from `head` by time, but never a parent before its child.
fn sort_newest_first(head: Oid, mut commits: HashMap<Oid, Commit>) -> Vec<(Oid, Commit)> {
    let mut child_counts: HashMap<Oid, usize> = HashMap::new();
    let mut unvisited = vec![head];
    while let Some(id) = unvisited.pop() {
        for &parent in commits.get(&id).iter().flat_map(|commit| &commit.parents) {
            let count = child_counts.entry(parent).or_default();
            *count += 1;
            if *count == 1 {
                unvisited.push(parent);
            }
        }
    }
    let mut log = Vec::new();
    let mut ready = BinaryHeap::from([(0, head)]);
    while let Some((_, id)) = ready.pop() {
        let Some(commit) = commits.remove(&id) else { continue };
        for parent in &commit.parents {
            let count = child_counts.entry(*parent).and_modify(|count| *count -= 1).or_default();
            if let (0, Some(next)) = (*count, commits.get(parent)) {
                ready.push((next.time, *parent));
            }
        }
        log.push((id, commit));
    }
    log
}
