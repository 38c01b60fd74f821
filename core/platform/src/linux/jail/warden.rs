//! The process that waits outside the jail.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

pub enum Side {
    Warden(Child),
    Inmate,
}

pub struct Child {
    pub pid: Pid,
    exit: OwnedFd,
}

/// Forks, with the child in the given new namespaces.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn fork(namespaces: libc::c_int) -> io::Result<Side> {
    let mut exit: libc::c_int = -1;
    let flags = libc::c_long::from(namespaces | libc::CLONE_PIDFD | libc::SIGCHLD);
    // SAFETY: with no new stack and no shared memory this is `fork`, and with one thread no lock is
    // held across it. The kernel writes only `exit`.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, &raw mut exit, 0usize, 0usize) };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(match Pid::from_raw(pid as i32) {
        // SAFETY: the kernel has just made this descriptor for the parent.
        Some(pid) => Side::Warden(Child { pid, exit: unsafe { OwnedFd::from_raw_fd(exit) } }),
        None => Side::Inmate,
    })
}

impl Child {
    /// Waits for the child or the lifeline to end, then exits as the child did.
    pub fn guard(self, lifeline: BorrowedFd<'_>) -> ! {
        let mut events = [PollFd::new(&self.exit, PollFlags::IN), PollFd::new(&lifeline, PollFlags::RDHUP)];
        let _ = rustix::io::retry_on_intr(|| poll(&mut events, None));
        std::process::exit(self.end())
    }

    /// Kills the child if it still runs, and gives its status as a shell would.
    pub fn end(self) -> i32 {
        let _ = kill_process(self.pid, Signal::KILL);
        let status =
            rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty())).ok().flatten();
        status
            .and_then(|(_, status)| status.exit_status().or(Some(128 + status.terminating_signal()?)))
            .unwrap_or(1)
    }
}
