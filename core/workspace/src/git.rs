//! What git keeps where. A folder may have been written by an earlier guest, so none of it is trusted.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use cloche_protocol::folder::Folder;

use crate::git_settings::{self, Unread, values};
use crate::names::is_one_of;
use crate::request::{links_to, real_path};

pub const READ_LIMIT: u64 = 1 << 20;
/// Large, or named by branches: a branch may be called `config`.
const STORAGE: [&str; 4] = ["objects", "refs", "logs", "lfs"];
/// Where a repository keeps others.
const NESTING: [&str; 2] = ["modules", "worktrees"];

/// Where a work tree's repository is. The paths hold no link.
pub struct Repository {
    /// It has `HEAD` and the index.
    pub own: PathBuf,
    /// It has the objects and the branches. It is another folder only for a linked worktree.
    pub common: PathBuf,
}

impl Repository {
    pub fn of(work_tree: &Path) -> Option<Self> {
        let dot_git = work_tree.join(".git");
        let own = pointed_to(&dot_git).or_else(|| dot_git.canonicalize().ok())?;
        let common =
            read(&own.join("commondir")).map_or(own.clone(), |path| real_path(&own.join(path.trim())));
        own.join("HEAD").exists().then_some(Self { own, common })
    }

    /// That of a linked worktree or a submodule. It must point back, as only git on the host can have made it do.
    pub fn pointing_back(work_tree: &Path) -> Option<Self> {
        let own = pointed_to(&work_tree.join(".git"))?;
        let mut work_trees = ["config", "config.worktree"]
            .into_iter()
            .flat_map(|name| values(&own.join(name), "core.worktree"));
        let common = match read(&own.join("gitdir")) {
            Some(back) if real_path(&own.join(back.trim())) == real_path(work_tree).join(".git") => {
                own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?.to_owned()
            }
            _ if work_trees.any(|back| real_path(&own.join(back)) == work_tree) => own.clone(),
            _ => return None,
        };
        (common.join("HEAD").is_file() && common.join("objects").is_dir())
            .then(|| Self { own: own.clone(), common })
    }

    /// The bytes in an object's id.
    pub fn id_size(&self) -> usize {
        let formats = values(&self.common.join("config"), "extensions.objectformat");
        if formats.contains(&"sha256".into()) { 32 } else { 20 }
    }
}

/// Whether the path is a `.git`, or is in one.
pub fn is_inside(path: &Path) -> bool {
    path.iter().any(|name| is_one_of(name, &[".git"]))
}

/// A `.git` folder, a submodule's or a worktree's within it, or a bare repository or a worktree's within that.
pub fn is_repository(folder: &Path) -> bool {
    // A `HEAD` is sign enough, but where git keeps other things of that name.
    let mut steps = below_dot_git(folder).zip(below_dot_git(folder).skip(1));
    let is_plain = is_inside(folder)
        && !is_named(folder, &NESTING)
        && !steps.any(|(parent, name)| is_one_of(name, &STORAGE) && !is_one_of(parent, &NESTING));
    is_named(folder, &[".git"]) || is_whole(folder) || (is_plain && folder.join("HEAD").exists())
}

fn below_dot_git(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.iter().skip_while(|name| !is_one_of(name, &[".git"]))
}

/// Whether git would open it, whatever it is called: a submodule may have any name.
fn is_whole(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}

pub fn runs_code(path: &Path) -> bool {
    is_setting(path) && path.parent().is_some_and(is_repository)
}

/// Whether this name, in a repository, says what git runs.
pub fn is_setting(path: &Path) -> bool {
    is_named(path, &["config", "config.worktree", "hooks", "commondir"])
}

pub fn holds_settings(file: &Path) -> bool {
    // Backups too.
    file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"config"))
        && file.parent().is_some_and(is_repository)
}

pub fn is_log(file: &Path) -> bool {
    (is_named(file, &["FETCH_HEAD"]) && file.parent().is_some_and(is_repository))
        || file.ancestors().any(|folder| is_named(folder, &["logs"]) && is_storage(folder))
}

/// Whether git would accept a `HEAD` that begins so.
pub fn is_head(start: &[u8]) -> bool {
    start.starts_with(b"ref:") || start.get(..40).is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit))
}

fn is_storage(folder: &Path) -> bool {
    is_named(folder, &STORAGE) && folder.parent().is_some_and(is_repository)
}

/// Whether a search may pass over it. Among submodules and worktrees it may not: they can have these
/// names too, and an earlier guest can have made the folder above one look like a repository.
pub fn holds_no_repository(folder: &Path) -> bool {
    is_storage(folder) && !below_dot_git(folder).any(|name| is_one_of(name, &NESTING))
}

/// What the settings of a `.git`, or of a bare repository, send git to: `core.hooksPath`, and included files.
/// The user's and the machine's settings count too, even if there is no such repository.
pub fn named_by_settings(repository: &Path) -> Result<Vec<PathBuf>, Unread> {
    let work_tree = repository.parent().filter(|_| is_named(repository, &[".git"]));
    let own = pointed_to(repository).unwrap_or_else(|| repository.into());
    let common = read(&own.join("commondir")).map_or(own.clone(), |common| own.join(common.trim()));
    let files = [common.join("config"), own.join("config.worktree")];
    let named = git_settings::named_by(files, work_tree.unwrap_or(repository))?;
    Ok(named.iter().flat_map(|path| [vec![real_path(path)], links_to(path)].concat()).collect())
}

/// The folder that a `.git` file stands for.
fn pointed_to(dot_git: &Path) -> Option<PathBuf> {
    dot_git.parent()?.join(read(dot_git)?.strip_prefix("gitdir:")?.trim()).canonicalize().ok()
}

/// The repository of a linked worktree or a submodule, which the guest needs for git to work.
pub fn outside_repository(folder: &Folder, all: &[Folder]) -> Option<Folder> {
    let repository = Repository::pointing_back(folder.host.as_ref())?.common;
    // A pointer back that lies in a given folder proves nothing: a guest could have written it.
    let overlaps = |given: &str| repository.starts_with(given) || Path::new(given).starts_with(&repository);
    if folder.guest != folder.host
        || all.iter().any(|given| overlaps(&given.host) || Path::new(&given.guest) == repository)
    {
        return None;
    }
    let path = repository.to_str()?;
    Some(Folder { host: path.into(), guest: path.into(), ..Folder::default() })
}

pub fn is_named(path: &Path, names: &[&str]) -> bool {
    path.file_name().is_some_and(|name| is_one_of(name, names))
}

pub fn read(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&read_bytes(path)?).into_owned())
}

/// Only an ordinary file: opening a pipe would wait for ever.
pub fn read_bytes(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    path.is_file()
        .then(|| File::open(path).and_then(|file| file.take(READ_LIMIT).read_to_end(&mut bytes)))?
        .ok()?;
    Some(bytes)
}
