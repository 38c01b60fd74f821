//! The servers that may have a registry's images.

use cloche_protocol::{Error, ErrorCode};
use serde::Deserialize;

use super::docker::{Docker, read_settings};
use super::url::Url;
use crate::Result;
use crate::errors::quoted_path;
use crate::reference::{DEFAULT_REGISTRY, registry_name};

const VARIABLE: &str = "CLOCHE_REGISTRY_MIRRORS";

pub struct Endpoint {
    /// Its path comes before a repository's name, and ends in `/`.
    pub url: Url,
    /// The name that its login is kept under.
    pub registry: String,
}

#[derive(Default, Deserialize)]
struct Daemon {
    #[serde(rename = "registry-mirrors")]
    mirrors: Option<Vec<String>>,
}

pub fn origin(registry: &str) -> Result<Endpoint> {
    endpoint(
        if registry == DEFAULT_REGISTRY.name { DEFAULT_REGISTRY.server } else { registry },
        "the registry",
    )
}

/// In the order to try them. Docker's settings name mirrors of its default registry only.
pub fn of(registry: &str, docker: &Docker) -> Result<Vec<Endpoint>> {
    let (listed, mut mirrors) = (docker.variable(VARIABLE).map(|list| list.to_string_lossy()), Vec::new());
    for entry in listed.iter().flat_map(|list| list.split([',', ' '])).filter(|entry| !entry.is_empty()) {
        let (mirrored, url) = entry.split_once('=').unwrap_or((DEFAULT_REGISTRY.name, entry));
        let mirror = endpoint(url, &format!("a mirror in {VARIABLE}"))?;
        mirrors.extend((registry_name(mirrored) == registry).then_some(mirror));
    }
    if registry == DEFAULT_REGISTRY.name {
        for path in docker.daemon_folders().iter().map(|folder| folder.join("daemon.json")) {
            // Docker may have mirrors that cloche cannot use, such as those in plain HTTP.
            let urls = read_settings::<Daemon>(&path)?.mirrors.unwrap_or_default();
            mirrors.extend(urls.iter().filter_map(|url| endpoint(url, &quoted_path(&path)).ok()));
        }
    }
    Ok(mirrors)
}

/// The error does not quote the address, which could hold a password.
fn endpoint(address: &str, what: &str) -> Result<Endpoint> {
    let url =
        Url::parse(&if address.contains("://") { address.into() } else { format!("https://{address}") });
    let mut url = url
        .filter(|url| (url.is_secure || url.is_loopback()) && !url.path.contains('?'))
        .ok_or_else(|| {
            Error::new(
                ErrorCode::InvalidArgument,
                format!("{what} is not a valid HTTPS address"),
                "write `[REGISTRY=]https://HOST[:PORT][/PREFIX]`; plain HTTP is only for loopback",
            )
        })?;
    let path = format!("{}/", url.path.trim_end_matches('/'));
    url.path = if path.contains("/v2/") { path } else { format!("/v2{path}") };
    Ok(Endpoint { registry: registry_name(&url.authority()), url })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_comes_before_dockers_settings() {
        let folder = tempfile::tempdir().unwrap();
        let settings = r#"{"registry-mirrors": ["http://plain.test", "https://c.test/"]}"#;
        std::fs::write(folder.path().join("daemon.json"), settings).unwrap();
        let found = |registry: &str, list: &str| {
            let variables =
                [(VARIABLE.into(), list.into()), ("DOCKER_CONFIG".into(), folder.path().into())].into();
            let urls =
                of(registry, &Docker::new(&variables))?.into_iter().map(|it| it.url.origin() + &it.url.path);
            Ok::<_, Error>(urls.take(2).collect::<Vec<_>>())
        };
        let list = "a.test/hub, images.test=http://localhost:5000";
        assert_eq!(
            found(DEFAULT_REGISTRY.name, list).unwrap(),
            ["https://a.test/v2/hub/", "https://c.test/v2/"]
        );
        assert_eq!(found("images.test", list).unwrap(), ["http://localhost:5000/v2/"]);
        assert_eq!(found("images.test", "http://plain.test").unwrap_err().code(), ErrorCode::InvalidArgument);
        assert_eq!(origin(DEFAULT_REGISTRY.name).unwrap().registry, DEFAULT_REGISTRY.name);
    }
}
