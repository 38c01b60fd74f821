//! Images that are damaged, too large, or try to lead out of the store.

use std::fs;

use cloche_image::disk::Builder;
use cloche_image::limits;
use cloche_protocol::ErrorCode;
use tar::EntryType;

use crate::support::layout::{Layout, digest, greeting, gzip};
use crate::support::tar::{Tar, tar};
use crate::support::{Scene, assert_fails, noise, read};

#[test]
fn no_path_or_link_leads_out() {
    let scene = Scene::new();
    let (precious, outside) = (scene.write("outside/precious", "mine"), scene.text("outside"));
    let lower =
        tar().symlink("out", &outside).symlink("up", &"../".repeat(30)).symlink("etc/passwd", &precious);
    let upper = tar().file("out/.wh.precious", "").file("out/a", "a").file(&format!("up{outside}/b"), "b");
    let upper = upper.file(&format!("{}{outside}/c", "../".repeat(30)), "c");
    let image = scene.layers(&[lower.end(), upper.end()]).unwrap();
    assert_eq!(["a", "b", "c"].map(|name| read(&image, format!(".{outside}/{name}"))), ["a", "b", "c"]);
    assert_eq!(image.config().passwd, "");
    assert_fails(scene.layers(&[tar().hard_link("stolen", &precious).end()]), "which is no file");
    drop(image);
    assert!(scene.store.prune().unwrap() > 0);
    assert_eq!(scene.sh("ls outside; cat outside/*"), "precious\nmine");
}

#[test]
fn each_kind_of_damage_has_its_own_message() {
    let (scene, layers) =
        (Scene::new(), [tar().file("a", noise(9000)).end(), tar().file("b", noise(9000)).end()]);
    let damaged = |damage: fn(&mut Vec<u8>)| {
        let mut layout = Layout::of(&layers);
        damage(layout.layer(1));
        scene.get(&layout.save(&scene))
    };
    assert_fails(damaged(|layer| layer.truncate(5000)), "layer 2 of 2: it is truncated: it has 5000 of");
    assert_fails(damaged(|layer| layer[5000] ^= 1), "layer 2 of 2: it was altered: its digest is");
    assert_fails(damaged(|layer| layer.push(0)), "layer 2 of 2: it was altered: it has more than");
    let configured = |field: &str, value: &str| {
        scene.get(
            &Layout::with(&layers, |config| *config.pointer_mut(field).unwrap() = value.into()).save(&scene),
        )
    };
    assert_fails(
        configured("/rootfs/diff_ids/0", &digest(b"")),
        "layer 1 of 2: it was altered: its content's",
    );
    assert_fails(configured("/rootfs/diff_ids/0", "sha256:../../x"), "its configuration is not valid");
    assert_fails(configured("/architecture", "s390x\x1b[2J"), "built for linux/s390x\\u{1b}[2J, not for");
    let mut layout = greeting("hello");
    layout.blobs.values_mut().filter(|blob| blob.ends_with(b"}}")).for_each(|config| config[3] ^= 1);
    assert_fails(scene.get(&layout.save(&scene)), "its configuration: it was altered");
    scene.assert_nothing_is_left();
    damaged(|_| {}).unwrap();
}

#[test]
fn an_archive_that_is_cut_anywhere_is_refused() {
    let (scene, whole) = (Scene::new(), tar().file("a", noise(700)).file("b", "b").end());
    for length in [0, 100, 1024, 1536, 2000, 2400, 2560, whole.len() - 1024] {
        assert_fails(scene.get(&scene.write("cut.tar", &whole[..length])), "it is truncated");
    }
    assert_fails(scene.get(&scene.write("cut.tgz", &gzip(&whole)[..500])), "it is truncated");
    assert_fails(scene.get(&scene.write("noise.tar", noise(2000))), "not a valid tar archive");
    scene.assert_nothing_is_left();
    scene.get(&scene.write("whole.tar", whole)).unwrap();
}

#[test]
fn limits_hold_and_what_is_just_within_them_passes() {
    let scene = Scene::new();
    let check = |most: usize, words: &str, make: fn(usize) -> Tar| {
        scene.layers(&[make(most).end()]).unwrap().tree().unwrap();
        assert_eq!(
            assert_fails(scene.layers(&[make(most + 1).end()]), words).code(),
            ErrorCode::LimitReached
        );
    };
    check(limits::NAME, "over 255 bytes", |length| tar().file(&"n".repeat(length), ""));
    check(limits::DEPTH, "names deep", |depth| tar().file(&vec!["d"; depth].join("/"), ""));
    check(limits::PATH, "its path is over", |length| {
        tar().file(&format!("{}/", "p".repeat(99)).repeat(41)[..length], "")
    });
    check(limits::XATTRS - 17, "extended attributes", |size| {
        tar().pax("SCHILY.xattr.user.a", vec![1; size]).file("a", "")
    });
    check(limits::LINKS, "too many symbolic links", |links| {
        (0..links)
            .fold(tar(), |tar, link| tar.symlink(&link.to_string(), &(link + 1).to_string()))
            .file("0/a", "")
    });
    assert_fails(
        scene.layers(&[tar().pax("comment", vec![b'c'; 1 << 20]).file("a", "").end()]),
        "over 1 MiB",
    );
    scene.layers(&vec![tar().end(); limits::LAYERS]).unwrap();
    assert_fails(scene.layers(&vec![tar().end(); limits::LAYERS + 1]), "more than 256 layers");
    scene.store.prune().unwrap();
    assert_eq!(fs::read_dir(scene.path("store/content")).unwrap().count(), 0);
}

#[test]
fn a_layer_may_expand_only_so_far() {
    let scene = Scene::new();
    let hole = |size: u64| {
        let map = [&b"0\n"[..], &[0; 510]].concat();
        scene.layers(&[tar().pax("GNU.sparse.realsize", size.to_string()).file("hole", map).end()])
    };
    hole(1 << 30).unwrap();
    assert_fails(hole(9 << 30), "expands to more than 8 GiB");
    assert_fails(hole(u64::MAX), "expands to more than 8 GiB");
    assert_fails(
        scene.layers(&[tar().pax("size", (9u64 << 30).to_string()).file("a", "").end()]),
        "expands to",
    );
}

#[test]
fn entries_are_counted() {
    let scene = Scene::new();
    let mut builder = Builder::create(&scene.path("disk")).unwrap();
    (0..limits::ENTRIES).for_each(|_| builder.hide(b"", None).unwrap());
    assert_fails(builder.hide(b"", None), "more than 1000000 entries");
}

#[test]
fn entries_that_make_no_sense_are_refused() {
    let scene = Scene::new();
    for (layer, words) in [
        (tar().file("a", "").file("a/b", ""), "is not a folder"),
        (tar().file("..", ""), "the root is not a folder"),
        (tar().folder("a", 0o755).hard_link("a/loop", "a"), "which is no file"),
        (tar().symlink("a", "a").file("a/b", ""), "too many symbolic links"),
        (tar().file("a\0\x1b", ""), "a zero byte"),
        (tar().symlink("a", ""), "not a valid path"),
        (tar().pax("uid", "4294967296").file("a", ""), "too large"),
        (tar().entry(EntryType::new(b'Q'), "a", b"", |_| {}), "is unknown"),
    ] {
        assert_fails(scene.layers(&[layer.end()]), words);
    }
    scene.assert_nothing_is_left();
}

#[test]
fn no_change_to_a_header_panics() {
    let (scene, random) = (Scene::new(), noise(1500));
    let map = [&b"1\n5\n2\n"[..], &[0; 506], b"hi"].concat();
    let sound =
        tar().pax("mtime", "-1.5").pax("GNU.sparse.realsize", "9").file("a", map).symlink("b", "a").end();
    for (round, choice) in random.chunks(3).enumerate() {
        let mut bytes = sound.clone();
        let (record, offset) = (usize::from(choice[0] % 8), usize::from(choice[1]));
        let span =
            if [0, 2, 5, 7].contains(&record) { 100 + offset % 60 } else { offset % [8, 70][round % 2] };
        bytes[record * 512 + span] = [choice[2], 0x80, 0xff, b'7', b'S', b'\n'][round % 6];
        for record in [0, 2, 5, 7].map(|record| record * 512) {
            let mut header = tar::Header::from_byte_slice(&bytes[record..][..512]).clone();
            header.set_cksum();
            bytes[record..][..512].copy_from_slice(header.as_bytes());
        }
        let _ = scene.get(&scene.write(&format!("{round}.tar"), bytes));
    }
    assert_eq!(read(&scene.get(&scene.write("sound.tar", sound)).unwrap(), "b"), "\0\0\0\0\0hi\0\0");
}
