//! The policy file: a sandbox's settings as YAML or JSON.

mod check;
mod schema;
mod srt;
mod text;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

pub use check::Verdict;
use cloche_policy::{Name, Rule, SecretHost};
use serde_saphyr::{Location, Spanned};
pub use srt::{Imported, import_srt};

use self::schema::{File, Network, SecretEntry, WorkspaceEntry};
use crate::folders::from_home;
use crate::secret::Source;
use crate::units::{parse_duration, parse_mebibytes};
use crate::{
    Engine, Error, Mount, Result, SandboxBuilder, Secret, Workspace, command, invalid, quoted, settings,
};

/// A policy file that has been read and found valid. Reading it touches no secret and no folder.
#[derive(Clone, Debug)]
pub struct PolicyFile {
    builder: SandboxBuilder,
    tty: bool,
}

/// Knows the file, to resolve its paths and to say where it is wrong.
struct Reading<'a> {
    path: &'a Path,
    folder: PathBuf,
}

impl PolicyFile {
    /// Reads a file. Paths in it are relative to its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = text::read(path, "the policy file")?;
        let absolute = std::path::absolute(path).map_err(|error| Error::io("find the policy file", error))?;
        let reading = Reading { path, folder: absolute.parent().unwrap_or(&absolute).into() };
        let file = schema::parse(&text).map_err(|(location, error)| reading.locate(location, error))?;
        let tty = file.tty.unwrap_or_default();
        let mut builder = reading.builder(file)?;
        builder.policy_file = Some(absolute);
        Ok(Self { builder, tty })
    }

    /// Its settings, to add to and to create a sandbox from.
    pub fn into_builder(self) -> SandboxBuilder {
        self.builder
    }

    /// Whether it asks `cloche run` for a terminal.
    pub fn tty(&self) -> bool {
        self.tty
    }
}

impl Reading<'_> {
    fn builder(&self, file: File) -> Result<SandboxBuilder> {
        let mut builder = SandboxBuilder::default();
        for (key, value) in [("disk", &file.disk), ("ports", &file.ports), ("from", &file.from)] {
            self.each(value, |_| Err::<(), _>(unsupported(key)))?;
        }
        self.each(&file.image, |image| settings::check_image(image))?;
        builder.engine = self.each(&file.engine, |engine| engine.parse())?.pop();
        builder.cpus =
            self.each(&file.cpus, |cpus| count(cpus).and_then(settings::checked_cpus).map(u32::from))?.pop();
        builder.memory_mib = self
            .each(&file.memory, |size| {
                settings::checked_memory(parse_mebibytes(size)?, Some(Engine::Process))
            })?
            .pop();
        builder.pids = self.each(&file.pids, |pids| count(pids).and_then(settings::checked_pids))?.pop();
        builder.defaults.timeout =
            self.each(&file.timeout, |time| parse_duration(time).and_then(command::checked_timeout))?.pop();
        builder.guest_timeout = self
            .each(&file.guest_timeout, |time| parse_duration(time).and_then(settings::checked_patience))?
            .pop();
        builder.defaults.user =
            self.each(&file.user, |user| command::check_user(user).map(|()| user.clone()))?.pop();
        builder.log = file.log.map(|path| self.resolve(&path));
        builder.pass_env = file.pass_env.unwrap_or_default();
        for (name, value) in file.env.unwrap_or_default() {
            self.each([&value], |value| command::checked_env(&[(name.clone(), value.into())]))?;
            builder = builder.env(name, value.value);
        }
        builder.mounts = self.each(file.mounts.iter().flatten(), |text| Mount::parse(text))?;
        builder.mounts.iter_mut().for_each(|Mount(request)| request.host = self.folder.join(&request.host));
        builder.workspace = self.each(&file.workspace, |entry| self.workspace(entry))?.pop();
        for (name, entry) in file.secrets.unwrap_or_default() {
            builder.secrets.push(self.secret(name, &entry)?);
        }
        self.network(builder, file.network.unwrap_or_default())
    }

    fn network(&self, mut builder: SandboxBuilder, network: Network) -> Result<SandboxBuilder> {
        self.each(network.presets.iter().flatten(), |_| Err::<(), _>(unsupported("presets")))?;
        self.each(network.inspect.iter().filter(|inspect| inspect.value), |_| {
            Err::<(), _>(unsupported("inspect"))
        })?;
        builder.allow =
            self.each(network.allow.iter().flatten(), |rule| Ok(rule.parse::<Rule>()?.into_allow()?.into()))?;
        builder.deny = self.each(network.deny.iter().flatten(), |rule| Ok(rule.parse::<Rule>()?.into()))?;
        builder.upstream_cas = network.upstream_ca.iter().flatten().map(|path| self.resolve(path)).collect();
        for (name, address) in network.resolve.unwrap_or_default() {
            let parse = |text: &String| {
                let both = Name::from_unicode(&name).ok().and(text.parse::<IpAddr>().ok());
                both.map(|address| (name.clone(), address)).ok_or_else(|| {
                    invalid(
                        format!("cannot resolve {} to {}", quoted(&name), quoted(text)),
                        "give one exact name, and an address with no port",
                    )
                })
            };
            builder.resolve.extend(self.each([&address], parse)?);
        }
        Ok(builder)
    }

    fn workspace(&self, entry: &WorkspaceEntry) -> Result<Workspace> {
        let workspace =
            Workspace::with_mode(self.resolve(&entry.path), entry.mode.as_deref().unwrap_or("review"))?;
        if entry.hide.as_ref().is_some_and(|hide| !hide.is_empty()) {
            return Err(invalid(
                "`hide` cannot be enforced on a live folder",
                "move those files out of the workspace",
            ));
        }
        Ok(entry.write.iter().fold(workspace, Workspace::write))
    }

    fn secret(&self, name: String, entry: &Spanned<SecretEntry>) -> Result<Secret> {
        let SecretEntry { hosts, from, places, headers } = &entry.value;
        self.each(hosts, |host| Ok(host.parse::<SecretHost>()?))?;
        self.each(headers, |_| Err::<(), _>(unsupported("headers")))?;
        self.each(places, |places| if places == &["headers"] { Ok(()) } else { Err(unsupported("in")) })?;
        let source = self.each(from, |from| {
            match (&from.env, &from.file, from.command.is_some() || from.store.is_some()) {
                (Some(variable), None, false) => Ok(Source::Variable(variable.clone())),
                (None, Some(file), false) => Ok(Source::File(self.resolve(file))),
                _ => Err(invalid(
                    "a secret comes from one `env` or one `file` in this version",
                    "write `from: { env: NAME }`",
                )),
            }
        });
        let source = source?.pop().unwrap_or_else(|| Source::Variable(name.clone()));
        let secret = Secret {
            name,
            source,
            hosts: hosts.iter().map(|host| host.value.clone()).collect(),
            allows: false,
        };
        secret.checked_hosts().map_err(|error| self.locate(Some(entry.referenced), error))?;
        Ok(secret)
    }

    /// Converts each value, and adds its place to an error.
    fn each<'a, T: 'a, U>(
        &self,
        values: impl IntoIterator<Item = &'a Spanned<T>>,
        convert: impl Fn(&T) -> Result<U>,
    ) -> Result<Vec<U>> {
        values
            .into_iter()
            .map(|value| convert(&value.value).map_err(|error| self.locate(Some(value.referenced), error)))
            .collect()
    }

    fn locate(&self, location: Option<Location>, error: Error) -> Error {
        let path = cloche_policy::printable(self.path.as_os_str().as_encoded_bytes(), 300);
        let location =
            location.filter(|at| at.line() > 0).map(|at| format!(":{}:{}", at.line(), at.column()));
        Error::new(error.code(), format!("{path}{}: {error}", location.unwrap_or_default()), error.hint())
    }

    fn resolve(&self, path: &str) -> PathBuf {
        self.folder.join(from_home(path))
    }
}

fn count(text: &str) -> Result<u32> {
    text.parse().map_err(|_| invalid(format!("{} is not a whole number", quoted(text)), "write digits alone"))
}

fn unsupported(key: &str) -> Error {
    invalid(
        format!("this version cannot enforce this `{key}`"),
        "leave it out; docs/policy.md lists the keys",
    )
}
