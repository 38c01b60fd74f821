//! A cgroup per command, so that a kill also reaches what left the command's session.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use cloche_protocol::command::CommandId;

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create(id: CommandId) -> io::Result<Self> {
        let path = PathBuf::from(format!("/sys/fs/cgroup/command-{id}"));
        fs::create_dir(&path).map(|()| Self(path))
    }

    /// A process joins by writing `0` to this file.
    pub fn door(&self) -> io::Result<File> {
        File::options().write(true).open(self.0.join("cgroup.procs"))
    }

    pub fn kill(&self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
    }

    pub fn is_empty(&self) -> bool {
        !fs::read_to_string(self.0.join("cgroup.events")).is_ok_and(|events| events.contains("populated 1"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
