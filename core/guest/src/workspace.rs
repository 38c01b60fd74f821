//! The workspace under review: an overlay on the host's copy, and what has changed in it.

use std::collections::BTreeSet;
use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use cloche_protocol::agent::{CHANGES_PATH as UPPER, COPY_PATH, WorkspaceSetup};
use cloche_protocol::files::{Now, TOUCHED_PATH_LIMIT, Touched};
use cloche_protocol::frame::encode;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{MountFlags, mount_bind_recursive};

use crate::archive::opened;
use crate::entries::folder;
use crate::{Kernel, Step};

/// It must not lie on an overlay itself.
pub const OWN_FOLDER: &str = "/run/cloche/changes";

/// The copy is at [`COPY_PATH`].
pub fn mount(workspace: &WorkspaceSetup, kernel: &Kernel) -> io::Result<()> {
    folder(&workspace.path, 0o755)?;
    if !workspace.is_writable {
        return mount_bind_recursive(COPY_PATH, &workspace.path).step("mount the workspace");
    }
    let (copy, work) = (fs::metadata(COPY_PATH)?, format!("{OWN_FOLDER}/work"));
    folder(OWN_FOLDER, 0o755).and(folder(UPPER, copy.mode() & 0o777)).and(folder(&work, 0o700))?;
    // A user namespace may not redirect, so there a folder of the copy cannot be renamed.
    let option = match kernel {
        Kernel::Own => chown(UPPER, Some(copy.uid()), Some(copy.gid())).map(|()| "redirect_dir=on")?,
        Kernel::Host(_) => "userxattr",
    };
    let layers = CString::new(format!("lowerdir={COPY_PATH},upperdir={UPPER},workdir={work},{option}"))?;
    rustix::mount::mount("overlay", &workspace.path, "overlay", MountFlags::empty(), &*layers)
        .step("mount the workspace")
}

/// Writes each [`Touched`] path and then `None`.
pub fn send_changes(root: &Path, stream: &mut impl Write) -> io::Result<()> {
    // Each folder, and whether all in it must be sent, as it is not the copy's folder of that name.
    let mut folders = vec![(PathBuf::new(), false)];
    while let Some((path, is_fresh)) = folders.pop() {
        let (now, before) = (
            names(&root.join(&path))?,
            if is_real_folder(&path) { names(&Path::new(COPY_PATH).join(&path))? } else { BTreeSet::new() },
        );
        let touched = if is_fresh { now.clone() } else { names(&Path::new(UPPER).join(&path))? };
        for name in before.difference(&now) {
            send(stream, &path.join(name), Now::Gone)?;
        }
        for entry in now.intersection(&touched).map(|name| path.join(name)) {
            let place = root.join(&entry);
            // Commits go as a bundle.
            if is_gits_objects(&entry, &place) || is_mounted_on(&place) {
                continue;
            }
            if entry.as_os_str().len() > TOUCHED_PATH_LIMIT {
                send(stream, &entry, Now::Special)?;
                continue;
            }
            match place.symlink_metadata()? {
                file if file.is_dir() => {
                    send(stream, &entry, Now::Folder)?;
                    let was_moved = rustix::fs::lgetxattr(
                        Path::new(UPPER).join(&entry),
                        "trusted.overlay.redirect",
                        &mut [0; 0][..],
                    )
                    .is_ok();
                    folders.push((entry, is_fresh || was_moved));
                }
                file if file.is_file() => {
                    send(stream, &entry, Now::File { mode: file.mode(), size: file.len() })?;
                    if io::copy(&mut opened(&place, &file, File::open)?.take(file.len()), stream)?
                        < file.len()
                    {
                        return Err(io::Error::other("a file shrank while it was read"));
                    }
                }
                file if file.is_symlink() => send(
                    stream,
                    &entry,
                    Now::Link { target: fs::read_link(place)?.into_os_string().into_vec().into() },
                )?,
                _ => send(stream, &entry, Now::Special)?,
            }
        }
    }
    stream.write_all(&encode(&None::<Touched>))
}

fn send(stream: &mut impl Write, path: &Path, now: Now) -> io::Result<()> {
    stream.write_all(&encode(&Some(Touched { path: path.as_os_str().as_bytes().to_vec().into(), now })))
}

fn names(folder: &Path) -> io::Result<BTreeSet<OsString>> {
    let file = folder.metadata()?;
    // A folder that can be listed but not entered is of no use either.
    let list = |folder| fs::read_dir(Path::new(folder).join("."));
    opened(folder, &file, list)?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Whether the copy has this folder, and not by way of a link.
fn is_real_folder(path: &Path) -> bool {
    path.ancestors()
        .all(|part| Path::new(COPY_PATH).join(part).symlink_metadata().is_ok_and(|file| file.is_dir()))
}

fn is_gits_objects(entry: &Path, place: &Path) -> bool {
    entry.ends_with("objects")
        && entry.iter().any(|name| name == ".git")
        && place.with_file_name("refs").is_dir()
}

fn is_mounted_on(path: &Path) -> bool {
    let facts = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    facts.is_ok_and(|facts| facts.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
