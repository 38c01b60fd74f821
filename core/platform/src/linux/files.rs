//! Files that cloche writes for its user.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Opens a log for appending, readable by its owner alone if it is new. A pipe that nobody reads
/// gives errors, as it must not hold up the supervisor.
pub fn open_log(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)
}
