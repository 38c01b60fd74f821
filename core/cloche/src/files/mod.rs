//! The guest's files.

mod task;

use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cloche_platform::machine::from_guest_bytes;
use cloche_protocol::files::{FileFacts, FileTask};
use cloche_protocol::frame::{Decoder, GUEST_LIMIT};
use cloche_protocol::window::CHUNK;
use cloche_workspace::{Spellings, exposed_by, real_path};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use self::task::{QUEUED_PIECES, Receiving, Sending, Task};
use crate::{Command, Error, ErrorCode, Result, Sandbox, blocking, invalid, quoted};

const READ_LIMIT: u64 = 64 << 20;
const COPY_LIMIT: u64 = 16 << 30;

/// Works on a sandbox's files, as its user. A relative path begins in the working directory. The image
/// needs no program for any of this.
#[derive(Clone, Debug)]
#[must_use]
pub struct Files<'a> {
    pub(crate) sandbox: &'a Sandbox,
    pub(crate) user: Option<String>,
    pub(crate) size_limit: Option<u64>,
}

/// What the guest says of a file. A link is not followed.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct FileInfo {
    /// The last part of its path. The guest chose it, so it may hold control characters.
    pub name: OsString,
    /// What it is.
    pub kind: FileKind,
    /// In bytes.
    pub size: u64,
    /// Its permissions, such as `0o644`.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When its contents last changed.
    pub modified: SystemTime,
    /// Where a link leads.
    pub target: Option<OsString>,
}

/// The kind of a [`FileInfo`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum FileKind {
    File,
    Folder,
    Link,
    Other,
}

impl Files<'_> {
    /// Works as this `USER[:GROUP]` instead.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// The most bytes that one call takes from the guest: by default 64 MiB into memory, else 16 GiB.
    pub fn size_limit(mut self, bytes: u64) -> Self {
        self.size_limit = Some(bytes);
        self
    }

    /// A file's contents.
    pub async fn read(&self, path: impl AsRef<OsStr>) -> Result<Vec<u8>> {
        self.collect(FileTask::Read, "read", path.as_ref()).await
    }

    /// Streams a file's contents, and gives their length.
    pub async fn read_to(&self, path: impl AsRef<OsStr>, sink: impl AsyncWrite + Unpin) -> Result<u64> {
        self.start(FileTask::Read, "read", path.as_ref())
            .await?
            .pour(sink, self.size_limit.unwrap_or(COPY_LIMIT))
            .await
    }

    /// Creates or overwrites a file, and any folders above it.
    pub async fn write(&self, path: impl AsRef<OsStr>, contents: impl AsRef<[u8]>) -> Result<()> {
        self.write_from(path, contents.as_ref()).await
    }

    /// The same, from a stream.
    pub async fn write_from(&self, path: impl AsRef<OsStr>, source: impl AsyncRead + Unpin) -> Result<()> {
        self.exchange(FileTask::Write, "write", path, source, tokio::io::sink(), 0).await
    }

    /// A folder's entries, by name.
    pub async fn list(&self, path: impl AsRef<OsStr>) -> Result<Vec<FileInfo>> {
        let mut entries = decode(self.collect(FileTask::List, "list", path.as_ref()).await?)?;
        entries.sort_by(|first, second| first.name.cmp(&second.name));
        // A caller may well join these names to a folder of its own.
        let is_a_name = |entry: &FileInfo| Path::new(&entry.name).file_name() == Some(&entry.name);
        if entries.iter().all(is_a_name) { Ok(entries) } else { Err(nonsense()) }
    }

    /// Facts about one path.
    pub async fn stat(&self, path: impl AsRef<OsStr>) -> Result<FileInfo> {
        decode(self.collect(FileTask::Stat, "look at", path.as_ref()).await?)?.pop().ok_or_else(nonsense)
    }

    /// Makes a folder, and any above it.
    pub async fn create_folder(&self, path: impl AsRef<OsStr>) -> Result<()> {
        self.collect(FileTask::MakeFolder, "create", path.as_ref()).await.map(drop)
    }

    /// Removes a file, a link or an empty folder.
    pub async fn remove(&self, path: impl AsRef<OsStr>) -> Result<()> {
        self.collect(FileTask::Remove, "remove", path.as_ref()).await.map(drop)
    }

    /// Removes a path, and all below it.
    pub async fn remove_all(&self, path: impl AsRef<OsStr>) -> Result<()> {
        self.collect(FileTask::RemoveAll, "remove", path.as_ref()).await.map(drop)
    }

    /// Copies a file or a tree to exactly the path `to`, adding to a folder that is there. Modes, times and
    /// links are kept; the copy belongs to the guest's user.
    pub async fn copy_in(&self, from: impl AsRef<Path>, to: impl AsRef<OsStr>) -> Result<()> {
        let from = self.host_path(from.as_ref())?;
        self.check_holds_no_secret(&from)?;
        let mut task = self.start(FileTask::Unpack, "copy to", to.as_ref()).await?;
        let mut stdin = task.stdin()?;
        let ((sender, mut pieces), root) = (mpsc::channel(QUEUED_PIECES), from.clone());
        let pack =
            blocking(move || cloche_tree::pack(&root, &mut BufWriter::with_capacity(CHUNK, Sending(sender))));
        let send = async move {
            while let Some(piece) = pieces.recv().await
                && stdin.write_all(&piece).await.is_ok()
            {}
        };
        match tokio::join!(pack, send).0? {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(host_failure("copy", &from, &error))
            }
            _ => task.pour(tokio::io::sink(), 0).await.map(drop),
        }
    }

    /// The same, out of the guest. No link is followed, and no set-id bit kept. All else is the guest's
    /// choice: do not copy over a folder whose files your machine runs. It fails at a name that the host's file
    /// system would take for another.
    pub async fn copy_out(&self, from: impl AsRef<OsStr>, to: impl AsRef<Path>) -> Result<()> {
        let (to, limit) = (self.host_path(to.as_ref())?, self.size_limit.unwrap_or(COPY_LIMIT));
        let (task, root) = (self.start(FileTask::Pack, "copy", from.as_ref()).await?, to.clone());
        let mut spellings = Spellings::new(&root);
        let mut check = move |depth, name: &[u8]| spellings.admit(depth, name).map_err(io::Error::other);
        let unpacked = task
            .feed(move |mut stream| cloche_tree::unpack_checked(&root, &mut stream, limit, &mut check))
            .await?;
        unpacked.map_err(|error| host_failure("copy to", &to, &error))
    }

    /// Gives `read` what has changed in a workspace under review.
    pub(crate) async fn changes<T: Send + 'static>(
        &self,
        root: &Path,
        ends_commands: bool,
        limit: Duration,
        read: impl FnOnce(Receiving) -> T + Send + 'static,
    ) -> Result<T> {
        let task = if ends_commands { FileTask::Changes } else { FileTask::ChangesSoFar };
        let command = self.command(task, root.as_os_str()).timeout(limit);
        let what = format!("read the changes to {}", quoted(root));
        Task::new(self.sandbox.spawn(command).await?, what).feed(read).await
    }

    /// Gives `read` the guest's root, as a tar archive.
    pub(crate) async fn archive_root<T: Send + 'static>(
        &self,
        read: impl FnOnce(Receiving) -> T + Send + 'static,
    ) -> Result<T> {
        self.start(FileTask::Archive, "archive", "/".as_ref()).await?.feed(read).await
    }

    /// Runs a task that reads all of `source` before it answers.
    pub(crate) async fn exchange(
        &self,
        task: FileTask,
        verb: &str,
        path: impl AsRef<OsStr>,
        mut source: impl AsyncRead + Unpin,
        sink: impl AsyncWrite + Unpin,
        limit: u64,
    ) -> Result<()> {
        let mut task = self.start(task, verb, path.as_ref()).await?;
        let mut stdin = task.stdin()?;
        let sent = tokio::io::copy(&mut source, &mut stdin).await;
        drop(stdin);
        task.pour(sink, limit).await?;
        sent.map(drop).map_err(|error| Error::io("read what was to be written", error))
    }

    pub(crate) async fn make_executable(&self, path: impl AsRef<OsStr>) -> Result<()> {
        self.collect(FileTask::MakeExecutable, "change the mode of", path.as_ref()).await.map(drop)
    }

    /// Ends every command, gently at first.
    pub(crate) async fn settle(&self) -> Result<()> {
        let command = self.command(FileTask::Settle, "/".as_ref()).timeout(Duration::from_secs(600));
        self.sandbox.exec(command).await.map(drop)
    }

    async fn collect(&self, task: FileTask, verb: &str, path: &OsStr) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.start(task, verb, path).await?.pour(&mut bytes, self.size_limit.unwrap_or(READ_LIMIT)).await?;
        Ok(bytes)
    }

    async fn start(&self, task: FileTask, verb: &str, path: &OsStr) -> Result<Task> {
        let command = self.command(task, path);
        Ok(Task::new(self.sandbox.spawn(command).await?, format!("{verb} {}", quoted(path))))
    }

    fn command(&self, task: FileTask, path: &OsStr) -> Command {
        let mut command = self.user.iter().fold(Command::new([path]).stdin_piped(), Command::user);
        command.task = Some(task);
        // The guest may have removed the working directory.
        if Path::new(path).has_root() { command.current_dir("/") } else { command }
    }

    fn check_holds_no_secret(&self, source: &Path) -> Result<()> {
        let files = self.sandbox.secret_files().clone();
        let hidden: Vec<_> = cloche_platform::files::data_folder().into_iter().chain(files).collect();
        match exposed_by(&real_path(source), &hidden) {
            None => Ok(()),
            Some(path) => Err(invalid(
                format!(
                    "a copy of {} would expose {}, which is cloche's data or a secret",
                    quoted(source),
                    quoted(path)
                ),
                "copy a smaller folder",
            )),
        }
    }

    /// The guest could swap a part of such a path for a link.
    fn host_path(&self, path: &Path) -> Result<PathBuf> {
        let path = std::path::absolute(path).map_err(|error| host_failure("use", path, &error))?;
        if self.sandbox.reach().can_write(&path) {
            return Err(invalid(
                format!("{} is in a folder that the guest can write to", quoted(path)),
                "copy it with a command in the guest",
            ));
        }
        Ok(path)
    }
}

fn decode(bytes: Vec<u8>) -> Result<Vec<FileInfo>> {
    let mut decoder = Decoder::new(GUEST_LIMIT);
    *decoder.space() = bytes;
    std::iter::from_fn(|| decoder.decode().transpose())
        .map(|facts| facts.map(FileInfo::from_facts).map_err(|_| nonsense()))
        .collect()
}

impl FileInfo {
    fn from_facts(FileFacts { name, mode, size, owner: (uid, gid), modified, target }: FileFacts) -> Self {
        let kinds = [(0o10, FileKind::File), (0o04, FileKind::Folder), (0o12, FileKind::Link)];
        let kind =
            kinds.into_iter().find(|(bits, _)| mode >> 12 == *bits).map_or(FileKind::Other, |(_, kind)| kind);
        let since_epoch = Duration::new(modified.0.max(0) as u64, modified.1 % 1_000_000_000);
        let modified = SystemTime::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(SystemTime::UNIX_EPOCH);
        let (name, target) = (from_guest_bytes(&name), target.map(|target| from_guest_bytes(&target)));
        Self { name, kind, size, mode: mode & 0o7777, uid, gid, modified, target }
    }
}

fn nonsense() -> Error {
    Error::new(
        ErrorCode::GuestMisbehaved,
        "the guest's account of its files makes no sense",
        "trust nothing that this sandbox produced",
    )
}

fn host_failure(verb: &str, path: &Path, error: &io::Error) -> Error {
    Error::new(
        ErrorCode::Io,
        format!("cannot {verb} {}: {error}", quoted(path)),
        "check that path on this machine, and `size_limit`",
    )
}
