//! Finds the program behind a connection, for rules that name programs.

use std::fs;
use std::path::{Path, PathBuf};

use cloche_protocol::agent::Caller;

const SYN_SENT: &str = "02";

/// `None` unless every process that holds the socket runs the same executable.
pub fn caller(local_port: u16, named: Vec<String>) -> Option<Caller> {
    let sockets = connecting_from(local_port);
    let holds = |process: &Path| {
        let open = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        open.filter_map(|file| fs::read_link(file.path()).ok()).any(|target| sockets.contains(&target))
    };
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
    let holders = fs::read_dir("/proc")
        .ok()?
        .flatten()
        .filter(is_process)
        .map(|entry| entry.path())
        .filter(|process| holds(process));
    let mut programs: Vec<_> =
        holders.map(|process| fs::read_link(process.join("exe")).ok()).collect::<Option<_>>()?;
    programs.dedup();
    let [program] = &programs[..] else { return None };
    let names =
        named.into_iter().filter(|name| fs::canonicalize(name).is_ok_and(|real| real == *program)).collect();
    Some(Caller { path: program.to_string_lossy().chars().take(300).collect(), names })
}

/// As their descriptors' links read.
fn connecting_from(local_port: u16) -> Vec<PathBuf> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|table| fs::read_to_string(table).unwrap_or_default())
        .concat();
    let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, SYN_SENT, _, _, _, _, _, inode, ..]
            if local.ends_with(&format!(":{local_port:04X}")) =>
        {
            Some(format!("socket:[{inode}]").into())
        }
        _ => None,
    };
    tables.lines().filter_map(socket).collect()
}
