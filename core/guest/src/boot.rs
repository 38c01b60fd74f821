//! From a bare kernel to an ordinary Linux system.

use std::ffi::{CStr, OsStr};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown, symlink};
use std::time::Duration;

use cloche_protocol::agent::{Entry, PORT_NAME, SHARE_TAG, Setup, ShareKind};
use cloche_protocol::{ByteBuf, Hello, VERSION};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit, umask};
use rustix::time::{ClockId, clock_settime};

use crate::link::Link;
use crate::{Step, network};

pub struct Booted {
    pub link: Link,
    pub env: Vec<(String, ByteBuf)>,
}

const KERNEL_FS: MountFlags = MountFlags::NOSUID.union(MountFlags::NOEXEC);

pub fn boot() -> io::Result<Booted> {
    umask(Mode::empty());
    // The root is a file system of its own, as nothing can pivot away from the initramfs.
    mount("tmpfs", "/root", "tmpfs", MountFlags::empty(), c"mode=755,size=90%")?;
    chdir("/root").step("enter the root")?;
    mount("proc", "proc", "proc", KERNEL_FS, c"")?;
    mount("sysfs", "sys", "sysfs", KERNEL_FS, c"")?;
    mount("devtmpfs", "dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount_move(".", "/").step("move the root")?;
    chroot(".").step("change the root")?;

    let mut link = Link::new(open_port()?);
    // libkrun's console may have come after the kernel tried to open it for the agent.
    if let Ok(console) = File::options().write(true).custom_flags(libc::O_NOCTTY).open("/dev/console") {
        let _ = rustix::stdio::dup2_stderr(console);
    }
    link.send(&Hello { protocol: VERSION });
    let setup: Setup = link.wait_for_message().step("receive the set-up")?;
    clock_settime(ClockId::Realtime, setup.since_epoch.try_into().step("read the time")?)
        .step("set the clock")?;

    mount_host_usr(setup.share)?;
    mount("devpts", "/dev/pts", "devpts", KERNEL_FS, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777")?;
    // Without `favordynmods`, each command would wait out an RCU grace period to join its cgroup.
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", KERNEL_FS, c"favordynmods")?;
    for (path, entry) in &setup.files {
        create(path, entry).step(format_args!("create {path}"))?;
    }
    rustix::system::sethostname(setup.hostname.as_bytes()).step("set the host name")?;
    network::configure()?;

    let descriptors = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    setrlimit(Resource::Nofile, descriptors).step("raise the descriptor limit")?;
    umask(Mode::from_raw_mode(0o022));
    Ok(Booted { link, env: setup.env })
}

/// Mounts the host's `/usr` under an overlay, so that writes stay in the guest's memory.
fn mount_host_usr(share: ShareKind) -> io::Result<()> {
    let (kind, options) = match share {
        ShareKind::Plan9 => {
            ("9p", c"trans=virtio,version=9p2000.L,cache=loose,access=any,msize=512000,noxattr")
        }
        ShareKind::VirtioFs => ("virtiofs", c""),
    };
    mount(SHARE_TAG, "/run/cloche/host", kind, MountFlags::RDONLY, options)?;
    folder("/run/cloche/upper", 0o755)?;
    folder("/run/cloche/work", 0o700)?;
    let layers =
        c"lowerdir=/run/cloche/host,upperdir=/run/cloche/upper,workdir=/run/cloche/work,redirect_dir=on";
    mount("overlay", "/usr", "overlay", MountFlags::empty(), layers)
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    folder(target, 0o755)?;
    rustix::mount::mount(source, target, kind, flags, options).step(format_args!("mount {kind} on {target}"))
}

fn folder(path: &str, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).step(format_args!("create {path}"))
}

fn create(path: &str, entry: &Entry) -> io::Result<()> {
    match entry {
        Entry::Folder { mode, owner: 0 } => folder(path, *mode),
        Entry::Folder { mode, owner } => {
            folder(path, *mode).and_then(|()| chown(path, Some(*owner), Some(*owner)))
        }
        Entry::File(contents) => io::Write::write_all(
            &mut File::options().write(true).create_new(true).mode(0o644).open(path)?,
            contents,
        ),
        Entry::Link(target) => symlink(OsStr::from_bytes(target), path),
    }
}

/// Ports and their names arrive a moment after the device. The supervisor bounds the wait.
fn open_port() -> io::Result<File> {
    loop {
        for port in fs::read_dir("/sys/class/virtio-ports").step("list the ports")?.flatten() {
            if fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim_end() == PORT_NAME) {
                let device = std::path::Path::new("/dev").join(port.file_name());
                let mut options = File::options();
                return options
                    .read(true)
                    .write(true)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(device)
                    .step("open the port");
            }
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
