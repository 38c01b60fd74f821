//! A program of its own, as it counts all that its process holds.

use cloche::Sandbox;
use cloche_tests::processes::Process;

#[tokio::test]
async fn a_thousand_sandboxes_leak_nothing() {
    let me = Process(std::process::id());
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let kibibytes = || me.status("VmRSS").trim_end_matches(" kB").parse::<i64>().unwrap();
    cycles(10).await;
    let before = (descriptors(), kibibytes());
    cycles(250).await;
    assert_eq!((descriptors(), me.children().len()), (before.0, 0));
    assert!(kibibytes() - before.1 < 5 << 10, "from {} to {} KiB", before.1, kibibytes());
}

async fn cycles(in_each_task: usize) {
    let task = async move || {
        for _ in 0..in_each_task {
            let mut sandbox = Sandbox::builder().create().await.unwrap();
            assert!(sandbox.exec(["true"]).await.unwrap().status.success());
            sandbox.close().await.unwrap();
        }
    };
    tokio::join!(task(), task(), task(), task());
    // The last link's writer ends at its next turn.
    tokio::time::sleep(std::time::Duration::from_millis(10)).await;
}
