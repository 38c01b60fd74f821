//! What a VM's engine may call.
//!
//! None here opens a socket or starts a process, and only an engine with a writable folder can
//! change a file. Without namespaces, that keeps it off the network and away from other processes.

use libc::*;
use seccompiler::SeccompCmpOp::MaskedEq;

#[cfg(target_arch = "aarch64")]
use super::arm64::SYS_renameat;
use super::{Calls, OPENS, allow_only, freely, one_of, without, without_set_id};
use crate::Unavailable;
use crate::jail::{Inmate, Plan};

#[rustfmt::skip]
const ANY_ENGINE: &[c_long] = &[
    // The links, the console, and the share's files.
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2, SYS_write, SYS_writev, SYS_lseek, SYS_recvfrom,
    SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_getsockopt, SYS_close, SYS_dup, SYS_dup3,
    // The file server's look-ups.
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_statfs, SYS_getdents64, SYS_readlinkat, SYS_fgetxattr,
    SYS_flistxattr, SYS_getxattr, SYS_listxattr, SYS_lgetxattr, SYS_llistxattr, SYS_umask,
    // Event loops.
    SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_pipe2, SYS_timerfd_create,
    SYS_timerfd_settime,
    // The guest's memory, and the allocator.
    SYS_brk, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap, SYS_madvise,
    // Threads, and the signals that interrupt a virtual CPU.
    SYS_futex, SYS_rseq, SYS_set_robust_list, SYS_sched_yield, SYS_sched_getaffinity, SYS_membarrier,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait, SYS_sigaltstack,
    SYS_restart_syscall, SYS_exit, SYS_exit_group,
    // Time, randomness and who it is.
    SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_clock_nanosleep, SYS_nanosleep, SYS_getrandom,
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_capget,
];

/// arm64 does the same with other calls.
#[rustfmt::skip]
#[cfg(target_arch = "x86_64")]
const ANY_ENGINE_ON_X86: &[c_long] = &[
    SYS_dup2, SYS_readlink, SYS_poll, SYS_epoll_wait,
];

#[rustfmt::skip]
const EMULATOR: &[c_long] = &[
    // Starting the program, and its dynamic loader.
    SYS_execve, SYS_set_tid_address, SYS_faccessat, SYS_faccessat2,
    // QEMU inspects the sockets that it is given, and reads its signals from a descriptor.
    SYS_getsockname, SYS_getpeername, SYS_setsockopt, SYS_shutdown, SYS_signalfd4, SYS_sysinfo, SYS_uname,
];

/// arm64 does the same with other calls.
#[rustfmt::skip]
#[cfg(target_arch = "x86_64")]
const EMULATOR_ON_X86: &[c_long] = &[
    SYS_arch_prctl, SYS_access, SYS_stat, SYS_lstat,
];

#[rustfmt::skip]
const FILE_SERVER_THAT_WRITES: &[c_long] = &[
    SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_ftruncate, SYS_fallocate, SYS_fsync, SYS_fdatasync,
    SYS_copy_file_range, SYS_mkdirat, SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_linkat, SYS_symlinkat,
    SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr,
    SYS_lremovexattr, SYS_fremovexattr,
];

const BLOCK_DEVICE: &[c_long] =
    &[SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_fallocate, SYS_fsync, SYS_fdatasync];

const KVM_IOCTLS: c_int = 0xae00;

pub fn restrict_engine(plan: &Plan<'_>) -> Result<(), Unavailable> {
    let mut calls: Calls = freely(ANY_ENGINE).collect();
    #[cfg(target_arch = "x86_64")]
    calls.extend(freely(ANY_ENGINE_ON_X86));
    let mut ioctls = one_of(1, &[FIONBIO as c_int, FIONREAD as c_int, TCGETS as c_int]);
    match plan.inmate {
        Inmate::Hypervisor => ioctls.push(vec![(1, MaskedEq(0xff00), KVM_IOCTLS)]),
        _ => {
            calls.extend(freely(EMULATOR));
            #[cfg(target_arch = "x86_64")]
            calls.extend(freely(EMULATOR_ON_X86));
        }
    }
    calls.extend([
        (SYS_ioctl, ioctls),
        (SYS_openat, Vec::new()),
        // Threads only. `clone3` hides its flags from a filter, and libc falls back to this.
        (SYS_clone, vec![vec![(0, MaskedEq(CLONE_THREAD as u64), CLONE_THREAD)]]),
        (SYS_tgkill, one_of(0, &[std::process::id() as c_int])),
        (SYS_prlimit64, one_of(0, &[0])),
        // Not `F_SETOWN`, which sends signals.
        (SYS_fcntl, one_of(1, &[F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD, F_DUPFD_CLOEXEC])),
        // Not `PR_SET_PDEATHSIG`, by which it could outlive its warden.
        (SYS_prctl, one_of(0, &[PR_SET_NAME, PR_GET_NAME, PR_SET_TIMERSLACK])),
    ]);
    if !plan.disks.is_empty() {
        calls.extend(freely(BLOCK_DEVICE));
    }
    // Writable folders come only with namespaces and Landlock, which keep all else from being written. Neither
    // covers the mode, times and attributes of a file that was open before the jail.
    if plan.writes() {
        calls.extend(freely(FILE_SERVER_THAT_WRITES).chain(without_set_id()));
    }
    truncate_only_to_write(&mut calls);
    allow_only(calls)
}

/// Before Linux 6.2, Landlock lets any other open truncate. That would reach the image and the saved boot, which
/// other sandboxes share, by way of their descriptors.
fn truncate_only_to_write(calls: &mut Calls) {
    for &(call, flags) in OPENS {
        let writes = |mode| (flags, MaskedEq(O_ACCMODE as u64), mode);
        let ways = [without(flags, O_TRUNC), writes(O_WRONLY), writes(O_RDWR)];
        calls.entry(call).and_modify(|lists| {
            let earlier = if lists.is_empty() { vec![Vec::new()] } else { std::mem::take(lists) };
            let with_each = |list: &Vec<_>| ways.clone().map(|way| [list.clone(), vec![way]].concat());
            *lists = earlier.iter().flat_map(with_each).collect();
        });
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn only_an_open_to_write_may_truncate_and_the_other_tests_still_hold() {
        let file = tempfile::tempfile().unwrap();
        let path = std::ffi::CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
        let tries = [
            (O_RDONLY, 0, true),
            (O_WRONLY | O_TRUNC, 0, true),
            (O_RDWR | O_CREAT | O_TRUNC, 0o644, true),
            (O_RDONLY | O_TRUNC, 0, false),
            (O_ACCMODE | O_TRUNC, 0, false),
            (O_RDWR | O_CREAT | O_TRUNC, 0o4755, false),
        ];
        let attempt = move || {
            rustix::thread::set_no_new_privs(true).unwrap();
            let mut calls = freely(ANY_ENGINE).chain(without_set_id()).collect();
            truncate_only_to_write(&mut calls);
            allow_only(calls).unwrap();
            // SAFETY: the path is a C string.
            tries.map(
                |(flags, mode, _)| unsafe { openat(AT_FDCWD, path.as_ptr(), flags, mode as c_uint) } != -1,
            )
        };
        assert_eq!(std::thread::spawn(attempt).join().unwrap(), tries.map(|(.., passes)| passes));
    }
}
