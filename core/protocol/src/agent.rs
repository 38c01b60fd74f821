//! The link between the supervisor and the guest agent.
//!
//! The agent sends [`Hello`](crate::Hello), receives a [`Setup`] and answers `Ready`. A failure
//! before that goes to the console.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ByteBuf;
use crate::command::{CommandId, FromCommand, ToCommand};

/// The name of the virtio console port that carries this link.
pub const PORT_NAME: &str = "cloche.agent";
/// The tag of the share that holds the host's `/usr`.
pub const SHARE_TAG: &str = "cloche";
/// The tag of the share that holds the live folders.
pub const FOLDERS_TAG: &str = "folders";
/// Where the live folders wait, each under its index: in the jail, and at first in the guest.
pub const FOLDERS_PATH: &str = "/run/cloche/folders";

/// Where the copy of a workspace is, read-only, and where the overlay keeps what differs from it.
pub const COPY_PATH: &str = "/run/cloche/copy";
pub const CHANGES_PATH: &str = "/run/cloche/changes/upper";

/// Turns a booted kernel into this sandbox.
#[derive(Debug, Deserialize, Serialize)]
pub struct Setup {
    pub since_epoch: Duration,
    pub hostname: String,
    pub mtu: usize,
    /// `None` on the host's kernel, where the jail has mounted all.
    pub share: Option<ShareKind>,
    /// Whether the first disk is the guest's own, to hold all that it writes.
    pub has_disk: bool,
    /// Whether the second is an image. Without one, the root is empty but for the host's `/usr`.
    pub has_image: bool,
    /// Made in this order.
    pub files: Vec<(String, Entry)>,
    /// Where each live folder goes, parents first.
    pub folders: Vec<String>,
    pub workspace: Option<WorkspaceSetup>,
    /// The environment of every command.
    pub env: Vec<(String, ByteBuf)>,
}

/// A workspace that is a copy: a VM's last disk, or else the first folder.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WorkspaceSetup {
    pub path: String,
    pub is_writable: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum ShareKind {
    Plan9,
    VirtioFs,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Entry {
    Folder { mode: u32, owner: u32 },
    File(ByteBuf),
    Link(ByteBuf),
    Bundle(Bundle),
}

/// A file of certificates, made of cloche's and the image's own.
#[derive(Debug, Deserialize, Serialize)]
pub struct Bundle {
    /// It comes first.
    pub text: String,
    /// Then the first of these files that has any, else `fallback`. With neither, nothing is made.
    pub usual: Vec<String>,
    pub fallback: Option<String>,
    /// Then each of these files.
    pub named: Vec<String>,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum ToAgent {
    Command(CommandId, ToCommand),
    /// Writes a file that all may read, in place of any other, before the next command starts.
    Write {
        path: String,
        contents: ByteBuf,
    },
    Ping,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum FromAgent {
    Ready,
    /// In place of `Ready`: a file or a folder of the [`Setup`] cannot be put at its path.
    NoPlace {
        path: String,
        cause: String,
    },
    Command(CommandId, FromCommand),
    /// The command's process is gone. Its last output and `Exited` follow as credit allows.
    Stopped {
        id: CommandId,
        by_signal: bool,
        out_of_memory: bool,
    },
    Pong,
}
