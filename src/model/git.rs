//! Git repositories, branches, commits and paths.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use url::{Position, Url};

use super::text::{
    InvalidValue, define_validated_string, impl_canonical_traits, is_lower_hex, is_token,
};

/// A Git repository URL. Comparison ignores `.git`, case, a trailing slash and the transport.
#[derive(Debug, Clone)]
pub struct RepoUrl {
    original: String,
    canonical: String,
    http: Url,
}

impl RepoUrl {
    /// `host[:port]/path`, in lower case and without `.git`.
    pub fn canonical(&self) -> &str {
        &self.canonical
    }

    /// The URL to connect to, with its original case. An SSH URL is converted to HTTPS.
    pub fn http_url(&self) -> &Url {
        &self.http
    }
}

impl FromStr for RepoUrl {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || {
            InvalidValue::new(
                text,
                "a Git repository URL",
                "write it like https://github.com/acme/config.git or git@github.com:acme/config.git",
            )
        };
        let absolute_url = convert_ssh_to_https(text)?.unwrap_or_else(|| text.to_owned());
        let mut url = Url::parse(&absolute_url).map_err(|_| redact_url_error(text, invalid()))?;
        reject_credentials(&url)?;
        // Git hosts include the account name in their clone URLs. It is never sent.
        let _ = url.set_username("");
        let lowercase_location = format_location(&url).to_lowercase();
        let canonical = lowercase_location.trim_suffix(".git").to_owned();
        if !is_plain_http(&url) || !canonical.contains('/') || !is_valid_url_text(text) {
            return Err(invalid());
        }
        Ok(Self { original: text.to_owned(), canonical, http: url })
    }
}

impl_canonical_traits!(RepoUrl);

/// Converts `ssh://git@host/path` or `git@host:path` to an HTTPS URL. `None` for other forms.
pub(super) fn convert_ssh_to_https(text: &str) -> Result<Option<String>, InvalidValue> {
    let absolute_url = match text.split_once(':') {
        Some((host, path)) if !path.starts_with("//") && host.contains('@') => {
            format!("ssh://{host}/{}", path.trim_start_matches('/'))
        }
        _ => text.to_owned(),
    };
    let Some(url) = Url::parse(&absolute_url).ok().filter(|url| url.scheme() == "ssh") else {
        return Ok(None);
    };
    reject_credentials(&url)?;
    Ok(url.host_str().map(|host| format!("https://{host}{}", &url[Position::BeforePath..])))
}

/// `host[:port]/path` without a trailing slash.
pub(super) fn format_location(url: &Url) -> String {
    let port = url.port().map_or_default(|port| format!(":{port}"));
    let host = url.host_str().unwrap_or_default();
    format!("{host}{port}{}", url.path().trim_end_matches('/'))
}

pub(super) fn is_plain_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none()
}

pub(super) fn is_valid_url_text(text: &str) -> bool {
    text.len() <= 400 && !text.contains(|c: char| c.is_whitespace() || c.is_control())
}

/// URLs are stored and printed, so one with credentials is rejected and omitted from the error.
pub(super) fn reject_credentials(url: &Url) -> Result<(), InvalidValue> {
    let user = url.username();
    let is_user_token = user.len() >= 32 || is_token(user);
    if url.password().is_some() || is_user_token {
        return Err(build_credential_error());
    }
    Ok(())
}

/// Replaces `error`, which quotes `text`, if the unparsable URL may contain credentials.
pub(super) fn redact_url_error(text: &str, error: InvalidValue) -> InvalidValue {
    if text.contains("://") && text.contains('@') {
        return build_credential_error();
    }
    error
}

fn build_credential_error() -> InvalidValue {
    InvalidValue("the URL contains a credential; move it to a Connection's authSecret".into())
}

define_validated_string!(
    /// A short branch name. `refs/heads/main` is parsed as `main`.
    Branch,
    parse_branch
);

/// Applies the rules of `git check-ref-format`.
fn parse_branch(text: &str) -> Result<String, InvalidValue> {
    let name = text.trim_prefix("refs/heads/");
    let is_valid_component = |component: &str| {
        !component.is_empty() && !component.starts_with('.') && !component.ends_with(".lock")
    };
    let is_forbidden = |c: char| c.is_control() || " ~^:?*[\\".contains(c);
    if name.len() <= 255
        && name.split('/').all(is_valid_component)
        && !name.contains(is_forbidden)
        && !name.contains("..")
        && !name.contains("@{")
        && !name.ends_with('.')
        && !name.starts_with('-')
        && !name.starts_with("refs/heads/")
        && !matches!(name, "@" | "HEAD")
    {
        return Ok(name.to_owned());
    }
    Err(InvalidValue::new(
        text,
        "a branch name",
        "use one that `git branch` accepts, such as main or env/prod",
    ))
}

impl Branch {
    /// Returns the validation error for a name that Git resolves to another ref in a clone, such as
    /// `origin/main`. Parsing accepts it, because a stored resource may have one.
    pub fn find_ref_error(&self) -> Option<InvalidValue> {
        let remedy = match self.0.trim_prefix("refs/").split_once('/') {
            Some(("remotes", remote_branch)) => {
                let name = remote_branch.split_once('/').map_or(remote_branch, |(_, name)| name);
                format_remote_remedy(name)
            }
            Some(("origin", name)) => format_remote_remedy(name),
            Some(("heads", name)) => format!("write {name}"),
            _ if self.0.starts_with("refs/") => {
                "name a branch, such as main or env/prod".to_owned()
            }
            _ => return None,
        };
        Some(InvalidValue::new(&self.0, "a branch on the Git host", remedy))
    }
}

fn format_remote_remedy(name: &str) -> String {
    let name = if name == "HEAD" { "the default branch's name" } else { name };
    format!("it names a remote-tracking ref of a clone, so write {name}")
}

define_validated_string!(
    /// A full commit hash.
    CommitId,
    parse_commit
);

fn parse_commit(text: &str) -> Result<String, InvalidValue> {
    if matches!(text.len(), 40 | 64) && is_lower_hex(text) {
        return Ok(text.to_owned());
    }
    Err(InvalidValue::new(text, "a commit ID", "use the full hash of 40 or 64 hex digits"))
}

impl CommitId {
    pub fn as_short(&self) -> &str {
        &self.0[..7]
    }
}

define_validated_string!(
    /// A path inside a repository, normalised: `./a//b/` is `a/b`, and the root is `.`.
    RepoPath,
    parse_path
);

fn parse_path(text: &str) -> Result<String, InvalidValue> {
    let invalid = |remedy| InvalidValue::new(text, "a path inside the repository", remedy);
    if text.is_empty() || text.starts_with('/') {
        return Err(invalid(
            "use a path relative to the repository root, like env/prod, or . for the root",
        ));
    }
    if text.len() > 1024 || text.contains(char::is_control) {
        return Err(invalid("use at most 1,024 bytes and no control characters"));
    }
    let mut components = Vec::new();
    for component in text.split('/') {
        match component {
            "" | "." => {}
            ".." => drop(components.pop().ok_or_else(|| invalid("it resolves outside the root"))?),
            _ if component.eq_ignore_ascii_case(".git") => {
                return Err(invalid("Git reserves .git"));
            }
            _ => components.push(component),
        }
    }
    Ok(if components.is_empty() { ".".to_owned() } else { components.join("/") })
}

impl RepoPath {
    pub fn root() -> Self {
        Self(".".to_owned())
    }

    pub fn is_root(&self) -> bool {
        self.0 == "."
    }

    /// Fails if `relative` resolves outside the repository.
    pub fn join(&self, relative: &str) -> Result<Self, InvalidValue> {
        format!("{self}/{relative}").parse()
    }

    /// Whether `path` equals this path or is a descendant of it.
    pub fn contains(&self, path: &str) -> bool {
        self.is_root() || is_within(path, &self.0)
    }
}

/// Whether `prefix` equals `path` or is a prefix of it that ends at a `/` boundary.
pub fn is_within(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The commit that contains a promotion's edits on one branch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WrittenBranch {
    #[serde(rename = "repoURL")]
    pub repo: RepoUrl,
    pub branch: Branch,
    pub commit: CommitId,
}
