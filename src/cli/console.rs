//! Console output: results go to stdout, diagnostics and progress to stderr.

use std::{
    io::{ErrorKind, Write},
    time::Duration,
};

use clap::{ValueEnum, builder::styling::Style};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::failure::Failure;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    Table,
    Json,
    Yaml,
    Csv,
}

pub struct Console<'a> {
    pub stdout: &'a mut dyn Write,
    pub stderr: &'a mut dyn Write,
    pub format: OutputFormat,
    pub use_color: bool,
    /// Whether each stream is a terminal that supports redrawing.
    pub can_redraw_stdout: bool,
    pub can_redraw_stderr: bool,
    /// Set after a write to stdout fails with `BrokenPipe`.
    pub is_closed: bool,
}

const CLEAR_LINE: &str = "\r\x1b[2K";
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// Disables line wrapping, because `CLEAR_LINE` erases only one row of a wrapped line.
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

impl<'a> Console<'a> {
    pub fn new(stdout: &'a mut dyn Write, stderr: &'a mut dyn Write, format: OutputFormat) -> Self {
        Self {
            stdout,
            stderr,
            format,
            use_color: false,
            can_redraw_stdout: false,
            can_redraw_stderr: false,
            is_closed: false,
        }
    }

    /// Prints `result` as JSON or YAML. For table and CSV, prints the lines from `format_lines`.
    pub fn print_result<T: DeserializeOwned>(
        &mut self,
        result: &Value,
        format_lines: impl FnOnce(T) -> Vec<String>,
    ) -> Result<(), Failure> {
        self.print_styled_result(result, format_lines, |_| Style::new())
    }

    pub fn print_styled_result<T: DeserializeOwned>(
        &mut self,
        result: &Value,
        format_lines: impl FnOnce(T) -> Vec<String>,
        style: fn(&str) -> Style,
    ) -> Result<(), Failure> {
        let text = match self.format {
            OutputFormat::Json => format!("{result:#}\n"),
            OutputFormat::Yaml => serde_saphyr::to_string(result).map_err(Failure::failed)?,
            OutputFormat::Table | OutputFormat::Csv => {
                let format_line = |line: &String| {
                    let style = if self.use_color { style(line) } else { Style::new() };
                    format!("{style}{}{style:#}\n", escape_control_chars(line))
                };
                format_lines(T::deserialize(result)?).iter().map(format_line).collect()
            }
        };
        self.print(&text)
    }

    /// Writes trusted `text` to stdout without escaping.
    pub fn print(&mut self, text: &str) -> Result<(), Failure> {
        match self.stdout.write_all(text.as_bytes()).and_then(|()| self.stdout.flush()) {
            Ok(()) => {}
            // A reader such as `head` closed the pipe. The command still runs to completion.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.is_closed = true,
            Err(error) => {
                return Err(Failure::failed(format!("failed to write to stdout: {error}")));
            }
        }
        Ok(())
    }

    /// Clears the screen or prints a separator before the next result of a watch.
    pub fn start_frame(&mut self, is_first: bool) -> Result<(), Failure> {
        self.print(match self.format {
            OutputFormat::Table if self.can_redraw_stdout => CLEAR_SCREEN,
            OutputFormat::Table if !is_first => "\n",
            OutputFormat::Yaml => "---\n",
            _ => "",
        })
    }

    /// Redraws one line on a terminal. Otherwise prints a line only if `is_new`.
    pub fn print_progress(&mut self, reason: &str, is_new: bool, elapsed: Duration) {
        if self.can_redraw_stderr {
            let seconds = elapsed.as_secs();
            let reason = escape_control_chars(reason);
            let line = format!("{CLEAR_LINE}{WRAP_OFF}waiting {seconds}s: {reason}{WRAP_ON}");
            let _ = self.stderr.write_all(line.as_bytes());
        } else if is_new {
            self.print_diagnostic(&format!("waiting: {reason}"));
        }
    }

    pub fn end_progress(&mut self) {
        if self.can_redraw_stderr {
            let _ = self.stderr.write_all(CLEAR_LINE.as_bytes());
        }
    }

    pub fn print_diagnostic(&mut self, line: &str) {
        // A failed write to stderr cannot be reported.
        let _ = writeln!(self.stderr, "{}", escape_control_chars(line));
    }

    /// Prints the failure in `outcome`, if any, and returns the exit status.
    pub fn report_outcome(&mut self, outcome: Result<(), Failure>) -> u8 {
        let Err(failure) = outcome else { return 0 };
        failure.lines.iter().for_each(|line| self.print_diagnostic(line));
        failure.exit_status as u8
    }

    pub fn print_notes(&mut self, notes: &[String]) {
        notes.iter().for_each(|note| self.print_diagnostic(&format!("note: {note}")));
    }
}

/// Escapes control and bidirectional override characters, so that untrusted `text` cannot move the
/// cursor, start a line or reorder adjacent text.
pub fn escape_control_chars(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' => escaped.push(c),
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => escaped.extend(c.escape_default()),
            _ if c.is_control() => escaped.extend(c.escape_default()),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// Formats aligned columns without borders, so that `grep` and `awk` can process them.
pub fn format_table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    for row in rows {
        table.add_row(row.map(|cell| {
            if cell.is_empty() {
                "-".into()
            } else {
                escape_control_chars(&cell).replace('\t', " ")
            }
        }));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

/// Returns no lines, not even `headers`, if `rows` is empty.
pub fn format_table_with_headers<const N: usize>(
    headers: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return Vec::new();
    }
    format_table([headers.map(str::to_owned)].into_iter().chain(rows))
}
