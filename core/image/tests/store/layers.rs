//! What a disk and its tree hold.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use tar::EntryType;

use crate::support::layout::Layout;
use crate::support::listing::{assert_same, of_disk, of_folder};
use crate::support::tar::{Tar, tar};
use crate::support::{Scene, is_root, noise, read, skip};

/// Mode 0640, and user 1234 may read.
const ACL: &[u8] =
    b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\xd2\x04\0\0\x04\0\x04\0\xff\xff\xff\xff\
    \x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";
const CAPABILITY: &[u8] = b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

fn device(tar: Tar, kind: EntryType, path: &str, major: u32, minor: u32) -> Tar {
    tar.entry(kind, path, b"", |header| {
        header.set_device_major(major).and(header.set_device_minor(minor)).unwrap()
    })
}

fn varied_layers() -> [Vec<u8>; 3] {
    let folders = ["./", "usr", "usr/bin", "etc", "dev", "many", "old", "old/deep", "opaque", "opaque/kept"];
    let mut base = folders.iter().fold(tar(), |tar, path| tar.folder(path, 0o755));
    for index in 0..400 {
        base = base.file(
            &format!("many/{}{index}", ["-", "+", ".a", "Z", "é"][index % 5].repeat(index % 40 + 1)),
            "",
        );
    }
    for size in [1, 4095, 4096, 4097, 300_000] {
        base = base.file(&format!("size-{size}"), noise(size));
    }
    base = device(device(base, EntryType::Char, "dev/null", 1, 3), EntryType::Block, "dev/disk", 259, 70_000);
    let base = base
        .entry(EntryType::Fifo, "dev/pipe", b"", |_| {})
        .folder("tmp", 0o1777)
        .symlink("bin", "usr/bin")
        .symlink("usr/up", "../../../etc")
        .symlink("usr/absolute", "/usr/../bin")
        .symlink("long", &"x/".repeat(2040))
        .pax("SCHILY.xattr.security.capability", CAPABILITY)
        .pax("SCHILY.xattr.user.note", "two\nlines")
        .pax("SCHILY.xattr.trusted.mark", [0, 255])
        .pax("mtime", "1600000000.123456789")
        .entry(EntryType::Regular, "usr/bin/ping", b"ping", |header| header.set_mode(0o4755))
        .hard_link("usr/bin/ping6", "bin/ping")
        .pax("SCHILY.xattr.system.posix_acl_access", ACL)
        .pax("uid", "3000000")
        .pax("gid", "70000")
        .entry(EntryType::Regular, "etc/shadow", b"secret", |header| header.set_mode(0o640))
        .file("etc/replaced", "first")
        .hard_link("etc/keeps-first", "etc/replaced")
        .file("old/deep/file", "old")
        .file("opaque/gone", "")
        .file("opaque/kept/gone", "")
        .file("becomes-folder", "");
    let second = tar()
        .file("bin/through-link", "")
        .file("usr/up/passwd", "root:x:0:0::/root:/bin/sh\n")
        .file("usr/absolute/too", "")
        .file("etc/replaced", "second")
        .hard_link("ping-from-below", "usr/bin/ping")
        .file(".wh.old", "")
        .file("opaque/kept/new", "")
        .file("opaque/.wh..wh..opq", "")
        .folder("opaque/kept", 0o700)
        .folder("opaque", 0o750)
        .folder("becomes-folder", 0o555)
        .file("tmp", "was a folder");
    let third =
        tar().file("bin/.wh.ping6", "").folder("old", 0o711).file(".wh.nothing", "").folder("/", 0o751);
    [base.end(), second.end(), third.end()]
}

#[test]
fn the_disk_and_the_tree_equal_what_umoci_unpacks() {
    if !is_root() {
        skip!("umoci keeps owners only for root");
    }
    let scene = Scene::new();
    let image = scene.layers(&varied_layers()).unwrap();
    scene.sh(&format!(
        "umoci raw unpack --image layout:v1 umoci; fsck.erofs --extract=fsck {:?}",
        image.disk()
    ));
    let mut expected = of_folder(&scene.path("umoci"));
    assert_same(&of_disk(&image.disk()), &expected, |_| {});
    assert_eq!(expected["usr/bin/ping"].xattrs.len(), 3);
    assert_same(&of_disk(&scene.get(&scene.text("umoci")).unwrap().disk()), &expected, |_| {});
    // Older releases of `fsck.erofs` extract neither attributes nor hard links.
    assert_same(&of_folder(&scene.path("fsck")), &expected, |seen| {
        (seen.xattrs, seen.links, seen.mode) = (Default::default(), Default::default(), seen.mode & !0o6000);
    });

    expected.retain(|name, _| !["dev/null", "dev/disk"].contains(&&**name));
    for seen in expected.values_mut() {
        (seen.owner, seen.mode) = ((0, 0), seen.mode & !0o6000);
        seen.mode |= if seen.mode >> 12 == 4 { 0o700 } else { 0 };
        seen.xattrs.retain(|name, _| name.starts_with(b"user."));
    }
    assert_same(&of_folder(&image.tree().unwrap()), &expected, |_| {});
    let disk = fs::metadata(image.disk()).unwrap();
    assert_eq!((disk.mode() & 0o7777, disk.len() % 4096), (0o444, 0));
    assert_eq!(image.config().passwd, "root:x:0:0::/root:/bin/sh\n");
}

#[test]
fn attributes_that_would_steer_an_overlay_are_dropped() {
    let names = ["trusted.overlay.opaque", "user.overlay.redirect", "com.apple.quarantine", "user.overlays"];
    let layer = names.iter().fold(tar(), |tar, name| tar.pax(&format!("SCHILY.xattr.{name}"), "y"));
    let scene = Scene::new();
    let listing = of_disk(&scene.layers(&[layer.folder("a", 0o755).end()]).unwrap().disk());
    assert_eq!(listing["a"].xattrs.keys().collect::<Vec<_>>(), [b"user.overlays"]);
}

#[test]
fn the_configuration_is_kept() {
    let scene = Scene::new();
    let layer = tar().symlink("etc/group", "/lib/group").file("lib/group", "a:x:1:\n".repeat(50_000)).end();
    let layout = Layout::with(&[layer], |config| {
        config["config"] = serde_json::json!({
            "Entrypoint": ["/init"], "Cmd": null, "Env": ["A=b=c", "BARE"], "User": "app", "WorkingDir": ""
        });
    });
    let config = scene.get(&layout.save(&scene)).unwrap().config().clone();
    assert_eq!((config.entrypoint, config.command), (vec!["/init".into()], vec![]));
    assert_eq!(config.env, [("A".into(), "b=c".into())]);
    assert_eq!((config.user.as_deref(), config.working_dir, &*config.passwd), (Some("app"), None, ""));
    assert!(config.group.len() <= 256 << 10 && config.group.ends_with("a:x:1:\n"));
}

#[test]
fn a_file_above_4_gb_keeps_its_bytes_and_its_holes() {
    let scene = Scene::new();
    let (file, offsets) =
        (File::create(scene.path("large")).unwrap(), (0..30).map(|step| step * 150_000_001));
    offsets.clone().for_each(|offset: u64| file.write_all_at(&offset.to_le_bytes(), offset).unwrap());
    scene.sh("echo after >next; tar --sparse --format=posix -cf large.tar large next");
    let image = scene.get(&scene.text("large.tar")).unwrap();
    let copy = File::open(image.tree().unwrap().join("large")).unwrap();
    assert_eq!(copy.metadata().unwrap().len(), file.metadata().unwrap().len());
    for offset in offsets {
        let mut bytes = [0; 8];
        copy.read_exact_at(&mut bytes, offset).unwrap();
        assert_eq!(u64::from_le_bytes(bytes), offset);
    }
    assert_eq!(read(&image, "next"), "after\n");
    assert!(scene.store.list().unwrap()[0].size < 50 << 20);
}

#[test]
fn the_data_of_a_removed_file_is_not_on_the_disk() {
    let scene = Scene::new();
    let lower = tar().file("removed", "marigold").file("kept", "foxglove").end();
    let disk = fs::read(scene.layers(&[lower, tar().file(".wh.removed", "").end()]).unwrap().disk()).unwrap();
    assert_eq!(
        [b"marigold", b"foxglove"].map(|word| disk.windows(8).any(|bytes| bytes == word)),
        [false, true]
    );
}
