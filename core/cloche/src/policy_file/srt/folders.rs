//! srt's paths. There, all can be read unless denied; here, nothing unless given.

use std::path::{Path, PathBuf};

use cloche_workspace::{OwnFiles, Plan, Request, is_protected_name, real_path};
use serde::Deserialize;

use super::{Imported, Others, yaml};
use crate::folders::from_home;
use crate::quoted;

const PATTERN: [char; 3] = ['*', '?', '['];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Filesystem {
    /// They are denied too, and no `allowRead` lifts that.
    #[serde(skip)]
    pub credentials: Vec<String>,
    deny_read: Vec<String>,
    allow_read: Vec<String>,
    allow_write: Vec<String>,
    deny_write: Vec<String>,
    #[serde(flatten)]
    others: Others,
}

/// A path, or for a pattern the folder that all its matches are in.
struct Entry {
    text: String,
    path: PathBuf,
    is_pattern: bool,
}

pub fn translate(settings: Filesystem, here: &Path, out: &mut Imported) {
    out.note(
        "narrowed: srt lets all be read; the guest gets /usr, the working directory and the listed paths"
            .into(),
    );
    out.note("srt stops the creation of files such as `.bashrc`; cloche protects those that exist, and reports new ones".into());
    out.drop_all("filesystem.", &settings.others);
    let entries = |texts: &[String]| texts.iter().map(|text| Entry::new(text, here)).collect::<Vec<_>>();
    let deny_read = entries(&[&settings.deny_read[..], &settings.credentials].concat());
    let allow_read = entries(&settings.allow_read);
    let deny_write = entries(&settings.deny_write);
    for deny in deny_read.iter().filter(|deny| deny.path.starts_with("/usr")) {
        out.note(format!("cannot express denyRead {}: the guest's image is all of /usr", quoted(&deny.text)));
    }

    let readable = |entry: &Entry, key: &str, out: &mut Imported| {
        let reopened = |deny: &Entry| {
            !deny.is_pattern
                && !settings.credentials.contains(&deny.text)
                && allow_read.iter().any(|allow| !allow.is_pattern && allow.is_in(deny) && entry.is_in(allow))
        };
        let implied = entry.plan().map(|plan| plan.implied).unwrap_or_default();
        let in_implied = |deny: &Entry| {
            implied
                .iter()
                .map(Path::new)
                .any(|path| path.starts_with(&deny.path) || deny.path.starts_with(path))
        };
        let in_the_way = deny_read
            .iter()
            .find(|deny| in_implied(deny) || ((deny.is_in(entry) || entry.is_in(deny)) && !reopened(deny)));
        let why = in_the_way
            .map(|deny| format!("denyRead {} cannot be hidden in a live folder", quoted(&deny.text)));
        let why = entry.unusable().or(why);
        why.inspect(|why| out.note(format!("dropped {key} {}: {why}", quoted(&entry.text)))).is_none()
    };
    let workspace = Some(Entry::new(".", here)).filter(|entry| readable(entry, "the working directory", out));
    let mut read_only: Vec<_> = allow_read
        .iter()
        .filter(|entry| readable(entry, "allowRead", out))
        .map(|entry| entry.path.clone())
        .collect();
    let mut writable = Vec::new();
    for entry in entries(&settings.allow_write) {
        if !readable(&entry, "allowWrite", out) {
            continue;
        }
        // Naming it would lift a protection that srt never lifts.
        let within = entry.path.strip_prefix(here).ok().filter(|within| *within != Path::new(".git"));
        if within.is_some_and(|within| within.iter().any(is_protected_name)) {
            out.note(format!("dropped allowWrite {}: it is a protected path", quoted(&entry.text)));
            continue;
        }
        // Only a path that exists can be mounted read-only inside it.
        let blocks = |deny: &&Entry| entry.is_in(deny) || (deny.is_in(&entry) && deny.unusable().is_some());
        if let Some(deny) = deny_write.iter().find(blocks) {
            out.note(format!("narrowed allowWrite {} to read-only: denyWrite {} covers it, is a pattern, or does not exist", quoted(&entry.text), quoted(&deny.text)));
            read_only.push(entry.path);
        } else {
            writable.push(entry.path);
        }
    }
    let is_writable = |path: &Path| writable.iter().any(|folder| path.starts_with(folder));
    let in_workspace = |path: &Path| {
        workspace.as_ref().and_then(|workspace| path.strip_prefix(&workspace.path).ok()).map(Path::to_owned)
    };
    read_only.retain(|path| !is_writable(path) && in_workspace(path).is_none());
    read_only.extend(deny_write.iter().map(|deny| deny.path.clone()).filter(|path| is_writable(path)));

    if let Some(Entry { path, .. }) = &workspace {
        let write: Vec<_> = if is_writable(path) {
            vec![".".into()]
        } else {
            writable.iter().filter_map(|path| in_workspace(path)).collect()
        };
        out.policy += &format!("workspace:\n  path: {}\n  mode: rw\n  write: {}\n", yaml(path), yaml(&write));
    }
    let mount = |path: &PathBuf, mode| format!("{0}:{0}:{mode}", path.display());
    let outside = writable.iter().filter(|path| in_workspace(path).is_none());
    let mounts: Vec<_> =
        outside.map(|path| mount(path, "rw")).chain(read_only.iter().map(|path| mount(path, "ro"))).collect();
    out.list("", "mounts", &mounts);
}

impl Entry {
    fn new(text: &str, here: &Path) -> Self {
        let whole = from_home(text.strip_suffix("/**").unwrap_or(text));
        let literal: PathBuf =
            whole.iter().take_while(|name| !name.to_string_lossy().contains(PATTERN)).collect();
        Self { text: text.into(), is_pattern: literal != whole, path: real_path(&here.join(literal)) }
    }

    fn is_in(&self, other: &Self) -> bool {
        self.path.starts_with(&other.path)
    }

    /// Why it cannot be mounted, if it cannot.
    fn unusable(&self) -> Option<String> {
        if self.is_pattern || self.path.to_str().is_none_or(|path| path.contains(':')) {
            return Some("a mount is one path, with no pattern and no `:`".into());
        }
        if self.path == Path::new("/tmp") {
            return Some("the guest has a /tmp of its own".into());
        }
        self.plan().err().map(|error| error.to_string())
    }

    fn plan(&self) -> crate::Result<Plan> {
        let own = OwnFiles {
            hidden: cloche_platform::files::data_folder().into_iter().collect(),
            ..OwnFiles::default()
        };
        let request = Request { host: self.path.clone(), guest: None, writable: Vec::new() };
        cloche_workspace::plan(&[request], &own)
    }
}
