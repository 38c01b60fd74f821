//! `cloche run`.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

use cloche::{ChangeSet, Command, Result, Sandbox, SandboxBuilder};
use cloche_platform::terminal::Notices;

use crate::arguments::{Run, Settings};
use crate::progress::Steps;
use crate::{attach, flags, report, signals};

/// A signal that comes sooner was meant for what went before.
const BURST: Duration = Duration::from_secs(2);

pub async fn run(arguments: Run) -> u8 {
    try_run(arguments).await.unwrap_or_else(|error| report::failure(&error))
}

async fn try_run(arguments: Run) -> Result<u8> {
    let (builder, file_wants_terminal) = flags::builder(&arguments.settings)?;
    let command = |sandbox: &Sandbox| sandbox.image_command(&arguments.command);
    let on_terminal = arguments.tty || file_wants_terminal;
    to_its_end(builder, &arguments.settings, command, on_terminal, crate::review::summarise).await
}

/// Creates the sandbox, stands in for one command, and tells what came of it.
pub async fn to_its_end(
    builder: SandboxBuilder,
    settings: &Settings,
    command: impl FnOnce(&Sandbox) -> Command,
    on_terminal: bool,
    tell_changes: impl FnOnce(&ChangeSet) -> Result<()>,
) -> Result<u8> {
    let mut notices = signals::watch()?;
    let mut sandbox = match start(builder, settings, &mut notices).await? {
        Continue(sandbox) => sandbox,
        Break(status) => return Ok(status),
    };
    let command = command(&sandbox).stdin_piped();
    let ended = attach::run(&sandbox, command, on_terminal, &mut notices).await;
    finish(&mut sandbox, ended, tell_changes, &mut notices).await
}

/// Boots a sandbox and shows its progress. A signal breaks that off, with the status to exit with.
pub async fn start(
    builder: SandboxBuilder,
    settings: &Settings,
    notices: &mut Notices,
) -> Result<ControlFlow<u8, Sandbox>> {
    let steps = Steps::default();
    let mut creating = Box::pin(builder.on_progress(steps.observer()).create());
    let sandbox = tokio::select! {
        sandbox = &mut creating => sandbox,
        // There is no command yet to pass it to.
        signal = signals::next(notices) => return Ok(Break(128 + signal)),
    };
    steps.finish();
    let sandbox = sandbox?;
    sandbox.info().notices.iter().for_each(report::say);
    // The user knows the ports that they named.
    let is_named = |port: u16| settings.publish.iter().any(|asked| asked.contains(&port.to_string()));
    sandbox.info().ports.iter().filter(|port| !is_named(port.host.port())).for_each(report::port);
    Ok(Continue(sandbox))
}

/// Closes a sandbox, and sums up what it denied and changed.
pub async fn finish(
    sandbox: &mut Sandbox,
    ended: Result<u8>,
    tell_changes: impl FnOnce(&ChangeSet) -> Result<()>,
    notices: &mut Notices,
) -> Result<u8> {
    let closed = tokio::select! {
        closed = sandbox.close() => closed,
        () = insisted(notices) => sandbox.close().await,
    };
    report::denials(&sandbox.denials(), None);
    report::warnings(&sandbox.warnings());
    report::protected_changes(sandbox.protected_changes());
    sandbox.change_set().map(tell_changes).transpose()?;
    let status = ended?;
    closed.map(|()| status)
}

/// A guest can draw out its closing. Work is lost by not waiting, so that takes a warning, and a signal after it.
async fn insisted(notices: &mut Notices) {
    next_deliberate(notices).await;
    report::say("still closing the sandbox; interrupt again to lose any changes that are not yet kept");
    next_deliberate(notices).await;
}

async fn next_deliberate(notices: &mut Notices) {
    let began = Instant::now();
    loop {
        signals::next(notices).await;
        if began.elapsed() > BURST {
            return;
        }
    }
}
