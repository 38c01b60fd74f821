//! Changes to a running sandbox, as its open connections meet them.

use cloche::{Command, ErrorCode, Event, Process, Sandbox, Secret, Stdin};
use cloche_tests::daemons::Daemon;
use cloche_tests::{Server, Site, TOKEN, sh};
use tokio::io::AsyncWriteExt;

use crate::{boot, statuses, with_token_for};

/// One connection that is kept, and is never opened again.
struct Kept(Process, Stdin);

impl Kept {
    async fn open(sandbox: &Sandbox) -> Self {
        let script = "import http.client, os, sys\nlink = http.client.HTTPSConnection('api.test')\nlink.connect()\nlink.auto_open = 0\n\
            for line in sys.stdin:\n try:\n  if line == 'read\\n': said = len(reply.read1())\n  else:\n   \
            link.request('GET', line.strip(), headers={'Authorization': os.environ.get('TOKEN', '')}); reply = link.getresponse(); said = reply.status\n   \
            if reply.length is not None: reply.read()\n except Exception: said = 'closed'\n os.write(1, str(said).encode())";
        let mut process =
            sandbox.spawn(Command::new(["/usr/bin/python3", "-c", script]).stdin_piped()).await.unwrap();
        let stdin = process.stdin().unwrap();
        Self(process, stdin)
    }

    async fn ask(&mut self, line: &str) -> String {
        self.1.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        match self.0.next().await.unwrap() {
            Event::Stdout(said) => String::from_utf8_lossy(&said).into(),
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_connection_that_passes_through_is_closed_by_what_would_now_stop_or_read_it() {
    let server = Server::start("api.test", 443);
    for change in 0..5 {
        let sandbox = boot(server.known_to(Sandbox::builder()).allow("api.test")).await;
        let mut kept = Kept::open(&sandbox).await;
        sandbox.deny("other.test").await.unwrap();
        sandbox.allow("GET api.test/more").await.unwrap();
        sandbox.revoke("GET api.test/more").await.unwrap();
        assert_eq!(kept.ask("/").await, "200");
        match change {
            0 => sandbox.revoke("API.test.").await,
            1 => sandbox.deny("*.test").await,
            2 => sandbox.deny("127.0.0.0/8").await,
            3 => sandbox.deny("api.test/admin/**").await,
            _ => sandbox.add_secret(Secret::new("TOKEN", TOKEN).host("api.test")).await,
        }
        .unwrap();
        assert_eq!(kept.ask("/").await, "closed", "{change}");
    }
    assert_eq!(server.received().len(), 5);
}

#[tokio::test]
async fn a_stream_is_cut_when_a_change_puts_it_under_a_count_of_bytes() {
    for (limit, is_cut) in [("requests: 1", false), ("upload: 1M", true)] {
        let site = Site::new("api.test");
        let _server = Daemon::python(&site, 443, include_str!("programs/slow_server.py"));
        let sandbox = boot(site.known_to(Sandbox::builder()).allow("GET api.test")).await;
        let mut kept = Kept::open(&sandbox).await;
        assert_eq!([kept.ask("/events").await, kept.ask("read").await], ["200", "9"]);
        sandbox.allow(format!("{{rule: api.test, limit: {{{limit}}}}}")).await.unwrap();
        sandbox.revoke("GET api.test").await.unwrap();
        assert_eq!(statuses(&sandbox, "https://api.test/next").await, "204");
        assert_eq!(kept.ask("read").await, if is_cut { "closed" } else { "10" });
    }
}

#[tokio::test]
async fn an_inspected_connection_meets_each_change_at_its_next_request() {
    let server = Server::start("api.test", 443);
    let sandbox = boot(with_token_for(&server).allow("GET api.test/a")).await;
    let mut kept = Kept::open(&sandbox).await;
    assert_eq!(kept.ask("/a").await, "200");
    sandbox.allow("GET api.test/b").await.unwrap();
    sandbox.rotate_secret("TOKEN", "second-value").await.unwrap();
    assert_eq!(kept.ask("/b").await, "200");
    assert!(server.received()[1].headers.contains("second-value"));
    sandbox.remove_secret("TOKEN").await.unwrap();
    assert_eq!((kept.ask("/a").await, server.received().len()), ("403".into(), 2));
    assert_eq!(sh(&sandbox, "echo \"[$TOKEN]\"; curl -s https://api.test/a").await, "[]\nok\n");
}

#[tokio::test]
async fn a_stream_in_flight_is_cut_only_by_a_change_that_concerns_it() {
    let site = Site::new("api.test");
    for (change, expected) in [(0, "10"), (1, "closed"), (2, "closed")] {
        let _server = Daemon::python(&site, 443, include_str!("programs/slow_server.py"));
        let sandbox = boot(with_token_for(&site).allow("api.test")).await;
        let mut kept = Kept::open(&sandbox).await;
        assert_eq!([kept.ask("/events").await, kept.ask("read").await], ["200", "9"]);
        match change {
            0 => sandbox.deny("api.test/other").await,
            1 => sandbox.deny("api.test/events").await,
            _ => sandbox.remove_secret("TOKEN").await,
        }
        .unwrap();
        assert_eq!(statuses(&sandbox, "https://api.test/next").await, "204");
        assert_eq!(kept.ask("read").await, expected);
    }
}

#[tokio::test]
async fn old_values_stay_masked_and_no_change_widens_by_accident() {
    let site = Site::new("api.test");
    let _nginx = Daemon::nginx(&site, "");
    site.write("www/kept", TOKEN);
    let sandbox = boot(with_token_for(&site).allow("GET api.test/kept")).await;
    let placeholder = sh(&sandbox, "printf $TOKEN").await;
    sandbox.rotate_secret("TOKEN", "second-value").await.unwrap();
    assert_eq!(sh(&sandbox, "curl -s https://api.test/kept; printf $TOKEN").await, placeholder.repeat(2));
    sandbox.revoke("GET api.test/kept").await.unwrap();
    assert_eq!(statuses(&sandbox, "https://api.test/kept").await, "403");

    sandbox.remove_secret("TOKEN").await.unwrap();
    sandbox.add_secret(Secret::new("LATE", "late-value").host("api.test")).await.unwrap();
    assert_eq!(sh(&sandbox, "curl -s https://api.test/kept").await, placeholder);
    sandbox.add_secret(Secret::new("PORT", "port-value").host("api.test:8443")).await.unwrap();
    assert_eq!(statuses(&sandbox, "https://api.test:8443/").await, "000");
    sandbox.remove_secret("PORT").await.unwrap();
    let refused = [
        sandbox.add_secret(Secret::new("LATE", "again").host("other.test")).await,
        sandbox.rotate_secret("LATE", "two\nlines").await,
        sandbox.rotate_secret("TOKEN", "gone").await,
        sandbox.revoke("never.test").await,
        sandbox.allow("a.*.test").await,
    ];
    let (argument, rule) = (ErrorCode::InvalidArgument, ErrorCode::InvalidRule);
    assert_eq!(
        refused.map(|result| result.unwrap_err().code()),
        [argument, argument, ErrorCode::SecretMissing, rule, rule]
    );
    sandbox.remove_secret("LATE").await.unwrap();
    assert_eq!(statuses(&sandbox, "https://api.test/kept http://other.test/").await, "403 403");
}
