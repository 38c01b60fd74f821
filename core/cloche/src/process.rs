//! A running command.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use cloche_protocol::command::{CommandId, CommandSpec, Exit, ToCommand};
use cloche_protocol::control::{CommandEvent, ToSupervisor};
use cloche_protocol::window::{Owed, Window};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::command::Input;
use crate::connection::{Connection, Stopped};
use crate::{Channel, Command, Error, ErrorCode, Result, TerminalSize};

/// A command in the guest. Dropping it before its end kills it, and all that it started.
///
/// Output that is not read holds the command up, as a full pipe would.
pub struct Process {
    control: Control,
    events: mpsc::UnboundedReceiver<CommandEvent>,
    owed: Owed,
    stdin: Option<Stdin>,
    output_limit: usize,
    status: Option<ExitStatus>,
}

/// Something that a command did.
#[derive(Debug)]
pub enum Event {
    /// It wrote to stdout, or to its terminal.
    Stdout(Vec<u8>),
    /// It wrote to stderr.
    Stderr(Vec<u8>),
    /// It ended, and all its output has been read.
    Exited(ExitStatus),
}

/// How a command ended.
#[derive(Clone, Debug, PartialEq)]
pub struct ExitStatus {
    exit: Exit,
    timed_out: bool,
    out_of_memory: Option<Error>,
}

/// All that a command wrote, and how it ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Exactly what it wrote to stdout.
    pub stdout: Vec<u8>,
    /// Exactly what it wrote to stderr.
    pub stderr: Vec<u8>,
}

/// Steers a command from anywhere. Once the command has ended, it does nothing.
#[derive(Clone)]
pub struct Control {
    connection: Arc<Connection>,
    id: CommandId,
    stopped: Stopped,
    is_background: bool,
}

/// A command's input. Writes wait while the command does not read. Dropping it closes it.
pub struct Stdin(Option<Control>);

/// A signal, by its number on Linux, from 1 to 64. To send any other number does nothing.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Signal(pub u8);

#[expect(missing_docs, reason = "they are Linux's own names")]
impl Signal {
    pub const HUP: Self = Self(1);
    pub const INT: Self = Self(2);
    pub const QUIT: Self = Self(3);
    pub const KILL: Self = Self(9);
    pub const USR1: Self = Self(10);
    pub const USR2: Self = Self(12);
    pub const TERM: Self = Self(15);
    pub const CONT: Self = Self(18);
    pub const STOP: Self = Self(19);
}

impl Process {
    /// The next event. After the end, it repeats [`Event::Exited`]. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(status) = &self.status {
                return Ok(Event::Exited(status.clone()));
            }
            if let Some(CommandEvent::Output(channel, bytes)) = self.receive().await? {
                if let Some(credit) = self.owed.consumed(bytes.len()) {
                    self.control.send(ToCommand::OutputCredit(credit));
                }
                return Ok(match channel {
                    Channel::Stdout => Event::Stdout(bytes.into_vec()),
                    Channel::Stderr => Event::Stderr(bytes.into_vec()),
                });
            }
        }
    }

    /// Collects the rest of the output. Input that was not taken is closed first.
    pub async fn output(mut self) -> Result<Output> {
        self.stdin = None;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            match self.next().await? {
                Event::Stdout(bytes) => stdout.extend(bytes),
                Event::Stderr(bytes) => stderr.extend(bytes),
                Event::Exited(status) => return Ok(Output { status, stdout, stderr }),
            }
            if stdout.len() + stderr.len() > self.output_limit {
                return Err(Error::new(
                    ErrorCode::LimitReached,
                    format!("the command wrote more than {} bytes, so it was killed", self.output_limit),
                    "read it as it comes with `spawn`, or raise `output_limit`",
                ));
            }
        }
    }

    /// Takes the command's input, if it is [piped](Command::stdin_piped).
    pub fn stdin(&mut self) -> Option<Stdin> {
        self.stdin.take()
    }

    /// A handle for signals and resizes, which can be used while output is awaited.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    pub(crate) async fn start(
        connection: Arc<Connection>,
        spec: CommandSpec,
        command: Command,
    ) -> Result<Self> {
        let (name, window) = (command.background.clone(), Window::of(&spec));
        let opening = |id| match name {
            Some(name) => ToSupervisor::Background(id, name, spec.into()),
            None => ToSupervisor::Command(id, ToCommand::Start(spec.into())),
        };
        Self::open(connection, opening, window, command).await
    }

    pub(crate) async fn attach(connection: Arc<Connection>, name: &str) -> Result<Self> {
        let command = Command::new([name]).background(name).stdin_piped();
        Self::open(connection, |id| ToSupervisor::Attach(id, name.into()), Window::default(), command).await
    }

    async fn open(
        connection: Arc<Connection>,
        opening: impl FnOnce(CommandId) -> ToSupervisor,
        window: Window,
        command: Command,
    ) -> Result<Self> {
        let stopped = Stopped::default();
        let (id, events) = connection.start(opening, window, &stopped)?;
        let control = Control { connection, id, stopped, is_background: command.background.is_some() };
        let stdin = || Stdin(Some(control.clone()));
        let stdin = match command.input {
            Input::Nothing => None,
            Input::Piped => Some(stdin()),
            Input::Bytes(bytes) => {
                let mut stdin = stdin();
                // A command need not read all its input.
                tokio::spawn(async move { drop((stdin.write_all(&bytes).await, stdin.shutdown().await)) });
                None
            }
        };
        let mut process = Self {
            control,
            events,
            owed: window.owed(),
            stdin,
            output_limit: command.output_limit,
            status: None,
        };
        process.receive().await?;
        Ok(process)
    }

    /// `None` for the last event, which sets the status.
    async fn receive(&mut self) -> Result<Option<CommandEvent>> {
        match self.events.recv().await.ok_or_else(|| self.control.connection.why_ended())? {
            CommandEvent::Failed(error) => Err(error),
            CommandEvent::Exited { exit, timed_out, out_of_memory } => {
                self.status = Some(ExitStatus { exit, timed_out, out_of_memory });
                Ok(None)
            }
            event => Ok(Some(event)),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.control.is_background {
            self.control.connection.leave(self.control.id);
        } else if self.status.is_none() {
            self.control.kill();
            self.control.close_output(Channel::Stdout);
            self.control.close_output(Channel::Stderr);
        }
    }
}

impl ExitStatus {
    /// As a shell would give it: 124 after a time-out, and 128 + N after signal N.
    pub fn code(&self) -> u8 {
        self.exit.status(self.timed_out)
    }

    /// Whether the code is zero.
    pub fn success(&self) -> bool {
        self.code() == 0
    }

    /// The signal that ended it, if one did.
    pub fn signal(&self) -> Option<Signal> {
        match self.exit {
            Exit::Code(_) => None,
            Exit::Signal(signal) => Some(Signal(signal)),
        }
    }

    /// Whether it was killed for running past its time limit.
    pub fn timed_out(&self) -> bool {
        self.timed_out
    }

    /// If the guest's kernel killed it for lack of memory, an error that says so.
    pub fn out_of_memory(&self) -> Option<&Error> {
        self.out_of_memory.as_ref()
    }
}

impl Output {
    /// See [`ExitStatus::code`].
    pub fn exit_code(&self) -> u8 {
        self.status.code()
    }

    /// Stdout as text, with what is not UTF-8 replaced.
    pub fn stdout_text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Stderr as text, with what is not UTF-8 replaced.
    pub fn stderr_text(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }
}

impl Control {
    /// Signals the command's process group, as Ctrl-C in a terminal does.
    pub fn signal(&self, signal: Signal) {
        self.send(ToCommand::Signal(signal.0.into()));
    }

    /// Kills the command and all that it started.
    pub fn kill(&self) {
        self.send(ToCommand::Kill);
    }

    /// Resizes the command's terminal.
    pub fn resize(&self, size: TerminalSize) {
        self.send(ToCommand::Resize(size));
    }

    /// Stops reading one output, so that the command's next write to it meets a broken pipe.
    pub fn close_output(&self, channel: Channel) {
        self.send(ToCommand::CloseOutput(channel));
    }

    /// Whether the process still runs. Its output may outlast it.
    pub fn is_running(&self) -> bool {
        self.connection.is_running(self.id)
    }

    /// Whether a signal has ended the process. Its output may be still to read.
    pub fn is_killed(&self) -> bool {
        self.stopped.get() == Some(&true)
    }

    fn send(&self, message: ToCommand) {
        self.connection.send(self.id, message);
    }
}

impl Stdin {
    fn close(&mut self) {
        if let Some(control) = self.0.take() {
            control.send(ToCommand::CloseStdin);
        }
    }
}

impl AsyncWrite for Stdin {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match &self.0 {
            Some(control) => control.connection.poll_write(control.id, context, bytes),
            None => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stdin {
    fn drop(&mut self) {
        self.0.take_if(|control| control.is_background);
        self.close();
    }
}
