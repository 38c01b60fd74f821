//! What git keeps where. A folder may have been written by an earlier guest, so none of it is trusted.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use cloche_protocol::folder::Folder;

use crate::protected::is_one_of;
use crate::request::real_path;

const READ_LIMIT: u64 = 1 << 20;

/// Whether the path is a `.git`, or is in one.
pub fn is_inside(path: &Path) -> bool {
    path.iter().any(|name| is_one_of(name, &[".git"]))
}

/// A `.git` folder, or a submodule's or a worktree's within it.
pub fn is_repository(folder: &Path) -> bool {
    is_named(folder, &[".git"])
        || (is_inside(folder)
            && !is_named(folder, &["modules", "worktrees"])
            && folder.join("HEAD").exists()
            && !is_storage(folder))
}

pub fn runs_code(path: &Path) -> bool {
    is_named(path, &["config", "config.worktree", "hooks", "commondir"])
        && path.parent().is_some_and(is_repository)
}

/// Large, and named by branches: a branch may be called `config`.
pub fn is_storage(folder: &Path) -> bool {
    is_named(folder, &["objects", "refs", "logs", "lfs"]) && folder.parent().is_some_and(is_repository)
}

/// Where `core.hooksPath` sends git for its hooks.
pub fn hook_folders(repository: &Path) -> Vec<PathBuf> {
    let work_tree = repository.parent().unwrap_or(repository);
    settings(repository, "hooksPath").map(|path| real_path(&work_tree.join(path))).collect()
}

/// The repository of a linked worktree or a submodule, to be mounted read-only so that git works.
/// It must point back at the folder, as only git on the host can have made it do.
pub fn outside_repository(folder: &Folder, all: &[Folder]) -> Option<Folder> {
    let (root, pointer) = (Path::new(&folder.host), Path::new(&folder.host).join(".git"));
    let own = root.join(read(&pointer)?.strip_prefix("gitdir:")?.trim()).canonicalize().ok()?;
    let repository = match read(&own.join("gitdir")) {
        Some(back) if real_path(&own.join(back.trim())) == real_path(root).join(".git") => {
            own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?.to_owned()
        }
        _ if settings(&own, "worktree").any(|back| real_path(&own.join(back)) == root) => own,
        _ => return None,
    };
    // A pointer back that lies in a given folder proves nothing: a guest could have written it.
    let overlaps = |given: &str| repository.starts_with(given) || Path::new(given).starts_with(&repository);
    if folder.guest != folder.host
        || all.iter().any(|given| overlaps(&given.host) || Path::new(&given.guest) == repository)
    {
        return None;
    }
    let path = repository
        .to_str()
        .filter(|_| repository.join("HEAD").is_file() && repository.join("objects").is_dir())?;
    Some(Folder { host: path.into(), guest: path.into(), ..Folder::default() })
}

fn is_named(path: &Path, names: &[&str]) -> bool {
    path.file_name().is_some_and(|name| is_one_of(name, names))
}

/// Every value of a key in a repository's configuration, whatever its section.
fn settings(repository: &Path, key: &str) -> impl Iterator<Item = String> + use<> {
    let text = read(&repository.join("config")).unwrap_or_default();
    let pairs = text
        .lines()
        .filter_map(|line| line.split_once('='))
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case(key));
    pairs.map(|(_, value)| value.trim().trim_matches('"').to_owned()).collect::<Vec<_>>().into_iter()
}

/// Only an ordinary file: opening a pipe would wait for ever.
fn read(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file()
        .then(|| File::open(path).and_then(|file| file.take(READ_LIMIT).read_to_end(&mut bytes)))?
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
