//! Compares budgets, once the rules have been compared without them.
//!
//! What no unlimited rule allows is charged to every limited rule that does. So an old limit is kept
//! if the new policy gives nothing free that was not, and charges all that was charged to that
//! limit to one of its own that is as tight.

use std::net::IpAddr;

use super::{Example, Excess, Proviso, compare_rules, shadows};
use crate::path::PathPattern;
use crate::rule::Pattern;
use crate::terms::Protocol;
use crate::{Policy, Rule, Traffic};

/// Of pairs of limited rules whose overlap is looked for.
const PAIR_LIMIT: usize = 1000;
const UNDECIDED: Proviso = Proviso::Undecided("it shares requests with other limited rules");

/// Only for rules that are not in `known`.
pub fn compare(old: &Policy, new: &Policy, own: &[IpAddr], known: &[Excess]) -> Vec<Excess> {
    let limited = |policy: &'_ Policy| {
        policy.allow.iter().filter(|rule| rule.limit().is_some()).cloned().collect::<Vec<_>>()
    };
    let (old_limited, new_limited) = (limited(old), limited(new));
    if old_limited.is_empty() {
        return Vec::new();
    }
    let free = |policy: &Policy, more: &[&Rule]| {
        let free = policy.allow.iter().filter(|rule| rule.limit().is_none());
        Policy { allow: free.chain(more.iter().copied()).cloned().collect(), ..policy.clone() }
    };
    let only = |rules: &[&Rule]| Policy { allow: rules.iter().copied().cloned().collect(), ..new.clone() };
    // What differs in another way has been found already.
    let beyond = |old: &Policy, new: &Policy| {
        let mut found = compare_rules(old, new, own);
        found.retain(|excess| matches!(excess.proviso, Proviso::None | Proviso::Undecided(_)));
        found
    };
    let old_free = free(old, &[]);
    let mut found = beyond(&old_free, &free(new, &[]));
    found
        .iter_mut()
        .filter(|excess| excess.is_certain())
        .for_each(|excess| excess.proviso = Proviso::Unlimited);

    let mut pairs = 0;
    for kept in &old_limited {
        let is_as_tight =
            |rule: &&Rule| rule.limit().zip(kept.limit()).is_some_and(|(own, old)| own.is_within(old));
        let is_twin = |rule: &Rule| rule.scope() == kept.scope() && rule.protocol() == kept.protocol();
        if new_limited.iter().filter(is_as_tight).any(is_twin) {
            continue;
        }
        let (mut rivals, mut examples) = (Vec::new(), Vec::new());
        for rule in new_limited.iter().filter(|rule| may_share_a_host(rule, kept)) {
            pairs += 1;
            if pairs > PAIR_LIMIT {
                let example =
                    shadows::sample(rule).map(|(host, port, _)| Example { host, port, request: None });
                found.extend(example.map(|example| Excess {
                    rule: rule.clone(),
                    example,
                    proviso: UNDECIDED,
                }));
                return unknown(found, known);
            }
            let unmatched = Policy { deny: [as_deny(kept)].into_iter().collect(), ..only(&[rule]) };
            // A deny with a path also refuses this one, though it does not match it.
            let is_shared = |excess: &Excess| {
                excess.example.request.as_ref().is_none_or(|request| request.path() != "/./")
            };
            if beyond(&unmatched, &only(&[rule])).iter().any(is_shared)
                && let Some(excess) = beyond(&old_free, &only(&[rule])).pop()
            {
                rivals.push(rule);
                examples.push(excess);
            }
        }
        let holds_all = |rule: &Rule| {
            beyond(&free(old, &[rule]), &only(&rivals)).is_empty()
                || beyond(&only(&[rule]), &only(&[kept])).is_empty()
        };
        if rivals.iter().copied().filter(is_as_tight).any(holds_all) {
            continue;
        }
        for mut excess in examples {
            let Example { host, port, request } = &excess.example;
            let budgets = |policy: &Policy| {
                let permit = policy.decide(host, *port, Traffic::Request(request.as_ref()?)).ok()?;
                Some(permit.budgets().to_vec())
            };
            excess.proviso = match (budgets(old), budgets(new)) {
                // Another new rule gives it free, and has been found.
                (Some(old), Some(new)) if new.is_empty() && !old.is_empty() => continue,
                (Some(old), Some(_)) if old.contains(kept) && rivals.len() == 1 => Proviso::WiderLimit,
                _ => UNDECIDED,
            };
            found.push(excess);
        }
    }
    unknown(found, known)
}

/// The plainest for each rule that is not known.
fn unknown(mut found: Vec<Excess>, known: &[Excess]) -> Vec<Excess> {
    found.sort_by_key(|excess| excess.proviso);
    let mut seen: std::collections::HashSet<_> = known.iter().map(|excess| excess.rule.to_string()).collect();
    found.retain(|excess| seen.insert(excess.rule.to_string()));
    found
}

pub fn may_share_a_host(one: &Rule, other: &Rule) -> bool {
    match (&one.pattern, &other.pattern) {
        (Pattern::Exact(name), _) => other.names(&crate::Host::Name(name.clone())),
        (_, Pattern::Exact(_)) => may_share_a_host(other, one),
        _ => true,
    }
}

/// A deny of at least all that the rule allows.
fn as_deny(rule: &Rule) -> Rule {
    let is_git = matches!(rule.protocol(), Some(Protocol::Git(_)));
    let path = rule.path.clone().map(|path| if is_git { PathPattern::and_below(path) } else { path });
    Rule { path, terms: None, ..rule.clone() }
}
