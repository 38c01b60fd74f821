//! Has the guest's git pack the commits, branches and tags that the copy did not have.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cloche_platform::machine::from_guest_bytes;
use cloche_platform::paths::in_guest;
use cloche_protocol::agent::COPY_PATH;
use cloche_workspace::review::Collected;
use tempfile::{NamedTempFile, TempPath};
use tokio::io::{AsyncSeekExt, AsyncWrite, AsyncWriteExt};

use crate::{Command, Error, ErrorCode, Event, Result, Sandbox, blocking, quoted};

/// Of all the bundles together.
const BUNDLE_LIMIT: u64 = 1 << 30;
/// Of one repository's lists together.
const LIST_LIMIT: u64 = 64 << 20;
/// A listing of refs is quick, unless the guest has made its git hang.
const LIST_TIME: Duration = Duration::from_secs(60);
/// A SHA-1 id. Shorter lines are passed over, which bounds how many are held.
const ID_LENGTH: usize = 40;
/// The host's git is not let hold a large file in memory, as it must to resolve a delta.
const NO_LARGE_DELTAS: &str = "core.bigFileThreshold=32m";
const SAID_KEPT: usize = 64 << 10;
const UNPACKED: &str = "the guest's git could not pack its commits";
const FILES_WERE_KEPT: &str =
    "they were not taken; the changes to files were kept, and `cloche changes ls` lists them";

struct Refs {
    /// The copy's commits, each on a line that tells git to leave it out.
    known: String,
    /// The branches and tags that are not as in the copy: an id and a name on each line.
    changed: String,
}

#[derive(Clone, Copy)]
struct Git<'a> {
    sandbox: &'a Sandbox,
    /// Relative to the workspace, or to the copy.
    git_folder: &'a Path,
    deadline: Instant,
}

/// Gives each work tree that has something new with its bundle, and the first failure. Every loss is noted in `collected`.
pub async fn make(
    sandbox: &Sandbox,
    root: &Path,
    collected: &mut Collected,
    time: Duration,
) -> (Vec<(PathBuf, TempPath)>, Result<()>) {
    let (mut bundles, mut outcome) = (Vec::new(), Ok(()));
    let (deadline, mut room) = (Instant::now() + time, BUNDLE_LIMIT);
    for repository in &collected.repositories {
        let (git_folder, name) = (&repository.git_folder, quoted(&repository.git_folder));
        match (Git { sandbox, git_folder, deadline }).bundle(root, collected.scratch(), room).await {
            Ok(None) => {}
            Ok(Some((bundle, size))) => {
                room = room.saturating_sub(size);
                bundles.push((repository.work_tree.clone(), bundle));
            }
            Err(error) if matches!(error.code(), ErrorCode::CommandNotFound | ErrorCode::CommandFailed) => {
                collected.not_kept.push(format!("any commits in {name}: the guest has no git to pack them"));
            }
            Err(error) => {
                collected
                    .not_kept
                    .push(format!("any commits in {name}: the guest's git could not pack them"));
                outcome = outcome.and(Err(error));
            }
        }
    }
    (bundles, outcome)
}

impl Git<'_> {
    /// Gives the bundle with its size. It passes through `scratch`, and never through memory.
    async fn bundle(&self, root: &Path, scratch: &Path, room: u64) -> Result<Option<(TempPath, u64)>> {
        let Refs { known, changed } = self.refs(root).await?;
        let mut raw = tokio::fs::File::from_std(tempfile::tempfile_in(scratch).map_err(unstored)?);
        let arguments = [
            "bundle",
            "create",
            "--quiet",
            "-",
            "--ignore-missing",
            "--exclude=refs/remotes/*",
            "--all",
            "--stdin",
        ];
        let mut made = self.run(root, &arguments, known, &mut raw, room).await?;
        if made.as_ref().is_err_and(|said| String::from_utf8_lossy(said).contains("empty bundle")) {
            let Some((id, _)) = changed.lines().next().and_then(|line| line.split_once(' ')) else {
                return Ok(None);
            };
            let header = match id.len() {
                ID_LENGTH => "# v2 git bundle\n\n",
                _ => "# v3 git bundle\n@object-format=sha256\n\n",
            };
            raw.set_len(0).await.and(raw.rewind().await).map_err(unstored)?;
            raw.write_all(header.as_bytes()).await.map_err(unstored)?;
            made = self
                .run(root, &["pack-objects", "--quiet", "--stdout"], String::new(), &mut raw, room)
                .await?;
        }
        made.map_err(|said| unpacked(said.trim_ascii()))?;
        let (raw, scratch) = (raw.into_std().await, scratch.to_owned());
        blocking(move || completed(raw, &changed, &scratch)).await?.map(Some).map_err(unstored)
    }

    async fn refs(&self, root: &Path) -> Result<Refs> {
        let lister = Self { deadline: self.deadline.min(Instant::now() + LIST_TIME), ..*self };
        let (mut lists, mut room) = (<[String; 3]>::default(), LIST_LIMIT);
        let asked: [(&Path, &[&str]); 3] = [
            (COPY_PATH.as_ref(), &["rev-list", "--no-walk", "--all"]),
            (COPY_PATH.as_ref(), &["show-ref"]),
            (root, &["show-ref", "--heads", "--tags"]),
        ];
        for (list, (folder, arguments)) in lists.iter_mut().zip(asked) {
            let mut listed = Vec::new();
            // The copy may have had no repository, so git may fail.
            let _ = lister.run(folder, arguments, String::new(), &mut listed, room).await?;
            room -= listed.len() as u64;
            let lines = listed.split_inclusive(|byte| *byte == b'\n').filter(|line| line.len() > ID_LENGTH);
            *list = lines.filter_map(|line| str::from_utf8(line).ok()).collect();
        }
        let [commits, before, now] = lists;
        let known = commits.lines().chain(before.lines().filter_map(|line| line.split(' ').next()));
        let known = known.flat_map(|id| ["^", id, "\n"]).collect();
        let before: BTreeSet<_> = before.lines().collect();
        let changed =
            now.lines().filter(|line| !before.contains(line)).flat_map(|line| [line, "\n"]).collect();
        Ok(Refs { known, changed })
    }

    /// The inner error is what git said as it failed.
    async fn run(
        &self,
        folder: &Path,
        arguments: &[&str],
        input: String,
        mut output: impl AsyncWrite + Unpin,
        mut room: u64,
    ) -> Result<Result<(), Vec<u8>>> {
        // A submodule's settings name a work tree that may be gone.
        let command = Command::new(["git", "--work-tree=.", "-c", NO_LARGE_DELTAS].iter().chain(arguments))
            .env("GIT_DIR", from_guest_bytes(&in_guest(self.git_folder)))
            .env("LC_ALL", "C")
            .current_dir(from_guest_bytes(&in_guest(folder)))
            .user("0");
        let time = self.deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let (mut git, mut said) = (self.sandbox.spawn(command.stdin(input).timeout(time)).await?, Vec::new());
        loop {
            let event = git.next().await?;
            if let Event::Stdout(piece) | Event::Stderr(piece) = &event {
                room = room.checked_sub(piece.len() as u64).ok_or_else(too_much)?;
            }
            match event {
                Event::Stdout(piece) => output.write_all(&piece).await.map_err(unstored)?,
                Event::Stderr(piece) => said.extend(piece.iter().take(SAID_KEPT - said.len())),
                Event::Exited(status) if status.timed_out() => return Err(unpacked(b"it took too long")),
                Event::Exited(status) => {
                    output.flush().await.map_err(unstored)?;
                    return Ok(if status.success() { Ok(()) } else { Err(said) });
                }
            }
        }
    }
}

/// git leaves a ref out of a bundle if its commit is old, so this adds those of `refs` that it lacks.
fn completed(mut raw: File, refs: &str, scratch: &Path) -> io::Result<(TempPath, u64)> {
    raw.rewind()?;
    let (mut raw, mut header) = (BufReader::new(raw), Vec::new());
    let mut start = (&mut raw).take(LIST_LIMIT);
    while !header.ends_with(b"\n\n") && start.read_until(b'\n', &mut header)? > 0 {}
    let mut bundle = NamedTempFile::new_in(scratch)?;
    if let Some(lines) = header.strip_suffix(b"\n\n") {
        let listed: BTreeSet<_> =
            lines.split(|byte| *byte == b'\n').filter(|line| line.len() > ID_LENGTH).collect();
        let missing = refs.lines().filter(|line| !listed.contains(line.as_bytes()));
        let (needed, named): (String, String) = missing
            .filter_map(|line| Some((format!("\n-{}", line.split_once(' ')?.0), format!("\n{line}"))))
            .unzip();
        [lines, needed.as_bytes(), named.as_bytes(), b"\n\n"]
            .iter()
            .try_for_each(|part| bundle.write_all(part))?;
    } else {
        bundle.write_all(&header)?;
    }
    io::copy(&mut raw, bundle.as_file_mut())?;
    let size = bundle.stream_position()?;
    bundle.as_file().sync_all().map(|()| (bundle.into_temp_path(), size))
}

fn too_much() -> Error {
    let why = format!("they pass {} GiB, or its lists of refs {} MiB", BUNDLE_LIMIT >> 30, LIST_LIMIT >> 20);
    Error::new(ErrorCode::LimitReached, format!("{UNPACKED}: {why}"), FILES_WERE_KEPT)
}

fn unpacked(why: &[u8]) -> Error {
    Error::new(ErrorCode::Io, format!("{UNPACKED}: {}", cloche_policy::printable(why, 400)), FILES_WERE_KEPT)
}

fn unstored(error: io::Error) -> Error {
    Error::io("store the guest's commits", error)
}
