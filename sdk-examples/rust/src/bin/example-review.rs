//! Lets a script loose on a copy of a folder, shows what it changed, and applies that.
//!
//!     example-review FOLDER

use cloche::{Sandbox, Workspace};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().nth(1).ok_or("usage: example-review FOLDER")?;
    let mut sandbox = Sandbox::builder().workspace(Workspace::review(folder).hide([".env"])).create().await?;
    sandbox.files().write("/tmp/job.sh", r"sed -i 's/.*/\U&/' notes").await?;
    sandbox.exec(["sh", "/tmp/job.sh"]).await?;
    sandbox.close().await?;

    if let Some(changes) = sandbox.change_set() {
        changes.diff(&[], false, |text| {
            print!("{text}");
            Ok(())
        })?;
        println!("applied {}", cloche::apply(changes, &[])?.changed);
    }
    Ok(())
}
