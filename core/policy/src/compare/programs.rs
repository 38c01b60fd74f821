//! Compares policies that name programs, one program at a time.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::{Example, Excess, Proviso, compare_for_one_program, limits, shadows};
use crate::{Policy, Rule};

const PROGRAM_LIMIT: usize = 64;

/// A program that has several of the names gets the rules of each, so it gains nothing that no one name does.
pub fn compare(old: &Policy, new: &Policy, own: &[IpAddr]) -> Vec<Excess> {
    let names: BTreeSet<_> = new.allow.iter().filter_map(Rule::programs).flatten().collect();
    let mut found = compare_for_one_program(&seen_by(old, None), &seen_by(new, None), own);
    let mut note = |excess: Excess| {
        if !found.iter().any(|known| known.rule == excess.rule) {
            found.push(excess);
        }
    };
    for name in names.iter().take(PROGRAM_LIMIT) {
        for mut excess in compare_for_one_program(&seen_by(old, Some(name)), &seen_by(new, Some(name)), own) {
            let is_its = |rule: &&Rule| serves(rule, Some(name)) && rule.for_any_program() == excess.rule;
            excess.rule = new.allow.iter().find(is_its).unwrap_or(&excess.rule).clone();
            note(excess);
        }
    }
    for rule in new.allow.iter().filter(|rule| rule.programs().is_some()) {
        let why = if names.len() > PROGRAM_LIMIT {
            "the rules name too many programs"
        } else if may_split_a_limit(old, new, rule) {
            "programs that shared a limit may each have one"
        } else {
            continue;
        };
        if let Some((host, port, _)) = shadows::sample(rule) {
            let example = Example { host, port, request: None };
            note(Excess { rule: rule.clone(), example, proviso: Proviso::Undecided(why) });
        }
    }
    found
}

/// Unless every old limit there is kept as it stood.
fn may_split_a_limit(old: &Policy, new: &Policy, rule: &Rule) -> bool {
    let is_kept = |old: &Rule| {
        let is_twin = |new: &&Rule| {
            old.scope() == new.scope() && old.protocol() == new.protocol() && old.programs() == new.programs()
        };
        new.allow
            .iter()
            .filter(is_twin)
            .any(|new| new.limit().zip(old.limit()).is_some_and(|(new, old)| new.is_within(old)))
    };
    let mut limited =
        old.allow.iter().filter(|old| old.limit().is_some() && limits::may_share_a_host(old, rule));
    rule.limit().is_some() && !limited.all(is_kept)
}

fn seen_by(policy: &Policy, name: Option<&str>) -> Policy {
    let allow = policy.allow.iter().filter(|rule| serves(rule, name)).map(Rule::for_any_program).collect();
    Policy { allow, ..policy.clone() }
}

fn serves(rule: &Rule, name: Option<&str>) -> bool {
    rule.programs().is_none_or(|programs| name.is_some_and(|name| programs.contains(name)))
}
