//! A company proxy upstream.

use std::process::Command;

use cloche_tests::daemons::Daemon;
use cloche_tests::{RawServer, Server, Site, TOKEN, outcome, run};

use crate::flags;

fn tinyproxy(site: &Site, settings: &str) -> Daemon {
    site.write(
        "proxy.conf",
        format!(
            "Listen {}\nPort 3128\nLogFile \"proxy.log\"\nLogLevel Connect\nBasicAuth me hunter2\n{settings}",
            site.ip
        ),
    );
    Daemon::start(site, 3128, Command::new("tinyproxy").args(["-d", "-c", "proxy.conf"]))
}

fn requests(site: &Site) -> Vec<String> {
    site.read("proxy.log")
        .lines()
        .filter_map(|line| Some(line.split_once("): ")?.1.strip_suffix(" HTTP/1.1")?.into()))
        .collect()
}

#[test]
fn tls_secrets_and_raw_tcp_are_tunnelled_with_the_proxys_login() {
    let (proxy, api, raw) = (Site::new("proxy.test"), Server::start("api.test", 443), RawServer::start());
    let _tinyproxy = tinyproxy(&proxy, "");
    let _socks = Daemon::start(
        &proxy,
        1080,
        Command::new("microsocks").args(["-i", &proxy.ip.to_string(), "-u", "me", "-P", "hunter2"]),
    );
    let flags = flags(
        &api,
        &[
            "--secret=TOKEN@api.test",
            "--allow=raw.test:*",
            &format!("--resolve=raw.test={}", raw.address.ip()),
        ],
    );
    let script = format!(
        "curl -s -H \"X-Key: $TOKEN\" https://api.test/; bash -c 'head -n 1 </dev/tcp/raw.test/{}' 2>/dev/null; env | grep -i proxy",
        raw.address.port()
    );
    for (variable, scheme, port) in [("HTTPS_PROXY", "http", 3128), ("all_proxy", "socks5", 1080)] {
        let through = |password: &str| {
            outcome(
                run(&flags, &script)
                    .env(variable, format!("{scheme}://me:{password}@{}:{port}", proxy.ip))
                    .output(),
            )
        };
        let (_, stdout, stderr) = through("hunter3");
        assert!(
            stdout.is_empty()
                && stderr.matches("was not reached: the proxy").count() == 2
                && !stderr.contains("hunter"),
            "{stdout}{stderr}"
        );
        assert_eq!(through("hunter%32"), (1, "ok\nhello\n".into(), String::new()));
    }
    assert_eq!(
        requests(&proxy)[2..],
        [format!("CONNECT {}", api.address), format!("CONNECT {}", raw.address)]
    );
    assert!(
        api.received().len() == 2 && api.received().iter().all(|request| request.headers.contains(TOKEN))
    );
}

#[test]
fn a_proxy_that_tunnels_only_https_still_carries_http_and_its_refusal_is_told() {
    let (proxy, api, raw) = (Site::new("proxy.test"), Server::start("api.test", 80), RawServer::start());
    let _tinyproxy = tinyproxy(&proxy, "ConnectPort 443");
    let (url, resolve) = (
        format!("--proxy=http://me:hunter2@{}:3128", proxy.ip),
        format!("--resolve=raw.test={}", raw.address.ip()),
    );
    let script = format!(
        "curl -s api.test/a; bash -c 'head -n 1 </dev/tcp/raw.test/{}' 2>/dev/null",
        raw.address.port()
    );
    let flags = flags(&api, &[&url, &resolve, "--allow=api.test", "--allow=raw.test:*"]);
    let (_, stdout, stderr) = outcome(run(&flags, &script).output());
    assert!(
        stdout == "ok\n"
            && stderr.contains("refused the tunnel with status 403; to dial it directly, add it to NO_PROXY"),
        "{stdout}{stderr}"
    );
    assert!(
        requests(&proxy).contains(&format!("GET http://{}/a", api.ip))
            && !api.received()[0].headers.contains("proxy-auth")
    );

    let asked = requests(&proxy).len();
    assert_eq!(outcome(run(&flags, &script).env("NO_PROXY", "example.com, .test").output()).1, "ok\nhello\n");
    assert_eq!(requests(&proxy).len(), asked);
}

#[test]
fn an_address_that_is_dialled_directly_takes_no_other_round_the_proxy() {
    let (dead, api) = (Site::new("dead.test"), Server::start("api.test", 443));
    let (proxy, resolve) =
        (format!("--proxy=http://{}:3128", dead.ip), format!("--resolve=api.test={}", dead.ip));
    let flags = flags(&api, &[&proxy, &resolve, "--allow=api.test"]);
    let excepting = |site: &Site| {
        outcome(run(&flags, "curl -s https://api.test/").env("NO_PROXY", site.ip.to_string()).output()).1
    };
    assert_ne!(excepting(&dead), "ok\n");
    assert_eq!((excepting(&api), api.received().len()), ("ok\n".into(), 1));
}

#[test]
fn a_name_that_only_the_proxy_can_look_up_is_given_to_it_unless_an_address_is_denied() {
    let (proxy, api) = (Site::new("proxy.test"), Server::start("outside.test", 443));
    let _tinyproxy = tinyproxy(&proxy, "");
    let ask = |more: &[&str], url: &str| {
        let flags = [&["--allow=*.test"], more].concat();
        outcome(run(&flags, &format!("curl -s {}", api.url())).env("https_proxy", url).output())
    };
    let url = format!("me:hunter2@{}:3128", proxy.ip);
    assert!(
        ask(&["--deny=10.0.0.0/8"], &url).1.contains("only the proxy knows its address")
            && requests(&proxy).is_empty()
    );
    assert!(ask(&[], &format!("socks5://{url}")).2.contains("this machine cannot look it up"));
    assert!(ask(&[], &url).2.contains("the proxy looks up the names that `*.test` allows"));
    assert_eq!(requests(&proxy), ["CONNECT outside.test:443"]);

    // A proxy that cannot be used is never gone round.
    let resolve = ["--resolve=outside.test=192.0.2.1"];
    assert!(
        ask(&resolve, "https://proxy.test").2.contains("the proxy in https_proxy has a scheme other than")
    );
    let flags = api.flags();
    assert_eq!(ask(&[&flags[0], &flags[1], "--proxy=none"], &url).1, "ok\n");
}
