use cloche::{Command, ErrorCode, Sandbox, SandboxBuilder};
use cloche_tests::processes::Family;
use cloche_tests::{Home, eventually, on_host_kernel, sh, skip};

use crate::boot;

/// `None` where the process engine has no cgroup, and so has refused. Root and the rig always have one.
async fn limited(builder: SandboxBuilder) -> Option<Sandbox> {
    let must_work = !on_host_kernel() || cloche_tests::in_rig() || rustix::process::getuid().is_root();
    match builder.create().await {
        Ok(sandbox) => Some(sandbox),
        Err(error) => {
            assert!(
                !must_work
                    && error.to_string().contains("limit cannot be enforced")
                    && error.hint().contains("Delegate"),
                "{error:?}"
            );
            None
        }
    }
}

#[tokio::test]
async fn running_out_of_memory_is_named_and_the_sandbox_goes_on() {
    let Some(sandbox) = limited(Sandbox::builder().memory_mib(128)).await else {
        skip!("no cgroup is delegated, and the limit was refused")
    };
    // Bounded, so that a limit that does not hold fails the test and spares the machine.
    let status = sandbox.exec(["sh", "-c", "head -c 200M /dev/zero | tail >/dev/null"]).await.unwrap().status;
    let error = status.out_of_memory().unwrap_or_else(|| panic!("{status:?}"));
    assert_eq!((status.code(), error.code()), (137, ErrorCode::OutOfMemory));
    assert!(
        on_host_kernel() || error.console().unwrap().contains("Out of memory: Killed process"),
        "{error:?}"
    );
    assert_eq!(sh(&sandbox, "head -c 10M /dev/zero | tail | wc -c").await, "10485760\n");
}

#[tokio::test]
async fn a_stop_is_gentle_even_when_no_process_can_start() {
    if !on_host_kernel() {
        skip!("it is about the process engine");
    } else if limited(Sandbox::builder().pids(4)).await.is_none() {
        skip!("no cgroup is delegated, and the limit was refused")
    }
    let home = Home::default();
    home.ok("create --name full --pids 4", &[]);
    let fill = "trap 'echo saved >/root/said; exit' TERM; sleep 99 & sleep 99 & sleep 99 & echo full; wait";
    home.ok("exec full --detach -- sh -c", &[fill]);
    eventually("the last process", || home.ok("logs full", &[]).contains("full"));
    assert!(!home.command("exec full -- true", &[]).output().unwrap().status.success());
    home.ok("stop full", &[]);
    home.ok("start full", &[]);
    assert_eq!(home.sh("full", "cat /root/said"), "saved\n");
}

#[tokio::test]
async fn a_vm_has_the_cpus_and_memory_that_were_asked_for_and_no_process_limit() {
    if on_host_kernel() {
        skip!("it is about VMs");
    }
    let sandbox = boot(Sandbox::builder().cpus(2).memory_mib(256)).await;
    assert_eq!(sh(&sandbox, "nproc").await, "2\n");
    let kibibytes: u32 = sh(&sandbox, "awk '/MemTotal/ { printf $2 }' /proc/meminfo").await.parse().unwrap();
    assert!((220 << 10..256 << 10).contains(&kibibytes), "{kibibytes}");
    assert!(Sandbox::builder().pids(10).create().await.unwrap_err().to_string().contains("cannot enforce"));
}

#[tokio::test]
async fn cgroups_hold_the_process_engine_and_go_with_it() {
    if !on_host_kernel() {
        skip!("it is about the process engine");
    }
    let Some(mut sandbox) = limited(Sandbox::builder().cpus(1).pids(10)).await else {
        skip!("no cgroup is delegated, and the limit was refused")
    };
    let start =
        |count: u32| Command::new(["sh", "-c", &format!("for i in $(seq {count}); do sleep 1 & done; wait")]);
    assert!(sandbox.exec(start(9)).await.unwrap().status.success());
    assert!(sandbox.exec(start(10)).await.unwrap().stderr_text().contains("fork"));

    let memberships = Family::of(&sandbox).engine.read("cgroup");
    let folder =
        |line: &str| format!("/sys/fs/cgroup/{}", line.split_once(':').unwrap().1.replacen(':', "", 1));
    let folders: Vec<_> = memberships.lines().filter(|line| line.contains("/cloche-")).map(folder).collect();
    let files = folders
        .iter()
        .flat_map(|folder| ["cpu.max", "cpu.cfs_quota_us"].map(|name| format!("{folder}/{name}")));
    assert!(
        files.flat_map(std::fs::read_to_string).any(|quota| quota.starts_with("100000")),
        "{memberships}"
    );
    sandbox.close().await.unwrap();
    assert!(!folders.iter().any(|folder| std::fs::exists(folder).unwrap()));
}
