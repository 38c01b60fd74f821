//! The engine as a process: the descriptors that it is started with.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use command_fds::{CommandFdExt, FdMapping};
use tokio::net::unix::pipe;

use super::{Stream, into_async};

const AGENT: RawFd = 3;
const NETWORK: RawFd = 4;
const LIFELINE: RawFd = 5;
const MONITOR: RawFd = 6;

/// The supervisor's ends.
pub struct Spawned {
    pub child: tokio::process::Child,
    pub agent: Stream,
    pub network: Stream,
    /// Carries the jail's report. Closing it ends the engine.
    pub lifeline: Stream,
    /// Carries the orders to save a VM.
    pub monitor: Stream,
    /// The guest's console, and the engine's own complaints.
    pub console: pipe::Receiver,
}

/// The engine's ends.
pub struct Inherited {
    pub agent: OwnedFd,
    pub network: OwnedFd,
    pub lifeline: UnixStream,
    pub monitor: UnixStream,
}

/// Starts `command` with an empty environment and nothing open but its links.
pub fn spawn(mut command: Command) -> io::Result<Spawned> {
    let mut mappings = Vec::new();
    let mut link = |child_fd| {
        let (ours, theirs) = UnixStream::pair()?;
        mappings.push(FdMapping { parent_fd: theirs.into(), child_fd });
        into_async(ours)
    };
    let (agent, network, lifeline, monitor) = (link(AGENT)?, link(NETWORK)?, link(LIFELINE)?, link(MONITOR)?);
    let (console, console_input) = io::pipe()?;
    // libkrun opens its console by path, perhaps as another user.
    rustix::fs::fchmod(&console_input, rustix::fs::Mode::from_raw_mode(0o622))?;
    command.env_clear().stdin(Stdio::null()).stdout(console_input.try_clone()?).stderr(console_input);
    command.fd_mappings(mappings).map_err(io::Error::other)?;
    let child = tokio::process::Command::from(command).spawn()?;
    Ok(Spawned {
        child,
        agent,
        network,
        lifeline,
        monitor,
        console: pipe::Receiver::from_owned_fd(console.into())?,
    })
}

/// Takes the descriptors that [`spawn`] passed, and closes any others.
///
/// # Safety
///
/// It must come first in `main`, so that nothing else owns a descriptor.
pub unsafe fn inherit() -> io::Result<Inherited> {
    let take = |descriptor| {
        // SAFETY: `fcntl` shows that the descriptor is open, and by the contract nothing owns it.
        unsafe {
            match libc::fcntl(descriptor, libc::F_GETFD) {
                -1 => Err(io::Error::other("only a supervisor can start an engine")),
                _ => Ok(OwnedFd::from_raw_fd(descriptor)),
            }
        }
    };
    // SAFETY: by this function's contract.
    unsafe { super::close_from(MONITOR as u32 + 1) }?;
    Ok(Inherited {
        agent: take(AGENT)?,
        network: take(NETWORK)?,
        lifeline: take(LIFELINE)?.into(),
        monitor: take(MONITOR)?.into(),
    })
}

/// The number by which a program that this process executes will know `descriptor`.
pub fn pass_on(descriptor: impl Into<OwnedFd>) -> io::Result<RawFd> {
    let descriptor = descriptor.into();
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::empty())?;
    Ok(std::os::fd::IntoRawFd::into_raw_fd(descriptor))
}

/// A path that opens a descriptor of this process again, even inside the jail.
pub fn path_of(descriptor: RawFd) -> String {
    format!("/proc/self/fd/{descriptor}")
}

/// Replaces this process with `command`. It returns only on failure.
pub fn become_program(mut command: Command) -> io::Error {
    std::os::unix::process::CommandExt::exec(&mut command)
}
