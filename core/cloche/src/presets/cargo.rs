//! How cargo is asked. Its settings name an index, and the index names the host of its downloads.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use super::{Asker, Preset};
use crate::{Error, Result, quoted};

/// Every project in the guest lies below this.
const GUEST_FILE: &str = "/.cargo/config.toml";
const DEFAULT_SOURCE: &str = "crates-io";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    source: BTreeMap<String, Source>,
    registries: BTreeMap<String, Source>,
    http: Http,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Source {
    #[serde(alias = "registry")]
    index: Option<String>,
    replace_with: Option<String>,
}

#[derive(Default, Deserialize)]
struct Http {
    cainfo: Option<String>,
}

#[derive(Deserialize)]
struct IndexSettings {
    dl: String,
}

pub fn cargo(asker: &Asker, preset: &mut Preset) -> Result<()> {
    // Cargo also reads the folders above its own, and any user can write to the one above the empty folder.
    let mut question = command(asker, &["-Zunstable-options", "config", "get", "--format", "json"])?;
    question.env("RUSTC_BOOTSTRAP", "1");
    let mut settings: Settings = asker.json(question)?;
    for (variable, index) in
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
    {
        let name = variable.strip_prefix("CARGO_REGISTRIES_").and_then(|rest| rest.strip_suffix("_INDEX"));
        let source = Source { index: Some(index), replace_with: None };
        settings.registries.extend(name.map(|name| (name.to_lowercase().replace('_', "-"), source)));
    }
    preset.trust(std::env::var("CARGO_HTTP_CAINFO").ok().or(settings.http.cainfo.clone()));

    let named = |name: &str| settings.source.get(name).or_else(|| settings.registries.get(name));
    let replacements =
        std::iter::successors(named(DEFAULT_SOURCE), |source| named(source.replace_with.as_ref()?));
    let mut file = String::new();
    match replacements.take(16).skip(1).last() {
        None => drop(open_index(asker, preset, None, None)?),
        Some(Source { index: None, .. }) => {}
        Some(Source { index, .. }) => file.extend(open_index(asker, preset, None, index.as_deref())?.map(|url| {
            format!("[source.{DEFAULT_SOURCE}]\nreplace-with = \"mirror\"\n[source.mirror]\nregistry = \"sparse+{url}\"\n")
        })),
    }
    for (name, registry) in settings.registries.iter().filter(|(_, registry)| registry.index.is_some()) {
        let url = open_index(asker, preset, Some(name), registry.index.as_deref())?;
        file.extend(url.map(|url| format!("[registries.{name:?}]\nindex = \"sparse+{url}\"\n")));
    }
    preset.files.extend((!file.is_empty()).then(|| (GUEST_FILE.into(), file)));
    Ok(())
}

fn command(asker: &Asker, arguments: &[&str]) -> Result<Command> {
    let mut command = asker.command("cargo", arguments)?;
    command.current_dir("/");
    // A cache that the guest can write to would let it name the host of the downloads.
    let home = std::env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")))
        .unwrap_or_default();
    if asker.reach.can_write(&home.join("registry/index"))
        || asker.reach.can_write_below(&home.join("registry/index"))
    {
        for name in ["config.toml", "config"] {
            let _ = fs::copy(home.join(name), asker.folder.path().join(name));
        }
        command.env("CARGO_HOME", asker.folder.path());
    }
    Ok(command)
}

/// Opens an index and its downloads, and gives its URL in the guest. Without `index`, it is cargo's default.
fn open_index(
    asker: &Asker,
    preset: &mut Preset,
    registry: Option<&str>,
    index: Option<&str>,
) -> Result<Option<String>> {
    let label = quoted(registry.unwrap_or(DEFAULT_SOURCE));
    if index.is_some_and(|index| !index.starts_with("sparse+")) {
        return Ok(preset.leave_out(&format!("the git index of {label}, as a fetch is a POST")));
    }
    let cache = index_cache(asker, registry)?;
    let host =
        cache.file_name().and_then(|name| name.to_str()?.rsplit_once('-')).map_or("", |(host, _)| host);
    let url = preset.open(&index.map_or(format!("https://{host}/"), |index| index["sparse+".len()..].into()));
    let downloads =
        || serde_json::from_slice::<IndexSettings>(&fs::read(cache.join("config.json")).ok()?).ok();
    let fetched = || resolve(asker, registry, &[]).ok().and_then(|_| downloads());
    match downloads().or_else(fetched) {
        // The index's server chose this, and must not open this machine or an address by it.
        Some(IndexSettings { dl }) if is_near(&dl) && !index.is_some_and(is_near) => preset
            .leave_out(&format!("the downloads of {label}, as its index names an address or this machine")),
        Some(IndexSettings { dl }) => open_downloads(preset, &dl, url.as_deref()),
        None => preset.leave_out(&format!("the downloads of {label}, as cargo cannot reach its index")),
    };
    Ok(url)
}

/// The index's server chose this name, and so where it leads. Only on port 443 must a server prove that it is meant,
/// so elsewhere a private address is dialled only as the index's own would be.
fn open_downloads(preset: &mut Preset, downloads: &str, index: Option<&str>) -> Option<String> {
    let port_of = |url: &str| {
        let port = url.split('/').nth(2).and_then(|place| place.rsplit_once(':')?.1.parse::<u16>().ok());
        port.unwrap_or(if url.starts_with("https:") { 443 } else { 80 })
    };
    let (known, url) = (preset.mirrors.len(), preset.open(downloads)?);
    if port_of(&url) != 443 && Some(port_of(&url)) != index.map(port_of) {
        preset.mirrors.truncate(known);
    }
    Some(url)
}

fn is_near(url: &str) -> bool {
    let opened = Preset::default().open(url.trim_start_matches("sparse+")).unwrap_or_default();
    let host = opened.split(['/', ':']).nth(3).unwrap_or_default();
    !host.parse::<cloche_policy::Name>().is_ok_and(|name| !name.is_host_internal())
}

/// The folder in which cargo keeps what it knows of an index. It is named after the index's host.
fn index_cache(asker: &Asker, registry: Option<&str>) -> Result<PathBuf> {
    let log = resolve(asker, registry, &["--offline"])?;
    let path = log.split_once("cache_path=\"").and_then(|(_, rest)| rest.split_once("/.cache/ab/"));
    path.map(|(folder, _)| Path::new(folder).into())
        .ok_or_else(|| asker.failed("cargo does not say where its index is".into()))
}

/// Has cargo look for a crate that does not exist, and gives its log.
fn resolve(asker: &Asker, registry: Option<&str>, flags: &[&str]) -> Result<String> {
    let registry = registry.map(|name| format!(", registry = {name:?}")).unwrap_or_default();
    let manifest = asker.folder.path().join("Cargo.toml");
    let text = format!(
        "[workspace]\n[package]\nname = \"empty\"\nversion = \"0.0.0\"\n[lib]\npath = \"none\"\n[dependencies]\nabsent0000 = {{ version = \"=0.0.0-absent\"{registry} }}\n"
    );
    fs::write(&manifest, text).map_err(|error| Error::io("write to a temporary folder", error))?;
    let mut command = command(asker, &["generate-lockfile"])?;
    command.args(flags).arg("--manifest-path").arg(manifest).envs([
        ("CARGO_LOG", "cargo::sources::registry=debug"),
        ("CARGO_NET_RETRY", "0"),
        ("CARGO_TERM_COLOR", "never"),
    ]);
    Ok(String::from_utf8_lossy(&asker.run(command)?.stderr).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_cannot_name_a_port_of_its_choice_at_a_private_address() {
        for (index, downloads, may_be_private) in [
            ("https://index.test:8443/", "https://files.test/", true),
            ("https://index.test/", "https://files.test:2375/", false),
            ("http://index.test:8081/", "http://files.test:8081/a:b", true),
            ("http://index.test/", "http://files.test:2375/", false),
            ("https://index.test/", "http://index.test/", false),
        ] {
            let mut preset = Preset::default();
            open_downloads(&mut preset, downloads, Some(index)).unwrap();
            assert_eq!((preset.allow.len(), preset.mirrors.len()), (1, may_be_private.into()), "{downloads}");
        }
    }
}
