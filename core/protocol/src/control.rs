//! The link between the library and the supervisor.
//!
//! The supervisor sends [`Hello`](crate::Hello), receives a [`SandboxSpec`] and answers `Ready` or
//! `Ended`. The sandbox ends when the library closes the link.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use cloche_policy::printable;
use serde::{Deserialize, Serialize};

use crate::command::{Channel, CommandId, CommandSpec, Exit, ToCommand};
use crate::detached::{Answer, Kept, Question};
use crate::folder::Folder;
use crate::gateway::{Change, GatewaySpec, PublishedPort, Report};
use crate::{ByteBuf, Error, ErrorCode};

/// The first argument of the `cloche` executable that makes it a supervisor.
pub const SUPERVISOR_ARGUMENT: &str = "__supervise";

/// All that a sandbox is made from, already validated.
#[derive(Deserialize, Serialize)]
pub struct SandboxSpec {
    pub runtime: Runtime,
    pub engine: Option<Engine>,
    /// Without one, the `host` image.
    pub image: Option<ImageSpec>,
    /// With, for a VM, the disk that holds its copy.
    pub workspace: Option<(crate::agent::WorkspaceSetup, Option<PathBuf>)>,
    /// Where a VM's disk takes its room.
    pub data_folder: Option<PathBuf>,
    pub limits: Limits,
    pub folders: Vec<Folder>,
    /// The uid and gid that own the folders' files in the guest.
    pub owner: (u32, u32),
    pub gateway: GatewaySpec,
    pub env: Vec<(String, ByteBuf)>,
    /// Each after its path in the guest.
    pub files: Vec<(String, ByteBuf)>,
    pub guest_timeout: Duration,
    /// Only a detached sandbox has this.
    pub kept: Option<Kept>,
    pub origin: Option<crate::snapshot::Origin>,
    /// Whether a VM may start from a saved boot, and make one.
    #[serde(default)]
    pub saves_boot: bool,
}

#[derive(Deserialize, Serialize)]
pub struct ImageSpec {
    /// Its disk or, for the process engine, its unpacked form.
    pub files: PathBuf,
    /// Made if it is missing.
    pub working_dir: Option<String>,
    /// The variables in which it names files of CAs, and those files.
    pub trust: std::collections::BTreeMap<String, String>,
}

/// What was asked for. A VM has defaults for all but `pids`; the process engine has none.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Limits {
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub pids: Option<u32>,
}

/// The files that a sandbox needs to run.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Runtime {
    pub executable: PathBuf,
    pub agent: PathBuf,
    pub kernel: PathBuf,
}

#[derive(Deserialize, Serialize)]
pub enum ToSupervisor {
    Command(CommandId, ToCommand),
    /// Each is answered by `Changed`, in order.
    Change(Change),
    /// Asks for every decision from now on.
    Follow,
    /// Answered under the same number.
    Ask(u64, Question),
    /// Starts a command that outlives this client, under this name if it is not empty.
    Background(CommandId, String, Box<CommandSpec>),
    /// Joins such a command, which then has this id here.
    Attach(CommandId, String),
    Leave(CommandId),
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum FromSupervisor {
    Ready(SandboxInfo),
    Command(CommandId, CommandEvent),
    Changed(Result<(), Error>),
    Answer(u64, Result<Answer, Error>),
    Report(Report),
    /// The last message, when the sandbox ends by no wish of its owner.
    Ended(Error),
}

/// What a command did, once the supervisor has checked it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum CommandEvent {
    Started,
    Failed(Error),
    Output(Channel, ByteBuf),
    StdinCredit(usize),
    /// The process is gone, though some of its output may be still to come.
    Stopped {
        by_signal: bool,
    },
    Exited {
        exit: Exit,
        timed_out: bool,
        out_of_memory: Option<Error>,
    },
}

/// What runs a sandbox.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// As in the decision log.
    pub id: String,
    /// Only a detached sandbox has one.
    pub name: Option<String>,
    pub engine: Engine,
    pub jail: Jail,
    /// Why the jail is reduced, if it is.
    pub jail_gap: Option<JailGap>,
    /// What the user should know about the boundary: an emulated guest, a reduced jail.
    pub notices: Vec<String>,
    /// The published ports, with the host's port that was chosen where 0 was asked for.
    pub ports: Vec<PublishedPort>,
    /// Whether it went on from a snapshot's memory, instead of booting.
    pub is_resumed: bool,
}

/// What this host lacks for the full jail.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, schemars::JsonSchema)]
pub struct JailGap {
    pub problem: String,
    pub fix: String,
}

/// What runs the guest.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Engine {
    /// A libkrun microVM, on hardware virtualisation.
    Krun,
    /// The same guest, on QEMU's emulator.
    Qemu,
    /// Namespaces, seccomp and Landlock on the host's own kernel. It is never chosen by default.
    Process,
}

/// How tightly the engine is confined.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Jail {
    /// Namespaces, Landlock and seccomp.
    Full,
    /// This host lacks either namespaces or Landlock.
    Reduced,
}

impl CommandEvent {
    /// If it is a command's last, the status that `cloche run` would exit with.
    pub fn status(&self) -> Option<u8> {
        Some(match self {
            Self::Exited { exit, timed_out, .. } => exit.status(*timed_out),
            Self::Failed(error) => error.status(),
            _ => return None,
        })
    }
}

impl SandboxInfo {
    #[doc(hidden)]
    pub fn new(id: String, engine: Engine, engine_notice: Option<String>, jail_gap: Option<JailGap>) -> Self {
        let jail = if jail_gap.is_some() { Jail::Reduced } else { Jail::Full };
        let reduced =
            jail_gap.as_ref().map(|gap| format!("jail: {jail}, as {}; see `cloche doctor`", gap.problem));
        let notices = engine_notice.into_iter().chain(reduced).collect();
        Self { id, name: None, engine, jail, jail_gap, notices, ports: Vec::new(), is_resumed: false }
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "krun" => Ok(Self::Krun),
            "qemu" => Ok(Self::Qemu),
            "process" => Ok(Self::Process),
            _ => Err(Error::new(
                ErrorCode::InvalidArgument,
                format!("there is no engine `{}`", printable(name.as_bytes(), 40)),
                "the engines are `krun`, `qemu` and `process`",
            )),
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Krun => "krun",
            Self::Qemu => "qemu",
            Self::Process => "process",
        })
    }
}

impl fmt::Display for Jail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Full => "full",
            Self::Reduced => "reduced",
        })
    }
}
