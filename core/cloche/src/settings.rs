//! Checks a builder's settings, and turns them into what the supervisor is told.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cloche_image::host;
use cloche_policy::{Name, Policy, Rule};
use cloche_protocol::control::{Limits, SandboxSpec, SecretSpec};
use cloche_protocol::folder::Folder;
use cloche_workspace::{Baseline, OwnFiles, Plan};

use crate::command::{self, Defaults};
use crate::secret::Source;
use crate::{Engine, Result, SandboxBuilder, Secret, find_runtime, invalid, quoted, read_small};

const CPU_LIMIT: u32 = 32;
const PID_LIMIT: u32 = 1 << 20;
const DAY: Duration = Duration::from_secs(24 * 3600);

pub struct Settings {
    pub spec: SandboxSpec,
    pub log: Option<File>,
    pub defaults: Defaults,
    pub baseline: Baseline,
    pub notices: Vec<String>,
}

impl SandboxBuilder {
    /// It reads files, and searches writable folders, so it may block.
    pub(crate) fn into_settings(mut self) -> Result<Settings> {
        self.image.as_deref().map(check_image).transpose()?;
        self.defaults.check()?;
        let engine = self.engine.map_or_else(engine_from_env, |engine| Ok(Some(engine)))?;
        let limits = Limits {
            cpus: self.cpus.map(checked_cpus).transpose()?,
            memory_mib: self.memory_mib.map(|mebibytes| checked_memory(mebibytes, engine)).transpose()?,
            pids: self.pids.map(checked_pids).transpose()?,
        };
        let mut policy = self.policy()?;
        let secrets = merged(&self.secrets)?;
        let allowing = self.secrets.iter().filter(|secret| secret.allows).map(Secret::checked_hosts);
        policy.allow_secret_hosts(&allowing.collect::<Result<Vec<_>>>()?.concat());

        let Plan { folders, implied, baseline } = self.folders()?;
        let notice =
            |path| format!("also mounted {}, read-only: it is the folder's git repository", quoted(path));
        let notices = implied.into_iter().map(notice).collect();
        self.defaults.directory =
            self.workspace.as_ref().map(|workspace| workspace.request().place()).transpose()?.map(Into::into);
        let env = command::checked_env(&self.whole_env(&folders)?)?;
        if let Some((name, _)) =
            env.iter().find(|(name, _)| secrets.iter().any(|secret| secret.name == *name))
        {
            let hint = "leave out the variable: the secret sets it to a placeholder";
            return Err(invalid(format!("`{name}` is both a variable and a secret"), hint));
        }
        let read_ca = |path: &PathBuf| Ok((quoted(path), read_small(path, "the upstream CA")?.into()));
        let spec = SandboxSpec {
            // A name that the image lacks fails when a command is run as it.
            owner: self
                .defaults
                .user
                .as_deref()
                .and_then(host::user)
                .map_or((0, 0), |user| (user.uid, user.gid)),
            upstream_cas: self.upstream_cas.iter().map(read_ca).collect::<Result<_>>()?,
            guest_timeout: checked_patience(self.guest_timeout.unwrap_or(Duration::from_secs(30)))?,
            runtime: find_runtime()?,
            engine,
            limits,
            folders,
            policy,
            secrets,
            env,
            has_log: self.log.is_some(),
        };
        Ok(Settings {
            spec,
            log: self.log.as_deref().map(open_log).transpose()?,
            defaults: self.defaults,
            baseline,
            notices,
        })
    }

    pub(crate) fn policy(&self) -> Result<Policy> {
        let mut policy = Policy {
            allow: self
                .allow
                .iter()
                .map(|rule| rule.parse().and_then(Rule::into_allow))
                .collect::<Result<_, _>>()?,
            deny: self.deny.iter().map(|rule| rule.parse()).collect::<Result<_, _>>()?,
            ..Policy::default()
        };
        for (name, address) in &self.resolve {
            let name = Name::from_unicode(name).map_err(|error| {
                invalid(
                    format!("cannot resolve {}: {error}", quoted(name)),
                    "give one exact name: `api.test=127.0.0.1`",
                )
            })?;
            policy.resolve.entry(name).or_default().push(*address);
        }
        Ok(policy)
    }

    fn folders(&self) -> Result<Plan> {
        let mounts = self.mounts.iter().map(|mount| mount.0.clone());
        let requests: Vec<_> =
            self.workspace.iter().map(|workspace| workspace.request()).chain(mounts).collect();
        let secret_files = self.secrets.iter().filter_map(|secret| match &secret.source {
            Source::File(path) => Some(path.clone()),
            _ => None,
        });
        let hidden = cloche_platform::files::data_folder().into_iter().chain(secret_files).collect();
        cloche_workspace::plan(
            &requests,
            &OwnFiles {
                hidden,
                inputs: self.upstream_cas.clone(),
                policy: self.policy_file.clone(),
                log: self.log.clone(),
            },
        )
    }

    /// Later entries replace earlier ones.
    fn whole_env(&self, folders: &[Folder]) -> Result<Vec<(String, OsString)>> {
        let programs = cloche_workspace::program_folders(folders);
        let path = (!programs.is_empty())
            .then(|| Ok(("PATH".into(), format!("{}:{}", programs.join(":"), host::PATH).into())));
        let passed = self.pass_env.iter().map(|name| {
            let value = std::env::var_os(name).ok_or_else(|| {
                invalid(
                    format!("the variable {} is not set", quoted(name)),
                    "export it, or give its value: `-e NAME=VALUE`",
                )
            })?;
            Ok((name.clone(), value))
        });
        path.into_iter().chain(passed).chain(self.env.iter().cloned().map(Ok)).collect()
    }
}

/// A secret that is given twice has the hosts of both.
fn merged(secrets: &[Secret]) -> Result<Vec<SecretSpec>> {
    let mut specs: Vec<SecretSpec> = Vec::new();
    for secret in secrets {
        let new = secret.spec()?;
        match specs.iter_mut().find(|spec| spec.name == new.name) {
            None => specs.push(new),
            Some(spec) if spec.value == new.value => spec.hosts.extend(new.hosts),
            Some(_) => {
                return Err(invalid(
                    format!("the secret `{}` has two values", new.name),
                    "give each its own name",
                ));
            }
        }
    }
    Ok(specs)
}

fn engine_from_env() -> Result<Option<Engine>> {
    let name = std::env::var_os("CLOCHE_ENGINE").filter(|name| !name.is_empty());
    let parse = |name: OsString| name.to_string_lossy().parse();
    name.map(parse)
        .transpose()
        .map_err(|error: crate::Error| invalid(format!("CLOCHE_ENGINE: {error}"), error.hint()))
}

pub fn check_image(image: &str) -> Result<()> {
    match image {
        "host" => Ok(()),
        _ => Err(invalid(
            format!("this version cannot use the image {}", quoted(image)),
            "the one image is `host`",
        )),
    }
}

pub fn checked_cpus(cpus: u32) -> Result<u8> {
    match cpus {
        1..=CPU_LIMIT => Ok(cpus as u8),
        _ => Err(invalid(format!("a sandbox cannot have {cpus} CPUs"), format!("give it 1 to {CPU_LIMIT}"))),
    }
}

pub fn checked_pids(pids: u32) -> Result<u32> {
    match pids {
        1..=PID_LIMIT => Ok(pids),
        _ => Err(invalid(
            format!("a sandbox cannot have {pids} processes"),
            format!("give it 1 to {PID_LIMIT}"),
        )),
    }
}

pub fn checked_patience(time: Duration) -> Result<Duration> {
    if time.is_zero() || time > DAY {
        return Err(invalid(
            "the guest time-out must be above zero, and at most a day",
            "give a time such as `30s`",
        ));
    }
    Ok(time)
}

pub fn checked_memory(mebibytes: u32, engine: Option<Engine>) -> Result<u32> {
    let (least, most) =
        (if engine == Some(Engine::Process) { 16 } else { 128 }, cloche_platform::machine::memory_mib());
    if mebibytes < least || u64::from(mebibytes) > most {
        let hint = format!("give it at least {least}M, and at most this machine's {most}M");
        return Err(invalid(format!("a sandbox cannot have {mebibytes} MiB of memory"), hint));
    }
    Ok(mebibytes)
}

fn open_log(path: &Path) -> Result<File> {
    let unusable = |why: &str| {
        invalid(format!("the log cannot go to {}: {why}", quoted(path)), "name a file, or `/dev/stderr`")
    };
    if ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|stdout| path == Path::new(stdout)) {
        return Err(unusable("stdout is the command's"));
    }
    cloche_platform::files::open_log(path).map_err(|error| unusable(&error.to_string()))
}
