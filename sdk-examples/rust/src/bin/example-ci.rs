//! Runs a CI step on a copy of a folder, with no network, and shows what it changed.
//!
//!     example-ci . 'make test'

use std::io::{Write, stderr, stdout};
use std::process::ExitCode;
use std::time::Duration;

use cloche::{Event, Sandbox, Workspace};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let [_, folder, script] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: example-ci FOLDER SCRIPT".into());
    };
    let workspace = Workspace::review(folder).hide([".env"]);
    let mut sandbox =
        Sandbox::builder().workspace(workspace).timeout(Duration::from_secs(600)).create().await?;
    let mut step = sandbox.spawn(["sh", "-c", script]).await?;
    let status = loop {
        match step.next().await? {
            Event::Stdout(bytes) => stdout().write_all(&bytes)?,
            Event::Stderr(bytes) => stderr().write_all(&bytes)?,
            Event::Exited(status) => break status,
        }
    };
    sandbox.close().await?;

    if let Some(changes) = sandbox.change_set() {
        changes.diff(&[], false, |text| {
            print!("{text}");
            Ok(())
        })?;
    }
    Ok(status.code().into())
}
