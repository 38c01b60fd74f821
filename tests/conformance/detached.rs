//! Sandboxes that outlive their maker.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant, UNIX_EPOCH};

use cloche_tests::processes::Process;
use cloche_tests::{Home, Server, TOKEN, eventually, noise, on_host_kernel, outcome, scaled};
use rustix::process::Signal;

use crate::network::CURL;

/// What a server in the guest says on this address.
fn said_at(address: &str) -> String {
    let mut said = String::new();
    let _ = TcpStream::connect(address)
        .and_then(|mut server| server.write_all(b"\n").and_then(|()| server.read_to_string(&mut said)));
    said
}

#[test]
fn one_supervisor_serves_it_until_it_is_removed_and_then_nothing_remains() {
    let (home, disk) = (Home::default(), if on_host_kernel() { "" } else { "--disk 4G" });
    home.ok(
        &format!("create --name dev -p 0:8000 {disk} -- busybox nc -ll -p 8000 -e sh -c"),
        &["read line; echo hello"],
    );
    let (family, listed) = (home.family("dev"), home.json("ls"));
    let address = listed[0]["ports"][0].as_str().unwrap().strip_suffix(":8000").unwrap().to_owned();
    eventually("the server", || said_at(&address) == "hello\n");
    let later = home.ok("publish dev 0:8000", &[]);
    assert_eq!(said_at(later.trim()), "hello\n");
    home.ok("unpublish dev", &[later.trim().rsplit(':').next().unwrap()]);
    TcpListener::bind(later.trim()).unwrap();

    assert_eq!(outcome(home.command("exec dev -- sh -c", &["exit 7"]).output()).0, 7);
    assert!(home.refused("exec nobody -- true", &[]).contains("there is no sandbox `nobody`"));
    assert!(home.json("stats dev")[0]["disk_bytes"].as_u64().unwrap() < 64 << 20);
    assert_eq!((home.family("dev").supervisor.0, said_at(&address)), (family.supervisor.0, "hello\n".into()));
    home.ok("rm dev", &[]);
    assert!(family.is_gone() && home.path("data/sandboxes").read_dir().unwrap().next().is_none());
    TcpListener::bind(address).unwrap();
}

#[test]
fn a_start_brings_back_the_disk_the_rules_and_the_placeholder_and_reads_the_secret_again() {
    let (home, server) = (Home::default(), Server::start("api.test", 0));
    let (flags, rule) = (server.secret_flags().join(" "), format!("{}/closed", server.host()));
    home.ok(&format!("create --name dev {flags}"), &[]);
    let ask = format!(
        "for path in open closed; do {CURL} --cacert /root/ca -H \"X-Key: $(cat /root/key)\" -o /dev/null -w '%{{http_code}} ' {}/$path; done",
        server.url()
    );
    home.ok("deny dev", &[&rule]);
    let prepare = "echo $TOKEN >/root/key; cp $SSL_CERT_FILE /root/ca; echo app:x:77:77::/:/bin/sh >>/etc/passwd; rmdir /var/log; touch /var/log";
    assert_eq!(home.sh("dev", &format!("{prepare}; {ask}")), "200 403 ");
    home.ok("stop dev", &[]);
    assert!(home.refused("exec dev -- true", &[]).contains("cloche start dev"));
    assert_eq!(outcome(home.command("start dev", &[]).env_remove("TOKEN").output()).0, 125);
    assert_eq!(outcome(home.command("start dev", &[]).env("TOKEN", "second-value").output()).0, 0);

    assert_eq!(home.sh("dev", &format!("id -u app; {ask}")), "77\n200 403 ");
    let keys = server.received().into_iter().zip([TOKEN, "second-value"]);
    assert_eq!(keys.filter(|(request, key)| request.headers.contains(key)).count(), 2);
    assert_eq!(home.ok("log dev --denied", &[]).lines().count(), 2);
    let holders = |text| home.script(&format!("grep -srlF --exclude=disk {text} data"));
    assert_eq!((holders(TOKEN), holders(&rule).is_empty()), (String::new(), false));
}

#[test]
fn a_stuck_one_holds_up_nothing_and_the_other_keeps_time() {
    let home = Home::default();
    ["stuck", "sound"].iter().for_each(|name| drop(home.ok("create --name", &[name])));
    let (stuck, sound) = (home.family("stuck"), home.family("sound"));
    stuck.supervisor.signal(Signal::STOP);
    assert_eq!(home.json("ls").as_array().unwrap().len(), 2);
    home.ok("rm stuck", &[]);
    assert!(stuck.is_gone());

    if on_host_kernel() {
        assert!(home.refused("pause sound", &[]).contains("cannot pause"));
    } else {
        // As after a sleep of the host's, which the guest's clock does not count.
        home.sh("sound", "date -s @$(($(date +%s) - 60))");
        home.ok("pause sound", &[]);
        assert!(
            home.state("sound") == "paused"
                && home.refused("exec sound -- true", &[]).contains("cloche resume sound")
        );
        assert!(sound.engine.status("State").starts_with('T'));
        home.ok("resume sound", &[]);
    }
    sound.engine.signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(3));
    sound.engine.signal(Signal::CONT);
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, guests) = (now(), home.sh("sound", "date +%s").trim().parse().unwrap());
    assert!((before - 2..=now() + 2).contains(&guests), "{guests} is not {before}");
}

/// Each round starts an operation, and kills the client, the supervisor or the engine some way into it.
#[test]
fn no_kill_loses_a_write_that_was_acknowledged_or_leaves_an_orphan() {
    let home = Home::default();
    let start = Instant::now();
    home.ok("create --name dev", &[]);
    let (longest, mut acknowledged) = (start.elapsed(), String::new());
    let operations = [
        "exec",
        "create --name new",
        "stop dev",
        "start dev",
        "snapshot create dev snap --disk-only",
        "fork dev new --disk-only",
        "rm new",
    ];
    for (round, dice) in noise(4 * scaled(42).max(4)).chunks(4).enumerate() {
        let (operation, victim) = (operations[round % operations.len()], dice[0] % 3);
        home.sh("dev", &format!("echo {round} >>/root/written"));
        acknowledged += &format!("{round}\n");
        let family = home.family("dev");
        match operation {
            "start dev" => drop(home.ok("stop dev", &[])),
            "rm new" => drop(home.ok("create --name new", &[])),
            _ => {}
        }
        let mut client = match operation {
            "exec" => home.command("exec dev -- sh -c", &["while :; do date >/root/busy; done"]),
            words => home.command(words, &[]),
        }
        .spawn()
        .unwrap();
        std::thread::sleep(longest * u32::from(dice[1]) / 255);
        let victim = [Process(client.id()), family.supervisor, family.engine][usize::from(victim)];
        if victim.is_alive() {
            victim.try_signal(Signal::KILL);
        }
        client.wait().unwrap();

        let context = format!("round {round}, {operation}, {dice:?}");
        eventually(&context, || {
            outcome(home.command("start dev", &[]).output()).0 == 0
                && outcome(home.command("exec dev true", &[]).output()).0 == 0
        });
        assert_eq!(home.sh("dev", "cat /root/written"), acknowledged, "{context}");
        if home.json("snapshot ls")[0].is_object() {
            assert_eq!(home.ok("run --from snap -- cat /root/written", &[]), acknowledged, "{context}");
            home.ok("snapshot rm snap", &[]);
        }
        // Whatever became of it, what is listed can be started, and the name can be used again.
        if home.json("ls")[1].is_object() {
            home.ok("start new", &[]);
        } else if operation.contains("new") {
            home.ok("create --name new", &[]);
        }
        home.command("rm new", &[]).output().unwrap();
    }
    home.ok("rm dev", &[]);
    home.ok("prune", &[]);
    eventually("no process", || home.processes().is_empty());
    assert_eq!(home.script("find data/sandboxes data/snapshots -mindepth 1 2>/dev/null"), "");
}
