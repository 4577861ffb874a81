//! The `Repository` contract. These cases run against each fake, and against real Gitea.

use std::sync::Arc;

use bytes::Bytes;
use fakes::git::{Change, MergeMethod, Repo};
use futures::future::join_all;
use towpath::{
    clients::{
        Access,
        git::{
            Ancestry, CommitBase, GitHost, NewCommit, PushResult, RefQuery, Repository, Revision,
        },
    },
    model::{CommitId, Entry, Files, RepoPath},
};

/// An initially empty repository on a Git host.
pub trait HostedRepo {
    fn url(&self) -> String;
    fn access(&self) -> Access;
    /// Runs `action` on an up-to-date clone, then pushes its changes.
    fn with_clone<T>(&self, action: impl FnOnce(&Repo) -> T) -> T;
    async fn protect_branch(&self, branch: &str);
    /// Returns the base branch's new head.
    async fn merge_pull_request(&self, number: u64, method: MergeMethod) -> String;
    /// The account that [`Self::merge_pull_request`] uses.
    fn get_merge_user(&self) -> &str;
    /// The comments on pull request `number`, oldest first.
    async fn list_comments(&self, number: u64) -> Vec<String>;

    /// Creates a client with empty caches.
    fn create_client(&self) -> Arc<dyn Repository> {
        GitHost::new(&self.access()).unwrap().get_repository(&parse_value(&self.url())).unwrap()
    }

    fn commit_files(&self, branch: &str, files: &[(&str, &str)]) -> CommitId {
        parse_value(&self.with_clone(|repo| repo.commit(branch, "By a person", files)))
    }
}

/// Passes the name of every case to the macro `$run`.
macro_rules! expand_repository_cases {
    ($run:ident) => {
        $run!(
            suite:
            commits_to_empty_repository,
            lists_exact_refs_with_peeled_tags,
            reads_all_entry_types,
            preserves_large_binary_and_bom_files,
            commit_changes_only_listed_paths,
            commit_replaces_tree_from_source_commit,
            branch_is_created_only_once,
            moved_branch_is_not_overwritten,
            concurrent_writers_each_commit_once,
            protected_branch_error_is_permanent,
            history_distinguishes_unrelated_commits,
            changed_paths_are_complete
        );
    };
}
pub(crate) use expand_repository_cases;

pub fn parse_value<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn parse_paths(texts: &[&str]) -> Vec<RepoPath> {
    texts.iter().map(|text| parse_value(text)).collect()
}

pub fn parse_branch(name: &str) -> Revision {
    Revision::Branch(parse_value(name))
}

pub fn build_file_entry(contents: impl Into<Bytes>) -> Entry {
    Entry::File { contents: contents.into(), executable: false }
}

/// Builds a commit that writes the text `files` on `main`.
pub fn build_commit(head: &CommitId, files: &[(&str, &str)]) -> NewCommit {
    let changes =
        files.iter().map(|&(path, text)| (parse_value(path), Some(text.to_owned().into())));
    NewCommit {
        branch: parse_value("main"),
        base: CommitBase::Head(head.clone()),
        tree_source: None,
        changes: changes.collect(),
        executables: Vec::new(),
        message: "shop/prod: api 1.4.0 → 1.5.0\n\n$(why) \"quoted\"\n\nTowpath-Promotion: p1"
            .into(),
    }
}

pub fn build_branch_commit(name: &str, parent: &CommitId, files: &[(&str, &str)]) -> NewCommit {
    let onto = CommitBase::NewBranch { parent: Some(parent.clone()) };
    NewCommit { branch: parse_value(name), base: onto, ..build_commit(parent, files) }
}

pub async fn push_commit(client: &dyn Repository, new_commit: &NewCommit) -> CommitId {
    match client.create_commit(new_commit).await.unwrap() {
        PushResult::Committed(id) => id,
        other => panic!("expected Push::Committed, got {other:?}"),
    }
}

fn commit_mixed_tree(host: &impl HostedRepo) -> CommitId {
    let changes = [
        ("env/prod/values.yaml", Change::File("tag: 1\r\n".into())),
        ("env/prod/empty", Change::File(Vec::new())),
        ("env/prod.yaml", Change::File("sorts before the directory".into())),
        ("env/prod/link", Change::Symlink("values.yaml".into())),
        ("env/prod/vendor", Change::Submodule("a".repeat(40))),
        ("env/prod/run.sh", Change::Executable("#!/bin/sh\n".into())),
        ("old/only.yaml", Change::File("old".into())),
        ("é \"q\" #1.yaml", Change::File("odd".into())),
    ];
    parse_value(&host.with_clone(|repo| repo.commit_changes("main", "Varied", &changes)))
}

pub async fn commits_to_empty_repository(host: &impl HostedRepo) {
    let client = host.create_client();
    let requested =
        RefQuery { default_branch: true, branches: vec![parse_value("main")], tags: true };
    assert_eq!(client.list_refs(&requested).await, Ok(Default::default()));
    assert_eq!(client.read_files(&Revision::DefaultBranch, &[]).await, Ok(None));

    let first = build_commit(&parse_value(&"0".repeat(40)), &[("a/b.yaml", "b")]);
    let id =
        push_commit(&*client, &NewCommit { base: CommitBase::NewBranch { parent: None }, ..first })
            .await;
    assert_eq!(host.with_clone(|repo| repo.read_file(id.as_str(), "a/b.yaml")), "b");
}

pub async fn lists_exact_refs_with_peeled_tags(host: &impl HostedRepo) {
    let main = host.commit_files("main", &[("a", "1")]);
    let prod = host.commit_files("env/prod", &[("a", "2")]);
    host.with_clone(|repo| {
        repo.set_branch("env/prod-eu", "main");
        repo.create_tag("v1.0.0", "main");
        repo.create_annotated_tag("api/v2.0.0", "env/prod");
    });
    let branches = vec![parse_value("env/prod"), parse_value("absent")];
    let refs = host
        .create_client()
        .list_refs(&RefQuery { default_branch: true, branches, tags: true })
        .await
        .unwrap();
    assert_eq!(refs.default_branch, Some(parse_value("main")));
    assert_eq!(
        refs.branches,
        [(parse_value("main"), main.clone()), (parse_value("env/prod"), prod.clone())].into()
    );
    assert_eq!(refs.tags, [("v1.0.0".into(), main), ("api/v2.0.0".into(), prod)].into());
}

pub async fn reads_all_entry_types(host: &impl HostedRepo) {
    let first = commit_mixed_tree(host);
    let head = host.commit_files("main", &[("env/prod/values.yaml", "tag: 2")]);
    let leaves = Files::from([
        (parse_value("env/prod/values.yaml"), build_file_entry("tag: 1\r\n")),
        (parse_value("env/prod/empty"), build_file_entry("")),
        (parse_value("env/prod.yaml"), build_file_entry("sorts before the directory")),
        (parse_value("env/prod/link"), Entry::Symlink { target: "values.yaml".into() }),
        (parse_value("env/prod/vendor"), Entry::Submodule),
        (
            parse_value("env/prod/run.sh"),
            Entry::File { contents: "#!/bin/sh\n".into(), executable: true },
        ),
        (parse_value("old/only.yaml"), build_file_entry("old")),
        (parse_value("é \"q\" #1.yaml"), build_file_entry("odd")),
    ]);
    assert_eq!(host.create_client().read_tree(&first).await.as_ref(), Ok(&leaves));

    let directory_entry = |names: &[&str]| Entry::Directory {
        names: names.iter().map(|&name| name.into()).collect(),
    };
    let mut expected = leaves;
    expected.insert(parse_value("env"), directory_entry(&["prod", "prod.yaml"]));
    expected.insert(parse_value("."), directory_entry(&["env", "old", "é \"q\" #1.yaml"]));
    let mut requested =
        parse_paths(&["absent", "env/absent/a", "env/prod.yaml/a", "env/prod/vendor/a"]);
    requested.extend(expected.keys().cloned());
    let client = host.create_client();
    let old_snapshot =
        client.read_files(&Revision::Commit(first.clone()), &requested).await.unwrap().unwrap();
    assert_eq!((old_snapshot.commit, &old_snapshot.files), (first, &expected));

    expected.insert(parse_value("env/prod/values.yaml"), build_file_entry("tag: 2"));
    for revision in [parse_branch("main"), Revision::DefaultBranch] {
        let snapshot = client.read_files(&revision, &requested).await.unwrap().unwrap();
        assert_eq!((&snapshot.commit, &snapshot.files), (&head, &expected));
    }
    assert_eq!(client.read_files(&parse_branch("absent"), &requested).await, Ok(None));
    let error =
        client.read_files(&Revision::Commit(parse_value(&"1".repeat(40))), &[]).await.unwrap_err();
    assert!(!error.is_transient() && error.message.contains("does not exist"), "{error:?}");
}

pub async fn preserves_large_binary_and_bom_files(host: &impl HostedRepo) {
    let large: String = (0..60_000).map(|n| format!("key{n}: é\n")).collect();
    let samples: [(&str, Vec<u8>); 5] = [
        ("large.yaml", large.clone().into()),
        // Similar enough to large.yaml that the server sends it as a delta.
        ("similar.yaml", large.replace("key30000", "changed").into()),
        ("chart.tgz", (0..=255).collect()),
        ("marked.yaml", "\u{feff}a: b\r\n".into()),
        ("latin1.yaml", b"caf\xe9: 1\n".into()),
    ];
    let changes = samples.clone().map(|(path, contents)| (path, Change::File(contents)));
    let head =
        parse_value(&host.with_clone(|repo| repo.commit_changes("main", "Samples", &changes)));
    let expected: Files = samples
        .iter()
        .map(|(path, data)| (parse_value(path), build_file_entry(data.clone())))
        .collect();
    let client = host.create_client();
    let read =
        client.read_files(&parse_branch("main"), &Vec::from_iter(expected.keys().cloned())).await;
    assert!(read.unwrap().unwrap().files == expected);

    for mut new_commit in [build_commit(&head, &[]), build_branch_commit("copy", &head, &[])] {
        for (path, contents) in &samples {
            new_commit
                .changes
                .insert(parse_value(&format!("copy/{path}")), Some(contents.clone().into()));
        }
        let id = push_commit(&*client, &new_commit).await;
        host.with_clone(|repo| {
            for (path, contents) in &samples {
                assert!(
                    repo.read_bytes(id.as_str(), &format!("copy/{path}")).unwrap() == *contents,
                    "{path}"
                );
            }
        });
    }
}

pub async fn commit_changes_only_listed_paths(host: &impl HostedRepo) {
    let base = commit_mixed_tree(host);
    let client = host.create_client();
    assert_eq!(client.create_commit(&build_commit(&base, &[])).await, Ok(PushResult::Unchanged));
    let mut new_commit =
        build_commit(&base, &[("env/prod/values.yaml", "tag: 2"), ("new/deep/a.yaml", "tag: 2")]);
    new_commit
        .changes
        .extend([(parse_value("old/only.yaml"), None), (parse_value("never/there"), None)]);
    let first = push_commit(&*client, &new_commit).await;
    let script = build_commit(&first, &[("env/prod/run.sh", "#!/bin/bash\n")]);
    let second = push_commit(
        &*client,
        &NewCommit { executables: parse_paths(&["env/prod/run.sh"]), ..script },
    )
    .await;
    let third = push_commit(&*client, &build_commit(&second, &[("é \"q\" #1.yaml", "even")])).await;

    host.with_clone(|repo| {
        let log = repo.list_commits(&format!("{base}..main"));
        assert_eq!(Vec::from_iter(log.iter().map(|commit| parse_value::<CommitId>(&commit.id))), [third, second, first]);
        assert!(log.iter().all(|commit| commit.message == new_commit.message), "{log:?}");
        let changed = repo.run_git(&["diff", "--name-status", "--no-renames", "-z", base.as_str(), "main"]);
        assert_eq!(
            changed.replace('\0', " "),
            "M env/prod/run.sh M env/prod/values.yaml A new/deep/a.yaml D old/only.yaml M é \"q\" #1.yaml "
        );
        assert_eq!(repo.read_file("main", "env/prod/values.yaml"), "tag: 2");
        assert_eq!(repo.get_mode("main", "env/prod/run.sh"), Some(0o100755));
        assert_eq!(repo.get_mode("main", "old"), None);
        repo.run_fsck();
    });
}

pub async fn commit_replaces_tree_from_source_commit(host: &impl HostedRepo) {
    let source = commit_mixed_tree(host);
    let head = host.commit_files("env/a+b#1", &[("stale.yaml", "gone")]);
    host.commit_files("main", &[("later.yaml", "not promoted")]);
    let client = host.create_client();
    let replace = |head: &CommitId, files: &[(&str, &str)]| NewCommit {
        branch: parse_value("env/a+b#1"),
        tree_source: Some(source.clone()),
        ..build_commit(head, files)
    };
    let edits = [("env/prod/run.sh", "edited")];
    let edited = push_commit(&*client, &replace(&head, &edits)).await;
    assert_eq!(client.create_commit(&replace(&edited, &edits)).await, Ok(PushResult::Unchanged));
    for blocked in ["env/prod", "env/prod/vendor", "env/prod/link/a.yaml"] {
        let error = client.create_commit(&replace(&edited, &[(blocked, "x")])).await.unwrap_err();
        assert!(!error.is_transient() && error.message.contains(blocked), "{error:?}");
    }
    let copied = push_commit(&*client, &replace(&edited, &[])).await;

    host.with_clone(|repo| {
        assert_eq!(
            repo.run_git(&["diff", "--name-only", source.as_str(), edited.as_str()]),
            "env/prod/run.sh"
        );
        assert_eq!(repo.get_mode(edited.as_str(), "env/prod/run.sh"), Some(0o100755));
        assert_eq!(
            repo.resolve_revision(&format!("{copied}:")),
            repo.resolve_revision(&format!("{source}:"))
        );
        assert_eq!(repo.resolve_revision("env/a+b#1~2"), head.as_str());
        repo.run_fsck();
    });
}

pub async fn branch_is_created_only_once(host: &impl HostedRepo) {
    let main = host.commit_files("main", &[("a", "1")]);
    let client = host.create_client();
    let id = push_commit(&*client, &build_branch_commit("env/prod", &main, &[("b", "2")])).await;
    let second_push =
        client.create_commit(&build_branch_commit("env/prod", &main, &[("b", "3")])).await;
    assert_eq!(second_push, Ok(PushResult::BranchMoved));
    let orphan = build_branch_commit("rendered", &main, &[("c", "3")]);
    push_commit(&*client, &NewCommit { base: CommitBase::NewBranch { parent: None }, ..orphan })
        .await;
    let conflict_error =
        client.create_commit(&build_branch_commit("env", &main, &[("b", "2")])).await.unwrap_err();
    assert!(!conflict_error.is_transient(), "{conflict_error:?}");
    host.with_clone(|repo| {
        assert_eq!(
            (repo.get_head("env/prod"), repo.resolve_revision("env/prod^")),
            (id.to_string(), main.to_string())
        );
        assert_eq!(repo.list_files("env/prod"), ["a", "b"]);
        assert_eq!(
            (repo.list_files("rendered"), repo.list_commits("rendered").len()),
            (vec!["c".to_owned()], 1)
        );
    });

    for _ in 0..2 {
        client.delete_branch(&parse_value("env/prod")).await.unwrap();
    }
    assert_eq!(host.with_clone(Repo::list_branches), ["main", "rendered"]);
}

pub async fn moved_branch_is_not_overwritten(host: &impl HostedRepo) {
    let main = host.commit_files("main", &[("a", "1")]);
    let stale_head = host.commit_files("work", &[("a", "2")]);
    let client = host.create_client();
    let branch_updates: [&dyn Fn(&Repo); 3] = [
        &|repo| drop(repo.commit("work", "Forwards", &[("b", "1")])),
        &|repo| repo.set_branch("work", main.as_str()),
        &|repo| repo.delete_branch("work"),
    ];
    for update in branch_updates {
        host.with_clone(update);
        let refs = || host.with_clone(|repo| repo.run_git(&["for-each-ref", "refs/heads"]));
        let before = refs();
        for tree_of in [None, Some(main.clone())] {
            let new_commit = NewCommit {
                branch: parse_value("work"),
                tree_source: tree_of,
                ..build_commit(&stale_head, &[("a", "3")])
            };
            assert_eq!(client.create_commit(&new_commit).await, Ok(PushResult::BranchMoved));
        }
        assert_eq!(refs(), before);
    }
}

pub async fn concurrent_writers_each_commit_once(host: &impl HostedRepo) {
    const WRITER_COUNT: usize = 5;
    let base = host.commit_files("main", &[("a", "1")]);
    join_all((0..WRITER_COUNT).map(async |writer| {
        let client = host.create_client();
        let path = format!("env/{writer}.yaml");
        // Even-numbered writers preserve file modes, which uses a different API on GitHub.
        let executables = if writer % 2 == 0 { parse_paths(&[&path]) } else { Vec::new() };
        loop {
            let head = client.read_files(&parse_branch("main"), &[]).await.unwrap().unwrap().commit;
            let new_commit = NewCommit {
                executables: executables.clone(),
                ..build_commit(&head, &[(&path, "x")])
            };
            if client.create_commit(&new_commit).await.unwrap() != PushResult::BranchMoved {
                return;
            }
        }
    }))
    .await;
    host.with_clone(|repo| {
        assert_eq!(repo.list_commits(&format!("{base}..main")).len(), WRITER_COUNT);
        assert_eq!(repo.list_files("main").len(), WRITER_COUNT + 1);
        repo.run_fsck();
    });
}

pub async fn protected_branch_error_is_permanent(host: &impl HostedRepo) {
    let head = host.commit_files("main", &[("a", "1")]);
    host.protect_branch("main").await;
    for tree_of in [None, Some(head.clone())] {
        let error = host
            .create_client()
            .create_commit(&NewCommit {
                tree_source: tree_of,
                ..build_commit(&head, &[("a", "2")])
            })
            .await
            .unwrap_err();
        let has_host_message = ["protected branch", "pull request"]
            .iter()
            .any(|expected_text| error.message.contains(expected_text));
        assert!(!error.is_transient() && has_host_message, "{error:?}");
    }
    assert_eq!(host.with_clone(|repo| repo.get_head("main")), head.as_str());
}

pub async fn history_distinguishes_unrelated_commits(host: &impl HostedRepo) {
    let [root, base, side, next, merge, unrelated, distant_head]: [CommitId; 7] =
        host.with_clone(|repo| {
            let root = repo.commit("main", "Root", &[("a", "1")]);
            let side = repo.commit("side", "Side", &[("b", "1")]);
            let unrelated = repo.commit("stranger", "Stranger", &[("c", "1")]);
            let base = repo.commit("main", "Base", &[("a", "2")]);
            let next = repo.commit("main", "Next\n\nTowpath-Promotion: p1", &[("a", "3")]);
            let merge =
                repo.run_git(&["commit-tree", "main:", "-p", &next, "-p", &side, "-m", "Merge"]);
            repo.set_branch("main", &merge);
            let distant_head = repo.create_empty_commits("long", 1005);
            [root, base, side, next, merge, unrelated, distant_head].map(|id| parse_value(&id))
        });
    let list_commits_since = async |base: Option<&CommitId>, head| match host
        .create_client()
        .list_commits_since(base, head)
        .await
        .unwrap()
    {
        Ancestry::Descendant { commits, is_complete: complete } => Some((commits, complete)),
        Ancestry::Unrelated => None,
    };
    let (mut commits, complete) = list_commits_since(Some(&base), &merge).await.unwrap();
    assert!(complete && commits.remove(0).id == merge);
    commits.sort_by_key(|commit| commit.message.clone());
    let listed = Vec::from_iter(commits.iter().map(|commit| (&commit.id, &*commit.message)));
    assert_eq!(listed, [(&next, "Next\n\nTowpath-Promotion: p1"), (&side, "Side")]);

    assert_eq!(list_commits_since(Some(&merge), &merge).await, Some((Vec::new(), true)));
    let (all_commits, complete) = list_commits_since(None, &merge).await.unwrap();
    assert_eq!((all_commits.len(), &all_commits[4].id, complete), (5, &root, true));
    let absent = parse_value(&"1".repeat(40));
    for (base, head) in
        [(&merge, &base), (&unrelated, &merge), (&absent, &merge), (&unrelated, &distant_head)]
    {
        assert_eq!(list_commits_since(Some(base), head).await, None);
    }
    for base in [Some(&base), None] {
        let (newest, complete) = list_commits_since(base, &distant_head).await.unwrap();
        assert_eq!(
            (&*newest[0].message, &*newest[1].message, complete),
            ("Commit 1005", "Commit 1004", false)
        );
    }
}

pub async fn changed_paths_are_complete(host: &impl HostedRepo) {
    let from = commit_mixed_tree(host);
    let to: CommitId = host.with_clone(|repo| {
        let changes = [
            ("env/prod/run.sh", Change::File("#!/bin/sh\n".into())),
            ("env/prod/vendor", Change::Submodule("b".repeat(40))),
            ("old/only.yaml", Change::Delete),
            ("old", Change::File("a file that replaces a directory".into())),
            ("renamed.yaml", Change::File("old".into())),
        ];
        repo.commit_changes("main", "Rearrange", &changes);
        parse_value(&repo.commit_many_files("main", 400))
    });
    let changed = host.create_client().list_changed_paths(&from, &to).await.unwrap();
    let (bulk, others): (Vec<_>, Vec<_>) =
        changed.iter().partition(|path| path.starts_with("bulk/"));
    assert_eq!(bulk.len(), 400);
    assert_eq!(
        others,
        ["env/prod/run.sh", "env/prod/vendor", "old", "old/only.yaml", "renamed.yaml"]
    );
    assert_eq!(host.create_client().list_changed_paths(&to, &from).await, Ok(changed));
    assert_eq!(host.create_client().list_changed_paths(&to, &to).await, Ok(Vec::new()));

    let all_paths = host
        .with_clone(|repo| repo.list_files("main"))
        .iter()
        .map(|path| parse_value(path))
        .collect::<Vec<_>>();
    let read =
        host.create_client().read_files(&parse_branch("main"), &all_paths).await.unwrap().unwrap();
    assert_eq!(Ok(read.files), host.create_client().read_tree(&to).await);
}
