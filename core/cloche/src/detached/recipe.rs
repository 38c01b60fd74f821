//! A detached sandbox's settings, as they are stored. They hold no secret's value, and no relative path.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use cloche_protocol::gateway::GatewaySpec;
use cloche_workspace::Request;
use serde::{Deserialize, Serialize};

use super::Detached;
use super::history::{History, Verb};
use crate::approvals::Ask;
use crate::command::Defaults;
use crate::folders::{Mode, Origin};
use crate::network::Network;
use crate::proxy::ProxyUrl;
use crate::secret::KeptSecret;
use crate::{Engine, Error, Mount, Result, SandboxBuilder, Workspace, absolute, invalid};

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    /// As it was named.
    pub image: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub engine: Option<Engine>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pids: Option<u32>,
    allow: Vec<String>,
    deny: Vec<String>,
    pub rule_changes: History,
    resolve: Vec<(String, IpAddr)>,
    upstream_ca: Vec<PathBuf>,
    presets: Vec<String>,
    inspect: bool,
    pub ports: Vec<String>,
    proxy: Option<String>,
    no_proxy: Vec<String>,
    pub secrets: Vec<KeptSecret>,
    /// What each secret's placeholder is drawn from.
    pub seeds: BTreeMap<String, [u8; 16]>,
    env: Vec<(String, String)>,
    pass_env: Vec<String>,
    pub workspace: Option<KeptWorkspace>,
    mounts: Vec<KeptMount>,
    policy_file: Option<PathBuf>,
    user: Option<String>,
    pub timeout: Option<Duration>,
    guest_timeout: Option<Duration>,
    ask: Ask,
    pub log: Option<PathBuf>,
    log_size_mib: Option<u32>,
    pub idle_timeout: Option<Duration>,
    pub max_age: Option<Duration>,
    pub command: Option<Vec<String>>,
}

/// What a sandbox has from its earlier life, or from the one that it is a copy of.
#[derive(Clone, Debug, Default)]
pub struct Inherited {
    pub rule_changes: History,
    pub seeds: BTreeMap<String, [u8; 16]>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct KeptWorkspace {
    pub path: PathBuf,
    pub mode: Mode,
    write: Option<Vec<PathBuf>>,
    hide: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct KeptMount {
    host: PathBuf,
    volume: Option<String>,
    guest: Option<String>,
    writable: Vec<PathBuf>,
}

impl Recipe {
    /// It blocks. Every field is named, so that a new setting cannot be forgotten here.
    pub fn of(builder: SandboxBuilder) -> Result<Self> {
        let SandboxBuilder {
            image,
            entrypoint,
            setup: _,
            observer: _,
            disk_mib,
            engine,
            network,
            secrets,
            env,
            pass_env,
            workspace,
            mounts,
            policy_file,
            pids,
            defaults: Defaults { user, timeout, directory: _ },
            cpus,
            memory_mib,
            log,
            log_size_mib,
            guest_timeout,
            detached: Detached { idle_timeout, max_age, command, is_on: _, name: _, labels: _ },
            ask,
            receipt,
            snapshot: _,
            inherited: Inherited { rule_changes, seeds },
        } = builder;
        let Network { allow, deny, resolve, upstream_cas, presets, inspect, ports, proxy, no_proxy } =
            network;
        if receipt.is_some() {
            return Err(invalid(
                "a detached sandbox has no single run to write a receipt of",
                "leave it out, and use `cloche log`",
            ));
        } else if proxy.as_ref().is_some_and(|url| url.0.contains('@')) {
            return Err(invalid(
                "a detached sandbox does not store a proxy's login",
                "put the URL in HTTPS_PROXY, which is read at each start",
            ));
        }
        let keep_workspace = |workspace: Workspace| {
            workspace.check_folder()?;
            let Workspace { path, mode, write, hide, anchors: _ } = workspace;
            // A link may lead elsewhere by the time that its changes are taken.
            let path = cloche_workspace::real_path(&absolute(&path)?);
            Ok::<_, Error>(KeptWorkspace { path, mode, write, hide })
        };
        Ok(Self {
            image: image.map(kept_image).transpose()?,
            entrypoint,
            engine,
            cpus,
            memory_mib,
            disk_mib,
            pids,
            allow,
            deny,
            rule_changes,
            resolve,
            upstream_ca: upstream_cas.iter().map(|path| absolute(path)).collect::<Result<_>>()?,
            presets,
            inspect,
            ports,
            proxy: proxy.map(|url| url.0.to_string()),
            no_proxy,
            seeds,
            secrets: secrets.iter().map(KeptSecret::of).collect::<Result<_>>()?,
            env: env.into_iter().map(|(name, value)| Ok((name, text(value)?))).collect::<Result<_>>()?,
            pass_env,
            workspace: workspace.map(keep_workspace).transpose()?,
            mounts: mounts.iter().map(KeptMount::of).collect::<Result<_>>()?,
            policy_file,
            user,
            timeout,
            guest_timeout,
            ask,
            log: log.as_deref().map(absolute).transpose()?,
            log_size_mib,
            idle_timeout,
            max_age,
            command,
        })
    }

    pub fn forget_variable(&mut self, name: &str) {
        self.env.retain(|(own, _)| own != name);
        self.pass_env.retain(|own| own != name);
    }

    pub fn builder(&self) -> SandboxBuilder {
        let this = self.clone();
        SandboxBuilder {
            image: this.image,
            entrypoint: this.entrypoint,
            disk_mib: this.disk_mib,
            engine: this.engine,
            network: Network {
                allow: this.allow,
                deny: this.deny,
                resolve: this.resolve,
                upstream_cas: this.upstream_ca,
                presets: this.presets,
                inspect: this.inspect,
                ports: this.ports,
                proxy: this.proxy.map(|url| ProxyUrl(url.into())),
                no_proxy: this.no_proxy,
            },
            secrets: this.secrets.into_iter().map(KeptSecret::into_secret).collect(),
            env: this.env.into_iter().map(|(name, value)| (name, value.into())).collect(),
            pass_env: this.pass_env,
            workspace: this.workspace.map(|KeptWorkspace { path, mode, write, hide }| Workspace {
                path,
                mode,
                write,
                hide,
                anchors: Vec::new(),
            }),
            mounts: this.mounts.into_iter().map(KeptMount::into_mount).collect(),
            policy_file: this.policy_file,
            pids: this.pids,
            defaults: Defaults { user: this.user, timeout: this.timeout, directory: None },
            cpus: this.cpus,
            memory_mib: this.memory_mib,
            ask: this.ask,
            log: this.log,
            log_size_mib: this.log_size_mib,
            guest_timeout: this.guest_timeout,
            inherited: Inherited { rule_changes: this.rule_changes, seeds: this.seeds },
            ..SandboxBuilder::default()
        }
    }

    /// Only what shapes the guest: nothing that reaches out of it, or that the host acts on.
    pub fn without_grants(self) -> Self {
        let Self {
            image,
            entrypoint,
            engine,
            cpus,
            memory_mib,
            disk_mib,
            pids,
            seeds,
            env,
            user,
            timeout,
            command,
            ..
        } = self;
        Self {
            image,
            entrypoint,
            engine,
            cpus,
            memory_mib,
            disk_mib,
            pids,
            seeds,
            env,
            user,
            timeout,
            command,
            ..Self::default()
        }
    }

    pub fn has_volume(&self, name: &str) -> bool {
        self.mounts.iter().any(|mount| mount.volume.as_deref() == Some(name))
    }

    /// Whether its processes may be writing to the host's files.
    pub fn writes_to_host(&self) -> bool {
        self.workspace.as_ref().is_some_and(|workspace| workspace.mode == Mode::Live)
            || self.writable_mounts().next().is_some()
    }

    /// Each quoted.
    pub fn writable_mounts(&self) -> impl Iterator<Item = String> {
        let writable = self.mounts.iter().filter(|mount| !mount.writable.is_empty());
        writable.map(|mount| mount.volume.as_ref().map_or_else(|| crate::quoted(&mount.host), crate::quoted))
    }

    /// Its own allow or deny rules as they now stand, without those of presets and secrets.
    pub fn rules(&self, verb: Verb) -> Vec<String> {
        self.rule_changes.standing(verb, if verb == Verb::Allow { &self.allow } else { &self.deny }.clone())
    }

    pub fn is_under_review(&self) -> bool {
        self.workspace.as_ref().is_some_and(|workspace| workspace.mode == Mode::Review)
    }
}

impl Inherited {
    pub fn apply_to(&self, gateway: &mut GatewaySpec) -> Result<()> {
        for secret in &mut gateway.secrets {
            secret.seed = self.seeds.get(&secret.terms.name).copied();
        }
        self.rule_changes.replay_in(gateway)
    }
}

impl KeptMount {
    /// A bare word is settled now: a later start may be in another folder.
    fn of(mount: &Mount) -> Result<Self> {
        let (Request { host, guest, writable }, lease) = mount.request()?;
        Ok(match (&mount.1, lease) {
            (Origin::Volume(name) | Origin::AgentVolume(name) | Origin::Either(name), Some(_)) => {
                Self { host: PathBuf::new(), volume: Some(name.clone()), guest, writable }
            }
            _ => Self { host: absolute(&host)?, volume: None, guest, writable },
        })
    }

    fn into_mount(self) -> Mount {
        let Self { host, volume, guest, writable } = self;
        Mount(Request { host, guest, writable }, volume.map_or(Origin::Path, Origin::Volume))
    }
}

pub fn text(value: OsString) -> Result<String> {
    value.into_string().map_err(|_| {
        invalid("a detached sandbox stores only text that is UTF-8", "pass other data in a file")
    })
}

/// The same from whichever folder, as each start holds it to the ceiling.
pub fn kept_image(image: String) -> Result<String> {
    if cloche_image::local_path(&image).is_none_or(|path| path.is_absolute()) {
        return Ok(image);
    }
    let (kind, path) = image.strip_prefix("oci:").map_or(("", &*image), |path| ("oci:", path));
    absolute(path.as_ref()).map(|path| format!("{kind}{}", path.display()))
}
