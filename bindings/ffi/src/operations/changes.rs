//! Change sets: what a guest did to a workspace under review.

use std::path::PathBuf;

use cloche::{ChangeSets, Error, ErrorCode, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandbox::Held;
use super::{all, text};
use crate::call::{Call, blocking};
use crate::wire::{Nothing, Path};

const DIFF_LIMIT: usize = 64 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OneSet {
    id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewestFor {
    folder: Path,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// Only what is at and below these, relative to the workspace. With an empty list, nothing.
    paths: Option<Vec<String>>,
    /// Colours it for a terminal.
    color: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffSet {
    id: String,
    /// Only what is at and below these, relative to the workspace. With an empty list, nothing.
    paths: Option<Vec<String>>,
    /// Colours it for a terminal.
    color: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    /// Only what is at and below these, relative to the workspace. With an empty list, nothing.
    paths: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplySet {
    id: String,
    /// Only what is at and below these, relative to the workspace. With an empty list, nothing.
    paths: Option<Vec<String>>,
}

/// What one sandbox changed in its copy of a workspace.
#[derive(JsonSchema, Serialize)]
pub struct ChangeSet {
    /// That of the sandbox.
    id: String,
    /// The folder that it is for.
    workspace: String,
    /// RFC 3339, in UTC.
    created: String,
    /// Whether all that was pending has been applied.
    is_applied: bool,
    /// Whether the guest made commits.
    has_commits: bool,
    /// The git bundle of those commits. The guest wrote it.
    bundle: Option<String>,
    /// What the guest did that is not in it, and why: a sentence each, safe to print.
    not_kept: Vec<String>,
}

/// One changed path.
#[derive(JsonSchema, Serialize)]
pub struct PathChange {
    /// Relative to the workspace. The guest chose it, so it may hold control characters.
    path: String,
    kind: ChangeKind,
    standing: Standing,
    /// Whether it is only a folder that comes or goes.
    is_folder: bool,
    /// Why it is left out.
    reason: Option<String>,
}

/// What happened to a path.
#[derive(JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
enum ChangeKind {
    Added,
    Modified,
    Removed,
}

/// What `apply` does with a change.
#[derive(JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
enum Standing {
    /// It is applied.
    Pending,
    /// `.gitignore` covers it, so it is applied only when named.
    Ignored,
    /// It is never applied.
    LeftOut,
}

/// What an apply or an undo did.
#[derive(Default, JsonSchema, Serialize)]
pub struct Applied {
    /// The files and links that it wrote or removed.
    changed: usize,
    /// Paths that were left alone, as they have changed on the host since.
    conflicts: Vec<String>,
    /// Those of the chosen changes that are never applied.
    left_out: Vec<PathChange>,
}

/// A protected path that is new or changed. Look at it before you run anything there.
#[derive(JsonSchema, Serialize)]
pub struct ProtectedChange {
    /// On the host. The guest may have chosen it.
    path: String,
    /// The path and what happened to it, safe to print.
    message: String,
}

pub async fn of_sandbox(call: &mut Call, _: Nothing) -> Result<Option<ChangeSet>> {
    let Some(set) = own_set(call)? else { return Ok(None) };
    get(call, OneSet { id: set.id }).await.map(Some)
}

pub async fn diff_of_sandbox(call: &mut Call, Diff { paths, color }: Diff) -> Result<String> {
    let Some(set) = own_set(call)? else { return Ok(String::new()) };
    diff(call, DiffSet { id: set.id, paths, color }).await
}

pub async fn apply_of_sandbox(call: &mut Call, Apply { paths }: Apply) -> Result<Applied> {
    let Some(set) = own_set(call)? else { return Ok(Applied::default()) };
    apply(call, ApplySet { id: set.id, paths }).await
}

pub async fn protected(call: &mut Call, _: Nothing) -> Result<Vec<ProtectedChange>> {
    Ok(all(&call.target::<Held>()?.remains()?.protected_changes))
}

pub async fn list(_: &mut Call, _: Nothing) -> Result<Vec<ChangeSet>> {
    blocking(|| ChangeSets::open()?.list()).await.map(all)
}

pub async fn get(_: &mut Call, OneSet { id }: OneSet) -> Result<ChangeSet> {
    blocking(move || ChangeSets::open()?.get(&id)).await.map(ChangeSet::from)
}

pub async fn newest_for(_: &mut Call, NewestFor { folder }: NewestFor) -> Result<ChangeSet> {
    let folder = std::path::absolute(folder.0).map_err(|error| Error::io("find that folder", error))?;
    blocking(move || ChangeSets::open()?.newest_for(&folder)).await.map(ChangeSet::from)
}

pub async fn paths(_: &mut Call, OneSet { id }: OneSet) -> Result<Vec<PathChange>> {
    blocking(move || ChangeSets::open()?.get(&id)?.changes().map(all)).await
}

pub async fn diff(_: &mut Call, DiffSet { id, paths, color }: DiffSet) -> Result<String> {
    with_chosen(id, paths, move |set, paths| {
        let mut diff = String::new();
        set.diff(paths, color == Some(true), |piece| {
            if diff.len() + piece.len() > DIFF_LIMIT {
                let hint = "ask for some of its `paths`, or run `cloche diff`";
                return Err(Error::new(ErrorCode::LimitReached, "the diff is larger than 64 MiB", hint));
            }
            diff.push_str(piece);
            Ok(())
        })?;
        Ok(diff)
    })
    .await
}

pub async fn apply(_: &mut Call, ApplySet { id, paths }: ApplySet) -> Result<Applied> {
    with_chosen(id, paths, |set, paths| cloche::apply(set, paths).map(Applied::from)).await
}

pub async fn undo(_: &mut Call, ApplySet { id, paths }: ApplySet) -> Result<Applied> {
    with_chosen(id, paths, |set, paths| set.undo(paths).map(Applied::from)).await
}

pub async fn remove(_: &mut Call, OneSet { id }: OneSet) -> Result<()> {
    blocking(move || ChangeSets::open()?.remove(&id)).await
}

pub async fn prune(_: &mut Call, _: Nothing) -> Result<u64> {
    blocking(|| ChangeSets::open()?.prune()).await
}

fn own_set(call: &Call) -> Result<Option<cloche::ChangeSet>> {
    Ok(call.target::<Held>()?.remains()?.change_set.clone())
}

/// To the library no path means all. Here a list that was filtered down to nothing must not mean that.
async fn with_chosen<T: Default + Send + 'static>(
    id: String,
    paths: Option<Vec<String>>,
    work: impl FnOnce(&cloche::ChangeSet, &[PathBuf]) -> Result<T> + Send + 'static,
) -> Result<T> {
    blocking(move || match (ChangeSets::open()?.get(&id)?, paths) {
        (_, Some(paths)) if paths.is_empty() => Ok(T::default()),
        (set, paths) => work(&set, &all(paths.unwrap_or_default())),
    })
    .await
}

impl From<cloche::ChangeSet> for ChangeSet {
    fn from(set: cloche::ChangeSet) -> Self {
        let bundle = set.bundle().map(text);
        let cloche::ChangeSet { id, workspace, created, is_applied, has_commits, not_kept, .. } = set;
        Self { id, workspace: text(workspace), created, is_applied, has_commits, bundle, not_kept }
    }
}

impl From<&cloche::ProtectedChange> for ProtectedChange {
    fn from(change: &cloche::ProtectedChange) -> Self {
        Self { path: text(&change.path), message: change.to_string() }
    }
}

impl From<cloche::PathChange> for PathChange {
    fn from(change: cloche::PathChange) -> Self {
        let kind = match change.kind {
            cloche::ChangeKind::Added => ChangeKind::Added,
            cloche::ChangeKind::Modified => ChangeKind::Modified,
            cloche::ChangeKind::Removed => ChangeKind::Removed,
        };
        let (standing, reason) = match &change.standing {
            cloche::Standing::Pending => (Standing::Pending, None),
            cloche::Standing::Ignored(_) => (Standing::Ignored, None),
            cloche::Standing::LeftOut(why) => (Standing::LeftOut, Some(why.clone())),
            _ => (Standing::LeftOut, Some("it is too large, or a link that leads out".into())),
        };
        Self { path: text(&change.path), kind, standing, is_folder: change.is_folder(), reason }
    }
}

impl From<cloche::Applied> for Applied {
    fn from(cloche::Applied { changed, conflicts, left_out, .. }: cloche::Applied) -> Self {
        Self { changed, conflicts: conflicts.iter().map(text).collect(), left_out: all(left_out) }
    }
}
