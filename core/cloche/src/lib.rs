//! Run code that nobody has read in a microVM. It reaches only the hosts that a rule allows, and
//! uses credentials that it can never read.
//!
//! ```no_run
//! use cloche::{Sandbox, Secret};
//!
//! # async fn example() -> cloche::Result<()> {
//! let sandbox = Sandbox::builder()
//!     .allow("example.com")
//!     .secret(Secret::from_env("GH_TOKEN").host("api.github.com"))
//!     .create()
//!     .await?;
//! let output = sandbox.exec(["python3", "-c", "print(6 * 7)"]).await?;
//! assert_eq!(output.stdout, b"42\n");
//! # Ok(())
//! # }
//! ```
//!
//! There is no daemon. Each sandbox has a supervisor, a child of this process, which ends when the
//! [`Sandbox`] is dropped or this process ends, however that happens. The library needs a tokio
//! runtime with I/O and time enabled.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[doc(hidden)]
pub mod agents;
mod amendments;
mod approvals;
mod builder;
mod bundles;
mod code;
mod command;
mod connection;
mod decisions;
mod default_image;
mod detached;
mod files;
mod folders;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod home;
mod images;
mod link;
#[doc(hidden)]
pub mod mirror;
mod network;
mod policy_file;
mod pool;
mod presets;
mod process;
mod programs;
mod proxy;
mod receipt;
mod review;
#[doc(hidden)]
pub mod runtime;
mod sandbox;
mod secret;
mod settings;
mod setup;
mod snapshots;
pub mod units;
mod volumes;

use std::path::{Path, PathBuf};

pub use approvals::Approvals;
pub use builder::SandboxBuilder;
pub use cloche_policy::{Denial, Reason};
pub use cloche_protocol::approvals::{Approval, Reply};
pub use cloche_protocol::command::{Channel, TerminalSize};
pub use cloche_protocol::control::{Engine, Jail, JailGap, Runtime, SandboxInfo};
pub use cloche_protocol::detached::BackgroundProcess;
pub use cloche_protocol::gateway::{Carried, Decision, PublishedPort, Ruling, Warning};
pub use cloche_protocol::secret::{Place, Placeholder};
pub use cloche_protocol::{Error, ErrorCode};
pub use cloche_workspace::review::{Applied, ChangeKind, ChangeSet, ChangeSets, PathChange, Standing};
pub use cloche_workspace::{Change, ProtectedChange};
pub use code::{Code, CodeError, CodeImage, CodeResult, Language};
pub use command::Command;
pub use decisions::Decisions;
pub use detached::{SandboxState, SandboxStats, Sandboxes, Stopped, StoredSandbox};
pub use files::{FileInfo, FileKind, Files};
pub use folders::{Mount, Workspace};
pub use images::{ImageInfo, Images, Progress};
pub use policy_file::{
    Gain, GainKind, Imported, PolicyFile, Suggestion, Verdict, import_srt, is_a_path, suggest,
};
pub use pool::Pool;
pub use presets::Preset;
pub use process::{Control, Event, ExitStatus, Output, Process, Signal, Stdin};
pub use review::apply;
pub use runtime::{find_runtime, set_packaged_runtime};
pub use sandbox::Sandbox;
pub use secret::{Keeper, Secret, SecretStore, StoredSecret};
pub use setup::SetupStep;
pub use snapshots::{Contents, Snapshots, StoredSnapshot};
pub use volumes::{VolumeInfo, Volumes};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

fn invalid(message: impl Into<String>, hint: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidArgument, message, hint)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::io("finish a task", error))
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| Error::io(&format!("find {}", quoted(path)), error))
}

/// Reads a file of settings, which may be a pipe, or endless.
fn read_small(path: &Path, what: &str) -> Result<Vec<u8>> {
    read_up_to(path, what, 1)
}

fn read_up_to(path: &Path, what: &str, mebibytes: usize) -> Result<Vec<u8>> {
    use std::io::Read;
    let limit = mebibytes << 20;
    let unusable = |why: &dyn std::fmt::Display| {
        invalid(format!("cannot read {what} {}: {why}", quoted(path)), "check its path")
    };
    let mut contents = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut contents));
    if read.map_err(|error| unusable(&error))? > limit {
        return Err(unusable(&format_args!("it is larger than {mebibytes} MiB")));
    }
    Ok(contents)
}

/// In hex.
fn sha256(text: &str) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A caller's text, as an error may quote it.
fn quoted(text: impl AsRef<std::ffi::OsStr>) -> String {
    format!("`{}`", cloche_policy::printable(text.as_ref().as_encoded_bytes(), 300))
}
