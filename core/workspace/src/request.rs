//! Checks what the user asked to mount.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use cloche_platform::machine::SYSTEM_FOLDER;
use cloche_platform::paths::text_in_guest;
use cloche_protocol::Error;
use cloche_protocol::folder::Folder;

use crate::names::fold;
use crate::{invalid, join, shown};

const KERNEL_FOLDERS: [&str; 4] = ["/dev", "/proc", "/sys", "/run/cloche"];

/// A host folder or file to give the guest.
#[derive(Clone, Debug)]
pub struct Request {
    pub host: PathBuf,
    /// By default, the same path.
    pub guest: Option<String>,
    /// Relative to `host`; `.` is all of it.
    pub writable: Vec<PathBuf>,
}

impl Request {
    /// The folder's place in the guest.
    pub fn place(&self) -> Result<String, Error> {
        self.resolve().map(|folder| folder.guest)
    }

    /// The folder on the host, with no link in its path.
    pub fn real_path(&self) -> Result<PathBuf, Error> {
        self.resolve().map(|folder| folder.host.into())
    }

    pub(crate) fn resolve(&self) -> Result<Folder, Error> {
        let refuse = |why: &str, hint| invalid(format!("cannot mount {}: {why}", shown(&self.host)), hint);
        let real = self
            .host
            .canonicalize()
            .map_err(|error| refuse(&error.to_string(), "name a folder or file that exists"))?;
        let host = real.to_str().ok_or_else(|| refuse("its path is not UTF-8", "rename it"))?;
        let is_kernels =
            |path: &Path| path.parent().is_none() || KERNEL_FOLDERS.iter().any(|own| path.starts_with(own));
        if (is_kernels(&real) && !real.starts_with("/dev/shm")) || !(real.is_dir() || real.is_file()) {
            return Err(refuse(
                "it is the whole machine, or no ordinary folder or file",
                "mount only what the guest needs",
            ));
        }
        let guest: PathBuf =
            Path::new(&text_in_guest(self.guest.as_deref().unwrap_or(host).as_ref())).components().collect();
        if !guest.has_root() || guest.components().any(|part| part == Component::ParentDir) {
            return Err(refuse(
                &format!("{} is not a plain absolute path", shown(&guest)),
                "write `-v HOST:/GUEST`",
            ));
        }
        if (is_kernels(&guest) && !guest.starts_with("/dev/shm"))
            || guest == Path::new("/run")
            || guest == Path::new("/etc")
        {
            return Err(refuse(
                &format!("the guest needs its own {}", shown(&guest)),
                "give it another place: `-v HOST:/mnt/NAME`",
            ));
        }
        let mut writable =
            self.writable.iter().map(|part| writable_part(&real, part)).collect::<Result<Vec<_>, _>>()?;
        writable.sort();
        writable.dedup();
        Ok(Folder { host: host.into(), guest: text_in_guest(&guest), writable, ..Folder::default() })
    }
}

/// The `host` image's `/usr` is read-only, so no place can be made in it.
pub fn check_fits_host_image(folder: &Folder) -> Result<(), Error> {
    let guest = Path::new(&folder.guest);
    if real_path(&guest.components().take(2).collect::<PathBuf>()).starts_with(SYSTEM_FOLDER)
        && !guest.exists()
    {
        let message = format!("cannot mount {}: the image has no {}", shown(&folder.host), shown(guest));
        return Err(invalid(message, "under /usr, mount over a path that exists"));
    }
    Ok(())
}

fn writable_part(root: &Path, part: &Path) -> Result<OsString, Error> {
    if part == Path::new(".") {
        return Ok(OsString::new());
    }
    let refuse = |why: &str, hint| invalid(format!("`write` names {}, {why}", shown(part)), hint);
    let real = root.join(part).canonicalize().map_err(|error| {
        refuse(
            &format!("which cannot be used: {error}"),
            "list paths that exist, with no pattern; cloche creates nothing in your folder",
        )
    })?;
    let inside = real
        .strip_prefix(root)
        .map_err(|_| refuse("which leads out of the folder", "mount it by itself, with `-v`"))?;
    // A guest could have made it, to lift the protection of what it leads to.
    if links_to(&root.join(part)).iter().any(|link| link.starts_with(root)) {
        return Err(refuse("which goes through a link", "check where it leads, and name that path"));
    }
    Ok(inside.into())
}

/// The path with its links resolved, as far as it exists.
pub fn real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolved = |known: &Path| {
        Some(
            known
                .canonicalize()
                .ok()?
                .components()
                .chain(path.strip_prefix(known).ok()?.components())
                .collect(),
        )
    };
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.clone())
}

pub fn check_hides(folder: &Folder, hidden: &[PathBuf]) -> Result<(), Error> {
    match exposed_by(folder.host.as_ref(), hidden) {
        None => Ok(()),
        Some(path) => Err(invalid(
            format!(
                "cannot mount {}: it would expose {}, which is cloche's data or a secret",
                shown(&folder.host),
                shown(path)
            ),
            "mount a smaller folder, or keep CLOCHE_HOME and secrets outside it",
        )),
    }
}

/// The first of `hidden` that this real path holds, or is in.
pub fn exposed_by(given: &Path, hidden: &[PathBuf]) -> Option<PathBuf> {
    // A real path keeps the spelling that it was given, on a file system that takes others too.
    let (given, mut hidden) = (fold(given), hidden.iter().map(|path| real_path(path)));
    hidden.find(|path| fold(path).starts_with(&given) || given.starts_with(fold(path)))
}

/// A folder inside another needs a place that is already there. Gives the host paths that are
/// mounted read-only over themselves: a VM's root could unmount them, so they must be protected.
pub fn check_nesting(sorted: &[Folder]) -> Result<Vec<PathBuf>, Error> {
    let mut read_only = Vec::new();
    for (index, inner) in sorted.iter().enumerate() {
        let around =
            |outer| Some((outer, Path::new(&inner.guest).strip_prefix(&(outer as &Folder).guest).ok()?));
        let Some((outer, within)) = sorted[..index].iter().rev().find_map(around) else { continue };
        if within.as_os_str().is_empty() {
            return Err(invalid(
                format!("two folders are mounted at {}", shown(&inner.guest)),
                "give each its own place",
            ));
        }
        let place = join(outer, within);
        if !place
            .canonicalize()
            .is_ok_and(|real| real == place && real.is_dir() == Path::new(&inner.host).is_dir())
        {
            let message = format!(
                "cannot mount at {}: {} is missing, a link, or of another kind",
                shown(&inner.guest),
                shown(place)
            );
            return Err(invalid(message, "make it first; cloche creates nothing in your folder"));
        }
        if inner.writable.is_empty() && place == Path::new(&inner.host) {
            read_only.push(place);
        }
    }
    Ok(read_only)
}

/// Where each link is that is followed on the way to `path`.
pub fn links_to(path: &Path) -> Vec<PathBuf> {
    let (mut links, mut waiting) = (Vec::new(), Vec::from_iter(std::path::absolute(path)));
    while let Some(path) = waiting.pop() {
        for step in path.ancestors() {
            let (Some(parent), Some(name), Ok(target)) = (step.parent(), step.file_name(), step.read_link())
            else {
                continue;
            };
            let link = real_path(parent).join(name);
            if !links.contains(&link) {
                waiting.push(real_path(parent).join(target));
                links.push(link);
            }
        }
    }
    links
}

/// An earlier guest could have left a link there, to choose what cloche mounts, reads or writes.
pub fn check_no_planted_link(path: &Path, writable: &[PathBuf]) -> Result<(), Error> {
    match links_to(path).into_iter().find(|link| writable.iter().any(|root| link.starts_with(root))) {
        None => Ok(()),
        Some(link) => Err(invalid(
            format!("{} goes through the link {}, which a guest could have made", shown(path), shown(link)),
            "check where it leads, and name that path",
        )),
    }
}
