//! Entry point of all Lambda functions. `TOWPATH_FUNCTION` selects the handler.

#[tokio::main]
async fn main() -> std::process::ExitCode {
    towpath::lambda::main().await
}
