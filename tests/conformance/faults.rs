use std::time::Duration;

use cloche::{ErrorCode, Sandbox};
use cloche_tests::processes::Family;
use cloche_tests::{NO_FLAGS, eventually, outcome, run, sh};

use crate::boot;

#[test]
fn a_panic_is_an_error_with_the_console_as_text() {
    let script = r"printf '<0>\033[2Jlast words\n' >/dev/kmsg; printf '\033[31mred\n' >/dev/console; sleep 1
        echo c >/proc/sysrq-trigger";
    let (code, _, stderr) = outcome(run(NO_FLAGS, script).output());
    assert_eq!(code, 125, "{stderr}");
    assert!(
        stderr.starts_with("error: the guest's kernel panicked") && stderr.contains("sysrq triggered crash"),
        "{stderr}"
    );
    assert!(!stderr.contains('\x1b'));
}

#[tokio::test]
async fn running_out_of_memory_is_named_and_the_sandbox_goes_on() {
    let sandbox = boot(Sandbox::builder().memory_mib(128)).await;
    let status = sandbox.exec(["tail", "/dev/zero"]).await.unwrap().status;
    let error = status.out_of_memory().unwrap_or_else(|| panic!("{status:?}"));
    assert_eq!((status.code(), error.code()), (137, ErrorCode::OutOfMemory));
    assert!(error.console().unwrap().contains("Out of memory: Killed process"), "{error:?}");
    assert_eq!(sh(&sandbox, "head -c 10M /dev/zero | tail | wc -c").await, "10485760\n");
}

#[tokio::test]
async fn a_guest_that_stops_answering_is_ended() {
    let sandbox = boot(Sandbox::builder().memory_mib(303).guest_timeout(Duration::from_secs(20))).await;
    let family = Family::with_memory(303);
    assert_eq!(sh(&sandbox, "sleep 6; echo quiet is fine").await, "quiet is fine\n");
    let freeze_agent =
        "cd /sys/fs/cgroup; mkdir ice; echo 1 >ice/cgroup.procs; echo 1 >ice/cgroup.freeze; sleep 999";
    let error = sandbox.exec(["sh", "-c", freeze_agent]).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::GuestUnresponsive);
    assert!(error.to_string().contains("within 20s"));
    eventually("the end", || family.is_gone());
    assert_eq!(sandbox.exec(["true"]).await.unwrap_err(), error);
}

#[tokio::test]
async fn a_guest_that_does_not_boot_in_time_is_ended() {
    let error = Sandbox::builder().guest_timeout(Duration::from_millis(5)).create().await.unwrap_err();
    assert_eq!(error.to_string(), "the guest did not start within 5ms, so it was ended");
}

#[tokio::test]
async fn a_guest_that_writes_nonsense_to_its_port_is_ended() {
    let script = "import ctypes, os, time\n\
        port = next(int(n) for n in os.listdir('/proc/1/fd') if 'vport' in os.readlink('/proc/1/fd/' + n))\n\
        os.write(ctypes.CDLL(None).syscall(438, os.pidfd_open(1), port, 0), b'\\xff' * 8)\n\
        time.sleep(999)";
    let mut sandbox = boot(Sandbox::builder()).await;
    let error = sandbox.exec(["/usr/bin/python3", "-c", script]).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::GuestMisbehaved, "{error:?}");
    assert_eq!(sandbox.close().await, Err(error));
}
