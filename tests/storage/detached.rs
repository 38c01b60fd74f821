use std::time::Duration;

use cloche::{Command, Event, Sandbox, Sandboxes, TerminalSize};
use cloche_tests::{Home, eventually, skip};
use tokio::io::AsyncWriteExt;

#[test]
fn each_refusal_names_its_remedy() {
    let script = "cloche create --name dev; cloche create --name dev; cloche create --name ../x; cloche create --disk 1G
        cloche create --proxy http://user:word@proxy.test:1; cloche create -l =x; cloche create --name bad -- no-such-program
        cloche logs dev; cloche revoke dev api.test; cloche unpublish dev 80; cloche diff dev; cloche cp a b; cloche ls | cut -c1-12
        cloche stop dev; cloche allow dev api.test; echo '{\"version\": 2}' >data/sandboxes/dev/sandbox.json; cloche start dev
        echo { >data/sandboxes/dev/sandbox.json; cloche ls | cut -c1-12; cloche rm dev; cloche rm --force dev; cloche ls --json";
    insta::assert_snapshot!(Home::default().script(script));
}

#[test]
fn background_processes_outlive_their_clients_and_others_do_not() {
    let home = Home::default();
    home.ok("create --name dev", &[]);
    assert_eq!(
        home.ok(
            "exec -d --as job dev -- sh -c",
            &["echo out; echo err >&2; read line; echo got $line; exit 3"]
        ),
        "job\n"
    );
    let mut client =
        home.command("exec dev -- flock /tmp/lock sh -c", &["touch /tmp/begun; sleep 999"]).spawn().unwrap();
    home.sh("dev", "until test -e /tmp/begun; do sleep 0.05; done");
    client.kill().and_then(|()| client.wait()).unwrap();
    home.sh("dev", "flock -w 60 /tmp/lock true");
    let script = "cloche logs dev job 2>/dev/null; cloche exec -d --as job dev true; echo hi | cloche attach dev job 2>/dev/null; echo status $?
        cloche exec -d dev sleep 999; cloche kill dev 1; cloche ps dev | cut -c1-15";
    let refusal =
        "error: the background process `job` is still running\n\nhint: choose another name, or end that one";
    assert_eq!(
        home.script(script),
        format!("out\n{refusal}\nout\ngot hi\nstatus 3\n1\njob  exited 3  \n1    exited 137\n")
    );
}

#[tokio::test]
async fn a_terminal_is_attached_to_again_with_its_recent_output() {
    let mut first = Sandbox::builder()
        .detach(true)
        .name("terminal")
        .max_age(Duration::from_secs(120))
        .create()
        .await
        .unwrap();
    let shell = Command::new(["bash", "--norc"]).terminal(TerminalSize::default()).background("shell");
    let mut shell = first.spawn(shell).await.unwrap();
    shell.stdin().unwrap().write_all(b"kept=4; echo early $((kept + 1))\n").await.unwrap();
    first.close().await.unwrap();

    let mut shell = Sandbox::connect("terminal").await.map(|second| (second, String::new())).unwrap();
    let mut process = shell.0.attach("shell").await.unwrap();
    process.control().resize(TerminalSize { rows: 41, columns: 123 });
    process.stdin().unwrap().write_all(b"stty size; exit $kept\n").await.unwrap();
    let status = loop {
        match process.next().await.unwrap() {
            Event::Exited(status) => break status,
            Event::Stdout(bytes) | Event::Stderr(bytes) => shell.1 += &String::from_utf8_lossy(&bytes),
        }
    };
    assert!(status.code() == 4 && shell.1.contains("early 5") && shell.1.contains("41 123"), "{}", shell.1);
    Sandboxes::remove("terminal").await.unwrap();
}

#[test]
fn it_stops_when_idle_or_old_and_says_why() {
    let home = Home::default();
    home.ok("create --name busy --idle-timeout 1s -l team=a -- sleep 999", &[]);
    home.ok("create --name idle --idle-timeout 1s -l team=b", &[]);
    home.ok(
        "create --name old --max-age 2s -- sh -c",
        &["trap 'echo gently >/root/end; exit' TERM; sleep 999 & wait"],
    );
    eventually("two stops", || home.state("idle") == "stopped" && home.state("old") == "stopped");
    let reasons: Vec<_> =
        home.json("ls").as_array().unwrap().iter().map(|sandbox| sandbox["reason"].to_string()).collect();
    assert_eq!(reasons, ["null", "\"it was idle for too long\"", "\"it reached its maximum age\""]);
    assert_eq!(home.script("cloche ls -l team | wc -l; cloche ls -l team=b | cut -c1-4; cat data/sandboxes/old/disk/upper/root/end"), "2\nidle\ngently\n");
}

#[test]
fn cp_keeps_links_and_gives_files_to_the_sandboxs_user() {
    let script = "mkdir -p tree/folder; ln -s folder tree/link; ln -s nowhere tree/dangling; echo own >tree/file; chmod 600 tree/file
        cloche create --name dev -u 1000; cloche cp tree dev:/tmp/; cloche exec dev -- cat /tmp/tree/file
        cloche cp dev:/tmp/tree back; diff -r --no-dereference tree back && stat -c %a back/file; readlink back/link back/dangling";
    assert_eq!(Home::default().script(script), "dev\nown\n600\nfolder\nnowhere\n");
}

#[test]
fn a_workspace_can_be_applied_again_and_again() {
    let script = "mkdir work; cd work; echo 1 >a; echo 1 >b; echo 1 >c; cloche create --name dev -w .; cloche apply dev
        step() { cloche exec dev -- sh -c \"$1\"; cloche diff dev | grep -E '^(added|modified|removed)'; cloche apply dev; cloche prune 2>/dev/null; grep -r '' . | sort | xargs; }
        step 'echo 2 >a; echo 2 >b; rm c; mkdir d; echo 2 >d/e'; step 'echo 3 >a'; step 'echo 1 >a; echo 1 >c; rm -r d'
        echo mine >b; step 'echo 4 >b'; cloche diff dev >/dev/null; cloche changes ls | wc -l
        cloche exec dev -- sh -c 'echo 5 >f'; cloche stop --force dev; cloche rm dev; cloche start dev; cloche rm dev; cloche apply; cat f";
    insta::assert_snapshot!(Home::default().script(script));
}

#[test]
fn an_image_stays_while_a_sandbox_or_a_snapshot_has_it() {
    let home = Home::default();
    let image = cloche_tests::image::Layer::usual().save(&home.path("image"), serde_json::json!({}));
    let script = format!(
        "cloche image import {image} small >/dev/null; cloche create --name dev -i small; cloche stop dev; cloche snapshot create dev snap
        cloche image rm small; cloche prune; cloche start dev; cloche rm dev; cloche prune; cloche run --from snap -- /busybox echo runs
        cloche snapshot rm snap; cloche prune; echo images $(cloche image ls | wc -l)"
    );
    let said = home.script(&script);
    assert!(said.contains("\nruns\n") && !said.contains("error") && said.ends_with("images 0\n"), "{said}");
}

#[test]
fn a_full_disk_loses_no_sandbox() {
    if !rustix::process::geteuid().is_root() {
        skip!("only root can mount a small disk that a supervisor shares");
    }
    let script = "mkdir data; unshare --mount bash -c 'mount -t tmpfs -o size=16M none data; cloche create --name dev
        cloche exec dev -- sh -c \"echo kept >/root/file\"; cat /dev/zero >data/filler 2>/dev/null
        for words in \"snapshot create dev snap --disk-only\" \"create --name new\" \"deny dev api.test\"; do cloche $words 2>&1 | grep -c \"No space\"; done
        cloche stop dev 2>/dev/null; cloche ls | cut -c1-12; cloche snapshot ls; rm data/filler; cloche start dev; cloche exec dev cat /root/file; cloche rm dev'";
    assert_eq!(Home::default().script(script), "dev\n1\n1\n1\ndev  stopped\nkept\n");
}

#[test]
fn another_user_reaches_none_of_it() {
    if !rustix::process::geteuid().is_root() {
        skip!("only root can act as two users");
    }
    let script = "umask 0; cloche create --name dev; cloche snapshot create dev snap --disk-only; cloche snapshot export snap file
        pid=$(cloche inspect dev | grep -oP 'pid\": *\\K\\d+'); warden=$(pgrep -P $pid); engine=$(pgrep -P $warden)
        for as in 'setpriv --reuid=4322 --regid=4322 --clear-groups' ''; do
          for path in data/sandboxes/dev/{control,disk/upper,authority} data/snapshots/snap/disk /proc/{$pid,$warden,$engine}/{fd/0,root/etc}; do $as stat -L $path >/dev/null 2>&1; echo -n $?; done
          $as cat file >/dev/null 2>&1; echo -n $?; $as cloche exec dev true 2>/dev/null; echo \" $?\"
        done";
    assert_eq!(Home::default().script(script), "dev\n11111111111 125\n00000000000 0\n");
}

#[test]
fn completions_know_the_commands() {
    let script = "source <(cloche completions bash); COMP_WORDS=(cloche snapshot ex); COMP_CWORD=2; _cloche cloche ex snapshot; echo ${COMPREPLY[@]}";
    assert_eq!(Home::default().script(script), "export\n");
}

#[test]
fn the_example_finds_its_sandbox_again() {
    let run = "example-long-lived dev 'echo >>~/runs; wc -l <~/runs'";
    assert_eq!(Home::default().script(&format!("{run}; {run}; cloche stop dev; {run}")), "1\n2\n3\n");
}

#[test]
fn a_file_describes_it_and_the_ceiling_binds_each_start_and_each_port() {
    let script = "export XDG_CONFIG_HOME=$PWD; mkdir cloche; limit() { echo \"ceiling: { network: { allow: [$1] }, ports: ['0:80'] }\" >cloche/policy.yaml; }
        echo '{ name: dev, labels: { a: 1 }, idle_timeout: 1m, max_age: 2m }' >p.yaml; limit api.test; cloche create -f p.yaml; cloche ls -l a=1 | wc -l
        cloche allow dev api.test; cloche publish dev 0:80 | cut -d: -f1; cloche publish dev 0:81 2>&1 | grep -o 'port 81'
        cloche snapshot create dev snap --disk-only; cloche stop dev; limit other.test; echo 'from: snap' >from.yaml
        for words in 'start dev' 'run -f from.yaml true'; do cloche $words 2>&1 | grep -c '^error.*ceiling.*api.test'; done
        limit api.test; cloche start dev 2>/dev/null && cloche run -f from.yaml echo within
        cloche policy compare from.yaml from.yaml >/dev/null; echo $?; cloche policy check from.yaml api.test:443 2>/dev/null; echo $?";
    assert_eq!(Home::default().script(script), "dev\n1\n127.0.0.1\nport 81\n1\n1\nwithin\n1\n2\n");
}

#[test]
fn a_withdrawn_port_stays_so_beside_another_for_the_same_of_the_guests() {
    let home = Home::default();
    home.ok("create --name dev -p 0:80 -p 127.0.0.2:0:80", &[]);
    let third = home.ok("publish dev 127.0.0.3:0:80", &[]);
    home.ok("unpublish dev", &[third.trim().rsplit(':').next().unwrap()]);
    home.ok("stop dev", &[]);
    home.ok("start dev", &[]);
    let ports = home.json("inspect dev")["ports"].to_string();
    assert_eq!([1, 2, 3].map(|last| ports.contains(&format!("127.0.0.{last}"))), [true, true, false]);
}

#[test]
fn a_copy_into_a_guest_brings_no_secret() {
    let script = "mkdir -p work/src; echo made-up-value >work/token; echo 'secrets: {A: {hosts: [a.test], from: {file: work/token}}}' >p.yaml
        cloche create --name dev -f p.yaml; for from in work work/token data work/src; do cloche cp $from dev:/to 2>&1 | grep -c 'would expose'; done
        cloche exec dev -- find /to";
    assert_eq!(Home::default().script(script), "dev\n1\n1\n1\n0\n/to\n");
}

#[test]
fn a_rules_long_form_is_kept_and_stays_revoked() {
    let (home, server) = (Home::default(), cloche_tests::Server::start("api.test", 443));
    let once = |path| format!("{{rule: api.test/{path}, limit: {{requests: 1}}}}");
    home.ok(&format!("create --name dev {}", server.flags().join(" ")), &["--allow", &once("a")]);
    home.ok("allow dev", &[&once("b"), &once("c")]);
    home.ok("revoke dev api.test/a", &[&once("c")]);
    assert_eq!(home.json("inspect dev")["allow"], serde_json::json!([once("b")]));
    let ask = "curl -s -w '%{http_code} ' -o /dev/null 'https://api.test/{a,b,b,c}'";
    assert_eq!(home.sh("dev", ask), "403 200 403 403 ");
    home.ok("snapshot create dev snap --disk-only", &[]);
    home.ok("stop dev", &[]);
    home.ok("start dev", &[]);
    assert_eq!(home.sh("dev", ask), "403 200 403 403 ");
    assert_eq!(home.ok("run --from snap", &["--allow", &once("a"), "sh", "-c", ask]), "200 200 403 403 ");
}
