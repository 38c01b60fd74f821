//! A VM's own disk: a sparse file with no name, which is gone when its engine is.

use std::fs::{File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::machine::is_program;
use crate::Unavailable;

/// No journal and no spare superblocks: it never outlives a crash, and little is written at first.
const FEATURES: &str = "none,sparse_super2,filetype,extent,dir_index,dir_nlink,ext_attr,extra_isize,flex_bg,large_file,huge_file,uninit_bg";
const OPTIONS: &str = "lazy_itable_init=1,nodiscard,num_backup_sb=0,packed_meta_blocks=1,root_owner=0:0";

/// An empty ext4 file system, in `folder` if that is there.
pub fn create(folder: Option<&Path>, mebibytes: u32) -> Result<File, Unavailable> {
    let program = ["/usr/sbin/mke2fs", "/sbin/mke2fs"].into_iter().find(|path| is_program(path.as_ref()));
    let program = program
        .ok_or_else(|| Unavailable::new("the guest's disk needs mke2fs", "install the package e2fsprogs"))?;
    let folder = folder.filter(|folder| folder.is_dir()).unwrap_or(Path::new("/var/tmp"));
    let create = || {
        let disk = tempfile::tempfile_in(folder)?;
        disk.set_len(u64::from(mebibytes) << 20)?;
        // The engine opens it again, perhaps as another user. Nobody else can find it.
        disk.set_permissions(Permissions::from_mode(0o666))?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), disk.as_raw_fd());
        let mut format = Command::new(program);
        format.args([
            "-qF", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-O", FEATURES, "-E", OPTIONS, &path,
        ]);
        match super::programs::ask(format, b"")? {
            answer if answer.status.success() => Ok(disk),
            answer => Err(std::io::Error::other(String::from_utf8_lossy(answer.stderr.trim_ascii()))),
        }
    };
    create().map_err(|error| {
        let problem = format!("cannot make the guest's disk in {}: {error}", folder.display());
        Unavailable::new(
            problem,
            "make room there, ask for a smaller `--disk`, or set CLOCHE_HOME to a folder with room",
        )
    })
}
