//! Validates every form of GraphQL request that the client sends against GitHub's published schema.

use std::{env, io::Write, path::PathBuf, process::Command};

use fakes::github::GitHub;
use serde_json::{Value, json};
use towpath::{
    clients::{
        Access, Credential,
        git::{CommitBase, GitHost, NewCommit, Revision},
    },
    model::Provider,
};

use crate::git::suite::{
    build_branch_commit, build_commit, parse_branch, parse_paths, parse_value, push_commit,
};

/// Prints the errors that the GraphQL reference implementation reports for queries and variables.
const VALIDATION_SCRIPT: &str = "
    const g = require('graphql'), read = path => JSON.parse(require('fs').readFileSync(path));
    const published = read('node_modules/@octokit/graphql-schema/schema.json');
    const schema = g.buildClientSchema(published.data ?? published, {assumeValid: true});
    console.log(JSON.stringify(read(process.argv[1]).flatMap(({query, variables}) => {
        const document = g.parse(query);
        const given = g.getVariableValues(schema, document.definitions[0].variableDefinitions, variables);
        return [...g.validate(schema, document), ...given.errors ?? []].map(error => error.message);
    })))";

fn validate_requests(requests: &[Value]) -> Vec<String> {
    let default_directory = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(".peers");
    let peers_directory =
        env::var_os("TOWPATH_PEERS").map_or_else(default_directory, PathBuf::from);
    let mut input = tempfile::NamedTempFile::new().unwrap();
    input.write_all(json!(requests).to_string().as_bytes()).unwrap();
    let output = Command::new("node")
        .current_dir(peers_directory)
        .args(["-e", VALIDATION_SCRIPT])
        .arg(input.path())
        .output();
    let output =
        output.expect("node and @octokit/graphql-schema are installed; `make e2e` does that");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[tokio::test]
async fn graphql_requests_match_github_schema() {
    let github = GitHub::start().await;
    let repo = github.create_repo("acme/config", &[("a", "1"), ("b", "1")]);
    let credential = Credential::Token(GitHub::TOKEN.into());
    let access = Access {
        url: github.url().parse().ok(),
        provider: Some(Provider::GitHub),
        credential,
        ca_pem: None,
    };
    let client = GitHost::new(&access).unwrap().get_repository(&parse_value(&repo.url())).unwrap();
    let head = parse_value(&repo.get_head("main"));
    let mut new_commit = build_commit(&head, &[("a", "2")]);
    new_commit.changes.insert(parse_value("b"), None);
    push_commit(&*client, &new_commit).await;
    let branch_commit = build_branch_commit("new", &head, &[("a", "2")]);
    push_commit(&*client, &branch_commit).await;
    let onto = CommitBase::NewBranch { parent: None };
    push_commit(
        &*client,
        &NewCommit { branch: parse_value("orphan"), base: onto, ..branch_commit },
    )
    .await;
    for revision in [Revision::DefaultBranch, parse_branch("main"), Revision::Commit(head)] {
        for requested_paths in [parse_paths(&[]), parse_paths(&[".", "a", "b"])] {
            client.read_files(&revision, &requested_paths).await.unwrap();
        }
    }

    let mut requests = github.take_graphql_requests();
    assert_eq!(requests.len(), 11);
    // Negative control: one error of each kind proves that validation can fail.
    requests.push(json!({"query": "query($n: Int!) { viewer { lojin } }", "variables": {}}));
    let errors = validate_requests(&requests);
    assert!(
        errors.len() == 3
            && errors.iter().all(|text| text.contains("lojin") || text.contains("$n")),
        "{errors:#?}"
    );
}
