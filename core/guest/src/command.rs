//! One running command: moves its input and output within their windows, and reports its end.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use cloche_protocol::ByteBuf;
use cloche_protocol::agent::FromAgent;
use cloche_protocol::command::{Channel, CommandId, CommandSpec, Exit, FromCommand, StartFailure, ToCommand};
use cloche_protocol::window::{CHUNK, LAST_OUTPUT, Owed, Window};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::termios::{QueueSelector, tcflush};

use crate::link::Link;
use crate::system::{self, Family};
use crate::{Kernel, spawn};

const END_OF_FILE: u8 = 0x04;
const END_OF_FILE_INTERVAL: Duration = Duration::from_millis(300);
/// No descriptor tells when a killed family has died.
const WHILE_DYING: Duration = Duration::from_millis(2);

pub struct Command {
    id: CommandId,
    pub pid: Pid,
    family: Family,
    has_terminal: bool,
    stdin: Stdin,
    outputs: Vec<Output>,
    window: Window,
    killed: bool,
    exit: Option<Exit>,
    reported_stop: bool,
    out_of_memory: bool,
}

/// What a finished command's background processes still need.
pub struct Leftovers {
    pub family: Family,
    pub outputs: Vec<OwnedFd>,
}

#[derive(Default)]
struct Stdin {
    pipe: Option<OwnedFd>,
    queue: VecDeque<Vec<u8>>,
    written: usize,
    owed: Owed,
    closing: bool,
    /// When a terminal with no more input is next told so.
    next_end_of_file: Option<Instant>,
}

struct Output {
    channel: Channel,
    pipe: OwnedFd,
    left_after_exit: usize,
}

impl Command {
    pub fn start(
        id: CommandId,
        spec: &CommandSpec,
        env: &[(String, ByteBuf)],
        kernel: &Kernel,
    ) -> Result<Self, StartFailure> {
        let (family, pid, streams) = Family::found(kernel, |door| spawn::spawn(spec, env, kernel, door))?;
        let outputs = [(Channel::Stdout, Some(streams.stdout)), (Channel::Stderr, streams.stderr)]
            .into_iter()
            .filter_map(|(channel, pipe)| Some(Output { channel, pipe: pipe?, left_after_exit: LAST_OUTPUT }))
            .collect();
        let window = Window::of(spec);
        let mut command = Self {
            id,
            pid,
            family,
            has_terminal: spec.terminal.is_some(),
            stdin: Stdin { pipe: streams.stdin, owed: window.owed(), ..Stdin::default() },
            outputs,
            window,
            killed: false,
            exit: None,
            reported_stop: false,
            out_of_memory: false,
        };
        if !spec.stdin {
            command.handle(ToCommand::CloseStdin);
        }
        Ok(command)
    }

    pub fn handle(&mut self, message: ToCommand) {
        match message {
            ToCommand::Stdin(bytes) => self.stdin.queue.push_back(bytes.into_vec()),
            ToCommand::CloseStdin => self.stdin.closing = true,
            ToCommand::CloseOutput(channel) => {
                self.outputs.retain(|output| output.channel != channel);
                if self.has_terminal && self.outputs.is_empty() {
                    // With the master closed, the terminal hangs up.
                    self.stdin.pipe = None;
                }
            }
            ToCommand::OutputCredit(credit) => drop(self.window.refund(credit)),
            ToCommand::Signal(number @ 1..=64) if self.exit.is_none() => {
                let Some(number) = system::signal_from_linux(number) else { return };
                // SAFETY: the signal goes to other processes, so it cannot upset this one's libc.
                let _ = kill_process_group(self.pid, unsafe { Signal::from_raw_unchecked(number) });
            }
            ToCommand::Resize(size) => {
                drop(self.outputs.first().map(|output| spawn::resize(&output.pipe, size)))
            }
            ToCommand::Kill => {
                self.killed = true;
                self.family.kill();
                if self.exit.is_none() {
                    let _ = kill_process_group(self.pid, Signal::KILL);
                }
                // There a session's leader cannot die while its terminal has output that nobody reads.
                if cfg!(target_os = "macos") && self.has_terminal {
                    self.outputs.iter().for_each(|output| _ = tcflush(&output.pipe, QueueSelector::OFlush));
                }
            }
            ToCommand::Start(_) | ToCommand::Signal(_) => {}
        }
    }

    /// For a supervisor that knows only that it has started. Input on its way was meant for the original.
    #[cfg(target_os = "linux")]
    pub fn start_over(&mut self) {
        (self.stdin.queue, self.stdin.written, self.stdin.owed) = Default::default();
        (self.window, self.reported_stop) = Default::default();
    }

    /// Whoever keeps this keeps the command from an end of input.
    #[cfg(target_os = "linux")]
    pub fn take_stdin(&mut self) -> Option<OwnedFd> {
        self.stdin.pipe.take()
    }

    pub fn is_running(&self) -> bool {
        self.exit.is_none()
    }

    pub fn exited(&mut self, exit: Exit, out_of_memory: bool) {
        self.exit = Some(exit);
        self.out_of_memory = out_of_memory;
    }

    /// How soon it must advance even if nothing happens.
    pub fn timer(&self) -> Option<Duration> {
        let repeats = self.stdin.next_end_of_file.is_some() && self.exit.is_none();
        self.is_dying().then_some(WHILE_DYING).or(repeats.then_some(END_OF_FILE_INTERVAL))
    }

    fn is_dying(&self) -> bool {
        self.exit.is_some() && !self.reported_stop
    }

    /// The descriptors whose readiness would let [`Self::advance`] do something.
    pub fn interests(&self, may_send: bool) -> impl Iterator<Item = (&OwnedFd, PollFlags)> {
        let may_read = may_send && self.window.room() > 0;
        let stdin = self.stdin.pipe.iter().filter(|_| !self.stdin.queue.is_empty());
        let outputs = self.outputs.iter().filter(move |_| may_read);
        stdin.map(|pipe| (pipe, PollFlags::OUT)).chain(outputs.map(|output| (&output.pipe, PollFlags::IN)))
    }

    /// Does what can be done without waiting. Returns whether the command is over.
    pub fn advance(&mut self, link: &mut Link) -> bool {
        self.write_stdin(link);
        if self.is_dying() && (!self.killed || self.family.kill()) {
            self.reported_stop = true;
            link.send(&FromAgent::Stopped {
                id: self.id,
                by_signal: matches!(self.exit, Some(Exit::Signal(_))),
                out_of_memory: self.out_of_memory,
            });
        }
        self.read_outputs(link);
        let drained = self.outputs.iter().all(|output| output.left_after_exit == 0);
        match self.exit {
            Some(exit) if self.reported_stop && drained => {
                link.send(&FromAgent::Command(self.id, FromCommand::Exited(exit)));
                true
            }
            _ => false,
        }
    }

    pub fn into_leftovers(self) -> Leftovers {
        Leftovers {
            family: self.family,
            outputs: self.outputs.into_iter().map(|output| output.pipe).collect(),
        }
    }

    fn write_stdin(&mut self, link: &mut Link) {
        let stdin = &mut self.stdin;
        while let Some(piece) = stdin.queue.front() {
            // Input that the command has stopped taking is dropped, so that its writer goes on.
            match stdin.pipe.as_ref().map(|pipe| rustix::io::write(pipe, &piece[stdin.written..])) {
                Some(Err(Errno::AGAIN)) => return,
                Some(Ok(written)) if stdin.written + written < piece.len() => stdin.written += written,
                _ => {
                    if let Some(credit) = stdin.owed.consumed(piece.len()) {
                        link.send(&FromAgent::Command(self.id, FromCommand::StdinCredit(credit)));
                    }
                    stdin.queue.pop_front();
                    stdin.written = 0;
                }
            }
        }
        stdin.pipe.take_if(|_| stdin.closing && !self.has_terminal);
        // A terminal has no half-close. Its end-of-file key ends one read, and is lost in a change of
        // mode, so it is pressed again and again.
        if let Some(terminal) = stdin.pipe.as_ref().filter(|_| stdin.closing)
            && stdin.next_end_of_file.is_none_or(|next| next <= Instant::now())
        {
            let _ = rustix::io::write(terminal, &[END_OF_FILE]);
            stdin.next_end_of_file = Some(Instant::now() + END_OF_FILE_INTERVAL);
        }
    }

    fn read_outputs(&mut self, link: &mut Link) {
        let (id, exited, window) = (self.id, self.exit.is_some(), &mut self.window);
        self.outputs.retain_mut(|output| {
            while output.left_after_exit > 0 && window.room() > 0 && !link.is_busy() {
                let mut bytes = Vec::with_capacity(window.room());
                match rustix::io::read(&output.pipe, spare_capacity(&mut bytes)) {
                    Err(Errno::AGAIN) if exited => output.left_after_exit = 0,
                    Err(Errno::AGAIN) => break,
                    Ok(0) | Err(_) => return false,
                    Ok(read) => {
                        let _ = window.spend(read);
                        link.send(&FromAgent::Command(id, FromCommand::Output(output.channel, bytes.into())));
                        if exited {
                            output.left_after_exit = output.left_after_exit.saturating_sub(read);
                        } else if read < CHUNK {
                            break;
                        }
                    }
                }
            }
            true
        });
        // Take turns, so that a flood on one output does not starve the other.
        self.outputs.reverse();
    }
}
