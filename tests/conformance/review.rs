//! A workspace that is a copy.

use std::fs;
use std::path::Path;

use cloche::{Mount, Sandbox, Standing, Workspace};
use cloche_tests::image::Layer;
use cloche_tests::{Site, on_host_kernel, sh};

use crate::boot;

fn listing(folder: &Path) -> String {
    let script = "find . -mindepth 1 | sort | while read -r path; do stat -c '%N %A' $path; [ -f $path ] && cat $path; done";
    cloche_tests::outcome(std::process::Command::new("sh").args(["-c", script]).current_dir(folder).output())
        .1
}

#[tokio::test]
async fn changes_wait_for_apply_and_can_be_undone() {
    let site = Site::new("unused.test");
    for name in
        ["kept", "edited", "tool", "old/a", "old/deep/b", "moved/c", "becomes-folder", ".env", "keys/K.PEM"]
    {
        site.write(&format!("work/{name}"), format!("{name}\n"));
    }
    let (work, image) =
        (site.path("work"), Layer::usual().save(&site.path("image"), serde_json::json!({"User": "app"})));
    let before = listing(&work);
    let builder =
        Sandbox::builder().image(image).workspace(Workspace::review(&work).hide([".env", "**/*.pem"]));
    let mut sandbox =
        boot(builder.mount(Mount::new(site.ca(), work.join("mounted").to_str().unwrap()))).await;
    let script = "set -e; test ! -e .env; test ! -e keys/K.PEM; touch kept; echo first >edited; echo second >edited; cp edited copy; cmp edited copy
        chmod +x tool; rm -r old becomes-folder; echo now >old; mkdir becomes-folder; ln -s ../kept becomes-folder/link; mv moved renamed
        echo mine >.env; echo x >.EnvRC; ln -s /etc/passwd out; ln -s . self; ln -s self/../.. sly; mkfifo pipe
        (while :; do echo more >>busy; done) >/dev/null 2>&1 & until [ -s busy ]; do :; done";
    sh(&sandbox, script).await;
    let set_id = sandbox.exec(["sh", "-c", "echo >set-id && chmod u+s set-id || rm set-id"]).await.unwrap();
    sandbox.close().await.unwrap();
    assert!(set_id.status.success() && listing(&work) == before);

    let set = sandbox.change_set().unwrap();
    let left_out =
        set.changes().unwrap().into_iter().filter(|change| matches!(change.standing, Standing::LeftOut(_)));
    let expected = [".EnvRC", ".env", "out", "pipe", "set-id", "sly"]
        .into_iter()
        .filter(|name| !(on_host_kernel() && *name == "set-id"));
    assert_eq!(
        left_out.map(|change| change.path.display().to_string()).collect::<Vec<_>>(),
        expected.collect::<Vec<_>>()
    );
    assert_eq!(cloche::apply(set, &[]).unwrap().conflicts, [] as [&Path; 0]);
    let read = |name| fs::read_to_string(work.join(name)).unwrap();
    assert_eq!(
        ["copy", "old", "renamed/c", "becomes-folder/link", ".env"].map(read),
        ["second\n", "now\n", "moved/c\n", "kept\n", ".env\n"]
    );
    let after = listing(&work);
    assert!(
        after.contains("'./tool' -rwx")
            && ["./moved", "./mounted", "./out", "./sly", "set-id"].iter().all(|gone| !after.contains(gone)),
        "{after}"
    );
    assert_eq!(cloche::apply(set, &[]).unwrap().changed, 0);
    set.undo(&[]).unwrap();
    assert_eq!(listing(&work), before);
}

#[tokio::test]
async fn removing_everything_leaves_the_hosts_folder_and_a_read_only_copy_refuses_it() {
    let site = Site::new("unused.test");
    let work = site.write("work/sub/precious", "uncommitted").parent().unwrap().parent().unwrap().to_owned();
    for (workspace, left, changes) in
        [(Workspace::review(&work), "", Some(2)), (Workspace::read_only(&work), "precious\n", None)]
    {
        let mut sandbox = boot(Sandbox::builder().workspace(workspace)).await;
        assert_eq!(sh(&sandbox, "rm -rf $PWD 2>/dev/null; ls sub 2>/dev/null || true").await, left);
        sandbox.close().await.unwrap();
        assert_eq!(
            (site.read("work/sub/precious"), sandbox.change_set().map(|set| set.changes().unwrap().len())),
            ("uncommitted".into(), changes)
        );
    }
}
