//! The files of an `in-flight` fixture.
//!
//! | Path | Content |
//! |---|---|
//! | `input/` | The manifests and the initial content of the fakes |
//! | `towpath.db` | The table |
//! | `times.json` | [`Times`] |
//! | `answers.jsonl` | Requests, and their results at the capture time |
//! | `fakes/` | Git histories, pull requests, images and applications at the capture time |

use std::{fs, path::PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tempfile::TempDir;
use towpath::store::embedded::EmbeddedDatabase;

use super::get_fixture_directory;

pub const DATABASE_FILE: &str = "towpath.db";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Times {
    pub captured_at: Timestamp,
    pub soak_ends_at: Timestamp,
    pub freeze_ends_at: Timestamp,
}

pub struct Fixture {
    pub directory: PathBuf,
}

impl Fixture {
    pub fn new(format: u32) -> Self {
        Self { directory: get_fixture_directory(format, "in-flight") }
    }

    pub fn read_file(&self, path: &str) -> String {
        let path = self.directory.join(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    pub fn write_file(&self, path: &str, text: &str) {
        let path = self.directory.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn read_json_lines<T: DeserializeOwned>(&self, path: &str) -> Vec<T> {
        self.read_file(path).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn write_json_lines<T: Serialize>(&self, path: &str, values: impl IntoIterator<Item = T>) {
        let lines = values.into_iter().map(|value| serde_json::to_string(&value).unwrap() + "\n");
        self.write_file(path, &lines.collect::<String>());
    }

    pub fn read_times(&self) -> Times {
        serde_json::from_str(&self.read_file("times.json")).unwrap()
    }

    pub fn write_times(&self, times: &Times) {
        self.write_file("times.json", &(serde_json::to_string_pretty(times).unwrap() + "\n"));
    }

    pub fn open_database_copy(&self, data_directory: &TempDir) -> EmbeddedDatabase {
        let path = data_directory.path().join(DATABASE_FILE);
        fs::copy(self.directory.join(DATABASE_FILE), &path).unwrap();
        EmbeddedDatabase::open(&path).unwrap()
    }
}
