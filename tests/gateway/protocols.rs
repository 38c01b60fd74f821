//! What an inspected connection must carry as a direct one would.

use std::net::Ipv6Addr;

use cloche::{Reason, Sandbox};
use cloche_tests::daemons::Daemon;
use cloche_tests::processes::Family;
use cloche_tests::{RawServer, Server, Site, TOKEN, noise, sh, skip};

use crate::{boot, python, reasons, statuses, with_token_for};

const SLOW_SERVER: &str = include_str!("programs/slow_server.py");

#[tokio::test]
async fn grpc_keeps_its_streams_and_trailers() {
    let site = Site::new("api.test");
    let _server = Daemon::python(&site, 443, include_str!("programs/grpc_server.py"));
    let sandbox = boot(with_token_for(&site).allow("POST api.test:443-444/Test/*")).await;
    let said = python(&sandbox, include_str!("programs/grpc_client.py")).await;
    assert_eq!(said, format!("True True\n{}", "[] OK NOT_FOUND PERMISSION_DENIED\n".repeat(2)));
    assert_eq!(site.read("token"), TOKEN);
}

#[tokio::test]
async fn websocket_frames_flow_and_are_masked_where_a_rule_lets_them() {
    let (site, client) = (Site::new("api.test"), include_str!("programs/websocket_client.py"));
    let _server = Daemon::python(&site, 443, include_str!("programs/websocket_server.py"));
    assert_eq!(python(&boot(with_token_for(&site)).await, client).await, "you are TOKEN! 1000\n");
    assert_eq!(site.read("token"), TOKEN);

    let sandbox = boot(site.known_to(Sandbox::builder()).allow("GET api.test/**")).await;
    assert_eq!(python(&sandbox, client).await, "403\n");
    assert_eq!(sandbox.denials()[0].allowing_flag().unwrap(), "--allow 'WEBSOCKET api.test/chat'");
    sandbox.allow("WEBSOCKET api.test/chat").await.unwrap();
    assert_eq!(python(&sandbox, client).await, "you are TOKEN! 1000\n");
}

#[tokio::test]
async fn a_rule_for_websocket_allows_no_request_that_cannot_be_upgraded() {
    let server = Server::start("api.test", 443);
    let sandbox = boot(server.known_to(Sandbox::builder()).allow("WEBSOCKET api.test/chat")).await;
    for (version, status) in [("--http1.0 --no-alpn", "403"), ("--http1.1", "200")] {
        let ask = format!("{version} -H Connection:Upgrade -H Upgrade:websocket https://api.test/chat");
        assert_eq!(statuses(&sandbox, &ask).await, status);
    }
    assert!(matches!(&server.received()[..], [only] if only.headers.contains("upgrade: websocket")));
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    let site = Site::new("api.test");
    let _server = Daemon::python(&site, 443, SLOW_SERVER);
    let script = r#"
import http.client, os, urllib.request
token, link = os.environ['TOKEN'], http.client.HTTPSConnection('api.test')
link.request('GET', '/events', headers={'Authorization': token, 'TE': 'trailers'})
reply = link.getresponse()
for _ in range(4):
    print(reply.read1().replace(token.encode(), b'TOKEN'))
    urllib.request.urlopen('https://api.test/next')
print(reply.fp.read(len(token) + 15).replace(token.encode(), b'TOKEN').lower())"#;
    let said = python(&boot(with_token_for(&site)).await, script).await;
    assert_eq!(
        said.lines().collect::<Vec<_>>(),
        [r"b'data: 1\n\n'", "b'unfinished'", "b' <'", "b'TOKEN>'", r"b'\r\n0\r\necho: token\r\n\r\n'"]
    );
}

#[tokio::test]
async fn a_body_waits_for_the_servers_own_continue_and_a_cut_reply_stays_cut() {
    let site = Site::new("api.test");
    let _server = Daemon::python(&site, 443, SLOW_SERVER);
    let sandbox = boot(with_token_for(&site)).await;
    let upload = "head -c 2000000 /dev/zero >file; for path in welcome unwelcome; do
        curl -s --expect100-timeout 60 -T file -w '%{http_code} %{size_upload} ' https://api.test/$path; done";
    assert_eq!(sh(&sandbox, upload).await, "201 2000000 413 0 ");
    let download = "for path in until-close cut cut-chunk; do curl -s https://api.test/$path >/dev/null && echo whole || echo cut; done";
    assert_eq!(sh(&sandbox, download).await, "whole\ncut\ncut\n");
}

#[tokio::test]
async fn a_client_that_half_closes_still_gets_its_reply() {
    let (server, raw) = (Server::start("api.test", 80), RawServer::start());
    let builder = server
        .known_to(Sandbox::builder())
        .allow("api.test")
        .allow("raw.test:*")
        .resolve("raw.test", raw.address.ip());
    let script = format!(
        r"
import socket
for address, text in [(('api.test', 80), b'GET /noise/3000000 HTTP/1.1\r\nHost: api.test\r\n\r\n'), (('raw.test', {}), bytes(3000000))]:
    link = socket.create_connection(address)
    link.sendall(text)
    link.shutdown(socket.SHUT_WR)
    print(len(link.makefile('rb').read()) // 1000)",
        raw.address.port()
    );
    assert_eq!(python(&boot(builder.inspect(true)).await, &script).await, "3000\n3000\n");
}

#[tokio::test]
async fn the_server_learns_at_once_that_a_client_has_given_up() {
    let site = Site::new("api.test");
    let _server = Daemon::python(&site, 443, SLOW_SERVER);
    let sandbox = boot(with_token_for(&site)).await;
    assert_eq!(
        statuses(&sandbox, "-m 2 https://api.test/poll https://api.test/was-closed --max-time 5").await,
        "000 200"
    );
}

#[tokio::test]
async fn http2_streams_may_be_read_in_turn_and_an_upload_may_be_refused_early() {
    let site = Site::new("api.test");
    let _nginx = Daemon::nginx(&site, "client_max_body_size 1k;");
    site.write("www/large", noise(2_500_000));
    let sandbox = boot(with_token_for(&site)).await;
    let script = r#"timeout 60 node -e "(async () => {
        const session = require('http2').connect('https://api.test');
        const streams = Array.from({ length: 20 }, () => session.request({ ':path': '/large' }));
        await Promise.all(streams.map(stream => require('events').once(stream, 'response')));
        let length = 0;
        for (const stream of streams.reverse()) for await (const piece of stream) length += piece.length;
        console.log(length); session.close() })()""#;
    assert_eq!(sh(&sandbox, script).await, "50000000\n");
    let upload = "head -c 3M /dev/zero >file; for _ in 1 2 3 4 5 6; do curl -sS -o /dev/null -w '%{http_code} ' --data-binary @file https://api.test/; done";
    assert_eq!(sh(&sandbox, upload).await, "413 ".repeat(6));
}

#[tokio::test]
async fn no_escape_or_claimed_framing_hides_a_value_from_the_mask() {
    let (site, value) = (Site::new("api.test"), "madeUp/Key+0123456789=&");
    let _nginx = Daemon::nginx(
        &site,
        "location /grpc { default_type application/grpc; } location /rows { add_header Content-Range 0-1/50 always; return 206 $http_range; }",
    );
    site.write("www/grpc", format!("\0\0\0\0\x05{value}"));
    site.write("www/escaped", r"madeUp/Key%2B0123456789%3D%26 madeUp%2fKey%2b0123456789%3d%26 madeUp/Key\u002B0123456789=\u0026 madeUp/Key+0123456789=\u0026");
    let sandbox =
        boot(site.known_to(Sandbox::builder()).secret(cloche::Secret::new("TOKEN", value).host("api.test")))
            .await;
    let said = sh(&sandbox, "curl -sS https://api.test/grpc https://api.test/escaped").await;
    assert!(said.matches("cloche_").count() == 5 && !said.contains("Key"), "{said}");
    assert_eq!(sh(&sandbox, "curl -sS -H 'Range: 0-1' https://api.test/rows").await, "0-1");
}

#[tokio::test]
async fn a_gigabyte_streams_both_ways_at_once_in_bounded_memory() {
    let server = Server::start_with_http2("api.test");
    let sandbox = boot(with_token_for(&server)).await;
    let pattern = "yes 0123456789abcdefghijklmnopqrstuvwxyz | head -c 1G";
    for version in ["--http1.1", "--http2"] {
        // The reader starts late, so that only back-pressure can bound the gateway.
        let script = format!(
            "bash -c \"{pattern} | curl -sS {version} -H Expect: -T - https://api.test/mirror | (sleep 2; cmp - <({pattern}))\""
        );
        sh(&sandbox, &script).await;
    }
    let peak: u64 = Family::of(&sandbox).supervisor.status("VmHWM").trim_end_matches(" kB").parse().unwrap();
    assert!(peak < 48 << 10, "{peak} kB");
}

#[tokio::test]
async fn lengths_and_ranges_survive_masking_and_no_slice_holds_the_value() {
    let site = Site::new("api.test");
    let _nginx = Daemon::nginx(&site, "");
    let length =
        site.write("www/large", [&noise(3 << 20), TOKEN.as_bytes()].concat()).metadata().unwrap().len();
    site.write("www/small.json", format!("<{TOKEN}>"));
    let sandbox = boot(with_token_for(&site)).await;
    let placeholder = sh(&sandbox, "printf $TOKEN").await;
    let fitted = &placeholder[..TOKEN.len()];

    let stated = "curl -sS -w ' %header{content-length}' https://api.test";
    assert_eq!(
        sh(&sandbox, &format!("{stated}/small.json")).await,
        format!("<{placeholder}> {}", placeholder.len() + 2)
    );
    assert!(
        sh(&sandbox, &format!("{stated}/large | tail -c 99")).await.ends_with(&format!("{fitted} {length}"))
    );
    let slices = format!(
        "for at in $(seq 0 {}); do curl -sS -r $at-$at https://api.test/small.json; done",
        TOKEN.len() + 1
    );
    assert_eq!(sh(&sandbox, &slices).await, format!("<{fitted}>"));
    assert_eq!(statuses(&sandbox, "-r 30-40 https://api.test/small.json").await, "416");
    assert_eq!(
        sh(&sandbox, "curl -sS -r 1-3,4-6 https://api.test/small.json").await,
        format!("<{placeholder}>")
    );
}

#[tokio::test]
async fn a_server_that_ends_its_connections_loses_no_request() {
    let site = Site::new("api.test");
    let _nginx = Daemon::nginx(&site, "keepalive_requests 7;");
    let sandbox = boot(with_token_for(&site)).await;
    for flags in ["--http1.1", "--http2", "--http2 --parallel --parallel-max 5"] {
        assert_eq!(
            sh(&sandbox, &format!("curl -sS --no-progress-meter {flags} 'https://api.test/?[1-100]'")).await,
            "ok\n".repeat(100),
            "{flags}"
        );
    }
}

#[tokio::test]
async fn an_upstream_may_be_ipv6_and_one_that_listens_on_ipv4_alone_is_still_found() {
    if std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
        skip!("this machine has no IPv6");
    }
    let (six, four) =
        (Server::start_at("six.test", (Ipv6Addr::LOCALHOST, 443).into()), Server::start("four.test", 0));
    let builder =
        four.known_to(with_token_for(&six).resolve("four.test", Ipv6Addr::LOCALHOST)).allow(four.host());
    assert_eq!(statuses(&boot(builder).await, &format!("https://six.test/ {}", four.url())).await, "200 200");
}

#[tokio::test]
async fn inspect_reads_https_on_any_port_and_stops_domain_fronting() {
    let [usual, other] = [443, 8443].map(|port| Server::start(&format!("p{port}.test"), port));
    for (inspect, expected, paths) in [(false, "200 200", 0), (true, "403 403", 2)] {
        let mut sandbox =
            boot(usual.known_to(other.known_to(Sandbox::builder())).allow("*.test:*").inspect(inspect)).await;
        let (mut decisions, urls) = (sandbox.decisions(), format!("{}/a {}/a", usual.url(), other.url()));
        assert_eq!(statuses(&sandbox, &format!("-H 'Host: fronted.test' {urls}")).await, expected);
        assert_eq!(statuses(&sandbox, &urls).await, "200 200");
        assert_eq!(reasons(&sandbox), [Reason::NameMismatch].repeat(paths));
        sandbox.close().await.unwrap();
        let mut read = 0;
        while let Some(decision) = decisions.next().await {
            read +=
                usize::from(decision.reason == Reason::AllowRule && decision.path.as_deref() == Some("/a"));
        }
        assert_eq!(read, paths);
    }
}
