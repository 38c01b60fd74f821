//! `compare()` against brute force with `decide()`: each example is real, and none is missed.

use std::cell::Cell;
use std::net::IpAddr;

use cloche_policy::{
    Excess, Git, Graphql, Host, Limit, Mcp, Names, Operation, Policy, Protocol, Proviso, Request, Rule,
    Terms, Traffic, compare,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

const OWN: [IpAddr; 1] = [IpAddr::V4(std::net::Ipv4Addr::new(8, 8, 4, 4))];

/// All that is tried by brute force.
struct World {
    hosts: Vec<Host>,
    ports: Vec<u16>,
    requests: Vec<Request>,
    /// What a look-up may give.
    answers: Vec<IpAddr>,
}

/// Allow rules with any terms after a `~`, denies after a `!`, and `NAME=ADDRESS`, `mirror:RULE` or `inspect`.
fn policy(lines: &[impl AsRef<str>]) -> Policy {
    let mut policy = Policy::default();
    for line in lines.iter().map(AsRef::as_ref).filter(|line| !line.is_empty()) {
        if let Some(rule) = line.strip_prefix('!') {
            policy.deny.push(rule.parse().unwrap());
        } else if let Some(rule) = line.strip_prefix("mirror:") {
            policy.mirrors.push(rule.parse().unwrap());
        } else if let Some((name, address)) = line.split_once('=') {
            policy.resolve.entry(name.parse().unwrap()).or_default().push(address.parse().unwrap());
        } else if line == "inspect" {
            policy.inspect = true;
        } else {
            let (rule, more) = line.split_once('~').unwrap_or((line, ""));
            policy
                .allow
                .extend(rule.parse::<Rule>().unwrap().with_terms(terms(more)).and_then(Rule::into_allow));
        }
    }
    policy
}

/// Such as `git:REF,REF`, `query:FIELD`, `mcp:TOOL` and a number of requests, with spaces between.
fn terms(text: &str) -> Terms {
    let mut terms = Terms::default();
    for word in text.split_whitespace() {
        let Some((kind, names)) = word.split_once(':') else {
            terms.limit = Some(Limit { requests: word.parse().ok(), ..Limit::default() });
            continue;
        };
        let names =
            Names::try_from(names.split_terminator(',').map(String::from).collect::<Vec<_>>()).unwrap();
        terms.protocol = Some(match kind {
            "git" => Protocol::Git(Git { fetch: true, push: names }),
            "query" => Protocol::Graphql(Graphql { operations: [Operation::Query].into(), fields: names }),
            "graphql" => Protocol::Graphql(Graphql {
                operations: [Operation::Query, Operation::Mutation].into(),
                fields: names,
            }),
            "mcp" => Protocol::Mcp(Mcp { tools: names, ..Mcp::default() }),
            _ => Protocol::Mcp(Mcp { methods: names, tools: Names::default() }),
        });
    }
    terms
}

fn listed(lines: &str) -> Policy {
    policy(&lines.split('|').collect::<Vec<_>>())
}

/// What the gateway would dial, if a look-up gave `answer`. `None` stands for that, unchecked.
fn dialled(policy: &Policy, host: &Host, port: u16, answer: Option<IpAddr>) -> Vec<Option<IpAddr>> {
    let Ok(permit) = policy.decide(host, port, Traffic::Dial) else { return Vec::new() };
    let Some(found) = policy.fixed_addresses(&permit).or(answer.map(|one| vec![one])) else {
        return vec![None];
    };
    let route = policy.route(&permit, &found, &OWN);
    route.iter().flat_map(|route| route.addresses()).map(|address| Some(address.ip())).collect()
}

fn is_real(old: &Policy, new: &Policy, Excess { example, proviso, .. }: &Excess) -> bool {
    let (host, port) = (&example.host, example.port);
    let traffic = example.request.as_ref().map_or(Traffic::Opaque, Traffic::Request);
    let allows = |policy: &Policy| {
        policy.decide(host, port, traffic).is_ok() && !dialled(policy, host, port, None).is_empty()
    };
    let only_new_dials = |answer, address| {
        let dials = |policy| dialled(policy, host, port, answer).contains(&address);
        allows(new) && dials(new) && !dials(old)
    };
    let budgets =
        |policy: &Policy| policy.decide(host, port, traffic).map(|permit| permit.budgets().len()).ok();
    match *proviso {
        Proviso::Unlimited => budgets(new) == Some(0) && budgets(old) != Some(0),
        Proviso::WiderLimit => budgets(new) > Some(0) && budgets(old) > Some(0),
        Proviso::None => allows(new) && !allows(old),
        Proviso::DialledAt(address) => only_new_dials(None, Some(address)),
        Proviso::LookedUp => only_new_dials(None, None),
        Proviso::IfLeadsTo(address) => only_new_dials(Some(address), Some(address)),
        Proviso::OnlyDialled => dials_more(old, new, host, port, &world_of_hosts().answers),
        _ => false,
    }
}

fn dials_more(old: &Policy, new: &Policy, host: &Host, port: u16, answers: &[IpAddr]) -> bool {
    answers.iter().copied().map(Some).chain([None]).any(|answer| {
        let known = dialled(old, host, port, answer);
        dialled(new, host, port, answer).iter().any(|address| !known.contains(address))
    })
}

fn missed(old: &Policy, new: &Policy, world: &World) -> Option<String> {
    for (host, port) in world.hosts.iter().flat_map(|host| world.ports.iter().map(move |port| (host, *port)))
    {
        if dialled(new, host, port, None).is_empty() {
            continue;
        }
        let is_more = |traffic: &Traffic<'_>| {
            new.decide(host, port, *traffic).is_ok() && old.decide(host, port, *traffic).is_err()
        };
        let found = world.requests.iter().map(Traffic::Request).chain([Traffic::Opaque]).find(is_more);
        if found.is_some() || dials_more(old, new, host, port, &world.answers) {
            return Some(format!("{host}:{port} {found:?}"));
        }
        // An old limit is kept only if one new limit that is as tight is charged for all that it was.
        for kept in old.allow.iter().filter(|rule| rule.limit().is_some()) {
            let most = |rule: &Rule| rule.limit().and_then(|limit| limit.requests);
            let mut keepers: Vec<_> = new
                .allow
                .iter()
                .filter(|rule| most(rule).is_some_and(|own| Some(own) <= most(kept)))
                .collect();
            for traffic in world.requests.iter().map(Traffic::Request) {
                if let Ok(permit) = new.decide(host, port, traffic)
                    && old.decide(host, port, traffic).is_ok_and(|old| old.budgets().contains(kept))
                {
                    keepers.retain(|rule| permit.budgets().contains(rule));
                    if keepers.is_empty() {
                        return Some(format!("{kept} is not kept for {traffic:?}"));
                    }
                }
            }
        }
    }
    None
}

/// The two policies share most lines, so that many pairs are close. Gives how many were undecided.
fn agrees_with_brute_force(line: impl Strategy<Value = String>, world: &World, cases: u32) -> u32 {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let (proved, refuted, undecided) = (Cell::new(0), Cell::new(0), Cell::new(0));
    let check = |lines: Vec<(String, u8)>| {
        let side = |other| {
            policy(&lines.iter().filter(|(_, side)| *side != other).map(|(line, _)| line).collect::<Vec<_>>())
        };
        let (old, new) = (side(0), side(1));
        let found = compare(&old, &new, &OWN);
        for excess in found.iter().filter(|excess| excess.is_certain()) {
            prop_assert!(is_real(&old, &new, excess), "{excess}");
        }
        let count = match found.iter().any(Excess::is_certain) {
            true => &refuted,
            false if found.is_empty() => &proved,
            false => &undecided,
        };
        if found.is_empty() {
            prop_assert_eq!(missed(&old, &new, world), None);
        }
        count.set(count.get() + u32::from(!new.allow.is_empty()));
        prop_assert_eq!(compare(&new, &new, &OWN), []);
        Ok(())
    };
    TestRunner::new(config).run(&prop::collection::vec((line, 0..4u8), 2..9), check).unwrap();
    assert!(proved.get().min(refuted.get()) > cases / 6, "{proved:?} proved, {refuted:?} refuted");
    undecided.get()
}

fn words(text: &'static str) -> impl Strategy<Value = &'static str> {
    select(text.split('|').collect::<Vec<_>>())
}

fn requests(methods: &str, segments: &str, depth: usize) -> Vec<Request> {
    let longer = |paths: &Vec<String>| {
        Some(
            paths
                .iter()
                .flat_map(|path| segments.split('|').map(move |last| format!("{path}/{last}")))
                .collect(),
        )
    };
    let paths = std::iter::successors(Some(vec![String::new()]), longer).take(depth + 1).flatten();
    let paths: Vec<_> = paths.map(|path| path + "/").chain(["/./".into(), "/a/./b".into()]).collect();
    methods.split('|').flat_map(|method| paths.iter().map(|path| Request::listed(method, path))).collect()
}

fn world_of_hosts() -> World {
    let hosts = "a.test b.a.test c.a.test c.b.a.test d.c.b.a.test d.c.a.test z.test y.z.test test z.org \
        host.internal z.internal 8.8.4.4 8.8.4.5 8.8.8.8 8.9.0.1 9.9.9.9 10.0.0.5 10.0.0.6 10.1.0.1 11.0.0.1 \
        169.254.169.254 169.254.0.1 [2600::1] [2700::1] [fd00::1] [64:ff9b::808:808] [64:ff9b::a00:5] [64:ff9b::909:909]";
    let hosts: Vec<Host> = hosts.split_whitespace().map(|host| host.parse().unwrap()).collect();
    let address = |host: &Host| if let Host::Address(address) = host { Some(*address) } else { None };
    World {
        answers: hosts.iter().filter_map(address).collect(),
        hosts,
        ports: vec![21, 22, 23, 80, 100, 443, 444, 65535],
        requests: requests("GET|POST", "", 0),
    }
}

fn line_about_paths(segments: &'static str) -> impl Strategy<Value = String> {
    let path = prop::option::weighted(0.85, prop::collection::vec(words(segments), 0..4));
    (words("|||!"), words("|GET |GET |GET,POST |POST |WEBSOCKET "), path).prop_map(|(deny, methods, path)| {
        format!(
            "{deny}{methods}a.test{}",
            path.map(|path| format!("/{}", path.join("/"))).unwrap_or_default()
        )
    })
}

fn world_of_paths(requests: Vec<Request>) -> World {
    World { hosts: vec!["a.test".parse().unwrap()], ports: vec![443], requests, answers: Vec::new() }
}

#[test]
fn hosts_ports_and_addresses_are_compared_exactly() {
    let hosts = "a.test|b.a.test|*.a.test|**.a.test|*.b.a.test|*.test|**.test|*|*|host.internal|*.internal|8.8.4.4|\
        8.8.0.0/16|8.0.0.0/7|0.0.0.0/0|10.0.0.0/8|10.0.0.5|169.254.0.0/16|[2600::/16]|[::/0]|[64:ff9b::/96]";
    let rule = (words("|||!"), words("|||GET "), words(hosts), words("||:443|:22|:22-443|:*"));
    let line = prop_oneof![
        8 => rule.prop_map(|(deny, methods, host, ports)| format!("{deny}{methods}{host}{ports}")),
        1 => words("a.test=10.0.0.5|a.test=8.8.8.8|c.a.test=10.0.0.5|mirror:a.test").prop_map(String::from),
    ];
    assert_eq!(agrees_with_brute_force(line, &world_of_hosts(), 1000), 0);
}

/// With few patterns, most pairs differ in one narrow class or in none.
#[test]
fn nested_wildcards_are_compared_exactly() {
    let line =
        (words("||!"), words("a.test|b.a.test|*.a.test|**.a.test|*.b.a.test|**.b.a.test|*.test|**.test"));
    assert_eq!(
        agrees_with_brute_force(
            line.prop_map(|(deny, host)| format!("{deny}{host}")),
            &world_of_hosts(),
            300
        ),
        0
    );
}

#[test]
fn an_address_deny_on_some_ports_hides_no_other_port_of_a_name() {
    for (old, new) in [
        ("b.test", "host.internal:5431-5432|!127.0.0.1:5431"),
        ("", "a.test:*|a.test=8.8.8.8|!8.8.8.8:1-1024"),
        ("a.test:*|!8.8.8.0/24:22", "a.test:*"),
    ] {
        assert_ne!(compare(&listed(old), &listed(new), &OWN), [], "{old} to {new}");
    }
    let lines = "a.test:22-100|a.test:*|host.internal:22-23|a.test=8.8.8.8|\
        !127.0.0.1:22|!8.8.8.0/24:22|!8.8.8.8:1-22|!8.8.8.8:100";
    assert_eq!(agrees_with_brute_force(words(lines).prop_map(String::from), &world_of_hosts(), 300), 0);
}

#[test]
fn a_difference_that_only_decoding_shows_is_found() {
    let line =
        (words("||!"), words("a@b|a%40b|a%2540b|*")).prop_map(|(deny, path)| format!("{deny}a.test/{path}"));
    agrees_with_brute_force(line, &world_of_paths(requests("GET", "a@b|a%40b|a%2540b|c", 1)), 300);
}

#[test]
fn methods_and_plain_paths_are_compared_exactly() {
    let odd = requests("GET|get", "a|%61|a%2Fb||a;b|..", 2);
    let world = world_of_paths([requests("GET|POST|PUT|WEBSOCKET|TRACE", "a|b|c", 4), odd].concat());
    assert_eq!(agrees_with_brute_force(line_about_paths("a|a|b|*|*|**"), &world, 1000), 0);
}

#[test]
fn paths_that_servers_differ_on_are_never_wrongly_proved() {
    let world = world_of_paths(requests("GET|POST", "a|b|c|a%2Fb|a@b|a%40b|a%2540b|a;b|", 3));
    let undecided =
        agrees_with_brute_force(line_about_paths("a|b|a%2Fb|a@b|a%40b|a;b||*|*|**|**"), &world, 600);
    assert!(undecided < 120, "{undecided}");
}

fn line_with_terms(limits: &'static str) -> impl Strategy<Value = String> {
    let protocols = "||git:|git:refs/a|git:refs/a*|git:refs/*|query:*|query:a,b|graphql:a|graphql:a*|mcp:|mcp:a|mcp:*|methods:*|methods:a";
    (
        words("||||||!"),
        words("|||GET |POST "),
        words("|/a|/a|/*|/**|/a/**|/*/info/refs"),
        words(protocols),
        words(limits),
    )
        .prop_map(|(deny, methods, path, protocol, limit)| match deny {
            "" => format!("{methods}a.test{path}~{protocol} {limit}"),
            _ => format!("!{methods}a.test{path}"),
        })
}

fn world_of_actions() -> World {
    let actions = "|git fetch|git push|git push refs/a|git push refs/ab|git push refs/b|git push refs/a+git push refs/b|git delete refs/a|\
        graphql query a|graphql query ab|graphql query c|graphql mutation a|graphql mutation ab|graphql query b+graphql mutation a|\
        mcp|mcp a|mcp b|mcp tools/list|mcp tools/call a|mcp tools/call b|mcp a+mcp tools/call a";
    let mut requests = Vec::new();
    for doing in actions.split('|') {
        let endings = match doing.starts_with("git") {
            true => &["/info/refs", "/git-upload-pack", "/git-receive-pack"][..],
            false => &["/", "/info/refs"],
        };
        let actions: Vec<_> = doing.split_terminator('+').map(|action| action.parse().unwrap()).collect();
        for (start, ending) in ["", "/a", "/b", "/a/b", "/a/."]
            .iter()
            .flat_map(|start| endings.iter().map(move |ending| (start, ending)))
        {
            let request =
                |method| Request::listed(method, &format!("{start}{ending}")).doing(actions.clone());
            requests.extend(["GET", "POST", "DELETE"].map(request));
        }
    }
    world_of_paths(requests)
}

#[test]
fn protocol_rules_are_compared_exactly() {
    assert_eq!(agrees_with_brute_force(line_with_terms(""), &world_of_actions(), 600), 0);
}

#[test]
fn no_limit_is_wrongly_proved_to_be_kept() {
    let undecided = agrees_with_brute_force(line_with_terms("|1|2"), &world_of_actions(), 600);
    assert!(undecided < 60, "{undecided}");
    let timed = |requests, seconds: Option<u64>| {
        let limit = Some(Limit {
            requests: Some(requests),
            per: seconds.map(std::time::Duration::from_secs),
            ..Limit::default()
        });
        let rule = "a.test".parse::<Rule>().unwrap().with_terms(Terms { limit, ..Terms::default() });
        Policy { allow: rule.into_iter().collect(), ..Policy::default() }
    };
    let is_kept =
        |(requests, seconds)| compare(&timed(60, Some(60)), &timed(requests, seconds), &[]).is_empty();
    assert!([(1, Some(1)), (30, Some(59)), (60, Some(3600)), (60, None)].into_iter().all(is_kept));
    assert!(![(2, Some(1)), (31, Some(59)), (61, Some(3600)), (61, None)].into_iter().any(is_kept));
    assert_ne!(compare(&timed(60, None), &timed(1, Some(3600)), &[]), []);
}

#[test]
fn examples_are_the_plainest_that_there_are() {
    for (old, new, expected) in [
        ("*.a.test", "**.a.test", "`**.a.test` allows x.x.a.test:443"),
        ("a.test:1-99|a.test:101-200", "a.test:50-150", "`a.test:50-150` allows a.test:100"),
        ("a.test:443", "a.test", "`a.test` allows GET http://a.test/"),
        (
            "GET a.test/v1/**",
            "GET,PUT a.test/v1/*/b",
            "`GET,PUT a.test/v1/*/b` allows PUT https://a.test/v1/x/b",
        ),
        ("a.test|!DELETE a.test/*/keys", "inspect|a.test", "`a.test` allows DELETE https://a.test/x/keys"),
        ("GET a.test/|GET a.test/*|GET a.test/*/*/**", "GET a.test/**", ""),
        ("GET a.test|POST a.test/upload", "GET a.test", ""),
        ("10.0.0.0/9:22|10.128.0.0/9:22", "10.0.0.0/8:22", ""),
        ("*:22", "10.0.0.0/8:22", "`10.0.0.0/8:22` allows 10.0.0.0:22"),
        ("*:443", "8.8.4.4:443", "`8.8.4.4:443` allows 8.8.4.4:443"),
        ("*|!8.8.8.0/24", "a.test", "`a.test` allows a.test:443 even if it leads to 8.8.8.0"),
        ("a.test", "a.test|a.test=10.0.0.5", "`a.test` allows a.test:443 at the address 10.0.0.5"),
        ("a.test|a.test=10.0.0.5", "a.test", "`a.test` allows a.test:443 wherever a look-up leads"),
        ("a.test|inspect", "a.test", "`a.test` allows a.test:443 without `inspect`"),
        ("a.test", "a.test|inspect", ""),
        ("GET,POST a.test/r/**", "a.test/r~git:refs/*", ""),
        (
            "a.test/r~git:refs/a*",
            "a.test/r~git:refs/*",
            "`{rule: a.test/r, git: {push: [refs/*]}}` allows POST https://a.test/r/git-receive-pack git push refs/x",
        ),
        ("a.test~query:*", "POST a.test/q", "`POST a.test/q` allows POST https://a.test/q"),
        ("a.test~5", "GET a.test/a~query:a 5", ""),
        ("a.test~5", "GET a.test/a", "`GET a.test/a` allows GET https://a.test/a without a limit"),
        (
            "a.test~5",
            "a.test/a~6",
            "`{rule: a.test/a, limit: {requests: 6}}` allows GET https://a.test/a under a wider limit",
        ),
        (
            "a.test~5",
            "a.test/a~5|a.test/b~5",
            "cannot decide whether `{rule: a.test/a, limit: {requests: 5}}` allows more: it shares requests with other limited rules\n\
            cannot decide whether `{rule: a.test/b, limit: {requests: 5}}` allows more: it shares requests with other limited rules",
        ),
        (
            "",
            "GET *.a.test|!GET *.a.test",
            "`GET *.a.test` has x.a.test:443 dialled, though no request may follow",
        ),
        (
            "GET a.test/g/p",
            "GET a.test/g/p|GET a.test/g%2Fp",
            "`GET a.test/g%2Fp` allows GET https://a.test/g%2Fp",
        ),
        (
            "GET a.test/b",
            "GET a.test/g%2Fp",
            "cannot decide whether `GET a.test/g%2Fp` allows more: servers differ on a path with an escape, `;` or `//` in it",
        ),
    ] {
        let found = compare(&listed(old), &listed(new), &OWN);
        assert_eq!(
            found.iter().map(Excess::to_string).collect::<Vec<_>>().join("\n"),
            expected,
            "{old} to {new}"
        );
    }
}

#[test]
fn rules_that_would_take_too_long_count_as_more() {
    // Whether the segment 30 from the end is `a` needs a state for each way that the last 30 can be.
    let tail = "/*".repeat(30);
    let old = [format!("GET a.test/**/a{tail}"), format!("GET a.test/**{tail}/*")];
    let found = compare(&policy(&old), &policy(&[format!("GET a.test/*/**{tail}")]), &[]);
    assert!(matches!(&found[..], [only] if !only.is_certain()), "{found:?}");
    assert_eq!(compare(&policy(&old), &policy(&old[..1]), &[]), []);
}

#[test]
fn a_rule_is_shadowed_only_by_one_that_holds_all_of_it() {
    for (lines, expected) in [
        ("GET a.test/v1/**|a.test", "`GET a.test/v1/**` has no effect: `a.test` allows all of it"),
        ("a.test/r~git:|a.test", "`{rule: a.test/r, git: {}}` has no effect: `a.test` allows all of it"),
        ("a.test/a~1|a.test~5|a.test/b", ""),
        ("a.test|A.test.", "`A.test.` has no effect: `a.test` allows all of it"),
        (
            "GET *.a.test/*/b|GET,PUT **.test/**",
            "`GET *.a.test/*/b` has no effect: `GET,PUT **.test/**` allows all of it",
        ),
        ("PUT b.a.test/x|!*.a.test/**", "`PUT b.a.test/x` allows nothing: `*.a.test/**` denies all of it"),
        ("!10.1.0.0/16|!10.0.0.0/8", "the deny `10.1.0.0/16` has no effect: `10.0.0.0/8` denies all of it"),
        ("!PUT a.test:443/x|!a.test", "the deny `PUT a.test:443/x` has no effect: `a.test` denies all of it"),
        ("WEBSOCKET a.test/chat|GET a.test|a.test:22|10.0.0.1:22|*:23|!PUT a.test:80", ""),
        ("!10.0.0.0/7:22|!10.0.0.0/8|!a.test:443|!PUT a.test|!0.0.0.0/0:80", ""),
    ] {
        let shadows: Vec<_> = listed(lines).shadows().iter().map(ToString::to_string).collect();
        assert_eq!(shadows.join("\n"), expected, "{lines}");
    }
}

#[test]
fn a_change_to_a_list_is_seen_by_the_next_decision() {
    let mut policy = listed("a.test");
    let allows = |policy: &Policy| policy.decide(&"a.test".parse().unwrap(), 443, Traffic::Dial).is_ok();
    assert!(allows(&policy));
    policy.allow.insert(0, "b.test".parse().unwrap());
    assert!(allows(&policy));
    policy.allow.pop();
    assert!(!allows(&policy));
}

#[test]
fn it_is_exact_for_each_program() {
    let line = (words("a.test|GET a.test/a|*.test|b.test"), words("||/a|/b|/a /b"), 0..3u8);
    let rule = |text: &str, programs: &str| {
        let programs =
            Some(programs.split_whitespace().map(String::from).collect()).filter(|_| !programs.is_empty());
        text.parse::<Rule>().unwrap().with_terms(Terms { programs, ..Terms::default() }).unwrap()
    };
    let world = World {
        hosts: ["a.test", "b.test", "c.test"].map(|host| host.parse().unwrap()).into(),
        ports: vec![443],
        requests: requests("GET|POST", "a|b", 1),
        answers: Vec::new(),
    };
    let (config, proved) = (
        ProptestConfig {
            cases: 400,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        },
        Cell::new(0),
    );
    let check = |lines: Vec<(&str, &str, u8)>| {
        let side = |other| Policy {
            allow: lines.iter().filter(|line| line.2 != other).map(|line| rule(line.0, line.1)).collect(),
            ..Policy::default()
        };
        let (old, new) = (side(0), side(1));
        let gains_as = |names: &str| {
            let (mut old, mut new, names) =
                (old.clone(), new.clone(), names.split_whitespace().map(String::from).collect::<Vec<_>>());
            [&mut old, &mut new].into_iter().for_each(|policy| policy.narrow_to_program("/x", &names));
            missed(&old, &new, &world).is_some()
        };
        let is_proved = compare(&old, &new, &OWN).is_empty();
        prop_assert_eq!(is_proved, !["", "/a", "/b", "/a /b"].into_iter().any(gains_as));
        proved.set(proved.get() + u32::from(is_proved));
        Ok(())
    };
    TestRunner::new(config).run(&prop::collection::vec(line, 1..6), check).unwrap();
    assert!((60..340).contains(&proved.get()), "{proved:?}");

    let unknown = Policy { allow: vec![rule("a.test", "/a")].into(), ..Policy::default() };
    assert!(unknown.decide(&world.hosts[0], 443, Traffic::Dial).is_err());
    let limited = |programs: &[&str]| {
        let terms =
            |name: &&str| Terms { programs: Some(name.split(' ').map(String::from).collect()), ..terms("5") };
        Policy {
            allow: programs.iter().map(|name| rule("a.test", "").with_terms(terms(name)).unwrap()).collect(),
            ..Policy::default()
        }
    };
    assert_eq!(compare(&limited(&["/a /b"]), &limited(&["/a /b"]), &OWN), []);
    for old in [&["/a /b"][..], &["/a /b", "/a", "/b"]] {
        assert_ne!(compare(&limited(old), &limited(&["/a", "/b"]), &OWN), []);
    }
}
