//! What was done to a detached sandbox's rules since it was made. Each start does it again, in order.

use cloche_protocol::gateway::{Change, GatewaySpec};
use serde::{Deserialize, Serialize};

use crate::policy_file::rules;
use crate::{Result, network};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct History(Vec<(Verb, String)>);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Allow,
    Deny,
    Revoke,
    /// With a secret's name. What that allows depends on the rules that stood when it came.
    AddSecret,
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// It forgets what this makes pointless, but nothing that a secret saw.
    pub fn note(&mut self, verb: Verb, text: String) {
        if verb == Verb::AddSecret {
            self.forget_secret(&text);
        } else {
            let unseen = self.0.iter().rposition(|(done, _)| *done == Verb::AddSecret).map_or(0, |at| at + 1);
            let is_outdone = |(done, earlier): &mut (Verb, String)| {
                (verb == Verb::Revoke || *done == verb) && verb.replaces(&text, earlier)
            };
            self.0.extract_if(unseen.., is_outdone).for_each(drop);
        }
        self.0.push((verb, text));
    }

    pub fn forget_secret(&mut self, name: &str) {
        self.0.retain(|(verb, text)| *verb != Verb::AddSecret || text != name);
    }

    /// The allow or deny rules that now stand, of these first ones and its own.
    pub fn standing(&self, verb: Verb, mut rules: Vec<String>) -> Vec<String> {
        for (done, rule) in self.0.iter().filter(|(done, _)| [verb, Verb::Revoke].contains(done)) {
            rules.retain(|known| !done.replaces(rule, known));
            rules.extend((*done == verb).then(|| rule.clone()));
        }
        rules
    }

    pub fn replay_in(&self, gateway: &mut GatewaySpec) -> Result<()> {
        for (verb, text) in &self.0 {
            let change = verb.change(text)?.or_else(|| {
                let at = gateway.secrets.iter().position(|secret| secret.terms.name == *text)?;
                Some(Change::AddSecret(gateway.secrets.remove(at).into()))
            });
            gateway.changes.extend(change);
        }
        Ok(())
    }
}

impl Verb {
    /// Unless it is about a secret.
    pub fn change(self, rule: &str) -> Result<Option<Change>> {
        Ok(match self {
            Self::Allow => Some(Change::Allow(network::allow_rule(rule)?)),
            Self::Deny => Some(Change::Deny(network::deny_rule(rule)?)),
            Self::Revoke => Some(Change::Revoke(rules::parse(rule)?)),
            Self::AddSecret => None,
        })
    }

    /// Whether doing this with `rule` puts an end to `known`. To revoke a short form revokes its long ones.
    fn replaces(self, rule: &str, known: &str) -> bool {
        let (Ok(rule), Ok(known)) = (rules::parse(rule), rules::parse(known)) else { return false };
        if self == Self::Revoke { known.is_named_by(&rule) } else { known.means(&rule) }
    }
}
