//! The file's keys. Those that this version cannot enforce are here too, to be refused by name.

use std::collections::BTreeMap;

use cloche_policy::printable;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::{Location, Spanned};

use crate::{Error, invalid, quoted};

type Value<T> = Option<Spanned<T>>;
type List<T> = Option<Vec<Spanned<T>>>;
type Map<T> = Option<BTreeMap<String, Spanned<T>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub image: Value<String>,
    #[serde(default, deserialize_with = "not_blank")]
    pub engine: Value<String>,
    #[serde(default, deserialize_with = "not_blank")]
    pub cpus: Value<String>,
    #[serde(default, deserialize_with = "not_blank")]
    pub memory: Value<String>,
    #[serde(default, deserialize_with = "not_blank")]
    pub pids: Value<String>,
    #[serde(default, deserialize_with = "not_blank")]
    pub timeout: Value<String>,
    pub guest_timeout: Value<String>,
    #[serde(default, deserialize_with = "not_blank")]
    pub user: Value<String>,
    pub tty: Option<bool>,
    pub env: Map<String>,
    pub pass_env: Option<Vec<String>>,
    pub log: Option<String>,
    pub workspace: Value<WorkspaceEntry>,
    pub mounts: List<String>,
    pub network: Option<Network>,
    pub secrets: Map<SecretEntry>,
    pub disk: Value<IgnoredAny>,
    pub ports: Value<IgnoredAny>,
    pub from: Value<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkspaceEntry {
    pub path: String,
    pub mode: Option<String>,
    #[serde(default, deserialize_with = "present")]
    pub write: Option<Vec<String>>,
    pub hide: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub allow: List<String>,
    pub deny: List<String>,
    pub resolve: Map<String>,
    pub upstream_ca: Option<Vec<String>>,
    pub presets: List<String>,
    pub inspect: Value<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretEntry {
    pub hosts: Vec<Spanned<String>>,
    pub from: Value<SourceEntry>,
    #[serde(rename = "in")]
    pub places: Value<Vec<String>>,
    pub headers: Value<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceEntry {
    pub env: Option<String>,
    pub file: Option<String>,
    pub command: Option<IgnoredAny>,
    pub store: Option<IgnoredAny>,
}

/// A limit that was left blank must not mean no limit.
fn not_blank<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Value<T>, D::Error> {
    Spanned::deserialize(value).map(Some)
}

/// A `write:` whose entries are all commented out means nothing, and not everything.
fn present<'de, D: serde::Deserializer<'de>>(value: D) -> Result<Option<Vec<String>>, D::Error> {
    Option::deserialize(value).map(|list| Some(list.unwrap_or_default()))
}

pub fn parse(text: &str) -> Result<File, (Option<Location>, Error)> {
    let options =
        serde_saphyr::options! { with_snippet: false, strict_booleans: true, reject_unsupported_tags: true };
    match serde_saphyr::from_str_with_options(text, options) {
        Ok(Some(file)) => Ok(file),
        Ok(None) => Err((
            None,
            invalid(
                "the policy file is empty",
                "for a sandbox with nothing allowed, leave out `-f`, or write `{}`",
            ),
        )),
        Err(error) => Err((error.location(), explain(error.without_snippet()))),
    }
}

fn explain(error: &serde_saphyr::Error) -> Error {
    match error {
        serde_saphyr::Error::SerdeUnknownField { field, expected, .. } => {
            let distance = |known: &&&str| {
                strsim::damerau_levenshtein(known, &field.chars().take(40).collect::<String>().to_lowercase())
            };
            let nearest = expected.iter().min_by_key(distance).unwrap_or(&"");
            invalid(format!("unknown key {}", quoted(field)), format!("the nearest key here is `{nearest}`"))
        }
        serde_saphyr::Error::DuplicateMappingKey { key, .. } => invalid(
            format!("the key {} is repeated", quoted(key.as_deref().unwrap_or_default())),
            "merge the two into one",
        ),
        _ => {
            let words = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            let words = words.rsplit_once(" at line ").map_or(&*words, |(words, _)| words);
            let words = match words {
                "expected mapping start" => "expected `key: value` lines here",
                "expected sequence start" => "expected a list here",
                "reference to unknown value" => "a value that starts with `*` needs quotes",
                "null is not allowed here" => "this value is blank",
                other => other,
            };
            let hint = "docs/policy.md lists the keys and their forms; a rule is one string, in quotes if it starts with `*` or `[`";
            invalid(printable(words.as_bytes(), 300), hint)
        }
    }
}
