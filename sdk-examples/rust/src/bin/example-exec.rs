//! Runs code in a sandbox with no network: first collected, then streamed.

use std::time::Duration;

use cloche::{Command, Event, Sandbox};

#[tokio::main(flavor = "current_thread")]
async fn main() -> cloche::Result<()> {
    let mut sandbox = Sandbox::builder().timeout(Duration::from_secs(60)).create().await?;

    let output = sandbox.exec(Command::new(["python3", "-"]).stdin("print(6 * 7)")).await?;
    println!("python3 said {} and exited with {}", output.stdout_text().trim(), output.exit_code());

    let mut process = sandbox.spawn(["sh", "-c", "for step in 1 2 3; do echo step $step; done"]).await?;
    loop {
        match process.next().await? {
            Event::Stdout(bytes) | Event::Stderr(bytes) => print!("{}", String::from_utf8_lossy(&bytes)),
            Event::Exited(status) => break println!("exited with {}", status.code()),
        }
    }
    sandbox.close().await
}
