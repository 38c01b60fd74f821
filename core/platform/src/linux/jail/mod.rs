//! The engine's jail.
//!
//! The process that calls [`enter`] stays outside as the warden: it only waits, and kills its child
//! when the supervisor's lifeline closes. The child confines itself and goes on to be the engine.

mod identity;
mod landlock;
mod namespaces;
mod seccomp;
mod warden;

use std::fmt::Display;
use std::fs::File;
use std::os::fd::BorrowedFd;

use rustix::process::{Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};

use self::identity::Identity;
use self::warden::Side;
use crate::Unavailable;

/// What kind of engine is to be confined.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Inmate {
    /// Runs in this process, on the host's hypervisor.
    Hypervisor,
    /// A program of the system, executed inside the jail.
    Emulator,
}

/// The layer that this host could not provide, if any. Seccomp is always there.
#[derive(Debug, Deserialize, Serialize)]
pub struct Confinement {
    pub missing: Option<Unavailable>,
}

/// Returns in a confined child process; the caller's own process exits when that child does. An
/// error may be returned in either. The child may open `kernel` again, to read it.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn enter(
    inmate: Inmate,
    lifeline: BorrowedFd<'_>,
    kernel: &File,
) -> Result<Confinement, Unavailable> {
    let no_core = Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(Resource::Core, no_core).step("turn off core dumps")?;
    let identity = Identity::choose(inmate)?;

    // SAFETY: there is one thread, by this function's contract, here and below.
    let (side, no_namespaces) = match unsafe { namespaces::fork_into(&identity, inmate) }? {
        Ok(side) => (side, None),
        // SAFETY: as above.
        Err(restriction) => (unsafe { warden::fork(0) }.step("start the engine")?, Some(restriction)),
    };
    if let Side::Warden(child) = side {
        child.guard(lifeline);
    }

    if no_namespaces.is_some() {
        identity.assume_outside()?;
    }
    identity::drop_capabilities()?;
    // After the change of user, which would clear it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("follow the warden")?;
    rustix::thread::set_no_new_privs(true).step("give up new privileges")?;
    let no_landlock = landlock::restrict(inmate, kernel)?.err();
    seccomp::restrict(inmate)?;

    match (no_namespaces, no_landlock) {
        (Some(first), Some(second)) => Err(Unavailable::new(
            format!("nothing would hide the host's files from the engine: {first}, and {second}"),
            format!("{}; or {}", first.fix, second.fix),
        )),
        (first, second) => Ok(Confinement { missing: first.or(second) }),
    }
}

/// Names the step that failed.
trait Step<T> {
    fn step(self, what: impl Display) -> Result<T, Unavailable>;
}

impl<T, E: Display> Step<T> for Result<T, E> {
    fn step(self, what: impl Display) -> Result<T, Unavailable> {
        self.map_err(|error| {
            Unavailable::new(
                format!("the jail cannot {what}: {error}"),
                "cloche needs Linux 5.13 or later; a container or security module may forbid this step",
            )
        })
    }
}
