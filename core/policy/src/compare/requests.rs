//! Compares the requests that two policies allow at one host and port.

use std::cell::LazyCell;
use std::collections::HashSet;

use super::paths::{self, Automaton, Found, NEW_DENIES, OLD_ALLOWS, OLD_DENIES};
use super::{Comparison, Place, Proviso, STEP_LIMIT, TOO_MUCH_WORK, samples};
use crate::rules::Matching;
use crate::{Policy, Request, Rule, Traffic};

const UNCONFIRMED: Proviso = Proviso::Undecided("servers differ on a path with an escape, `;` or `//` in it");
/// What adding a rule to an automaton counts as.
const RULE_STEPS: usize = 4;

/// One policy's rules for the host and port.
#[derive(Default)]
struct Side<'a> {
    allow: Vec<&'a Rule>,
    deny: Vec<&'a Rule>,
}

impl<'a> Comparison<'a> {
    pub(super) fn try_requests(&mut self, place: Place<'_>) {
        let (host, port) = (place.permit.host(), place.permit.port());
        let new = matching(self.new, place);
        let old = place.old.and_then(|old| matching(old, place));
        let signature = new.iter().chain(&old).flatten().map(Matching::signature).collect();
        // What is found under a proviso may be found without one elsewhere.
        if place.proviso == Proviso::None && !self.searched.insert(signature) {
            return;
        }
        let [new, old] = [new, old].map(|lists| lists.map(Side::of).unwrap_or_default());
        let is_more = |request: &Request| {
            let allows = |policy: &Policy| policy.decide(host, port, Traffic::Request(request)).is_ok();
            allows(self.new) && !place.old.is_some_and(allows)
        };
        let mut findings = Vec::new();
        let mut wanted: HashSet<*const Rule> = HashSet::new();
        wanted.extend(
            new.allow.iter().filter(|rule| self.is_news(rule, place.proviso)).map(|rule| &raw const **rule),
        );

        let methods = samples::methods([&new, &old].into_iter().flat_map(Side::rules));
        for method in &methods {
            if self.steps > STEP_LIMIT {
                break;
            }
            self.steps += RULE_STEPS * (new.rules().count() + old.rules().count());
            let at = |path: &str| Request::listed(method, path);
            let (new, old) = (new.about(&at("/")), old.about(&at("/")));
            let kept: HashSet<_> = new.deny.iter().map(|rule| &rule.path).collect();
            let lifted: Vec<_> = old.deny.iter().filter(|rule| !kept.contains(&rule.path)).copied().collect();
            let known: HashSet<_> = old.allow.iter().map(|rule| &rule.path).collect();
            let marked = [(&old.allow, OLD_ALLOWS), (&lifted, OLD_DENIES), (&new.deny, NEW_DENIES)];
            let marked: Vec<_> =
                marked.iter().flat_map(|(rules, mark)| rules.iter().map(|rule| (*rule, *mark))).collect();
            let has_escapes = new.rules().chain(old.rules()).any(paths::has_escapes);
            let automata = LazyCell::new(|| {
                let modes = [false].into_iter().chain(has_escapes.then_some(true));
                modes.map(|is_decoded| Automaton::new(&marked, is_decoded)).collect::<Vec<_>>()
            });

            for rule in new.allow {
                if !wanted.contains(&&raw const *rule) || self.steps > STEP_LIMIT {
                    continue;
                }
                let (mut path, mut doubt) = (None, None);
                if !(lifted.is_empty() && known.contains(&rule.path)) {
                    for automaton in automata.iter() {
                        match automaton.search(rule, &mut self.steps, |path| is_more(&at(path))) {
                            Found::Nothing => {}
                            Found::Path(found) => path = path.or(Some(found)),
                            Found::Unconfirmed => doubt = Some(UNCONFIRMED),
                            Found::TooMuchWork => doubt = Some(TOO_MUCH_WORK),
                        }
                    }
                }
                if let Some(path) = path {
                    wanted.remove(&&raw const *rule);
                    findings.push((rule, Some(at(&path)), place.proviso));
                } else if let Some(doubt) = doubt {
                    findings.push((rule, None, doubt));
                }
            }
        }
        // The one kind of path that passes or not by whether any rule looks at it.
        for rule in new.allow.iter().filter(|rule| !rule.has_path() && wanted.contains(&&raw const ***rule)) {
            let mut dotted = methods.iter().map(|method| Request::listed(method, "/./"));
            let found = dotted.find(|request| rule.allows_method(request) && is_more(request));
            findings.extend(found.map(|request| (*rule, Some(request), place.proviso)));
        }
        findings.into_iter().for_each(|(rule, request, proviso)| self.note(rule, place, request, proviso));
    }
}

/// The allow rules, then the two kinds of deny.
fn matching<'a>(policy: &'a Policy, place: Place<'_>) -> Option<[Matching<'a>; 3]> {
    let (host, port) = (place.permit.host(), place.permit.port());
    let [machine, own] = policy.denying(host, port);
    Some([policy.allowing(host, port).ok()?, machine, own])
}

impl<'a> Side<'a> {
    fn of([allow, machine, own]: [Matching<'a>; 3]) -> Self {
        Self { allow: allow.all().collect(), deny: machine.all().chain(own.all()).collect() }
    }

    /// Those that speak of such a request, whatever its path.
    fn about(&self, request: &Request) -> Self {
        Self {
            allow: self.allow.iter().copied().filter(|rule| rule.allows_method(request)).collect(),
            deny: self.deny.iter().copied().filter(|rule| rule.denies_method(request)).collect(),
        }
    }

    fn rules(&self) -> impl Iterator<Item = &'a Rule> {
        self.allow.iter().chain(&self.deny).copied()
    }
}
