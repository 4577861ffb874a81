//! Runs one program with a deadline and an output size limit.

use std::{io, process::Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt, copy, sink},
    process::Command,
    time::{Instant, timeout_at},
};

const MAX_STDERR_BYTES: u64 = 16 << 10;

#[derive(Debug)]
pub(super) enum ProcessError {
    /// The standard error output, or the exit status if that is empty.
    Failed(String),
    Timeout,
    OutputLimitExceeded,
    Io(io::Error),
}

/// Returns the standard output.
pub(super) async fn run_process(
    mut command: Command,
    deadline: Instant,
    max_output_bytes: usize,
) -> Result<Vec<u8>, ProcessError> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut child = command.spawn().map_err(ProcessError::Io)?;
    let mut group = ProcessGroupGuard(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
    let completion = async {
        let (output, message) =
            tokio::try_join!(read_stdout(stdout, max_output_bytes), read_stderr(stderr))?;
        let status = child.wait().await.map_err(ProcessError::Io)?;
        // The process has been reaped, so its PID may be reused.
        group.0 = None;
        match message.trim() {
            _ if status.success() => Ok(output),
            "" => Err(ProcessError::Failed(status.to_string())),
            message => Err(ProcessError::Failed(message.to_owned())),
        }
    };
    timeout_at(deadline, completion).await.map_err(|_| ProcessError::Timeout)?
}

/// Kills the process group on drop, which includes child processes: Kustomize may start Helm.
struct ProcessGroupGuard(Option<Pid>);

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

async fn read_stdout(
    pipe: impl AsyncRead + Unpin,
    max_output_bytes: usize,
) -> Result<Vec<u8>, ProcessError> {
    let mut output = Vec::new();
    pipe.take(max_output_bytes as u64 + 1)
        .read_to_end(&mut output)
        .await
        .map_err(ProcessError::Io)?;
    if output.len() > max_output_bytes {
        Err(ProcessError::OutputLimitExceeded)
    } else {
        Ok(output)
    }
}

async fn read_stderr(mut pipe: impl AsyncRead + Unpin) -> Result<String, ProcessError> {
    let mut message = Vec::new();
    (&mut pipe).take(MAX_STDERR_BYTES).read_to_end(&mut message).await.map_err(ProcessError::Io)?;
    copy(&mut pipe, &mut sink()).await.map_err(ProcessError::Io)?;
    Ok(String::from_utf8_lossy(&message).into_owned())
}
