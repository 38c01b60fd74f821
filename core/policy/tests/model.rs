//! `decide()` against the rule language as its manual states it, written with no thought of speed.

use cloche_policy::{Policy, Request, Traffic};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
struct ModelRule {
    methods: Vec<&'static str>,
    host: &'static str,
    ports: Option<(u16, u16)>,
    path: Option<Vec<&'static str>>,
}

#[derive(Clone, Debug)]
struct Asked {
    host: &'static str,
    port: u16,
    /// The method and the path, unless the connection is opaque.
    request: Option<(&'static str, String)>,
}

fn pick<T: Clone + std::fmt::Debug + 'static>(items: &[T]) -> impl Strategy<Value = T> + use<T> {
    prop::sample::select(items.to_vec())
}

fn rule() -> impl Strategy<Value = ModelRule> {
    let methods = pick(&[vec![], vec![], vec!["GET"], vec!["GET", "POST"], vec!["WEBSOCKET"]]);
    let host = pick(&["a.test", "a.test", "b.a.test", "*.a.test", "**.a.test", "*.test", "*"]);
    let ports = pick(&[None, None, Some((443, 443)), Some((22, 443)), Some((8443, 8443))]);
    let path = prop::option::of(prop::collection::vec(pick(&["a", "b", "*", "**", "**"]), 1..4));
    (methods, host, ports, path).prop_map(|(methods, host, ports, path)| ModelRule {
        methods,
        host,
        ports,
        path,
    })
}

fn asked() -> impl Strategy<Value = Asked> {
    let segments =
        prop::collection::vec(pick(&["a", "a", "a", "b", "b", "%61", "", "..", "a%2Fb", "a;b"]), 0..4);
    let request = (
        pick(&["GET", "GET", "POST", "WEBSOCKET", "TRACE"]),
        segments.prop_map(|segments| format!("/{}", segments.join("/"))),
    );
    let host = pick(&["a.test", "a.test", "b.a.test", "c.b.a.test", "ba.test", "host.internal"]);
    (host, pick(&[443, 443, 80, 22, 8443]), prop::option::weighted(0.8, request))
        .prop_map(|(host, port, request)| Asked { host, port, request })
}

impl ModelRule {
    fn text(&self) -> String {
        let ports = self.ports.map(|(first, last)| format!(":{first}-{last}")).unwrap_or_default();
        let path = self.path.as_ref().map(|path| format!("/{}", path.join("/"))).unwrap_or_default();
        format!("{} {}{ports}{path}", self.methods.join(","), self.host)
    }

    fn is_plain(&self) -> bool {
        self.methods.is_empty() && self.path.is_none()
    }

    fn applies(&self, asked: &Asked, is_deny: bool) -> bool {
        let labels = |name: &'static str| name.split('.').collect::<Vec<_>>();
        let host = match self.host {
            "*" => is_deny || asked.host != "host.internal",
            deep if deep.starts_with("**.") => asked.host.ends_with(&deep[2..]),
            pattern => glob(&labels(pattern), &labels(asked.host)),
        };
        host && self.ports.map_or(is_deny || [80, 443].contains(&asked.port), |(first, last)| {
            (first..=last).contains(&asked.port)
        })
    }

    fn has_path(&self, segments: &[&str]) -> bool {
        self.path.as_ref().is_none_or(|path| glob(path, segments))
    }
}

fn glob(pattern: &[&str], parts: &[&str]) -> bool {
    match pattern.split_first() {
        None => parts.is_empty(),
        Some((&"**", rest)) => (0..=parts.len()).any(|skipped| glob(rest, &parts[skipped..])),
        Some((first, rest)) => {
            !parts.is_empty() && (*first == "*" || *first == parts[0]) && glob(rest, &parts[1..])
        }
    }
}

/// The path under each mixture of the ways in which a server may be lenient.
fn readings(path: &str) -> Vec<Vec<String>> {
    let reading = |ways: u8| {
        let mut path = path.replace("%61", "a");
        for (bit, old, new) in [(1, "%2F", "/"), (2, ";b", "")] {
            path = if ways & bit == 0 { path } else { path.replace(old, new) };
        }
        let segments = path.strip_suffix('/').unwrap_or(&path).split('/').skip(1);
        segments.filter(|segment| ways & 4 == 0 || !segment.is_empty()).map(Into::into).collect()
    };
    (0..8).map(reading).collect()
}

fn model(allow: &[ModelRule], deny: &[ModelRule], asked: &Asked) -> bool {
    let allow: Vec<_> = allow.iter().filter(|rule| rule.applies(asked, false)).collect();
    let deny: Vec<_> = deny.iter().filter(|rule| rule.applies(asked, true)).collect();
    if deny.is_empty() && allow.iter().any(|rule| rule.is_plain()) {
        return true;
    }
    let Some((method, path)) = &asked.request else { return false };
    let on_the_wire = if *method == "WEBSOCKET" { "GET" } else { method };
    let passes = |reading: &Vec<String>| {
        let segments: Vec<_> = reading.iter().map(String::as_str).collect();
        let allows = |rule: &&ModelRule| {
            rule.methods.contains(method) || (rule.methods.is_empty() && *method != "WEBSOCKET")
        };
        let denies = |rule: &&ModelRule| {
            rule.methods.is_empty() || rule.methods.contains(method) || rule.methods.contains(&on_the_wire)
        };
        allow.iter().any(|rule| allows(rule) && rule.has_path(&segments))
            && !deny.iter().any(|rule| denies(rule) && rule.has_path(&segments))
    };
    *method != "TRACE" && !path.contains("..") && readings(path).iter().all(passes)
}

#[test]
fn decide_agrees_with_the_model() {
    let config = ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let allowed = std::cell::Cell::new(0);
    let cases = (prop::collection::vec(rule(), 0..6), prop::collection::vec(rule(), 0..3), asked());
    let check = |(allow, deny, asked): (Vec<ModelRule>, Vec<ModelRule>, Asked)| {
        let parse = |rules: &[ModelRule]| rules.iter().map(|rule| rule.text().parse().unwrap()).collect();
        let policy = Policy { allow: parse(&allow), deny: parse(&deny), ..Policy::default() };
        let request = asked.request.as_ref().map(|(method, path)| match *method {
            "WEBSOCKET" => Request::new("GET", path, [("upgrade", &b"websocket"[..])]),
            _ => Request::new(method, path, []),
        });
        let decide = |traffic| policy.decide(&asked.host.parse().unwrap(), asked.port, traffic).is_ok();
        let is_allowed = decide(request.as_ref().map_or(Traffic::Opaque, Traffic::Request));
        prop_assert_eq!(is_allowed, model(&allow, &deny, &asked));
        prop_assert!(!is_allowed || decide(Traffic::Dial));
        allowed.set(allowed.get() + usize::from(is_allowed));
        Ok(())
    };
    proptest::test_runner::TestRunner::new(config).run(&cases, check).unwrap();
    assert!(allowed.get() > 2000, "only {} cases were allowed", allowed.get());
}
