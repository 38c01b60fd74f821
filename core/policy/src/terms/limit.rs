//! A rule's budget. The gateway does the counting.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The time of each request in a period is kept.
const PERIOD_REQUEST_LIMIT: u32 = 100_000;
const TIME_LIMIT: Duration = Duration::from_secs(366 * 24 * 3600);

/// What is `None` is not limited.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    pub requests: Option<u32>,
    /// They are counted in any stretch of this length; without it, in all.
    pub per: Option<Duration>,
    /// Bytes of targets, headers and bodies, in all.
    pub upload: Option<u64>,
    /// From when the rule begins to hold.
    pub expires: Option<Duration>,
}

impl Limit {
    pub(super) fn check(&self) -> Result<(), (&'static str, &'static str)> {
        let is_fit = |time: &Duration| (Duration::from_millis(1)..=TIME_LIMIT).contains(time);
        if self.per.is_some() && self.requests.is_none() || *self == Self::default() {
            Err((
                "has a `limit` that limits nothing",
                "give it `requests`, `upload` or `expires`; `per` goes with `requests`",
            ))
        } else if self.requests == Some(0)
            || self.upload == Some(0)
            || !self.per.iter().chain(&self.expires).all(is_fit)
        {
            Err(("has a `limit` of zero, or of more than a year", "to allow nothing, leave the rule out"))
        } else if self.per.is_some() && self.requests > Some(PERIOD_REQUEST_LIMIT) {
            Err(("allows more than 100,000 requests in a period", "give it a shorter `per`"))
        } else {
            Ok(())
        }
    }

    /// Whether each of its parts is at least as tight as the other's.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        fn at_most<T: Ord>(own: Option<T>, most: Option<T>) -> bool {
            most.is_none_or(|most| own.is_some_and(|own| own <= most))
        }
        let periods = match (self.per, other.per) {
            (None, _) => Some(1),
            (Some(own), Some(other)) => Some(other.as_nanos().div_ceil(own.as_nanos())),
            (Some(_), None) => None,
        };
        let requests = self.requests.zip(periods).map(|(requests, periods)| u128::from(requests) * periods);
        at_most(requests, other.requests.map(u128::from))
            && at_most(self.upload, other.upload)
            && at_most(self.expires, other.expires)
    }

    /// As a policy file has them.
    pub(super) fn keys(&self) -> [(&'static str, Option<String>); 4] {
        let time = |time: Duration| {
            let units = [
                (3_600_000_000_000, "h"),
                (60_000_000_000, "m"),
                (1_000_000_000, "s"),
                (1_000_000, "ms"),
                (1, "ns"),
            ];
            in_largest_unit(time.as_nanos(), &units)
        };
        let size = |bytes: u64| {
            in_largest_unit(bytes.into(), &[(1 << 30, "G"), (1 << 20, "M"), (1 << 10, "K"), (1, "B")])
        };
        [
            ("requests", self.requests.map(|count| count.to_string())),
            ("per", self.per.and_then(time)),
            ("upload", self.upload.and_then(size)),
            ("expires", self.expires.and_then(time)),
        ]
    }
}

fn in_largest_unit(amount: u128, units: &[(u128, &str)]) -> Option<String> {
    units
        .iter()
        .find(|(size, _)| amount.is_multiple_of(*size))
        .map(|(size, unit)| format!("{}{unit}", amount / size))
}
