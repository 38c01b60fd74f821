//! Runs a script in a sandbox that outlives this program, and is made on first use.
//!
//!     example-long-lived dev 'echo >>~/runs; wc -l <~/runs'

use std::time::Duration;

use cloche::{ErrorCode, Sandbox, Sandboxes};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, name, script] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: example-long-lived NAME SCRIPT".into());
    };
    // If it is running, this only connects.
    let sandbox = match Sandboxes::start(name).await {
        Err(error) if error.code() == ErrorCode::SandboxNotFound => {
            Sandbox::builder()
                .detach(true)
                .name(name)
                .idle_timeout(Duration::from_secs(3600))
                .create()
                .await?
        }
        found => found?,
    };
    // Dropping it only disconnects; `Sandboxes::remove` ends it.
    print!("{}", sandbox.exec(["sh", "-c", script]).await?.stdout_text());
    Ok(())
}
