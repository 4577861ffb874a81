//! Serializes jobs and their output for another process: a gzip stream of one JSON line, followed
//! for a job by the contents of its files.

use std::io::{Read, Write};

use bytes::Bytes;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use serde::{Deserialize, Serialize};

use super::{Output, RenderJob, tree::MAX_TREE_BYTES};
use crate::{
    edit::bookkeeper::{MAX_OUTPUT_BYTES, Tool},
    model::{Entry, Files, OperationError, RepoPath},
};

/// Allowance for paths and JSON escaping.
const OVERHEAD_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Header {
    apps: Vec<(String, Tool)>,
    entries: Vec<(RepoPath, EntryHeader)>,
}

#[derive(Serialize, Deserialize)]
enum EntryHeader {
    File {
        length: usize,
        executable: bool,
    },
    Symlink(String),
    #[serde(rename = "Folder")]
    Directory(Vec<String>),
    Submodule,
}

impl RenderJob {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bodies = Vec::new();
        let mut entries = Vec::new();
        for (path, entry) in &self.source {
            let entry_header = match entry {
                Entry::File { contents, executable } => {
                    bodies.push(contents);
                    EntryHeader::File { length: contents.len(), executable: *executable }
                }
                Entry::Symlink { target } => EntryHeader::Symlink(target.clone()),
                Entry::Directory { names } => EntryHeader::Directory(names.clone()),
                Entry::Submodule => EntryHeader::Submodule,
            };
            entries.push((path.clone(), entry_header));
        }
        encode_payload(&Header { apps: self.apps.clone(), entries }, &bodies)
    }

    /// Fails if `bytes` is corrupt or decompresses to more than the tree size limit.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, OperationError> {
        const DESCRIPTION: &str = "the tree to render";
        let (Header { apps, entries }, mut bodies) =
            decode_payload(bytes, DESCRIPTION, MAX_TREE_BYTES)?;
        let mut source = Files::new();
        for (path, entry_header) in entries {
            let entry = match entry_header {
                EntryHeader::File { length, .. } if length > bodies.len() => {
                    return Err(build_decode_error(DESCRIPTION, "the data is truncated"));
                }
                EntryHeader::File { length, executable } => {
                    Entry::File { contents: bodies.split_to(length), executable }
                }
                EntryHeader::Symlink(target) => Entry::Symlink { target },
                EntryHeader::Directory(names) => Entry::Directory { names },
                EntryHeader::Submodule => Entry::Submodule,
            };
            source.insert(path, entry);
        }
        Ok(Self { apps, source })
    }
}

impl Output {
    pub fn to_bytes(&self) -> Vec<u8> {
        encode_payload(self, &[])
    }

    /// Fails if `bytes` is corrupt or decompresses to more than the output size limit.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, OperationError> {
        Ok(decode_payload(bytes, "the rendered output", MAX_OUTPUT_BYTES)?.0)
    }
}

fn encode_payload(header: &impl Serialize, bodies: &[&Bytes]) -> Vec<u8> {
    let mut line = serde_json::to_vec(header).expect("the header serializes");
    line.push(b'\n');
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    let write_result = encoder
        .write_all(&line)
        .and_then(|()| bodies.iter().try_for_each(|body| encoder.write_all(body)));
    write_result.and_then(|()| encoder.finish()).expect("writing to a Vec cannot fail")
}

fn decode_payload<T: for<'de> Deserialize<'de>>(
    bytes: &[u8],
    description: &str,
    limit: usize,
) -> Result<(T, Bytes), OperationError> {
    let max_bytes = limit + OVERHEAD_BYTES;
    let mut decompressed = Vec::new();
    GzDecoder::new(bytes)
        .take(max_bytes as u64 + 1)
        .read_to_end(&mut decompressed)
        .map_err(|e| build_decode_error(description, e))?;
    if decompressed.len() > max_bytes {
        return Err(OperationError::terminal(format!(
            "{description} is larger than {} MiB",
            limit >> 20
        )));
    }
    let header_end = decompressed
        .iter()
        .position(|&byte| byte == b'\n')
        .ok_or_else(|| build_decode_error(description, "the data is truncated"))?;
    let header = serde_json::from_slice(&decompressed[..header_end])
        .map_err(|error| build_decode_error(description, error))?;
    Ok((header, Bytes::from(decompressed).slice(header_end + 1..)))
}

fn build_decode_error(description: &str, reason: impl std::fmt::Display) -> OperationError {
    OperationError::terminal(format!("{description} could not be unpacked: {reason}"))
}
