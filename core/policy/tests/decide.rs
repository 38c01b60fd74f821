use std::net::IpAddr;

use cloche_policy::{
    Denial, Host, Name, Permit, Policy, Reason, Request, Rule, RuleError, SecretHost, Traffic,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn policy(allow: &str, deny: &str) -> Result<Policy, RuleError> {
    let rules = |list: &str| list.split('|').filter(|r| !r.is_empty()).map(str::parse).collect::<Vec<_>>();
    Ok(Policy {
        allow: rules(allow).into_iter().map(|r| r.and_then(Rule::into_allow)).collect::<Result<_, _>>()?,
        deny: rules(deny).into_iter().collect::<Result<_, _>>()?,
        ..Policy::default()
    })
}

/// `HOST:PORT`, or `METHOD https://HOST/PATH`.
fn allows(policy: &Policy, request: &str) -> bool {
    if let Some((method, url)) = request.split_once(" https://") {
        let (host, path) = url.split('?').next().unwrap().split_at(url.find('/').unwrap());
        return policy
            .decide(&host.parse().unwrap(), 443, Traffic::Request(&Request::new(method, path, [])))
            .is_ok();
    }
    let (host, port) = request.rsplit_once(':').unwrap();
    host.parse().is_ok_and(|host| policy.decide(&host, port.parse().unwrap(), Traffic::Opaque).is_ok())
}

fn ask(policy: &Policy, method: &str, path: &str, headers: &[(&str, &str)]) -> Result<Permit, Denial> {
    let request = Request::new(method, path, headers.iter().map(|(name, value)| (*name, value.as_bytes())));
    policy.decide(&"a.test".parse().unwrap(), 443, Traffic::Request(&request))
}

/// What is dialled for `host:443`, whose look-up gives `found`, on a machine that is 8.8.4.4.
fn dialled(policy: &Policy, host: &str, found: &[&str]) -> Result<Vec<String>, Reason> {
    let permit = policy.decide(&host.parse().unwrap(), 443, Traffic::Dial).map_err(|denial| denial.reason)?;
    let found = policy.fixed_addresses(&permit).unwrap_or(found.iter().map(|a| a.parse().unwrap()).collect());
    let route =
        policy.route(&permit, &found, &["8.8.4.4".parse().unwrap()]).map_err(|denial| denial.reason)?;
    Ok(route.addresses().iter().map(|address| address.ip().to_string()).collect())
}

#[test]
fn the_table_of_rules() {
    for line in include_str!("rules.tsv").lines().skip(1) {
        let [allow, deny, request, expected] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let result = match policy(allow, deny) {
            Err(_) => "error",
            Ok(policy) if allows(&policy, request) => "allow",
            Ok(_) => "deny",
        };
        assert_eq!(result, expected, "{line}");
    }
}

#[test]
fn no_spelling_of_a_path_gets_past_a_deny_or_out_of_an_allow() {
    let (denying, allowing) =
        (policy("a.test", "a.test/admin/x:y/**").unwrap(), policy("GET a.test/pub/*/doc", "").unwrap());
    let same = "/admin/x:y /admin/x:y/ /admin/x%3ay /%61dmin/x:y /%2561dmin/x:y //admin//x:y/z /admin%2fx:y /admin;a/x:y;b \
        /admin%3Ba/x:y /;a/admin/x:y /admin;%2Fa/x:y /admin%252Fx:y";
    for path in same.split_whitespace() {
        assert_eq!(ask(&denying, "GET", path, &[]).unwrap_err().reason, Reason::DenyRule, "{path}");
    }
    let never = "/pub/../doc /pub/./doc /pub/%2e%2E/doc /pub/.%252e/doc /pub/..;/doc /pub/..%2fa/doc /pub/a\\b/doc /pub/%5c/doc \
        /pub/%255c/doc /pub/%c0%ae%c0%ae/doc /pub/%u002e/doc /pub/%00/doc /pub/..%20/doc /pub/%252525252e/doc /pub/%/doc *";
    for (path, policy) in never.split_whitespace().flat_map(|path| [(path, &denying), (path, &allowing)]) {
        assert_eq!(ask(policy, "GET", path, &[]).unwrap_err().reason, Reason::InvalidPath, "{path}");
    }
    for path in ["/pub//doc", "/pub/a%2Fb/doc", "/pub/;a/doc", "/pub/a/doc;b", "/pub/a/doc//"] {
        assert_eq!(ask(&allowing, "GET", path, &[]).unwrap_err().reason, Reason::NoMatchingRule, "{path}");
    }
    for path in [
        "/pub/a/doc/",
        "/%70ub/a;b/doc",
        "/pub/.../doc",
        "/pub/100%25/doc",
        "/pub/caf%C3%A9/doc",
        "/pub/a%20b/doc",
    ] {
        assert!(
            ask(&allowing, "GET", path, &[]).is_ok() && ask(&denying, "GET", path, &[]).is_ok(),
            "{path}"
        );
    }
    let any_path = policy("GET a.test", "").unwrap();
    assert!(
        ask(&any_path, "GET", "/debian/./Packages", &[]).is_ok()
            && ask(&any_path, "GET", "/debian/../a", &[]).is_err()
    );
    let flat = |allow, deny| ask(&policy(allow, deny).unwrap(), "GET", "/debian/./Packages", &[]).is_ok();
    assert!(flat("GET a.test|POST a.test/x", "") && !flat("POST a.test|GET a.test/**", ""));
    assert!(!flat("GET a.test", "a.test/debian/Packages"));
    assert!(ask(&policy("GET a.test/a/*/b|GET a.test/a/b", "").unwrap(), "GET", "/a//b", &[]).is_ok());
    assert!(ask(&policy("a.test/caf%c3%a9/@x", "").unwrap(), "GET", "/café/@x", &[]).is_ok());
}

#[test]
fn what_could_get_round_a_request_rule_is_denied_under_one_and_only_there() {
    let (open, narrowed) =
        (policy("a.test", "").unwrap(), [policy("a.test/**", ""), policy("a.test", "DELETE a.test")]);
    let tricks: [(&str, &[_]); 6] = [
        ("TRACE", &[]),
        ("POST", &[("x-http-method-override", "DELETE")]),
        ("POST", &[("x_method_override", "DELETE")]),
        ("GET", &[("x-original-url", "/admin")]),
        ("GET", &[("upgrade", "h2c")]),
        ("GET", &[("upgrade", "websocket")]),
    ];
    for (method, headers) in tricks {
        assert!(ask(&open, method, "/", headers).is_ok());
        assert!(
            narrowed.iter().flatten().all(|policy| ask(policy, method, "/", headers).is_err()),
            "{headers:?}"
        );
    }
    assert!(
        narrowed
            .iter()
            .flatten()
            .all(|policy| ask(policy, "POST", "/", &[]).is_ok() && !allows(policy, "a.test:443"))
    );
    assert!(
        ask(narrowed[1].as_ref().unwrap(), "delete", "/", &[]).is_err()
            && ask(&open, "CONNECT", "/", &[]).is_err()
    );

    let upgrade =
        |allow, deny| ask(&policy(allow, deny).unwrap(), "GET", "/ws", &[("upgrade", "WebSocket")]).is_ok();
    assert!(upgrade("WEBSOCKET a.test/ws", "") && upgrade("WEBSOCKET a.test/ws", "POST a.test"));
    assert!(
        !upgrade("WEBSOCKET a.test/ws", "GET a.test/ws")
            && !upgrade("WEBSOCKET a.test/other|GET a.test/ws", "")
    );
    let only_upgrades = policy("WEBSOCKET a.test", "").unwrap();
    assert!(["GET", "WEBSOCKET"].iter().all(|method| ask(&only_upgrades, method, "/", &[]).is_err()));
}

#[test]
fn a_mirror_may_be_private_on_its_own_port_but_never_a_metadata_service() {
    let with_mirror =
        |rule: &str| Policy { mirrors: vec![rule.parse().unwrap()].into(), ..policy("*", "").unwrap() };
    assert_eq!(
        dialled(&with_mirror("https://a.test"), "a.test", &["169.254.169.254", "10.0.0.5"]).unwrap(),
        ["10.0.0.5"]
    );
    assert_eq!(
        dialled(&with_mirror("https://a.test:8443"), "a.test", &["10.0.0.5"]),
        Err(Reason::PrivateAddress)
    );
}

#[test]
fn special_results_are_refused_and_public_ones_dialled() {
    let open = policy("*", "").unwrap();
    let special = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.169.254 172.31.0.1 192.168.0.1 192.0.0.192 \
        198.18.0.1 224.0.0.1 255.255.255.255 168.63.129.16 8.8.4.4 :: ::1 fe80::1 fd00:ec2::254 ff02::1 \
        ::ffff:10.0.0.1 ::ffff:8.8.4.4 ::10.0.0.1 64:ff9b::7f00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1";
    for address in special.split_whitespace() {
        assert_eq!(dialled(&open, "a.test", &[address]), Err(Reason::PrivateAddress), "{address}");
        assert_eq!(dialled(&open, "a.test", &[address, "1.1.1.1"]).unwrap(), ["1.1.1.1"], "{address}");
    }
    for address in ["1.1.1.1", "172.32.0.1", "100.128.0.1", "2606:4700::1", "64:ff9b::101:101"] {
        assert_eq!(dialled(&open, "a.test", &[address]).unwrap(), [address]);
    }
}

#[test]
fn resolve_opens_a_private_address_but_allows_nothing() {
    let pinned = |allow, deny| {
        let mut policy = policy(allow, deny).unwrap();
        policy.resolve.insert("a.test".parse().unwrap(), vec!["10.0.0.5".parse().unwrap()]);
        dialled(&policy, "a.test", &[])
    };
    assert_eq!(pinned("a.test", "").unwrap(), ["10.0.0.5"]);
    assert_eq!(pinned("", ""), Err(Reason::NoMatchingRule));
    assert_eq!(pinned("10.0.0.5", ""), Err(Reason::NoMatchingRule));
    assert_eq!(pinned("a.test", "10.0.0.0/8"), Err(Reason::DenyRule));
}

#[test]
fn an_address_deny_covers_wrapped_results() {
    let policy = policy("*", "1.1.1.0/24").unwrap();
    for address in ["1.1.1.1", "::ffff:1.1.1.1", "64:ff9b::101:101"] {
        assert_eq!(dialled(&policy, "a.test", &["9.9.9.9", address]), Err(Reason::DenyRule));
    }
    assert!(dialled(&policy, "a.test", &["9.9.9.9"]).is_ok());
}

#[test]
fn metadata_and_own_addresses_need_a_rule_of_their_own() {
    for (wide, address) in
        [("169.254.0.0/16", "169.254.169.254"), ("8.8.4.0/24", "8.8.4.4"), ("*", "8.8.4.4")]
    {
        assert_eq!(dialled(&policy(wide, "").unwrap(), address, &[]), Err(Reason::PrivateAddress));
        assert_eq!(
            dialled(&policy(&format!("{wide}|{address}"), "").unwrap(), address, &[]).unwrap(),
            [address]
        );
    }
}

#[test]
fn a_deny_of_everything_covers_the_host_too() {
    assert!(allows(&policy("host.internal:22", "").unwrap(), "host.internal:22"));
    assert!(!allows(&policy("host.internal:22", "*").unwrap(), "host.internal:22"));
    assert!(!allows(&policy("*.internal:22", "").unwrap(), "host.internal:22"));
}

#[test]
fn a_secret_allows_its_host_only_where_no_rule_names_it() {
    let with_secret = |allow| {
        let hosts: [SecretHost; 2] = ["a.test:8443".parse().unwrap(), "a.test:9443".parse().unwrap()];
        let mut policy = policy(allow, "").unwrap();
        policy.allow_secret_hosts(&hosts);
        policy
    };
    assert!(allows(&with_secret("b.test"), "a.test:8443") && allows(&with_secret(""), "a.test:9443"));
    assert!(!allows(&with_secret(""), "a.test:443"));
    assert!(!allows(&with_secret("*.test:22"), "a.test:8443"));
}

#[test]
fn a_secret_host_is_one_name_and_one_tls_port() {
    let read =
        |text: &str| text.parse::<SecretHost>().map(|host| (host.port(), host.takes_plain_http())).unwrap();
    assert_eq!(
        ["A.test", "a.test:8080", "http://a.test"].map(read),
        [(443, false), (8080, false), (80, true)]
    );
    for bad in
        ["*.a.test", "*", "a.test:*", "a.test:1-2", "a.test:80", "a.test/v1", "GET a.test", "10.0.0.1", ""]
    {
        assert!(bad.parse::<SecretHost>().is_err(), "{bad}");
    }
}

#[test]
fn doubtful_rules_are_refused() {
    let doubtful = "a.test: a.test:+1 a.test:9-1 a.test:1:2 ::1 [::1 [::ffff:1.1.1.1] 10.0.0.1/8 10.0.0.0/33 010.0.0.1 \
        0x7f.1 *. ** *.*.a.test a.test/*.json a.test/../a a.test/a#b 10.0.0.0/8/a [::1]/a a.test,b.test ftp://a.test https://a.test?x -a.test a..test";
    let spaced = [
        "get a.test",
        "DELTE a.test",
        "GET, a.test",
        "ANY a.test",
        "a.test b.test",
        "GET\ta.test",
        "GET POST a.test",
    ];
    for rule in doubtful.split_whitespace().chain(spaced) {
        assert!(rule.parse::<Rule>().is_err(), "{rule}");
    }
    for pasted in ["https://me:hunter2@a.test", "https://a.test/?key=hunter2"] {
        assert!(!pasted.parse::<Rule>().unwrap_err().to_string().contains("hunter2"));
    }
    assert!("GET, PROPFIND  a.test/@scope/*".parse::<Rule>().is_ok() && policy("TRACE a.test", "").is_err());
}

#[test]
fn a_dot_inside_a_dns_label_is_no_separator() {
    assert!(Name::from_labels([&b"a.b"[..], b"test"]).is_err());
    assert_eq!(Name::from_labels([&b"A"[..], b"b", b"test"]).unwrap().as_str(), "a.b.test");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_text_panics_the_parser(text in r"(GET )?[]\[*.:/a-c0-2xü@ %;-]{0,14}|\PC{0,20}") {
        if let Ok(rule) = text.parse::<Rule>() {
            prop_assert_eq!(rule.to_string().parse::<Rule>(), Ok(rule));
        }
    }

    #[test]
    fn a_parsed_host_is_canonical(text in "[a-cA-C0-2x._-]{1,12}") {
        if let Ok(host) = text.parse::<Host>() {
            prop_assert_eq!(host.to_string().parse(), Ok(host.clone()));
            prop_assert_eq!(matches!(host, Host::Address(_)), host.to_string().parse::<IpAddr>().is_ok());
        }
    }

    #[test]
    fn the_suggested_flag_allows_what_was_denied(host in r"[a-c]{1,2}\.test|host\.internal|(10|11)\.0\.0\.1", port in prop_oneof![Just(80), Just(443), 1..=u16::MAX]) {
        let host: Host = host.parse().unwrap();
        let flag = Policy::default().decide(&host, port, Traffic::Dial).unwrap_err().allowing_flag().unwrap();
        let rule = flag.strip_prefix("--allow ").unwrap().trim_matches('\'');
        prop_assert!(policy(rule, "").unwrap().decide(&host, port, Traffic::Opaque).is_ok());
    }

    #[test]
    fn the_flags_suggested_for_a_request_allow_it_and_no_other(path in r"(/(a|\*|\*\*|%2F|%25|;|'|\$|%20|é|)(b|)){1,4}") {
        let narrow = "GET a.test/known";
        let Some(flags) = ask(&policy(narrow, "").unwrap(), "PUT", &path, &[]).unwrap_err().allowing_flag() else {
            prop_assert!(path.contains('*') || path.contains('%'));
            return Ok(());
        };
        let rules: Vec<_> = shlex::split(&flags).unwrap().into_iter().filter(|word| word != "--allow").collect();
        let wider = policy(&rules.join("|"), "").unwrap();
        prop_assert!(ask(&wider, "PUT", &path, &[]).is_ok(), "{}", flags);
        prop_assert!(!flags.contains('*') && ask(&wider, "DELETE", &path, &[]).is_err());
    }
}
