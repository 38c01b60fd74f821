//! The machine-wide policy: denies and a ceiling that bind every sandbox of this user, and the user's own presets.

use std::path::PathBuf;

use cloche_policy::Rule;

use super::ceiling::Ceiling;
use super::reading::Reading;
use super::schema::MachineFile;
use super::{text, yaml};
use crate::{Preset, Result, invalid, quoted};

#[derive(Default)]
pub struct MachinePolicy {
    pub deny: Vec<Rule>,
    pub presets: Vec<Preset>,
    pub ceiling: Option<Ceiling>,
}

impl MachinePolicy {
    pub fn path() -> Option<PathBuf> {
        Some(cloche_platform::files::config_folder()?.join("policy.yaml"))
    }

    /// A file that is there and cannot be used stops every sandbox, as its denies would not bind them.
    pub fn load() -> Result<Self> {
        let Some(path) = Self::path() else { return Ok(Self::default()) };
        match path.ancestors().skip(1).find(|folder| folder.symlink_metadata().is_ok()) {
            Some(link) if !link.exists() => {
                let message = format!(
                    "{} is a link that leads nowhere, and may hide the machine-wide policy",
                    quoted(link)
                );
                return Err(invalid(message, "mend the link, or remove it"));
            }
            nearest if nearest == path.parent() => {}
            // A home folder that is closed to this user holds no policy of theirs.
            _ => return Ok(Self::default()),
        }
        if path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
            return match ["yml", "json"]
                .map(|ending| path.with_extension(ending))
                .iter()
                .find(|other| other.exists())
            {
                Some(other) => {
                    Err(invalid(format!("{} would not be read", quoted(other)), "name it `policy.yaml`"))
                }
                None => Ok(Self::default()),
            };
        }
        let (text, reading) = (text::read(&path, "the machine-wide policy")?, Reading::new(&path)?);
        let file: MachineFile = yaml::parse(&text)
            .map_err(|(location, error)| reading.locate(location, error))?
            .unwrap_or_default();
        let deny =
            reading.each(file.network.unwrap_or_default().deny.iter().flatten(), |rule| Ok(rule.parse()?))?;
        let mut presets = Vec::new();
        for (name, entry) in file.presets.unwrap_or_default() {
            let entry = entry.value;
            let network = reading.rules(&entry.allow, &entry.deny, &entry.resolve, &entry.upstream_ca)?;
            let (allow, deny, resolve, upstream_ca) =
                (network.allow, network.deny, network.resolve, network.upstream_cas);
            presets.push(Preset {
                name,
                allow,
                deny,
                resolve,
                upstream_ca,
                env: reading.env(entry.env)?,
                ..Preset::default()
            });
        }
        let machine = Self { deny, presets, ceiling: None };
        Ok(Self {
            ceiling: file.ceiling.map(|entry| reading.ceiling(entry, &machine)).transpose()?,
            ..machine
        })
    }
}
