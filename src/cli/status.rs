//! The `status` command, including `--watch`.

use serde_json::Value;

use super::{console::OutputFormat, failure::Failure, session::Session, tables};
use crate::model::{Command, Kind, Selector};

/// Watch interval as a multiple of `initial_backoff`. Each poll reads every selected environment.
const WATCH_INTERVAL_MULTIPLIER: u32 = 20;

impl Session<'_, '_> {
    pub async fn show_status(
        &mut self,
        selector: Option<Selector>,
        watch: bool,
    ) -> Result<(), Failure> {
        let namespace = self.namespace.clone();
        let build_command = |limit, next| Command::List {
            kind: Kind::Environment,
            namespace: namespace.clone(),
            environment: None,
            selector: selector.clone(),
            coverage: false,
            limit,
            next,
        };
        let mut previous = self.client.collect_pages::<Value>(None, build_command).await?;
        if watch {
            self.console.start_frame(true)?;
        }
        self.show_list(&previous, tables::format_status)?;

        // A terminal is redrawn on every poll to update the ages. Other output gets only changes.
        let is_terminal_table =
            self.console.can_redraw_stdout && self.console.format == OutputFormat::Table;
        let mut is_stale = false;
        while watch && !self.console.is_closed {
            tokio::time::sleep(self.initial_backoff * WATCH_INTERVAL_MULTIPLIER).await;
            match self
                .client
                .collect_pages::<Value>(None, build_command)
                .await
                .map_err(Failure::from)
            {
                Ok(current) if current == previous && !is_terminal_table && !is_stale => {}
                Ok(current) => {
                    self.console.start_frame(false)?;
                    self.show_list(&current, tables::format_status)?;
                    previous = current;
                    is_stale = false;
                }
                Err(failure) if !failure.is_transient => return Err(failure),
                Err(_) if is_stale => {}
                Err(failure) => {
                    self.console
                        .print_diagnostic(&format!("{}; retrying", failure.lines.join(" ")));
                    is_stale = true;
                }
            }
        }
        Ok(())
    }
}
