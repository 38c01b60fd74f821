//! The user's files.

use std::fs::{File, Metadata};
use std::hash::Hash;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How long a log's reader may stall. A write holds up the supervisor.
const STALL_LIMIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// Opens a log for appending, readable by its owner alone if it is new.
pub fn open_log(path: &Path) -> io::Result<File> {
    // Opened again, it would have an offset of its own, and the two would overwrite each other.
    if ["/dev/stderr", "/dev/fd/2"].iter().any(|stderr| path == Path::new(stderr)) {
        return Ok(io::stderr().as_fd().try_clone_to_owned()?.into());
    }
    File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)
}

/// A file, or a pipe whose reader is waited for, but not for ever.
pub struct LogFile(pub File);

impl LogFile {
    /// The log that the supervisor was started with.
    pub fn inherited() -> io::Result<Self> {
        Ok(Self(io::stdout().as_fd().try_clone_to_owned()?.into()))
    }
}

impl io::Write for LogFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], Some(&STALL_LIMIT))? == 0 {
            return Err(io::Error::other("nothing has read it for 10 s"));
        }
        match self.0.write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(io::ErrorKind::Interrupted.into()),
            written => written,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where cloche keeps what it stores: `CLOCHE_HOME`, else the platform's data folder.
pub fn data_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let data = || variable("XDG_DATA_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    variable("CLOCHE_HOME").or_else(|| Some(data()?.join("cloche")))
}

/// Changes whenever a file does, as no user can set its change time.
pub fn stamp(file: &Metadata) -> impl Hash + use<> {
    (file.ino(), file.size(), file.mode(), file.ctime(), file.ctime_nsec())
}
