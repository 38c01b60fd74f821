//! The jail's root, which holds only what its engine needs.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::fs::{CWD, Mode};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change};
use rustix::process::{chdir, pivot_root, umask};

use super::folders::{self, Reach};
use super::{Inmate, Plan, Step};
use crate::Unavailable;
use crate::hypervisor;
use crate::machine::{self, SYSTEM_FOLDER, SYSTEM_LINKS};

/// Any folder will do to build the new root on, as the mount is private.
const STAGE: &str = "/sys";
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const COMMAND_DEVICES: [&str; 6] =
    ["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];
/// What in /proc tells of the host's secrets, its other processes or its hardware.
const HIDDEN_IN_PROC: [&str; 8] =
    ["cmdline", "kallsyms", "kcore", "key-users", "keys", "sched_debug", "sysrq-trigger", "timer_list"];

/// The first mounts, which are what a host that restricts namespaces refuses.
pub fn start(plan: &Plan<'_>) -> io::Result<()> {
    umask(Mode::from_raw_mode(0o022));
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let (size_mib, proc_options) = match (plan.inmate, plan.limits.memory_mib) {
        (Inmate::Commands, memory) => {
            let limits = memory
                .map(|limit| u64::from(limit) * 9 / 10)
                .into_iter()
                .chain(plan.limits.disk_mib.map(u64::from));
            (limits.min().unwrap_or(machine::memory_mib() / 4), c"")
        }
        // Engines open their descriptors again through /proc/self/fd. Landlock forbids the rest.
        _ => (1, c"subset=pid"),
    };
    let options = std::ffi::CString::new(format!("mode=755,size={size_mib}M"))?;
    mount("tmpfs", STAGE, "tmpfs", PLAIN, options.as_c_str())?;
    chdir(STAGE)?;
    fs::create_dir("proc")?;
    Ok(mount("proc", "proc", "proc", PLAIN | MountFlags::NOEXEC, proc_options)?)
}

pub fn finish(plan: &Plan<'_>, mut trees: Vec<OwnedFd>) -> Result<(), Unavailable> {
    let mut layers = trees.split_off(plan.folders.len()).into_iter();
    let (kept, earlier) = (plan.kept.and_then(|_| layers.next()), plan.earlier.and_then(|_| layers.next()));
    let image = layers.next();
    if kept.is_some() || earlier.is_some() || image.is_some() {
        enter_overlay(image.as_ref(), earlier.as_ref(), kept.as_ref()).step("mount the guest's root")?;
    }
    if image.is_none() && !(plan.inmate == Inmate::Hypervisor && plan.image.is_some()) {
        make_folder("usr".as_ref()).and_then(|()| bind_read_only(SYSTEM_FOLDER, "usr")).step("bind /usr")?;
    }
    folders::make_places(&trees).step("make places for the folders")?;
    match plan.inmate {
        Inmate::Commands => add_devices(&COMMAND_DEVICES).and_then(|()| add_terminals()).step("make /dev")?,
        Inmate::Hypervisor => add_devices(&[hypervisor::DEVICE]).step("bind the hypervisor")?,
        Inmate::Emulator => link_system().step("link to /usr")?,
    }
    pivot_root(".", ".").step("change the root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH).step("let go of the host's root")?;
    chdir("/").step("enter the root")?;
    if plan.inmate != Inmate::Commands {
        File::open("/")
            .and_then(|root| folders::make_read_only(root, Reach::AllBelow))
            .step("seal the root")?;
    }
    folders::attach(plan.folders, trees)?;
    rustix::system::sethostname(b"cloche").step("hide the host's name")
}

/// Goes on in an overlay of the image. The host's root is still in reach, so whatever the jail makes
/// next must lie in a fresh file system: a link of the image's, or of an earlier guest's, could lead anywhere.
fn enter_overlay(
    image: Option<&OwnedFd>,
    earlier: Option<&OwnedFd>,
    kept: Option<&OwnedFd>,
) -> io::Result<()> {
    ["lower", "earlier", "written", "root"].iter().try_for_each(fs::create_dir)?;
    if let Some(earlier) = earlier {
        folders::mount_on(earlier, folders::open(CWD, "earlier")?)?;
        // What has changed in a workspace is read from its upper layer, so that cannot become a lower one.
        crate::trees::copy("earlier/changes".as_ref(), "written/changes".as_ref())?;
        folders::make_read_only(earlier, Reach::AllBelow)?;
    }
    if let Some(image) = image {
        folders::make_read_only(image, Reach::AllBelow)?;
        folders::mount_on(image, folders::open(CWD, "lower")?)?;
    }
    if let Some(kept) = kept {
        folders::make_plain(kept)?;
        folders::mount_on(kept, folders::open(CWD, "written")?)?;
    }
    // A guest sees only what is inside these, so none is a link.
    ["written/upper", "written/work", "written/changes"].iter().try_for_each(fs::create_dir_all)?;
    let lower = if earlier.is_some() { "earlier/upper:lower" } else { "lower" };
    let layers = std::ffi::CString::new(format!(
        "lowerdir={lower},upperdir=written/upper,workdir=written/work,userxattr"
    ))?;
    mount("overlay", "root", "overlay", PLAIN, &*layers)?;
    ["proc", "dev", "run", "run/cloche"]
        .iter()
        .try_for_each(|name| make_folder(&Path::new("root").join(name)))?;
    rustix::mount::mount_move("proc", "root/proc")?;
    for (fresh, place) in [("dev", "root/dev"), ("own", "root/run/cloche")] {
        fs::create_dir(fresh)?;
        rustix::mount::mount_bind(fresh, place)?;
    }
    if kept.is_some() || earlier.is_some() {
        fs::create_dir("own/changes")?;
        rustix::mount::mount_bind("written/changes", "root/run/cloche/changes")?;
    }
    Ok(chdir("root")?)
}

/// In place of any file or link.
fn make_folder(place: &Path) -> io::Result<()> {
    if place.symlink_metadata().is_ok_and(|file| file.is_dir()) {
        return Ok(());
    }
    let _ = fs::remove_file(place);
    fs::create_dir(place)
}

/// Comes after the agent has set up its network through /proc/sys.
pub fn seal_proc() -> Result<(), Unavailable> {
    let hidden = HIDDEN_IN_PROC.map(|name| ("/dev/null".to_owned(), format!("/proc/{name}")));
    let read_only =
        ["sys", "irq", "bus", "fs"].map(|name| (format!("/proc/{name}"), format!("/proc/{name}")));
    for (source, place) in hidden.into_iter().chain(read_only) {
        match bind_read_only(&source, &place) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result.step(format_args!("seal {place}"))?,
        }
    }
    Ok(())
}

fn bind_read_only(source: &str, place: &str) -> io::Result<()> {
    let place = folders::open(CWD, place)?;
    let tree = folders::copy_mounts(folders::open(CWD, Path::new(source).canonicalize()?)?)?;
    folders::make_read_only(&tree, Reach::AllBelow)?;
    folders::mount_on(&tree, place)
}

/// A device on a read-only mount can be written to, but its mode cannot be changed.
fn add_devices(devices: &[&str]) -> io::Result<()> {
    fs::create_dir_all("dev")?;
    devices
        .iter()
        .try_for_each(|device| File::create(&device[1..]).and_then(|_| bind_read_only(device, &device[1..])))
}

fn add_terminals() -> io::Result<()> {
    fs::create_dir("dev/pts")?;
    mount("devpts", "dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, c"ptmxmode=666,max=1024")?;
    symlink("pts/ptmx", "dev/ptmx")
}

fn link_system() -> io::Result<()> {
    let links = SYSTEM_LINKS
        .into_iter()
        .filter_map(|name| Some((fs::read_link(Path::new("/").join(name)).ok()?, name)));
    links.into_iter().try_for_each(|(target, name)| symlink(target, name))
}
