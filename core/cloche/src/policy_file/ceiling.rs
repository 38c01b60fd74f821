//! The machine-wide ceiling: the most that any sandbox may be granted.

use cloche_policy::Policy;
use cloche_protocol::gateway::PublishedPort;

use super::MachinePolicy;
use super::grants::{Folders, Gain, Grants, Reachable, secret_gains};
use super::reading::Reading;
use super::schema::CeilingEntry;
use crate::network::{self, Network};
use crate::programs::Reach;
use crate::{Error, Preset, Result, SandboxBuilder, Secret, invalid};

/// What is `None` is not bounded.
pub struct Ceiling {
    network: Option<Network>,
    secrets: Option<Vec<Secret>>,
    folders: Option<Folders>,
    variables: Option<Vec<String>>,
    ports: Option<Vec<PublishedPort>>,
}

impl Reading<'_> {
    pub(super) fn ceiling(&self, entry: CeilingEntry, machine: &MachinePolicy) -> Result<Ceiling> {
        let CeilingEntry { network, secrets, mounts, pass_env, ports } = entry;
        if network.is_none() && secrets.is_none() && mounts.is_none() && pass_env.is_none() && ports.is_none()
        {
            let hint = "give it `network`, `secrets`, `mounts`, `pass_env` or `ports`, or leave it out";
            return Err(self.locate(None, invalid("the `ceiling` bounds nothing", hint)));
        }
        let secret = |(name, entry)| self.secret(name, &entry);
        let mounts = mounts.map(|mounts| self.mounts(&mounts)).transpose()?;
        Ok(Ceiling {
            network: network.map(|entry| self.network_under(entry, machine)).transpose()?,
            secrets: secrets.map(|secrets| secrets.into_iter().map(secret).collect()).transpose()?,
            folders: mounts
                .map(|mounts| Folders::of(&SandboxBuilder { mounts, ..SandboxBuilder::default() })),
            variables: pass_env,
            ports: ports.map(|ports| self.each(&ports, |text| network::parse_port(text))).transpose()?,
        })
    }
}

impl Ceiling {
    /// What is granted beyond it, and its rules, which bind later changes.
    pub fn exceeded_by(&self, grants: &Grants, reach: &Reach) -> Result<(Vec<Gain>, Option<Policy>)> {
        let (mut gains, mut rules) = (Vec::new(), None);
        if let Some(network) = &self.network {
            let (mut policy, presets) = network.policy(reach)?;
            // The user's own clients chose these, and a mirror allows nothing by being one.
            policy.mirrors.extend(grants.network.policy.mirrors.iter().cloned());
            let mut reachable = Reachable::new(network, policy);
            reachable.trust_those_of(&presets);
            gains = grants.network.beyond(&reachable);
            rules = Some(reachable.policy);
        }
        gains.extend(self.exceeded_by_secrets(&grants.secrets)?);
        gains.extend(self.folders.iter().flat_map(|folders| grants.folders.beyond(folders)));
        gains.extend(self.variables.iter().flat_map(|variables| grants.variables_beyond(variables)));
        gains.extend(self.ports.iter().flat_map(|ports| grants.ports_beyond(ports)));
        Ok((gains, rules))
    }

    fn exceeded_by_secrets(&self, secrets: &[Secret]) -> Result<Vec<Gain>> {
        self.secrets.as_ref().map_or(Ok(Vec::new()), |most| secret_gains(most, secrets, None))
    }
}

impl SandboxBuilder {
    /// Fails if it is beyond the ceiling, and otherwise puts its `policy` under that. No secret is read.
    /// `implied` are the folders that it gets without naming them.
    pub(crate) fn hold_to_ceiling(
        &self,
        policy: &mut Policy,
        presets: &[Preset],
        implied: &[String],
        reach: &Reach,
    ) -> Result<()> {
        let Some(ceiling) = MachinePolicy::load()?.ceiling else { return Ok(()) };
        // The gateway checks again, once it has made each change of an earlier life in its turn.
        let mut standing = policy.clone();
        for rule in self.inherited.rule_changes.standing(crate::detached::Verb::Allow, Vec::new()) {
            standing.allow.push(crate::network::allow_rule(&rule)?);
        }
        let mut grants = Grants::new(self, standing)?;
        grants.network.trust_those_of(presets);
        grants.folders.also_read(implied.iter().map(Into::into));
        let (gains, rules) = ceiling.exceeded_by(&grants, reach)?;
        policy.ceiling = rules.map(Box::new);
        refuse_any(&gains)
    }
}

impl Secret {
    /// For one that is added to a running sandbox.
    pub(crate) fn hold_to_ceiling(self) -> Result<Self> {
        let Some(ceiling) = MachinePolicy::load()?.ceiling else { return Ok(self) };
        refuse_any(&ceiling.exceeded_by_secrets(std::slice::from_ref(&self))?).map(|()| self)
    }
}

/// For one that is published while a sandbox runs.
pub(crate) fn hold_port_to_ceiling(port: PublishedPort) -> Result<PublishedPort> {
    match MachinePolicy::load()?.ceiling.and_then(|ceiling| ceiling.ports) {
        Some(most) if !most.contains(&port) => Err(Error::beyond_ceiling(Gain::of_port(&port))),
        _ => Ok(port),
    }
}

fn refuse_any(gains: &[Gain]) -> Result<()> {
    match gains {
        [] => Ok(()),
        [only] => Err(Error::beyond_ceiling(only)),
        [first, rest @ ..] => Err(Error::beyond_ceiling(format_args!("{first} (and {} more)", rest.len()))),
    }
}
