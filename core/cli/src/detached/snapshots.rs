//! `cloche snapshot` and `cloche fork`.

use cloche::{Contents, Engine, Result, SandboxState, Sandboxes, Snapshots, StoredSnapshot};
use indicatif::HumanBytes;

use super::arguments::{Names, Snapshot};
use super::{announce, named};
use crate::report;

pub async fn snapshot(command: Snapshot) -> Result<()> {
    match command {
        Snapshot::Create { name, snapshot, disk_only } => {
            named(&name, Snapshots::create(&name, &snapshot, contents(&name, disk_only).await?).await)
                .map(drop)
        }
        Snapshot::Ls { json: true } => report::json(&Snapshots::list().await?),
        Snapshot::Ls { json: false } => {
            report::table(Snapshots::list().await?.into_iter().map(row).collect())
        }
        Snapshot::Rm(Names { names }) => {
            for name in &names {
                Snapshots::remove(name).await?;
            }
            Ok(())
        }
        Snapshot::Export { snapshot, file } => Snapshots::export(&snapshot, file).await,
        Snapshot::Import { file, snapshot } => {
            let name = Snapshots::import(file, snapshot.as_deref()).await?.name;
            report::say("it has no rules, secrets or mounts; give them when you start it with `--from`");
            report::data(&format!("{name}\n"))
        }
    }
}

pub async fn fork(name: &str, new_names: &[String], disk_only: bool) -> Result<()> {
    let copies = Sandboxes::fork(name, new_names, contents(name, disk_only).await?).await?;
    copies.first().into_iter().for_each(announce);
    new_names.iter().try_for_each(|name| report::data(&format!("{name}\n")))
}

/// Says so if there is no memory to take.
async fn contents(name: &str, disk_only: bool) -> Result<Contents> {
    let sandbox = Sandboxes::inspect(name).await?;
    match (disk_only, sandbox.state, sandbox.engine) {
        (true, ..) => return Ok(Contents::DiskOnly),
        (_, SandboxState::Stopped, _) => report::say("taking its disk alone, as it is stopped"),
        (.., Some(Engine::Process)) => {
            report::say("taking its disk alone, as the process engine cannot save memory")
        }
        _ => {}
    }
    Ok(Contents::All)
}

fn row(snapshot: StoredSnapshot) -> Vec<String> {
    vec![
        snapshot.name,
        if snapshot.has_memory { "memory" } else { "disk" }.into(),
        snapshot.engine.map(|engine| engine.to_string()).unwrap_or_default(),
        cloche_policy::printable(snapshot.image.as_bytes(), 80),
        HumanBytes(snapshot.size_bytes).to_string(),
        snapshot.problem.unwrap_or(snapshot.created),
    ]
}
