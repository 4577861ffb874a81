//! Checks that every relative link in README.md and docs/ resolves, including its anchor.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex::Regex;

static LINK: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\]\(([^)]*)\)").unwrap());
static CODE_SPAN: LazyLock<Regex> = LazyLock::new(|| Regex::new("`[^`]*`").unwrap());

fn find_pages(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(find_pages(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

/// Reads `page` without its fenced code blocks, where `#` starts a comment and not a heading.
fn read_prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchor that GitHub generates for `heading`.
fn to_anchor(heading: &str) -> String {
    let text = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    text.chars().filter(|c| c.is_alphanumeric() || matches!(c, '-' | '_')).collect()
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    read_prose(page).lines().any(|line| line.starts_with('#') && to_anchor(line) == anchor)
}

fn find_relative_links(page: &Path) -> Vec<String> {
    let prose = read_prose(page);
    let prose = CODE_SPAN.replace_all(&prose, "");
    let links = LINK.captures_iter(&prose).map(|captures| captures[1].to_owned());
    links.filter(|link| !link.contains("://")).collect()
}

fn is_resolvable(page: &Path, link: &str) -> bool {
    let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { page.to_owned() } else { page.with_file_name(path) };
    target.exists() && (anchor.is_empty() || has_anchor(&target, anchor))
}

#[test]
fn relative_links_and_anchors_resolve() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut pages = find_pages(&root.join("docs"));
    pages.push(root.join("README.md"));

    let mut link_count = 0;
    let mut broken_links = Vec::new();
    for page in &pages {
        for link in find_relative_links(page) {
            link_count += 1;
            if !is_resolvable(page, &link) {
                broken_links.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(link_count > pages.len(), "only {link_count} links in {} pages", pages.len());
    assert!(broken_links.is_empty(), "broken links:\n{}", broken_links.join("\n"));
}

#[test]
fn missing_files_and_anchors_are_detected() {
    let directory = tempfile::tempdir().unwrap();
    let page = directory.path().join("page.md");
    let text = "# The `a.b` field\n```sh\n# comment\n```\n\
        [ok](#the-ab-field) [ok](page.md#the-ab-field) [external](https://example.com) `[a](code)`\n\
        [bad](missing.md) [bad](page.md#missing) [bad](#comment)\n";
    fs::write(&page, text).unwrap();

    let mut links = find_relative_links(&page);
    links.retain(|link| !is_resolvable(&page, link));
    assert_eq!(links, ["missing.md", "page.md#missing", "#comment"]);
}
