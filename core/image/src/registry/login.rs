//! The user's login for a registry, from Docker's `config.json` or a credential helper that it names.

use std::collections::BTreeMap;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use cloche_platform::programs;
use serde::Deserialize;
use zeroize::Zeroizing;

use super::docker::{Docker, read_settings};
use crate::Result;
use crate::errors::{quoted, shown};
use crate::reference::{DEFAULT_REGISTRY, registry_name};

pub type Secret = Zeroizing<String>;

#[derive(Clone)]
pub enum Login {
    /// With what went wrong, if a helper failed. A public image is still pulled.
    None(Option<String>),
    Password(String, Secret),
    /// Exchanged for a token.
    IdentityToken(Secret),
    /// Sent as it is.
    RegistryToken(Secret),
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    auths: Option<BTreeMap<String, Stored>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
struct Stored {
    auth: Option<Secret>,
    username: Option<String>,
    password: Option<Secret>,
    identitytoken: Option<Secret>,
    registrytoken: Option<Secret>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: Secret,
}

impl Login {
    pub fn find(registry: &str, docker: &Docker) -> Result<Self> {
        let Some(folder) = docker.client_folder() else { return Ok(Self::None(None)) };
        let settings: Settings = read_settings(&folder.join("config.json"))?;
        let helper = entry_for(registry, settings.cred_helpers).or(settings.creds_store);
        let trouble = match helper.filter(|helper| !helper.is_empty()).map(|it| ask(&it, registry, docker)) {
            Some(Self::None(trouble)) => trouble,
            Some(login) => return Ok(login),
            None => None,
        };
        Ok(entry_for(registry, settings.auths).and_then(Stored::login).unwrap_or(Self::None(trouble)))
    }
}

impl Stored {
    fn login(self) -> Option<Login> {
        let given = |secret: Option<Secret>| secret.filter(|secret| !secret.is_empty());
        let encoded = given(self.auth).and_then(|auth| {
            let pair = Zeroizing::new(BASE64_STANDARD_NO_PAD.decode(auth.trim().trim_end_matches('=')).ok()?);
            let (user, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
            Some(Login::Password(user.into(), password.to_owned().into()))
        });
        let plain =
            self.username.zip(given(self.password)).map(|(user, password)| Login::Password(user, password));
        let token = given(self.registrytoken).map(Login::RegistryToken);
        token.or(given(self.identitytoken).map(Login::IdentityToken)).or(encoded).or(plain)
    }
}

/// The value of an `Authorization` header.
pub fn basic(user: &str, password: &str) -> Secret {
    let mut header = Zeroizing::new(String::from("Basic "));
    BASE64_STANDARD.encode_string(Zeroizing::new(format!("{user}:{password}")), &mut header);
    header
}

/// A key is a registry's name, or a URL on it.
fn entry_for<T>(registry: &str, entries: Option<BTreeMap<String, T>>) -> Option<T> {
    let mut entries = entries?;
    let names_it = |key: &str| {
        let place = key.split_once("://").map_or(key, |(_, place)| place);
        place.split('/').next().is_some_and(|authority| registry_name(authority) == registry)
    };
    let exact = entries.remove(&server_key(registry));
    exact.or_else(|| entries.into_iter().find(|(key, _)| names_it(key)).map(|(_, entry)| entry))
}

fn server_key(registry: &str) -> String {
    if registry == DEFAULT_REGISTRY.name {
        format!("https://{}/v1/", DEFAULT_REGISTRY.index)
    } else {
        registry.into()
    }
}

/// No trouble quotes the helper's output, which may hold a secret.
fn ask(helper: &str, registry: &str, docker: &Docker) -> Login {
    let program = format!("docker-credential-{helper}");
    let failed = |why: String| Login::None(Some(format!("the credential helper {} {why}", quoted(&program))));
    if helper.contains(['/', '\\']) {
        return failed("is not a program's name".into());
    }
    let mut command = Command::new(&program);
    command.arg("get").env_clear().envs(docker.variables);
    let answer = match programs::ask(command, server_key(registry).as_bytes()) {
        Ok(answer) => answer,
        Err(error) => return failed(format!("could not be run: {}", shown(error))),
    };
    match serde_json::from_slice::<HelperAnswer>(&answer.stdout) {
        _ if answer.stdout.starts_with(b"credentials not found") => Login::None(None),
        _ if !answer.status.success() => failed(format!("ended with {}", answer.status)),
        Ok(HelperAnswer { secret, .. }) if secret.is_empty() => Login::None(None),
        Ok(HelperAnswer { username, secret }) if username == "<token>" => Login::IdentityToken(secret),
        Ok(HelperAnswer { username, secret }) => Login::Password(username, secret),
        Err(_) => failed("gave an answer that is not valid".into()),
    }
}
