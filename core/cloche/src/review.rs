//! A workspace under review: taking its changes from the guest, and giving its commits to git.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use cloche_protocol::agent::COPY_PATH;
use cloche_workspace::review::{Applied, ChangeSet, Copy, Review};

use crate::programs::Reach;
use crate::{Command, Error, ErrorCode, Result, Sandbox, quoted};

const BUNDLE_LIMIT: usize = 1 << 30;
const REF_LIMIT: usize = 1000;
const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// A workspace whose guest is running.
pub(crate) struct UnderReview {
    pub review: Review,
    pub copy: Copy,
}

impl UnderReview {
    /// It ends every command in the guest. The files are kept even if the commits cannot be.
    pub async fn collect(self, sandbox: &Sandbox) -> (Option<ChangeSet>, Result<()>) {
        let (root, id) = (self.review.root().to_owned(), sandbox.info().id.clone());
        let (commits, bundled) = bundle(sandbox, &root)
            .await
            .map_or_else(|error| (Vec::new(), Err(error)), |commits| (commits, Ok(())));
        let collect = move |mut stream| self.review.collect(&id, &self.copy, &mut stream, &commits);
        match sandbox.files().user("0").changes(&root, TIME_LIMIT, collect).await.flatten() {
            Ok(set) => (set, bundled),
            Err(error) => (None, Err(error)),
        }
    }
}

/// The commits that the copy did not have. Without git in the guest, or a repository, there are none.
async fn bundle(sandbox: &Sandbox, root: &Path) -> Result<Vec<u8>> {
    let git = async |folder: &Path, arguments: &[&str], input: Vec<u8>| {
        let command =
            Command::new(["git", "--git-dir=.git"].iter().chain(arguments)).current_dir(folder).stdin(input);
        sandbox
            .exec(command.env("LC_ALL", "C").user("0").timeout(TIME_LIMIT).output_limit(BUNDLE_LIMIT))
            .await
    };
    // A commit leaves new objects, and starting git is slow in an emulated guest.
    if sandbox
        .files()
        .user("0")
        .stat(format!("{}/.git/objects", cloche_protocol::agent::CHANGES_PATH))
        .await
        .is_err()
    {
        return Ok(Vec::new());
    }
    let known = match git(COPY_PATH.as_ref(), &["rev-list", "--no-walk", "--all"], Vec::new()).await {
        Err(error) if matches!(error.code(), ErrorCode::CommandNotFound | ErrorCode::CommandFailed) => {
            return Ok(Vec::new());
        }
        known => known?.stdout_text().lines().map(|commit| format!("^{commit}\n")).collect::<String>(),
    };
    let has_head = git(root, &["rev-parse", "--verify", "HEAD"], Vec::new()).await?.status.success();
    let arguments =
        ["bundle", "create", "--quiet", "-", "--branches", "--tags", "--glob=refs/stas[h]", "--stdin"];
    let made = git(root, &arguments, (known + if has_head { "HEAD\n" } else { "" }).into()).await?;
    if made.status.success() {
        return Ok(made.stdout);
    }
    if made.stderr_text().contains("empty bundle") {
        return Ok(Vec::new());
    }
    Err(Error::new(
        ErrorCode::Io,
        format!(
            "the guest's git could not pack its commits: {}",
            cloche_policy::printable(made.stderr.trim_ascii(), 400)
        ),
        "they are lost; the changes to files were kept, and `cloche changes ls` lists them",
    ))
}

/// Applies a change set: all that is pending, with its commits, or else all at and below `paths`,
/// which are relative to the workspace. It blocks.
pub fn apply(set: &ChangeSet, paths: &[PathBuf]) -> Result<Applied> {
    set.apply_with(paths, |bundle| {
        if !set.workspace.join(".git").exists() {
            return Ok(false);
        }
        take_commits(set, bundle).map(|()| true).map_err(|error| {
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
fn take_commits(set: &ChangeSet, bundle: &Path) -> io::Result<()> {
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
    for (arguments, input) in
        [(&["index-pack", "--stdin", "--fix-thin", "--strict"][..], pack), (&["update-ref", "--stdin"], list)]
    {
        let mut git = std::process::Command::new(
            reach.find_program("git").ok_or_else(|| io::Error::other("git is not on PATH"))?,
        );
        git.args(["--git-dir=.git", "-c", "core.hooksPath=/dev/null"])
            .args(arguments)
            .current_dir(&set.workspace);
        let output = git.stdin(input).stdout(Stdio::null()).output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii())));
        }
    }
    Ok(())
}
