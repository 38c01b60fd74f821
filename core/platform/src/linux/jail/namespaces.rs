//! New namespaces of every kind, with a root that holds only what the engine needs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::Mode;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind_recursive, mount_change,
};
use rustix::process::{chdir, pivot_root, umask};

use super::identity::Identity;
use super::warden::{self, Side};
use super::{Inmate, Step};
use crate::Unavailable;
use crate::hypervisor::DEVICE;
use crate::machine::{SYSTEM_FOLDER, SYSTEM_LINKS};

const ALL: libc::c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;
/// Any folder will do to build the new root on, as the mount is private.
const STAGE: &str = "/sys";
const HARMLESS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Forks a child into the namespaces. The inner error says that this host restricts them, and is
/// returned in the warden alone, with no child left.
///
/// # Safety
///
/// The process must have one thread.
pub unsafe fn fork_into(
    identity: &Identity,
    inmate: Inmate,
) -> Result<Result<Side, Unavailable>, Unavailable> {
    let (mut to_child, mut to_warden) = UnixStream::pair().step("make a socket")?;
    // SAFETY: by this function's contract.
    let child = match unsafe { warden::fork(ALL) } {
        Ok(Side::Warden(child)) => child,
        Ok(Side::Inmate) => {
            drop(to_child);
            if to_warden.read_exact(&mut [0]).is_err() {
                std::process::exit(1);
            }
            identity.assume_inside()?;
            // These first mounts are what a restricted host refuses.
            if let Err(error) = start_root() {
                let _ = to_warden.write_all(&error.raw_os_error().unwrap_or(libc::EIO).to_ne_bytes());
                std::process::exit(1);
            }
            return finish_root(inmate).map(|()| Ok(Side::Inmate));
        }
        Err(error) => return restriction(error).map(Err),
    };
    drop(to_warden);
    let mut errno = [0; 4];
    let error = match identity.map(child.pid).and_then(|()| to_child.write_all(&[0])) {
        Err(error) => error,
        Ok(()) if to_child.read_exact(&mut errno).is_ok() => {
            io::Error::from_raw_os_error(i32::from_ne_bytes(errno))
        }
        Ok(()) => return Ok(Ok(Side::Warden(child))),
    };
    child.end();
    restriction(error).map(Err)
}

fn start_root() -> io::Result<()> {
    umask(Mode::from_raw_mode(0o022));
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("tmpfs", STAGE, "tmpfs", HARMLESS, c"mode=755,size=64k")?;
    chdir(STAGE)?;
    // Engines open their descriptors again through /proc/self/fd. Landlock forbids the rest of it.
    fs::create_dir("proc")?;
    Ok(mount("proc", "proc", "proc", HARMLESS, c"subset=pid")?)
}

fn finish_root(inmate: Inmate) -> Result<(), Unavailable> {
    fs::create_dir("usr").step("make /usr")?;
    mount_bind_recursive(SYSTEM_FOLDER, "usr").step("bind /usr")?;
    restrict_mounts(c"usr", libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV)
        .step("make /usr read-only")?;
    for name in SYSTEM_LINKS {
        if let Ok(target) = fs::read_link(Path::new("/").join(name)) {
            std::os::unix::fs::symlink(target, name).step(format_args!("link /{name}"))?;
        }
    }
    if inmate == Inmate::Hypervisor {
        fs::create_dir("dev").and_then(|()| File::create("dev/kvm")).step("make /dev")?;
        mount_bind_recursive(DEVICE, "dev/kvm").step("bind the hypervisor")?;
    }
    pivot_root(".", ".").step("change the root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH).step("let go of the host's root")?;
    chdir("/").step("enter the root")?;
    restrict_mounts(c"/", libc::MOUNT_ATTR_RDONLY).step("make the root read-only")?;
    rustix::system::sethostname(b"cloche").step("hide the host's name")
}

/// Sets flags on a mount and all below it, which a remount would miss.
fn restrict_mounts(path: &std::ffi::CStr, flags: u64) -> io::Result<()> {
    let change = libc::mount_attr { attr_set: flags, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: the kernel reads the string and `change`, whose size is passed; both outlive the call.
    let result = unsafe {
        let (at, below) = (libc::AT_FDCWD, libc::AT_RECURSIVE);
        libc::syscall(
            libc::SYS_mount_setattr,
            at,
            path.as_ptr(),
            below,
            &raw const change,
            size_of_val(&change),
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Explains an error that means "not on this host". Any other is a failure, and no cause to go on
/// with less.
fn restriction(error: io::Error) -> Result<Unavailable, Unavailable> {
    if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSPC | libc::EINVAL)) {
        return Err(error).step("create namespaces");
    }
    let switches = [
        ("kernel/apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel/unprivileged_userns_clone", "0", "1"),
        ("user/max_user_namespaces", "0", "15000"),
    ];
    let is_off = |(name, off, _): &(&str, &str, &str)| {
        fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|value| value.trim() == *off)
    };
    let fix = match switches.into_iter().find(is_off) {
        Some((name, _, on)) => format!("run `sudo sysctl -w {}={on}`", name.replace('/', ".")),
        None => "in a container, pass `--security-opt seccomp=unconfined --security-opt apparmor=unconfined \
                 --security-opt systempaths=unconfined`"
            .into(),
    };
    Ok(Unavailable::new("this host restricts user namespaces", fix))
}
