//! Makes this process stand in for a command in the guest: its input, output, signals and status.

use std::io;
use std::time::Duration;

use cloche::{
    Channel, Command, Control, Error, Event, ExitStatus, Process, Result, Sandbox, Signal, Stdin,
    TerminalSize,
};
use cloche_platform::terminal::{self, Notice, Notices, RawMode};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use crate::report;

/// How long output may stay unread after a signal has ended the command.
const STALL_LIMIT: Duration = Duration::from_secs(2);

/// Runs the command, and gives the status to exit with.
pub async fn run(
    sandbox: &Sandbox,
    mut command: Command,
    on_terminal: bool,
    notices: &mut Notices,
) -> Result<u8> {
    if on_terminal {
        command = command.terminal(terminal_size());
    }
    let mut process = sandbox.spawn(command).await?;
    let raw_mode = on_terminal
        .then(RawMode::enter)
        .transpose()
        .map_err(|error| Error::io("set up the terminal", error))?;
    if let Some(stdin) = process.stdin() {
        tokio::spawn(pass_input(stdin));
    }
    let control = process.control();
    let status = tokio::select! {
        status = pass_output(&mut process) => status?,
        signal = pass_notices(notices, &control) => return Ok(128 + signal),
    };
    drop(raw_mode);
    if let Some(error) = status.out_of_memory() {
        report::failure(error);
    }
    if status.timed_out() {
        report::say("the command timed out, and was killed");
    }
    Ok(status.code())
}

async fn pass_input(mut stdin: Stdin) {
    let (sender, mut pieces) = mpsc::channel(2);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(read @ 1..) = terminal::read_stdin(&mut buffer)
            && sender.blocking_send(buffer[..read].to_vec()).is_ok()
        {}
    });
    while let Some(piece) = pieces.recv().await
        && stdin.write_all(&piece).await.is_ok()
    {}
}

async fn pass_output(process: &mut Process) -> Result<ExitStatus> {
    loop {
        let (channel, bytes) = match process.next().await? {
            Event::Stdout(bytes) => (Channel::Stdout, bytes),
            Event::Stderr(bytes) => (Channel::Stderr, bytes),
            Event::Exited(status) => return Ok(status),
        };
        let write =
            tokio::task::spawn_blocking(move || terminal::write_output(channel == Channel::Stderr, &bytes));
        match write.await.unwrap_or_else(|error| Err(error.into())) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                process.control().close_output(channel)
            }
            Err(error) => return Err(Error::io("write the command's output", error)),
        }
    }
}

/// Returns a signal only if it ended the command, or came after its end, and the output still is
/// not read.
async fn pass_notices(notices: &mut Notices, control: &Control) -> u8 {
    let (mut last_signal, mut is_over) = (None, false);
    loop {
        tokio::select! {
            notice = notices.next() => match notice {
                Notice::Resized => control.resize(terminal_size()),
                Notice::Signal(signal) => {
                    (last_signal, is_over) = (Some(signal), !control.is_running());
                    control.signal(Signal(signal));
                }
            },
            () = tokio::time::sleep(STALL_LIMIT), if last_signal.is_some() => match last_signal {
                Some(signal) if is_over => return signal,
                _ => is_over = control.is_killed(),
            },
        }
    }
}

fn terminal_size() -> TerminalSize {
    terminal::size().map(|(rows, columns)| TerminalSize { rows, columns }).unwrap_or_default()
}
