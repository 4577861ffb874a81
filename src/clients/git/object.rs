//! Git objects: their IDs, and the encoding of trees and commits.

use std::{collections::BTreeMap, fmt};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use bytes::Bytes;
use jiff::Timestamp;

use crate::model::{CommitId, Entry, OperationError};

pub const MAX_OBJECT_BYTES: usize = 32 << 20;
const AUTHOR: &str = "towpath <towpath@localhost>";

/// For a response that violates a Git format. Transient, as it may have been truncated in transit.
pub fn build_malformed_error(description: &str) -> OperationError {
    OperationError::transient(format!("the Git server sent a malformed {description}"))
}

pub fn build_commit_not_found_error(id: impl fmt::Display) -> OperationError {
    OperationError::terminal(format!("commit {id} does not exist in the repository"))
}

pub fn build_sha256_unsupported_error() -> OperationError {
    OperationError::terminal(
        "SHA-256 repositories are not supported; use one in Git's SHA-1 format",
    )
}

pub fn compute_sha1(parts: &[&[u8]]) -> [u8; 20] {
    let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    parts.iter().for_each(|part| context.update(part));
    context.finish().as_ref().try_into().expect("SHA-1 has 20 bytes")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Oid(pub [u8; 20]);

impl Oid {
    /// Represents a ref that does not exist.
    pub const ZERO: Self = Self([0; 20]);

    pub fn from_contents(kind: Kind, data: &[u8]) -> Self {
        Self(compute_sha1(&[format!("{} {}\0", kind.name(), data.len()).as_bytes(), data]))
    }

    pub fn from_hex(text: impl AsRef<[u8]>) -> Result<Self, OperationError> {
        let mut id = [0; 20];
        match hex::decode_to_slice(&text, &mut id) {
            Ok(()) => Ok(Self(id)),
            Err(_) if text.as_ref().len() == 64 => Err(build_sha256_unsupported_error()),
            Err(_) => Err(build_malformed_error("object ID")),
        }
    }
}

impl fmt::Display for Oid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl TryFrom<&CommitId> for Oid {
    type Error = OperationError;

    fn try_from(id: &CommitId) -> Result<Self, OperationError> {
        Self::from_hex(id.as_str())
    }
}

impl From<Oid> for CommitId {
    fn from(id: Oid) -> Self {
        id.to_string().parse().expect("40 hex digits are a commit ID")
    }
}

/// The discriminants are the pack format's type numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Commit = 1,
    Tree = 2,
    Blob = 3,
    Tag = 4,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Commit => "commit",
            Self::Tree => "tree",
            Self::Blob => "blob",
            Self::Tag => "tag",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Object {
    pub id: Oid,
    pub kind: Kind,
    pub data: Bytes,
}

impl Object {
    pub fn new(kind: Kind, data: impl Into<Bytes>) -> Self {
        let data = data.into();
        Self { id: Oid::from_contents(kind, &data), kind, data }
    }

    /// Approximate memory usage, including overhead.
    pub fn estimate_memory_bytes(&self) -> usize {
        self.data.len() + 128
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
pub struct Mode(pub u32);

impl Mode {
    pub const FILE: Self = Self(0o100644);
    pub const EXECUTABLE: Self = Self(0o100755);
    pub const SYMLINK: Self = Self(0o120000);
    pub const DIRECTORY: Self = Self(0o040000);
    pub const SUBMODULE: Self = Self(0o160000);

    pub fn to_object_kind(self) -> Kind {
        match self {
            Self::DIRECTORY => Kind::Tree,
            Self::SUBMODULE => Kind::Commit,
            _ => Kind::Blob,
        }
    }

    /// Converts a blob with this mode to an `Entry`.
    pub fn to_entry(self, contents: Bytes) -> Entry {
        match self {
            Self::SYMLINK => Entry::Symlink { target: String::from_utf8_lossy(&contents).into() },
            _ => Entry::File { contents, executable: self.0 & 0o100 != 0 },
        }
    }

    /// Returns the mode of a file written at `path`. `old_mode` is that of any existing entry.
    pub fn resolve_for_write(
        old_mode: Option<Self>,
        executable: bool,
        path: &str,
    ) -> Result<Self, OperationError> {
        match old_mode {
            Some(Self::DIRECTORY | Self::SUBMODULE) => Err(OperationError::terminal(format!(
                "cannot write {path}: it is a directory or a submodule"
            ))),
            _ if executable => Ok(Self::EXECUTABLE),
            _ => Ok(old_mode.unwrap_or(Self::FILE)),
        }
    }
}

/// One entry of a tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Node {
    pub mode: Mode,
    pub id: Oid,
}

/// Names stay bytes, so that a rewritten tree keeps those that are not UTF-8.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tree(pub BTreeMap<Bytes, Node>);

impl Tree {
    pub fn parse(data: &Bytes) -> Option<Self> {
        let mut entries = Vec::new();
        let mut rest = &data[..];
        while !rest.is_empty() {
            let (mode, remainder) = split_at_byte(rest, b' ')?;
            let (name, remainder) = split_at_byte(remainder, 0)?;
            let (id, remainder) = remainder.split_first_chunk()?;
            let mode = Mode(u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?);
            entries.push((data.slice_ref(name), Node { mode, id: Oid(*id) }));
            rest = remainder;
        }
        Some(Self(entries.into_iter().collect()))
    }

    pub fn encode(&self) -> Object {
        // Git sorts a directory as if its name ended with a slash.
        fn get_sort_key<'a>(
            name: &'a Bytes,
            node: &Node,
        ) -> impl Iterator<Item = &'a u8> + use<'a> {
            name.iter().chain((node.mode == Mode::DIRECTORY).then_some(&b'/'))
        }
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_by(|a, b| get_sort_key(a.0, a.1).cmp(get_sort_key(b.0, b.1)));
        let mut data = Vec::new();
        for (name, node) in entries {
            data.extend_from_slice(format!("{:o} ", node.mode.0).as_bytes());
            data.extend_from_slice(name);
            data.push(0);
            data.extend_from_slice(&node.id.0);
        }
        Object::new(Kind::Tree, data)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Commit {
    pub tree: Oid,
    pub parents: Vec<Oid>,
    /// The commit time in Unix seconds, or zero if it is missing.
    pub time: i64,
    pub message: String,
}

impl Commit {
    pub fn new(tree: Oid, parent: Option<Oid>, message: &str) -> Self {
        let time = Timestamp::now().as_second();
        Self {
            tree,
            parents: parent.into_iter().collect(),
            time,
            message: sanitize_commit_message(message),
        }
    }

    pub fn parse(data: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(data);
        let (headers, message) = text.split_once("\n\n").unwrap_or((&text, ""));
        let find_headers =
            |name| headers.split('\n').filter_map(move |line| line.strip_prefix(name));
        let time = find_headers("committer ")
            .next()
            .and_then(|signature| signature.rsplit(' ').nth(1)?.parse().ok());
        Some(Self {
            tree: Oid::from_hex(find_headers("tree ").next()?).ok()?,
            parents: find_headers("parent ")
                .map(|id| Oid::from_hex(id).ok())
                .collect::<Option<_>>()?,
            time: time.unwrap_or(0),
            message: message.trim_end().to_owned(),
        })
    }

    pub fn encode(&self) -> Object {
        let Self { tree, parents, time, message } = self;
        let parents: String = parents.iter().map(|id| format!("parent {id}\n")).collect();
        let signature = format!("{AUTHOR} {time} +0000");
        let text = format!(
            "tree {tree}\n{parents}author {signature}\ncommitter {signature}\n\n{message}\n"
        );
        Object::new(Kind::Commit, text)
    }
}

/// Returns `message` in a form that `git fsck` accepts.
pub fn sanitize_commit_message(message: &str) -> String {
    message.trim().replace('\0', "\u{fffd}")
}

pub fn split_at_byte(data: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = data.iter().position(|&byte| byte == separator)?;
    Some((&data[..index], &data[index + 1..]))
}
