//! Counts what is charged to the rules that have a `limit`.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use cloche_policy::{Denial, Host, Limit, Policy, Reason, Rule};
use tokio::time::Instant;

use crate::lock;

/// A rule's meter lasts for as long as the rule, through every other change.
#[derive(Clone, Default)]
pub struct Meters(HashMap<Rule, Arc<Meter>>);

/// The meters that one request is charged to.
#[derive(Clone)]
pub struct Charge(Vec<Arc<Meter>>);

/// A rule, and the part of its limit that is used up.
pub struct Spent(Box<Rule>, &'static str);

struct Meter {
    rule: Rule,
    limit: Limit,
    expiry: Option<Instant>,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    requests: u32,
    /// When each of the latest came, if they are counted in a period.
    times: VecDeque<Instant>,
    bytes: u64,
}

impl Meters {
    pub fn follow(&mut self, policy: &Policy) {
        let meter = |rule: &Rule| {
            let limit = rule.limit()?.clone();
            let expiry = limit.expires.map(|time| Instant::now() + time);
            let new = || Meter { rule: rule.clone(), limit, expiry, used: Mutex::default() }.into();
            Some((rule.clone(), self.0.get(rule).cloned().unwrap_or_else(new)))
        };
        self.0 = policy.allow.iter().filter_map(meter).collect();
    }

    /// The rules are those of the policy that it follows.
    pub fn of<'a>(&self, rules: impl IntoIterator<Item = &'a Rule>) -> Charge {
        Charge(rules.into_iter().filter_map(|rule| self.0.get(rule).cloned()).collect())
    }

    /// When a rule next expires, if that is after `since`.
    pub fn next_expiry(&self, since: Instant) -> Option<Instant> {
        self.0.values().filter_map(|meter| meter.expiry).filter(|expiry| *expiry > since).min()
    }
}

impl Charge {
    /// Takes a request with its first bytes from every meter, or from none.
    pub fn begin(&self, bytes: u64) -> Result<(), Spent> {
        self.take(true, bytes)
    }

    pub fn add(&self, bytes: u64) -> Result<(), Spent> {
        self.take(false, bytes)
    }

    pub fn check_time(&self) -> Result<(), Spent> {
        self.take(false, 0)
    }

    /// Fails if there are meters, and none has room for a request.
    pub fn check_any(&self) -> Result<(), Spent> {
        let rooms = self.0.iter().map(|meter| meter.check(&lock(&meter.used), Instant::now(), true, 1));
        rooms.reduce(|first, next| if next.is_ok() { next } else { first }).unwrap_or(Ok(()))
    }

    /// The gateway has one thread, so nothing comes between the check and the charge.
    fn take(&self, is_request: bool, bytes: u64) -> Result<(), Spent> {
        let now = Instant::now();
        self.0.iter().try_for_each(|meter| meter.check(&lock(&meter.used), now, is_request, bytes))?;
        for meter in &self.0 {
            let mut used = lock(&meter.used);
            used.bytes = used.bytes.saturating_add(bytes);
            used.requests = used.requests.saturating_add(is_request.into());
            if is_request && meter.limit.per.is_some() {
                used.times.push_back(now);
                if Some(used.times.len() as u32) > meter.limit.requests {
                    used.times.pop_front();
                }
            }
        }
        Ok(())
    }
}

impl Spent {
    pub fn at(self, host: &Host, port: u16) -> Denial {
        let Self(rule, part) = self;
        let mut denial =
            Denial::new(Reason::BudgetSpent, host, port).because(format_args!("the {part} of {rule}"));
        denial.rule = Some(rule.to_string());
        denial
    }
}

impl Meter {
    fn check(&self, used: &Used, now: Instant, is_request: bool, bytes: u64) -> Result<(), Spent> {
        let is_recent =
            self.limit.per.zip(used.times.front()).is_none_or(|(per, oldest)| now < *oldest + per);
        let spent = |part| Err(Spent(self.rule.clone().into(), part));
        if self.expiry.is_some_and(|expiry| now >= expiry) {
            spent("time")
        } else if is_request && is_recent && self.limit.requests.is_some_and(|most| used.requests >= most) {
            spent("requests")
        } else if self.limit.upload.is_some_and(|most| used.bytes.saturating_add(bytes) > most) {
            spent("upload")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use cloche_policy::Terms;

    use super::*;

    fn metered(limits: &[Limit]) -> (Policy, Meters) {
        let rule = |limit: &Limit| {
            "a.test"
                .parse::<Rule>()
                .unwrap()
                .with_terms(Terms { limit: Some(limit.clone()), ..Terms::default() })
                .unwrap()
        };
        let (policy, mut meters) =
            (Policy { allow: limits.iter().map(rule).collect(), ..Policy::default() }, Meters::default());
        meters.follow(&policy);
        (policy, meters)
    }

    #[tokio::test(start_paused = true)]
    async fn no_stretch_of_a_period_has_more_than_its_requests() {
        let (policy, meters) =
            metered(&[Limit { requests: Some(2), per: Some(Duration::from_secs(10)), ..Limit::default() }]);
        let (start, mut passed) = (Instant::now(), Vec::new());
        for second in [0, 9, 9, 10, 11, 18, 19, 19, 40, 40, 40] {
            tokio::time::sleep_until(start + Duration::from_secs(second)).await;
            passed.extend(meters.of(&policy.allow).begin(0).ok().map(|()| second));
        }
        assert_eq!(passed, [0, 9, 10, 19, 40, 40]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_costs_nothing_and_another_change_gives_nothing_back() {
        let expires = Some(Duration::from_secs(60));
        let (mut policy, mut meters) = metered(&[
            Limit { requests: Some(2), ..Limit::default() },
            Limit { upload: Some(100), expires, ..Limit::default() },
        ]);
        let part = |result: Result<(), Spent>| result.err().map(|Spent(_, part)| part);
        let charge = meters.of(&policy.allow);
        assert_eq!(
            [60, 41, 39, 1].map(|bytes| part(charge.begin(bytes))),
            [None, Some("upload"), None, Some("requests")]
        );
        policy.allow.push("b.test".parse().unwrap());
        meters.follow(&policy);
        assert_eq!([1, 1].map(|bytes| part(meters.of(&policy.allow).add(bytes))), [None, Some("upload")]);
        assert_eq!(part(charge.check_time()), None);
        tokio::time::sleep_until(meters.next_expiry(Instant::now()).unwrap()).await;
        assert_eq!((part(charge.check_time()), meters.next_expiry(Instant::now())), (Some("time"), None));
    }
}
