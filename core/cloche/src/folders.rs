//! The host's folders, as settings.

use std::path::{Path, PathBuf, is_separator};

use cloche_platform::paths::{split_at_colons, starts_with_drive};
use cloche_workspace::{Request, real_path};

use crate::volumes::Lease;
use crate::{Result, Volumes, home, invalid, quoted};

/// A host folder or file that the guest sees live. It is read-only unless made [`writable`](Self::writable).
#[derive(Clone, Debug)]
#[must_use]
pub struct Mount(pub(crate) Request, pub(crate) Origin);

/// What a mount's source is.
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Path,
    Volume(String),
    /// A volume that only holds what one agent has left, and so grants nothing.
    AgentVolume(String),
    /// A bare word, which is whichever of the two exists.
    Either(String),
}

/// The folder that the guest works in: it is at the same path, and is the working directory.
#[derive(Clone, Debug)]
#[must_use]
pub struct Workspace {
    pub(crate) path: PathBuf,
    pub(crate) mode: Mode,
    pub(crate) write: Option<Vec<PathBuf>>,
    pub(crate) hide: Vec<String>,
    /// Of each earlier workspace that hid a path from its own root: that root, and the pattern.
    pub(crate) anchors: Vec<(PathBuf, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    Review,
    ReadOnly,
    Live,
}

impl Mount {
    /// Puts `host` at the absolute path `guest`.
    pub fn new(host: impl Into<PathBuf>, guest: impl Into<String>) -> Self {
        Self(Request { host: host.into(), guest: Some(guest.into()), writable: Vec::new() }, Origin::Path)
    }

    /// Puts one of the user's [`Volumes`] at the absolute path `guest`.
    pub fn volume(name: impl Into<String>, guest: impl Into<String>) -> Self {
        Self(Self::new("", guest).0, Origin::Volume(name.into()))
    }

    /// Puts `host` at the same path.
    pub fn same_path(host: impl Into<PathBuf>) -> Self {
        Self(Request { host: host.into(), guest: None, writable: Vec::new() }, Origin::Path)
    }

    /// Lets the guest change it, but for the protected paths.
    pub fn writable(mut self) -> Self {
        self.0.writable = vec![".".into()];
        self
    }

    /// Reads the short form, `HOST[:GUEST][:ro|rw]`. A leading `~` is the host's home folder. A bare
    /// word that is no path is a volume.
    pub fn parse(text: &str) -> Result<Self> {
        let (paths, writable) = match text.rsplit_once(':') {
            Some((paths, mode @ ("ro" | "rw"))) => (paths, mode == "rw"),
            _ => (text, false),
        };
        let mount = match split_at_colons(paths)[..] {
            [host] if !host.is_empty() => Self::same_path(from_home(host)),
            [host, guest]
                if !host.is_empty() && (guest.starts_with(['/', '~']) || starts_with_drive(guest)) =>
            {
                let origin =
                    if host.contains(is_separator) { Origin::Path } else { Origin::Either(host.into()) };
                Self(Self::new(from_home(host), from_home(guest).to_string_lossy()).0, origin)
            }
            _ => {
                return Err(invalid(
                    format!("{} is not a mount", quoted(text)),
                    "write `HOST:/GUEST`, with `:rw` to make it writable",
                ));
            }
        };
        Ok(if writable { mount.writable() } else { mount })
    }

    /// Also gives its volume, if it is one.
    pub(crate) fn request(&self) -> Result<(Request, Option<Lease>)> {
        let name = match &self.1 {
            Origin::Either(name)
                if Volumes::open().is_ok_and(|volumes| volumes.has(name)) && self.0.host.exists() =>
            {
                return Err(invalid(
                    format!("{} is both a volume and a path", quoted(name)),
                    format!("for the path, write `./{name}`; for the volume, run from another folder"),
                ));
            }
            Origin::Either(name) if Volumes::open().is_ok_and(|volumes| volumes.has(name)) => name,
            Origin::Either(name) if home::is_name(name) && self.0.host.symlink_metadata().is_err() => {
                return Err(invalid(
                    format!("there is no volume `{name}`, and no path {}", quoted(&self.0.host)),
                    format!(
                        "make the volume with `cloche volume create {name}`, or name a folder or file that exists"
                    ),
                ));
            }
            Origin::Volume(name) | Origin::AgentVolume(name) => name,
            _ => return Ok((self.0.clone(), None)),
        };
        let lease = Volumes::open()?.lease(name)?;
        Ok((Request { host: lease.data.clone(), ..self.0.clone() }, Some(lease)))
    }
}

impl Workspace {
    /// A live workspace: the guest's changes are made to your folder at once, but for the protected paths.
    pub fn read_write(path: impl Into<PathBuf>) -> Self {
        Self { mode: Mode::Live, ..Self::review(path) }
    }

    /// A copy, made when the sandbox is. [`Sandbox::close`](crate::Sandbox::close) keeps the guest's
    /// changes to it as a [`ChangeSet`](crate::ChangeSet); dropping the sandbox discards them.
    pub fn review(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), mode: Mode::Review, write: None, hide: Vec::new(), anchors: Vec::new() }
    }

    /// A copy that the guest cannot change.
    pub fn read_only(path: impl Into<PathBuf>) -> Self {
        Self { mode: Mode::ReadOnly, ..Self::review(path) }
    }

    /// Leaves out of the copy what these patterns match, as in `.gitignore` but in any letter case.
    pub fn hide(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.hide.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Makes only these paths writable. They are relative to the workspace; in a live one they must exist. Naming
    /// a protected path lifts its protection.
    pub fn write(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.write.get_or_insert_default().extend(paths.into_iter().map(Into::into));
        self
    }

    /// Reads the short form, `DIR[:MODE]`.
    pub fn parse(text: &str) -> Result<Self> {
        match text.rsplit_once(':') {
            Some((path, mode)) if !mode.contains(is_separator) => Self::with_mode(from_home(path), mode),
            _ => Ok(Self::review(from_home(text))),
        }
    }

    pub(crate) fn with_mode(path: PathBuf, mode: &str) -> Result<Self> {
        let hint = "`review` keeps changes to a copy for `cloche apply`, `ro` is a read-only copy, and `rw` is your folder, live";
        match mode {
            "rw" => Ok(Self::read_write(path)),
            "review" => Ok(Self::review(path)),
            "ro" => Ok(Self::read_only(path)),
            _ => Err(invalid(format!("there is no workspace mode {}", quoted(mode)), hint)),
        }
    }

    pub(crate) fn all_anchors(&self) -> impl Iterator<Item = (PathBuf, String)> {
        let is_anchored = |pattern: &&String| {
            !pattern.starts_with('!') && pattern.trim_start_matches("**/").trim_end_matches('/').contains('/')
        };
        let own = self.hide.iter().filter(is_anchored).map(|pattern| (self.path.clone(), pattern.clone()));
        self.anchors.iter().cloned().chain(own)
    }

    /// It blocks.
    pub(crate) fn check_folder(&self) -> Result<()> {
        let root = real_path(&self.path);
        if !root.is_dir() {
            let why = if root.exists() { "it is not a folder" } else { "there is no such folder" };
            let message = format!("{} cannot be a workspace: {why}", quoted(&self.path));
            return Err(invalid(message, "name a folder; `-v` gives the guest a single file"));
        }
        for (earlier, pattern) in self.anchors.iter().map(|(earlier, pattern)| (real_path(earlier), pattern))
        {
            if is_lost(pattern, &earlier, &root) {
                return Err(invalid(
                    format!(
                        "{} is hidden from {}, and would not be from {}",
                        quoted(pattern),
                        quoted(&earlier),
                        quoted(&root)
                    ),
                    "keep that workspace, or hide it by its name alone",
                ));
            }
        }
        self.check()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.mode == Mode::Live && !self.hide.is_empty() {
            return Err(invalid(
                "`hide` cannot be enforced on a live folder",
                "use the mode `review`, or move those files out of the workspace",
            ));
        }
        Ok(())
    }

    pub(crate) fn request(&self) -> Request {
        let writable = self.write.clone().unwrap_or_else(|| vec![".".into()]);
        Request {
            host: self.path.clone(),
            guest: None,
            writable: if self.mode == Mode::Live { writable } else { Vec::new() },
        }
    }
}

/// Expands a leading `~`, which no shell does in a file or after a colon.
pub(crate) fn from_home(path: &str) -> PathBuf {
    match (std::path::Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.components().chain(rest.components()).collect(),
        _ => path.into(),
    }
}

/// Whether a pattern with a folder in it could miss, from `root`, a file that it hid from `earlier`.
fn is_lost(pattern: &str, earlier: &Path, root: &Path) -> bool {
    let (below, floating) = (root.strip_prefix(earlier), pattern.strip_prefix("**/"));
    let Some((folders, _)) = floating.and_then(|rest| rest.trim_end_matches('/').rsplit_once('/')) else {
        return earlier != root && (below.is_ok() || earlier.starts_with(root));
    };
    let is_plain = folders.is_ascii() && !folders.contains(['*', '?', '[', '{', '\\']);
    let may_be_its = |name: &std::ffi::OsStr| {
        !is_plain || folders.split('/').any(|folder| name.eq_ignore_ascii_case(folder))
    };
    below.is_ok_and(|below| below.iter().any(may_be_its))
}
