//! Embeds the source of the agent and of the kernel's build, and names the release after it.
//!
//! `guest-source` holds links, which `cargo package` turns into copies. Cargo's own files end in
//! `.in` there, as a folder with a manifest is left out of a package.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SOURCE: &str = "guest-source";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let mut files = Vec::new();
    collect(Path::new(SOURCE), &mut files)?;
    files.sort();

    let (mut table, mut hashed) = (String::new(), Vec::new());
    for file in files {
        let path = file.to_string_lossy();
        let name = path[SOURCE.len() + 1..].trim_end_matches(".in");
        table +=
            &format!("({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), '/', {path:?}))),\n");
        hashed.extend([name.as_bytes(), b"\0", &fs::read(&file)?, b"\0"].concat());
    }
    println!("cargo::rustc-env=CLOCHE_RELEASE={}-{:016x}", env!("CARGO_PKG_VERSION"), fnv1a(&hashed));
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(out.join("guest_source.rs"), format!("&[\n{table}]"))
}

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        // An editor's swap files and backups are no part of a release.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with('.') || name.ends_with('~') {
            continue;
        }
        if path.is_dir() { collect(&path, files)? } else { files.push(path) }
    }
    Ok(())
}

/// Unlike the standard library's hasher, it is the same under every compiler.
fn fnv1a(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}
