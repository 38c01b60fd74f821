//! Changes to a running sandbox, and ports into it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use cloche::{Command, Event, Reason, Ruling, Sandbox, Secret};
use cloche_tests::{Server, TOKEN, noise, scaled, sh};

use crate::boot;
use crate::network::CURL;

#[tokio::test]
async fn rules_and_secrets_change_for_the_next_request() {
    let server = Server::start_with_http2("api.test");
    let mut sandbox = boot(server.known_to(Sandbox::builder())).await;
    let mut decisions = sandbox.decisions();
    let ask = format!(
        "{CURL} -H \"X-Key: $(cat /run/key)\" -o /dev/null -w '%{{http_code}} %{{http_version}}' https://api.test/a"
    );

    sandbox.allow("GET api.test/a").await.unwrap();
    sandbox
        .add_secret(Secret::new("TOKEN", TOKEN).host("api.test").placeholder_file("/run/key"))
        .await
        .unwrap();
    assert_eq!(sh(&sandbox, &format!("test $TOKEN = $(cat /run/key) && {ask}")).await, "200 2");
    sandbox.rotate_secret("TOKEN", "second-value").await.unwrap();
    assert_eq!(sh(&sandbox, &ask).await, "200 2");
    sandbox.revoke("GET api.test/a").await.unwrap();
    assert_eq!(sh(&sandbox, &ask).await, "403 1.1");

    let keys = server.received().into_iter().zip([TOKEN, "second-value"]);
    assert_eq!(keys.filter(|(request, key)| request.headers.contains(key)).count(), 2);
    sandbox.close().await.unwrap();
    for expected in [
        (Ruling::Allow, Reason::AllowRule, 1),
        (Ruling::Allow, Reason::AllowRule, 1),
        (Ruling::Deny, Reason::NoMatchingRule, 0),
    ] {
        let decision = decisions.next().await.unwrap();
        assert_eq!((decision.decision, decision.reason, decision.secrets.len()), expected);
    }
    assert_eq!(decisions.next().await, None);
}

#[tokio::test]
async fn a_published_port_reaches_a_server_on_the_card_or_on_loopback_and_no_other() {
    let mut sandbox = boot(Sandbox::builder().publish("0:7001").publish("0:7002").publish("0:7003")).await;
    let [card, loopback, closed] = sandbox.info().ports.iter().map(|port| port.host).collect::<Vec<_>>()[..]
    else {
        panic!()
    };
    let script = "import socket\n\
        servers = [socket.create_server(address) for address in [('', 7001), ('127.0.0.1', 7002)]]\n\
        print('listening', flush=True)\n\
        for server in servers:\n    with server.accept()[0] as link: link.sendall(link.makefile('rb').read())\n\
        input()";
    let mut process =
        sandbox.spawn(Command::new(["/usr/bin/python3", "-c", script]).stdin_piped()).await.unwrap();
    assert!(matches!(process.next().await.unwrap(), Event::Stdout(_)));

    let echo = |address, bytes: &[u8]| {
        let (mut link, mut heard) = (TcpStream::connect(address)?, Vec::new());
        link.write_all(bytes)?;
        link.shutdown(Shutdown::Write)?;
        link.read_to_end(&mut heard).map(|_| heard)
    };
    let bytes = noise(scaled(4 << 20));
    assert!(
        card.ip().is_loopback()
            && echo(card, &bytes).unwrap() == bytes
            && echo(loopback, &bytes).unwrap() == bytes
    );
    assert!(echo(closed, b"").is_err());

    let taken = Sandbox::builder().publish(format!("{}:80", card.port())).create().await.unwrap_err();
    assert!(taken.to_string().contains("cannot listen on 127.0.0.1"), "{taken}");
    sandbox.close().await.unwrap();
    TcpListener::bind(card).unwrap();
}
