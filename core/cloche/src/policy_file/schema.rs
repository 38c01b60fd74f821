//! The file's keys. Those that this version cannot enforce are here too, to be refused by name.

use std::collections::BTreeMap;

use cloche_policy::printable;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde_saphyr::{Location, Spanned};

use crate::{Error, Place, invalid, quoted};

type Value<T> = Option<Spanned<T>>;
pub type List<T> = Option<Vec<Spanned<T>>>;
pub type Map<T> = Option<BTreeMap<String, Spanned<T>>>;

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
    pub log_size: Value<String>,
    pub workspace: Value<WorkspaceEntry>,
    pub mounts: List<String>,
    pub network: Option<Network>,
    pub secrets: Map<SecretEntry>,
    #[serde(default, deserialize_with = "not_blank")]
    pub disk: Value<String>,
    pub entrypoint: Option<Vec<String>>,
    pub setup: Option<Vec<StepEntry>>,
    pub ports: List<String>,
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
    pub allow: List<RuleEntry>,
    pub deny: List<RuleEntry>,
    pub resolve: Map<String>,
    pub upstream_ca: Option<Vec<String>>,
    pub presets: List<String>,
    pub inspect: Option<bool>,
    pub proxy: Value<String>,
    pub no_proxy: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepEntry {
    pub run: String,
    pub files: Option<Vec<String>>,
    pub pass_env: Option<Vec<String>>,
    #[serde(default, deserialize_with = "not_blank")]
    pub timeout: Value<String>,
    pub network: Option<Network>,
}

/// A rule, in its short form or its long one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub struct RuleEntry {
    pub rule: String,
    #[serde(default, deserialize_with = "not_blank")]
    pub graphql: Value<IgnoredAny>,
    #[serde(default, deserialize_with = "not_blank")]
    pub mcp: Value<IgnoredAny>,
    #[serde(default, deserialize_with = "not_blank")]
    pub git: Value<IgnoredAny>,
    #[serde(default, deserialize_with = "not_blank")]
    pub programs: Value<IgnoredAny>,
    #[serde(default, deserialize_with = "not_blank")]
    pub limit: Value<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretEntry {
    pub hosts: Vec<Spanned<String>>,
    pub from: Value<SourceEntry>,
    pub ttl: Value<String>,
    #[serde(rename = "in")]
    pub places: Option<Vec<Place>>,
    #[serde(default, deserialize_with = "present")]
    pub headers: Option<Vec<String>>,
    pub placeholder: Option<PlaceholderEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceEntry {
    pub env: Option<String>,
    pub file: Option<String>,
    pub command: Option<Vec<String>>,
    pub store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct PlaceholderEntry {
    pub shaped: bool,
    pub prefix: Option<String>,
    pub file: Option<String>,
}

/// The machine-wide policy.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachineFile {
    pub network: Option<MachineNetwork>,
    pub presets: Map<PresetEntry>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachineNetwork {
    pub deny: List<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PresetEntry {
    pub allow: List<RuleEntry>,
    pub deny: List<RuleEntry>,
    pub resolve: Map<String>,
    pub upstream_ca: Option<Vec<String>>,
    pub env: Map<String>,
}

impl<'de> Deserialize<'de> for RuleEntry {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct EitherForm;
        impl<'de> Visitor<'de> for EitherForm {
            type Value = RuleEntry;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a rule")
            }

            fn visit_str<E>(self, rule: &str) -> Result<RuleEntry, E> {
                Ok(RuleEntry {
                    rule: rule.into(),
                    graphql: None,
                    mcp: None,
                    git: None,
                    programs: None,
                    limit: None,
                })
            }

            fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<RuleEntry, A::Error> {
                RuleEntry::deserialize(MapAccessDeserializer::new(keys))
            }
        }
        deserializer.deserialize_any(EitherForm)
    }
}

/// A limit that was left blank must not mean no limit.
fn not_blank<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Value<T>, D::Error> {
    Spanned::deserialize(value).map(Some)
}

/// A list whose entries are all commented out means nothing, and not everything.
fn present<'de, D: serde::Deserializer<'de>>(value: D) -> Result<Option<Vec<String>>, D::Error> {
    Option::deserialize(value).map(|list| Some(list.unwrap_or_default()))
}

/// `None` for a file with nothing but comments.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<Option<T>, (Option<Location>, Error)> {
    let options =
        serde_saphyr::options! { with_snippet: false, strict_booleans: true, reject_unsupported_tags: true };
    serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| (error.location(), explain(error.without_snippet())))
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
