use cloche::{Command, Reason, Sandbox};
use cloche_tests::{RawServer, Server, decisions, log_lines, noise, outcome, run, scaled, sh, sha256sum};
use tempfile::NamedTempFile;

use crate::boot;

/// Loading the host's whole CA bundle takes an emulated guest seconds.
pub const CURL: &str = "curl -sS --cacert /etc/ssl/certs/cloche.pem";

#[tokio::test]
async fn with_no_rules_each_attempt_is_refused_explained_and_logged() {
    let (http, log) = (Server::start("api.test", 80), NamedTempFile::new().unwrap());
    let https = Server::start_at("api.test", (http.address.ip(), 443).into());
    let sandbox = boot(https.known_to(Sandbox::builder()).log(log.path())).await;

    for (scheme, port) in [("http", 80), ("https", 443)] {
        assert_eq!(
            sh(&sandbox, &format!("{CURL} -w '%{{http_code}}' {scheme}://api.test/")).await,
            format!(
                "cloche denied api.test:{port}: no rule allows it\nTo allow it: cloche run --allow api.test -- ...\n403"
            )
        );
    }
    assert!(
        sh(&sandbox, "bash -c ': </dev/tcp/api.test/22' 2>&1 || true").await.contains("Connection refused")
    );
    assert_eq!(
        decisions(log.path()),
        [80, 443, 22].map(|port| format!("deny api.test:{port} no_matching_rule"))
    );
    assert_eq!(log_lines(log.path())[0]["sandbox"], sandbox.info().id);
    assert_eq!(sandbox.denials().iter().map(|denial| denial.port).collect::<Vec<_>>(), [80, 443, 22]);
    assert!(http.received().is_empty() && https.received().is_empty());

    let sandbox = boot(https.known_to(Sandbox::builder()).allow("api.test")).await;
    assert_eq!(sh(&sandbox, &format!("{CURL} http://api.test/ https://api.test/")).await, "ok\nok\n");
    assert_eq!(sandbox.denials(), []);
}

#[tokio::test]
async fn root_finds_no_way_to_the_server_but_an_allowed_one() {
    let server = RawServer::start();
    let (ip, port) = (server.address.ip(), server.address.port());
    let attempts = async |builder: cloche::SandboxBuilder| {
        let sandbox = boot(builder.resolve("raw.test", ip)).await;
        let script = Command::new(["/usr/bin/python3", "-", &ip.to_string(), &port.to_string()]);
        let output = sandbox.exec(script.stdin(include_str!("escape.py"))).await.unwrap();
        output.stdout_text() + &output.stderr_text()
    };
    let expected = |name: &str, frame: &str| {
        format!(
            "name {name}\ngateway refused\nhost refused\nframe {frame}\nudp refused\nicmp refused\nvsock False cards ['eth0', 'lo']\n"
        )
    };
    assert_eq!(
        attempts(Sandbox::builder().allow("*:*").deny("raw.test")).await,
        expected("refused", "refused")
    );
    assert_eq!(server.connections(), 0);

    let allowing = Sandbox::builder().allow(format!("raw.test:{port}")).allow(server.address.to_string());
    // On the host's kernel, root cannot even write a frame.
    let (frame, connections) = if cloche_tests::on_host_kernel() { ("refused", 1) } else { ("accepted", 2) };
    assert_eq!(attempts(allowing).await, expected(r"b'hello\n'", frame));
    assert_eq!(server.connections(), connections);
}

#[tokio::test]
async fn a_connection_cannot_be_used_for_another_name() {
    let (http, log) = (Server::start("api.test", 80), NamedTempFile::new().unwrap());
    let https = Server::start_at("api.test", (http.address.ip(), 443).into());
    let sandbox = boot(https.known_to(Sandbox::builder()).allow("api.test").log(log.path())).await;
    let script = format!(
        "{CURL} -H 'Host: other.test' http://api.test/ --next -sS --cacert /etc/ssl/certs/cloche.pem \
         --connect-to ::api.test: https://other.test/"
    );
    let said = sh(&sandbox, &script).await;
    assert!(
        said.contains("the request is for other.test") && said.contains("TLS names other.test"),
        "{said}"
    );
    assert!(http.received().is_empty() && https.received().is_empty());

    // Allowed TLS passes through: the guest meets the server's own certificate.
    let said = sh(&sandbox, &format!("{CURL} -v https://api.test/ http://api.test/a?key=private 2>&1")).await;
    assert!(said.contains("issuer: CN=CA in") && said.matches("\nok\n").count() == 2, "{said}");
    let expected = ["deny api.test:80 name_mismatch", "deny api.test:443 name_mismatch"];
    assert_eq!(
        decisions(log.path()),
        [expected, ["allow api.test:443 allow_rule", "allow api.test:80 allow_rule"]].concat()
    );
    let last = log_lines(log.path()).pop().unwrap();
    assert_eq!([&last["method"], &last["path"], &last["rule"]], ["GET", "/a", "api.test"]);
}

#[tokio::test]
async fn a_name_that_resolves_to_loopback_needs_resolve() {
    let server = Server::start_at("localhost", ([127, 0, 0, 1], 80).into());
    // `localhost` is the one name that every host resolves; the guest must ask the gateway for it.
    let script = "sed -i /localhost/d /etc/hosts
        bash -c 'exec 3<>/dev/tcp/localhost/80; printf \"GET / HTTP/1.0\\r\\n\\r\\n\" >&3; head -n 1 <&3'";
    let sandbox = boot(Sandbox::builder().allow("localhost")).await;
    assert!(sh(&sandbox, script).await.contains(" 403 "));
    assert_eq!((sandbox.denials()[0].reason, server.received().len()), (Reason::PrivateAddress, 0));

    let sandbox =
        boot(server.known_to(Sandbox::builder()).allow("localhost").allow("host.internal:80")).await;
    assert!(sh(&sandbox, script).await.contains(" 200 "));
    assert_eq!(sh(&sandbox, "curl -sS http://host.internal/").await, "ok\n");
}

#[tokio::test]
async fn tcp_is_carried_whole_and_a_closed_port_fails_the_connect() {
    let (server, log) = (RawServer::start(), NamedTempFile::new().unwrap());
    let builder =
        Sandbox::builder().allow("raw.test:*").resolve("raw.test", server.address.ip()).log(log.path());
    let sandbox = boot(builder.env("PORT", server.address.port().to_string())).await;
    let script = "import os, socket, sys\n\
        address = ('raw.test', int(os.environ['PORT']))\n\
        for link in [socket.create_connection(address) for _ in range(50)]: assert link.recv(6) == b'hello\\n'\n\
        link.sendall(sys.stdin.buffer.read())\n\
        link.shutdown(socket.SHUT_WR)\n\
        sys.stdout.buffer.write(link.makefile('rb').read())\n\
        socket.create_connection(('raw.test', 1))";
    let bytes = noise(scaled(8 << 20));
    let output =
        sandbox.exec(Command::new(["/usr/bin/python3", "-c", script]).stdin(bytes.clone())).await.unwrap();
    assert!(
        output.stdout == bytes && output.stderr_text().contains("ConnectionRefusedError"),
        "{}",
        output.stderr_text()
    );
    assert!(log_lines(log.path()).pop().unwrap()["error"].as_str().unwrap().contains("refused"));
}

#[tokio::test]
async fn large_bodies_pass_both_ways_when_inspected() {
    let (server, size) = (Server::start("api.test", 0), scaled(8 << 20));
    let secret = cloche::Secret::new("TOKEN", cloche_tests::TOKEN).host(server.host());
    let sandbox = boot(server.known_to(Sandbox::builder()).secret(secret).env("URL", server.url())).await;
    let script = format!(
        "{CURL} $URL/noise/{size} -o file; sha256sum <file; {CURL} -T file $URL/close -T file $URL/again"
    );
    assert_eq!(sh(&sandbox, &script).await, sha256sum(&noise(size)) + "ok\nok\n");
    assert_eq!(server.received().iter().filter(|request| request.body == noise(size)).count(), 2);
}

#[tokio::test]
async fn nothing_passes_that_cannot_be_logged() {
    let server = Server::start("api.test", 80);
    let sandbox = boot(server.known_to(Sandbox::builder()).allow("api.test").log("/dev/full")).await;
    let error = sandbox.exec(["sh", "-c", "curl http://api.test/; sleep 99"]).await.unwrap_err();
    assert!(error.to_string().contains("decision log cannot be written"), "{error}");
    assert!(server.received().is_empty());
}

#[test]
fn sandboxes_started_together_all_have_their_network_at_once() {
    let server = Server::start("api.test", 80);
    let resolve = format!("api.test={}", server.address.ip());
    let start = |_| {
        run(&["--allow", "api.test", "--resolve", &resolve], "curl -sS http://api.test/").spawn().unwrap()
    };
    for child in (0..scaled(32)).map(start).collect::<Vec<_>>() {
        assert_eq!(outcome(child.wait_with_output()), (0, "ok\n".into(), String::new()));
    }
}

#[tokio::test]
async fn http_that_cannot_be_read_is_explained_and_logged() {
    let (server, log) = (Server::start("api.test", 80), NamedTempFile::new().unwrap());
    let sandbox = boot(server.known_to(Sandbox::builder()).allow("api.test").log(log.path())).await;
    let script = "curl -s -w '%{stderr}%{http_code} ' api.test/headers/120 api.test/headers/999 --next -s -w '%{stderr}%{http_code}' -X 'N O' api.test";
    assert_eq!(sandbox.exec(["sh", "-c", script]).await.unwrap().stderr_text(), "200 502 400");
    cloche_tests::eventually("the denial", || {
        decisions(log.path()).contains(&"deny api.test:80 invalid_request".into())
    });
    assert!(log_lines(log.path())[2]["error"].is_string());
}

#[tokio::test]
async fn a_rule_for_one_program_lets_no_other_through() {
    let (server, log) = (Server::start("api.test", 80), NamedTempFile::new().unwrap());
    let rule = "{rule: api.test, programs: [/tmp/link]}";
    let sandbox = boot(server.known_to(Sandbox::builder()).allow(rule).user("1000").log(log.path())).await;
    let script = "ln -s /usr/bin/curl /tmp/link; cp /usr/bin/curl /tmp/copy; /tmp/copy -s http://api.test/ | head -n1; curl -s http://api.test/";
    let refusal =
        "cloche denied api.test:80: no rule allows it (its rules are for other programs than /tmp/copy)";
    assert_eq!(sh(&sandbox, script).await, format!("{refusal}\nok\n"));
    let programs: Vec<_> = log_lines(log.path()).iter().map(|line| line["program"].to_string()).collect();
    assert_eq!(
        (programs, server.received().len()),
        (vec!["\"/tmp/copy\"".into(), "\"/usr/bin/curl\"".into()], 1)
    );
}
