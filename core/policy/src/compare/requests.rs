//! Compares the requests that two policies allow at one host and port.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::HashSet;

use super::paths::{self, Automaton, Found, NEW_DENIES, OLD_ALLOWS, OLD_DENIES};
use super::{Comparison, Place, Proviso, STEP_LIMIT, TOO_MUCH_WORK, samples};
use crate::path::Segment;
use crate::rules::Matching;
use crate::{Action, Policy, Protocol, Request, Rule, Traffic};

const UNCONFIRMED: Proviso = Proviso::Undecided("servers differ on a path with an escape, `;` or `//` in it");
/// What adding a rule to an automaton counts as.
const RULE_STEPS: usize = 4;

/// One policy's rules for the host and port.
#[derive(Default)]
struct Side<'a> {
    allow: Vec<&'a Rule>,
    deny: Vec<&'a Rule>,
}

/// A request but for its path. One that does several things passes only if each does, so one action is enough.
#[derive(Clone, Copy)]
struct Probe<'a> {
    method: &'a str,
    action: Option<&'a Action>,
}

impl Comparison<'_> {
    pub(super) fn try_requests(&mut self, place: Place<'_>) {
        let new = matching(self.new, place);
        let old = place.old.and_then(|old| matching(old, place));
        let signature = new.iter().chain(&old).flatten().map(Matching::signature).collect();
        // What is found under a proviso may be found without one elsewhere.
        if place.proviso == Proviso::None && !self.searched.insert(signature) {
            return;
        }
        let [new, old] = [new, old].map(|lists| lists.map(Side::of).unwrap_or_default());
        let rules = || new.rules().chain(old.rules());
        let (methods, actions) =
            (samples::methods(rules()), Protocol::samples(rules().filter_map(Rule::protocol)));
        for action in [None].into_iter().chain(actions.iter().map(Some)) {
            for method in methods.iter().filter(|method| action.is_none_or(|it| it.ending(method).is_some()))
            {
                self.steps += RULE_STEPS * rules().count();
                if self.steps > STEP_LIMIT {
                    return;
                }
                self.try_paths(place, Probe { method, action }, &old, &new);
            }
        }
        // The one kind of path that passes or not by whether any rule looks at it.
        for rule in new.allow.iter().filter(|rule| !rule.has_path() && rule.protocol().is_none()) {
            let mut dotted = methods.iter().map(|method| Request::listed(method, "/./"));
            if self.is_news(rule, place.proviso)
                && let Some(request) =
                    dotted.find(|request| rule.allows_method(request) && self.is_more(place, request))
            {
                self.note(rule, place, Some(request), place.proviso);
            }
        }
    }

    fn try_paths(&mut self, place: Place<'_>, probe: Probe<'_>, old: &Side<'_>, new: &Side<'_>) {
        let request = probe.at("/");
        let (allowed, kept) = (old.allowed(&request), new.denied(&request));
        let known: HashSet<&[Segment]> = allowed.iter().map(|(_, path)| &**path).collect();
        let is_kept: HashSet<_> = kept.iter().collect();
        let lifted: Vec<_> =
            old.denied(&request).into_iter().filter(|path| !is_kept.contains(path)).collect();
        let automata = LazyCell::new(|| {
            let marked = (allowed.iter().map(|(_, path)| (&**path, OLD_ALLOWS)))
                .chain(lifted.iter().map(|path| (&**path, OLD_DENIES)))
                .chain(kept.iter().map(|path| (&**path, NEW_DENIES)));
            let marked: Vec<_> = marked.collect();
            let has_escapes = new.rules().chain(old.rules()).any(paths::has_escapes);
            let modes = [false].into_iter().chain(has_escapes.then_some(true));
            modes.map(|is_decoded| Automaton::new(&marked, is_decoded)).collect::<Vec<_>>()
        });
        for (rule, pattern) in new.allowed(&request) {
            // A rule with no protocol is tried with no action, which only such rules allow.
            let is_its_turn = rule.protocol().is_some() == probe.action.is_some();
            if !is_its_turn
                || (lifted.is_empty() && known.contains(&*pattern))
                || !self.is_news(rule, place.proviso)
            {
                continue;
            }
            for automaton in automata.iter() {
                let mut steps = self.steps;
                if steps > STEP_LIMIT {
                    return;
                }
                match automaton.search(&pattern, &mut steps, |path| self.is_more(place, &probe.at(path))) {
                    Found::Nothing => {}
                    Found::Path(path) => self.note(rule, place, Some(probe.at(&path)), place.proviso),
                    Found::Unconfirmed => self.note(rule, place, None, UNCONFIRMED),
                    Found::TooMuchWork => self.note(rule, place, None, TOO_MUCH_WORK),
                }
                self.steps = steps;
            }
        }
    }

    fn is_more(&self, Place { permit, old, .. }: Place<'_>, request: &Request) -> bool {
        let allows =
            |policy: &Policy| policy.decide(permit.host(), permit.port(), Traffic::Request(request)).is_ok();
        allows(self.new) && !old.is_some_and(allows)
    }
}

/// The allow rules, then the two kinds of deny.
fn matching<'a>(policy: &'a Policy, place: Place<'_>) -> Option<[Matching<'a>; 3]> {
    let (host, port) = (place.permit.host(), place.permit.port());
    let [machine, own] = policy.denying(host, port);
    Some([policy.allowing(host, port).ok()?, machine, own])
}

impl Probe<'_> {
    fn at(self, path: &str) -> Request {
        Request::listed(self.method, path).doing(self.action.cloned().into_iter().collect())
    }
}

impl<'a> Side<'a> {
    fn of([allow, machine, own]: [Matching<'a>; 3]) -> Self {
        Self { allow: allow.all().collect(), deny: machine.all().chain(own.all()).collect() }
    }

    /// The rules that allow such a request somewhere, and where.
    fn allowed(&self, request: &Request) -> Vec<(&'a Rule, Cow<'a, [Segment]>)> {
        let with_path = |rule: &&'a Rule| {
            Some((*rule, paths::pattern(rule, rule.ending_for(request, request.actions().first())?)))
        };
        self.allow.iter().filter_map(with_path).collect()
    }

    fn denied(&self, request: &Request) -> Vec<Cow<'a, [Segment]>> {
        self.deny
            .iter()
            .filter(|rule| rule.denies_method(request))
            .map(|rule| paths::pattern(rule, &[]))
            .collect()
    }

    fn rules(&self) -> impl Iterator<Item = &'a Rule> {
        self.allow.iter().chain(&self.deny).copied()
    }
}
