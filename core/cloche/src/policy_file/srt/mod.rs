//! Translates the settings of srt (`@anthropic-ai/sandbox-runtime`). It never widens: what cannot be
//! expressed is left out, and so is whatever that was narrowing.

mod folders;
mod network;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{Error, Result, invalid, quoted};

/// A policy made from another sandbox's settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The policy file, as YAML.
    pub policy: String,
    /// Each setting that was dropped, narrowed or could not be expressed.
    pub notes: Vec<String>,
}

type Others = BTreeMap<String, IgnoredAny>;

#[derive(Deserialize)]
struct Settings {
    network: Option<network::Network>,
    filesystem: Option<folders::Filesystem>,
    #[serde(default)]
    credentials: Credentials,
    #[serde(flatten)]
    others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Credentials {
    files: Vec<CredentialFile>,
    env_vars: Vec<network::CredentialVariable>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct CredentialFile {
    path: String,
}

/// Reads srt's settings. As in srt, relative paths follow the working directory.
pub fn import_srt(path: impl AsRef<Path>) -> Result<Imported> {
    let path = path.as_ref();
    let not_srt = |why: &dyn std::fmt::Display| {
        let why = cloche_policy::printable(why.to_string().as_bytes(), 300);
        invalid(
            format!("{} is not srt's settings: {why}", quoted(path)),
            "give its JSON file, usually ~/.srt-settings.json",
        )
    };
    let settings: Settings =
        serde_json::from_str(&super::text::read(path, "the settings")?).map_err(|error| not_srt(&error))?;
    let Settings { network, filesystem, credentials, others } = settings;
    if network.is_none() && filesystem.is_none() {
        return Err(not_srt(&"it has neither `network` nor `filesystem`"));
    }
    let here = std::env::current_dir().map_err(|error| Error::io("find the working directory", error))?;

    let mut out = Imported { policy: "engine: process\n".into(), notes: Vec::new() };
    out.note(
        "narrowed: srt passes on your environment; list the variables that you need under `pass_env`".into(),
    );
    let mut filesystem = filesystem.unwrap_or_default();
    for CredentialFile { path } in credentials.files {
        out.note(format!("narrowed credentials.files {}: the guest gets no such file", quoted(&path)));
        filesystem.credentials.push(path);
    }
    folders::translate(filesystem, &here, &mut out);
    network::translate(network.unwrap_or_default(), credentials.env_vars, &mut out)?;
    out.drop_all("credentials.", &credentials.others);
    out.drop_all("", &others);
    Ok(out)
}

impl Imported {
    fn note(&mut self, note: String) {
        self.notes.push(note);
    }

    fn drop_all(&mut self, section: &str, others: &Others) {
        for key in others.keys() {
            self.note(format!("dropped {}: cloche has no such setting", quoted(format!("{section}{key}"))));
        }
    }

    /// Writes a key and its items, unless there are none.
    fn list(&mut self, indent: &str, key: &str, items: &[String]) {
        if !items.is_empty() {
            self.policy += &format!("{indent}{key}:\n");
            self.policy.extend(items.iter().map(|item| format!("{indent}  - {}\n", yaml(item))));
        }
    }
}

/// JSON is YAML too, and leaves no doubt about a string.
fn yaml(value: &(impl serde::Serialize + ?Sized)) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
