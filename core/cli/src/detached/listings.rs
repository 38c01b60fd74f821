//! `cloche ls`, `ps` and `stats`.

use cloche::{BackgroundProcess, Result, Sandbox, SandboxState, SandboxStats, Sandboxes, StoredSandbox};
use cloche_policy::printable;
use indicatif::HumanBytes;

use crate::report;

pub async fn sandboxes(labels: &[String], as_json: bool) -> Result<()> {
    let mut all = Sandboxes::list().await?;
    all.retain(|sandbox| {
        labels.iter().all(|label| match label.split_once('=') {
            Some((key, value)) => sandbox.labels.get(key).is_some_and(|its| its == value),
            None => sandbox.labels.contains_key(label),
        })
    });
    let row = |sandbox: &StoredSandbox| {
        vec![
            sandbox.name.clone(),
            sandbox.state.to_string(),
            sandbox.engine.map(|engine| engine.to_string()).unwrap_or_default(),
            printable(sandbox.image.as_bytes(), 80),
            sandbox.created.clone(),
            sandbox.reason.clone().unwrap_or(sandbox.ports.join(",")),
        ]
    };
    if as_json { report::json(&all) } else { report::table(all.iter().map(row).collect()) }
}

pub async fn processes(name: &str, as_json: bool) -> Result<()> {
    let all = Sandbox::connect(name).await?.processes().await?;
    let row = |process: &BackgroundProcess| {
        let state = process.exit_code.map_or("running".into(), |code| format!("exited {code}"));
        vec![process.name.clone(), state, process.started.clone(), process.command.clone()]
    };
    if as_json { report::json(&all) } else { report::table(all.iter().map(row).collect()) }
}

pub async fn stats(mut names: Vec<String>, as_json: bool) -> Result<()> {
    if names.is_empty() {
        let whole =
            Sandboxes::list().await?.into_iter().filter(|sandbox| sandbox.state != SandboxState::Damaged);
        names.extend(whole.map(|sandbox| sandbox.name));
    }
    let mut all = Vec::new();
    for name in &names {
        all.push(Sandboxes::stats(name).await?);
    }
    let row = |stats: &SandboxStats| {
        vec![
            stats.name.clone(),
            format!("{:.1} s of CPU", stats.cpu_seconds),
            format!("{} of memory", HumanBytes(stats.memory_bytes)),
            format!("{} of disk", HumanBytes(stats.disk_bytes)),
        ]
    };
    if as_json { report::json(&all) } else { report::table(all.iter().map(row).collect()) }
}
