//! Every release opens the data that earlier releases stored.
//!
//! `tests/fixtures/format-N` has two fixtures: `idle` (see [`idle`]) and `in-flight` (see [`replay`]).
//! Each is generated once, by the release that introduces format N, and is never regenerated:
//! `cargo test --test integration generate_fixture -- --ignored`, with `kustomize` and `helm` on `PATH`.

mod answers;
mod effects;
mod fakes;
mod fixture;
mod generate;
mod idle;
mod migration;
mod replay;
mod seed;
mod snapshot;
mod stored_items;
mod transient_items;
mod virtual_engine;

/// The formats that users may have stored. Each has a fixture.
const RELEASED_FORMATS: [u32; 1] = [1];

use std::path::{Path, PathBuf};

fn get_fixture_directory(format: u32, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}/{name}"))
}
