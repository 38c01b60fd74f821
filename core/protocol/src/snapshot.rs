//! What a supervisor writes to a snapshot's folder, and reads from it.

use std::path::PathBuf;
use std::time::Duration;

use cloche_policy::Name;
use serde::{Deserialize, Serialize};

use crate::command::CommandId;

/// A VM's memory and devices, in its engine's own form.
pub const MEMORY: &str = "memory";
/// One frame of [`Session`].
pub const SESSION: &str = "session";
/// One frame of the background processes, with their recent output.
pub const PROCESSES: &str = "processes";
/// Of either frame.
pub const FRAME_LIMIT: usize = 96 << 20;

/// An order to save a running sandbox.
#[derive(Debug, Deserialize, Serialize)]
pub struct Capture {
    pub folder: PathBuf,
    pub with_memory: bool,
    /// The commands that live on in a copy. The hub fills this in.
    pub background: Vec<CommandId>,
}

/// The snapshot that a sandbox starts from.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Origin {
    pub folder: PathBuf,
    /// Whether the guest goes on from its memory, instead of booting.
    pub resumes: bool,
}

/// What a guest's memory counts on outside itself.
#[derive(Debug, Deserialize, Serialize)]
pub struct Session {
    pub version: u32,
    /// All that must be the same to resume it, each after what it is.
    pub machine: Vec<(String, String)>,
    /// Those that the guest was told to trust.
    pub certificates: String,
    /// In the order of their addresses.
    pub names: Vec<Name>,
    /// Each with what is left of its time limit.
    pub background: Vec<(CommandId, Option<Duration>)>,
}
