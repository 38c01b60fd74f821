use std::net::IpAddr;

use cloche_policy::{Host, Name, Policy, Reason, Rule, RuleError, SecretHost};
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

fn allows(policy: &Policy, request: &str) -> bool {
    let (host, port) = request.rsplit_once(':').unwrap();
    host.parse().is_ok_and(|host| policy.decide(&host, port.parse().unwrap()).is_ok())
}

/// What is dialled for `host:443`, whose look-up gives `found`, on a machine that is 8.8.4.4.
fn dialled(policy: &Policy, host: &str, found: &[&str]) -> Result<Vec<String>, Reason> {
    let permit = policy.decide(&host.parse().unwrap(), 443).map_err(|denial| denial.reason)?;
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
            Ok(_) if request.contains(' ') => "a request rule was accepted",
            Ok(policy) if allows(&policy, request) => "allow",
            Ok(_) => "deny",
        };
        // Methods and paths cannot be enforced, so their rules are refused, never widened to the host.
        let about_requests = request.contains(' ') || allow.contains(' ');
        assert_eq!(result, if about_requests { "error" } else { expected }, "{line}");
    }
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
    assert_eq!("A.test".parse::<SecretHost>().unwrap().port(), 443);
    for bad in ["*.a.test", "*", "a.test:*", "a.test:1-2", "a.test:80", "http://a.test", "10.0.0.1", ""] {
        assert!(bad.parse::<SecretHost>().is_err(), "{bad}");
    }
}

#[test]
fn doubtful_rules_are_refused() {
    let doubtful = "a.test: a.test:+1 a.test:9-1 a.test:1:2 ::1 [::1 [::ffff:1.1.1.1] 10.0.0.1/8 10.0.0.0/33 010.0.0.1 \
        0x7f.1 *. ** *.*.a.test a.test/ a.test,b.test ftp://a.test https://a.test?x -a.test a..test";
    for rule in doubtful.split_whitespace() {
        assert!(rule.parse::<Rule>().is_err(), "{rule}");
    }
    let error = "https://me:hunter2@a.test".parse::<Rule>().unwrap_err();
    assert!(!error.to_string().contains("hunter2"));
}

#[test]
fn a_dot_inside_a_dns_label_is_no_separator() {
    assert!(Name::from_labels([&b"a.b"[..], b"test"]).is_err());
    assert_eq!(Name::from_labels([&b"A"[..], b"b", b"test"]).unwrap().as_str(), "a.b.test");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_text_panics_the_parser(text in r"[]\[*.:/a-c0-2xü@ -]{0,14}|\PC{0,20}") {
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
        let flag = Policy::default().decide(&host, port).unwrap_err().allowing_flag().unwrap();
        let rule = flag.strip_prefix("--allow ").unwrap().trim_matches('\'');
        prop_assert!(policy(rule, "").unwrap().decide(&host, port).is_ok());
    }

    #[test]
    fn wildcards_agree_with_a_model_on_labels(
        star in prop_oneof![Just(""), Just("*."), Just("**.")],
        parent in prop::collection::vec("a|b|ab", 1..3),
        name in prop::collection::vec("a|b|ab", 1..5),
    ) {
        let extra = name.len().checked_sub(parent.len()).filter(|_| name.ends_with(&parent));
        let expected = matches!((star, extra), ("", Some(0)) | ("*.", Some(1)) | ("**.", Some(1..)));
        let (rule, request) = (format!("{star}{}", parent.join(".")), format!("{}:443", name.join(".")));
        prop_assert_eq!(allows(&policy(&rule, "").unwrap(), &request), expected);
        prop_assert_eq!(allows(&policy("*", &rule).unwrap(), &request), !expected);
    }
}
