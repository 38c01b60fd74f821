//! What a detached sandbox wrote is kept, and its owner stays in charge, whatever the guest does.

use cloche_tests::{Home, eventually};

const REPOSITORY: &str = "mkdir work; cd work; git init -q; echo 0 >f; git add f
    git -c user.name=a -c user.email=a@a.test commit -qm first; cloche create --name dev -w . >/dev/null";
const COMMIT: &str = "git add -A; git -c user.name=a -c user.email=a@a.test commit -qm more";

#[test]
fn each_write_that_was_acknowledged_during_a_stop_is_in_its_change_set() {
    let script = format!(
        "{REPOSITORY}; cloche exec dev -- sh -c 'head -c 20M /dev/urandom >big; {COMMIT}'
        (i=0; while test ! -e ../end; do i=$((i + 1)); cloche exec dev -- touch ack$i 2>/dev/null && echo ack$i; done >../acknowledged) &
        until test -s ../acknowledged; do sleep 0.05; done; cloche stop dev 2>/dev/null; touch ../end; wait
        cloche rm dev 2>/dev/null; cloche apply 2>/dev/null; xargs ls <../acknowledged >/dev/null && echo all"
    );
    assert_eq!(Home::default().script(&script), "all\n");
}

#[test]
fn a_tree_of_any_depth_is_removed() {
    let script = "cloche create --name dev; cloche exec dev -- python3 -c 'import os\nos.chdir(\"/root\")
for level in range(3000): os.mkdir(\"d\"); os.symlink(\"/etc\", \"link\"); os.chdir(\"d\")'
        cloche stop dev; cloche stats dev >/dev/null; cloche snapshot create dev snap 2>&1 | grep -c '^error.*deep'
        ulimit -n 128; cloche rm dev; ls -A data/sandboxes data/snapshots | wc -w";
    assert_eq!(Home::default().script(script), "dev\n1\n2\n");
}

#[test]
fn a_guest_that_makes_its_git_hang_holds_up_no_deny() {
    let home = Home::default();
    home.script(&format!(
        "{REPOSITORY}; cloche exec dev -- sh -c 'echo 1 >f; {COMMIT}; mkfifo .git/packed-refs'"
    ));
    let mut diff = home.command("diff dev", &[]).spawn().unwrap();
    eventually("git to hang", || home.sh("dev", "pgrep -cf 'git .*show-re[f] --heads'; true") != "0\n");
    home.ok("deny dev api.test", &[]);
    assert!(diff.try_wait().unwrap().is_none());
    home.sh("dev", "exec 3<>.git/packed-refs; rm .git/packed-refs");
    assert!(diff.wait().unwrap().success());
    assert_eq!(home.json("inspect dev")["deny"][0], "api.test");
}

#[test]
fn a_main_command_that_the_guest_removed_locks_nothing_in() {
    let script = "mkdir work; cd work; printf '#!/bin/sh\\nexec sleep 999' >serve; chmod +x serve; cloche create --name dev -w . -- ./serve
        cloche exec dev -- sh -c 'rm serve; echo work >f'; cloche stop --force dev
        for words in 'fork dev copy' 'start dev'; do cloche $words 2>&1 | grep -c 'main command did not start'; done
        cloche exec copy cat f; cloche rm dev 2>/dev/null; cloche apply 2>/dev/null; cat f";
    assert_eq!(Home::default().script(script), "dev\n1\n1\nwork\nwork\n");
}

#[test]
fn apply_by_name_writes_only_what_was_shown() {
    let script = format!(
        "{REPOSITORY}; cloche exec dev -- sh -c 'echo 3 >f'; cloche diff dev | tail -n1; cloche exec dev -- sh -c 'echo 4 >f'
        cloche stop dev 2>/dev/null; cloche apply dev 2>&1 | head -n1; cat f; cloche diff dev | tail -n1; cloche apply dev 2>/dev/null; cat f"
    );
    let refusal = "error: the sandbox `dev` made more changes after its last `diff`";
    assert_eq!(Home::default().script(&script), format!("+3\n{refusal}\n0\n+4\n4\n"));
}

#[test]
fn a_stop_needs_no_mount_or_link_and_a_start_that_fails_forgets_nothing() {
    let script = "mkdir work other gone; ln -s work link; cloche volume create cache; cloche create --name dev -w link -v gone:/gone -v cache:/cache
        cloche exec dev -- touch f; rmdir gone; ln -sfn other link; cloche stop dev 2>&1 | grep -o '1 change pending'
        cloche start dev 2>/dev/null; echo $?; cloche volume rm cache 2>&1 | grep -o 'stopped sandbox .dev.'
        cloche rm dev 2>/dev/null; cloche volume rm cache; cd work; cloche apply 2>/dev/null; ls";
    assert_eq!(Home::default().script(script), "dev\n1 change pending\n125\nstopped sandbox `dev`\nf\n");
}

#[test]
fn a_fork_starts_from_what_was_applied() {
    let script = format!(
        "{REPOSITORY}; step() {{ cloche exec $1 -- sh -c \"echo $2 >f\"; cloche diff $1 | tail -n2 | xargs; cloche apply $1 2>/dev/null; cat f; }}
        step dev 1; cloche fork dev copy &>/dev/null; cloche rm dev; cloche prune 2>/dev/null; step copy 2"
    );
    assert_eq!(Home::default().script(&script), "-0 +1\n1\n-1 +2\n2\n");
}

#[test]
fn rm_lets_a_process_finish_what_it_writes_to_the_host() {
    let script = "mkdir out; for force in --force ''; do
          cloche create --name dev -v out:/out:rw -- sh -c 'trap \"touch /out/done; exit\" TERM; touch /out/up; sleep 999 & wait' >/dev/null
          until rm out/up 2>/dev/null; do sleep 0.05; done; cloche rm $force dev; echo [$(ls out)]
        done";
    assert_eq!(Home::default().script(script), "[]\n[done]\n");
}
