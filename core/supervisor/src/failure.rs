//! What can go wrong with a guest or a command, in words for its owner.

use std::io;
use std::time::Duration;

use cloche_gateway::Gateway;
use cloche_policy::printable;
use cloche_protocol::command::{CommandSpec, StartFailure};
use cloche_protocol::window::Overrun;
use cloche_protocol::{ByteBuf, Error, ErrorCode};
use humantime::format_duration;

/// Why a sandbox must end.
#[derive(Debug, PartialEq)]
pub enum Failure {
    Stopped,
    NoBoot(Duration),
    Silent(Duration),
    IgnoredKill(Duration),
    Violation(String),
    Other(Error),
}

impl Failure {
    /// `status` is the engine's, as a shell would give it. The console is the guest's own account,
    /// so it chooses words and nothing more.
    pub fn explain(self, console: String, status: Option<i32>, memory_mib: Option<u32>) -> Error {
        let unresponsive = |what: &str, time| {
            let message =
                format!("the guest did not {what} within {}, so it was ended", format_duration(time));
            let hint =
                "on a busy machine, raise `--guest-timeout`; a guest short of memory needs more `--memory`";
            Error::new(ErrorCode::GuestUnresponsive, message, hint)
        };
        let crashed = |message: &str, hint| Error::new(ErrorCode::GuestCrashed, message, hint);
        let error = match self {
            Self::Stopped
                if console.contains("deadlocked on memory")
                    || console.contains("not syncing: Out of memory") =>
            {
                out_of_memory(memory_mib)
            }
            Self::Stopped if console.contains("Kernel panic") => crashed(
                "the guest's kernel panicked",
                "the console says why; `cloche doctor` checks this machine",
            ),
            Self::Stopped => match status {
                Some(0) | None => crashed("the guest stopped", "a reboot inside a sandbox ends it"),
                Some(137) => crashed(
                    "the engine was killed",
                    "the host or the sandbox may have run out of memory; see `dmesg`",
                ),
                // `Error::new` has the hint for these words.
                Some(_) if console.contains("Too many open files") => {
                    crashed("the engine failed: Too many open files", "")
                }
                Some(status) => crashed(
                    &format!("the engine failed with status {status}"),
                    "`cloche doctor` checks this machine",
                ),
            },
            Self::NoBoot(time) => unresponsive("start", time),
            Self::Silent(time) => unresponsive("answer", time),
            Self::IgnoredKill(time) => unresponsive("end a killed command", time),
            Self::Violation(how) => Error::new(
                ErrorCode::GuestMisbehaved,
                format!("the guest broke the protocol, so it was ended: {how}"),
                "code that runs as root can replace the agent; trust nothing that this sandbox produced",
            ),
            Self::Other(error) => error,
        };
        error.with_console(console)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Overrun> for Failure {
    fn from(overrun: Overrun) -> Self {
        Self::Violation(overrun.to_string())
    }
}

pub fn out_of_memory(memory_mib: Option<u32>) -> Error {
    let memory_mib = memory_mib.unwrap_or_default();
    Error::new(
        ErrorCode::OutOfMemory,
        format!("the guest ran out of its {memory_mib} MiB of memory"),
        format!(
            "give it more, such as `--memory {}M`; the files that it writes count too",
            u64::from(memory_mib) * 2
        ),
    )
}

pub fn write_lost() -> Error {
    Error::new(
        ErrorCode::GuestCrashed,
        "the guest's disk lost a write, so the guest was ended: this machine's disk is probably full",
        "make room under CLOCHE_HOME; a detached sandbox then starts with all that its finished commands wrote",
    )
}

pub fn no_place(path: &str, cause: &str, has_image: bool) -> Error {
    let [path, cause] = [path, cause].map(|text| printable(text.as_bytes(), 200));
    if has_image {
        let hint = "see what the image has at that path and above it; mend the image or its WORKDIR, or give a mount another place";
        Error::new(ErrorCode::ImageUnavailable, format!("the image has no place for `{path}`: {cause}"), hint)
    } else {
        let message = format!("the guest has no place for `{path}`: {cause}");
        Error::new(ErrorCode::InvalidArgument, message, "give the mount another place: `-v HOST:/mnt/NAME`")
    }
}

/// What an error about a command's start needs to name.
pub struct Launch {
    program: String,
    user: String,
    directory: String,
}

impl Launch {
    pub fn of(spec: &CommandSpec) -> Self {
        let shown = |bytes: Option<&ByteBuf>| printable(bytes.map_or(&[], |bytes| bytes), 200);
        let user = printable(spec.user.as_deref().unwrap_or_default().as_bytes(), 200);
        Self { program: shown(spec.arguments.first()), user, directory: shown(spec.directory.as_ref()) }
    }

    pub fn explain(&self, failure: StartFailure) -> Error {
        let Self { program, user, directory } = self;
        let cause = io::Error::from_raw_os_error;
        let (code, message, hint) = match failure {
            StartFailure::NotFound if program.contains(' ') => (
                ErrorCode::CommandNotFound,
                format!("`{program}` was not found in the guest"),
                "a command line needs a shell: `sh -c '...'`",
            ),
            StartFailure::NotFound if program.starts_with("./") => (
                ErrorCode::CommandNotFound,
                format!("`{program}` was not found in the guest"),
                "the guest has this folder only with `-w .`; a script also needs its interpreter in the image",
            ),
            StartFailure::NotFound if program.contains(':') => (
                ErrorCode::CommandNotFound,
                format!("`{program}` was not found in the guest"),
                "an image is named by a flag: `cloche run -i IMAGE -- PROGRAM`",
            ),
            StartFailure::NotFound => (
                ErrorCode::CommandNotFound,
                format!("`{program}` was not found in the guest"),
                "the image needs the program, and any interpreter that it names; `host` has those under this machine's /usr, and `-v` adds a folder",
            ),
            StartFailure::NotExecutable(errno) => (
                ErrorCode::CommandNotExecutable,
                format!("`{program}` cannot be run: {}", cause(errno)),
                "name a program that the command's user may execute",
            ),
            StartFailure::UnknownUser => (
                ErrorCode::CommandFailed,
                format!("the guest has no user or group `{user}`"),
                "give a name from the guest's /etc/passwd, or numbers such as `1000:1000`",
            ),
            StartFailure::BadDirectory(errno) => (
                ErrorCode::CommandFailed,
                format!("cannot enter `{directory}` in the guest: {}", cause(errno)),
                "name a folder of the guest that the command's user may enter",
            ),
            StartFailure::Other(errno) => (
                ErrorCode::CommandFailed,
                format!("the guest cannot start `{program}`: {}", cause(errno)),
                "it may be short of memory or processes; raise `--memory` or `--pids`",
            ),
        };
        Error::new(code, message, hint)
    }
}

/// A shell that expands `$TOKEN` on the host would hand the guest what the placeholder is for.
pub fn refuse_exposure(
    gateway: &Gateway,
    env: &[(String, ByteBuf)],
    arguments: &[ByteBuf],
) -> Result<(), Error> {
    let in_env = env
        .iter()
        .find_map(|(name, value)| Some((gateway.secret_in(value)?, format!("the variable `{name}`"))));
    let in_arguments =
        || arguments.iter().find_map(|value| Some((gateway.secret_in(value)?, "the command".to_owned())));
    match in_env.or_else(in_arguments) {
        None => Ok(()),
        Some((secret, place)) => Err(Error::secret_exposed(&place, &secret)),
    }
}
