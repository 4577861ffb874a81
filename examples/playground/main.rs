//! Runs the sample pipeline with its dashboard, and publishes each version read from stdin.
//!
//! Arguments: the path of a built `towpath`, and optionally a number of additional services.

mod console;
mod sample;

use anyhow::Context;
use console::Console;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let program = arguments.next().context("missing argument: the path of towpath")?;
    let service_count = arguments.next().map(|count| count.parse()).transpose();
    let service_count = service_count.context("the service count must be a number")?;

    let mut console = Console::start(&program, service_count).await?;
    println!("{}", console.format_banner());
    for line in std::io::stdin().lines() {
        println!("{}", console.handle_input(&line?).await?);
    }
    Ok(())
}
