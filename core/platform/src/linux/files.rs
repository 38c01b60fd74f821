//! The user's files.

use std::fs::{File, Metadata};
use std::hash::Hash;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Opens a log for appending, readable by its owner alone if it is new. A pipe that nobody reads
/// gives errors, as it must not hold up the supervisor.
pub fn open_log(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)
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
