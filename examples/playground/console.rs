//! The playground's input and output, separate from `main` so that the tutorial's test can drive it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use semver::Version;

use super::sample::Sample;

pub struct Console {
    sample: Sample,
    /// Absolute, so that the printed alias works in any directory.
    program: PathBuf,
    highest_version: Version,
}

impl Console {
    /// Starts the sample pipeline and `service_count` additional services, and publishes 1.4.0.
    pub async fn start(program: &str, service_count: Option<usize>) -> anyhow::Result<Self> {
        let program_path = std::fs::canonicalize(program)
            .with_context(|| format!("failed to resolve the program path {program}"))?;
        let sample = Sample::start(program).await;
        sample.add_branches();
        if let Some(count) = service_count {
            sample.add_services(count);
        }
        let highest_version = Version::new(1, 4, 0);
        sample.publish_image(&highest_version.to_string()).await?;
        Ok(Self { sample, program: program_path, highest_version })
    }

    pub fn format_banner(&self) -> String {
        // `--data` overrides TOWPATH_STACK, so the alias cannot reach a real installation.
        let program = quote_path(&self.program);
        let data_directory =
            quote_path(&self.sample.quickstart.towpath.directory().join(".towpath"));
        let dashboard_url = self.sample.read_dashboard_url();
        format!(
            "The registry and Argo CD are fakes on loopback. All data is temporary.

Dashboard: {dashboard_url}

To use the CLI, paste this line into another terminal:
alias towpath=\"{program} --data {data_directory}\"

Type a version to publish it, or press Enter for the next minor version. Ctrl-D exits.
A version that ends in .13, such as 1.9.13, is unhealthy once deployed."
        )
    }

    /// Publishes the version in `line`, or the next minor version if `line` is blank. Returns the
    /// message to print.
    pub async fn handle_input(&mut self, line: &str) -> anyhow::Result<String> {
        let input = line.trim();
        let parsed = match input {
            "" => Ok(Version::new(self.highest_version.major, self.highest_version.minor + 1, 0)),
            _ => input.parse(),
        };
        let Ok(version) = parsed else {
            return Ok(format!("invalid version {input:?}: expected a version such as 1.6.0"));
        };
        self.sample.publish_image(&version.to_string()).await?;
        let message = format!("published api:{version}");
        if version > self.highest_version {
            self.highest_version = version;
        }
        Ok(message)
    }
}

/// Single-quotes `path` for a shell, as it may contain spaces.
fn quote_path(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}
