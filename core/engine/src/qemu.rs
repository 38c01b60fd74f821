//! QEMU's emulated `microvm`, or for arm64 its `virt`, for hosts without hardware virtualisation.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use cloche_platform::Unavailable;
use cloche_platform::engine::{become_program, pass_on, pass_on_to_reread, path_of};
use cloche_platform::jail::Inmate;
use cloche_platform::machine::{self, EMULATOR_FOLDER, SYSTEM_FOLDER};
use cloche_protocol::Architecture;
use cloche_protocol::agent::{FOLDERS_PATH, FOLDERS_TAG, PORT_NAME, SHARE_TAG, ShareKind};
use cloche_protocol::network::GUEST_MAC;

use crate::launch::Outside;
use crate::{Engine, MachineSpec, initramfs, kernel_parameters};

/// What differs with the guest's architecture.
struct Board {
    program: &'static str,
    machine: &'static str,
    cpu: &'static str,
    parameters: &'static str,
}

const MICROVM: Board = Board {
    program: "qemu-system-x86_64",
    machine: "microvm,acpi=off",
    // The emulator copies strings a byte at a time, so it must not claim to be fast at that.
    cpu: "max,-erms,-fsrm,-svm",
    parameters: "console=ttyS0 reboot=t",
};

const VIRT: Board = Board {
    program: "qemu-system-aarch64",
    machine: "virt,acpi=off,gic-version=3,its=off",
    // The guest's kernel uses none of these.
    cpu: "max,pauth=off,sve=off,pmu=off",
    parameters: "console=ttyAMA0",
};

fn board(guest: Architecture) -> Board {
    match guest {
        Architecture::X86_64 => MICROVM,
        Architecture::Arm64 => VIRT,
    }
}

/// Only Landlock keeps QEMU from opening the file again, to write to it. Without that it gets a copy.
fn open_kernel(path: &Path) -> io::Result<File> {
    let mut kernel = File::open(path)?;
    if !cfg!(target_os = "linux") || cloche_platform::jail::has_landlock() {
        return Ok(kernel);
    }
    let mut copy = cloche_platform::memory::file("kernel")?;
    io::copy(&mut kernel, &mut copy).map(|_| copy)
}

pub struct Qemu;

impl Engine for Qemu {
    fn check(&self, guest: Architecture) -> Result<Option<PathBuf>, Unavailable> {
        let program = board(guest).program;
        let problem = match machine::find_program(program) {
            Some(path) if path.starts_with(EMULATOR_FOLDER) => return Ok(Some(path)),
            Some(path) => {
                format!("{} is outside {EMULATOR_FOLDER}, which is all that the jail holds", path.display())
            }
            None => format!("{program} is not on PATH"),
        };
        let fix = if guest == Architecture::HOST {
            format!("run `{}`", machine::qemu_install_command())
        } else {
            format!("install the package that has {program}")
        };
        Err(Unavailable::new(problem, fix))
    }

    fn share(&self) -> Option<ShareKind> {
        Some(ShareKind::Plan9)
    }

    fn run(&self, spec: &MachineSpec, outside: Outside<'_>) -> io::Result<Infallible> {
        #[cfg(target_arch = "x86_64")]
        let meter = machine::TscMeter::start();
        let (guest, (cpus, memory_mib)) = (spec.runtime.architecture(), spec.shape()?);
        let board = board(guest);
        let (kernel, saved) = (open_kernel(&spec.runtime.kernel)?, spec.saved_memory()?);
        let initramfs = saved.is_none().then(|| initramfs::build(&spec.runtime)).transpose()?;
        let inside = outside.enter_jail(Inmate::Emulator, Some(&kernel))?;
        let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
        let mut qemu = Command::new(spec.choice.program.as_ref().ok_or(io::ErrorKind::NotFound)?);
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
            .args(["-accel", "tcg,tb-size=256", "-machine", board.machine, "-cpu", board.cpu])
            .args(["-smp", &cpus.to_string(), "-m", &memory_mib.to_string()])
            .arg("-kernel")
            .arg(pass_on_to_reread(kernel)?)
            .args(["-global", "virtio-mmio.force-legacy=false"])
            .args(["-device", "virtio-serial-device,max_ports=2"])
            .args(["-chardev", &format!("socket,id=agent,fd={}", pass_on(inside.agent)?)])
            .args(["-device", &format!("virtserialport,chardev=agent,name={PORT_NAME}")])
            .args(["-netdev", &format!("socket,id=net,fd={}", pass_on(inside.network)?)])
            .args(["-device", &format!("virtio-net-device,netdev=net,mac={mac}")]);
        if let Some(initramfs) = initramfs {
            let parameters = format!("{} {}", kernel_parameters(guest), board.parameters);
            // Told both clocks' rates, the kernel need not measure them, which on a busy host fails.
            #[cfg(target_arch = "x86_64")]
            let parameters = match guest {
                Architecture::X86_64 => {
                    format!("{parameters} tsc=reliable tsc_early_khz={} lapic_khz=1000000", meter.kilohertz())
                }
                Architecture::Arm64 => parameters,
            };
            qemu.args(["-initrd", &path_of(pass_on(initramfs)?), "-append", &parameters]);
        }
        let devices = spec.devices();
        if devices.is_lasting {
            qemu.args(["-device", "virtio-balloon-device,free-page-reporting=on"]);
        }
        if devices.is_lasting || spec.is_blank() || saved.is_some() {
            qemu.args(["-chardev", &format!("socket,id=monitor,fd={}", pass_on(inside.monitor)?)])
                .args(["-mon", "chardev=monitor,mode=control"]);
        }
        if let Some(saved) = saved {
            qemu.args(["-incoming", &format!("fd:{}", pass_on(saved)?)]);
        }
        for (index, disk) in inside.disks.into_iter().enumerate() {
            let (read_only, path) =
                (if disk.is_writable { "off" } else { "on" }, path_of(pass_on(disk.file)?));
            // A full host disk is the guest's error to see; QEMU would rather pause.
            let cache = if spec.kept.is_some() { "writeback" } else { "unsafe" };
            // QEMU knows this option only on Linux.
            let keep_cache = if cfg!(target_os = "linux") { ",file.drop-cache=off" } else { "" };
            let options =
                format!("readonly={read_only},cache={cache},file.locking=off{keep_cache},werror=report");
            qemu.args(["-drive", &format!("if=none,id=disk{index},format=raw,file={path},{options}")]);
            // `virt` hands out its slots from the last, and the kernel names the disks from the first.
            let slot = if guest == Architecture::Arm64 {
                format!(",bus=virtio-mmio-bus.{index}")
            } else {
                String::new()
            };
            qemu.args(["-device", &format!("virtio-blk-device,drive=disk{index}{slot}")]);
        }
        let system = devices.shares_system.then_some((SHARE_TAG, SYSTEM_FOLDER, "on"));
        let folders = devices.shares_folders.then_some((FOLDERS_TAG, FOLDERS_PATH, "off"));
        for (tag, path, read_only) in system.into_iter().chain(folders) {
            let options = format!("path={path},readonly={read_only},security_model=none,multidevs=remap");
            // `synth` is an empty file system in QEMU's own memory.
            let source = if spec.is_blank() { "synth".into() } else { format!("local,{options}") };
            qemu.args(["-fsdev", &format!("{source},id={tag}")]);
            qemu.args(["-device", &format!("virtio-9p-device,fsdev={tag},mount_tag={tag}")]);
        }
        Err(become_program(qemu))
    }
}
