//! Limits what an engine can open, whatever it can see.

use std::fs::File;

use cloche_protocol::agent::FOLDERS_PATH;
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, Scope,
};

use super::{Inmate, Plan, Step};
use crate::Unavailable;
use crate::hypervisor::DEVICE;
use crate::machine::SYSTEM_FOLDER;

/// Rights that an older kernel does not know are covered by seccomp and the mounts.
const VERSION: ABI = ABI::V9;

type Grant = (&'static str, BitFlags<AccessFs>);

pub fn check() -> Result<(), Unavailable> {
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    required.handle_access(AccessFs::ReadFile).map(drop).map_err(|_| {
        Unavailable::new(
            "this kernel has no Landlock",
            "use Linux 5.13 or later, with `landlock` in the `lsm=` boot parameter",
        )
    })
}

pub fn restrict_engine(plan: &Plan<'_>) -> Result<(), Unavailable> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let mut grants = match plan.inmate {
        Inmate::Hypervisor => {
            let system = plan.image.is_none().then_some((SYSTEM_FOLDER, read));
            system
                .into_iter()
                .chain([(DEVICE, AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev)])
                .collect()
        }
        _ => vec![(SYSTEM_FOLDER, read | AccessFs::Execute)],
    };
    if !plan.folders.is_empty() {
        grants.push((FOLDERS_PATH, if plan.writes() { ordinary() & !AccessFs::Execute } else { read }));
    }
    let ruleset =
        Ruleset::default().handle_access(AccessNet::from_all(VERSION)).step("restrict the network")?;
    let disks = plan.disks.iter().map(|disk| (&disk.file, disk.is_writable));
    restrict(ruleset, grants, plan.kernel.map(|kernel| (kernel, false)).into_iter().chain(disks).collect())
}

/// Commands may use all of their own root. This stops what leads out of it: a descriptor's link in
/// /proc, a signal, an abstract socket, a new mount.
pub fn restrict_commands() -> Result<(), Unavailable> {
    restrict(Ruleset::default(), vec![("/", ordinary())], Vec::new())
}

/// Without `ResolveUnix`, only sockets that the sandbox made itself can be connected to.
fn ordinary() -> BitFlags<AccessFs> {
    AccessFs::from_all(VERSION) & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix)
}

/// Each of `files` can be opened again, and written if it says so.
fn restrict(ruleset: Ruleset, grants: Vec<Grant>, files: Vec<(&File, bool)>) -> Result<(), Unavailable> {
    let mut ruleset = ruleset
        .handle_access(AccessFs::from_all(VERSION))
        .and_then(|ruleset| ruleset.scope(Scope::from_all(VERSION)))
        .and_then(Ruleset::create)
        .step("create a Landlock rule set")?;
    for (file, is_writable) in files {
        let rights =
            if is_writable { AccessFs::ReadFile | AccessFs::WriteFile } else { AccessFs::ReadFile.into() };
        ruleset = ruleset.add_rule(PathBeneath::new(file, rights)).step("grant the kernel or a disk")?;
    }
    for (path, rights) in grants {
        let rule = PathBeneath::new(PathFd::new(path).step(format_args!("find {path}"))?, rights);
        ruleset = ruleset.add_rule(rule).step(format_args!("grant {path}"))?;
    }
    ruleset.restrict_self().map(drop).step("apply Landlock")
}
