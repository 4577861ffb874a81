//! Parses the path of a repository's URL.

use url::Url;

/// Splits the path of `repo_url`, without `.git`, into prefix, owner and name.
pub(super) fn parse_owner_and_name(repo_url: &Url) -> Option<(&str, &str, &str)> {
    let (rest, name) = get_project_path(repo_url).rsplit_once('/')?;
    let (prefix, owner) = rest.rsplit_once('/')?;
    Some((prefix, owner, name))
}

pub(super) fn get_project_path(repo_url: &Url) -> &str {
    let path = repo_url.path().trim_end_matches('/');
    path.trim_suffix(".git")
}
