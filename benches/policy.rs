//! How `decide()` and `compare()` grow with the rules, for several shapes of policy.

use std::hint::black_box;
use std::time::{Duration, Instant};

use cloche_policy::{Host, Policy, Request, Traffic, compare};

/// Its name, rule number N, and a host and a path that this allows.
type Shape = (&'static str, fn(usize) -> (String, String, String));

const SHAPES: [Shape; 5] = [
    ("a host each", |n| (format!("h{n}.example.com"), format!("h{n}.example.com"), "/".into())),
    ("a wildcard each", |n| {
        (format!("GET **.d{n}.example/v1/**"), format!("a.b.d{n}.example"), "/v1/x".into())
    }),
    ("paths on one host", |n| {
        (
            format!("GET,PUT api.example/repos/*/r{n}/**"),
            "api.example".into(),
            format!("/repos/acme/r{n}/issues"),
        )
    }),
    ("address ranges", |n| {
        (format!("8.{}.{}.0/24", n / 256, n % 256), format!("8.{}.{}.7", n / 256, n % 256), "/".into())
    }),
    ("all of these", |n| SHAPES[n % 4].1(n)),
];

fn main() {
    println!("=== decide() at 10,000 rules, against 10 (goal: at most 3)");
    for (name, shape) in SHAPES {
        let deciding = |count: usize| {
            let policy = parse(&texts(shape, 0..count));
            let asked = |n: usize| {
                let (_, host, path) = shape(n * 7919 % count);
                (host.parse::<Host>().unwrap(), Request::listed("GET", &path))
            };
            let asked: Vec<_> = (0..10_000).map(asked).collect();
            move || {
                for (host, request) in &asked {
                    black_box(policy.decide(host, 443, Traffic::Request(request))).unwrap();
                }
            }
        };
        let [few, many] = medians([&deciding(10), &deciding(10_000)]).map(|time| time / 10_000);
        println!("{name:20} {many:>10.2?} {few:>10.2?} {:>6.2}", many.div_duration_f64(few));
    }

    println!("=== compare() of two policies of 1,000 rules, against their parse (goal: at most 100)");
    for (name, shape) in SHAPES {
        // Half of the new rules are the old ones, and half are not.
        let (old, new) = (texts(shape, 0..1000), texts(shape, 500..1500));
        let parsing = || drop(black_box((parse(&old), parse(&new))));
        // Parsed afresh, so that the index is made each time.
        let both = || {
            let found = compare(&parse(&old), &parse(&new), &[]);
            assert_eq!(found.iter().filter(|excess| excess.is_certain()).count(), 500);
        };
        let [parsing, both] = medians([&parsing, &both]);
        let comparing = both.saturating_sub(parsing);
        println!(
            "{name:20} {comparing:>10.2?} {parsing:>10.2?} {:>6.2}",
            comparing.div_duration_f64(parsing)
        );
    }
}

fn texts(shape: fn(usize) -> (String, String, String), numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|n| shape(n).0).collect()
}

/// One in ten rules has a deny beside it.
fn parse(rules: &[String]) -> Policy {
    let deny =
        (0..rules.len() / 10).map(|n| format!("DELETE api.example/repos/*/r{n}/keys").parse().unwrap());
    Policy {
        allow: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
        deny: deny.collect(),
        ..Policy::default()
    }
}

/// The two take turns, after a round to warm up.
fn medians(work: [&dyn Fn(); 2]) -> [Duration; 2] {
    let time = |work: &dyn Fn()| {
        let start = Instant::now();
        work();
        start.elapsed()
    };
    let mut rounds: Vec<_> = (0..10).map(|_| work.map(time)).collect();
    rounds.remove(0);
    [0, 1].map(|which| {
        rounds.sort_by_key(|round| round[which]);
        rounds[rounds.len() / 2][which]
    })
}
