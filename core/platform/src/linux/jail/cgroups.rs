//! Limits for the process engine, through cgroups of either version.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cloche_protocol::control::Limits;
use rustix::fs::{AtFlags, unlinkat};
use rustix::process::Pid;

use crate::Unavailable;

const ROOT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "cloche-";
const PERIOD_MICROSECONDS: u32 = 100_000;

/// Removed when the process that made them drops them.
pub struct Cgroups {
    maker: u32,
    /// Each with its open parent, as the warden loses sight of the host's files.
    made: Vec<(PathBuf, File)>,
}

/// A controller, and the files to write in version 1 and 2. Those after the first are about swap,
/// which not every kernel accounts.
struct Wanted {
    controller: &'static str,
    version_1: Vec<(&'static str, String)>,
    version_2: Vec<(&'static str, String)>,
}

impl Cgroups {
    /// Also gives the file that counts kills for memory.
    pub fn create(limits: Limits) -> Result<(Self, Option<File>), Unavailable> {
        let mut cgroups = Self { maker: std::process::id(), made: Vec::new() };
        let (wanted, mut memory_events) = (wanted(limits), None);
        for one in &wanted {
            let path = cgroups.limit(one, &wanted).map_err(|error| {
                Unavailable::new(
                    format!(
                        "the {} limit cannot be enforced, as no cgroup is delegated: {error}",
                        one.controller
                    ),
                    "run it under `systemd-run --user --scope -p Delegate=yes`, or use a VM engine",
                )
            })?;
            if one.controller == "memory" {
                memory_events = ["memory.events", "memory.oom_control"]
                    .iter()
                    .find_map(|name| File::open(path.join(name)).ok());
            }
        }
        Ok((cgroups, memory_events))
    }

    pub fn admit(&self, pid: Pid) -> io::Result<()> {
        self.made.iter().try_for_each(|(path, _)| fs::write(path.join("cgroup.procs"), pid.to_string()))
    }

    fn limit(&mut self, one: &Wanted, all: &[Wanted]) -> io::Result<PathBuf> {
        let (parent, settings) = match own_cgroup(one.controller) {
            Some(own) => (own, &one.version_1),
            None => (unified_parent(all)?, &one.version_2),
        };
        let path = parent.canonicalize()?.join(format!("{PREFIX}{}", self.maker));
        if !self.made.iter().any(|(made, _)| *made == path) {
            remove_stale(&parent);
            fs::create_dir(&path)?;
            self.made.push((path.clone(), File::open(&parent)?));
        }
        for (index, (name, value)) in settings.iter().enumerate() {
            if index == 0 || path.join(name).exists() {
                fs::write(path.join(name), value)?;
            }
        }
        Ok(path)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for (_, parent) in self.made.iter().filter(|_| std::process::id() == self.maker) {
            let _ = unlinkat(parent, format!("{PREFIX}{}", self.maker), AtFlags::REMOVEDIR);
        }
    }
}

fn wanted(limits: Limits) -> Vec<Wanted> {
    let cpu = limits.cpus.map(|cpus| u32::from(cpus) * PERIOD_MICROSECONDS).map(|quota| Wanted {
        controller: "cpu",
        version_1: vec![("cpu.cfs_quota_us", quota.to_string())],
        version_2: vec![("cpu.max", format!("{quota} {PERIOD_MICROSECONDS}"))],
    });
    let memory = limits.memory_mib.map(|mebibytes| format!("{mebibytes}M")).map(|size| Wanted {
        controller: "memory",
        version_1: vec![
            ("memory.limit_in_bytes", size.clone()),
            ("memory.memsw.limit_in_bytes", size.clone()),
        ],
        version_2: vec![("memory.max", size), ("memory.swap.max", "0".into())],
    });
    // The agent is one.
    let pids = limits.pids.map(|pids| vec![("pids.max", (u64::from(pids) + 1).to_string())]);
    let pids =
        pids.map(|settings| Wanted { controller: "pids", version_1: settings.clone(), version_2: settings });
    [cpu, memory, pids].into_iter().flatten().collect()
}

/// This process's cgroup for a controller of version 1, or for "" in version 2.
fn own_cgroup(controller: &str) -> Option<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    })?;
    // A container may see its own cgroup as the root.
    let root = Path::new(ROOT).join(controller);
    Some(root.join(path.trim_start_matches('/'))).filter(|own| own.exists()).or(Some(root))
}

/// In version 2 a cgroup with processes cannot limit its children, so this is the nearest ancestor
/// that hands out all the controllers and that this user may write to. It never goes past a limit
/// on CPU or memory, which the sandbox would escape.
fn unified_parent(wanted: &[Wanted]) -> io::Result<PathBuf> {
    let own = own_cgroup("").ok_or(io::ErrorKind::NotFound)?;
    // Only the root cgroup takes this while it has processes.
    let enable: Vec<_> = wanted.iter().map(|one| format!("+{}", one.controller)).collect();
    if !own.join("cgroup.type").exists() {
        let _ = File::options()
            .write(true)
            .open(own.join("cgroup.subtree_control"))
            .and_then(|mut file| file.write_all(enable.join(" ").as_bytes()));
    }
    for parent in own.ancestors().take_while(|parent| parent.starts_with(ROOT)) {
        let read = |name| fs::read_to_string(parent.join(name));
        let enabled = read("cgroup.subtree_control").unwrap_or_default();
        if wanted.iter().all(|one| enabled.split_whitespace().any(|name| name == one.controller))
            && File::options().write(true).open(parent.join("cgroup.procs")).is_ok()
        {
            return Ok(parent.into());
        }
        if ["cpu.max", "memory.max", "memory.high"]
            .into_iter()
            .flat_map(read)
            .any(|limit| !limit.starts_with("max"))
        {
            return Err(io::Error::other(format!(
                "it would have to leave {}, which has limits",
                parent.display()
            )));
        }
    }
    Err(io::ErrorKind::PermissionDenied.into())
}

/// A warden that was killed leaves its empty cgroup.
fn remove_stale(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let maker =
            entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        if maker.is_some_and(|maker| {
            maker == std::process::id() || !Path::new(&format!("/proc/{maker}")).exists()
        }) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
