use std::fs::File;
use std::io::Write;

use cloche::{Command, Event, Process, Sandbox, TerminalSize};
use cloche_tests::{read_until, run};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};
use tokio::io::AsyncWriteExt;

use crate::boot;

async fn expect(process: &mut Process, text: &str) {
    let mut seen = String::new();
    while !seen.contains(text) {
        let Ok(Event::Stdout(bytes)) = process.next().await else { panic!("no {text:?} in {seen:?}") };
        seen += &String::from_utf8_lossy(&bytes);
    }
}

#[tokio::test]
async fn bash_has_job_control_and_a_size() {
    let sandbox = boot(Sandbox::builder().user("1000").timeout(std::time::Duration::from_secs(200))).await;
    let bash = Command::new(["bash", "--norc"])
        .env("PS1", "prompt>")
        .terminal(TerminalSize { rows: 30, columns: 100 });
    let mut bash = sandbox.spawn(bash).await.unwrap();
    let (mut keys, control) = (bash.stdin().unwrap(), bash.control());
    let mut type_and_expect = async |typed: &str, shown: &str| {
        keys.write_all(typed.as_bytes()).await.unwrap();
        expect(&mut bash, shown).await;
    };
    type_and_expect("", "prompt>").await;
    type_and_expect("stty size </dev/tty\n", "30 100").await;
    control.resize(TerminalSize { rows: 41, columns: 123 });
    type_and_expect("stty size\n", "41 123").await;
    type_and_expect("sh -c 'echo job$((6*7)); exec cat'\n", "job42").await;
    type_and_expect("\x1a", "Stopped").await;
    type_and_expect("fg\nline\n", "line\r\n").await;
    control.kill();
    assert_eq!(bash.output().await.unwrap().exit_code(), 137);

    let cat = Command::new(["sh", "-c", "cat >file; wc -c <file"])
        .stdin("no line end")
        .terminal(TerminalSize::default());
    assert!(sandbox.exec(cat).await.unwrap().stdout_text().ends_with("11\r\n"));
    for reader in ["bash --norc", "cat; cat"] {
        let command = Command::new(["sh", "-c", reader]).terminal(TerminalSize::default());
        assert_eq!(sandbox.exec(command).await.unwrap().exit_code(), 0, "{reader}");
    }
}

#[test]
fn run_follows_its_terminal_and_restores_it() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut keyboard = File::from(openpt(flags).unwrap());
    unlockpt(&keyboard).unwrap();
    let terminal = File::from(ioctl_tiocgptpeer(&keyboard, flags).unwrap());
    let resize =
        |ws_row| tcsetwinsize(&terminal, Winsize { ws_row, ws_col: 90, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let is_cooked = || tcgetattr(&terminal).unwrap().local_modes.contains(LocalModes::ICANON);
    resize(20);

    let script = "trap 'stty size' WINCH; trap 'exit 5' INT; stty size; while :; do sleep 1; done";
    let mut child = run(&["-t"], script).stdin(terminal.try_clone().unwrap()).spawn().unwrap();
    let mut screen = child.stdout.take().unwrap();
    read_until(&mut screen, "20 90\r\n");
    assert!(!is_cooked());
    resize(33);
    cloche_tests::processes::Process(child.id()).signal(rustix::process::Signal::WINCH);
    read_until(&mut screen, "33 90\r\n");
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(5));
    assert!(is_cooked());
}
