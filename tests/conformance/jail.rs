use std::fs;
use std::process::{Command, Stdio};

use cloche::{Jail, Sandbox};
use cloche_tests::processes::Family;
use cloche_tests::{foreign_root, on_host_kernel, outcome, program, sh, skip};

use crate::boot;

#[tokio::test]
async fn the_engine_is_confined() {
    let sandbox = boot(Sandbox::builder()).await;
    assert_eq!(sandbox.info().jail, Jail::Full);
    let engine = Family::of(&sandbox).engine;

    for namespace in ["user", "mnt", "pid", "net", "ipc", "uts"] {
        let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/{namespace}")).unwrap();
        assert_ne!(of("self"), of(&engine.0.to_string()));
    }
    assert_eq!([engine.status("NoNewPrivs"), engine.status("Seccomp")], ["1", "2"]);
    for set in ["CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert_eq!(engine.status(set), "0000000000000000");
    }
    assert!(
        ["Uid", "Gid", "Groups"].iter().all(|ids| !engine.status(ids).split_whitespace().any(|id| id == "0"))
    );
    if on_host_kernel() {
        return;
    }
    assert!(!engine.read("net/fib_trie").contains("LOCAL"), "it has no address, not even on loopback");

    let mounts = engine.read("mounts");
    assert!(mounts.contains(" /usr "));
    for mount in mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
        assert!(["/", "/proc", "/dev/kvm"].contains(&mount[1]) || mount[1].starts_with("/usr"), "{mounts}");
        assert!(mount[3].starts_with("ro"), "{mounts}");
    }
}

#[tokio::test]
async fn the_guest_has_the_hosts_usr_and_cannot_change_it() {
    if foreign_root().is_some() {
        skip!("this guest cannot run the `host` image");
    }
    let private = tempfile::NamedTempFile::new().unwrap();
    let sandbox = boot(Sandbox::builder().env("PRIVATE", private.path())).await;
    let script = "test ! -e $PRIVATE -a ! -e /etc/shadow && stat -c %U /usr/bin/env
        echo mine >/usr/cloche-probe && cat /usr/cloche-probe
        mount -o remount,rw /run/cloche/host
        touch /run/cloche/host/cloche-probe 2>/dev/null || echo refused";
    let expected = if on_host_kernel() { "nobody\nrefused\n" } else { "root\nmine\nrefused\n" };
    assert_eq!(sh(&sandbox, script).await, expected);
    assert!(!fs::exists("/usr/cloche-probe").unwrap());
}

#[tokio::test]
async fn a_command_on_the_hosts_kernel_reaches_nothing_of_the_host() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener};
    if !on_host_kernel() {
        skip!("a VM's commands have a kernel of their own");
    }
    let folder = tempfile::tempdir().unwrap();
    let name = folder.path().join("socket");
    let abstract_name = SocketAddr::from_abstract_name(name.to_str().unwrap()).unwrap();
    let _listeners = [UnixListener::bind(&name).unwrap(), UnixListener::bind_addr(&abstract_name).unwrap()];
    let command = [
        "/usr/bin/python3",
        "-c",
        include_str!("reach.py"),
        name.to_str().unwrap(),
        &std::process::id().to_string(),
    ];
    let outside = outcome(Command::new(command[0]).args(&command[1..]).output());
    assert_eq!(
        outside.1, "socket abstract process parent cmdline set-id namespace own-socket\n",
        "{}",
        outside.2
    );
    let inside = boot(Sandbox::builder()).await.exec(command).await.unwrap();
    assert_eq!(inside.stdout_text(), "own-socket\n", "{}", inside.stderr_text());
}

#[test]
fn a_mount_inside_usr_is_part_of_the_image() {
    if foreign_root().is_some() {
        skip!("this guest cannot run the `host` image");
    }
    let script = r#"mount -t tmpfs tmpfs /usr/local && echo inner >/usr/local/file && "$0" run -- cat /usr/local/file"#;
    let (_, stdout, stderr) =
        outcome(Command::new("unshare").args(["-rm", "sh", "-c", script]).arg(program("cloche")).output());
    assert_eq!(stdout, "inner\n", "{stderr}");
}

#[test]
fn without_user_namespaces_the_jail_is_reduced_and_says_so() {
    // The limit is the new namespace's own, not this machine's.
    let script = r#"echo 0 >/proc/sys/user/max_user_namespaces && "$0" run -- echo ran && "$0" doctor"#;
    let (code, stdout, stderr) =
        outcome(Command::new("unshare").args(["-r", "sh", "-c", script]).arg(program("cloche")).output());
    if on_host_kernel() {
        assert_eq!((code, stdout.as_str()), (125, ""));
        return assert!(stderr.contains("sysctl -w user.max_user_namespaces="), "{stderr}");
    }
    assert_eq!(code, 0, "{stdout}{stderr}");
    let script = r#"echo 0 >/proc/sys/user/max_user_namespaces && "$0" run -v /usr/share:/mnt -- echo ran"#;
    let refused =
        outcome(Command::new("unshare").args(["-r", "sh", "-c", script]).arg(program("cloche")).output());
    assert!(refused.0 == 125 && refused.2.contains("live folders need namespaces"), "{refused:?}");
    assert!(
        stdout.starts_with("ran\n") && stdout.contains("sysctl -w user.max_user_namespaces="),
        "{stdout}"
    );
    assert!(stderr.contains("jail: reduced"), "{stderr}");
}

#[test]
fn without_landlock_an_engine_gets_nothing_by_which_to_write_a_shared_file() {
    let cloche = |flags: &[&str]| {
        let mut command = Command::new("/usr/bin/python3");
        command.args(["-c", include_str!("without_landlock.py")]).arg(program("cloche"));
        command.args(["run", "--guest-timeout=2m"]).args(flags).args(["sh", "-c", "echo ran; cat"]);
        command
    };
    let home = cloche_tests::Home::default();
    let folder = home.path("folder");
    fs::create_dir(&folder).unwrap();
    let (code, _, stderr) = outcome(cloche(&[&format!("-v{}:/mnt:rw", folder.display())]).output());
    assert!(code == 125 && stderr.contains("no Landlock"), "{stderr}");
    if on_host_kernel() {
        return;
    }
    let mut reading = cloche(&[&format!("-v{}:/mnt", folder.display())]);
    let mut child = reading.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    cloche_tests::read_until(child.stdout.as_mut().unwrap(), "ran");
    let open = Family::below(&child).engine.descriptors();
    assert!(!open.is_empty() && !open.iter().any(|path| path.ends_with("cloche-kernel")), "{open:?}");
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_user_who_may_not_open_kvm_is_told_how_and_gets_no_other_engine() {
    use std::os::unix::fs::MetadataExt;
    use std::os::unix::process::CommandExt;
    let is_krun = std::env::var("CLOCHE_ENGINE").is_ok_and(|engine| engine == "krun");
    if !is_krun || !rustix::process::getuid().is_root() || fs::metadata("/dev/kvm").unwrap().mode() & 6 != 0 {
        skip!("it needs krun, root, and a /dev/kvm that is not open to all");
    }
    let (code, stdout, stderr) =
        outcome(cloche_tests::run(cloche_tests::NO_FLAGS, "echo ran").uid(4321).gid(4321).output());
    assert_eq!((code, stdout.as_str()), (125, ""));
    assert!(stderr.contains("you may not open /dev/kvm") && stderr.contains("$USER"), "{stderr}");
}
