//! Facts about this machine.

use std::arch::x86_64::{__cpuid_count, CpuidResult};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::windows::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use windows_sys::Wdk::System::SystemInformation::{NtQuerySystemInformation, SystemTimeOfDayInformation};
use windows_sys::Win32::Security::Cryptography::ProcessPrng;
use windows_sys::Win32::System::SystemInformation::{
    GetSystemWindowsDirectoryW, GlobalMemoryStatusEx, MEMORYSTATUSEX,
};

use super::calls::checked;

/// From the system, and not from a variable.
pub(super) fn windows_folder() -> PathBuf {
    let mut path = [0; 260];
    // SAFETY: the length is the buffer's.
    let length = unsafe { GetSystemWindowsDirectoryW(path.as_mut_ptr(), path.len() as u32) };
    OsString::from_wide(path.get(..length as usize).unwrap_or_default()).into()
}

/// Without these a process has no sockets, and no place for temporary files. They are in the order that Windows keeps.
pub(super) fn needed_variables() -> [(&'static str, OsString); 2] {
    [("SystemRoot", windows_folder().into()), ("TMP", std::env::temp_dir().into())]
}

pub(crate) fn hosts_file() -> PathBuf {
    windows_folder().join(r"System32\drivers\etc\hosts")
}

/// Changes whenever the machine starts, and also when its clock is set.
pub fn boot_id() -> Vec<u8> {
    let mut times = [0u64; 6];
    // SAFETY: the size is the buffer's, and the last pointer may be null.
    let status = unsafe {
        NtQuerySystemInformation(
            SystemTimeOfDayInformation,
            times.as_mut_ptr().cast(),
            size_of_val(&times) as u32,
            null_mut(),
        )
    };
    // The first is the time of the boot. If that is unknown, nothing counts as being of this boot.
    if status >= 0 {
        times[0].to_le_bytes().into()
    } else {
        random_bytes::<8>().map(Vec::from).unwrap_or_default()
    }
}

/// Its make, its model and its features.
pub fn processor() -> String {
    #[allow(unused_unsafe, reason = "it is safe in later releases of Rust")]
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let leaves = [0, 1, 7, 0x8000_0001].map(|leaf| unsafe { __cpuid_count(leaf, 0) });
    // One register of the second leaf says which core was asked.
    let words =
        |(index, CpuidResult { eax, ebx, ecx, edx })| [eax, if index == 1 { 0 } else { ebx }, ecx, edx];
    leaves.into_iter().enumerate().flat_map(words).map(|word| format!("{word:08x}")).collect()
}

pub fn memory_mib() -> u64 {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: it gives its own size.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status.ullTotalPhys >> 20
}

pub fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // SAFETY: the length is the buffer's.
    checked(unsafe { ProcessPrng(bytes.as_mut_ptr(), N) }).map(|()| bytes)
}

/// Windows has no `~USER`.
pub fn home_of(_: &str) -> Option<PathBuf> {
    None
}

pub fn is_program(path: &Path) -> bool {
    path.is_file()
        && path
            .extension()
            .is_some_and(|kind| ["exe", "com", "cmd", "bat"].iter().any(|it| kind.eq_ignore_ascii_case(it)))
}

/// A host string as the guest, which is Linux, takes it.
pub fn guest_bytes(text: &OsStr) -> Vec<u8> {
    text.as_encoded_bytes().to_vec()
}

/// What is not UTF-8 is replaced.
pub fn from_guest_bytes(bytes: &[u8]) -> OsString {
    String::from_utf8_lossy(bytes).into_owned().into()
}
