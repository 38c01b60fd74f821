//! Change sets, as they are stored: a folder with a `manifest`, the `contents` of the files on both
//! sides, and perhaps a bundle of `commits`, and more of them under `nested`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use cloche_platform::machine::from_guest_bytes;
use cloche_protocol::frame::{HOST_LIMIT, read_one};
use cloche_protocol::{ByteBuf, Error};
use serde::{Deserialize, Serialize};

use super::{failed, own_folder, sweep};
use crate::{invalid, shown};

pub(super) const VERSION: u32 = 1;
pub(super) const SETS: &str = "changes";
pub(super) const MANIFEST: &str = "manifest";
pub(super) const CONTENTS: &str = "contents";
pub(super) const COMMITS: &str = "commits";
/// It has the workspace's shape, with a [`NESTED_COMMITS`] where a submodule or another repository is.
pub(super) const NESTED: &str = "nested";
pub(super) const NESTED_COMMITS: &str = ".git.bundle";
/// There once git has all the commits.
pub(super) const TAKEN: &str = "taken";
pub(super) const APPLIED: &str = "applied";
/// There from the first apply on, however that ended.
pub(super) const BEGUN: &str = "begun";

/// The user's change sets. Calls block.
#[derive(Clone, Debug)]
pub struct ChangeSets(PathBuf);

/// What one sandbox changed in its copy of a workspace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChangeSet {
    /// That of the sandbox.
    pub id: String,
    /// The folder that it is for.
    pub workspace: PathBuf,
    /// RFC 3339, in UTC.
    pub created: String,
    /// Whether all that was pending has been applied.
    pub is_applied: bool,
    /// Whether the guest made commits, branches or tags.
    pub has_commits: bool,
    /// What the guest did that is not in it, and why: a sentence each, safe to print.
    pub not_kept: Vec<String>,
    #[serde(skip)]
    pub(super) folder: PathBuf,
}

/// One changed path.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PathChange {
    /// Relative to the workspace. The guest chose it, so it may hold control characters.
    pub path: PathBuf,
    pub kind: ChangeKind,
    pub standing: Standing,
    pub(super) old: Option<Version>,
    pub(super) new: Option<Version>,
    pub(super) folder_mode: Option<u32>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Removed,
}

/// What `apply` does with a change.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Standing {
    /// It is applied.
    Pending,
    /// It is in this path that `.gitignore` covers, and is applied only when named.
    Ignored(PathBuf),
    /// It is in this path that `.gitignore` covers, and is never applied: it is too large, or a link that leads out.
    Dropped(PathBuf),
    /// It is never applied, for this reason.
    LeftOut(String),
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) enum Version {
    Folder,
    /// Where its bytes are in `contents`.
    File {
        offset: u64,
        size: u64,
        mode: u32,
    },
    Link(ByteBuf),
    /// Its contents were not kept.
    Unknown,
}

/// The manifest's first frame. A [`Record`] for each path follows, parents first.
#[derive(Deserialize, Serialize)]
pub(super) struct Header {
    pub version: u32,
    pub workspace: PathBuf,
    pub created: String,
    #[serde(default)]
    pub not_kept: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Record {
    pub path: ByteBuf,
    pub old: Option<Version>,
    pub new: Option<Version>,
    /// The permissions that it had, if it was a folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder_mode: Option<u32>,
    /// How many of the path's parts `.gitignore` covers.
    pub ignored: Option<usize>,
    pub left_out: Option<String>,
}

impl ChangeSets {
    /// Those under `CLOCHE_HOME`, or the platform's data folder.
    pub fn open() -> Result<Self, Error> {
        own_folder(SETS).map(Self)
    }

    /// The newest first. One that cannot be read is left out; [`get`](Self::get) says why.
    pub fn list(&self) -> Result<Vec<ChangeSet>, Error> {
        let entries = fs::read_dir(&self.0).map_err(|error| failed("read", &self.0, &error))?;
        let mut sets: Vec<_> =
            entries.flatten().filter_map(|entry| self.get(entry.file_name().to_str()?).ok()).collect();
        sets.sort_by(|first, second| second.created.cmp(&first.created));
        Ok(sets)
    }

    pub fn has(&self, id: &str) -> bool {
        !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()) && self.0.join(id).is_dir()
    }

    pub fn get(&self, id: &str) -> Result<ChangeSet, Error> {
        if !self.has(id) {
            return Err(invalid(
                format!("there is no change set {}", shown(id)),
                "`cloche changes ls` lists them",
            ));
        }
        let folder = self.0.join(id);
        let Header { workspace, created, not_kept, .. } = open_manifest(&folder)?.0;
        Ok(ChangeSet {
            id: id.into(),
            workspace,
            created,
            is_applied: folder.join(APPLIED).exists(),
            has_commits: folder.join(COMMITS).exists() || folder.join(NESTED).exists(),
            not_kept,
            folder,
        })
    }

    /// The newest of the workspace that this folder is, or is in.
    pub fn newest_for(&self, folder: &Path) -> Result<ChangeSet, Error> {
        let folder = crate::real_path(folder);
        let found = self.list()?.into_iter().find(|set| folder.starts_with(&set.workspace));
        found.ok_or_else(|| {
            invalid(
                format!("there is no change set for {}", shown(&folder)),
                "name one by its id; `cloche changes ls` lists them",
            )
        })
    }

    pub fn remove(&self, id: &str) -> Result<(), Error> {
        if !self.has(id) {
            return self.get(id).map(drop);
        }
        sweep(&self.0, |folder| folder.ends_with(id));
        if self.has(id) {
            Err(invalid(format!("the change set {id} is in use"), "wait for its `apply` to end"))
        } else {
            Ok(())
        }
    }

    /// Removes those that have been applied, unless their sandbox is still there, and the kept copies of workspaces. Gives the bytes freed.
    pub fn prune(&self) -> Result<u64, Error> {
        let is_pinned = |folder: &Path| {
            cloche_platform::files::names_of(&folder.join(MANIFEST)).is_ok_and(|names| names > 1)
        };
        Ok(sweep(&self.0, |folder| folder.join(APPLIED).exists() && !is_pinned(folder))
            + super::copy::prune_copies()?)
    }
}

impl ChangeSet {
    /// Each changed path, parents first.
    pub fn changes(&self) -> Result<Vec<PathChange>, Error> {
        let (mut manifest, mut changes) = (open_manifest(&self.folder)?.1, Vec::new());
        while !manifest.fill_buf().map_err(|error| failed("read", &self.folder, &error))?.is_empty() {
            let record: Record = read_one(&mut manifest, HOST_LIMIT).map_err(|_| damaged(&self.folder))?;
            changes.push(record.into_change());
        }
        Ok(changes)
    }

    /// The git bundle of the guest's commits to the workspace's own repository, if it made any. The guest wrote it.
    pub fn bundle(&self) -> Option<PathBuf> {
        Some(self.folder.join(COMMITS)).filter(|bundle| bundle.exists())
    }

    /// Each repository that has commits, relative to the workspace, and its bundle. The workspace's own is the empty path.
    pub fn bundles(&self) -> Vec<(PathBuf, PathBuf)> {
        let nested = self.folder.join(NESTED);
        let files = walkdir::WalkDir::new(&nested).sort_by_file_name().into_iter().flatten();
        let others = files.filter(|entry| entry.file_type().is_file()).filter_map(|entry| {
            Some((entry.path().parent()?.strip_prefix(&nested).ok()?.to_owned(), entry.into_path()))
        });
        self.bundle().map(|bundle| (PathBuf::new(), bundle)).into_iter().chain(others).collect()
    }

    /// Keeps it from `prune` for as long as there is a file at `path`.
    #[doc(hidden)]
    pub fn pin(&self, path: &Path) -> io::Result<()> {
        fs::hard_link(self.folder.join(MANIFEST), path)
    }

    /// Whether it holds just what another does.
    #[doc(hidden)]
    pub fn repeats(&self, other: &Self) -> bool {
        let same = |first: &Path, second: &Path| {
            File::open(first).and_then(|first| is_same(first, File::open(second)?)).unwrap_or(false)
        };
        let (ours, theirs) = (self.bundles(), other.bundles());
        (self.changes().ok(), &self.not_kept, ours.len())
            == (other.changes().ok(), &other.not_kept, theirs.len())
            && same(&self.folder.join(CONTENTS), &other.folder.join(CONTENTS))
            && ours.iter().zip(&theirs).all(|(ours, theirs)| ours.0 == theirs.0 && same(&ours.1, &theirs.1))
    }

    pub(super) fn contents(&self, offset: u64, size: u64) -> io::Result<impl Read + use<>> {
        let mut file = File::open(self.folder.join(CONTENTS)).map_err(io::Error::other)?;
        if file.metadata()?.len() < offset.saturating_add(size) {
            return Err(io::Error::other("the change set is damaged"));
        }
        file.seek(SeekFrom::Start(offset)).map(|_| file.take(size))
    }
}

impl Version {
    /// A file whose bytes are added to `contents`.
    pub fn kept(data: &mut impl Read, mode: u32, mut contents: &File) -> io::Result<Self> {
        let offset = contents.seek(SeekFrom::End(0))?;
        io::copy(data, &mut contents).map(|size| Self::File { offset, size, mode: mode & 0o777 })
    }
}

impl Record {
    pub fn is_pending(&self) -> bool {
        self.ignored.is_none() && self.left_out.is_none()
    }

    /// Whether an apply would remove a file or a link.
    pub fn removes_file(&self) -> bool {
        self.is_pending() && self.new.is_none() && self.old != Some(Version::Folder)
    }

    fn into_change(self) -> PathChange {
        let (path, Self { old, new, .. }) = (PathBuf::from(from_guest_bytes(&self.path)), &self);
        let standing = match (self.ignored.map(|parts| path.iter().take(parts).collect()), &self.left_out) {
            (None, None) => Standing::Pending,
            (Some(part), None) => Standing::Ignored(part),
            (Some(part), Some(_)) => Standing::Dropped(part),
            (None, Some(why)) => Standing::LeftOut(why.clone()),
        };
        let kind = match (old, new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Removed,
            _ => ChangeKind::Modified,
        };
        PathChange { path, kind, standing, old: self.old, new: self.new, folder_mode: self.folder_mode }
    }
}

impl PathChange {
    /// Whether it is only a folder that comes or goes.
    pub fn is_folder(&self) -> bool {
        [&self.old, &self.new].into_iter().flatten().all(|version| *version == Version::Folder)
    }
}

/// Gives its header, and the records that follow.
fn open_manifest(folder: &Path) -> Result<(Header, BufReader<File>), Error> {
    let file = File::open(folder.join(MANIFEST)).map_err(|error| failed("read", folder, &error))?;
    let mut manifest = BufReader::new(file);
    match read_one(&mut manifest, HOST_LIMIT) {
        Ok(header @ Header { version: VERSION, .. }) => Ok((header, manifest)),
        Ok(_) => Err(invalid(
            format!("the change set {} is in a later format", shown(folder)),
            "use the release of cloche that made it",
        )),
        _ => Err(damaged(folder)),
    }
}

fn damaged(folder: &Path) -> Error {
    invalid(format!("the change set {} is damaged", shown(folder)), "remove it with `cloche changes rm`")
}

/// Whether two streams hold the same bytes.
pub(super) fn is_same(mut first: impl Read, mut second: impl Read) -> io::Result<bool> {
    loop {
        let (mut left, mut right) = (Vec::new(), Vec::new());
        (&mut first)
            .take(1 << 20)
            .read_to_end(&mut left)
            .and((&mut second).take(1 << 20).read_to_end(&mut right))?;
        if left != right || left.is_empty() {
            return Ok(left == right);
        }
    }
}
