//! Pull request state shared by the forge fakes, with helpers to merge and close.

use super::{Commit, Repo};

/// The account that merges every pull request.
pub const MERGE_USER: &str = "reviewer";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PullRequest {
    pub number: u64,
    pub head: String,
    pub base: String,
    pub title: String,
    pub body: String,
    pub state: PullState,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PullState {
    Open,
    Closed,
    Merged { commit: String, method: MergeMethod },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MergeMethod {
    Commit,
    Squash,
    Rebase,
}

pub(crate) enum OpenPullError {
    NoSuchBranch,
    AlreadyOpen(u64),
}

impl Repo {
    /// Oldest first.
    pub fn list_pull_requests(&self) -> Vec<PullRequest> {
        self.pulls.lock().unwrap().clone()
    }

    pub fn set_pull_requests(&self, pull_requests: Vec<PullRequest>) {
        *self.pulls.lock().unwrap() = pull_requests;
    }

    pub fn get_pull_request(&self, number: u64) -> Option<PullRequest> {
        self.list_pull_requests().into_iter().find(|pull| pull.number == number)
    }

    pub(crate) fn open_pull_request(
        &self,
        head: &str,
        base: &str,
        title: &str,
        body: &str,
    ) -> Result<PullRequest, OpenPullError> {
        let mut pulls = self.pulls.lock().unwrap();
        if !self.has_branch(head) || !self.has_branch(base) {
            return Err(OpenPullError::NoSuchBranch);
        }
        let mut open = pulls.iter().filter(|pull| pull.state == PullState::Open);
        if let Some(pull) = open.find(|pull| pull.head == head && pull.base == base) {
            return Err(OpenPullError::AlreadyOpen(pull.number));
        }
        let [head, base, title, body] = [head, base, title, body].map(str::to_owned);
        let pull = PullRequest {
            number: pulls.len() as u64 + 1,
            head,
            base,
            title,
            body,
            state: PullState::Open,
        };
        pulls.push(pull.clone());
        Ok(pull)
    }

    /// Closes a pull request without merging it. Does nothing if it is not open.
    pub fn close_pull_request(&self, number: u64) {
        let pull = &mut self.pulls.lock().unwrap()[number as usize - 1];
        if pull.state == PullState::Open {
            pull.state = PullState::Closed;
        }
    }

    /// The comments on pull request `number`, oldest first.
    pub fn list_comments(&self, number: u64) -> Vec<String> {
        let comments = self.comments.lock().unwrap();
        comments
            .iter()
            .filter(|comment| comment.0 == number)
            .map(|(_, body)| body.clone())
            .collect()
    }

    pub(crate) fn add_comment(&self, number: u64, body: &str) {
        self.comments.lock().unwrap().push((number, body.trim_end().to_owned()));
    }

    pub fn has_conflict(&self, pull: &PullRequest) -> bool {
        let tips = self.bare.get_head(&pull.base).zip(self.bare.get_head(&pull.head));
        pull.state == PullState::Open
            && tips.is_some_and(|(base, head)| self.merge_trees(&base, &head).is_err())
    }

    /// Returns the tree that results from merging two commits. Fails on a conflict.
    fn merge_trees(&self, ours: &str, theirs: &str) -> Result<String, String> {
        self.bare.run_git(&["merge-tree", "--write-tree", ours, theirs], b"")
    }

    /// Merges an open pull request and returns the base's new head. Panics on a conflict.
    pub fn merge_pull_request(&self, number: u64, method: MergeMethod) -> String {
        let pull = &mut self.pulls.lock().unwrap()[number as usize - 1];
        assert_eq!(pull.state, PullState::Open, "pull request {number} cannot be merged");
        let head = self.get_head(&pull.head);
        let commit = self.advance_branch(&pull.base, |base| {
            let base = base.expect("the base branch does not exist");
            let commit_merge = |parents: &[&str], message: String| {
                let tree = self.merge_trees(base, &head).expect("merge conflict");
                self.bare.commit_tree(&tree, parents, &format!("{message}\n")).unwrap()
            };
            match method {
                MergeMethod::Commit => commit_merge(
                    &[base, &head],
                    format!("Merge pull request #{number} from {}", pull.head),
                ),
                MergeMethod::Squash => commit_merge(&[base], format!("{} (#{number})", pull.title)),
                MergeMethod::Rebase => self
                    .list_commits(&format!("{base}..{head}"))
                    .iter()
                    .rev()
                    .fold(base.to_owned(), |onto, commit| self.cherry_pick(commit, &onto)),
            }
        });
        pull.state = PullState::Merged { commit: commit.clone(), method };
        commit
    }

    /// Commits the changes of `commit` on top of `onto`.
    fn cherry_pick(&self, commit: &Commit, onto: &str) -> String {
        // Git 2.39 has no `--merge-base`, so a temporary commit makes the parent the merge base.
        let onto_tree = format!("{onto}^{{tree}}");
        let ours = self.bare.commit_tree(&onto_tree, &[&commit.parents[0]], "Temporary\n").unwrap();
        let tree = self.merge_trees(&ours, &commit.id).expect("merge conflict");
        self.bare.commit_tree(&tree, &[onto], &format!("{}\n", commit.message)).unwrap()
    }
}
