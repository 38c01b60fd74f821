//! `cloche mcp`, which gives a model a sandbox, and `cloche mcp wrap`, which puts a server in one.

mod clip;
mod commands;
mod denials;
mod files;
mod server;
mod wrap;

use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use cloche::{Channel, Error, Result};
use tokio::sync::RwLock;

use crate::arguments::Settings;
use crate::{flags, report, run, signals};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Mcp {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a stdio MCP server in a sandbox, and let the client use only the tools that you name
    Wrap(wrap::Wrap),
}

pub async fn mcp(arguments: Mcp) -> u8 {
    try_mcp(arguments).await.unwrap_or_else(|error| report::failure(&error))
}

async fn try_mcp(Mcp { command, settings }: Mcp) -> Result<u8> {
    let mut notices = signals::watch()?;
    let (settings, wrapped) = match &command {
        Some(Command::Wrap(wrap)) => (&wrap.settings, Some((wrap.access()?, &wrap.command))),
        None => (&settings, None),
    };
    let sandbox = match run::start(flags::builder(settings)?.0, settings, &mut notices).await? {
        Continue(sandbox) => Arc::new(RwLock::new(sandbox)),
        Break(status) => return Ok(status),
    };
    let session = async {
        match wrapped {
            Some((access, command)) => wrap::relay(&*sandbox.read().await, command, access).await,
            None => server::serve(sandbox.clone()).await.map(|()| 0),
        }
    };
    let ended = tokio::select! {
        ended = session => ended,
        signal = signals::next(&mut notices) => Ok(128 + signal),
    };
    // The session's end has cancelled the calls that hold the lock.
    run::finish(&mut *sandbox.write().await, ended, crate::review::summarise, &mut notices).await
}

/// Writes to stdout, and says whether the client is still there.
async fn tell_client(bytes: Vec<u8>) -> Result<bool> {
    match report::output(Channel::Stdout, bytes).await {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {
            Ok(false)
        }
        Err(error) => Err(Error::io("write to the MCP client", error)),
    }
}
