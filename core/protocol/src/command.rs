//! One command's stream. These pass from the library to the agent and back.

use serde::{Deserialize, Serialize};

use crate::ByteBuf;

/// Names a command within a sandbox; never used twice.
pub type CommandId = u64;

/// The most commands that may run at once in a sandbox.
pub const COMMAND_LIMIT: usize = 1024;

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum ToCommand {
    Start(Box<CommandSpec>),
    Stdin(ByteBuf),
    CloseStdin,
    /// Nobody reads this any more: the command gets SIGPIPE on its next write.
    CloseOutput(Channel),
    OutputCredit(usize),
    /// By Linux's number, to the command's process group.
    Signal(i32),
    Resize(TerminalSize),
    /// Ends the command and all that it started.
    Kill,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum FromCommand {
    Started,
    /// The last message of a command that could not start.
    Failed(StartFailure),
    Output(Channel, ByteBuf),
    StdinCredit(usize),
    /// The last message of a command that started.
    Exited(Exit),
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct CommandSpec {
    pub arguments: Vec<ByteBuf>,
    /// With this, no program is run.
    pub task: Option<crate::files::FileTask>,
    /// Later entries replace earlier ones.
    pub env: Vec<(String, ByteBuf)>,
    pub user: Option<String>,
    pub directory: Option<ByteBuf>,
    pub terminal: Option<TerminalSize>,
    /// Without it, and without a terminal, the command reads `/dev/null`.
    pub stdin: bool,
    /// Enforced by the supervisor.
    pub timeout: Option<std::time::Duration>,
}

/// One of a command's outputs.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Channel {
    Stdout,
    Stderr,
}

/// A terminal's size, in characters.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    /// As a shell would give it.
    pub fn status(self, timed_out: bool) -> u8 {
        match self {
            _ if timed_out => 124,
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }
}

/// Why a command did not start. Numbers are Linux's `errno`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum StartFailure {
    NotFound,
    NotExecutable(i32),
    UnknownUser,
    BadDirectory(i32),
    Other(i32),
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self { rows: 24, columns: 80 }
    }
}
