//! The guest's files.

use std::time::UNIX_EPOCH;

use cloche::{Files, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, duplex};

use super::sandbox::using;
use super::{all, text};
use crate::call::Call;
use crate::wire::{Bytes, Path, Text};
use crate::{Event, Kind};

const PIPE: usize = 256 << 10;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct File {
    /// A relative path begins in the working directory.
    path: String,
    /// Works as this `USER[:GROUP]`, and not as the sandbox's.
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// A relative path begins in the working directory.
    path: String,
    /// Works as this `USER[:GROUP]`, and not as the sandbox's.
    user: Option<String>,
    /// The most bytes to take from the guest: by default 64 MiB into memory, and 16 GiB as a stream.
    size_limit: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// A relative path begins in the working directory.
    path: String,
    contents: Bytes,
    /// Works as this `USER[:GROUP]`, and not as the sandbox's.
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyIn {
    host: Path,
    guest: String,
    /// Works as this `USER[:GROUP]`, and not as the sandbox's.
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyOut {
    guest: String,
    host: Path,
    /// Works as this `USER[:GROUP]`, and not as the sandbox's.
    user: Option<String>,
    /// The most bytes to take from the guest. By default 16 GiB.
    size_limit: Option<u64>,
}

/// What the guest says of a file.
#[derive(JsonSchema, Serialize)]
pub struct FileInfo {
    /// The last part of its path. The guest chose it, so it may hold control characters.
    name: String,
    kind: FileKind,
    /// In bytes.
    size: u64,
    /// Its permissions, such as octal 644.
    mode: u32,
    uid: u32,
    gid: u32,
    /// In seconds since 1970.
    modified: f64,
    /// Where a link leads.
    target: Option<String>,
}

/// What a path is.
#[derive(JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
enum FileKind {
    File,
    Folder,
    Link,
    Other,
}

pub async fn read(call: &mut Call, Read { path, user, size_limit }: Read) -> Result<Bytes> {
    let contents = with_files(call, user, size_limit, async |files| files.read(path).await).await?;
    Ok(call.attach(contents))
}

pub async fn read_text(call: &mut Call, request: Read) -> Result<Text> {
    read(call, request).await.map(|bytes| Text(bytes.0))
}

pub async fn write(call: &mut Call, Write { path, contents, user }: Write) -> Result<()> {
    let contents = call.received(contents)?.to_vec();
    with_files(call, user, None, async |files| files.write(path, contents).await).await
}

pub async fn reader(call: &mut Call, Read { path, user, size_limit }: Read) -> Result<()> {
    let (sink, mut source) = duplex(PIPE);
    let pass_on = async {
        loop {
            let mut piece = Vec::with_capacity(PIPE);
            let Ok(1..) = source.read_buf(&mut piece).await else { break };
            piece.shrink_to_fit();
            call.shared.events.send(Event::data(Kind::Stdout, piece)).await;
        }
    };
    let read = with_files(call, user, size_limit, async |files| files.read_to(path, sink).await);
    tokio::join!(read, pass_on).0.map(drop)
}

pub async fn writer(call: &mut Call, File { path, user }: File) -> Result<()> {
    let (sink, source) = duplex(PIPE);
    let input = call.pour_input(Some(sink));
    tokio::select! {
        written = with_files(call, user, None, async |files| files.write_from(path, source).await) => written,
        never = async { input.await; std::future::pending().await } => never,
    }
}

pub async fn list(call: &mut Call, Read { path, user, size_limit }: Read) -> Result<Vec<FileInfo>> {
    with_files(call, user, size_limit, async |files| files.list(path).await).await.map(all)
}

pub async fn stat(call: &mut Call, File { path, user }: File) -> Result<FileInfo> {
    with_files(call, user, None, async |files| files.stat(path).await).await.map(FileInfo::from)
}

pub async fn create_folder(call: &mut Call, File { path, user }: File) -> Result<()> {
    with_files(call, user, None, async |files| files.create_folder(path).await).await
}

pub async fn remove(call: &mut Call, File { path, user }: File) -> Result<()> {
    with_files(call, user, None, async |files| files.remove(path).await).await
}

pub async fn remove_all(call: &mut Call, File { path, user }: File) -> Result<()> {
    with_files(call, user, None, async |files| files.remove_all(path).await).await
}

pub async fn copy_in(call: &mut Call, CopyIn { host, guest, user }: CopyIn) -> Result<()> {
    with_files(call, user, None, async |files| files.copy_in(host.0, guest).await).await
}

pub async fn copy_out(call: &mut Call, CopyOut { guest, host, user, size_limit }: CopyOut) -> Result<()> {
    with_files(call, user, size_limit, async |files| files.copy_out(guest, host.0).await).await
}

async fn with_files<T>(
    call: &Call,
    user: Option<String>,
    size_limit: Option<u64>,
    work: impl AsyncFnOnce(&Files<'_>) -> Result<T>,
) -> Result<T> {
    using(call, async move |sandbox| {
        let files = size_limit
            .into_iter()
            .fold(user.into_iter().fold(sandbox.files(), Files::user), Files::size_limit);
        work(&files).await
    })
    .await
}

impl From<cloche::FileInfo> for FileInfo {
    fn from(
        cloche::FileInfo { name, kind, size, mode, uid, gid, modified, target, .. }: cloche::FileInfo,
    ) -> Self {
        let kind = match kind {
            cloche::FileKind::File => FileKind::File,
            cloche::FileKind::Folder => FileKind::Folder,
            cloche::FileKind::Link => FileKind::Link,
            cloche::FileKind::Other => FileKind::Other,
        };
        let modified = modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        // A hostile size must not overflow a language's signed integer.
        Self {
            name: text(name),
            kind,
            size: size.min(i64::MAX as u64),
            mode,
            uid,
            gid,
            modified,
            target: target.map(text),
        }
    }
}
