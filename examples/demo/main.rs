//! Runs the quickstart pipeline with a built `towpath`, whose path is the only argument.

use fakes::{
    installation::Installation,
    quickstart::{IMAGE, Quickstart},
};

fn print_step(title: &str) {
    println!("\n== {title}");
}

fn print_command(towpath: &Installation, arguments: &str) {
    print!("\n$ towpath {arguments}\n{}", towpath.run_command(arguments));
}

async fn push_image(quickstart: &Quickstart, tag: &str) {
    quickstart.push_image(tag).await;
    println!("pushed api:{tag}, and the registry's webhook was accepted");
}

fn wait_until_healthy(towpath: &Installation, environments: &[&str], tag: &str) {
    for name in environments {
        towpath.wait_until_healthy(&format!("shop/{name}"), tag);
        println!("shop/{name} is healthy at {tag}");
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let program = std::env::args()
        .nth(1)
        .ok_or_else(|| anyhow::anyhow!("missing argument: the path of towpath"))?;
    println!("The engine, its embedded DynamoDB and the Git repository are real.");
    println!("The registry and Argo CD are test fakes. Everything runs on loopback.");

    let mut quickstart = Quickstart::new(program).await;

    print_step("Start `towpath serve` and apply examples/quickstart");
    quickstart.towpath.start_server(&["--poll-interval=3s"]);
    let Quickstart { towpath, registry, repo, .. } = &quickstart;
    print_command(towpath, "apply -f connections.yaml pipeline.yaml");

    print_step("A new image goes to test, and to stage once test is healthy");
    push_image(&quickstart, "1.4.0").await;
    wait_until_healthy(towpath, &["test", "stage"], "1.4.0");
    print_command(towpath, "status");

    print_step("Prod requires a manual promotion");
    print_command(towpath, "promote shop/prod --version 1.4.0 --wait");

    print_step("The next webhook is lost, and the poll finds the image");
    registry.publish_image(IMAGE, "1.5.0");
    wait_until_healthy(towpath, &["test", "stage"], "1.5.0");
    print_command(towpath, "diff shop/prod --version 1.5.0");

    print_step("A rollback holds automatic promotion, even for a newer image");
    print_command(towpath, "rollback shop/stage --reason=slow --wait");
    push_image(&quickstart, "1.5.1").await;
    wait_until_healthy(towpath, &["test"], "1.5.1");
    print_command(towpath, "status");
    print_command(towpath, "resume shop/stage");
    wait_until_healthy(towpath, &["stage"], "1.5.1");

    print_step("The commits");
    println!("{}", repo.run_git(&["log", "--reverse", "--format=%h %s", "main"]));
    repo.run_fsck();
    print_command(towpath, "status");
    Ok(())
}
