//! Collects validation problems with their file, line and field.

use std::{collections::HashSet, fmt};

use crate::model::Problem;

/// Further problems are dropped, and a final problem reports the truncation.
pub const MAX_PROBLEMS: usize = 100;

/// A bounded collection of distinct problems.
#[derive(Debug, Default)]
pub struct Problems {
    items: HashSet<Problem>,
    /// The file of the first problem beyond `MAX_PROBLEMS`.
    overflow_file: Option<String>,
}

impl Problems {
    pub fn push(&mut self, problem: Problem) {
        if self.items.len() < MAX_PROBLEMS {
            self.items.insert(problem);
        } else if !self.items.contains(&problem) {
            self.overflow_file.get_or_insert(problem.file);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// `value` if there are no problems, otherwise the problems sorted by file and line.
    pub fn into_result<T>(self, value: T) -> Result<T, Vec<Problem>> {
        if self.is_empty() {
            return Ok(value);
        }
        let mut sorted: Vec<Problem> = self.items.into_iter().collect();
        sorted.sort_by_cached_key(|p| (p.file.clone(), p.line, p.field.clone(), p.message.clone()));
        let overflow_message =
            format!("there are more problems; these are the first {MAX_PROBLEMS}");
        sorted.extend(
            self.overflow_file.map(|file| Problem::from_file_error(&file, overflow_message)),
        );
        Err(sorted)
    }

    pub(super) fn open_report<'a>(&'a mut self, file: &'a str) -> FileReport<'a> {
        FileReport { problems: self, file }
    }
}

/// Collects the problems of one file.
pub(super) struct FileReport<'a> {
    problems: &'a mut Problems,
    file: &'a str,
}

impl FileReport<'_> {
    /// `field` is empty if the problem concerns no specific field.
    pub fn add(&mut self, line: u64, field: &str, message: impl fmt::Display) {
        let field = (!field.is_empty()).then(|| field.to_owned());
        self.problems.push(Problem {
            line: Some(line),
            field,
            ..Problem::from_file_error(self.file, message)
        });
    }

    /// Whether `MAX_PROBLEMS` is exceeded, so further problems would be dropped.
    pub fn is_full(&self) -> bool {
        self.problems.overflow_file.is_some()
    }
}
