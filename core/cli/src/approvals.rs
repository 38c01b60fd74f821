//! `cloche approvals`, and the question that `run` and `exec` put on the terminal.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cloche::{Approval, Approvals, Reply, Result, Sandbox};
use cloche_platform::machine;
use cloche_platform::prompt::Prompt;

use crate::report;

const ROUND: Duration = Duration::from_millis(50);
const CTRL_C: u8 = 3;
const CTRL_D: u8 = 4;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the requests that wait, with what allowing each would add
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Allow one, by adding its rules to its sandbox
    Allow {
        id: String,
        /// Only this one connection or request
        #[arg(long)]
        once: bool,
    },
    /// Deny one
    Dismiss {
        id: String,
        /// And each repeat, without asking again
        #[arg(long)]
        never: bool,
    },
}

pub async fn approvals(command: Command) -> Result<()> {
    let (id, reply) = match command {
        Command::Ls { json: true } => return report::json(&Approvals::list().await?),
        Command::Ls { json: false } => {
            let entry = |it: &Approval| {
                format!(
                    "{}  {}  from {}, until {}\n{}",
                    it.id,
                    it.request(),
                    it.sandbox,
                    it.expires,
                    difference(it)
                )
            };
            return report::data(&Approvals::list().await?.iter().map(entry).collect::<String>());
        }
        Command::Allow { id, once } => (id, if once { Reply::Once } else { Reply::Sandbox }),
        Command::Dismiss { id, never } => (id, if never { Reply::Never } else { Reply::Deny }),
    };
    let approval = Approvals::answer(&id, reply).await?;
    report::say(format_args!("{} {}", outcome(reply), approval.request()));
    Ok(())
}

/// Runs `work`, and meanwhile puts each request of the sandbox's that waits to the user.
pub async fn asking<T>(sandbox: &Sandbox, work: impl Future<Output = T>) -> T {
    let (mut approvals, mut work) = (sandbox.approvals().await.ok(), std::pin::pin!(work));
    loop {
        let next = async { Some((approvals.as_mut()?.next().await?, approvals.as_mut()?)) };
        let (approval, approvals) = tokio::select! {
            result = &mut work => return result,
            Some(next) = next => next,
        };
        // The prompt ends when this is dropped.
        let (is_wanted, shown) = (Arc::new(()), approval.clone());
        let wanted = Arc::downgrade(&is_wanted);
        let mut prompt = tokio::task::spawn_blocking(move || ask(&shown, || wanted.strong_count() > 0));
        let (result, typed) = tokio::select! {
            result = &mut work => (Some(result), None),
            () = approvals.settled(&approval.id) => (None, None),
            typed = &mut prompt => (None, Some(typed)),
        };
        drop(is_wanted);
        // The terminal must be as it was before anything else is done with it.
        match if let Some(typed) = typed { typed } else { prompt.await } {
            Ok(Ok(Some(reply))) => {
                drop(sandbox.answer(&approval.id, reply).await.inspect_err(|error| report::say(error)))
            }
            Ok(Ok(None)) => {}
            _ => report::say(format_args!(
                "{} waits: see `cloche approvals ls`, then `cloche approvals allow {}`",
                approval.request(),
                approval.id
            )),
        }
        if let Some(result) = result {
            return result;
        }
    }
}

/// Only a code that the guest cannot know allows anything: it can make a terminal answer it, and a person type ahead.
fn ask(approval: &Approval, is_wanted: impl Fn() -> bool) -> io::Result<Option<Reply>> {
    let (mut prompt, mut typed) = (Prompt::open()?, String::new());
    let drawn = u32::from_ne_bytes(machine::random_bytes()?);
    let (once, lasting) = (format!("o{:04}", drawn % 10_000), format!("s{:04}", drawn / 10_000 % 10_000));
    let lasting_choice =
        if approval.is_allowed { String::new() } else { format!(", {lasting} for this sandbox") };
    let (request, difference) = (approval.request(), difference(approval));
    prompt.say(&format!("cloche: the guest asks for {request}\n{difference}type {once} to allow it once{lasting_choice}, n for never, or Enter to deny: "))?;
    let reply = loop {
        match prompt.key(ROUND)? {
            _ if !is_wanted() => return prompt.say("\ncloche: it no longer waits\n").map(|()| None),
            Some(b'\r' | b'\n') if typed == once => break Reply::Once,
            Some(b'\r' | b'\n') if typed == lasting => break Reply::Sandbox,
            Some(b'\r' | b'\n') if typed == "n" => break Reply::Never,
            Some(CTRL_C) => break prompt.interrupt().map(|()| Reply::Deny)?,
            Some(b'\r' | b'\n' | CTRL_D) => break Reply::Deny,
            Some(8 | 0x7f) if typed.pop().is_some() => prompt.say("\x08 \x08")?,
            Some(key) if key.is_ascii_alphanumeric() && typed.len() < 20 => {
                typed.push(key.into());
                prompt.say(&typed[typed.len() - 1..])?;
            }
            _ => {}
        }
    };
    prompt.say(&format!("\ncloche: {} {request}\n", outcome(reply))).map(|()| Some(reply))
}

fn difference(approval: &Approval) -> String {
    let secrets = approval.secrets.iter().map(|name| format!("it can carry the secret `{name}`"));
    approval.gains.iter().cloned().chain(secrets).map(|line| format!("  + {line}\n")).collect()
}

fn outcome(reply: Reply) -> &'static str {
    match reply {
        Reply::Once => "allowed, once,",
        Reply::Sandbox => "allowed",
        _ => "denied",
    }
}
