//! Runs the Git and forge contract suites against real Gitea, then validates with `git fsck`.

#[path = "../contract/git/forge_suite.rs"]
mod forge_suite;
#[path = "../contract/git/suite.rs"]
pub mod suite;

use axum::{Router, http::HeaderMap};
use fakes::{
    Server,
    git::{MergeMethod, Repo},
};
use towpath::clients::{Access, Credential, git::GitHost};

use self::{
    forge_suite::expand_forge_cases,
    suite::{
        HostedRepo, build_commit, expand_repository_cases, parse_branch, parse_value, push_commit,
    },
};
use crate::gitea::{Gitea, GiteaRepo, PASSWORD, USER};

impl HostedRepo for GiteaRepo<'_> {
    fn url(&self) -> String {
        self.url()
    }

    fn access(&self) -> Access {
        self.gitea.build_access()
    }

    fn with_clone<T>(&self, action: impl FnOnce(&Repo) -> T) -> T {
        self.with_clone(action)
    }

    async fn protect_branch(&self, branch: &str) {
        self.protect_branch(branch).await;
    }

    async fn merge_pull_request(&self, number: u64, method: MergeMethod) -> String {
        self.merge_pull_request(number, method).await
    }

    fn get_merge_user(&self) -> &str {
        USER
    }

    async fn list_comments(&self, number: u64) -> Vec<String> {
        self.list_comments(number).await
    }
}

macro_rules! run_cases_on_gitea {
    ($suite:ident: $($case:ident),*) => {
        let gitea = Gitea::start().await;
        $(
            println!("{}", stringify!($case));
            let repo = gitea.create_repo(stringify!($case), INITIAL_FILES).await;
            $suite::$case(&repo).await;
            repo.run_fsck();
        )*
    };
}

#[tokio::test]
async fn gitea_satisfies_repository_contract() {
    const INITIAL_FILES: &[(&str, &str)] = &[];
    expand_repository_cases!(run_cases_on_gitea);
}

#[tokio::test]
async fn gitea_satisfies_forge_contract() {
    const INITIAL_FILES: &[(&str, &str)] = &[("README.md", "")];
    expand_forge_cases!(run_cases_on_gitea);
}

#[tokio::test]
async fn push_with_password_triggers_gitea_webhook() {
    let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
    let handler = async move |headers: HeaderMap, body: String| {
        sender.send((headers["x-gitea-event"].clone(), body)).unwrap();
    };
    let receiver = Server::start(|_| Router::new().fallback(handler)).await;
    let gitea = Gitea::start().await;
    let repo = gitea.create_repo("config", &[("a", "1")]).await;
    repo.add_webhook(&receiver.url(), "secret").await;

    let credential = Credential::Password { username: USER.into(), password: PASSWORD.into() };
    let host = GitHost::new(&Access { credential, ..gitea.build_access() }).unwrap();
    let url = parse_value(repo.url().trim_end_matches(".git"));
    let client = host.get_repository(&url).unwrap();
    let head = client.read_files(&parse_branch("main"), &[]).await.unwrap().unwrap().commit;
    let commit_id = push_commit(&*client, &build_commit(&head, &[("a", "2")])).await;
    assert_eq!(
        host.get_forge(&url)
            .unwrap()
            .find_pull_request(&parse_value("absent"), &parse_value("main"))
            .await,
        Ok(None)
    );

    let wait_for_delivery = async {
        while events
            .recv()
            .await
            .is_some_and(|(event, body)| event != "push" || !body.contains(commit_id.as_str()))
        {
        }
    };
    let timeout = std::time::Duration::from_mins(2);
    tokio::time::timeout(timeout, wait_for_delivery)
        .await
        .expect("timed out waiting for Gitea's push webhook");
}
