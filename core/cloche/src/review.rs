//! A workspace under review: taking its changes from the guest, and giving its commits to git.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cloche_platform::machine::from_guest_bytes;
use cloche_platform::paths::in_guest;
use cloche_workspace::review::{Applied, ChangeSet, Copy, Review};

use crate::programs::Reach;
use crate::{Error, ErrorCode, Result, Sandbox, blocking, bundles, quoted};

const REF_LIMIT: usize = 1000;
/// Of taking the changes, of packing the commits, and of checking them.
const TIME_LIMIT: Duration = Duration::from_secs(1800);
/// Of an object that the host's git must hold whole: a commit, a tree, or a file that is stored as a delta.
const OBJECT_LIMIT: usize = 100 << 20;

/// A workspace whose guest is running.
pub(crate) struct UnderReview {
    pub review: Review,
    pub copy: Copy,
    /// The change sets that were taken from it before, the oldest first.
    pub earlier: Vec<ChangeSet>,
}

impl UnderReview {
    /// The last time, it ends every command in the guest. The files are kept even if the commits cannot be.
    pub async fn collect(
        self,
        sandbox: &Sandbox,
        id: String,
        is_last: bool,
    ) -> (Option<ChangeSet>, Result<()>) {
        let root = PathBuf::from(from_guest_bytes(&in_guest(self.review.root())));
        let collect = move |mut stream| self.review.collect(&self.copy, &self.earlier, &mut stream);
        let mut collected =
            match sandbox.files().user("0").changes(&root, is_last, TIME_LIMIT, collect).await.flatten() {
                Ok(collected) => collected,
                Err(error) => return (None, Err(error)),
            };
        let (bundles, bundled) = bundles::make(sandbox, &root, &mut collected, TIME_LIMIT).await;
        match blocking(move || collected.store(&id, &bundles)).await.flatten() {
            Ok(set) => (set, bundled),
            Err(error) => (None, Err(error)),
        }
    }
}

/// Applies a change set: all that is pending, with its commits, or else all at and below `paths`,
/// which are relative to the workspace. It blocks.
pub fn apply(set: &ChangeSet, paths: &[PathBuf]) -> Result<Applied> {
    if !paths.is_empty() {
        return set.apply_files(paths);
    }
    set.apply_with(paths, |repository, bundle| {
        let work_tree = set.workspace.join(repository);
        // A link that has appeared could lead to any repository.
        if !work_tree.join(".git").exists() || cloche_workspace::real_path(&work_tree) != work_tree {
            return Ok(false);
        }
        take_commits(set, &work_tree, bundle).map(|()| true).map_err(|error| {
            let why = cloche_policy::printable(error.to_string().as_bytes(), 400);
            Error::new(
                ErrorCode::Io,
                format!("the files were applied, but git did not take the commits: {why}"),
                format!("they are in {}", quoted(bundle)),
            )
        })
    })
}

/// `git fetch` would take other things than a bundle, and older versions do not check a bundle's objects.
fn take_commits(set: &ChangeSet, work_tree: &Path, bundle: &Path) -> io::Result<()> {
    let mut reader = BufReader::new(File::open(bundle)?);
    let header = (&mut reader)
        .take(16 << 20)
        .split(b'\n')
        .map_while(io::Result::ok)
        .take_while(|line| !line.is_empty());
    let tip = |line: Vec<u8>| {
        let (commit, name) = str::from_utf8(&line).ok()?.split_once(' ')?;
        let name = name.strip_prefix("refs/heads/").or(name.strip_prefix("refs/")).unwrap_or(name);
        let is_plain = commit.bytes().all(|byte| byte.is_ascii_hexdigit())
            && !name.contains(|c: char| c.is_whitespace() || c.is_control());
        is_plain.then(|| format!("update refs/cloche/{}/{name} {commit}\n", set.id))
    };
    let updates: Vec<_> = header.filter_map(tip).take(REF_LIMIT + 1).collect();
    if updates.len() > REF_LIMIT {
        return Err(io::Error::other(format!("there are more than {REF_LIMIT} new branches")));
    }
    let (start, mut pack, mut list) = (reader.stream_position()?, File::open(bundle)?, tempfile::tempfile()?);
    pack.seek(io::SeekFrom::Start(start))?;
    io::Write::write_all(&mut list, updates.concat().as_bytes()).and_then(|()| list.rewind())?;

    let reach = Reach { writable: vec![set.workspace.clone()], readable: Vec::new() };
    for (arguments, input) in [
        (&["index-pack", "--stdin", "--fix-thin", "--strict", "--threads=1"][..], pack),
        (&["update-ref", "--stdin"], list),
    ] {
        let mut git = std::process::Command::new(
            reach.find_program("git").ok_or_else(|| io::Error::other("git is not on PATH"))?,
        );
        git.args(["--git-dir=.git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor="]);
        git.args(["-c", "core.bigFileThreshold=32m"])
            .args(arguments)
            .env("GIT_ALLOC_LIMIT", OBJECT_LIMIT.to_string());
        // A partial clone would fetch whatever object the guest names, by the command that its settings give.
        git.env("GIT_ALLOW_PROTOCOL", "none").current_dir(work_tree);
        let output = cloche_platform::programs::feed(git, input, TIME_LIMIT)?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii())));
        }
    }
    Ok(())
}
