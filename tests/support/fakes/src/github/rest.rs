//! A repository's Git Data and pull request endpoints.

use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{build_error_response, build_response};
use crate::git::{
    MERGE_USER, PullRequest, PullState, Repo, hosting::BufferedRequest, plumbing::ZERO_OID,
    pulls::OpenPullError,
};

/// `None` is a 404.
pub fn handle_request(repo: &Repo, request: &BufferedRequest, route: &[&str]) -> Option<Response> {
    let body = request.parse_json();
    let text = |name: &str| body[name].as_str().unwrap_or_default();
    let to_response = |result: Result<String, String>| match result {
        Ok(sha) => build_response(201, json!({"sha": sha})),
        Err(message) => build_error_response(422, &message),
    };
    Some(match (request.method.as_str(), route) {
        (_, ["git", ..]) if !repo.has_branch(&repo.get_default_branch()) => {
            build_error_response(409, "Git Repository is empty.")
        }
        ("GET", ["git", "blobs", sha]) => {
            let blob = repo.bare.read_object(sha).filter(|object| object.kind == "blob")?;
            match request.get_header("accept") {
                "application/vnd.github.raw+json" => blob.data.into_response(),
                _ => build_response(
                    200,
                    json!({"sha": sha, "encoding": "base64", "content": BASE64_STANDARD.encode(blob.data)}),
                ),
            }
        }
        ("POST", ["git", "blobs"]) => to_response(match text("encoding") {
            "base64" => write_blob(repo, &BASE64_STANDARD.decode(text("content")).ok()?),
            _ => write_blob(repo, text("content").as_bytes()),
        }),
        ("POST", ["git", "trees"]) => to_response(write_tree(repo, &body)),
        ("POST", ["git", "commits"]) => {
            let parents =
                body["parents"].as_array().into_iter().flatten().filter_map(Value::as_str);
            to_response(repo.bare.commit_tree(
                text("tree"),
                &parents.collect::<Vec<_>>(),
                text("message"),
            ))
        }
        ("POST", ["git", "refs"]) => {
            let branch = text("ref").strip_prefix("refs/heads/")?;
            match repo.is_protected(branch)
                || repo.bare.move_branch(branch, None, text("sha")).is_err()
            {
                false => {
                    build_response(201, json!({"ref": text("ref"), "object": {"sha": text("sha")}}))
                }
                true if repo.has_branch(branch) => {
                    build_error_response(422, "Reference already exists")
                }
                true => build_error_response(422, "Reference update failed"),
            }
        }
        ("PATCH", ["git", "refs", "heads", parts @ ..]) => {
            let escaped = parts.join("/").replace('+', "%2B");
            let (branch, _) = url::form_urlencoded::parse(escaped.as_bytes()).next()?;
            update_ref(repo, &branch, text("sha"), body["force"] == true)
        }
        ("GET", ["pulls"]) => build_response(200, list_pulls(repo, request)),
        ("POST", ["pulls"]) => {
            open_pull(repo, text("head"), text("base"), text("title"), text("body"))
        }
        (method @ ("GET" | "PATCH"), ["pulls", number]) => {
            let number = repo.get_pull_request(number.parse().ok()?)?.number;
            if method == "PATCH" && text("state") == "closed" {
                repo.close_pull_request(number);
            }
            let stored = repo.get_pull_request(number)?;
            let mut pull = serialize_pull(repo, &stored);
            if stored.state == PullState::Open {
                let has_conflict = repo.has_conflict(&stored);
                pull["mergeable"] = (!has_conflict).into();
                pull["mergeable_state"] = if has_conflict { "dirty" } else { "clean" }.into();
            }
            if request.get_header("x-github-api-version") != "2022-11-28" {
                pull.as_object_mut()?.remove("merge_commit_sha");
            }
            build_response(200, pull)
        }
        ("GET", ["issues", number, "comments"]) => {
            let number = repo.get_pull_request(number.parse().ok()?)?.number;
            let comments = repo.list_comments(number).into_iter();
            build_response(200, comments.map(|body| json!({"body": body})).collect())
        }
        ("POST", ["issues", number, "comments"]) => {
            repo.add_comment(repo.get_pull_request(number.parse().ok()?)?.number, text("body"));
            build_response(201, json!({"body": text("body")}))
        }
        _ => return None,
    })
}

fn write_blob(repo: &Repo, contents: &[u8]) -> Result<String, String> {
    repo.bare.run_git(&["hash-object", "-w", "--stdin"], contents)
}

/// Without `base_tree`, the tree holds only what is listed.
fn write_tree(repo: &Repo, body: &Value) -> Result<String, String> {
    let base = body["base_tree"].as_str();
    let entries =
        body["tree"].as_array().filter(|entries| !entries.is_empty()).ok_or("Invalid tree info")?;
    let mut deletions = String::new();
    let mut writes = String::new();
    for entry in entries {
        let (Some(path), Some(mode)) = (entry["path"].as_str(), entry["mode"].as_str()) else {
            return Err("Must supply a valid tree.path and tree.mode".into());
        };
        let sha = match (entry.get("sha"), entry["content"].as_str()) {
            (None, Some(content)) => write_blob(repo, content.as_bytes())?,
            (Some(Value::String(sha)), None) => sha.clone(),
            (Some(Value::Null), None) => {
                let base = base
                    .filter(|base| repo.get_mode(base, path).is_some())
                    .ok_or("GitRPC::BadObjectState")?;
                let files = repo.run_git(&[
                    "--literal-pathspecs",
                    "ls-tree",
                    "-r",
                    "-z",
                    "--name-only",
                    base,
                    path,
                ]);
                deletions.extend(
                    files.split_terminator('\0').map(|file| format!("0 {ZERO_OID}\t{file}\0")),
                );
                continue;
            }
            _ => return Err("Must supply either tree.sha or tree.content".into()),
        };
        writes += &format!("{mode} {sha}\t{path}\0");
    }
    repo.bare.build_tree(&[
        (&["read-tree", base.unwrap_or("--empty")], b""),
        (&["update-index", "-z", "--index-info"], (deletions + &writes).as_bytes()),
    ])
}

/// Checks only for a fast-forward: this API has no parameter for the expected head.
fn update_ref(repo: &Repo, branch: &str, sha: &str, force: bool) -> Response {
    let Some(head) = repo.bare.get_head(branch) else {
        return build_error_response(422, "Reference does not exist");
    };
    if repo.is_protected(branch) {
        build_error_response(422, "Changes must be made through a pull request.")
    } else if !force && !repo.is_ancestor(&head, sha) {
        build_error_response(422, "Update is not a fast forward")
    } else if repo.bare.move_branch(branch, Some(&head), sha).is_err() {
        build_error_response(422, "Reference cannot be updated")
    } else {
        build_response(200, json!({"ref": format!("refs/heads/{branch}"), "object": {"sha": sha}}))
    }
}

fn list_pulls(repo: &Repo, request: &BufferedRequest) -> Value {
    // A head with no owner is ignored.
    let head =
        request.get_query_param("head").and_then(|head| Some(head.split_once(':')?.1.to_owned()));
    let state = request.get_query_param("state").unwrap_or("open".into());
    let pulls = repo.list_pull_requests().into_iter().rev().filter_map(|pull| {
        let mut pull_json = serialize_pull(repo, &pull);
        for field in ["merged", "merged_by", "mergeable", "mergeable_state"] {
            pull_json.as_object_mut()?.remove(field);
        }
        (head.as_ref().is_none_or(|head| *head == pull.head)
            && request.get_query_param("base").is_none_or(|base| base == pull.base)
            && (state == "all" || pull_json["state"] == state))
            .then_some(pull_json)
    });
    pulls
        .take(
            request.get_query_param("per_page").and_then(|count| count.parse().ok()).unwrap_or(30),
        )
        .collect()
}

fn open_pull(repo: &Repo, head: &str, base: &str, title: &str, body: &str) -> Response {
    let message = match repo.is_ancestor(head, base) {
        true => format!("No commits between {base} and {head}"),
        false => match repo.open_pull_request(head, base, title, body) {
            Ok(pull) => return build_response(201, serialize_pull(repo, &pull)),
            Err(OpenPullError::AlreadyOpen(_)) => {
                format!("A pull request already exists for {head}.")
            }
            Err(OpenPullError::NoSuchBranch) => "head or base is invalid".to_owned(),
        },
    };
    let errors = json!([{"resource": "PullRequest", "code": "custom", "message": message}]);
    build_response(422, json!({"message": "Validation Failed", "errors": errors}))
}

pub fn serialize_pull(repo: &Repo, pull: &PullRequest) -> Value {
    let merge_commit = match &pull.state {
        PullState::Merged { commit, .. } => Some(commit.as_str()),
        _ => None,
    };
    let serialize_branch = |branch| json!({"ref": branch, "sha": repo.bare.get_head(branch)});
    json!({
        "number": pull.number,
        "html_url": format!("{}/pull/{}", repo.web_url(), pull.number),
        "state": if pull.state == PullState::Open { "open" } else { "closed" },
        "title": pull.title,
        "body": pull.body,
        "head": serialize_branch(&pull.head),
        "base": serialize_branch(&pull.base),
        "merged": merge_commit.is_some(),
        "merged_by": merge_commit.map(|_| json!({"login": MERGE_USER})),
        "draft": false,
        "mergeable": null,
        "mergeable_state": "unknown",
        "merged_at": merge_commit.map(|_| "2026-01-01T00:00:00Z"),
        // Before the merge, GitHub returns the SHA of a temporary test merge.
        "merge_commit_sha": merge_commit.unwrap_or(&"7e57".repeat(10)),
    })
}
