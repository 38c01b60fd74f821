//! The guest agent. It is PID 1: it builds the guest's root, then runs commands for the supervisor.
//!
//! It guards nothing. Whatever runs as root in the guest can replace it, so the host checks all
//! that it says.

mod boot;
mod cgroup;
mod command;
mod link;
mod network;
mod server;
mod spawn;
mod user;

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("cloche-agent runs only as PID 1 of a sandbox");
        return ExitCode::FAILURE;
    }
    if let Err(error) = boot::boot().and_then(server::serve) {
        eprintln!("cloche-agent: {error}");
    }
    // A reboot ends the engine, without the stack trace that a dying PID 1 would print.
    let _ = rustix::termios::tcdrain(io::stderr());
    let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    ExitCode::FAILURE
}

/// Names the step that failed.
trait Step<T> {
    fn step(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Display> Step<T> for Result<T, E> {
    fn step(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("cannot {what}: {error}")))
    }
}
