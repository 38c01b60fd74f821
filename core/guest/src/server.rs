//! The agent's one loop: messages, output and dead children.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Seek};
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

use cloche_protocol::ByteBuf;
use cloche_protocol::agent::{FromAgent, Revival, ToAgent};
use cloche_protocol::command::{CommandId, Exit, FromCommand, ToCommand};
use cloche_protocol::files::FileTask;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};

use crate::boot::Booted;
use crate::command::Command;
use crate::entries::Entries;
use crate::family::Family;
use crate::hold::{self, Held};
use crate::link::Link;
use crate::{Kernel, Step};

/// How long a lasting VM goes without a command's start or end before it gives up its cache of files.
const IDLE_AFTER: Duration = Duration::from_secs(30);

struct Server {
    link: Link,
    env: Vec<(String, ByteBuf)>,
    kernel: Kernel,
    entries: Entries,
    child_signals: OwnedFd,
    commands: BTreeMap<CommandId, Command>,
    /// Commands that may be able to advance.
    ready: BTreeSet<CommandId>,
    /// The command that last got to send, so that all take turns on a busy link.
    last_sender: CommandId,
    /// Outputs of background processes, read and dropped so that a server outlives its command.
    abandoned: Vec<OwnedFd>,
    occupied: Vec<Family>,
    /// Memory kills that a failed command has already been blamed on.
    memory_kills: u64,
    keeps_disk: bool,
    idle_at: Option<Instant>,
    /// Of processes that came with a snapshot, and that nobody follows.
    open_inputs: Vec<OwnedFd>,
}

pub fn serve(Booted { mut link, env, kernel, entries, keeps_disk }: Booted) -> io::Result<()> {
    link.send(&FromAgent::Ready);
    let mut server = Server {
        link,
        env,
        kernel,
        entries,
        child_signals: watch_children().step("watch for children")?,
        commands: BTreeMap::new(),
        ready: BTreeSet::new(),
        last_sender: 0,
        abandoned: Vec::new(),
        occupied: Vec::new(),
        memory_kills: 0,
        keeps_disk,
        idle_at: None,
        open_inputs: Vec::new(),
    };
    loop {
        server.link.flush().step("write to the supervisor")?;
        server.wait().step("wait for events")?;
        server.receive().step("read from the supervisor")?;
        server.reap();
        server.advance();
        // The kernel then reports the free pages to the host.
        if server.idle_at.take_if(|time| *time <= Instant::now()).is_some() {
            let _ = std::fs::write("/proc/sys/vm/drop_caches", "5");
        }
    }
}

impl Server {
    fn wait(&mut self) -> io::Result<()> {
        let may_send = !self.link.is_busy();
        let mut fds = vec![self.link.poll_fd(), PollFd::new(&self.child_signals, PollFlags::IN)];
        fds.extend(self.abandoned.iter().map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        let first_command = fds.len();
        let mut owners = Vec::new();
        for (id, command) in &self.commands {
            for (descriptor, flags) in command.interests(may_send) {
                fds.push(PollFd::new(descriptor, flags));
                owners.push(*id);
            }
        }
        let until_idle = self.idle_at.map(|time| time.saturating_duration_since(Instant::now()));
        let timers = self.commands.values().filter_map(Command::timer).chain(until_idle);
        let timer = timers.min().and_then(|time| time.try_into().ok());
        let timeout = if may_send && !self.ready.is_empty() { Some(Timespec::default()) } else { timer };
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let woken = fds[first_command..].iter().zip(owners).filter(|(fd, _)| !fd.revents().is_empty());
        self.ready.extend(woken.map(|(_, id)| id));
        self.ready
            .extend(self.commands.iter().filter(|(_, command)| command.timer().is_some()).map(|(id, _)| id));
        self.abandoned
            .retain(|pipe| matches!(rustix::io::read(pipe, &mut [0; 16 << 10]), Ok(1..) | Err(Errno::AGAIN)));
        Ok(())
    }

    fn receive(&mut self) -> io::Result<()> {
        self.link.fill()?;
        while let Some(message) = self.link.next_message()? {
            match message {
                ToAgent::Ping => self.link.send(&FromAgent::Pong),
                ToAgent::SetClock(since_epoch) => self.set_clock(since_epoch),
                ToAgent::WhoCalls(port, named) => {
                    self.link.send(&FromAgent::Calls(port, crate::sockets::caller(port, named)))
                }
                ToAgent::Hold => self.hold()?,
                ToAgent::Release(_) | ToAgent::Revive(_) => return Err(io::Error::other("it was not held")),
                ToAgent::Write { path, contents } => {
                    if let Err(error) = self.entries.write(&path, &contents) {
                        eprintln!("cannot write {path}: {error}");
                    }
                }
                ToAgent::Command(id, ToCommand::Start(spec)) => {
                    self.put_off_idling();
                    let prepared = if spec.task == Some(FileTask::Archive) { self.settle() } else { Ok(()) };
                    let start = |()| Command::start(id, &spec, &self.env, &self.kernel);
                    let answer = match prepared.map_err(crate::spawn::other).and_then(start) {
                        Ok(command) => {
                            self.commands.insert(id, command);
                            self.ready.insert(id);
                            FromCommand::Started
                        }
                        Err(failure) => FromCommand::Failed(failure),
                    };
                    // A long queue of starts must not look like silence.
                    self.link.send(&FromAgent::Command(id, answer));
                    self.link.flush()?;
                }
                ToAgent::Command(id, message) => {
                    if let Some(command) = self.commands.get_mut(&id) {
                        command.handle(message);
                        self.ready.insert(id);
                    }
                }
            }
        }
        Ok(())
    }

    fn set_clock(&self, since_epoch: Duration) {
        if let Kernel::Own = self.kernel {
            hold::set_clock(since_epoch);
        }
    }

    fn put_off_idling(&mut self) {
        self.idle_at = self.keeps_disk.then(|| Instant::now() + IDLE_AFTER);
    }

    /// No command of a copy runs before that has its own time and randomness.
    fn hold(&mut self) -> io::Result<()> {
        let _held = Held::all(&self.kernel);
        self.flush_disk();
        self.link.send(&FromAgent::Held);
        match self.link.wait_for_message()? {
            ToAgent::Release(since_epoch) => self.set_clock(since_epoch),
            ToAgent::Revive(revival) => self.revive(*revival)?,
            _ => return Err(io::Error::other("a message came while it was held")),
        }
        Ok(())
    }

    fn revive(&mut self, revival: Revival) -> io::Result<()> {
        hold::set_clock_exactly(revival.since_epoch);
        hold::reseed(revival.seed).step("reseed the kernel")?;
        // A copy shares its cache of files with the others, so it gains nothing by dropping that.
        (self.env, self.keeps_disk, self.idle_at) = (revival.env, revival.keeps_disk, None);
        for (path, entry) in &revival.files {
            let _ = self.entries.create(path, entry, &self.kernel);
        }
        for (id, mut command) in std::mem::take(&mut self.commands) {
            if !revival.background.contains(&id) {
                command.handle(ToCommand::Kill);
            } else if revival.follows_background {
                command.start_over();
                self.commands.insert(id, command);
                continue;
            } else {
                self.open_inputs.extend(command.take_stdin());
            }
            self.let_go(command);
        }
        self.ready = self.commands.keys().copied().collect();
        self.link.send(&FromAgent::Ready);
        Ok(())
    }

    fn flush_disk(&self) {
        if self.keeps_disk {
            hold::flush_disk();
        }
    }

    fn let_go(&mut self, command: Command) {
        let leftovers = command.into_leftovers();
        self.abandoned.extend(leftovers.outputs);
        self.occupied.extend(Some(leftovers.family).filter(Family::must_be_kept));
    }

    /// Leaves the root as it is to be stored: with nothing still writing to it, and nothing of cloche's.
    fn settle(&mut self) -> io::Result<()> {
        if rustix::process::getpid().is_init() {
            // SAFETY: it takes no pointer. It reaches only this PID namespace, and spares this process.
            unsafe { libc::kill(-1, libc::SIGKILL) };
        }
        self.entries.withdraw()
    }

    fn reap(&mut self) {
        if rustix::io::read(&self.child_signals, &mut [0; 1024]).is_err() {
            return;
        }
        let mut has_ended = false;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let found =
                self.commands.iter_mut().find(|(_, command)| command.pid == pid && command.is_running());
            let Some((id, command)) = found else { continue };
            let exit = match status.terminating_signal() {
                Some(signal) => Exit::Signal(signal as u8),
                None => Exit::Code(status.exit_status().unwrap_or(255) as u8),
            };
            // A shell reports its killed child as 128 + SIGKILL.
            let out_of_memory = matches!(exit, Exit::Signal(9) | Exit::Code(137)) && {
                let before = std::mem::replace(&mut self.memory_kills, memory_kills(&self.kernel));
                self.memory_kills > before
            };
            command.exited(exit, out_of_memory);
            self.ready.insert(*id);
            has_ended = true;
        }
        if has_ended {
            // What a command wrote must outlast a kill of the engine, once its end is known.
            self.flush_disk();
            self.put_off_idling();
        }
        self.occupied.retain(Family::must_be_kept);
    }

    fn advance(&mut self) {
        let turn = self.last_sender + 1;
        let order: Vec<_> = self.ready.range(turn..).chain(self.ready.range(..turn)).copied().collect();
        for id in order {
            let Some(command) = self.commands.get_mut(&id) else { continue };
            if !self.link.is_busy() {
                self.last_sender = id;
            }
            let over = command.advance(&mut self.link);
            // On a busy link it may have stopped short, and needs another turn.
            if over || !self.link.is_busy() {
                self.ready.remove(&id);
            }
            if over && let Some(command) = self.commands.remove(&id) {
                self.let_go(command);
            }
        }
    }
}

/// How many processes the kernel has killed in this sandbox for memory.
fn memory_kills(kernel: &Kernel) -> u64 {
    let counters = match kernel {
        Kernel::Own => std::fs::read_to_string("/proc/vmstat").ok(),
        Kernel::Host(host) => host
            .memory_events
            .as_ref()
            .and_then(|mut file| file.rewind().and_then(|()| io::read_to_string(file)).ok()),
    };
    let counters = counters.unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

fn watch_children() -> io::Result<OwnedFd> {
    let signals = child_signal();
    // SAFETY: `signals` is an initialised set, and both calls only read it.
    let descriptor = unsafe {
        libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)
    };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: `signalfd` has just returned this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// Undoes, in a child, the block that [`watch_children`] needs.
pub fn unblock_signals() {
    // SAFETY: the set is initialised, and the call only reads it.
    unsafe { libc::sigprocmask(libc::SIG_UNBLOCK, &child_signal(), std::ptr::null_mut()) };
}

fn child_signal() -> libc::sigset_t {
    // SAFETY: a set is plain bits, so zeros are valid, and `sigaddset` writes within it.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        signals
    }
}
