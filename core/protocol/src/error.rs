use cloche_policy::RuleError;
use serde::{Deserialize, Serialize};

/// A failure: a stable code, what went wrong, and what to do about it. All its text is safe to print.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: ErrorCode,
    message: String,
    hint: String,
    console: Option<String>,
}

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// A setting or an argument is not valid.
    InvalidArgument,
    /// A rule, or a secret's host, is not valid.
    InvalidRule,
    /// A setting or a change grants more than the machine-wide policy's ceiling.
    BeyondCeiling,
    /// A secret has no value.
    SecretMissing,
    /// A secret's value was about to be handed to the guest.
    SecretExposed,
    /// The executable, the agent or the kernel was not found, or is of another version.
    RuntimeMissing,
    /// The image cannot be used.
    ImageUnavailable,
    /// A setup step did not succeed.
    SetupFailed,
    /// This machine cannot run the engine.
    EngineUnavailable,
    /// The engine could not be confined, so it was not started.
    JailFailed,
    /// The guest or its engine stopped: a panic, a reboot, a crash.
    GuestCrashed,
    /// The guest did not answer in time.
    GuestUnresponsive,
    /// The guest broke the protocol.
    GuestMisbehaved,
    /// The guest ran out of memory.
    OutOfMemory,
    /// The program is not in the guest.
    CommandNotFound,
    /// The program is in the guest, but cannot be run.
    CommandNotExecutable,
    /// The command could not start for another reason, such as its user or directory.
    CommandFailed,
    /// The guest has no such file or folder.
    FileNotFound,
    /// Work on the guest's files failed for another reason.
    FileFailed,
    /// A stated limit was reached.
    LimitReached,
    /// The sandbox or the command has already ended.
    Closed,
    /// There is no detached sandbox of that name.
    SandboxNotFound,
    /// There is already a detached sandbox of that name.
    SandboxExists,
    /// The sandbox is stopped or paused.
    SandboxStopped,
    /// No request waits under that id.
    ApprovalNotFound,
    /// There is no snapshot of that name.
    SnapshotNotFound,
    /// The sandbox's memory cannot be saved, though its disk can.
    MemoryNotSaved,
    /// The host refused something: a file, a process, a descriptor.
    Io,
    /// A call was cancelled.
    Cancelled,
    /// A fault in cloche itself.
    Internal,
}

impl Error {
    #[doc(hidden)]
    pub fn new(code: ErrorCode, message: impl Into<String>, hint: impl Into<String>) -> Self {
        let message = message.into();
        // Any step on the host can run out of descriptors, and its own hint would then mislead.
        let is_the_guests = matches!(code, ErrorCode::CommandFailed | ErrorCode::FileFailed);
        let hint = match message.contains("Too many open files") && !is_the_guests {
            true => "raise the limit on open files (`ulimit -n`), or run fewer sandboxes at once".into(),
            false => hint.into(),
        };
        Self { code, message, hint, console: None }
    }

    /// What the command line exits with.
    #[doc(hidden)]
    pub fn status(&self) -> u8 {
        match self.code {
            ErrorCode::CommandNotExecutable => 126,
            ErrorCode::CommandNotFound => 127,
            _ => 125,
        }
    }

    /// A failure of the host while doing `what`.
    #[doc(hidden)]
    pub fn io(what: &str, error: impl std::fmt::Display) -> Self {
        Self::new(ErrorCode::Io, format!("cannot {what}: {error}"), "`cloche doctor` checks this machine")
    }

    #[doc(hidden)]
    pub fn beyond_ceiling(what: impl std::fmt::Display) -> Self {
        Self::new(
            ErrorCode::BeyondCeiling,
            format!("beyond the machine-wide ceiling: {what}"),
            "ask for less, or raise the `ceiling` in ~/.config/cloche/policy.yaml",
        )
    }

    #[doc(hidden)]
    pub fn secret_exposed(place: &str, secret: &str) -> Self {
        Self::new(
            ErrorCode::SecretExposed,
            format!("{place} holds the value of the secret `{secret}`, which the guest must not see"),
            format!("let the guest expand its own `${secret}`: put the script in single quotes"),
        )
    }

    /// The runtime's `part` said hello in another version of the protocol.
    #[doc(hidden)]
    pub fn version_mismatch(part: &str, theirs: u32) -> Self {
        Self::new(
            ErrorCode::RuntimeMissing,
            format!("the {part} speaks version {theirs} of the protocol, not {}", crate::VERSION),
            "use the runtime of this release: run `make install` again, or set CLOCHE_RUNTIME",
        )
    }

    #[doc(hidden)]
    pub fn with_console(self, console: String) -> Self {
        Self { console: Some(console).filter(|text| !text.is_empty()), ..self }
    }

    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// What to do about it.
    pub fn hint(&self) -> &str {
        &self.hint
    }

    /// The last lines of the guest's console, where they may explain the failure.
    pub fn console(&self) -> Option<&str> {
        self.console.as_deref()
    }
}

impl From<RuleError> for Error {
    fn from(error: RuleError) -> Self {
        Self::new(ErrorCode::InvalidRule, error.to_string(), error.hint)
    }
}
