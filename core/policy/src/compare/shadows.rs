//! Rules that have no effect, because of one other rule.

use std::fmt;

use super::{Proviso, compare};
use crate::path::Reading;
use crate::request::WEBSOCKET;
use crate::rule::Pattern;
use crate::{Host, Policy, Rule};

/// A rule that could be left out, and the rule that makes it so.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Shadow {
    AllowedAlready { rule: Rule, by: Rule },
    Denied { rule: Rule, by: Rule },
    DeniedAlready { rule: Rule, by: Rule },
}

/// Of the rules that match a sample of one, this many are tried.
const RIVAL_LIMIT: usize = 8;

impl Policy {
    /// Of two rules that mean the same, the later is the shadowed one.
    pub fn shadows(&self) -> Vec<Shadow> {
        let of_allows = self.allow.iter().filter_map(|rule| self.shadow_on_allow(rule));
        of_allows.chain(self.deny.iter().filter_map(|rule| self.shadow_on_deny(rule))).collect()
    }

    fn shadow_on_allow(&self, rule: &Rule) -> Option<Shadow> {
        let (host, port, reading) = sample(rule)?;
        let allows = |allow: &Rule, deny: Option<&Rule>| policy(vec![allow.clone()], deny);
        let is_void = |deny| {
            let excess = compare(&Policy::default(), &allows(rule, deny), &[]);
            excess.iter().all(|excess| excess.proviso == Proviso::OnlyDialled)
        };
        let denying = self.denying(&host, port);
        let mut denies = denying.iter().flat_map(|rules| rules.near(&reading)).take(RIVAL_LIMIT);
        if let Some(by) = denies.find(|deny| is_void(Some(deny)) && !is_void(None)) {
            return Some(Shadow::Denied { rule: rule.clone(), by: by.clone() });
        }
        // A request is charged to every limit that it is under, so none shadows another rule.
        let holds = |wide: &Rule, narrow: &Rule| {
            wide.limit().is_none() && compare(&allows(wide, None), &allows(narrow, None), &[]).is_empty()
        };
        let by = shadowing(rule, self.allow.opening(&host, port).near(&reading), holds)?;
        Some(Shadow::AllowedAlready { rule: rule.clone(), by: by.clone() })
    }

    fn shadow_on_deny(&self, rule: &Rule) -> Option<Shadow> {
        let (host, port, reading) = sample(rule)?;
        let holds = |wide: &Rule, narrow: &Rule| {
            let whole = Rule { methods: None, path: None, ports: Some(1..=u16::MAX), ..narrow.clone() };
            let all = vec![Rule { methods: Some([WEBSOCKET.into()].into()), ..whole.clone() }, whole];
            // An address deny also covers names, and special addresses that no such allow opens.
            let holds_addresses = narrow.network().is_none_or(|inner| {
                wide.pattern == Pattern::Any || wide.network().is_some_and(|outer| outer.contains(&inner))
            });
            holds_addresses
                && compare(&policy(all.clone(), Some(narrow)), &policy(all, Some(wide)), &[]).is_empty()
        };
        let by = shadowing(rule, self.deny.covering(&host, port).near(&reading), holds)?;
        Some(Shadow::DeniedAlready { rule: rule.clone(), by: by.clone() })
    }
}

fn shadowing<'a>(
    rule: &Rule,
    rivals: impl Iterator<Item = &'a Rule>,
    holds: impl Fn(&Rule, &Rule) -> bool,
) -> Option<&'a Rule> {
    let is_earlier = |rival: &Rule| std::ptr::from_ref(rival) < std::ptr::from_ref(rule);
    let mut rivals = rivals.filter(|rival| !std::ptr::eq(*rival, rule)).take(RIVAL_LIMIT);
    rivals.find(|rival| holds(rival, rule) && (is_earlier(rival) || !holds(rule, rival)))
}

fn policy(allow: Vec<Rule>, deny: Option<&Rule>) -> Policy {
    Policy { allow: allow.into(), deny: deny.into_iter().cloned().collect(), ..Policy::default() }
}

/// Something that a rule matches, and so must any rule that shadows it.
pub fn sample(rule: &Rule) -> Option<(Host, u16, Reading)> {
    let host = match &rule.pattern {
        Pattern::Any => "x.example".parse().ok()?,
        Pattern::Exact(name) => Host::Name(name.clone()),
        Pattern::OneBelow(parent) | Pattern::AnyBelow(parent) => format!("x.{parent}").parse().ok()?,
        Pattern::Network(network) => Host::Address(network.addr()),
    };
    let port = rule.ports.as_ref().map_or(443, |ports| *ports.start());
    Some((host, port, rule.path.as_ref().map(|path| path.sample()).unwrap_or_default()))
}

impl fmt::Display for Shadow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllowedAlready { rule, by } => write!(f, "`{rule}` has no effect: `{by}` allows all of it"),
            Self::Denied { rule, by } => write!(f, "`{rule}` allows nothing: `{by}` denies all of it"),
            Self::DeniedAlready { rule, by } => {
                write!(f, "the deny `{rule}` has no effect: `{by}` denies all of it")
            }
        }
    }
}
