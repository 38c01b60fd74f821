//! Puts the live folders and the workspace in their places.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cloche_protocol::agent::{COPY_PATH, FOLDERS_PATH, Setup, WorkspaceSetup};
use rustix::mount::{mount_bind_recursive, mount_move};

use crate::entries::{Entries, folder};
use crate::places::{Places, locate};
use crate::{Kernel, Step, workspace};

/// The agent goes on using these, so a folder over one would get its files.
const NEEDED: [&str; 3] = ["/", "/dev", "/run"];

/// A path that the guest's root has no place for, and why.
pub struct NoPlace(pub String, pub io::Error);

struct Placer<'a> {
    entries: Entries,
    setup: &'a Setup,
    kernel: &'a Kernel,
    placed: Vec<&'a str>,
}

/// The outer error is the engine's.
pub fn place_all(setup: &Setup, kernel: &Kernel, places: Places) -> io::Result<Result<(), NoPlace>> {
    let mut placer = Placer { entries: Entries::new(places, false), setup, kernel, placed: Vec::new() };
    let mut order: Vec<_> = setup.folders.iter().enumerate().map(Item::Live).collect();
    if let Some(copy) = &setup.workspace {
        let is_inside = |target: &String| Path::new(target).starts_with(&copy.path) && target != COPY_PATH;
        order.insert(setup.folders.iter().position(is_inside).unwrap_or(order.len()), Item::Workspace(copy));
    }
    for item in order {
        let (target, is_folder) = match item {
            Item::Live((index, target)) => (target, fs::metadata(source(index))?.is_dir()),
            Item::Workspace(copy) => (&copy.path, true),
        };
        if let Err(error) = placer.prepare(target, is_folder) {
            return Ok(Err(NoPlace(target.clone(), error)));
        }
        placer.mount(item)?;
        placer.placed.push(target);
    }
    Ok(Ok(()))
}

#[derive(Clone, Copy)]
enum Item<'a> {
    Live((usize, &'a String)),
    Workspace(&'a WorkspaceSetup),
}

impl Placer<'_> {
    fn prepare(&mut self, target: &str, is_folder: bool) -> io::Result<()> {
        if target == COPY_PATH {
            return folder(target, 0o755);
        } else if is_folder {
            self.entries.places.folder(target.as_ref(), 0o755)?;
        } else if !fs::exists(target)? {
            self.entries.write(target, b"")?;
        }
        let place = File::from(locate(target)?);
        let found = place.metadata()?;
        let is_same =
            |path| fs::metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (found.dev(), found.ino()));
        if let Some(path) = NEEDED.into_iter().find(|path| is_same(*path)) {
            return Err(io::Error::other(format!("it leads to {path}, which the guest needs")));
        }
        if found.is_dir() != is_folder {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let is_nested = self.placed.iter().any(|outer| Path::new(target).starts_with(outer));
        if self.setup.has_image && !is_nested { self.entries.places.check(place) } else { Ok(()) }
    }

    fn mount(&mut self, item: Item) -> io::Result<()> {
        match (item, self.kernel) {
            (Item::Workspace(copy), _) => {
                workspace::mount(copy, self.kernel)?;
                // A place that is made in it goes to its overlay.
                self.entries.places.adopt(&copy.path)
            }
            (Item::Live((index, target)), Kernel::Own) => {
                mount_bind_recursive(source(index), target).step(format_args!("mount {target}"))
            }
            // The warden holds this very mount, to keep its protected paths read-only.
            (Item::Live((index, target)), Kernel::Host(_)) => {
                mount_move(source(index), target).step(format_args!("mount {target}"))
            }
        }
    }
}

fn source(index: usize) -> String {
    format!("{FOLDERS_PATH}/{index}")
}
