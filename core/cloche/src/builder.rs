use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cloche_policy::{Name, Policy, Rule};
use cloche_protocol::ByteBuf;
use cloche_protocol::control::{SandboxSpec, SecretSpec};

use crate::command::{self, Defaults};
use crate::{Engine, Result, Sandbox, Secret, find_runtime, invalid, quoted};

const CPU_LIMIT: u32 = 32;
const LEAST_MEMORY_MIB: u32 = 128;
const CA_FILE_LIMIT: u64 = 1 << 20;
const DAY: Duration = Duration::from_secs(24 * 3600);

/// A sandbox's settings. With none, it has its image and nothing else: no network, no folder, no
/// variable and no secret of the host's. All are checked by [`create`](Self::create).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SandboxBuilder {
    image: Option<String>,
    engine: Option<Engine>,
    allow: Vec<String>,
    deny: Vec<String>,
    resolve: Vec<(String, IpAddr)>,
    secrets: Vec<Secret>,
    upstream_cas: Vec<PathBuf>,
    env: Vec<(String, OsString)>,
    defaults: Defaults,
    cpus: Option<u32>,
    memory_mib: Option<u32>,
    log: Option<PathBuf>,
    guest_timeout: Option<Duration>,
}

impl SandboxBuilder {
    /// The image. `host`, the default, is this machine's `/usr`; this version has no other.
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// The engine. By default it is `CLOCHE_ENGINE`, else `krun` where hardware virtualisation
    /// works, else `qemu`.
    pub fn engine(mut self, engine: Engine) -> Self {
        self.engine = Some(engine);
        self
    }

    /// Allows what a rule matches: `example.com`, `*.example.com:8443`, `10.0.0.0/24:22`.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allow.push(rule.into());
        self
    }

    /// Denies what a rule matches, whatever allows it.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.deny.push(rule.into());
        self
    }

    /// Dials `address` for `name`, private or not. It allows nothing.
    pub fn resolve(mut self, name: impl Into<String>, address: impl Into<IpAddr>) -> Self {
        self.resolve.push((name.into(), address.into()));
        self
    }

    /// Adds a secret.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secrets.push(secret);
        self
    }

    /// Also trusts the CAs in this file for upstream servers, in the gateway and in the guest.
    pub fn upstream_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.upstream_cas.push(file.into());
        self
    }

    /// Sets a variable for every command.
    pub fn env(mut self, name: impl Into<String>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// The `USER[:GROUP]`, by name or number, of commands that name none. By default it is root.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.defaults.user = Some(user.into());
        self
    }

    /// The time limit of commands that set none. By default there is none.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.defaults.timeout = Some(timeout);
        self
    }

    /// The number of virtual CPUs, by default 1.
    pub fn cpus(mut self, cpus: u32) -> Self {
        self.cpus = Some(cpus);
        self
    }

    /// The guest's memory, by default 512 MiB. The files that it writes are kept there too.
    pub fn memory_mib(mut self, mebibytes: u32) -> Self {
        self.memory_mib = Some(mebibytes);
        self
    }

    /// Appends the gateway's decisions to this file, one JSON object a line.
    pub fn log(mut self, file: impl Into<PathBuf>) -> Self {
        self.log = Some(file.into());
        self
    }

    /// How long the guest may take to boot, to answer, or to end a killed command, before the
    /// sandbox is ended. By default 30 seconds.
    pub fn guest_timeout(mut self, timeout: Duration) -> Self {
        self.guest_timeout = Some(timeout);
        self
    }

    /// Checks the settings, boots the guest, and returns once it can run commands.
    #[tracing::instrument(skip_all)]
    pub async fn create(self) -> Result<Sandbox> {
        let defaults = self.defaults.clone();
        defaults.check()?;
        Sandbox::start(self.into_spec()?, defaults).await
    }

    fn into_spec(self) -> Result<SandboxSpec> {
        if let Some(image) = self.image.as_ref().filter(|image| *image != "host") {
            return Err(invalid(
                format!("this version cannot use the image {}", quoted(image)),
                "the one image is `host`",
            ));
        }
        let mut policy = self.policy()?;
        let secrets = merged(self.secrets)?;
        policy.allow_secret_hosts(secrets.iter().flat_map(|secret| &secret.hosts));
        let env = command::checked_env(&self.env)?;
        if let Some((name, _)) =
            env.iter().find(|(name, _)| secrets.iter().any(|secret| secret.name == *name))
        {
            let hint = "leave out the variable: the secret sets it to a placeholder";
            return Err(invalid(format!("`{name}` is both a variable and a secret"), hint));
        }
        let guest_timeout = self.guest_timeout.unwrap_or(Duration::from_secs(30));
        if guest_timeout.is_zero() || guest_timeout > DAY {
            return Err(invalid(
                "the guest time-out must be above zero, and at most a day",
                "give a time such as `30s`",
            ));
        }
        Ok(SandboxSpec {
            engine: self.engine.map_or_else(engine_from_env, |engine| Ok(Some(engine)))?,
            cpus: checked_cpus(self.cpus.unwrap_or(1))?,
            memory_mib: checked_memory(self.memory_mib.unwrap_or(512))?,
            upstream_cas: self.upstream_cas.iter().map(|path| read_ca(path)).collect::<Result<_>>()?,
            log: self.log.as_deref().map(checked_log).transpose()?,
            runtime: find_runtime()?,
            policy,
            secrets,
            env,
            guest_timeout,
        })
    }

    fn policy(&self) -> Result<Policy> {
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
}

/// A secret that is given twice has the hosts of both.
fn merged(secrets: Vec<Secret>) -> Result<Vec<SecretSpec>> {
    let mut specs: Vec<SecretSpec> = Vec::new();
    for secret in secrets {
        let new = secret.into_spec()?;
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

fn checked_cpus(cpus: u32) -> Result<u8> {
    match cpus {
        1..=CPU_LIMIT => Ok(cpus as u8),
        _ => Err(invalid(format!("a sandbox cannot have {cpus} CPUs"), format!("give it 1 to {CPU_LIMIT}"))),
    }
}

fn checked_memory(mebibytes: u32) -> Result<u32> {
    let most = cloche_platform::machine::memory_mib();
    if mebibytes < LEAST_MEMORY_MIB || u64::from(mebibytes) > most {
        let hint = format!("give it at least {LEAST_MEMORY_MIB}M, and at most this machine's {most}M");
        return Err(invalid(format!("a sandbox cannot have {mebibytes} MiB of memory"), hint));
    }
    Ok(mebibytes)
}

fn read_ca(path: &Path) -> Result<(String, ByteBuf)> {
    let unusable = |why: &dyn std::fmt::Display| {
        invalid(
            format!("cannot read the upstream CA {}: {why}", quoted(path)),
            "name a PEM file of certificates",
        )
    };
    let mut contents = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(CA_FILE_LIMIT + 1).read_to_end(&mut contents));
    if read.map_err(|error| unusable(&error))? as u64 > CA_FILE_LIMIT {
        return Err(unusable(&"it is larger than 1 MiB"));
    }
    Ok((quoted(path), contents.into()))
}

/// The supervisor opens the log, and has neither this process's folder nor its stdout.
fn checked_log(path: &Path) -> Result<PathBuf> {
    let unusable = |why: &str| {
        invalid(format!("the log cannot go to {}: {why}", quoted(path)), "name a file, or `/dev/stderr`")
    };
    if ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].iter().any(|stdout| path == Path::new(stdout)) {
        return Err(unusable("stdout is the command's"));
    }
    let absolute = std::path::absolute(path).map_err(|error| unusable(&error.to_string()))?;
    absolute.to_str().is_some().then_some(absolute).ok_or_else(|| unusable("its path is not UTF-8"))
}
