//! The engine's jail.
//!
//! The process that calls [`enter`] stays outside as the warden: it keeps protected paths read-only,
//! and kills its child when the supervisor's lifeline closes. The child confines itself and goes on
//! to be the engine.

mod cell;
mod cgroups;
mod folders;
mod identity;
mod keeper;
mod landlock;
mod namespaces;
mod root;
mod seccomp;
mod warden;

use std::fmt::Display;

pub use cell::Cell;
use cloche_protocol::folder::Folder;
use rustix::process::{Resource, Rlimit, Signal};

use self::cgroups::Cgroups;
use self::identity::Identity;
use self::warden::Side;
use crate::Unavailable;
use crate::jail::{Confinement, Inmate, Plan};

/// Returns in a confined child process; the caller's own process exits when that child does. An
/// error may be returned in either.
///
/// For [`Inmate::Commands`] the child is in its namespaces, and has a [`Cell`] to lock once it has
/// furnished its root.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn enter(plan: &Plan<'_>) -> Result<(Confinement, Option<Cell>), Unavailable> {
    let no_core = Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(Resource::Core, no_core).step("turn off core dumps")?;
    let (cgroups, memory_events) = Cgroups::create(plan.limits)?;
    let identity = Identity::choose(plan)?;

    // SAFETY: there is one thread, by this function's contract.
    let (side, no_namespaces) = match unsafe { namespaces::fork_into(plan, &identity, &cgroups) }? {
        Ok(side) => (side, None),
        Err(why) if plan.inmate == Inmate::Commands => {
            return Err(why.within("the process engine needs namespaces"));
        }
        Err(why) if !plan.folders.is_empty() => return Err(why.within("live folders need namespaces")),
        // SAFETY: as above.
        Err(why) => (unsafe { warden::fork(0) }.step("start the engine")?, Some(why)),
    };
    if let Side::Warden(child) = side {
        let status = child.guard(plan.lifeline);
        drop(cgroups);
        std::process::exit(status);
    }
    drop(cgroups);

    if no_namespaces.is_some() {
        identity.assume_outside()?;
    }
    // After the change of user, which would clear it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("follow the warden")?;
    if plan.inmate == Inmate::Commands {
        landlock::check().map_err(|why| why.within("the process engine needs Landlock"))?;
        return Ok((Confinement { missing: None }, Some(Cell::new(memory_events)?)));
    }
    identity::drop_privileges().step("drop privileges")?;
    if plan.inmate == Inmate::Hypervisor {
        super::holes::open_layout();
    }
    let no_landlock = landlock::check().err();
    // It could make the image's file writable, and open that again by its descriptor.
    if let Some(why) = no_landlock.clone().filter(|_| plan.writes()) {
        return Err(why.within("writable folders and volumes need Landlock"));
    }
    landlock::restrict_engine(plan)?;
    seccomp::restrict_engine(plan)?;

    match (no_namespaces, no_landlock) {
        (Some(first), Some(second)) => Err(Unavailable::new(
            format!("nothing would hide the host's files from the engine: {first}, and {second}"),
            format!("{}; or {}", first.fix, second.fix),
        )),
        (first, second) => Ok((Confinement { missing: first.or(second) }, None)),
    }
}

pub fn has_landlock() -> bool {
    landlock::check().is_ok()
}

impl Plan<'_> {
    /// The folders, then any that is kept, any of a snapshot's, and last any unpacked image.
    fn trees(&self) -> Vec<Folder> {
        let layers = self.earlier.into_iter().chain(self.image.filter(|_| self.inmate == Inmate::Commands));
        let layers = layers.map(|path| Folder { host: path.to_string_lossy().into(), ..Folder::default() });
        let kept = self.kept.map(|path| Folder {
            host: path.to_string_lossy().into(),
            writable: vec!["".into()],
            ..Folder::default()
        });
        self.folders.iter().cloned().chain(kept).chain(layers).collect()
    }

    fn writes(&self) -> bool {
        self.folders.iter().any(|folder| !folder.writable.is_empty())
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
