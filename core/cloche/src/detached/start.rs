//! Boots a detached sandbox: a new one, a snapshot's copy, or one that was stopped.

use std::sync::Arc;

use cloche_platform::{detached, random, trees};
use cloche_protocol::detached::{ARGUMENT, DISK, Detachment, Kept, Question};
use cloche_protocol::secret::SecretSpec;
use cloche_protocol::snapshot::Origin;

use super::parts::{self, COPY, IMAGE_PIN};
use super::recipe::Recipe;
use super::store::{Place, Record, Turn};
use super::text;
use crate::link::{Link, supervisor_command};
use crate::settings::Settings;
use crate::{Engine, Error, Result, Sandbox, SandboxBuilder, blocking, invalid};

pub(super) const LOG: &str = "decisions.jsonl";
const MAIN: &str = "main";

/// Removes a sandbox whose creation failed or was cancelled.
struct Unfinished {
    turn: Arc<Turn>,
    is_done: bool,
}

/// A copy of a snapshot is given that, and the record of the sandbox that it was taken from.
pub(crate) async fn create(mut builder: SandboxBuilder, source: Option<(Origin, Record)>) -> Result<Sandbox> {
    let id = random::id()?;
    let place = Place::named(builder.detached.name.as_ref().unwrap_or(&id))?;
    for secret in &builder.secrets {
        builder.inherited.seeds.entry(secret.name.clone()).or_insert(random::bytes()?);
    }
    let described = builder.clone();
    let claim = move || {
        Ok::<_, Error>((Recipe::of(described)?, Unfinished { turn: place.claim()?.into(), is_done: false }))
    };
    let (recipe, mut unfinished) = blocking(claim).await??;
    let (turn, mut record) =
        (unfinished.turn.clone(), Record::new(id, builder.detached.labels.clone(), recipe));
    builder.log.get_or_insert(turn.place.folder.join(LOG));

    let has_run =
        source.as_ref().is_some_and(|(_, source)| source.settings.command == record.settings.command);
    let (record, settings) = match source {
        Some((origin, source)) => {
            blocking(move || {
                let (mut settings, folder) = (builder.into_settings()?, &turn.place.folder);
                let copy = || {
                    parts::share(&source, &origin.folder, folder)?;
                    trees::copy(&origin.folder.join(DISK), &folder.join(DISK))
                };
                copy().map_err(|error| turn.place.unusable(error))?;
                (record.image, record.has_own_image, record.loose_copy) =
                    (source.image, source.has_own_image, source.loose_copy);
                // What was applied of the original's is no longer a change.
                record.change_sets = source.change_sets;
                record.note_change_set(None);
                settings.spec.origin = Some(origin);
                settings.on_parts(&record, folder).map(|settings| (record, settings))
            })
            .await??
        }
        None => {
            let (settings, image) = builder.prepare().await?;
            record.image = image.as_ref().map(|image| (image.files.id().into(), image.config.clone()));
            blocking(move || {
                image.iter().try_for_each(|image| image.files.pin(&turn.place.folder.join(IMAGE_PIN)))?;
                let settings = settings.with_image(image)?;
                let Some((review, _)) = &settings.review else { return Ok((record, settings)) };
                let copy = review.copy(settings.spec.owner)?.keep_in(&turn.place.folder.join(COPY));
                settings
                    .on_copy(copy.map_err(|error| turn.place.unusable(error))?)
                    .map(|settings| (record, settings))
            })
            .await??
        }
    };
    let sandbox = boot(unfinished.turn.clone(), record, settings, has_run).await?;
    unfinished.is_done = true;
    Ok(sandbox)
}

/// Its settings are checked afresh, and its secrets read again.
pub(super) async fn restart(turn: Arc<Turn>) -> Result<Sandbox> {
    let held = turn.clone();
    let (record, settings) = blocking(move || {
        held.place.kill()?;
        // This waits for a change that its last life took to be stored.
        let record = held.place.amend()?.record;
        let mut builder = record.settings.builder();
        builder.log.get_or_insert(held.place.folder.join(LOG));
        builder.into_settings()?.on_parts(&record, &held.place.folder).map(|settings| (record, settings))
    })
    .await??;
    boot(turn, record, settings, true).await
}

/// A main command that `has_run` may since have been removed by the guest, which must not lock its disk in.
async fn boot(turn: Arc<Turn>, mut record: Record, mut settings: Settings, has_run: bool) -> Result<Sandbox> {
    let held = turn.clone();
    let (mut record, settings, line) = blocking(move || {
        if !has_run {
            refuse_exposure(&record.settings, &settings.spec.gateway.secrets)?;
        }
        complete(&held, &mut record, &mut settings)?;
        let log = settings.log.take().ok_or_else(crate::connection::closed)?;
        let line = detached::spawn(supervisor_command(&settings.spec.runtime, ARGUMENT), log);
        Ok::<_, Error>((record, settings, line.map_err(|error| Error::io("start the supervisor", error))?))
    })
    .await??;
    let terms = Detachment {
        folder: turn.place.folder.clone(),
        idle_timeout: record.settings.idle_timeout,
        max_age: record.settings.max_age,
        guest_timeout: settings.spec.guest_timeout,
        leases: settings.volumes.iter().filter_map(|volume| Some(volume.data.parent()?.into())).collect(),
    };
    let stream = line.stream().map_err(|error| Error::io("start the supervisor", error))?;
    let mut link = Link::greet(stream).await?;
    link.send(&terms).await?;
    link.send(&settings.spec).await?;
    let mut sandbox = Sandbox::on_line(link, line, turn.place.clone(), &record, settings.notices).await?;

    if std::mem::take(&mut record.is_collected) {
        let (turn, record) = (turn.clone(), record.clone());
        blocking(move || turn.save(&record)).await??;
    }
    if let Some(arguments) = record.settings.command.as_ref().filter(|_| !sandbox.info().is_resumed) {
        match sandbox.spawn(sandbox.image_command(arguments).background(MAIN)).await {
            Err(error) if has_run => {
                sandbox.add_notices(vec![format!("its main command did not start: {error}")])
            }
            spawned => drop(spawned?),
        }
    } else if record.settings.command.is_some() && !has_run {
        let notice = "the snapshot's processes go on, so the new main command first runs at the next start";
        sandbox.add_notices(vec![notice.into()]);
    }
    // Its disk is in the engine's own form.
    record.settings.engine = Some(sandbox.info().engine);
    // Stored first: a kill in between leaves it stopped, and not running where nobody can see it.
    blocking(move || turn.flush_disk().and_then(|()| turn.save(&record))).await??;
    sandbox.connection().ask(Question::Detach).await?;
    Ok(sandbox)
}

/// These are stored even if they are not run now, when the supervisor would refuse them.
fn refuse_exposure(recipe: &Recipe, secrets: &[SecretSpec]) -> Result<()> {
    let mut words = recipe.entrypoint.iter().chain(&recipe.command).flatten();
    let exposed = words.find_map(|word| crate::secret::held_in(word.as_bytes(), secrets));
    exposed.map_or(Ok(()), |secret| Err(Error::secret_exposed("the command", secret)))
}

/// It blocks.
fn complete(turn: &Turn, record: &mut Record, settings: &mut Settings) -> Result<()> {
    let Settings { spec, defaults, reach, baseline, .. } = settings;
    if spec.engine == Some(Engine::Process) && spec.limits.disk_mib.is_some() {
        return Err(invalid(
            "the process engine cannot enforce `disk` on a detached sandbox, whose files are a folder of this machine's",
            "leave it out, or use a VM",
        ));
    } else if spec.gateway.log.as_ref().is_none_or(|log| log.path.is_none()) {
        return Err(invalid(
            "a detached sandbox's log must be a file",
            "name one, or leave it out and use `cloche log`",
        ));
    }
    let is_stored = turn.place.is_taken();
    spec.kept = Some(Kept {
        id: record.id.clone(),
        folder: turn.place.folder.clone(),
        is_new: !is_stored && spec.origin.is_none(),
    });
    (record.user, record.directory) =
        (defaults.user.clone(), defaults.directory.clone().map(text).transpose()?);
    (record.readable, record.writable) = (reach.readable.clone(), reach.writable.clone());
    turn.keep_baseline(baseline)
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        // Work that blocks may still hold the turn; the next `create` or `prune` then clears the folder.
        if !self.is_done && Arc::strong_count(&self.turn) == 1 {
            let _ = self.turn.remove();
        }
    }
}
