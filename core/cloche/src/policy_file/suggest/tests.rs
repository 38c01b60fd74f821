use std::io::Write;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::{PolicyFile, Verdict};

fn request(method: &str, path: &str) -> Value {
    json!({"decision": "allow", "host": "a.test", "port": 443, "reason": "allow_rule", "method": method, "path": path})
}

fn with(mut line: Value, more: Value) -> Value {
    line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    line
}

fn of_text(text: &str, allow_denied: bool) -> Result<Suggestion> {
    let mut log = tempfile::NamedTempFile::new().unwrap();
    log.write_all(text.as_bytes()).unwrap();
    suggest(&log, allow_denied)
}

/// The policy's text, and the same once it is loaded.
fn of(lines: impl IntoIterator<Item = Value>, allow_denied: bool) -> (String, PolicyFile) {
    let text: String = lines.into_iter().map(|line| format!("{line}\n")).collect();
    let (policy, mut file) =
        (of_text(&text, allow_denied).unwrap().policy, tempfile::NamedTempFile::new().unwrap());
    file.write_all(policy.as_bytes()).unwrap();
    let loaded = PolicyFile::load(&file).unwrap_or_else(|error| panic!("{error}\n{policy}"));
    (policy, loaded)
}

fn rules(lines: impl IntoIterator<Item = Value>) -> Vec<String> {
    of(lines, false).1.builder.network.allow
}

#[test]
fn paths_are_widened_only_where_there_are_too_many_to_read() {
    let gets = |count, path: fn(usize) -> String| (0..count).map(move |n| request("GET", &path(n)));
    assert_eq!(rules(gets(8, |n| format!("/issues/{n}"))).len(), 8);
    let issues = gets(9, |n| format!("/issues/{n}/comments")).chain([request("GET", "/issues/new/form")]);
    assert_eq!(rules(issues), ["GET a.test:443/issues/*/comments", "GET a.test:443/issues/new/form"]);
    let wheels =
        gets(99, |n| format!("/packages/{n:02x}/{}/p{n}.whl", n * 7)).chain([request("PUT", "/packages/a")]);
    assert_eq!(rules(wheels), ["GET a.test:443/packages/*/*/*", "PUT a.test:443/packages/a"]);
    let deep = gets(30, |n| format!("/tree{}", "/a".repeat(n + 1))).chain([request("GET", "/user")]);
    let deep = rules(deep);
    assert!(deep.len() <= 24 && deep.contains(&"GET a.test:443/user".into()), "{deep:?}");
}

#[test]
fn what_no_request_rule_would_pass_gets_its_whole_host_and_nothing_else_does() {
    let idle = json!({"decision": "allow", "host": "a.test", "port": 443, "carried": "nothing"});
    let failed = json!({"decision": "allow", "host": "a.test", "port": 443, "error": "refused"});
    for (line, expected) in [
        (idle, "GET a.test:443/a"),
        (failed, "GET a.test:443/a"),
        (
            with(request("GET", "/a"), json!({"carried": "websocket"})),
            "GET a.test:443/a|WEBSOCKET a.test:443/a",
        ),
        (request("GET", "/debian/./Packages"), "GET a.test:443"),
        (request("GET", "/a/b/long…"), "GET a.test:443/a|GET a.test:443/a/b/**"),
        (request("GET", "/a/../b"), "a.test:443"),
        (request("get", "/a"), "a.test:443"),
        (with(request("GET", "/a"), json!({"carried": "override_header"})), "a.test:443"),
        (json!({"decision": "allow", "host": "a.test", "port": 443}), "a.test:443"),
    ] {
        assert_eq!(rules([request("GET", "/a"), line.clone()]).join("|"), expected, "{line}");
    }
}

#[test]
fn a_denial_becomes_a_rule_only_on_request_and_never_past_a_deny() {
    let denied = |host, reason| json!({"decision": "deny", "host": host, "port": 22, "reason": reason});
    let lines = [denied("b.test", "no_matching_rule"), denied("c.test", "deny_rule")];
    let (text, file) = of(lines.clone(), false);
    assert!(text.contains("# - \"b.test:22\"") && file.builder.network.allow.is_empty(), "{text}");
    assert_eq!(of(lines, true).1.builder.network.allow, ["b.test:22"]);
}

#[test]
fn what_is_not_a_log_is_refused_by_its_line() {
    let good = request("GET", "/");
    for bad in [
        "network: {}".into(),
        with(good.clone(), json!({"host": "*"})).to_string(),
        with(good.clone(), json!({"secrets": ["A\nmounts: [/]"]})).to_string(),
        format!("{{\"path\": \"{}\"}}", "a".repeat(1 << 17)),
    ] {
        let error = of_text(&format!("{good}\n{bad}\n"), false).unwrap_err();
        assert!(error.to_string().starts_with("line 2 of"), "{error}");
    }
    assert_eq!(of_text(&format!("{good}\n{{\"time\":"), false).unwrap().notes.len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_request_of_the_log_passes_and_no_other_method_does(
        asked in prop::collection::vec((
            select(vec!["GET", "GET", "GET", "PUT"]),
            prop::collection::vec(prop_oneof![
                4 => "[a-l]".boxed(),
                1 => select(vec!["", "*", "**", "a*b", "a%2Fb", "a;b", "%40", "%2541", "é", "\"", "a%20b", "a,b:c"]).prop_map(String::from).boxed(),
            ], 0..4),
        ), 1..60)
    ) {
        let asked: Vec<_> = asked.iter().map(|(method, path)| (*method, format!("/{}", path.join("/")))).collect();
        let (text, file) = of(asked.iter().map(|(method, path)| request(method, path)), false);
        let policy = file.builder.network.policy(&Default::default()).unwrap().0;
        for (method, path) in &asked {
            let request = cloche_policy::Request::listed(method, path);
            let decided = policy.decide(&"a.test".parse().unwrap(), 443, cloche_policy::Traffic::Request(&request));
            prop_assert!(decided.is_ok(), "{method} {path}\n{text}");
        }
        prop_assert!(policy.allow.len() <= 48, "{text}");
        prop_assert!(matches!(file.check("DELETE https://a.test/a").unwrap(), Verdict::Deny(_)), "{text}");
    }
}
