//! All that a sandbox's settings grant, and what one set of them grants beyond another.

mod folders;
mod network;
mod secrets;

use std::fmt;
use std::path::PathBuf;

use cloche_policy::Policy;
use cloche_protocol::gateway::PublishedPort;
use cloche_workspace::real_path;
use serde::Serialize;

pub use self::folders::Folders;
pub use self::network::Reachable;
pub use self::secrets::gains as secret_gains;
use super::PolicyFile;
use crate::approvals::Ask;
use crate::programs::Reach;
use crate::{Engine, Result, SandboxBuilder, Secret, quoted};

/// One thing that a policy grants and another does not. All its text is safe to print.
#[derive(Clone, Debug, PartialEq, Serialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Gain {
    /// What it is about.
    pub kind: GainKind,
    /// What is granted, for people.
    pub text: String,
    /// An example, in the form that `check` takes.
    pub request: Option<String>,
    /// False where the proof could not decide, which counts as more.
    pub is_certain: bool,
}

/// What a gain is about.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GainKind {
    /// A request or a connection.
    Request,
    /// A secret reaches another host, or another part of a request.
    Secret,
    /// A secret's value is taken from somewhere new.
    SecretSource,
    /// A path or a volume can be read.
    Read,
    /// A path or a volume can be written.
    Write,
    /// A variable, a published port, a CA, a proxy or the engine.
    Setting,
}

pub struct Grants {
    pub network: Reachable,
    pub secrets: Vec<Secret>,
    pub folders: Folders,
    pub variables: Vec<String>,
    pub ports: Vec<PublishedPort>,
    log: Option<PathBuf>,
    receipt: Option<PathBuf>,
    ask: Ask,
    is_on_host_kernel: bool,
}

impl PolicyFile {
    /// What `new` grants that `old` does not; with none, it is proved to grant nothing more. It reads
    /// no secret. A preset asks its client, so this may block.
    pub fn compare(old: &Self, new: &Self) -> Result<Vec<Gain>> {
        let (old, new) = (&old.builder, &new.builder);
        let mut gains = Grants::expanded(new)?.beyond(&Grants::expanded(old)?)?;
        if let Some(name) = &new.snapshot {
            let text =
                format!("the snapshot {} brings rules, secrets and mounts that no file shows", quoted(name));
            gains.push(Gain { is_certain: false, ..Gain::new(GainKind::Setting, text) });
        }
        let steps = |task: &SandboxBuilder| {
            let reachable = |step: &crate::SetupStep| Reachable::expanded(&step.sandbox(task).network);
            task.setup.iter().map(reachable).collect::<Result<Vec<_>>>()
        };
        let mut old_steps = steps(old)?;
        old_steps.push(Reachable::expanded(&crate::SetupStep::new("").sandbox(old).network)?);
        for (number, step) in (1..).zip(steps(new)?) {
            // It is no more if any one old step could do as much.
            let fewest = old_steps.iter().map(|old| step.beyond(old)).min_by_key(Vec::len);
            let in_step =
                |gain: Gain| Gain { text: format!("in setup step {number}, {}", gain.text), ..gain };
            let own: Vec<_> = fewest
                .into_iter()
                .flatten()
                .filter(|gain| !gains.contains(gain) || gain.request.is_some())
                .collect();
            gains.extend(own.into_iter().map(in_step));
        }
        Ok(gains)
    }
}

impl Grants {
    /// `policy` is that of the builder's network.
    pub fn new(builder: &SandboxBuilder, mut policy: Policy) -> Result<Self> {
        let terms = builder.secrets.iter().map(Secret::terms).collect::<Result<Vec<_>>>()?;
        policy.allow_secret_hosts(terms.iter().flat_map(|terms| &terms.allows));
        let of_steps = builder.setup.iter().flat_map(|step| &step.pass_env);
        Ok(Self {
            network: Reachable::new(&builder.network, policy),
            secrets: builder.secrets.clone(),
            folders: Folders::of(builder),
            variables: builder.pass_env.iter().chain(of_steps).cloned().collect(),
            ports: builder
                .network
                .ports
                .iter()
                .map(|text| crate::network::parse_port(text))
                .collect::<Result<_>>()?,
            log: builder.log.as_deref().map(real_path),
            receipt: builder.receipt.as_deref().map(real_path),
            ask: builder.ask,
            is_on_host_kernel: builder.engine == Some(Engine::Process),
        })
    }

    pub fn expanded(builder: &SandboxBuilder) -> Result<Self> {
        let (policy, presets) = builder.network.policy(&Reach::default())?;
        let mut grants = Self::new(builder, policy)?;
        grants.network.trust_those_of(&presets);
        Ok(grants)
    }

    fn beyond(&self, old: &Self) -> Result<Vec<Gain>> {
        let mut gains = self.network.beyond(&old.network);
        gains.extend(secrets::gains(
            &old.secrets,
            &self.secrets,
            Some([&old.network.policy, &self.network.policy]),
        )?);
        gains.extend(self.folders.beyond(&old.folders));
        gains.extend(self.folders.proposals_beyond(&old.folders));
        if let Some(log) = self.log.as_ref().filter(|_| self.log != old.log) {
            gains.push(Gain::new(GainKind::Write, format!("the log is written to {}", quoted(log))));
        }
        if let Some(receipt) = self.receipt.as_ref().filter(|_| self.receipt != old.receipt) {
            gains.push(Gain::new(GainKind::Write, format!("the receipt is written to {}", quoted(receipt))));
        }
        let of_asking = [
            (self.ask.asks && !old.ask.asks, "the guest can ask for more"),
            (old.ask.vets && !self.ask.vets, "requests are no longer vetted"),
        ];
        let of_asking = of_asking.into_iter().filter(|(is_so, _)| *is_so);
        gains.extend(of_asking.map(|(_, text)| Gain::new(GainKind::Setting, text.into())));
        gains.extend(self.variables_beyond(&old.variables));
        gains.extend(self.ports_beyond(&old.ports));
        if self.is_on_host_kernel && !old.is_on_host_kernel {
            gains.push(Gain::new(
                GainKind::Setting,
                "the engine is `process`, which shares your kernel".into(),
            ));
        }
        Ok(gains)
    }

    pub fn variables_beyond(&self, old: &[String]) -> impl Iterator<Item = Gain> {
        let new = self.variables.iter().filter(|name| !old.contains(name));
        new.map(|name| Gain::new(GainKind::Setting, format!("the guest gets your variable {}", quoted(name))))
    }

    pub fn ports_beyond(&self, old: &[PublishedPort]) -> impl Iterator<Item = Gain> {
        self.ports.iter().filter(|port| !old.contains(port)).map(Gain::of_port)
    }
}

impl Gain {
    pub(super) fn of_port(PublishedPort { host, guest }: &PublishedPort) -> Self {
        Self::new(GainKind::Setting, format!("the guest's port {guest} is published at {host}"))
    }

    fn new(kind: GainKind, text: String) -> Self {
        Self { kind, text, request: None, is_certain: true }
    }
}

impl fmt::Display for Gain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
