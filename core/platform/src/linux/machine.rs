//! Facts about this machine.

use std::ffi::{OsStr, OsString};
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The folder that the `host` image shares.
pub const SYSTEM_FOLDER: &str = "/usr";
/// The names in `/` that lead into it.
pub const SYSTEM_LINKS: [&str; 6] = ["bin", "sbin", "lib", "lib32", "lib64", "libx32"];

/// The addresses of this machine's own interfaces.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
}

/// The addresses of exactly this name. The resolver's search domains would turn an allowed `wiki`
/// into a denied `wiki.corp.example`; a final dot stops that, but also hides the hosts file.
pub fn look_up(name: &str) -> io::Result<Vec<IpAddr>> {
    let listed = listed_in(&String::from_utf8_lossy(&std::fs::read("/etc/hosts").unwrap_or_default()), name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    Ok((format!("{name}."), 0).to_socket_addrs()?.map(|address| address.ip()).collect())
}

fn listed_in(hosts: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next()?.parse().ok().filter(|_| words.any(|word| word.eq_ignore_ascii_case(name)))
    };
    hosts.lines().filter_map(address).collect()
}

/// Changes whenever the machine starts.
pub fn boot_id() -> Vec<u8> {
    std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// Its make, its model and its features.
pub fn processor() -> String {
    let Ok(file) = std::fs::File::open("/proc/cpuinfo") else { return String::new() };
    let first = io::BufRead::lines(io::BufReader::new(file))
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    first
        .filter(|line| ["vendor_id", "model name", "flags"].iter().any(|key| line.starts_with(key)))
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn memory_mib() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram * u64::from(info.mem_unit)) >> 20
}

pub fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    io::Read::read_exact(&mut std::fs::File::open("/dev/urandom")?, &mut bytes)?;
    Ok(bytes)
}

/// The real path of a program on `PATH`. Relative entries are passed over, as the working directory
/// may be a checkout that nobody has read.
pub fn find_program(name: &str) -> Option<PathBuf> {
    program_folders().map(|folder| folder.join(name)).find(|path| is_program(path))?.canonicalize().ok()
}

/// The absolute entries of `PATH`.
pub fn program_folders() -> impl Iterator<Item = PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin".into());
    std::env::split_paths(&path).filter(|folder| folder.is_absolute()).collect::<Vec<_>>().into_iter()
}

pub fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The command that installs QEMU on this distribution.
pub fn qemu_install_command() -> &'static str {
    let managers = [
        ("/usr/bin/apt-get", "sudo apt-get install qemu-system-x86"),
        ("/usr/bin/dnf", "sudo dnf install qemu-system-x86-core"),
        ("/usr/bin/pacman", "sudo pacman -S qemu-system-x86"),
        ("/usr/bin/zypper", "sudo zypper install qemu-x86"),
    ];
    managers.into_iter().find(|(manager, _)| Path::new(manager).exists()).unwrap_or(managers[0]).1
}

/// A host string as the guest, which is Linux, takes it.
pub fn guest_bytes(text: &OsStr) -> Vec<u8> {
    text.as_bytes().to_vec()
}

pub fn from_guest_bytes(bytes: &[u8]) -> OsString {
    OsString::from_vec(bytes.to_vec())
}

/// Measures the CPU's time-stamp counter, which an emulated guest reads as its own.
pub struct TscMeter(Instant, u64);

impl TscMeter {
    pub fn start() -> Self {
        // A pair taken across an interruption would be wrong, so keep the tightest of a few.
        let sample = |_| {
            let (before, now, after) = (tsc(), Instant::now(), tsc());
            (after.wrapping_sub(before), now, before.midpoint(after))
        };
        let (_, now, ticks) = (0..16).map(sample).min().expect("there are samples");
        Self(now, ticks)
    }

    pub fn kilohertz(self) -> u64 {
        std::thread::sleep(Duration::from_millis(3).saturating_sub(self.0.elapsed()));
        let end = Self::start();
        (end.1.wrapping_sub(self.1) as f64 / (end.0 - self.0).as_secs_f64() / 1000.0).round() as u64
    }
}

fn tsc() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hosts_file_gives_exact_names() {
        let hosts =
            "10.0.0.1 wiki.corp Wiki\n::1 wiki\n10.0.0.2 other # wiki\n# 10.0.0.3 wiki\n10.0.0.4 wiki.corp\n";
        assert_eq!(format!("{:?}", super::listed_in(hosts, "wiki")), "[10.0.0.1, ::1]");
    }
}
