//! The table of rules, through the live gateway.

use cloche::{Reason, Sandbox};
use cloche_tests::{Server, Site};

use crate::{python, statuses};

/// Nothing listens, and an address has no route here, so the log tells an allow from a deny.
async fn opaque(sandbox: &Sandbox, host: &str, port: &str) -> bool {
    let mut decisions = sandbox.decisions();
    let script = format!(
        "import socket, ssl\ntry:\n link = socket.create_connection((b'{host}', {port}), 20)\n \
         link = ssl._create_unverified_context().wrap_socket(link, server_hostname='{host}'.strip('.')) if {port} == 443 else link\n \
         link.sendall(b'\\0opaque\\n'); link.recv(1)\nexcept OSError as error: print(type(error).__name__)"
    );
    python(sandbox, &script).await != "gaierror\n"
        && decisions.next().await.unwrap().reason == Reason::AllowRule
}

#[tokio::test]
async fn the_gateway_agrees_with_the_table_of_rules() {
    let [api, example] = ["api.test", "example.com"].map(|name| Server::start(name, 443));
    let (nowhere, mut sent) = (Site::new("nowhere.test"), 0);
    for line in include_str!("../../core/policy/tests/rules.tsv").lines().skip(1) {
        let [allow, deny, request, expected] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let rules = |list: &'static str| list.split('|').filter(|rule| !rule.is_empty());
        let mut builder = rules(deny).fold(
            rules(allow).fold(Sandbox::builder(), |builder, rule| builder.allow(rule)),
            |builder, rule| builder.deny(rule),
        );
        for name in ["a.example.com", "a.b.example.com", "other.test", "xn--bcher-kva.example"] {
            builder = builder.resolve(name, nowhere.ip);
        }
        let Ok(sandbox) = api.known_to(example.known_to(builder)).create().await else {
            assert_eq!(expected, "error", "{line}");
            continue;
        };
        let is_allowed = match (request.split_once(' '), request.rsplit_once(':').unwrap()) {
            (Some((method, url)), _) => {
                let before = api.received().len();
                let status = statuses(&sandbox, &format!("-X {method} '{url}'")).await;
                let forwarded = api.received().split_off(before);
                assert!(
                    if status == "200" {
                        url.ends_with(&forwarded[0].target)
                    } else {
                        status == "403" && forwarded.is_empty()
                    },
                    "{line}"
                );
                status == "200"
            }
            // The guest's own kernel keeps these, so they never reach the gateway.
            (None, ("[::ffff:127.0.0.1]" | "2130706433", _)) => continue,
            (None, (host, port)) => opaque(&sandbox, host, port).await,
        };
        assert_eq!(if is_allowed { "allow" } else { "deny" }, expected, "{line}");
        sent += 1;
    }
    assert_eq!(sent, 44);
}
