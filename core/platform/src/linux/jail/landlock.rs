//! Limits the engine to reading the system's folder, whatever it can see.

use std::fs::File;

use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope,
};

use super::{Inmate, Step};
use crate::Unavailable;
use crate::hypervisor::DEVICE;
use crate::machine::SYSTEM_FOLDER;

/// Rights that an older kernel does not know are covered by seccomp.
const VERSION: ABI = ABI::V6;

/// The inner error says that this kernel has no Landlock.
pub fn restrict(inmate: Inmate, kernel: &File) -> Result<Result<(), Unavailable>, Unavailable> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let grants = match inmate {
        Inmate::Emulator => vec![(SYSTEM_FOLDER, read | AccessFs::Execute)],
        Inmate::Hypervisor => {
            vec![
                (SYSTEM_FOLDER, read),
                (DEVICE, AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev),
            ]
        }
    };
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(VERSION))
        .and_then(|ruleset| ruleset.handle_access(AccessNet::from_all(VERSION)))
        .and_then(|ruleset| ruleset.scope(Scope::from_all(VERSION)))
        .and_then(Ruleset::create)
        .and_then(|ruleset| ruleset.add_rule(PathBeneath::new(kernel, AccessFs::ReadFile)))
        .step("create a Landlock rule set")?;
    for (path, rights) in grants {
        let rule = PathBeneath::new(PathFd::new(path).step(format_args!("find {path}"))?, rights);
        ruleset = ruleset.add_rule(rule).step(format_args!("grant {path}"))?;
    }
    Ok(match ruleset.restrict_self().step("apply Landlock")?.ruleset {
        RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced => Ok(()),
        RulesetStatus::NotEnforced => Err(Unavailable::new(
            "this kernel has no Landlock",
            "use Linux 5.13 or later, with `landlock` in the `lsm=` boot parameter",
        )),
    })
}
