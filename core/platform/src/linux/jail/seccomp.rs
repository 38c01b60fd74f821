//! The system calls that an engine may make. All others fail with `ENOSYS`, on which libraries fall
//! back, and which a file server passes to its guest.
//!
//! None here opens a socket, starts a process, or changes a file's name, mode or owner: without
//! namespaces, that is what keeps the engine off the network and away from other processes.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use super::{Inmate, Step};
use crate::Unavailable;

#[rustfmt::skip]
const ANY_ENGINE: &[c_long] = &[
    // The links, the console, and the share's files.
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2, SYS_write, SYS_writev, SYS_lseek,
    SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_getsockopt, SYS_close, SYS_dup, SYS_dup2, SYS_dup3,
    // The file server's look-ups.
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_statfs, SYS_getdents64, SYS_readlink, SYS_readlinkat,
    SYS_fgetxattr, SYS_flistxattr, SYS_getxattr, SYS_listxattr, SYS_lgetxattr, SYS_llistxattr, SYS_umask,
    // Event loops.
    SYS_poll, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_eventfd2,
    SYS_pipe2, SYS_timerfd_create, SYS_timerfd_settime,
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

#[rustfmt::skip]
const EMULATOR: &[c_long] = &[
    // Starting the program, and its dynamic loader.
    SYS_execve, SYS_arch_prctl, SYS_set_tid_address, SYS_access, SYS_faccessat, SYS_faccessat2, SYS_stat, SYS_lstat,
    // QEMU inspects the sockets that it is given, and reads its signals from a descriptor.
    SYS_getsockname, SYS_getpeername, SYS_setsockopt, SYS_shutdown, SYS_signalfd4, SYS_sysinfo, SYS_uname,
];

const KVM_IOCTLS: u64 = 0xae00;

pub fn restrict(inmate: Inmate) -> Result<(), Unavailable> {
    seccompiler::apply_filter(&compile(inmate).step("compile the seccomp filter")?).step("apply seccomp")
}

fn compile(inmate: Inmate) -> Result<BpfProgram, BackendError> {
    let when = |argument: u8, test: SeccompCmpOp, value: c_int| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u64)?])
    };
    let one_of = |argument, values: &[c_int]| -> Result<Vec<_>, _> {
        values.iter().map(|value| when(argument, Eq, *value)).collect()
    };

    let mut ioctls: Vec<_> = one_of(1, &[FIONBIO as c_int, FIONREAD as c_int, TCGETS as c_int])?;
    let mut free = ANY_ENGINE.to_vec();
    match inmate {
        Inmate::Hypervisor => ioctls.push(when(1, MaskedEq(0xff00), KVM_IOCTLS as c_int)?),
        Inmate::Emulator => free.extend(EMULATOR),
    }
    let mut calls: BTreeMap<_, _> = free.into_iter().map(|call| (call, Vec::new())).collect();
    calls.extend([
        (SYS_ioctl, ioctls),
        // Before Linux 6.2, Landlock lets a read-only open truncate.
        (
            SYS_openat,
            vec![when(2, MaskedEq(O_TRUNC as u64), 0)?, when(2, MaskedEq(O_ACCMODE as u64), O_WRONLY)?],
        ),
        // Threads only. `clone3` hides its flags from a filter, and libc falls back to this.
        (SYS_clone, vec![when(0, MaskedEq(CLONE_THREAD as u64), CLONE_THREAD)?]),
        (SYS_tgkill, one_of(0, &[std::process::id() as c_int])?),
        (SYS_prlimit64, one_of(0, &[0])?),
        // Not `F_SETOWN`, which sends signals.
        (SYS_fcntl, one_of(1, &[F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD, F_DUPFD_CLOEXEC])?),
        // Not `PR_SET_PDEATHSIG`, by which it could outlive its warden.
        (SYS_prctl, one_of(0, &[PR_SET_NAME, PR_GET_NAME, PR_SET_TIMERSLACK])?),
    ]);
    SeccompFilter::new(calls, SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow, TargetArch::x86_64)?
        .try_into()
}
