//! Facts about this machine.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub use crate::system::machine::*;

pub(crate) fn hosts_file() -> PathBuf {
    "/etc/hosts".into()
}

pub fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    io::Read::read_exact(&mut std::fs::File::open("/dev/urandom")?, &mut bytes)?;
    Ok(bytes)
}

/// The home folder of one of this machine's users.
pub fn home_of(user: &str) -> Option<PathBuf> {
    let (user, mut text) = (CString::new(user).ok()?, vec![0; 16 << 10]);
    let (mut entry, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: each pointer is to a live value, and the length is that of `text`.
    unsafe { libc::getpwnam_r(user.as_ptr(), entry.as_mut_ptr(), text.as_mut_ptr(), text.len(), &mut found) };
    // SAFETY: `found` is null, or points to `entry`, which is then filled in.
    let home = unsafe { found.as_ref() }.map(|entry| entry.pw_dir).filter(|home| !home.is_null())?;
    // SAFETY: it is a C string in `text`.
    Some(OsStr::from_bytes(unsafe { CStr::from_ptr(home) }.to_bytes()).into())
}

pub fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// A host string as the guest, which is Linux, takes it.
pub fn guest_bytes(text: &OsStr) -> Vec<u8> {
    text.as_bytes().to_vec()
}

pub fn from_guest_bytes(bytes: &[u8]) -> OsString {
    OsString::from_vec(bytes.to_vec())
}
