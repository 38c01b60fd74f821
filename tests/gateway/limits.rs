//! Past a limit the gateway refuses, and goes on serving.

use std::net::TcpListener;

use cloche::{Reason, Sandbox};
use cloche_tests::{Server, Site, log_lines};

use crate::{boot, python, reasons, statuses};

#[tokio::test]
async fn connections_are_limited_but_those_that_the_guest_has_closed_never_count() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let site = Site::new("deaf.test");
    let listener = TcpListener::bind((site.ip, 7000)).unwrap();
    // It never reads, and never closes.
    std::thread::spawn(move || listener.incoming().collect::<Vec<_>>());
    let sandbox = boot(site.known_to(Sandbox::builder()).allow("deaf.test:7000")).await;
    let script = "import resource, socket\n\
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))\n\
        address, links = socket.getaddrinfo('deaf.test', 7000)[0][4], []\n\
        try:\n while True: links.append(socket.create_connection(address))\n\
        except ConnectionRefusedError: print(len(links))\n\
        while links: links.pop().close()\n\
        for _ in range(2500): socket.create_connection(address).close()";
    assert_eq!(
        (python(&sandbox, script).await, reasons(&sandbox)),
        ("2048\n".into(), vec![Reason::LimitReached])
    );
}

#[tokio::test]
async fn a_head_past_the_limit_is_refused_and_the_next_is_served() {
    let server = Server::start("api.test", 80);
    let sandbox = boot(server.known_to(Sandbox::builder()).allow("api.test")).await;
    let script = "import http.client\nfor size in [200_000, 100_000]:\n link = http.client.HTTPConnection('api.test')\n \
        link.request('GET', '/', headers={'Large': 'x' * size})\n print(link.getresponse().status)";
    let statuses = python(&sandbox, script).await.replace("431", "403");
    assert_eq!((statuses, server.received().len()), ("403\n200\n".into(), 1));
}

#[tokio::test]
async fn the_log_is_rotated_and_a_slow_reader_of_its_stream_is_told_what_it_missed() {
    const REQUESTS: usize = 6000;
    let server = Server::start("api.test", 80);
    let mut sandbox =
        boot(server.known_to(Sandbox::builder()).allow("api.test").log(server.path("log")).log_size_mib(1))
            .await;
    let mut decisions = sandbox.decisions();
    let url = format!("api.test/[1-{REQUESTS}]/{}", "x".repeat(700));
    assert_eq!(statuses(&sandbox, &format!("'{url}'")).await.matches("200").count(), REQUESTS);
    sandbox.close().await.unwrap();

    let files = ["log.3", "log.2", "log.1", "log"].map(|name| server.path(name));
    assert!(
        files.iter().all(|file| file.metadata().unwrap().len() <= 1 << 20) && !server.path("log.4").exists()
    );
    let number =
        |line: serde_json::Value| line["path"].as_str().unwrap().split('/').nth(1).unwrap().parse().unwrap();
    let kept: Vec<usize> = files.iter().flat_map(|file| log_lines(file)).map(number).collect();
    assert!(kept[0] > 1 && kept.iter().copied().eq(kept[0]..=REQUESTS));

    assert_eq!(
        decisions.next().await.unwrap().detail.unwrap(),
        format!("{} decisions were not read in time", REQUESTS - 4096)
    );
    assert!(decisions.next().await.unwrap().path.unwrap().starts_with(&format!("/{}/", REQUESTS - 4095)));
}
