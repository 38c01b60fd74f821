//! Each refusal, with its allowed twin.

use cloche::{Reason, Sandbox, Secret};
use cloche_tests::{RawServer, Server, Site, TOKEN, outcome, run, sh};

use crate::{boot, flags, python, reasons, statuses, with_token_for};

/// Sends bytes to `api.test:80`, and gives the status of each reply.
async fn raw(sandbox: &Sandbox, text: &str) -> String {
    let script = format!(
        "import re, socket\nlink = socket.create_connection(('api.test', 80))\nlink.sendall({text:?}.replace('\\n', '\\r\\n').encode())\n\
         link.shutdown(socket.SHUT_WR)\nprint(*re.findall(r'HTTP/1.1 (\\d+)', link.makefile().read()), end='')"
    );
    python(sandbox, &script).await
}

#[tokio::test]
async fn a_direct_address_needs_a_rule_of_its_own() {
    // The guest keeps its own loopback, so the server has an address that is not one.
    let is_added = std::process::Command::new("busybox")
        .args(["ip", "address", "add", "10.9.8.7/32", "dev", "lo"])
        .status()
        .unwrap();
    if !is_added.success() {
        cloche_tests::skip!("only root can add an address");
    }
    let server = Server::start_at("api.test", ([10, 9, 8, 7], 80).into());
    let sandbox = boot(server.known_to(Sandbox::builder()).allow("*")).await;
    assert_eq!(statuses(&sandbox, "http://api.test/ http://10.9.8.7/").await, "200 403");
    sandbox.allow("10.9.8.0/24").await.unwrap();
    assert_eq!(statuses(&sandbox, "http://10.9.8.7/").await, "200");
    assert_eq!(statuses(&sandbox, "-H 'Host: api.test' http://10.9.8.7/").await, "403");
    sandbox.deny("10.9.8.7").await.unwrap();
    assert_eq!(statuses(&sandbox, "http://api.test/").await, "403");
    assert_eq!(reasons(&sandbox), [Reason::PrivateAddress, Reason::NameMismatch, Reason::DenyRule]);
    assert_eq!(server.received().len(), 2);
}

#[tokio::test]
async fn an_authority_that_disagrees_is_refused_in_either_version() {
    let server = Server::start_with_http2("api.test");
    let sandbox = boot(with_token_for(&server)).await;
    for version in ["--http1.1", "--http2"] {
        for (host, status) in [("other.test", "403"), ("api.test:444", "403"), ("API.test:443", "200")] {
            assert_eq!(
                statuses(&sandbox, &format!("{version} -H 'Host: {host}' https://api.test/")).await,
                status
            );
        }
    }
    assert_eq!(server.received().len(), 2);
}

#[tokio::test]
async fn a_redirect_takes_no_secret_along() {
    let [api, other] = ["api.test", "other.test"].map(|name| Server::start(name, 443));
    let builder = other.known_to(with_token_for(&api)).allow("GET other.test/**");
    let sandbox = boot(builder).await;
    let follow =
        |to| format!("--location-trusted -H \"Authorization: $TOKEN\" https://api.test/to/https://{to}/");
    assert_eq!(statuses(&sandbox, &follow("other.test")).await, "403");
    assert_eq!((reasons(&sandbox), other.received().len()), (vec![Reason::SecretHostMismatch], 0));
    assert_eq!(statuses(&sandbox, &follow("api.test")).await, "200");
    assert!(
        api.received().iter().all(|request| request.headers.contains(TOKEN)) && api.received().len() == 3
    );
}

#[tokio::test]
async fn a_secret_goes_over_plain_http_only_if_it_says_so() {
    let server = Server::start("api.test", 8080);
    for (host, status) in [("api.test:8080", "403"), ("http://api.test:8080", "200")] {
        let sandbox =
            boot(server.known_to(Sandbox::builder()).secret(Secret::new("TOKEN", TOKEN).host(host))).await;
        assert_eq!(statuses(&sandbox, "-H \"X-Key: $TOKEN\" http://api.test:8080/").await, status);
    }
    assert!(matches!(&server.received()[..], [only] if only.headers.contains(TOKEN)));
}

#[tokio::test]
async fn a_request_with_conflicting_lengths_reaches_nobody() {
    let server = Server::start("api.test", 80);
    let sandbox = boot(server.known_to(Sandbox::builder()).allow("POST api.test/open")).await;
    let post = |lengths: &str| {
        format!(
            "POST /open HTTP/1.1\nHost: api.test\n{lengths}\n\n0\n\nPOST /shut HTTP/1.1\nHost: api.test\n\n"
        )
    };
    for lengths in [
        "Content-Length: 4\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\ncontent-length: 4",
        "Content-Length: 4\nContent-Length: 5",
        "Content-Length: +5",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: ,chunked",
        "Transfer-Encoding:\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\nTransfer-Encoding: identity",
        "Transfer-Encoding : chunked",
    ] {
        assert_eq!(raw(&sandbox, &post(lengths)).await, "400", "{lengths}");
    }
    assert!(
        server.received().is_empty()
            && reasons(&sandbox).iter().all(|reason| *reason == Reason::InvalidRequest)
    );
    for length in
        ["Content-Length: 5", "Transfer-Encoding: chunked", "Content-Length: 5\nConnection: content-length"]
    {
        assert_eq!(raw(&sandbox, &post(length)).await, "200 403", "{length}");
    }
    assert_eq!(raw(&sandbox, &post("Content-Length: 5\nConnection: host")).await, "200 403");
    assert!(
        server
            .received()
            .iter()
            .all(|request| request.target == "/open" && request.headers.contains("host: api.test"))
    );
}

#[tokio::test]
async fn a_request_rule_cannot_be_got_round() {
    let server = Server::start("api.test", 80);
    let sandbox =
        boot(server.known_to(Sandbox::builder()).allow("api.test").deny("DELETE api.test/**")).await;
    let tricks = [
        "-X DELETE",
        "-X delete",
        "-X TRACE",
        "-X CONNECT",
        "-d a -H 'X-HTTP-Method-Override: DELETE'",
        "--http2",
        "--request-target /a/../b",
    ];
    for trick in tricks {
        assert_eq!(statuses(&sandbox, &format!("{trick} http://api.test/")).await, "403", "{trick}");
    }
    assert!(server.received().is_empty());
    sandbox.revoke("DELETE api.test/**").await.unwrap();
    for trick in tricks.iter().filter(|trick| **trick != "-X CONNECT") {
        assert_eq!(statuses(&sandbox, &format!("{trick} http://api.test/")).await, "200", "{trick}");
    }
}

#[tokio::test]
async fn under_a_request_rule_another_protocol_is_reset_whoever_speaks_first() {
    let (server, silent) = (RawServer::start(), Server::start("raw.test", 8080));
    let builder = Sandbox::builder()
        .resolve("raw.test", server.address.ip())
        .resolve("raw.test", silent.ip)
        .allow("raw.test:*");
    let sandbox = boot(builder.deny("raw.test/admin/**")).await;
    let script = format!(
        "import socket\nfor port, text in [({}, b''), (8080, b'SSH-2.0-x\\r\\n')]:\n \
         try: link = socket.create_connection(('raw.test', port)); link.sendall(text); print(link.recv(5))\n except OSError: print('reset')",
        server.address.port()
    );
    assert_eq!(python(&sandbox, &script).await, "reset\nreset\n");
    assert_eq!(statuses(&sandbox, "raw.test:8080/admin raw.test:8080/").await, "403 200");
    sandbox.revoke("raw.test/admin/**").await.unwrap();
    assert_eq!(python(&sandbox, &script).await, "b'hello'\nb'HTTP/'\n");
}

#[tokio::test]
async fn dns_is_answered_at_once_and_by_the_gateway_alone() {
    let sandbox = boot(Sandbox::builder().allow("*:*")).await;
    let script = r#"
import socket
for server, kind in [('198.18.0.1', 1), ('198.18.0.1', 16), ('198.18.0.1', 33), ('198.51.100.53', 1)]:
    link = socket.socket(type=socket.SOCK_DGRAM)
    link.settimeout(60)
    link.connect((server, 53))
    link.send(b'id\1\0\0\1' + bytes(6) + b'\3api\4test\0\0' + bytes([kind, 0, 1]))
    try: print(link.recv(512)[7], end=' ')
    except OSError as error: print(error.errno)"#;
    assert_eq!(python(&sandbox, script).await, "1 0 0 113\n");
    assert_eq!(reasons(&sandbox), [Reason::UnsupportedProtocol]);
}

#[tokio::test]
async fn a_bad_certificate_gets_no_request_in_either_version() {
    let (server, stranger) = (Server::start_with_http2("api.test"), Site::new("api.test"));
    for (ca, status) in [(stranger.ca(), "502"), (server.ca(), "200")] {
        let sandbox =
            boot(Sandbox::builder().resolve("api.test", server.ip).upstream_ca(ca).allow("GET api.test/**"))
                .await;
        for version in ["--http1.1", "--http2"] {
            assert_eq!(
                sh(
                    &sandbox,
                    &format!("curl -s {version} -o /dev/null -w '%{{http_code}}' https://api.test/")
                )
                .await,
                status
            );
        }
    }
    assert_eq!(server.received().len(), 2);
}

#[test]
fn the_summary_names_each_flag_and_a_secret_that_got_a_401() {
    let server = Server::start("api.test", 443);
    let script = r#"curl -s -X PUT "https://api.test/it's?private" https://other.test/ >/dev/null; curl -s https://api.test/401; curl -sH "X-Key: $TOKEN" https://api.test/$1"#;
    let summary = |path: &str| {
        outcome(
            run(
                &flags(&server, &["--allow=GET api.test/**", "--secret=TOKEN@api.test"]),
                &script.replace("$1", path),
            )
            .output(),
        )
        .2
    };
    let denials = "cloche: denied PUT api.test:443/it's: no rule allows it; to allow it: --allow \"PUT api.test/it's\"\n\
        cloche: denied other.test:443: no rule allows it; to allow it: --allow other.test\n";
    assert_eq!(summary("200"), denials);
    assert_eq!(
        summary("401"),
        format!(
            "{denials}cloche: warning: api.test:443 answered 401 to the secret `TOKEN`; its value may be wrong or expired\n"
        )
    );
}
