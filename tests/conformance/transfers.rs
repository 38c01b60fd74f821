//! The guest's files, from the library.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use cloche::{ErrorCode, FileKind, Sandbox};
use cloche_tests::{noise, on_host_kernel, scaled, sh};

use crate::boot;

#[tokio::test]
async fn files_are_read_written_listed_and_copied_as_the_sandboxs_user() {
    let (sandbox, folder, bytes) =
        (boot(Sandbox::builder().user("1000")).await, tempfile::tempdir().unwrap(), noise(scaled(8 << 20)));
    let files = sandbox.files();
    files.write("new/bytes", &bytes).await.unwrap();
    assert!(files.read("/home/user/new/bytes").await.unwrap() == bytes);
    let failures = [
        files.read("absent").await,
        files.read("new").await,
        files.clone().size_limit(999).read("/dev/zero").await,
    ];
    assert_eq!(
        failures.map(|read| read.unwrap_err().code()),
        [ErrorCode::FileNotFound, ErrorCode::FileFailed, ErrorCode::LimitReached]
    );
    // On the host's kernel every file is the one user's.
    assert_eq!(files.write("/etc/own", &bytes).await.is_ok(), on_host_kernel());
    files.clone().user("root").write("/etc/own", "").await.unwrap();

    let (from, back) = (folder.path().join("from"), folder.path().join("back"));
    fs::create_dir_all(from.join("sub")).and(fs::write(from.join("sub/private"), &bytes)).unwrap();
    fs::set_permissions(from.join("sub/private"), fs::Permissions::from_mode(0o600)).unwrap();
    symlink("sub", from.join("to-folder")).and(symlink("/nowhere", from.join("dangling"))).unwrap();
    files.copy_in(&from, "tree").await.unwrap();
    sh(&sandbox, "cmp tree/to-folder/private new/bytes && mkfifo tree/pipe").await;
    let listed: Vec<_> = files.list("tree").await.unwrap().into_iter().map(|entry| entry.kind).collect();
    assert_eq!(listed, [FileKind::Link, FileKind::Other, FileKind::Folder, FileKind::Link]);
    let private = files.stat("tree/sub/private").await.unwrap();
    assert_eq!((private.mode, private.uid, private.size), (0o600, 1000, bytes.len() as u64));

    assert!(
        files
            .clone()
            .size_limit(999)
            .copy_out("tree", &back)
            .await
            .unwrap_err()
            .to_string()
            .contains("more than 999 bytes")
    );
    files.copy_out("tree", &back).await.unwrap();
    assert!(
        fs::read(back.join("to-folder/private")).unwrap() == bytes
            && back.join("dangling").is_symlink()
            && back.join("to-folder").is_symlink()
    );
    assert_eq!(files.copy_out("absent", &back).await.unwrap_err().code(), ErrorCode::FileNotFound);

    assert_eq!(files.remove("tree").await.unwrap_err().code(), ErrorCode::FileFailed);
    files.remove_all("tree").await.unwrap();
    files.create_folder("made/deep").await.unwrap();
    assert_eq!(sh(&sandbox, "ls -d */*").await, "made/deep\nnew/bytes\n");
}
