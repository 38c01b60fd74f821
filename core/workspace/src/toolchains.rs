//! Makes a mounted toolchain usable without setting `PATH` by hand.

use std::path::{Path, PathBuf};

use cloche_protocol::folder::Folder;

/// The guest's paths of the program folders that lie in `folders`: those on the host's `PATH`, and
/// that of rustup's default toolchain, whose proxies on `PATH` are in another folder.
pub fn program_folders(folders: &[Folder]) -> Vec<String> {
    let host_path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&host_path).filter(|path| path.is_absolute());
    let mut found = Vec::new();
    for real in
        folders.iter().filter_map(rustup_default).chain(on_path).filter_map(|path| path.canonicalize().ok())
    {
        let in_guest =
            |folder: &Folder| Some(Path::new(&folder.guest).join(real.strip_prefix(&folder.host).ok()?));
        let in_guest = folders.iter().find_map(in_guest).and_then(|path| path.to_str().map(str::to_owned));
        found.extend(in_guest.filter(|path| !path.contains(':') && !found.contains(path)));
    }
    found
}

fn rustup_default(folder: &Folder) -> Option<PathBuf> {
    let (toolchains, settings) =
        (Path::new(&folder.host).join("toolchains"), Path::new(&folder.host).join("settings.toml"));
    let is_small_file = settings.metadata().is_ok_and(|file| file.is_file() && file.len() < 1 << 20);
    let settings = (is_small_file && toolchains.is_dir()).then(|| std::fs::read_to_string(settings))?.ok()?;
    let name = settings.lines().find_map(|line| line.strip_prefix("default_toolchain"))?.split('"').nth(1)?;
    Some(toolchains.join(name).join("bin"))
}
