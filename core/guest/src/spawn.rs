//! Starts a command's process, with its user, directory, and pipes or terminal.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use cloche_protocol::ByteBuf;
use cloche_protocol::command::{CommandSpec, StartFailure, TerminalSize};
use cloche_protocol::user::User;
use rustix::fs::{OFlags, fchown, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Pid, Uid};
use rustix::pty::OpenptFlags;
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::Kernel;

/// A child can report only an `errno`; this is added to one that came from its directory.
const IN_DIRECTORY: i32 = 10_000;

/// The agent's ends of a command's streams. With a terminal, stdin and stdout are both its master.
pub struct Streams {
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: Option<OwnedFd>,
}

pub fn spawn(
    spec: &CommandSpec,
    env: &[(String, ByteBuf)],
    kernel: &Kernel,
    cgroup_door: Option<File>,
) -> Result<(Pid, Streams), StartFailure> {
    // An image may have a pipe there, or a file without end.
    let read = |path| {
        let is_usable = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() <= 16 << 20);
        String::from_utf8_lossy(&is_usable.then(|| fs::read(path).ok()).flatten().unwrap_or_default())
            .into_owned()
    };
    let user = User::find(spec.user.as_deref().unwrap_or("0"), &read("/etc/passwd"), &read("/etc/group"));
    let user = user.ok_or(StartFailure::UnknownUser)?;
    // The user owns its streams, or could not open `/dev/stdout`. On the host's kernel it does already.
    let owner = matches!(kernel, Kernel::Own).then(|| Uid::from_raw(user.uid));
    let (program, arguments) = spec.arguments.split_first().ok_or(StartFailure::NotFound)?;
    let mut command = Command::new(OsStr::from_bytes(program));
    command.args(arguments.iter().map(|argument| OsStr::from_bytes(argument)));
    command.env_clear().env("HOME", &user.home);
    if let Some(name) = &user.name {
        command.env("USER", name).env("LOGNAME", name);
    }
    if spec.terminal.is_some() {
        command.env("TERM", "xterm-256color");
    }
    command.envs(env.iter().chain(&spec.env).map(|(name, value)| (name, OsStr::from_bytes(value))));

    let streams = match spec.terminal {
        Some(size) => attach_terminal(&mut command, size, owner),
        None => attach_pipes(&mut command, spec.stdin, owner),
    };
    let streams = streams.map_err(other)?;
    prepare_child(&mut command, spec, &user, kernel.clone(), cgroup_door).map_err(other)?;
    let child = command.spawn().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENOTDIR) => StartFailure::NotFound,
        Some(errno @ IN_DIRECTORY..) => StartFailure::BadDirectory(errno - IN_DIRECTORY),
        Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) | None => other(error),
        Some(errno) => StartFailure::NotExecutable(errno),
    })?;
    Ok((Pid::from_child(&child), streams))
}

pub fn resize(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    Ok(tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}

pub fn other(error: io::Error) -> StartFailure {
    StartFailure::Other(error.raw_os_error().unwrap_or(libc::EINVAL))
}

fn prepare_child(
    command: &mut Command,
    spec: &CommandSpec,
    user: &User,
    kernel: Kernel,
    cgroup_door: Option<File>,
) -> io::Result<()> {
    let directory = CString::new(spec.directory.as_ref().map_or(user.home.as_bytes(), |path| path))?;
    let (has_terminal, names_directory) = (spec.terminal.is_some(), spec.directory.is_some());
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<_> = user.groups.iter().map(|group| Gid::from_raw(*group)).collect();
    let task = spec.task.zip(spec.arguments.first().cloned());
    let in_child = move || {
        if let Some(door) = &cgroup_door {
            rustix::io::write(door, b"0")?;
        }
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        crate::server::unblock_signals();
        match &kernel {
            Kernel::Own => set_thread_groups(&groups)
                .and_then(|()| set_thread_gid(gid))
                .and_then(|()| set_thread_uid(uid))?,
            Kernel::Host(host) => (host.become_user)(uid.as_raw(), gid.as_raw())?,
        }
        // A user without a home stays in `/`.
        if let Some(errno) = rustix::process::chdir(directory.as_c_str()).err().filter(|_| names_directory) {
            return Err(io::Error::from_raw_os_error(IN_DIRECTORY + errno.raw_os_error()));
        }
        task.as_ref().map_or(Ok(()), |(task, path)| crate::files::become_task(*task, path))
    };
    // SAFETY: the agent has one thread, so the child inherits no held lock.
    unsafe { command.pre_exec(in_child) };
    Ok(())
}

fn attach_pipes(command: &mut Command, with_stdin: bool, owner: Option<Uid>) -> io::Result<Streams> {
    let pipe = || -> io::Result<_> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fchown(&reader, owner, None)?;
        Ok((reader, writer))
    };
    let (stdout, writer) = pipe()?;
    command.stdout(writer);
    let (stderr, writer) = pipe()?;
    command.stderr(writer).stdin(Stdio::null());
    let mut stdin = None;
    if with_stdin {
        let (reader, writer) = pipe()?;
        command.stdin(reader);
        stdin = Some(nonblocking(writer)?);
    }
    Ok(Streams { stdin, stdout: nonblocking(stdout)?, stderr: Some(nonblocking(stderr)?) })
}

fn attach_terminal(command: &mut Command, size: TerminalSize, owner: Option<Uid>) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = nonblocking(rustix::pty::openpt(flags)?)?;
    rustix::pty::unlockpt(&master)?;
    resize(&master, size)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    fchown(&terminal, owner, None)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    Ok(Streams { stdin: Some(master.try_clone()?), stdout: master, stderr: None })
}

fn nonblocking(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    fcntl_setfl(&descriptor, OFlags::NONBLOCK)?;
    Ok(descriptor)
}
