//! Policy files and presets. Nothing here reads a secret.

use std::collections::BTreeMap;

use cloche::{PolicyFile, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandbox::{Denial, Named};
use super::text;
use crate::call::{Call, blocking};
use crate::wire::{Nothing, Path};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Load {
    file: Path,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    file: Path,
    request: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Compare {
    old_file: Path,
    new_file: Path,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Suggest {
    log: Path,
    /// Also allows what no rule allowed, which is otherwise left as comments.
    denied: Option<bool>,
}

/// What a policy says of a request.
#[derive(JsonSchema, Serialize)]
pub struct Verdict {
    is_allowed: bool,
    /// The rule that allows it.
    rule: Option<String>,
    /// Why it is denied.
    denial: Option<Denial>,
}

/// A policy made from another sandbox's settings.
#[derive(JsonSchema, Serialize)]
pub struct Imported {
    /// The policy file, as YAML.
    policy: String,
    /// Each setting that was dropped, narrowed or could not be expressed.
    notes: Vec<String>,
}

/// What a preset adds to a sandbox on this machine.
#[derive(JsonSchema, Serialize)]
pub struct Preset {
    name: String,
    allow: Vec<String>,
    deny: Vec<String>,
    resolve: BTreeMap<String, String>,
    upstream_ca: Vec<String>,
    /// Variables that point the guest's client at the same hosts.
    env: BTreeMap<String, String>,
    /// Files in the guest that do so, by path.
    files: BTreeMap<String, String>,
    /// What was left out, and why.
    notices: Vec<String>,
}

pub async fn validate(_: &mut Call, Load { file }: Load) -> Result<Vec<String>> {
    blocking(|| PolicyFile::load(file.0)?.warnings()).await
}

pub async fn compare(_: &mut Call, Compare { old_file, new_file }: Compare) -> Result<Vec<cloche::Gain>> {
    blocking(|| PolicyFile::compare(&PolicyFile::load(old_file.0)?, &PolicyFile::load(new_file.0)?)).await
}

pub async fn suggest(_: &mut Call, Suggest { log, denied }: Suggest) -> Result<cloche::Suggestion> {
    blocking(move || cloche::suggest(log.0, denied.unwrap_or_default())).await
}

pub async fn schema(_: &mut Call, _: Nothing) -> Result<String> {
    Ok(PolicyFile::json_schema())
}

pub async fn check(_: &mut Call, Check { file, request }: Check) -> Result<Verdict> {
    Ok(match blocking(move || PolicyFile::load(file.0)?.check(&request)).await? {
        cloche::Verdict::Allow(rule) => Verdict { is_allowed: true, rule: Some(rule), denial: None },
        cloche::Verdict::Deny(denial) => {
            Verdict { is_allowed: false, rule: None, denial: Some(denial.into()) }
        }
    })
}

pub async fn import_srt(_: &mut Call, Load { file }: Load) -> Result<Imported> {
    let cloche::Imported { policy, notes, .. } = blocking(|| cloche::import_srt(file.0)).await?;
    Ok(Imported { policy, notes })
}

pub async fn presets(_: &mut Call, _: Nothing) -> Result<Vec<String>> {
    blocking(cloche::Preset::names).await
}

pub async fn preset(_: &mut Call, Named { name }: Named) -> Result<Preset> {
    let cloche::Preset { name, allow, deny, resolve, upstream_ca, env, files, notices, .. } =
        blocking(move || cloche::Preset::expand(&name)).await?;
    Ok(Preset {
        name,
        allow,
        deny,
        resolve: resolve.into_iter().map(|(name, address)| (name, address.to_string())).collect(),
        upstream_ca: upstream_ca.iter().map(text).collect(),
        env: env.into_iter().collect(),
        files: files.into_iter().collect(),
        notices,
    })
}
