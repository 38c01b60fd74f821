//! Starts, stops and removes detached sandboxes, and takes their changes.

use std::path::PathBuf;
use std::sync::Arc;

use cloche_platform::random;
use cloche_protocol::detached::Question;
use cloche_workspace::review::Copy;

use super::parts::{CHANGES_PIN, COPY};
use super::start::{self, LOG};
use super::store::{Place, Record, Turn};
use super::summary::{self, SandboxStats, StoredSandbox};
use crate::review::UnderReview;
use crate::{ChangeSet, ChangeSets, Error, ErrorCode, ProtectedChange, Result, Sandbox, blocking, invalid};

/// The user's detached sandboxes. Any number of programs may work on them at once.
#[derive(Clone, Copy, Debug)]
pub struct Sandboxes;

/// What a sandbox left when it was stopped or removed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stopped {
    /// What it has changed in a workspace under review, if anything.
    pub change_set: Option<ChangeSet>,
    /// The protected paths in its writable folders that are new or changed.
    pub protected_changes: Vec<ProtectedChange>,
}

impl Sandboxes {
    /// By name. It asks no supervisor, so a stuck one does not hold it up.
    pub async fn list() -> Result<Vec<StoredSandbox>> {
        let taken =
            || Ok(Place::all()?.iter().filter(|place| place.is_taken()).map(summary::for_listing).collect());
        blocking(taken).await?
    }

    /// One of them.
    pub async fn inspect(name: &str) -> Result<StoredSandbox> {
        let place = Place::named(name)?;
        blocking(move || summary::of(&place)).await?
    }

    /// What it takes of this machine.
    pub async fn stats(name: &str) -> Result<SandboxStats> {
        let place = Place::named(name)?;
        blocking(move || summary::stats(&place)).await?
    }

    /// The file of its decision log.
    pub fn log_file(name: &str) -> Result<PathBuf> {
        let place = Place::named(name)?;
        Ok(place.record()?.settings.log.unwrap_or(place.folder.join(LOG)))
    }

    /// Boots it on its disk, unless it is running, and connects. Its secrets, and the variables that it is
    /// passed, are read again, as this process finds them.
    pub async fn start(name: &str) -> Result<Sandbox> {
        let turn = turn(name).await?;
        match Sandbox::connect(name).await {
            Err(error) if error.code() == ErrorCode::SandboxStopped => start::restart(turn).await,
            connected => connected,
        }
    }

    /// Gives its processes SIGTERM and five seconds, takes its changes, and ends it. Its disk stays.
    pub async fn stop(name: &str) -> Result<Stopped> {
        let turn = turn(name).await?;
        let change_set = wind_up(&turn).await?;
        blocking(move || Stopped { change_set, protected_changes: turn.take_protected_changes() }).await
    }

    /// Ends it at once, even if it is stuck, as a power cut would. Its disk stays.
    pub async fn kill(name: &str) -> Result<Stopped> {
        let place = Place::named(name)?;
        blocking(move || {
            // Before its turn, which a command that waits for a stuck supervisor may hold.
            place.record().and_then(|_| place.kill())?;
            Ok(Stopped { change_set: None, protected_changes: place.turn()?.take_protected_changes() })
        })
        .await?
    }

    /// Ends it, and removes it with its disk. What it changed in a workspace under review is kept as a change
    /// set; if that cannot be done, it is not removed.
    pub async fn remove(name: &str) -> Result<Stopped> {
        let settings = Place::named(name)?.record()?.settings;
        if !settings.is_under_review() {
            // Its processes get their time only if what they write outlasts it, and it answers.
            if let (true, Ok(sandbox)) = (settings.writes_to_host(), Sandbox::connect(name).await) {
                let _ = sandbox.connection().ask(Question::Stop).await;
            }
            return Self::discard(name).await;
        }
        let turn = turn(name).await?;
        let change_set = wind_up(&turn).await?;
        if !turn.place.record()?.is_collected {
            return Err(uncollected(name));
        }
        blocking(move || {
            let protected_changes = turn.take_protected_changes();
            turn.remove()?;
            Ok(Stopped { change_set, protected_changes })
        })
        .await?
    }

    /// Ends it at once, and removes it with all that it has changed.
    pub async fn discard(name: &str) -> Result<Stopped> {
        let place = Place::named(name)?;
        blocking(move || {
            if !place.is_taken() {
                place.clear_leftover();
                return Err(place.unusable(std::io::ErrorKind::NotFound.into()));
            }
            place.kill()?;
            let turn = place.turn()?;
            // Another command may have started it meanwhile.
            let protected_changes = place.kill().map(|()| turn.take_protected_changes())?;
            turn.remove().map(|_| Stopped { change_set: None, protected_changes })
        })
        .await?
    }

    /// What it has changed in its workspace under review, as a change set. A running sandbox goes on running.
    pub async fn changes(name: &str) -> Result<Option<ChangeSet>> {
        let turn = turn(name).await?;
        let record = turn.place.record()?;
        if !record.settings.is_under_review() {
            let hint = "create it with `-w DIR`; for other files there is `cloche cp`";
            return Err(invalid(format!("the sandbox `{name}` has no workspace under review"), hint));
        }
        let set = match Sandbox::connect(name).await {
            Ok(sandbox) => {
                sandbox.check_is_awake()?;
                collect(&turn, &sandbox, under_review(&turn).await?, false).await?
            }
            Err(error) if error.code() != ErrorCode::SandboxStopped => return Err(error),
            Err(_) if record.is_collected => latest(&record),
            Err(_) => return Err(uncollected(name)),
        };
        blocking(move || {
            let mut amendment = turn.place.amend()?;
            amendment.record.seen = amendment.record.change_sets.last().cloned();
            amendment.save().map(|()| set)
        })
        .await?
    }

    /// The latest change set, unless [`changes`](Self::changes) last gave another. `None` if there were no changes.
    #[doc(hidden)]
    pub fn changes_as_seen(name: &str) -> Result<Option<ChangeSet>> {
        let (record, hint) =
            (Place::named(name)?.record()?, format!("look at them first: `cloche diff {name}`"));
        match latest(&record) {
            None if record.change_sets.last().is_some_and(String::is_empty) => Ok(None),
            None => Err(invalid(format!("no changes have been taken from the sandbox `{name}`"), hint)),
            Some(set) if record.seen.is_some_and(|seen| seen != set.id) => {
                Err(invalid(format!("the sandbox `{name}` made more changes after its last `diff`"), hint))
            }
            set => Ok(set),
        }
    }

    /// Removes what killed commands left. Gives the bytes freed, and blocks.
    pub fn prune() -> Result<u64> {
        Ok(Place::all()?.iter().map(Place::clear_leftover).sum())
    }
}

pub async fn turn(name: &str) -> Result<Arc<Turn>> {
    let place = Place::named(name)?;
    blocking(move || place.record().and_then(|_| place.turn()).map(Arc::new)).await?
}

/// If its changes cannot be taken, it is left running.
async fn wind_up(turn: &Arc<Turn>) -> Result<Option<ChangeSet>> {
    let record = turn.place.record()?;
    let sandbox = match Sandbox::connect(&turn.place.name).await {
        Err(error) if error.code() == ErrorCode::SandboxStopped => {
            return Ok(latest(&record).filter(|_| record.is_collected));
        }
        connected => connected?,
    };
    let mut change_set = None;
    if record.settings.is_under_review() {
        let workspace = under_review(turn).await?;
        sandbox.connection().ask(Question::Reserve).await?;
        sandbox.resume().await?;
        sandbox.files().user("0").settle().await?;
        change_set = collect(turn, &sandbox, workspace, true).await?;
    }
    // However it ends, it has stopped.
    let _ = sandbox.connection().ask(Question::Stop).await;
    let turn = turn.clone();
    blocking(move || {
        turn.place.kill()?;
        let mut amendment = turn.place.amend()?;
        amendment.record.is_collected = true;
        amendment.save().map(|()| change_set)
    })
    .await?
}

async fn under_review(turn: &Turn) -> Result<UnderReview> {
    let place = turn.place.clone();
    blocking(move || {
        let record = place.record()?;
        let copy = Copy::kept_in(&place.folder.join(COPY)).map_err(|error| place.unusable(error))?;
        let (review, sets) = (record.settings.builder().into_review()?, ChangeSets::open()?);
        let earlier = record.change_sets.iter().filter_map(|id| sets.get(id).ok()).collect();
        Ok(UnderReview { review, copy, earlier })
    })
    .await?
}

async fn collect(
    turn: &Arc<Turn>,
    sandbox: &Sandbox,
    workspace: UnderReview,
    is_last: bool,
) -> Result<Option<ChangeSet>> {
    let (set, outcome) = workspace.collect(sandbox, random::id()?, is_last).await;
    if set.is_none() {
        outcome.clone()?;
    }
    let turn = turn.clone();
    let set = blocking(move || {
        match (set, latest(&turn.place.record()?)) {
            // Looking twice makes no second change set.
            (Some(set), Some(last)) if set.repeats(&last) => {
                ChangeSets::open()?.remove(&set.id).map(|()| Some(last))
            }
            (set, _) => {
                let pin =
                    |set: &ChangeSet| set.pin(&turn.place.folder.join(format!("{CHANGES_PIN}{}", set.id)));
                set.iter().try_for_each(pin).map_err(|error| turn.place.unusable(error))?;
                let mut amendment = turn.place.amend()?;
                amendment.record.note_change_set(set.as_ref().map(|set| set.id.clone()));
                amendment.save().map(|()| set)
            }
        }
    })
    .await??;
    outcome.map(|()| set)
}

/// It may have been removed since.
pub(super) fn latest(record: &Record) -> Option<ChangeSet> {
    ChangeSets::open().ok()?.get(record.change_sets.last()?).ok()
}

fn uncollected(name: &str) -> Error {
    Error::new(
        ErrorCode::SandboxStopped,
        format!(
            "the sandbox `{name}` stopped before its workspace's changes were taken; they are on its disk"
        ),
        format!("run `cloche start {name}` first, or lose them with `cloche rm --force {name}`"),
    )
}
