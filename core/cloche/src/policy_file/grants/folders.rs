//! The host's paths that a sandbox can read and write. Links are followed as far as paths exist.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cloche_workspace::{is_protected_name, real_path};

use super::{Gain, GainKind};
use crate::folders::{Mode, Origin, from_home};
use crate::{Mount, SandboxBuilder, Volumes, quoted};

#[derive(Default)]
pub struct Folders {
    /// Seen whole.
    read: Vec<PathBuf>,
    /// A copy, less what these patterns hide and less git's credentials.
    copy: Option<(PathBuf, Vec<String>)>,
    written: Vec<PathBuf>,
    /// Mounted read-only over themselves, inside what is written.
    locked: Vec<PathBuf>,
    /// Written only by `apply`.
    proposed: Vec<PathBuf>,
    /// Each, and whether it is writable.
    volumes: Vec<(String, bool)>,
}

impl Folders {
    pub fn of(builder: &SandboxBuilder) -> Self {
        let mut folders = Self::default();
        // Each live folder's path, its place in the guest, and whether it is read-only.
        let mut live = Vec::new();
        if let Some(workspace) = &builder.workspace {
            let root = real_path(&workspace.path);
            let parts = workspace.write.clone().unwrap_or_else(|| vec![".".into()]);
            let parts = parts.iter().map(|part| real_path(&root.join(part)));
            match workspace.mode {
                Mode::Live => folders.written.extend(parts),
                Mode::Review => folders.proposed.extend(parts),
                Mode::ReadOnly => {}
            }
            match workspace.mode {
                Mode::Live => live.push((root.clone(), root, false)),
                _ => folders.copy = Some((root, workspace.hide.clone())),
            }
        }
        for Mount(request, origin) in &builder.mounts {
            let (host, is_writable) = (real_path(&request.host), !request.writable.is_empty());
            // A bare word that is neither yet may become either.
            let is_volume = |name: &str| Volumes::open().is_ok_and(|volumes| volumes.has(name));
            match origin {
                Origin::AgentVolume(_) => {}
                Origin::Volume(name) => folders.volumes.push((name.clone(), is_writable)),
                Origin::Either(name) if is_volume(name) => folders.volumes.push((name.clone(), is_writable)),
                _ => {
                    folders.written.extend(is_writable.then(|| host.clone()));
                    live.push((host.clone(), request.guest.as_ref().map_or(host, Into::into), !is_writable));
                }
            }
        }
        for (host, guest, _) in live.iter().filter(|(.., is_read_only)| *is_read_only) {
            let around = live.iter().filter(|(_, outer, _)| guest.starts_with(outer) && guest != outer);
            let place = around
                .max_by_key(|(_, outer, _)| outer.as_os_str().len())
                .and_then(|(root, outer, _)| Some(root.join(guest.strip_prefix(outer).ok()?)));
            folders.locked.extend(place.filter(|place| place == host));
        }
        let of_steps = builder.setup.iter().flat_map(|step| &step.files).cloned();
        let copied = of_steps.chain(builder.image.as_deref().and_then(local_image));
        folders.read =
            live.into_iter().map(|(host, ..)| host).chain(copied.map(|path| real_path(&path))).collect();
        folders
    }

    pub fn also_read(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.read.extend(paths);
    }

    pub fn beyond(&self, old: &Self) -> Vec<Gain> {
        let mut gains = Vec::new();
        let mut says = |kind, text: String| gains.push(Gain::new(kind, format!("the guest can {text}")));
        let was_read = |path: &Path| old.read.iter().any(|root| path.starts_with(root));
        for path in BTreeSet::from_iter(&self.read).into_iter().filter(|path| !was_read(path)) {
            let was_copied = old.copy.as_ref().is_some_and(|(root, _)| path.starts_with(root));
            says(
                GainKind::Read,
                format!("read {}{}", quoted(path), if was_copied { " itself, not a copy" } else { "" }),
            );
        }
        if let Some((root, hide)) = self.copy.as_ref().filter(|(root, _)| !was_read(root)) {
            match &old.copy {
                Some((old_root, old_hide)) if old_root == root => {
                    // After a `!`, which takes a pattern back, their order matters.
                    let is_ordered = hide != old_hide
                        && hide.iter().chain(old_hide).any(|pattern| pattern.starts_with('!'));
                    for pattern in old_hide.iter().filter(|pattern| is_ordered || !hide.contains(pattern)) {
                        says(
                            GainKind::Read,
                            format!("read what {} hid in {}", quoted(pattern), quoted(root)),
                        );
                    }
                }
                Some((old_root, old_hide)) if root.starts_with(old_root) && old_hide.is_empty() => {}
                _ => says(GainKind::Read, format!("read a copy of {}", quoted(root))),
            }
        }
        // What can be written changes only at these paths.
        for path in BTreeSet::from_iter(self.written.iter().chain(&old.locked)) {
            if self.can_write(path) && !old.can_write(path) {
                says(GainKind::Write, format!("write to {}", quoted(path)));
            }
        }
        for (name, is_writable) in &self.volumes {
            if !old.volumes.iter().any(|(known, was_writable)| known == name && was_writable >= is_writable) {
                let (kind, verb) =
                    if *is_writable { (GainKind::Write, "write to") } else { (GainKind::Read, "read") };
                says(kind, format!("{verb} the volume {}", quoted(name)));
            }
        }
        gains
    }

    /// What only `apply` writes.
    pub fn proposals_beyond(&self, old: &Self) -> impl Iterator<Item = Gain> {
        let is_new =
            |path: &&PathBuf| !old.can_write(path) && !old.proposed.iter().any(|root| opens(root, path));
        let gain =
            |path| Gain::new(GainKind::Write, format!("the guest can propose changes to {}", quoted(path)));
        self.proposed.iter().filter(is_new).map(gain)
    }

    fn can_write(&self, path: &Path) -> bool {
        let is_locked = |root: &Path| {
            self.locked
                .iter()
                .any(|locked| path.starts_with(locked) && locked.starts_with(root) && locked != root)
        };
        self.written.iter().any(|root| opens(root, path) && !is_locked(root))
    }
}

/// A protected path is writable only where it is named.
fn opens(root: &Path, path: &Path) -> bool {
    path.strip_prefix(root)
        .is_ok_and(|within| !within.iter().any(|name| is_protected_name(name) || name == ".."))
}

fn local_image(image: &str) -> Option<PathBuf> {
    let yet_to_be_made = || match image.strip_prefix("oci:") {
        Some(layout) => Some(from_home(cloche_platform::paths::split_at_colons(layout)[0])),
        None => super::super::is_a_path(image).then(|| from_home(image)),
    };
    cloche_image::local_path(image).filter(|path| path.exists()).or_else(yet_to_be_made)
}
