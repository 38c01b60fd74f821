//! Detached sandboxes, and their snapshots.

use cloche::{
    BackgroundProcess, Contents, Result, Sandbox, SandboxStats, Sandboxes, Snapshots, StoredSandbox,
    StoredSnapshot,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::changes::{ChangeSet, ProtectedChange};
use super::sandbox::{Created, Named, using};
use super::{all, text};
use crate::call::Call;
use crate::wire::{Bytes, Nothing, Path, Text};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct End {
    name: String,
    /// At once, even if it is stuck, and without taking its workspace's changes.
    force: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    name: String,
    /// The copies' names.
    new_names: Vec<String>,
    /// Copies its disk alone, and boots that.
    disk_only: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TakeSnapshot {
    /// The detached sandbox's name.
    sandbox: String,
    /// The snapshot's.
    name: String,
    /// Leaves its memory out.
    disk_only: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportSnapshot {
    name: String,
    file: Path,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportSnapshot {
    file: Path,
    /// By default the name that it had.
    name: Option<String>,
}

/// What a sandbox left when it was stopped or removed.
#[derive(JsonSchema, Serialize)]
pub struct Stopped {
    /// What it has changed in a workspace under review.
    change_set: Option<ChangeSet>,
    /// The protected paths in its writable folders that are new or changed.
    protected_changes: Vec<ProtectedChange>,
}

/// The last mebibyte that a background process wrote.
#[derive(JsonSchema, Serialize)]
pub struct RecentOutput {
    /// As text, with what is not UTF-8 replaced.
    stdout: Text,
    /// Likewise.
    stderr: Text,
    /// Exactly what it wrote to stdout.
    stdout_bytes: Bytes,
    /// Exactly what it wrote to stderr.
    stderr_bytes: Bytes,
}

pub async fn connect(call: &mut Call, Named { name }: Named) -> Result<Created> {
    Ok(Created::of(call, Sandbox::connect(&name).await?))
}

pub async fn pause(call: &mut Call, _: Nothing) -> Result<()> {
    using(call, async |sandbox| sandbox.pause().await).await
}

pub async fn resume(call: &mut Call, _: Nothing) -> Result<()> {
    using(call, async |sandbox| sandbox.resume().await).await
}

pub async fn processes(call: &mut Call, _: Nothing) -> Result<Vec<BackgroundProcess>> {
    using(call, async |sandbox| sandbox.processes().await).await
}

pub async fn recent_output(call: &mut Call, Named { name }: Named) -> Result<RecentOutput> {
    let pieces = using(call, async move |sandbox| sandbox.recent_output(&name).await).await?;
    let [stdout_bytes, stderr_bytes] = [cloche::Channel::Stdout, cloche::Channel::Stderr].map(|wanted| {
        call.attach(
            pieces
                .iter()
                .filter(|(channel, _)| *channel == wanted)
                .flat_map(|(_, bytes)| bytes)
                .copied()
                .collect(),
        )
    });
    Ok(RecentOutput {
        stdout: Text(stdout_bytes.0),
        stderr: Text(stderr_bytes.0),
        stdout_bytes,
        stderr_bytes,
    })
}

pub async fn list(_: &mut Call, _: Nothing) -> Result<Vec<StoredSandbox>> {
    Sandboxes::list().await
}

pub async fn inspect(_: &mut Call, Named { name }: Named) -> Result<StoredSandbox> {
    Sandboxes::inspect(&name).await
}

pub async fn stats(_: &mut Call, Named { name }: Named) -> Result<SandboxStats> {
    Sandboxes::stats(&name).await
}

pub async fn log_file(_: &mut Call, Named { name }: Named) -> Result<String> {
    Sandboxes::log_file(&name).map(text)
}

pub async fn start(_: &mut Call, Named { name }: Named) -> Result<()> {
    Sandboxes::start(&name).await.map(drop)
}

pub async fn stop(_: &mut Call, End { name, force }: End) -> Result<Stopped> {
    if force == Some(true) { Sandboxes::kill(&name).await } else { Sandboxes::stop(&name).await }
        .map(Into::into)
}

pub async fn remove(_: &mut Call, End { name, force }: End) -> Result<Stopped> {
    if force == Some(true) { Sandboxes::discard(&name).await } else { Sandboxes::remove(&name).await }
        .map(Into::into)
}

pub async fn changes(_: &mut Call, Named { name }: Named) -> Result<Option<ChangeSet>> {
    Ok(Sandboxes::changes(&name).await?.map(Into::into))
}

pub async fn fork(_: &mut Call, Fork { name, new_names, disk_only }: Fork) -> Result<()> {
    Sandboxes::fork(&name, &new_names, contents(disk_only)).await.map(drop)
}

pub async fn take_snapshot(
    _: &mut Call,
    TakeSnapshot { sandbox, name, disk_only }: TakeSnapshot,
) -> Result<StoredSnapshot> {
    Snapshots::create(&sandbox, &name, contents(disk_only)).await
}

pub async fn list_snapshots(_: &mut Call, _: Nothing) -> Result<Vec<StoredSnapshot>> {
    Snapshots::list().await
}

pub async fn remove_snapshot(_: &mut Call, Named { name }: Named) -> Result<()> {
    Snapshots::remove(&name).await
}

pub async fn export_snapshot(_: &mut Call, ExportSnapshot { name, file }: ExportSnapshot) -> Result<()> {
    Snapshots::export(&name, file.0).await
}

pub async fn import_snapshot(
    _: &mut Call,
    ImportSnapshot { file, name }: ImportSnapshot,
) -> Result<StoredSnapshot> {
    Snapshots::import(file.0, name.as_deref()).await
}

fn contents(disk_only: Option<bool>) -> Contents {
    if disk_only == Some(true) { Contents::DiskOnly } else { Contents::All }
}

impl From<cloche::Stopped> for Stopped {
    fn from(stopped: cloche::Stopped) -> Self {
        Self {
            change_set: stopped.change_set.map(Into::into),
            protected_changes: all(&stopped.protected_changes),
        }
    }
}
