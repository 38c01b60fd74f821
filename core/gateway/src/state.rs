//! The rules and the secrets, which the owner may change while the guest runs.

use cloche_policy::{Denial, Host, Permit, Policy, Rule, Scrutiny, Traffic};
use cloche_protocol::gateway::Change;
use cloche_protocol::secret::SecretSpec;
use cloche_protocol::{Error, ErrorCode};

use crate::meters::Meters;
use crate::secrets::Secrets;

#[derive(Clone)]
pub struct State {
    pub policy: Policy,
    pub secrets: Secrets,
    pub meters: Meters,
    /// The allow rules that only secrets asked for.
    implied: Vec<Rule>,
}

impl State {
    pub fn new(mut policy: Policy, specs: Vec<SecretSpec>) -> Result<Self, Error> {
        let implied = policy.allow_secret_hosts(specs.iter().flat_map(|spec| &spec.terms.allows));
        let mut secrets = Secrets::default();
        specs.into_iter().try_for_each(|spec| secrets.add(spec))?;
        let mut meters = Meters::default();
        meters.follow(&policy);
        Ok(Self { policy, secrets, meters, implied })
    }

    /// Decides on a dial. A name is not even looked up once all its rules are spent.
    pub fn permit(&self, host: &Host, port: u16) -> Result<Permit, Denial> {
        let permit = self.policy.decide(host, port, Traffic::Dial)?;
        let budgets = self.meters.of(self.policy.only_limited_rules(&permit));
        budgets.check_any().map(|()| permit).map_err(|spent| spent.at(host, port))
    }

    pub fn scrutiny(&self, permit: &Permit) -> Scrutiny {
        if self.secrets.watch(permit.host(), permit.port()) {
            Scrutiny::Always
        } else {
            self.policy.scrutiny(permit)
        }
    }

    /// After a failure it must not be used.
    pub fn apply(&mut self, change: Change) -> Result<(), Error> {
        let may_widen = matches!(change, Change::Allow(_) | Change::Revoke(_) | Change::AddSecret(_));
        self.change(change)?;
        self.meters.follow(&self.policy);
        if may_widen { self.check_ceiling() } else { Ok(()) }
    }

    /// Makes the changes of an earlier life again, under the ceiling as it is now.
    pub fn replay(&mut self, changes: Vec<Change>) -> Result<(), Error> {
        if changes.is_empty() {
            return Ok(());
        }
        for change in changes {
            // What was revoked may have gone by itself.
            let may_fail = matches!(change, Change::Revoke(_));
            self.change(change).or_else(|error| if may_fail { Ok(()) } else { Err(error) })?;
        }
        self.meters.follow(&self.policy);
        self.check_ceiling()
    }

    fn check_ceiling(&self) -> Result<(), Error> {
        if self.policy.ceiling.is_none() {
            return Ok(());
        }
        let own = cloche_platform::machine::own_addresses();
        let own = own.map_err(|error| Error::io("list this machine's addresses", error))?;
        self.policy.beyond_ceiling(&own).map_or(Ok(()), |excess| Err(Error::beyond_ceiling(excess)))
    }

    fn change(&mut self, change: Change) -> Result<(), Error> {
        match change {
            Change::Allow(rule) => {
                self.implied.retain(|implied| !implied.means(&rule));
                add(&mut self.policy.allow, rule);
            }
            Change::Deny(rule) => add(&mut self.policy.deny, rule),
            Change::Revoke(rule) => self.revoke(&rule)?,
            Change::AddSecret(spec) => {
                // As at the start, a rule that another secret brought does not speak for the host.
                let mut own = self.policy.clone();
                own.allow.retain(|rule| !self.implied.contains(rule));
                for rule in own.allow_secret_hosts(&spec.terms.allows) {
                    add(&mut self.policy.allow, rule.clone());
                    add(&mut self.implied, rule);
                }
                self.secrets.add(*spec)?;
            }
            Change::RotateSecret(name, value) => self.secrets.rotate(&name, value)?,
            Change::RemoveSecret(name) => {
                self.secrets.remove(&name)?;
                let is_needed =
                    |rule: &Rule| self.secrets.allowed_hosts().any(|host| host.rule().means(rule));
                for unneeded in self.implied.extract_if(.., |rule| !is_needed(rule)) {
                    self.policy.allow.retain(|rule| !rule.means(&unneeded));
                }
            }
        }
        Ok(())
    }

    fn revoke(&mut self, rule: &Rule) -> Result<(), Error> {
        let Policy { allow, deny, machine_deny, .. } = &mut self.policy;
        if !allow.iter().chain(&*deny).any(|known| known.is_named_by(rule)) {
            let (message, hint) = match machine_deny.iter().any(|known| known.means(rule)) {
                true => (format!("`{rule}` is a machine-wide deny"), "no sandbox can lift it"),
                false => (
                    format!("the sandbox has no rule `{rule}`"),
                    "name a rule as it was added, or add a deny",
                ),
            };
            return Err(Error::new(ErrorCode::InvalidRule, message, hint));
        }
        for rules in [&mut **allow, &mut **deny, &mut self.implied] {
            rules.retain(|known| !known.is_named_by(rule));
        }
        Ok(())
    }
}

fn add(rules: &mut Vec<Rule>, rule: Rule) {
    if !rules.iter().any(|known| known.means(&rule)) {
        rules.push(rule);
    }
}
