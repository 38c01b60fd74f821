//! The system calls that the jail lets through. All others fail with `ENOSYS`, on which libraries
//! fall back, and which a file server passes to its guest.

mod commands;
mod engine;

use std::collections::BTreeMap;

pub use commands::{for_each_command, restrict_commands};
pub use engine::restrict_engine;
use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use super::Step;
use crate::Unavailable;

/// One argument's index, and the test that it must pass.
type Test = (u8, SeccompCmpOp, c_int);
/// A call passes if all the tests of any one of its lists do, or if it has no list.
type Calls = BTreeMap<c_long, Vec<Vec<Test>>>;

fn freely(calls: &[c_long]) -> impl Iterator<Item = (c_long, Vec<Vec<Test>>)> {
    calls.iter().map(|call| (*call, Vec::new()))
}

fn one_of(argument: u8, values: &[c_int]) -> Vec<Vec<Test>> {
    values.iter().map(|value| vec![(argument, Eq, *value)]).collect()
}

fn without(argument: u8, bits: c_int) -> Test {
    (argument, MaskedEq(bits as u64), 0)
}

/// Each call that sets a mode, with no set-id bit: on the host, such a file would run as its owner.
fn without_set_id() -> impl Iterator<Item = (c_long, Vec<Vec<Test>>)> {
    const FCHMODAT2: c_long = 452;
    let plain = |mode| vec![without(mode, (libc::S_ISUID | libc::S_ISGID) as c_int)];
    let creates = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
    let modes = [
        (libc::SYS_chmod, 1),
        (libc::SYS_fchmod, 1),
        (libc::SYS_creat, 1),
        (libc::SYS_mknod, 1),
        (libc::SYS_fchmodat, 2),
        (FCHMODAT2, 2),
        (libc::SYS_mknodat, 2),
    ];
    let opens = [(libc::SYS_open, 1), (libc::SYS_openat, 2)];
    let opens = opens.map(|(call, flags)| (call, vec![vec![without(flags, creates)], plain(flags + 1)]));
    modes.map(|(call, mode)| (call, vec![plain(mode)])).into_iter().chain(opens)
}

fn allow_only(calls: Calls) -> Result<(), Unavailable> {
    let filter = compile(calls, SeccompAction::Allow, SeccompAction::Errno(libc::ENOSYS as u32));
    seccompiler::apply_filter(&filter.step("compile the seccomp filter")?).step("apply seccomp")
}

fn compile(calls: Calls, listed: SeccompAction, others: SeccompAction) -> Result<BpfProgram, BackendError> {
    let condition = |(argument, test, value): Test| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value as u32 as u64)
    };
    let rule =
        |tests: Vec<Test>| SeccompRule::new(tests.into_iter().map(condition).collect::<Result<_, _>>()?);
    let rules = calls
        .into_iter()
        .map(|(call, lists)| Ok((call, lists.into_iter().map(rule).collect::<Result<_, _>>()?)));
    SeccompFilter::new(rules.collect::<Result<_, BackendError>>()?, others, listed, TargetArch::x86_64)?
        .try_into()
}
