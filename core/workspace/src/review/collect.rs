//! From what the guest says that it changed to a change set. All of it is hostile.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use cloche_image::disk::Kind;
use cloche_platform::machine::{from_guest_bytes, guest_bytes};
use cloche_protocol::files::{Now, Touched};
use cloche_protocol::frame::{encode, read_one};
use cloche_protocol::{Error, ErrorCode};

use super::base::Base;
use super::change_set::{COMMITS, CONTENTS, Header, MANIFEST, Record, SETS, VERSION, Version, is_same};
use super::screen::{Screen, place_of};
use super::{ChangeSet, ChangeSets, Copy, Review, Standing, failed, own_folder, staging};

const PATH_LIMIT: usize = 1_000_000;
/// Of the paths' own text, which is held in memory.
const NAMES_LIMIT: usize = 128 << 20;
/// The bytes that are kept of what `.gitignore` covers, and again of all else.
const SIZE_LIMIT: u64 = 4 << 30;
const FRAME_LIMIT: usize = 16 << 10;

struct Collector<'a> {
    screen: Screen<'a>,
    base: Base,
    contents: File,
    records: BTreeMap<PathBuf, Record>,
    /// The bytes kept of what is not ignored, and of what is.
    kept: [u64; 2],
}

impl Review {
    /// Stores the changes in `stream`, with the bundle if there is one. `None` if there are neither.
    pub fn collect(
        &self,
        id: &str,
        copy: &Copy,
        stream: &mut impl Read,
        bundle: &[u8],
    ) -> Result<Option<ChangeSet>, Error> {
        let sets = own_folder(SETS)?;
        let (staged, _lock) = staging(&sets).map_err(|error| failed("use", &sets, &error))?;
        let mut store = || {
            let contents = File::options()
                .read(true)
                .append(true)
                .create_new(true)
                .open(staged.path().join(CONTENTS))?;
            let mut collector = Collector {
                screen: Screen::new(self),
                base: Base::open(&copy.disk())?,
                contents,
                records: BTreeMap::new(),
                kept: [0; 2],
            };
            collector.read(stream)?;
            if collector.records.is_empty() && bundle.is_empty() {
                return Ok(false);
            }
            collector.leave_out_links_through_links();
            let created = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
            let header = encode(&Header { version: VERSION, workspace: self.root.clone(), created });
            let manifest = std::iter::once(header)
                .chain(collector.records.values().map(encode))
                .collect::<Vec<_>>()
                .concat();
            for (name, bytes) in [(MANIFEST, &manifest[..]), (COMMITS, bundle)]
                .into_iter()
                .filter(|(_, bytes)| !bytes.is_empty())
            {
                File::create_new(staged.path().join(name))
                    .and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()))?;
            }
            collector
                .contents
                .sync_all()
                .and_then(|()| fs::rename(staged.path(), sets.join(id)))
                .map(|()| true)
        };
        let has_changes = store().map_err(|error: io::Error| {
            Error::new(
                ErrorCode::Io,
                format!("cannot keep the workspace's changes: {error}"),
                "your folder is as it was; check the room under CLOCHE_HOME",
            )
        })?;
        has_changes.then(|| ChangeSets::open()?.get(id)).transpose()
    }
}

impl Collector<'_> {
    fn read(&mut self, stream: &mut impl Read) -> io::Result<()> {
        let (mut paths, mut names) = (0, 0);
        while let Some(Touched { path, now }) = read_one(stream, FRAME_LIMIT)? {
            (paths, names) = (
                paths + 1,
                names + path.len() + if let Now::Link { target } = &now { target.len() } else { 0 },
            );
            if paths > PATH_LIMIT || names > NAMES_LIMIT {
                return Err(io::Error::other(format!(
                    "more than {PATH_LIMIT} paths have changed, or their names take more than 128 MiB"
                )));
            }
            let mut data = (&mut *stream).take(if let Now::File { size, .. } = now { size } else { 0 });
            let (is_plain, path) = (!path.contains(&0), PathBuf::from(from_guest_bytes(&path)));
            let parts: PathBuf =
                path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
            if !is_plain || parts.as_os_str() != path.as_os_str() || parts.as_os_str().is_empty() {
                self.record(
                    &path,
                    None,
                    Some(Version::Unknown),
                    Standing::LeftOut("its path leads out".into()),
                );
            } else if !is_gits_own_state(&path) {
                if !matches!(now, Now::Folder) {
                    for below in self.base.below(&path)?.into_iter().filter(|below| !is_gits_own_state(below))
                    {
                        self.take(&below, &Now::Gone, &mut io::empty())?;
                    }
                }
                self.take(&path, &now, &mut data)?;
            }
            io::copy(&mut data, &mut io::sink())?;
        }
        Ok(())
    }

    fn take(&mut self, path: &Path, now: &Now, data: &mut impl Read) -> io::Result<()> {
        let node = self.base.find(path)?;
        let was_folder = node.as_ref().is_some_and(|node| node.kind == Kind::Folder);
        if self.records.contains_key(path)
            || matches!((now, &node, was_folder), (Now::Folder, _, true) | (Now::Gone, None, _))
        {
            return Ok(());
        }
        let mut standing = self.screen.standing(path, now, matches!(now, Now::Folder) || was_folder);
        let (size, start) = (
            if let Now::File { size, .. } = now { *size } else { 0 },
            self.contents.seek(io::SeekFrom::End(0))?,
        );
        let kept = &mut self.kept[usize::from(matches!(standing, Standing::Ignored(_)))];
        let total = kept.saturating_add(size).saturating_add(node.as_ref().map_or(0, |node| node.inode.size));
        if total > SIZE_LIMIT {
            standing = match standing {
                Standing::Ignored(part) | Standing::Dropped(part) => Standing::Dropped(part),
                _ => Standing::LeftOut("the change set would hold more than 4 GiB".into()),
            };
            self.record(
                path,
                node.map(|_| Version::Unknown),
                (!matches!(now, Now::Gone)).then_some(Version::Unknown),
                standing,
            );
            return Ok(());
        }
        let mut keep = |data: &mut dyn Read, mode: u32| {
            let offset = self.contents.seek(io::SeekFrom::End(0))?;
            io::copy(data, &mut self.contents).map(|size| Version::File { offset, size, mode: mode & 0o777 })
        };
        let new = match now {
            Now::Gone => None,
            Now::Folder => Some(Version::Folder),
            Now::File { mode, .. } => Some(keep(data, *mode)?),
            Now::Link { target } => Some(Version::Link(target.clone())),
            Now::Special => Some(Version::Unknown),
        };
        let old = match &node {
            None => None,
            Some(node) if node.kind == Kind::File => {
                Some(keep(&mut self.base.disk.data(node)?, node.inode.mode.into())?)
            }
            Some(node) if node.kind == Kind::Symlink => {
                Some(Version::Link(self.base.disk.block(node, 0)?.into()))
            }
            Some(_) => Some(Version::Folder),
        };
        let is_unchanged = match (&old, &new, &node, now) {
            (
                Some(Version::File { mode: was, .. }),
                Some(Version::File { .. }),
                Some(node),
                Now::File { mode, .. },
            ) => {
                self.contents.seek(io::SeekFrom::Start(start))?;
                (was ^ mode) & 0o6100 == 0
                    && is_same((&self.contents).take(size), self.base.disk.data(node)?)?
            }
            _ => old == new,
        };
        if is_unchanged {
            return self.contents.set_len(start);
        }
        // git takes a folder with a `HEAD` for a repository and runs what its settings say, whichever run wrote them.
        if crate::git::is_named(path, &["HEAD"]) {
            let mut begins = Vec::new();
            self.contents.seek(io::SeekFrom::Start(start))?;
            (&self.contents).take(size.min(40)).read_to_end(&mut begins)?;
            if matches!(now, Now::Link { .. }) || crate::git::is_head(&begins) {
                standing = Standing::LeftOut("it could make its folder a git repository".into());
            }
        }
        *kept = total;
        self.record(path, old, new, standing);
        Ok(())
    }

    fn record(&mut self, path: &Path, old: Option<Version>, new: Option<Version>, standing: Standing) {
        let (ignored, left_out) = match standing {
            Standing::Pending => (None, None),
            Standing::Ignored(part) => (Some(part.iter().count()), None),
            Standing::Dropped(part) => (Some(part.iter().count()), Some(String::new())),
            Standing::LeftOut(why) => (None, Some(why)),
        };
        self.records.entry(path.into()).or_insert(Record {
            path: guest_bytes(path.as_os_str()).into(),
            old,
            new,
            ignored,
            left_out,
        });
    }

    /// Each link was judged by the host's folder, where the guest's other links are not yet.
    fn leave_out_links_through_links(&mut self) {
        let links: BTreeMap<_, _> = (self.records.iter())
            .filter_map(|(path, record)| match &record.new {
                Some(Version::Link(target)) => {
                    Some((path.clone(), place_of(path, from_guest_bytes(target).as_ref())))
                }
                _ => None,
            })
            .collect();
        for (path, place) in &links {
            let is_through_link = place
                .as_ref()
                .is_some_and(|place| place.ancestors().skip(1).any(|part| links.contains_key(part)));
            if let Some(record) = self.records.get_mut(path).filter(|_| is_through_link) {
                record
                    .left_out
                    .get_or_insert_with(|| "it is a link that leads through another new link".into());
            }
        }
    }
}

/// All in a `.git` folder but what runs code, which `diff` must show.
fn is_gits_own_state(path: &Path) -> bool {
    let mut inside = path.iter().skip_while(|name| *name != ".git").skip(1).peekable();
    inside.peek().is_some() && !inside.any(|name| crate::git::is_setting(name.as_ref()))
}
