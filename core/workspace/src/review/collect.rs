//! From what the guest says that it changed to a change set. All of it is hostile.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cloche_image::disk::Kind;
use cloche_platform::machine::from_guest_bytes;
use cloche_protocol::files::{Now, Touched};
use cloche_protocol::frame::{encode, read_one};
use cloche_protocol::{Error, ErrorCode};

use super::base::Base;
use super::change_set::{
    COMMITS, CONTENTS, Header, MANIFEST, NESTED, NESTED_COMMITS, Record, SETS, VERSION, Version, is_same,
};
use super::links::{Links, wanted};
use super::rebase::Rebase;
use super::records::Records;
use super::repositories::Watch;
use super::screen::Screen;
use super::{
    ChangeSet, ChangeSets, CopiedRepository, Copy, Review, Standing, failed, moves, orphans, own_folder,
    staging,
};
use crate::Spellings;
use crate::names::unfit_for_host;

/// The bytes that are kept of what `.gitignore` covers, and again of all else.
const SIZE_LIMIT: u64 = 4 << 30;
const FRAME_LIMIT: usize = 16 << 10;
/// So that the manifest's header stays small.
const SENTENCE_LIMIT: usize = 24;

/// The changes to files, waiting for the commits.
pub struct Collected {
    /// Those whose refs the guest may have changed.
    pub repositories: Vec<CopiedRepository>,
    /// See [`ChangeSet::not_kept`].
    pub not_kept: Vec<String>,
    workspace: PathBuf,
    records: BTreeMap<PathBuf, Record>,
    staged: tempfile::TempDir,
    _lock: File,
}

struct Collector<'a> {
    screen: Screen<'a>,
    watch: Watch<'a>,
    base: Base,
    contents: File,
    /// The same file. On Windows a handle that appends cannot truncate.
    truncator: File,
    records: Records,
    /// The bytes kept of what is not ignored, and of what is.
    kept: [u64; 2],
    /// The files that did not fit, by their sizes.
    too_large: HashMap<u64, PathBuf>,
}

impl Review {
    /// Takes the changes in `stream`. `earlier` are those that were taken from the same guest, the oldest first.
    pub fn collect(
        &self,
        copy: &Copy,
        earlier: &[ChangeSet],
        stream: &mut impl Read,
    ) -> Result<Collected, Error> {
        let sets = own_folder(SETS)?;
        let (staged, _lock) = staging(&sets).map_err(|error| failed("use", &sets, &error))?;
        let collect = || {
            let contents = File::options()
                .read(true)
                .append(true)
                .create_new(true)
                .open(staged.path().join(CONTENTS))?;
            let mut collector = Collector {
                screen: Screen::new(self),
                watch: Watch::new(&copy.repositories),
                base: Base::open(&copy.disk())?,
                contents,
                truncator: File::options().write(true).open(staged.path().join(CONTENTS))?,
                records: Records::new(),
                kept: [0; 2],
                too_large: HashMap::new(),
            };
            collector.read(stream)?;
            let Collector { watch, contents, records, too_large, mut base, .. } = collector;
            let (mut records, mut not_kept) = records.finish();
            orphans::leave_out(&mut records, |path| {
                Ok(base.find(path)?.is_some_and(|node| node.kind == Kind::Folder))
            })?;
            Rebase {
                records: &mut records,
                contents: &contents,
                base: &mut base,
                is_complete: not_kept.is_empty(),
            }
            .onto(earlier, &self.root)?;
            self.leave_out_misread_names(&mut records);
            self.leave_out_tangled_links(&mut records);
            moves::keep_sources(&mut records, &contents, &too_large)?;
            not_kept.extend(watch.not_kept());
            let (repositories, workspace) = (watch.changed.into_iter().collect(), self.root.clone());
            Ok(Collected { repositories, not_kept, workspace, records, staged, _lock })
        };
        collect().map_err(not_stored)
    }

    /// `apply` asks again, as the folder may gain names meanwhile.
    fn leave_out_misread_names(&self, records: &mut BTreeMap<PathBuf, Record>) {
        let kept = records.iter().filter(|(_, record)| record.left_out.is_none());
        let all: Vec<_> = kept.map(|(path, record)| wanted(path, &record.new)).collect();
        for (path, why) in Spellings::new(&self.root).refused(&all) {
            records.entry(path).and_modify(|record| (record.ignored, record.left_out) = (None, Some(why)));
        }
    }

    /// `apply` asks again, as the folder may gain links meanwhile.
    fn leave_out_tangled_links(&self, records: &mut BTreeMap<PathBuf, Record>) {
        let mut links = Links::new(&self.root);
        for (path, record) in records.iter().filter(|(_, record)| record.left_out.is_none()) {
            links.add(path, &record.old, &record.new);
        }
        for (path, why) in links.refused() {
            records.entry(path).and_modify(|record| record.left_out = Some(why));
        }
    }
}

impl Collected {
    /// Where bundles are made, so that they can be moved into the change set.
    pub fn scratch(&self) -> &Path {
        self.staged.path()
    }

    /// Makes the change set, with a bundle for each of these work trees. `None` if there is nothing to keep or to say.
    pub fn store(
        mut self,
        id: &str,
        bundles: &[(PathBuf, tempfile::TempPath)],
    ) -> Result<Option<ChangeSet>, Error> {
        if self.records.is_empty() && bundles.is_empty() && self.not_kept.is_empty() {
            return Ok(None);
        }
        if let more @ 1.. = self.not_kept.len().saturating_sub(SENTENCE_LIMIT) {
            self.not_kept.truncate(SENTENCE_LIMIT);
            self.not_kept.push(format!("any commits in {more} more repositories"));
        }
        let created = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let header = Header { version: VERSION, workspace: self.workspace, created, not_kept: self.not_kept };

        let (staged, place) = (self.staged.path(), own_folder(SETS)?.join(id));
        let store = || {
            let mut manifest = io::BufWriter::new(File::create_new(staged.join(MANIFEST))?);
            manifest.write_all(&encode(&header))?;
            self.records.values().try_for_each(|record| manifest.write_all(&encode(record)))?;
            manifest.into_inner()?.sync_all()?;
            for (work_tree, bundle) in bundles {
                let nested = staged.join(NESTED).join(work_tree).join(NESTED_COMMITS);
                let path = if work_tree.as_os_str().is_empty() { staged.join(COMMITS) } else { nested };
                fs::create_dir_all(path.parent().unwrap_or(staged))?;
                fs::rename(bundle, path)?;
            }
            cloche_platform::files::sync(&staged.join(CONTENTS))?;
            fs::rename(staged, place)
        };
        store().map_err(not_stored)?;
        ChangeSets::open()?.get(id).map(Some)
    }
}

impl Collector<'_> {
    fn read(&mut self, stream: &mut impl Read) -> io::Result<()> {
        while let Some(Touched { path, now }) = read_one(stream, FRAME_LIMIT)? {
            let mut data = (&mut *stream).take(if let Now::File { size, .. } = now { size } else { 0 });
            let is_odd = |name: &[u8]| matches!(name, b"" | b"." | b"..") || name.contains(&0);
            let leads_out = path.split(|byte| *byte == b'/').any(is_odd);
            let refusal = leads_out.then_some("its path leads out").or(unfit_for_host(&path));
            let path = PathBuf::from(from_guest_bytes(&path));
            if let Some(why) = refusal {
                let standing = Standing::LeftOut(why.into());
                self.records.add(&path, record(&path, None, Some(Version::Unknown), standing));
            } else {
                self.watch.see(&path, matches!(now, Now::File { .. }));
                self.take_with_all_below(&path, &now, &mut data)?;
            }
            io::copy(&mut data, &mut io::sink())?;
        }
        Ok(())
    }

    fn take_with_all_below(&mut self, path: &Path, now: &Now, data: &mut impl Read) -> io::Result<()> {
        if is_gits_own_state(path) {
            return Ok(());
        }
        if !matches!(now, Now::Folder) {
            for below in self.base.below(path)?.into_iter().filter(|below| !is_gits_own_state(below)) {
                self.take(&below, &Now::Gone, &mut io::empty())?;
            }
        }
        self.take(path, now, data)
    }

    fn take(&mut self, path: &Path, now: &Now, data: &mut impl Read) -> io::Result<()> {
        let node = self.base.find(path)?;
        let was_folder = node.as_ref().is_some_and(|node| node.kind == Kind::Folder);
        if self.records.has(path)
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
            let (old, new) =
                (node.map(|_| Version::Unknown), (!matches!(now, Now::Gone)).then_some(Version::Unknown));
            if self.records.add(path, record(path, old, new, standing)) && size > 0 {
                self.too_large.insert(size, path.into());
            }
            return Ok(());
        }
        let new = match now {
            Now::Gone => None,
            Now::Folder => Some(Version::Folder),
            Now::File { mode, .. } => Some(Version::kept(data, *mode, &self.contents)?),
            Now::Link { target } => Some(Version::Link(target.clone())),
            Now::Special => Some(Version::Unknown),
        };
        let old = self.base.keep(path, &self.contents)?;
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
            return self.truncator.set_len(start);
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
        let folder_mode = node.filter(|_| was_folder).map(|node| u32::from(node.inode.mode) & 0o777);
        if !self.records.add(path, Record { folder_mode, ..record(path, old, new, standing) }) {
            return self.truncator.set_len(start);
        }
        *kept = total;
        Ok(())
    }
}

pub(super) fn record(path: &Path, old: Option<Version>, new: Option<Version>, standing: Standing) -> Record {
    let (ignored, left_out) = match standing {
        Standing::Pending => (None, None),
        Standing::Ignored(part) => (Some(part.iter().count()), None),
        Standing::Dropped(part) => (Some(part.iter().count()), Some(String::new())),
        Standing::LeftOut(why) => (None, Some(why)),
    };
    Record {
        path: cloche_platform::paths::in_guest(path).into(),
        old,
        new,
        folder_mode: None,
        ignored,
        left_out,
    }
}

fn not_stored(error: io::Error) -> Error {
    Error::new(
        ErrorCode::Io,
        format!("cannot keep the workspace's changes: {error}"),
        "your folder is as it was; check the room under CLOCHE_HOME",
    )
}

/// All in a `.git` folder but what runs code, which `diff` must show.
fn is_gits_own_state(path: &Path) -> bool {
    let mut inside = path.iter().skip_while(|name| *name != ".git").skip(1).peekable();
    inside.peek().is_some() && !inside.any(|name| crate::git::is_setting(name.as_ref()))
}
