//! What a detached sandbox adds to the control link, and its folder in the store.
//!
//! Its creator sends a [`Detachment`] before the spec, and [`Question::Detach`] once it has stored the
//! sandbox. A later client connects to [`SOCKET`], and gets `Hello`, the reports so far, and `Ready`.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ByteBuf;
use crate::command::Channel;
use crate::gateway::PublishedPort;

/// The first argument of the `cloche` executable that makes it the supervisor of a detached sandbox.
pub const ARGUMENT: &str = "__supervise_detached";

pub const SOCKET: &str = "control";
/// Its supervisor holds a lock on this, so a kill or a restart of the host cannot leave it looking alive.
pub const SUPERVISOR_LOCK: &str = "supervisor.lock";
/// Likewise its warden, for as long as anything can write to its disk.
pub const ENGINE_LOCK: &str = "engine.lock";
/// One frame of [`Status`].
pub const STATUS: &str = "status";
/// A VM's ext4 file system, or the process engine's folder.
pub const DISK: &str = "disk";
pub const AUTHORITY: &str = "authority";

#[derive(Deserialize, Serialize)]
pub struct Detachment {
    pub folder: PathBuf,
    pub idle_timeout: Option<Duration>,
    pub max_age: Option<Duration>,
    pub guest_timeout: Duration,
    /// What it keeps a shared lock on: its volumes.
    pub leases: Vec<PathBuf>,
}

/// What makes a sandbox the same one at each start.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Kept {
    pub id: String,
    pub folder: PathBuf,
    /// Whether its disk has yet to be made.
    pub is_new: bool,
}

/// Of the latest start.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Status {
    pub version: u32,
    /// RFC 3339, in UTC.
    pub started: String,
    pub ports: Vec<PublishedPort>,
    pub is_paused: bool,
    /// Why it stopped, if it had the time to say.
    pub ended: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Question {
    /// From now on the sandbox outlives its creator.
    Detach,
    /// Until this client leaves, no other may start a command: its changes are being taken for the last time.
    Reserve,
    /// It is answered by the end of the link.
    Stop,
    Pause,
    Resume,
    Processes,
    /// The recent output of this background process.
    Output(String),
    Publish(PublishedPort),
    /// Each that has this port of the host's.
    Unpublish(u16),
    Snapshot(crate::snapshot::Capture),
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum Answer {
    Done,
    /// All that are published now, the newest last.
    Ports(Vec<PublishedPort>),
    Processes(Vec<BackgroundProcess>),
    Output(Vec<(Channel, ByteBuf)>),
}

/// A command that outlives the client that started it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct BackgroundProcess {
    pub name: String,
    /// Its program and its arguments, shortened, and safe to print.
    pub command: String,
    /// RFC 3339, in UTC.
    pub started: String,
    pub has_terminal: bool,
    /// Absent while it runs.
    pub exit_code: Option<u8>,
}

impl BackgroundProcess {
    #[doc(hidden)]
    pub fn new(name: String, command: String, has_terminal: bool) -> Self {
        Self { name, command, started: now(), has_terminal, exit_code: None }
    }
}

/// RFC 3339, in UTC.
pub fn now() -> String {
    humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
}
